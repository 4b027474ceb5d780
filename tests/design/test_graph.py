"""The order of passes follows from what they read, and a plan leaves them as they are."""

import dataclasses

import pytest
import zarr

import haloconv as hc
from haloconv.design.design import design_job
from haloconv.design.graph import FromJob, FromPass, PassGraph
from haloconv.inputs.model.image import View
from haloconv.planning.fusing import chains
from tests.helpers import job

pytestmark = pytest.mark.usefixtures("folder")


def pyramid_job(levels):
    zarr.create_array("in.zarr", shape=(64, 96), chunks=(8, 8), dtype="f4", overwrite=True)
    return job([{"gaussian": {"sigma": 1}}], output={"pyramid": levels}, block=32)


def passes_of(levels):
    return design_job(hc.Job.load(pyramid_job(levels))).passes


def test_passes_are_numbered_stage_by_stage():
    graph = PassGraph([passes_of(2), passes_of(3)])
    assert graph.stages == [[0, 1], [2, 3], [4]]
    assert graph.origins == [(FromJob(0),), (FromJob(1),), (FromPass(0),), (FromPass(1),), (FromPass(3),)]
    assert chains(graph) == [[0, 2], [1, 3, 4]]


def test_a_pass_with_a_halo_follows_its_source_and_is_not_fused():
    smoothing, binning = passes_of(2)
    again = dataclasses.replace(passes_of(1)[0], source=View(smoothing.sink.array))
    graph = PassGraph([(smoothing, again, binning)])
    assert graph.stages == [[0], [1, 2]]
    assert chains(graph) == [[0, 2], [1]]


def test_a_plan_keeps_the_passes_of_its_design():
    plan = hc.plan(pyramid_job(3))
    assert all(sizing.array_pass is own for sizing, own in zip(plan.sizings, plan.design.passes, strict=True))
    assert [fused.index for fused in plan.sizings[0].planned.fused] == [1, 2]
