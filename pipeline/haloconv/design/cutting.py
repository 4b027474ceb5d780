"""Finds the values at which a program is cut into passes, and makes the computation of each pass.

A value at a cut is stored in a hidden array, and the steps that read it run in a later stage::

    as one program:   input -> bin -> gaussian -> resample -> subtract
                        '----------------------------------------^

    as passes:        input -> bin -> [small]
                      [small] -> gaussian -> [smooth]
                      input, [smooth] -> resample -> subtract -> output

A value is stored in three cases:

- A step has marked it.
- It is coarse, and later steps read it through a wide halo, as the Gaussian reads `small`. Each block would otherwise
  read that halo at the input's resolution.
- It is coarse, and a later step spreads it over a finer grid, as `resample` does with `smooth`. Neighbouring blocks
  would otherwise each compute the same coarse voxels.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from haloconv.design.extents import finest_shapes, whole_where_wrapped
from haloconv.design.passes import Computation
from haloconv.inputs.model.image import View
from haloconv.inputs.selection.extra import ExtraInput
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import INPUT, Program, Value, pruned, result_dtypes

_WIDE_HALO = 64
"""A halo is wide if it spans at least this many voxels of the finest grid that its value was computed from."""
_COARSE = 4
"""A value is coarse if it was computed from a grid with at least this many times as many voxels."""
_SPREAD = 4
"""A step spreads a value if its result has at least this many times as many voxels."""
_VERY_COARSE = 64
"""As `_COARSE`, for a value that is spread and has no cut before it. A first cut costs a stage, so must save more."""


def _read_through_wide_halos(program: Program, grids: Mapping[Value, GridMap], marked: Collection[Value]) -> set[Value]:
    """The coarse values that later steps read through a wide halo. The nodes are visited from the last to the first."""
    finest = finest_shapes(program, grids)
    ndim = len(grids[Value(INPUT)].shape)
    # For each value, the halo of all steps up to the next cut. It is a share of each axis, so it holds on any grid.
    halos: dict[Value, list[float]] = {}
    found = set()
    for number, (step, sources) in reversed(list(enumerate(program.nodes))):
        source_shape = grids[sources[0]].shape
        downstream_halo = [0.0] * ndim
        for value in (Value(number, position) for position in range(step.results)):
            if value in marked or value not in halos:
                continue
            size = math.prod(grids[value].shape)
            is_coarse = size < math.prod(source_shape) and size * _COARSE <= math.prod(finest[value])
            if is_coarse and any(share * length >= _WIDE_HALO for share, length in zip(halos[value], finest[value])):
                found.add(value)
            else:
                downstream_halo = list(map(max, downstream_halo, halos[value]))
        halo = [share + reach / length for share, reach, length in zip(downstream_halo, step.reach(ndim), source_shape)]
        for source in sources:
            halos[source] = list(map(max, halo, halos.get(source, halo)))
    return found


def cut_values(program: Program, input_shape: Shape, marked: Collection[Value]) -> list[Value]:
    """The values that a job stores between passes, in the program's order. `marked` are those that steps ask for."""
    grids = program.grids(input_shape)
    finest = finest_shapes(program, grids)
    stored = {*marked, *_read_through_wide_halos(program, grids, marked)}
    # These values are stored, or are computed from one that is.
    follows_cut = set(stored)
    for number, (step, sources) in enumerate(program.nodes):
        for source in sources:
            size = math.prod(grids[source].shape)
            is_spread = size * _SPREAD <= math.prod(grids[Value(number)].shape)
            least_ratio = _COARSE if source in follows_cut else _VERY_COARSE
            if is_spread and size * least_ratio <= math.prod(finest[source]):
                stored.add(source)
        if any(source in follows_cut or source in stored for source in sources):
            follows_cut.update(Value(number, position) for position in range(step.results))
    # A value that no step reads goes straight to its output.
    read = {source for _, sources in program.nodes for source in sources if source.node != INPUT}
    return sorted(stored & read)


class Cutter:
    """Cuts a computation up: into one computation for each stored value, and one for the result."""

    def __init__(self, whole: Computation) -> None:
        program = whole.program
        self._whole = whole
        self.grids = program.grids(whole.source.shape)
        self._regions = program.regions(whole.window, self.grids)
        self.dtypes = result_dtypes(program.nodes, whole.input_dtypes, program.arithmetic)

    def needed(self, value: Value) -> Region:
        """The region of a value's grid that the result depends on. It spans any axis that is read across its ends."""
        return whole_where_wrapped(self._regions[value], self.grids[value].shape)

    def inputs_of(self, outputs: Sequence[Value], stored: Collection[Value]) -> list[Value]:
        """The inputs and the stored values from which these outputs are computed."""
        return pruned(self._whole.program.nodes, outputs, dict.fromkeys(stored, 0)).read

    def of_value(self, value: Value, stored: Mapping[Value, View]) -> Computation:
        """The computation of a value, with no conversion of its dtype. `stored` has the earlier hidden arrays."""
        computation = self._computation((value,), self.needed(value), stored)
        program = dataclasses.replace(
            computation.program, names=(), output=self.dtypes[value], nodata=None, hole_refusal=None
        )
        return dataclasses.replace(computation, program=program)

    def of_result(self, stored: Mapping[Value, View]) -> Computation:
        """The computation of the result, which reads the stored values."""
        return self._computation(self._whole.program.outputs, self._whole.window, stored)

    def _computation(self, outputs: Sequence[Value], window: Region, stored: Mapping[Value, View]) -> Computation:
        whole = self._whole
        read = self.inputs_of(outputs, stored)
        hidden = [value for value in read if value in stored]
        # Only the first input gets the fast readers. Choose the job's input, or else the largest stored value.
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
        # A hidden array is not strict, since it leaves out the chunks that hold only its fill value.
        extras = tuple(
            ExtraInput(stored[value], all_axes, strict=False) if value in stored else whole.extras[value.position - 1]
            for value in others
        )
        if first in stored:
            return Computation(stored[first], program, window, extras)
        return Computation(whole.source, program, window, extras, whole.strict)

    def _grid_on(self, first: Value, value: Value) -> GridMap | None:
        """How another input's grid lies on the first input's. None for an extra input on the job's input's grid."""
        own_grids = dict(enumerate(self._whole.program.input_grids))
        if first.node == value.node == INPUT:
            return own_grids.get(value.position)
        return self.grids[value].relative_to(self.grids[first])
