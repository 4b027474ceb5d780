"""A filter whose result goes straight into a formula."""

from __future__ import annotations

from haloconv_workers.core.layout import Array
from haloconv_workers.core.problem import Finish
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.choice import finished_correlator
from haloconv_workers.steps.base import Call, Slab, UnaryStep
from haloconv_workers.steps.linear import Linear


def bind_finished(runtime: Runtime, step: UnaryStep, source: Slab, region: Region, finish: Finish) -> Call:
    """Filter `region` of a source that is a whole volume, and apply the formula to the result.

    If the source is known to be finite, an engine may apply the formula as it stores.
    The call takes the source, the operands and the results. A result may be one of the operands, but not the source.
    """
    volume = source.region.shape
    dtype = source.layout.dtype
    filtered = Slab.contiguous(region, dtype)
    if isinstance(step, Linear):
        ((held, _, problem),) = step.problems(volume, source, filtered)
        if not problem.may_have_holes and (fused := finished_correlator(runtime, problem, step.method, finish)):
            return lambda x, *arrays: fused(x[held.slices()], *arrays)
    apply = step.bind_unary(runtime, volume, source, filtered)
    compute = runtime.pointwise(finish.formula, [filtered.layout, *finish.operands], finish.results, dtype)

    def run(x: Array, *arrays: Array) -> None:
        values = runtime.empty(region.shape, dtype)
        apply(x, values)
        compute(values, *arrays)

    return run
