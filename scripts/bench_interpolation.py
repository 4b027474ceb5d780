"""Times `deskew` and `resample` on one array, beside a conversion to float32. Writes interpolation.json.

The figures are billions of results a second. bench_reduce.py times whole commands with `deskew`.
"""

import measure
import numpy as np
import sample

from haloconv.axes.axis import named_axes
from haloconv.axes.units import Quantity
from haloconv.inputs.selection.skewing import with_skew
from haloconv.settings.input import SkewSettings
from haloconv.steps.build import fit_steps
from haloconv.steps.context import Notes
from haloconv.steps.table import StepSettings
from haloconv_workers import executor
from haloconv_workers.core.region import Region
from haloconv_workers.runtimes import get_runtime, visible_devices
from haloconv_workers.steps.base import Slab
from haloconv_workers.steps.unpack import Unpack

SHAPES = {"cuda": (256, 512, 1024), "cpu": (96, 128, 512)}
VOXEL = (0.3, 0.108, 0.108)
ROWS = {
    "conversion": ({"compute": "x + 1"}, None),
    **{
        f"deskew to {to} along {along}": ({"deskew": {"to": to}}, along)
        for to in ("sample", "coverslip")
        for along in "xy"
    },
    "resample z to the pixel size": ({"resample": {"voxel_size": "0.108um"}}, None),
    "resample all by 0.8": ({"resample": {"voxel_size": 0.8}}, None),
}
"""Each row's step, and the axis along which its stack is skewed."""


def rate(runtime, x, step, along):
    sizes = zip(named_axes("zyx", 3), VOXEL, x.shape)
    axes = tuple(axis._replace(spacing=Quantity(size, "um"), length=length) for axis, size, length in sizes)
    axes = with_skew(axes, SkewSettings(angle="32.45deg", along=along)) if along else axes
    fitted = fit_steps([StepSettings.model_validate(step)], axes, "x", str, Notes(), {"input": Unpack()})
    program = fitted.program([x.dtype], None, str)
    target = Slab.contiguous(Region.whole(fitted.grid.shape), program.output)
    run = executor.bind(program, runtime, x.shape, [Slab.contiguous(Region.whole(x.shape), x.dtype)], target)
    out = runtime.empty(target.region.shape, program.output)
    return out.size / 1e6 / measure.median_ms(lambda: run(x, out), runtime.wait, 0.05)


def main():
    arguments = measure.parser(__doc__).parse_args()
    device = visible_devices("auto")[0]
    runtime = get_runtime(device.kind)
    values = runtime.upload(sample.values((0, 0, 0), SHAPES[device.kind]))
    results = {"device": device.name}
    for x in (values, values.astype(np.float32)):
        for name, row in ROWS.items():
            label = f"{name}, {x.dtype}"
            results[label] = round(rate(runtime, x, *row), 2)
            print(f"{label:45} {results[label]:8.2f}", flush=True)
    measure.save(arguments.out, "interpolation", results)


if __name__ == "__main__":
    main()
