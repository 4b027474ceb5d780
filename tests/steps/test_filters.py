"""The named filters, complex values, gaps and banks, against SciPy and astropy."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage as ndi
import xarray as xr
import zarr

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests import reference
from tests.helpers import convolution, job, make_zarr, plan, read, run
from tests.reference import MODES, assert_close
from tests.workers.engines.test_conformance import random_weights

FILTERS = {
    "uniform": (
        {"size": [2, 5, 4], "origin": [0, 1, -1]},
        lambda x, **o: ndi.uniform_filter(x, [2, 5, 4], origin=[0, 1, -1], **o),
    ),
    "dog": (
        {"low": 0.7, "high": [1, 1, 2]},
        lambda x, **o: ndi.gaussian_filter(x, 0.7, **o) - ndi.gaussian_filter(x, [1, 1, 2], **o),
    ),
    "log": ({"sigma": [1.1, 1, 1.2]}, lambda x, **o: ndi.gaussian_laplace(x, [1.1, 1, 1.2], **o)),
    "gradient_magnitude": (
        {"sigma": [1.1, 1, 1.2]},
        lambda x, **o: ndi.gaussian_gradient_magnitude(x, [1.1, 1, 1.2], **o),
    ),
    "gaussian": ({"sigma": [0.7, 1, 1.2]}, lambda x, **o: ndi.gaussian_filter(x, [0.7, 1, 1.2], **o)),
}
BANK = {"bank": {name: {name: settings} for name, (settings, _) in FILTERS.items()}}


def blocked(x, steps, device, chunks=13):
    return hc.apply(da.from_array(x, chunks), steps, device=device).compute(scheduler="sync")


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("mode", MODES)
def test_filters_are_scipys(device, rng, name, mode):
    x, (settings, scipys) = rng.integers(0, 999, (12, 26, 30), np.uint16), FILTERS[name]
    expected = scipys(x.astype(float), mode=mode)
    assert_close(blocked(x, {name: {**settings, "mode": mode}}, device), expected, scale=x)
    assert name not in ("dog", "log") or expected.min() < 0


@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize("complex_parts", ["data", "weights", "data and weights"])
def test_complex_values(engine, rng, name, complex_parts):
    x, weights = rng.random((70, 150), np.float32), random_weights(rng, (4, 7), engine)
    x = x + 1j * x[::-1] if "data" in complex_parts else x
    weights = weights + 1j * random_weights(rng, (4, 7), engine) if "weights" in complex_parts else weights
    result = getattr(hc, name)(x, weights, mode="constant", cval=2, **engine)
    assert result.dtype == np.complex64
    assert_close(result, getattr(ndi, name)(x.astype(complex), weights, mode="constant", cval=2))


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        ({"log": {"sigma": 1}}, {"dtype": "f4"}, "would lose half"),
        ({"gradient_magnitude": {"sigma": 1}}, {}, "need real ones"),
    ],
)
def test_complex_values_are_not_dropped(step, options, message):
    with pytest.raises(hc.JobError, match=message):
        hc.apply(np.ones(9, complex), step, **options)


@pytest.mark.filterwarnings("ignore:nan_treatment")
@pytest.mark.parametrize("nan", ["interpolate", "preserve"])
@pytest.mark.parametrize(
    ("mode", "boundary", "cval"),
    [("nearest", "extend", 0), ("wrap", "wrap", 0), ("constant", "fill", 2), ("constant", "fill", np.nan)],
)
def test_gaps_are_astropys(engine, rng, nan, mode, boundary, cval):
    from_astropy = pytest.importorskip("astropy.convolution").convolve
    x, weights = rng.random((70, 150), np.float32), random_weights(rng, (5, 7), engine)
    x[rng.random(x.shape) < 0.4] = x[20:40, 30:60] = np.nan
    weights /= weights.sum()
    expected = from_astropy(x.astype(float), weights, boundary, cval, preserve_nan=nan == "preserve")
    expected[reference.convolve(~np.isnan(x), weights, mode, np.isfinite(cval)) < 0.01] = np.nan
    assert_close(hc.convolve(x, weights, mode=mode, cval=cval, nan=nan, **engine), expected)


def test_gaps_keep_the_weights_sum_and_mind_min_weight(engine):
    x = np.float32([2, np.nan, np.nan, np.nan, 4])
    assert_close(hc.convolve(x, [1, 2, 1], nan="interpolate", **engine), [8, 8, np.nan, 16, 16])
    for share, second in ((0.25, 8), (0.26, np.nan)):
        step = convolution([1, 2, 1], nan="interpolate", min_weight=share, method=engine["method"])
        assert_close(hc.apply(x, step, device=engine["device"])[:2], [8, second])


def test_nodata_is_interpolated_across(client, device, folder):
    x = np.ones((20, 20), np.float32)
    x[9, 9] = -3.4e38
    make_zarr("in.zarr", x, (10, 10))
    run(
        client,
        convolution(np.ones((5, 5)) / 25, nan="interpolate", method="fft"),
        {"path": "in.zarr", "nodata": -3.4e38},
        block=10,
        device=device,
    )
    assert_close(read("out.zarr"), np.ones((20, 20)))


@pytest.mark.filterwarnings("ignore:nan_treatment")
def test_the_chlorophyll_cube(client, data, folder):
    from astropy.convolution import convolve

    path, bell = data / "geo/xcube_cube.zarr", np.exp(-0.5 * np.arange(-4, 5) ** 2)
    description = job([{"gaussian": {"sigma": 1, "nan": "preserve", "mode": "nearest"}}], str(path), block=500)
    assert hc.run(description, client).to_dict()["blocks_skipped"] > 0
    expected = convolve(read(path / "conc_chl")[0], np.outer(bell, bell), "extend", preserve_nan=True)
    assert_close(xr.open_zarr("out.zarr").conc_chl[0].values, expected)
    assert verify_job(hc.Job.load(description), 16).ok


def test_a_bank_equals_its_filters(device, rng):
    x = rng.random((12, 26, 30), np.float32)
    x[3, 3, 3] = np.nan
    members = {**BANK["bank"], "again": BANK["bank"]["gaussian"], "wrapped": {"gaussian": {"sigma": 1, "mode": "wrap"}}}
    members["filled"] = {"uniform": {"size": 3, "nan": "interpolate"}}
    first = convolution(rng.random((2, 3)), mode="mirror")
    result = blocked(x, [*first, {"bank": members}], device)
    for values, member in zip(result, members.values(), strict=True):
        assert_close(values, hc.apply(x.astype(float), [*first, member], device="cpu"), scale=np.ones(x.shape))


@pytest.mark.parametrize(
    ("shape", "sizes"), [((90, 200), [(21, 23), (18, 31), (25, 20)]), ((30, 70, 80), [(7, 9, 9), (6, 11, 8)])]
)
def test_dense_filters_share_their_forward_ffts(device, rng, folder, shape, sizes):
    x, weights = rng.random(shape, np.float32), [rng.random(size) for size in sizes]
    x[(9,) * len(shape)] = np.inf
    bank = {"bank": {f"w{i}": convolution(w, method="fft", mode="constant", cval=3)[0] for i, w in enumerate(weights)}}
    for values, w in zip(hc.apply(x, bank, device=device), weights, strict=True):
        assert_close(values, reference.convolve(x, w, "constant", 3))
    make_zarr("in.zarr", x)
    if device == "cpu" or len(shape) == 3:
        assert f"one forward FFT serves {len(sizes)}" in plan([bank], device=device)["steps"][0]["methods"][0]["reason"]


def test_separable_filters_share_passes(folder):
    zarr.create_array("in.zarr", shape=(200,) * 3, chunks=(200,) * 3, dtype="f4")
    bank = {name: {name: {"sigma": 4}} for name in ("gaussian", "log", "gradient_magnitude")}
    methods = plan([{"bank": bank}])["steps"][0]["methods"]
    # Seven 3-D filters: five begin with one pass along z, and three of those go on with one along y.
    assert len(methods) > 7


@pytest.mark.parametrize("halos", ["read", "overlap"])
@pytest.mark.parametrize("form", ["plain", "ome", "ome with channels", "xarray"])
def test_a_banks_names_reach_the_metadata(client, device, rng, folder, halos, form):
    x, names = rng.random((2, 12, 26, 30), np.float32), list(FILTERS)
    expected = np.stack([hc.apply(channel, BANK, device="cpu") for channel in x])
    if form == "xarray":
        xr.Dataset({"v": (("time", "z", "y", "x"), x)}).to_zarr("in.zarr", zarr_format=2)
    else:
        make_zarr(
            "in.zarr", x if "channels" in form else x[0], dimension_names=list("czyx" if "channels" in form else "zyx")
        )
    output = {
        "chunks": {"y": 13, "x": 16, **({"c": 2} if "channels" in form else {})},
        "pyramid": 2 if "ome" in form else None,
    }
    hc.run(description := job([BANK], output=output, block=13, halos=halos, device=device), client)
    assert verify_job(hc.Job.load(description), None).problems == []
    if form == "xarray":
        result = xr.open_zarr("out.zarr").v
        assert result.channel.values.tolist() == names
        assert_close(result.transpose("time", ...).values, expected)
    elif form == "plain":
        assert zarr.open_array("out.zarr").attrs["filters"] == names
        assert_close(read("out.zarr"), expected[0])
    else:
        labels = [channel["label"] for channel in zarr.open_group("out.zarr").attrs["ome"]["omero"]["channels"]]
        assert labels == ([f"{c} {name}" for c in range(2) for name in names] if "channels" in form else names)
        assert_close(read("out.zarr/0"), expected.reshape(10, *x.shape[1:]) if "channels" in form else expected[0])


def test_a_bank_on_xarray_and_out_of_place(rng):
    x = xr.DataArray(rng.random((12, 26, 30)), dims=list("zyx"))
    assert_close(hc.apply(x, BANK).sel(channel="log").values, FILTERS["log"][1](x.values), scale=x.values)
    with pytest.raises(hc.JobError, match=r"steps\[1\].gaussian: x has 5 results"):
        hc.apply(x, [BANK, {"gaussian": {"sigma": 1}}])


def test_a_complex_job(client, device, rng, folder):
    x, weights = (
        (rng.random((30, 40)) + 1j * rng.random((30, 40))).astype("c8"),
        rng.random((3, 4)) * np.exp(1j * rng.random((3, 4))),
    )
    make_zarr("in.zarr", x, (16, 16))
    np.save("w.npy", weights)
    hc.run(description := job([{"correlate": {"weights": "w.npy"}}], block=16, device=device), client)
    assert_close(read("out.zarr"), reference.correlate(x, weights))
    assert verify_job(hc.Job.load(description), None).ok
