"""Workers encode a compressed file's tiles, and the client moves them into the file without ever losing one."""

import os
import re
import zlib
from pathlib import Path

import imagecodecs
import netCDF4
import numpy as np
import pytest
import tifffile

import haloconv as hc
from haloconv.array_io.tiles.encoding import TileEncoding
from haloconv.publishing.replacing import place_file
from haloconv.running.exporting import Exporter
from haloconv.running.publishing import Publisher
from haloconv.running.runner import execute
from haloconv.running.tiles_file import TilesFile
from tests.helpers import Stop, job, make_zarr

pytestmark = pytest.mark.usefixtures("folder")
PATH = "out.ome.tif"
HIDDEN = Path(f".{PATH}.haloconv/0")


@pytest.fixture
def volume(rng, monkeypatch):
    """A volume whose hidden array has 8 objects, each of which is freed as soon as it is moved."""
    monkeypatch.setattr("haloconv.outputs.layout._GOOD_CHUNK", 1)
    monkeypatch.setattr("haloconv.running.tiles_file._BATCH_BYTES", 1)
    monkeypatch.setattr("haloconv.running.placed_tiles._BYTES_AT_ONCE", 1)
    make_zarr("in.zarr", x := rng.integers(1, 2**16 - 1, (2, 300, 270), np.uint16), dimension_names=list("zyx"))
    return x


def copying(block=(1, 256, 256), **output):
    output = {"path": PATH, "dtype": "uint16", "compressor": "gzip", **output}
    return job([{"compute": "x"}], output=output, block=list(block))


def objects():
    return sorted(path for path in HIDDEN.glob("0-tiles/c/**/*") if path.is_file())


def stop_after_the_first_plane(client, description):
    """Returns the tiles file."""

    def stop(report):
        if report.exported >= 300 * 270:
            raise Stop

    with pytest.raises(Stop):
        execute(hc.Job.load(description), client, None, stop)
    assert [path.stat().st_size < 100 for path in objects()] == [True] * 4 + [False] * 4
    (path,) = HIDDEN.glob("tiles-*")
    return path


def finish(client, description, volume):
    """Returns the number of blocks that were computed."""
    computed = hc.run(description, client).to_dict()["blocks_computed"]
    assert np.array_equal(tifffile.imread(PATH), volume)
    assert sorted(os.listdir()) == ["in.zarr", PATH]
    return computed


@pytest.mark.parametrize(
    ("dtype", "kind", "reference"),
    [
        ("i2", "differences", imagecodecs.delta_encode),
        ("f4", "float differences", imagecodecs.floatpred_encode),
        ("f8", "shuffle", lambda tile: tile.view("u1").reshape(-1, 8).T),
        ("c8", "none", np.asarray),
    ],
)
def test_tiles_are_filtered_as_their_formats_say(rng, dtype, kind, reference):
    x = (rng.normal(size=(7, 5, 2)) * 9000).astype(dtype).T
    encoding = TileEncoding((1, 4, 4), "gzip", 1, kind)
    tiles = encoding.encode(x, 3)
    padded = np.pad(x, [(0, 0), (0, 3), (0, 1)], constant_values=3).reshape(2, 2, 4, 2, 4).swapaxes(2, 3)
    assert list(map(zlib.decompress, tiles)) == [reference(own.copy()).tobytes() for own in padded.reshape(8, 4, 4)]
    assert np.array_equal(encoding.decode(tiles, x.shape, x.dtype), x)


def test_a_file_is_the_same_whether_its_tiles_are_moved_or_copied_or_encoded_by_the_client(client, volume, monkeypatch):
    provenance = Publisher._provenance
    fixed = {"finished": "2020", "block": [1], "claim": ""}
    monkeypatch.setattr(Publisher, "_provenance", lambda *arguments: provenance(*arguments) | fixed)

    def content(description):
        computed = finish(client, description, volume)
        found = re.sub(rb"urn:uuid:[-0-9a-f]+", b"", Path(PATH).read_bytes())
        return computed, found

    description = copying(pyramid=2)
    with open(stop_after_the_first_plane(client, description), "rb") as hidden:
        computed, moved = content(description)
        assert computed == 0
        assert os.path.samestat(os.fstat(hidden.fileno()), os.stat(PATH))
    os.unlink(PATH)
    stop_after_the_first_plane(client, description)
    monkeypatch.setattr(Exporter, "_is_alone", lambda _: False)
    assert content(description) == (0, moved)
    os.unlink(PATH)
    monkeypatch.setattr("haloconv.design.images.in_tiles_if_possible", lambda target, result, begun: result)
    assert content(copying(volume.shape, pyramid=2))[1] == moved


def test_the_chunks_of_a_netcdf_file_are_moved_too_and_its_draft_holds_none(client, volume):
    description = copying(path="out.nc")
    hidden = Path(".out.nc.haloconv")
    draft_bytes = []

    def stop(report):
        if report.exported >= 300 * 270:
            draft_bytes.extend(512 * path.stat().st_blocks for path in hidden.rglob("output"))
            raise Stop

    with pytest.raises(Stop):
        execute(hc.Job.load(description), client, None, stop)
    assert 0 < sum(draft_bytes) < volume.nbytes / 4
    with open(*hidden.glob("0/tiles-*"), "rb") as tiles:
        assert hc.run(description, client).to_dict()["blocks_computed"] == 0
        assert os.path.samestat(os.fstat(tiles.fileno()), os.stat("out.nc"))
    with netCDF4.Dataset("out.nc") as file:
        assert np.array_equal(file["data"][:], volume)


@pytest.mark.parametrize("loss", [os.unlink, lambda path: os.truncate(path, 100)], ids=["removed", "cut"])
def test_the_tiles_of_a_lost_file_are_computed_again(client, volume, loss):
    loss(stop_after_the_first_plane(client, description := copying()))
    assert finish(client, description, volume) == 4


def test_moved_tiles_move_again_if_the_layout_has_changed(client, volume, monkeypatch):
    first = stop_after_the_first_plane(client, copying())
    objects()[-1].unlink()
    monkeypatch.setattr("haloconv.running.placing.place_file", lambda *_: os.rename("absent", PATH))
    with pytest.raises(hc.RunError):
        hc.run(description := copying(compressor={"name": "gzip", "level": 0}), client)
    assert not first.exists()
    monkeypatch.setattr("haloconv.running.placing.place_file", place_file)
    assert finish(client, description, volume) == 0


def test_damaged_tiles_are_never_published(client, volume):
    file = stop_after_the_first_plane(client, description := copying())
    for path in (file, objects()[4]):
        content = bytearray(path.read_bytes())
        content[5000] ^= 1
        path.write_bytes(content)
    with pytest.raises(hc.RunError, match=r"2 parts .* match their checksums"):
        hc.run(description, client)
    assert not os.path.exists(PATH)
    assert finish(client, description, volume) == 2


def test_an_object_is_freed_only_once_its_tiles_are_durable(client, volume, monkeypatch):
    def fail(descriptor):
        raise OSError(5, "Input/output error")

    free = TilesFile._free

    def free_on_a_bad_disk(file, indices):
        with monkeypatch.context() as patch:
            patch.setattr(file, "_durable", True)
            patch.setattr("haloconv.running.tiles_file.sync", fail)
            free(file, indices)

    with monkeypatch.context() as patch:
        patch.setattr(TilesFile, "_free", free_on_a_bad_disk)
        with pytest.raises(hc.RunError, match="Input/output error"):
            hc.run(copying(), client)
    assert all(path.stat().st_size > 100 for path in objects())
    assert finish(client, copying(), volume) == 0


def test_objects_that_are_left_out_become_tiles_of_the_fill_value(client, volume):
    mask = np.zeros(volume.shape, np.uint8)
    mask[0, 10:40, 260:] = 1
    make_zarr("mask.zarr", mask, dimension_names=list("zyx"))
    hc.run(copying(where="mask", compressor="zstd") | {"extra_inputs": {"mask": "mask.zarr"}}, client)
    assert np.array_equal(tifffile.imread(PATH), np.where(mask, volume, 0))


def test_a_result_too_coarse_for_whole_tiles_is_encoded_by_the_client(client, volume, monkeypatch):
    monkeypatch.setattr("haloconv.outputs.layout._MOST_SPANNED", 20_000)
    description = copying(dtype="float32") | {"steps": [{"bin": {"factor": [1, 2, 2]}}]}
    assert "tiles of a file" not in hc.plan(description).design.passes[0].sink.array.encoding()
    finish(client, description, volume.reshape(2, 150, 2, 135, 2).mean((2, 4)))
