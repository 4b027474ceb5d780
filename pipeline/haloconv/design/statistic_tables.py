"""Makes a table of results that are statistics or profiles, for an output that is a CSV or Parquet file."""

from __future__ import annotations

from collections.abc import Sequence

from haloconv.axes.axis import spatial
from haloconv.steps.fitted import FittedSteps
from haloconv.steps.graph import Several, TableResult
from haloconv.steps.kinds.peaks import VALUE
from haloconv.steps.masks import fitted_mask_name
from haloconv.steps.value_grid import ValueGrid
from haloconv_workers.program import Node, Value
from haloconv_workers.steps.expression import Expression, source_tree

ROWS = "the rows"
"""The name of the table among a job's fitted results."""


def is_no_image(grid: ValueGrid) -> bool:
    """True if a result extends along at most one axis of space, as a statistic, a spectrum or a profile does."""
    return sum(grid.window.shape[axis] > 1 for axis in spatial(grid.axes)) <= 1


def with_table(all_steps: FittedSteps, of: Sequence[str | None], mask: str | None) -> FittedSteps:
    """The steps with one more result, ROWS: a table with a row for each valid voxel of the first of these results.

    `mask` is the name that `output.where` gives. Raises JobError.
    """
    joined = all_steps.only(*of).result
    names = joined.names or (of[0] or VALUE,)
    first, *others = (value for name in of for value in all_steps.results[name].outputs)
    # A table's rows are where its first array is not NaN, so that array must be a float.
    as_float = Node(Expression((source_tree(0),), wide=True), (first,))
    outputs = Value(len(all_steps.nodes)), *others
    units = tuple(unit for name in of for unit in all_steps.results[name].units)
    table = TableResult(Several(dict(zip(names, outputs))), units)
    results = all_steps.results | {ROWS: joined._replace(outputs=outputs, names=names, table=table)}
    if mask is not None:
        results[fitted_mask_name(mask, ROWS)] = results[fitted_mask_name(mask, of[0])]
    grids = all_steps.grids | {outputs[0]: joined.grid}
    return all_steps._replace(nodes=(*all_steps.nodes, as_float), results=results, grids=grids)
