"""FITS channels and frames keep their beams, times and pixel sizes, and are found where astropy finds them."""

import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.io import fits
from radio_beam import Beams

import haloconv as hc
from tests.helpers import IDENTITY, run, write
from tests.inputs.test_joining import SKY, save_fits

pytestmark = pytest.mark.usefixtures("folder")
CHANNELS = {"path": "sky/*.fits", "join": "freq"}


def test_joined_channels_keep_their_own_beams(client):
    widths = np.array([4e-3, 5e-3, 4.5e-3, 6e-3])
    squared_radii = 1e-6 * np.add.outer((np.arange(41) - 20) ** 2, (np.arange(41) - 20) ** 2)
    points = 0.5 ** (4 * squared_radii / widths[:, None, None, None, None] ** 2)
    axes = {"CTYPE3": "FREQ", "CRPIX3": 1, "CDELT3": 1e6, "CTYPE4": "STOKES"}
    headers = [axes | {"CRVAL3": 1e9 + 1e6 * n, "BMAJ": width, "BMIN": width} for n, width in enumerate(widths)]
    save_fits(points.repeat(2, axis=1), headers)

    write(client, IDENTITY, CHANNELS | {"select": {"freq": "1:"}}, "cube.fits")
    with fits.open("cube.fits") as hdus:
        assert "BPA" not in hdus[0].header and hdus["BEAMS"].data["POL"].tolist() == [0, 0, 0, 1, 1, 1]
        np.testing.assert_allclose(Beams.from_fits_bintable(hdus["BEAMS"]).major.to_value("deg"), [*widths[1:]] * 2)
    run(client, [{"beam": {"major": "common"}}], CHANNELS, {"path": "common.fits"})
    with fits.open("common.fits") as hdus:
        assert len(hdus) == 1 and hdus[0].header["BMAJ"] == pytest.approx(6e-3)
        np.testing.assert_allclose(hdus[0].data, np.broadcast_to(points[3], (2, 4, 41, 41)), atol=1e-4)
    assert "BEAMS" in str(hc.plan({"input": CHANNELS, "steps": [], "output": "cube.zarr"}, client))


def test_a_light_curve_has_the_uneven_times_of_its_frames(client, rng):
    times = 60000 + np.array([0, 1, 2.2, 3.1]) / 100
    save_fits(rng.normal(size=(4, 8, 10)), [{"MJD-OBS": time} for time in times])
    source = {"path": "sky/*.fits", "join": "time", "select": {"time": "1:"}}
    hc.run({"input": source, "steps": [{"reduce": {"statistic": "mean"}}], "output": "curve.csv"}, client)
    np.testing.assert_allclose(pd.read_csv("curve.csv").mjd, times[1:], rtol=1e-14)


@pytest.mark.parametrize(
    ("cards", "convention"),
    [
        ({"CTYPE3": "FREQ", "CUNIT3": "GHz", "RESTFRQ": 230e9}, units.doppler_radio(230 * units.GHz)),
        ({"CTYPE3": "WAVE", "CUNIT3": "um", "RESTWAV": 230e-6}, units.doppler_optical(230 * units.um)),
    ],
)
@pytest.mark.parametrize(("text", "low", "high"), [("-3..7km/s", -3, 7), ("2km/s..", 2, np.inf)])
def test_channels_are_selected_by_velocity(client, cards, convention, text, low, high):
    header = fits.Header(SKY | cards | {"CRVAL3": 229.99, "CRPIX3": 1, "CDELT3": 1e-3})
    fits.writeto("cube.fits", np.arange(20.0)[:, None, None] * np.ones((4, 4)), header)
    source = {"path": "cube.fits", "select": {cards["CTYPE3"].lower(): text}}
    write(client, IDENTITY, source, "line.fits")
    speeds = units.Quantity(229.99 + 1e-3 * np.arange(20), cards["CUNIT3"]).to_value("km/s", convention)
    np.testing.assert_array_equal(fits.getdata("line.fits")[:, 0, 0], np.flatnonzero((speeds > low) & (speeds < high)))


@pytest.mark.parametrize(("factor", "side"), [([2, 2], 0.2), ([2, 3], None)])
def test_the_stated_size_of_a_pixel_follows_the_grid(client, rng, factor, side):
    brightness = rng.random((12, 12))
    image = fits.ImageHDU(brightness, fits.Header(SKY | {"BUNIT": "MJy/sr", "PIXAR_SR": 2e-13}))
    fits.HDUList([fits.PrimaryHDU(header=fits.Header({"PIXSCALE": 0.1, "SECPIX1": 0.1})), image]).writeto("in.fits")
    run(client, [{"bin": {"factor": factor}}], {"path": "in.fits"}, {"path": "out.fits"})
    binned, header = fits.getdata("out.fits", header=True)
    np.testing.assert_allclose(binned.sum() * header["PIXAR_SR"], brightness.sum() * 2e-13, rtol=1e-6)
    assert header.get("PIXSCALE") == side and header["SECPIX1"] == pytest.approx(0.1 * factor[1])


def test_a_rotated_image_is_sent_to_reproject():
    fits.writeto("in.fits", np.zeros((20, 20)), fits.Header(SKY))
    fits.writeto("other.fits", np.zeros((30, 30)), fits.Header(SKY | {"CROTA2": 20.0}))
    steps = [{"resample": {"like": "other"}}]
    with pytest.raises(hc.JobError, match="rotated.*reproject"):
        hc.plan({"input": "in.fits", "extra_inputs": {"other": "other.fits"}, "steps": steps, "output": "out.fits"})
