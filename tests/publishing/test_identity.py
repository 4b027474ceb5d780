"""An output is continued, or taken as finished, only on evidence that it is the same job on the same data."""

import json
import os
import shutil
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import haloconv as hc
from haloconv.array_io.sampling import spread
from haloconv.inspecting.status import read_status
from tests import reference
from tests.helpers import convolution, job, make_zarr, read, run, snapshot, wait_until_idle
from tests.reference import assert_close

WEIGHTS = np.array([[1.0, 2, 4], [3, 5, 7]])
STEPS = convolution(WEIGHTS)
SMALL_CHUNKS = {"chunks": 4}


@pytest.fixture(autouse=True)
def x(folder, rng):
    """An input with more chunks than the fingerprint samples."""
    make_zarr("in.zarr", values := rng.random((36, 32)) + 1, (4, 4), compressors=None)
    return values


def half(client, source="in.zarr"):
    return hc.run(job(STEPS, source, block=(18, 16)), client, part="1/2")


def assert_refused(source, words, output=None):
    before = snapshot("out.zarr")
    with pytest.raises(hc.JobError, match=words):
        hc.plan(job(STEPS, source, output))
    assert snapshot("out.zarr") == before


def corrected_voxel_size(x):
    yield {"path": "in.zarr", "voxel_size": "1mas"}
    yield {"path": "in.zarr", "voxel_size": "2mas"}


def corrected_coordinate(x):
    xr.Dataset({"v": (("y", "x"), x)}, {"y": np.arange(36.0)}).to_zarr("map.zarr", consolidated=False)
    yield "map.zarr/v"
    zarr.open_array("map.zarr/y")[...] += 5
    yield "map.zarr/v"


def corrected_curvilinear_coordinate(x):
    xr.Dataset({"v": (("y", "x"), x)}, {"lat": (("y", "x"), x)}).to_zarr("map.zarr", consolidated=False)
    yield "map.zarr/v"
    zarr.open_array("map.zarr/lat")[3, 4] = 9
    yield "map.zarr/v"


def corrected_world_file(x):
    tifffile.imwrite("map.tif", x)
    for east in (5000, 6000):
        Path("map.tfw").write_text(f"30\n0\n0\n-30\n{east}\n9000\n")
        yield "map.tif"


def corrected_attribute(key, before, after):
    def correct(x):
        for value in (before, after):
            zarr.open_array("in.zarr").attrs[key] = value
            yield "in.zarr"

    return correct


@pytest.mark.parametrize(
    ("correct", "words"),
    [
        (corrected_voxel_size, "voxel sizes"),
        (corrected_coordinate, "coordinates"),
        (corrected_curvilinear_coordinate, "coordinates"),
        (corrected_world_file, "coordinates"),
        (corrected_attribute("fits_header", {"CRVAL1": 10.0}, {"CRVAL1": 11.0}), "coordinates"),
        (corrected_attribute("units", "K", "degC"), "units"),
        (corrected_attribute("scale_factor", 2.0, 3.0), "packing"),
    ],
)
def test_corrected_metadata_makes_another_job(client, x, correct, words):
    sources = correct(x)
    run(client, STEPS, source := next(sources))
    assert hc.plan(job(STEPS, source)).to_dict()["action"] == "nothing"
    assert_refused(next(sources), f"differs in .*{words}")


def test_a_corrected_copy_of_planes_is_another_input_though_the_old_one_is_gone(client, rng):
    os.mkdir("planes")
    for number in range(20):
        tifffile.imwrite(f"planes/z{number:02}.tif", rng.random((6, 7), np.float32))
    run(client, STEPS, "planes")
    os.rename("planes", "moved")
    assert hc.plan(job(STEPS, "moved")).to_dict()["action"] == "nothing"
    shutil.copytree("moved", "corrected", copy_function=shutil.copy)
    shutil.rmtree("moved")
    unsampled = min(set(range(20)) - set(spread(20, 8)))
    tifffile.imwrite(f"corrected/z{unsampled:02}.tif", rng.random((6, 7), np.float32))
    assert_refused("corrected", "its input, which was .*planes .*set input.assume_unchanged")


def stop_on_a_bad_chunk(client, source):
    with pytest.raises(hc.RunError):
        run(client, STEPS, source, SMALL_CHUNKS, block=8, halos="read")
    wait_until_idle(client)
    assert read_status("out.zarr").to_dict()["blocks_done"] > 0


def test_a_corrected_dask_array_does_not_continue_the_run_that_stopped(client, x):
    def fail_once(block, block_id):
        if block_id == (8, 6):
            raise ValueError("a bad chunk")
        return block

    stop_on_a_bad_chunk(client, da.from_array(x, 4).map_blocks(fail_once, meta=x))
    assert_refused(da.from_array(x + 1, 4), "another job, which differs in its input.", SMALL_CHUNKS)


@pytest.mark.parametrize("path", ["in.zarr", "other.zarr"])
def test_no_block_of_a_run_that_stopped_is_kept_for_another_sample(client, x, path):
    os.truncate("in.zarr/c/8/7", 9)
    stop_on_a_bad_chunk(client, "in.zarr")
    shutil.rmtree("in.zarr")
    make_zarr(path, x + 1, (4, 4), compressors=None)
    if path == "other.zarr":
        assert_refused(path, "another job, which differs in its input.", SMALL_CHUNKS)
    else:
        assert run(client, STEPS, output=SMALL_CHUNKS)["blocks_earlier"] == 0
        assert_close(read("out.zarr"), reference.convolve(x + 1, WEIGHTS))


@pytest.fixture
def url(x, web, monkeypatch):
    """An input on a web server, of whose four chunks the sample has two."""
    monkeypatch.setattr("haloconv.array_io.zarr.array._SAMPLED_OBJECTS", 2)
    make_zarr("web.zarr", x, (18, 16))
    return f"{web.url}/web.zarr"


def test_a_web_input_is_checked_by_the_dates_of_its_objects(client, x, url):
    half(client, url)
    assert run(client, STEPS, url)["blocks_earlier"] > 0
    assert_close(read("out.zarr"), reference.convolve(x, WEIGHTS))
    assert hc.plan(job(STEPS, url)).to_dict()["action"] == "nothing"
    os.utime("web.zarr/c/0/1", (1, 1))
    assert_refused(url, "part of which has been written since")


def test_an_input_without_a_listing_matches_only_if_the_job_says_that_it_is_unchanged(client, x, url, monkeypatch):
    monkeypatch.setattr("haloconv.inputs.inventory._MOST_PROBED", 3)
    promised = {"path": url, "assume_unchanged": True}
    half(client, promised)
    assert_refused(url, "can't be listed.*set input.assume_unchanged")
    assert run(client, STEPS, promised)["blocks_earlier"] > 0
    assert_close(read("out.zarr"), reference.convolve(x, WEIGHTS))
    assert_refused(url, "can't be listed.*set input.assume_unchanged")


def test_a_run_without_a_listing_finishes_and_is_done_again_by_overwrite(client, url, monkeypatch):
    monkeypatch.setattr("haloconv.inputs.inventory._MOST_PROBED", 3)
    for _ in range(2):
        report = run(client, STEPS, url, {"overwrite": True})
        assert (report["state"], report["blocks_earlier"]) == ("finished", 0)
        assert not os.path.exists("out.zarr/.haloconv")


def test_a_frame_that_arrives_during_a_run_is_no_change(x):
    from haloconv.design.design import design_job

    for name in "ac":
        np.save(f"{name}.npy", x)
    identity = design_job(hc.Job.load(job(STEPS, "*.npy", {"path": "out/{name}.zarr"}))).with_input_listed().identity
    Path("b.npy").write_bytes(b"half written")
    assert not identity.input_changes()
    np.save("c.npy", x + 1)
    assert identity.input_changes()


def test_a_fingerprint_is_described_and_stays_small(client, rng):
    run(client, [{"gaussian": {"sigma": "2um"}}] * 30, {"path": "in.zarr", "voxel_size": "4um"})
    fingerprint = read_status("out.zarr").to_dict()["provenance"]["fingerprint"]
    assert fingerprint["release"] == hc.__version__
    assert fingerprint["axes"] == [[{"kind": "space", "voxel_size": [4, "um"]}] * 2]
    assert list(fingerprint["steps"]) == ["sha256"]
    assert len(json.dumps(fingerprint)) < 2000


DEEP = "[" * 100_000 + "]" * 100_000
WRONG_VALUES = [None, "x", -1, 0.5, [[0.5, 2]], {"a": []}, float("inf")]


def damaged(document, keys):
    """The document as text, with each of these keys wrong in each way, or missing."""
    yield DEEP
    for key in keys:
        yield json.dumps({name: value for name, value in document.items() if name != key})
        yield from (json.dumps(document | {key: value}) for value in WRONG_VALUES)


def test_a_damaged_claim_is_refused(client):
    half(client)
    path = Path("out.zarr/.haloconv/claim-0.json")
    keys = ["version", "generation", "token", "fingerprint", "grids", "blocks", "ready", "input", "earlier"]
    assert_each_is_refused(path, damaged(json.loads(path.read_text()), keys))


def test_a_damaged_provenance_is_refused(client):
    run(client, STEPS)
    root = json.loads(Path("out.zarr/zarr.json").read_text())
    keys = ["version", "fingerprint", "input", "block", "clipped"]
    texts = damaged(root["attributes"]["haloconv"], keys)
    template = json.dumps(root | {"attributes": {"haloconv": "HERE"}})
    assert_each_is_refused(Path("out.zarr/zarr.json"), (template.replace('"HERE"', text) for text in texts))


def assert_each_is_refused(path, texts):
    from haloconv.design.design import design_job
    from haloconv.planning.planner import look

    design = design_job(hc.Job.load(job(STEPS))).with_input_listed()
    for text in texts:
        path.write_text(text)
        with pytest.raises(hc.JobError):
            look(design)


def test_the_blocks_of_a_damaged_record_are_done_again(client):
    half(client)
    (path,) = Path("out.zarr/.haloconv").glob("run-*")
    for text in damaged(json.loads(path.read_text()), ["token", "done", "clipped", "active"]):
        path.write_text(text)
        assert read_status("out.zarr").to_dict()["blocks_done"] == 0


def test_parts_refuse_an_input_that_they_cannot_check(client, url, monkeypatch):
    monkeypatch.setattr("haloconv.inputs.inventory._MOST_PROBED", 3)
    with pytest.raises(hc.JobError, match="Run the job whole, or set input.assume_unchanged"):
        half(client, url)
    assert not os.path.exists("out.zarr")


def test_code_that_cannot_be_seen_is_never_finished(client):
    Path("chooser.py").write_text(
        "import importlib\n\ndef f(x):\n    return importlib.import_module('num' + 'py').abs(x)\n"
    )
    steps = [{"function": {"call": "chooser:f", "halo": 0}}]
    assert run(client, steps)["state"] == "finished"
    with pytest.raises(hc.JobError, match="could go unnoticed, since .*chooses what code to load"):
        run(client, steps)
