"""What a TIFF file means: GeoTIFF, ImageJ, palettes, and images in several files."""

import json
import os
import shutil
import struct
import sys
import uuid

import numpy as np
import pytest
import rasterio
import tifffile
from rasterio.control import GroundControlPoint

import haloconv as hc
from tests.helpers import IDENTITY, plan, read, run
from tests.inputs.reading import assert_filters, assert_holds, axes, meant, notes, opened

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:Dataset has no geotransform")]
TRANSFORM = rasterio.Affine(30, 0, 5e5, 0, -10, 4e6)


def geotiff(values, mask=None, settings=None, **options):
    count, height, width = values.shape
    options = {"crs": "EPSG:32633", "transform": TRANSFORM, **options}
    with rasterio.open("in.tif", "w", "GTiff", width, height, count, dtype=values.dtype, **options) as target:
        target.write(values)
        if mask is not None:
            target.write_mask(mask)
        for key, value in (settings or {}).items():
            setattr(target, key, value)
    return "in.tif"


def as_rasterio_reads_it(path, **options):
    with rasterio.open(path, **options) as source:
        values = source.read(masked=True)
        values = values.astype(np.result_type(values.dtype, float)).filled(np.nan)
        values = values * np.reshape(source.scales, (-1, 1, 1)) + np.reshape(source.offsets, (-1, 1, 1))
        is_interleaved = source.interleaving.name == "pixel"
    return values[0] if len(values) == 1 else np.moveaxis(values, 0, -1) if is_interleaved else values


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("scales", [(0.1, 0.1), (0.1, 2.0)])
def test_scales_and_offsets(rng, interleave, scales):
    settings = {"scales": scales, "offsets": (5, 5), "descriptions": ("red", "nir")}
    values = rng.integers(0, 9, (2, 20, 30), np.int16)
    path = geotiff(values, settings=settings, nodata=3, interleave=interleave)
    np.testing.assert_allclose(meant(path), as_rasterio_reads_it(path), rtol=1e-6)
    assert sorted(axes(path)) == ["c channel red nir", "x space 30 m", "y space 10 m"]


@pytest.mark.parametrize("is_internal", [True, False])
def test_a_mask(client, rng, is_internal):
    values = rng.integers(0, 255, (1, 40, 50), np.uint8)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal):
        path = geotiff(values, rng.random((40, 50)) > 0.01, tiled=True, blockxsize=16, blockysize=16)
    expected = as_rasterio_reads_it(path)
    assert np.isnan(expected).any()
    assert_filters(client, path, expected, 32)
    assert_holds({"path": path, "nodata": "none"}, values[0])


def test_transparent_pixels_are_holes(rng):
    path = geotiff(rng.integers(0, 3, (4, 20, 30), np.uint8), photometric="RGB", alpha="YES")
    expected = as_rasterio_reads_it(path)
    assert np.isnan(expected).any()
    expected[expected[..., 3] == 0] = np.nan
    np.testing.assert_array_equal(meant(path), expected)


def test_nodata_that_is_printed_with_six_digits():
    values = np.float32([[1, np.finfo(np.float32).min]])
    tifffile.imwrite("in.tif", values, extratags=[(42113, "s", 0, "-3.40282e+38")])
    np.testing.assert_array_equal(meant("in.tif"), [[1, np.nan]])


@pytest.mark.parametrize("name", ["rgb-byte-tenth", "rotated"])
def test_real_geotiffs(data, name):
    path = str(data / f"geo/{name}.tif")
    np.testing.assert_array_equal(meant(path), as_rasterio_reads_it(path))
    with rasterio.open(path) as source:
        assert opened(path).images[0].description.georeference.transform == tuple(source.transform)[:6]


def test_an_overview_has_its_own_transform(data):
    path = str(data / "geo/cogeo.tif")
    # Its tiles are JPEG, whose colours GDAL's decoder interpolates a little differently. Its mask hides nothing.
    np.testing.assert_array_equal(meant(path), tifffile.imread(path))
    assert np.abs(meant({"path": path, "level": 2}) - as_rasterio_reads_it(path, overview_level=1)).mean() < 1
    place = opened({"path": path, "level": 2}).images[0].description.georeference
    with rasterio.open(path, overview_level=1) as source:
        np.testing.assert_allclose(place.transform, tuple(source.transform)[:6])


def test_complex_integers(client, data):
    path = str(data / "geo/cint16.tif")
    run(client, IDENTITY, path)
    with rasterio.open(path) as source:
        values = source.read(1)
        np.testing.assert_array_equal(read("out.zarr"), np.where(values == source.nodata, np.nan, values))


def test_control_points_and_world_files():
    points = [GroundControlPoint(row, column, 10 + column, 50 - row) for row, column in [(0, 0), (0, 4), (3, 0)]]
    place = opened(geotiff(np.ones((1, 3, 4)), transform=None, gcps=points)).images[0].description.georeference
    assert [tuple(point) for point in place.control_points] == [(0, 0, 10, 50, 0), (0, 4, 14, 50, 0), (3, 0, 10, 47, 0)]
    tifffile.imwrite("plain.tif", np.ones((3, 4)))
    with open("plain.tfw", "w") as file:
        file.write("2\n0\n0\n-2\n101\n499\n")
    assert opened("plain.tif").images[0].description.georeference.transform == (2, 0, 100, 0, -2, 500)


def test_without_rasterio_a_geotiff_is_read_only_if_its_values_are_sure(monkeypatch):
    shutil.move(geotiff(np.ones((1, 3, 4)), settings={"scales": (2,)}), "scaled.tif")
    geotiff(np.ones((1, 3, 4)))
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert "[geotiff]" in notes("in.tif")
    with pytest.raises(hc.JobError, match=r"\[geotiff\]"):
        opened("scaled.tif")


def test_imagej_s_signed_values():
    description = "ImageJ=1.54f\ncf=0\nc0=-32768.0\nc1=1.0\nvunit=Gray Value\n"
    tifffile.imwrite("in.tif", np.uint16([[31768, 32768]]), description=description, metadata=None)
    np.testing.assert_array_equal(meant("in.tif"), [[-1000, 0]])


def test_a_palette_gives_colours(client, rng):
    indices = rng.integers(0, 256, (20, 30), np.uint8)
    palette = rng.integers(0, 256, (3, 256), np.uint16)
    tifffile.imwrite("in.tif", indices, colormap=palette * 257)
    run(client, [], "in.tif")
    np.testing.assert_array_equal(read("out.zarr"), palette.T[indices])
    assert "input.palette: indices" in notes("in.tif")
    assert_holds({"path": "in.tif", "palette": "indices"}, indices)

    tifffile.imwrite("lut.tif", indices, colormap=palette * 257, imagej=True)
    assert_holds("lut.tif", indices)
    assert "input.palette: colours" in notes("lut.tif")
    assert_holds({"path": "lut.tif", "palette": "colours"}, palette.T[indices].astype(np.uint8))

    tifffile.imwrite("green.tif", indices, colormap=np.outer([0, 257, 0], np.arange(256)).astype(np.uint16))
    assert_holds("green.tif", indices)


def test_a_palette_s_nodata_is_a_hole():
    with rasterio.open(geotiff(np.uint8([[[0, 1, 2]]]), nodata=0), "r+") as target:
        target.write_colormap(1, {0: (0, 0, 0), 1: (255, 0, 9), 2: (3, 4, 5)})
    np.testing.assert_array_equal(meant("in.tif"), [[[np.nan] * 3, [255, 0, 9], [3, 4, 5]]])


def test_positions_are_not_space():
    tifffile.imwrite("in.tif", np.ones((2, 5, 9, 9)), metadata={"axes": "RZYX"})
    assert plan([{"gaussian": {"sigma": 1}}], "in.tif")["halo"] == [0, 4, 4, 4]


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"imagej": True}])
def test_planes_that_were_appended(client, rng, options):
    values = rng.integers(0, 999, (5, 20, 30), np.uint16)
    for plane in values:
        tifffile.imwrite("in.tif", plane, append="force", **options)
    assert_filters(client, "in.tif", values)
    assert axes("in.tif")[0] == "z space"
    if "imagej" not in options:
        assert "5 planes" in notes("in.tif")
        assert_holds({"path": "in.tif", "series": 3}, values[3])
        assert len(opened({"path": "in.tif", "series": "all"}).images) == 5


def ome_set(images, companion=False, prefix=""):
    """Each image is CZYX, and each of its channels a file. Returns their names."""
    names = {(i, c): f"p{i}_c{c}.ome.tif" for i, image in enumerate(images) for c in range(len(image))}
    ids = {key: f"urn:uuid:{uuid.UUID(int=n)}" for n, key in enumerate(names)}
    body = ""
    for i, image in enumerate(images):
        sizes = " ".join(f'Size{letter}="{n}"' for letter, n in zip("TCZYX", (1, *image.shape)))
        body += f'<Image ID="Image:{i}"><Pixels DimensionOrder="XYZCT" Type="uint16" {sizes} PhysicalSizeZ="{i + 2}">'
        body += "".join(f'<Channel Name="dye{c}"/>' for c in range(len(image)))
        for c in range(len(image)):
            body += f'<TiffData FirstC="{c}" IFD="0" PlaneCount="{image.shape[1]}">'
            body += f'<UUID FileName="{prefix}{names[i, c]}">{ids[i, c]}</UUID></TiffData>'
        body += "</Pixels></Image>"
    document = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{}">{}</OME>'
    if companion:
        with open("set.companion.ome", "w") as file:
            file.write(document.format("urn:uuid:1", body))
        body = '<BinaryOnly MetadataFile="set.companion.ome" UUID="urn:uuid:1"/>'
    for (i, c), name in names.items():
        options = {"compression": "zlib", "tile": (16, 16)} if c else {"rowsperstrip": 3}
        description = document.format(ids[i, c], body)
        tifffile.imwrite(
            name, images[i][c], description=description, metadata=None, photometric="minisblack", **options
        )
    return list(names.values())


@pytest.mark.parametrize("companion", [False, True])
def test_one_file_of_an_ome_tiff_gives_the_whole_set(client, rng, companion):
    values = rng.integers(0, 999, (2, 3, 20, 30), np.uint16)
    names = ome_set([values], companion)
    assert_filters(client, names[1], values)
    assert axes(names[1]) == ["c channel dye0 dye1", "z space 2 um", "y space", "x space"]
    assert_holds("set.companion.ome" if companion else "*.tif", values)


def test_a_file_of_one_position_gives_that_position(rng):
    images = rng.integers(0, 999, (2, 2, 3, 20, 30), np.uint16)
    names = ome_set(images)
    assert_holds(names[2], images[1])
    assert_holds({"path": names[2], "series": 0}, images[0])
    assert len(opened({"path": names[2], "series": "all"}).images) == 2
    os.remove(names[0])
    os.remove(names[1])
    assert axes(names[2])[1] == "z space 3 um"


def test_an_ome_tiff_that_lacks_files(rng):
    values = rng.integers(0, 999, (3, 2, 20, 30), np.uint16)
    names = ome_set([values])
    os.remove(names[1])
    with pytest.raises(hc.JobError, match=f"lacks 2 of its 6 planes.*{names[1]} is missing"):
        opened(names[0])
    os.remove(names[2])
    assert_holds(names[0], values[0])
    assert "only its own pages" in notes(names[0])


def test_an_ome_tiff_stays_within_its_folder():
    names = ome_set([np.ones((2, 2, 20, 30), np.uint16)], prefix="../")
    with pytest.raises(hc.JobError, match="outside its folder"):
        opened(names[0])


def micromanager_position(position, stack, positions):
    """One file of a Micro-Manager stack. Its header points to an index of planes, each 162 bytes after its tags."""
    summary = {"MicroManagerVersion": "2.0", "Frames": 1, "Slices": len(stack), "Positions": positions, "Prefix": "a"}
    text = json.dumps(summary).encode().ljust(200)
    height, width = stack[0].shape
    note = b'{"Camera": "demo"}\0\0'
    size = 162 + stack[0].nbytes + len(note)
    offsets = [40 + len(text) + size * z for z in range(len(stack) + 1)]
    content = b"II*\0" + struct.pack("<9I", offsets[0], 54773648, offsets[-1], 483765892, 0, 99384722, 0, 2355492, 200)
    content += text
    for plane, offset, following in zip(stack, offsets, [*offsets[1:-1], 0]):
        numbers = {256: width, 257: height, 258: 16, 262: 1, 273: offset + 162, 278: height, 279: plane.nbytes}
        tags = [struct.pack("<HHII", code, 4, 1, value) for code, value in numbers.items()]
        tags.append(struct.pack("<HHII", 51123, 2, len(note) - 1, offset + 162 + plane.nbytes))
        directory = struct.pack("<H", len(tags)) + b"".join(tags) + struct.pack("<I", following)
        content += directory.ljust(162, b"\0") + plane.astype("<u2").tobytes() + note
    index = [struct.pack("<5I", 0, z, 0, position, offset) for z, offset in enumerate(offsets[:-1])]
    name = f"a_MMStack_Pos{position}.ome.tif"
    with open(name, "wb") as file:
        file.write(content + struct.pack("<2I", 3453623, len(index)) + b"".join(index) + bytes(200))
    return name


def test_micromanager_s_positions_come_from_their_own_files(rng):
    values = rng.integers(0, 999, (2, 3, 20, 30), np.uint16)
    names = [micromanager_position(position, stack, 2) for position, stack in enumerate(values)]
    np.testing.assert_array_equal(tifffile.imread(names[0]), values)
    assert_holds(names[1], values)
    assert plan([{"gaussian": {"sigma": 1}}], names[0])["halo"] == [0, 4, 4, 4]
