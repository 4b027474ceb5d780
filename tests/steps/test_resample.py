"""`resample` equals SciPy's smoothing and interpolation, in any blocks, and keeps features where they are."""

import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from astropy.wcs import WCS
from scipy import ndimage

import haloconv as hc
from haloconv_workers.core.region import Region
from haloconv_workers.runtimes import get_runtime
from tests.helpers import job, make_zarr, read, write
from tests.steps.regridded import axes_of, checked, in_blocks, program_of

SIZES = {"z": 2.0, "y": 0.5, "x": 0.4}


def by_scipy(x, scales, order=1):
    shape = [max(1, round(length / scale)) for length, scale in zip(x.shape, scales)]
    if order:
        x = ndimage.gaussian_filter(x.astype(np.result_type(x, float)), [max(0, (scale - 1) / 2) for scale in scales])
    centres = np.meshgrid(*((np.arange(n) + 0.5) * scale - 0.5 for n, scale in zip(shape, scales)), indexing="ij")
    return ndimage.map_coordinates(x, centres, order=order, mode="nearest")


def assert_equals_scipy(runtime, rng, dtypes):
    for dtype in dtypes:
        x = rng.uniform(0, 100, (2, 7, 23, 19)).astype(dtype)
        sizes = dict(zip("zyx", rng.uniform(0.3, 1.1, 3).round(3).tolist()))
        steps = [{"resample": {"voxel_size": {name: f"{size}um" for name, size in sizes.items()}}}]
        tolerance = 1e-12 if dtype == "f8" else 2e-5
        result = checked(runtime, steps, x, axes_of(x.shape, "czyx", SIZES), (1, 9, 8, 7), tolerance)
        expected = by_scipy(x, [1, *(sizes[name] / SIZES[name] for name in "zyx")])
        np.testing.assert_allclose(result, expected, atol=1e-8 if dtype == "f8" else 2e-3)


def assert_keeps_holes(runtime, rng):
    x = rng.normal(size=(12, 15)).astype("f4")
    x[rng.random(x.shape) < 0.3] = np.nan
    x[2, 3], x[8, 9] = np.inf, -np.inf
    result = checked(runtime, [{"resample": {"voxel_size": 1 / 3}}], x, axes_of(x.shape, "yx", {}), (10, 11))
    assert (np.isnan(result) == np.isnan(x).repeat(3, 0).repeat(3, 1)).all()
    np.testing.assert_array_equal(result[1::3, 1::3], x)


def test_it_equals_scipy(device, rng):
    assert_equals_scipy(get_runtime(device), rng, ["u2", ">f4", "f8"])


def test_holes_neither_grow_nor_shrink_on_a_finer_grid(device, rng):
    assert_keeps_holes(get_runtime(device), rng)


def test_the_emulated_kernel(emulator, rng):
    assert_keeps_holes(emulator(), rng)
    x = rng.integers(0, 65536, (3, 11, 5, 20), "u2")
    steps = [{"resample": {"voxel_size": {"z": 0.7, "x": 0.45}}}]
    result = checked(emulator(), steps, x, axes_of(x.shape, "tzyx", {}), (3, 9, 5, 30))
    np.testing.assert_allclose(result, by_scipy(x, [1, 0.7, 1, 0.45]), atol=0.02)


def test_complex_values_and_one_axis(device, rng):
    x = (rng.normal(size=40) + 1j * rng.normal(size=40)).astype("c8")
    result = checked(get_runtime(device), [{"resample": {"voxel_size": 0.3}}], x, axes_of(x.shape, "x", {}), (17,))
    np.testing.assert_allclose(result, by_scipy(x, [0.3]), atol=1e-5)


def test_a_coarser_grid_has_no_aliases_and_leaves_scattered_holes_out(device, rng):
    x = 10 + np.cos(np.arange(200) * 2 * np.pi / 5.1) * np.ones((60, 1), "f4")
    x[rng.random(x.shape) < 0.02] = x[:20] = np.nan
    result = checked(get_runtime(device), [{"resample": {"voxel_size": 5}}], x, axes_of(x.shape, "yx", {}), (5, 9))
    assert np.isnan(result[:4]).all()
    assert np.abs(result[4:, 1:-1] - 10).max() < 0.12


def test_order_0_keeps_flags_exact(device, rng):
    flags = rng.integers(0, 2**64, (9, 14), "u8")
    program = program_of([{"resample": {"voxel_size": [0.37, 3], "order": 0}}], axes_of(flags.shape, "yx", {}), "u8")
    rows, columns = ((np.arange(24) + 0.5) * 0.37).astype(int), [1, 4, 7, 10, 13]
    assert in_blocks(get_runtime(device), program, flags, (7, 2)).tolist() == flags[np.ix_(rows, columns)].tolist()


def test_a_binned_ramp_comes_back_although_its_last_box_is_cut_short(device):
    ramp = np.add.outer(3.0 * np.arange(45), np.arange(67))
    steps = [{"bin": {"factor": 8}}, {"resample": {"like": "input"}}, {"compute": "input - x"}]
    result = checked(get_runtime(device), steps, ramp, axes_of(ramp.shape, "yx", {}), (20, 25), 1e-12)
    np.testing.assert_allclose(result[4:-2, 4:-1], 0, atol=1e-10)


def test_a_later_step_may_wrap(rng):
    x = rng.normal(size=(9, 11))
    steps = [{"resample": {"voxel_size": [0.7, 0.4]}}, {"uniform": {"size": 5, "mode": "wrap"}}]
    result = checked(get_runtime("cpu"), steps, x, axes_of(x.shape, "yx", {}), (4, 6), 1e-12)
    np.testing.assert_allclose(result, ndimage.uniform_filter(by_scipy(x, [0.7, 0.4]), 5, mode="wrap"), atol=1e-12)


def random_step(rng):
    sizes = rng.uniform(0.5, 2.2, 3).round(2).tolist()
    mode = str(rng.choice(["reflect", "wrap", "nearest"]))
    return rng.choice(
        [
            {"resample": {"voxel_size": sizes, "order": int(rng.integers(2))}},
            {"bin": {"factor": rng.integers(1, 4, 3).tolist()}},
            {"uniform": {"size": rng.integers(1, 5, 3).tolist(), "mode": mode, "nan": "preserve", "method": "direct"}},
        ]
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_of_grids_give_the_whole_array_answer(device, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rng.integers(7, 14, 3))
    x[rng.random(x.shape) < 0.03] = np.nan
    first = {"deskew": {"to": str(rng.choice(["sample", "coverslip"]))}} if seed % 2 else random_step(rng)
    back = [{"resample": {"like": "first"}}, {"compute": "x - first"}]
    steps = [first | {"name": "first"}, random_step(rng), *back, random_step(rng)]
    skew = {"angle": f"{rng.uniform(20, 160)}deg", "along": str(rng.choice(["x", "y"]))}
    axes = axes_of(x.shape, "zyx", SIZES | {"z": 0.9}, skew)
    checked(get_runtime(device), steps, x, axes, rng.integers(5, 12, 3).tolist(), 1e-12)


def test_blocks_change_no_bit_on_a_long_axis(device, rng):
    x = rng.normal(size=(2, 150_001)).astype("f4")
    program = program_of([{"resample": {"voxel_size": {"x": 0.7}}}], axes_of(x.shape, "yx", {}), "f4")
    result = in_blocks(get_runtime(device), program, x, (2, 30_011))
    np.testing.assert_array_equal(result, in_blocks(get_runtime(device), program, x))
    np.testing.assert_allclose(result, by_scipy(x, [1, 0.7]), atol=2e-6)
    assert program.needs(Region((0, 200_000), (2, 200_100)), x.shape).shape[1] <= 72


def centroid(values):
    return ndimage.center_of_mass(np.nan_to_num(values))


def blob(shape, centre, sigma=4):
    offsets = np.ix_(*(np.arange(length) - middle for length, middle in zip(shape, centre)))
    return np.exp(-sum(offset**2 for offset in offsets) / (2 * sigma**2)).astype("f4")


@pytest.mark.usefixtures("folder")
class TestJobs:
    def test_a_star_keeps_its_position_on_the_sky(self, client):
        cards = {
            "CTYPE1": "RA---TAN",
            "CTYPE2": "DEC--TAN",
            "CRVAL1": 53.1,
            "CRVAL2": -27.8,
            "CRPIX1": 11,
            "CRPIX2": 70,
        }
        cards |= {"CDELT1": -1 / 3600, "CDELT2": 1 / 3600, "CUNIT1": "deg", "CUNIT2": "deg", "CROTA2": 20}
        fits.writeto("in.fits", blob((90, 100), (41.3, 57.6)), header := fits.Header(cards))
        source = {"path": "in.fits", "select": {"y": "9:80", "x": "20:93"}}
        write(client, [{"resample": {"voxel_size": ["0.7arcsec", "2.3arcsec"]}}], source, "out.fits")
        values, after = fits.getdata("out.fits", header=True)
        found = WCS(after).pixel_to_world(*centroid(values)[::-1])
        assert found.separation(WCS(header).pixel_to_world(57.6, 41.3)).arcsec < 0.01

    def test_a_hill_keeps_its_position_on_the_map(self, client):
        rasterio = pytest.importorskip("rasterio")
        transform = rasterio.Affine(30, 0, 500_000, 0, -30, 4_100_000)
        with rasterio.open("in.tif", "w", "GTiff", 100, 90, 1, "EPSG:32611", transform, "float32") as file:
            file.write(blob((90, 100), (41.3, 57.6)), 1)
        with rasterio.open(write(client, [{"resample": {"voxel_size": "70m"}}], "in.tif", "out.tif")) as file:
            row, column = centroid(file.read(1))
            assert file.res == (70, 70)
            assert file.transform @ (column + 0.5, row + 0.5) == pytest.approx(transform @ (58.1, 41.8), abs=0.3)

    @pytest.mark.parametrize("columns", [72, 73], ids=["once", "with a repeated column"])
    def test_a_longitude_wraps(self, client, columns):
        coordinates = {
            "lat": ("lat", np.arange(-20.0, 21, 5), {"units": "degrees_north"}),
            "lon": ("lon", np.arange(columns) * 5.0, {"units": "degrees_east"}),
        }
        wave = np.sin(np.radians(coordinates["lon"][1])) * np.ones((9, 1))
        xr.Dataset({"wave": (("lat", "lon"), wave)}, coordinates).to_netcdf("in.nc")
        finer = xr.load_dataset(write(client, [{"resample": {"voxel_size": "2deg"}}], "in.nc", "finer.nc"))
        np.testing.assert_allclose(finer.lon, np.arange(180) * 2 - 1.5, atol=1e-9)
        assert np.abs(finer.wave - np.sin(np.radians(finer.lon))).max() < 1e-3
        if columns == 72:
            steps = [{"bin": {"factor": {"lon": 5}}}, {"resample": {"like": "input"}}]
            background = xr.load_dataset(write(client, steps, "in.nc", "background.nc"))
            assert np.abs(background.wave - wave).max() < 0.035

    def test_a_background_of_a_selection_leaves_no_holes_for_later_filters(self, client, rng):
        make_zarr("in.zarr", values := rng.normal(size=(60, 70)), (16, 16), dimension_names=["y", "x"])
        steps = [{"bin": {"factor": 8}}, {"resample": {"like": "input"}}, {"compute": "input - x"}]
        source = {"path": "in.zarr", "select": {"y": "10:50", "x": "5:61"}}
        description = job([*steps, {"uniform": {"size": 3}}], source, {"chunks": [16, 16]})
        assert "resample: like input" in str(hc.plan(description))
        hc.run(description, client)
        part = values[10:50, 5:61]
        background = np.pad(by_scipy(part.reshape(5, 8, 7, 8).mean((1, 3)), [1 / 8] * 2), 1, "edge")
        expected = ndimage.uniform_filter(values[9:51, 4:62] - background, 3)[1:-1, 1:-1]
        np.testing.assert_allclose(read("out.zarr"), expected, atol=1e-12)

    def test_another_file_is_aligned_by_its_coordinates(self, client):
        def field(path, latitudes, longitudes):
            coordinates = {
                "lat": ("lat", latitudes, {"units": "degrees_north"}),
                "lon": ("lon", longitudes, {"units": "degrees_east"}),
            }
            values = latitudes[:, None] / 10 + np.sin(np.radians(longitudes))
            xr.Dataset({"height": (("lat", "lon"), values)}, coordinates).to_netcdf(path)
            return values

        expected = field("in.nc", np.arange(-29.0, 30, 2), np.arange(-179.0, 180, 2))
        field("band.nc", np.arange(18.0, -11, -4), np.arange(0.0, 360, 4))
        description = job(
            [{"resample": {"like": "input"}, "of": "other"}], "in.nc", {"chunks": [16, 50]}, block=[16, 50]
        )
        hc.run(description | {"extra_inputs": {"other": "band.nc"}}, client)
        result = read("out.zarr")
        assert np.isnan(result[:9]).all() and np.isnan(result[25:]).all() and np.isfinite(result[9:25]).all()
        np.testing.assert_allclose(result[10:24], expected[10:24], atol=1e-3)

        field("east.nc", np.arange(-8.0, 9, 4), np.arange(160.0, 200, 4))
        with pytest.raises(hc.JobError, match="crosses the stored ends"):
            hc.plan(description | {"extra_inputs": {"other": "east.nc"}, "output": "east.zarr"})

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({}, "either voxel_size or like"),
            ({"voxel_size": 2, "like": "input"}, "either voxel_size or like"),
            ({"voxel_size": "1um"}, "needs a voxel size"),
            ({"voxel_size": 0}, "sizes above 0"),
            ({"voxel_size": 1e-300}, "over the limit"),
            ({"voxel_size": 1e300}, "over the limit"),
            ({"voxel_size": {"c": 0.5}}, "between the channels"),
            ({"voxel_size": 2, "order": 3}, "order"),
            ({"like": "nothing"}, "neither an earlier step"),
        ],
    )
    def test_refusals(self, settings, message):
        make_zarr("in.zarr", np.zeros((2, 8, 9), "f4"), dimension_names=list("cyx"))
        with pytest.raises(hc.JobError, match=message):
            hc.plan(job([{"resample": settings}]))
