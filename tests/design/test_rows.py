"""The rows of a table come back whole and in order, however the blocks were cut."""

import math

import numpy as np
import pytest

from haloconv.array_io.zarr import codecs
from haloconv.design import rows
from haloconv.outputs.layout import StorageLayout
from haloconv.stores.folder import Folder
from haloconv_workers.core.errors import InputError
from haloconv_workers.core.region import Region
from haloconv_workers.runtimes import get_runtime


def stored_table(folder, values, cell, device="cpu"):
    shape = values.shape[1:]
    store = Folder(str(folder / "hidden"))
    layout = StorageLayout(shape, values.dtype, cell, None, codecs.UNCOMPRESSED, 3, math.nan, "/")
    sink = rows.RowSink.of(layout.array(store, "table", [None] * len(shape)), len(values))
    runtime = get_runtime(device)
    for block in Region.whole(shape).split([2 * length for length in cell]):
        result = runtime.upload(np.ascontiguousarray(values[(slice(None), *block.slices())]))
        for key, content in sink.encode(runtime, block, result).items():
            if content is not None:
                store.write(key, content, False)
    return sink


@pytest.mark.parametrize(("shape", "cell"), [((9, 11, 13), (4, 3, 5)), ((3, 10, 12), (1, 4, 5)), ((50,), (7,))])
@pytest.mark.parametrize("share", [0, 0.02, 1])
def test_rows_are_read_in_c_order_in_bounded_batches(folder, rng, device, monkeypatch, shape, cell, share):
    monkeypatch.setattr(rows, "_BATCH_ROWS", 20)
    values = rng.random((2, *shape), np.float32)
    values[0][rng.random(shape) >= share] = np.nan
    sink = stored_table(folder, values, cell, device)
    batches = list(sink.sorted_rows(sink.list_objects()))
    found = [(*index, *row) for batch in batches for index, row in zip(zip(*batch.indices), batch.columns.T)]
    assert found == [(*index, *values[(slice(None), *index)]) for index in np.argwhere(~np.isnan(values[0]))]
    assert all(0 < batch.columns.shape[1] <= 20 for batch in batches)


@pytest.mark.parametrize("harm", [lambda content: content[:-7], lambda content: b"\1" + content[1:], lambda _: b""])
def test_damaged_rows_are_named(folder, rng, harm):
    sink = stored_table(folder, rng.random((1, 8, 8)), (4, 4))
    path = folder / "hidden/table/c/1/0"
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(InputError, match="table/c/1/0 are damaged"):
        list(sink.sorted_rows(sink.list_objects()))
