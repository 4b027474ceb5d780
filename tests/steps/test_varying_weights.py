"""Weights that vary with position."""

import itertools

import numpy as np
import pytest
import xarray as xr

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from haloconv_workers.steps import varying
from tests import reference
from tests.helpers import job, make_zarr, plan, read, run
from tests.reference import MODES, assert_close
from tests.steps.test_filters import blocked
from tests.workers.engines.test_conformance import random_weights


def shares(shape, positions):
    """For each set, in row-major order."""
    along = [
        [np.interp(np.indices(shape)[axis], places, hat) for hat in np.eye(len(places))]
        for axis, places in positions.items()
    ]
    return [np.prod(factors, axis=0) for factors in itertools.product(*along)]


def expected(name, x, weights, **options):
    pairs = zip(weights["sets"], shares(x.shape, weights["positions"]), strict=True)
    if name == "convolve":
        return sum(reference.convolve(share * x, own, **options) for own, share in pairs)
    return sum(share * reference.correlate(x, own, **options) for own, share in pairs)


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_every_engine(engine, rng, name):
    x = rng.integers(0, 999, (70, 150), np.uint16)
    weights = {"positions": {1: [20, 60.5, 100]}, "sets": [random_weights(rng, (4, 7), engine) for _ in range(3)]}
    result = hc.apply(x, {name: {"weights": weights, "method": engine["method"]}}, device=engine["device"])
    assert_close(result, expected(name, x, weights))


@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize("mode", MODES)
def test_sets_of_unequal_shapes_on_two_axes_in_blocks(device, rng, name, mode):
    x = rng.random((3, 26, 30))
    sets = [rng.normal(size=rng.integers(1, 8, 2)) for _ in range(6)]
    weights = {"positions": {2: [2, 9, 40], 1: [0, 20]}, "sets": sets}
    steps = [{name: {"weights": weights, "mode": mode}}, {"correlate": {"weights": sets[0], "mode": "wrap"}}]
    whole = reference.correlate(expected(name, x, weights, mode=mode), sets[0], "wrap")
    assert_close(blocked(x, steps, device), whole)
    assert_close(hc.apply(x, steps, device=device), whole)


def test_correlate_is_the_adjoint_of_convolve(rng):
    x, y = rng.random((2, 9, 20, 20))
    settings = {"weights": {"positions": {0: [1, 6]}, "sets": list(rng.random((2, 3, 4, 5)))}, "mode": "constant"}
    assert np.vdot(hc.apply(x, {"convolve": settings}), y) == pytest.approx(
        np.vdot(x, hc.apply(y, {"correlate": settings})), 1e-12
    )


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_a_hole_spreads_only_through_the_sets_that_have_a_share(device, name):
    x = np.ones((40, 9), np.float32)
    x[5, 4] = np.nan
    weights = {"positions": {0: [10, 20]}, "sets": [np.ones((1, 3)), np.ones((9, 9))]}
    assert np.argwhere(np.isnan(blocked(x, {name: {"weights": weights}}, device))).tolist() == [[5, 3], [5, 4], [5, 5]]
    assert_close(hc.apply(x, {name: {"weights": weights, "nan": "interpolate"}})[:6], np.full((6, 9), 3))


def test_a_job_with_files_units_and_channels(folder, client, rng):
    x = rng.random((2, 24, 10, 12), np.float32)
    z = xr.Variable("z", 50 + 2.0 * np.arange(24), {"units": "um"})
    xr.Dataset({"v": (["c", "z", "y", "x"], x)}, {"z": z}).to_zarr("in.zarr", consolidated=False)
    sets = rng.random((3, 3, 4, 3))
    for number, weights in enumerate(sets):
        np.save(f"{number}.npy", weights)
    channels = [{"positions": {"z": ["0um", "10um", "0.04mm"]}, "sets": ["0.npy", "1.npy", "2.npy"]}, "1.npy"]
    steps = [{"convolve": {"weights": {"channels": channels, "normalize": True}}}]
    source = {"path": "in.zarr", "select": {"z": "3:22"}}
    run(client, steps, source, {"chunks": [1, 5, 10, 12]}, block=[1, 5, 10, 12])
    sets /= sets.sum((1, 2, 3), keepdims=True)
    first = expected("convolve", x[0], {"positions": {0: [0, 5, 20]}, "sets": sets})
    assert_close(read("out.zarr/v"), np.stack([first, reference.convolve(x[1], sets[1])])[:, 3:22])
    description = job(steps, source, {"chunks": [1, 5, 10, 12]})
    assert verify_job(hc.Job.load(description), None).ok
    np.save("2.npy", sets[0])
    with pytest.raises(hc.JobError, match="another job"):
        hc.run(description, client)


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_the_work_does_not_grow_with_the_sets(monkeypatch, name):
    filtered = []
    bind = varying.Linear.bind_unary

    def counting(self, runtime, volume, source, target):
        filtered.append(target.region.size)
        return bind(self, runtime, volume, source, target)

    monkeypatch.setattr(varying.Linear, "bind_unary", counting)
    weights = {"positions": {0: list(range(0, 2000, 50))}, "sets": [np.full((3, 3), n + 1.0) for n in range(40)]}
    x = np.ones((2000, 8), np.float32)
    blocked(x, {name: {"weights": weights}}, "cpu", (25, 8))
    assert x.size < sum(filtered) < 2.1 * x.size


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"weights": {"sets": [[1]]}}, "positions and sets go together"),
        ({"weights": {"positions": {"y": [0, 5]}, "sets": [[1]]}}, "1 sets for 2 positions"),
        ({"weights": {"positions": {"y": [5, 5]}, "sets": [[1], [1]]}}, "positions: those along y don't ascend"),
        ({"weights": {"positions": {"q": [0]}, "sets": [[1]]}}, 'no axis "q"'),
        ({"weights": {"positions": {"y": ["1um"]}, "sets": [[1]]}}, "needs a voxel size"),
        ({"weights": {"positions": [0], "sets": [[1]]}}, "a list for each axis"),
        (
            {"weights": {"positions": {"y": [0, 5]}, "sets": [[1], [[1]]]}},
            r"sets\[1\]: this kernel filters other axes",
        ),
        ({"weights": {"positions": {"y": [0]}, "sets": ["absent.npy"]}}, r"sets\[0\]: .*absent.npy"),
        ({"weights": {"positions": {"y": [0]}, "sets": [{"channels": [[1]]}]}}, "channels on the outside"),
        ({"weights": {"positions": {"y": list(range(2000))}, "sets": [[1]] * 2000}}, "limit of 1,024"),
        ({"weights": {"positions": {"y": [0]}, "sets": [[1]]}, "mode": "constant", "cval": 1}, "only 0 can lie"),
    ],
)
def test_refusals(folder, step, message):
    make_zarr("in.zarr", np.ones((9, 9)), dimension_names=["y", "x"])
    with pytest.raises(hc.JobError, match=message):
        plan([{"convolve": step}])


def test_other_steps_and_selections_with_gaps_are_refused(folder):
    make_zarr("in.zarr", np.ones((9, 9)), dimension_names=["y", "x"])
    weights = {"positions": {"y": [0, 5]}, "sets": [[1, 2], [2, 1]]}
    with pytest.raises(hc.JobError, match="only convolve, correlate and deconvolve"):
        plan([{"richardson_lucy": {"psf": weights}}])
    with pytest.raises(hc.JobError, match="select.y: .*no gaps"):
        plan([{"convolve": {"weights": weights}}], {"path": "in.zarr", "select": {"y": [0, 2, 7]}})
