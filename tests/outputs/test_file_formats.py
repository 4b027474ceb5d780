"""Each file that is written, as its field's own library reads it."""

import json

import mrcfile
import netCDF4
import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from astropy.io import fits
from astropy.wcs import WCS
from ome_zarr_models import open_ome_zarr

import haloconv as hc
from tests import reference
from tests.helpers import convolution, make_zarr, plan, run, write
from tests.inputs.reading import WEIGHTS
from tests.inputs.test_tiff import TRANSFORM, geotiff
from tests.reference import assert_close

pytestmark = [
    pytest.mark.usefixtures("folder"),
    pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning"),
]
STEPS = convolution(WEIGHTS, axes=[-2, -1])
BANK = [{"bank": {"same": {"compute": "x"}, "twice": {"compute": "2 * x"}}}]


def filtered(x):
    return reference.convolve(x, WEIGHTS, axes=(-2, -1))


@pytest.fixture
def stack(rng):
    """An OME-TIFF with channels and voxel sizes. Its planes have more than one tile."""
    x = rng.integers(0, 999, (2, 3, 300, 270), np.uint16)
    sizes = {"PhysicalSizeX": 0.1, "PhysicalSizeY": 0.2, "PhysicalSizeZ": 0.5}
    metadata = {"axes": "CZYX", "Channel": {"Name": ["DAPI", "a <b> & µ"]}, **sizes}
    tifffile.imwrite("in.ome.tif", x, metadata=metadata, photometric="minisblack")
    return x


@pytest.mark.parametrize("compressor", [None, "zstd"])
def test_ome_tiff_with_a_pyramid(client, stack, compressor):
    write(client, STEPS, "in.ome.tif", "out.ome.tif", pyramid=3, compressor=compressor)
    with tifffile.TiffFile("out.ome.tif") as file:
        levels = [level.asarray() for level in file.series[0].levels]
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (file.series[0].axes, file.pages[0].is_tiled) == ("CZYX", True)
    assert_close(levels[0], filtered(stack))
    assert_close(levels[1], filtered(stack).reshape(2, 3, 150, 2, 135, 2).mean((3, 5)))
    assert levels[2].shape == (2, 3, 75, 68)
    assert [pixels[f"PhysicalSize{letter}"] for letter in "XYZ"] == pytest.approx([0.1, 0.2, 0.5])
    assert [channel["Name"] for channel in pixels["Channel"]] == ["DAPI", "a <b> & µ"]


def test_imagej_tiff_has_a_banks_results_as_channels(client, stack):
    write(client, BANK, {"path": "in.ome.tif", "select": {"y": "10:40"}}, "out.tif", dtype="uint16")
    with tifffile.TiffFile("out.tif") as file:
        notes = file.imagej_metadata
        assert file.series[0].axes == "ZCYX"
        assert file.pages[0].get_resolution() == pytest.approx((10, 5))
        expected = np.stack([stack[0], 2 * stack[0], stack[1], 2 * stack[1]], 1)[..., 10:40, :]
        np.testing.assert_array_equal(file.asarray(), expected, strict=True)
    assert (notes["unit"], notes["spacing"]) == ("micron", 0.5)
    assert notes["Labels"][:3] == ["DAPI same", "DAPI twice", "a <b> & µ same"]


def test_a_large_imagej_tiff_lists_only_its_first_plane(client, monkeypatch, stack):
    monkeypatch.setattr("haloconv.outputs.formats.imagej_tiff._CLASSIC_BYTES", 1000)
    with tifffile.TiffFile(write(client, [], "in.ome.tif", "out.tif")) as file:
        assert len(file.pages) == 1
        np.testing.assert_array_equal(file.asarray(), stack.swapaxes(0, 1))


def test_ome_zarr_from_any_input(client, stack):
    write(client, STEPS, "in.ome.tif", "out.zarr", format="ome-zarr")
    group = zarr.open_group("out.zarr", mode="r")
    assert_close(group["0"][...], filtered(stack))
    multiscale = open_ome_zarr(group).ome_attributes.multiscales[0]
    assert multiscale.datasets[0].coordinateTransformations[0].scale == pytest.approx([1, 0.5, 0.2, 0.1])


@pytest.mark.parametrize(("path", "keys"), [("out.nc", {"compressor": "gzip"}), ("out.zarr", {"format": "xarray"})])
def test_voxel_sizes_and_channel_names_become_coordinates(client, stack, path, keys):
    write(client, STEPS, {"path": "in.ome.tif", "select": {"x": "100:"}}, path, **keys)
    with xr.open_dataset(path) as dataset:
        (result,) = dataset.data_vars.values()
        assert_close(result.sel(c="DAPI").values, filtered(stack)[0, ..., 100:])
        assert (result.x[0].item(), result.z[2].item(), result.x.units) == (pytest.approx(10), 1, "um")


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_geotiff_keeps_the_map_of_a_crop(client, rng, interleave):
    x = rng.integers(1, 99, (2, 600, 300), np.int16)
    x[1, 50, 60] = -1
    source = geotiff(x, nodata=-1, interleave=interleave, settings={"descriptions": ("red", "nir")})
    select = {"y": "20:", "x": "10:"}
    write(client, [{"compute": "x + 1"}], {"path": source, "select": select}, "out.tif", dtype="int16", pyramid=2)
    with rasterio.open("out.tif") as file:
        assert (file.crs.to_epsg(), file.transform) == (32633, rasterio.Affine(30, 0, 500300, 0, -10, 3999800))
        assert (file.descriptions, file.nodata, file.overviews(1)) == (("red", "nir"), -32768, [2])
        assert file.block_shapes[0] == (256, 256)
        np.testing.assert_array_equal(file.read(), np.where(x < 0, -32768, x + 1)[:, 20:, 10:])
        assert "haloconv" in file.tags()["history"]


@pytest.mark.parametrize("name", ["rotated.tif", "rgb-byte-tenth.tif", "cint16.tif"])
def test_real_geotiffs_keep_their_place(client, data, name):
    write(client, [], str(data / "geo" / name), "out.tif", compressor="gzip")
    with rasterio.open(data / "geo" / name) as before, rasterio.open("out.tif") as after:
        assert (after.crs, after.transform, len(after.gcps[0])) == (before.crs, before.transform, len(before.gcps[0]))
        np.testing.assert_array_equal(after.read(masked=True).filled(0), before.read())


@pytest.mark.parametrize("name", ["rotated.tif", "rgb-byte-tenth.tif"])
def test_gdal_finds_the_map_in_netcdf(client, data, name):
    write(client, [], str(data / "geo" / name), "out.nc")
    write(client, [], "out.nc", "back.tif")
    with rasterio.open(data / "geo" / name) as before, rasterio.open("back.tif") as after:
        assert after.crs == before.crs
        assert after.transform.almost_equals(before.transform)


def test_gdal_reads_a_georeferenced_zarr_as_plan_says(client, rng):
    source = geotiff(x := rng.random((1, 20, 30), np.float32))
    assert "output.format: xarray" in plan([], source)["warnings"][0]
    assert "output.checksum: false" in plan([], source, {"format": "xarray"})["warnings"][0]
    assert not plan([], source, {"format": "xarray", "checksum": False})["warnings"]
    write(client, [], source, "out.zarr", format="xarray", zarr_format=2, compressor="gzip")
    write(client, [], source, "out.nc")
    for path in ("out.zarr", "out.nc"):
        with rasterio.open(path) as file:
            assert (file.crs.to_epsg(), file.transform) == (32633, TRANSFORM)
            np.testing.assert_array_equal(file.read(), x)


def test_a_geozarr_array_keeps_its_map(client):
    stated = {"spatial:dimensions": ["y", "x"], "spatial:transform": list(TRANSFORM[:6]), "proj:code": "EPSG:32633"}
    make_zarr("in.zarr", np.ones((4, 5), np.float32), dimension_names=["y", "x"], attributes=stated)
    (warning,) = plan([])["warnings"]
    assert "output.checksum: false" in warning
    assert "drops the input's map" in plan([], output={"path": "out.fits"})["warnings"][0]
    with rasterio.open(write(client, [], "in.zarr", "out.tif")) as file:
        assert (file.crs.to_epsg(), file.transform) == (32633, TRANSFORM)


def test_netcdf_as_geotiff(client, data):
    source = data / "geo/PLANET_SCOPE_3D.nc"
    write(client, [], {"path": str(source), "variable": "blue"}, "out.tif")
    with rasterio.open(f"netcdf:{source}:blue") as before, rasterio.open("out.tif") as after:
        assert after.crs == before.crs
        assert after.transform.almost_equals(before.transform)
        np.testing.assert_array_equal(after.read(), before.read())


@pytest.mark.parametrize(("path", "keys"), [("out.nc", {}), ("out.zarr", {"format": "xarray"})])
@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_variables_keep_their_coordinates_and_history(client, rng, path, keys, kind):
    times = xr.date_range("2000-02-27", periods=5, calendar="360_day", use_cftime=True)
    dims = ("time", "lat", "lon")
    before = xr.Dataset(
        {name: (dims, 280 + rng.random((5, 8, 9)), {"units": "K", "flags": [1, 2]}) for name in ("t2m", "skt")},
        {"time": times, "lat": np.arange(8.0), "lon": np.arange(9.0), "area": (dims[1:], rng.random((8, 9)))},
        {"history": "made up", "title": "Été"},
    ).assign_coords(height=2.0, station="north")
    packed = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 280, "_FillValue": -999}
    before.t2m[2, 4, 4] = np.nan
    before.to_netcdf("in.nc", format=kind, encoding={"t2m": packed})
    source = {"path": "in.nc", "variable": ["t2m", "skt"], "select": {"time": "2000-02-29..2000-03-01", "lon": "2:7"}}
    write(client, [{"compute": "x"}], source, path, **keys)
    with xr.open_dataset("in.nc") as stored, xr.open_dataset(path) as after:
        xr.testing.assert_allclose(after, stored.isel(time=slice(2, 5), lon=slice(2, 7)))
        assert (after.t2m.units, list(after.t2m.flags), after.title) == ("K", [1, 2], "Été")
        assert after.history.startswith("made up\n" if path == "out.nc" else "made up")


def test_an_xarray_store_as_netcdf(client, data):
    source = data / "geo/xcube_cube.zarr"
    write(client, [], {"path": str(source), "select": {"lat": "300:400", "lon": "800:900"}}, "out.nc")
    before = xr.open_zarr(source, consolidated=False).isel(lat=slice(300, 400), lon=slice(800, 900))
    with xr.open_dataset("out.nc") as after:
        xr.testing.assert_equal(after, before)


def test_integer_holes_in_netcdf(client):
    make_zarr("in.zarr", np.uint8([[1, 255, 7]]), attributes={"notes": {"a": [1, None]}, "ok": True, "a/b": 1})
    write(client, [], {"path": "in.zarr", "nodata": 7}, "out.nc")
    with netCDF4.Dataset("out.nc") as file:
        assert file["data"][...].tolist() == [[1, 255, None]]
        assert json.loads(file["data"].notes) == {"a": [1, None]}


def test_fits_keeps_its_header_and_the_sky_under_a_crop(client, data):
    source = data / "astro/aia_171_level1.fits"
    write(client, STEPS, {"path": str(source), "select": {"x": "20:100", "y": "5:"}}, "out.fits")
    with fits.open(source) as before, fits.open("out.fits") as after:
        after.verify("exception")
        assert_close(after[0].data.astype(np.float32), filtered(before[0].data)[5:, 20:100])
        assert after[0].header["TELESCOP"] == before[0].header["TELESCOP"]
        assert "DATAMAX" not in after[0].header
        assert "convolve, from aia_171_level1.fits" in "".join(after[0].header["HISTORY"])
        sky = [WCS(hdus[0].header).all_pix2world(*pixel, 0) for hdus, pixel in ((before, (23, 9)), (after, (3, 4)))]
    np.testing.assert_allclose(*sky)


def test_a_banks_results_are_a_new_fits_axis(client, data):
    source = data / "astro/example_cube.fits"
    write(client, BANK, str(source), "out.fits")
    np.testing.assert_array_equal(fits.getdata("out.fits")[1], 2 * fits.getdata(source))
    assert WCS(fits.getheader("out.fits")).naxis == 5


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "uint64", "float64"])
def test_fits_holds_every_dtype(client, rng, dtype):
    is_float = dtype == "float64"
    x = rng.random((3, 5)) if is_float else rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, 5), dtype)
    make_zarr("in.zarr", x)
    np.testing.assert_array_equal(fits.getdata(write(client, [], "in.zarr", "out.fits")), x)


def test_a_fits_extension_inherits_the_primary_header(client, rng):
    primary = fits.PrimaryHDU(header=fits.Header({"TELESCOP": "HST"}))
    fits.HDUList([primary, fits.ImageHDU(rng.random((4, 5)), name="SCI")]).writeto("in.fits")
    assert fits.getheader(write(client, STEPS, "in.fits", "out.fits"))["TELESCOP"] == "HST"


def test_mrc_keeps_its_place_under_a_crop(client, data):
    source = data / "microscopy/EMD-3197.map"
    write(client, STEPS, {"path": str(source), "select": {"x": "3:"}}, "out.mrc")
    assert mrcfile.validate("out.mrc")
    with mrcfile.open(source) as before, mrcfile.open("out.mrc") as after:
        assert_close(after.data, filtered(before.data)[..., 3:])
        assert after.voxel_size.tolist() == pytest.approx(before.voxel_size.tolist())
        assert after.header.nxstart == before.header.nxstart + 3
        assert after.get_labels()[0] == before.get_labels()[0]


@pytest.mark.parametrize(("dtype", "mean"), [("i1", -100), ("i2", -32000), ("u2", 65000), ("f2", 6e4), ("f4", 1e7)])
def test_an_mrc_header_has_the_statistics_of_the_finite_values(client, rng, dtype, mean):
    """The mean is far from zero, and the volume has several pieces whose own means differ."""
    values = (mean + rng.uniform(-20, 20, (10, 512, 512)) + np.arange(10)[:, None, None]).astype(dtype)
    if values.dtype.kind == "f":
        values[:2] = np.nan
        values[5, 0, :2] = np.inf, -np.inf
    np.save("in.npy", values)
    finite = values[np.isfinite(values)].astype(np.float64)
    run(client, [], "in.npy", {"path": "out.mrc", "dtype": values.dtype.name})
    with mrcfile.open("out.mrc") as file:
        found = [float(file.header[key]) for key in ("dmin", "dmax", "dmean", "rms")]
    assert found == pytest.approx([finite.min(), finite.max(), finite.mean(), finite.std()], rel=1e-6)


def test_mrc_and_fits_from_a_stack(client, stack):
    source = {"path": "in.ome.tif", "select": {"c": 1}}
    with mrcfile.open(write(client, [], source, "out.mrc")) as file:
        np.testing.assert_array_equal(file.data, stack[1])
        assert file.voxel_size.tolist() == pytest.approx((1000, 2000, 5000))
    assert mrcfile.validate("out.mrc")
    header = fits.getheader(write(client, [], source, "out.fits"))
    assert (header["CDELT3"], header["CUNIT3"]) == (0.5, "um")


@pytest.mark.parametrize(
    ("values", "output", "message"),
    [
        (np.ones((4, 4), "c8"), {"path": "out.fits"}, "complex64, which FITS can't hold. Take its abs"),
        (np.ones((4, 4)), {"path": "out.tif"}, "float64, which ImageJ TIFF can't hold. Give one of float32"),
        (np.ones((4, 4), "f4"), {"path": "out.mrc", "pyramid": 2}, "output.pyramid: MRC has no pyramid"),
        (np.ones((4, 4), "f4"), {"path": "out.nc", "chunks": 2}, "output.chunks: this key is for Zarr"),
        (np.ones((4, 4), "f4"), {"path": "out.fits", "compressor": "zstd"}, "FITS is not written with zstd"),
        (np.ones(4, "f4"), {"path": "out.ome.tif"}, "two or three spatial axes, and here are 1"),
        (np.ones((2, 2, 2, 2), "f4"), {"path": "out.tif"}, "Name the others in input.axes"),
        (np.ones((4, 4), "f4"), {"path": "out.nii.gz"}, "doesn't write the format"),
        (np.ones((4, 4), "f4"), {"format": "xarray", "pyramid": 2}, "an xarray store has no pyramid"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_at_plan(values, output, message):
    make_zarr("in.zarr", values)
    with pytest.raises(hc.JobError, match=message):
        plan([], output=output)


def test_a_plan_names_what_is_dropped(client, stack):
    assert "drops the input's voxel sizes and channel names" in plan([], "in.ome.tif")["warnings"][0]
    assert not run(client, [], "in.ome.tif", {"path": "out.ome.tif"})["warnings"]
