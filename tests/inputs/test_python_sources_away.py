"""Workers check what an array from Python reads, so that a killed run keeps no block from a source that was away."""

import dataclasses
import os
import signal
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

import haloconv as hc
from haloconv.array_io.array import IoResources
from haloconv.array_io.python import source_files
from haloconv.array_io.python.array import PythonArray
from haloconv.array_io.readers import open_reader
from haloconv.settings.input import Input
from haloconv_workers.core.errors import InputError
from haloconv_workers.core.region import Region
from tests.helpers import convolution, job, make_zarr, read, wait_until_idle
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")

SCRIPT = """
import os, signal, sys
import dask.array as da
import haloconv as hc
from distributed import Client
from haloconv.running.runner import execute
from haloconv.publishing.lease import Lease
from tests.helpers import convolution, job

def die(lease, *_):
    lease.recorder.save()
    os.kill(os.getpid(), signal.SIGKILL)

def hide(report):
    if report.plan and not os.path.exists("away"):
        os.rename("in.zarr/c/2/1", "away")

# The run is killed at the last moment before it would look at its input again, or else tidy up.
Lease.check_input = Lease.end = die
description = job(convolution([2]), da.from_zarr("in.zarr") + 1, {"chunks": 8}, block=8)
execute(hc.Job.load(description), Client(sys.argv[1]), None, hide)
"""


def test_a_killed_run_keeps_no_block_from_a_chunk_that_was_away(client, rng):
    x = rng.random((32, 32))
    x[24:, 24:] = 0
    make_zarr("in.zarr", x, (8, 8))
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    command = [sys.executable, "-c", SCRIPT, client.scheduler.address]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, timeout=60).returncode == -signal.SIGKILL
    wait_until_idle(client)
    os.rename("away", "in.zarr/c/2/1")
    hc.run(job(convolution([2]), da.from_zarr("in.zarr") + 1, {"chunks": 8}, block=8), client)
    assert_close(read("out.zarr"), 2 * (x + 1))


def listed_reader(values, **keys):
    """A function that reads rows as a worker does."""
    array = PythonArray.of("x", values, Input.parse({"path": "x", **keys}, str))
    listed = dataclasses.replace(array, listing=array.list_objects(list(map(range, array.shape))))
    reader = open_reader(listed, IoResources(1, cache_bytes=1 << 20))

    def read_rows(start, stop):
        out = np.empty((stop - start, array.shape[1]))
        reader(Region.of([(start, stop), (0, array.shape[1])]), out)
        return out

    return read_rows


def by_path(number):
    return zarr.open_array("in.zarr", mode="r")[8 * number : 8 * number + 8]


def sparse_source(kind, x):
    """A lazy array over in.zarr, and the path of the object that holds its second row of chunks."""
    if kind == "xarray":
        xr.Dataset({"v": (("y", "x"), x)}).to_zarr("in.zarr", encoding={"v": {"chunks": (8, 8)}}, consolidated=False)
        return xr.open_zarr("in.zarr", consolidated=False)["v"].data, "in.zarr/v/c/1/0"
    shards = (8, 8) if kind == "shards" else None
    zarr.create_array("in.zarr", data=x, chunks=(4, 4) if shards else (8, 8), shards=shards)
    if kind == "path":
        rows = [da.from_delayed(dask.delayed(by_path, pure=True)(n), (8, 8), float) for n in range(4)]
        return da.concatenate(rows), "in.zarr/c/1/0"
    return da.from_zarr("in.zarr") * 1, "in.zarr/c/1/0"


@pytest.mark.parametrize("kind", ["chunks", "shards", "xarray", "path"])
def test_a_chunk_that_vanishes_from_a_sparse_store_is_noticed_and_not_cached(rng, kind):
    x = rng.random((32, 8))
    x[24:] = 0
    values, chunk = sparse_source(kind, x)
    read_rows = listed_reader(values, **{"reads": [os.path.abspath("in.zarr")]} if kind == "path" else {})
    os.rename(chunk, "away")
    with pytest.raises(InputError, match="is gone|was written during the run"):
        read_rows(8, 16)
    os.rename("away", chunk)
    np.testing.assert_array_equal(read_rows(0, 32), x)


@pytest.mark.parametrize("key", ["1/0", "3/0"])
def test_a_chunk_that_is_rewritten_or_added_is_noticed(rng, key):
    x = rng.random((32, 8))
    x[24:] = 0
    read_rows = listed_reader(sparse_source("chunks", x)[0])
    path = Path("in.zarr/c", key)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(Path("in.zarr/c/0/0").read_bytes())
    os.utime(path, (2**32, 2**32))
    with pytest.raises(InputError, match=f"{key} was written during the run"):
        read_rows(0, 32)


def row_or_zeros(path):
    return np.load(path) if os.path.exists(path) else np.zeros((1, 4))


def test_each_chunk_checks_its_own_file_and_no_other(rng, monkeypatch):
    monkeypatch.setattr(source_files, "CHECKED_PATHS", 2)
    x = rng.random((12, 4))
    paths = [os.path.abspath(f"{n}.npy") for n in range(len(x))]
    for path, row in zip(paths, x):
        np.save(path, row[None])
    rows = [da.from_delayed(dask.delayed(row_or_zeros, pure=True)(path), (1, 4), float) for path in paths]
    read_rows = listed_reader(da.concatenate(rows) * 1)
    os.rename("5.npy", "away")
    np.save("7.npy", x[:1])
    os.utime("7.npy", (0, 0))
    np.testing.assert_array_equal(read_rows(0, 5), x[:5])
    with pytest.raises(InputError, match=r"5\.npy was there when the run began"):
        read_rows(5, 6)
    with pytest.raises(InputError, match=r"7\.npy was written during the run"):
        read_rows(7, 8)
