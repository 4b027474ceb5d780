"""Decoding and encoding on the GPU, real or emulated, against zarr-python, tensorstore and zarrs."""

import contextlib
import importlib.util
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import tifffile
import zarr

import haloconv as hc
from haloconv.array_io.array import IoResources
from haloconv.array_io.zarr.codecs import Compression
from haloconv.array_io.zarr.nodes import ZarrNode, encode, read_node
from haloconv.base.stopwatch import Stopwatch
from haloconv.gpu_io.file_reader import FileReader
from haloconv.gpu_io.gpu_reader import GpuReader
from haloconv.gpu_io.nvcomp_reader import NvcompReader
from haloconv.gpu_io.nvcomp_writer import NvcompWriter
from haloconv.gpu_io.staging import Staging
from haloconv.outputs.layout import StorageLayout
from haloconv.stores.folder import Folder
from haloconv.stores.opening import open_store
from haloconv_workers.core.region import Region
from haloconv_workers.runtimes import get_runtime
from tests import reference
from tests.helpers import IDENTITY, convolution, job, make_zarr, plan, read, run, snapshot
from tests.inputs.reading import opened
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
BLOSC = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
CHECKED = [BLOSC, zarr.codecs.Crc32cCodec()]


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def runtime(request, monkeypatch):
    monkeypatch.setattr("haloconv.gpu_io.staging.STAGING_BYTES", 60_000)
    return get_runtime("cuda") if request.param == "cuda" else request.getfixturevalue("emulator")()


def sample(rng, dtype):
    """Noise, smooth values, and chunks of nothing but the fill value 3."""
    x = np.cumsum(rng.integers(0, 2, (70, 90, 50)), axis=1).astype(dtype)
    x[:, :, 40:] = (
        rng.integers(0, 256, (70, 90, 10 * x.itemsize), np.uint8).view(dtype) if x.dtype.kind in "iu" else 1.5
    )
    x[:33, :47] = 3
    return x


def gpu_read(reader, staging, region, path="in.zarr"):
    store, runtime = open_store(str(Path(path).resolve())), staging.runtime
    array = read_node(store).array(store)
    out = runtime.empty(region.shape, array.dtype)
    reader(array, staging).read(region, out, Stopwatch())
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
        {"zarr_format": 2, "compressors": {"id": "blosc", "cname": "lz4", "clevel": 5}},
    ],
)
@pytest.mark.parametrize("reader", [GpuReader, NvcompReader])
def test_reading(runtime, rng, reader, dtype, form):
    make_zarr("in.zarr", x := sample(rng, dtype), (33, 47, 25), fill_value=3, **form)
    staging = Staging(runtime, IoResources(2, 1 << 30))
    for region in (Region((5, 40, 3), (40, 50, 49)), Region((30, 0, 0), (70, 90, 50))):
        np.testing.assert_array_equal(gpu_read(reader, staging, region), x[region.slices()])
    assert staging.too_unusual == 0


@pytest.mark.parametrize("form", ["plain", "big-endian", "Fortran", "wide rows", "tiles"])
def test_reading_a_file(runtime, rng, monkeypatch, form):
    monkeypatch.setattr("haloconv.array_io.files.array._SLAB_BYTES", 64 << 10)
    x = rng.integers(0, 60000, (2, 3, 20000) if form == "wide rows" else (5, 200, 300), np.uint16)
    if form == "tiles":
        tifffile.imwrite(path := "in.tif", x, tile=(64, 128), compression="zlib", photometric="minisblack")
    else:
        np.save(path := "in.npy", {"big-endian": x.astype(">u2"), "Fortran": np.asfortranarray(x)}.get(form, x))
    reader = FileReader(opened(path).images[0].view.array, Staging(runtime, IoResources(2, 1 << 30)))
    for region in (Region((1, 2, 7), (2, 3, 290)), Region.whole(x.shape)):
        reader.read(region, out := runtime.empty(region.shape, x.dtype), Stopwatch())
        np.testing.assert_array_equal(runtime.download(out), x[region.slices()])


@pytest.mark.gpu
def test_a_job_whose_file_crosses_by_chunk(client, rng):
    x, weights = rng.poisson(300, (3, 700, 1100)).astype("u2"), rng.random((2, 5, 6)) / 30
    tifffile.imwrite("in.tif", x, photometric="minisblack")
    source = {"path": "in.tif", "axes": "zyx", "select": {"y": "7:"}}
    description = job(
        convolution(weights, mode="wrap"), source, {"chunks": 256}, device="cuda", halos="read", block=512
    )
    assert hc.run(description, client).plan.sizings[0].planned.decoding.by_chunk
    assert_close(read("out.zarr"), reference.convolve(x, weights, "wrap")[:, 7:])


@pytest.mark.parametrize("path", ["in.zarr", "in.zip"])
@pytest.mark.parametrize("reader", [GpuReader, NvcompReader])
def test_checksums_are_checked_in_a_folder_and_elsewhere(runtime, rng, reader, path):
    make_zarr("in.zarr", x := sample(rng, "u2"), (33, 47, 25), fill_value=3, compressors=CHECKED)
    shutil.make_archive("in", "zip", "in.zarr")
    np.testing.assert_array_equal(gpu_read(reader, Staging(runtime, IoResources(2)), Region.whole(x.shape), path), x)
    chunk = Path("in.zarr/c/1/1/1")
    for damaged in (chunk.read_bytes()[:999] + b"??" + chunk.read_bytes()[1001:], b"?"):
        chunk.write_bytes(damaged)
        shutil.make_archive(f"in{len(damaged)}", "zip", "in.zarr")
        with pytest.raises(hc.RunError, match="c/1/1/1 is damaged: its checksum is wrong"):
            gpu_read(
                reader,
                Staging(runtime, IoResources(2)),
                Region.whole(x.shape),
                path.replace(".zip", f"{len(damaged)}.zip"),
            )


@pytest.mark.parametrize("reader", [GpuReader, NvcompReader])
def test_an_unusual_chunk_is_read_and_a_damaged_one_named(runtime, rng, reader):
    import numcodecs

    make_zarr("in.zarr", x := rng.integers(0, 99, (64, 64), np.uint16), (32, 64), compressors=BLOSC)
    chunk, staging = Path("in.zarr/c/1/0"), Staging(runtime, IoResources(2))
    chunk.write_bytes(numcodecs.Blosc("lz4").encode(x[32:]))
    np.testing.assert_array_equal(gpu_read(reader, staging, Region.whole(x.shape)), x)
    assert staging.too_unusual == (reader is NvcompReader)
    chunk.write_bytes(BLOSC._blosc_codec.encode(x[32:])[:-9])
    with pytest.raises(hc.RunError, match="c/1/0 is damaged"):
        gpu_read(reader, staging, Region.whole(x.shape))
    chunk.write_bytes(bytes(100_000))
    with pytest.raises(hc.RunError, match="c/1/0 is damaged: it has 100000 bytes, far more"):
        gpu_read(reader, staging, Region.whole(x.shape))


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "i8"])
@pytest.mark.parametrize(
    ("compression", "zarr_format", "shards"),
    [
        (Compression(checksum=True), 3, None),
        (Compression(), 3, (66, 47, 50)),
        (Compression("zstd", 1, "none", True), 3, (66, 94, 25)),
        (Compression("blosc-zstd", 1, "none"), 2, None),
        (Compression("zstd", 1, "none"), 2, None),
        (Compression("blosc-lz4", 5), 2, None),
        (Compression("blosc-lz4", 5, "none", True), 3, (66, 47, 50)),
    ],
)
def test_writing(runtime, rng, folder, dtype, compression, zarr_format, shards):
    x, store = sample(rng, dtype), Folder(str(folder / "out.zarr"))
    array = StorageLayout(x.shape, x.dtype, (33, 47, 25), shards, compression, zarr_format, 3, ".").array(
        store, "", [None] * 3
    )
    values = runtime.upload(np.ascontiguousarray(x.T)).T
    NvcompWriter(array, Staging(runtime, IoResources(2))).encode(Region.whole(x.shape), values, Stopwatch())()
    assert shards or len(snapshot("out.zarr")) == 10
    for key, document in ZarrNode("", array.metadata, {}).documents().items():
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
        (zarr.codecs.ZstdCodec(level=5, checksum=True), {}, "gpu", "cpu gpu", "zstd's own checksum"),
        (zarr.codecs.ZstdCodec(level=0), {}, "auto", "cpu gpu", "no crc32c"),
        (zarr.codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"), {}, "auto", "cpu gpu", "no crc32c"),
        (CHECKED, {"compressor": {"name": "blosc-lz4", "level": 5}}, "auto", "gpu cpu", "asks for level 5"),
    ],
)
def test_the_plan_says_which_route_and_why(as_if_on_an_h100, compressors, output, codecs, routes, why):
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


@pytest.mark.parametrize(
    ("chunk", "compressors", "options", "by_chunk"),
    [
        (128, BLOSC, {}, True),
        (128, None, {}, True),
        (16, BLOSC, {}, False),
        (128, zarr.codecs.GzipCodec(), {}, False),
        (128, BLOSC, {"halos": "overlap"}, False),
        (128, BLOSC, {"block": 1024, "device_memory": "12GB"}, False),
    ],
)
def test_whole_chunks_cross_the_link_where_that_suits(as_if_on_an_h100, chunk, compressors, options, by_chunk):
    zarr.create_array("in.zarr", shape=(1024,) * 3, chunks=(chunk,) * 3, dtype="f4", compressors=compressors)
    one = hc.plan(job(IDENTITY, device="cuda", codecs="cpu", memory="64GB", **options)).sizings[0].planned
    assert one.decoding.by_chunk == by_chunk


@pytest.mark.gpu
@pytest.mark.parametrize("halos", ["read", "overlap"])
def test_a_job_whose_chunks_cross_whole_and_are_decoded_on_the_cpu(client, rng, halos):
    x, weights = rng.poisson(300, (3, 700, 1100)).astype("u2"), rng.random((5, 6)) / 15
    x[:2, :256, :512] = 0
    make_zarr("in.zarr", x, (2, 256, 256), compressors=CHECKED, dimension_names=list("cyx"))
    source, output = {"path": "in.zarr", "select": {"c": [2, 0], "y": "7:"}}, {"pyramid": 2, "shards": 512}
    options = {"device": "cuda", "codecs": "cpu", "halos": halos, "block": 512}
    description = job(convolution(weights, mode="wrap"), source, output, **options)
    one = hc.run(description, client).plan.sizings[0].planned
    assert one.decoding.by_chunk == (halos == "read")
    assert_close(read("out.zarr/0"), reference.convolve(x, weights, "wrap")[[2, 0], 7:])
    chunk = Path("in.zarr/c/1/2/2")
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(hc.RunError, match="c/1/2/2 is damaged"):
        run(client, IDENTITY, output={"path": "damaged.zarr"}, **options)
