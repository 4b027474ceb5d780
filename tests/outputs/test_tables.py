"""Tables as CSV and Parquet, read back with pandas and Arrow."""

import csv
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from haloconv.outputs.formats.file_format import FileContent
from haloconv.outputs.formats.table import file_formats
from haloconv.outputs.tables import Column, Table
from haloconv.settings.output import Output
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import JobError
from tests.helpers import make_zarr, plan

pytestmark = pytest.mark.usefixtures("folder")

PROVENANCE = {"version": 3, "job": {"input": {"path": 'a "b" <é>.fits'}}}
COLUMNS = (
    Column("x", np.dtype("i8")),
    Column("value", np.dtype("f4"), "Jy/beam"),
    Column("ra", np.dtype("f8"), "deg", "Right ascension"),
    Column("channel", np.dtype(object)),
)


@pytest.fixture(params=["t.csv", "t.parquet"])
def path(request):
    if request.param.endswith("parquet"):
        pytest.importorskip("pyarrow")
    return request.param


def rows(count):
    rng = np.random.default_rng(count)
    values = (rng.standard_normal(count) * 10.0 ** rng.integers(-30, 30, count)).astype("f4")
    values[:3] = [np.nan, np.inf, -np.inf][:count]
    names = np.array(['a, "b"', "two\nlines", "µ"], object)[np.arange(count) % 3]
    return rng.integers(-(2**62), 2**62, count), values, rng.uniform(0, 360, count), names


def write(path, batches, columns=COLUMNS, **keys):
    (table_format,) = file_formats(path)
    spec = Output.parse({"path": path, **keys}, str)
    table_format.check_table(spec, columns, str)
    table_format.write(path, FileContent(spec, (), PROVENANCE, None, None, Table(columns, lambda: iter(batches))))
    return table_format


def read(path):
    return pd.read_csv(path) if path.endswith("csv") else pd.read_parquet(path)


@pytest.mark.parametrize("counts", [[], [0], [5, 0, 5000, 1]])
def test_every_value_comes_back(path, counts):
    batches = [rows(count) for count in counts]
    table_format = write(path, batches)
    found = read(path)
    assert list(found) == [column.name for column in COLUMNS]
    for column, *parts in zip(COLUMNS, *[rows(0), *batches]):
        np.testing.assert_array_equal(found[column.name].to_numpy(column.dtype), np.concatenate(parts))
    table_format.check_whole(StoredFile.at(path))
    assert table_format.recognises(Path(path).read_bytes()[:1024])
    assert json.loads(table_format.read_provenance(StoredFile.at(path))) == PROVENANCE


def test_a_table_that_is_cut_short_is_not_whole(path):
    table_format = write(path, [rows(9)])
    content = Path(path).read_bytes()
    os.truncate(path, content.rindex(b"\n", 0, -1) + 1)
    with pytest.raises(ValueError, match=r"cut short|footer"):
        table_format.check_whole(StoredFile.at(path))


def test_the_sidecar_of_a_csv_file_has_its_units_and_notices_an_edit():
    table_format = write("a b.csv", [rows(9)])
    metadata = json.loads(Path("a b.csv-metadata.json").read_text())
    assert metadata["url"] == "a%20b.csv"
    units = [column.get("schema:unitText") for column in metadata["tableSchema"]["columns"]]
    assert units == [None, "Jy/beam", "deg", None]
    assert table_format.is_own_sidecar(StoredFile.at("a b.csv-metadata.json"))
    Path("a b.csv").write_bytes(Path("a b.csv").read_bytes().replace(b"two", b"six"))
    with pytest.raises(ValueError, match="not those that were written"):
        table_format.check_whole(StoredFile.at("a b.csv"))
    for text in ('{"url": "a%20b.csv"}', "[]", "notes"):
        Path("a b.csv-metadata.json").write_text(text)
        assert not table_format.is_own_sidecar(StoredFile.at("a b.csv-metadata.json"))
        assert table_format.read_provenance(StoredFile.at("a b.csv")) is None


def test_a_spreadsheet_finds_no_formula_in_a_csv_file():
    texts = ["=1+1", "+a", "-a", "@SUM(A1)", "\t=a", " =a"]
    columns = Column("=name", np.dtype(object)), Column("number", np.dtype("i2"))
    write("t.csv", [(np.array([*texts, "a=1"], object), np.full(7, -1))], columns)
    with open("t.csv", newline="") as file:
        found = list(csv.reader(file))
    assert found == [["'=name", "number"], *([f"'{text}", "-1"] for text in texts), ["a=1", "-1"]]


def test_parquet_has_types_units_and_few_row_groups(monkeypatch):
    parquet = pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr("haloconv.outputs.formats.parquet._GROUP_ROWS", 100)
    write("t.parquet", [rows(10)] * 25, compressor="zstd")
    file = parquet.ParquetFile("t.parquet")
    assert list(map(str, file.schema_arrow.types)) == ["int64", "float", "double", "string"]
    assert file.schema_arrow.field("value").metadata == {b"unit": b"Jy/beam"}
    assert [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)] == [100, 100, 50]
    assert file.metadata.row_group(0).column(0).compression == "ZSTD"


def test_memory_does_not_grow_with_a_table(path, monkeypatch):
    monkeypatch.setattr("haloconv.outputs.formats.parquet._GROUP_ROWS", 1000)
    write(f"first-{path}", [rows(1)])

    def peak(count):
        tracemalloc.start()
        write(f"{count}-{path}", ([np.arange(1000.0)] for _ in range(count)), COLUMNS[2:3])
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # The rows come to 1.6 MB. The threads of a Dask client in this process allocate too.
    assert peak(200) < peak(3) + 600_000


@pytest.mark.parametrize(
    ("keys", "columns", "message"),
    [
        ({"dtype": "uint8"}, COLUMNS, "output.dtype: this key is for images"),
        ({"chunks": 4}, COLUMNS, "output.chunks: this key is for Zarr"),
        ({"compressor": "blosc"}, COLUMNS, "output.compressor: .* is not written with"),
        ({}, COLUMNS + COLUMNS[:1], 'output: the table has 2 columns named "x"'),
    ],
)
def test_what_a_table_has_no_use_for_is_refused(path, keys, columns, message):
    with pytest.raises(JobError, match=message):
        write(path, [], columns, **keys)


def test_an_image_is_no_table(path):
    make_zarr("in.zarr", np.ones((4, 4), "f4"))
    with pytest.raises(JobError, match="holds a table, and the result is an image. End the steps with peaks"):
        plan([], output={"path": path})
