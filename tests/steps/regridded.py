"""Runs steps that change the grid block by block on any runtime, and checks them against their float64 reference."""

import numpy as np

from haloconv.axes.axis import named_axes
from haloconv.axes.units import Quantity
from haloconv.inputs.selection.skewing import with_skew
from haloconv.settings.input import SkewSettings
from haloconv.steps.build import fit_steps
from haloconv.steps.context import Notes
from haloconv.steps.reference import Exact, ValueSampler, evaluate
from haloconv.steps.table import StepSettings
from haloconv_workers import executor
from haloconv_workers.core.region import Region
from haloconv_workers.steps.unpack import Unpack


def axes_of(shape, names, sizes, skew=None):
    """`sizes` has micrometres by the names of axes."""
    axes = tuple(
        axis.with_spacing(Quantity(sizes[axis.name], "um") if axis.name in sizes else None).with_channels(
            length, range(length), range(length)
        )
        for axis, length in zip(named_axes(names, len(shape)), shape)
    )
    return with_skew(axes, SkewSettings(**skew)) if skew else axes


def program_of(steps, axes, dtype):
    fitted = fit_steps(list(map(StepSettings.model_validate, steps)), axes, "x", str, Notes(), {"input": Unpack()})
    return fitted.program([np.dtype(dtype)], None, str)


def in_blocks(runtime, program, x, block=None):
    """Each block is given only what it needs."""
    whole = Region.whole(program.output_grid(x.shape).shape)
    result = np.empty(whole.shape, program.output)
    for wanted in whole.split(block or whole.shape):
        held = program.needs(wanted, x.shape)
        values = x[np.ix_(*(np.arange(*span) % length for span, length in zip(held.spans, x.shape)))]
        out = runtime.empty(wanted.shape, program.output)
        executor.compute(program, runtime, x.shape, [runtime.upload(values)], held, wanted, out)
        result[wanted.slices()] = runtime.download(out)
    return result


@np.errstate(invalid="ignore", divide="ignore")
def by_reference(program, x):
    values = x.astype(np.result_type(x.dtype, np.float64))

    def sample(region):
        part = values[region.slices()]
        return Exact(part, np.nan_to_num(np.abs(part), posinf=0))

    whole = Region.whole(program.output_grid(x.shape).shape)
    return evaluate(program, [ValueSampler(sample, x.dtype, True)], x.shape, whole).values


def checked(runtime, steps, x, axes, block, tolerance=2e-5):
    """The result in blocks, once it has been found to equal the whole array's and the reference's."""
    program = program_of(steps, axes, x.dtype)
    result = in_blocks(runtime, program, x, block)
    allowed = tolerance * np.abs(x[np.isfinite(x)].astype(complex)).max()
    np.testing.assert_allclose(result, in_blocks(runtime, program, x), rtol=0, atol=allowed)
    np.testing.assert_allclose(result, by_reference(program, x), rtol=0, atol=allowed)
    return result
