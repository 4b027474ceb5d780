"""`verify` on results that are tiny beside a peak."""

import numpy as np
import pytest
import zarr

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests.helpers import convolution, job, make_zarr

pytestmark = pytest.mark.usefixtures("folder")


def bell(reach, variance):
    y, x = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    return np.exp(-(x * x + 2 * y * y + x * y / 2) / 2 / variance)


@pytest.mark.parametrize("after", [[], [{"compute": "sqrt(x)"}], [{"gaussian": {"sigma": 1}}]])
@pytest.mark.parametrize(
    ("method", "values"),
    [("direct", np.pad(np.ones((1, 1), "f4"), 40)), ("direct", bell(40, 6).astype("f4")), ("fft", bell(40, 6))],
)
def test_long_tails_pass_and_a_wrong_one_fails(client, method, values, after):
    make_zarr("in.zarr", values)
    description = job(convolution(bell(20, 6), method=method) + after)
    hc.run(description, client)
    assert verify_job(hc.Job.load(description), None).problems == []
    zarr.open_array("out.zarr")[40, 49] *= 1.1
    assert "[40, 49] is" in verify_job(hc.Job.load(description), None).problems[0]
