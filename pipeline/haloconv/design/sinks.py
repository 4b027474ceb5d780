"""A sink takes what the blocks of a pass compute, and says which stored objects each block gives.

The planner asks a sink for its smallest block and its bytes. The audit asks it what is stored, and what a block lacks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from haloconv.array_io.in_place.array import InPlaceArray
from haloconv.array_io.listing import Listing
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.outputs.arrangement import Arrangement
from haloconv_workers.core.region import Region, Shape

_INTEGER_TOLERANCE = 1e-12
"""The relative difference within which a computed constant counts as an integer array's fill value."""
_COSTLY_ROW_BYTES = 2048
"""Writing rows of so many bytes one by one takes about as long as reading and filtering them."""


@dataclass(frozen=True)
class ArraySink:
    """A Zarr array, of which each block writes whole objects."""

    array: ZarrArray
    arrangement: Arrangement

    @property
    def unit(self) -> Shape:
        """The smallest block that covers whole objects of the array."""
        return self.arrangement.covering(self.array.objects)

    @property
    def keeps_axes(self) -> bool:
        """True if a block lies in the array as it was computed."""
        return self.arrangement == Arrangement(tuple(range(len(self.array.shape))))

    def result_shape(self, block: Shape) -> Shape:
        """The shape of the array that a block of this shape is computed into."""
        return self.arrangement.result_shape(block)

    def copied_bytes(self, block: Shape) -> int:
        """The most bytes that storing a block of this shape copies on the host, apart from its encoding."""
        return 0 if self.arrangement.merged_into is None else self.block_bytes(block)

    def block_bytes(self, block: Shape) -> int:
        """The bytes of the result of a block of this shape, before compression."""
        return math.prod(self.result_shape(block)) * self.array.dtype.itemsize

    def row_cost(self, block: Shape) -> float:
        """The cost of writing a block's rows one by one, where computing it costs 1.

        That is needed only in a file without tiles, for a block that is narrower than the array.
        """
        array = self.array
        if not isinstance(array, InPlaceArray) or array.raw.tile:
            return 0
        width = self.arrangement.stored(Region.whole(block)).shape[-1]
        return 0 if width >= array.shape[-1] else _COSTLY_ROW_BYTES / (width * array.dtype.itemsize)

    def keys_in(self, block: Region) -> list[str]:
        """The keys of a block's objects."""
        return self.array.keys_in(self.arrangement.stored(block))

    def list_objects(self) -> Listing:
        """List all of the sink's stored objects. Raises OSError."""
        return self.array.list_objects([range(length) for length in self.array.shape])

    def absent_in(self, listing: Listing, block: Region) -> int:
        """The number of a block's objects that a listing of the sink lacks."""
        return listing.absent_in(self.arrangement.stored(block))

    def leaves_out(self, value: float) -> bool:
        """True if a block that holds only this value needs no objects, because readers then get the value anyway."""
        fill = self.array.fill
        dtype = self.array.dtype
        # Some readers give a format 2 array that has no fill value anything at all for a missing chunk.
        if self.array.metadata["fill_value"] is None or isinstance(fill, complex):
            return False
        if math.isnan(value):
            return math.isnan(fill)
        tolerance = float(np.finfo(dtype).eps) / 2 if dtype.kind == "f" else _INTEGER_TOLERANCE
        return math.isclose(value, fill, rel_tol=tolerance)
