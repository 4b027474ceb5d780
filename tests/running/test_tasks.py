"""Tasks of several blocks, and what a report counts as start-up."""

import time

import numpy as np
import pytest

import haloconv as hc
from haloconv.publishing.ranges import Ranges
from haloconv.running import feeds
from haloconv.running.assignment import Outcome, Stored
from haloconv.running.report import Report
from haloconv_workers.core.errors import InputError
from haloconv_workers.executor import Tally
from tests import reference
from tests.helpers import convolution, make_zarr, read, run, wait_until_idle
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def task_sizes(monkeypatch):
    """Every rate is too high for one block a task."""
    sizes = []
    submit = feeds.ReadFeed._submit

    def noting(feed, worker, numbers):
        sizes.append(len(numbers))
        return submit(feed, worker, numbers)

    monkeypatch.setattr(feeds, "_TASKS_A_SECOND", 1)
    monkeypatch.setattr(feeds.ReadFeed, "_submit", noting)
    return sizes


def test_quick_blocks_share_tasks_and_each_is_done_once(client, rng, task_sizes):
    make_zarr("in.zarr", x := rng.random((128, 120), np.float32), (8, 8))
    report = run(client, convolution(weights := rng.random((3, 4))), halos="read", block=8)
    assert_close(read("out.zarr"), reference.convolve(x, weights))
    assert report["blocks_computed"] == sum(task_sizes) == 240
    assert (task_sizes[0], task_sizes[-1]) == (1, 1)
    assert max(task_sizes) > 1


def test_a_failure_within_a_task_is_named_and_the_job_continues(folder, client, rng, task_sizes):
    make_zarr("in.zarr", x := rng.random((128, 120), np.float32), (8, 8))
    chunk = folder / "in.zarr/c/9/7"
    content = chunk.read_bytes()
    chunk.write_bytes(content[:20])
    steps = convolution(weights := rng.random((3, 4)))
    with pytest.raises(InputError, match="c/9/7.* is damaged"):
        run(client, steps, halos="read", block=8)
    wait_until_idle(client)
    chunk.write_bytes(content)
    assert run(client, steps, halos="read", block=8)["blocks_earlier"] > 0
    assert_close(read("out.zarr"), reference.convolve(x, weights))


def test_an_os_error_within_a_task_is_not_blamed_on_the_scheduler(client, rng, monkeypatch):
    def fail(*_):
        raise OSError("Too many open files")

    make_zarr("in.zarr", rng.random((8, 8), np.float32))
    monkeypatch.setattr(feeds, "filter_blocks", fail)
    with pytest.raises(hc.RunError, match="A worker failed with OSError: Too many open files"):
        run(client, [], halos="read")


def test_tasks_that_the_scheduler_drops_are_blamed_on_it(client, rng, monkeypatch):
    submit = feeds.ReadFeed._submit

    def submit_and_cancel(feed, worker, numbers):
        future = submit(feed, worker, numbers)
        future.cancel()
        return future

    make_zarr("in.zarr", rng.random((8, 8), np.float32))
    monkeypatch.setattr(feeds.ReadFeed, "_submit", submit_and_cancel)
    with pytest.raises(hc.RunError, match="The scheduler was lost, or dropped the run's tasks"):
        run(client, [], halos="read")
    wait_until_idle(client)


def test_start_up_is_a_stage_of_its_own_and_no_part_of_the_rate(monkeypatch):
    now = 100.0
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    report = Report("out.zarr")
    report.expect(Ranges([(0, 20)]))
    counters = {"peak_host_bytes": 0, "peak_device_bytes": 0}
    outcome = Outcome(0, (Stored(0, Tally(), False, 0),), {"read": 0.5, "compute": 1.5}, "worker", "CPU", counters)
    now += 5
    report.add(outcome, 0)
    report.count(0, False, 1000)
    assert (report.rate, report.seconds_left) == (500, 38)
    assert (report.to_dict()["startup_seconds"], report.to_dict()["bound_by"]) == (3, "startup")
    now += 2
    report.add(outcome, 0)
    report.count(0, False, 1000)
    assert (report.rate, report.to_dict()["bound_by"]) == (500, "compute")
