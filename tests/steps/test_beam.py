"""`beam`, against radio-beam's algebra and against point sources that are drawn at both resolutions."""

import astropy.units as u
import numpy as np
import pytest
import radio_beam
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.design.design import design_job
from haloconv.inputs.conventions.beams import Beam
from haloconv.steps.band_limited import band_limited_gaussian
from haloconv.steps.common_beam import common_beam
from haloconv_workers.core.stencil import Stencil
from tests.helpers import job, plan, run, write
from tests.reference import assert_close

pytestmark = [
    pytest.mark.usefixtures("folder"),
    pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning"),
]
PIXEL = 1 / 3600


def header(beam=None, unit="Jy/beam", **more):
    cards = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CDELT1": -PIXEL, "CDELT2": PIXEL, "CRVAL2": 30.0}
    cards |= {"CTYPE3": "FREQ", "CDELT3": 1e6, "CRVAL3": 1e9, "CTYPE4": "STOKES", "BUNIT": unit}
    stated = dict(zip(("BMAJ", "BMIN", "BPA"), (beam[0] * PIXEL, beam[1] * PIXEL, beam[2]))) if beam else {}
    return fits.Header({key: value for key, value in (cards | stated | more).items() if value is not None})


def as_radio_beam(beam):
    return radio_beam.Beam(beam[0] * u.arcsec, beam[1] * u.arcsec, beam[2] * u.deg)


def point(beam):
    """A source of 1 Jy, in Jy/beam. East is to the left."""
    values = as_radio_beam(beam).as_kernel(PIXEL * u.deg, x_size=71, y_size=61).array
    return (values / values.max()).astype(np.float32)


def step(major, minor=None, angle=0, **options):
    return {"beam": {"major": f"{major}arcsec", "minor": minor and f"{minor}arcsec", "angle": f"{angle}deg", **options}}


def table(beams, polarisations=1):
    columns = [
        fits.Column(name, "E", unit, array=own)
        for name, unit, own in zip(("BMAJ", "BMIN", "BPA"), ("arcsec", "arcsec", "deg"), zip(*beams))
    ]
    rows = np.arange(len(beams))
    channels = len(beams) // polarisations
    columns += [fits.Column("CHAN", "J", array=rows % channels), fits.Column("POL", "J", array=rows // channels)]
    return fits.BinTableHDU.from_columns(columns, name="BEAMS")


@pytest.mark.parametrize("target", [(12, 9, -20), (6.05, 4.1, 30), (9, 4, 30), (6, 4, 30), (6.02, 6.02, 0)])
def test_a_point_keeps_its_flux_and_gets_the_new_beam(client, device, target):
    blanks = np.where(np.arange(71) < 2, np.nan, 0).astype(np.float32)
    fits.writeto("in.fits", point((6, 4, 30)) + blanks, header((6, 4, 30)))
    report = run(client, [step(*target)], "in.fits", {"path": "out.fits"}, device=device)
    assert not report["plan"]["warnings"]
    np.testing.assert_allclose(fits.getdata("out.fits"), point(target) + blanks, atol=3e-6)
    assert radio_beam.Beam.from_fits_header("out.fits") == as_radio_beam(target)


def test_it_is_the_convolution_with_radio_beams_kernel(client, data):
    source = data / "astro/example_cube.fits"
    write(client, [step(3, 2, 60, mode="constant", nan="propagate")], str(source), "out.fits")
    own, target = radio_beam.Beam.from_fits_header(fits.getheader(source)), as_radio_beam((3, 2, 60))
    kernel = target.deconvolve(own).as_kernel(fits.getval(source, "CDELT2") * u.deg, x_size=201, y_size=201).array
    planes = fits.getdata(source)[0].astype(float)
    expected = np.zeros(planes.shape)
    for (y, x), _ in np.ndenumerate(planes[0]):
        expected += planes[:, y, x, None, None] * kernel[100 - y : 104 - y, 100 - x : 103 - x] / kernel.sum()
    assert_close(fits.getdata("out.fits")[0].astype(np.float32), expected * (target.sr / own.sr).value, 1e-4)


@pytest.mark.parametrize(
    ("cards", "turned"),
    [
        ({"CDELT1": PIXEL}, lambda x: x[:, ::-1]),
        ({"CUNIT1": "DEGREE", "CUNIT2": "DEGREE"}, np.array),
        ({"CROTA2": 90.0}, lambda x: x.T[:, ::-1]),
        ({"CTYPE1": "DEC--SIN", "CTYPE2": "RA---SIN", "CDELT1": PIXEL, "CDELT2": -PIXEL}, lambda x: x.T),
        (
            {"CDELT1": None, "CDELT2": None, "CD1_1": -1.0, "CD2_2": 1.0, "CUNIT1": "arcsec", "CUNIT2": "arcsec"},
            np.array,
        ),
    ],
)
def test_the_angle_is_on_the_sky(client, cards, turned):
    fits.writeto("in.fits", turned(point((6, 4, 30))), header((6, 4, 30), **cards))
    write(client, [step(9, 7, 70)], "in.fits", "out.fits")
    np.testing.assert_allclose(fits.getdata("out.fits"), turned(point((9, 7, 70))), atol=3e-6)


def test_each_channel_and_polarisation_has_its_own_beam(client):
    beams = [(7, 5, 10), (6, 5, 40), (0, 0, 0), (20, 20, 0), (6.5, 4, 100), (5, 4, 0), (0, 0, 0), (20, 20, 0)]
    cube = np.stack([point(beam) if beam[0] else np.full((61, 71), np.nan, np.float32) for beam in beams])
    cube[:, :3] = np.nan
    fits.HDUList([fits.PrimaryHDU(cube.reshape(2, 4, 61, 71), header(CASAMBM=True)), table(beams, 2)]).writeto(
        "in.fits"
    )
    with pytest.raises(hc.JobError, match="beam of channel 3, 20x20 arcsec.*major: 20(.01)?arcsec would do"):
        plan([step(8)], "in.fits")
    source = {"path": "in.fits", "select": {"freq": "0:3"}}
    assert "1 channels have no beam or are over the cutoff, the first being 2" in plan([step(8)], source)["warnings"][0]
    with fits.open(write(client, [step(8)], source, "out.fits")) as hdus:
        expected = np.where(np.isnan(cube), np.nan, point((8, 8, 0))).reshape(2, 4, 61, 71)[:, :3]
        np.testing.assert_allclose(hdus[0].data, expected, atol=3e-6)
        assert (len(hdus), hdus[0].header.get("CASAMBM"), hdus[0].header["BMAJ"]) == (1, None, pytest.approx(8 * PIXEL))

    # Without the step, the table follows the selection.
    source = {"path": "in.fits", "select": {"freq": [1, 3], "stokes": 1}}
    kept = radio_beam.Beams.from_fits_bintable(fits.open(write(client, [], source, "cut.fits"), memmap=False)["BEAMS"])
    assert kept.major.to_value(u.arcsec).tolist() == [5, 20]
    assert fits.getdata("cut.fits", "BEAMS")["CHAN"].tolist() == [0, 1]


def test_kelvin_is_not_rescaled_and_aips_states_its_beam_in_the_history(client):
    cards = header(unit="K")
    cards.add_history(f"AIPS   CLEAN BMAJ=  {6 * PIXEL:.8E} BMIN=  {4 * PIXEL:.8E} BPA=  30.00")
    fits.writeto("in.fits", point((6, 4, 30)), cards)
    write(client, [step(7), {"compute": "2 * x"}, step(12)], "in.fits", "out.zarr")
    result = zarr.open_array("out.zarr")
    np.testing.assert_allclose(result[...], 2 * point((12, 12, 0)) * 24 / 144, atol=3e-6)
    assert result.attrs["fits_header"]["BMIN"] == pytest.approx(12 * PIXEL)


def test_files_with_different_beams_reach_one(client):
    for name, beam in {"a": (6, 4, 30), "b": (5, 5, 0)}.items():
        fits.writeto(f"{name}.fits", point(beam), header(beam))
    write(client, [step(8)], "?.fits", "out/{name}.fits")
    for name in "ab":
        np.testing.assert_allclose(fits.getdata(f"out/{name}.fits"), point((8, 8, 0)), atol=3e-6)


@pytest.mark.parametrize(
    ("steps", "major"),
    [
        ([{"gaussian": {"sigma": 2}}], None),
        ([{"bank": {"fine": step(8), "coarse": step(12)}}], None),
        ([{"gaussian": {"sigma": {"freq": 2}}}], 6),
        ([{"gaussian": {"sigma": {"freq": 2}}}, step(8), {"compute": "x + x - x"}], 8),
    ],
)
def test_a_header_states_no_beam_that_is_untrue(client, steps, major):
    cards = header((6, 4, 30))
    cards.add_history(f"AIPS   CLEAN BMAJ=  {6 * PIXEL:.8E} BMIN=  {4 * PIXEL:.8E} BPA=  30.00")
    fits.writeto("in.fits", np.ones((5, 9, 9)), cards)
    warnings = run(client, steps, "in.fits", {"path": "out.fits"})["plan"]["warnings"]
    assert any("states no beam" in warning for warning in warnings) == (major is None)
    assert fits.getheader("out.fits").get("BUNIT") == (major and "Jy/beam")
    if major:
        assert radio_beam.Beam.from_fits_header("out.fits").major.to_value(u.arcsec) == pytest.approx(major)
    else:
        with pytest.raises(radio_beam.beam.NoBeamException):
            radio_beam.Beam.from_fits_header("out.fits")


@pytest.mark.parametrize(
    ("unit", "options", "peak"),
    [
        *(
            (unit, {}, 1)
            for unit in ("JY/B*M/S", "Jy/beam.km/s", "Jy km / (beam s)", "mJy beam-1", "Jy per beam", "JY/BEAM_M/S")
        ),
        *((unit, {}, 0.25) for unit in ("K km/s", "K (main beam)", "MJy/sr", "Jy/bin")),
        (None, {"per_beam": True}, 1),
        (None, {"per_beam": False}, 0.25),
    ],
)
def test_only_values_per_beam_are_rescaled(client, unit, options, peak):
    fits.writeto("in.fits", point((5, 5, 0)), header((5, 5, 0), unit))
    run(client, [step(10, **options)], "in.fits")
    assert zarr.open_array("out.zarr")[30, 35] == pytest.approx(peak, rel=1e-4)


def save_model(name="model.fits"):
    """A source of 1 Jy, in Jy/pixel. It has beam cards, as WSClean's models do."""
    values = np.zeros((61, 71), np.float32)
    values[30, 35] = 1
    fits.writeto(name, values, header((6, 4, 30), "JY/PIXEL"))
    return name


@pytest.mark.parametrize("steps", [[step(9, 7, 70)], [step(5), step(9, 7, 70)]])
def test_a_model_becomes_an_image_in_jansky_per_beam(client, steps):
    write(client, steps, save_model(), "out.fits")
    np.testing.assert_allclose(fits.getdata("out.fits"), point((9, 7, 70)), atol=3e-6)
    assert fits.getval("out.fits", "BUNIT").lower() == "jy/beam"
    assert radio_beam.Beam.from_fits_header("out.fits") == as_radio_beam((9, 7, 70))


def test_values_per_pixel_keep_their_beam_if_the_job_says_so(client):
    fits.writeto("in.fits", point((5, 5, 0)), header((5, 5, 0), "Jy/pixel"))
    run(client, [step(10, per_beam=False)], "in.fits", {"path": "out.fits"})
    np.testing.assert_allclose(fits.getdata("out.fits"), point((10, 10, 0)) / 4, atol=3e-6)
    assert fits.getval("out.fits", "BUNIT") == "Jy/pixel"


@pytest.mark.parametrize("cards", [header((6, 4, 30)), header(unit="")], ids=["WSClean", "CASA"])
def test_a_model_is_restored_into_its_residual(client, rng, cards):
    residual = rng.normal(size=(61, 71)).astype(np.float32)
    fits.writeto("in.fits", residual, cards)
    steps = [step(6, 4, 30) | {"of": "model"}, {"compute": "input + x"}]
    hc.run(job(steps, "in.fits", {"path": "out.fits"}) | {"extra_inputs": {"model": save_model()}}, client)
    np.testing.assert_allclose(fits.getdata("out.fits"), residual + point((6, 4, 30)), atol=3e-6)
    assert fits.getval("out.fits", "BUNIT").lower() == "jy/beam"
    assert radio_beam.Beam.from_fits_header("out.fits") == as_radio_beam((6, 4, 30))


def save_cube(name, beams):
    cube = np.stack([point(beam) for beam in beams])
    fits.HDUList([fits.PrimaryHDU(cube, header(CASAMBM=True)), table(beams)]).writeto(name)
    return name


def test_an_extra_input_has_its_own_beams(client):
    save_cube("in.fits", [(6, 4, 30), (5, 5, 0)])
    other = {"path": save_cube("other.fits", [(8, 8, 0), (7, 4, -40), (4, 4, 0)]), "select": {"freq": "1:3"}}
    steps = [step(9) | {"name": "own"}, step(9) | {"of": "other"}, {"compute": "own + x"}]
    hc.run(job(steps, "in.fits", {"path": "out.fits"}) | {"extra_inputs": {"other": other}}, client)
    np.testing.assert_allclose(fits.getdata("out.fits"), [2 * point((9, 9, 0))] * 2, atol=1e-5)
    assert radio_beam.Beam.from_fits_header("out.fits") == as_radio_beam((9, 9, 0))


@pytest.mark.parametrize("seed", range(8))
def test_the_common_beam_is_radio_beams(seed):
    rng = np.random.default_rng(seed)
    majors = rng.uniform(6, 8, 2 + 3 * seed)
    minors, angles = majors * rng.uniform(0.4, 0.95, len(majors)), rng.uniform(-90, 90, len(majors))
    found = common_beam([Beam(*beam) for beam in zip(majors * PIXEL, minors * PIXEL, angles)])
    expected = radio_beam.Beams(majors * u.arcsec, minors * u.arcsec, angles * u.deg).common_beam()
    # radio-beam widens its ellipse by up to a thousandth.
    assert 0.996 < found.major * found.minor / (expected.major * expected.minor).to_value(u.deg**2) < 1.00001
    wider = radio_beam.Beam(1.00001 * found.major * u.deg, 1.00001 * found.minor * u.deg, found.angle * u.deg)
    assert all(wider.deconvolve(as_radio_beam(beam)).minor > 0 for beam in zip(majors, minors, angles))


def test_the_common_beam_leaves_out_channels_over_the_cutoff(client, device):
    beams = [(7, 4, 0), (12, 11, 0), (7, 4, 90), (5, 5, 0)]
    steps = [{"beam": {"major": "common", "cutoff": "10arcsec"}}]
    run(client, steps, save_cube("in.fits", beams), {"path": "out.fits"}, device=device)
    expected = np.stack([point((7, 7, 0))] * 4)
    expected[1] = np.nan
    np.testing.assert_allclose(fits.getdata("out.fits"), expected, atol=1e-4)
    assert fits.getval("out.fits", "BMIN") == pytest.approx(7 * PIXEL, rel=1e-5)
    write(client, steps, "in.fits", "verified.fits")


def test_the_common_beam_of_one_plane_is_its_own(client):
    source = {"path": save_cube("in.fits", [(7, 4, 0), (5, 4, 20)]), "select": {"freq": 1}}
    run(client, [{"beam": {"major": "common"}}], source, {"path": "out.fits"})
    np.testing.assert_allclose(fits.getdata("out.fits")[0], point((5, 4, 20)), atol=1e-6)
    assert radio_beam.Beam.from_fits_header("out.fits") == as_radio_beam((5, 4, 20))


def combining(steps, other):
    """A job on an image in Jy/beam, and on the extra input `o` with this header."""
    fits.writeto("in.fits", point((6, 4, 30)), header((6, 4, 30)))
    steps = [{"compute": entry} if isinstance(entry, str) else entry for entry in steps]
    if other is None:
        return job(steps, "in.fits")
    fits.writeto("o.fits", point((8, 8, 0)), other)
    return job(steps, "in.fits") | {"extra_inputs": {"o": "o.fits"}}


@pytest.mark.parametrize(
    ("steps", "other", "major", "unit"),
    [
        ([{"gaussian": {"sigma": 20}}, "input - x"], None, 6, "Jy/beam"),
        ([{"uniform": {"size": 41}}, "input - x", step(9)], None, 9, "Jy/beam"),
        ([{"gaussian": {"sigma": 4}}, "input - x"], None, None, None),
        ([{"gaussian": {"sigma": 20}}, "input - 50 * x"], None, None, None),
        ([{"gaussian": {"sigma": 2}}, "where(x > 0.1, input, 0)"], None, 6, "Jy/beam"),
        (["x - 0.001"], None, 6, "Jy/beam"),
        (["1000 * x"], None, 6, None),
        (["x / where(o > 0.2, o, nan)"], header((8, 8, 0), ""), 6, "Jy/beam"),
        (["x / o"], header((6, 4, 30)), 6, None),
        (["x / o"], header((8, 8, 0)), None, None),
        (["(x + o) / 2"], header((6.001, 4, 30), "JY/BEAM"), 6, "Jy/beam"),
        (["(x + o) / 2"], header((8, 8, 0)), None, None),
        (["x + o"], header((8, 8, 0), None), None, None),
        ([step(8), "x + o"], header((8, 8, 0)), 8, "Jy/beam"),
        (["x + o / 1000"], header((6, 4, 30), "mJy/beam"), 6, "Jy/beam"),
        (["o"], header((8, 8, 0), "mJy/beam"), 8, "mJy/beam"),
    ],
)
def test_arithmetic_keeps_the_beam_and_the_unit_where_they_hold(steps, other, major, unit):
    (output,) = design_job(hc.Job.load(combining(steps, other))).product.images
    cards = output.levels[0].node.attributes["fits_header"]
    assert (cards.get("BMAJ"), cards.get("BUNIT")) == (major and pytest.approx(major * PIXEL), unit)


@pytest.mark.parametrize(
    ("steps", "other", "message"),
    [
        (["(x + o) / 2", step(12)], header((8, 8, 0)), "mixed images whose beams differ"),
        (["x + o"], header(unit="Jy/pixel"), "in Jy/beam and values in Jy/pixel.*step beam"),
        ([step(6, 4, 30) | {"of": "o"}, "input + x"], header(unit="mJy/pixel"), "term in mJy/beam by 0.001"),
    ],
)
def test_sums_that_mix_units_or_beams_are_refused(steps, other, message):
    with pytest.raises(hc.JobError, match=message):
        hc.plan(combining(steps, other))


def test_a_filter_along_frequency_needs_one_beam(client):
    along = {"uniform": {"size": {"freq": 3}}}
    save_cube("in.fits", [(7, 4, 0), (5, 4, 0), (6, 6, 0), (5, 5, 0)])
    for steps in ([along], [along, step(8)]):
        with pytest.raises(hc.JobError, match="along freq would mix channels 0 and 1.*major: common"):
            plan(steps, "in.fits")
    for selection, count in (("1:3", 2), (2, 1)):
        write(client, [step(8), along], {"path": "in.fits", "select": {"freq": selection}}, f"{count}.fits")
        np.testing.assert_allclose(fits.getdata(f"{count}.fits"), [point((8, 8, 0))] * count, atol=3e-6)
    with pytest.raises(hc.JobError, match="beam of channel 0, 7x4.*A later filter reads that channel"):
        plan([step(6.5), along], {"path": "in.fits", "select": {"freq": "1:3"}})
    write(client, [step(8), along], "in.fits", "out.fits")
    np.testing.assert_allclose(fits.getdata("out.fits"), [point((8, 8, 0))] * 4, atol=3e-6)
    drifting = save_cube("drifting.fits", [(6 + channel / 200, 5, 0) for channel in range(20)])
    assert plan([along], drifting)["halo"] == [1, 0, 0]


@pytest.mark.parametrize(
    ("cards", "steps", "message"),
    [
        ({}, [step(5)], "its beam, 6x4 arcsec at 30 deg, doesn't fit within 5x5"),
        ({"BMAJ": None}, [step(8)], "states no beam. Add BMAJ"),
        ({"BUNIT": None}, [step(8)], "no BUNIT.*per_beam: true"),
        ({"BUNIT": "Jy/pixel"}, [{"beam": {"major": "common"}}], "it is a model"),
        ({}, [step(8, cutoff="5arcsec")], "over the cutoff"),
        ({"BMAJ": 0.0}, [step(8)], "its beam has no size"),
        ({"CASAMBM": True}, [step(8)], "not their table"),
        ({"CTYPE1": "X"}, [step(8)], "two celestial axes"),
        ({}, [{"gaussian": {"sigma": 1}}, step(8)], "an earlier step has changed the resolution"),
        ({}, [step(8, 9)], "minor is larger than major"),
        ({}, [{"beam": {"major": 8}}], "beam.major: expected an angle with its unit"),
        ({}, [{"beam": {"major": "8deg"}}], "over the limit. Check the unit"),
    ],
)
def test_refusals(cards, steps, message):
    fits.writeto("in.fits", np.ones((9, 9)), header((6, 4, 30), **cards))
    with pytest.raises(hc.JobError, match=message):
        plan(steps, "in.fits")


def test_an_array_has_no_beam():
    with pytest.raises(hc.JobError, match="no FITS header"):
        hc.apply(np.ones((9, 9)), step(8))


@pytest.mark.parametrize("variances", [(0.3, 0.3), (9, 4)])
def test_a_beam_along_the_axes_is_separable(variances):
    weights = band_limited_gaussian(np.diag(variances))
    assert Stencil.correlation(weights, (0, 1), (0, 0)).factors(np.dtype(np.float32))
