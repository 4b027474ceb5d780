"""Times `reduce` and `peaks` on one array on the device, in billions of voxels a second. Writes reduce.json.

bench_jobs.py times them as whole commands.
"""

import math

import measure
import numpy as np
import sample

from haloconv_workers import executor
from haloconv_workers.core.region import Region
from haloconv_workers.program import INPUT, Node, Program, Value
from haloconv_workers.runtimes import get_runtime, visible_devices
from haloconv_workers.steps.base import Slab
from haloconv_workers.steps.peaks import Peaks
from haloconv_workers.steps.reduction.step import Reduce

ARRAY_SHAPES = {"cuda": (256, 512, 1024), "cpu": (128, 256, 256)}
REDUCTIONS = [
    *((statistic, (0,)) for statistic in ("max", "mean", "std", "median")),
    *((statistic, (2,)) for statistic in ("max", "mean")),
    *((statistic, (0, 1, 2)) for statistic in ("max", "mean", "std", "median", "mad")),
    ("median", (1, 2)),
]
SPARSE, DENSE = 980, 0
"""Few of the sample's voxels are above the first threshold, and all are above the second."""


def step_ms(runtime, step, x):
    real = np.dtype(np.float32)
    program = Program((Node(step, (Value(INPUT),)),), (Value(0),), (), real, step.result_dtype([x.dtype], real))
    source = Slab.contiguous(Region.whole(x.shape), x.dtype)
    target = Slab.contiguous(Region.whole(step.grid_map(x.shape).shape), program.output)
    run = executor.bind(program, runtime, x.shape, [source], target)
    out = runtime.empty(target.region.shape, program.output)
    return measure.median_ms(lambda: run(x, out), runtime.wait, 0.03)


def rows(device, only):
    runtime = get_runtime(device)
    shape = ARRAY_SHAPES[device]
    values = runtime.upload(sample.values((0, 0, 0), shape))
    steps = {f"{name} along {axes}": Reduce(name, axes, math.prod(shape[i] for i in axes)) for name, axes in REDUCTIONS}
    for above, side in ((SPARSE, 5), (SPARSE, 21), (DENSE, 5)):
        steps[f"peaks of {side}³ above {above}"] = Peaks(above, ((side,) * 3,), (0, 0, 0))
    for x in (values, values.astype(np.float32)):
        for name, step in steps.items():
            if only in name:
                yield f"{name}, {x.dtype}", x.size / 1e6 / step_ms(runtime, step, x)


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--only", default="", help="the rows whose names have this text")
    arguments = parser.parse_args()
    device = visible_devices("auto")[0]
    results = {"device": device.name, "rates": {}}
    for name, rate in rows(device.kind, arguments.only):
        results["rates"][name] = round(rate, 2)
        print(f"{name:40} {rate:8.2f}", flush=True)
    measure.save(arguments.out, "reduce", results)


if __name__ == "__main__":
    main()
