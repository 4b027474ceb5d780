"""A boundary mode for each axis."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import xarray as xr

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests import reference
from tests.helpers import job, make_zarr, plan, read, run
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
GLOBE = {"lon": "wrap", "lat": "reflect"}
PSF = [[1, 2, 0], [3, 5, 4]]


@pytest.fixture
def ocean(rng):
    make_zarr("in.zarr", x := rng.random((2, 30, 44)) + 1, (1, 8, 12), dimension_names=["time", "lat", "lon"])
    return x


@pytest.mark.parametrize("mode", [GLOBE, {"lon": "wrap"}, ["reflect", "grid-wrap"], ["nearest", "REFLECT", "wrap"]])
def test_functions_equal_scipy(device, ocean, mode):
    expected = scipy.ndimage.gaussian_filter(ocean, 2, mode=["reflect", "wrap"], axes=(1, 2))
    for data in (ocean, da.from_array(ocean, (1, 7, 10))):
        x = xr.DataArray(data, dims=["time", "lat", "lon"])
        assert_close(hc.gaussian_filter(x, 2, mode=mode, device=device).compute(scheduler="sync"), expected)


@pytest.mark.parametrize("halos", ["read", "overlap"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("correlate", {"weights": PSF}),
        ("gaussian", {"sigma": 1, "nan": "interpolate"}),
        ("uniform", {"size": 4}),
        ("dog", {"low": 0.7, "high": 1.2}),
        ("log", {"sigma": 1}),
        ("gradient_magnitude", {"sigma": 1}),
        ("richardson_lucy", {"psf": PSF, "iterations": 2}),
    ],
)
def test_every_step_on_both_routes(client, device, ocean, kind, settings, halos):
    """Wrapping along one axis is the same as filtering three copies side by side, and keeping the middle one."""
    tiled = xr.DataArray(np.tile(ocean, 3), dims=["time", "lat", "lon"])
    expected = hc.apply(tiled, {kind: {**settings, "mode": "mirror"}}, device="cpu").values[..., 44:88]
    steps = [{kind: {**settings, "mode": {"lon": "wrap", "lat": "mirror"}}}]
    description = job(steps, halos=halos, block=[1, 16, 12], device=device)
    hc.run(description, client)
    assert_close(read("out.zarr"), expected, scale=ocean)
    assert verify_job(hc.Job.load(description), None).ok


@pytest.mark.parametrize("halos", ["read", "overlap"])
def test_a_selection_wraps_round_the_whole_volume(client, ocean, rng, halos):
    weights = rng.random((3, 7))
    steps = [{"convolve": {"weights": weights.tolist(), "mode": ["constant", "wrap"], "cval": 2}}]
    run(client, steps, {"path": "in.zarr", "select": {"lon": "0:20", "lat": "0:9"}}, halos=halos, block=8)
    assert_close(read("out.zarr"), reference.convolve(ocean, weights, ["constant", "wrap"], 2)[:, :9, :20])


def test_one_mode_spelled_for_each_axis_is_the_same_job(client, ocean):
    run(client, [{"gaussian": {"sigma": 1, "mode": "wrap"}}])
    assert plan([{"gaussian": {"sigma": 1, "mode": {"lat": "wrap", "lon": "wrap"}}}])["action"] == "nothing"
    with pytest.raises(hc.JobError, match="another job"):
        plan([{"gaussian": {"sigma": 1, "mode": GLOBE}}])


@pytest.mark.parametrize(
    ("mode", "message"),
    [({"x": "wrap"}, 'no axis "x"'), (["wrap"], "1 values for the axes lat, lon"), ({"lon": "wrp"}, 'got "wrp"')],
)
def test_wrong_modes_are_named(ocean, mode, message):
    with pytest.raises(hc.JobError, match=rf"steps\[0\].gaussian.mode: .*{message}"):
        plan([{"gaussian": {"sigma": 1, "mode": mode}}])
