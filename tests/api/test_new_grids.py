"""Steps that change the grid, on each kind of array."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import xarray as xr

import haloconv as hc
from tests.helpers import make_zarr
from tests.reference import assert_close


def test_a_dataarray_is_binned_as_xarray_coarsens_it(rng):
    coordinates = {
        "time": pd.date_range("2020-01-01", periods=6),
        "lat": ("lat", 60 - np.arange(8) / 2, {"units": "degrees_north"}),
        "lon": ("lon", 10 + np.arange(9) / 4, {"units": "degrees_east"}),
        "area": (("lat", "lon"), np.add.outer(np.arange(8.0), np.arange(9))),
        "depth": 5,
    }
    x = xr.DataArray(rng.random((6, 8, 9)), coordinates, ["time", "lat", "lon"], "sst", {"units": "K"})
    factors = {"time": 2, "lat": 4, "lon": 3}
    for given in (x, x.chunk(3), x.convert_calendar("noleap")):
        result = hc.apply(given, {"bin": {"factor": factors}})
        xr.testing.assert_allclose(result, given.coarsen(factors).mean())
        assert result.attrs == {"units": "K", "cell_methods": "time: lat: lon: mean"}
        assert (result.name, result.lat.units) == ("sst", "degrees_north")


def test_a_dataset_keeps_what_suits_the_new_grid(rng):
    variables = {"a": (("y", "x"), rng.random((4, 6))), "zonal": ("y", rng.random(4)), "note": ("time", [1.0, 2.0])}
    dataset = xr.Dataset(variables, {"y": np.arange(4.0), "x": np.arange(6.0)}, {"title": "kept"})
    xr.testing.assert_allclose(hc.apply(dataset, {"bin": {"factor": 2}}), dataset.coarsen(y=2, x=2).mean())
    with pytest.warns(UserWarning, match="zonal can't follow"):
        result = hc.apply(dataset, {"bin": {"factor": {"y": 2, "x": 3}}})
    assert (list(result), result.title) == (["note", "a"], "kept")


def test_an_extra_dataarray_is_resampled_as_xarray_interpolates_it(rng):
    x = xr.DataArray(rng.random((9, 11)), {"y": 3 + np.arange(9) / 2, "x": np.arange(11.0)})
    other = xr.DataArray(rng.random((6, 5)), {"x": np.arange(6) * 3.0 - 2.5, "y": 9 - np.arange(5) * 1.7})
    steps = [{"resample": {"like": "input"}, "of": "other"}, {"compute": "input - x"}]
    for given in (x, x.chunk(4)):
        xr.testing.assert_allclose(hc.apply(given, steps, extra_inputs={"other": other}), x - other.interp_like(x))
    with pytest.raises(hc.JobError, match="extra_inputs.other: .*resample"):
        hc.apply(x, {"compute": "x - other"}, extra_inputs={"other": other})


def test_an_extra_input_that_lacks_an_axis_suits_a_result_that_is_binned_along_it(device, rng):
    x, flat = rng.random((6, 4, 5)), rng.random((4, 5)) + 1
    steps = [{"bin": {"factor": [3, 1, 1], "statistic": "max"}}, {"compute": "x / flat"}]
    result = hc.apply(x, steps, extra_inputs={"flat": flat}, device=device)
    assert_close(result, x.reshape(2, 3, 4, 5).max(1) / flat)


def test_of_picks_results_and_voxel_size_gives_units(rng):
    x = rng.random((12, 14))
    steps = [
        {"gaussian": {"sigma": "1um"}, "name": "wide"},
        {"uniform": {"size": 3}, "of": "input", "name": "box"},
        {"compute": "input - wide", "name": "rest"},
    ]
    wide = hc.gaussian_filter(x, [0.5, 2])
    sizes = ["2um", "500nm"]
    assert_close(hc.gaussian_filter(x, "1um", voxel_size=sizes), wide)
    assert_close(hc.apply(x, steps, of="wide", voxel_size=sizes), wide)
    assert_close(hc.apply(x, steps, of=["rest", "wide"], voxel_size=sizes), np.stack([x - wide, wide]))
    with pytest.raises(hc.JobError, match='of: "narrow" is neither'):
        hc.apply(x, steps, of="narrow", voxel_size=sizes)
    with pytest.raises(hc.JobError, match="gaussian_filter, voxel_size"):
        hc.gaussian_filter(x, 1, voxel_size=["1um"] * 3)


def test_an_empty_array_is_not_reduced():
    with pytest.raises(hc.JobError, match="empty"):
        hc.apply(np.ones((0, 6)), {"reduce": {"statistic": "mean"}})


BACKGROUND = [
    {"bin": {"factor": 8, "statistic": "median"}},
    {"gaussian": {"sigma": 1, "mode": "wrap"}},
    {"resample": {"like": "input"}},
    {"compute": "input - x"},
]
DESKEW = {"voxel_size": ["0.3um", "0.1um", "0.1um"], "skew": {"angle": "30deg"}}
NORMALISED = [{"reduce": {"statistic": "mad"}}, {"compute": "input / x"}, {"reduce": {"statistic": "std", "axes": [0]}}]
EACH_KIND = pytest.mark.parametrize(
    ("steps", "options"),
    [(BACKGROUND, {}), ([{"deskew": {"to": "coverslip"}}], DESKEW), (NORMALISED, {})],
    ids=["background", "deskew", "reduce"],
)


@EACH_KIND
def test_blocks_on_cores_and_lazy_arrays_give_the_whole_array_answer(folder, monkeypatch, device, rng, steps, options):
    x = rng.random((17, 26, 35), np.float32)
    expected = hc.apply(x, steps, device="cpu", **options)
    for lazy in (da.from_array(x, (9, 10, 16)), make_zarr("in.zarr", x, (8, 16, 16))):
        assert_close(hc.apply(lazy, steps, device=device, **options).compute(scheduler="sync"), expected)
    monkeypatch.setenv("HALOCONV_THREADS", "3")
    monkeypatch.setattr("haloconv.evaluating.blocking.LEAST_BLOCK", 500)
    monkeypatch.setattr("haloconv.design.hidden_arrays._CHUNK_SOURCE_VOXELS", 4000)
    assert_close(hc.apply(x, steps, device=device, **options), expected)


def test_peaks_are_a_structured_array(device, rng):
    x = xr.DataArray(rng.random((20, 30)), {"row": 5 + np.arange(20) / 2, "column": np.arange(30.0)})
    flags = rng.integers(0, 9, 30, "u1")
    step = {"peaks": {"above": 0.5, "size": 5, "measure": "flags"}}
    rows, columns = np.nonzero((x.values == scipy.ndimage.maximum_filter(x, 5)) & (x.values > 0.5))
    table = hc.apply(x, step, extra_inputs={"flags": flags}, device=device)
    assert table.dtype.names[:4] == ("row", "column", "value", "flags")
    assert [row[:4] for row in table.tolist()] == list(zip(rows, columns, x.values[rows, columns], flags[columns]))
    np.testing.assert_array_equal(table[table.dtype.names[4]], x.row[rows])
    lazy = hc.apply(x.chunk(7), step, extra_inputs={"flags": flags}, device=device)
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), table, strict=True)


@pytest.mark.gpu
@EACH_KIND
def test_cupy_arrays_stay_on_their_gpu(rng, steps, options):
    import cupy

    x = rng.random((17, 26, 35), np.float32)
    expected = hc.apply(x, steps, device="cpu", **options)
    op = hc.prepare(steps, **options)
    for _ in range(2):
        assert_close(op(cupy.asarray(x)).get(), expected)
    assert_close(op(da.from_array(cupy.asarray(x), 16)).compute(scheduler="sync").get(), expected)
