"""Any job, however odd, gives a plan or a JobError."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import haloconv as hc
from tests.helpers import IDENTITY, job, make_zarr, plan

BLUR = [{"gaussian": {"sigma": 1}}]


@pytest.fixture(autouse=True)
def volume(folder):
    make_zarr("in.zarr", np.ones((8, 20, 20), np.uint16), (4, 10, 10), dimension_names=list("zyx"))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (job(BLUR, output={"path": "a" * 300}), "output: .*name too long"),
        (job(BLUR, "a" * 300), "input: .*name too long"),
        (job(BLUR, output={"path": "s3://[x/y"}), "output.path: the URL names no valid bucket"),
        (job(BLUR, output={"path": "s3://"}), "output.path: the URL names no valid bucket"),
        (job(BLUR, "http://user:secret@[x/y"), "input.path: the URL names no valid bucket or host. Write"),
        (job(BLUR, memory="1e400GB"), "run.memory: .* too large"),
        (job([{"gaussian": {"sigma": "1km"}}], {"path": "in.zarr", "voxel_size": "1e-320um"}), "over the limit"),
        (job([*BLUR, {"gaussian": {"sigma": 1e5, "mode": "wrap"}}]), "copies of the volume"),
        (job([{"convolve": {"weights": "/dev/zero"}}]), "a pipe or a device"),
        (job([{"hessian": {"sigma": 1e308, "radius": 2}}]), "longer than any axis"),
    ],
    ids=range(10),
)
def test_odd_values(description, message):
    with pytest.raises(hc.JobError, match=message):
        hc.plan(description)


@pytest.mark.parametrize("value", ["!!bool foo", "!!int ''", "!!timestamp x", "!!map a", "{? !!set {a} : b}"])
def test_odd_tags(value):
    Path("job.yaml").write_text(f"input: in.zarr\nsteps: {BLUR}\noutput: out.zarr\nrun: {{fsync: {value}}}")
    with pytest.raises(hc.JobError, match=r"job\.yaml: .*(tag|!!map)"):
        hc.plan("job.yaml")


@pytest.mark.parametrize(
    ("shape", "names", "more", "message"),
    [
        ((10**9,) * 3, "zyx", {}, r"2\^60 in all"),
        ((10**6,) * 3, "zyx", {}, "chunks or shards, over the limit"),
        ((10**9, 8, 8), "cyx", {}, "1,000,000,000 channels"),
        ((10**9, 8, 8), "tyx", {"select": {"t": "::2"}}, "picks 500,000,000 indices"),
    ],
)
def test_vast_inputs(shape, names, more, message):
    zarr.create_array("vast.zarr", shape=shape, chunks=(8, 8, 8), dtype="u2", dimension_names=list(names))
    with pytest.raises(hc.JobError, match=message):
        plan(BLUR, {"path": "vast.zarr", **more})


def test_a_small_part_of_a_vast_input_is_planned_and_run(client):
    zarr.create_array("vast.zarr", shape=(10**6,) * 3, chunks=(8, 8, 8), dtype="u2", fill_value=7)[8, 8, 8] = 9
    source = {"path": "vast.zarr", "select": dict.fromkeys("012", "0:16")}
    assert hc.run(job(IDENTITY, source), client).to_dict()["chunks_missing"] == 7
    assert zarr.open_array("out.zarr")[...].sum() == 7 * 16**3 + 2


def test_all_the_weights_of_a_job_have_a_limit(monkeypatch):
    monkeypatch.setattr("haloconv.base.limits.JOB_WEIGHTS", 100)
    with pytest.raises(
        hc.JobError, match=r"^steps\[3\].gaussian: with this step, the job's kernels have over 100 values[^\n]*$"
    ):
        plan(BLUR * 9)


def test_the_cpu_path_needs_nothing_of_linux():
    script = "import errno; del errno.EREMOTEIO; import haloconv; haloconv.run, haloconv.plan, haloconv.preview"
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ)
