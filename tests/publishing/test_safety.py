"""Nothing is lost, and nothing unfinished or stale passes for a result."""

import concurrent.futures
import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr

import haloconv as hc
from haloconv.inspecting.status import read_status
from haloconv.running.runner import execute
from tests import reference
from tests.conftest import HAS_GPU
from tests.helpers import IDENTITY, convolution, interrupt, job, make_zarr, read, run, snapshot
from tests.reference import assert_close

WEIGHTS = np.arange(12.0).reshape(3, 4)
STEPS = convolution(WEIGHTS)
OVERWRITE = {"overwrite": True}


@pytest.fixture(autouse=True)
def x(folder, rng):
    values = rng.random((64, 48))
    make_zarr("in.zarr", values, (8, 8))
    return values


def assert_finished(x, weights=WEIGHTS):
    assert_close(read("out.zarr"), reference.convolve(x, weights))
    assert all(name == "zarr.json" or name.replace("/", "")[1:].isdecimal() for name in snapshot("out.zarr"))
    assert sorted(os.listdir("out.zarr")) == ["c", "zarr.json"]


@pytest.mark.parametrize(
    "path",
    ["in.zarr", "in.zarr/", "in.zarr/c", "in.zarr/new/deep", ".", "link", "link/c", "up/in.zarr", "link/../in.zarr"],
)
def test_an_output_that_overlaps_the_input_is_refused(client, folder, path):
    os.symlink("in.zarr", "link")
    os.symlink(".", "up")
    before = snapshot("in.zarr")
    with pytest.raises(hc.JobError, match="overlaps the input"):
        run(client, STEPS, output={"path": path, **OVERWRITE})
    assert snapshot("in.zarr") == before


def test_an_output_that_holds_the_weights_is_refused(client):
    make_zarr("out.zarr", np.ones((3, 3)))
    with pytest.raises(hc.JobError, match="overlaps the kernel"):
        run(client, convolution("out.zarr"), output=OVERWRITE)


@pytest.mark.parametrize("beside", [None, "array", "group", "broken"])
def test_other_files_are_never_overwritten(client, beside):
    os.mkdir("out.zarr")
    if beside == "broken":
        Path("out.zarr/zarr.json").write_text("{")
    elif beside:
        make_zarr("out.zarr", np.ones(3)) if beside == "array" else zarr.create_group("out.zarr")
    Path("out.zarr/thesis.tex").write_text("years of work")
    before = snapshot("out.zarr")
    with pytest.raises(hc.JobError, match="Even overwrite won't remove it"):
        run(client, STEPS, output=OVERWRITE)
    assert snapshot("out.zarr") == before


def test_an_output_that_is_a_file_is_refused(client):
    Path("out.zarr").write_text("mine")
    with pytest.raises(hc.JobError, match="must be a folder"):
        run(client, STEPS, output=OVERWRITE)


def test_an_existing_store_needs_overwrite_and_leaves_no_stale_chunk(client, x):
    make_zarr("out.zarr", np.ones((100, 100)), (5, 5), zarr_format=2)
    with pytest.raises(hc.JobError, match="already holds a Zarr store"):
        run(client, STEPS)
    run(client, STEPS, output=OVERWRITE)
    assert_finished(x)


def test_a_wrong_job_leaves_the_old_output_alone(client):
    run(client, STEPS)
    before = snapshot("out.zarr")
    for steps, options in [
        (convolution([[[[1, 2]] * 2] * 2] * 2), {}),
        (STEPS, {"memory": "10MB"}),
        (convolution(WEIGHTS, method="separable"), {}),
    ]:
        with pytest.raises(hc.JobError):
            run(client, steps, output=OVERWRITE, **options)
    assert snapshot("out.zarr") == before


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
@pytest.mark.parametrize("on_cluster", [False, True])
def test_cuda_is_never_replaced_by_the_cpu(client, on_cluster):
    with pytest.raises(hc.DeviceError, match="Install|pip install"):
        run(client if on_cluster else None, STEPS, device="cuda")
    assert not os.path.exists("out.zarr")


def test_a_finished_job_is_left_alone_and_another_is_refused(client, x):
    run(client, [{"gaussian": {"sigma": 1}}])
    before = snapshot("out.zarr")
    assert run(client, [{"gaussian": {"sigma": 1.0}}], block=16, halos="overlap")["state"] == "already finished"
    with pytest.raises(hc.JobError, match="finished output of another job, which differs in its steps"):
        run(client, [{"gaussian": {"sigma": 2}}])
    assert snapshot("out.zarr") == before
    assert run(client, [{"gaussian": {"sigma": 1}}], output=OVERWRITE)["blocks_computed"] == 1


@pytest.mark.parametrize(
    ("first", "second"), [("read", "read"), ("read", "overlap"), ("overlap", "read"), ("overlap", "overlap")]
)
def test_an_unfinished_output_does_not_open_and_is_continued(client, device, x, first, second):
    interrupt(client, job(STEPS, block=8, halos=first))
    with pytest.raises(FileNotFoundError):
        zarr.open("out.zarr", mode="r")
    status = read_status("out.zarr").to_dict()
    assert (status["state"], status["blocks"]) == ("unfinished", 48)
    report = run(client, STEPS, output=OVERWRITE, block=32, halos=second, device=device)
    assert (report["blocks_earlier"], report["blocks_computed"]) == (status["blocks_done"], 48 - status["blocks_done"])
    assert_finished(x)


@pytest.mark.parametrize("change", ["kernel", "input", "output"])
def test_a_changed_job_is_not_mixed_with_old_blocks(client, x, change):
    np.save("w.npy", WEIGHTS)
    interrupt(client, job(convolution("w.npy"), block=8))
    weights, output = WEIGHTS + (change == "kernel"), {"compressor": "gzip"} if change == "output" else {}
    np.save("w.npy", weights)
    if change == "input":
        x[40, 40] = 5
        zarr.open_array("in.zarr")[...] = x
    with pytest.raises(hc.JobError, match=f"unfinished output of another job, which differs in [a-z ]*{change}"):
        run(client, convolution("w.npy"), output=output)
    assert run(client, convolution("w.npy"), output=output | OVERWRITE)["blocks_earlier"] == 0
    assert_finished(x, weights)


def test_a_damaged_record_only_costs_its_blocks(client, x):
    interrupt(client, job(STEPS, block=8))
    next(Path("out.zarr/.haloconv").glob("run-*")).write_text('{"token": ')
    assert run(client, STEPS)["blocks_computed"] == 48
    assert_finished(x)


def test_a_ledger_from_a_later_version_is_refused(client):
    interrupt(client, job(STEPS, block=8))
    claim = Path("out.zarr/.haloconv/claim-0.json")
    claim.write_text(json.dumps({**json.loads(claim.read_text()), "version": 4}))
    with pytest.raises(hc.JobError, match="Upgrade"):
        run(client, STEPS, output=OVERWRITE)


def test_counts_survive_a_resume(client):
    description = job(convolution([1e6]), output={"dtype": "uint8"}, block=8)
    interrupt(client, description)
    assert hc.run(description, client).to_dict()["clipped"] == int((read("in.zarr") * 1e6 > 255.5).sum())


def test_a_running_job_is_not_overwritten(client, x):
    started, go_on = threading.Event(), threading.Event()

    def pause(report):
        if report.done:
            started.set()
            go_on.wait()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(execute, hc.Job.load(job(STEPS, block=8)), client, None, pause)
        try:
            assert started.wait(60)
            assert read_status("out.zarr").to_dict()["state"] == "running"
            with pytest.raises(hc.JobError, match="being written by another job"):
                run(client, IDENTITY, output=OVERWRITE)
        finally:
            go_on.set()
        first.result()
    assert_finished(x)


@pytest.mark.parametrize("attempt", range(3))
def test_of_two_jobs_that_start_together_one_proceeds(client, x, attempt):
    weights = [WEIGHTS, WEIGHTS + 1]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        errors = [
            future.exception() for future in [pool.submit(run, client, convolution(w), block=16) for w in weights]
        ]
    assert sorted(type(error).__name__ for error in errors) == ["JobError", "NoneType"]
    assert_finished(x, weights[errors.index(None)])


def test_a_run_whose_output_is_taken_from_it_stops(client):
    def remove(report):
        if report.done:
            for token in Path("out.zarr/.haloconv").glob("token-*"):
                token.unlink()

    with pytest.raises(hc.RunError, match="taken the output over"):
        execute(hc.Job.load(job(STEPS, block=8)), client, None, remove)
    assert not os.path.exists("out.zarr/zarr.json")


@pytest.mark.parametrize("numbers", [(2, 0, 1), (3, 1, 2)])
def test_the_last_part_publishes(client, x, numbers):
    description = job(STEPS, output=OVERWRITE, block=8)
    states = [hc.run(description, client, part=f"{i}/3").to_dict()["state"] for i in (*numbers, 1)]
    assert states == ["part finished", "part finished", "finished", "already finished"]
    assert_finished(x)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("attempt", range(3))
def test_parts_that_run_together_share_one_grid(client, x, old, attempt):
    if old:
        run(client, IDENTITY)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        parts = [
            pool.submit(hc.run, job(STEPS, output=OVERWRITE, block=8 * (1 + i % 2)), client, part=f"{i}/4")
            for i in range(4)
        ]
    assert sum(part.result().to_dict()["blocks_computed"] for part in parts) in (48, 12)
    assert_finished(x)


def test_provenance_says_what_made_the_output(client):
    np.save("w.npy", WEIGHTS)
    run(client, convolution("w.npy", mode="constant", cval="nan"))
    provenance = json.loads(Path("out.zarr/zarr.json").read_text(), parse_constant=pytest.fail)["attributes"][
        "haloconv"
    ]
    assert (provenance["version"], provenance["software"]) == (3, f"haloconv {hc.__version__}")
    assert provenance["job"]["steps"][0]["convolve"]["weights"]["path"].endswith("w.npy")
    assert len(provenance["steps"][0]["convolve"]["weights_sha256"]) == 64
