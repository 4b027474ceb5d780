"""Sums of inputs whose units differ."""

import math

import astropy.units as u
import numpy as np
import pytest

import haloconv as hc
from haloconv.axes.value_units import conversion_factor
from tests.helpers import job, make_zarr

pytestmark = pytest.mark.usefixtures("folder")


def planned(expression, unit, other):
    make_zarr("in.zarr", np.ones((4, 4)), attributes={"units": unit})
    make_zarr("o.zarr", np.ones((4, 4)), attributes={"units": other})
    return hc.plan(job([{"gaussian": {"sigma": 1}}, {"compute": expression}]) | {"extra_inputs": {"o": "o.zarr"}})


@pytest.mark.parametrize(
    ("expression", "unit", "other", "remedy"),
    [
        ("x - o", "K", "degC", "273.15"),
        ("where(x > 0, x, o)", "degrees_Celsius", "kelvin", "273.15"),
        ("x < o", "Pa", "hPa", "term in hPa by 100"),
        ("max(x, o)", "m s-1", "km/h", "by 0.277777778"),
        ("x + o", "kg m-2 s-1", "mm/day", "Convert one term"),
    ],
)
def test_known_units_that_differ_are_refused(expression, unit, other, remedy):
    with pytest.raises(hc.JobError, match=rf"steps\[1\].compute: it adds or compares values in {unit} and.*{remedy}"):
        planned(expression, unit, other)


@pytest.mark.parametrize(
    ("expression", "unit", "other"),
    [
        ("x - 273.15 - o", "K", "degC"),
        ("x - (o + 273.15)", "K", "degC"),
        ("x + 1 * o", "degC", "K"),
        ("x - 100 * o", "Pa", "hPa"),
        ("x * o", "m", "s"),
        ("x + o", "m s**-1", "m/s"),
        ("x + o", "°C", "degree_C"),
        ("x + o", "metres", "m"),
        ("x + o", "psu", "1e-3"),
    ],
)
def test_other_sums_are_planned(expression, unit, other):
    assert planned(expression, unit, other).to_dict()["halo"] == [4, 4]


@pytest.mark.parametrize(
    ("unit", "target"),
    [("MJy/sr", "mJy/sr"), ("uJy beam-1", "Jy/beam"), ("K km/s", "mK m s-1"), ("kg m-3", "g/cm3"), ("K", "Jy/beam")],
)
def test_factors_are_astropys(unit, target):
    expected = u.Unit(unit).to(target) if u.Unit(unit).is_equivalent(target) else math.nan
    assert conversion_factor(unit, target) == pytest.approx(expected, nan_ok=True)


def test_the_refusal_of_a_test_of_bits_says_how_to_write_it():
    with pytest.raises(hc.JobError, match=r"bits\(dq, 4\)"):
        hc.apply(np.ones(3), {"compute": "where(x & 1, nan, x)"})
