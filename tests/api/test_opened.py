"""A job's result as a lazy array, as a preview, and under the functions that match the commands."""

import io
import pickle

import dask.array as da
import matplotlib.image
import numpy as np
import pytest
import scipy.ndimage
import xarray as xr
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.evaluating import stored
from tests.helpers import job, make_zarr
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
SMOOTH = {"gaussian": {"sigma": 1}, "name": "smooth"}


@pytest.fixture
def x(rng):
    make_zarr("in.zarr", values := rng.random((8, 20, 24)), (4, 8, 8), dimension_names=list("zyx"))
    return values


@pytest.fixture
def voxels_read(monkeypatch):
    sizes = []
    read = stored._Stored.read
    monkeypatch.setattr(stored._Stored, "read", lambda self, box: sizes.append(box.size) or read(self, box))
    return sizes


def unstored(steps, device="cpu", **keys):
    return {"input": {"path": "in.zarr", **keys}, "steps": steps, "run": {"device": device}}


def test_it_is_indexed_as_a_numpy_array_is(device, x):
    bank = {"bank": {"a": {"compute": "2 * x"}, "b": {"compute": "input"}}}
    result = hc.open(unstored([SMOOTH, bank], device, select={"y": "3:17"}, voxel_size="2um"))
    expected = np.stack([2 * scipy.ndimage.gaussian_filter(x, 1), x])[:, :, 3:17]
    assert (result.shape, result.dtype, result.names) == (expected.shape, expected.dtype, ("a", "b"))
    assert (result.axes, result.voxel_size) == (("channel", "z", "y", "x"), (None, "2 um", "2 um", "2 um"))
    index = np.s_
    keys = [..., 0, -1, index[1, 2, 3, 4], index[:, ::-3, None, 5:2], index[0, ..., 20:3:-7], index[::-1, 7, -1]]
    for key in (*keys, index[0, [5, 1, 5], :, [0, 23, -2]], index[:, x[:, 0, 0] > 0.5], index[0, []]):
        assert np.shape(result[key]) == expected[key].shape
        np.testing.assert_allclose(result[key], expected[key], 1e-12)
    assert_close(np.asarray(result), expected)
    for key in (2, index[0, 0, 14], (0,) * 5, 0.5):
        with pytest.raises(IndexError):
            result[key]


def test_only_the_slice_is_computed(voxels_read):
    zarr.create_array("in.zarr", shape=(10**4,) * 3, chunks=(32,) * 3, dtype="u2", fill_value=3)
    result = hc.open(unstored([{"bin": {"factor": 2, "statistic": "sum"}}, {"uniform": {"size": 3}}]))
    assert not voxels_read
    np.testing.assert_allclose(result[10::4000, 50:60, 70:90], np.full((2, 10, 20), 24), 1e-6)
    assert voxels_read == [6 * 24 * 44] * 2


def test_a_statistic_of_the_whole_volume_is_computed_once(x, voxels_read):
    result = hc.open(unstored([{"reduce": {"statistic": "mean"}}, {"compute": "input - x"}]))
    for z in range(3):
        np.testing.assert_allclose(result[z], x[z] - x.mean(), atol=1e-12)
    assert voxels_read == [x.size, *[x[0].size] * 3]


def test_dask_computes_it_on_workers(client, x):
    result = hc.open(unstored([SMOOTH, {"bin": {"factor": 2}}]), of="smooth")
    with pytest.raises(hc.JobError, match="of: expected the name of one result"):
        hc.open(unstored([SMOOTH]), of=["smooth"])
    assert len(pickle.dumps(result)) < 10_000
    assert_close(client.compute(da.from_array(result, (4, 10, 24))).result(), scipy.ndimage.gaussian_filter(x, 1))


def test_it_has_the_dtype_of_the_output_that_stores_it(x):
    result = hc.open(job([{"compute": "x * 200"}], output={"dtype": "uint8"}))
    np.testing.assert_array_equal(result[3], np.rint(x[3] * 200).astype("u1"), strict=True)


def test_a_preview_counts_the_results_voxels_and_keeps_their_aspect(x):
    steps = [SMOOTH, {"bin": {"factor": [2, 4, 3]}, "of": "input", "name": "binned"}, {"compute": "-x"}]
    description = unstored(steps, voxel_size=["3um", "1um", "1um"])
    preview = hc.preview(description, {"y": 2, "x": "1:7"}, of="binned")
    assert_close(preview.after, x.reshape(4, 2, 5, 4, 8, 3).mean((1, 3, 5))[:, 2, 1:7])
    assert_close(preview.before, x[:, 10, 3:21])
    assert [panel.aspect for panel in preview.panels] == [3, 2]
    assert preview.where == {"z": "0:4", "y": 2, "x": "1:7"}


def test_a_preview_has_north_at_the_top_and_the_first_row_of_a_fits_image_at_the_bottom():
    def top_is_bright(path):
        picture = hc.preview({"input": path, "steps": [{"bin": {"factor": 2}}]})._repr_png_()
        red = matplotlib.image.imread(io.BytesIO(picture))[..., 0]
        height, width = red.shape
        return [
            bool(red[height // 3, column] > red[2 * height // 3, column]) for column in (width // 5, 2 * width // 3)
        ]

    latitudes = np.arange(-20.0, 20)
    north = np.repeat(latitudes[:, None], 40, axis=1)
    coordinates = {
        "lat": ("lat", latitudes, {"units": "degrees_north"}),
        "lon": ("lon", np.arange(40.0), {"units": "degrees_east"}),
    }
    rising = xr.DataArray(north, coordinates, list(coordinates), "north")
    rising.to_netcdf("rising.nc")
    rising[::-1].to_netcdf("falling.nc")
    fits.writeto("sky.fits", north)
    np.save("plain.npy", north)
    for path in ("rising.nc", "falling.nc", "sky.fits"):
        assert top_is_bright(path) == [True, True], path
    assert top_is_bright("plain.npy") == [False, False]


def test_a_previews_selection_does_not_change_a_statistic(x):
    description = unstored([{"reduce": {"statistic": "median"}}, {"compute": "input - x"}], select={"z": "2:7"})
    assert_close(hc.preview(description, {"z": 3}).after, x[3] - np.median(x[2:7]))
    with pytest.raises(hc.JobError, match="select.z: index 1 is not in the job's selection"):
        hc.preview(description, {"z": 1})


def test_a_preview_marks_the_peaks_whose_windows_reach_its_plane():
    spots = np.zeros((9, 30, 40), "u2")
    spots[4, 5, 6], spots[5, 20, 31], spots[7, 12, 12] = 9, 8, 7
    make_zarr("in.zarr", spots, dimension_names=list("zyx"))
    description = unstored([{"peaks": {"above": 1, "size": 3}}])
    preview = hc.preview(description, {"y": "2:28"})
    assert_close(preview.after, spots[4, 2:28])
    assert preview.table.tolist() == [(4, 5, 6, 9), (5, 20, 31, 8)]
    assert np.array_equal(preview.panels[1].marks, [[3, 18], [6, 31]])
    assert len(hc.preview(description, {"z": 5}).table) == 2
    assert preview._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(hc.JobError, match="the result is a table"):
        hc.open(description)


def test_the_commands_as_functions(client, x):
    description = job([SMOOTH])
    assert hc.info("in.zarr", voxel_size="2um").to_dict()["axes"][0]["voxel_size"] == 2
    assert isinstance(hc.plan(description), hc.Plan)
    assert not hc.status("out.zarr").finished
    assert not hc.verify(description)
    handle = hc.start(description, client)
    assert isinstance(handle, hc.Handle)
    assert isinstance(handle.result(), hc.Report)
    assert hc.status("out.zarr").finished
    assert hc.verify(description, all=True).to_dict()["values"] == x.size
    with pytest.raises(hc.JobError, match="samples"):
        hc.verify(description, samples=0)
