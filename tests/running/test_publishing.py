"""An output is published only when all its chunks are there, and all come from one state of the input."""

import errno
import json
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import zarr

import haloconv as hc
from haloconv.array_io.zarr.writer import ZarrWriter
from haloconv.inspecting.status import read_status
from haloconv.publishing.lease import Lease
from haloconv.running.runner import execute
from haloconv.stores.folder import Folder
from tests import reference
from tests.helpers import IDENTITY, Stop, convolution, interrupt, job, make_zarr, read, run, wait_until_idle
from tests.reference import assert_close

WEIGHTS = np.array([[1.0, 2, 4], [3, 5, 7]])
STEPS = convolution(WEIGHTS)
OVERWRITE = {"overwrite": True}


@pytest.fixture(autouse=True)
def x(folder, rng):
    """More chunks than the fingerprint samples, and all of one size."""
    make_zarr("in.zarr", values := rng.random((48, 64)) + 1, (4, 4), compressors=None)
    return values


def part(client, which, **options):
    return hc.run(job(STEPS, block=8, **options), client, part=which).to_dict()


def assert_right(x, path="out.zarr"):
    assert_close(read(path), reference.convolve(x, WEIGHTS))


def during_run(client, description, action):
    """Call `action` once, when the first blocks are done."""
    pending = [action]

    def watcher(report):
        if report.done and pending:
            pending.pop()()

    try:
        return execute(hc.Job.load(description), client, None, watcher).to_dict()
    finally:
        wait_until_idle(client)


def unsampled_chunk(path="in.zarr"):
    """The index of a chunk that the first blocks read, and that the fingerprint doesn't sample."""
    from haloconv.array_io.zarr.nodes import read_node

    sampled, store = [], Folder(os.path.abspath(path))
    array = read_node(store).array(store)
    store.read = lambda key, *_: sampled.append(key)
    array.identity()
    return next((0, i) for i in range(16) if f"c/0/{i}" not in sampled)


def change_one_chunk(x, path="in.zarr", value=9.0):
    _, column = unsampled_chunk(path)
    x[:4, 4 * column : 4 * column + 4] = value
    zarr.open_array(path)[:4, 4 * column : 4 * column + 4] = value


@pytest.mark.parametrize("then", [None, "2/2"])
@pytest.mark.parametrize(("pattern", "lost"), [("c", 24), ("c/0/[01]", 1)])
def test_blocks_whose_chunks_are_gone_are_done_again(client, x, pattern, lost, then):
    part(client, "1/2")
    first = min(Path("out.zarr/c").glob("*/*"), key=lambda path: (int(path.parent.name), int(path.name)))
    assert first == Path("out.zarr/c/0/0")
    for path in Path("out.zarr").glob(pattern):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    report = part(client, then)
    assert (report["state"], report["blocks_computed"]) == ("finished", 24 + lost)
    assert_right(x)


@pytest.mark.parametrize("purged", [False, True])
def test_chunks_that_were_left_out_are_not_taken_for_lost(client, x, purged):
    x[:, 8:] = 0
    zarr.open_array("in.zarr")[...] = x
    options = {"output": {"dtype": "uint8", "chunks": 8}, "block": [8, 16]}
    description = job(convolution([1e3]), **options)
    hc.run(description, client, part="1/2")
    if purged:
        os.unlink("out.zarr/c/0/0")
    report = hc.run(description, client).to_dict()
    assert (report["blocks_earlier"] == 12) != purged
    assert (report["clipped"], report["chunks_missing"]) == (48 * 8, 12 * 14)
    np.testing.assert_array_equal(read("out.zarr"), 255 * (x > 0))


@pytest.mark.parametrize("level", [0, 1])
def test_chunks_that_vanish_during_the_run_are_made_again(client, x, level):
    done = []

    def purge(report):
        if not done and report.done >= (3, 49)[level]:
            done.append([path.unlink() for path in list(Path(f"out.zarr/{level}/c").glob("*/*[0-9]"))])

    execute(hc.Job.load(job(STEPS, output={"pyramid": 3}, block=8)), client, None, purge)
    assert done[0]
    expected = reference.convolve(x, WEIGHTS)
    for number, n in enumerate((1, 2, 4)):
        assert_close(read(f"out.zarr/{number}"), expected.reshape(48 // n, n, 64 // n, n).mean((1, 3)))


def test_a_purged_token_does_not_strand_the_job(client, x):
    part(client, "1/2")
    next(Path("out.zarr/.haloconv").glob("token-*")).unlink()
    assert part(client, None)["blocks_earlier"] == 24
    assert_right(x)


@pytest.mark.parametrize("halos", ["read", "overlap"])
def test_input_chunks_that_vanish_before_the_metadata_are_not_read_as_fill(client, x, halos, monkeypatch):
    monkeypatch.setattr("haloconv.planning.search._MOST_BLOCKS_IN_A_GRAPH", 4)
    with pytest.raises(hc.RunError, match="was there when the run began, and is gone"):
        during_run(client, job(STEPS, block=8, halos=halos), lambda: os.rename("in.zarr/c", "away"))
    os.rename("away", "in.zarr/c")
    assert run(client, STEPS)["blocks_earlier"] > 0
    assert_right(x)


def test_a_run_that_has_lost_its_ledger_leaves_no_claim_when_its_input_changes(client, x, monkeypatch):
    check_input = Lease.check_input

    def lose_ledger_first(lease):
        change_one_chunk(x)
        shutil.rmtree("out.zarr/.haloconv")
        check_input(lease)

    monkeypatch.setattr(Lease, "check_input", lose_ledger_first)
    with pytest.raises(hc.RunError) as raised:
        run(client, STEPS)
    assert not list(Path("out.zarr").glob(".haloconv/claim-*"))
    assert "doesn't find this run's ledger" in raised.value.cause
    assert raised.value.remedy.startswith("Finished blocks are kept")


def test_an_input_that_is_written_during_the_run_is_not_published(client, x):
    def rewrite():
        zarr.open_array("in.zarr")[...] = x + 1

    with pytest.raises(hc.RunError, match="during the run"):
        during_run(client, job(STEPS, block=8), rewrite)
    assert not os.path.exists("out.zarr/zarr.json")
    assert run(client, STEPS)["blocks_earlier"] == 0
    assert_right(x + 1)


def test_older_files_that_are_swapped_in_and_out_again_leave_no_trace(client, x):
    make_zarr("other.zarr", x + 1, (4, 4), compressors=None)
    for path in Path("other.zarr").rglob("*"):
        os.utime(path, (1, 1))

    def swap():
        # Each chunk is replaced in one step, so that none is ever absent.
        for path in Path("in.zarr/c").glob("*/*"):
            other = Path("other.zarr", *path.parts[1:])
            os.link(path, "held")
            os.replace(other, path)
            os.replace("held", other)

    with pytest.raises(hc.RunError, match="changed during the run"):
        during_run(client, job(STEPS, block=8), swap)
    swap()
    run(client, STEPS)
    assert_right(x)


def test_a_change_outside_the_sample_costs_only_the_blocks_that_read_it(client, x, caplog):
    part(client, "1/2")
    change_one_chunk(x)
    assert 21 <= part(client, None)["blocks_earlier"] < 24
    assert "has been written since the last run" in caplog.text
    assert_right(x)
    change_one_chunk(x, value=8)
    with pytest.raises(hc.JobError, match="its input, part of which has been written since"):
        run(client, STEPS)


def test_a_chunk_that_a_changed_input_empties_is_removed(client, x):
    hc.run(job(IDENTITY, block=4), client, part="1/2")
    change_one_chunk(x, value=1)
    hc.run(job(IDENTITY, block=4), client, part="1/2")
    # The sample stays the same.
    change_one_chunk(x, value=0)
    run(client, IDENTITY)
    np.testing.assert_array_equal(read("out.zarr"), x)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
def test_a_corrected_copy_is_another_input_and_a_moved_one_is_the_same(client, x, copy, finished):
    part(client, None if finished else "1/2")
    shutil.copytree("in.zarr", "corrected.zarr", copy_function=copy)
    change_one_chunk(x.copy(), "corrected.zarr")
    with pytest.raises(hc.JobError, match="another job, which differs in its input, which was .*/in.zarr"):
        run(client, STEPS, "corrected.zarr")
    shutil.copytree("in.zarr", "moved.zarr", copy_function=copy)
    shutil.rmtree("in.zarr")
    # Without their dates, nothing shows that the files are the same.
    if copy is shutil.copy:
        with pytest.raises(hc.JobError, match="only copies, set input.assume_unchanged"):
            run(client, STEPS, "moved.zarr")
    report = run(client, STEPS, {"path": "moved.zarr", "assume_unchanged": copy is shutil.copy})
    assert report["state"] == "already finished" if finished else report["blocks_earlier"] == 24
    assert_right(x)


@pytest.mark.parametrize("fault", ["cut", "missing"])
def test_restoring_a_chunk_that_the_fingerprint_sampled_continues_the_job(client, x, fault):
    last, source = Path("in.zarr/c/11/15"), {"path": "in.zarr", "missing_chunks": "error"}
    content = last.read_bytes()
    last.write_bytes(content[:9]) if fault == "cut" else last.unlink()
    with pytest.raises(hc.RunError, match="11/15 is (damaged|missing).* Restore it"):
        run(client, STEPS, source, block=8, halos="read")
    wait_until_idle(client)
    last.write_bytes(content)
    assert run(client, STEPS, source)["blocks_earlier"] > 0
    assert_right(x)


@pytest.mark.parametrize("key", ["c/0/0", "c/3", "unsampled"])
@pytest.mark.parametrize("what", ["broken link", "wrong kind"])
def test_something_else_in_a_chunks_place_is_named(client, key, what):
    path = Path("in.zarr", f"c/0/{unsampled_chunk()[1]}" if key == "unsampled" else key)
    was_folder = path.is_dir()
    shutil.rmtree(path) if was_folder else path.unlink()
    if what == "broken link":
        path.symlink_to("nowhere")
    else:
        path.touch() if was_folder else path.mkdir()
    for attempt in (lambda: run(client, STEPS), lambda: hc.preview(job(STEPS))):
        with pytest.raises(hc.HaloconvError, match=f"{path} is a (broken link|folder|file)"):
            attempt()
    assert not os.path.exists("out.zarr")


def test_a_write_that_stalls_keeps_the_next_job_out(x, monkeypatch):
    from distributed import Client

    stalled, go_on, write = threading.Event(), threading.Event(), ZarrWriter.write

    def stall_once(*arguments):
        if not stalled.is_set():
            stalled.set()
            assert go_on.wait(120)
        return write(*arguments)

    def stop(_):
        if stalled.is_set():
            raise Stop

    monkeypatch.setattr(ZarrWriter, "write", stall_once)
    monkeypatch.setattr("haloconv.publishing.lease._PATIENCE_SECONDS", 0.3)
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, protocol="tcp://", set_as_default=False, **options) as own:
        try:
            with pytest.raises(Stop):
                execute(hc.Job.load(job(IDENTITY, block=16)), own, None, stop)
            assert read_status("out.zarr").to_dict()["state"] == "running"
            with pytest.raises(hc.JobError, match="still being written by a worker of an earlier run"):
                run(own, STEPS, output=OVERWRITE)
        finally:
            go_on.set()
        wait_until_idle(own)
        run(own, STEPS, output=OVERWRITE)
    assert_right(x)


def test_the_heartbeat_goes_on_while_an_old_output_is_cleared(client, monkeypatch):
    make_zarr("out.zarr", np.ones(3))
    beats, remove = set(), Folder.remove

    def wait_for_two_beats(self, keys):
        deadline = time.monotonic() + 60
        while "zarr.json" in keys and len(beats) < 3 and time.monotonic() < deadline:
            beats.add(json.loads(next(Path("out.zarr/.haloconv").glob("run-*")).read_text())["updated"])
        remove(self, keys)

    monkeypatch.setattr("haloconv.publishing.liveness.HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(Folder, "remove", wait_for_two_beats)
    run(client, STEPS, output=OVERWRITE)
    assert len(beats) == 3


@pytest.mark.parametrize("writes", range(5))
def test_a_disk_that_fills_during_the_claim_holds_nothing_up(client, x, monkeypatch, writes):
    allowed, publish = iter(range(writes)), Folder._publish

    def fill_up(*arguments):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        publish(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "_publish", fill_up)
        with pytest.raises(hc.RunError, match="Free some space"):
            run(client, STEPS)
    assert read_status("out.zarr").to_dict()["state"] != "running" or writes == 4
    run(client, STEPS)
    assert_right(x)


@pytest.mark.parametrize("finished", [False, True])
def test_any_treatment_that_changes_the_weights_makes_another_job(client, finished):
    plain, clipped = (job(convolution({"values": [-1, 2, -1], **more}), block=8) for more in ({}, {"background": 0}))
    hc.run(plain, client) if finished else interrupt(client, plain)
    with pytest.raises(hc.JobError, match="another job, which differs in its steps or kernels"):
        hc.run(clipped, client)
