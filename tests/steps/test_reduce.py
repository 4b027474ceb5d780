"""A job's `reduce` gives NumPy's statistic for any blocks, and its metadata is true of the result."""

import numpy as np
import pytest
import scipy.ndimage
import tifffile
import xarray as xr
import zarr
from astropy.io import fits
from astropy.wcs import WCS

import haloconv as hc
from haloconv_workers.runtimes import get_runtime
from tests.helpers import interrupt, job, make_zarr, read, run
from tests.workers.test_boxes import computed
from tests.workers.test_reductions import STATISTICS, Q, assert_equals_numpy, reduction, use_small_cells

pytestmark = pytest.mark.usefixtures("folder")


def reduce(statistic, axes=None, **labels):
    keys = {"statistic": statistic, "axes": axes} | ({"q": Q} if statistic == "percentile" else {})
    return {"reduce": keys, **labels}


def each_statistic(axes):
    """The steps of a job that takes every statistic of its input, as the channels of one result."""
    return [{"bank": {statistic: reduce(statistic, axes) for statistic in STATISTICS}}]


def with_holes(rng, shape):
    x = rng.normal(1000, 30, shape).astype(np.float32)
    x[rng.random(shape) < 0.1] = np.nan
    return x


@pytest.mark.parametrize("axes", [(1,), (1, 2, 3)])
def test_every_statistic_of_a_selection_in_phases(client, rng, monkeypatch, device, axes):
    if len(axes) > 1:
        use_small_cells(monkeypatch, 2048)
    x = with_holes(rng, (2, 23, 14, 19))
    x[:, :, 3, 4] = np.nan
    make_zarr("in.zarr", x, (1, 5, 8, 8), dimension_names=list("czyx"))
    source = {"path": "in.zarr", "select": {"z": "2:21", "x": "1:18"}}
    run(client, each_statistic(list(axes) if len(axes) == 1 else None), source, device=device)
    for statistic, result in zip(STATISTICS, read("out.zarr"), strict=True):
        assert_equals_numpy(result, x[:, 2:21, :, 1:18], statistic, axes)


def test_blocks_and_a_resume_change_no_bit(client, rng):
    x = rng.lognormal(0, 4, (200, 9, 300))
    make_zarr("in.zarr", x, (32, 4, 128), dimension_names=list("zyx"))
    steps = [reduce("std", ["z", "x"])]
    whole = computed(reduction(x, "std", (0, 2)), get_runtime("cpu"), x)
    run(client, steps)
    np.testing.assert_array_equal(read("out.zarr"), whole)
    resumed = job(steps, output={"path": "resumed.zarr", "chunks": [1, 2, 1]}, block=[1, 2, 1])
    interrupt(client, resumed, 1)
    hc.run(resumed, client)
    np.testing.assert_array_equal(read("resumed.zarr"), whole)


def test_later_steps_use_statistics_of_each_time_point(client, rng, monkeypatch):
    use_small_cells(monkeypatch, 1024)
    x = rng.poisson(np.array([20, 300, 5000])[:, None, None], (3, 50, 41)).astype(np.uint16)
    make_zarr("in.zarr", x, (1, 16, 16), dimension_names=list("tyx"))
    steps = [
        reduce("median", name="level"),
        reduce("mad", of="input", name="mad"),
        {"compute": "(input - level) / mad"},
    ]
    run(client, [*steps, {"uniform": {"size": 3}}])
    level = np.median(x, (1, 2), keepdims=True)
    scaled = (x - level) / np.median(np.abs(x - level), (1, 2), keepdims=True)
    np.testing.assert_allclose(read("out.zarr"), scipy.ndimage.uniform_filter(scaled, (1, 3, 3)), atol=1e-5)


def test_a_median_of_a_long_series_of_planes_reads_them_once(client, rng, monkeypatch):
    zarr.create_array("long.zarr", shape=(20000, 721, 1440), chunks=(1, 721, 1440), dtype="f4")
    text = str(hc.plan(job([{"compute": "x / 2"}, reduce("median", 0)], "long.zarr", memory="4GB")))
    assert "the input is read 1.00 times in all" in text and "a stored result of steps[0]" not in text

    monkeypatch.setattr("haloconv_workers.reductions.MOST_DECODED_BYTES", 0)
    monkeypatch.setattr("haloconv_workers.steps.reduction.copying._BLOCK_VOXELS", 4096)
    make_zarr("in.zarr", x := with_holes(rng, (50, 14, 19)), (1, 14, 19))
    run(client, [reduce("mad", 0)])
    assert_equals_numpy(read("out.zarr"), x, "mad", (0,))


def test_values_that_depend_on_the_blocks_are_computed_once_for_a_median():
    zarr.create_array("in.zarr", shape=(3000, 3000), chunks=(500, 500), dtype="f4")
    for step, readings in [({"compute": "-x"}, 2), ({"function": {"call": "numpy:negative", "halo": 0}}, 1)]:
        assert f"the input is read {readings}.00 times in all" in str(hc.plan(job([step, reduce("median")])))


def test_a_projection_beside_its_volume_opens_as_one_image(client, rng):
    x = rng.integers(0, 65535, (150, 20, 30), np.uint16, endpoint=True)
    sizes = {"PhysicalSizeZ": 2.0, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    tifffile.imwrite("in.ome.tif", x, metadata={"axes": "ZYX", **sizes})
    steps = [reduce("max", "z", name="mip"), reduce("sum", "z", of="input")]
    outputs = [{"path": "copy.zarr", "of": "input"}, {"path": "mip.ome.tif", "of": "mip"}, "sum.ome.tif"]
    hc.run(job(steps, "in.ome.tif") | {"output": outputs}, client)
    for path, expected in {"mip.ome.tif": x.max(0), "sum.ome.tif": x.sum(0, np.uint32)}.items():
        with tifffile.TiffFile(path) as file:
            np.testing.assert_array_equal(file.asarray(), expected, strict=True)
            pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (pixels["PhysicalSizeY"], pixels["PhysicalSizeX"]) == (0.5, 0.25)


def test_a_time_mean_has_its_cell_methods_and_bounds(client, rng):
    times = np.arange("2020-01-01", "2020-03-11", dtype="M8[D]").astype("M8[ns]")
    coordinates = {"time": times, "lat": np.arange(5.0), "lon": np.arange(6.0)}
    x = xr.DataArray(with_holes(rng, (70, 5, 6)), coordinates, list(coordinates), "sst", {"units": "K"})
    x.to_netcdf("in.nc")
    run(client, [reduce("mean", "time")], "in.nc", {"path": "out.nc"})
    with xr.open_dataset("out.nc") as result:
        np.testing.assert_allclose(result.sst[0], x.mean("time"), rtol=1e-6)
        assert (result.sst.units, result.sst.cell_methods) == ("K", "time: mean")
        assert result.time.values == times[0] + (times[-1] - times[0]) / 2
        assert result.time_bnds.values.tolist() == [times[[0, -1]].tolist()]


def test_a_sum_of_channels_keeps_the_beam_and_spans_their_band(client, rng):
    cards = {"BUNIT": "Jy/beam", "BMAJ": 1e-3, "BMIN": 8e-4, "BPA": 20}
    for number, axis in enumerate([("RA---SIN", 150, -2e-4), ("DEC--SIN", 2, 2e-4), ("FREQ", 1.4e9, 1e5)], 1):
        cards |= {f"{key}{number}": value for key, value in zip(("CTYPE", "CRVAL", "CDELT", "CRPIX"), (*axis, 3))}
    fits.writeto("in.fits", x := with_holes(rng, (90, 6, 7)), fits.Header(cards))
    run(client, [reduce("sum", "freq")], {"path": "in.fits", "select": {"freq": "10:80"}}, {"path": "out.fits"})
    result, header = fits.getdata("out.fits", header=True)
    assert_equals_numpy(result.astype(np.float32), x[10:80], "sum", (0,))
    assert (header["BUNIT"], header["BMAJ"]) == ("Jy/beam", 1e-3)
    before = WCS(fits.Header(cards)).pixel_to_world_values([1, 5], [2, 4], [9.5, 79.5])
    np.testing.assert_allclose(WCS(header).pixel_to_world_values([1, 5], [2, 4], [-0.5, 0.5]), before, rtol=1e-12)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"statistic": "percentile"}, "needs q"),
        ({"statistic": "max", "q": 5}, "Leave q out"),
        ({"statistic": "mode"}, "'median'"),
        ({"statistic": "max", "axes": "z"}, r"reduce\.axes"),
    ],
)
def test_faulty_keys_are_named(keys, message):
    with pytest.raises(hc.JobError, match=message):
        hc.apply(np.ones((4, 4)), {"reduce": keys})


@pytest.mark.parametrize(("statistic", "axes", "readings"), [("max", "z", 1), ("median", "z", 1), ("mad", None, 4)])
def test_terabytes_are_read_a_few_times_in_little_memory(statistic, axes, readings):
    zarr.create_array("in.zarr", shape=(5000, 10000, 10000), chunks=(128,) * 3, dtype="f4", dimension_names=list("zyx"))
    plan = hc.plan(job([reduce(statistic, axes)], memory="2GB", threads=1))
    assert f"the input is read {readings}.00 times in all" in str(plan)
