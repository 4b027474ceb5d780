"""Writes the three sweeps of the CPU's 3-D FFT, and compiles them once for each process and dtype.

A real plane becomes a complex one of half the height: its upper half is the real part, and its lower half the imaginary
part. Row `y` is then *twisted*, which is to multiply it by `exp(i pi y / height)`. Products of such transforms give a
correlation that changes its sign where it wraps round, and overlap-save keeps no output that wraps.

A *strip* is a run of rows that fits a core's first cache. It is transformed in place, with one column in each lane.
Frequencies stay in the order in which the passes leave them, and the inverse passes take them so. The last pass works
on *groups* of as many rows as there are lanes. It needs no twiddles, and is joined to whatever follows it.

Spectra lie as [column][plane][group], so that the sweep across the planes reads one stretch of memory for each column.
Several threads may call a sweep with the same `counter`, and then share its planes or columns.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from llvmlite import ir

from haloconv_workers.core.layout import DType
from haloconv_workers.cpu.machine_code import INDEX, Integer, MachineCode, Pointer, scalar_type
from haloconv_workers.engines.cpu.flat_arrays import CONSTANT
from haloconv_workers.engines.cpu.volume_fft.butterflies import FORWARD, INVERSE, Row, RowFunction
from haloconv_workers.engines.cpu.volume_fft.patches import GROUP, LANES, RADICES, ROW

Floats: TypeAlias = Pointer
Integers: TypeAlias = Pointer

_ROWS_AHEAD = 4
"""A source's rows are fetched this many rows before they are copied."""
_GROUPS_AHEAD = 8
"""The same for the groups of a plane's spectrum."""


class _Plane(NamedTuple):
    """The table that describes a plane and a thread's two copies of it. Pitches count floats."""

    half: Integer
    """Half of its height."""
    width: Integer
    pitch: Integer
    turned_pitch: Integer
    """From one strip of the transposed copy to the next."""

    @classmethod
    def read(cls, table: Integers) -> _Plane:
        return cls(*(table[i] for i in range(len(cls._fields))))


def _passes(sign: int, code: RowFunction, strip: Floats, passes: Integers, twiddles: Floats) -> None:
    """All passes but the last, as `passes_of` gives them. Twiddles follow a butterfly forwards, and precede it back."""
    count = passes[0]
    with code.loop(0, count) as turn:
        entry = passes + 1 + (turn if sign == FORWARD else count - 1 - turn) * 4
        radix, blocks, span, first = (entry[i] for i in range(4))
        for known in RADICES:
            with (
                code.builder.if_then(radix.compared("==", known)),
                code.loop(0, blocks) as block,
                code.loop(0, span) as place,
            ):
                start = strip + (block * span * known + place) * ROW
                addresses = [start + span * (k * ROW) for k in range(known)]
                factors = twiddles + first + place * (2 * (known - 1))
                rows = list(map(code.row, addresses))
                if sign == INVERSE:
                    for k in range(1, known):
                        rows[k] = code.product(rows[k], code.conjugate(code.number(factors + 2 * (k - 1))))
                for k, row in enumerate(code.transformed(rows, sign)):
                    is_twiddled = k and sign == FORWARD
                    code.set_row(
                        addresses[k], code.product(row, code.number(factors + 2 * (k - 1))) if is_twiddled else row
                    )


def forward(code: RowFunction, strip: Floats, passes: Integers, twiddles: Floats) -> None:
    _passes(FORWARD, code, strip, passes, twiddles)


def inverse(code: RowFunction, strip: Floats, passes: Integers, twiddles: Floats) -> None:
    _passes(INVERSE, code, strip, passes, twiddles)


def gather(
    code: RowFunction,
    source: Floats,
    start: Integer,
    rows: Integers,
    columns: Integers,
    box: Integers,
    cval: Floats,
    geometry: Integers,
    plane: Floats,
) -> None:
    """Fill a plane from the one at `start` in a flat source, by the tables of its rows' and columns' positions.

    `box` has the lengths of those tables, and the span of the columns that lie side by side. Zeros lie beyond them.
    """
    builder = code.builder
    shape = _Plane.read(geometry)
    height, width, left, right = (box[i] for i in range(4))
    in_vectors = (right - left) // LANES * LANES
    constant = cval.load()
    with code.loop(0, height) as y:
        line = plane + y * shape.pitch
        is_constant = builder.or_(start.compared("==", CONSTANT), rows[y].compared("==", CONSTANT))
        with builder.if_else(is_constant) as (outside, inside):
            with outside, code.loop(0, shape.width, LANES) as x:
                (line + x).store(code.spread(constant, LANES))
            with inside:
                values = source + start + rows[y]
                ahead = source + start + rows[(y + _ROWS_AHEAD).at_most(height - 1)]
                with code.loop(width // LANES * LANES, shape.width, LANES) as x:
                    (line + x).store(code.zero)
                with code.loop(left, left + in_vectors, LANES) as x:
                    code.prefetch(ahead + columns[x])
                    (line + x).store((values + columns[x]).load(code.vector))
                for first, stop in ((0, left), (left + in_vectors, width)):
                    with code.loop(first, stop) as x:
                        (line + x).store(constant)
                        with builder.if_then(columns[x].compared("!=", CONSTANT)):
                            (line + x).store((values + columns[x]).load())
    with code.loop(height, shape.half * 2) as y, code.loop(0, shape.width, LANES) as x:
        (plane + y * shape.pitch + x).store(code.zero)


def forward_planes(
    code: RowFunction,
    counter: Integers,
    source: Floats,
    starts: Integers,
    count: Integer,
    rows: Integers,
    columns: Integers,
    box: Integers,
    cval: Floats,
    spectra: Floats,
    column_pitch: Integer,
    twists: Floats,
    geometry: Integers,
    y_passes: Integers,
    y_twiddles: Floats,
    x_passes: Integers,
    x_twiddles: Floats,
    plane: Floats,
    turned: Floats,
    strip: Floats,
) -> None:
    """Transform the `count` planes that begin at `starts` in a source, into consecutive planes of `spectra`."""
    shape = _Plane.read(geometry)
    across, down = shape.width // LANES, shape.half // LANES
    with code.shared_loop(counter, count) as (z, _):
        code.call("gather", source, starts[z], rows, columns, box, cval, geometry, plane)
        with code.loop(0, across) as x:
            with code.loop(0, shape.half) as y:
                upper = plane + y * shape.pitch + x * LANES
                values = Row(upper.load(code.vector), (upper + shape.half * shape.pitch).load(code.vector))
                code.set_row(strip + y * ROW, code.product(values, code.number(twists + y * 2)))
            code.call("forward", strip, y_passes, y_twiddles)
            with code.loop(0, down) as y:
                group = code.transformed(code.group(strip + y * GROUP), FORWARD)
                code.set_group(turned + y * shape.turned_pitch + x * GROUP, code.transposed(group))
        with code.loop(0, down) as y:
            own = turned + y * shape.turned_pitch
            code.call("forward", own, x_passes, x_twiddles)
            with code.loop(0, across) as x:
                group = code.transformed(code.group(own + x * GROUP), FORWARD)
                code.stream_group(spectra + (y * across + x) * column_pitch + z * GROUP, group)
    # Other threads must see the streamed values.
    code.builder.fence("seq_cst")


def _load_column(
    code: RowFunction, first: Floats, low: Integer | int, high: Integer, depth: Integer, strip: Floats
) -> None:
    """Fill a strip with one row from each of the planes `low` to `high`, and with zeros for the others."""
    with code.loop(low, high) as z:
        code.set_row(strip + z * ROW, code.row(first + z * GROUP))
    for start, stop in ((0, low), (high, depth)):
        with code.loop(start, stop) as z:
            code.set_row(strip + z * ROW, Row(code.zero, code.zero))


def correlate_columns(
    code: RowFunction,
    counter: Integers,
    spectra: Floats,
    column_pitch: Integer,
    count: Integer,
    low: Integer,
    high: Integer,
    outputs: Integer,
    weights: Floats,
    weights_pitch: Integer,
    taps: Integer,
    depth: Integer,
    passes: Integers,
    twiddles: Floats,
    strip: Floats,
    factors: Floats,
) -> None:
    """Correlate `count` columns across the planes, in place. Only the planes `low` to `high` aren't zero.

    The weights are transformed along this axis as they are needed. That is about as quick as reading their whole
    transform from memory, and only as many planes are stored as the weights have.
    """
    with code.shared_loop(counter, count) as (column, following), code.loop(0, LANES) as row:
        own = spectra + column * column_pitch
        own_weights = weights + column * weights_pitch
        _load_column(code, own_weights + row * ROW, 0, taps, depth, factors)
        code.call("forward", factors, passes, twiddles)
        # While a column is computed, the next is fetched, a few lines at a time.
        with code.loop(0, taps) as tap:
            code.prefetch(weights + following * weights_pitch + (row * taps + tap) * ROW)
        ahead = spectra + following * column_pitch + row * depth * ROW
        with code.loop(0, depth * ROW, GROUP) as at:
            code.set_group(factors + at, code.transformed(code.group(factors + at), FORWARD))
            for line in range(0, LANES, 2):
                code.prefetch(ahead + at + line * ROW)
        _load_column(code, own + row * ROW, low, high, depth, strip)
        code.call("forward", strip, passes, twiddles)
        with code.loop(0, depth * ROW, GROUP) as at:
            group = code.transformed(code.group(strip + at), FORWARD)
            products = [code.product(own, code.conjugate(by)) for own, by in zip(group, code.group(factors + at))]
            code.set_group(strip + at, code.transformed(products, INVERSE))
            for line in range(1, LANES, 2):
                code.prefetch(ahead + at + line * ROW)
        code.call("inverse", strip, passes, twiddles)
        with code.loop(0, outputs) as z:
            code.set_row(own + row * ROW + z * GROUP, code.row(strip + z * ROW))


def inverse_planes(
    code: RowFunction,
    counter: Integers,
    spectra: Floats,
    column_pitch: Integer,
    count: Integer,
    rows: Integer,
    columns: Integer,
    formula: Integers,
    constants: Floats,
    twists: Floats,
    geometry: Integers,
    y_passes: Integers,
    y_twiddles: Floats,
    x_passes: Integers,
    x_twiddles: Floats,
    table: Integers,
    plane: Floats,
    turned: Floats,
    strip: Floats,
) -> None:
    """Transform `count` planes back. The code of a `CompiledFormula` then takes the first rows and columns of each."""
    shape = _Plane.read(geometry)
    across, down = shape.width // LANES, shape.half // LANES
    with code.shared_loop(counter, count) as (z, _):
        with code.loop(0, down) as y:
            own = turned + y * shape.turned_pitch
            with code.loop(0, across) as x:
                stored = spectra + (y * across + x) * column_pitch + z * GROUP
                for line in range(LANES):
                    code.prefetch(stored + column_pitch * _GROUPS_AHEAD + line * ROW)
                code.set_group(own + x * GROUP, code.transformed(code.group(stored), INVERSE))
            code.call("inverse", own, x_passes, x_twiddles)
        with code.loop(0, (columns + (LANES - 1)) // LANES) as x:
            with code.loop(0, down) as y:
                group = code.transposed(code.group(turned + y * shape.turned_pitch + x * GROUP))
                code.set_group(strip + y * GROUP, code.transformed(group, INVERSE))
            code.call("inverse", strip, y_passes, y_twiddles)
            with code.loop(0, shape.half) as y:
                values = code.product(code.row(strip + y * ROW), code.number(twists + y * 2))
                upper = plane + y * shape.pitch + x * LANES
                upper.store(values.real)
                (upper + shape.half * shape.pitch).store(values.imag)
        code.call_at(formula, table, constants, z, z + 1, rows, columns)


_FUNCTIONS: tuple[Callable[..., None], ...] = (
    forward,
    inverse,
    gather,
    forward_planes,
    correlate_columns,
    inverse_planes,
)
"""Each writes a function of its own name, whose arguments are its parameters after `code`."""


@functools.cache
def compiled_sweeps(dtype: DType) -> MachineCode:
    module = ir.Module()
    scalar = scalar_type(dtype)
    elements = {"Floats": scalar, "Integers": INDEX, "Integer": None}
    for write in _FUNCTIONS:
        _, *parameters = inspect.signature(write).parameters.values()
        code = RowFunction(module, write.__name__, [elements[own.annotation] for own in parameters], scalar)
        write(code, *code.arguments)
        code.builder.ret_void()
    return MachineCode(module)
