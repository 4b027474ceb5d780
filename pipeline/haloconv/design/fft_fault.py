"""Finds the jobs that an FFT's rounding could spoil before release 0.3.0.

Stored blocks don't show whether their values had an extreme range, nor which method computed them. So a job counts
as affected if it could have run an FFT, unless it only filtered integers of up to 16 bits and stored the result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from haloconv.base.version import Correction
from haloconv.design.passes import Computation
from haloconv_workers.program import INPUT, Program
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.unpack import Unpack

_FEWEST_FFT_TAPS = 35
"""With fewer weights in its longest pass, a filter was quicker without an FFT on every device that was measured."""
_CORRECTION = Correction("0.3.0", "an FFT's rounding could spoil the results around very large values")


def _filters_in(part: object) -> Iterator[Linear]:
    """The filters that a step holds, at any depth."""
    if isinstance(part, Linear):
        yield part
    elif dataclasses.is_dataclass(part):
        for field in dataclasses.fields(part):
            yield from _filters_in(getattr(part, field.name))
    elif isinstance(part, tuple):
        for member in part:
            yield from _filters_in(member)


def _could_use_fft(step: Linear) -> bool:
    if step.method != "auto":
        return step.method.endswith("fft")
    stencil = step.stencil
    is_separable = stencil.factors(np.dtype(np.float32)) is not None
    return (max(stencil.shape) if is_separable else stencil.size) >= _FEWEST_FFT_TAPS


def _is_short_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" and dtype.itemsize <= 2


def _is_affected(program: Program, dtypes: Sequence[np.dtype]) -> bool:
    read = {source.node for node in program.nodes for source in node.sources}
    for number, (step, sources) in enumerate(program.nodes):
        if not any(map(_could_use_fft, _filters_in(step))):
            continue
        # A later step, such as a root or a quotient, can make much of a rounding around zero.
        if number in read:
            return True
        for source in sources:
            if source.node != INPUT and isinstance(program.nodes[source.node].step, Unpack):
                (source,) = program.nodes[source.node].sources
            if source.node != INPUT or not _is_short_integer(dtypes[source.position]):
                return True
    return False


def fft_corrections(computations: Sequence[Computation]) -> list[Correction]:
    """The correction that these computations need, or an empty list."""
    is_affected = any(_is_affected(own.program, own.input_dtypes) for own in computations)
    return [_CORRECTION] if is_affected else []
