"""Decoding and encoding on the GPU, real or emulated, against zarr-python, tensorstore and zarrs."""

import contextlib
import importlib.util
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import zarr

import haloconv as hc
from haloconv.outputs.layout import Layout
from haloconv.planning import resources
from haloconv.stopwatch import Stopwatch
from haloconv.storage.array import Means
from haloconv.storage.codecs import Compression
from haloconv.storage.folder import Folder
from haloconv.storage.gpu_reader import DecodedChunks, GpuReader
from haloconv.storage.gpu_writer import GpuWriter
from haloconv.storage.nodes import Node, encode, read_node
from haloconv_workers.region import Region
from haloconv_workers.runtimes import get_runtime
from tests import reference
from tests.emulator import H100
from tests.helpers import IDENTITY, convolution, make_zarr, plan, read, run, snapshot
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
BLOSC = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
CHECKED = [BLOSC, zarr.codecs.Crc32cCodec()]


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def runtime(request):
    return get_runtime("cuda") if request.param == "cuda" else request.getfixturevalue("emulator")()


def sample(rng, dtype):
    """Noise, smooth values, and chunks of nothing but the fill value 3."""
    x = np.cumsum(rng.integers(0, 2, (70, 90, 50)), axis=1).astype(dtype)
    x[:, :, 40:] = rng.integers(0, 256, (70, 90, 10 * x.itemsize), np.uint8).view(dtype) if x.dtype.kind != "f" else 1.5
    x[:33, :47] = 3
    return x


def gpu_read(runtime, region, cache=None):
    store = Folder(str(Path("in.zarr").resolve()))
    array = read_node(store).array(store)
    out = runtime.empty(region.shape, array.dtype)
    GpuReader(array, Means(2), runtime, cache or DecodedChunks(0)).read(region, out, runtime.host_buffer, Stopwatch())
    return runtime.download(out)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "i8"])
@pytest.mark.parametrize(
    "form",
    [
        {"compressors": BLOSC},
        {"compressors": CHECKED, "shards": (66, 47, 50)},
        {},
        {"zarr_format": 2, "compressors": {"id": "zstd", "level": 3}},
        {"zarr_format": 2, "compressors": {"id": "blosc", "cname": "zstd", "shuffle": 0}},
    ],
)
def test_reading(runtime, rng, dtype, form):
    make_zarr("in.zarr", x := sample(rng, dtype), (33, 47, 25), fill_value=3, **form)
    cache = DecodedChunks(1 << 30)
    for region in (Region((5, 40, 3), (40, 50, 49)), Region((30, 0, 0), (70, 90, 50))):
        np.testing.assert_array_equal(gpu_read(runtime, region, cache), x[region.slices()])
    assert cache.on_cpu == 0


def test_an_unusual_chunk_is_read_and_a_damaged_one_named(runtime, rng):
    import numcodecs

    make_zarr("in.zarr", x := rng.integers(0, 99, (64, 64), np.uint16), (32, 64), compressors=BLOSC)
    chunk, cache = Path("in.zarr/c/1/0"), DecodedChunks(0)
    chunk.write_bytes(numcodecs.Blosc("lz4").encode(x[32:]))
    np.testing.assert_array_equal(gpu_read(runtime, Region.whole(x.shape), cache), x)
    assert cache.on_cpu == 1
    chunk.write_bytes(BLOSC._blosc_codec.encode(x[32:])[:-9])
    with pytest.raises(hc.RunError, match="c/1/0 is damaged"):
        gpu_read(runtime, Region.whole(x.shape))


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "i8"])
@pytest.mark.parametrize(
    ("compression", "zarr_format", "shards"),
    [
        (Compression(checksum=True), 3, None),
        (Compression(), 3, (66, 47, 50)),
        (Compression("zstd", 1, "none", True), 3, (66, 94, 25)),
        (Compression("blosc-zstd", 1, "none"), 2, None),
        (Compression("zstd", 1, "none"), 2, None),
    ],
)
def test_writing(runtime, rng, folder, dtype, compression, zarr_format, shards):
    x, store = sample(rng, dtype), Folder(str(folder / "out.zarr"))
    array = Layout(x.shape, x.dtype, (33, 47, 25), shards, compression, zarr_format, 3, ".").array(
        store, "", [None] * 3
    )
    values = runtime.upload(np.ascontiguousarray(x.T)).T
    GpuWriter(array, Means(2), runtime).write(Region.whole(x.shape), values, runtime.host_buffer, Stopwatch())
    assert shards or len(snapshot("out.zarr")) == 10
    for key, document in Node("", array.metadata, {}).documents().items():
        store.write(key, encode(document), False)
    np.testing.assert_array_equal(read("out.zarr"), x)
    np.testing.assert_array_equal(ts.open(f"file://{folder}/out.zarr/").result().read().result(), x)
    rust = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline", "codec_pipeline.strict": True}
    with zarr.config.set(rust) if importlib.util.find_spec("zarrs") else contextlib.nullcontext():
        np.testing.assert_array_equal(read("out.zarr"), x)


@pytest.mark.parametrize(
    ("compressors", "output", "codecs", "routes", "why"),
    [
        (CHECKED, {}, "auto", "gpu gpu", "faster"),
        (BLOSC, {}, "auto", "cpu gpu", "no crc32c"),
        (BLOSC, {}, "gpu", "gpu gpu", "as asked"),
        (CHECKED, {}, "cpu", "cpu cpu", "as asked"),
        (zarr.codecs.GzipCodec(), {"compressor": "zstd"}, "gpu", "cpu gpu", "not Zarr 3, gzip"),
        (zarr.codecs.ZstdCodec(level=5, checksum=True), {}, "gpu", "cpu cpu", "not level 5"),
    ],
)
def test_the_plan_says_which_route_and_why(monkeypatch, compressors, output, codecs, routes, why):
    monkeypatch.setattr(resources, "visible_devices", lambda _: (H100,))
    monkeypatch.setattr(resources.nvcomp, "missing", lambda: None)
    zarr.create_array("in.zarr", shape=(1024,) * 3, chunks=(128,) * 3, dtype="u2", compressors=compressors)
    found = plan(IDENTITY, output=output, codecs=codecs, device="cuda")["codecs"]
    assert f"{found['input']['on']} {found['output']['on']}" == routes
    assert why in found["input"]["reason"] + found["output"]["reason"]


def test_gpu_codecs_are_never_replaced_silently():
    make_zarr("in.zarr", np.ones(4))
    with pytest.raises(hc.JobError, match=r"run\.codecs: gpu was asked for, but the workers have no GPU"):
        plan(IDENTITY, codecs="gpu")


@pytest.mark.gpu
def test_a_job_gives_the_same_values_on_both_routes(client, rng):
    x, weights = rng.poisson(300, (3, 200, 300)).astype("u2"), rng.random((5, 6)) / 15
    make_zarr("in.zarr", x, (2, 64, 64), compressors=CHECKED, dimension_names=list("cyx"))
    source = {"path": "in.zarr", "select": {"c": [2, 0], "y": "7:"}}
    for codecs in ("cpu", "gpu"):
        output = {"path": codecs, "pyramid": 2, "shards": 128}
        report = run(client, convolution(weights, mode="wrap"), source, output, device="cuda", codecs=codecs, block=128)
        assert (report["stage_seconds"]["decode"] > 0) == (report["stage_seconds"]["encode"] > 0) == (codecs == "gpu")
    assert_close(read("gpu/0"), reference.convolve(x, weights, "wrap")[[2, 0], 7:])
    for level in "01":
        np.testing.assert_array_equal(read(f"gpu/{level}"), read(f"cpu/{level}"))
    chunk = Path("in.zarr/c/1/2/2")
    chunk.write_bytes(chunk.read_bytes()[:99] + b"?" + chunk.read_bytes()[100:])
    with pytest.raises(hc.RunError, match="c/1/2/2 is damaged: its checksum is wrong"):
        run(client, IDENTITY, device="cuda", codecs="gpu")
