"""Workers write an uncompressed file in place, and whatever happens to it meanwhile is noticed."""

import os
import re
from pathlib import Path

import mrcfile
import netCDF4
import numpy as np
import pytest
import rasterio
import tifffile
import xarray
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.publishing import fence
from haloconv.running.exporting import Exporter
from haloconv.running.publishing import Publisher
from haloconv.running.runner import execute
from haloconv.stores.folder import Folder
from haloconv_workers.core.region import Region
from tests.helpers import Stop, interrupt, job, make_zarr
from tests.publishing.test_exports import stop_while_exporting

pytestmark = pytest.mark.usefixtures("folder")
READERS = {
    "out.ome.tif": tifffile.imread,
    "out.tif": tifffile.imread,
    "out.fits": fits.getdata,
    "out.mrc": mrcfile.read,
    "out.nc": lambda path: xarray.load_dataset(path)["data"].values,
}
COPY = [{"compute": "x"}]
SMALLEST = [1, 256, 256]


@pytest.fixture
def volume(rng, monkeypatch):
    """A volume whose hidden array has 8 objects."""
    monkeypatch.setattr("haloconv.outputs.layout._GOOD_CHUNK", 1)
    make_zarr("in.zarr", x := rng.integers(1, 2**16 - 1, (2, 300, 270), np.uint16), dimension_names=list("zyx"))
    return x


def copying(path, block=SMALLEST, **output):
    return job(COPY, output={"path": path, "dtype": "uint16", **output}, block=block)


def values_file():
    (path,) = Path().glob(".*.haloconv/**/values-from-*")
    return path


def stop_at_export(client, description):
    with pytest.raises(Stop):
        execute(hc.Job.load(description), client, None, stop_while_exporting)


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
@pytest.mark.parametrize("tile", [(), (4, 6), (16, 3)])
@pytest.mark.parametrize("shape", [(13, 17), (3, 2, 9, 12)])
def test_boxes_in_any_order_give_the_whole_array(rng, monkeypatch, shape, tile, dtype):
    monkeypatch.setattr("haloconv.array_io.in_place.raw_layout._COPIED_BYTES", 100)
    x = rng.integers(0, 2**16, shape, np.uint16)
    stored = x ^ 0x8000
    if tile:
        stored = np.pad(stored, [(0, 0)] * (x.ndim - 2) + [(0, -n % side) for n, side in zip(shape[-2:], tile)])
        corners = [(y, z) for y in range(0, shape[-2], tile[0]) for z in range(0, shape[-1], tile[1])]
        stored = np.stack([stored[..., y : y + tile[0], z : z + tile[1]] for y, z in corners], -3)
    raw = RawLayout(shape, np.dtype(dtype), 6, tile, 0x8000)
    for _ in range(5):
        Path("file").write_bytes(b"\xff" * (raw.end + 3))
        boxes = list(Region.whole(shape).split([int(rng.integers(1, n + 1)) for n in shape]))
        with open("file", "r+b") as file:
            for box in (boxes[number] for number in rng.permutation(len(boxes))):
                raw.write(file.fileno(), box, x[box.slices()])
            assert all(np.array_equal(raw.read(file.fileno(), box), x[box.slices()]) for box in boxes)
        assert Path("file").read_bytes() == b"\xff" * 6 + stored.astype(dtype).tobytes() + b"\xff" * 3


@pytest.mark.parametrize("path", READERS)
def test_a_file_is_the_same_whether_it_is_moved_or_copied_and_for_any_blocks(client, volume, monkeypatch, path):
    provenance = Publisher._provenance
    fixed = {"finished": "2020", "block": [1], "claim": ""}
    monkeypatch.setattr(Publisher, "_provenance", lambda *arguments: provenance(*arguments) | fixed)

    def finished(description):
        hc.run(description, client)
        assert np.array_equal(READERS[path](path), volume)
        assert sorted(os.listdir()) == ["in.zarr", path]
        return re.sub(rb"urn:uuid:[-0-9a-f]+", b"", Path(path).read_bytes())

    interrupt(client, description := copying(path))
    with open(values_file(), "rb") as hidden:
        moved = finished(description)
        assert os.path.samestat(os.fstat(hidden.fileno()), os.stat(path))
    os.unlink(path)
    monkeypatch.setattr(Exporter, "_is_alone", lambda _: False)
    assert finished(copying(path, volume.shape)) == moved


@pytest.mark.parametrize("path", ["out.tif", "out.fits", "out.mrc"])
def test_a_header_that_outgrows_its_room_gets_a_copy_of_the_values(client, volume, monkeypatch, path):
    provenance = Publisher._provenance
    monkeypatch.setattr(Publisher, "_provenance", lambda *arguments: provenance(*arguments) | {"more": "x" * 40_000})
    hc.run(copying(path, volume.shape), client)
    assert np.array_equal(READERS[path](path), volume)


@pytest.mark.parametrize("loss", [os.unlink, lambda path: os.truncate(path, 200_000)], ids=["removed", "cut"])
def test_lost_values_are_computed_again_even_if_a_part_has_begun_the_file_anew(client, volume, loss):
    stop_at_export(client, description := copying("out.fits"))
    loss(values_file())
    assert hc.run(description, client, part="2/2").to_dict()["blocks_computed"] == 8
    assert np.array_equal(fits.getdata("out.fits"), volume)


def test_a_receipt_that_a_power_cut_left_empty_costs_only_its_block(client, volume):
    stop_at_export(client, description := copying("out.tif"))
    (values_file().parent / "c/1/0/1").write_bytes(b"")
    assert hc.run(description, client).to_dict()["blocks_computed"] == 1
    assert np.array_equal(tifffile.imread("out.tif"), volume)


@pytest.mark.parametrize(
    ("shape", "compressor", "is_in_place"),
    [
        ((3, 300, 270), "none", True),
        ((3, 37, 50, 60), "none", True),
        ((2, 3, 4), "none", False),
        ((3, 300, 270), "gzip", False),
    ],
)
def test_netcdf_takes_several_variables_along_an_unlimited_time(client, rng, shape, compressor, is_in_place):
    names = (*("time", "level")[: len(shape) - 2], "y", "x")
    a, b = rng.random((2, *shape), np.float32)
    a[1] = b[0, ..., 2] = np.nan
    coordinates = {name: (name, -np.arange(n), {"axis": name.upper()}) for name, n in zip("yx", shape[-2:])}
    xarray.Dataset({"a": (names, a), "b": (names, b)}, coordinates).to_netcdf("in.nc", unlimited_dims=["time"])
    steps = [{"compute": "x", "name": "same"}, {"compute": "-x", "name": "negated"}]
    output = {"path": "out.nc", "of": ["same", "negated"], "compressor": compressor}
    stop_at_export(client, description := job(steps, {"path": "in.nc", "variable": ["a", "b"]}, output))
    hidden = [path.stat() for path in Path(".out.nc.haloconv").rglob("values-from-*")]
    assert hc.run(description, client).to_dict()["blocks_computed"] == 0
    assert [os.path.samestat(own, os.stat("out.nc")) for own in hidden] == [True] * is_in_place
    found = xarray.load_dataset("out.nc")
    for name, values in {"a_same": a, "a_negated": -a, "b_same": b, "b_negated": -b}.items():
        np.testing.assert_array_equal(found[name], values)
    np.testing.assert_array_equal(found["y"], coordinates["y"][1])
    with rasterio.open("NETCDF:out.nc:b_negated") as gdal:
        np.testing.assert_array_equal(gdal.read().reshape(shape), -b)
    with netCDF4.Dataset("out.nc", "a") as file:
        assert file["a_same"].filters()["zlib"] == (compressor == "gzip")
        file["a_same"][len(a)] = a[0]
        np.testing.assert_array_equal(file["a_same"][:].filled(np.nan), [*a, a[0]])


def test_netcdf_gets_a_copy_of_the_values_if_its_index_outgrows_its_room(client, volume, monkeypatch):
    monkeypatch.setattr("haloconv.outputs.formats.netcdf_chunks._header_room", lambda _: 4096)
    hc.run(copying("out.nc", volume.shape), client)
    assert np.array_equal(READERS["out.nc"]("out.nc"), volume)


@pytest.mark.parametrize("path", ["out.ome.tif", "out.mrc"])
def test_a_damaged_value_is_never_published(client, volume, path):
    stop_at_export(client, description := copying(path))
    content = bytearray(values_file().read_bytes())
    content[content.index(volume[1, 280, 256:].tobytes())] ^= 1
    values_file().write_bytes(content)
    with pytest.raises(hc.RunError, match="match their checksums"):
        hc.run(description, client)
    assert not os.path.exists(path)
    assert hc.run(description, client).to_dict()["blocks_computed"] == 1
    assert np.array_equal(READERS[path](path), volume)


def test_a_worker_of_an_earlier_job_does_not_reach_a_later_jobs_file(client, volume):
    interrupt(client, copying("out.fits") | {"steps": [{"compute": "x / 2"}]})
    with open(values_file(), "r+b", buffering=0) as earlier:
        stop_at_export(client, description := copying("out.fits", overwrite=True))
        earlier.write(bytes(300_000))
    assert hc.run(description, client).to_dict()["blocks_computed"] == 0
    assert np.array_equal(fits.getdata("out.fits"), volume)


def test_a_file_that_a_worker_may_still_write_is_not_the_one_that_is_published(client, volume, monkeypatch):
    monkeypatch.setattr("haloconv.publishing.hidden_store._PATIENCE_SECONDS", 0)
    stop_at_export(client, description := copying("out.fits"))
    (token,) = Path(".out.fits.haloconv/.haloconv").glob("token-*")
    writes = fence.Fence(Folder(".out.fits.haloconv"), token.name.removeprefix("token-"))
    with writes.writing(), open(values_file(), "r+b", buffering=0) as late:
        hc.run(description, client)
        late.write(bytes(300_000))
    assert np.array_equal(fits.getdata("out.fits"), volume)


def test_blocks_that_are_left_out_get_the_fill_value_over_what_the_file_held(client, volume):
    mask = np.zeros(volume.shape, np.uint8)
    mask[0, 10:40, 260:] = 1
    make_zarr("mask.zarr", mask, dimension_names=list("zyx"))
    description = job(COPY, output={"path": "out.fits", "where": "mask"}, block=SMALLEST)
    stop_at_export(client, description := description | {"extra_inputs": {"mask": "mask.zarr"}})
    assert len(list(values_file().parent.glob("c/*/*/*"))) == 1
    with open(values_file(), "r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"stale")
    hc.run(description, client)
    assert np.array_equal(fits.getdata("out.fits"), np.where(mask, volume, np.nan), equal_nan=True)


@pytest.mark.parametrize("compressor", ["none", "gzip"])
def test_a_lost_level_of_a_pyramid_is_computed_from_the_one_before(client, volume, compressor):
    description = copying("out.ome.tif", pyramid=3, compressor=compressor, dtype="float32")
    stop_at_export(client, description)
    lost = [path for path in Path(".out.ome.tif.haloconv/0").glob("[12]*/c/**/*") if path.is_file()]
    assert lost
    for path in lost:
        path.unlink()
    assert hc.run(description, client).to_dict()["blocks_earlier"] > 0
    with tifffile.TiffFile("out.ome.tif") as file:
        full, half, quarter = (level.asarray() for level in file.series[0].levels)
    assert np.array_equal(full, volume)
    assert np.array_equal(half, volume.reshape(2, 150, 2, 135, 2).mean((2, 4)))
    assert np.array_equal(quarter[..., :67], half[..., :134].reshape(2, 75, 2, 67, 2).mean((2, 4)))


def test_blocks_have_whole_rows_where_the_file_has_no_tiles():
    zarr.create_array("in.zarr", shape=(512, 2048, 2048), chunks=(128, 128, 128), dtype="uint16")
    steps = [{"gaussian": {"sigma": 2}}]
    description = job(steps, output={"path": "out.mrc", "dtype": "uint16"}, workers=1, threads=2, memory="4GB")
    assert hc.plan(description).to_dict()["block"][-1] == 2048


def test_the_room_in_a_fits_header_is_not_inherited(client, rng):
    fits.writeto("0.fits", rng.random((4, 5)))
    for number in range(2):
        hc.run(job(COPY, f"{number}.fits", {"path": f"{number + 1}.fits"}), client)
    assert os.path.getsize("2.fits") == os.path.getsize("1.fits")
