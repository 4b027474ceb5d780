"""What a FITS header means."""

import bz2
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.nddata import CCDData, StdDevUncertainty
from astropy.wcs import WCS
from astropy.wcs.utils import proj_plane_pixel_scales

import haloconv as hc
from haloconv.stores import inflating
from tests.helpers import IDENTITY, plan, read, run, write
from tests.inputs.reading import assert_filters, assert_holds, axes, meant, opened

pytestmark = pytest.mark.usefixtures("folder")
SKY = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN"}
BLUR = [{"gaussian": {"sigma": 1}}]


def saved(cards, shape=(9, 9)):
    fits.writeto("in.fits", np.ones(shape, np.float32), fits.Header(cards), overwrite=True)
    return "in.fits"


def test_a_header_as_astropy_writes_it(client):
    system = WCS(fits.Header({**SKY, "CD1_1": -1 / 3600, "CD2_2": 1 / 3600}))
    point = np.zeros((41, 41), np.float32)
    point[20, 20] = 1
    fits.writeto("in.fits", point, system.to_header())
    assert fits.getval("in.fits", "CDELT1") == 1
    run(client, [{"gaussian": {"sigma": "2arcsec"}}], "in.fits")
    assert read("out.zarr").max() == pytest.approx(0.0398, abs=1e-4)
    assert plan([{"gaussian": {"sigma": "2arcsec"}}], "out.zarr", {"path": "again.zarr"})["halo"] == [8, 8]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "cards",
    [
        {**SKY, "PC1_1": -3e-4, "PC1_2": 8e-4, "PC2_1": 4e-4, "PC2_2": 6e-4},
        {**SKY, "CDELT1": -2e-4, "CDELT2": 5e-4, "PC1_1": 0.6, "PC1_2": -0.8, "PC2_1": 0.8, "PC2_2": 0.6},
        {**SKY, "CDELT1": -2e-4, "CDELT2": 5e-4, "CROTA2": 30.0},
        {**SKY, "CD1_2": 2e-4, "CD2_1": 5e-4, "CDELT1": 1.0, "CDELT2": 1.0},
        {**SKY, "CDELT1": 1e-4, "CDELT2": 1e-4, "PC001001": 2.0, "PC002002": 3.0},
        {**SKY, "CUNIT1": "arcsec", "CUNIT2": "arcmin", "PC1_1": 0.6, "PC1_2": -0.8, "PC2_1": 0.8, "PC2_2": 0.6},
        {"CTYPE1": "ELON-CAR", "CTYPE2": "ELAT-CAR", "CDELT1": 0.1, "CDELT2": 0.2},
    ],
)
def test_pixel_sizes_are_astropy_s(cards):
    found = opened(saved(cards)).images[0].axes[::-1]
    degree = type(found[0].spacing)(1, "deg")
    expected = proj_plane_pixel_scales(WCS(fits.getheader("in.fits")))
    np.testing.assert_allclose([axis.spacing.in_units_of(degree) for axis in found], expected, rtol=1e-9)


def test_a_header_without_a_scale_gives_no_pixel_size():
    assert axes(saved(SKY)) == ["y space", "x space"]


def test_a_cube_with_a_matrix_for_the_sky_alone():
    cards = {**SKY, "CD1_1": 0.1, "CD2_2": 0.2, "CTYPE3": "FREQ", "CDELT3": 5e5}
    assert axes(saved(cards, (3, 9, 9))) == ["freq channel 500000 Hz", "y space 0.2 deg", "x space 0.1 deg"]


@pytest.mark.parametrize("kind", ["WAVN", "LAMBDA", "ZOPT-LOG", "TAI", "COMPLEX"])
def test_axes_that_are_not_space(kind):
    assert plan(BLUR, saved({"CTYPE3": kind}, (5, 9, 9)))["halo"] == [0, 4, 4]


def test_an_unknown_axis_beside_the_sky_is_kept_apart_with_a_warning():
    planned = plan(BLUR, saved({**SKY, "CTYPE3": "LINEAR"}, (5, 9, 9)))
    assert planned["halo"] == [0, 4, 4]
    assert "axes: [z, y, x]" in " ".join(planned["warnings"])
    assert plan(BLUR, saved({}, (5, 9, 9)))["halo"] == [4, 4, 4]


def test_two_hdus_of_one_name(rng):
    values = rng.random((2, 4, 5))
    hdus = [fits.ImageHDU(plane, name="SCI", ver=i) for i, plane in enumerate(values, 1)]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto("in.fits")
    with pytest.raises(hc.JobError, match=r'2 HDUs named "sci".*\n  hdu: 1 .*\n  hdu: 2 '):
        plan(IDENTITY, {"path": "in.fits", "hdu": "sci"})
    assert_holds({"path": "in.fits", "hdu": "sci, 2"}, values[1])


def test_a_gzipped_file_is_inflated_about_once(monkeypatch, rng):
    values = np.repeat(rng.random((8, 512, 1), np.float32), 512, axis=2)
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(values)]).writeto("in.fits.gz")
    inflated = []
    read_piece = inflating._Cursor.read

    def counted(cursor, most):
        inflated.append(len(content := read_piece(cursor, most)))
        return content

    monkeypatch.setattr(inflating._Cursor, "read", counted)
    assert_holds("in.fits.gz", values)
    assert values.nbytes <= sum(inflated) < 1.5 * values.nbytes


def test_a_real_cube(data):
    found = opened(str(data / "astro/example_cube.fits")).images[0].axes
    assert [axis.kind for axis in found] == ["channel", "channel", "space", "space"]


@pytest.mark.parametrize("dtype", ["float32", "uint16", "int32"])
def test_a_mask_extension_makes_holes_as_in_ccddata(client, rng, dtype):
    values, mask = rng.uniform(0, 60000, (8, 9)).astype(dtype), rng.random((8, 9)) < 0.2
    CCDData(values, StdDevUncertainty(np.ones((8, 9))), mask, unit="adu").write("in.fits")
    expected = np.where(CCDData.read("in.fits").mask, np.nan, values)
    np.testing.assert_array_equal(fits.getdata(write(client, [], "in.fits", "out.fits")), expected)
    np.testing.assert_array_equal(meant({"path": "in.fits", "nodata": "none"}), values)


def test_a_mask_of_flags_makes_no_holes(rng):
    values = rng.random((8, 9))
    fits.HDUList([fits.PrimaryHDU(values), fits.ImageHDU(np.full((8, 9), 32, np.int32), name="MASK")]).writeto(
        "in.fits"
    )
    assert_holds({"path": "in.fits", "hdu": 0}, values)


def test_bzip2(client, rng):
    values = rng.random((40, 50), np.float32)
    fits.writeto("in.fits.bz2", values)
    assert_filters(client, "in.fits.bz2", values)
    packed = Path("in.fits.bz2").read_bytes()
    Path("cut.fits.bz2").write_bytes(packed[: len(packed) // 2])
    with pytest.raises(hc.JobError, match="damaged or cut short"):
        plan(BLUR, "cut.fits.bz2")
    cards = fits.PrimaryHDU(values).header
    cards["NAXIS2"] = 10**9
    Path("huge.fits.bz2").write_bytes(bz2.compress(cards.tostring().encode()))
    with pytest.raises(hc.JobError, match="over the limit.*bunzip2"):
        plan(BLUR, "huge.fits.bz2")


@pytest.mark.parametrize("name", ["in.fits", "in.fits.gz"])
def test_other_extensions_are_kept_or_named(client, rng, name):
    science, errors = rng.random((2, 8, 9), np.float32)
    flags = rng.integers(0, 2**32, (8, 9), np.uint32)
    catalogue = fits.BinTableHDU.from_columns([fits.Column("flux", "E", array=[1, 2])], name="CAT")
    images = [
        fits.ImageHDU(science, name="SCI"),
        fits.ImageHDU(errors, name="ERR"),
        fits.CompImageHDU(flags, name="DQ"),
    ]
    fits.HDUList([fits.PrimaryHDU(), *images, catalogue]).writeto(name)
    source = {"path": name, "hdu": "SCI"}

    def dropped(*arguments):
        return " ".join(plan(*arguments)["warnings"])

    with fits.open(write(client, BLUR, source, "out.fits")) as hdus:
        hdus.verify("exception")
        assert [hdu.name for hdu in hdus[1:]] == ["DQ", "CAT"]
        np.testing.assert_array_equal(hdus["DQ"].data, flags, strict=True)
        assert hdus["CAT"].data["flux"].tolist() == [1, 2]
    assert "FITS extensions (ERR)" in dropped(BLUR, source, {"path": "other.fits"})
    assert "FITS extensions (ERR, DQ, CAT)" in dropped(BLUR, source)
    assert "FITS extensions (ERR, DQ, CAT)" in dropped([], source | {"select": {"x": "2:5"}}, {"path": "other.fits"})
    np.testing.assert_array_equal(fits.getdata(write(client, [], source, "copy.fits"), "ERR"), errors)
    assert_holds("copy.fits", science)


@pytest.mark.parametrize(
    ("cards", "width", "convention"),
    [
        ({"CTYPE3": "FREQ", "CDELT3": -2e4, "RESTFRQ": 1.42e9}, 20 * u.km / u.s, u.doppler_radio(1.42 * u.GHz)),
        ({"CTYPE3": "FREQ-LSR", "CDELT3": 2e4, "RESTFREQ": 1.42e9}, 20 * u.km / u.s, u.doppler_radio(1.42 * u.GHz)),
        ({"CTYPE3": "VRAD", "CDELT3": 4e3, "RESTFRQ": 1.42e9}, 0.1 * u.MHz, u.doppler_radio(1.42 * u.GHz)),
        ({"CTYPE3": "WAVE", "CDELT3": 1e-11, "RESTWAV": 6.563e-7}, 20 * u.km / u.s, u.doppler_optical(656.3 * u.nm)),
    ],
)
def test_a_width_converts_by_the_rest_frequency(client, cards, width, convention):
    line = np.zeros((61, 2, 2))
    line[30] = 1
    fits.writeto("in.fits", line, fits.Header(cards))
    name = cards["CTYPE3"][:4].lower()
    unit = {"freq": u.Hz, "vrad": u.m / u.s, "wave": u.m}[name]
    rest = (0 * u.m / u.s).to(width.unit, convention)
    channels = np.ptp(u.Quantity([rest, rest + width]).to_value(unit, convention)) / abs(cards["CDELT3"])
    for size in (width, f"{width.value}{width.unit}".replace(" ", "")):
        run(client, [{"gaussian": {"fwhm": {name: size}, "truncate": 8}}], "in.fits", {"overwrite": True})
        variance = read("out.zarr")[:, 0, 0] @ (np.arange(61) - 30) ** 2
        assert np.sqrt(8 * np.log(2) * variance) == pytest.approx(channels, rel=1e-5)


def test_a_velocity_needs_a_rest_frequency():
    with pytest.raises(hc.JobError, match="does not convert to the Hz"):
        plan([{"gaussian": {"fwhm": {"freq": "20km/s"}}}], saved({"CTYPE3": "FREQ", "CDELT3": 2e4}, (9, 2, 2)))


@pytest.mark.parametrize(
    ("pixel", "unit", "sigma"),
    [(500, "km", "1Mm"), (0.5, "Mm", "1000km"), (0.5, "MM", "1mm"), (0.5, "mHz", "0.001Hz"), (0.5, "MHZ", "1000khz")],
)
def test_mega_is_not_milli(pixel, unit, sigma):
    source = saved({"CDELT1": pixel, "CDELT2": pixel, "CUNIT1": unit, "CUNIT2": unit}, (20, 20))
    assert plan([{"gaussian": {"sigma": sigma}}], source)["halo"] == [8, 8]


@pytest.mark.parametrize("cards", [{"CDELT1": -0.5}, {"CDELT1": 0.5}, {"CD1_1": -0.5}, {"CDELT1": 0.5, "PC1_1": -1.0}])
def test_a_physical_derivative_points_toward_rising_coordinates(client, cards):
    header = fits.Header(cards | {"CUNIT1": "m"})
    coordinates = WCS(header, naxis=1).wcs_pix2world(np.arange(21)[:, None], 0)[:, 0]
    fits.writeto("in.fits", 3 * coordinates, header)
    run(client, [{"gaussian": {"sigma": 1, "order": 1, "derivatives": "physical"}}], "in.fits")
    assert read("out.zarr")[10] == pytest.approx(3, rel=1e-3)
