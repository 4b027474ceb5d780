"""Jobs of several passes and sinks: how often they read their input, and which blocks they leave out."""

import collections
import contextlib
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import zarr

import haloconv as hc
from haloconv.publishing.ranges import Ranges
from haloconv.running.parts import Part
from tests.helpers import interrupt, job, make_zarr, read
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")

SMOOTH = {"gaussian": {"sigma": 1}, "name": "smooth"}
SKEWED = {"path": "in.zarr", "voxel_size": ["0.3um", "0.1um", "0.1um"], "skew": {"angle": "30deg", "along": "x"}}


def background(factor, sigma):
    return [
        {"bin": {"factor": factor}},
        {"gaussian": {"sigma": sigma}},
        {"resample": {"like": "input"}},
        {"compute": "input - x"},
    ]


def to(outputs, steps, source="in.zarr", **run):
    return job(steps, source, **run) | {"output": outputs}


def smoothed(x):
    return scipy.ndimage.gaussian_filter(x.astype(np.float64), 1).astype(np.float32)


def binned(x, factor):
    return x.reshape(len(x) // factor, factor, -1, factor).mean((1, 3))


def _start_counting():
    """On a worker: count the voxels that blocks read of each source, by its name."""
    from haloconv.running.block_reader import BlockReader

    load_source = BlockReader.load_source

    def counted(reader, planned, needed, *arguments):
        counted.reads.append((os.path.basename(planned.array_pass.source.array.name), needed.size))
        return load_source(reader, planned, needed, *arguments)

    counted.original, counted.reads = load_source, []
    BlockReader.load_source = counted


def _stop_counting():
    from haloconv.running.block_reader import BlockReader

    reads = BlockReader.load_source.reads
    BlockReader.load_source = BlockReader.load_source.original
    return reads


@contextlib.contextmanager
def voxels_read(client):
    """Gives a counter that afterwards holds the voxels that the workers read of each source, with the halos."""
    counts = collections.Counter()
    client.run(_start_counting)
    try:
        yield counts
    finally:
        for reads in client.run(_stop_counting).values():
            for name, voxels in reads:
                counts[name] += voxels


@pytest.fixture
def x(rng):
    make_zarr("in.zarr", values := rng.random((96, 128), np.float32), (16, 16), dimension_names=list("yx"))
    return values


def test_outputs_on_several_grids_come_from_one_reading(client, device, x):
    steps = [SMOOTH, {"bin": {"factor": 4}, "name": "small"}, {"compute": "input - smooth"}]
    outputs = [
        {"path": "small.zarr", "of": "small", "chunks": 4},
        {"path": "smooth.ome.zarr", "of": "smooth", "chunks": 16, "pyramid": 2},
        {"path": "detail.zarr"},
    ]
    description = to(outputs, steps, device=device, block=32)
    with voxels_read(client) as counts:
        plan = hc.run(description, client).to_dict()["plan"]
    assert counts == {"in.zarr": (96 + 2 * 8) * (128 + 3 * 8)}
    (only,) = plan["passes"]
    assert sorted(only["makes"]) == ["detail.zarr", "level 1 of smooth.ome.zarr", "small.zarr", "smooth.ome.zarr"]
    assert [output["shape"] for output in plan["outputs"]] == [[24, 32], [96, 128], [96, 128]]
    assert_close(read("small.zarr"), binned(smoothed(x), 4))
    assert_close(read("smooth.ome.zarr/1"), binned(smoothed(x), 2))
    np.testing.assert_allclose(read("detail.zarr"), x - smoothed(x), atol=1e-6)


def test_a_lost_output_gets_the_same_bytes_again(client, rng):
    """The maximum widens the smoothed region. The Gaussian then takes another method, which rounds differently."""
    make_zarr("in.zarr", rng.integers(0, 999, (64, 96, 96), np.uint16), (32,) * 3, dimension_names=list("zyx"))
    steps = [SMOOTH, {"bin": {"factor": 2}, "name": "small"}, {"maximum": {"size": [1, 17, 17]}}]
    outputs = [{"path": "a.zarr", "of": "smooth"}, {"path": "b.zarr", "of": "small", "chunks": [32, 16, 16]}]
    description = to([*outputs, {"path": "c.zarr", "chunks": 16}], steps, block=[64, 32, 32])
    hc.run(description, client)
    first = read("b.zarr")
    shutil.rmtree("b.zarr")
    interrupt(client, description, 2)
    lost = list(Path(".a.zarr.haloconv").glob("*/c/*/*/*"))
    assert len(lost) == 2
    lost[0].unlink()
    assert hc.run(description, client).to_dict()["blocks_computed"] == 8
    np.testing.assert_array_equal(read("b.zarr"), first)


@pytest.mark.parametrize("mask_name", ["mask", "computed"])
@pytest.mark.parametrize(("keys", "outside"), [({}, 0), ({"dtype": "int16", "nodata": -7}, -7)])
def test_no_chunk_outside_the_mask_is_read(client, device, x, mask_name, keys, outside):
    """The chunks that only objects outside the mask need are damaged, so that reading one would stop the job."""
    mask = np.zeros(x.shape, np.uint8)
    mask[20:40, 36:44] = mask[50, 70] = 1
    make_zarr("mask.zarr", mask, (32, 32), dimension_names=list("yx"))
    for chunk in Path("in.zarr/c").glob("*/[067]"):
        chunk.write_bytes(b"damaged")
    steps = [{"compute": "mask > 0", "name": "computed"}] * (mask_name == "computed")
    steps += [{"compute": "input * 1000 // 1"}, {"maximum": {"size": 3}}]
    description = job(steps, output={"where": mask_name, **keys}, device=device, block=64)
    report = hc.run(description | {"extra_inputs": {"mask": "mask.zarr"}}, client).to_dict()
    assert report["blocks_skipped"] == 2
    expected = np.where(mask, scipy.ndimage.maximum_filter(x * 1000 // 1, 3), outside)
    np.testing.assert_array_equal(read("out.zarr"), expected)


def test_a_coarse_mask_that_ends_short_of_the_input_skips_blocks(client, device, rng):
    make_zarr("in.zarr", x := rng.integers(0, 3, (64, 64), np.uint16), (16, 64), dimension_names=list("yx"))
    mask = np.zeros((6, 6), np.uint8)
    mask[0, 3:] = 1
    make_zarr("mask.zarr", mask, dimension_names=list("yx"))
    source = {"path": "in.zarr", "voxel_size": "1um"}
    description = job([{"minimum": {"size": 2}}], source, output={"where": "mask"}, device=device, block=[16, 64])
    description["extra_inputs"] = {"mask": {"path": "mask.zarr", "voxel_size": "10um"}}
    assert hc.run(description, client).to_dict()["blocks_skipped"] == 3
    inside = np.pad(np.kron(mask, np.ones((10, 10))), (0, 4))
    np.testing.assert_array_equal(read("out.zarr"), np.where(inside, scipy.ndimage.minimum_filter(x, 2), 0))
    assert hc.verify(description).ok
    with pytest.raises(hc.JobError, match="not a path"):
        hc.plan(job([], output={"where": "masks/tissue.tif"}))


@pytest.mark.parametrize("grid", ["sample", "coverslip"])
def test_blocks_that_no_plane_covers_are_skipped(client, device, rng, grid):
    make_zarr("in.zarr", rng.integers(1, 999, (40, 4, 72), np.uint16), (8, 4, 8), dimension_names=list("zyx"))
    reports = {}
    for block, chunks in ((16, 4), (200, [40, 4, 200])):
        output = {"path": f"{block}.ome.zarr", "dtype": "uint16", "chunks": chunks, "pyramid": 2}
        reports[block] = hc.run(to(output, [{"deskew": {"to": grid}}], SKEWED, device=device, block=block), client)
    small, whole = (report.to_dict() for report in reports.values())
    assert small["blocks_skipped"] > 0 == whole["blocks_skipped"]
    assert small["nan_filled"] == whole["nan_filled"] > 0
    for level in "01":
        np.testing.assert_array_equal(read(f"16.ome.zarr/{level}"), read(f"200.ome.zarr/{level}"))


def assert_background_removed(x):
    small = scipy.ndimage.gaussian_filter(binned(x.astype(np.float64), 8), 4)
    expected = x - scipy.ndimage.zoom(small, 8, order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(read("out.zarr"), expected, atol=1e-6)


def test_a_wide_background_takes_two_readings(client, device, x):
    description = job(background(8, 4), device=device, block=32)
    with voxels_read(client) as counts:
        report = hc.run(description, client)
    assert counts["in.zarr"] == 2 * x.size
    assert report.to_dict()["plan"]["readings"] == 2
    assert report.counts == (report.to_dict()["plan"]["blocks"],) * 2
    assert_background_removed(x)


def test_the_background_of_a_whole_brain_fits_in_16_gigabytes():
    zarr.create_array("in.zarr", shape=(2000, 8000, 10000), chunks=(128,) * 3, dtype="u2", dimension_names=list("zyx"))
    source = {"path": "in.zarr", "voxel_size": ["4um", "1.8um", "1.8um"]}
    plan = hc.plan(job(background([16, 32, 32], "500um"), source, memory="16GB", workers=1))
    found = plan.to_dict()
    assert found["readings"] <= 2.3
    assert found["host_bytes"] <= 16e9
    assert ["input" in entry["reads"] for entry in found["passes"]] == [True, False, True]
    assert found["hidden_bytes"] == 2 * 4 * math.prod(found["passes"][1]["shape"])
    assert "the input is read 2.00 times" in str(plan)


def test_map_overlap_is_refused_for_another_grid_or_several_outputs(x):
    for description in (job([{"bin": {"factor": 2}}]), to(["a.zarr", "b.zarr"], [SMOOTH])):
        description["run"]["halos"] = "overlap"
        with pytest.raises(hc.JobError, match=r"^run\.halos: .* Leave halos out"):
            hc.plan(description)


def test_a_part_helps_with_the_share_of_one_that_has_ended(client, x):
    """The two parts that are left must not wait for each other."""
    description = job(background(8, 4), block=32)
    assert hc.run(description, client, part="1/3").state == "part finished"
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda part: hc.run(description, client, part=part), ("2/3", "3/3")))
    assert any(report.state == "finished" for report in reports)
    assert_background_removed(x)


def test_parts_share_blocks_with_gaps_evenly():
    blocks = Ranges([(2, 5), (9, 10), (20, 27)])
    shares = [list(Part(position, 3).of(blocks)) for position in range(3)]
    assert shares == [[2, 3, 4], [9, 20, 21, 22], [23, 24, 25, 26]]
