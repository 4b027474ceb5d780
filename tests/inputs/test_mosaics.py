"""GeoTIFF tiles and VRTs as one mosaic, against GDAL's own reading."""

import os
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.merge
import rasterio.shutil
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st

import haloconv as hc
from haloconv.array_io.mosaic import PieceIndex
from haloconv_workers.core.region import Region
from tests import reference
from tests.helpers import IDENTITY, convolution, job, write
from tests.inputs.reading import WEIGHTS, meant, opened

pytestmark = pytest.mark.usefixtures("folder")

GRID = Affine(30, 0, 500_000, 0, -30, 5_200_000)
BOXES = [(20, 0, 17, 25), (0, 0, 21, 25), (0, 24, 21, 16), (20, 24, 17, 16)]
"""Each tile's row, column, height and width. Neighbours share a row or a column, as SRTM's tiles do."""


def save(path, values, row=0, column=0, **profile):
    os.makedirs("tiles", exist_ok=True)
    count, height, width = values.shape
    profile = {"crs": "EPSG:32633", "transform": GRID @ Affine.translation(column, row)} | profile
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=values.dtype, **profile) as file:
        file.write(values)


def save_tiles(rng, boxes=BOXES, bands=1, dtype="i2", **profile):
    for number, (row, column, *shape) in enumerate(boxes):
        values = rng.integers(1, 12, (bands, *shape)).astype(dtype)
        save(f"tiles/{number}.tif", values, row, column, **profile)
    return [f"tiles/{number}.tif" for number in range(len(boxes))]


def in_floats(masked):
    return masked.astype("f8").filled(np.nan).squeeze()


def save_vrt(boxes, bands=1, nodata=None, shape=(37, 40), more=""):
    """A VRT in the form that gdalbuildvrt writes."""
    kind, hole = ("SimpleSource", "") if nodata is None else ("ComplexSource", f"<NODATA>{nodata}</NODATA>")
    text = (
        f'<VRTDataset rasterXSize="{shape[1]}" rasterYSize="{shape[0]}"><SRS>{rasterio.CRS.from_epsg(32633).wkt}</SRS>'
    )
    text += f"<GeoTransform>{', '.join(map(str, GRID.to_gdal()))}</GeoTransform>"
    for band in range(1, bands + 1):
        text += f'<VRTRasterBand dataType="Int16" band="{band}">{hole.replace("NODATA", "NoDataValue")}'
        for number, (row, column, height, width) in enumerate(boxes):
            text += f"""<{kind}><SourceFilename relativeToVRT="1">tiles/{number}.tif</SourceFilename>
                <SourceBand>{band}</SourceBand><SrcRect xOff="0" yOff="0" xSize="{width}" ySize="{height}"/>
                <DstRect xOff="{column}" yOff="{row}" xSize="{width}" ySize="{height}"/>{hole}{more}</{kind}>"""
        text += "</VRTRasterBand>"
    Path("mosaic.vrt").write_text(text + "</VRTDataset>")


@pytest.mark.parametrize("boxes", [BOXES, BOXES[:1] + BOXES[2:]])
@pytest.mark.parametrize("profile", [{}, {"nodata": 3}, {"bands": 3, "dtype": "f4", "compress": "deflate"}])
def test_tiles_are_what_gdal_merges(rng, boxes, profile):
    paths = save_tiles(rng, boxes, **profile)
    expected, transform = rasterio.merge.merge(paths, method="last", masked=True)
    np.testing.assert_array_equal(meant("tiles/*.tif"), in_floats(expected))
    assert opened("tiles").images[0].description.georeference.transform == tuple(transform)[:6]


@pytest.mark.parametrize("source", ["tiles/*.tif", "mosaic.vrt"])
def test_a_filter_leaves_no_seams(client, rng, source):
    whole = rasterio.merge.merge(save_tiles(rng), method="last")[0][0]
    save_vrt(BOXES)
    write(client, convolution(WEIGHTS), source, "out.tif")
    with rasterio.open("out.tif") as result:
        reference.assert_close(result.read(1), reference.convolve(whole, WEIGHTS))
        assert (result.transform, result.crs) == (GRID, "EPSG:32633")


def test_tiles_keep_their_own_scales_and_holes(rng):
    values = rng.integers(1, 9, (2, 1, 5, 6))
    save("tiles/a.tif", values[0].astype("u1"), nodata=2)
    save("tiles/b.tif", values[1].astype("i2"), column=6, nodata=3)
    with rasterio.open("tiles/b.tif", "r+") as file:
        file.scales, file.offsets = [0.5], [-1]
    expected = [np.where(values[0] == 2, np.nan, values[0]), np.where(values[1] == 3, np.nan, values[1] / 2 - 1)]
    np.testing.assert_array_equal(meant("tiles"), np.concatenate(expected, -1)[0])


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ({"column": 6.5}, "shifted by 0.5"),
        ({"column": 1}, "same ground"),
        ({"column": 6, "crs": "EPSG:32634"}, "coordinate systems"),
        ({"transform": GRID @ Affine.translation(6, 0) @ Affine.scale(2)}, "different sizes"),
    ],
)
def test_tiles_that_disagree_are_both_named(profile, message):
    save("tiles/a.tif", np.ones((1, 5, 6), "u1"))
    save("tiles/b.tif", np.ones((1, 5, 6), "u1"), **profile)
    with pytest.raises(hc.JobError, match=rf"a\.tif and .*b\.tif.*{message}"):
        opened("tiles/*.tif")


@pytest.mark.parametrize("bands", [1, 3])
def test_a_vrt_is_what_gdal_reads(rng, bands):
    # One tile is missing, and the others reach beyond the VRT's bounds.
    boxes = [(-3, -2, 20, 20), (10, 12, 30, 15), (2, 25, 11, 30)]
    save_tiles(rng, boxes, bands, nodata=3)
    save_vrt(boxes, bands, nodata=3)
    with rasterio.open("mosaic.vrt") as file:
        np.testing.assert_array_equal(meant("mosaic.vrt"), in_floats(file.read(masked=True)))


@pytest.mark.parametrize("has_masks", [False, True])
def test_the_alpha_band_that_gdalbuildvrt_adds(rng, has_masks):
    boxes = BOXES[:1] + BOXES[2:]
    for path in save_tiles(rng, boxes, dtype="u1"):
        with rasterio.open(path, "r+") as file:
            if has_masks:
                file.write_mask(rng.random(file.shape) < 0.7)
    save_vrt(boxes, more="<UseMaskBand>true</UseMaskBand>" if has_masks else "")
    text = Path("mosaic.vrt").read_text().replace("Int16", "Byte").replace("SimpleSource", "ComplexSource")
    head, band = text.removesuffix("</VRTDataset>").split('<VRTRasterBand dataType="Byte" band="1">')
    head += f'<VRTRasterBand dataType="Byte" band="1">{band}'
    head += '<VRTRasterBand dataType="Byte" band="2"><ColorInterp>Alpha</ColorInterp>'
    constant = "1</SourceBand><ScaleOffset>255</ScaleOffset><ScaleRatio>0</ScaleRatio>"
    alpha = band.replace("1</SourceBand>", "mask,1</SourceBand>" if has_masks else constant)
    Path("mosaic.vrt").write_text(f"{head}{alpha}</VRTDataset>")
    with rasterio.open("mosaic.vrt") as file:
        np.testing.assert_array_equal(meant("mosaic.vrt"), np.where(file.read(2), file.read(), np.nan))
    Path("mosaic.vrt").write_text(f"{head}{band}</VRTDataset>")
    with pytest.raises(hc.JobError, match="makes an alpha band"):
        opened("mosaic.vrt")


@pytest.mark.parametrize("profile", [{}, {"compress": "deflate"}])
def test_tiles_with_the_same_tags_are_not_opened_in_full(rng, monkeypatch, profile):
    """One tile has a scale in a file beside it, and one another nodata value."""
    paths = save_tiles(rng, [(5 * (n // 3), 6 * (n % 3), 5, 6) for n in range(9)], nodata=3, **profile)
    save(paths[4], rng.integers(1, 5, (1, 5, 6)).astype("i2"), 5, 6, nodata=2, **profile)
    tiles = []
    for path in paths:
        with rasterio.open(path) as file:
            tiles.append(in_floats(file.read(masked=True)))
    expected = np.block([tiles[:3], tiles[3:6], tiles[6:]])
    band = '<PAMRasterBand band="1"><Scale>2</Scale></PAMRasterBand>'
    Path(f"{paths[8]}.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    expected[10:, 12:] *= 2
    seen_by_gdal = set()
    reader = rasterio.DatasetReader
    monkeypatch.setattr(
        rasterio, "DatasetReader", lambda path, **keys: seen_by_gdal.add(path.stem) or reader(path, **keys)
    )
    np.testing.assert_array_equal(meant("tiles/*.tif"), expected)
    assert seen_by_gdal == {"0", "4", "8"}


def test_a_vrt_that_gdal_wrote(data):
    for name in ("rgb-byte-tenth.tif", "rotated.tif"):
        rasterio.shutil.copy(data / "geo" / name, "copy.vrt", driver="VRT")
        with rasterio.open("copy.vrt") as file:
            np.testing.assert_array_equal(meant("copy.vrt"), in_floats(file.read(masked=True)))
            assert opened("copy.vrt").images[0].description.georeference.transform == tuple(file.transform)[:6]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tiles/1.tif", "/vsicurl/http://user:secret@127.0.0.1:9/a.tif", "no local file"),
        ("tiles/1.tif", "tiles/none.tif", "not a file"),
        ("tiles/1.tif", "mosaic.vrt", "not a TIFF"),
        ('band="1"', 'band="1" subClass="VRTDerivedRasterBand"', "no plain mosaic"),
        ("</SimpleSource>", "<ScaleRatio>2</ScaleRatio></SimpleSource>", "ScaleRatio"),
        ('yOff="20" xSize="25"', 'yOff="20" xSize="12"', "resamples"),
        ('xOff="24"', 'xOff="24.5"', "resamples"),
        ("Int16", "Byte", "converts"),
        ("</VRTDataset>", "", "damaged"),
    ],
)
def test_a_vrt_that_does_more_than_copy_local_pixels_is_refused(rng, old, new, message):
    save_tiles(rng)
    save_vrt(BOXES)
    Path("mosaic.vrt").write_text(Path("mosaic.vrt").read_text().replace(old, new))
    with pytest.raises(hc.JobError, match=message) as refusal:
        opened("mosaic.vrt")
    assert "secret" not in str(refusal.value)


def test_the_sources_of_a_vrt_are_inputs(client, rng):
    save_tiles(rng)
    save_vrt(BOXES)
    with pytest.raises(hc.JobError, match="overlaps the input"):
        hc.plan(job(IDENTITY, "mosaic.vrt", {"path": "tiles/2.tif", "overwrite": True}))
    write(client, IDENTITY, "mosaic.vrt", "out.tif")
    save("tiles/2.tif", np.ones((1, 21, 16), "i2"), 0, 24)
    with pytest.raises(hc.JobError, match="overwrite"):
        write(client, IDENTITY, "mosaic.vrt", "out.tif")


@settings(max_examples=50)
@given(st.lists(st.tuples(*[st.integers(0, 5), st.integers(1, 8)] * 2), min_size=1, max_size=9))
def test_a_layout_knows_what_its_pieces_cover(boxes):
    regions = [Region.of([(a, min(7, a + height)), (b, min(6, b + width))]) for a, height, b, width in boxes]
    painted = np.zeros((len(regions), 7, 6), bool)
    for plane, region in zip(painted, regions):
        plane[region.slices()] = True
    layout = PieceIndex((7, 6), regions)
    assert layout.is_covered == painted.any(0).all()
    for number, plane in enumerate(painted):
        assert layout.under(number) == [other for other in range(number) if (painted[other] & plane).any()]
