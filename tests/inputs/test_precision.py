"""Each array is unpacked at the precision that it needs, as the input and as an extra one."""

import numpy as np
import pytest

import haloconv as hc
from tests.helpers import job, make_zarr, read

pytestmark = pytest.mark.usefixtures("folder")


def result(client, steps, source, path, **extra_inputs):
    hc.run(job(steps, source, {"path": path}) | {"extra_inputs": extra_inputs}, client)
    return read(path)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_flags_in_fits_beside_a_float32_image_are_the_stored_integers(client, dtype):
    fits = pytest.importorskip("astropy.io.fits")
    flags = np.array([[0, 1, 2, 64, 2 ** min(31, 8 * np.dtype(dtype).itemsize - 1) + 1]], dtype)
    fits.writeto("flags.fits", flags)
    make_zarr("in.zarr", np.zeros(flags.shape, "f4"))
    low_bits = result(client, [{"compute": "x + dq % 128"}], "in.zarr", "out.zarr", dq="flags.fits")
    assert low_bits.dtype == np.float32
    assert low_bits.tolist() == [[0, 1, 2, 64, 1]]


@pytest.mark.parametrize("dtype", ["int16", "float32", "int64"])
def test_a_large_offset_costs_no_digits(client, dtype):
    stored = np.random.default_rng(0).integers(-100, 100, (6, 8)).astype(dtype)
    make_zarr("packed.zarr", stored, attributes={"scale_factor": 0.5, "add_offset": 1e9})
    make_zarr("zero.zarr", np.zeros(stored.shape, "f4"))
    as_input = result(client, [], "packed.zarr", "a.zarr")
    np.testing.assert_array_equal(as_input, stored.astype("f8") * 0.5 + 1e9)
    as_extra = result(client, [{"compute": "x + (p - 1e9)"}], "zero.zarr", "b.zarr", p="packed.zarr")
    np.testing.assert_array_equal(as_extra, stored * 0.5)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_same_data_gives_the_same_values_as_an_extra_input(device, dtype, is_packed):
    rng = np.random.default_rng(1)
    values = rng.uniform(1, 2e9 if np.dtype(dtype).itemsize >= 4 else 250, (9, 11))
    attributes = {"scale_factor": 0.25, "add_offset": -3e7} if is_packed else {}
    stored = make_zarr("data.zarr", values.astype(dtype), attributes=attributes)
    weights = {"weights": rng.normal(size=(3, 2)), "method": "direct"}
    as_input = np.asarray(hc.apply(stored, [{"convolve": weights}], device=device))
    steps = [{"convolve": weights, "of": "data"}]
    as_extra = hc.apply(np.zeros(stored.shape, "f4"), steps, extra_inputs={"data": stored}, device=device)
    assert as_extra.dtype == as_input.dtype
    np.testing.assert_array_equal(as_extra, as_input)
