"""xarray stores, TIFF, HDF5, FITS and .npy."""

import os
import pickle

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.inspecting.info import read_info
from tests import reference
from tests.helpers import IDENTITY, convolution, plan, read, run
from tests.reference import assert_close

pytestmark = [
    pytest.mark.usefixtures("folder"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type"),
]
WEIGHTS = np.array([[1.0, 2, 4], [3, 0, 7]])


def assert_filters(client, source, x, axes=(-2, -1)):
    run(client, convolution(WEIGHTS), source, {"chunks": 16, "overwrite": True}, block=48 if x.size < 1e5 else 256)
    assert_close(read("out.zarr"), reference.convolve(x, WEIGHTS, axes=axes))


@pytest.mark.parametrize("source_format", [2, 3])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_packed_variable_gives_an_xarray_store(client, rng, source_format, zarr_format):
    values = rng.random((2, 3, 20, 30)) * 50
    values[1, 1, 7, 9] = np.nan
    coordinates = {
        "when": np.array(["2020-01-01", "2020-02-01"], "datetime64[ns]"),
        "band": ["red", "green", "blue"],
        "lat": np.arange(20),
        "lon": ("lon", np.arange(30) / 10, {"units": "degrees_east"}),
        "crs": 0,
    }
    dims = ("when", "band", "lat", "lon")
    dataset = xr.Dataset(
        {"sst": (dims, values, {"units": "K"}), "other": (dims, values)}, coordinates, {"title": "sea"}
    )
    packing = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 20, "_FillValue": -999}
    dataset.to_zarr("in.zarr", encoding={"sst": packing}, zarr_format=source_format)
    with pytest.raises(hc.JobError, match=r"Choose one:\n  variable: other .*\n  variable: sst [^\n]*$"):
        plan(IDENTITY)
    source = {"path": "in.zarr", "variable": "sst", "select": {"band": ["blue", "green"], "lat": "0:15"}}
    assert plan([{"gaussian": {"sigma": {"lon": "0.2deg"}}}], source)["halo"] == [0, 0, 0, 8]
    run(client, convolution(WEIGHTS), source, {"zarr_format": zarr_format})
    before, after = xr.open_zarr("in.zarr").sst.load(), xr.open_zarr("out.zarr", consolidated=True)
    expected = before.copy(data=reference.convolve(before.values, WEIGHTS)).isel(band=[2, 1], lat=slice(15))
    assert_close(after.sst.values, expected.values)
    # The weights don't sum to 1, so the result is not in kelvins.
    del expected.attrs["units"]
    xr.testing.assert_identical(after.sst.copy(data=expected.values), expected)
    assert (list(after.data_vars), after.attrs["title"]) == (["sst"], "sea")


def test_the_chlorophyll_cube(client, data):
    path = data / "geo/xcube_cube.zarr"
    run(client, convolution(WEIGHTS), {"path": str(path / "conc_chl"), "select": {"time": "1:3"}})
    before, after = xr.open_zarr(path, consolidated=False).isel(time=slice(1, 3)), xr.open_zarr("out.zarr")
    assert_close(after.conc_chl.values, reference.convolve(before.conc_chl.values, WEIGHTS))
    xr.testing.assert_equal(after.drop_vars("conc_chl"), before.drop_vars("conc_chl"))


@pytest.mark.parametrize(
    "name", ["Bead_Image1_crop", "DeconvolutionSampleVerticalGrid1AU-crop", "flowdec_bars_data", "pycudadecon_psf"]
)
def test_real_tiffs(client, data, name):
    path = data / f"microscopy/{name}.tif"
    run(client, IDENTITY, str(path))
    np.testing.assert_array_equal(read("out.zarr"), tifffile.imread(path))
    assert zarr.open_array("out.zarr").metadata.dimension_names == ("z", "y", "x")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 50, 70), {"bigtiff": True, "byteorder": ">"}),
        ((5, 50, 70), {"compression": "lzw", "predictor": True, "rowsperstrip": 7}),
        ((2, 1, 50, 70), {"compression": "zlib", "tile": (16, 32), "photometric": "minisblack"}),
        ((20, 50, 70), {"compression": "zlib", "tile": (16, 16, 32), "volumetric": True}),
        ((3, 50, 70), {"compression": "zlib", "photometric": "rgb", "planarconfig": "separate", "rowsperstrip": 9}),
        ((50, 70, 3), {"compression": "zstd", "photometric": "rgb", "tile": (32, 32)}),
        ((2, 5, 50, 70), {"imagej": True, "truncate": True, "metadata": {"axes": "TZYX"}}),
    ],
)
def test_tiff_layouts(client, rng, shape, options):
    tifffile.imwrite("in.tif", x := rng.integers(0, 9999, shape, np.uint16), **options)
    assert_filters(client, "in.tif", x, (0, 1) if shape[-1] == 3 else (-2, -1))


def test_tiff_calibration(rng):
    x = np.zeros((5, 2, 8, 8), np.uint8)
    tifffile.imwrite(
        "a.tif", x, imagej=True, resolution=(4, 2), metadata={"axes": "ZCYX", "spacing": 2.0, "unit": "micron"}
    )
    sizes = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2}
    tifffile.imwrite("b.ome.tif", x, metadata={"axes": "ZCYX", "Channel": {"Name": ["DAPI", "GFP"]}, **sizes})
    for path in ("a.tif", "b.ome.tif"):
        assert plan([{"gaussian": {"sigma": "1um"}}], path)["halo"] == [2, 0, 8, 16]
    assert read_info("b.ome.tif").to_dict()["channels"] == ["DAPI", "GFP"]


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 16, 16), "compression": "gzip"}])
def test_hdf5(client, rng, options):
    x = rng.random((5, 50, 70)).astype(">f4")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("exchange/data", data=x, **options).attrs["element_size_um"] = [2, 1, 1]
        file["angles"] = np.arange(5)
    assert read_info("in.h5").to_dict()["candidates"].keys() == {"angles", "exchange/data"}
    assert_filters(client, {"path": "in.h5", "variable": "/exchange/data"}, x)
    assert plan([{"gaussian": {"sigma": "1um"}}], {"path": "in.h5", "variable": "exchange/data"}, {"path": "b"})[
        "halo"
    ] == [2, 4, 4]


@pytest.mark.parametrize("name", ["plain.fits", "tiled.fits", "whole.fits.gz"])
def test_fits(client, rng, name):
    x = rng.integers(0, 65535, (5, 50, 70), np.uint16)
    fits.HDUList(
        [fits.PrimaryHDU(np.ones((2, 2))), (fits.CompImageHDU if "tiled" in name else fits.ImageHDU)(x, name="SCI")]
    ).writeto(name)
    assert_filters(client, {"path": name, "hdu": "sci"}, x)


@pytest.mark.filterwarnings("ignore:Invalid 'BLANK'")
def test_a_real_fits_image_keeps_its_coordinates(client, data):
    path = data / "astro/aia_171_level1.fits"
    run(client, convolution(WEIGHTS), {"path": str(path), "select": {"x": "10:"}})
    assert_close(read("out.zarr"), reference.convolve(fits.getdata(path), WEIGHTS)[:, 10:])
    assert zarr.open_array("out.zarr").attrs["fits_header"]["CRPIX1"] == fits.getval(path, "CRPIX1") - 10


def test_a_stepped_selection_keeps_a_fits_cube_s_frequencies(client, rng):
    header = fits.Header({"CTYPE3": "FREQ", "CRPIX3": 4.0, "CRVAL3": 100.0, "CDELT3": 0.5})
    fits.PrimaryHDU(rng.random((9, 20, 20)), header).writeto("in.fits")
    run(client, convolution(WEIGHTS), {"path": "in.fits", "select": {"freq": "2::3"}})
    found = zarr.open_array("out.zarr").attrs["fits_header"]
    frequencies = found["CRVAL3"] + found["CDELT3"] * (np.arange(1, 4) - found["CRPIX3"])
    np.testing.assert_allclose(frequencies, (100 + 0.5 * (np.arange(1, 10) - 4))[2::3])


@pytest.mark.parametrize("shape", [(5, 50, 70), (40, 5000), (5000, 40)])
@pytest.mark.parametrize("order", "CF")
def test_npy(client, rng, shape, order):
    np.save("in.npy", x := np.asarray(rng.random(shape), ">f8", order))
    run(client, IDENTITY, "in.npy", {"chunks": 100}, block=1000)
    np.testing.assert_array_equal(read("out.zarr"), x)


def test_nodata_counts_as_nan(client, device):
    x = np.ones((9, 9), np.float32)
    x[4, 4] = -3.4e38
    np.save("in.npy", x)
    run(client, convolution(np.ones((3, 3))), {"path": "in.npy", "nodata": -3.4e38}, device=device)
    assert_close(read("out.zarr"), reference.convolve(np.where(x < 0, np.nan, x), np.ones((3, 3))))


@pytest.mark.parametrize("name", ["in.npy", "in.tif", "imagej.tif", "in.h5", "in.fits"])
def test_a_file_that_is_cut_short_is_refused(name):
    x = np.ones((9, 100, 100), np.float32)
    with open(name, "w+b") as file:
        if name == "in.h5":
            with h5py.File(file, "w") as hdf:
                hdf["x"] = x
        elif name.endswith("tif"):
            tifffile.imwrite(file, x, imagej=name == "imagej.tif")
        else:
            np.save(file, x) if name == "in.npy" else file.close() or fits.writeto(name, x, overwrite=True)
    os.truncate(name, 200_000)
    with pytest.raises(hc.JobError, match=f"{name}.*cut short"):
        plan(IDENTITY, name)


class Tripwire:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled():
    np.save("objects.npy", np.array([Tripwire()], object))
    with open("pickle.npy", "wb") as file:
        pickle.dump(Tripwire(), file)
    np.save("in.npy", np.ones(4))
    for name in ("objects.npy", "pickle.npy"):
        for arguments in ((IDENTITY, name), (convolution(name), "in.npy")):
            with pytest.raises(hc.JobError, match=name):
                plan(*arguments)
    for codecs in (
        '"compressor": {"id": "pickle"}, "filters": null',
        '"compressor": null, "filters": [{"id": "pickle"}]',
    ):
        os.makedirs("evil.zarr", exist_ok=True)
        with open("evil.zarr/.zarray", "w") as file, open("evil.zarr/0", "wb") as chunk:
            file.write(
                f'{{"zarr_format": 2, "shape": [1], "chunks": [1], "dtype": "<f8", '
                f'"order": "C", "fill_value": 0, {codecs}}}'
            )
            pickle.dump(Tripwire(), chunk)
        with pytest.raises(hc.JobError, match="pickle"):
            plan(convolution("evil.zarr"), "in.npy")
    assert not os.path.exists("unpickled")
