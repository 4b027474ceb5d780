"""Real processes are killed, and the result is still the uninterrupted one."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import haloconv as hc
from haloconv.inspecting.status import read_status
from tests import reference
from tests.helpers import (
    COMMAND,
    cli,
    cli_json,
    convolution,
    job,
    make_zarr,
    read,
    save,
    signal_group,
    small_disk,
    snapshot,
    wait_for,
)
from tests.reference import assert_close

GPU_CASES = ("cuda", "whole-chunks", "gpu-codecs")


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_CASES)])
def case(request, folder, rng):
    """A job, and what it must give."""
    side = 256 if request.param == "whole-chunks" else 16
    length = side * (20 if request.param in GPU_CASES else 13)
    x, weights = rng.integers(0, 999, (length, length), np.uint16), rng.random((5, 4))
    make_zarr("in.zarr", x, (2 * side, 2 * side))
    run = {
        "device": "cuda" if request.param in GPU_CASES else "cpu",
        "codecs": "gpu" if request.param == "gpu-codecs" else "cpu",
    }
    description = job(
        convolution(weights),
        output={"chunks": side, "compressor": "blosc"},
        block=side,
        workers=1,
        threads=2,
        fsync=True,
        **run,
    )
    return description, reference.convolve(x, weights)


def blocks_of(description, expected):
    return expected.size // description["run"]["block"] ** 2


def done():
    return read_status("out.zarr").to_dict().get("blocks_done", 0)


@contextlib.contextmanager
def running(description, blocks):
    """A run that has finished this many blocks, and its workers."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([*COMMAND, "run", "--json", save(description)], **options) as process:
        try:
            wait_for(lambda: process.poll() is not None or done() >= blocks)
            assert process.poll() is None, process.stderr.read()
            workers = psutil.Process(process.pid).children(recursive=True)
            yield process, workers
            wait_for(lambda: not any(map(is_alive, workers)), 20)
        finally:
            process.kill()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_clean_result(description, expected):
    assert_close(read("out.zarr"), expected)
    assert len(snapshot("out.zarr")) == blocks_of(description, expected) + 1


def assert_resumes(client, description, expected):
    recorded, written = done(), sum(name[0] == "c" for name in snapshot("out.zarr"))
    assert not os.path.exists("out.zarr/zarr.json")
    assert 0 < recorded <= written
    if description["run"].get("halos") != "overlap":
        assert written - recorded <= 6
    assert hc.run(description, client).to_dict()["blocks_computed"] == blocks_of(description, expected) - recorded
    assert_clean_result(description, expected)


@pytest.mark.parametrize("halos", ["read", pytest.param("overlap", marks=pytest.mark.slow)])
def test_a_killed_worker_is_replaced(case, halos):
    description, expected = case
    description["run"]["halos"] = halos
    with running(description, 20) as (process, workers):
        workers[0].kill()
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert json.loads(output)["workers_used"] == 2
    assert "Traceback" not in errors
    assert_clean_result(description, expected)


@pytest.mark.parametrize(
    ("number", "whole_group"),
    [(signal.SIGINT, True), (signal.SIGTERM, False), pytest.param(signal.SIGTERM, True, marks=pytest.mark.slow)],
)
def test_a_signal_ends_the_run_and_its_workers(client, case, number, whole_group):
    with running(case[0], 20) as (process, _):
        (signal_group if whole_group else subprocess.Popen.send_signal)(process, number)
        errors = process.communicate(timeout=30)[1]
    assert process.returncode == 1
    assert f"Stopped by {number.name}" in errors
    assert "Traceback" not in errors
    assert_resumes(client, *case)


def test_kills_at_random_moments(client, case, rng):
    for kill in (signal_group, subprocess.Popen.send_signal, signal_group):
        with running(case[0], done() + int(rng.integers(1, 30))) as (process, _):
            time.sleep(rng.random() / 50)
            kill(process, signal.SIGKILL)
    assert_resumes(client, *case)


def test_workers_may_join_and_leave(case):
    from distributed import Client, LocalCluster

    from haloconv.running.runner import execute

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 60, "threads_per_worker": 1}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster, set_as_default=False) as own:
        moves = [(0, 1), (20, 0), (20, 1)]

        def watcher(report):
            if moves and report.done >= moves[0][0]:
                cluster.scale(count := moves.pop(0)[1])
                wait_for(lambda: len(own.nthreads()) == count)

        assert execute(hc.Job.load(case[0]), own, None, watcher).to_dict()["workers_used"] == 2
    assert_clean_result(*case)


def test_a_full_disk_stops_the_run_and_loses_nothing(case, folder):
    (folder / "small").mkdir()
    case[0]["output"]["path"] = "small/out.zarr"
    size = 100 * max(4096, 4 * case[0]["run"]["block"] ** 2)
    with small_disk("small", size) as inside:
        errors = cli("run", save(case[0]), status=1, prefix=inside).stderr
        assert "No space left on device. Free some space.\nFinished blocks are kept" in errors
        subprocess.run([*inside, "mount", "-o", f"remount,size={25 * size}", "small"], check=True)
        assert cli_json("run", "job.yaml", prefix=inside)["blocks_earlier"] > 0
        subprocess.run([*inside, "cp", "-r", "small/out.zarr", "."], check=True)
    assert_clean_result(*case)


def test_a_write_that_fails_exits_1_without_a_traceback(folder, rng):
    make_zarr("in.zarr", rng.random((1024, 1024)))
    limited = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))  # noqa: E731
    errors = cli("run", save(job(convolution([1, 2]))), status=1, preexec_fn=limited).stderr
    assert "out.zarr: File too large" in errors
    assert not Path("out.zarr/zarr.json").exists()


def test_an_unwritable_output_is_named(client, case):
    case[0]["output"]["path"] = "/proc/haloconv/out.zarr"
    with pytest.raises(hc.RunError, match="Can't write to /proc/haloconv/out.zarr"):
        hc.run(case[0], client)
