"""The rank filters, the top hat and std as users call them, against SciPy and against sorted windows."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage as ndi
import tifffile
import xarray as xr
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests import rank_reference
from tests.helpers import job, make_zarr, read
from tests.rank_reference import disk, noise
from tests.reference import MODES
from tests.steps.test_sphere import R, distances, field

pytestmark = pytest.mark.usefixtures("folder")
CROSS = disk(1)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def with_holes(rng, shape):
    x = rng.normal(100, 10, shape).astype("f4")
    x[rng.random(shape) < 0.05] = np.nan
    x[..., 5:12, 8:16] = np.nan
    return x


@pytest.mark.parametrize("name", ["median_filter", "minimum_filter", "maximum_filter"])
@pytest.mark.parametrize("mode", MODES)
def test_the_functions_take_scipys_arguments(device, rng, name, mode):
    x = noise(rng, (7, 20, 33), "u2")
    ours, theirs = getattr(hc, name), getattr(ndi, name)
    for arguments, axes in [
        (((2, 3, 4), None, None, mode, 9, (-1, 1, 1)), None),
        ((None, [[1, 0, 1, 1], [0, 0, 1, 1]], None, mode, 9, (0, -2)), (0, 2)),
    ]:
        assert_same(ours(x, *arguments, axes=axes, device=device), theirs(x, *arguments, axes=axes))


@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", "i4", "u8", "i8", "f2", ">f4", "f8"])
def test_results_keep_the_dtype_and_every_bit(device, rng, dtype):
    native = np.dtype(dtype).newbyteorder("=")
    x = noise(rng, (11, 40), native)
    for function, q in [(hc.median_filter, 50), (hc.maximum_filter, 100)]:
        expected = rank_reference.percentile(x, np.ones((3, 3)), q)
        assert_same(function(x.astype(dtype), 3, device=device), expected)


def test_the_functions_on_dask_and_xarray(device, rng):
    x = noise(rng, (3, 20, 33), "u2")
    lazy = hc.minimum_filter(da.from_array(x, (2, 8, 16)), (1, 4, 3), device=device)
    assert lazy.dtype == x.dtype
    assert_same(lazy.compute(scheduler="sync"), ndi.minimum_filter(x, (1, 4, 3)))
    series = xr.DataArray(x, dims=["time", "y", "x"])
    assert_same(hc.median_filter(series, 3, device=device).values, ndi.median_filter(x, (1, 3, 3)))
    both = hc.maximum_filter(xr.Dataset({"a": series}), {"time": 2}, device=device)
    assert_same(both.a.values, ndi.maximum_filter(x, (2, 1, 1)))


@pytest.mark.gpu
def test_cupy_arrays_stay_on_the_gpu(rng):
    import cupy

    x = noise(rng, (7, 20, 33), "u2")
    resident = cupy.asarray(x)
    assert_same(hc.median_filter(resident, 3).get(), ndi.median_filter(x, 3))
    assert_same(hc.minimum_filter(resident > 9000, footprint=CROSS).get(), ndi.minimum_filter(x > 9000, None, [CROSS]))
    deviations = np.std(rank_reference.windows(x, np.ones((3, 3, 3))), -1)
    np.testing.assert_allclose(hc.apply(resident, {"std": {"size": 3}}).get(), deviations, 1e-6)
    assert hc.maximum_filter(resident, 4, output=resident) is resident
    assert_same(resident.get(), ndi.maximum_filter(x, 4))


def test_output_is_a_dtype_or_an_array(rng):
    x = noise(rng, (11, 40), "u2")
    expected = ndi.median_filter(x, 3)
    assert_same(hc.median_filter(x, 3, output=np.float32, device="cpu"), expected.astype("f4"))
    assert_same(hc.median_filter(x, 3, output="uint8", device="cpu"), np.minimum(expected, 255).astype("u1"))
    mask = x > 30000
    assert hc.median_filter(mask, 3, output=mask, device="cpu") is mask
    assert_same(mask, expected > 30000)
    assert hc.median_filter(x, 3, output=x, device="cpu") is x
    assert_same(x, expected)


def test_a_cval_that_the_dtype_lacks_gives_floats(device, rng):
    x = noise(rng, (11, 40), "u2")
    for cval in (-1.5, np.inf):
        options = {"mode": "constant", "cval": cval}
        assert_same(hc.median_filter(x, 3, device=device, **options), ndi.median_filter(x.astype("f4"), 3, **options))
    wide, options = x.astype("i8") + 2**62, {"mode": "constant", "cval": 2**63 - 1}
    expected = rank_reference.percentile(wide, np.ones((3, 3)), 50, **options)
    assert_same(hc.median_filter(wide, 3, device=device, **options), expected)


@pytest.mark.parametrize("q", [0, 10, 33.3, 99, 100])
def test_percentiles(device, rng, q):
    x = noise(rng, (21, 40), "f4")
    result = hc.apply(x, {"percentile": {"q": q, "footprint": {"disk": 9}}}, device=device)
    assert_same(result, ndi.percentile_filter(x, q, footprint=disk(9)))


@pytest.mark.parametrize(("bright", "theirs"), [(True, ndi.white_tophat), (False, ndi.black_tophat)])
@pytest.mark.parametrize("dtype", ["u2", "i2", "f4"])
def test_top_hats(device, rng, bright, theirs, dtype):
    """Where SciPy's integers wrap round, ours stop at the end of their range."""
    x = rng.normal(size=(19, 40)).astype("f4") if dtype == "f4" else noise(rng, (19, 40), dtype)
    for keys in [{"size": (4, 5)}, {"footprint": rng.random((3, 4)) < 0.7, "origin": (1, -1), "mode": "constant"}]:
        expected = theirs(x if dtype == "f4" else x.astype("i8"), **keys)
        if dtype != "f4":
            expected = np.clip(expected, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        assert_same(hc.apply(x, {"tophat": keys | {"bright": bright}}, device=device), expected)


@pytest.mark.parametrize(("nan", "in_holes"), [("preserve", np.nan), ("interpolate", 0)])
def test_a_top_hat_keeps_a_spot_beside_a_hole(device, nan, in_holes):
    x = np.full((20, 20), 100, "f4")
    x[5:9, 5:9], x[6, 9] = np.nan, 130
    result = hc.apply(x, {"tophat": {"size": 5, "nan": nan}}, device=device)
    assert_same(result, np.where(np.isnan(x), np.float32(in_holes), x - 100))


@pytest.mark.parametrize("nan", ["propagate", "interpolate", "preserve"])
@pytest.mark.filterwarnings("ignore:Degrees of freedom")
def test_std(device, rng, nan):
    x = with_holes(rng, (4, 21, 30)).astype("f8")
    for footprint in [np.ones((2, 7, 3)), rng.random((3, 4, 11)) < 0.8, np.ones((1, 5, 1))]:
        options = {"mode": ["mirror", "constant", "wrap"], "cval": 90, "origin": (0, 1, 0)}
        windows = rank_reference.windows(x, footprint, **options)
        expected = np.std(windows, -1) if nan == "propagate" else np.nanstd(windows, -1)
        expected[np.isnan(x) & (nan == "preserve")] = np.nan
        result = hc.apply(x, {"std": {"footprint": footprint, "nan": nan} | options}, device=device)
        np.testing.assert_allclose(result, expected, 1e-12, 1e-12)


@pytest.mark.parametrize(("dtype", "offset"), [("u2", 65000), ("f4", 2**23), ("f8", 2**40), ("i4", -(2**30))])
def test_std_under_a_large_offset(device, rng, dtype, offset):
    """One half has the offset, so that no single level could be taken off."""
    small = rng.integers(0, 3, (30, 600))
    small[10:20] = 1
    x = (small + offset * (np.arange(600) >= 300)).astype(dtype)
    result = hc.apply(x, {"std": {"size": 5}}, device=device)
    expected = np.std(rank_reference.windows(small, np.ones((5, 5))), -1)
    apart = np.r_[:298, 302:600]
    np.testing.assert_allclose(result[:, apart], expected[:, apart], 1e-3 if dtype == "f8" else 1e-6)


@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
def test_blocks_change_nothing(device, rng, mode):
    x = with_holes(rng, (26, 41))
    shared = {"mode": mode, "nan": "interpolate"}
    steps = [{"median": {"size": (2, 3), "nan": "preserve"}}, {"tophat": {"footprint": CROSS} | shared}]
    steps += [{"std": {"size": 4} | shared}]
    lazy = hc.apply(da.from_array(x, (13, 15)), steps, device=device)
    assert_same(lazy.compute(scheduler="sync"), hc.apply(x, steps, device=device))


@pytest.mark.parametrize("nan", ["propagate", "preserve"])
@pytest.mark.parametrize("q", [0, 100])
def test_a_box_much_larger_than_the_volume(rng, q, nan):
    x = rng.random((9, 10, 11)).astype("f4")
    if nan == "preserve":
        x[3, 4, 5] = np.nan
    result = hc.apply(x, {"percentile": {"q": q, "size": 2001, "nan": nan}}, device="cpu")
    assert_same(result, np.where(np.isnan(x), x, np.nanmax(x) if q else np.nanmin(x)))


def run_and_verify(client, description):
    hc.run(description, client)
    assert verify_job(hc.Job.load(description), None).ok
    return read("out.zarr")


def test_a_job_keeps_its_integers_and_takes_sizes_in_units(client, device, rng):
    make_zarr("in.zarr", x := noise(rng, (12, 40, 50), "u2"), (5, 16, 16), dimension_names=["z", "y", "x"])
    source = {"path": "in.zarr", "voxel_size": {"z": "1um", "y": "0.6um", "x": "0.75um"}}
    result = run_and_verify(client, job([{"median": {"size": "3um"}}], source, device=device, block=[5, 16, 16]))
    assert_same(result, ndi.median_filter(x, (3, 5, 5)))


@pytest.mark.parametrize("size", ["60m", "100m", "120m", "170m"])
def test_a_size_with_a_unit_leaves_a_slope_in_place(size):
    slope = np.add.outer(3.0 * np.arange(20), 7.0 * np.arange(24))
    result = hc.apply(slope, {"median": {"size": size}}, voxel_size="30m", device="cpu")
    assert_same(result[3:-3, 3:-3], slope[3:-3, 3:-3])


def test_a_size_under_two_voxels_is_remarked_on(rng):
    make_zarr("in.zarr", rng.random((6, 7)), (6, 7), dimension_names=["y", "x"])
    planned = hc.plan(job([{"median": {"size": "50m"}}], {"path": "in.zarr", "voxel_size": "30m"}))
    assert "under two voxels" in str(planned)


@pytest.mark.parametrize(
    ("dtype", "nodata", "nan", "mode"),
    [
        ("u2", 0, "preserve", "reflect"),
        ("u2", 0, "interpolate", "constant"),
        ("i2", -9999, "propagate", "reflect"),
        ("i8", -1, "interpolate", "reflect"),
        ("f4", -9999, "interpolate", "reflect"),
    ],
)
def test_holes_that_a_value_marks(client, device, rng, dtype, nodata, nan, mode):
    holed = with_holes(rng, (30, 40)).round()
    offset = 2**62 if dtype == "i8" else 0
    make_zarr("in.zarr", np.where(np.isnan(holed), nodata, np.nan_to_num(holed).astype(dtype) + offset).astype(dtype))
    steps = [{"median": {"size": 3, "nan": nan, "mode": mode, "cval": 7}}]
    description = job(steps, {"path": "in.zarr", "nodata": nodata}, device=device)
    result = run_and_verify(client, description)
    assert_same(np.asarray(hc.open(description)[3:20]), result[3:20])
    expected = rank_reference.percentile(holed, np.ones((3, 3)), 50, nan, mode=mode, cval=7)
    if dtype != "f4":
        expected = np.where(np.isnan(expected), nodata, np.nan_to_num(expected).astype(dtype) + offset).astype(dtype)
        assert zarr.open_array("out.zarr").fill_value == nodata
    assert_same(result, expected)


def test_unsigned_fits_stays_unsigned(client, rng):
    fits.writeto("in.fits", x := noise(rng, (30, 40), "u2"))
    assert_same(run_and_verify(client, job([{"tophat": {"size": 3}}], "in.fits")), ndi.white_tophat(x, 3))


@pytest.mark.parametrize("blank", [-32768, 32767])
def test_a_conversion_of_unsigned_fits_keeps_its_blank(client, blank):
    image = fits.PrimaryHDU(stored := np.array([[-32768, -32767, -1], [0, 32766, 32767]], ">i2"))
    image.header.update(BZERO=32768, BSCALE=1, BLANK=blank)
    image.writeto("in.fits")
    hc.run(description := job([], "in.fits", {"path": "out.fits"}), client)
    with fits.open("out.fits", do_not_scale_image_data=True) as (result,):
        assert (result.header["BZERO"], result.header["BLANK"]) == (32768, blank)
        assert_same(result.data, stored)
    assert hc.verify(description).ok


def test_holes_stay_floats_where_the_output_has_no_nodata(client, rng):
    x = noise(rng, (30, 40), "u2")
    x[3:9, 4:12] = 7
    make_zarr("in.zarr", x, dimension_names=["y", "x"], attributes={"_FillValue": 7})
    hc.run(job([{"median": {"size": 3}}], output={"path": "out.ome.tif"}), client)
    expected = rank_reference.percentile(np.where(x == 7, np.nan, x).astype("f4"), np.ones((3, 3)), 50)
    assert_same(tifffile.imread("out.ome.tif"), expected)


@pytest.mark.parametrize(("scale", "mode"), [(0.01, "reflect"), (-0.01, "reflect"), (0.01, "constant")])
def test_packed_values_are_ranked_as_what_they_stand_for(device, rng, scale, mode):
    stored = noise(rng, (20, 40), "i2")
    stored[3:9, 4:12] = -1
    packed = xr.DataArray(stored, attrs={"scale_factor": scale, "add_offset": 273.0, "_FillValue": -1})
    options = {"mode": mode, "cval": 280, "nan": "interpolate"}
    result = hc.apply(packed, {"percentile": {"q": 20, "size": 4} | options}, device=device)
    unpacked = hc.apply(packed, [], device=device).values
    assert_same(result.values, rank_reference.percentile(unpacked, np.ones((4, 4)), 20, **options))


def test_a_dilated_mask_with_holes_selects_the_output(client, rng):
    make_zarr("in.zarr", x := noise(rng, (32, 32), "u2"), (8, 8))
    make_zarr("mask.zarr", mask := np.pad([[1]], (7, 24)).astype("u1"), attributes={"_FillValue": 9})
    steps = [{"maximum": {"size": 5}, "of": "mask", "name": "near"}, {"median": {"size": 3}, "of": "input"}]
    hc.run(job(steps, output={"where": "near"}, block=8) | {"extra_inputs": {"mask": "mask.zarr"}}, client)
    outside = zarr.open_array("out.zarr").fill_value
    assert_same(read("out.zarr"), np.where(ndi.maximum_filter(mask, 5), ndi.median_filter(x, 3), outside))


def test_verify_follows_a_chain_and_finds_a_wrong_voxel(client, rng):
    make_zarr("in.zarr", with_holes(rng, (30, 40)))
    keep = {"nan": "preserve"}
    steps = [{"gaussian": {"sigma": 1} | keep}, {"percentile": {"q": 80, "size": 3} | keep}]
    steps += [{"tophat": {"footprint": CROSS.tolist(), "bright": False} | keep}, {"std": {"size": 4} | keep}]
    run_and_verify(client, description := job(steps))
    zarr.open_array("out.zarr")[20, 30] += 0.5
    assert not verify_job(hc.Job.load(description), None).ok


def test_a_footprint_for_each_channel(client, rng):
    make_zarr("in.zarr", x := noise(rng, (2, 20, 40), "u2"), dimension_names=["c", "y", "x"])
    result = run_and_verify(client, job([{"minimum": {"footprint": {"channels": [{"disk": 1}, {"disk": 3}]}}}]))
    assert_same(result, np.stack([ndi.minimum_filter(own, footprint=disk(r)) for own, r in zip(x, (1, 3))]))


@pytest.mark.parametrize(("kind", "statistic"), [("median", None), ("maximum", np.nanmax), ("std", np.nanstd)])
def test_a_disk_on_the_earth(device, rng, kind, statistic):
    lat, lon = np.arange(-85, 90, 10.0), np.arange(0, 360, 10.0)
    x = with_holes(rng, (lat.size, lon.size))
    result = hc.apply(field(x, lat, lon), {kind: {"footprint": {"disk": "2000km"}, "nan": "preserve"}}, device=device)
    for row, column in np.argwhere(~np.isnan(x)):
        near = x[distances(lat, lon, row, column) <= 2e6].astype("f8")
        expected = statistic(near) if statistic else np.sort(near)[np.count_nonzero(~np.isnan(near)) // 2]
        assert result.values[row, column] == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lon", "time", "lat")])
def test_a_box_on_the_earth_is_wider_toward_the_poles(device, rng, order):
    lat, lon = np.arange(-70, 71, 5.0), np.arange(0, 360, 5.0)
    x = field(rng.random((4, lat.size, lon.size)), lat, lon)
    step = {"median": {"size": {"time": 2, "lat": "2200km", "lon": "2200km"}}}
    lazy = hc.apply(x.transpose(*order).chunk(lat=16, lon=40), step, device=device)
    result = lazy.compute(scheduler="sync").transpose(*x.dims).values
    for row, latitude in enumerate(lat):
        width = np.count_nonzero(np.abs(lon - 180) * np.radians(R) * np.cos(np.radians(latitude)) <= 1.1e6)
        expected = rank_reference.percentile(x.values, np.ones((2, 3, width)), 50, mode=["reflect", "reflect", "wrap"])
        assert_same(result[:, row], expected[:, row])


def test_a_longitude_that_is_stored_twice_counts_once(device, rng):
    x = rng.random((9, 12))
    twice = field(np.c_[x, x[:, :1]], np.arange(9.0), np.arange(0, 361, 30.0))
    expected = ndi.percentile_filter(np.tile(x, 3), 50, 3)[:, 12:25]
    assert_same(hc.median_filter(twice, 3, device=device).values, expected)


def test_metadata_stays_true(rng):
    x = field(rng.random((9, 12)), np.arange(9.0), np.arange(12.0)).assign_attrs(units="K", standard_name="sst")
    assert hc.median_filter(x, 3, device="cpu").attrs == x.attrs
    for kind in ("tophat", "std"):
        assert hc.apply(x, {kind: {"size": 3}}, device="cpu").attrs == {"units": "K"}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"median": {}}, r"steps\[0\].median: the window is missing"),
        ({"median": {"size": 3, "footprint": [[1]]}}, "size and footprint both"),
        ({"median": {"size": 65}}, r"median.size: the window spans 65x65x65 voxels, over the limit of 262,144"),
        ({"std": {"size": 1000}}, "std.size: the window spans"),
        ({"tophat": {"footprint": {"disk": 1100}}}, "tophat.footprint: the window spans 2201x2201"),
        ({"minimum": {"size": [1, 1, 70000]}}, "over the limit of 65,535 for a side"),
        ({"maximum": {"footprint": [[0, 0]]}}, "maximum.footprint: .*zero"),
        ({"median": {"size": 2.5}}, "not a whole number"),
        ({"median": {"size": 3, "origin": 2}}, "median.origin"),
        ({"median": {"size": 3, "method": "running"}}, "method running can't compute"),
        ({"percentile": {"size": 3, "q": 101}}, "percentile.q"),
        ({"percentile": {"size": 3}}, "percentile.q"),
    ],
)
def test_a_plan_refuses(step, message):
    zarr.create_array("in.zarr", shape=(8, 8, 8), dtype="u2")
    with pytest.raises(hc.JobError, match=message):
        hc.plan(job([step]))


@pytest.mark.parametrize(("method", "reason"), [("auto", "no other method"), ("histogram", "as asked")])
def test_a_plan_says_why_it_took_the_method(method, reason):
    zarr.create_array("in.zarr", shape=(8, 8, 8), dtype="u2")
    assert reason in str(hc.plan(job([{"median": {"size": 9, "method": method}}], device="cpu")))


def test_complex_values_have_no_rank():
    with pytest.raises(hc.JobError, match="complex"):
        hc.median_filter(np.ones((4, 4), "c8"), 3, device="cpu")
