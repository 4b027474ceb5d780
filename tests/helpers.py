"""Makes stores and jobs, and runs the command line."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import yaml
import zarr

import haloconv as hc
from haloconv.inspecting.verify import verify_job

COMMAND = [sys.executable, "-m", "haloconv"]


def make_zarr(path, values, chunks=None, **options):
    array = zarr.create_array(
        str(path), shape=values.shape, dtype=values.dtype, chunks=chunks or values.shape, **options
    )
    array[...] = values
    return array


def read(path, **options):
    return zarr.open_array(str(path), mode="r", **options)[...]


def job(steps, source="in.zarr", output=None, **run):
    """A job on the CPU, unless `run` says otherwise."""
    return {
        "input": source,
        "steps": steps,
        "output": {"path": "out.zarr", **(output or {})},
        "run": {"device": "cpu", "fsync": False, **run},
    }


def convolution(weights, **options):
    return [{"convolve": {"weights": weights.tolist() if isinstance(weights, np.ndarray) else weights, **options}}]


IDENTITY = convolution([1])


def write(client, steps, source, path, **output):
    """Run a job, and have `verify` read all of it back."""
    description = job(steps, source, {"path": path, **output})
    hc.run(description, client)
    verdict = verify_job(hc.Job.load(description), None)
    assert verdict.ok, verdict.problems
    return path


def run(client, *arguments, **keywords):
    return hc.run(job(*arguments, **keywords), client).to_dict()


def plan(*arguments, **keywords):
    return hc.plan(job(*arguments, **keywords)).to_dict()


def save(description, path="job.yaml"):
    Path(path).write_text(yaml.safe_dump(description, sort_keys=False))
    return str(path)


def cli(*arguments, status=0, prefix=(), **options):
    command = [*prefix, *COMMAND, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr or "--verbose" in arguments, result.stderr
    return result


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def snapshot(path):
    """Every file under a path, with its content."""
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def wait_until_idle(client):
    """The blocks that a stopped run had under way go on for a moment."""

    def busy(dask_worker):
        return any("haloconv-" in str(key) for key in dask_worker.state.tasks)

    # Tasks that are still on their way to a worker reach it before this one does.
    client.gather([client.submit(int, workers=[worker], pure=False) for worker in client.nthreads()])
    wait_for(lambda: not any(client.run(busy).values()))


class Stop(Exception):
    pass


def _close_gate(tickets, count):
    """On a worker: a block starts only if it gets one of `count` tickets, which all the workers share."""
    from haloconv.running.block_worker import BlockWorker

    start, ended = BlockWorker.start, threading.Event()

    def start_with_ticket(*arguments):
        for ticket in range(count):
            with contextlib.suppress(FileExistsError):
                Path(tickets, str(ticket)).touch(exist_ok=False)
                return start(*arguments)
        ended.wait()
        raise Stop

    start_with_ticket.original, start_with_ticket.ended = start, ended
    BlockWorker.start = start_with_ticket


def _turn_held_blocks_away():
    from haloconv.running.block_worker import BlockWorker

    BlockWorker.start.ended.set()


def _remove_gate():
    from haloconv.running.block_worker import BlockWorker

    BlockWorker.start = BlockWorker.start.original


@contextlib.contextmanager
def gate(client, blocks):
    """Let the workers compute this many blocks, and hold all further ones. Those never write anything."""
    with tempfile.TemporaryDirectory() as tickets:
        client.run(_close_gate, tickets, blocks)
        try:
            yield
        finally:
            client.run(_turn_held_blocks_away)
            wait_until_idle(client)
            client.run(_remove_gate)


def run_until(client, description, blocks, part=None):
    """Run a job, and stop it when it has finished this many blocks. Returns its report if it had fewer to do."""
    from haloconv.running.runner import execute

    def watcher(report):
        if report.done >= blocks:
            raise Stop

    with gate(client, blocks), contextlib.suppress(Stop):
        return execute(hc.Job.load(description), client, part, watcher)
    return None


def interrupt(client, description, blocks=3):
    """Leave a job's output unfinished, with this many blocks done."""
    assert run_until(client, description, blocks) is None, "the job finished"


def signal_group(process, number):
    """Signal the process group that a child leads. Until the child has been reaped, no other process can get its id."""
    assert process.poll() is None, "the process has ended"
    os.killpg(process.pid, number)


@contextlib.contextmanager
def small_disk(path, size):
    """Mount a tmpfs at `path`, in a mount namespace that ends with this process at the latest.

    Gives the start of a command that sees the tmpfs.
    """
    script = 'mount -t tmpfs -o "size=$1" tmpfs "$2" && echo mounted && cat'
    command = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script, "sh", str(size), str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("can't mount a small file system")
        yield ["nsenter", "--mount", "--wd", "--target", str(holder.pid)]
