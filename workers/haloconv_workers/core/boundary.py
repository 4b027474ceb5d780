"""What lies beyond an array's faces."""

from __future__ import annotations

import itertools
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

Mode = Literal["reflect", "mirror", "nearest", "wrap", "constant"]


class Boundary(NamedTuple):
    """A position that lies beyond a face in the constant mode is `cval`, whatever the other axes' modes."""

    modes: tuple[Mode, ...]
    """One for each axis of the array."""
    cval: float = 0.0

    @classmethod
    def everywhere(cls, mode: Mode, ndim: int, cval: float = 0.0) -> Boundary:
        return cls((mode,) * ndim, cval)

    @property
    def has_constant(self) -> bool:
        return "constant" in self.modes

    def with_cval(self, cval: float) -> Boundary:
        return Boundary(self.modes, cval)


def fold(index: NDArray[np.int64], size: int, mode: Mode) -> NDArray[np.int64]:
    """Map any indices into `range(size)`. Not for the constant mode."""
    if mode == "wrap":
        return index % size
    if mode == "nearest" or size == 1:
        return np.clip(index, 0, size - 1)
    if mode == "reflect":
        index = index % (2 * size)
        return np.minimum(index, 2 * size - 1 - index)
    index = index % (2 * size - 2)
    return np.minimum(index, 2 * size - 2 - index)


def extend(source: Array, region: Region, boundary: Boundary, out: Array) -> None:
    """Copy `region` of a host array into `out`, converting the dtype. The region may reach beyond the array."""
    parts = [
        [(a, b) for a, b in ((start, min(stop, 0)), (max(start, 0), min(stop, n)), (max(start, n), stop)) if a < b]
        for (start, stop), n in zip(region.spans, source.shape)
    ]
    for spans in itertools.product(*parts):
        part = Region.of(spans)
        outside = [axis for axis, (a, b) in enumerate(spans) if a < 0 or b > source.shape[axis]]
        if any(boundary.modes[axis] == "constant" for axis in outside):
            out[part.slices(region)] = boundary.cval
            continue
        slices = list(part.slices())
        picks = {axis: fold(np.arange(*spans[axis]), source.shape[axis], boundary.modes[axis]) for axis in outside}
        for axis, index in picks.items():
            slices[axis] = slice(index.min(), index.max() + 1)
        values = source[tuple(slices)]
        for axis, index in picks.items():
            values = values[(slice(None),) * axis + (index - slices[axis].start,)]
        out[part.slices(region)] = values
