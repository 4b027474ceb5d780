"""Which GPUs a job gets, and how much of each."""

import dataclasses

import numpy as np
import pytest

import haloconv as hc
from haloconv.cluster import resources
from haloconv_workers import runtimes
from haloconv_workers.core.device import Cpu
from tests.emulator import H100
from tests.helpers import IDENTITY, job, make_zarr, plan


@pytest.mark.parametrize(("uuids", "sharers"), [("abcdefgh", 1), ("aabbccdd", 2)])
def test_gpus_are_told_apart_by_uuid(uuids, sharers):
    """Each batch job on a node sees its own GPU as number 0."""
    gpus = [dataclasses.replace(H100, index=0, uuid=uuid) for uuid in uuids]
    probes = {str(i): resources.Probe(gpu, "", "node", 64, 8, 1 << 35, 1 << 39, None) for i, gpu in enumerate(gpus)}
    found = resources.of_workers(hc.Job.load(job(IDENTITY, device="cuda")), probes)
    assert found.device_memory == int(0.85 * H100.memory / sharers)


@pytest.fixture
def machine_of_24_gb(folder, monkeypatch):
    monkeypatch.setattr(resources, "machine_memory", lambda: 24 * 10**9)
    make_zarr("in.zarr", np.ones(8))


@pytest.mark.parametrize("memory", ["1GB", None])
def test_more_workers_than_the_machine_has_memory_for_are_refused(machine_of_24_gb, memory):
    with pytest.raises(hc.JobError, match=r"run\.workers: .* the machine has 24 GB for 5,000 workers\. Use fewer"):
        plan(IDENTITY, workers=5000, memory=memory)


@pytest.mark.parametrize(("workers", "least"), [(1, 23e9), (8, 2.9e9)])
def test_workers_are_planned_for_no_more_memory_than_the_machine_has(machine_of_24_gb, workers, least):
    assert least < plan(IDENTITY, workers=workers, memory="100GB")["host_limit"] < 24e9 / workers
    assert plan(IDENTITY, workers=workers, memory="2GB")["host_limit"] == 2e9


def test_a_cluster_s_workers_are_planned_for_no_more_memory_than_they_have():
    unlimited = resources.Probe(Cpu(), "", "node", 8, 2, 0, 24 * 10**9, None)
    greedy = hc.Job.load(job(IDENTITY, memory="100GB"))
    assert resources.of_workers(greedy, dict.fromkeys("abcd", unlimited)).memory == 6e9
    batch = {"kind": "slurm", "cores": 2, "memory": "8GB"}
    assert resources.of_batch_jobs(hc.Job.load(job(IDENTITY, memory="100GB", cluster=batch))).memory == 6e9


def test_a_gpu_that_is_too_old_is_passed_over_with_a_warning(folder, monkeypatch):
    make_zarr("in.zarr", np.ones(8))
    old = dataclasses.replace(H100, name="V100", capability=70)
    monkeypatch.setattr(runtimes, "_probe", lambda: ((old,), ""))
    found = plan(IDENTITY, device="auto")
    assert found["device"] == "cpu"
    assert found["warnings"] == ["V100 is sm_70, and the kernels need sm_75 or later, so the CPU is used instead."]
    assert hc.convolve(np.ones(3), [2]).tolist() == [2, 2, 2]
    with pytest.raises(hc.DeviceError, match="V100 is sm_70"):
        plan(IDENTITY, device="cuda")
    monkeypatch.setattr(runtimes, "_probe", lambda: ((old, dataclasses.replace(H100, index=1)), ""))
    assert [gpu.index for gpu in runtimes.visible_devices("auto")] == [1]


@pytest.mark.gpu
def test_a_real_gpu_has_a_uuid():
    assert len(runtimes.visible_devices("cuda")[0].uuid) >= 2
