"""Weights in correlation form. Flips and origins end here."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape

Weights = NDArray[np.float64]

_SEPARABLE_ULPS = 4
"""Weights this close to an outer product, in units of the arithmetic's epsilon, count as one."""


class Stencil:
    """`out[i] = sum(weights[k] * x[i + k - anchor])` over `axes`, which ascend. Immutable, and equal by content."""

    def __init__(self, axes: Shape, anchor: Shape, parts: Sequence[Weights]) -> None:
        """`parts` is the dense weights alone, or one 1-D factor for each axis."""
        self.axes = axes
        self.anchor = anchor
        self.parts = tuple(np.array(part, np.float64, order="C") for part in parts)
        self.shape: Shape = tuple(n for part in self.parts for n in part.shape)
        content = hashlib.sha256(repr((axes, anchor, self.shape, len(parts))).encode())
        for part in self.parts:
            part.flags.writeable = False
            content.update(part.data)
        self.digest = content.hexdigest()

    @classmethod
    def correlation(cls, weights: Weights, axes: Sequence[int], origin: Sequence[int]) -> Stencil:
        """Weights whose axis `i` goes with `axes[i]`, centred as `scipy.ndimage.correlate` centres them."""
        kept = sorted((i for i, n in enumerate(weights.shape) if n > 1), key=lambda i: axes[i]) or [weights.ndim - 1]
        dropped = [i for i in range(weights.ndim) if i not in kept]
        dense = weights.transpose(kept + dropped).reshape([weights.shape[i] for i in kept])
        return cls(tuple(axes[i] for i in kept), tuple(weights.shape[i] // 2 + origin[i] for i in kept), [dense])

    @classmethod
    def convolution(cls, weights: Weights, axes: Sequence[int], origin: Sequence[int]) -> Stencil:
        return cls.correlation(
            np.flip(weights), axes, [-o - 1 if n % 2 == 0 else -o for o, n in zip(origin, weights.shape)]
        )

    @classmethod
    def product(cls, factors: Sequence[Weights], axes: Sequence[int], origin: Sequence[int]) -> Stencil:
        """The outer product of 1-D correlation weights."""
        kept = sorted((i for i, f in enumerate(factors) if f.size > 1), key=lambda i: axes[i]) or [len(factors) - 1]
        parts = [factors[i] for i in kept]
        parts[0] = parts[0] * math.prod(float(f[0]) for i, f in enumerate(factors) if i not in kept)
        return cls(tuple(axes[i] for i in kept), tuple(factors[i].size // 2 + origin[i] for i in kept), parts)

    @classmethod
    def aligned(cls, stencils: Sequence[Stencil]) -> list[Stencil]:
        """Stencils on the same axes, padded with zeros to one shape and anchor."""
        before = np.max([stencil.anchor for stencil in stencils], axis=0)
        after = np.max([np.subtract(stencil.shape, stencil.anchor) for stencil in stencils], axis=0)
        widths = (
            np.stack([before - stencil.anchor, after + stencil.anchor - np.array(stencil.shape)], 1)
            for stencil in stencils
        )
        return [
            cls(stencil.axes, tuple(before.tolist()), [np.pad(stencil.dense, width)])
            for stencil, width in zip(stencils, widths)
        ]

    def flipped(self) -> Stencil:
        """The adjoint."""
        return Stencil(
            self.axes, tuple(n - 1 - a for n, a in zip(self.shape, self.anchor)), [*map(np.flip, self.parts)]
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stencil) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[type[Stencil], tuple[Shape, Shape, tuple[Weights, ...]]]:
        return Stencil, (self.axes, self.anchor, self.parts)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dense(self) -> Weights:
        return functools.reduce(np.multiply.outer, self.parts)

    @functools.cached_property
    def nonzero(self) -> int:
        return math.prod(int(np.count_nonzero(part)) for part in self.parts)

    @property
    def total(self) -> float:
        with np.errstate(over="ignore"):
            return math.prod(float(part.sum()) for part in self.parts)

    def spread(self, values: Sequence[int], ndim: int, rest: int) -> Shape:
        """Turn one value for each filtered axis into one for each axis of the array."""
        by_axis = dict(zip(self.axes, values))
        return tuple(by_axis.get(axis, rest) for axis in range(ndim))

    def reach(self, ndim: int) -> Shape:
        """The longer side of the weights on each axis. A reflection needs that much on both sides."""
        return self.spread([max(a, n - 1 - a) for a, n in zip(self.anchor, self.shape)], ndim, 0)

    def factors(self, dtype: DType) -> tuple[Weights, ...] | None:
        """One 1-D factor for each axis, if their product is these weights to within the rounding of `dtype`."""
        factors, error = self._factorisation
        return factors if error <= _SEPARABLE_ULPS * np.finfo(dtype).eps else None

    @functools.cached_property
    def _factorisation(self) -> tuple[tuple[Weights, ...], float]:
        if len(self.parts) == len(self.axes):
            return self.parts, 0.0
        dense = self.parts[0]
        peak: Any = np.unravel_index(np.argmax(np.abs(dense)), dense.shape)
        lines = [dense[(*peak[:axis], slice(None), *peak[axis + 1 :])] for axis in range(dense.ndim)]
        if dense[peak] == 0:
            return tuple(lines), 0.0
        factors = (lines[0], *(line / dense[peak] for line in lines[1:]))
        rebuilt = functools.reduce(np.multiply.outer, factors)
        # The zeros must agree exactly: they decide where a NaN spreads.
        if not np.array_equal(rebuilt == 0, dense == 0):
            return factors, math.inf
        return factors, float(np.abs(rebuilt - dense).sum() / np.abs(dense).sum())


def narrow(weights: Weights, dtype: DType) -> NDArray[np.floating]:
    """Round weights to `dtype`, without letting a non-zero weight underflow to zero."""
    tiny = np.finfo(dtype).tiny
    return np.where((weights != 0) & (np.abs(weights) < tiny), np.copysign(tiny, weights), weights).astype(dtype)
