"""N5 and Neuroglancer precomputed, as tensorstore writes them."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts

import haloconv as hc
from haloconv_workers.core.errors import InputError
from tests import reference
from tests.helpers import IDENTITY, convolution, interrupt, job, plan, read, run
from tests.inputs.reading import WEIGHTS, assert_filters, assert_holds, axes, stored

pytestmark = pytest.mark.usefixtures("folder")

SHARDING = {
    "@type": "neuroglancer_uint64_sharded_v1",
    "hash": "murmurhash3_x86_128",
    "preshift_bits": 0,
    "minishard_bits": 1,
    "shard_bits": 2,
    "data_encoding": "gzip",
}


def save_n5(path, values, compression="gzip", block=8, **attributes):
    metadata = {
        "dimensions": values.shape[::-1],
        "blockSize": [block] * values.ndim,
        "dataType": values.dtype.name,
        "compression": {"type": compression} if isinstance(compression, str) else compression,
    }
    spec = {"driver": "n5", "kvstore": {"driver": "file", "path": f"{path}/"}, "metadata": metadata | attributes}
    array = ts.open(spec, create=True, context=ts.Context({"file_io_sync": False})).result().T
    array.write(values).result()
    return array


def save_precomputed(values, resolution=(4, 4, 40), kind="image", **scale):
    """`values` has the axes c, z, y, x."""
    spec = {
        "driver": "neuroglancer_precomputed",
        "kvstore": {"driver": "file", "path": "in/"},
        "multiscale_metadata": {"type": kind, "data_type": values.dtype.name, "num_channels": len(values)},
        "scale_metadata": {"size": values.shape[:0:-1], "resolution": resolution, "chunk_size": [16, 8, 4]} | scale,
    }
    array = ts.open(spec, create=True, context=ts.Context({"file_io_sync": False})).result().T
    array.write(values).result()
    return array.read().result()


@pytest.fixture
def volume(rng):
    return rng.integers(1, 60000, (5, 20, 30), "u2")


@pytest.mark.parametrize(
    "compression", ["raw", "bzip2", "xz", "zstd", {"type": "blosc", "cname": "lz4", "clevel": 1, "shuffle": 1}]
)
def test_n5_compressions(volume, compression):
    save_n5("in.n5", volume, compression)
    assert_holds("in.n5", volume)


def test_an_n5_pyramid_in_a_container(client, volume):
    save_n5("in.n5/raw/s0", volume)
    save_n5("in.n5/raw/s1", volume[:, ::2, ::2], downsamplingFactors=[2, 2, 1])
    Path("in.n5/attributes.json").write_text('{"n5": "4.0.0"}')
    resolution = {"pixelResolution": {"dimensions": [0.5, 0.25, 2], "unit": "um"}}
    Path("in.n5/raw/attributes.json").write_text(json.dumps(resolution))
    assert axes("in.n5") == ["z space 2 um", "y space 0.25 um", "x space 0.5 um"]
    assert_filters(client, "in.n5", volume)
    for coarse in ({"path": "in.n5", "level": 1}, "in.n5/raw/s1"):
        assert axes(coarse) == ["z space 2 um", "y space 0.5 um", "x space 1 um"]
        assert_holds(coarse, volume[:, ::2, ::2])

    save_n5("in.n5/other", volume[0])
    with pytest.raises(hc.JobError, match=r"Choose one:\n  variable: other .*\n  variable: raw "):
        plan(IDENTITY, "in.n5")
    shutil.make_archive("in.n5", "zip", "in.n5")
    assert_holds({"path": "in.n5.zip", "variable": "other"}, volume[0])


def test_the_conventions_of_n5(volume):
    save_n5("cosem", volume, transform={"axes": [*"zyx"], "scale": [5.24, 4, 3], "units": ["nm"] * 3})
    assert axes("cosem") == ["z space 5.24 nm", "y space 4 nm", "x space 3 nm"]
    save_n5("named", volume, axes=["x", "y", "c"], resolution=[4, 5, 1], units=["nm", "nm", ""])
    assert axes("named") == ["c channel", "y space 5 nm", "x space 4 nm"]
    save_n5("imagej", volume, numFrames=5, pixelWidth=2, pixelHeight=3, xUnit="um", yUnit="um")
    assert axes("imagej") == ["t time", "y space 3 um", "x space 2 um"]
    for channel in range(2):
        save_n5(f"viewer/c{channel}/s0", volume + channel)
    assert axes("viewer") == ["c channel", "z space", "y space", "x space"]
    assert_holds("viewer", np.stack([volume, volume + 1]))


def test_absent_damaged_and_unreadable_n5_blocks(client, volume):
    save_n5("in.n5", volume)
    os.remove("in.n5/1/2/0")
    volume[:, 16:, 8:16] = 0
    assert_holds("in.n5", volume)
    with pytest.raises(hc.HaloconvError, match=r"in\.n5/1/2/0"):
        run(client, IDENTITY, {"path": "in.n5", "missing_chunks": "error"})
    os.truncate("in.n5/0/1/0", 100)
    with pytest.raises(InputError, match=r"Can't read .*in\.n5/0/1/0"):
        stored("in.n5")
    attributes = Path("in.n5/attributes.json")
    attributes.write_text(json.dumps(json.loads(attributes.read_text()) | {"compression": {"type": "lz4"}}))
    with pytest.raises(hc.JobError, match=r"lz4.* Save it as numbers, with gzip"):
        plan(IDENTITY, "in.n5")


def test_an_n5_block_that_is_written_again_is_filtered_again(client, rng):
    values = rng.integers(1, 60000, (40, 40), "u2")
    array = save_n5("in.n5", values, block=2)
    description = job(convolution(WEIGHTS), "in.n5", {"chunks": 4}, block=4)
    interrupt(client, description, 10)
    values[0, 2] += 1000
    array[0, 2] = values[0, 2]
    hc.run(description, client)
    reference.assert_close(read("out.zarr"), reference.convolve(values, WEIGHTS))
    with pytest.raises(hc.JobError, match="overlaps the input"):
        plan(IDENTITY, "in.n5", {"path": "in.n5/out.zarr"})


@pytest.mark.parametrize("sharding", [None, SHARDING])
def test_precomputed(client, volume, sharding):
    save_precomputed(volume[None], voxel_offset=[100, -7, 3], sharding=sharding)
    save_precomputed(volume[None, :, ::2, ::2], (8, 8, 40))
    assert axes("in") == ["z space 40 nm", "y space 4 nm", "x space 4 nm"]
    assert_filters(client, "in", volume)
    assert_holds({"path": "in", "level": 1}, volume[:, ::2, ::2])


@pytest.mark.parametrize("encoding", ["jpeg", "png"])
def test_precomputed_pictures(rng, encoding):
    expected = save_precomputed(rng.integers(0, 255, (3, 5, 20, 30), "u1"), encoding=encoding)
    assert axes("in")[0] == "c channel"
    assert_holds("in", expected)


def test_chunks_that_cloudvolume_gzipped(client, volume):
    save_precomputed(volume[None])
    for chunk in list(Path("in/4_4_40").iterdir()):
        Path(f"{chunk}.gz").write_bytes(gzip.compress(chunk.read_bytes()))
        chunk.unlink()
    assert_filters(client, "in", volume)
    os.rename(f"{chunk}.gz", f"{chunk}.br")
    with pytest.raises(hc.JobError, match="compressed in an unknown way"):
        plan(IDENTITY, "in", {"path": "other.zarr"})


def test_volumes_on_a_web_server(volume, web):
    save_precomputed(volume[None])
    save_n5("in.n5", volume, block=16)
    assert_holds(f"{web.url}/in", volume)
    assert_holds(f"{web.url}/in.n5", volume)


def test_a_segmentation_is_refused():
    save_precomputed(np.ones((1, 4, 8, 16), "u4"), kind="segmentation")
    with pytest.raises(hc.JobError, match="is a segmentation"):
        plan(IDENTITY, "in")
