"""Decides how a result that is a table is stored: its columns, and the cells in which its rows are collected."""

from __future__ import annotations

import math
from collections.abc import Iterator

from haloconv.array_io.listing import Listing
from haloconv.design.computing import FittedImage, ImageResult
from haloconv.design.extents import finest_shapes
from haloconv.design.hidden_arrays import COMPRESSION, chunks_by_size
from haloconv.design.members import Member
from haloconv.design.rows import RowSink
from haloconv.design.table_columns import table_rows
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.formats.table_format import TableFormat
from haloconv.outputs.layout import StorageLayout
from haloconv.outputs.product import StoredTable
from haloconv.outputs.tables import Batch
from haloconv.stores.store import WritableStore, join
from haloconv_workers.core.errors import JobError

_CELL_VOXELS = 1 << 23
"""The most voxels whose rows are stored as one object. Each block consists of whole cells."""


def arrange_table(
    member: Member, fitted: FittedImage, result: ImageResult, output_format: OutputFormat, store: WritableStore
) -> tuple[StoredTable, RowSink]:
    """The table of one image, and the sink that takes its rows. Raises JobError."""
    job = member.job
    if not isinstance(output_format, TableFormat):
        raise JobError(
            "the result is a table, and the path asks for an image.",
            "End the path in .csv or .parquet, or name an earlier result with of.",
            job.where("output"),
        )
    computation = result.computation
    program = computation.program
    columns, as_batch = table_rows(fitted, result.steps)
    output_format.check_table(job.first_output, columns, job.where)

    grid = result.steps.grid
    finest = finest_shapes(program, program.grids(computation.source.shape))[program.outputs[0]]
    cell = tuple(map(min, chunks_by_size(grid.shape, finest, grid.axes, _CELL_VOXELS), computation.shape))
    layout = StorageLayout(computation.shape, program.output, cell, None, COMPRESSION, 3, math.nan, "/")
    array = layout.array(store, join(member.folder, "rows"), [None] * len(cell))
    sink = RowSink.of(array, len(program.names))

    def batches(listing: Listing) -> Iterator[Batch]:
        return map(as_batch, sink.sorted_rows(listing))

    return StoredTable(array, columns, batches), sink
