"""All that a job reads is protected from its output, and counts toward its identity."""

import functools
import glob
import os

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from scipy import ndimage, special

import haloconv as hc
from haloconv.design.design import design_job
from tests.helpers import IDENTITY, job, make_zarr, plan, read, run, snapshot
from tests.reference import assert_close

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:The plugin infrastructure")]

PLANES = 6
SHAPE = (8, 10)


@pytest.fixture
def planes(rng):
    """The same stack as TIFF and as netCDF files, one for each plane."""
    values = rng.random((PLANES, *SHAPE)).astype("f4")
    os.mkdir("p")
    for z, plane in enumerate(values):
        tifffile.imwrite(f"p/{z}.tif", plane)
        xr.Dataset({"v": (("z", "y", "x"), plane[None])}, {"z": [z]}).to_netcdf(f"p/{z}.nc")
    return values


def stacked(read_plane, arguments):
    return da.stack([da.from_delayed(dask.delayed(read_plane, pure=True)(one), SHAPE, "f4") for one in arguments])


def files(suffix):
    return sorted(glob.glob(os.path.abspath(f"p/*.{suffix}")))


def from_dask_image():
    return pytest.importorskip("dask_image.imread").imread(os.path.abspath("p/*.tif"))


def from_pattern():
    return da.from_delayed(dask.delayed(tifffile.imread, pure=True)("p/*.tif"), (PLANES, *SHAPE), "f4")


def hidden():
    """An array that puts its paths together as it runs."""
    folder = os.path.abspath("p")
    return stacked(lambda z: tifffile.imread(f"{folder}/{z}.tif"), range(PLANES))


@functools.cache
def cached_dark():
    return np.zeros(SHAPE, "f4")


def reads_of(source, steps=IDENTITY, **keys):
    return design_job(hc.Job.load(job(steps, source) | keys)).reads


def in_each_role(array):
    """Jobs that read an array as their input, as an extra input and as weights."""
    ones = np.ones(array.shape, "f4")
    yield "the input", job(IDENTITY, array)
    yield "the extra input other", job([{"compute": "x + other"}], ones) | {"extra_inputs": {"other": array}}
    yield "the kernel", job([{"convolve": {"weights": array}}], ones)


def replacing(description, path):
    return description | {"output": {"path": path, "overwrite": True}}


def test_a_store_is_protected_in_each_role(client, rng):
    stored = make_zarr("total.zarr", rng.random(SHAPE), (4, 4))
    before = snapshot(".")
    for array in (stored, da.from_zarr("total.zarr") * 2):
        for role, description in in_each_role(array):
            loaded = hc.Job.load(hc.Job.load(replacing(description, "total.zarr")), ["run.fsync=false"])
            with pytest.raises(hc.JobError, match=f"overlaps {role}"):
                hc.run(loaded, client)
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("make", "victim"),
    [
        (from_dask_image, "p/2.tif"),
        (from_pattern, "p/2.tif"),
        (lambda: stacked(tifffile.imread, files("tif")), "p/2.tif"),
        (lambda: xr.open_mfdataset(files("nc")).v, "p/2.nc"),
    ],
)
def test_the_files_behind_an_array_are_protected_in_each_role(planes, make, victim):
    array = make()
    assert not reads_of(array)[0].unseen
    for role, description in in_each_role(array):
        with pytest.raises(hc.JobError, match=f"overlaps {role}"):
            hc.plan(replacing(description, victim))


def test_an_output_may_not_join_the_pattern_of_an_array(planes):
    with pytest.raises(hc.JobError, match="would become part of the input"):
        plan(IDENTITY, from_pattern(), {"path": "p/smooth.tif"})


def test_a_mapped_file_is_protected(planes):
    mapped = tifffile.memmap("p/2.tif", mode="r")
    for array in (mapped, np.asarray(mapped)[1:]):
        for role, description in in_each_role(array):
            with pytest.raises(hc.JobError, match=f"overlaps {role}"):
                hc.plan(replacing(description, "p/2.tif"))


def test_a_path_that_the_users_function_is_given_is_protected(planes):
    def read_plane(path):
        with h5py.File(path) as file:
            return file["v"][0]

    with pytest.raises(hc.JobError, match="overlaps the input"):
        plan(IDENTITY, stacked(read_plane, files("nc")), {"path": "p/2.nc", "overwrite": True})


@pytest.mark.parametrize("make", [from_dask_image, lambda: {"array": hidden(), "reads": ["p/*.tif"]}])
def test_a_rewritten_plane_is_another_job(client, planes, make):
    run(client, IDENTITY, make())
    assert_close(read("out.zarr"), planes)
    assert plan(IDENTITY, make())["action"] == "nothing"
    # The sample doesn't cover this plane.
    tifffile.imwrite("p/1.tif", planes[1] + 1)
    with pytest.raises(hc.JobError, match="another job"):
        plan(IDENTITY, make())


def test_values_in_memory_count_whatever_dask_calls_them(client, rng):
    values = rng.random((PLANES, *SHAPE))
    run(client, IDENTITY, da.from_array(values, (1, *SHAPE), name="stack"))
    assert plan(IDENTITY, da.from_array(values, (1, *SHAPE), name="stack"))["action"] == "nothing"
    values[1, 2, 3] += 1
    with pytest.raises(hc.JobError, match="another job"):
        plan(IDENTITY, da.from_array(values, (1, *SHAPE), name="stack"))


def test_which_arrays_hide_their_sources(planes):
    x = da.from_array(planes, (1, *SHAPE))
    np.save("dark.npy", planes[0])
    fetch = np.load

    def subtract_dark(block):
        return block - np.load("dark" + os.extsep + "npy")

    class Camera:
        def __call__(self, block):
            return block

    for array in (
        x,
        x.map_blocks(lambda block: np.sqrt(block) * 2),
        x.map_overlap(np.negative, depth=1, boundary="reflect").rechunk(3).mean(axis=0),
        x.map_blocks(ndimage.grey_opening, size=1, dtype="f4").map_blocks(special.erf),
        hc.apply(x, [{"gaussian": {"sigma": 1}}], device="cpu"),
        xr.open_dataset("p/0.nc").v,
    ):
        assert reads_of(array)[0].unseen is None
    for array in (
        hidden(),
        x.map_blocks(subtract_dark, dtype="f4"),
        x.map_blocks(lambda block: subtract_dark(block), dtype="f4"),
        x.map_blocks(lambda block: block - fetch("dark.npy"), dtype="f4"),
        x.map_blocks(lambda block: block - cached_dark(), dtype="f4"),
        x.map_blocks(Camera(), dtype="f4"),
        stacked(tifffile.imread, map(dask.delayed("p/{}.tif".format), range(PLANES))),
    ):
        assert reads_of(array)[0].unseen
    with pytest.raises(hc.JobError, match="reads is for an array from Python"):
        reads_of({"path": "p/0.tif", "reads": []})
    with pytest.raises(hc.JobError, match="matches no file"):
        reads_of({"array": hidden(), "reads": ["q/*.tif"]})


def test_overwrite_spares_what_an_array_with_unseen_sources_may_read(client, planes):
    make_zarr("old.zarr", planes)
    before = snapshot(".")
    for role, description in in_each_role(hidden()):
        for path in ("p/2.tif", "old.zarr"):
            with pytest.raises(hc.JobError, match=f"{role} may read it"):
                hc.run(replacing(description, path), client)
    assert snapshot(".") == before
    declared = {"array": hidden(), "reads": ["p"]}
    with pytest.raises(hc.JobError, match="overlaps the input"):
        plan(IDENTITY, declared, {"path": "p/2.tif", "overwrite": True})
    assert plan(IDENTITY, declared, {"path": "old.zarr", "overwrite": True})["action"] == "replace"


def test_an_array_with_unseen_sources_is_never_finished(client, planes):
    assert run(client, IDENTITY, hidden())["chunks_missing"] is None
    assert_close(read("out.zarr"), planes)
    with pytest.raises(hc.JobError, match=r"input\.reads"):
        plan(IDENTITY, hidden())


def test_extra_inputs_with_the_same_bytes_are_told_apart(client, rng):
    values = rng.random((12, 12))
    w = rng.random(12)
    steps = [{"compute": "x * rows + columns"}]
    extras = {"rows": w[:, None], "columns": w[None, :]}
    expected = values * w[:, None] + w[None, :]
    description = job(steps, values) | {"extra_inputs": extras}
    hc.run(description, client)
    assert_close(read("out.zarr"), expected)
    assert_close(hc.preview(description).after, expected)
    for x in (values, da.from_array(values, 5)):
        assert_close(np.asarray(hc.apply(x, steps, extra_inputs=extras, device="cpu")), expected)


@pytest.mark.parametrize("options", [{}, {"shards": (8, 8)}, {"zarr_format": 2}])
def test_a_missing_chunk_behind_a_dask_array(client, rng, options):
    values = rng.random((16, 16))
    values[8:12, 4:8] = values[8:, 8:] = 0
    make_zarr("in.zarr", values, (4, 4), **options)
    x = da.from_zarr("in.zarr")

    def strict(array):
        return {"array": array, "missing_chunks": "error"}

    with pytest.raises(hc.HaloconvError, match=r"chunk .*in\.zarr.* is missing"):
        run(client, IDENTITY, strict(x[:, :8] + 1))
    with pytest.raises(hc.HaloconvError, match=r"chunk .*in\.zarr.* is missing"):
        hc.run(job([{"compute": "x + w"}], values, {"path": "sum.zarr"}) | {"extra_inputs": {"w": strict(x)}}, client)
    run(client, IDENTITY, strict(x[:8]), {"path": "top.zarr"})
    assert_close(read("top.zarr"), values[:8])
    assert run(client, IDENTITY, x, {"path": "filled.zarr"})["chunks_missing"] == (1 if "shards" in options else 5)


def test_missing_chunks_that_can_not_be_noticed_are_refused(rng):
    make_zarr("in.zarr", rng.random(SHAPE), (4, 4))
    x = da.from_delayed(dask.delayed(zarr.load)("in.zarr"), SHAPE, float)
    with pytest.raises(hc.JobError, match="would go unnoticed"):
        plan(IDENTITY, {"array": x, "missing_chunks": "error"})


def test_what_a_function_reads_is_protected(planes, folder):
    (folder / "darks.py").write_text("def subtract(x, dark):\n    return x\n")
    steps = [{"function": {"call": "darks:subtract", "arguments": {"dark": "p/2.tif"}, "halo": 0}}]
    assert (str(folder / "darks.py"),) in [read.paths for read in reads_of(planes, steps)]
    with pytest.raises(hc.JobError, match="overlaps what a function reads"):
        plan(steps, planes, {"path": "p/2.tif", "overwrite": True})


def test_each_role_lists_the_files_beside_its_own(planes, folder):
    pytest.importorskip("rasterio")
    (folder / "p/2.tfw").write_text("2\n0\n0\n-2\n100\n200\n")
    steps = [{"convolve": {"weights": "p/2.tif"}}, {"compute": "x + other"}]
    reads = reads_of("p/2.tif", steps, extra_inputs={"other": "p/2.tif"})
    roles = {read.role for read in reads if str(folder / "p/2.tfw") in read.paths}
    assert roles == {"the input", "the extra input other", "the kernel"}


def test_an_older_result_from_extra_inputs_with_the_same_bytes_does_not_count(rng):
    w = rng.random(12)

    def is_corrected(second):
        reads = reads_of(np.ones((12, 12)), [{"compute": "x * a + b"}], extra_inputs={"a": w[:, None], "b": second})
        return any(fault.affects("0.2.0") for read in reads if read.image for fault in read.image.corrections)

    assert is_corrected(w[None, :])
    assert not is_corrected(w[:, None])
    assert not is_corrected(w[None, :] + 1)
