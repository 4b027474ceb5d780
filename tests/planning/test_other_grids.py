"""Plans for jobs that change the grid or have several outputs, on volumes that exist only as metadata."""

import numpy as np
import pytest
import zarr

import haloconv as hc
from tests.helpers import job

pytestmark = pytest.mark.usefixtures("folder")

SKEWED = {"path": "in.zarr", "voxel_size": ["0.3um", "108nm", "108nm"], "skew": {"angle": "32.45deg", "along": "x"}}
SMOOTH = {"gaussian": {"sigma": 2}, "name": "first"}
PROJECTION = {"reduce": {"statistic": "max", "axes": ["z"]}}
BOTH = [{"path": "first.zarr", "of": "first"}, "last.zarr"]


def planned(shape, chunk, steps, source="in.zarr", outputs="out.zarr", **run):
    zarr.create_array(
        "in.zarr", shape=shape, chunks=(chunk,) * 3, dtype="u2", dimension_names=list("zyx"), overwrite=True
    )
    return hc.plan(job(steps, source, **{"memory": "8GB", "workers": 1, "threads": 2, **run}) | {"output": outputs})


@pytest.mark.parametrize(
    "second", [{"bin": {"factor": 3}}, {"bin": {"factor": 64}}, PROJECTION, {"reduce": {"statistic": "std"}}]
)
def test_a_second_output_takes_no_second_reading(second):
    found = planned((2000, 4000, 5000), 128, [SMOOTH, second], outputs=BOTH).to_dict()
    assert ["input" in entry["reads"] for entry in found["passes"]].count(True) == 1


@pytest.mark.parametrize("grid", ["sample", "coverslip"])
def test_no_block_of_a_deskew_costs_more_than_the_plan_s(grid):
    steps = [{"gaussian": {"sigma": 2}}, {"deskew": {"to": grid}, "name": "first"}, PROJECTION]
    sizings = planned((700, 64, 500), 64, steps, SKEWED, BOTH, block=64).sizings
    (leader,) = (own for own in sizings if own.planned.siblings)
    blocks = (leader.planned.member_blocks(leader.grid.region(number)) for number in range(leader.grid.size))
    peaks = [leader.planned.joint.estimate(leader.resources.device, own).peak for own in blocks]
    assert len(peaks) > 100
    assert max(peaks) <= leader.demand.peak <= 1.1 * max(peaks)


def test_a_deskew_adds_little_to_the_halos_of_a_deconvolution(as_if_on_an_h100):
    psf = {"values": np.ones((31, 31, 31)), "skewed": True}
    steps = [{"deconvolve": {"psf": psf, "iterations": 10}}, {"deskew": {"to": "coverslip"}}]
    run = {"device": "cuda", "memory": "64GB", "threads": 8}
    alone, deskewed = (planned((512, 2048, 2048), 128, own, SKEWED, **run).work for own in (steps[:1], steps))
    assert deskewed <= 1.3 * alone
