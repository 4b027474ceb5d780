"""`bin` keeps positions in the world, fluxes and beams, and `compute` combines only what lies on one grid."""

import numpy as np
import pytest
import rasterio
import xarray as xr
from astropy.io import fits
from astropy.wcs import WCS
from rasterio.transform import Affine

import haloconv as hc
from haloconv.steps.table import KINDS
from tests.helpers import job, make_zarr, read, write
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
SELECTED = {"y": "3:21", "x": "5:29"}


def binning(factor, statistic="mean"):
    return [{"bin": {"factor": factor, "statistic": statistic}}]


def mean_position(weights, coordinates):
    return [np.average(own, weights=weights) for own in coordinates]


def one_box():
    """An image that is bright in just one box of 3 by 4 voxels of the selection."""
    values = np.zeros((24, 30), "f4")
    values[9:12, 17:21] = 5
    return values


def write_sky(unit):
    system = WCS(naxis=2)
    system.wcs.ctype, system.wcs.crval, system.wcs.crpix = ["RA---SIN", "DEC--SIN"], [30, -40], [11.5, 7]
    system.wcs.cdelt, system.wcs.pc = [-1e-4, 1e-4], [[0.8, -0.6], [0.6, 0.8]]
    header = system.to_header()
    header.update(BUNIT=unit, BMAJ=2e-3, BMIN=1e-3, BPA=20)
    fits.writeto("in.fits", one_box(), header, overwrite=True)


def test_a_source_stays_on_the_sky_and_keeps_its_beam(client):
    def position(path):
        values, header = fits.getdata(path, header=True)
        return mean_position(values, WCS(header).pixel_to_world_values(*np.indices(values.shape)[::-1]))

    write_sky("Jy/beam")
    write(client, binning([3, 4]), {"path": "in.fits", "select": {0: "3:21", 1: "5:29"}}, "out.fits")
    np.testing.assert_allclose(position("out.fits"), position("in.fits"), rtol=0, atol=1e-9)
    values, header = fits.getdata("out.fits", header=True)
    assert (values.max(), header["BUNIT"], header["BMAJ"], header["BPA"]) == (5, "Jy/beam", 2e-3, 20)


@pytest.mark.parametrize(
    ("unit", "keeping", "losing"), [("Jy/pixel", "sum", "mean"), ("MJy sr-1", "median", "sum"), ("K", "mean", "sum")]
)
def test_a_unit_is_kept_only_by_the_statistic_that_keeps_the_flux(unit, keeping, losing):
    def warnings(statistic):
        found = hc.plan(job(binning(2, statistic), "in.fits", {"path": "out.fits"})).to_dict()["warnings"]
        return [text for text in found if "states no unit" in text]

    write_sky(unit)
    assert (len(warnings(keeping)), len(warnings(losing))) == (0, 1)


def test_a_feature_stays_on_the_map(client):
    def position(path):
        with rasterio.open(path) as file:
            values = file.read(1)
            return mean_position(values.ravel(), file.xy(*np.indices(values.shape).reshape(2, -1)))

    transform = Affine(10, 0, 5e5, 0, -20, 4e6)
    with rasterio.open("in.tif", "w", "GTiff", 30, 24, 1, "EPSG:32633", transform, "float32") as file:
        file.write(one_box(), 1)
    write(client, binning({"y": "60m", "x": "40m"}), {"path": "in.tif", "select": SELECTED}, "out.tif")
    np.testing.assert_allclose(position("out.tif"), position("in.tif"), rtol=0, atol=1e-6)


def test_values_and_coordinates_are_xarrays_and_a_later_size_is_in_the_new_voxels(client, device, rng):
    coordinates = {name: (name, np.arange(n) * 0.5, {"units": "um"}) for name, n in (("y", 24), ("x", 30))}
    x = xr.DataArray(np.where(rng.random((24, 30)) < 0.3, np.nan, rng.random((24, 30))), coordinates, ["y", "x"], "v")
    x.to_netcdf("in.nc")
    source = {"path": "in.nc", "select": SELECTED}
    hc.run(job(binning([3, 4], "median"), source, {"path": "out.nc"}, device=device), client)
    xr.testing.assert_allclose(xr.load_dataarray("out.nc"), x[3:21, 5:29].coarsen(y=3, x=4).median())
    in_um, in_voxels = (hc.apply(x, [*binning([2, 4]), {"gaussian": {"sigma": s}}]) for s in ("2um", [2, 1]))
    xr.testing.assert_equal(in_um, in_voxels)


@pytest.mark.parametrize(("kind", "keys"), [("median", {"size": 3}), ("gaussian", {"sigma": 1}), ("std", {"size": 3})])
def test_holes_spread_by_default_on_the_inputs_voxels_but_not_on_binned_ones(rng, kind, keys):
    x = rng.random((40, 48))
    x[:9, :20] = np.nan

    def holes_in_background(**nan):
        steps = [{"bin": {"factor": 4}}, {kind: keys | nan}, {"resample": {"like": "input"}}, {"compute": "input - x"}]
        return np.isnan(hc.apply(x, steps))

    np.testing.assert_array_equal(holes_in_background(), np.isnan(x))
    assert holes_in_background(nan="propagate")[9:12, :20].all()
    assert np.isnan(hc.apply(x, {kind: keys})[9, :20]).all()


def test_integers_stay_exact_in_a_last_box_that_is_cut_short(client, device):
    make_zarr("in.zarr", np.full((5, 7), 65535, "u2"), (2, 2))
    hc.run(job(binning(3, "sum"), device=device), client)
    np.testing.assert_array_equal(read("out.zarr"), np.outer([3, 2], [3, 3, 1]).astype("u4") * 65535, strict=True)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (binning(1.5), "not a whole number of voxels.*resample"),
        (binning(0), "bin.factor"),
        (binning("2um"), "needs a voxel size"),
        ([*binning(2), {"compute": "input - x"}], r"input and x lie on different grids \(6x8 and 3x4\).*resample"),
        ([{"bank": {"a": binning(2), "b": binning(3)}}], "can't be stored side by side"),
    ],
)
def test_faults_are_named(steps, message):
    with pytest.raises(hc.JobError, match=message):
        hc.apply(np.ones((6, 8)), steps)


def test_a_kind_that_changes_the_grid_must_say_so(monkeypatch):
    monkeypatch.setitem(KINDS, "bin", KINDS["bin"]._replace(changes_grid=False))
    with pytest.raises(TypeError, match="changes_grid"):
        hc.prepare(binning(2))(np.ones(4))


def test_axes_of_length_1_broadcast_against_each_other(device, rng):
    x = rng.random((6, 8))
    steps = [
        {**binning([6, 1])[0], "name": "columns"},
        {**binning([1, 8])[0], "of": "input"},
        {"compute": "x * columns"},
    ]
    assert_close(hc.apply(x, steps, device=device), np.outer(x.mean(1), x.mean(0)))
