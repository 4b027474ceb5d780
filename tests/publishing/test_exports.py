"""A file appears only when it is whole, and many of them are one job."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray as xr
from astropy.io import fits

import haloconv as hc
from haloconv.inspecting.status import read_status
from haloconv.inspecting.verify import verify_job
from haloconv.running.runner import execute
from tests import reference
from tests.helpers import Stop, cli, convolution, interrupt, job, make_zarr, read, save, snapshot
from tests.inputs.reading import WEIGHTS
from tests.inputs.test_tiff import geotiff
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
STEPS = convolution(WEIGHTS)


def state(path):
    return read_status(path).to_dict()["state"]


def stop_while_exporting(report):
    if report.exported:
        raise Stop


@pytest.mark.parametrize("path", ["out.ome.tif", "out.tif", "geo.tif", "out.fits", "out.nc", "out.mrc"])
def test_the_life_of_a_file(client, rng, path):
    x = rng.random((40, 50), np.float32)
    source = geotiff(x[None]) if path == "geo.tif" else str(make_zarr("in.zarr", x).store.root)
    description = job(STEPS, source, {"path": path})
    assert state(path) == "not started"
    assert not verify_job(hc.Job.load(description), 4).ok

    with pytest.raises(Stop):
        execute(hc.Job.load(description), client, None, stop_while_exporting)
    assert not os.path.exists(path)
    assert state(path) == "unfinished"
    assert hc.run(description, client).to_dict()["blocks_computed"] == 0
    assert sorted(os.listdir()) == sorted([path, os.path.basename(source)])
    assert state(path) == "finished"
    # A kill in the last moment of the cleaning leaves these folders.
    os.makedirs(f".{path}.haloconv/.haloconv")
    assert hc.run(description, client).to_dict()["state"] == "already finished"
    assert not os.path.exists(f".{path}.haloconv")
    assert verify_job(hc.Job.load(description), None).ok

    other = job([{"compute": "x"}], source, {"path": path})
    with pytest.raises(hc.JobError, match="output of another job, which differs in its steps"):
        hc.run(other, client)
    old = Path(path).read_bytes()
    other["output"]["overwrite"] = True
    with pytest.raises(Stop):
        execute(hc.Job.load(other), client, None, stop_while_exporting)
    assert Path(path).read_bytes() == old
    hc.run(other, client)
    content = Path(path).read_bytes()
    start = next(i for order in "<>" if (i := content.find(x[20, :8].astype(f"{order}f4").tobytes())) > 0)
    Path(path).write_bytes(content[:start] + bytes(32) + content[start + 32 :])
    assert "is wrong: [20, 0] is 0" in verify_job(hc.Job.load(other), None).problems[0]

    Path(path).write_text("my notes")
    with pytest.raises(hc.JobError, match="Even overwrite won't replace it"):
        hc.run(other, client)
    assert Path(path).read_text() == "my notes"


def test_a_kill_during_the_export_filters_nothing_again(rng):
    make_zarr("in.zarr", x := rng.random((40, 50), np.float32))
    save(job(STEPS, output={"path": "out.fits"}, workers=1, fsync=True))
    script = """
import os, haloconv as hc
from haloconv.running.runner import execute
execute(hc.Job.load("job.yaml"), None, None, lambda report: report.exported and os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=200).returncode == -signal.SIGKILL
    assert not os.path.exists("out.fits")
    assert '"blocks_computed": 0' in cli("run", "job.yaml", "--json").stdout
    assert_close(fits.getdata("out.fits").astype(np.float32), reference.convolve(x, WEIGHTS))
    assert sorted(os.listdir()) == ["in.zarr", "job.yaml", "out.fits"]


def test_hidden_chunks_that_vanish_are_computed_again(client, rng):
    make_zarr("in.zarr", x := rng.random((40, 50), np.float32))
    description = job(STEPS, output={"path": "out.fits"})
    with pytest.raises(Stop):
        execute(hc.Job.load(description), client, None, stop_while_exporting)
    (chunk,) = [path for path in Path(".out.fits.haloconv/0").glob("*/c/**/*") if path.is_file()]
    chunk.unlink()
    hc.run(description, client)
    assert_close(fits.getdata("out.fits").astype(np.float32), reference.convolve(x, WEIGHTS))


def test_the_parts_of_a_job_array_export_once_all_are_done(client, rng):
    make_zarr("in.zarr", x := rng.random((3, 300, 300), np.float32), dimension_names=list("cyx"))
    description = job(STEPS, output={"path": "out.tif"}, block=[1, 300, 300])
    assert hc.run(description, client, part="1/2").to_dict()["state"] == "part finished"
    assert not os.path.exists("out.tif")
    hc.run(description, client, part="2/2")
    assert_close(tifffile.imread("out.tif"), reference.convolve(x, WEIGHTS[None]))


def test_an_input_or_a_folder_is_never_replaced(rng):
    fits.writeto("in.fits", rng.random((4, 4)))
    os.mkdir("folder.fits")
    os.symlink("in.fits", "link.fits")
    for path in ("in.fits", "folder.fits", "link.fits", "{name}.fits"):
        before = snapshot(".")
        with pytest.raises(hc.JobError):
            hc.run(job(STEPS, "in.fits", {"path": path, "overwrite": True}))
        assert snapshot(".") == before


def test_an_unfinished_zarr_store_with_a_files_name_is_continued(client, rng):
    make_zarr("in.zarr", x := rng.random((40, 50), np.float32), (8, 8))
    interrupt(client, job(STEPS, block=8))
    os.rename("out.zarr", "out.mrc")
    assert hc.run(job(STEPS, output={"path": "out.mrc"}), client).to_dict()["blocks_earlier"] >= 3
    assert state("out.mrc") == "finished"
    assert_close(read("out.mrc"), reference.convolve(x, WEIGHTS))


@pytest.fixture
def frames(rng):
    os.mkdir("raw")
    images = {f"m{n} [a]": rng.random((20 + n, 30), np.float32) for n in range(7)}
    for name, image in images.items():
        fits.writeto(f"raw/{name}.fits", image, fits.Header({"OBJECT": name}))
    return images


@pytest.mark.parametrize("path", ["out/{name}_smooth.fits", "{name}/smooth.zarr"])
def test_a_pattern_with_a_name_is_one_resumable_job(client, frames, path):
    description = job(STEPS, "raw/*.fits", {"path": path})
    interrupt(client, description, 2)
    assert state(path) == "unfinished"
    assert hc.run(description, client).to_dict()["blocks_computed"] <= 5
    for name, image in frames.items():
        own = path.format(name=name)
        result = read(own) if own.endswith(".zarr") else fits.getdata(own).astype(np.float32)
        assert_close(result, reference.convolve(image, WEIGHTS))
        assert own.endswith(".zarr") or fits.getheader(own)["OBJECT"] == name
    assert read_status(path).to_dict()["count"] == 7
    assert verify_job(hc.Job.load(description), None).ok
    assert not [*Path().rglob(".*haloconv")]

    # Each output is that of a job for its file alone, and a new file is all that is left to do.
    alone = job(STEPS, "raw/m3 [a].fits", {"path": path.format(name="m3 [a]")})
    assert hc.run(alone, client).to_dict()["state"] == "already finished"
    fits.writeto("raw/new.fits", np.ones((5, 5)))
    assert hc.run(description, client).to_dict()["blocks_computed"] == 1
    assert state(path.format(name="new")) == "finished"


def test_every_series_goes_into_one_file_or_into_its_own(client, rng):
    series = [rng.random((20, 30), np.float32), rng.random((3, 10, 12), np.float32)]
    with tifffile.TiffWriter("in.ome.tif") as file:
        for image in series:
            file.write(image, metadata={"axes": "ZYX"[-image.ndim :]}, photometric="minisblack")
    source = {"path": "in.ome.tif", "series": "all"}
    for path in ("out.ome.tif", "series_{name}.tif", "out.zarr"):
        description = job([{"compute": "2 * x"}], source, {"path": path})
        hc.run(description, client)
        assert verify_job(hc.Job.load(description), None).ok
    for number, image in enumerate(series):
        assert_close(tifffile.imread("out.ome.tif", series=number), 2 * image)
        assert_close(tifffile.imread(f"series_{number}.tif"), 2 * image)
        assert_close(read(f"out.zarr/{number}"), 2 * image)
    for path, message in (("out.fits", "Put {name} in the path"), ("out.nc", "has another y")):
        with pytest.raises(hc.JobError, match=message):
            hc.plan(job([], source, {"path": path}))


def test_several_variables_of_an_xarray_store(client, rng):
    before = xr.Dataset({name: (("y", "x"), rng.random((9, 8))) for name in "uvw"}, {"x": np.arange(8.0)})
    before.to_zarr("in.zarr", consolidated=False)
    source = {"path": "in.zarr", "variable": ["u", "w"]}
    for path in ("out.zarr", "{name}.nc"):
        hc.run(job([{"compute": "2 * x"}], source, {"path": path}), client)
    xr.testing.assert_allclose(xr.open_zarr("out.zarr", consolidated=True), 2 * before[["u", "w"]])
    xr.testing.assert_allclose(xr.load_dataset("w.nc"), 2 * before[["w"]])


def test_every_block_is_in_the_ledger_when_the_export_begins(client, rng, monkeypatch):
    monkeypatch.setattr("haloconv.publishing.ledger._PAUSE_FACTOR", 1e9)
    monkeypatch.setattr("haloconv.publishing.ledger._LONGEST_PAUSE_SECONDS", 1e9)
    # As in a bucket, the record can't be written again at once.
    monkeypatch.setattr("haloconv.stores.store.WritableStore.rewrite_seconds", 1.0)
    make_zarr("in.zarr", rng.random((40, 50), np.float32))
    recorded = []

    def watcher(report):
        if report.exported:
            recorded.append(read_status("out.fits").to_dict()["blocks_done"])

    execute(hc.Job.load(job(STEPS, output={"path": "out.fits"})), client, None, watcher)
    assert recorded == [1]
