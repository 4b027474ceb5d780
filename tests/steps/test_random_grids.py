"""Random graphs of steps that change the grid give the whole-array answer on every route, in any blocks."""

import os

import dask.array as da
import numpy as np
import pytest

import haloconv as hc
from haloconv.design import cutting, hidden_arrays
from tests.helpers import job, make_zarr, read
from tests.reference import MODES

pytestmark = pytest.mark.usefixtures("folder")
EXAMPLES = int(os.environ.get("HALOCONV_EXAMPLES", 8))
GEOMETRY = {"voxel_size": ["0.3um", "0.1um", "0.1um"]}


def some_axes(rng):
    return rng.permutation(3)[: rng.integers(1, 4)].tolist()


def random_step(rng):
    """A step on the result before it."""
    weights = rng.random(rng.integers(1, 5, 3))
    modes = rng.choice(MODES, 3).tolist()
    steps = [
        {"convolve": {"weights": (weights / weights.sum()).tolist(), "mode": modes, "cval": 0.5, "nan": "preserve"}},
        {"bin": {"factor": rng.integers(1, 6, 3).tolist(), "statistic": rng.choice(["mean", "sum", "max", "median"])}},
        {"resample": {"voxel_size": rng.choice([0.6, 1, 1.7, 3], 3).tolist(), "order": int(rng.integers(2))}},
        {"reduce": {"statistic": rng.choice(["min", "mean", "std", "median", "mad"]), "axes": some_axes(rng)}},
    ]
    return steps[rng.integers(len(steps))]


def random_graph(rng):
    """The steps and the input's geometry. A branch is brought back onto an earlier result's grid, and joined to it."""
    steps = [{"compute": "x * flat", "name": "r0"}]
    geometry = dict(GEOMETRY)
    if rng.random() < 0.3:
        geometry["skew"] = {"angle": f"{rng.choice([-40, 30])}deg", "along": str(rng.choice(["x", "y"]))}
        steps = [{"compute": "x * flat"}, {"deskew": {"to": str(rng.choice(["sample", "coverslip"]))}, "name": "r0"}]
    names = ["r0"]
    for _ in range(rng.integers(2, 6)):
        if len(names) > 1 and rng.random() < 0.4:
            earlier = rng.choice(names[:-1])
            steps += [{"resample": {"like": str(earlier)}}, {"compute": f"{earlier} - x / 2"}]
        else:
            steps.append(random_step(rng))
        names.append(f"r{len(names)}")
        steps[-1]["name"] = names[-1]
    if "skew" not in geometry:
        steps += [{"resample": {"like": names[-1]}, "of": "coarse"}, {"compute": f"{names[-1]} + x"}]
    return steps, geometry


@pytest.fixture
def case(seed, monkeypatch):
    """Even these small arrays are cut into passes, and into many chunks."""
    monkeypatch.setattr(cutting, "_WIDE_HALO", 4)
    monkeypatch.setattr(cutting, "_VERY_COARSE", 8)
    monkeypatch.setattr(hidden_arrays, "_CHUNK_SOURCE_VOXELS", 1000)
    rng = np.random.default_rng(seed)
    x = rng.random(rng.integers([4, 9, 9], [9, 22, 22]))
    x[rng.random(x.shape) < 0.03] = np.nan
    extras = {"flat": 1 + rng.random(x.shape[1:]), "coarse": rng.random((3, 4, 5))}
    steps, geometry = random_graph(rng)
    if "skew" in geometry:
        del extras["coarse"]
    return rng, x, extras, steps, geometry


def as_job(x, extras, steps, geometry, **run):
    for name, values in {"in": x, **extras}.items():
        make_zarr(f"{name}.zarr", values, (4,) * values.ndim, fill_value=0.5)
    source = {"path": "in.zarr", **geometry}
    return job(steps, source, {"chunks": 4}, **run) | {"extra_inputs": {name: f"{name}.zarr" for name in extras}}


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, 1e-9, 1e-10, strict=True)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_in_python(device, monkeypatch, case):
    rng, x, extras, steps, geometry = case
    op = hc.prepare(steps, device=device, extra_inputs=extras, **geometry)
    expected = op(x)
    assert_same(op(da.from_array(x, rng.integers(4, 12, 3).tolist())).compute(scheduler="sync"), expected)
    opened = hc.open(as_job(x, extras, steps, geometry, device=device) | {"output": None})
    part = tuple(slice(start, start + 5) for start in rng.integers(expected.shape))
    assert_same(opened[part], expected[part])
    monkeypatch.setenv("HALOCONV_THREADS", "3")
    monkeypatch.setattr("haloconv.evaluating.blocking.LEAST_BLOCK", 100)
    assert_same(op(x), expected)


@pytest.mark.parametrize("seed", range(1000, 1000 + EXAMPLES // 2))
def test_as_a_job(client, device, case):
    rng, x, extras, steps, geometry = case
    description = as_job(x, extras, steps, geometry, device=device, block=rng.choice([4, 8, 16], 3).tolist())
    expected = hc.apply(x, steps, device="cpu", extra_inputs=extras, **geometry)
    if rng.random() < 0.5:
        description["input"]["select"] = {1: "2:8", 2: "3:"}
        expected = np.asarray(hc.open(description))
    hc.run(description, client)
    assert_same(read("out.zarr"), expected)
    assert hc.verify(description, all=True).problems == []
