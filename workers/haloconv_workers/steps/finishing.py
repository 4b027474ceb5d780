"""A filter whose result goes straight into a formula."""

from __future__ import annotations

from collections.abc import Sequence

from haloconv_workers.core.formula import Formula
from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Call, Slab, UnaryStep


def bind_finished(
    runtime: Runtime,
    step: UnaryStep,
    source: Slab,
    region: Region,
    formula: Formula,
    operands: Sequence[Layout],
    results: Sequence[Layout],
) -> Call:
    """Filter `region` of a source that is a whole volume. The formula's sources are that, and then the operands.

    The call takes the source, the operands and the results. A result may be one of the operands, but not the source.
    """
    filtered = Slab.contiguous(region, source.layout.dtype)
    dtype = filtered.layout.dtype
    apply = step.bind_unary(runtime, source.region.shape, source, filtered)
    finish = runtime.pointwise(formula, [filtered.layout, *operands], results, dtype)

    def run(x: Array, *arrays: Array) -> None:
        values = runtime.empty(region.shape, dtype)
        apply(x, values)
        finish(values, *arrays)

    return run
