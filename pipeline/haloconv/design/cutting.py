"""Finds the values at which a program is cut into passes, and makes the computation of each part.

A value at a cut is stored in a hidden array, and the steps that read it run in a later stage::

    as one program:   input -> bin -> gaussian -> resample -> subtract
                        '----------------------------------------^

    as passes:        input -> bin -> [small]
                      [small] -> gaussian -> [smooth]
                      input, [smooth] -> resample -> subtract -> output
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from haloconv.design.passes import Computation
from haloconv.inputs.model.image import View
from haloconv.inputs.selection.extra import ExtraInput
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.program import INPUT, Program, Value, pruned, result_dtypes

_WIDE_HALO = 64
"""A coarse value is stored if its readers' halo spans at least so many voxels of the grid that it was made from."""
_COARSE = 4
"""A value is coarse if it was made from a grid with at least so many times its voxels."""
_VERY_COARSE = 64
"""A value that is so many times coarser is always stored before it is spread over a finer grid."""


def finest_shapes(program: Program, grids: Mapping[Value, GridMap]) -> dict[Value, Shape]:
    """For each value, the shape of the largest grid among its own and those that it is computed from."""
    finest = {value: grid.shape for value, grid in grids.items()}
    for number, (step, sources) in enumerate(program.nodes):
        for position in range(step.results):
            value = Value(number, position)
            finest[value] = max((finest[own] for own in (value, *sources)), key=math.prod)
    return finest


def finest_shape(program: Program, volume: Shape) -> Shape:
    """The shape of the largest grid that a program's result lies on, or is computed from."""
    finest = finest_shapes(program, program.grids(volume))
    return max((finest[output] for output in program.outputs), key=math.prod)


def result_halo(program: Program, volume: Shape) -> Shape:
    """About how far a block reads the first input beyond itself, in voxels of the result."""
    grid = program.output_grid(volume)
    # Where no formula gives the reach, the needs of the middle voxel show it.
    read = program.needs(Region.of([(length // 2, length // 2 + 1) for length in grid.shape]), volume).shape
    sizes = [math.hypot(*column) for column in zip(*grid.matrix)]
    return tuple(
        ceil_div(reach.halo, reach.scale) if reach.is_exact else int(length / size) // 2
        for reach, length, size in zip(program.reaches(volume), read, sizes)
    )


def within_faces(region: Region, shape: Shape) -> Region:
    """The region, made whole along each axis on which it runs round a face."""
    return Region.of([(a, b) if a >= 0 and b <= n else (0, n) for (a, b), n in zip(region.spans, shape)])


def _read_through_wide_halos(program: Program, grids: Mapping[Value, GridMap], marked: Collection[Value]) -> set[Value]:
    """The coarse values for which each block would otherwise read far around itself."""
    finest = finest_shapes(program, grids)
    ndim = len(grids[Value(INPUT)].shape)
    # A halo is a share of an axis's length here, so that it means the same on every grid.
    halos: dict[Value, list[float]] = {}
    found = set()
    for number, (step, sources) in reversed(list(enumerate(program.nodes))):
        source_shape = grids[sources[0]].shape
        later = [0.0] * ndim
        for value in (Value(number, position) for position in range(step.results)):
            if value in marked or value not in halos:
                continue
            size = math.prod(grids[value].shape)
            is_coarse = size < math.prod(source_shape) and size * _COARSE <= math.prod(finest[value])
            if is_coarse and any(share * length >= _WIDE_HALO for share, length in zip(halos[value], finest[value])):
                found.add(value)
            else:
                later = list(map(max, later, halos[value]))
        halo = [share + reach / length for share, reach, length in zip(later, step.reach(ndim), source_shape)]
        for source in sources:
            halos[source] = list(map(max, halo, halos.get(source, halo)))
    return found


def cut_values(program: Program, volume: Shape, marked: Collection[Value]) -> list[Value]:
    """The values that a job stores between passes, in the program's order. `marked` are those that steps ask for."""
    grids = program.grids(volume)
    finest = finest_shapes(program, grids)
    stored = {*marked, *_read_through_wide_halos(program, grids, marked)}
    follows_cut = set(stored)
    for number, (step, sources) in enumerate(program.nodes):
        for source in sources:
            size = math.prod(grids[source].shape)
            is_spread = size * _COARSE <= math.prod(grids[Value(number)].shape)
            least_ratio = _COARSE if source in follows_cut else _VERY_COARSE
            if is_spread and size * least_ratio <= math.prod(finest[source]):
                stored.add(source)
        if any(source in follows_cut or source in stored for source in sources):
            follows_cut.update(Value(number, position) for position in range(step.results))
    # A value that no step reads goes straight to its output.
    read = {source for _, sources in program.nodes for source in sources if source.node != INPUT}
    return sorted(stored & read)


class Parts:
    """Makes the computations into which one computation is cut."""

    def __init__(self, whole: Computation) -> None:
        program = whole.program
        self._whole = whole
        self.grids = program.grids(whole.source.shape)
        self._regions = program.regions(whole.window, self.grids)
        self.dtypes = result_dtypes(program.nodes, whole.input_dtypes, program.arithmetic)

    def needed(self, value: Value) -> Region:
        """The part of a value's grid that the result depends on. An axis that is read round its faces is whole."""
        return within_faces(self._regions[value], self.grids[value].shape)

    def inputs_of(self, outputs: Sequence[Value], stored: Collection[Value]) -> list[Value]:
        """The inputs and the stored values from which these outputs are computed."""
        nodes = self._whole.program.nodes
        kept = pruned(nodes, outputs, dict.fromkeys(stored, 0)).kept
        read = {*outputs, *(source for number in kept for source in nodes[number].sources)}
        return sorted(value for value in read if value.node == INPUT or value in stored)

    def of_value(self, value: Value, stored: Mapping[Value, View]) -> Computation:
        """The computation of a value that is to be stored as it is. `stored` has the values before it."""
        part = self._part((value,), self.needed(value), stored)
        program = dataclasses.replace(part.program, names=(), output=self.dtypes[value], nodata=None, hole_refusal=None)
        return dataclasses.replace(part, program=program)

    def of_result(self, stored: Mapping[Value, View]) -> Computation:
        """The computation of the result, which reads the stored values."""
        return self._part(self._whole.program.outputs, self._whole.window, stored)

    def _part(self, outputs: Sequence[Value], window: Region, stored: Mapping[Value, View]) -> Computation:
        whole = self._whole
        read = self.inputs_of(outputs, stored)
        hidden = [value for value in read if value in stored]
        # The source gets the fast readers, so it is the job's input or else the largest stored value.
        first = Value(INPUT)
        if hidden and first not in read:
            first = max(hidden, key=lambda value: math.prod(self.grids[value].shape))
        others = [value for value in read if value != first]
        positions = {value: position for position, value in enumerate([first, *others])}
        nodes, values, _ = pruned(whole.program.nodes, outputs, positions)
        input_grids = (None, *(self._grid_on(first, value) for value in others))
        program = dataclasses.replace(
            whole.program,
            nodes=nodes,
            outputs=tuple(values[output] for output in outputs),
            input_grids=input_grids if any(input_grids) else (),
        )
        all_axes = tuple(range(len(window.shape)))
        extras = tuple(
            ExtraInput(stored[value], all_axes, strict=False) if value in stored else whole.extras[value.position - 1]
            for value in others
        )
        if first in stored:
            return Computation(stored[first], program, window, extras)
        return Computation(whole.source, program, window, extras, whole.strict)

    def _grid_on(self, first: Value, value: Value) -> GridMap | None:
        """How an input of a part lies on the part's first input. None for an extra input that follows the job's."""
        own_grids = dict(enumerate(self._whole.program.input_grids))
        if first.node == value.node == INPUT:
            return own_grids.get(value.position)
        return self.grids[value].relative_to(self.grids[first])
