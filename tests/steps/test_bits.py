"""`bits` picks bits out of flags without passing them through floats."""

import numpy as np
import pytest
from astropy.io import fits

import haloconv as hc
from tests.helpers import write


@pytest.mark.parametrize("dtype", ["u1", "i2", ">u4", "i8", "u8"])
def test_it_equals_pythons_and(device, rng, dtype):
    limits = np.iinfo(dtype)
    flags = rng.integers(limits.min, limits.max, 200, np.dtype(dtype).newbyteorder("="), endpoint=True).astype(dtype)
    for text in ("5", "1 << 63 | 1 << 31 | 1", "~4"):
        expected = [int(flag) & eval(text) & (2**limits.bits - 1) for flag in flags]
        assert hc.apply(flags, {"compute": f"bits(x, {text})"}, device=device).tolist() == expected
    masked = hc.apply(
        np.ones(200), {"compute": "where(bits(dq, 1) & ~bits(dq, 2), nan, x)"}, extra_inputs={"dq": flags}
    )
    np.testing.assert_array_equal(np.isnan(masked), flags & 3 == 1)


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8"])
def test_the_unsigned_flags_of_a_fits_file(folder, client, rng, dtype):
    flags = rng.integers(0, np.iinfo(dtype).max, (9, 8), dtype)
    mask = 1 << np.iinfo(dtype).bits - 1 | 1
    fits.writeto("in.fits", flags)
    write(client, [{"compute": f"bits(x, {mask})"}], "in.fits", "out.fits")
    assert fits.getdata("out.fits").tolist() == (flags & mask).tolist()


def test_floats_must_be_whole_and_holes_stay(device):
    result = hc.apply(np.array([6, np.nan, 3], "f4"), {"compute": "bits(x, 2 | 4)"}, device=device)
    np.testing.assert_array_equal(result, [6, np.nan, 2])
    with pytest.raises(hc.JobError, match="whole numbers"):
        hc.apply(np.array([1.5]), {"compute": "bits(x, 1)"}, device=device)


@pytest.mark.parametrize("text", ["bits(x)", "bits(x + 1, 2)", "bits(x, x)", "bits(x, 1.5)", "bits(x, 1 << 64)"])
def test_a_faulty_call_is_refused(text):
    with pytest.raises(hc.JobError, match=r"as in bits\(dq, 5\)"):
        hc.apply(np.ones(3, "u1"), {"compute": text})
