"""Which GPUs a job gets, and how much of each."""

import dataclasses

import numpy as np
import pytest

import haloconv as hc
from haloconv.cluster import resources
from haloconv_workers import runtimes
from tests.emulator import H100
from tests.helpers import IDENTITY, job, make_zarr, plan


@pytest.mark.parametrize(("uuids", "sharers"), [("abcdefgh", 1), ("aabbccdd", 2)])
def test_gpus_are_told_apart_by_uuid(uuids, sharers):
    """Each batch job on a node sees its own GPU as number 0."""
    gpus = [dataclasses.replace(H100, index=0, uuid=uuid) for uuid in uuids]
    probes = {str(i): resources.Probe(gpu, "", "node", 64, 8, 1 << 35, 1 << 39, None) for i, gpu in enumerate(gpus)}
    found = resources.of_workers(hc.Job.load(job(IDENTITY, device="cuda")), probes)
    assert found.device_memory == int(0.85 * H100.memory / sharers)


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
