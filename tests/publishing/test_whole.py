"""Only a checked file replaces another, and only a whole output counts as finished."""

import contextlib
import os
import resource
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.inspecting.status import read_status
from haloconv.running.exporting import Exporter
from haloconv.running.runner import execute
from tests import reference
from tests.helpers import convolution, interrupt, job, make_zarr, read, snapshot
from tests.inputs.reading import WEIGHTS
from tests.inputs.test_tiff import geotiff
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
STEPS = convolution(WEIGHTS)
FILES = [
    {"path": "out.ome.tif"},
    {"path": "out.tif"},
    {"path": "geo.tif"},
    {"path": "geo.tif", "pyramid": 2, "compressor": "zstd"},
    {"path": "out.fits"},
    {"path": "out.nc"},
    {"path": "out.nc", "compressor": "gzip"},
    {"path": "out.mrc"},
]
ROTATED_POLE = "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=39 +lon_0=18 +ellps=WGS84"


def state(path):
    return read_status(path).to_dict()["state"]


def file_job(rng, output):
    x = rng.random((2, 300, 300), np.float32)
    source = geotiff(x) if output["path"] == "geo.tif" else str(make_zarr("in.zarr", x).store.root)
    return job([{"compute": "2 * x"}], source, output)


def overwriting(description):
    return description | {"output": description["output"] | {"overwrite": True}}


def assert_damaged(client, description, path):
    assert state(path) == "damaged"
    for attempt in (hc.plan, lambda given: hc.run(given, client)):
        with pytest.raises(hc.JobError, match="damaged"):
            attempt(description)


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("output", FILES, ids=str)
def test_a_file_that_lacks_its_end_neither_replaces_another_nor_is_finished(client, rng, monkeypatch, output):
    description = file_job(rng, output)
    path = Path(output["path"])
    hc.run(description, client)
    assert state(str(path)) == "finished"
    whole = path.read_bytes()
    write_file = Exporter._write_file
    for share in (0.96, 0.999):

        def write_without_room(*arguments, share=share, **keywords):
            with files_limited_to(int(share * len(whole))):
                write_file(*arguments, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(Exporter, "_write_file", write_without_room)
            with pytest.raises(hc.RunError, match="File too large"):
                hc.run(overwriting(description), client)
        assert path.read_bytes() == whole
    assert hc.run(overwriting(description), client).to_dict()["blocks_computed"] == 0

    for length in (len(whole) - 40, len(whole) // 2):
        os.truncate(path, length)
        assert_damaged(client, description, str(path))


@pytest.mark.parametrize("loss", ["out.zarr/c", "out.zarr/c/1/1", "cut"])
def test_a_zarr_store_that_lost_chunks_is_not_finished(client, rng, loss):
    x = rng.random((24, 24), np.float32)
    x[:, 12:] = 0
    make_zarr("in.zarr", x, (8, 8))
    hc.run(description := job([{"compute": "2 * x"}]), client)
    assert not os.path.exists("out.zarr/c/0/2")
    Path("out.zarr/c/.DS_Store").write_text("view")
    assert hc.run(description, client).state == "already finished"
    if loss == "cut":
        os.truncate("out.zarr/c/0/0", 20)
    else:
        shutil.rmtree(loss) if os.path.isdir(loss) else os.unlink(loss)
    assert_damaged(client, description, "out.zarr")
    hc.run(overwriting(description), client)
    assert state("out.zarr") == "finished"
    assert_close(read("out.zarr"), 2 * x)


def test_an_xarray_store_may_gain_a_variable_but_not_lose_a_coordinate(client, rng):
    before = xr.Dataset({"u": (("y", "x"), rng.random((9, 8)))}, {"x": np.arange(8.0), "depth": 3.0})
    before.to_zarr("in.zarr", consolidated=False)
    hc.run(description := job(STEPS), client)
    make_zarr("out.zarr/mine", np.ones(3))
    assert state("out.zarr") == "finished"
    os.unlink("out.zarr/x/c/0")
    assert_damaged(client, description, "out.zarr")


def test_a_file_is_replaced_with_its_sidecars_and_keeps_its_mode(client, rng):
    def source(crs):
        options = {"crs": crs, "transform": rasterio.Affine(0.1, 0, 5, 0, -0.1, 5), "dtype": "float32"}
        with rasterio.open("in.tif", "w", width=30, height=20, count=2, **options) as file:
            file.write(rng.random((2, 20, 30), np.float32))
        with rasterio.open("in.tif") as file:
            return file.crs

    description = job(STEPS, "in.tif", {"path": "geo.tif"})
    source("EPSG:4326")
    with pytest.raises(hc.JobError, match="not an output of haloconv"):
        state("in.tif")
    Path("geo.tif.msk").write_text("mine")
    with pytest.raises(hc.JobError, match="geo.tif.msk exists"):
        hc.run(description, client)
    os.unlink("geo.tif.msk")
    hc.run(description, client)
    for suffix in ("ovr", "aux.xml", "msk"):
        shutil.copy("in.tif", f"geo.tif.{suffix}")
    with pytest.raises(hc.JobError, match="overlaps"):
        hc.plan(job(STEPS, "geo.tif.ovr", {"path": "geo.tif", "overwrite": True}))
    os.chmod("geo.tif", 0o600)
    crs = source(ROTATED_POLE)
    hc.run(overwriting(description), client)
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in Path().glob("*geo*")} == {
        "geo.tif": 0o600,
        "geo.tif.aux.xml": 0o600,
    }
    with rasterio.open("geo.tif") as file:
        assert file.crs == crs


@pytest.fixture
def frames(rng):
    os.mkdir("raw")
    images = {name: rng.random((16, 8 * n), np.float32) for n, name in enumerate("bcd", 1)}
    for name, image in images.items():
        fits.writeto(f"raw/{name}.fits", image)
    return images


def assert_all_right(frames, path):
    for name, image in frames.items():
        own = path.format(name=name)
        result = fits.getdata(own).astype(np.float32) if own.endswith(".fits") else read(own)
        assert_close(result, reference.convolve(image, WEIGHTS))


@pytest.mark.parametrize("key", ["._notes", ".haloconv/notes.txt", "deep/.DS_Store"])
def test_a_folder_with_only_hidden_files_is_not_replaced(client, frames, key):
    Path("out/c", key).parent.mkdir(parents=True)
    Path("out/c", key).write_text("mine")
    with pytest.raises(hc.JobError, match=f"holds {key}"):
        hc.run(job(STEPS, "raw/*.fits", {"path": "out/{name}"}), client)
    assert snapshot("out") == {f"c/{key}": b"mine"}


def test_a_store_with_a_name_keeps_its_mode_and_hidden_files(client, frames):
    hc.run(description := job(STEPS, "raw/*.fits", {"path": "out/{name}"}), client)
    Path("out/c/._notes").write_text("mine")
    os.chmod("out/c", 0o700)
    shutil.rmtree("out/c/c")
    assert_damaged(client, description, "out/{name}")
    hc.run(overwriting(description), client)
    assert Path("out/c/._notes").read_text() == "mine"
    assert stat.S_IMODE(os.stat("out/c").st_mode) == 0o700
    assert_all_right(frames, "out/{name}")


@pytest.mark.parametrize("moment", ["done", "exported"])
def test_an_output_that_is_removed_during_the_run_is_noticed(client, frames, moment):
    path = "out/{name}.fits"
    hc.run(job(STEPS, "raw/b.fits", {"path": path}), client)
    description = job(STEPS, "raw/*.fits", {"path": path})
    pending = ["out/b.fits"]

    def remove(report):
        if getattr(report, moment) and pending:
            os.unlink(pending.pop())

    if moment == "exported":
        with pytest.raises(hc.RunError, match="b.fits was removed"):
            execute(hc.Job.load(description), client, None, remove)
    assert execute(hc.Job.load(description), client, None, remove).state == "finished"
    assert not pending
    assert_all_right(frames, path)


@pytest.mark.parametrize("change", ["arrives", "is corrected", "is removed"])
def test_a_stopped_job_keeps_its_blocks_when_a_frame_changes(client, rng, frames, change):
    """The frames have 2, 4 and 6 blocks."""
    path = "out/{name}.zarr"
    description = job(STEPS, "raw/*.fits", {"path": path, "chunks": 8}, block=8)
    assert hc.run(description, client, part="1/2").state == "part finished"
    if change == "is removed":
        del frames["b"]
        os.unlink("raw/b.fits")
    else:
        name = "a" if change == "arrives" else "b"
        frames[name] = rng.random((8, 8), np.float32)
        fits.writeto(f"raw/{name}.fits", frames[name], overwrite=True)
    with pytest.raises(hc.JobError, match="another job"):
        hc.plan(description | {"steps": [{"compute": "x"}]})
    assert hc.plan(description).action == "resume"
    interrupt(client, description, 1)
    assert hc.run(description, client).to_dict()["blocks_earlier"] == (7 if change == "arrives" else 5)
    assert_all_right(frames, path)
    assert sorted(os.listdir("out")) == [f"{name}.zarr" for name in sorted(frames)]


@pytest.mark.parametrize("path", sorted({output["path"] for output in FILES}))
def test_an_inputs_name_stays_one_line_of_text(client, rng, path):
    name = 'a\nhaloconv = {}\r<&">' + "haloconv|" * 9 + "\u2028.tif"
    x = rng.random((1, 8, 9), np.float32)
    os.rename(geotiff(x), name) if path == "geo.tif" else tifffile.imwrite(name, x[0])
    hc.run(job(STEPS, name, {"path": path}), client)
    assert os.path.basename(read_status(path).to_dict()["provenance"]["job"]["input"]["path"]) == name
    if path == "out.tif":
        with tifffile.TiffFile(path) as file:
            assert len(file.imagej_metadata["Info"].splitlines()) == 2


@pytest.mark.parametrize(
    ("attributes", "path", "cause"),
    [
        ({"n" * 300: 1}, "out.nc", "can't hold the attribute 'nnn"),
        ({"note": "caf\udce9"}, "out.nc", "can't hold the attribute 'note'"),
        ({}, "caf\udce9.nc", "only to paths in UTF-8"),
        ({}, "{name}" + "n" * 200 + ".fits", "over the file system's limit"),
        *(({}, f"out.{suffix}", "doesn't write the format") for suffix in ("N5", "ims", "png", "nii.gz")),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_a_writer_would_reject_is_refused_by_plan(attributes, path, cause):
    make_zarr(source := "i" * 100 + ".zarr", np.ones((4, 4)), attributes=attributes)
    with pytest.raises(hc.JobError, match=cause):
        hc.plan(job([], source, {"path": path}))


def test_an_imagej_plane_of_4_gib_is_refused_by_plan():
    zarr.create_array("in.zarr", shape=(2**15, 2**15), chunks=(4096, 4096), dtype="float32")
    with pytest.raises(hc.JobError, match="planes of under 4 GiB"):
        hc.plan(job([], output={"path": "out.tif"}))


def test_a_path_in_ome_zarr_gets_ome_zarr_unless_another_form_was_begun(client, rng):
    make_zarr("in.zarr", x := rng.random((16, 16), np.float32), (8, 8))
    description = job(STEPS, output={"path": "new.ome.zarr"}, block=8)
    interrupt(client, description, 1)
    hc.run(description, client)
    assert "multiscales" in zarr.open_group("new.ome.zarr").attrs["ome"]
    assert_close(read("new.ome.zarr/0"), reference.convolve(x, WEIGHTS))

    interrupt(client, job(STEPS, block=8), 1)
    os.rename("out.zarr", "old.ome.zarr")
    description["output"]["path"] = "old.ome.zarr"
    assert hc.run(description, client).to_dict()["blocks_earlier"] == 1
    assert hc.run(description, client).state == "already finished"
    assert_close(read("old.ome.zarr"), reference.convolve(x, WEIGHTS))
