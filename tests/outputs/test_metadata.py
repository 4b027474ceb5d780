"""Metadata describes the result, and a plan names what an output drops."""

import dataclasses

import numpy as np
import pytest
import zarr

import haloconv as hc
from haloconv.design.design import design_job
from haloconv.inputs.model.description import Description, Selected
from haloconv.outputs.losses import holding, loss_warnings
from tests.helpers import convolution, job, make_zarr, plan, run

pytestmark = pytest.mark.usefixtures("folder")

ATTRIBUTES = {
    "institution": "a lab",
    "units": "K",
    "standard_name": "sea_surface_temperature",
    "valid_range": [270.0, 320.0],
    "actual_range": [280.0, 300.0],
}
SAME = {"institution", "units", "standard_name"}
SAME_UNITS = {"institution", "units"}
OTHER = {"institution"}
BLUR = {"gaussian": {"sigma": 1}}
VALUES = np.random.default_rng(0).uniform(280, 300, (12, 14)).astype("f4")


def after_blur(expression):
    return [BLUR, {"compute": expression}]


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ([], SAME),
        ([BLUR], SAME),
        ([{"gaussian": {"sigma": 1, "mode": "constant", "nan": "preserve"}}], SAME),
        ([{"uniform": {"size": 3}}], SAME),
        (convolution([[0.1, 0.7], [0.15, 0.05]]), SAME),
        ([{"richardson_lucy": {"psf": [[1, 2, 1]], "iterations": 2}}], SAME),
        (after_blur("input + 1.5 * (input - x)"), SAME),
        (after_blur("(input + x) / 2"), SAME),
        (after_blur("where(x > 290, input, 0)"), SAME),
        (after_blur("input * (x > 290)"), SAME),
        (after_blur("input - x"), SAME_UNITS),
        (after_blur("abs(input - 0.9 * x)"), SAME_UNITS),
        ([{"dog": {"low": 1, "high": 2}}], SAME_UNITS),
        (after_blur("x - 273.15"), OTHER),
        (after_blur("1000 * (input - x)"), OTHER),
        (after_blur("input / x"), OTHER),
        (after_blur("x > 290"), OTHER),
        (after_blur("sqrt(x)"), OTHER),
        (convolution([[1, 2], [3, 4]]), OTHER),
        ([{"gaussian": {"sigma": 1, "order": [0, 1]}}], OTHER),
        ([{"gradient_magnitude": {"sigma": 1}}], OTHER),
        ([{"log": {"sigma": 1}}], OTHER),
        ([{"bank": {"blur": BLUR, "edges": {"log": {"sigma": 1}}}}], OTHER),
    ],
)
def test_attributes_follow_the_steps(steps, kept):
    make_zarr("in.zarr", VALUES, attributes=ATTRIBUTES)
    (output,) = design_job(hc.Job.load(job(steps))).product.images
    assert output.levels[0].node.attributes.keys() & ATTRIBUTES.keys() == kept


def test_an_anomaly_is_not_masked_by_the_range_of_its_input(client):
    netcdf = pytest.importorskip("netCDF4")
    make_zarr("in.zarr", VALUES, attributes=ATTRIBUTES)
    run(client, after_blur("input - x"), output={"path": "out.nc"})
    with netcdf.Dataset("out.nc") as file:
        assert np.ma.count(file["data"][...]) == VALUES.size
        assert {*file["data"].ncattrs()} & ATTRIBUTES.keys() == SAME_UNITS


def test_a_data_array_follows_the_steps():
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(VALUES, dims=("y", "x"), attrs={name: ATTRIBUTES[name] for name in SAME})
    assert hc.gaussian_filter(x, 1, device="cpu").attrs.keys() == SAME
    assert hc.gaussian_filter(x, 1, order=1, device="cpu").attrs.keys() == OTHER


def test_a_fits_header_follows_the_steps(client):
    fits = pytest.importorskip("astropy.io.fits")
    cards = {"BUNIT": "MJy/sr", "PHOTMJSR": 0.4, "DATAMIN": 280.0, "OBJECT": "M 31"}
    fits.writeto("in.fits", VALUES, fits.Header(cards))
    run(client, [BLUR], "in.fits", {"path": "blur.fits"})
    assert {*fits.getheader("blur.fits")} & cards.keys() == {"BUNIT", "PHOTMJSR", "OBJECT"}
    run(client, after_blur("input / x"), "in.fits")
    assert zarr.open_array("out.zarr").attrs["fits_header"].keys() & cards.keys() == {"OBJECT"}


def test_a_plan_names_the_attributes_that_a_format_drops():
    make_zarr("in.zarr", VALUES, attributes=ATTRIBUTES)
    assert plan([BLUR])["warnings"] == []
    (warning,) = plan([BLUR], output={"path": "out.fits"})["warnings"]
    assert "drops the input's attributes (institution, standard_name). To keep that, end the path in .nc" in warning


def test_whatever_a_description_gains_is_named_with_no_further_code():
    @dataclasses.dataclass(frozen=True)
    class Fuller(Description):
        scan_pattern: str | None = None

    extras = {"origin": (1, 2), "extensions": {"ERR": 2, "DQ": 3}}
    result = Selected((), {}, Fuller(extras=extras, scan_pattern="spiral"), ())
    others = [("choose B", holding(result, extras=["origin"])), ("choose C", holding(result))]
    assert loss_warnings("A", result, holding(result), others) == [
        "The output (A) drops the input's origin, extensions (ERR, DQ) and scan pattern. To keep the origin, choose B."
    ]
    assert loss_warnings("A", result, result, others) == []
