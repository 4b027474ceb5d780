"""GeoTIFFs in every layout, codec, mask and packing that GDAL writes are read as GDAL reads them."""

import itertools

import numpy as np
import pytest
import rasterio
import tifffile

from tests.inputs.reading import meant, opened
from tests.inputs.test_tiff import TRANSFORM, geotiff

pytestmark = pytest.mark.usefixtures("folder")
TILES = {"tiled": True, "blockxsize": 16, "blockysize": 32}
LAYOUTS = [{"blockysize": 3}, TILES, {**TILES, "bigtiff": "yes", "endianness": "big"}]
BANDS = [(1, "band"), (3, "band"), (3, "pixel")]
CODECS = ["none", "deflate", "lzw", "packbits", "lzma", "zstd", "lerc", "lerc_deflate", "lerc_zstd"]
DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "uint64", "float32", "float64"]


def random_bands(rng, count, dtype, high=100):
    return (rng.random((count, 37, 21)) * high).astype(dtype)


def as_gdal_reads_it(path, **options):
    """Bands come first. An alpha band has the holes that it gives the others, and nodata counts beside a mask."""
    with rasterio.open(path) as full:
        scales, offsets = np.reshape([full.scales, full.offsets], (2, -1, 1, 1))
    with rasterio.open(path, **options) as source:
        values = source.read().astype(np.result_type(source.dtypes[0], float))
        is_hole = (source.read_masks() == 0) | (values == source.nodata)
        if "alpha" in [flag.name for flag in source.mask_flag_enums[0]]:
            is_hole[-1] = is_hole[0]
        values[is_hole] = np.nan
        return values * scales + offsets


def assert_read_as_by_gdal(path, case=None, tolerance=0, level=0):
    source = {"path": path, "level": level}
    options = {"overview_level": level - 1} if level else {}
    place = opened(source).images[0].description.georeference
    values = np.moveaxis(meant(source), (place.row_axis, place.column_axis), (-2, -1))
    expected = as_gdal_reads_it(path, **options)
    np.testing.assert_allclose(values.reshape(expected.shape), expected, rtol=tolerance, err_msg=str(case))
    with rasterio.open(path, **options) as file:
        np.testing.assert_allclose(place.transform, file.transform[:6], rtol=1e-12, err_msg=str(case))
        assert rasterio.CRS.from_wkt(place.crs) == file.crs


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_in_every_layout(rng, codec):
    dtypes = itertools.cycle(name for name in DTYPES if "lerc" not in codec or "int64" not in name)
    for layout, (count, interleave) in itertools.product(LAYOUTS, BANDS):
        values = random_bands(rng, count, next(dtypes))
        predictor = rng.choice([1, 2, 3] if values.dtype.kind == "f" else [1, 2])
        options = {"predictor": predictor} if codec in ("deflate", "lzw", "zstd") else {}
        options |= {"compress": codec, "interleave": interleave, "nodata": 7, **layout}
        assert_read_as_by_gdal(geotiff(values, **options), (values.dtype, options))


@pytest.mark.parametrize(
    ("count", "photometric"),
    [*itertools.product([1, 2, 3, 4], ["minisblack"]), (3, "miniswhite"), (3, "rgb"), (4, "rgb")],
)
def test_jpeg(rng, count, photometric):
    for layout, interleave in itertools.product([{"blockysize": 16}, *LAYOUTS[1:]], ["band", "pixel"]):
        options = {"compress": "jpeg", "interleave": interleave, "photometric": photometric, **layout}
        assert_read_as_by_gdal(geotiff(random_bands(rng, count, "uint8"), **options), options)
    assert bool(opened("in.tif").images[0].corrections) == (count == 3 and photometric != "rgb")


@pytest.mark.parametrize("codec", ["deflate", "lerc", "lerc_zstd"])
@pytest.mark.parametrize("holes", ["in all bands", "in one band", "a whole tile"])
def test_nan(rng, codec, holes):
    for layout, (count, interleave) in itertools.product(LAYOUTS[:2], BANDS):
        values = random_bands(rng, count, rng.choice(["float32", "float64"]))
        where = np.s_[:32, :16] if holes == "a whole tile" else (rng.random(values.shape[1:]) < 0.1,)
        values[(0 if holes == "in one band" else slice(None), *where)] = np.nan
        options = {"compress": codec, "interleave": interleave, **layout}
        assert_read_as_by_gdal(geotiff(values, **options), options)
    assert bool(opened("in.tif").images[0].corrections) == ("lerc" in codec)


@pytest.mark.parametrize(
    ("dtype", "bits"), [("uint8", 1), ("uint8", 4), ("uint8", 7), ("uint16", 12), ("uint32", 20), ("float32", 16)]
)
def test_fewer_bits(rng, dtype, bits):
    for layout, (count, interleave) in itertools.product(LAYOUTS, BANDS):
        options = {"nbits": bits, "interleave": interleave, "photometric": "minisblack", **layout}
        assert_read_as_by_gdal(geotiff(random_bands(rng, count, dtype, 2 ** min(bits, 15)), **options), options)


@pytest.mark.parametrize("nodata", [None, 0, 5, np.nan])
def test_tiles_that_are_not_stored(rng, nodata):
    for codec, (count, interleave) in itertools.product(["none", "deflate"], BANDS):
        values = random_bands(rng, count, "float32")
        values[:, :32, :16] = nodata or 0
        options = {"sparse_ok": True, "nodata": nodata, "compress": codec, "interleave": interleave, **TILES}
        assert_read_as_by_gdal(geotiff(values, **options), options)


@pytest.mark.parametrize("codec", ["deflate", "lerc", "webp"])
@pytest.mark.parametrize("alphas", [[255], [0, 255], [0, 9, 255]])
def test_alpha(rng, codec, alphas):
    values = random_bands(rng, 4, "uint8")
    values[3] = rng.choice(alphas, values.shape[1:])
    assert_read_as_by_gdal(geotiff(values, photometric="RGB", alpha="YES", compress=codec, **TILES))


@pytest.mark.parametrize("is_internal", [True, False])
@pytest.mark.parametrize("nodata", [None, 7])
def test_masks_scales_and_overviews(rng, is_internal, nodata):
    for count, interleave in BANDS:
        values = random_bands(rng, count, "int16")
        settings = {"scales": rng.random(count).tolist(), "offsets": [3] * count}
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal):
            mask = rng.random(values.shape[1:]) > 0.2
            path = geotiff(values, mask, settings, nodata=nodata, interleave=interleave, **TILES)
            with rasterio.open(path, "r+") as file:
                file.build_overviews([2])
        for level in (0, 1):
            assert_read_as_by_gdal(path, (interleave, level), 1e-6, level)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "float32", "float64"])
def test_nodata_at_the_ends_of_a_dtype(rng, dtype):
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    for nodata in (limits.min, limits.max):
        values = random_bands(rng, 1, dtype)
        values[0, 3, 4] = nodata
        assert_read_as_by_gdal(geotiff(values, nodata=float(nodata)), nodata)


@pytest.mark.parametrize(
    "transform", [TRANSFORM, rasterio.Affine(28, -10, 5e5, -3, -9, 4e6), rasterio.Affine(-30, 0, 5e5, 0, 10, 4e6)]
)
@pytest.mark.parametrize("registration", ["Area", "Point"])
def test_transforms(rng, transform, registration):
    with rasterio.open(geotiff(random_bands(rng, 1, "uint8"), transform=transform), "r+") as file:
        file.update_tags(AREA_OR_POINT=registration)
    assert_read_as_by_gdal("in.tif")


def test_lerc_as_tifffile_writes_it(rng):
    for dtype in ("uint16", "float32"):
        values = random_bands(rng, 2, dtype)
        tifffile.imwrite("in.tif", values, compression="lerc", photometric="minisblack")
        np.testing.assert_array_equal(meant("in.tif"), values)


def test_the_bands_unit(rng):
    assert opened(geotiff(random_bands(rng, 2, "uint8"), settings={"units": ("K", "K")})).images[0].attributes == {
        "units": "K"
    }
