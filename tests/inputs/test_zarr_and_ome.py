"""Stores that other programs wrote."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import ome_zarr_models
import pydantic_zarr.v2
import pytest
import scipy.ndimage
import tensorstore as ts
import zarr
from ome_zarr_models import v04

import haloconv as hc
from haloconv.inspecting.info import read_info
from tests import reference
from tests.helpers import IDENTITY, convolution, interrupt, job, make_zarr, plan, read, run
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
WEIGHTS = np.array([1.0, 2, 4])

# With the pydantic-zarr that Python 3.11 gets, the validator's own 0.4 models lack a name until they are rebuilt.
for model in (v04.Image, v04.Well, v04.HCS):
    model.model_rebuild(_types_namespace=vars(pydantic_zarr.v2))


def ome(path="out.zarr"):
    """The validated OME metadata."""
    group = zarr.open_group(str(path), mode="r")
    ome_zarr_models.open_ome_zarr(group)
    return group.attrs.get("ome", group.attrs)


def transforms(level=0):
    return [step[step["type"]] for step in ome()["multiscales"][0]["datasets"][level]["coordinateTransformations"]]


def make_ome(x, axes, scale, translation=None, labels=(), path="in.zarr", chunks=None):
    kinds = {"t": "time", "c": "channel"}
    entries = [
        {"name": a, "type": kinds.get(a, "space"), **({} if a in kinds else {"unit": "micrometer"})} for a in axes
    ]
    steps = [
        {"type": "scale", "scale": scale},
        *[{"type": "translation", "translation": translation}] * bool(translation),
    ]
    metadata = {
        "version": "0.5",
        "multiscales": [{"axes": entries, "datasets": [{"path": "0", "coordinateTransformations": steps}]}],
    }
    zarr.create_group(
        path,
        attributes={"ome": metadata | ({"omero": {"channels": [{"label": one} for one in labels]}} if labels else {})},
    )
    make_zarr(f"{path}/0", x, chunks, dimension_names=list(axes))


@pytest.mark.parametrize(
    "collection", ["zarr/zarrita/v2.zarr", "zarr/zarrita/v3.zarr", "zarr/zarr-java", "zarr/z5py.zr"]
)
def test_every_array_that_zarr_python_reads(client, data, collection):
    documents = sorted(path for name in (".zarray", "zarr.json") for path in (data / collection).rglob(name))
    arrays = [path.parent for path in documents if "shape" in json.loads(path.read_text())]
    assert arrays
    for path in arrays:
        try:
            with warnings.catch_warnings(action="ignore"):
                x = read(path)
        except Exception:
            x = None
        if x is None or x.dtype.kind not in "biuf":
            with pytest.raises(hc.HaloconvError, match="not numbers|can't be used|damaged"):
                run(client, IDENTITY, str(path), {"overwrite": True})
        else:
            run(client, convolution(WEIGHTS, axes=0), str(path), {"overwrite": True})
            assert_close(read("out.zarr"), reference.convolve(x, WEIGHTS, axes=[0]))


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("made", ["parent", "within"])
def test_zipped_stores(client, data, version, made):
    archive = str(data / f"zarr/zarrita/{version}.zipped_from_{made}.zarr.zip")
    expected = read(data / f"zarr/zarrita/{version}.zarr/3d.chunked.mixed.i2.F")
    for source in (f"{archive}/3d.chunked.mixed.i2.F", {"path": archive, "variable": "3d.chunked.mixed.i2.F"}):
        run(client, IDENTITY, source, {"overwrite": True})
        np.testing.assert_array_equal(read("out.zarr"), expected)
    with pytest.raises(hc.JobError, match=r"holds several images. Choose one:\n  variable: 1d"):
        plan(IDENTITY, archive)
    assert "2d.chunked.i2" in read_info(archive).to_dict()["candidates"]


@pytest.mark.parametrize(
    ("name", "choice", "array", "version"),
    [
        ("zarr-java_v0.4.ome.zarr", {}, "0", "0.4"),
        ("zarr-java_v0.5.ome.zarr", {"level": 1}, "1", "0.5"),
        ("fiji_5d_dataset_v5.ome.zarr", {}, "0", "0.5"),
        ("fiji_3d_dataset_v4.ome.zarr", {}, "0", "0.4"),
        ("fiji_3d_dataset_v5.ome.zarr", {}, "0", "0.5"),
        ("fiji_bf2raw_dataset_v5.ome.zarr", {"series": 1}, "1/0", "0.5"),
        ("fiji_pyramid_v5.zarr", {"level": 2}, "2", "0.5"),
        ("viv_bioformats2raw_old", {}, "data.zarr/0/0", "0.4"),
        ("viv_blobs_v04.ome.zarr", {}, "0", "0.4"),
        ("viv_blobs_v05.ome.zarr", {}, "0", "0.5"),
        ("neuroglancer_simple_0.4", {"level": 1}, "scale1/image", "0.4"),
        ("neuroglancer_simple_0.5", {}, "scale0/image", "0.5"),
        ("neuroglancer_simple_0.5.zip", {}, "../neuroglancer_simple_0.5/scale0/image", "0.5"),
    ],
)
def test_ome_images(client, data, folder, name, choice, array, version):
    shutil.copytree((data / "ome" / name / array).resolve(), "copy")
    if "old" in name:
        Path("copy/.zarray").chmod(0o600)
        Path("copy/.zarray").write_text(Path("copy/.zarray").read_text().replace('"0"', "0"))
    x = read("copy").astype(float)
    run(client, [{"gaussian": {"sigma": 1}}], {"path": str(data / "ome" / name), **choice}, {"pyramid": 2})
    multiscale = ome()["multiscales"][0]
    assert (ome().get("version") or multiscale["version"]) == version
    sigma = [axis["name"] in "zyx" for axis in multiscale["axes"]]
    assert_close(read("out.zarr/0"), scipy.ndimage.gaussian_filter(x, sigma), 1e-5)
    np.testing.assert_array_equal(ts.open(f"file://{folder}/out.zarr/1/").result().read().result(), read("out.zarr/1"))
    assert not Path("out.zarr/labels").exists()


def test_plans_and_info_describe_an_image(data):
    path = str(data / "ome/zarr-java_v0.4.ome.zarr")
    assert "Label images (nuclei) are neither filtered nor copied." in plan(IDENTITY, path)["warnings"]
    info = read_info(path)
    assert info.to_dict()["axes"][2] == {"name": "z", "type": "space", "voxel_size": 0.5, "unit": "micrometer"}
    assert (info.to_dict()["channels"], len(info.to_dict()["levels"])) == (["DAPI", "GFP"], 2)
    assert "0.5 micrometer a voxel" in str(info)
    assert plan([{"gaussian": {"sigma": 1}}], f"{path}/0")["halo"] == [0, 0, 4, 4, 4]
    with pytest.raises(hc.JobError, match="series: 1"):
        plan(IDENTITY, str(data / "ome/fiji_bf2raw_dataset_v5.ome.zarr"))


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_plate_gives_a_plate(client, data, version, zarr_format):
    shutil.copytree(data / f"ome/zarr-java_v{version}_hcs.ome.zarr", "in.zarr", copy_function=shutil.copyfile)
    for path in (Path("in.zarr"), *Path("in.zarr").rglob("*")):
        path.chmod(0o700)
    shutil.copytree("in.zarr/A/1/0", "in.zarr/A/1/1")
    well = Path("in.zarr/A/1", ".zattrs" if version == "0.4" else "zarr.json")
    document = json.loads(well.read_text())
    (document if version == "0.4" else document["attributes"]["ome"])["well"]["images"].append({"path": "1"})
    well.write_text(json.dumps(document))
    zarr.open_array("in.zarr/A/1/1/0")[..., 0] = 77
    assert plan(convolution(WEIGHTS), workers=1, threads=2)["threads"] == 2
    run(client, convolution(WEIGHTS), output={"zarr_format": zarr_format, "pyramid": 2})
    assert ome()["plate"]["name"] == "test_plate"
    for field in ("A/1/0", "A/1/1"):
        assert len(ome(f"out.zarr/{field}")["multiscales"][0]["datasets"]) == 2
        assert_close(read(f"out.zarr/{field}/0"), reference.convolve(read(f"in.zarr/{field}/0"), WEIGHTS))


@pytest.mark.parametrize("halos", ["read", "overlap"])
@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_a_selection_has_its_true_neighbours_and_its_place(client, rng, halos, mode):
    x, weights = rng.random((3, 3, 20, 30)), rng.random((5, 7))
    make_ome(x, "tcyx", [1, 1, 0.5, 0.25], [0, 0, 10, 20], ["DAPI", "GFP", "RFP"], chunks=(1, 2, 8, 8))
    select = {"t": -1, "c": ["rfp", "DAPI"], "y": "1:18", "x": "4:"}
    run(client, convolution(weights, mode=mode), {"path": "in.zarr", "select": select}, block=8, halos=halos)
    assert_close(read("out.zarr/0"), reference.convolve(x, weights, mode)[2:, [2, 0], 1:18, 4:])
    assert transforms() == [[1, 1, 0.5, 0.25], [2, 0, 10.5, 21]]
    assert [channel["label"] for channel in ome()["omero"]["channels"]] == ["RFP", "DAPI"]


@pytest.mark.parametrize(
    ("select", "message"),
    [({"c": "YFP"}, "The names are DAPI, GFP"), ({"y": "5:99"}, "does not lie in"), ({"y": "5:5"}, "selects nothing"),
     ({"x": "::2"}, "can have no gaps"), ({"q": 0}, 'no axis "q"'), ({"c": 2}, "outside an axis")],
)  # fmt: skip
def test_bad_selections(select, message):
    make_ome(np.ones((2, 9, 9)), "cyx", [1, 1, 1], labels=["DAPI", "GFP"])
    with pytest.raises(hc.JobError, match=f"input.select.*{message}"):
        plan(convolution(WEIGHTS), {"path": "in.zarr", "select": select})


@pytest.mark.parametrize("sigma", ["0.4um", "400 nm", "0.4 µm", "0.4 μm", {"z": 0.5, "y": "0.4 Microns", "x": "2px"}])
def test_physical_sizes(sigma):
    make_ome(np.ones((2, 9, 9, 9)), "czyx", [1, 0.8, 0.2, 0.2])
    assert plan([{"gaussian": {"sigma": sigma}}])["steps"][0]["settings"]["sigma"] == [0.5, 2, 2]


def test_a_pyramid_minds_anisotropy_and_resumes(client, device, rng):
    x = rng.integers(0, 999, (8, 1030, 40), np.uint16)
    make_ome(x, "zyx", [1, 0.25, 0.25], [5, 0, 0], chunks=(8, 16, 40))
    description = job(IDENTITY, output={"pyramid": "auto", "dtype": "uint16"}, block=[8, 515, 40], device=device)
    interrupt(client, description, 2)
    assert not Path("out.zarr/0/zarr.json").exists()
    assert hc.run(description, client).to_dict()["blocks_earlier"] >= 2
    assert [read(f"out.zarr/{level}").shape for level in range(4)] == [
        (8, 1030, 40),
        (8, 515, 20),
        (8, 258, 10),
        (4, 129, 5),
    ]
    assert transforms(1) == [[1, 0.5, 0.5], [5, 0.125, 0.125]]
    assert transforms(3) == [[2, 2, 2], [5.5, 0.875, 0.875]]
    np.testing.assert_array_equal(read("out.zarr/1"), np.rint(x.reshape(8, 515, 2, 20, 2).mean((2, 4))))
    np.testing.assert_array_equal(
        read("out.zarr/2")[:, -1], np.rint(read("out.zarr/1")[:, -1].reshape(8, 10, 2).mean(2))
    )


def test_channels_last_become_channels_first(client, rng):
    make_zarr("in.zarr", x := rng.random((20, 30, 3)), (8, 8, 3))
    run(client, convolution(WEIGHTS), {"path": "in.zarr", "axes": "yxc", "voxel_size": "50nm"}, {"pyramid": 2}, block=8)
    assert_close(read("out.zarr/0"), reference.convolve(x, WEIGHTS, axes=[1]).transpose(2, 0, 1))
    assert ome()["multiscales"][0]["axes"][1] == {"name": "y", "type": "space", "unit": "nanometer"}
    assert transforms(1) == [[1, 100, 100], [0, 25, 25]]


@pytest.mark.parametrize("path", ["../secret", "/etc", "0/../../secret", "s3://other/x", "..\\secret", "%2e%2e/secret"])
def test_metadata_cannot_lead_outside_the_store(path):
    make_zarr("secret", np.ones((4, 4)))
    zarr.create_group("in.zarr", attributes={"ome": {"multiscales": [{"datasets": [{"path": path}]}]}})
    with pytest.raises(hc.JobError, match="leads outside the store"):
        plan(IDENTITY)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_a_signed_result_gets_a_display_window_that_shows_it(client, rng, dtype):
    x = np.stack([rng.normal(1000, spread, (40, 40)) for spread in (10, 100)]).astype("u2")
    make_ome(x, "cyx", [1, 1, 1], labels=["DAPI", "GFP"])
    run(client, [{"compute": "x - 1000"}], output={"dtype": dtype})
    for channel, spread in zip(ome()["omero"]["channels"], (10, 100), strict=True):
        window = channel["window"]
        assert -5 * spread < window["min"] <= window["start"] < -2 * spread
        assert 2 * spread < window["end"] <= window["max"] < 5 * spread


def change_multiscale(change):
    group = zarr.open_group("in.zarr")
    metadata = group.attrs["ome"]
    change(metadata["multiscales"][0])
    group.attrs["ome"] = metadata


@pytest.mark.parametrize("end", [lambda name: name, lambda name: {"name": name}])
def test_version_0_6(client, rng, end):
    x = rng.random((2, 20, 30))
    make_ome(x, "cyx", [1, 0.5, 0.25], [0, 3, 4])

    def in_coordinate_systems(multiscale):
        axes = multiscale.pop("axes")
        multiscale["coordinateSystems"] = [{"name": name, "axes": axes} for name in ("world", "physical")]
        level = multiscale["datasets"][0]
        steps = {"type": "sequence", "transformations": level["coordinateTransformations"]}
        level["coordinateTransformations"] = [{**steps, "input": "0", "output": end("physical")}]
        turn = {"type": "rotation", "rotation": [[1, 0, 0], [0, 0, 1], [0, -1, 0]]}
        multiscale["coordinateTransformations"] = [{**turn, "input": end("physical"), "output": end("world")}]

    change_multiscale(in_coordinate_systems)
    assert "(rotation) are neither applied nor copied" in " ".join(plan(IDENTITY)["warnings"])
    run(client, [{"gaussian": {"sigma": "1um"}}])
    assert_close(read("out.zarr/0"), scipy.ndimage.gaussian_filter(x, [0, 2, 4]))
    assert transforms() == [[1, 0.5, 0.25], [0, 3, 4]]
    assert [axis.get("unit") for axis in ome()["multiscales"][0]["axes"]] == [None, "micrometer", "micrometer"]


@pytest.mark.parametrize("names", ["ayx", "cayx"])
def test_an_axis_of_a_custom_type_is_kept_apart_and_keeps_its_type(client, rng, names):
    x = rng.random((2, 3, 20, 30)[-len(names) :])
    make_ome(x, names, [1] * len(names))
    change_multiscale(lambda multiscale: multiscale["axes"].__setitem__(-3, {"name": "a", "type": "angle"}))
    run(client, [{"gaussian": {"sigma": 1}}])
    assert_close(read("out.zarr/0"), scipy.ndimage.gaussian_filter(x, 1, axes=(-2, -1)))
    assert zarr.open_group("out.zarr").attrs["ome"]["multiscales"][0]["axes"][-3] == {"name": "a", "type": "angle"}


def test_an_empty_list_of_labels_is_not_reported():
    make_ome(np.ones((4, 4)), "yx", [1, 1])
    zarr.create_group("in.zarr/labels", attributes={"ome": {"version": "0.5", "labels": []}})
    assert read_info("in.zarr").to_dict()["notes"] == []


@pytest.mark.parametrize("shards", [None, (4, 4)])
@pytest.mark.parametrize("codec", ["numcodecs.pcodec", "vendor.wavelets"])
def test_a_codec_that_is_not_installed_is_named(codec, shards):
    make_zarr("in.zarr", np.ones((4, 4)), (2, 2), shards=shards)
    path = Path("in.zarr/zarr.json")
    path.write_text(path.read_text().replace('"zstd"', f'"{codec}"'))
    with pytest.raises(hc.JobError, match=f"codec {codec}, which isn't installed"):
        plan(IDENTITY)
