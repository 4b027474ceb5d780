"""A microscopist's files are paired, stacked and measured as they were meant, or refused with a remedy that works."""

import os
import signal
import threading

import mrcfile
import numpy as np
import pytest
import tifffile
import zarr

import haloconv as hc
from haloconv.axes.channel_names import channel_order
from haloconv.inputs.formats.file_names import arrange
from haloconv.inspecting import verify
from tests.helpers import convolution, job, make_zarr, plan, read, run, write

pytestmark = pytest.mark.usefixtures("folder")


def save_channels(path, values, names):
    axes = "CZYX" if values.ndim == 4 else "CYX"
    tifffile.imwrite(path, values, photometric="minisblack", metadata={"axes": axes, "Channel": {"Name": names}})


def save_imagej(path, values, size, **notes):
    metadata = {"axes": "ZYX", "unit": "um", **notes}
    tifffile.imwrite(path, values.astype("f4"), imagej=True, resolution=(1 / size, 1 / size), metadata=metadata)


@pytest.mark.parametrize(
    ("other", "order"),
    [("gfp dapi", [1, 0]), ("Cy5 GFP DAPI", [2, 1]), ("DAPI GFP", None), ("a b", None), ("DAPI b", None), ("", None)],
)
def test_channel_order(other, order):
    assert channel_order(["DAPI", "GFP"], other.split(), "") == order


def test_a_flat_is_paired_by_channel_name(client, rng):
    save_channels("in.ome.tif", x := rng.random((2, 3, 8, 9), "f4"), ["DAPI", "GFP"])
    save_channels("flat.ome.tif", flat := 1 + rng.random((2, 8, 9), "f4"), ["GFP", "DAPI"])
    description = job([{"compute": "x / flat"}], "in.ome.tif") | {"extra_inputs": {"flat": "flat.ome.tif"}}
    hc.run(description, client)
    np.testing.assert_allclose(read("out.zarr"), x / flat[::-1, None], rtol=1e-6)

    save_channels("flat.ome.tif", flat, ["GFP", "Cy5"])
    description["output"]["path"] = "other.zarr"
    with pytest.raises(hc.JobError, match=r"Only some of the names match.*pair_by: index"):
        hc.plan(description)
    hc.plan(description | {"extra_inputs": {"flat": {"path": "flat.ome.tif", "pair_by": "index"}}})


def test_a_psf_file_is_paired_by_channel_name(client, rng):
    points = np.zeros((2, 5, 5, 5), "f4")
    points[:, 2, 2, 2] = 1
    save_channels("in.ome.tif", points, ["DAPI", "GFP"])
    save_channels("psf.ome.tif", psfs := rng.random((2, 5, 5, 5), "f4"), ["GFP", "DAPI"])
    with pytest.raises(hc.JobError, match="channel_axis: c"):
        plan([{"deconvolve": {"psf": "psf.ome.tif"}}], "in.ome.tif")
    run(client, convolution({"path": "psf.ome.tif", "channel_axis": "c"}, mode="constant"), "in.ome.tif")
    np.testing.assert_allclose(read("out.zarr"), psfs[::-1], atol=1e-5)


def test_weights_are_not_resampled_on_an_assumed_size(rng):
    def planned(source="in.tif", **options):
        return plan(convolution({"path": "psf.tif", **options}), source)["weights"][0]

    save_imagej("in.tif", np.zeros((12, 16, 16)), 0.1, spacing=0.3)
    save_imagej("psf.tif", psf := rng.random((7, 9, 9)), 0.1)
    with pytest.raises(hc.JobError, match=r"psf\.tif is only assumed.*Give its voxel_size"):
        planned()
    assert planned(resample=False)["shape"] == planned(voxel_size={"z": "0.3um"})["shape"] == [7, 9, 9]
    assert planned(voxel_size={"z": "0.6um"})["name"].endswith("(resampled from 7x9x9 with voxels of z 0.6 um)")

    save_imagej("psf.tif", psf, 1, spacing=1)
    assert planned()["shape"] == [7, 9, 9]
    save_imagej("near.tif", np.zeros((12, 16, 16)), 0.5, spacing=0.5)
    with pytest.raises(hc.JobError, match="may be a placeholder"):
        planned("near.tif")
    assert planned("near.tif", resample=True)["shape"][0] > 7

    save_imagej("psf.tif", psf, 0.5, spacing=0.5)
    save_imagej("in.tif", np.zeros((12, 16, 16)), 1, spacing=1)
    with pytest.raises(hc.JobError, match=r"Give input\.voxel_size"):
        planned()
    assert planned({"path": "in.tif", "voxel_size": "1um"})["shape"][0] < 7


@pytest.mark.parametrize(
    ("names", "meanings"),
    [
        ([f"plate_{well}_s1_w{c}.TIF" for well in ("A01", "A02", "A07") for c in (1, 2)], ["c", "well"]),
        ([f"plate_{well}_s{s}_w1.TIF" for well in ("C01", "C02") for s in (1, 2)], ["well", "position"]),
        ([f"plate_{well}.tif" for well in ("A1", "A2", "B1")], ["well"]),
        ([f"Blaze_C0{c}_Z000{z}.tif" for c in (1, 2) for z in (0, 1)], ["c", "z"]),
        ([f"r0{row}c01f01p01-ch1.tiff" for row in (1, 2)], ["position"]),
        ([f"a_ch0_stack000{t}_488nm_{1003 * t:07}msec_{1003 * t + 77:010}msecAbs.tif" for t in range(3)], ["t"]),
        ([f"stack000{z}.tif" for z in range(3)], [None]),
    ],
)
def test_wells_and_time_stamps_are_not_planes(names, meanings):
    assert [token.meaning for token in arrange(names)[0]] == meanings


def test_wells_are_filtered_apart(client):
    os.mkdir("plate")
    for number in (1, 2, 3):
        tifffile.imwrite(f"plate/plate_A0{number}_s1_w1.TIF", np.full((8, 8), 10 * number, "u2"))
    run(client, [{"gaussian": {"sigma": 1}}], "plate")
    np.testing.assert_allclose(read("out.zarr")[:, 4, 4], [10, 20, 30], rtol=1e-5)


def test_computed_holes_stay_out_of_a_pyramid(client, rng):
    make_zarr("in.zarr", x := rng.integers(0, 10, (16, 16)).astype("u2"), dimension_names=list("yx"))
    write(client, [{"compute": "where(x > 0, x, nan)"}], "in.zarr", "out.ome.zarr", pyramid=2)
    expected = np.nanmean(np.where(x > 0, x, np.nan).reshape(8, 2, 8, 2), (1, 3))
    np.testing.assert_allclose(read("out.ome.zarr/1"), expected, rtol=1e-6)


def test_a_display_window_leaves_out_nodata(client):
    make_zarr("in.zarr", np.repeat(np.uint16([[500], [800], [65535]]), 8, 1), dimension_names=list("yx"))
    output = {"path": "o.zarr", "format": "ome-zarr", "dtype": "uint16"}
    run(client, [{"compute": "x - 100"}], {"path": "in.zarr", "nodata": 65535}, output)
    window = zarr.open_group("o.zarr", mode="r").attrs["ome"]["omero"]["channels"][0]["window"]
    assert (window["start"], window["end"]) == (400, 700)


@pytest.mark.parametrize("mask", ["255 * (x > 7)", "where(x > 7, 255, 0)"])
def test_a_mask_keeps_its_top_value(client, mask):
    make_zarr("in.zarr", np.uint8([[1, 9, 255]]))
    run(client, [{"compute": mask}], {"path": "in.zarr", "nodata": 255}, {"dtype": "uint8"})
    assert read("out.zarr").tolist() == [[0, 255, 0]]
    assert "_FillValue" not in zarr.open_array("out.zarr", mode="r").attrs


def test_the_advice_for_voxel_sizes_names_ome_zarr():
    save_imagej("in.tif", np.zeros((5, 8, 8)), 0.1, spacing=0.3)
    steps = [{"gaussian": {"sigma": 1}}]
    assert any("end the path in .ome.zarr" in warning for warning in plan(steps, "in.tif")["warnings"])
    assert not plan(steps, "in.tif", {"path": "out.ome.zarr"})["warnings"]


def test_a_curved_calibration_is_refused():
    description = "ImageJ=1.54f\ncf=1\nc0=0\nc1=1\nc2=2\n"
    tifffile.imwrite("in.tif", np.ones((8, 8), "u2"), description=description, metadata=None)
    with pytest.raises(hc.JobError, match=r"not a straight line.*32-bit"):
        plan([{"gaussian": {"sigma": 1}}], "in.tif")


def test_an_oblique_cell_takes_no_sizes_with_units():
    for name, angle in (("oblique.mrc", 120), ("square.mrc", 90.6)):
        with mrcfile.new(name, np.zeros((8, 8, 8), "f4")) as file:
            file.voxel_size = 2
            file.header.cellb.gamma = angle
    blur = [{"gaussian": {"sigma": "0.2nm"}}]
    with pytest.raises(hc.JobError, match="the cell is oblique"):
        plan(blur, "oblique.mrc")
    in_pixels = plan([{"gaussian": {"sigma": 1}}], "oblique.mrc")["halo"]
    assert plan(blur, "square.mrc")["halo"] == in_pixels
    assert plan(blur, {"path": "oblique.mrc", "voxel_size": "0.2nm"})["halo"] == in_pixels


def test_verify_computes_once_where_the_halos_of_samples_overlap(client, rng):
    make_zarr("in.zarr", rng.random((400, 400), "f4"))
    hc.run(description := job([{"gaussian": {"sigma": 60}}]), client)
    verdict = verify.verify_job(hc.Job.load(description), 8)
    assert (verdict.ok, verdict.regions, verdict.values) == (True, 1, 400 * 400)


def test_an_interrupt_ends_verify_without_waiting_for_a_region(client, monkeypatch):
    make_zarr("in.zarr", np.ones((8, 8), "f4"))
    hc.run(description := job([{"gaussian": {"sigma": 1}}]), client)
    interrupted, released, finished = threading.Event(), threading.Event(), threading.Event()

    def interrupt_once(*_):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    def slow_check(*_):
        # Python misses a signal that comes just as the main thread begins to wait, so this one is repeated.
        while not interrupted.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        released.wait(20)
        finished.set()

    monkeypatch.setattr("haloconv.inspecting.checker.Checker.check", slow_check)
    earlier = signal.signal(signal.SIGUSR1, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            verify.verify_job(hc.Job.load(description), 1)
        assert not finished.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGUSR1, earlier)
