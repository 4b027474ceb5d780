"""The commands, as processes."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile

from tests import reference
from tests.helpers import COMMAND, IDENTITY, cli, cli_json, convolution, job, make_zarr, read, save
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")


def test_the_real_stack(data, rng):
    stack, weights = (
        tifffile.imread(data / "microscopy/DeconvolutionSampleVerticalGrid1AU-crop.tif"),
        rng.random((3, 5, 4)),
    )
    make_zarr("in.zarr", stack, (8, 64, 64))
    np.save("w.npy", weights)
    path = save(job(convolution("w.npy"), halos="overlap", block=[16, 64, 128], device="auto"))
    assert cli_json("status", "out.zarr", status=1)["state"] == "not started"
    assert cli_json("run", path)["state"] == "finished"
    assert_close(read("out.zarr"), reference.convolve(stack, weights))
    assert "already finished" in cli("run", path).stdout
    assert "finished" in cli("status", "out.zarr").stdout
    assert cli_json("verify", path, "--all")["values"] == stack.size


def test_the_photo_with_its_channels_last(data, rng):
    source, weights = data / "zarr/z5py.zr/zlib", rng.random((6, 5))
    path = save(job(convolution(weights, axes=[0, 1]), str(source), device="auto"))
    result = cli(
        "run",
        path,
        "--set",
        "steps[0].convolve.mode=wrap",
        "--set",
        "run.workers=2",
        "--set",
        "run.block=[200, 200, 3]",
    )
    assert "9 computed" in result.stdout
    assert "\x1b" not in result.stderr
    assert_close(read("out.zarr"), reference.convolve(read(source), weights, "wrap", axes=(0, 1)))


def test_a_terminal_gets_a_bar(rng):
    make_zarr("in.zarr", rng.random((64, 64)), (8, 8))
    main, terminal = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "run", save(job(IDENTITY, block=8))],
        stderr=terminal,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "120"},
    ) as process:
        os.close(terminal)
        shown = b""
        try:
            while part := os.read(main, 4096):
                shown += part
        except OSError:
            os.close(main)
    assert process.returncode == 0
    assert b"/64 blocks" in shown
    assert b"left" in shown
    assert "━".encode() in shown


def test_a_wrong_job_exits_2_and_its_text_stays_text():
    Path("job.yaml").write_text('input: "[red]\\e[2Jno.zarr"\nsteps: [gaussian: {sigma: 1}]\noutput: out.zarr\n')
    result = cli("run", "job.yaml", "--json", status=2)
    assert "job.yaml, input:" in result.stderr
    assert "[red]\\x1b[2Jno.zarr does not exist" in result.stderr
    assert '"exit": 2' in result.stdout
    assert "Traceback" in cli("plan", "job.yaml", "--verbose", status=2).stderr
    assert os.listdir() == ["job.yaml"]


def test_a_script_without_a_main_guard_runs(rng):
    make_zarr("in.zarr", x := rng.random((8, 8)))
    Path("script.py").write_text(f"import haloconv as hc\nprint('once')\nhc.run({job(IDENTITY)!r})\n")
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("once\n", "")
    np.testing.assert_array_equal(read("out.zarr"), x)


def test_help_and_import_load_no_heavy_library():
    heavy = {"cupy", "dask", "numba", "numpy", "pydantic", "zarr"}
    code = f"import sys, haloconv.cli; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
    assert all(command in cli("--help").stdout for command in ("run", "plan", "status", "verify", "info"))
