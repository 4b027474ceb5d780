"""What an engine is asked, and what it offers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.formula import Formula
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil

Method = Literal["auto", "direct", "separable", "tensor", "fft", "patch_fft", "block_fft"]
"""The ways to correlate."""
RankMethod = Literal["auto", "network", "histogram", "bisection", "running"]
"""The ways to compute a rank filter: sorting networks, a sliding histogram, bisection, and running extremes."""


class Problem(NamedTuple):
    """Correlate a source array into a target array.

    The boundary applies at the source's own edges, and target index 0 lies over source index `offset`. Axes that the
    stencil lacks are batch axes, of equal length in both. The target's dtype is the arithmetic's.
    """

    stencil: Stencil
    boundary: Boundary
    source: Layout
    target: Layout
    offset: Shape
    others: tuple[Stencil, ...] = ()
    """More weights of the same shape and anchor, to share the forward FFT. The target is then a list of arrays."""
    is_finite: bool = False
    """Whether the source is known to hold neither NaN nor infinity."""
    magnification: float = 1.0
    """How many times larger the caller makes the result's errors. An FFT's rounding must then be that much smaller."""
    support: Region | None = None
    """If given, the source is zero outside this box, and so is the boundary. An engine may use that to save work."""

    @property
    def may_have_holes(self) -> bool:
        """Whether a value under the weights may be NaN or infinite, which costs an FFT more memory."""
        return (self.source.dtype.kind == "f" and not self.is_finite) or not math.isfinite(self.boundary.cval)

    @property
    def stencils(self) -> tuple[Stencil, ...]:
        return self.stencil, *self.others

    def each(self, target: Any) -> Sequence[Array]:
        """One target array for each stencil."""
        return list(target) if self.others else [target]

    @property
    def dtype(self) -> DType:
        return self.target.dtype

    @property
    def taps(self) -> Shape:
        """The weights' length on every axis of the arrays."""
        return self.stencil.spread(self.stencil.shape, len(self.offset), 1)

    @property
    def shift(self) -> Shape:
        """The source index under the first weight, for target index 0."""
        anchor = self.stencil.spread(self.stencil.anchor, len(self.offset), 0)
        return tuple(o - a for o, a in zip(self.offset, anchor))

    def footprint(self, part: Region) -> Region:
        """The source positions under the weights for `part` of the target."""
        return Region.of([(a + s, b + s + k - 1) for (a, b), s, k in zip(part.spans, self.shift, self.taps)])


class Finish(NamedTuple):
    """A formula whose first source is a correlation's result. All its arrays have the target's shape and dtype."""

    formula: Formula
    operands: tuple[Layout, ...]
    """Its other sources."""
    results: tuple[Layout, ...]


@dataclass(frozen=True)
class Scheme:
    """One way to solve a problem, costed without touching the device."""

    method: Method | RankMethod
    detail: str
    seconds: float
    scratch: int
    """Bytes of temporary memory for a call."""
    bind: Callable[[Runtime], Operation]
    bind_finished: Callable[[Runtime, Finish], Callable[..., None]] | None = None
    """If its kernels can apply a formula as they store. The call takes a finite source, operands and results."""
    spectra: int = 0
    """Bytes of transformed weights that a call may leave in the CPU's cache. A GPU's count as scratch."""
    scales_with_cores: bool = False
    """Whether several of the CPU's cores compute one call about as quickly as they would compute one each."""
