"""A CSV file: one line of column names, and then the rows.

Any other line would stop some reader, so the provenance and the units lie beside the file, in `NAME.csv-metadata.json`.
That is the name and the form that the W3C's "CSV on the Web" gives to a table's metadata. The sidecar also has the
file's size and digest, by which a finished file is recognised.
"""

from __future__ import annotations

import csv
import hashlib
import itertools
import json
import os
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from haloconv.base.documents import parse_json
from haloconv.outputs.formats.file_format import check_length
from haloconv.outputs.formats.table_format import TableFormat
from haloconv.outputs.provenance import PROVENANCE
from haloconv.outputs.tables import Column, Table
from haloconv.settings.output import Output
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.layout import Array

_SIDECAR = "-metadata.json"
_PROVENANCE_KEY = "prov:wasGeneratedBy"
_BYTES_KEY = "dcat:byteSize"
_DIGEST_KEY = "schema:sha256"
_FORMULA_STARTS = ("=", "+", "-", "@")
_ROWS_AT_ONCE = 4096
"""The rows that are turned into text together. Text takes many times the memory of numbers."""
_DIGESTED_BYTES = 256 << 10
_DATATYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "double"}


def _as_text(text: str) -> str:
    """A cell's text, after an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")) else text


def _cells(values: Array) -> Sequence[str]:
    """The cells of a column. A number has the fewest digits that give it back exactly, and a hole is empty."""
    if values.dtype.kind not in _DATATYPES:
        return [_as_text(str(value)) for value in values]
    if values.dtype.kind == "b":
        return ["true" if value else "false" for value in values]
    cells: list[str] = np.where(np.isnan(values), "", values.astype(str)).tolist()
    return cells


def _digest(stored: StoredFile) -> str:
    digest = hashlib.sha256()
    with stored.open() as file:
        while content := file.read(_DIGESTED_BYTES):
            digest.update(content)
    return digest.hexdigest()


def _column_metadata(column: Column) -> dict[str, str]:
    metadata = {
        "titles": _as_text(column.name),
        "datatype": _DATATYPES.get(column.dtype.kind, "string"),
        "schema:unitText": column.unit,
        "dc:description": column.description,
    }
    return {key: value for key, value in metadata.items() if value}


def _read_sidecar(sidecar: StoredFile) -> dict[str, Any]:
    """The content of a sidecar that haloconv wrote. The result is empty for any other file, and for none."""
    if sidecar.version() is None:
        return {}
    with sidecar.open() as file:
        try:
            metadata: dict[str, Any] = parse_json(file.read())
            return metadata if metadata[_PROVENANCE_KEY]["schema:name"] == PROVENANCE else {}
        except (KeyError, TypeError, ValueError):
            return {}


class Csv(TableFormat):
    title = "CSV"
    suffixes = (".csv",)
    library = ("csv", "")
    sidecar_suffixes = (_SIDECAR,)

    def recognises(self, head: bytes) -> bool:
        """CSV has no signature, so all text counts."""
        return b"\0" not in head

    def is_own_sidecar(self, sidecar: StoredFile) -> bool:
        return bool(_read_sidecar(sidecar))

    def write_table(self, path: str, table: Table, spec: Output, provenance: dict[str, Any]) -> None:
        with open(path, "x", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(_as_text(column.name) for column in table.columns)
            for batch in table.batches():
                for start in range(0, len(batch[0]), _ROWS_AT_ONCE):
                    columns = [_cells(values[start : start + _ROWS_AT_ONCE]) for values in batch]
                    writer.writerows(zip(*columns, strict=True))
        metadata = {
            "@context": "http://www.w3.org/ns/csvw",
            "url": urllib.parse.quote(os.fsencode(os.path.basename(spec.path))),
            "tableSchema": {"columns": [_column_metadata(column) for column in table.columns]},
            _BYTES_KEY: os.path.getsize(path),
            _DIGEST_KEY: _digest(StoredFile.at(path)),
            _PROVENANCE_KEY: {"schema:name": PROVENANCE, "schema:text": json.dumps(provenance)},
        }
        with open(path + _SIDECAR, "x", encoding="ascii") as file:
            json.dump(metadata, file, indent=2)

    def read_numbers(self, path: str, columns: int) -> Iterator[Array]:
        with open(path, encoding="utf-8", newline="") as file:
            rows = (
                [float(cell or "nan") for cell in row[:columns]] for row in itertools.islice(csv.reader(file), 1, None)
            )
            while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                yield np.reshape(batch, (len(batch), columns)).T

    def check_whole(self, stored: StoredFile) -> None:
        """A CSV file that ends at any line is valid, so only its sidecar can tell if it is whole."""
        if metadata := _read_sidecar(stored.with_suffix(_SIDECAR)):
            check_length(stored, metadata[_BYTES_KEY])
            if _digest(stored) != metadata[_DIGEST_KEY]:
                raise ValueError("its rows are not those that were written")

    def read_provenance(self, stored: StoredFile) -> str | None:
        text: str | None = _read_sidecar(stored.with_suffix(_SIDECAR)).get(_PROVENANCE_KEY, {}).get("schema:text")
        return text
