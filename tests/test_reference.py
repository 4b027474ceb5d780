"""The comparison that the other tests rely on."""

import numpy as np
import pytest

from tests.reference import assert_close


def test_a_seam_is_seen_although_the_norm_of_the_error_is_small():
    expected = np.ones((1000, 1000))
    actual = expected.astype(np.float32)
    actual[500, :3] *= 1.005
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)
    with pytest.raises(AssertionError, match=r"at \[500 +0\]"):
        assert_close(actual, expected)
