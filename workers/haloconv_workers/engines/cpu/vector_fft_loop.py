"""A 2-D FFT correlation of fixed size in vector registers. Compiled by numba and cached on disk.

A patch lies as [strip][row][real, imaginary][lane]. A strip of neighbouring columns is transformed down its rows while
it is in the first cache, one column in each lane. The patch is then transposed for the other axis. Frequencies stay in
the order that radix-4 passes leave them, and the inverse passes take them so.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic

from haloconv_workers.engines.cpu.compiling import compiled
from haloconv_workers.engines.cpu.sizes import FFT_LANES, FFT_LENGTH
from haloconv_workers.engines.cpu.vectors import Vectors

_ROW = 2 * FFT_LANES
_STRIP = FFT_LENGTH * _ROW
_STRIPS = FFT_LENGTH // FFT_LANES


class _Complex(NamedTuple):
    real: Any
    imag: Any


class _Code(Vectors):
    """Emits the body of an intrinsic. Its first argument is an array, and `values` has them all."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        super().__init__(context, builder, signature.args[0].dtype, FFT_LANES)
        self.values = [
            context.make_array(kind)(context, builder, value) if isinstance(kind, numba.types.Array) else value
            for kind, value in zip(signature.args, values)
        ]

    def index(self, start: Any, count: int, stride: Any = None) -> Any:
        """`start + count * stride`."""
        step = start.type(count)
        return self._builder.add(start, step if stride is None else self._builder.mul(step, stride))

    def row(self, array: Any, at: Any) -> _Complex:
        return _Complex(self.load(array, at), self.load(array, self.index(at, FFT_LANES)))

    def set_row(self, value: _Complex, array: Any, at: Any) -> None:
        self.store(value.real, array, at)
        self.store(value.imag, array, self.index(at, FFT_LANES))

    def number(self, array: Any, at: Any) -> _Complex:
        """One complex number in every lane."""
        offsets = (self._builder.gep(array.data, [self.index(at, part)]) for part in (0, 1))
        return _Complex(*(self.spread(self._builder.load(offset)) for offset in offsets))

    def sum_and_difference(self, a: _Complex, b: _Complex) -> tuple[_Complex, _Complex]:
        return _Complex(*map(self._builder.fadd, a, b)), _Complex(*map(self._builder.fsub, a, b))

    def turned(self, a: _Complex, sign: int) -> _Complex:
        """Times i, or -i."""
        negative = self._builder.fneg
        return _Complex(negative(a.imag), a.real) if sign > 0 else _Complex(a.imag, negative(a.real))

    def flushed(self, vector: Any, noise: Any) -> Any:
        """Zero in the lanes whose size is under `noise`."""
        builder = self._builder
        limit = self.spread(noise)
        is_small = builder.and_(
            builder.fcmp_ordered("<", vector, limit), builder.fcmp_ordered(">", vector, builder.fneg(limit))
        )
        return builder.select(is_small, vector.type(None), vector)

    def product(self, a: _Complex, b: _Complex) -> _Complex:
        builder = self._builder
        real = self.multiply_add(a.real, b.real, builder.fneg(builder.fmul(a.imag, b.imag)))
        return _Complex(real, self.multiply_add(a.real, b.imag, builder.fmul(a.imag, b.real)))


def _emitted(emit: Callable[..., None]) -> Callable[..., None]:
    def generate(*arguments: Any) -> None:
        code = _Code(*arguments)
        emit(code, *code.values)

    return generate


def _butterfly(sign: int) -> Any:
    """Radix 4 on the rows from `at` on that are `stride` apart. Twiddles follow it forwards, and precede it back."""

    def emit(code: _Code, patch: Any, at: Any, stride: Any, roots: Any, root: Any) -> None:
        def twiddled(rows: list[_Complex]) -> list[_Complex]:
            factors = (code.number(roots, code.index(root, k - 1, root)) for k in (1, 2, 3))
            return [rows[0], *map(code.product, rows[1:], factors)]

        offsets = [code.index(at, k, stride) for k in range(4)]
        rows = [code.row(patch, offset) for offset in offsets]
        a, b, c, d = twiddled(rows) if sign > 0 else rows
        even_sum, even_difference = code.sum_and_difference(a, c)
        odd_sum, odd_difference = code.sum_and_difference(b, d)
        a, c = code.sum_and_difference(even_sum, odd_sum)
        b, d = code.sum_and_difference(even_difference, code.turned(odd_difference, sign))
        for row, offset in zip(twiddled([a, b, c, d]) if sign < 0 else [a, b, c, d], offsets):
            code.set_row(row, patch, offset)

    def typed(typing: Any, patch: Any, at: Any, stride: Any, roots: Any, root: Any) -> tuple[Any, Any]:
        return numba.void(patch, numba.intp, numba.intp, roots, numba.intp), _emitted(emit)

    return intrinsic(typed)


_forward_butterfly = _butterfly(-1)
_inverse_butterfly = _butterfly(1)


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_row(typing: Any, patch: Any, spectrum: Any, at: Any) -> tuple[Any, Any]:
    def emit(code: _Code, patch: Any, spectrum: Any, at: Any) -> None:
        code.set_row(code.product(code.row(patch, at), code.row(spectrum, at)), patch, at)

    return numba.void(patch, spectrum, numba.intp), _emitted(emit)


@intrinsic  # type: ignore[untyped-decorator]
def _copy_vector(typing: Any, source: Any, at: Any, target: Any, to: Any) -> tuple[Any, Any]:
    def emit(code: _Code, source: Any, at: Any, target: Any, to: Any) -> None:
        code.store(code.load(source, at), target, to)

    return numba.void(source, numba.intp, target, numba.intp), _emitted(emit)


@intrinsic  # type: ignore[untyped-decorator]
def _copy_flushed(typing: Any, source: Any, at: Any, target: Any, to: Any, noise: Any) -> tuple[Any, Any]:
    def emit(code: _Code, source: Any, at: Any, target: Any, to: Any, noise: Any) -> None:
        code.store(code.flushed(code.load(source, at), noise), target, to)

    return numba.void(source, numba.intp, target, numba.intp, source.dtype), _emitted(emit)


@intrinsic  # type: ignore[untyped-decorator]
def _transpose_square(typing: Any, source: Any, at: Any, target: Any, to: Any) -> tuple[Any, Any]:
    """One part of as many rows as there are lanes. Each round zips the first half of them with the second."""

    def emit(code: _Code, source: Any, at: Any, target: Any, to: Any) -> None:
        rows = [code.load(source, code.index(at, i * _ROW)) for i in range(FFT_LANES)]
        half = FFT_LANES // 2
        for _ in range(half.bit_length()):
            rows = [zipped for pair in zip(rows[:half], rows[half:]) for zipped in code.zipped(*pair)]
        for i, row in enumerate(rows):
            code.store(row, target, code.index(to, i * _ROW))

    return numba.void(source, numba.intp, target, numba.intp), _emitted(emit)


@compiled
def _transform(patch: Any, strip: int, roots: Any, is_forward: bool) -> None:
    """`roots` has the complex roots of unity in the transform's direction, as pairs."""
    quarter = FFT_LENGTH // 4 if is_forward else 1
    while 0 < quarter < FFT_LENGTH:
        turn = FFT_LENGTH // (2 * quarter)
        for first in range(0, FFT_LENGTH, 4 * quarter):
            for j in range(quarter):
                at = strip * _STRIP + (first + j) * _ROW
                if is_forward:
                    _forward_butterfly(patch, at, quarter * _ROW, roots, j * turn)
                else:
                    _inverse_butterfly(patch, at, quarter * _ROW, roots, j * turn)
        quarter = quarter // 4 if is_forward else 4 * quarter


@compiled
def _transpose_into(target: Any, strip: int, source: Any) -> None:
    for other in range(_STRIPS):
        for part in range(0, _ROW, FFT_LANES):
            at = other * _STRIP + strip * FFT_LANES * _ROW + part
            _transpose_square(source, at, target, strip * _STRIP + other * FFT_LANES * _ROW + part)


@compiled
def correlate_band(
    band: Any, count: int, steps: Any, spectrum: Any, roots: Any, work: Any, noise: Any, out: Any
) -> bool:
    """Overlap-save on `count` patches side by side. Each has a second below it as its imaginary part.

    `band` and `out` are 2-D with rows of one length. Outputs under `noise` become zero. Returns False on meeting a
    value that isn't finite.
    """
    step_y, step_x = steps
    forward_roots, inverse_roots = roots
    patch, transposed = work
    pitch = band.shape[1]
    for left in range(0, count * step_x, step_x):
        for strip in range(_STRIPS):
            for row in range(FFT_LENGTH):
                for part in range(2):
                    at = (row + part * step_y) * pitch + left + strip * FFT_LANES
                    _copy_vector(band, at, patch, strip * _STRIP + row * _ROW + part * FFT_LANES)
            _transform(patch, strip, forward_roots, True)
        for strip in range(_STRIPS):
            _transpose_into(transposed, strip, patch)
            _transform(transposed, strip, forward_roots, True)
            # These are the sums of the two patches' values.
            if strip == 0 and not np.isfinite(transposed[0] + transposed[FFT_LANES]):
                return False
            for row in range(FFT_LENGTH):
                _multiply_row(transposed, spectrum, strip * _STRIP + row * _ROW)
            _transform(transposed, strip, inverse_roots, False)
        # The last strip reaches beyond the patch's outputs, and the next patch overwrites that.
        for strip in range(-(-step_x // FFT_LANES)):
            _transpose_into(patch, strip, transposed)
            _transform(patch, strip, inverse_roots, False)
            for row in range(step_y):
                for part in range(2):
                    to = (row + part * step_y) * pitch + left + strip * FFT_LANES
                    _copy_flushed(patch, strip * _STRIP + row * _ROW + part * FFT_LANES, out, to, noise)
    return True
