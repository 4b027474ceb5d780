"""Holes, complex fill values and extreme ranges."""

import numpy as np
import pytest
import zarr

import haloconv as hc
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


@pytest.mark.parametrize(
    ("everywhere", "once", "options", "warning"),
    [
        (1, 1e9, {}, "value of 1e+09, where 1 is typical"),
        (1e34, 1e34, {}, "can overflow"),
        (1, 1e4, {}, None),
        (1, np.inf, {}, None),
        (1, 1e9, {"method": "direct"}, None),
        (1, 1e9, {"nodata": 1e9}, None),
        (1, 1e9, {"dtype": "float64"}, None),
    ],
)
def test_the_report_warns_of_a_range_that_an_fft_cannot_hold(client, device, rng, everywhere, once, options, warning):
    x = np.full((128, 128), everywhere, np.float32)
    x[70, 70] = once
    make_zarr("in.zarr", x, (64, 64))
    steps = convolution(rng.random((21, 21)), method=options.get("method", "fft"))
    source = {"path": "in.zarr", "nodata": options.get("nodata")}
    report = hc.run(job(steps, source, {"dtype": options.get("dtype")}, block=64, device=device), client)
    assert len(report.to_dict()["warnings"]) == bool(warning)
    if warning:
        assert warning in str(report)
        assert "method: direct, or output.dtype: float64" in str(report)


@pytest.mark.parametrize("method", ["patch_fft", "fft"])
def test_an_fft_holds_the_largest_values_that_the_manual_allows(device, rng, method):
    x, weights = (1e29 * rng.uniform(0.9, 1, (700, 900))).astype(np.float32), rng.random((21, 21))
    weights /= weights.sum()
    assert_close(hc.convolve(x, weights, method=method, device=device), reference.convolve(x, weights))


def test_weights_in_files_are_read_again_for_each_call(rng):
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(rng.random((2, 9)), dims=["c", "x"])
    for _ in range(2):
        np.save("a.npy", weights := rng.random(3))
        result = hc.apply(x, {"convolve": {"weights": {"channels": ["a.npy", "a.npy"]}}}, device="cpu")
        assert_close(result, reference.convolve(x.values, weights))
