"""What microscopy programs mean by their file names and their metadata."""

import itertools
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

import haloconv as hc
from tests.helpers import IDENTITY, plan
from tests.inputs.reading import assert_holds, axes, notes, opened
from tests.inputs.test_bigdataviewer_and_imaris import save_xml, set_texts
from tests.inputs.test_microscopy_libraries import geometry, sample
from tests.inputs.test_n5_and_precomputed import save_n5, save_precomputed
from tests.inputs.test_tiff_planes import save

pytestmark = pytest.mark.usefixtures("folder")

VOLUME = sample((4, 20, 30), "u2")


def image(source):
    return opened(source).images[0]


@pytest.mark.parametrize(
    ("names", "was_misordered"),
    [
        ("z_0.05 z_0.1 z_0.15 z_0.2 z_0.25 z_0.3", True),
        ("z-3 z-2 z-1 z0 z1 z2 z3", True),
        ("z-1 z+0 z+1", True),
        ("a_z_-3 a_z_-2 a_z_-1", True),
        ("v1.2_z_-0.5um v1.2_z_0um v1.2_z_0.5um v1.2_z_1um", True),
        ("-1 0 1", True),
        ("z0.1 z0.2 z0.30000000000000004 z0.4", True),
        ("z0.0 z0.5 z1.0 z1.5", False),
        ("z-1 z-2 z-3", False),
        ("a_-_1 a_-_2 a_-_3", False),
        ("cell1.8 cell1.9 cell1.10 cell1.11", False),
        ("1.2.840.9 1.2.840.10 1.2.840.11", False),
    ],
)
def test_planes_are_in_the_order_of_their_numbers(names, was_misordered):
    values = sample((len(names.split()), 5, 6), "u1")
    save([f"{name}.tif" for name in names.split()], values)
    assert_holds("in", values)
    assert bool(image("in").corrections) == was_misordered


def test_decimals_beside_other_numbers():
    values = sample((2, 3, 5, 6), "u1")
    save([f"t{t}_z{z}.tif" for t in (0, 1) for z in (0.05, 0.1, 0.15)], values.reshape(-1, 5, 6))
    assert_holds("in", values)
    assert_holds({"path": "in", "axes": "zyx"}, values.reshape(-1, 5, 6))
    save([f"t{t}_z0.25.tif" for t in (0, 1)], values[:, 0])
    with pytest.raises(hc.JobError, match=r"jump from 0\.15 to 0\.25"):
        plan(IDENTITY, "in")


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("P{1}_T{0}", ["t time", "position channel"]),
        ("dish_w{0}_s{1}_t1", ["c channel", "position channel"]),
        ("xy{0}z{1}", ["position channel", "z space"]),
        ("r01c01f0{0}p0{1}-ch1sk1", ["position channel", "z space"]),
        ("t{0}.00{1}", ["t time", "z space"]),
    ],
)
def test_positions_are_kept_apart(form, expected):
    values = sample((2, 3, 5, 6), "u1")
    save([f"{form.format(*place)}.tif" for place in itertools.product((1, 2), (1, 2, 3))], values.reshape(-1, 5, 6))
    assert axes("in")[:2] == expected
    assert_holds("in", values)


def save_imagej(description, resolution, unit):
    text = f"ImageJ=1.53\nimages=4\nslices=4\n{description}\n"
    options = {"metadata": None, "photometric": "minisblack"}
    tifffile.imwrite("in.tif", VOLUME, description=text, resolution=(resolution,) * 2, resolutionunit=unit, **options)


@pytest.mark.parametrize(
    ("description", "resolution", "unit", "z", "x"),
    [
        ("unit=um\nspacing=2", 2000, "CENTIMETER", " 2 um", " 5 um"),
        ("unit=um\nspacing=0.0", 1, "CENTIMETER", "", ""),
        ("unit=cm\nspacing=2", 4, "CENTIMETER", " 2 cm", " 0.25 cm"),
        ("unit=micron", 4, "NONE", " 1 micron", " 0.25 micron"),
        ("loop=false", 4, "NONE", "", ""),
    ],
)
def test_imagej_calibration(description, resolution, unit, z, x):
    save_imagej(description, resolution, unit)
    assert axes("in.tif") == [f"z space{z}", f"y space{x}", f"x space{x}"]
    assert ("states no z step" in notes("in.tif")) == (description == "unit=micron")


def test_imagej_origin():
    save_imagej("unit=um\nspacing=2\nxorigin=8\nzorigin=-1.5", 4, "NONE")
    assert geometry(image("in.tif"), "um") == {"z": (2, 3), "y": (0.25, 0), "x": (0.25, -2)}


@pytest.mark.parametrize(
    ("shape", "keys", "expected"),
    [
        ((2, 4, 5, 6), "", ["channel", "space 3 micrometer", "space 2 micrometer", "space 1 micrometer"]),
        ((5, 6), "", ["space 2 micrometer", "space 1 micrometer"]),
        ((5, 6, 2), "yxc", ["y space 2 micrometer", "x space 1 micrometer", "c channel"]),
        ((4, 5, 6), "xyz", ["x space 3 micrometer", "y space 2 micrometer", "z space 1 micrometer"]),
    ],
)
def test_hdf5_element_sizes_and_axis_tags(shape, keys, expected):
    with h5py.File("in.h5", "w") as file:
        attributes = file.create_dataset("a", shape, "u1").attrs
        attributes["element_size_um"] = [3, 2, 1]
        if keys:
            attributes["axistags"] = json.dumps({"axes": [{"key": key} for key in keys]})
    assert axes("in.h5") == expected


@pytest.mark.parametrize("java", [{"nthreads": 1, "blocksize": 0}, {"shuffle": -1}])
def test_n5_with_blosc_as_java_writes_it(java):
    save_n5("in.n5", VOLUME, {"type": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1})
    attributes = json.loads(Path("in.n5/attributes.json").read_text())
    attributes["compression"] |= java
    Path("in.n5/attributes.json").write_text(json.dumps(attributes))
    assert_holds("in.n5", VOLUME)


@pytest.mark.parametrize(
    "attributes",
    [
        {"transform": {"axes": [*"zyx"], "scale": [8, 4, 2], "units": ["nm"] * 3, "translate": [24, -8, 2]}},
        {"resolution": [2, 4, 8], "units": ["nm"] * 3, "offset": [2, -8, 24]},
        {"resolution": [1, 2, 8], "units": ["nm"] * 3, "offset": [1.5, -9, 24], "downsamplingFactors": [2, 2, 1]},
        {"pixelWidth": 2, "pixelHeight": 4, "pixelDepth": 8, "xOrigin": -1, "yOrigin": 2, "zOrigin": -3}
        | {f"{name}Unit": "nm" for name in "xyz"},
    ],
)
def test_n5_origins(attributes):
    save_n5("in.n5", VOLUME, block=32, **attributes)
    assert geometry(image("in.n5"), "nm") == {"z": (8, 24), "y": (4, -8), "x": (2, 2)}


def test_a_coarse_precomputed_voxel_lies_at_the_mean_of_its_fine_ones():
    save_precomputed(VOLUME[None], voxel_offset=[100, 0, 3], encoding="raw")
    save_precomputed(VOLUME[None, :, ::2, ::2], (8, 8, 40), voxel_offset=[50, 0, 3], encoding="raw")
    assert geometry(image({"path": "in", "level": 1}), "nm") == {"z": (40, 120), "y": (8, 2), "x": (8, 402)}


def test_imaris_origin_and_only_channel():
    with h5py.File("in.ims", "w") as file:
        file["DataSet/ResolutionLevel 0/TimePoint 0/Channel 0/Data"] = VOLUME
        ends = {"ExtMin0": 10, "ExtMax0": 25, "ExtMin1": 0, "ExtMax1": 20, "ExtMin2": -4, "ExtMax2": 4}
        set_texts(file.create_group("DataSetInfo/Image"), Unit="um", **ends)
        set_texts(file.create_group("DataSetInfo/Channel 0"), Name="DAPI")
    assert geometry(image("in.ims"), "um") == {"z": (2, -3), "y": (1, 0.5), "x": (0.5, 10.25)}
    assert image("in.ims").description.extras["channel name"] == "DAPI"


@pytest.mark.parametrize("shear", [0, 0.5])
def test_bigdataviewer_with_a_long_comment_and_a_registration(shear):
    save_n5("in.n5/setup0/timepoint0/s0", VOLUME, block=32)
    save_xml("n5", "in.n5", [(0, 0)], 1)
    transforms = "".join(
        f"<ViewTransform><affine>{matrix}</affine></ViewTransform>"
        for matrix in (f"1 0 {shear} 40 0 1 0 -8 0 0 1 16", "2 0 0 0 0 1 0 0 0 0 8 0")
    )
    views = f'<ViewRegistrations><ViewRegistration timepoint="0" setup="0">{transforms}</ViewRegistration>'
    text = Path("in.xml").read_text().replace("</SpimData>", f"{views}</ViewRegistrations></SpimData>")
    Path("in.xml").write_text(text.replace("<SpimData", f"<!-- {'licence ' * 1000} -->\n<SpimData"))
    for path in ("in.xml", "in.n5"):
        assert_holds(path, VOLUME)
        if shear:
            assert "registration" in " ".join(plan(IDENTITY, path, {"path": "out.ome.zarr"})["warnings"])
        else:
            assert geometry(image(path), "um") == {"z": (2, 4), "y": (0.25, -2), "x": (0.5, 10)}


def test_ome_stage_positions():
    def save_stack(focus):
        places = {"PositionX": [1.5] * 4, "PositionY": [-2] * 4, "PositionZ": focus}
        plane = places | {f"{key}Unit": ["mm"] * 4 for key in places}
        sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2}
        tifffile.imwrite(
            "in.ome.tif", VOLUME, photometric="minisblack", metadata={"axes": "ZYX", "Plane": plane} | sizes
        )

    save_stack((0.1 + 0.002 * np.arange(4)).tolist())
    assert geometry(image("in.ome.tif"), "um") == {"z": (2, 100), "y": (0.5, -2000), "x": (0.5, 1500)}
    save_stack([0.1, 0.102, 0.11, 0.2])
    assert "stage positions" in " ".join(plan(IDENTITY, "in.ome.tif", {"path": "out.ome.tif"})["warnings"])
