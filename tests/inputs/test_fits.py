"""What a FITS header means."""

import re

import numpy as np
import pytest
from astropy.io import fits
from astropy.nddata import CCDData
from astropy.wcs import WCS
from astropy.wcs.utils import proj_plane_pixel_scales

import haloconv as hc
from haloconv.stores import inflating
from tests.helpers import IDENTITY, job, plan, read, run
from tests.inputs.reading import assert_holds, axes, notes, opened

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


def test_the_advice_for_a_mask_extension_works(client, rng):
    values, mask = rng.random((8, 9)), rng.random((8, 9)) < 0.1
    CCDData(values, mask=mask, unit="adu").write("in.fits")
    source = {"path": "in.fits", "hdu": 0}
    step = re.search(r'compute: "(.*)"', notes(source))[1]
    hc.run(job([{"compute": step}], source) | {"extra_inputs": {"mask": {"path": "in.fits", "hdu": "mask"}}}, client)
    np.testing.assert_array_equal(read("out.zarr"), np.where(mask, np.nan, values))
