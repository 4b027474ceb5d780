"""Adds an output's `where` to the steps of its result."""

from __future__ import annotations

from haloconv.base.amounts import format_shape
from haloconv.steps.fitted import FittedSteps
from haloconv.steps.value_grid import ValueGrid
from haloconv_workers.core.errors import JobError
from haloconv_workers.program import INPUT, Node, Value
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.unpack import Unpack
from haloconv_workers.steps.where import Where


def _onto(mask: ValueGrid, grid: ValueGrid) -> Step | None:
    """The step that brings a mask onto a result's grid, or None if it lies on that grid already."""
    if mask.map.is_close(grid.map) and not mask.mismatch:
        return None
    cause = f"the mask ({format_shape(mask.shape)}) and the result ({format_shape(grid.shape)}) lie on different grids."
    raise JobError(cause, "Bring the mask onto the result's grid with the step resample.")


def _is_read_as_stored(steps: FittedSteps, value: Value) -> bool:
    """True if a value is an input, or only its unpacking."""
    return value.node == INPUT or isinstance(steps.nodes[value.node].step, Unpack)


def masked(whole: FittedSteps, of: tuple[str | None, ...], mask_name: str, outside: float) -> FittedSteps:
    """The steps for a result that is `outside` wherever the mask is 0. Raises JobError.

    A computed mask is stored, so that a block can look at it before it reads anything else.
    """
    found = whole.results[mask_name]
    if found.table or found.names:
        what = "a table" if found.table else f"{len(found.names)} arrays"
        raise JobError(f"{mask_name} is {what}, and a mask is one array.", "Name a single array.")
    values = tuple(value for name in of for value in whole.results[name].outputs)
    result = whole.only(*of).result
    (mask,) = found.outputs
    stored = whole.stored if _is_read_as_stored(whole, mask) else whole.stored | {mask}
    nodes = list(whole.nodes)
    grids = dict(whole.grids)

    def add(step: Step, *sources: Value) -> Value:
        nodes.append(Node(step, sources))
        grids[Value(len(nodes) - 1)] = result.grid
        return Value(len(nodes) - 1)

    if onto := _onto(found.grid, result.grid):
        mask = add(onto, mask)
    outputs = tuple(add(Where(outside), value, mask) for value in values)
    steps = whole._replace(nodes=tuple(nodes), grids=grids, stored=stored)
    return steps.with_results({None: result._replace(outputs=outputs)})
