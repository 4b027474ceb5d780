"""Holes, complex fill values and extreme ranges."""

import numpy as np
import pytest
import scipy.ndimage
import zarr

import haloconv as hc
from haloconv.design.design import design_job
from haloconv.design.fft_fault import fft_corrections
from haloconv.inspecting.verify import verify_job
from tests import reference
from tests.helpers import convolution, job, make_zarr, read, run
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(("dtype", "hole"), [("uint16", 65535), ("float32", np.nan)])
def test_a_pyramid_leaves_holes_out_of_its_means(client, device, rng, dtype, hole):
    x = rng.integers(90, 110, (16, 12), np.uint16)
    x[rng.random(x.shape) < 0.3] = x[:4, :4] = 65535
    make_zarr("in.zarr", x, (8, 8))
    output = {"pyramid": 2, "dtype": dtype}
    description = job(convolution([1], nan="preserve"), {"path": "in.zarr", "nodata": 65535}, output, device=device)
    hc.run(description, client)
    means = np.ma.masked_equal(x, 65535).reshape(8, 2, 6, 2).mean((1, 3))
    np.testing.assert_allclose(read("out.zarr/1"), means.filled(hole), atol=0.5 if dtype == "uint16" else 1e-4)
    assert verify_job(hc.Job.load(description), None).ok


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("fill", [1 + 2j, 3, complex(np.nan, np.nan)])
def test_complex_input_with_a_fill_value(client, device, rng, zarr_format, fill):
    x, weights = (rng.random((16, 16)) + 1j * rng.random((16, 16))).astype(np.complex64), rng.random((2, 3))
    x[:8, 8:] = fill
    make_zarr("in.zarr", x, (8, 8), fill_value=fill, zarr_format=zarr_format)
    run(client, convolution(weights), block=8, device=device)
    assert_close(read("out.zarr"), reference.convolve(x, weights))
    if fill == fill:
        assert zarr.open_array("out.zarr").fill_value == fill


@pytest.mark.parametrize("huge", [1e9, -3.4e38])
def test_a_huge_value_spoils_nothing_around_it_and_verify_would_notice(client, device, rng, huge):
    x, weights = rng.uniform(1, 2, (128, 128)).astype(np.float32), rng.random((21, 21)) / 441
    x[70, 70] = huge
    make_zarr("in.zarr", x, (64, 64))
    steps = [{"compute": "x / 2"}, {"convolve": {"weights": weights.tolist(), "method": "fft"}}, {"compute": "2 * x"}]
    description = job(steps, block=64, device=device)
    assert not hc.run(description, client).to_dict()["warnings"]
    np.testing.assert_allclose(read("out.zarr"), scipy.ndimage.convolve(x.astype(float), weights), 1e-3)
    assert verify_job(hc.Job.load(description), None).ok
    zarr.open_array("out.zarr")[90, 90] *= 1.1
    assert "[90, 90]" in verify_job(hc.Job.load(description), None).problems[0]


@pytest.mark.parametrize("method", ["patch_fft", "fft"])
def test_values_whose_sum_would_overflow(device, rng, method):
    x, weights = (1e37 * rng.uniform(0.9, 1, (200, 300))).astype(np.float32), rng.random((21, 21))
    weights /= weights.sum()
    assert_close(hc.convolve(x, weights, method=method, device=device), reference.convolve(x, weights))


@pytest.mark.parametrize(
    ("dtype", "steps", "is_affected"),
    [
        ("f4", [{"convolve": {"weights": {"disk": 5}}}], True),
        ("f4", [{"convolve": {"weights": {"disk": 5}, "nan": "preserve"}}], True),
        ("f4", [{"convolve": {"weights": {"disk": 5}, "method": "direct"}}], False),
        ("f4", [{"gaussian": {"sigma": 2}}], False),
        ("u2", [{"convolve": {"weights": {"disk": 5}}}], False),
        ("u2", [{"convolve": {"weights": {"disk": 5}}}, {"compute": "sqrt(x)"}], True),
        ("u2", [{"compute": "1 / x"}, {"convolve": {"weights": {"disk": 5}}}], True),
    ],
)
def test_which_jobs_of_earlier_releases_an_fft_could_spoil(dtype, steps, is_affected):
    make_zarr("in.zarr", np.ones((40, 40), dtype), (40, 40))
    assert bool(fft_corrections(design_job(hc.Job.load(job(steps))).passes)) == is_affected


def test_weights_in_files_are_read_again_for_each_call(rng):
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(rng.random((2, 9)), dims=["c", "x"])
    for _ in range(2):
        np.save("a.npy", weights := rng.random(3))
        result = hc.apply(x, {"convolve": {"weights": {"channels": ["a.npy", "a.npy"]}}}, device="cpu")
        assert_close(result, reference.convolve(x.values, weights))
