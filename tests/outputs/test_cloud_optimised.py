"""A GeoTIFF has the layout of a cloud-optimised one, and the overviews that GDAL would give it."""

import itertools

import numpy as np
import pytest

from tests.helpers import write

rasterio = pytest.importorskip("rasterio")
tifffile = pytest.importorskip("tifffile")
pytestmark = pytest.mark.usefixtures("folder")

ROTATED_POLE = "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=40 +lon_0=10 +R=6371000"
"""A CRS that GDAL keeps in a sidecar."""
TRANSFORM = rasterio.Affine(0.01, 0, 5, 0, -0.01, 4)


def create(path, values, **options):
    count, height, width = values.shape
    options = {"crs": "EPSG:32633", "transform": TRANSFORM, "interleave": "band", **options}
    file = rasterio.open(path, "w", count=count, height=height, width=width, dtype=values.dtype, **options)
    file.write(values)
    return file


def levels(path):
    with rasterio.open(path) as file:
        found = [file.read(masked=True)]
        count = len(file.overviews(1))
    for level in range(count):
        with rasterio.open(path, overview_level=level) as file:
            found.append(file.read(masked=True))
    return found


def halved_by_gdal(values, nodata, resampling):
    with create("halved.tif", values.data, nodata=nodata) as file:
        file.build_overviews([2], rasterio.enums.Resampling[resampling])
    return levels("halved.tif")[1]


@pytest.mark.parametrize(
    ("crs", "dtype", "keys"),
    [
        ("EPSG:32633", "float32", {}),
        ("EPSG:32633", "float32", {"pyramid": 4, "compressor": "zstd"}),
        ("EPSG:32633", "int16", {"pyramid": 3, "compressor": "gzip"}),
        (ROTATED_POLE, "float32", {"pyramid": 3}),
    ],
)
def test_directories_come_first_and_the_full_image_last(client, rng, monkeypatch, crs, dtype, keys):
    monkeypatch.setattr("haloconv.outputs.layout._GOOD_CHUNK", 1)
    if dtype == "int16":
        monkeypatch.setattr("haloconv.outputs.formats.cloud_optimised._MOST_CLASSIC_BYTES", 0)
    nodata = -9999 if dtype == "int16" else np.nan
    values = rng.uniform(-900, 900, (2, 600, 530)).astype(dtype)
    values[:, :257] = values[1, 300:411, 99:170] = nodata
    with create("in.tif", values, crs=crs, nodata=nodata) as file:
        file.descriptions = "red", "nir"
    write(client, [], "in.tif", "out.tif", attributes={"units": "K"}, dtype=dtype, **keys)
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as file:
        np.testing.assert_array_equal(file.read(), values)
        assert (file.crs, file.transform) == (source.crs, TRANSFORM)
        assert (file.descriptions, file.units) == (("red", "nir"), ("K", "K"))
        np.testing.assert_equal(file.nodata, nodata)
    for finer, level in itertools.pairwise(levels("out.tif")):
        expected = halved_by_gdal(finer, nodata, "average")
        assert np.array_equal(level.mask, expected.mask)
        # GDAL rounds halves away from zero.
        assert np.abs(level - expected).max() <= (1 if dtype == "int16" else 1e-4)
    with tifffile.TiffFile("out.tif") as file:
        assert file.is_bigtiff == (dtype == "int16")
        pages = list(file.pages)
    assert len(pages) == keys.get("pyramid", 1)
    assert all(page.is_tiled for page in pages)
    assert {page.predictor for page in pages} == {{"zstd": 3, "gzip": 2}.get(keys.get("compressor"), 1)}
    starts = [page.offset for page in pages] + [offset for page in reversed(pages) for offset in page.dataoffsets]
    assert starts == sorted(starts)
    assert starts[0] < 300


def test_the_overviews_of_a_palette_have_only_its_classes(client, rng):
    with create("in.tif", rng.choice(np.array([1, 9], "u1"), (1, 45, 30)), photometric="palette") as file:
        file.write_colormap(1, {1: (255, 0, 0), 9: (0, 0, 255)})
    write(client, [], {"path": "in.tif", "palette": "indices"}, "out.tif", dtype="uint8", pyramid=2)
    full, half = levels("out.tif")
    assert np.array_equal(half, full[:, ((np.arange(23) + 0.5) * 45 / 23).astype(int), 1::2])
    with rasterio.open("out.tif", overview_level=0) as file:
        assert file.colormap(1)[9] == (0, 0, 255, 255)


def test_overviews_that_are_one_pixel_high_are_read_back(client, rng):
    create("in.tif", rng.random((2, 2, 21), "f4")).close()
    write(client, [], "in.tif", "out.tif", pyramid=6, compressor="gzip")
    assert [level.shape[-1] for level in levels("out.tif")] == [21, 11, 6, 3, 2, 1]
