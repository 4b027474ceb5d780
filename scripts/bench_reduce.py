"""Times `reduce` and `peaks`. Writes reduce.json.

arrays    One array on the device, in billions of voxels a second, beside a copy of that array.
commands  `haloconv run` from a cold process to its exit, in seconds, beside a Gaussian of sigma 2. The input is uint16
          in Blosc zstd, and lies in the page cache. Each figure is the least of some runs.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
VOLUME_SHAPE = (512, 2048, 2048)
REDUCTIONS = [
    *((statistic, (0,)) for statistic in ("max", "mean", "std", "median")),
    *((statistic, (2,)) for statistic in ("max", "mean")),
    *((statistic, (0, 1, 2)) for statistic in ("max", "mean", "std", "median", "mad")),
    ("median", (1, 2)),
]
SPARSE, DENSE = 980, 0
"""Few of the sample's voxels are above the first threshold, and all are above the second."""
PROJECTION = {"reduce": {"statistic": "max", "axes": ["z"]}}
DESKEW = {"deskew": {}, "name": "volume"}
VOLUME = {"path": "volume.zarr", "dtype": "uint16"}
SKEWED = {"voxel_size": {"z": "0.2um", "y": "0.108um", "x": "0.108um"}, "skew": {"angle": "32.45deg", "along": "x"}}
JOBS = {
    "gaussian": ({}, [{"gaussian": {"sigma": 2}}], VOLUME),
    "max along z": ({}, [PROJECTION], "out.zarr"),
    "peaks": ({}, [{"peaks": {"above": SPARSE + 40, "size": 5}}], "out.csv"),
    "mean along z": ({}, [{"reduce": {"statistic": "mean", "axes": ["z"]}}], "out.zarr"),
    "median along z": ({}, [{"reduce": {"statistic": "median", "axes": ["z"]}}], "out.zarr"),
    "median of all": ({}, [{"reduce": {"statistic": "median"}}], "out.zarr"),
    "deskew": (SKEWED, [DESKEW], VOLUME),
    "deskew and max": (SKEWED, [DESKEW, PROJECTION], [VOLUME | {"of": "volume"}, "out.zarr"]),
}
"""The keys of each job's input, its steps and its output."""


def step_ms(runtime, step, x):
    real = np.dtype(np.float32)
    program = Program((Node(step, (Value(INPUT),)),), (Value(0),), (), real, step.result_dtype([x.dtype], real))
    source = Slab.contiguous(Region.whole(x.shape), x.dtype)
    target = Slab.contiguous(Region.whole(step.grid_map(x.shape).shape), program.output)
    run = executor.bind(program, runtime, x.shape, [source], target)
    out = runtime.empty(target.region.shape, program.output)
    return measure.median_ms(lambda: run(x, out), runtime.wait, 0.03)


def array_rows(device):
    runtime = get_runtime(device)
    shape = ARRAY_SHAPES[device]
    values = runtime.upload(sample.values((0, 0, 0), shape))
    steps = {f"{name} along {axes}": Reduce(name, axes, math.prod(shape[i] for i in axes)) for name, axes in REDUCTIONS}
    for above, side in ((SPARSE, 5), (SPARSE, 21), (DENSE, 5)):
        steps[f"peaks of {side}³ above {above}"] = Peaks(above, ((side,) * 3,), (0, 0, 0))
    for x in (values, values.astype(np.float32)):
        yield f"copy, {x.dtype}", x.size / 1e6 / measure.median_ms(x.copy, runtime.wait, 0.03)
        for name, step in steps.items():
            yield f"{name}, {x.dtype}", x.size / 1e6 / step_ms(runtime, step, x)


def command_seconds(source, keys, steps, output):
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        job = Path(folder, "job.json")
        job.write_text(json.dumps({"input": {"path": str(source), **keys}, "steps": steps, "output": output}))
        os.sync()
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "haloconv", "run", job], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def command_rows(arguments):
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source = Path(folder, "input.zarr")
        depth, *plane = VOLUME_SHAPE
        sample.make_volume(source, (depth, *(side // arguments.shrink for side in plane)), (128,) * 3)
        for name in arguments.jobs:
            yield name, min(command_seconds(source, *JOBS[name]) for _ in range(arguments.repeats))


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--only", choices=["arrays", "commands"])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--folder", help="where the volumes go; by default the temporary folder")
    parser.add_argument("--shrink", type=int, default=1, choices=[1, 2, 4, 8], help="y and x, for a small machine")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    device = visible_devices("auto")[0]
    results = {"device": device.name, "arrays": {}, "commands": {}}
    for part, rows in {"arrays": array_rows(device.kind), "commands": command_rows(arguments)}.items():
        for name, figure in rows if arguments.only in (None, part) else ():
            results[part][name] = round(figure, 2)
            print(f"{name:40} {figure:8.2f}", flush=True)
            measure.save(arguments.out, "reduce", results)


if __name__ == "__main__":
    main()
