"""MRC and NIfTI, plain and gzipped."""

import gzip
import os
from pathlib import Path

import mrcfile
import nibabel
import numpy as np
import pytest

import haloconv as hc
from haloconv.stores import inflating
from haloconv_workers.core.errors import InputError
from tests.helpers import IDENTITY, plan
from tests.inputs.reading import assert_filters, assert_holds, axes, notes, opened, stored

pytestmark = pytest.mark.usefixtures("folder")


def test_a_real_density_map(client, data):
    path = str(data / "microscopy/EMD-3197.map")
    assert axes(path) == [f"{name} space 11.4 angstrom" for name in "zyx"]
    assert plan([{"gaussian": {"sigma": "2.28nm"}}], path)["halo"] == [8, 8, 8]
    assert opened(path).images[0].description.own_header.content["nxstart"] == -2
    assert_filters(client, path, mrcfile.read(path))


@pytest.mark.parametrize("dtype", ["i1", ">i2", "u2", "f2", ">f4", "c8"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_mrc_modes(rng, dtype, compression):
    values = rng.uniform(0 if dtype == "u2" else -100, 100, (3, 5, 7)).astype(dtype)
    with mrcfile.new("in.mrc", values, compression) as file:
        file.set_extended_header(np.zeros(50, "u1"))
        file.voxel_size = (1.5, 2, 3)
    assert_holds("in.mrc", values)
    assert axes("in.mrc") == ["z space 3 angstrom", "y space 2 angstrom", "x space 1.5 angstrom"]


def test_mrc_sections_along_x():
    with mrcfile.new("in.map", np.ones((4, 4, 4), "f4")) as file:
        file.voxel_size = (1, 2, 3)
        file.header.mapc, file.header.mapr, file.header.maps = 3, 2, 1
    assert axes("in.map") == ["x space 1 angstrom", "y space 2 angstrom", "z space 3 angstrom"]


def test_the_images_of_an_mrc_stack_are_not_mixed():
    with mrcfile.new("particles.mrc", np.ones((4, 9, 9), "f4")) as file:
        file.set_image_stack()
    mrcfile.write("tilts.st", np.ones((4, 9, 9), "f4"))
    mrcfile.write("volumes.mrc", np.ones((2, 9, 9, 9), "f4"))
    blur = [{"gaussian": {"sigma": 1}}]
    assert plan(blur, "particles.mrc")["halo"] == plan(blur, "tilts.st")["halo"] == [0, 4, 4]
    assert plan(blur, "volumes.mrc")["halo"] == [0, 4, 4, 4]
    assert "stack of separate images" in notes("particles.mrc")
    assert plan(blur, {"path": "particles.mrc", "axes": "zyx"})["halo"] == [4, 4, 4]


@pytest.mark.parametrize(("flags", "expected"), [(0, 200), (1, -56)])
def test_imod_says_whether_bytes_are_signed(flags, expected):
    mrcfile.write("in.rec", np.full((2, 3, 4), -56, "i1"))
    with open("in.rec", "r+b") as file:
        file.seek(152)
        file.write(np.array([1146047817, flags], "<i4").tobytes())
    assert stored("in.rec").max() == expected


def test_bad_mrc_files_are_refused():
    mrcfile.write("in.mrc", np.ones((4, 5, 6), "f4"))
    content = Path("in.mrc").read_bytes()
    for changed, message in [
        (content[:-1], "is cut short"),
        (content[:100], "has no valid MRC header"),
        (content[:12] + b"\x65" + content[13:], "has the MRC mode 101"),
    ]:
        Path("in.mrc").write_bytes(changed)
        with pytest.raises(hc.JobError, match=message):
            plan(IDENTITY, "in.mrc")


def test_a_real_nifti_file(client, data):
    path = str(data / "microscopy/example_nifti2.nii.gz")
    assert axes(path) == ["t time 2000 s", "z space 2.19999909401 mm", "y space 2 mm", "x space 2 mm"]
    assert_filters(client, path, nibabel.load(path).get_fdata().T)


@pytest.mark.parametrize("name", ["in.nii", "in.nii.gz", "in.hdr"])
def test_scaled_nifti(client, rng, name):
    image = nibabel.Nifti1Image(rng.uniform(-5, 90, (20, 9, 3)), np.diag([0.5, 1, 3, 1]), dtype="int16")
    nibabel.save(image, name)
    assert axes(name) == ["z space 3 mm", "y space 1 mm", "x space 0.5 mm"]
    assert "mm is assumed" in notes(name)
    assert_filters(client, name, nibabel.load(name).get_fdata().T)


def test_nifti_vectors_and_colours_are_channels(rng):
    vectors = rng.random((4, 5, 6, 1, 3), "f4")
    nibabel.save(nibabel.Nifti1Image(vectors, np.eye(4)), "vectors.nii")
    assert axes("vectors.nii")[:2] == ["c channel", "z space 1 mm"]
    assert_holds("vectors.nii", vectors[:, :, :, 0].T)

    colours = rng.integers(0, 256, (4, 5, 6, 3), "u1")
    records = colours.view([(name, "u1") for name in "RGB"])[..., 0]
    nibabel.save(nibabel.Nifti1Image(records, np.eye(4)), "colours.nii")
    assert axes("colours.nii")[-1] == "c channel R G B"
    assert_holds("colours.nii", colours.transpose(2, 1, 0, 3))


def test_a_gzipped_file_is_inflated_once(rng, monkeypatch):
    values = rng.integers(0, 50, (24, 512, 512), "u1")
    nibabel.save(nibabel.Nifti1Image(values.T, np.eye(4)), "in.nii.gz")
    inflated = []
    original = inflating._Cursor.read

    def counting(cursor, most):
        content = original(cursor, most)
        inflated.append(len(content))
        return content

    monkeypatch.setattr(inflating._Cursor, "read", counting)
    assert_holds("in.nii.gz", values)
    assert values.size < sum(inflated) < 2 * values.size


def test_gzip_members_and_damage(rng):
    values = rng.integers(0, 50, (5, 6, 7), "u1")
    content = nibabel.Nifti1Image(values.T, np.eye(4)).to_bytes()
    Path("in.nii.gz").write_bytes(gzip.compress(content[:400]) + gzip.compress(content[400:]))
    assert_holds("in.nii.gz", values)

    large = nibabel.Nifti1Image(rng.integers(0, 50, (60, 60, 60), "u1"), np.eye(4)).to_bytes()
    packed = bytearray(gzip.compress(large, 0))
    packed[-100] ^= 1
    Path("in.nii.gz").write_bytes(packed)
    with pytest.raises(InputError, match="in.nii.gz: .*incorrect data check"):
        stored("in.nii.gz")
    os.truncate("in.nii.gz", len(packed) - 500)
    with pytest.raises(InputError, match="cut short"):
        stored("in.nii.gz")
