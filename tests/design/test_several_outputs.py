"""A job may have a list of outputs, each with its own result, mask, attributes and `overwrite`."""

import errno
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import tifffile
import xarray as xr
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.inspecting.status import read_status
from haloconv.running.runner import execute
from tests.helpers import Stop, interrupt, job, make_zarr, read, snapshot
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
STEPS = [{"gaussian": {"sigma": [1, 2]}, "name": "large"}, {"compute": "input - large", "name": "small"}]
LARGE = {"path": "large.zarr", "of": "large", "chunks": [16, 16]}


def with_outputs(outputs, steps=STEPS, source="in.zarr", **more):
    return job(steps, source) | {"output": outputs, **more}


def smoothed(x):
    return scipy.ndimage.gaussian_filter(x.astype(np.float64), [1, 2]).astype(np.float32)


def in_fits(path):
    return fits.getdata(path).astype(np.float32)


def version(path):
    return os.stat(path).st_ino, os.stat(path).st_mtime_ns


@pytest.fixture
def x(rng):
    make_zarr("in.zarr", values := rng.random((40, 50), np.float32), (16, 16), dimension_names=list("yx"))
    return values


def test_each_output_gets_its_result_and_is_finished_on_its_own(client, x):
    description = with_outputs(["maps/small.fits", LARGE, {"path": "both.zarr", "of": ["small", "large"]}])
    hc.run(description, client)
    assert sorted(os.listdir()) + os.listdir("maps") == ["both.zarr", "in.zarr", "large.zarr", "maps", "small.fits"]
    assert_close(read("large.zarr"), smoothed(x))
    np.testing.assert_allclose(read("both.zarr"), [x - smoothed(x), smoothed(x)], atol=1e-6)
    np.testing.assert_allclose(in_fits("maps/small.fits"), x - smoothed(x), atol=1e-6)
    assert zarr.open("large.zarr").attrs["haloconv"]["job"]["output"]["of"] == "large"
    assert read_status("maps/small.fits").finished
    assert hc.run(description, client).to_dict()["state"] == "already finished"

    kept = version("large.zarr/zarr.json")
    os.unlink("maps/small.fits")
    assert hc.run(description, client).to_dict()["blocks_computed"] == 1
    np.testing.assert_allclose(in_fits("maps/small.fits"), x - smoothed(x), atol=1e-6)
    assert version("large.zarr/zarr.json") == kept

    os.unlink("large.zarr/c/0/0")
    with pytest.raises(hc.JobError, match=r"^output\[1\]: .*large.zarr is damaged"):
        hc.run(description, client)


def test_overwrite_holds_for_its_own_output_only(client, x):
    hc.run(with_outputs([LARGE, "small.fits"]), client)
    large, small = version("large.zarr/zarr.json"), version("small.fits")
    again = {"path": "small.fits", "overwrite": True}
    hc.run(with_outputs([LARGE, again]), client)
    assert version("large.zarr/zarr.json") == large
    assert version("small.fits") != small

    before = snapshot(".")
    for change in ({"of": "small"}, {"where": "small"}, {"attributes": {"units": "m"}}):
        with pytest.raises(hc.JobError, match=r"^output\[0\]: .* another job, which differs in its output settings"):
            hc.run(with_outputs([LARGE | change, again]), client)
    assert snapshot(".") == before


def test_outputs_resume_as_one_also_when_another_is_added(client, x):
    outputs = [LARGE, {"path": "small.zarr", "chunks": [16, 16]}]
    run = {"device": "cpu", "fsync": False, "block": 16}
    interrupt(client, with_outputs(outputs, run=run), 4)
    assert sorted(os.listdir()) == [".large.zarr.haloconv", ".small.zarr.haloconv", "in.zarr"]
    assert hc.plan(with_outputs(outputs, run=run)).to_dict()["blocks_done"] >= 4
    report = hc.run(with_outputs([*outputs, "small.tif"], run=run), client).to_dict()
    assert report["blocks_earlier"] >= 4
    assert_close(read("large.zarr"), smoothed(x))
    for small in (read("small.zarr"), tifffile.imread("small.tif")):
        np.testing.assert_allclose(small, x - smoothed(x), atol=1e-6)


def states(*paths):
    return [read_status(path).to_dict()["state"] for path in paths]


def test_a_stopped_job_is_found_from_any_output_and_leaves_nothing_behind(client, x):
    run = {"device": "cpu", "fsync": False, "block": 16}
    small = {"path": "maps/small.zarr", "chunks": [16, 16]}
    done, gone = small | {"path": "done.zarr"}, small | {"path": "gone/small.zarr"}
    hc.run(with_outputs([LARGE, done], run=run), client)
    shutil.rmtree("large.zarr")
    interrupt(client, with_outputs([LARGE, done, small, gone], run=run), 4)
    assert states("large.zarr", "maps/small.zarr", "gone/small.zarr") == ["unfinished"] * 3
    assert states("done.zarr", "other.fits") == ["finished", "not started"]

    other_steps = [{**STEPS[0], "gaussian": {"sigma": 3}}, STEPS[1]]
    with pytest.raises(hc.JobError, match="unfinished output of another job"):
        hc.run(with_outputs([LARGE | {"overwrite": True}, small], other_steps, run=run), client)
    assert "Remove that folder" in str(hc.plan(with_outputs(small, run=run)).warnings)

    # The output beside which the blocks lie has left the list.
    assert hc.run(with_outputs([done, small], run=run), client).to_dict()["blocks_earlier"]
    np.testing.assert_allclose(read("maps/small.zarr"), x - smoothed(x), atol=1e-6)
    assert sorted(os.listdir()) == ["done.zarr", "gone", "in.zarr", "maps"]
    assert os.listdir("maps") + os.listdir("gone") == ["small.zarr"]


def test_the_parts_of_a_job_array_finish_all_outputs(client, x):
    description = with_outputs([LARGE, "maps/small.fits"])
    description["run"]["block"] = 16
    assert [hc.run(description, client, part=part).state for part in ("1/2", "2/2")] == ["part finished", "finished"]
    np.testing.assert_allclose(in_fits("maps/small.fits") + read("large.zarr"), x, atol=1e-6)
    assert sorted(os.listdir()) + os.listdir("maps") == ["in.zarr", "large.zarr", "maps", "small.fits"]


def test_a_finished_output_of_one_job_counts_in_a_list(client, x):
    hc.run(with_outputs("small.zarr"), client)
    kept = version("small.zarr/zarr.json")
    hc.run(with_outputs(["small.zarr", LARGE]), client)
    assert version("small.zarr/zarr.json") == kept
    assert_close(read("large.zarr"), smoothed(x))


def test_a_stop_between_two_exports_keeps_the_first(client, x):
    description = with_outputs([LARGE, "small.fits"])

    def stop_after_the_first(_):
        if os.path.exists("large.zarr"):
            raise Stop

    with pytest.raises(Stop):
        execute(hc.Job.load(description), client, None, stop_after_the_first)
    assert states("large.zarr", "small.fits") == ["finished", "unfinished"]
    assert hc.run(description, client).to_dict()["blocks_computed"] == 0
    assert sorted(os.listdir()) == ["in.zarr", "large.zarr", "small.fits"]


def test_a_kill_at_any_moment_of_the_exports_loses_nothing(client, x, monkeypatch):
    """A copy of the folder before each rename or removal is what a kill at that moment would leave."""
    outputs = [LARGE | {"path": "out/large.zarr", "chunks": 64}, {"path": "out/maps/small.fits", "where": "bright"}]
    steps = [{"compute": "input > 0.5", "name": "bright"}, {**STEPS[0], "of": "input"}, STEPS[1]]
    hc.run(with_outputs(outputs, [steps[0], {"compute": "input * 0", "name": "large"}, STEPS[1]]), client)
    description = with_outputs([output | {"overwrite": True} for output in outputs], steps)
    copies = []

    def copying(operation):
        def copy_first(*arguments, **keywords):
            if threading.current_thread() is threading.main_thread():
                copies.append(f"killed/{len(copies)}")
                shutil.copytree("out", copies[-1], ignore=shutil.ignore_patterns("writer-*"))
            return operation(*arguments, **keywords)

        return copy_first

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", copying(os.rename))
        patch.setattr(os, "unlink", copying(os.unlink))
        hc.run(description, client)
    assert len(copies) > 5
    for copy in copies:
        shutil.rmtree("out")
        os.rename(copy, "out")
        if os.path.exists("out/large.zarr") and read("out/large.zarr").any():
            assert_close(read("out/large.zarr"), smoothed(x))
        hc.run(description, client)
        assert_close(read("out/large.zarr"), smoothed(x))
        expected = np.where(x > 0.5, x - smoothed(x), np.nan)
        np.testing.assert_allclose(in_fits("out/maps/small.fits"), expected, atol=1e-6)
        assert sorted(os.listdir("out")) + os.listdir("out/maps") == ["large.zarr", "maps", "small.fits"]


def test_a_store_on_another_file_system_is_copied(client, x, monkeypatch):
    rename = os.rename

    def within_one_folder_only(source, target):
        if ("/far/" in str(source)) != ("/far/" in str(target)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    monkeypatch.setattr(os, "rename", within_one_folder_only)
    monkeypatch.setattr(os, "replace", within_one_folder_only)
    hc.run(with_outputs([LARGE, "far/small.zarr", "far/small.fits"]), client)
    np.testing.assert_allclose(read("far/small.zarr"), x - smoothed(x), atol=1e-6)
    assert sorted(os.listdir("far")) == ["small.fits", "small.zarr"]


def test_each_name_gets_each_output(client, rng):
    frames = rng.random((2, 20, 30), np.float32)
    for name, frame in zip("ab", frames):
        fits.writeto(f"{name}.fits", frame)
    hc.run(with_outputs([{"path": "large/{name}.fits", "of": "large"}, "small/{name}.zarr"], source="*.fits"), client)
    for name, frame in zip("ab", frames):
        assert_close(in_fits(f"large/{name}.fits"), smoothed(frame))
        np.testing.assert_allclose(read(f"small/{name}.zarr"), frame - smoothed(frame), atol=1e-6)


@pytest.mark.parametrize(("keys", "outside"), [({}, 0), ({"dtype": "int16", "nodata": -7}, -7)])
def test_a_computed_mask_is_stored_and_then_removed(client, x, keys, outside):
    steps = [{"compute": "input > 0.5", "name": "bright"}, {"compute": "input * 1000 // 1"}]
    description = with_outputs({"path": "out.zarr", "where": "bright", "chunks": [16, 16], **keys}, steps)
    description["run"]["block"] = 16
    interrupt(client, description, 1)
    assert os.listdir("out.zarr/.haloconv/values")
    hc.run(description, client)
    np.testing.assert_array_equal(read("out.zarr"), np.where(x > 0.5, x * 1000 // 1, outside))
    assert sorted(os.listdir("out.zarr")) == ["c", "zarr.json"]


def test_stored_values_of_another_job_are_not_read(client, x):
    def masked_by(mask, **keys):
        steps = [{"compute": mask, "name": "mask"}, {"compute": "input"}]
        return with_outputs({"path": "out.zarr", "where": "mask", **keys}, steps)

    interrupt(client, masked_by("input > 0.5"), 1)
    hc.run(masked_by("input > 2", overwrite=True), client)
    assert not read("out.zarr").any()


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([LARGE, "./large.zarr"], r"^output\[1\]: .*large.zarr collides with .* which output\[0\] writes\. Give each"),
        ([LARGE, "linked/large.zarr"], r"^output\[1\]: .*linked/large.zarr collides with"),
        (["large.zarr/small.tif", LARGE], r"^output\[0\]: .*small.tif lies inside .*large.zarr, .* side by side"),
        ([LARGE, ".large.zarr.haloconv/a.tif"], r"^output\[1\]: .* where the job keeps its unfinished blocks"),
        ([LARGE, "a.tif", ".a.tif.haloconv"], r"^output\[2\]: .* where the job keeps its unfinished blocks"),
        ([LARGE, "in.zarr/small.tif"], r"^output\[1\]: .* overlaps the input"),
        ([LARGE, "{name}.tif"], r"^output: only some of the paths have \{name\}"),
        ([LARGE, {"path": "a.tif", "dtpye": "u2"}], r'^output\[1\]\.dtpye: unknown key. Did you mean "dtype"'),
        ([LARGE, {"path": "a.tif", "chunks": 8}], r"^output\[1\]\.chunks: this key is for Zarr"),
        ([LARGE, {"path": "a.tif", "of": "smal"}], r'^output\[1\]\.of: "smal" is neither .* large, small'),
        ({"path": "a.tif", "where": "mask"}, r'^output\.where: "mask" is neither'),
        ({"path": "a.tif", "of": ["small", "small"]}, r'^output\.of: "small" is listed twice'),
        ([LARGE], r"^steps\[1\]: no output stores its result\. Remove it"),
        ([], r"^output: the list has 0 outputs"),
        (None, r"^output: this key is required\. Add it"),
    ],
)
def test_outputs_that_make_no_sense_are_refused(x, outputs, message):
    Path("linked").symlink_to(".")
    with pytest.raises(hc.JobError, match=message):
        hc.plan(with_outputs(outputs))
    assert sorted(os.listdir()) == ["in.zarr", "linked"]


def test_a_preview_needs_no_output(x):
    description = {key: value for key, value in job(STEPS).items() if key != "output"}
    np.testing.assert_allclose(hc.preview(description).after, x - smoothed(x), atol=1e-6)


def test_a_list_of_outputs_survives_overrides():
    loaded = hc.Job.load(with_outputs([LARGE, {"path": "a.nc", "of": ["large", "small"], "attributes": {"a": None}}]))
    assert hc.Job.load(loaded, ["run.workers=2"]).outputs == loaded.outputs
    changed = hc.Job.load(with_outputs([LARGE, "a.tif"]), ["output.overwrite=true", "output[1].dtype=uint8"])
    assert [(spec.overwrite, spec.dtype) for spec in changed.outputs] == [(True, None), (True, "uint8")]


def test_a_resampled_extra_input_has_its_own_cards_on_the_inputs_grid(client, rng):
    def write_band(path, length, primary, **cards):
        sky = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": -0.01 / length, "CDELT2": 0.01 / length}
        sky |= {"CRPIX1": length / 2 + 0.5, "CRPIX2": length / 2 + 0.5, "PIXAR_A2": (36 / length) ** 2}
        image = fits.ImageHDU(rng.random((length, length), "f4"), fits.Header(sky | cards), "SCI")
        fits.HDUList([fits.PrimaryHDU(header=fits.Header(primary)), image]).writeto(path)
        return {"path": path, "hdu": "SCI"}

    blue = write_band("blue.fits", 16, {"TELESCOP": "HST", "PROPOSID": 1}, FILTER="B", EXPTIME=9, BUNIT="count")
    red = write_band("red.fits", 8, {"TELESCOP": "JWST"}, FILTER="R", BUNIT="MJy/sr")
    steps = [{"resample": {"like": "input"}, "of": "red", "name": "fine"}]
    hc.run(job(steps, blue, {"path": "both.fits", "of": ["input", "fine"]}) | {"extra_inputs": {"red": red}}, client)
    keys = "TELESCOP", "PROPOSID", "FILTER", "EXPTIME", "BUNIT", "CRPIX1", "PIXAR_A2"
    found = [list(map(fits.getheader("both.fits", name).get, keys)) for name in ("INPUT", "FINE")]
    assert found == [["HST", 1, "B", 9, "count", 8.5, 5.0625], ["JWST", None, "R", None, "MJy/sr", 8.5, 5.0625]]


@pytest.mark.parametrize("output", [{"path": "both.nc"}, {"path": "both.zarr", "format": "xarray"}])
def test_a_time_mean_lies_beside_its_series(client, rng, output):
    days = np.arange("2020-01-01", "2020-01-06", dtype="M8[D]").astype("M8[ns]")
    coordinates = {"time": days, "lat": np.arange(6.0), "lon": np.arange(8.0)}
    series = xr.DataArray(rng.random((5, 6, 8)), coordinates, name="sla")
    series.to_netcdf("in.nc")
    steps = [{"reduce": {"statistic": "mean", "axes": ["time"]}, "name": "mean"}, {"compute": "input - x", "name": "a"}]
    hc.run(description := job(steps, "in.nc", output | {"of": ["mean", "a"]}), client)
    both = xr.load_dataset(output["path"])
    xr.testing.assert_allclose(both["a"], series - series.mean("time"))
    xr.testing.assert_allclose(both["mean"].squeeze("time_mean", drop=True), series.mean("time"))
    assert both["time_mean"] == days[2] and both["mean"].cell_methods == "time_mean: mean"
    assert hc.verify(description).ok
