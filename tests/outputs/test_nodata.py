"""Holes and values never swap in an integer output."""

import json
from pathlib import Path

import numpy as np
import pytest
import zarr

import haloconv as hc
from haloconv_workers.core.layout import Layout
from haloconv_workers.runtimes import get_runtime
from tests.helpers import job, make_zarr, plan, read, run, write
from tests.publishing.test_released import actions, extract

pytestmark = pytest.mark.usefixtures("folder")

INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]


def converted(runtime, values, dtype, nodata):
    source, tally = runtime.upload(values), runtime.upload(np.zeros(2, np.uint64))
    out = runtime.empty(values.shape, np.dtype(dtype))
    runtime.conversion(Layout.of(source), Layout.of(out), nodata)(source, out, tally)
    return runtime.download(out).tolist(), runtime.download(tally).tolist()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_valid_value_takes_the_nearest_integer_that_is_not_nodata(device, dtype):
    check_conversions(get_runtime(device), dtype)


def test_the_kernel_counts_no_value_that_only_avoids_nodata(emulator):
    check_conversions(emulator(multiprocessors=2, bandwidth=50e9), "uint16")


def check_conversions(runtime, dtype):
    limits = np.iinfo(dtype)
    values = np.array([np.nan, -np.inf, np.inf, -1e30, 1e30, 6.6, 7.0, 7.4, 9.0], "f4")
    low, high = limits.min, limits.max
    assert converted(runtime, values, dtype, 7) == ([7, low, high, low, high, 6, 8, 8, 9], [4, 1])
    assert converted(runtime, values, dtype, high) == ([high, low, high - 1, low, high - 1, 7, 7, 7, 9], [4, 1])
    assert converted(runtime, values, dtype, low) == ([low, low + 1, high, low + 1, high, 7, 7, 7, 9], [4, 1])
    assert converted(runtime, values, dtype, None) == ([0, low, high, low, high, 7, 7, 7, 9], [4, 1])
    integers = np.array([low, 7, high - 2, high], dtype)
    assert converted(runtime, integers, dtype, high) == ([low, 7, high - 2, high - 1], [0, 0])


def with_holes(dtype="f4", hole=np.nan, **options):
    values = np.random.default_rng(0).integers(0, 256, (20, 24)).astype(dtype)
    values[0, :2] = 0, 255
    values[4:8, 6:11] = hole
    make_zarr("in.zarr", values, (10, 12), **options)
    return values


@pytest.mark.parametrize(("dtype", "nodata"), [("uint8", 255), ("int16", -32768)])
@pytest.mark.parametrize("declared", [{"fill_value": np.nan}, {"attributes": {"missing_value": -99999}}])
def test_declared_holes_get_a_declared_value(client, dtype, nodata, declared):
    values = with_holes(hole=-99999 if "attributes" in declared else np.nan, **declared)
    write(client, [], "in.zarr", "out.zarr", dtype=dtype)
    output = zarr.open_array("out.zarr")
    assert output.fill_value == output.attrs["_FillValue"] == nodata
    expected = np.where(values >= 0, np.where(values == nodata, nodata - 1, values), nodata)
    np.testing.assert_array_equal(output[...], expected)


@pytest.mark.parametrize(("path", "declared"), [("out.zarr", {}), ("out.ome.tif", {"fill_value": np.nan})])
def test_a_hole_with_no_value_stops_the_job(client, path, declared):
    with_holes(**declared)
    with pytest.raises(hc.JobError, match=r"has holes .* Set output\.nodata") as raised:
        run(client, [], output={"path": path, "dtype": "uint16"})
    assert raised.value.where.endswith("output.dtype")
    assert raised.value.remedy.count("overwrite") == str(raised.value).count("overwrite") == 1
    report = run(client, [], output={"path": path, "dtype": "uint16", "nodata": 999, "overwrite": True})
    assert report["nan_filled"] == 20


def test_a_job_without_holes_declares_none_and_keeps_every_value(client):
    values = with_holes("u1", 0)
    write(client, [{"uniform": {"size": 1, "nan": "preserve"}}], "in.zarr", "out.zarr", dtype="uint8")
    assert "_FillValue" not in zarr.open_array("out.zarr").attrs
    np.testing.assert_array_equal(read("out.zarr"), values)


def test_a_saturated_result_stays_valid(client):
    make_zarr("in.zarr", np.array([[200, 255, 3]], "u1"), attributes={"_FillValue": 255})
    report = run(client, [{"compute": "2 * x"}], output={"dtype": "uint8"})
    assert read("out.zarr").tolist() == [[254, 255, 6]]
    assert (report["clipped"], report["nan_filled"]) == (1, 1)


def test_a_mask_does_not_inherit_a_nodata_value_of_zero(client):
    make_zarr("in.zarr", np.array([[0, 5, 500]], "u2"), attributes={"_FillValue": 0})
    write(client, [{"compute": "where(isnan(x), x, x > 100)"}], "in.zarr", "out.zarr", dtype="uint8")
    assert read("out.zarr").tolist() == [[255, 0, 1]]
    write(client, [{"compute": "where(x < 100, 0, x)"}], "in.zarr", "cut.zarr", dtype="uint16")
    assert read("cut.zarr").tolist() == [[65535, 0, 500]]
    write(client, [{"uniform": {"size": 1}}], "in.zarr", "mean.zarr", dtype="uint16")
    assert read("mean.zarr").tolist() == [[0, 5, 500]]


def test_a_valid_result_on_the_fill_value_is_written_where_chunks_are_absent(client):
    make_zarr("in.zarr", np.zeros((4, 4), "u1"), (2, 2))
    run(client, [{"compute": "2 * x"}], output={"dtype": "uint8", "nodata": 0})
    assert (read("out.zarr") == 1).all()


def test_a_mean_in_a_pyramid_is_never_the_nodata_value(client):
    values = np.tile(np.array([[-1, 1], [1, -1]], "i2"), (4, 4))
    values[:2, :2] = 0
    make_zarr("in.zarr", values, attributes={"_FillValue": 0})
    write(client, [], "in.zarr", "out.zarr", dtype="int16", pyramid=2)
    np.testing.assert_array_equal(read("out.zarr/1") == 0, values[::2, ::2] == 0)


def test_fits_declares_its_holes(client):
    fits = pytest.importorskip("astropy.io.fits")
    values = with_holes()
    fits.writeto("in.fits", values)
    write(client, [], "in.fits", "out.fits", dtype="int16")
    np.testing.assert_array_equal(fits.getdata("out.fits"), values)


def test_another_nodata_value_makes_another_job(client):
    with_holes("u1", 0)
    run(client, [], output={"dtype": "uint8"})
    with pytest.raises(hc.JobError, match="output settings"):
        run(client, [], output={"dtype": "uint8", "nodata": 0})


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ({"dtype": "uint8", "nodata": -1}, "uint8 can't hold -1"),
        ({"dtype": "float32", "nodata": 0}, "holes are NaN in float32"),
        ({"dtype": "uint8", "nodata": 0.5}, "a whole number or none"),
    ],
)
def test_a_nodata_value_must_suit_the_dtype(output, message):
    with_holes()
    with pytest.raises(hc.JobError, match=message):
        plan([], output=output)


def test_packed_fractions_are_not_rounded_away(client):
    make_zarr("in.zarr", np.array([[1234, 77]], "i2"), attributes={"scale_factor": 0.0001})
    with pytest.raises(hc.JobError, match=r"compute: x / 0\.0001"):
        hc.plan(job([], output={"dtype": "int16"}))
    write(client, [{"compute": "x / 0.0001"}], "in.zarr", "out.zarr", dtype="int16")
    assert read("out.zarr").tolist() == [[1234, 77]]


@pytest.mark.parametrize(
    "output", [{}, {"zarr_format": 2}, {"format": "xarray"}, {"format": "xarray", "zarr_format": 2}, {"pyramid": 1}]
)
def test_holes_in_an_integer_output_are_holes_to_the_next_job(client, output):
    values = with_holes(fill_value=np.nan)
    run(client, [], output={"dtype": "int16", **output})
    run(client, [], "out.zarr", {"path": "back.zarr", "dtype": "float32"})
    back = zarr.open("back.zarr", mode="r")
    np.testing.assert_array_equal(back if isinstance(back, zarr.Array) else dict(back.arrays()).popitem()[1], values)


def test_a_saturated_result_is_valid_in_netcdf(client):
    netcdf = pytest.importorskip("netCDF4")
    make_zarr("in.zarr", np.array([[0, 40000]], "u2"))
    write(client, [{"compute": "2 * x"}], "in.zarr", "out.nc", dtype="uint16")
    with netcdf.Dataset("out.nc") as file:
        assert file["data"][...].tolist() == [[0, 65534]]
        assert "_FillValue" not in file["data"].ncattrs()


def test_holes_that_an_earlier_release_stored_as_values_are_not_finished():
    extract("0.2.0")
    path = Path(hc.Job.load("graph-finished.yaml").output.path, "zarr.json")
    document = json.loads(path.read_text())
    document["attributes"]["haloconv"]["filled"] = 3
    path.write_text(json.dumps(document))
    assert "its holes, which were stored as valid integers" in actions("graph-")[0]
