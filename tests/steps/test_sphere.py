"""Sizes and derivatives on the Earth, against great-circle distances and fields whose derivatives are known."""

import math

import numpy as np
import pytest
import scipy.ndimage as ndi

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from haloconv_workers.core.errors import JobError
from tests.helpers import job

xr = pytest.importorskip("xarray")

R = 6_371_000.0
GLOBAL = np.arange(-90, 90.1, 2.0), np.arange(0, 360, 2.0)


def field(values, lat, lon, dtype="f8"):
    """A DataArray on a sphere. `values` is an array, or a function of latitude and longitude in radians."""
    if callable(values):
        values = values(*np.meshgrid(np.radians(lat), np.radians(lon), indexing="ij"))
    crs = ((), 0, {"grid_mapping_name": "latitude_longitude", "earth_radius": R})
    dims = ("time", "lat", "lon")[-np.ndim(values) :]
    return xr.DataArray(np.asarray(values, dtype), {"lat": lat, "lon": lon, "crs": crs}, dims, name="v")


def distances(lat, lon, row, column):
    y, x = np.meshgrid(np.radians(lat), np.radians(lon), indexing="ij")
    y0, x0 = y[row, column], x[row, column]
    haversine = np.sin((y - y0) / 2) ** 2 + np.cos(y) * np.cos(y0) * np.sin((x - x0) / 2) ** 2
    return 2 * R * np.arcsin(np.sqrt(np.minimum(haversine, 1)))


def areas(lat):
    edges = np.concatenate([[1.5 * lat[0] - lat[1] / 2], (lat[1:] + lat[:-1]) / 2, [1.5 * lat[-1] - lat[-2] / 2]])
    return np.abs(np.diff(np.sin(np.radians(np.clip(edges, -90, 90)))))[:, None]


def great_circle_mean(x, weigh):
    """The mean of the valid values under weights that depend on the distance, on a grid that spans the globe."""
    lat, lon = x.lat.values, x.lon.values
    valid = np.isfinite(x.values)
    spectra = np.fft.rfft([np.where(valid, x.values, 0), valid])
    rows = []
    for row in range(lat.size):
        weights = np.fft.rfft(weigh(distances(lat, lon, row, 0)) * areas(lat)).conj()
        total, share = np.fft.irfft((spectra * weights).sum(1), lon.size)
        rows.append(total / np.where(share > 1e-12, share, np.nan))
    return np.array(rows)


def bell(sigma):
    return lambda distance: np.exp(-0.5 * (distance / sigma) ** 2)


def gaussian(x, **keys):
    return hc.apply(x, {"gaussian": keys}, device="cpu")


def gaussian_latitudes(count):
    return np.degrees(np.arcsin(np.polynomial.legendre.leggauss(count)[0]))[::-1]


@pytest.mark.parametrize(
    ("lat", "step", "km"),
    [
        (np.arange(55, 85.1, 0.5), 0.5, 100),
        (np.arange(90, 49, -1.0), 1, 100),
        (np.arange(0.5, 90), 1, 300),
        (np.arange(30.5, 90), 0.5, 300),
        (gaussian_latitudes(96), 1.875, 500),
        (GLOBAL[0], 2, 1000),
        (GLOBAL[0], 2, 1500),
    ],
)
def test_a_point_spreads_as_under_the_great_circle_gaussian(lat, step, km):
    lon = np.arange(0, 360, step)
    for latitude in (62, 70, 75):
        x = field(np.zeros((lat.size, lon.size)), lat, lon)
        x[np.abs(lat - latitude).argmin(), 0] = 1
        expected = great_circle_mean(x, bell(km * 1e3))
        error = np.abs(gaussian(x, sigma=f"{km}km").values - expected)[np.abs(lat) <= 75.1]
        assert error.max() < 0.03 * expected.max(), latitude


def test_an_eddy_keeps_its_size_at_any_latitude(device):
    lat, lon = np.arange(-10, 70.1, 0.25), np.arange(0, 30, 0.25)
    eddies = sum(bell(60e3)(distances(lat, lon, row, 60)) for row in (40, 280))
    peaks = hc.apply(field(eddies, lat, lon, "f4"), {"gaussian": {"sigma": "100km"}}, device=device)[[40, 280], 60]
    np.testing.assert_allclose(peaks, 60**2 / (60**2 + 100**2), rtol=2e-3)


@pytest.mark.parametrize("lat", [GLOBAL[0], np.arange(-89, 90, 2.0)])
def test_the_poles_are_like_any_other_place(lat):
    tilted = field(lambda y, x: 5 + np.cos(y) * np.cos(x) + np.sin(y), lat, GLOBAL[1])
    expected = great_circle_mean(tilted, bell(400e3))
    np.testing.assert_allclose(gaussian(tilted, sigma="400km"), expected, atol=5e-3)
    for kind in ("gradient_magnitude", "log", "hessian"):
        found = hc.apply(tilted, {kind: {"sigma": "400km", "derivatives": "physical"}}, device="cpu")
        assert np.abs(found).max() < (1.6 / R if kind == "gradient_magnitude" else 25 / R**2)


@pytest.mark.parametrize("nan", ["interpolate", "preserve"])
def test_a_gaussian_goes_across_holes(nan, rng, device):
    x = field(rng.random((91, 180)), *GLOBAL, "f4")
    x.values[rng.random(x.shape) < 0.2] = x.values[60:63, 170:] = np.nan
    expected = great_circle_mean(x.astype("f8"), bell(500e3))
    if nan == "preserve":
        expected[np.isnan(x.values)] = np.nan
    found = hc.apply(x, {"gaussian": {"sigma": "500km", "nan": nan}}, device=device)
    np.testing.assert_allclose(found[8:-8], expected[8:-8], atol=4e-3)


@pytest.mark.parametrize("columns", [1440, 200])
def test_a_gaussian_of_many_columns_along_the_parallels_is_scipys(columns, rng, device):
    x = field(rng.random((7, columns)), np.array([0, 30, 50, 60, 70, 80, 88.0]), np.arange(columns) / 4)
    found = hc.apply(x, {"gaussian": {"sigma": {"lon": "200km"}}}, device=device).values
    for row, latitude in enumerate(np.radians(x.lat.values[: 7 if columns == 1440 else 6])):
        sigma = 200e3 / (R * math.cos(latitude) * math.radians(0.25))
        expected = ndi.gaussian_filter1d(x.values[row], sigma, mode="wrap" if columns == 1440 else "reflect")
        np.testing.assert_allclose(found[row], expected, atol=1e-4)


@pytest.mark.parametrize(("inner", "outer"), [(None, 900), (400, 1300)])
def test_disks_and_rings_hold_the_cells_within_a_great_circle_distance(inner, outer, rng, device):
    x = field(rng.random((91, 180)), *GLOBAL)
    x.values[rng.random(x.shape) < 0.1] = np.nan
    weights = {"annulus": [f"{inner}km", f"{outer}km"]} if inner else {"disk": f"{outer}km"}
    found = hc.apply(x, {"convolve": {"weights": weights, "nan": "interpolate"}}, device=device)
    expected = great_circle_mean(x, lambda distance: (distance > (inner or -1) * 1e3) & (distance <= outer * 1e3))
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_a_box_is_so_many_kilometres_to_the_nearest_voxel(rng, device):
    x = field(rng.random((91, 180)), *GLOBAL)
    found = hc.apply(x, {"uniform": {"size": "1100km"}}, device=device).values
    for row in range(2, 89):
        size = 5, min(180, round(1100e3 / (R * np.radians(2) * np.cos(np.radians(x.lat.values[row])))))
        np.testing.assert_allclose(found[row], ndi.uniform_filter(x.values, size, mode="wrap")[row])


@pytest.mark.parametrize("sigma", [1.2, "250km"])
@pytest.mark.parametrize("lat", [np.arange(-80, 80.1, 1.0), gaussian_latitudes(160)[10:-10]])
def test_derivatives_are_per_metre_along_great_circles(lat, sigma):
    lon = np.arange(0, 360, 1.5)
    x = field(lambda y, x: R * np.cos(y) * np.cos(x), lat, lon)
    y, longitude = np.meshgrid(np.radians(lat), np.radians(lon), indexing="ij")
    # The Hessian of a linear function on a sphere is the same in every direction.
    curvature = -x.values / R**2
    cases = {(1, 0): -np.sin(y) * np.cos(longitude), (0, 1): -np.sin(longitude)}
    cases |= {(2, 0): curvature, (0, 2): curvature, (1, 1): 0 * curvature}
    for order, expected in cases.items():
        found = gaussian(x, sigma=sigma, order=order, derivatives="physical", truncate=7).values
        np.testing.assert_allclose(found[20:-20], expected[20:-20], atol=0.01 / R ** (sum(order) - 1), err_msg=order)


def test_a_derivative_has_the_width_of_its_gaussian():
    lat, lon = np.arange(45, 75.1, 0.25), np.arange(0, 60, 0.5)
    distance = distances(lat, lon, 60, 60)
    eddy = field(bell(150e3)(distance), lat, lon)
    width = math.hypot(150e3, 100e3)
    smoothed = (150e3 / width) ** 2 * bell(width)(distance)
    slope, laplacian = smoothed * distance / width**2, smoothed * (distance**2 / width**2 - 2) / width**2
    for nan in ("propagate", "preserve"):
        for kind, expected, unit in [("gradient_magnitude", slope, 100e3), ("log", laplacian, 100e3**2)]:
            found = hc.apply(eddy, {kind: {"sigma": "100km", "derivatives": "normalized", "nan": nan}}, device="cpu")
            np.testing.assert_allclose(found / unit, expected, atol=0.03 * np.abs(expected).max())


def test_a_plane_keeps_its_slope_up_to_holes_and_faces():
    lat, lon = np.arange(58, 62, 0.05), np.arange(0, 6, 0.1)
    plane = field(lambda y, x: 0.1 * R * y, lat, lon)
    plane[30:42, 20:29] = np.nan
    keys = {"sigma": "12km", "nan": "preserve", "mode": "constant", "cval": math.nan}
    slope = hc.apply(plane, {"gradient_magnitude": keys | {"derivatives": "physical"}}, device="cpu")
    np.testing.assert_allclose(slope, plane * 0 + 0.1, rtol=2e-3)
    # A row is 556 higher than the one before. Rows nearer the equator are larger, and so weigh a little more.
    np.testing.assert_allclose(gaussian(plane, keep_slopes=True, **keys), plane, atol=5)


@pytest.mark.parametrize("sigma", [1, "100m"])
@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "EPSG:3395"])
def test_a_geotiffs_slope_is_that_on_the_ground(crs, sigma, client, folder):
    rasterio, pyproj = pytest.importorskip("rasterio"), pytest.importorskip("pyproj")
    to_degrees = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
    left, top = to_degrees.transform(10, 60, direction="INVERSE")
    size = 1 / 1200 if crs == "EPSG:4326" else 120
    transform = rasterio.Affine(size, 0, left, 0, -size, top)
    lon, lat = to_degrees.transform(*np.meshgrid(left + size * np.arange(0.5, 48), top - size * np.arange(0.5, 40)))
    azimuth, _, distance = pyproj.Geod(ellps="WGS84").inv(np.full_like(lon, 10), np.full_like(lat, 60), lon, lat)
    heights = distance * np.cos(np.radians(azimuth - 40)) * math.tan(math.radians(30))
    with rasterio.open("dem.tif", "w", "GTiff", 48, 40, 1, crs, transform, "float32") as file:
        file.write(heights, 1)
    physical = {"sigma": sigma, "derivatives": "physical"}
    bank = {"slope": {"gradient_magnitude": physical}, "north": {"gaussian": physical | {"order": {"y": 1}}}}
    hc.run(job([{"bank": bank}], "dem.tif", {"path": "out.tif"}), client)
    with rasterio.open("out.tif") as file:
        slope, north = file.read()[:, 12:-12, 12:-12]
    np.testing.assert_allclose(np.degrees(np.arctan(slope)), 30, atol=0.01)
    np.testing.assert_allclose(north / slope, math.cos(math.radians(40)), atol=2e-3)


def test_mercator_and_rotated_poles_are_recognised_in_xarray(rng):
    pytest.importorskip("pyproj")
    y, x = np.arange(120) * 1e5 + 2e6, np.arange(90) * 1e5
    mapping = {"grid_mapping_name": "mercator", "earth_radius": R, "standard_parallel": 0.0}
    lat, lon = np.degrees(np.arctan(np.sinh(y / R))), np.degrees(x / R)
    plain = field(rng.random((120, 90)), lat, lon)
    coordinates = {"y": ("y", y, {"units": "m"}), "x": ("x", x, {"units": "m"}), "crs": ((), 0, mapping)}
    mercator = xr.DataArray(plain.values, coordinates, ("y", "x"), attrs={"grid_mapping": "crs"})
    rotated = plain.rename(lat="rlat", lon="rlon")
    for keys in [{}, {"order": [1, 0], "derivatives": "physical"}]:
        expected = gaussian(plain, sigma="150km", **keys).values[20:-20]
        for other in (mercator, rotated):
            found = gaussian(other, sigma="150km", **keys).values[20:-20]
            np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_a_physical_derivative_points_toward_increasing_coordinates():
    y = np.arange(30.0)[::-1] * 10
    x = xr.DataArray(np.outer(0.1 * y, np.ones(5)), {"y": ("y", y, {"units": "m"})}, ("y", "x"))
    found = gaussian(x, sigma={"y": 1}, order=1, derivatives="physical")
    np.testing.assert_allclose(found[5:-5], x.differentiate("y")[5:-5], rtol=1e-3)


def test_a_longitude_that_spans_the_globe_wraps_unless_told_not_to():
    x = field(np.zeros((19, 36)), np.arange(-90, 91, 10.0), np.arange(0, 360, 10.0))
    x[9, 0] = 1
    np.testing.assert_allclose(gaussian(x, sigma=1)[9, [-1, 0, 1]], [0.097, 0.159, 0.097], atol=1e-3)
    np.testing.assert_allclose(hc.gaussian_filter(x, 1, device="cpu"), gaussian(x, sigma=1))
    np.testing.assert_allclose(gaussian(x, sigma=1, mode={"lat": "nearest"})[9, -1], 0.097, atol=1e-3)
    assert gaussian(x, sigma=1, mode="reflect")[9, -1] == 0
    assert gaussian(x[:, :-1], sigma=1)[9, -1] == 0


STEPS = [
    {"gaussian": {"sigma": "900km", "nan": "preserve"}},
    {"gaussian": {"sigma": "700km", "order": [0, 1], "derivatives": "physical"}},
    {"gaussian": {"sigma": 1, "order": [1, 1], "derivatives": "physical"}},
    {"dog": {"low": "400km", "high": 2}},
    {"hessian": {"sigma": "800km", "derivatives": "physical", "nan": "interpolate"}},
    {"structure_tensor": {"sigma": "600km", "outer": "900km", "derivatives": "normalized", "nan": "preserve"}},
    {"uniform": {"size": 3}},
    {"convolve": {"weights": {"disk": "1200km"}}},
]


def coarse(rng):
    x = field(rng.random((37, 72)), np.arange(-90, 91, 5.0), np.arange(0, 360, 5.0))
    x[12, 70] = np.nan
    return x


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-7 * float(np.nanmax(np.abs(expected))))


@pytest.mark.parametrize("step", STEPS, ids=lambda step: next(iter(step)))
def test_the_result_does_not_depend_on_how_the_globe_is_stored(step, rng):
    x = coarse(rng)
    expected = hc.apply(x, step, device="cpu")
    assert np.isfinite(expected).mean() > 0.5
    repeated = xr.concat([x, x.isel(lon=[0]).assign_coords(lon=[360.0])], "lon")
    forms = {
        "rolled": x.roll(lon=17, roll_coords=True),
        "north first": x.isel(lat=slice(None, None, -1)),
        "westward": x.isel(lon=slice(None, None, -1)),
        "repeated": repeated,
        "repeated in chunks": repeated.chunk(lat=13, lon=20),
    }
    for form in forms.values():
        found = hc.apply(form, step, device="cpu").compute()
        assert_same(found, expected.sel(lat=found.lat, lon=found.lon % 360))


def test_longitudes_may_come_first(rng):
    x = coarse(rng)
    assert_same(gaussian(x.T, sigma="900km").T, gaussian(x, sigma="900km"))


@pytest.mark.parametrize("lon", [np.arange(0, 360, 5.0), np.arange(0, 361, 5.0), np.arange(0, 200, 5.0)])
def test_a_job_gives_the_same_in_any_blocks_and_selection(lon, rng, client, folder):
    x = field(rng.random((2, 37, lon.size)), np.arange(90, -91, -5.0), lon, "f4")
    x[0, 12, 1] = np.nan
    x.assign_attrs(grid_mapping="crs").to_zarr("in.zarr", consolidated=False, encoding={"v": {"chunks": (1, 10, 16)}})
    steps = [{"uniform": {"size": 3}}, {"convolve": {"weights": {"disk": "700km"}, "nan": "preserve"}}]
    steps += [{"log": {"sigma": "900km", "derivatives": "normalized", "nan": "preserve"}}]
    description = job(steps, output={"chunks": [1, 8, 16]}, block=[1, 8, 32])
    description["input"] = {"path": "in.zarr", "select": {"lat": "3:30"}}
    hc.run(description, client)
    expected = hc.apply(x, steps, device="cpu")[:, 3:30]
    np.testing.assert_allclose(xr.open_zarr("out.zarr", consolidated=False).v, expected, atol=1e-5)
    assert verify_job(hc.Job.load(description), None).ok


def test_a_distance_that_can_not_be_known_is_refused(rng):
    x = coarse(rng)
    lat, lon = np.meshgrid(x.lat, x.lon, indexing="ij")
    curvilinear = xr.DataArray(x.values, {"lat": (("j", "i"), lat), "lon": (("j", "i"), lon)}, ("j", "i"))
    grids = {
        "no latitudes or longitudes of its own": curvilinear,
        "longitudes are uneven": x.isel(lon=[0, 1, 2, 5, 9]),
        "not in order": x.isel(lat=[0, 2, 1, 3]),
        "one axis of latitudes": x.isel(lat=3, drop=True),
    }
    for cause, grid in grids.items():
        for keys in [{"sigma": "500km"}, {"sigma": 1, "order": 1, "derivatives": "physical"}]:
            with pytest.raises(JobError, match=f"{cause}.*input.voxel_size"):
                gaussian(grid, **keys)
    with pytest.raises(JobError, match="different number of pixels at each latitude"):
        hc.apply(x, {"convolve": {"weights": {"gaussian": {"fwhm": ["900km", "500km"]}}}})


def test_a_voxel_size_in_metres_makes_the_grid_flat(rng, client, folder):
    x = coarse(rng).fillna(0)
    x.to_zarr("in.zarr", consolidated=False)
    description = job([{"gaussian": {"sigma": "1000km"}}])
    description["input"] = {"path": "in.zarr", "voxel_size": "500km"}
    hc.run(description, client)
    assert_same(xr.open_zarr("out.zarr", consolidated=False).v, gaussian(x, sigma=2))
