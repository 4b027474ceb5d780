"""Microscopy outputs say where they lie and what they show, to the libraries of their field."""

import io
import json
import tracemalloc
from xml.etree import ElementTree

import h5py
import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from ome_zarr_models import open_ome_zarr

import haloconv as hc
from haloconv.outputs.formats.mrc import Mrc
from haloconv.stores.stored_file import StoredFile
from tests.helpers import IDENTITY, convolution, interrupt, job, plan, write
from tests.inputs.reading import opened
from tests.inputs.test_bigdataviewer_and_imaris import set_texts
from tests.inputs.test_microscopy_libraries import geometry, sample

pytestmark = pytest.mark.usefixtures("folder")

VOLUME = sample((6, 20, 32), "u2")
COPY = convolution([[[1]]])


def read_ome_zarr(path):
    """Each reader gives the values, the voxel sizes and first centre in um with z first, and the channel's name."""
    group = zarr.open_group(path, mode="r")
    ome = open_ome_zarr(group).ome_attributes
    scale, translation = ome.multiscales[0].datasets[0].coordinateTransformations
    assert {axis.unit for axis in ome.multiscales[0].axes} == {"micrometer"}
    return group["0"][...], scale.scale, translation.translation, group.attrs["ome"]["omero"]["channels"][0]["label"]


def read_ome_tiff(path):
    pixels = ElementTree.fromstring(tifffile.tiffcomment(path)).find(".//{*}Pixels")
    first, second, *_ = pixels.findall("{*}Plane")
    sizes = [float(pixels.get(f"PhysicalSize{letter}")) for letter in "ZYX"]
    assert float(second.get("PositionZ")) - float(first.get("PositionZ")) == sizes[0]
    origin = [float(first.get(f"Position{letter}")) for letter in "ZYX"]
    return tifffile.imread(path), sizes, origin, pixels.find("{*}Channel").get("Name")


def read_imagej(path):
    with tifffile.TiffFile(path) as file:
        notes = file.imagej_metadata
        sizes = [notes["spacing"], *(1 / per_unit for per_unit in file.pages.first.resolution[::-1])]
        origin = [-notes[f"{name}origin"] * size for name, size in zip("zyx", sizes)]
        return file.asarray(), sizes, origin, notes["Labels"][0]


def read_mrc(path):
    assert mrcfile.validate(path, io.StringIO())
    with mrcfile.open(path) as file:
        sizes, origin = (np.array(field.item()[::-1]) / 1e4 for field in (file.voxel_size, file.header.origin))
        return file.data.copy(), sizes, origin, None


@pytest.mark.parametrize(
    ("path", "read"),
    [("out.ome.zarr", read_ome_zarr), ("out.ome.tif", read_ome_tiff), ("out.tif", read_imagej), ("out.mrc", read_mrc)],
)
def test_a_crop_stays_in_its_place_and_keeps_its_channel_s_name(client, path, read):
    with h5py.File("in.ims", "w") as file:
        file["DataSet/ResolutionLevel 0/TimePoint 0/Channel 0/Data"] = VOLUME
        ends = {"ExtMin0": 10, "ExtMax0": 26, "ExtMin1": 0, "ExtMax1": 5, "ExtMin2": -8, "ExtMax2": 4}
        set_texts(file.create_group("DataSetInfo/Image"), Unit="um", **ends)
        set_texts(file.create_group("DataSetInfo/Channel 0"), Name="DAPI")
    source = {"path": "in.ims", "select": {"z": "1:5", "x": "4:30"}}
    warnings = " ".join(plan(COPY, source, {"path": path})["warnings"])
    values, sizes, origin, name = read(write(client, COPY, source, path))
    np.testing.assert_array_equal(values, VOLUME[1:5, :, 4:30])
    np.testing.assert_allclose([sizes, origin], [[2, 0.25, 0.5], [-5, 0.125, 12.25]], rtol=1e-6)
    assert "origin" not in warnings
    assert (name, "drops the input's channel name" in warnings) == (
        (None, True) if read is read_mrc else ("DAPI", False)
    )
    again = opened(path).images[0]
    assert geometry(again, "um") == {"z": (2, -5), "y": (0.25, 0.125), "x": (0.5, 12.25)}
    assert again.description.extras.get("channel name") == name
    assert "origin" in " ".join(plan(COPY, source, {"path": "plain.zarr"})["warnings"])


def test_a_mirrored_nifti_affine_is_named_as_lost():
    nibabel.Nifti1Image(VOLUME, np.diag([-1, 2, 3, 1])).to_filename("in.nii")
    assert "drops the input's NIfTI affine" in " ".join(plan(COPY, "in.nii", {"path": "out.ome.zarr"})["warnings"])


def test_an_unknown_z_step_stays_unknown_in_imagej(client):
    np.save("in.npy", VOLUME)
    write(client, COPY, {"path": "in.npy", "axes": "zyx", "voxel_size": {"y": "2um", "x": "2um"}}, "out.tif")
    assert [str(axis.spacing) for axis in opened("out.tif").images[0].axes] == ["None", "2 micron", "2 micron"]


def test_an_array_tagged_xyz_is_written_with_z_as_its_planes(client):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("a", data=VOLUME.T).attrs["axistags"] = json.dumps({"axes": [{"key": k} for k in "xyz"]})
    np.testing.assert_array_equal(tifffile.imread(write(client, COPY, "in.h5", "out.tif")), VOLUME)


def test_symmetry_records_stay_with_their_unit_cell(client):
    records = b"X,Y,Z".ljust(80) + b"-X,Y+1/2,-Z".ljust(80)
    with mrcfile.new("in.map", VOLUME) as file:
        file.voxel_size = 2
        file.header.ispg = 4
        file.set_extended_header(np.frombuffer(records, "S80"))
    for source, path in (("in.map", "once.mrc"), ("once.mrc", "twice.mrc")):
        assert not plan(COPY, source, {"path": path})["warnings"]
        with mrcfile.open(write(client, COPY, source, path)) as file:
            assert file.header.ispg == 4
            assert file.extended_header.tobytes().startswith(records + b"haloconv ")
        assert json.loads(Mrc().read_provenance(StoredFile.at(path)))["job"]["input"]["path"].endswith(source)
    resized = {"path": "in.map", "voxel_size": "3nm"}
    assert "symmetry records" in " ".join(plan(COPY, resized, {"path": "out.mrc"})["warnings"])


def test_a_claimed_extended_header_is_not_allocated():
    mrcfile.write("out.mrc", VOLUME)
    with open("out.mrc", "r+b") as file:
        file.seek(92)
        file.write((2**31 - 1).to_bytes(4, "little"))
    tracemalloc.start()
    try:
        assert Mrc().read_provenance(StoredFile.at("out.mrc")) is None
        with pytest.raises(ValueError, match="cut short"):
            Mrc().check_whole(StoredFile.at("out.mrc"))
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


@pytest.fixture
def pyramid():
    group = zarr.create_group("in.zarr")
    for level in range(5):
        group.create_array(str(level), data=VOLUME[0, :: 2**level, :: 2**level], chunks=(8, 8))
    scalings = ([{"type": "scale", "scale": [2**level] * 2}] for level in range(5))
    datasets = [{"path": str(level), "coordinateTransformations": scaling} for level, scaling in enumerate(scalings)]
    axes = [{"name": name, "type": "space"} for name in "yx"]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}


def level_shapes(path):
    return [array.shape for _, array in sorted(zarr.open_group(path, mode="r").arrays())]


def test_a_pyramid_gives_a_pyramid(client, pyramid):
    assert level_shapes(write(client, IDENTITY, "in.zarr", "out.zarr")) == level_shapes("in.zarr")
    coarse = write(client, IDENTITY, {"path": "in.zarr", "level": 3}, "coarse.zarr")
    assert level_shapes(coarse) == level_shapes("in.zarr")[3:]
    crop = write(client, IDENTITY, {"path": "in.zarr", "select": {"y": "0:2", "x": "0:2"}}, "crop.zarr")
    assert level_shapes(crop) == [(2, 2), (1, 1)]


def test_an_output_that_was_begun_with_one_level_keeps_it(client, pyramid):
    interrupt(client, job(IDENTITY, "in.zarr", {"pyramid": 1}, block=8))
    assert hc.run(job(IDENTITY, block=8), client).to_dict()["blocks_earlier"] > 0
    assert hc.run(job(IDENTITY), client).to_dict()["state"] == "already finished"
    assert len(level_shapes("out.zarr")) == 1
    hc.run(job(IDENTITY, "in.zarr", {"overwrite": True}), client)
    assert len(level_shapes("out.zarr")) == 5
