"""What must not change a step's result, whatever its formula. Each kind of step says here what it claims."""

from typing import NamedTuple

import numpy as np
import pytest
import tifffile
import xarray as xr
from astropy.io import fits

import haloconv as hc
from haloconv.steps.table import KINDS
from tests.helpers import make_zarr, read, run
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
INVARIANCES = {"constant", "flip", "single axis", "roll", "units", "finer voxels", "extra input"}
DTYPES = ["?", "u1", "i1", "u2", ">i2", "u4", "i4", "u8", "i8", "f2", "f4", ">f4", "f8"]


class Case(NamedTuple):
    settings: object
    """With sizes in um. The voxels are 0.5um by 0.4um."""
    exempt: dict
    """The invariances that the step doesn't claim, each with the reason. It claims all others."""
    degree: int = 1
    """The power of the values' unit in the result's."""
    per_length: int = 0
    """The power of the unit of length that the result is divided by."""
    leak: float = 0
    """The share of a constant that may show in the result, where it has SciPy's weights."""


SMOOTHS = {"constant": "it is no derivative"}
IN_PIXELS = {"finer voxels": "its size is in pixels"}
NARROW = {"finer voxels": "a sigma under one voxel is not resolved"}
BLOB = {"gaussian": {"fwhm": ["2um", "1.5um"], "angle": "0deg"}}
PHYSICAL = {"sigma": "1um", "derivatives": "physical"}
PHYSICAL_NARROW = {"sigma": "0.2um", "derivatives": "physical"}
WITH_HOLES = {"nan": "preserve"}
WEIGHTED = [
    Case({"weights": BLOB}, SMOOTHS),
    Case({"weights": {"disk": "1.3um"}, "nan": "preserve"}, SMOOTHS),
    Case({"weights": [[1, 2, 1], [3, -14, 3], [1, 2, 1]], "nan": "preserve"}, IN_PIXELS),
]
IN_A_BOX = {"size": {"y": "1.5um", "x": "2um"}}
IN_A_DISK = {"footprint": {"disk": "1.3um"}} | WITH_HOLES
NOT_AVERAGED = {"finer voxels": "finer voxels reach further into the corners of the window"}
OTHER_VOXELS = dict.fromkeys(("roll", "finer voxels"), "the result has voxels of its own")
CURVATURES = [
    Case(PHYSICAL, {}, per_length=2, leak=3e-3),
    Case(PHYSICAL_NARROW | WITH_HOLES, NARROW, per_length=2),
]
CASES = {
    "convolve": WEIGHTED,
    "correlate": WEIGHTED,
    "gaussian": [
        Case({"sigma": "1um"}, SMOOTHS),
        Case({"fwhm": "2um", "keep_slopes": True} | WITH_HOLES, SMOOTHS),
        Case(PHYSICAL | {"order": {"y": 1}}, {}, per_length=1),
        Case(PHYSICAL_NARROW | WITH_HOLES | {"order": {"y": 1, "x": 1}}, NARROW, per_length=2),
    ],
    "uniform": [Case({"size": {"y": "1.5um", "x": "2um"}} | WITH_HOLES, SMOOTHS)],
    "median": [Case(IN_A_BOX, SMOOTHS), Case(IN_A_DISK, SMOOTHS)],
    "percentile": [Case(IN_A_DISK | {"q": 60}, SMOOTHS)],
    "minimum": [Case(IN_A_BOX | WITH_HOLES, SMOOTHS | NOT_AVERAGED)],
    "maximum": [Case(IN_A_DISK, SMOOTHS | NOT_AVERAGED)],
    "tophat": [Case(IN_A_DISK, NOT_AVERAGED)],
    "std": [Case(IN_A_BOX | WITH_HOLES, NOT_AVERAGED)],
    "dog": [Case({"low": "0.6um", "high": "1.2um"}, {}), Case({"low": "0.6um", "high": "1.2um"} | WITH_HOLES, {})],
    "log": CURVATURES,
    "hessian": CURVATURES,
    "gradient_magnitude": [
        Case(PHYSICAL | WITH_HOLES, {}, per_length=1),
        Case(PHYSICAL_NARROW, NARROW, per_length=1),
    ],
    "structure_tensor": [Case(PHYSICAL | {"outer": "1um"} | extra, {}, 2, 2) for extra in ({}, WITH_HOLES)],
    "frangi": [
        Case({"sigmas": ["1um", "1.5um"], "gamma": 5}, {}, degree=0),
        Case({"sigmas": "0.3um", "gamma": 1} | WITH_HOLES, NARROW, degree=0),
    ],
    "match_template": [Case({"template": BLOB} | extra, {}, degree=0) for extra in ({}, WITH_HOLES)],
    "richardson_lucy": [Case({"psf": BLOB, "iterations": 3}, SMOOTHS)],
    "deconvolve": [Case({"psf": BLOB, "iterations": 3}, SMOOTHS | {"roll": "what lies beyond every face is unknown"})],
    "beam": [
        Case(
            {"major": "3um", "minor": "2um"},
            SMOOTHS | {"roll": "it needs a projected sky", "extra input": "it needs a header, and these are arrays"},
        )
    ],
    "bin": [
        Case({"factor": {"y": "1um", "x": "1.2um"}, "statistic": statistic}, SMOOTHS | OTHER_VOXELS)
        for statistic in ("mean", "median")
    ],
    "resample": [Case({"voxel_size": {"y": "0.25um", "x": "0.8um"}}, SMOOTHS | OTHER_VOXELS)],
    "deskew": [Case({}, dict.fromkeys(INVARIANCES, "it needs a skewed stack, which test_deskew.py gives it"))],
    "reduce": [
        Case({"statistic": "std", "axes": "y"}, {"finer voxels": "the result has one row"}),
        Case({"statistic": "median", "axes": "y"}, SMOOTHS | {"finer voxels": "the result has one row"}),
    ],
    "peaks": [Case({"above": 100}, dict.fromkeys(INVARIANCES, "its result is a table, which test_peaks.py checks"))],
    "compute": [Case("abs(x) + x / 3", SMOOTHS)],
    "function": [Case({"call": "numpy:negative", "halo": "1um"}, SMOOTHS)],
    "bank": [Case({"edges": {"gradient_magnitude": PHYSICAL}}, {}, per_length=1)],
}


def claiming(invariance):
    found = [(kind, n, case) for kind, cases in CASES.items() for n, case in enumerate(cases)]
    params = [pytest.param(kind, case, id=f"{kind}-{n}") for kind, n, case in found if invariance not in case.exempt]
    return pytest.mark.parametrize(("kind", "case"), params)


def test_every_kind_of_step_says_what_it_claims():
    assert CASES.keys() == KINDS.keys()
    assert all(cases and case.exempt.keys() <= INVARIANCES for cases in CASES.values() for case in cases)


def has_holes(case):
    return isinstance(case.settings, dict) and "nan" in case.settings


def field(rng, case=None, fineness=1):
    """Smooth random waves, with holes for a step that takes them. Finer voxels subdivide the coarse ones."""
    y, x = ((np.arange(n * fineness) + 0.5) * size / fineness for n, size in ((30, 0.5), (36, 0.4)))
    waves = rng.uniform(-0.8, 0.8, (8, 3))
    values = 100 + sum(10 * np.cos(u * y[:, None] + v * x + 4 * phase) for u, v, phase in waves)
    if case and has_holes(case):
        values[3:8, :4] = values[20, 11] = np.nan
    return xr.DataArray(values, {"y": ("y", y, {"units": "um"}), "x": ("x", x, {"units": "um"})}, ["y", "x"])


def in_unit(settings, unit, factor=1):
    """The settings with each size in um as `factor` times that number of `unit`."""
    if isinstance(settings, dict):
        return {key: in_unit(value, unit, factor) for key, value in settings.items()}
    if isinstance(settings, list):
        return [in_unit(value, unit, factor) for value in settings]
    is_size = isinstance(settings, str) and settings.endswith("um")
    return f"{float(settings[:-2]) * factor}{unit}" if is_size else settings


@pytest.fixture
def apply(request, device):
    def on_the_sky(x, settings):
        """`beam` needs a header. An arcsecond stands for a micrometre."""
        cards = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "BUNIT": "Jy/beam", "BMAJ": 4e-4, "BMIN": 4e-4, "BPA": 0}
        for number, axis in enumerate((x.x, x.y), 1):
            cards[f"CDELT{number}"] = float(axis[1] - axis[0])
            cards[f"CUNIT{number}"] = {"um": "arcsec", "nm": "mas"}[axis.units]
        fits.writeto("in.fits", x.values, fits.Header(cards), overwrite=True)
        steps = [{"beam": in_unit(settings, "arcsec")}]
        run(request.getfixturevalue("client"), steps, "in.fits", {"overwrite": True}, device=device)
        return read("out.zarr")

    def apply(x, kind, settings):
        return on_the_sky(x, settings) if kind == "beam" else hc.apply(x, {kind: settings}, device=device).values

    return apply


@claiming("constant")
def test_a_constant_does_not_show_in_a_derivative(apply, rng, kind, case):
    x = field(rng, case)
    raised = apply(x.copy(data=x.values + 1000), kind, case.settings)
    np.testing.assert_allclose(raised, apply(x, kind, case.settings), atol=1000 * case.leak + 1e-7)


@claiming("flip")
@pytest.mark.parametrize("axis", [-2, -1])
def test_an_axis_flipped_with_its_coordinate(apply, rng, kind, case, axis):
    x = field(rng, case)
    flipped = apply(x.isel({x.dims[axis]: slice(None, None, -1)}), kind, case.settings)
    assert_close(np.flip(flipped, axis), apply(x, kind, case.settings), 1e-8)


@claiming("single axis")
@pytest.mark.parametrize("added", [["z"], ["time", "channel", "z"]], ids=len)
def test_added_axes_of_length_1(apply, rng, kind, case, added):
    x = field(rng, case)
    expected = apply(x, kind, case.settings)
    assert_close(apply(x.expand_dims(added), kind, case.settings).reshape(expected.shape), expected, 1e-8)


@pytest.mark.parametrize("kind", ["log", "gradient_magnitude", "hessian", "structure_tensor", "frangi"])
@pytest.mark.parametrize("shape", [(1, 1, 1, 30, 36), (30, 1, 36), (30, 36, 1)], ids=str)
def test_derivatives_ignore_unnamed_axes_of_length_1_and_what_lies_beyond_them(device, rng, kind, shape):
    widths = {"frangi": {"sigmas": 2, "gamma": 5}, "structure_tensor": {"sigma": 1, "outer": 2}}
    x, step = field(rng).values, {kind: widths.get(kind, {"sigma": 2}) | {"mode": "constant", "cval": 90}}
    expected = hc.apply(x, step, device=device)
    assert_close(hc.apply(x.reshape(shape), step, device=device).reshape(expected.shape), expected, 1e-8)


@claiming("roll")
@pytest.mark.parametrize(("unit", "factor"), [("deg", 20), ("km", 1500)])
def test_a_roll_in_longitude(apply, rng, kind, case, unit, factor):
    def on_the_globe(values, west):
        latitude = "y", np.linspace(-58, 58, 30), {"units": "degrees_north", "standard_name": "latitude"}
        longitude = "x", west + np.arange(36) * 10.0, {"units": "degrees_east", "standard_name": "longitude"}
        return xr.DataArray(values, {"y": latitude, "x": longitude}, ["y", "x"])

    if unit == "km" and (kind == "function" or str(BLOB) in str(case.settings)):
        unit, factor = "deg", 10
    values, settings = field(rng, case).values, in_unit(case.settings, unit, factor)
    expected = apply(on_the_globe(values, 0), kind, settings)
    rolled = apply(on_the_globe(np.roll(values, 18, -1), -180), kind, settings)
    assert_close(np.roll(rolled, -18, -1), expected, 1e-8)


@claiming("units")
def test_lengths_in_other_units(apply, rng, kind, case):
    x = field(rng, case)
    expected = apply(x, kind, case.settings)
    in_nm = x.assign_coords({name: (name, x[name].values * 1000, {"units": "nm"}) for name in x.dims})
    assert_close(apply(in_nm, kind, case.settings) * 1000.0**case.per_length, expected, 1e-7)
    if kind != "beam":
        assert_close(apply(x, kind, in_unit(case.settings, "nm", 1000)), expected, 1e-7)


@claiming("units")
@pytest.mark.parametrize("factor", [1e-12, 1e9])
def test_values_in_other_units(apply, rng, kind, case, factor):
    x = field(rng, case).astype("f4")
    settings = case.settings | {"gamma": case.settings["gamma"] * factor} if kind == "frangi" else case.settings
    scaled = apply(x.copy(data=x.values * np.float32(factor)), kind, settings)
    assert_close(scaled / factor**case.degree, apply(x, kind, case.settings), 2e-4)


@claiming("finer voxels")
def test_the_same_field_on_finer_voxels(apply, kind, case):
    coarse, fine = (apply(field(np.random.default_rng(0), None, n), kind, case.settings) for n in (1, 3))
    inside = ..., slice(7, -7), slice(7, -7)
    errors = (fine[..., 1::3, 1::3] - coarse)[inside]
    assert np.sqrt(np.mean(errors**2)) < 0.05 * coarse[inside].std()


def stored_as(rng, dtype, shape):
    """Small values, and for integers also the largest."""
    values = rng.integers(0, 2 if dtype == "?" else 100, shape).astype(dtype)
    if values.dtype.kind in "iu":
        values[0, 0] = np.iinfo(dtype).max
    return values


@claiming("extra input")
def test_the_same_array_as_input_and_as_extra_input(device, rng, kind, case):
    image = field(rng).astype("f4")
    for dtype in rng.permuted(DTYPES)[: None if kind == "compute" else 4]:
        x = image.copy(data=stored_as(rng, dtype, image.shape))
        expected = hc.apply(x, {kind: case.settings}, dtype="f8", device=device)
        step = {kind: case.settings, "of": "other"}
        assert_close(hc.apply(image, step, extra_inputs={"other": x}, dtype="f8", device=device), expected, 1e-8)


@pytest.mark.parametrize(
    ("name", "save", "dtypes"),
    [
        ("other.fits", lambda *arguments: fits.writeto(*arguments, overwrite=True), "u1 i1 u2 i2 u4 i4 u8 i8 f4 f8"),
        ("other.tif", tifffile.imwrite, "u2 u4 f2"),
        ("other.zarr", lambda *arguments: make_zarr(*arguments, overwrite=True), "? i8"),
    ],
    ids=["fits", "tiff", "zarr"],
)
def test_the_same_file_as_input_and_as_extra_input(client, device, rng, name, save, dtypes):
    make_zarr("in.zarr", np.ones((6, 7), "f4"))
    for dtype in dtypes.split():
        save(name, values := stored_as(rng, dtype, (6, 7)))
        as_input = {"input": name, "steps": [{"compute": "x * 1"}]}
        as_extra = {"input": "in.zarr", "extra_inputs": {"other": name}, "steps": [{"compute": "x * other"}]}
        for description in (as_input, as_extra):
            rest = {"output": {"path": "out.zarr", "overwrite": True}, "run": {"device": device, "fsync": False}}
            hc.run(description | rest, client)
            np.testing.assert_allclose(read("out.zarr"), values.astype("f8"), 1e-7, err_msg=dtype)
