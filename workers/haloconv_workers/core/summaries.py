"""Summaries of cells: a few numbers for each fixed box of voxels, from which a statistic of many boxes follows.

The numbers of a summary are its *fields*. They lie side by side along the last of the reduced axes::

    voxels      |. . . . . . . .|. . . . . . . .|. . .|
    summaries   | count |  sum  | count |  sum  | count |  sum  |
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array, DType

SUM_FIELDS = 2
"""The count of valid voxels, and their sum."""
SPREAD_FIELDS = 4
"""The count, a pivot near the mean, the sum of the differences from the pivot, and the sum of their squares."""

_MOST_DIGIT_BITS = 16


def by_field(summaries: Array, axis: int, fields: int) -> Array:
    """A view of summaries that has the fields along a new first axis."""
    shape = summaries.shape
    split = summaries.reshape(*shape[:axis], shape[axis] // fields, fields, *shape[axis + 1 :])
    return split.transpose(axis + 1, *range(axis + 1), *range(axis + 2, split.ndim))


class Digit(NamedTuple):
    """One digit of the keys of some values. Keys are unsigned integers in the order of the values.

    A histogram counts the keys from `start` on, by this digit. `start` has the digits before it, which are known.
    Its fields are::

        keys below start | one count for each value of the digit | keys above | ~(least key above) | start
        '------------------- merged by adding -----------------------------'   '--- merged by maximum ---'
    """

    dtype: DType
    """The dtype of the values. It is no narrower than float32 if it is a float, and it is not bool."""
    shift: int
    """The number of bits after the digit."""

    @classmethod
    def all_of(cls, stored: DType) -> list[Digit]:
        """The digits of values of this dtype, from the first to the last."""
        dtype = np.result_type(stored, np.float32 if stored.kind == "f" else np.uint8 if stored.kind == "b" else stored)
        return [cls(dtype, shift) for shift in reversed(range(0, 8 * dtype.itemsize, _MOST_DIGIT_BITS))]

    @property
    def bins(self) -> int:
        return 1 << min(_MOST_DIGIT_BITS, 8 * self.dtype.itemsize)

    @property
    def counts(self) -> int:
        """The number of fields that are counts."""
        return self.bins + 2

    @property
    def fields(self) -> int:
        return self.counts + 2

    @property
    def key_dtype(self) -> DType:
        return np.dtype(f"u{self.dtype.itemsize}")

    @property
    def _sign(self) -> int:
        return 1 << (8 * self.dtype.itemsize - 1)

    def keys(self, values: Array) -> Array:
        """The keys of a NumPy array of values that aren't NaN."""
        bits = values.view(self.key_dtype)
        if self.dtype.kind != "f":
            return bits ^ self._sign if self.dtype.kind == "i" else bits
        # All bits of a negative float are flipped, and only the sign of a positive one.
        flips = (values.view(f"i{self.dtype.itemsize}") >> (8 * self.dtype.itemsize - 1)).view(self.key_dtype)
        flips |= self._sign
        flips ^= bits
        return flips

    def value(self, key: int) -> float:
        """The value that has this key."""
        if self.dtype.kind == "f" and key < self._sign:
            key ^= 2 * self._sign - 1
        elif self.dtype.kind != "u":
            key ^= self._sign
        return float(np.array(key, self.key_dtype).view(self.dtype))
