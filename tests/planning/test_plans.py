"""Plans for volumes that exist only as metadata."""

import math

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import haloconv as hc
from haloconv.planning.grid import BlockGrid
from haloconv.publishing.ranges import Ranges
from haloconv_workers.core.device import Cpu
from tests.helpers import plan

pytestmark = pytest.mark.usefixtures("folder")
GAUSSIAN = [{"gaussian": {"sigma": 2}}]


def planned(shape, chunks, shards=None, steps=GAUSSIAN, **options):
    zarr.create_array("in.zarr", shape=shape, chunks=chunks, shards=shards, dtype="uint16", overwrite=True)
    found = plan(steps, **{"memory": "8GB", "workers": 1, "threads": 2, **options})
    unit = found["output"]["shards"] or found["output"]["chunks"]
    assert all(b % u == 0 or b == n for b, u, n in zip(found["block"], unit, shape))
    return found


def test_a_hundred_terabytes():
    found = planned((20_000, 50_000, 50_000), (128,) * 3)
    assert (found["halos"], found["halo"], found["output"]["bytes"]) == ("read", [8] * 3, 2 * 10**14)
    assert found["tasks"] == found["blocks"] > 10**6
    assert found["decodes"] < 1.5
    assert found["halos_reason"] == "the default"
    assert "free" in found["warnings"][0]


@pytest.mark.parametrize(
    ("shape", "chunks", "shards"),
    [
        ((2000, 2048, 2048), (1, 2048, 2048), None),
        ((2048,) * 3, (8, 8, 8), None),
        ((4096,) * 3, (64,) * 3, (4096,) * 3),
        ((512, 2048, 2048), (128,) * 3, None),
        ((32768, 65536), (1024, 1024), None),
        ((100_000, 100_000), (1, 100_000), None),
    ],
)
def test_awkward_stores_get_a_sensible_plan(shape, chunks, shards):
    found = planned(shape, chunks, shards)
    assert found["decodes"] <= 1.3
    assert 10**6 <= math.prod(found["block"]) <= 2 * 10**8
    assert 32 << 10 <= 4 * math.prod(found["output"]["chunks"]) <= 128 << 20


def test_less_memory_gives_smaller_blocks_and_too_little_a_refusal():
    roomy, tight = (planned((2048,) * 3, (64,) * 3, memory=memory) for memory in ("8GB", "400MB"))
    assert math.prod(tight["block"]) < math.prod(roomy["block"])
    with pytest.raises(
        hc.JobError, match=r"run.memory: one block of 1024x1024x1024 .* needs [\d.]+ GB .* has 1 GB.*smaller run.block"
    ):
        planned((2048,) * 3, (64,) * 3, memory="1GB", block=1024)
    with pytest.raises(hc.JobError, match="rewrite the input, whose chunks decode to 2.15 GB"):
        planned((2048,) * 3, (1024,) * 3, memory="1GB")


def test_a_gpu_trades_threads_for_larger_blocks_when_the_halo_is_large(as_if_on_an_h100):
    steps = [{"richardson_lucy": {"psf": np.ones((21,) * 3), "iterations": 10}}]
    found = planned((4096,) * 3, (128,) * 3, steps=steps, memory="100GB", threads=6, codecs="cpu")
    assert found["threads"] < 6
    assert math.prod(b + 2 * h for b, h in zip(found["block"], found["halo"])) < 5 * math.prod(found["block"])


@pytest.mark.parametrize("device_memory", ["8GB", "16GB"])
def test_a_small_gpu_keeps_room_for_decoded_chunks(as_if_on_an_h100, device_memory):
    found = planned((2048,) * 3, (128,) * 3, threads=8, device_memory=device_memory)
    assert found["decodes"] <= 1.5
    assert found["threads"] > 1


def leaning_deconvolution():
    z, y, x = np.ix_(*(np.arange(n) - n // 2 for n in (63, 31, 31)))
    return [{"deconvolve": {"psf": np.exp(-0.5 * ((z / 7) ** 2 + (y / 3.5) ** 2 + ((x - z / 10) / 3.5) ** 2))}}]


def test_a_small_gpu_reads_one_block_while_it_computes_another(as_if_on_an_h100):
    options = {"steps": leaning_deconvolution(), "threads": 8, "device_memory": "8GB"}
    found, alone = (planned((512, 2048, 2048), (128,) * 3, codecs=codecs, **options) for codecs in ("auto", "gpu"))
    assert (alone["threads"], found["threads"]) == (1, 3)
    assert found["work"] <= 1.25 * alone["work"]
    assert found["decodes"] <= 1.2


@pytest.mark.parametrize(
    ("shape", "run", "cores", "most_work"),
    [
        ((256, 1024, 1024), {}, 8, 1.3),
        ((256, 1024, 1024), {"memory": "4GB"}, 8, 1.9),
        ((256, 1024, 1024), {"threads": 3}, 3, 1.3),
        ((100, 128, 128), {}, 16, 1),
    ],
    ids=["large", "little memory", "three threads", "one block"],
)
def test_sixteen_cores_share_a_few_large_blocks(as_if_on_an_h100, monkeypatch, shape, run, cores, most_work):
    monkeypatch.setattr("haloconv.cluster.resources.visible_devices", lambda _: (Cpu(),))
    options = {"memory": None, "workers": None, "threads": None, **run}
    found = planned(shape, (128,) * 3, steps=leaning_deconvolution(), **options)
    assert (found["workers"], found["threads"] + found["helpers"]) == (2, cores)
    assert found["work"] <= most_work


@pytest.mark.parametrize(
    ("kind", "halo", "advice"),
    [
        ("richardson_lucy", "exact", "give richardson_lucy halo: auto"),
        ("richardson_lucy", "auto", "crop the PSF of richardson_lucy"),
        ("deconvolve", "exact", "give deconvolve halo: auto"),
        ("deconvolve", "auto", "give deconvolve a larger seam, or crop its PSF"),
    ],
)
def test_advice_on_a_wide_halo_names_keys_that_the_step_has(kind, halo, advice):
    step = {kind: {"psf": np.ones((9, 9)), "iterations": 10, "halo": halo}}
    warnings = planned((512, 512), (8, 8), steps=[{"bank": {"only": [step]}}], block=8)["warnings"]
    assert warnings[-1].endswith(f"more memory, or {advice}.")
    with pytest.raises(hc.JobError, match=f"Give it more, or {advice}.$"):
        planned((8192, 8192), (64, 64), steps=[step], block=8192, memory="400MB")


def test_a_plan_shows_as_html_with_its_text_escaped():
    zarr.create_array("<b>.zarr", shape=(9, 9), dtype="uint8")
    html = hc.plan({"input": "<b>.zarr", "steps": GAUSSIAN, "output": "out.zarr"})._repr_html_()
    assert "&lt;b&gt;.zarr" in html
    assert "<b>" not in html


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 5), st.integers(1, 4)), min_size=1, max_size=3))
def test_blocks_tile_the_volume_brick_by_brick(axes):
    grid = BlockGrid(*zip(*axes))
    covered = np.zeros(grid.shape, int)
    for number in range(grid.size):
        covered[grid.region(number).slices()] += 1
        first, brick = grid.brick_of(number)
        assert grid.number(grid.position(number)) == number
        assert first <= number < first + brick.size
    assert (covered == 1).all()


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30))))
def test_ranges_are_a_set(runs):
    ranges, members = Ranges(), {i for start, stop in runs for i in range(start, stop)}
    for run in runs:
        ranges.add(*run)
    assert ({i for run in ranges.runs() for i in range(*run)}, len(ranges)) == (members, len(members))
    assert [i for gap in ranges.gaps(range(5, 25)) for i in gap] == sorted(set(range(5, 25)) - members)
    assert len(ranges.runs()) == sum(i - 1 not in members for i in members)
