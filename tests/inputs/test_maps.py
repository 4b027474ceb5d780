"""Maps as geoscientists have them: other grids, other projections, other units and other longitudes."""

import math
import re

import numpy as np
import pytest

import haloconv as hc
from haloconv.axes.axis import even_step
from haloconv.design.design import design_job
from haloconv_workers.core.errors import JobError
from tests.helpers import job, plan, read, run, write

xr = pytest.importorskip("xarray")
rasterio = pytest.importorskip("rasterio")
pyproj = pytest.importorskip("pyproj")

pytestmark = pytest.mark.usefixtures("folder")

LAT, EAST, CENTRED = np.arange(85.0, -90, -10), np.arange(5.0, 360, 10), np.arange(-175.0, 180, 10)
SLOPE = [{"gradient_magnitude": {"sigma": "45m", "derivatives": "physical"}}]
SINUSOIDAL = "+proj=sinu +R=6371007.181"


def globe(lon=EAST, lat=LAT):
    values = np.random.default_rng(0).random((len(lat), len(lon)))
    return xr.DataArray(values, {"lat": lat, "lon": lon}, ("lat", "lon"), name="v")


def saved(x, path="in.nc", **options):
    x.to_netcdf(path, **options)
    return path


def geotiff(path, values, crs, west, north, width, height=None):
    transform = rasterio.Affine(width, 0, west, 0, -(height or width), north)
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], 1, crs, transform, values.dtype) as file:
        file.write(values, 1)
    return path


def paired(source, extra):
    return hc.plan(job([{"compute": "x * m"}], source) | {"extra_inputs": {"m": extra}})


def faults(*arguments):
    design = design_job(hc.Job.load(job(*arguments)))
    return " ".join(correction.fault for correction in design.identity.recipe.corrections)


@pytest.mark.parametrize(
    "place", [(4326, -180, 90, 10), (4326, 0, -90, 10, -10), (4326, 5, 90, 10), (32632, 5e5, 6e6, 30)]
)
def test_an_extra_input_on_another_map_is_refused_unless_paired_by_index(place):
    source, extra = saved(globe()), geotiff("m.tif", np.ones((18, 36)), *place)
    with pytest.raises(JobError, match=r"extra_inputs\.m: it lies on another grid.*pair_by: index"):
        paired(source, extra)
    paired(source, {"path": extra, "pair_by": "index"})


def test_extra_inputs_at_the_same_place_are_paired_whatever_says_so():
    source = saved(globe())
    paired(source, geotiff("m.tif", np.ones((18, 36)), 4326, -360, 90, 10))
    paired(source, geotiff("zonal.tif", np.ones((18, 1)), 4326, 0, 90, 360, 10))
    paired(source, {"path": geotiff("wide.tif", np.ones((18, 38)), 4326, -20, 90, 10), "select": {"x": "2:"}})
    utm = geotiff("utm.tif", np.ones((18, 36)), 32632, 5e5, 6e6, 30)
    paired(utm, geotiff("south.tif", np.ones((18, 36)), 32732, 5e5, 16e6, 30))
    with pytest.raises(JobError, match="another grid"):
        paired(utm, geotiff("next.tif", np.ones((18, 36)), 32633, 5e5, 6e6, 30))
    with pytest.raises(JobError, match="for an extra input"):
        paired({"path": source, "pair_by": "index"}, "m.tif")


def test_data_arrays_are_compared_although_their_dimensions_have_other_names():
    x = globe(lat=LAT + LAT**3 / 1e6)
    extra = x.rename(lat="latitude", lon="longitude")
    square = hc.apply(x, {"compute": "x * m"}, extra_inputs={"m": extra}, device="cpu")
    np.testing.assert_allclose(square, x**2)
    with pytest.raises(JobError, match=r"along lat differ.*\.data"):
        hc.apply(x, {"compute": "x * m"}, extra_inputs={"m": extra[::-1]}, device="cpu")


def test_fits_images_of_one_field_must_be_aligned_but_calibration_frames_need_not():
    fits = pytest.importorskip("astropy.io.fits")

    def sky(path, **cards):
        header = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 30.0, "CRVAL2": 40.0, "CRPIX1": 10.5}
        header |= {"CRPIX2": 10.5, "CDELT1": -1e-3, "CDELT2": 1e-3}
        fits.writeto(path, np.ones((20, 20), "f4"), fits.Header(header | cards), overwrite=True)
        return path

    source = sky("in.fits")
    for cards in [
        {"CRPIX1": 13.5},
        {"CDELT1": 1e-3},
        {"CRVAL1": 50.0, "CDELT2": 2e-3},
        {"CRVAL1": 50.0, "BUNIT": "Jy/beam"},
    ]:
        with pytest.raises(JobError, match="apart on the sky"):
            paired(source, sky("m.fits", **cards))
    for cards in [{"CRPIX1": 10.6}, {"CRVAL1": 200.0}, {"CRPIX1": 13.5, "IMAGETYP": "Flat Field"}, {"CTYPE1": "X"}]:
        paired(source, sky("m.fits", **cards))


@pytest.mark.parametrize(
    ("stored", "text", "expected"),
    [
        (EAST, "-180..180", CENTRED),
        (CENTRED, "0..360", EAST),
        (EAST, "0..360", EAST),
        (EAST, "-30..30", np.arange(-25, 30, 10)),
        (CENTRED, "150..-150", np.arange(155, 210, 10)),
        (EAST[::-1], "-30..30", np.arange(25, -30, -10)),
        (np.arange(0.0, 361, 10), "-30..30", np.arange(-30, 31, 10)),
        (np.arange(0.0, 361, 10), "330..390", np.arange(-30, 31, 10)),
    ],
)
def test_a_range_of_longitudes_has_its_true_neighbours_across_the_stored_ends(client, stored, text, expected):
    x = globe(stored)
    x[:, 36:] = x.values[:, : len(stored) - 36]
    steps = [{"gaussian": {"sigma": "900km"}}, {"compute": "x - m"}]
    source = {"path": saved(x), "select": {"lon": text, "lat": "30..70"}}
    description = job(steps, source, {"path": "out.zarr", "format": "xarray", "chunks": [4, 4]}, block=[4, 4]) | {
        "extra_inputs": {"m": "in.nc"}
    }
    hc.run(description, client)
    found = xr.open_zarr("out.zarr", consolidated=False).v.load()
    np.testing.assert_array_equal(found.lon, expected)
    columns = [np.flatnonzero((stored - lon) % 360 == 0)[0] for lon in expected]
    whole = hc.apply(x, steps, extra_inputs={"m": x}, device="cpu").sel(lat=found.lat).isel(lon=columns)
    np.testing.assert_allclose(found.values, whole.values, atol=1e-9)


def test_the_map_and_the_bounds_follow_a_selection_across_the_stored_ends(client):
    x = globe()
    dataset = x.to_dataset().assign(lon_bnds=(("lon", "nv"), EAST[:, None] + [-5, 5]))
    dataset.lon.attrs = {"bounds": "lon_bnds", "valid_range": [0.0, 360.0]}
    select = {"select": {"lon": "-30..30"}}
    run(client, [], {"path": saved(dataset)} | select, {"path": "out.nc"})
    found = xr.load_dataset("out.nc")
    np.testing.assert_array_equal(found.lon_bnds, found.lon.values[:, None] + [-5, 5])
    assert "valid_range" not in found.lon.attrs
    source = {"path": geotiff("in.tif", x.values, 4326, 0, 90, 10), "select": {"x": "-30..30"}}
    write(client, [{"gaussian": {"sigma": 1}}], source, "out.tif")
    with rasterio.open("out.tif") as file:
        assert tuple(file.bounds) == (-30, -90, 30, 90)
    run(client, [], source, {"path": "tif.nc"})
    np.testing.assert_array_equal(xr.load_dataset("tif.nc").x, np.arange(-25, 30, 10))


@pytest.mark.parametrize("has_crs", [True, False])
def test_a_slope_on_a_map_in_kilometres_is_per_metre(has_crs):
    km = np.arange(20) * 0.5
    coordinates = {name: (name, km, {"units": "km"}) for name in "yx"}
    coordinates |= {"crs": ((), 0, pyproj.CRS(3031).to_cf())} if has_crs else {}
    x = xr.DataArray(np.tile(100 * km, (20, 1)), coordinates, ("y", "x"), name="v")
    steps = [{"gradient_magnitude": {"sigma": 1, "derivatives": "physical"}}]
    np.testing.assert_allclose(hc.apply(x, steps, device="cpu")[:, 5:-5], 0.1, rtol=1e-3)
    assert "per metre" in faults(steps, saved(x))


def tilted(crs, lat, lon):
    """A GeoTIFF of a plane that rises by 0.3 toward the east, and by 0.4 toward the north."""
    west, north = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(lon, lat)
    local = pyproj.Transformer.from_crs(crs, f"+proj=aeqd +lat_0={lat} +lon_0={lon} +datum=WGS84", always_xy=True)
    centres = 30 * (np.arange(32) + 0.5)
    east, up = local.transform(*np.meshgrid(west + centres, north - centres))
    return geotiff("in.tif", 0.3 * east + 0.4 * up, crs, west, north, 30)


@pytest.mark.parametrize(("crs", "is_corrected"), [(4087, True), (6933, True), (3857, True), (32632, False)])
def test_slopes_are_right_in_cylindrical_projections(client, crs, is_corrected):
    source = tilted(crs, 60, 10)
    assert ("cylindrical" in faults(SLOPE, source)) == is_corrected
    run(client, SLOPE, source)
    np.testing.assert_allclose(read("out.zarr")[13:-13, 13:-13], 0.5, rtol=3e-3)


def test_distances_are_refused_where_the_selected_part_of_a_map_is_distorted():
    source = tilted(SINUSOIDAL, 50, 100)
    with pytest.raises(JobError, match=r"scale is up to \d+% off.*input\.voxel_size to \[30 m, 30 m\]"):
        plan(SLOPE, source)
    plan(SLOPE, {"path": source, "voxel_size": ["30 m", "30 m"]})
    plan([{"gaussian": {"sigma": 2}}], source)
    steps = [{"gaussian": {"sigma": "100km"}}]
    wide = geotiff("wide.tif", np.ones((50, 50)), SINUSOIDAL, 0, 5e6, 1e5)
    with pytest.raises(JobError, match="scale is up to"):
        plan(steps, wide)
    plan(steps, {"path": wide, "select": {"x": "0:4"}})
    plan(steps, geotiff("antarctica.tif", np.ones((50, 50)), 3031, -3333e3, 3333e3, 133320))
    plan(steps, geotiff("greenland.tif", np.ones((55, 30)), 3413, -653e3, -633e3, 5e4))
    plan(steps, geotiff("britain.tif", np.ones((65, 35)), 27700, 0, 13e5, 2e4))


def test_the_remedy_for_a_packed_input_gives_its_stored_numbers(client):
    packing = {"dtype": "i2", "scale_factor": 0.001, "add_offset": 285.0, "_FillValue": -32767}
    source = saved(270 + 30 * globe(), encoding={"v": packing})
    output = {"path": "out.nc", "dtype": "int16"}
    with pytest.raises(JobError, match="lose its fractions") as refusal:
        plan([], source, output)
    run(client, [{"compute": re.search(r'"compute: (.*?)"', str(refusal.value))[1]}], source, output)
    np.testing.assert_array_equal(*(xr.load_dataarray(path, mask_and_scale=False) for path in ("out.nc", source)))


def test_files_or_bands_that_are_packed_differently_are_not_rounded_either():
    for day, scale in enumerate((0.01, 0.001)):
        packing = {"dtype": "i2", "scale_factor": scale, "_FillValue": -32767}
        saved(globe().expand_dims(time=[day]), f"day{day}.nc", encoding={"v": packing})
    transform = rasterio.Affine(30, 0, 5e5, 0, -30, 6e6)
    with rasterio.open("bands.tif", "w", "GTiff", 4, 3, 2, 32632, transform, "int16") as file:
        file.write(np.ones((2, 3, 4), "i2"))
        file.scales = 1, 0.001
    for source in ({"path": "day*.nc", "join": "time"}, "bands.tif"):
        with pytest.raises(JobError, match=r"steps of 0\.001.*lose its fractions"):
            plan([], source, {"path": "out.nc", "dtype": "int16"})


def test_a_conversion_keeps_integers_and_their_nodata_value(client):
    heights = np.array([[-32768, -9999, 0], [1, 500, 32767]], "i2")
    with rasterio.open(geotiff("dem.tif", heights, 32632, 5e5, 6e6, 30), "r+") as file:
        file.nodata = -9999
    run(client, [], "dem.tif", {"path": "out.tif"})
    with rasterio.open("out.tif") as file:
        assert file.nodata == -9999
        np.testing.assert_array_equal(file.read(1), heights, strict=True)
    assert "integers as floats" in faults([], "dem.tif", {"path": "new.tif"})
    assert not faults([], "dem.tif", {"path": "new.tif", "dtype": "float32"})


@pytest.mark.parametrize(("decimals", "dtype"), [(3, "f8"), (3, "f4"), (2, "f8")])
def test_rounded_coordinates_are_even(decimals, dtype):
    lon, lat = np.arange(4320) / 12 - 180, np.arange(21) / 12 + 50
    steps = {"gaussian": {"sigma": "20km"}}
    rounded = globe(lon.round(decimals).astype(dtype), lat.round(decimals).astype(dtype))
    found, exact = (hc.apply(x, steps, device="cpu").values for x in (rounded, globe(lon, lat)))
    np.testing.assert_allclose(found, exact, atol=1e-3)
    assert even_step(np.delete(rounded.lon.values, 2000)) is None


def test_a_section_along_a_parallel_has_distances_from_its_scalar_latitude():
    x = globe(np.arange(1.0, 360, 2))
    for keys in [{}, {"order": 1, "derivatives": "physical"}]:
        steps = {"gaussian": {"sigma": {"lon": "500km"}, **keys}}
        found = hc.apply(x.sel(lat=65), steps, device="cpu").values
        metres = pyproj.Geod(ellps="WGS84").inv(0, 65, 0.01, 65)[2] * 200
        flat = {"gaussian": {"sigma": 5e5 / metres, "order": keys.get("order", 0), "mode": "wrap"}}
        expected = hc.apply(x.sel(lat=65).values, flat, device="cpu") / metres ** keys.get("order", 0)
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def test_a_palette_with_a_mask_gives_colours_with_holes(client):
    indices = np.arange(12, dtype="u1").reshape(3, 4) % 3
    colours = {0: (200, 0, 10), 1: (5, 100, 0), 2: (0, 7, 50)}
    with rasterio.open("in.tif", "w", "GTiff", 4, 3, 1, 4326, rasterio.Affine(1, 0, 5, 0, -1, 9), "uint8") as file:
        file.write_colormap(1, colours)
        file.write(indices, 1)
        file.write_mask(indices != 1)
    run(client, [], "in.tif")
    expected = np.array([colours[0], [math.nan] * 3, colours[2]])[indices]
    np.testing.assert_array_equal(read("out.zarr"), expected)
