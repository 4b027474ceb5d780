"""A Parquet file. Its footer has the provenance, and each column's field has its unit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from haloconv.base.extras import require
from haloconv.outputs.formats.table_format import TableFormat
from haloconv.outputs.provenance import PROVENANCE, provenance_text
from haloconv.outputs.tables import Column, Table
from haloconv.settings.output import Output
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.layout import Array

_GROUP_ROWS = 1 << 18
"""Small batches are gathered into row groups of this size, since the footer grows with the number of groups."""
_DEFAULT_COMPRESSION = "snappy"
"""The compression that every reader of Parquet has."""


def _field(arrow: Any, column: Column) -> Any:
    kind = arrow.from_numpy_dtype(column.dtype) if column.dtype.kind in "biuf" else arrow.string()
    metadata = {"unit": column.unit, "description": column.description}
    return arrow.field(column.name, kind, metadata={key: value for key, value in metadata.items() if value})


def _row_groups(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Arrow's batches, in lists that each have enough rows for a row group. The last list may have fewer."""
    group = []
    rows = 0
    for batch in batches:
        if len(batch):
            group.append(batch)
            rows += len(batch)
        if rows >= _GROUP_ROWS:
            yield group
            group, rows = [], 0
    if group:
        yield group


class Parquet(TableFormat):
    title = "Parquet"
    suffixes = (".parquet",)
    library = ("pyarrow.parquet", "parquet")
    compressors = MappingProxyType({"gzip": "gzip", "zstd": "zstd"})

    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"PAR1")

    def write_table(self, path: str, table: Table, spec: Output, provenance: dict[str, Any]) -> None:
        arrow = require("pyarrow", "parquet", "Writing Parquet")
        fields = [_field(arrow, column) for column in table.columns]
        schema = arrow.schema(fields, {PROVENANCE: provenance_text(provenance)})
        options: dict[str, Any] = {"compression": "none" if spec.compressor else _DEFAULT_COMPRESSION}
        if spec.compressor and (compression := self.compression(spec)):
            options = {"compression": compression, "compression_level": spec.compressor.level}
        # Arrow would share an array's memory, which the source of the batches may use again.
        batches = (arrow.record_batch([values.copy() for values in batch], schema) for batch in table.batches())
        # Python opens the file, since pyarrow would take some paths for URLs.
        with open(path, "xb") as file, self.module().ParquetWriter(file, schema, **options) as writer:
            for group in _row_groups(batches):
                writer.write_table(arrow.Table.from_batches(group))

    def read_numbers(self, path: str, columns: int) -> Iterator[Array]:
        with open(path, "rb") as file:
            for batch in self.module().ParquetFile(file).iter_batches():
                yield np.array([own.to_numpy(zero_copy_only=False) for own in batch.columns[:columns]], np.float64)

    def _footer(self, stored: StoredFile) -> Any:
        with stored.open() as file:
            return self.module().read_metadata(file)

    def check_whole(self, stored: StoredFile) -> None:
        """The footer is written last, and a file that is cut short has none."""
        self._footer(stored)

    def read_provenance(self, stored: StoredFile) -> str | None:
        text: bytes | None = (self._footer(stored).metadata or {}).get(PROVENANCE.encode())
        return text.decode() if text else None
