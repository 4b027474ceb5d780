"""Writes the arithmetic of short Fourier transforms in vector registers.

A *row* is one complex number in each lane. In memory it is a vector of real parts, and then one of imaginary parts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from llvmlite import ir

from haloconv_workers.cpu.machine_code import Function, Pointer
from haloconv_workers.engines.cpu.volume_fft.patches import LANES, ROW

FORWARD = -1
INVERSE = 1
"""The signs of a transform's exponent."""


class Row(NamedTuple):
    real: Any
    imag: Any


class RowFunction(Function):
    """A function that computes on rows of one type of float."""

    def __init__(self, module: Any, name: str, elements: Sequence[Any], scalar: Any) -> None:
        super().__init__(module, name, elements)
        self.vector = ir.VectorType(scalar, LANES)
        self.zero = self.vector(None)

    def row(self, at: Pointer) -> Row:
        return Row(at.load(self.vector), (at + LANES).load(self.vector))

    def set_row(self, at: Pointer, row: Row) -> None:
        at.store(row.real)
        (at + LANES).store(row.imag)

    def group(self, at: Pointer) -> list[Row]:
        """As many consecutive rows as there are lanes."""
        return [self.row(at + k * ROW) for k in range(LANES)]

    def set_group(self, at: Pointer, rows: Sequence[Row]) -> None:
        for k, row in enumerate(rows):
            self.set_row(at + k * ROW, row)

    def stream_group(self, at: Pointer, rows: Sequence[Row]) -> None:
        """Store a group past the caches, so that its lines need not be read first. It must begin a line."""
        hint = self.definition.module.add_metadata([ir.IntType(32)(1)])
        for k, vector in enumerate(part for row in rows for part in row):
            store = (at + k * LANES).store(vector)
            store.align = 4 * LANES
            store.set_metadata("nontemporal", hint)

    def number(self, at: Pointer) -> Row:
        """A pair of floats as a complex number in every lane."""
        return Row(self.spread(at.load(), LANES), self.spread((at + 1).load(), LANES))

    def _multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.intrinsic(f"llvm.fmuladd.v{LANES}{self.vector.element.intrinsic_name}", self.vector, a, b, c)

    def product(self, a: Row, b: Row) -> Row:
        builder = self.builder
        real = self._multiply_add(a.real, b.real, builder.fneg(builder.fmul(a.imag, b.imag)))
        return Row(real, self._multiply_add(a.real, b.imag, builder.fmul(a.imag, b.real)))

    def conjugate(self, a: Row) -> Row:
        return Row(a.real, self.builder.fneg(a.imag))

    def _sum_and_difference(self, a: Row, b: Row) -> tuple[Row, Row]:
        return Row(*map(self.builder.fadd, a, b)), Row(*map(self.builder.fsub, a, b))

    def _turned(self, a: Row, sign: int) -> Row:
        """Times i, or -i."""
        negative = self.builder.fneg
        return Row(negative(a.imag), a.real) if sign > 0 else Row(a.imag, negative(a.real))

    def _scaled(self, a: Row, factor: float, plus: Row | None = None) -> Row:
        """`a * factor + plus`."""
        spread = self.vector([factor] * LANES)
        if plus is None:
            return Row(*(self.builder.fmul(part, spread) for part in a))
        return Row(*(self._multiply_add(part, spread, added) for part, added in zip(a, plus)))

    def _rotated(self, a: Row, turns: Fraction) -> Row:
        """`a * exp(2 pi i turns)`."""
        if not turns:
            return a
        if abs(turns) == Fraction(1, 4):
            return self._turned(a, turns.numerator)
        angle = 2 * math.pi * turns
        return self._scaled(self._turned(a, 1), math.sin(angle), self._scaled(a, math.cos(angle)))

    def transformed(self, rows: Sequence[Row], sign: int) -> list[Row]:
        """The discrete Fourier transform of a few rows, unscaled."""
        count = len(rows)
        if count % 2 == 0:
            evens, odds = (self.transformed(rows[first::2], sign) for first in (0, 1))
            odds = [self._rotated(odd, Fraction(sign * k, count)) for k, odd in enumerate(odds)]
            sums, differences = zip(*map(self._sum_and_difference, evens, odds))
            return [*sums, *differences]
        # Rows j and -j have the same cosine, and opposite sines.
        pairs = [self._sum_and_difference(rows[j], rows[-j]) for j in range(1, count // 2 + 1)]
        results = [rows[0]] * count
        for k, (own_sum, _) in enumerate(pairs, 1):
            results[0] = Row(*map(self.builder.fadd, results[0], own_sum))
            cosines, sines = rows[0], None
            for j, (total, difference) in enumerate(pairs, 1):
                angle = 2 * math.pi * j * k / count
                cosines = self._scaled(total, math.cos(angle), cosines)
                sines = self._scaled(difference, math.sin(angle), sines)
            assert sines is not None
            results[k], results[-k] = self._sum_and_difference(cosines, self._turned(sines, sign))
        return results

    def _transposed_part(self, vectors: Sequence[Any]) -> list[Any]:
        """Each round swaps one bit of the vector's number with the same bit of the lane's."""
        vectors = list(vectors)
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):
            low = [lane - bit + LANES if lane & bit else lane for lane in range(LANES)]
            high = [lane + LANES if lane & bit else lane + bit for lane in range(LANES)]
            for k in (k for k in range(LANES) if not k & bit):
                pair = vectors[k], vectors[k + bit]
                vectors[k], vectors[k + bit] = self.shuffled(*pair, low), self.shuffled(*pair, high)
        return vectors

    def transposed(self, group: Sequence[Row]) -> list[Row]:
        """A group whose rows have become its lanes."""
        return list(map(Row, *map(self._transposed_part, zip(*group))))
