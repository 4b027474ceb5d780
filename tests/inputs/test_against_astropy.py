"""FITS files in each form that astropy writes, against its own reading. Then the same for our outputs."""

import itertools

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from astropy.wcs.utils import proj_plane_pixel_scales

import haloconv as hc
from haloconv.axes.units import Quantity
from haloconv.inputs.formats.fits_tiles import TiledFits
from haloconv.inputs.selection.positions import positions_along
from haloconv_workers.core.region import Region
from tests.helpers import run
from tests.inputs.reading import meant, opened

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore")]

SHAPE = (3, 21, 34)
INTEGERS = ["uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES = [*INTEGERS, "float32", "float64"]
CODECS = ["RICE_1", "GZIP_1", "GZIP_2", "HCOMPRESS_1", "PLIO_1", "NOCOMPRESS"]


def drawn(rng, dtype):
    """Values over the dtype's whole range. Floats have holes."""
    if dtype in INTEGERS:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, SHAPE, dtype, endpoint=True)
    return np.where(rng.random(SHAPE) < 0.1, np.nan, rng.normal(100, 20, SHAPE)).astype(dtype)


def assert_reads_as_astropy(path, rtol=0.0):
    expected = fits.getdata(path)
    np.testing.assert_allclose(meant(path).astype(float), expected.astype(float), rtol, 100 * rtol)


def assert_tiles_read_as_astropy(codec):
    """Rice and gzip are decoded without astropy, and the other codecs are left to it."""
    assert_reads_as_astropy("in.fits")
    assert isinstance(opened("in.fits").images[0].array, TiledFits) == codec.startswith(("RICE", "GZIP"))


@pytest.mark.parametrize("name", ["in.fits", "in.fits.gz", "in.fits.bz2"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(rng, dtype, name):
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(drawn(rng, dtype))]).writeto(name)
    assert_reads_as_astropy(name)


@pytest.mark.parametrize("hdu_type", [fits.ImageHDU, fits.CompImageHDU])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
@pytest.mark.parametrize(
    "cards", [{"BLANK": 7}, {"BSCALE": 0.25, "BZERO": -3.5}, {"BSCALE": -1e-3, "BZERO": 20, "BLANK": 7}]
)
def test_packing_and_blanks(rng, hdu_type, dtype, cards):
    stored = rng.integers(0, 100, SHAPE).astype(dtype)
    fits.HDUList([fits.PrimaryHDU(), hdu_type(stored)]).writeto("in.fits")
    with fits.open("in.fits", "update", disable_image_compression=True) as hdus:
        hdus[1].header.update(cards)
    assert np.isnan(fits.getdata("in.fits")).any() == ("BLANK" in cards)
    assert_reads_as_astropy("in.fits", 1e-6)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "uint32", "int64"])
def test_tiles_of_integers(rng, codec, dtype):
    if dtype == "int64" and not codec.startswith(("GZIP", "NO")):
        dtype = "int32"
    is_limited = codec in ("PLIO_1", "HCOMPRESS_1")
    if codec == "PLIO_1" and dtype in ("int8", "uint16", "uint32"):
        dtype = "int16"
    values = rng.integers(0, 100, SHAPE).astype(dtype) if is_limited else drawn(rng, dtype)
    tile = (1, *rng.integers(8, 20, 2).tolist()) if codec != "HCOMPRESS_1" else (1, 16, 17)
    fits.CompImageHDU(values, compression_type=codec, tile_shape=tile).writeto("in.fits")
    assert_tiles_read_as_astropy(codec)


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        *itertools.product(["RICE_1", "GZIP_2", "HCOMPRESS_1"], [{"quantize_method": m} for m in (-1, 1, 2)]),
        *itertools.product(["GZIP_1", "GZIP_2", "NOCOMPRESS"], [{"quantize_level": 0}]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tiles_of_floats(rng, codec, options, dtype):
    values = drawn(rng, dtype)
    # A constant tile can't be quantised, and is stored in another column.
    values[0] = 5
    values[1, ::3, ::4] = 0
    if codec == "HCOMPRESS_1":
        values = np.nan_to_num(values, nan=100)
    fits.CompImageHDU(values, compression_type=codec, tile_shape=(1, 16, 17), dither_seed=9, **options).writeto(
        "in.fits"
    )
    assert_tiles_read_as_astropy(codec)


@pytest.mark.parametrize("tile", [(1, 1, 150), (2, 140, 150), (1, 33, 40)])
def test_any_part_of_dithered_tiles(rng, tile):
    """Large tiles use up the random numbers several times, and the seed passes its greatest value."""
    values = rng.normal(100, 20, (3, 140, 150)).astype("f4")
    fits.CompImageHDU(values, tile_shape=tile, quantize_method=1, dither_seed=9999).writeto("in.fits")
    region = Region((1, 30, 45), (3, 139, 150))
    opened("in.fits").images[0].array.filler()(region, part := np.empty(region.shape, "f4"))
    np.testing.assert_array_equal(part, fits.getdata("in.fits")[region.slices()])


@pytest.mark.parametrize("codec", ["RICE_1", "GZIP_1"])
@pytest.mark.parametrize("entry", [(5, 0), (0, 0), (2**31, 0), (40, 2**31)])
def test_a_damaged_tile_is_an_error(rng, codec, entry):
    fits.CompImageHDU(drawn(rng, "int16"), compression_type=codec).writeto("in.fits")
    with open("in.fits", "r+b") as file:
        file.seek(opened("in.fits").images[0].array.table.start + 8 * 7)
        file.write(np.array(entry, ">u4").tobytes())
    with pytest.raises(hc.RunError, match=r"in\.fits"):
        meant("in.fits")


@pytest.mark.parametrize("dtype", ["int16", "int32"])
def test_blanks_in_tiles_as_fpack_states_them(rng, dtype):
    fits.CompImageHDU(rng.integers(0, 20, SHAPE).astype(dtype)).writeto("in.fits")
    with fits.open("in.fits", "update", disable_image_compression=True) as hdus:
        hdus[1].header["ZBLANK"] = 7
    assert np.isnan(fits.getdata("in.fits")).any()
    assert_reads_as_astropy("in.fits")


SKY = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 83.6, "CRVAL2": 62.0, "CRPIX1": 9.5, "CRPIX2": -4.0}
STEPS = {"CDELT1": -2e-3, "CDELT2": 5e-3}
TURNED = {"PC1_1": 0.6, "PC1_2": -0.8, "PC2_1": 0.8, "PC2_2": 0.6}
MATRIX = {"CD1_1": -3e-3, "CD1_2": 8e-4, "CD2_1": 4e-4, "CD2_2": 6e-3, "CD3_3": 1.0}
SIP = {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "A_ORDER": 2, "B_ORDER": 2, "A_2_0": 1e-3, "B_1_1": -2e-3}
TPV = {"CTYPE1": "RA---TPV", "CTYPE2": "DEC--TPV", "PV1_1": 1.0, "PV2_1": 1.0, "PV1_4": 0.05, "PV2_5": -0.03}
FREQUENCY = {"CTYPE3": "FREQ", "CRVAL3": 1.4, "CDELT3": -1e-3, "CRPIX3": 2.0, "CUNIT3": "GHz"}
SYSTEMS = {
    "CDELT": SKY | STEPS | FREQUENCY,
    "PC": SKY | STEPS | TURNED | FREQUENCY | {"PC3_3": 2.5},
    "CD": SKY | MATRIX | {"CTYPE3": "VRAD", "CD3_3": 500.0, "CRVAL3": -2e4},
    "CROTA": SKY | STEPS | {"CROTA2": 30.0, "CTYPE3": "STOKES", "CDELT3": 1.0, "CRVAL3": 1.0, "CRPIX3": 1.0},
    "SIP": SKY | MATRIX | SIP,
    "TPV": SKY | MATRIX | TPV,
    "galactic": SKY | STEPS | {"CTYPE1": "GLON-CAR", "CTYPE2": "GLAT-CAR", "CRVAL2": 0.0} | FREQUENCY,
    "solar": SKY | STEPS | {"CTYPE1": "HPLN-TAN", "CTYPE2": "HPLT-TAN", "CUNIT1": "arcsec", "CUNIT2": "arcsec"},
    "swapped": SKY | STEPS | {"CTYPE1": "DEC--SIN", "CTYPE2": "RA---SIN"} | FREQUENCY,
    "logarithmic": SKY | STEPS | {"CTYPE3": "WAVE-LOG", "CRVAL3": 5e3, "CDELT3": 40.0, "CUNIT3": "Angstrom"},
    "optical": SKY | STEPS | {"CTYPE3": "VOPT-F2W", "CRVAL3": 9e6, "CDELT3": 2e5, "RESTWAV": 0.21},
    "AIPS": SKY | STEPS | {"CTYPE1": "RA---NCP", "CTYPE2": "DEC--NCP", "CTYPE3": "FELO-HEL", "CDELT3": 5e3}
    | {"CRVAL3": 1e6, "RESTFREQ": 1.42e9, "VELREF": 2},
    "AIPS units": SKY | STEPS | {"CUNIT1": "DEGREE", "CUNIT2": "DEGREE"} | FREQUENCY | {"CUNIT3": "GHZ"},
    "alternate": SKY | STEPS | FREQUENCY | {"CTYPE1A": "X", "CDELT1A": 15.0, "CRPIX1A": 3.0, "CTYPE2A": "Y"},
}  # fmt: skip


def system_of(path, key=" "):
    """astropy's WCS, for the axes that the header describes."""
    header = fits.getheader(path)
    return WCS(header, key=key, naxis=None if f"CTYPE3{key.strip()}" in header else 2)


def world(path, *indices, key=" "):
    """astropy's world coordinates for every combination of indices, which are in NumPy's order."""
    pixels = np.stack([grid.ravel() for grid in np.meshgrid(*indices, indexing="ij")[::-1]], 1)
    system = system_of(path, key)
    return system.all_pix2world(pixels[:, : system.naxis], 0)


@pytest.mark.parametrize("name", SYSTEMS)
def test_coordinates(name):
    fits.writeto("in.fits", np.ones(SHAPE, np.float32), fits.Header(SYSTEMS[name]))
    image = opened("in.fits").images[0]
    sizes = [axis.spacing.in_units_of(Quantity(1, "deg")) for axis in image.axes[:0:-1]]
    np.testing.assert_allclose(sizes, proj_plane_pixel_scales(system_of("in.fits").celestial), rtol=1e-9)
    if "CTYPE3" in SYSTEMS[name]:
        np.testing.assert_allclose(positions_along(image, 0).values, world("in.fits", range(3), [0], [0])[:, 2], 1e-12)


@pytest.mark.parametrize("name", SYSTEMS)
def test_a_selected_pixel_keeps_its_place_in_the_world(client, rng, name):
    values = drawn(rng, "float32")
    fits.writeto("in.fits", values, fits.Header(SYSTEMS[name]))
    chosen = range(1, 3), range(rng.integers(1, 5), 21, 2), range(rng.integers(1, 9), 34, 3)
    select = {str(axis): f"{r.start}:{r.stop}:{r.step}" for axis, r in enumerate(chosen)}
    run(client, [], {"path": "in.fits", "select": select}, {"path": "out.fits"})
    result = fits.getdata("out.fits")
    np.testing.assert_array_equal(result, values[np.ix_(*chosen)])
    for key in " A" if name == "alternate" else " ":
        found = world("out.fits", *map(range, result.shape), key=key)
        np.testing.assert_allclose(found, world("in.fits", *chosen, key=key), 1e-11, 1e-11)


@pytest.mark.parametrize("dtype", DTYPES)
def test_astropy_reads_our_values(client, rng, dtype):
    values = drawn(rng, dtype)
    np.save("in.npy", values)
    run(client, [], "in.npy", {"path": "out.fits"})
    with fits.open("out.fits") as hdus:
        hdus.verify("exception")
        assert hdus[0].data.dtype.name == dtype
        np.testing.assert_array_equal(hdus[0].data, values)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32"])
def test_astropy_reads_our_holes(client, rng, dtype):
    values = np.where(rng.random(SHAPE) < 0.1, np.nan, rng.integers(1, 100, SHAPE)).astype(np.float32)
    fits.writeto("in.fits", values)
    run(client, [], "in.fits", {"path": "out.fits", "dtype": dtype, "nodata": 120})
    # astropy applies BLANK only where it gives floats.
    np.testing.assert_array_equal(fits.getdata("out.fits", uint=False), values)
