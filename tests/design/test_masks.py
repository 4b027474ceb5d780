"""An output's `where`, with a mask on the result's grid or on a coarser one."""

from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import tifffile
import xarray as xr
import zarr
from astropy.io import fits

import haloconv as hc
from tests.helpers import job, make_zarr, read, write

pytestmark = pytest.mark.usefixtures("folder")
SMOOTH = {"gaussian": {"sigma": [0, 1, 1]}}
BINNED = {"bin": {"factor": 2}}


@pytest.fixture
def x(rng):
    make_zarr("in.zarr", values := 1 + rng.random((4, 32, 48), np.float32), (4, 8, 8), dimension_names=list("zyx"))
    return values


def smoothed(x):
    return scipy.ndimage.gaussian_filter(x.astype(np.float64), [0, 1, 1])


def with_mask(mask, steps, source="in.zarr", **output):
    make_zarr("mask.zarr", mask, dimension_names=list("zyx")[-mask.ndim :], overwrite=True)
    return job(steps, source, {"where": "mask", **output}, block=8) | {"extra_inputs": {"mask": "mask.zarr"}}


def nearest(mask, shape):
    """The mask's voxel that holds the centre of each voxel of a grid with the same extent."""
    mask = mask.reshape((1,) * (len(shape) - mask.ndim) + mask.shape)
    return mask[np.ix_(*((2 * np.arange(n) + 1) * own // (2 * n) for own, n in zip(mask.shape, shape)))]


@pytest.mark.parametrize("shape", [(4, 32, 48), (2, 8, 12), (7, 5)])
def test_what_lies_wholly_outside_a_mask_is_not_read(client, x, rng, shape):
    mask = rng.integers(0, 3, shape, np.uint8)
    mask[..., shape[-1] * 2 // 5 :] = 0
    for row in range(4):
        with open(f"in.zarr/c/0/{row}/5", "wb") as file:
            file.write(b"no chunk")
    hc.run(description := with_mask(mask, [SMOOTH]), client)
    np.testing.assert_allclose(hc.open(description)[..., :24], read("out.zarr")[..., :24], rtol=1e-6)
    np.testing.assert_allclose(read("out.zarr"), np.where(nearest(mask, x.shape), smoothed(x), 0), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "outside"), [("float32", {}), ("uint16", {"nodata": 9})])
def test_only_the_masks_own_box_and_its_halo_are_read(client, device, rng, dtype, outside):
    make_zarr(
        "in.zarr", x := 20 + 900 * rng.random((2, 192, 256), np.float32), (2, 64, 64), dimension_names=list("zyx")
    )
    mask = np.zeros((12, 16), np.uint8)
    # The left block is inside the mask once it is trimmed, and the right one is not.
    mask[5:7, 5:10] = mask[5, 10] = 1
    for row, column in np.ndindex(3, 4):
        if (row, column) not in ((1, 1), (1, 2)):
            Path(f"in.zarr/c/0/{row}/{column}").write_bytes(b"no chunk")
    description = with_mask(mask, [SMOOTH], dtype=dtype, **outside)
    description["run"] |= {"block": [2, 192, 128], "device": device}
    report = hc.run(description, client)
    inside = nearest(mask, x.shape) > 0
    expected = np.where(inside, smoothed(x), outside.get("nodata", 0))
    np.testing.assert_allclose(read("out.zarr"), expected, rtol=1e-6, atol=0.51 if outside else 0)
    assert report.to_dict()["nan_filled"] == (np.count_nonzero(~inside) if outside else 0)


def test_a_coarse_mask_follows_a_selection_and_its_holes_are_outside(client, x, rng):
    mask = rng.choice(np.array([0, -1, np.nan], "f4"), (8, 12))
    source = {"path": "in.zarr", "select": {"z": 2, "x": "7:41"}}
    description = with_mask(mask, [SMOOTH, {"compute": "x * 100"}], source, dtype="int16", nodata=-9)
    hc.run(description, client)
    np.testing.assert_array_equal(hc.preview(description).after, read("out.zarr")[0])
    expected = np.where(nearest(mask, x.shape) == -1, 100 * smoothed(x), -9)
    np.testing.assert_allclose(read("out.zarr"), expected[2:3, :, 7:41], atol=0.51)


def test_a_computed_coarse_mask_serves_outputs_on_two_grids(client, x):
    steps = [
        {**SMOOTH, "name": "smooth"},
        {"bin": {"factor": [4, 8, 8], "statistic": "max"}, "of": "input"},
        {"compute": "x > 1.997", "name": "bright"},
        {**BINNED, "of": "smooth"},
    ]
    outputs = [
        {"path": "full.ome.zarr", "of": "smooth", "where": "bright", "pyramid": 2},
        {"path": "half.tif", "where": "bright"},
    ]
    hc.run(job(steps) | {"output": outputs}, client)
    bright = x.reshape(1, 4, 4, 8, 6, 8).max((1, 3, 5)) > 1.997
    assert 0 < bright.mean() < 1
    full = np.where(nearest(bright, x.shape), smoothed(x), 0)
    half = full.reshape(2, 2, 16, 2, 24, 2).mean((1, 3, 5))
    np.testing.assert_allclose(zarr.open("full.ome.zarr/0")[...], full, rtol=1e-6)
    np.testing.assert_allclose(zarr.open("full.ome.zarr/1")[...], half, rtol=1e-6)
    np.testing.assert_allclose(np.nan_to_num(tifffile.imread("half.tif")), half, rtol=1e-6)


def test_verify_allows_a_mask_that_is_zero_but_for_rounding(client):
    make_zarr("in.zarr", np.full((4, 32, 48), 0.1, np.float32))
    steps = [{**SMOOTH, "name": "smooth"}, {"compute": "input - x", "name": "detail"}]
    write(client, steps, "in.zarr", "out.zarr", of="smooth", where="detail")


def test_the_outside_is_a_hole_where_readers_mask_holes(client, x):
    mask = np.arange(48) < 20
    outputs = [{"path": path, "where": "mask"} for path in ("a.fits", "a.nc")]
    outputs.append({"path": "b.nc", "where": "mask", "dtype": "uint8"})
    hc.run(description := with_mask(mask, []) | {"output": outputs}, client)
    expected = np.where(mask, x, np.nan)
    np.testing.assert_array_equal(fits.getdata("a.fits"), expected)
    np.testing.assert_array_equal(xr.load_dataarray("a.nc"), expected)
    np.testing.assert_array_equal(xr.load_dataarray("b.nc"), expected.round())
    np.testing.assert_array_equal(hc.open(description)[...], expected)


def test_a_preview_draws_only_the_peaks_inside_the_mask(x):
    peaks = [{"peaks": {"above": 1.9, "size": [1, 3, 3]}}]
    everywhere = hc.preview(job(peaks, output={"path": "all.csv"}), {"z": 1}).table
    inside = hc.preview(with_mask(np.arange(48) < 20, peaks, path="some.csv"), {"z": 1}).table
    assert 0 < len(inside) < len(everywhere)
    np.testing.assert_array_equal(inside, everywhere[everywhere["x"] < 20])


@pytest.mark.parametrize(
    ("steps", "where", "message"),
    [
        ([BINNED], "input", r"input has finer voxels than the result along z, .* statistic: max"),
        ([{"bin": {"factor": [4, 1, 1]}}], "input", r"input has finer voxels than the result along z"),
        ([{"hessian": {"sigma": 1}, "name": "all"}, {"compute": "input"}], "all", r"all is several arrays"),
    ],
)
def test_what_is_no_mask_of_the_result_is_refused(x, steps, where, message):
    with pytest.raises(hc.JobError, match=rf"^output\.where: {message}"):
        hc.plan(job(steps, output={"where": where}))


SKEWED = {"path": "in.zarr", "voxel_size": ["0.4um", "0.1um", "0.1um"], "skew": {"angle": "30deg", "along": "x"}}


@pytest.mark.parametrize("to", [pytest.param("sample", marks=pytest.mark.slow), "coverslip"])
def test_a_deskewed_result_takes_a_mask_of_itself_of_its_projection_or_of_the_stack(client, x, rng, to):
    deskew = {"deskew": {"to": to}}
    volume = hc.open(job([deskew], SKEWED))[...]

    def check(description, inside):
        assert 0 < inside[np.isfinite(volume)].mean() < 1
        np.testing.assert_array_equal(hc.open(description)[...], np.where(inside, volume, np.nan))

    for shape in (volume.shape, volume.shape[1:]):
        mask = rng.random(shape) < 0.5
        check(with_mask(mask, [deskew], SKEWED), np.broadcast_to(mask, volume.shape))

    # An earlier job's output has voxel sizes and an origin in the deskewed frame.
    coarse = [deskew, {"bin": {"factor": [2, 4, 4]}}, {"compute": "x > 1.5"}]
    hc.run(job(coarse, SKEWED, {"path": "coarse.ome.zarr", "dtype": "uint8"}), client)
    boxes = np.ix_(*(np.arange(n) // factor for n, factor in zip(volume.shape, (2, 4, 4))))
    description = job([deskew], SKEWED, {"where": "mask"}) | {"extra_inputs": {"mask": "coarse.ome.zarr"}}
    check(description, read("coarse.ome.zarr/0")[boxes] > 0)

    mask = np.broadcast_to(np.arange(48) < 20, x.shape)
    make_zarr("as_image.zarr", mask.astype("f4"), dimension_names=list("zyx"))
    inside = hc.open(job([deskew], SKEWED | {"path": "as_image.zarr"}))[...] > 0
    hc.run(description := with_mask(mask, [deskew], SKEWED), client)
    np.testing.assert_array_equal(read("out.zarr"), np.where(inside, volume, np.nan))
    assert hc.verify(description).ok

    with pytest.raises(hc.JobError, match="neither the voxels of the skewed stack, nor those of the deskewed"):
        hc.plan(with_mask(np.ones((2, 16, 24), bool), [deskew], SKEWED))
