"""A binned or reduced result keeps its position in the world, as each field's own library reads it."""

import math

import numpy as np
import pytest
import zarr

from haloconv_workers.core.errors import JobError
from tests.helpers import make_zarr
from tests.outputs.exporting import Result, arrange, binned, export
from tests.outputs.sources import SCALE, TRANSLATION, VOLUME, cube, density, ocean, raster, stack

pytestmark = pytest.mark.usefixtures("folder")

BOXES = (2, 3, 4)
FIRST_CENTRE = (np.array(BOXES) - 1) / 2
"""The input's indices at the centre of the first box."""


def test_a_moment_map_has_the_sky_the_beam_and_the_whole_band():
    fits = pytest.importorskip("astropy.io.fits")
    wcs = pytest.importorskip("astropy.wcs")
    source = {"path": cube(fits.ImageHDU(VOLUME, name="DQ")), "hdu": 0, "select": {"x": "1:"}}
    result = binned(VOLUME[..., 1:], (6, 2, 3))
    with fits.open(export(source, "out.fits", result)) as hdus:
        hdus.verify("exception")
        (hdu,) = hdus
        np.testing.assert_array_equal(hdu.data, result.values)
    found = wcs.WCS(hdu.header).wcs_pix2world([[3, 4, 0], [0, 0, 0.5]], 0)
    expected = wcs.WCS(fits.getheader("in.fits")).wcs_pix2world([[11, 8.5, 2.5], [2, 0.5, 5.5]], 0)
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert (hdu.header["BMAJ"], hdu.header["BUNIT"]) == (0.04, "Jy/beam")


def test_channels_with_their_own_beams_have_none_once_merged():
    fits = pytest.importorskip("astropy.io.fits")
    columns = [fits.Column(name, "E", array=np.arange(1.0, 7)) for name in ("BMAJ", "BMIN", "BPA")]
    source = cube(fits.BinTableHDU.from_columns(columns, name="BEAMS"))
    assert len(fits.getdata(export(source, "sky.fits", binned(VOLUME, (1, 2, 2))), "BEAMS")) == 6
    with fits.open(export(source, "band.fits", binned(VOLUME, (2, 1, 1)))) as hdus:
        assert len(hdus) == 1
        assert "BMAJ" not in hdus[0].header
    *_, [(_, output)] = arrange(source, "other.fits", binned(VOLUME, (2, 1, 1)))
    assert "common beam" in output.selected.warnings[0]


def test_a_distortion_table_follows_a_bin():
    fits = pytest.importorskip("astropy.io.fits")
    wcs = pytest.importorskip("astropy.wcs")
    world = wcs.WCS({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": -0.01, "CDELT2": 0.01, "CRVAL1": 9.0})
    tables = np.random.default_rng(1).normal(size=(2, 5, 6)).astype("f4")
    world.cpdis1, world.cpdis2 = (wcs.DistortionLookupTable(table, (1, 1), (0.5, 1), (3, 2.5)) for table in tables)
    hdus = world.to_fits()
    hdus[0].data = VOLUME[0]
    hdus.writeto("in.fits")
    source = {"path": "in.fits", "hdu": 0, "select": {"x": "1:"}}
    with fits.open(export(source, "out.fits", binned(VOLUME[0, :, 1:], (2, 2)))) as hdus:
        found = wcs.WCS(hdus[0].header, hdus).all_pix2world([[0, 0], [4, 3]], 0)
    np.testing.assert_allclose(found, world.all_pix2world([[1.5, 0.5], [9.5, 6.5]], 0), atol=1e-8)
    with pytest.raises(JobError, match="by the same factor"):
        arrange(source, "other.fits", binned(VOLUME[0, :, 1:], (2, 3)))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("source", "path"), [("in.nc", "out.nc"), ("in.nc", "out.zarr"), ("in.zarr", "out.zarr")])
def test_a_time_mean_says_so_and_has_the_bounds_of_its_period(source, path):
    xarray = pytest.importorskip("xarray")
    keys = {"format": "xarray"} if path.endswith("zarr") else {}
    export(ocean(source), path, binned(VOLUME, (6, 1, 1)), **keys)
    with xarray.open_dataset(path) as found:
        np.testing.assert_allclose(found.adt[0], VOLUME.mean(0), rtol=1e-6)
        assert found.adt.attrs["cell_methods"] == "area: mean time: mean"
        assert found.time_bnds.values.astype("M8[D]").astype(str).tolist() == [["2001-01-01", "2001-07-01"]]
        assert found.time.dt.strftime("%Y-%m").values.tolist() in (["2001-03"], ["2001-04"])
        assert set(found.variables) == {"adt", "time", "time_bnds", "lat", "lon", "area"}


def test_binned_coordinates_are_those_that_xarray_gives():
    xarray = pytest.importorskip("xarray")
    source = ocean() | {"select": {"lon": "1:"}}
    export(source, "out.nc", binned(VOLUME[..., 1:], (4, 2, 3), statistic="max"))
    with xarray.open_dataset("in.nc") as whole, xarray.open_dataset("out.nc", decode_times=False) as found:
        expected = whole.adt.isel(lon=slice(1, None)).coarsen(lat=2, lon=3).mean()
        for name in ("lat", "lon", "area"):
            np.testing.assert_allclose(found[name], expected[name])
        assert found.time_bnds.values.tolist() == [[0, 120], [120, 181]]
        assert 120 < found.time[1] < 181
        assert found.adt.attrs["cell_methods"] == "area: mean time: lat: lon: maximum"


def test_a_reduced_axis_gets_bounds_and_a_statistic_without_a_name_in_cf_gets_no_method():
    xarray = pytest.importorskip("xarray")
    with xarray.open_dataset(export(ocean(), "out.nc", binned(VOLUME, (1, 1, 13), statistic="mad"))) as found:
        assert found.lon.values.tolist() == [181]
        assert found[found.lon.bounds].values.tolist() == [[175, 187]]
        assert "cell_methods" not in found.adt.attrs


def test_a_binned_map_keeps_its_corner():
    rasterio = pytest.importorskip("rasterio")
    xarray = pytest.importorskip("xarray")
    result = binned(VOLUME, BOXES)
    with rasterio.open(export(raster(), "out.tif", result)) as file:
        np.testing.assert_array_equal(file.read(), result.values)
        assert file.transform == rasterio.Affine(120, 0, 500_000, 0, -60, 4_000_000)
    with xarray.open_dataset(export("in.tif", "out.nc", result)) as found:
        assert found.x.values.tolist() == [500_060, 500_180, 500_300, 500_420]
        assert found.y.values.tolist() == [3_999_970, 3_999_910, 3_999_850, 3_999_790]


def test_each_level_of_a_binned_ome_zarr_lies_on_the_input():
    result = binned(VOLUME, BOXES)
    group = zarr.open_group(export(stack(), "out.zarr", result, pyramid=2), mode="r")
    np.testing.assert_array_equal(group["0"][...], result.values)
    full, coarse = (own["coordinateTransformations"] for own in group.attrs["multiscales"][0]["datasets"])
    np.testing.assert_allclose(full[0]["scale"], SCALE * BOXES)
    np.testing.assert_allclose(full[1]["translation"], TRANSLATION + SCALE * FIRST_CENTRE)
    corner = np.subtract(coarse[1]["translation"], np.divide(coarse[0]["scale"], 2))
    np.testing.assert_allclose(corner, TRANSLATION - SCALE / 2)
    assert group.attrs["omero"]["rdefs"]["defaultZ"] == 1


def test_each_field_of_a_plate_is_projected():
    plate = {"rows": [{"name": "A"}], "columns": [{"name": "1"}], "wells": [{"path": "A/1"}]}
    root = zarr.create_group("in.zarr", zarr_format=2, attributes={"plate": plate})
    root.create_group("A/1", attributes={"well": {"images": [{"path": "0"}, {"path": "1"}]}})
    for field in "01":
        stack(f"in.zarr/A/1/{field}")
    group = zarr.open_group(export("in.zarr", "out.zarr", binned(VOLUME, (6, 1, 1))), mode="r")
    assert "plate" in group.attrs
    for field in "01":
        assert group[f"A/1/{field}/0"].shape == (1, 10, 13)
        assert group[f"A/1/{field}"].attrs["omero"]["rdefs"]["defaultZ"] == 0


def test_merged_channels_lose_their_names_and_colours():
    tifffile = pytest.importorskip("tifffile")
    result = Result(VOLUME[None], (2, 1, 1, 1))
    source = stack(channels=("red", "green"))
    (channel,) = zarr.open_group(export(source, "out.zarr", result)).attrs["omero"]["channels"]
    assert "label" not in channel
    with tifffile.TiffFile(export(source, "out.ome.tif", result)) as file:
        assert not {"Name", "Color"} & tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]["Channel"].keys()


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("path", ["out.tif", "out.ome.tif"])
def test_a_projection_along_any_axis_is_one_calibrated_image(path, axis):
    tifffile = pytest.importorskip("tifffile")
    boxes = tuple(length if other == axis else 1 for other, length in enumerate(VOLUME.shape))
    result = binned(VOLUME, boxes)
    with tifffile.TiffFile(export(stack(), path, result)) as file:
        (page,) = file.pages
        np.testing.assert_array_equal(page.asarray(), result.values.squeeze())
        if file.is_ome:
            pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
            sizes = pixels["PhysicalSizeY"], pixels["PhysicalSizeX"]
        else:
            sizes = np.divide(1, page.resolution[::-1])
    np.testing.assert_allclose(sizes, np.delete(SCALE, axis))


def test_a_binned_tiff_says_where_its_first_voxel_lies():
    tifffile = pytest.importorskip("tifffile")
    expected = TRANSLATION + SCALE * FIRST_CENTRE
    with tifffile.TiffFile(export(stack(), "out.ome.tif", binned(VOLUME, BOXES))) as file:
        plane = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]["Plane"][0]
    np.testing.assert_allclose([plane[f"Position{letter}"] for letter in "ZYX"], expected)
    with tifffile.TiffFile(export("in.ome.zarr", "out.tif", binned(VOLUME, BOXES))) as file:
        origins = [file.imagej_metadata[f"{letter}origin"] for letter in "zyx"]
    np.testing.assert_allclose(-np.array(origins) * SCALE * BOXES, expected)


@pytest.mark.parametrize(
    ("fields", "first"), [({}, (0, 0, 0)), ({"origin": (3, 2, 1)}, (1, 2, 3)), ({"nxstart": -5}, (0, 0, -1.25))]
)
def test_a_binned_density_stays_on_its_model(fields, first):
    mrcfile = pytest.importorskip("mrcfile")
    result = binned(VOLUME, BOXES)
    assert mrcfile.validate(export(density(**fields), "out.mrc", result))
    with mrcfile.open("out.mrc") as file:
        np.testing.assert_array_equal(file.data, result.values)
        np.testing.assert_allclose(file.voxel_size.item()[::-1], SCALE * BOXES)
        np.testing.assert_allclose(file.header.origin.item()[::-1], first + SCALE * FIRST_CENTRE)
        assert file.nstart.item() == (0, 0, 0)


@pytest.mark.parametrize("path", ["out.zarr", "out.fits"])
def test_one_object_of_a_binned_result_spans_no_more_input_than_a_block_can_read(path):
    zarr.create_array("in.zarr", shape=(60_000, 60_000), chunks=(500, 500), shards=(4000, 4000), dtype="f4")
    *_, [(_, output)] = arrange("in.zarr", path, Result(np.zeros(0, "f4"), (64, 64)))
    assert output.layout.shape == (938, 938)
    assert 2**22 < math.prod(output.levels[0].array.objects) * 64**2 <= 2**24


def test_a_file_is_written_in_whole_tiles_whatever_its_hidden_chunks():
    tifffile = pytest.importorskip("tifffile")
    zarr.create_array("in.zarr", shape=(30_000, 27_000), chunks=(500, 500), dtype="f4")
    values = np.random.default_rng(0).random((300, 270), "f4")
    np.testing.assert_array_equal(tifffile.imread(export("in.zarr", "out.ome.tif", Result(values, (100, 100)))), values)


def test_a_header_that_is_made_from_voxel_sizes_follows_a_bin():
    fits = pytest.importorskip("astropy.io.fits")
    wcs = pytest.importorskip("astropy.wcs")
    make_zarr("in.zarr", VOLUME)
    source = {"path": "in.zarr", "voxel_size": ["2um", "0.5um", "0.25um"]}
    world = wcs.WCS(fits.getheader(export(source, "out.fits", binned(VOLUME, BOXES))))
    np.testing.assert_allclose(world.wcs_pix2world([[1, 1, 1]], 0)[0, ::-1], SCALE * (FIRST_CENTRE + BOXES))
