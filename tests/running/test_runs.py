"""Zarr to Zarr on real Dask workers gives the whole-array answer."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import haloconv as hc
from tests import reference
from tests.helpers import IDENTITY, convolution, job, make_zarr, plan, read, run, snapshot
from tests.reference import MODES, assert_close
from tests.workers.engines.test_conformance import blocked_chains

pytestmark = pytest.mark.usefixtures("folder")
routes = pytest.mark.parametrize("halos", ["overlap", "read"])


@routes
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_across_seams(client, device, rng, halos, mode):
    x, weights = rng.integers(0, 4000, (13, 30, 21), np.uint16), rng.random((3, 4, 5))
    make_zarr("in.zarr", x, (4, 8, 10))
    report = run(
        client, convolution(weights, mode=mode, cval=7, origin=[1, -1, 0]), halos=halos, block=[8, 8, 10], device=device
    )
    assert (report["blocks_computed"], report["plan"]["halos"], report["plan"]["device"]) == (24, halos, device)
    assert_close(read("out.zarr"), reference.convolve(x, weights, mode, 7, [1, -1, 0]))


@routes
@settings(max_examples=20)
@given(case=blocked_chains(), sizes=st.lists(st.integers(1, 8), min_size=9, max_size=9))
def test_any_blocking_equals_the_whole_array(client, rng, halos, case, sizes):
    shape, _, drawn = case
    x = rng.random(shape)
    steps = [
        convolution(rng.random(step["size"]), **{k: v for k, v in step.items() if k != "size"})[0] for step in drawn
    ]
    chunks, stored, block = (tuple(sizes[i : i + len(shape)]) for i in (0, 3, 6))
    make_zarr("in.zarr", x, chunks, overwrite=True)
    run(client, steps, output={"chunks": stored, "overwrite": True}, halos=halos, block=[max(3, n) for n in block])
    assert zarr.open_array("out.zarr").chunks == stored
    assert_close(read("out.zarr"), reference.chain(x, steps))


@pytest.mark.parametrize("mode", ["wrap", "mirror"])
def test_overlap_in_several_windows(client, rng, monkeypatch, mode):
    monkeypatch.setattr("haloconv.planning.search._MOST_BLOCKS_IN_A_GRAPH", 4)
    x, weights = rng.random((33, 41)), rng.random((5, 7))
    make_zarr("in.zarr", x, (8, 8))
    run(client, convolution(weights, mode=mode), halos="overlap", block=8)
    assert_close(read("out.zarr"), reference.convolve(x, weights, mode))


@routes
def test_small_chunks_into_shards_lose_nothing(client, rng, halos):
    x, weights = rng.random((16, 16)), rng.random((3, 3))
    make_zarr("in.zarr", x, (2, 2))
    report = run(client, convolution(weights), output={"shards": [8, 8]}, halos=halos, block=2)
    assert (report["plan"]["block"], zarr.open_array("out.zarr").shards) == ([8, 8], (8, 8))
    assert_close(read("out.zarr"), reference.convolve(x, weights))


FORMS = [{"zarr_format": 2}, {"zarr_format": 3}, {"zarr_format": 3, "shards": (16, 24)}]


@pytest.mark.parametrize("source", FORMS)
@pytest.mark.parametrize("target", [{}, {"zarr_format": 2}, {"zarr_format": 3, "shards": "none"}, {"shards": [24, 16]}])
def test_formats_keep_names_attributes_and_fill(client, rng, source, target):
    x, attributes = rng.random((30, 40), np.float32), {"units": "K", "nested": {"a": [1, 2]}}
    names = {"dimension_names": ["y", "x"]} if source["zarr_format"] == 3 else {}
    stored = attributes if names else {**attributes, "_ARRAY_DIMENSIONS": ["y", "x"]}
    make_zarr("in.zarr", x, (8, 8), fill_value=-1, attributes=stored, **names, **source)
    run(client, IDENTITY, output=target, block=16)
    out = zarr.open_array("out.zarr")
    np.testing.assert_array_equal(out[...], x)
    zarr_format = target.get("zarr_format", 3 if target else source["zarr_format"])
    shards = (24, 16) if target.get("shards") == [24, 16] else None if target else source.get("shards")
    assert (out.metadata.zarr_format, out.chunks, out.shards, out.fill_value) == (zarr_format, (8, 8), shards, -1)
    assert list(out.attrs["_ARRAY_DIMENSIONS"] if zarr_format == 2 else out.metadata.dimension_names) == ["y", "x"]
    assert {key: out.attrs[key] for key in attributes} == attributes


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "compressor", ["none", "zstd", "gzip", "blosc", {"name": "blosc-lz4", "level": 3, "shuffle": "bit"}]
)
def test_other_readers_read_every_compressor(client, folder, rng, zarr_format, compressor):
    x = rng.integers(0, 99, (20, 20), np.int16)
    make_zarr("in.zarr", x, (8, 8))
    run(client, IDENTITY, output={"compressor": compressor, "zarr_format": zarr_format, "dtype": "int16"})
    np.testing.assert_array_equal(read("out.zarr"), x)
    np.testing.assert_array_equal(ts.open(f"file://{folder}/out.zarr/").result().read().result(), x)


@pytest.mark.parametrize("names", ["cyx", "tyx", "yxc", ("band", "lat", "lon")])
def test_nothing_leaks_across_time_or_channel(client, rng, names):
    x, batch = rng.random((9, 10, 11)), 2 if names == "yxc" else 0
    make_zarr("in.zarr", x, (4, 4, 4), dimension_names=list(names))
    run(client, [{"gaussian": {"sigma": 1}}])
    for plane, result in zip(np.moveaxis(x, batch, 0), np.moveaxis(read("out.zarr"), batch, 0)):
        assert_close(result, hc.gaussian_filter(plane, 1, device="cpu"))


def test_clipped_values_and_nans_are_counted(client, device):
    make_zarr("in.zarr", np.float32([200] * 4 + [0] * 4 + [np.nan] + [0] * 3), (4,), fill_value=9)
    report = run(client, convolution([0, 3, 0]), output={"dtype": "uint8", "nodata": 9}, block=4, device=device)
    assert read("out.zarr").tolist() == [255] * 4 + [0] * 4 + [9] + [0] * 3
    assert (report["clipped"], report["nan_filled"]) == (4, 1)


def test_weights_from_a_file_beside_the_job(client, rng, folder, monkeypatch):
    x, weights = rng.random((20, 20)), rng.random((3, 4))
    make_zarr("my data/in.zarr", x)
    np.save("my data/w.npy", weights)
    (folder / "my data/job.yaml").write_text(
        "input: in.zarr\nsteps:\n  - correlate: {weights: w.npy}\noutput: out.zarr\n"
    )
    hc.run("my data/job.yaml", client)
    assert_close(read("my data/out.zarr"), reference.correlate(x, weights))


@routes
@pytest.mark.parametrize(("fill", "shards"), [(0, None), (np.nan, None), (5, (64, 64))])
def test_blocks_of_absent_chunks_are_not_computed(client, rng, halos, fill, shards):
    x, weights = np.full((64, 64), fill, np.float64), np.float64([[1, 2, 3], [4, 5, 6], [7, 2, 2]]) / 32
    x[:6, :6] = rng.random((6, 6))
    make_zarr("in.zarr", x, (8, 8), fill_value=fill, shards=shards)
    report = run(client, convolution(weights), output={"shards": "none"}, block=16, halos=halos)
    assert (report["blocks_computed"], report["blocks_skipped"]) == (1, 15)
    assert_close(read("out.zarr"), reference.convolve(x, weights))


@pytest.mark.parametrize(("fill", "options"), [(0, {"mode": "constant", "cval": 1}), (2, {})])
def test_absent_chunks_are_computed_when_the_result_is_not_the_fill_value(client, fill, options):
    x = np.full((16, 16), fill, np.float64)
    make_zarr("in.zarr", x, (8, 8), fill_value=fill)
    run(client, convolution(np.ones((3, 3)), **options), block=8)
    assert_close(read("out.zarr"), reference.convolve(x, np.ones((3, 3)), **options))


@pytest.mark.parametrize("shards", [None, (16, 16)])
def test_missing_chunks_can_be_an_error(client, shards):
    x = np.ones((16, 16))
    x[8:, :8] = 0
    make_zarr("in.zarr", x, (8, 8), shards=shards)
    with pytest.raises(
        hc.RunError, match=r"\[1, 0\] of shard .*c/0/0 is missing" if shards else r"in.zarr/c/1/0 is missing"
    ):
        run(client, IDENTITY, source={"path": "in.zarr", "missing_chunks": "error"})


def test_a_plan_touches_nothing_and_says_why(rng, folder):
    make_zarr("in.zarr", rng.random((300, 300), np.float32), (100, 100))
    before = snapshot(folder)
    found = plan([*convolution(rng.random((41, 41))), {"gaussian": {"sigma": 2}}, *convolution(rng.random((3, 3)))])
    assert [step["methods"][0]["method"] for step in found["steps"]] == ["patch_fft", "separable", "direct"]
    assert "least estimated time" in found["steps"][0]["methods"][0]["reason"]
    assert found["halo"] == [29, 29]
    assert snapshot(folder) == before
    assert not (folder / "out.zarr").exists()


def test_the_current_client_is_used(client, rng):
    make_zarr("in.zarr", rng.random((8, 8)))
    with client.as_current():
        assert hc.run(job(IDENTITY)).to_dict()["plan"]["workers"] == 2


@pytest.mark.parametrize("by", ["address", "file"])
def test_a_scheduler_named_in_the_job_is_used(client, rng, by):
    make_zarr("in.zarr", x := rng.random((8, 8)))
    Path("scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    assert (
        run(None, IDENTITY, scheduler=client.scheduler.address if by == "address" else "scheduler.json")["plan"][
            "workers"
        ]
        == 2
    )
    np.testing.assert_array_equal(read("out.zarr"), x)


@pytest.mark.gpu
def test_blocks_of_one_shape_share_their_plans(client, rng):
    make_zarr("in.zarr", rng.random((16, 200, 200), np.float32), (1, 200, 200))
    counters = run(client, convolution(rng.random((19, 19)), method="patch_fft"), device="cuda", block=[1, 200, 200])[
        "counters"
    ]
    assert counters["plan_misses"] <= 4
    assert counters["plan_hits"] >= 12
    assert counters["spectrum_misses"] <= 2
