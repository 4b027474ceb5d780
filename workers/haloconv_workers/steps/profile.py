"""Values that change along one axis only, as an operand of a formula."""

from __future__ import annotations

from typing import NamedTuple

from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime


class Profile(NamedTuple):
    axis: int
    values: Array
    """On the host, one for each position along the axis."""

    def layout(self, shape: Shape) -> Layout:
        """That of the array that `broadcast` gives."""
        strides = tuple(self.values.itemsize if axis == self.axis else 0 for axis in range(len(shape)))
        return Layout(shape, strides, self.values.dtype)

    def broadcast(self, runtime: Runtime, shape: Shape) -> Array:
        lengths = [-1 if axis == self.axis else 1 for axis in range(len(shape))]
        return runtime.xp.broadcast_to(runtime.upload(self.values).reshape(lengths), shape)
