"""`iterations: auto`: its count against the truth, its samples, and who keeps the count."""

import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import xarray as xr
import zarr

import haloconv as hc
from haloconv.design.design import design_job, with_counts
from haloconv.tuning.jobs import tuned_design
from haloconv.tuning.signal import has_white_noise
from scripts import stacks
from tests.helpers import job, make_zarr, read
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")

PROFILE = np.exp(-(np.arange(-6, 7) ** 2) / 8)
PSF = np.outer(PROFILE, PROFILE) / PROFILE.sum() ** 2
DEFAULT = 20


def step(iterations="auto", **options):
    return {"deconvolve": {"psf": PSF, "iterations": iterations, **options}}


def spots(counts, side=96, seed=0):
    """The truth, and its image with `counts` photons at the brightest."""
    rng = np.random.default_rng(seed)
    truth = scipy.ndimage.gaussian_filter((rng.random((side, side)) < 0.01) * 1.0, 1) + 0.002
    blurred = scipy.ndimage.convolve(truth, PSF)
    scale = counts / blurred.max()
    return scale * truth, rng.poisson(scale * blurred).astype(np.float32)


def applied(x, steps):
    return hc.apply(x, steps, device="cpu")


def choices(source, steps=None, output=None, **keys):
    return tuned_design(hc.Job.load(job(steps or [step()], source, output) | keys)).iterations


def count(*arguments, **keys):
    (choice,) = choices(*arguments, **keys)
    assert choice.basis == "samples"
    return choice.iterations


def recorded(path="out.zarr"):
    return [entry["iterations"] for entry in zarr.open(path).attrs["haloconv"]["iterations"]]


@pytest.fixture
def no_sampling(monkeypatch):
    return lambda: monkeypatch.setattr("haloconv.tuning.choosing.find_samples", lambda *_: pytest.fail("sampled"))


@pytest.mark.parametrize(
    ("algorithm", "counts"), [("accelerated", 20), ("accelerated", 1000), ("plain", 20), ("wiener_butterworth", 200)]
)
def test_the_error_is_near_that_of_the_best_count(algorithm, counts):
    truth, x = spots(counts)
    chosen = count(x, [step(algorithm=algorithm)])
    others = [step(max(1, round(chosen * factor)), algorithm=algorithm) for factor in (0.3, 0.6, 1, 1.5, 3)]
    errors = [stacks.error(applied(x, other), truth) for other in others]
    assert errors[2] < 1.05 * min(errors)
    assert min(errors) < min(errors[0], errors[-1])
    np.testing.assert_array_equal(applied(x, step(algorithm=algorithm)), applied(x, others[2]))


def test_a_smooth_specimen_gets_few_iterations(rng):
    field = scipy.ndimage.gaussian_filter(rng.normal(size=(192, 192)), 3)
    truth = 500 * np.exp(0.6 * field / field.std())
    x = rng.poisson(scipy.ndimage.convolve(truth, PSF)).astype(np.float32)
    errors = [stacks.error(applied(x, step(iterations)), truth) for iterations in ("auto", 6, 8, 9, 10, 12)]
    assert errors[0] < 1.05 * min(errors)


@pytest.mark.parametrize(
    ("specimen", "counts", "others"),
    [("beads", 2000, (30, 40)), ("nuclei", 10, (8, 10)), ("filaments", 400, (30, 40, 50))],
)
def test_widefield_stacks_of_beads_nuclei_and_filaments(specimen, counts, others):
    psf = stacks.psf_of("widefield")
    truth, x = stacks.stack(psf, counts, (48, 64, 64), specimen=specimen)
    errors = [stacks.error(applied(x, step(iterations, psf=psf)), truth) for iterations in ("auto", *others)]
    assert errors[0] < 1.1 * min(errors)


def test_the_count_depends_on_neither_the_gain_nor_the_cores(monkeypatch):
    _, x = spots(100)
    expected = count(x)
    monkeypatch.setenv("HALOCONV_THREADS", "1")
    assert count((3 * x + 100).astype("u2"), [step(offset=100)]) == expected
    assert count(x / 65535) == expected
    assert count(x + 7, [{"compute": "x - 7"}, step()]) == expected


def test_a_prepared_call_chooses_for_each_array_and_channel():
    dim, bright = spots(20)[1], spots(300)[1]
    prepared = hc.prepare(step(), device="cpu")
    expected = [applied(x, step(count(x))) for x in (dim, bright)]
    np.testing.assert_array_equal([prepared(dim), prepared(bright)], expected)
    lazy = xr.DataArray(da.from_array(np.stack([dim, bright]), (1, -1, -1)), dims=list("cyx"))
    assert_close(prepared(lazy).values, np.stack(expected))


def test_each_step_of_a_bank_gets_its_own_count_also_with_a_psf_that_varies():
    dim, bright = spots(20)[1], spots(300)[1]
    varying = {"sets": [PSF, PSF], "positions": {0: [0, 95]}}
    bank = {"fixed": step(DEFAULT), "dim": step(psf=varying), "bright": step() | {"of": "bright"}}
    found = choices(dim, [{"bank": bank}], extra_inputs={"bright": bright})
    assert [choice.iterations for choice in found] == [count(dim), count(bright)]


def test_samples_avoid_the_background_holes_and_what_a_mask_excludes(monkeypatch, rng):
    monkeypatch.setattr("haloconv.tuning.samples.SAMPLE_VOXELS", 96**2)
    dim, bright = spots(20)[1], spots(300)[1]
    x = rng.poisson(np.linspace(1, 30, 960), (960, 960)).astype(np.float32)
    x[:192], x[192:384] = 0, np.nan
    x[864:, 96:192] = dim
    assert count(x) == count(dim)
    x[480:576, 480:576] = bright
    assert count(x) > 1.5 * count(dim)
    mask = np.zeros((20, 20), "u1")
    mask[18:, 2:4] = 1
    assert count(x, output={"where": "mask"}, extra_inputs={"mask": mask}) == count(dim)


@pytest.mark.parametrize(
    ("change", "basis"),
    [
        (np.zeros_like, "no signal"),
        (lambda x: x * np.nan, "no signal"),
        (lambda x: x[:30, :30], "no signal"),
        (lambda x: np.random.default_rng(0).poisson(50, x.shape), "no signal"),
        (lambda x: scipy.ndimage.shift(x, (0, 0.5), order=1, mode="nearest"), "no noise"),
        (lambda x: scipy.ndimage.convolve(spots(100)[0], PSF), "no noise"),
    ],
)
def test_samples_that_cannot_tell_give_the_default_with_a_warning(change, basis, caplog):
    x = change(spots(100)[1])
    assert [(choice.iterations, choice.basis) for choice in choices(x)] == [(DEFAULT, basis)]
    np.testing.assert_array_equal(applied(x, step()), applied(x, step(None)))
    assert f"took {DEFAULT}, the default" in caplog.text


def test_bright_sharp_points_dont_hide_the_noise(rng):
    points = scipy.ndimage.gaussian_filter(2e4 * (rng.random((128, 128)) < 0.002), 0.8)
    x = rng.poisson(points + 5).astype(np.float32)
    x[40:50, 40:60] = np.nan
    assert has_white_noise(x)
    assert not has_white_noise((x[1:] + x[:-1]) / 2)


def test_saturated_voxels_dont_mislead_the_search():
    truth, x = spots(100)
    errors = [stacks.error(applied(np.minimum(x, 50), step(iterations)), truth) for iterations in ("auto", 10, 20, 40)]
    assert errors[0] < 1.05 * min(errors)


def test_the_search_ends_before_an_unmatched_rule_diverges():
    truth, x = spots(1e5, 64)
    errors = [stacks.error(applied(x, step(n, algorithm="wiener_butterworth")), truth) for n in ("auto", None)]
    assert errors[0] <= errors[1]


def test_the_search_has_a_limit():
    (choice,) = choices(spots(1e5, 64)[1])
    assert (choice.iterations, choice.basis) == (200, "limit")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"algorithm": "wiener"}, "doesn't iterate"), ({"iterations": "best"}, "expected auto, or a whole number")],
)
def test_refusals(options, message):
    with pytest.raises(hc.JobError, match=message):
        hc.prepare(step(**options))


@pytest.fixture
def channels():
    x = np.stack([spots(20)[1], spots(200)[1]])
    make_zarr("in.zarr", x, dimension_names=list("cyx"))
    return x


def test_parts_keep_the_count_of_the_claim(client, channels, monkeypatch, no_sampling):
    description = job([step(halo="exact")], output={"chunks": [1, 48, 96]}, block=[1, 48, 96])
    plan = hc.plan(description)
    counts = [choice.iterations for choice in plan.design.iterations]
    assert counts == list(map(count, channels))
    assert f"{counts[0]} for steps[0], channel 0" in str(plan)
    assert plan.to_dict()["halo"] == [0, *[2 * 6 * max(counts)] * 2]
    assert f"{counts[1]} for steps[0], channel 1" in str(hc.run(description, client, part="1/3"))

    no_sampling()
    hc.run(description, client, part="2/3")
    # This part chose other counts before the first had made its claim.
    others = tuple(choice._replace(iterations=3) for choice in plan.design.iterations)
    with monkeypatch.context() as patch:
        patch.setattr("haloconv.running.runner.tuned_design", lambda own, **_: with_counts(design_job(own), others))
        assert hc.run(description, client, part="3/3").state == "finished"
    assert recorded() == counts
    assert f"{counts[1]} for steps[0], channel 1" in str(hc.status("out.zarr"))
    assert_close(read("out.zarr"), np.stack([applied(x, step(n)) for x, n in zip(channels, counts)]))
    assert hc.run(description, client).state == "already finished"
    assert hc.verify(description, all=True).ok


def test_open_and_preview_have_the_counts_of_a_run(channels, no_sampling):
    description = job([step()])
    counts = list(map(count, channels))
    expected = applied(channels[1], step(counts[1]))
    preview = hc.preview(description, {"c": 1, "y": "0:8"})
    assert [entry["iterations"] for entry in preview.to_dict()["iterations"]] == counts
    assert_close(preview.after, expected[:8], 1e-3)
    assert preview._repr_png_().startswith(b"\x89PNG")
    opened = hc.open(description)
    no_sampling()
    assert_close(pickle.loads(pickle.dumps(opened))[1], expected)


def test_files_share_one_count_and_later_ones_take_it(client, no_sampling):
    images = {"a": spots(20)[1], "b": spots(30, seed=1)[1], "c": spots(300)[1], "d": spots(200)[1]}
    description = job([step()], "raw/*.zarr", {"path": "out/{name}.zarr"})
    hc.run(job([step()], make_zarr("d.zarr", images["d"]).store.root, {"path": "d-alone.zarr"}), client)
    for name in "ab":
        make_zarr(f"raw/{name}.zarr", images[name])
    hc.run(description, client, part="1/2")
    no_sampling()
    make_zarr("raw/c.zarr", images["c"])
    hc.run(description, client)
    (shared,) = recorded("out/a.zarr")
    for name in "abc":
        assert recorded(f"out/{name}.zarr") == [shared]
        assert_close(read(f"out/{name}.zarr"), applied(images[name], step(shared)))

    # A file that a job of its own has made keeps its own count.
    Path("d.zarr").rename("raw/d.zarr")
    Path("d-alone.zarr").rename("out/d.zarr")
    assert recorded("out/d.zarr") != [shared]
    assert hc.verify(description, all=True).problems == []
