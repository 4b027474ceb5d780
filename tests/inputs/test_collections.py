"""Several images in one job."""

import os

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr

import haloconv as hc
from haloconv.base import patterns
from haloconv.inputs.described import describe_inputs
from haloconv.inputs.model.reads import Read
from haloconv.inputs.opening import open_sources
from haloconv.publishing.overlap import check_paths_apart
from tests.helpers import IDENTITY, job

pytestmark = pytest.mark.usefixtures("folder")


def sources(source, output="out.zarr"):
    loaded = hc.Job.load(job(IDENTITY, source, {"path": output}))
    return open_sources(loaded.input, {}, loaded.where, loaded.by_name)


def shapes(source, output="out.zarr"):
    return {image.key: image.array.shape for image in sources(source, output).main.images}


def test_a_list_of_variables():
    coordinates = {"x": [0.0, 1, 2], "y": [5.0, 6], "z": [1.0, 2, 3, 4]}
    variables = {"a": (("y", "x"), np.ones((2, 3))), "b": (("z", "x"), np.ones((4, 3))), "c": ("x", np.ones(3))}
    xr.Dataset(variables, coordinates).to_zarr("in.zarr", zarr_format=2)
    assert list(shapes({"path": "in.zarr", "variable": ["b", "a"]}).items()) == [("b", (4, 3)), ("a", (2, 3))]
    with pytest.raises(hc.JobError, match='has no variable "d"'):
        shapes({"path": "in.zarr", "variable": ["a", "d"]})
    with pytest.raises(hc.JobError, match=r"input\.variable: the list is empty, or has an entry twice"):
        shapes({"path": "in.zarr", "variable": ["a", "a"]})


def test_variables_of_one_name_in_two_groups():
    with h5py.File("in.h5", "w") as file:
        file["t0/data"] = np.ones((2, 3))
        file["t1/data"] = np.ones((4, 5))
    assert shapes({"path": "in.h5", "variable": ["/t0/data", "t1/data"]}) == {"t0_data": (2, 3), "t1_data": (4, 5)}


def test_every_series():
    with tifffile.TiffWriter("in.ome.tif") as file:
        for length in (5, 6, 7):
            file.write(np.ones((length, 8), "uint8"))
    assert shapes({"path": "in.ome.tif", "series": "all"}) == {"0": (5, 8), "1": (6, 8), "2": (7, 8)}
    assert shapes({"path": "in.ome.tif", "series": [2, 0]}, "out/{name}.zarr") == {"2": (7, 8), "0": (5, 8)}
    assert list(shapes({"path": "*.tif", "series": [2, 0]}, "out/{name}.zarr")) == ["in/2", "in/0"]


def test_each_match_of_a_pattern_is_an_image(folder):
    os.mkdir("run [1]")
    for name in ("m10", "m2.r", ".hidden"):
        np.save(f"run [1]/{name}.npy", np.ones((2, len(name))))
    pattern = "run [1]/*.npy"
    assert list(shapes(pattern, "out/{name}.zarr").items()) == [("m2.r", (2, 4)), ("m10", (2, 3))]
    assert shapes("run [1]/m10.npy", "out/{name}.zarr") == {"m10": (2, 3)}

    before = describe_inputs(sources(pattern, "out/{name}.zarr"), [])
    os.rename("run [1]/m10.npy", "run [1]/m11.npy")
    assert describe_inputs(sources(pattern, "out/{name}.zarr"), []) != before

    tifffile.imwrite("run [1]/M11.ome.tif", np.ones((5, 5), "uint8"))
    with pytest.raises(hc.JobError, match=r"m11\.npy and .*M11\.ome\.tif would both be written as"):
        shapes("run [1]/*", "out/{name}.zarr")
    with pytest.raises(hc.JobError, match="matches no file"):
        shapes("run [1]/*.fits", "out/{name}.zarr")


@pytest.mark.parametrize(
    ("pattern", "output", "matches"),
    [
        ("in/*.fits", "in/a_smooth.fits", True),
        ("in/*.fits", "link/a_smooth.fits", True),
        ("in/*.fits", "in/smooth/a.fits", False),
        ("in/*.fits", "in/.a.fits", False),
        ("in/*.fits", "a.fits", False),
        ("in/*", "in/smooth/a.fits", True),
        ("in/**/*.fits", "in/smooth/deep/a.fits", True),
        ("in/**/*.fits", "in/a.fits", True),
        ("in/**/*.fits", "out/a.fits", False),
    ],
)
def test_an_output_that_the_pattern_would_match_is_refused(folder, pattern, output, matches):
    os.mkdir("in")
    os.symlink("in", "link")
    read = Read("input", "the input", (str(folder / pattern),))
    arguments = hc.Job.load(job(IDENTITY)), [str(folder / output)], [read]
    if matches:
        with pytest.raises(hc.JobError, match="would become part of the input"):
            check_paths_apart(*arguments)
    else:
        check_paths_apart(*arguments)


def test_stems(folder):
    for name in ("a.ome.tif", "a.fits.gz", "a.nii.gz", "a.zarr.zip", "a"):
        (folder / name).touch()
        assert patterns.stem(str(folder / name)) == "a"
    assert patterns.stem("s3://bucket/a.ome.zarr") == "a"
    assert patterns.stem(str(folder / "planes_0.5um")) == "planes_0.5um"
