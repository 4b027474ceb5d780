"""Input, output, kill and resume against a real S3 server on loopback."""

import itertools
import json
import signal
import subprocess

import numpy as np
import pytest
import zarr

import haloconv as hc
from haloconv.array_io.array import IoResources
from haloconv.array_io.zarr.nodes import read_node
from haloconv.base.stopwatch import Stopwatch
from haloconv.gpu_io.gpu_reader import GpuReader
from haloconv.gpu_io.nvcomp_reader import NvcompReader
from haloconv.gpu_io.nvcomp_writer import NvcompWriter
from haloconv.gpu_io.staging import Staging
from haloconv.inspecting.status import read_status
from haloconv.inspecting.verify import verify_job
from haloconv.stores.remote import Remote
from haloconv_workers.core.region import Region
from tests import reference
from tests.helpers import COMMAND, IDENTITY, convolution, job, make_zarr, save, signal_group, snapshot, wait_for
from tests.reference import assert_close
from tests.s3 import SECRET, error

s3fs = pytest.importorskip("s3fs")
pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.xdist_group("s3")]


def remote(name, options):
    return {"path": f"s3://bucket/{name}", "storage_options": options}


def read_remote(name, options):
    return zarr.open_array(f"s3://bucket/{name}", mode="r", storage_options=options)[...]


def test_a_bucket_keeps_no_hidden_array(client, s3, rng):
    make_zarr("in.zarr", x := rng.random((32, 32)), (16, 16))
    steps = [{"compute": "input > 0.5", "name": "mask"}, {"compute": "input"}]
    description = job(steps, output=remote("masked", s3) | {"where": "mask"})
    hc.run(description, client)
    np.testing.assert_array_equal(read_remote("masked", s3), np.where(x > 0.5, x, 0))
    assert len(s3fs.S3FileSystem(**s3).find("bucket/masked")) == 5


@pytest.mark.parametrize("shards", [None, (32, 32)])
def test_from_s3_to_s3(client, s3, rng, shards):
    x, weights, name = rng.random((64, 50)), rng.random((3, 4)), f"both-{bool(shards)}"
    make_zarr(f"s3://bucket/{name}", x, (16, 16), shards=shards, storage_options=s3)
    description = job(convolution(weights), remote(name, s3), remote(f"{name}-out", s3), block=32)
    hc.run(description, client)
    assert_close(read_remote(f"{name}-out", s3), reference.convolve(x, weights))
    assert verify_job(hc.Job.load(description), None).ok
    assert hc.run(description, client).to_dict()["state"] == "already finished"
    description["steps"] = IDENTITY
    with pytest.raises(hc.JobError, match="another job"):
        hc.run(description, client)
    description["output"] |= {"overwrite": True, "chunks": 64, "shards": "none"}
    hc.run(description, client)
    assert_close(read_remote(f"{name}-out", s3), x)
    assert len(s3fs.S3FileSystem(**s3).find(f"bucket/{name}-out")) == 2
    description["output"]["path"] = f"s3://bucket/{name}/c"
    with pytest.raises(hc.JobError, match="overlaps the input"):
        hc.run(description, client)


@pytest.mark.parametrize("shards", [None, (32, 64)])
def test_an_emulated_gpu_writes_and_reads_s3(emulator, s3, rng, shards):
    x, name, runtime = rng.integers(1, 99, (70, 90), np.uint16), f"gpu-{bool(shards)}", emulator()
    x[:16, :32] = 0
    compressors = [zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"), zarr.codecs.Crc32cCodec()]
    make_zarr(f"s3://bucket/{name}", 0 * x, (16, 32), shards=shards, compressors=compressors, storage_options=s3)
    store, whole = Remote(f"s3://bucket/{name}", s3), Region.whole(x.shape)
    array, staging = read_node(store).array(store), Staging(runtime, IoResources(2))
    NvcompWriter(array, staging).encode(whole, runtime.upload(x), Stopwatch())()
    np.testing.assert_array_equal(read_remote(name, s3), x)
    for reader in (GpuReader, NvcompReader):
        reader(array, staging).read(whole, out := runtime.upload(x + 1), Stopwatch())
        np.testing.assert_array_equal(runtime.download(out), x)
    assert staging.too_unusual == 0


def test_kill_and_resume(client, s3, rng):
    x, weights, fs = rng.random((160, 160)), rng.random((3, 4)), s3fs.S3FileSystem(**s3, use_listings_cache=False)
    make_zarr("in.zarr", x, (16, 16))
    description = job(convolution(weights), output=remote("killed", s3), block=16)

    def done():
        return read_status("s3://bucket/killed", json.dumps(s3)).to_dict().get("blocks_done", 0)

    with subprocess.Popen([*COMMAND, "run", save(description)], start_new_session=True) as process:
        wait_for(lambda: process.poll() is not None or done() >= 3)
        signal_group(process, signal.SIGKILL)
    assert not fs.exists("bucket/killed/zarr.json")
    assert SECRET.encode() not in b"".join(fs.cat(fs.find("bucket/killed/.haloconv")).values())
    assert hc.run(description, client).to_dict()["blocks_earlier"] >= 3
    assert_close(read_remote("killed", s3), reference.convolve(x, weights))
    assert len(fs.find("bucket/killed")) == 101
    assert SECRET.encode() not in fs.cat("bucket/killed/zarr.json")


def test_of_two_claims_the_store_takes_one(s3):
    store = Remote("s3://bucket/claims", s3)
    store.size = lambda _: None
    assert [store.create("claim", content, True) for content in (b"first", b"second")] == [True, False]


def test_wrong_keys_are_a_clear_error(s3):
    with pytest.raises(hc.JobError, match="can't read s3://bucket/any: PermissionError"):
        hc.plan(job(IDENTITY, remote("any", {**s3, "secret": "wrong"})))


def put_array(fs, key, values):
    """Through a folder, since zarr-python reads the marks in these names as a URL's."""
    make_zarr("staged.zarr", values, (8, 8), overwrite=True)
    for name, content in snapshot("staged.zarr").items():
        fs.pipe_file(f"bucket/{key}/{name}", content)


def contents(fs, folder):
    return {path: fs.cat_file(path) for path in fs.find(f"bucket/{folder}")}


@pytest.fixture
def fs(s3, monkeypatch):
    monkeypatch.setattr(Remote, "rewrite_seconds", 0.0)
    return s3fs.S3FileSystem(**s3, use_listings_cache=False)


@pytest.mark.parametrize("name", ["scan[1].zarr", "scan*.zarr", "scan?.zarr", "scan#1.zarr", "scan%31 µ.zarr"])
def test_keys_are_literal(client, s3, fs, rng, name):
    folder = f"literal-{name.encode().hex()}"
    put_array(fs, f"{folder}/scan1.zarr", rng.random((16, 16)))
    before = contents(fs, folder)
    for chunks in (8, 16):
        output = {**remote(f"{folder}/{name}", s3), "overwrite": True, "chunks": chunks}
        hc.run(job(IDENTITY, remote(f"{folder}/scan1.zarr", s3), output), client)
    after = contents(fs, folder)
    assert after.items() >= before.items()
    assert after.keys() - before.keys() == {f"bucket/{folder}/{name}/{key}" for key in ("zarr.json", "c/0/0")}


def test_an_object_takes_one_request(quirky_s3, fs):
    fs.pipe("bucket/single/object", b"content")
    assert Remote("s3://bucket/single", quirky_s3.options).read("object") == b"content"
    assert [method for method, *_ in quirky_s3.requests] == ["GET"]


def test_a_removal_that_is_refused_key_by_key_is_an_error(client, quirky_s3, fs, rng):
    make_zarr("in.zarr", np.zeros((16, 16)), (8, 8))
    put_array(fs, "kept", rng.random((16, 16)))
    refusal = b"<DeleteResult><Error><Key>kept/c/0/0</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    quirky_s3.answer = lambda method, path, *_: (200, refusal) if method == "POST" and "delete" in path else None
    description = job(IDENTITY, output={**remote("kept", quirky_s3.options), "overwrite": True})
    with pytest.raises(hc.RunError, match="kept/c/./. is still there"):
        hc.run(description, client)
    assert not fs.exists("bucket/kept/zarr.json")
    quirky_s3.answer = lambda *_: None
    hc.run(description, client)
    assert list(contents(fs, "kept")) == ["bucket/kept/zarr.json"]


def test_a_store_without_conditional_writes_works_and_says_so(client, s3, quirky_s3, fs, rng, caplog):
    make_zarr("in.zarr", x := rng.random((16, 16)), (8, 8))
    quirky_s3.answer = lambda _, __, headers, ___: error(501, "NotImplemented") if "If-None-Match" in headers else None
    hc.run(job(IDENTITY, output=remote("unconditional", quirky_s3.options)), client)
    assert_close(read_remote("unconditional", s3), x)
    assert "no conditional writes" in caplog.text


@pytest.mark.parametrize("listable", [True, False])
def test_a_store_that_answers_403_for_absent_keys(client, s3, quirky_s3, fs, rng, listable):
    x, name = rng.random((16, 16)), f"denying-{listable}"
    x[8:, 8:] = 0
    put_array(fs, name, x)
    denied = []

    def answer(method, path, _, status):
        if status == 404 or any(key in path for key in denied) or (not listable and "list-type" in path):
            return error(403, "AccessDenied")
        return None

    quirky_s3.answer = answer
    source = remote(name, quirky_s3.options) | ({} if listable else {"denied_chunks": "absent"})
    description = job(IDENTITY, source, remote(f"{name}-out", quirky_s3.options if listable else s3))
    assert hc.run(description, client).to_dict()["chunks_missing"] == (1 if listable else None)
    assert_close(read_remote(f"{name}-out", s3), x)
    # A denial is never taken for absence where a listing shows the key, or where the metadata is denied too.
    denied.append(f"{name}/c/0/0" if listable else f"{name}/")
    with pytest.raises(PermissionError):
        Remote(f"s3://bucket/{name}", quirky_s3.options, "absent").read("c/0/0")


def test_no_key_is_written_more_than_once_a_second(client, quirky_s3, rng):
    make_zarr("in.zarr", rng.random((64, 64)), (8, 8))
    hc.run(job(IDENTITY, output=remote("paced", quirky_s3.options), block=8), client)
    writes = sorted((path, time) for method, path, time in quirky_s3.requests if method == "PUT")
    assert len(writes) > 64
    assert all(later - earlier >= 1 for (a, earlier), (b, later) in itertools.pairwise(writes) if a == b)


def test_a_large_array_is_listed_a_prefix_at_a_time(s3, fs, rng, monkeypatch):
    monkeypatch.setattr("haloconv.array_io.zarr.chunk_keys._OBJECTS_A_PREFIX", 2)
    x = rng.random((96, 16))
    x[8:16, :8] = x[88:] = 0
    put_array(fs, "prefixes", x)
    store = Remote("s3://bucket/prefixes", s3)
    listing = read_node(store).array(store).list_objects([range(8, 96), range(16)])
    assert (listing.stored, listing.absent) == (19, 3)
    assert [listing.has(index) for index in ((1, 0), (1, 1), (10, 1), (11, 0))] == [False, True, True, False]
