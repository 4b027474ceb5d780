"""Adds an output's `where` to the steps of its result."""

from __future__ import annotations

from haloconv.steps.fitted import FittedSteps
from haloconv.steps.masks import fitted_mask_name
from haloconv_workers.program import INPUT, Node, Value
from haloconv_workers.steps.unpack import Unpack
from haloconv_workers.steps.where import Where


def _is_read_as_stored(steps: FittedSteps, value: Value) -> bool:
    """True if a value is an input, or only its unpacking."""
    if value.node == INPUT:
        return True
    step, sources = steps.nodes[value.node]
    return isinstance(step, Unpack) and sources[0].node == INPUT


def masked(whole: FittedSteps, of: tuple[str | None, ...], mask_name: str, outside: float) -> FittedSteps:
    """The steps for a result that is `outside` wherever the mask is 0.

    A computed mask is stored on its own grid, so that a block can look at it before it reads anything else.
    """
    (mask,) = whole.results[mask_name].outputs
    stored = whole.stored if _is_read_as_stored(whole, mask) else whole.stored | {mask}
    (on_grid,) = whole.results[fitted_mask_name(mask_name, of[0])].outputs
    result = whole.only(*of).result
    added = [Node(Where(outside), (value, on_grid)) for name in of for value in whole.results[name].outputs]
    outputs = tuple(map(Value, range(len(whole.nodes), len(whole.nodes) + len(added))))
    grids = whole.grids | dict.fromkeys(outputs, result.grid)
    steps = whole._replace(nodes=(*whole.nodes, *added), grids=grids, stored=stored)
    return steps.with_results({None: result._replace(outputs=outputs)})
