"""An extra input on another grid is placed where each field's own library says that its pixels lie."""

import numpy as np
import pytest
import rasterio
import xarray as xr
from astropy.io import fits
from astropy.wcs import WCS
from rasterio.transform import Affine

import haloconv as hc
from haloconv.design.design import design_job
from haloconv.inputs.opening import open_sources
from haloconv.inputs.selection.extra import match_extra
from tests.helpers import job, make_zarr

pytestmark = pytest.mark.usefixtures("folder")


def with_extra(source, other):
    return job([{"compute": "x * other"}], source) | {"extra_inputs": {"other": other}}


def maps_of(source, other):
    """The scale and the offset of each axis on which the extra input has other voxels."""
    loaded = hc.Job.load(with_extra(source, other))
    opened = open_sources(loaded.input, loaded.extra_inputs, loaded.where)
    grid = match_extra(opened.main.images[0], opened.extras["other"], loaded.extra_inputs["other"]).grid
    return {own.axis: tuple(own.map) for own in grid.own_axes}


def geotiff(path, shape, transform, crs="EPSG:32633"):
    with rasterio.open(path, "w", "GTiff", shape[1], shape[0], 1, crs, transform, "float32") as file:
        file.write(np.ones((1, *shape), "f4"))
    return path


def test_maps_are_aligned_by_their_transforms():
    fine, coarse = Affine(10, 0, 5e5, 0, -10, 4e6), Affine(35, 0, 5e5 - 27, 0, 20, 4e6 - 290)
    paths = geotiff("in.tif", (30, 40), fine), geotiff("other.tif", (13, 11), coarse)
    (x_scale, _, x_offset), (_, y_scale, y_offset), _ = np.linalg.solve(*np.reshape([fine, coarse], (2, 3, 3)))
    assert maps_of(*paths) == {0: pytest.approx((y_scale, y_offset)), 1: pytest.approx((x_scale, x_offset))}
    thinned = {"path": "in.tif", "select": {"x": "2:40:2"}}
    assert maps_of(thinned, "other.tif")[1] == pytest.approx((1.75, (-2.7 - 1.5) / 2))
    with pytest.raises(hc.JobError, match=r"extra_inputs.other: .* resample: \{like: input\} with of: other"):
        hc.plan(with_extra(*paths))


@pytest.mark.parametrize(
    ("transform", "crs", "message"),
    [
        (Affine(20, 5, 5e5, 5, -20, 4e6), "EPSG:32633", "No scale and shift"),
        (Affine(20, 0, 6e5, 0, -20, 4e6), "EPSG:32633", "wholly beside"),
        (Affine(20, 0, 5e5, 0, -20, 4e6), "EPSG:32634", "No scale and shift"),
    ],
)
def test_what_needs_reprojection_is_refused(transform, crs, message):
    geotiff("in.tif", (30, 40), Affine(10, 0, 5e5, 0, -10, 4e6))
    with pytest.raises(hc.JobError, match=message):
        maps_of("in.tif", geotiff("other.tif", (15, 20), transform, crs))


def test_the_sky_is_aligned_by_both_headers():
    system = WCS(naxis=2)
    system.wcs.ctype, system.wcs.crval, system.wcs.crpix = ["RA---TAN", "DEC--TAN"], [359.99, 70], [11, 17]
    system.wcs.cdelt, system.wcs.pc = [-1e-3, 1e-3], [[0.8, -0.6], [0.6, 0.8]]
    fits.writeto("in.fits", np.ones((30, 40), "f4"), system.to_header())
    fits.writeto("other.fits", np.ones((9, 12), "f4"), system[2::3, 5::3].to_header())
    assert maps_of("in.fits", "other.fits") == {0: (3, 2), 1: (3, 5)}


def test_longitudes_are_aligned_across_whole_turns_and_times_by_their_numbers():
    def save(path, time, lat, lon):
        time = "time", time, {"units": "days since 2000-01-01"}
        coordinates = {"time": time, "lat": np.float32(lat), "lon": np.float32(lon)}
        xr.DataArray(np.ones((len(time[1]), len(lat), len(lon))), coordinates, list(coordinates), "v").to_netcdf(path)

    save("in.nc", np.arange(8.0), 40.05 + np.arange(20) / 10, -19.95 + np.arange(30) / 10)
    save("other.nc", [0.5, 2.5, 4.5], 41.75 - np.arange(4) / 2, 339.25 + np.arange(9) / 2)
    assert maps_of("in.nc", "other.nc") == {0: (2, 0), 1: (-5, 20), 2: (5, -10)}


def test_without_coordinates_voxel_sizes_count_and_then_extents():
    make_zarr("in.zarr", np.ones((2, 10, 12)), dimension_names=list("cyx"))
    make_zarr("other.zarr", np.ones((3, 3)), dimension_names=list("yx"))
    assert maps_of("in.zarr", "other.zarr") == {1: pytest.approx((10 / 3, 0)), 2: (4, 0)}
    source = {"path": "in.zarr", "voxel_size": {"y": "1um", "x": "1um"}}
    other = {"path": "other.zarr", "voxel_size": "4000nm"}
    assert maps_of(source, other) == {1: (4, 0), 2: (4, 0)}
    with pytest.raises(hc.JobError, match="another extent along y.*pair_by: index"):
        maps_of(source, other | {"voxel_size": "2um"})
    assert maps_of(source, other | {"voxel_size": "2um", "pair_by": "index"})[2] == (4, 0)
    make_zarr("channels.zarr", np.ones((3, 10, 12)), dimension_names=list("cyx"))
    with pytest.raises(hc.JobError, match="c is not space"):
        maps_of("in.zarr", "channels.zarr")


def test_a_mask_that_is_aligned_otherwise_makes_another_job():
    def fingerprint(pair_by):
        description = job([], "in.tif", {"where": "mask"})
        description["extra_inputs"] = {"mask": {"path": "mask.tif", "pair_by": pair_by}}
        return design_job(hc.Job.load(description)).identity.recipe.fingerprint

    geotiff("in.tif", (30, 40), Affine(10, 0, 5e5, 0, -10, 4e6))
    geotiff("mask.tif", (15, 20), Affine(20, 0, 5e5 + 40, 0, -20, 4e6))
    assert fingerprint("position") == fingerprint("position") != fingerprint("index")
