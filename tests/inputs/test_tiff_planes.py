"""Folders and patterns of TIFF files, as one volume."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile

import haloconv as hc
from tests import reference
from tests.helpers import IDENTITY, convolution, interrupt, job, plan, read
from tests.inputs.reading import WEIGHTS, assert_filters, assert_holds, axes, notes, opened, stored

pytestmark = pytest.mark.usefixtures("folder")


def save(names, planes, **options):
    for name, plane in zip(names, planes, strict=True):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(Path("in", name), plane, **options)


@pytest.fixture
def planes(rng):
    values = rng.integers(0, 60000, (12, 20, 30), "u2")
    save([f"z{z}.tif" for z in range(12)], values, imagej=True, resolution=(4, 4), metadata={"unit": "um"})
    return values


def test_a_folder_is_one_volume_in_natural_order(client, planes):
    Path("in/log.txt").write_text("exposure 20 ms")
    Path("in/._z3.tif").write_text("a Mac's resource fork")
    tifffile.imwrite("in/z5.tif", planes[5], compression="zlib", tile=(16, 16))
    assert axes("in") == ["z space", "y space 0.25 um", "x space 0.25 um"]
    sized = {"path": "in", "voxel_size": {"z": "1um"}}
    assert plan([{"gaussian": {"sigma": "1um"}}], sized)["halo"] == [4, 16, 16]
    assert_filters(client, "in", planes)
    assert_holds("in/z?.tif", planes[:10])


@pytest.mark.parametrize("form", ["cell_z{z}_ch{c}_t{t:02}.tif", "t{t}/C{c}/Z{z:04}.TIFF", "T{t}C{c}Z{z}_{n}ms.tif"])
def test_names_give_the_axes(rng, form):
    values = rng.integers(0, 255, (2, 3, 4, 5, 6), "u1")
    indices = enumerate(itertools.product(range(2), range(3), range(4)))
    save([form.format(t=t, c=c, z=z, n=n * 37) for n, (t, c, z) in indices], values.reshape(-1, 5, 6))
    assert axes("in/**/*") == ["t time", "c channel", "z space", "y space", "x space"]
    assert_holds("in/**/*", values)


def test_words_are_channels_and_stacks_are_not_mixed(rng):
    values = rng.integers(0, 255, (2, 2, 5, 6, 7), "u1")
    save([f"{dye}_{n}.tif" for dye in ("DAPI", "GFP") for n in (1, 2)], values.reshape(-1, 5, 6, 7))
    assert axes("in")[:3] == ["c channel DAPI GFP", "file channel", "z space"]
    assert "input.axes overrides that" in notes("in")
    assert_holds("in", values)


def test_unclear_names_need_axes(rng):
    values = rng.integers(0, 255, (2, 3, 5, 6), "u1")
    save([f"a_{i}_{j}.tif" for i in range(2) for j in range(3)], values.reshape(-1, 5, 6))
    with pytest.raises(hc.JobError, match=r"2 parts vary .* Name all 4 axes in input\.axes"):
        plan(IDENTITY, "in")
    assert_holds({"path": "in", "axes": "czyx"}, values)
    assert_holds({"path": "in", "axes": "zyx"}, values.reshape(-1, 5, 6))
    os.remove("in/a_1_1.tif")
    with pytest.raises(hc.JobError, match="no file has number 1, number 1"):
        plan(IDENTITY, {"path": "in", "axes": "czyx"})


@pytest.mark.parametrize(
    ("form", "numbers", "gap"),
    [
        ("z{}", [0, 1, 3, 4, 6, 8, 10], "1 to 3"),
        ("z{}", [0, 2, 3], "0 to 2"),
        ("z{}", [0, 2, 4, 8], "4 to 8"),
        ("t{}", [10, 20, 40, 60], "20 to 40"),
        ("ch{}", [0, 1, 3], "1 to 3"),
        ("pos{}", [1, 2, 4], "2 to 4"),
        ("t{}", [20200130, 20200131, 20200202], "20200131 to 20200202"),
        ("z{}", [0, 2, 4, 6], None),
        ("z{}", [0, 3, 7, 10], None),
        ("ch{}", [405, 488, 561, 750], None),
        ("t{}", [1000, 2004, 2998], None),
        ("t{}", [20200130, 20200131, 20200201], None),
    ],
)
def test_a_gap_along_any_axis_is_refused_and_an_even_step_is_not(rng, form, numbers, gap):
    values = rng.integers(0, 255, (len(numbers), 5, 6), "u1")
    save([f"{form.format(number)}.tif" for number in numbers], values)
    if gap:
        with pytest.raises(hc.JobError, match=f"jump from {gap}"):
            plan(IDENTITY, "in")
    assert_holds({"path": "in", "missing_files": "skip" if gap else "error"}, values)


@pytest.mark.parametrize("lost", [["t0_z2", "t1_z2"], ["t1_z2"]])
def test_naming_one_axis_for_all_files_hides_no_gap(rng, lost):
    names = [name for t in range(2) for z in range(4) if (name := f"t{t}_z{z}") not in lost]
    save([f"{name}.tif" for name in names], values := rng.integers(0, 255, (len(names), 5, 6), "u1"))
    with pytest.raises(hc.JobError, match="missing_files to skip"):
        plan(IDENTITY, {"path": "in", "axes": "zyx"})
    assert_holds({"path": "in", "axes": "zyx", "missing_files": "skip"}, values)


def test_a_gap_a_stray_and_an_odd_plane(planes):
    os.rename("in/z7.tif", "z7.tif")
    with pytest.raises(hc.JobError, match="jump from 6 to 8.* missing_files to skip"):
        plan(IDENTITY, "in")
    accepting = {"path": "in", "missing_files": "skip"}
    assert "jump from 6 to 8" in notes(accepting)
    assert_holds(accepting, planes[[*range(7), *range(8, 12)]])
    tifffile.imwrite("in/z7.tif", planes[7, 1:])
    with pytest.raises(hc.JobError, match=r"z7\.tif can't be stacked .* it is 19x30 uint16"):
        plan(IDENTITY, "in")
    os.replace("z7.tif", "in/z7.tif")
    tifffile.imwrite("in/overview.tif", planes[0])
    with pytest.raises(hc.JobError, match=r"overview\.tif is not named like z0\.tif.* z\[0-9\]\*\.tif"):
        plan(IDENTITY, "in")
    assert_holds("in/z[0-9]*.tif", planes)


def test_the_output_stays_apart_from_the_planes(planes):
    with pytest.raises(hc.JobError, match="overlaps the input"):
        plan(IDENTITY, "in", {"path": "in/out.zarr"})
    with pytest.raises(hc.JobError, match="overlaps the input"):
        plan(IDENTITY, "in/*.tif", {"path": "in", "overwrite": True})


def test_a_plane_that_is_written_again_is_filtered_again(client, rng):
    values = rng.integers(0, 60000, (40, 8, 8), "u2")
    save([f"{z}.tif" for z in range(40)], values)
    description = job(convolution(WEIGHTS), "in", {"chunks": [1, 8, 8]}, block=[1, 8, 8])
    interrupt(client, description, 8)
    # The fingerprint's sample holds none of these, so only the listing can notice.
    for z in (1, 2, 5):
        values[z] //= 2
        tifffile.imwrite(f"in/{z}.tif", values[z])
    assert hc.plan(description).to_dict()["action"] == "resume"
    hc.run(description, client)
    reference.assert_close(read("out.zarr"), reference.convolve(values, WEIGHTS, axes=(1, 2)))
    tifffile.imwrite("in/2.tif", values[3])
    with pytest.raises(hc.JobError, match="its input"):
        hc.plan(description)


def test_geotiffs_are_stacked_only_if_they_cover_one_place(rng):
    def save_map(name, values, east):
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, east, 0, -30, 9000)}
        with rasterio.open(name, "w", "GTiff", 6, 5, 1, dtype="int16", nodata=-1, **place) as file:
            file.write(values, 1)

    values = rng.integers(0, 999, (2, 5, 6), "i2")
    save_map("scene_B1.tif", values[0], 600)
    save_map("scene_B2.tif", values[1], 600)
    assert_holds("*.tif", values)
    assert plan([{"gaussian": {"sigma": "30m"}}], "*.tif")["halo"] == [0, 4, 4]
    image = opened("*.tif").images[0]
    assert (image.unpack.nodata, image.description.georeference[:2]) == ((-1,), (1, 2))
    save_map("scene_B2.tif", values[1], 780)
    assert_holds("*.tif", np.hstack(values))


def test_a_palette_is_read_as_the_job_says(rng):
    indices = rng.integers(0, 256, (2, 5, 6), "u1")
    save(["1.tif", "2.tif"], indices, photometric="palette", colormap=rng.integers(0, 65535, (3, 256), "u2"))
    assert stored("in").shape == (2, 5, 6, 3)
    assert_holds({"path": "in", "palette": "indices"}, indices)
