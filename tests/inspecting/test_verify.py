import os
from pathlib import Path

import numpy as np
import pytest
import zarr

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests.helpers import convolution, interrupt, job, make_zarr

pytestmark = pytest.mark.usefixtures("folder")


def verify(description, samples=None):
    return verify_job(hc.Job.load(description), samples).to_dict()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8"])
def test_a_right_output_passes(client, device, rng, dtype):
    x = rng.random((2, 60, 70), np.float32) * 20
    x[0, 5, 5], x[1, 40, 40] = np.nan, -1
    make_zarr("in.zarr", x, (1, 16, 16), dimension_names=list("cyx"))
    steps = [
        *convolution(rng.normal(size=(12, 11)), method="fft", mode="wrap"),
        {"gaussian": {"sigma": 1, "order": [0, 1], "mode": "constant", "cval": 3}},
    ]
    description = job(
        steps,
        {"path": "in.zarr", "nodata": -1, "select": {"y": "3:57"}},
        {"dtype": dtype, "pyramid": 3},
        block=32,
        device=device,
    )
    hc.run(description, client)
    assert verify(description)["problems"] == []


def test_a_dark_region_beside_a_bright_one_passes(client, rng):
    x = rng.random((900, 900), np.float32)
    x[450, 300] = 1e7
    make_zarr("in.zarr", x, (900, 900))
    hc.run(description := job(convolution(rng.random((31, 31)), method="fft")), client)
    assert verify(description, 20)["problems"] == []


@pytest.mark.parametrize(
    ("damage", "word"), [("missing", "missing"), ("cut", "damaged"), ("flipped", "damaged"), ("value", "wrong")]
)
@pytest.mark.parametrize("samples", [None, 2])
def test_a_bad_chunk_is_named(client, rng, damage, word, samples):
    make_zarr("in.zarr", rng.random((600, 600), np.float32), (100, 100))
    hc.run(description := job(convolution(rng.random((3, 3)))), client)
    chunk = Path("out.zarr/c/5/5")
    content = chunk.read_bytes()
    if damage == "missing":
        os.remove(chunk)
    elif damage == "value":
        zarr.open_array("out.zarr")[590, 590] *= 1.001
    else:
        chunk.write_bytes(
            content[:999] if damage == "cut" else content[:999] + bytes([content[999] ^ 1]) + content[1000:]
        )
    verdict = verify(description, samples)
    assert not verdict["ok"]
    assert f"c/5/5 is {word}" in verdict["problems"][0]


def test_an_unfinished_or_different_output_fails(client, rng):
    make_zarr("in.zarr", rng.random((64, 64)), (8, 8))
    interrupt(client, description := job(convolution([1, 2]), block=8))
    assert "unfinished" in verify(description)["problems"][0]
    hc.run(description, client)
    assert "another job" in verify(job(convolution([2, 1])))["problems"][0]


@pytest.mark.parametrize(
    "step",
    [
        {"compute": "sqrt(x) / (x + 1)"},
        {"structure_tensor": {"sigma": 1, "outer": 2}},
        {"frangi": {"sigmas": [1, 2], "gamma": 0.1}},
        {"match_template": {"template": [[1, 2, 7], [3, 0, 4]]}},
    ],
)
def test_a_slightly_wrong_result_of_a_step_that_is_not_linear_fails(client, rng, step):
    make_zarr("in.zarr", rng.random((90, 90), np.float32), (30, 30))
    hc.run(description := job([step]), client)
    assert verify(description)["ok"]
    zarr.open_array("out.zarr")[...] *= 1.02
    assert "is wrong" in verify(description)["problems"][0]
