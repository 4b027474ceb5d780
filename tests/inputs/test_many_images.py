"""Planning a job for many images of one file parses that file a fixed number of times."""

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

from haloconv.inputs.formats import netcdf
from haloconv.stores.folder import Folder
from tests.helpers import IDENTITY, plan

pytestmark = pytest.mark.usefixtures("folder")

PLANE = np.arange(48, dtype="u2").reshape(6, 8)


def tiff_series(count, **options):
    with tifffile.TiffWriter(f"{count}.tif", **options) as file:
        for number in range(count):
            file.write(PLANE + number, compression="zlib", metadata={"axes": "YX", "Name": str(number)})
    return {"path": f"{count}.tif", "series": "all"}


def variables(count, **options):
    names = [f"v{number}" for number in range(count)]
    coordinates = {"y": np.arange(6.0), "x": np.arange(8.0)}
    xr.Dataset(dict.fromkeys(names, (("y", "x"), PLANE * 1.0)), coordinates).to_netcdf(f"{count}.nc", **options)
    return {"path": f"{count}.nc", "variable": names}


def zarr_series(count):
    root = zarr.create_group(f"{count}.zarr", attributes={"ome": {"version": "0.5", "bioformats2raw.layout": 3}})
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1]}]}
    multiscale = {"axes": [{"name": name, "type": "space"} for name in "yx"], "datasets": [level]}
    for number in range(count):
        image = root.create_group(str(number), attributes={"ome": {"version": "0.5", "multiscales": [multiscale]}})
        image.create_array("0", data=PLANE)
    return {"path": f"{count}.zarr", "series": "all"}


@pytest.mark.parametrize(
    ("make", "owner", "name", "growth"),
    [
        (tiff_series, tifffile.TiffFile, "__init__", 1),
        (lambda count: tiff_series(count, ome=True), tifffile.TiffFile, "__init__", 1),
        (lambda count: variables(count, format="NETCDF3_CLASSIC"), netcdf, "_open", 1),
        # These open a file's members one by one.
        (variables, h5py.Group, "__getitem__", 4),
        (zarr_series, Folder, "read", 4),
    ],
    ids=["TIFF", "OME-TIFF", "netCDF-3", "netCDF-4", "OME-Zarr"],
)
def test_opens_grow_no_faster_than_the_images(monkeypatch, make, owner, name, growth):
    few, many = make(3), make(12)
    original = getattr(owner, name)
    calls = []
    monkeypatch.setattr(owner, name, lambda *args, **keys: calls.append(1) or original(*args, **keys))

    def opens(source):
        calls.clear()
        plan(IDENTITY, source, {"path": "out/{name}.zarr"})
        return len(calls)

    assert 0 < opens(many) <= growth * opens(few)


def test_a_later_job_sees_the_file_as_it_is_then():
    source = variables(3, format="NETCDF3_CLASSIC")
    assert plan(IDENTITY, source)["input"]["shape"] == [6, 8]
    xr.Dataset(dict.fromkeys(source["variable"], (("y", "x"), np.ones((2, 3))))).to_netcdf(source["path"])
    assert plan(IDENTITY, source)["input"]["shape"] == [2, 3]
