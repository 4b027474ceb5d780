"""Makes stores and jobs, and runs the command line."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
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


def cli(*arguments, status=0, **options):
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)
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


def interrupt(client, description, blocks=3):
    """Run a job until it has finished so many blocks."""
    from haloconv.running.runner import execute

    def watcher(report):
        if report.done >= blocks:
            raise Stop

    try:
        execute(hc.Job.load(description), client, None, watcher)
    except Stop:
        wait_until_idle(client)
    else:
        raise AssertionError("the job finished")
