"""`verify` on jobs with hidden arrays, several outputs and tables."""

import numpy as np
import pyarrow.parquet
import pytest
import zarr

import haloconv as hc
from haloconv.inspecting import checker, regions
from haloconv.steps import reduce_reference
from haloconv.steps.reference import Exact, ValueSampler, exact_result
from haloconv_workers.core.region import Region
from haloconv_workers.steps.reduction.step import Reduce
from tests.helpers import job, make_zarr

pytestmark = pytest.mark.usefixtures("folder")
STEPS = [
    {"bin": {"factor": 16, "statistic": "median"}},
    {"resample": {"like": "input"}},
    {"compute": "input - x", "name": "flat"},
    {"reduce": {"statistic": "mad"}, "name": "mad"},
    {"compute": "flat / mad", "name": "ratio"},
    {"peaks": {"above": 4, "size": 5, "measure": "flat"}},
]


@pytest.fixture
def finished(client, rng):
    make_zarr("in.zarr", rng.normal(100, 5, (150, 170)).astype("f4"), (64, 64), dimension_names=["y", "x"])
    outputs = [
        {"path": "ratio.ome.zarr", "of": "ratio", "pyramid": 2},
        {"path": "peaks.parquet"},
        {"path": "peaks.csv"},
    ]
    description = job(STEPS, {"path": "in.zarr", "select": {"y": "7:140"}}) | {"output": outputs}
    assert hc.verify(description).problems[1].endswith("peaks.parquet is not there. Run this job first.")
    hc.run(description, client)
    return description


def test_each_output_is_checked_from_the_input_and_a_statistic_is_computed_once(finished, monkeypatch):
    monkeypatch.setattr(regions, "_SAMPLE_VALUES", 256)
    sizes = []
    read = checker._read_exactly
    monkeypatch.setattr(checker, "_read_exactly", lambda *given: sizes.append(given[-1].size) or read(*given))
    verdict = hc.verify(finished)
    assert (verdict.problems, verdict.regions) == ([], 3 * 11 + 8)
    assert sum(sizes) < 4 * 150 * 170
    assert hc.verify(finished, all=True).problems == []

    table = pyarrow.parquet.read_table("peaks.parquet")
    rows = table.to_pydict()
    first = [rows["y"][0], rows["x"][0]]
    added = {name: [*column, column[-1]] for name, column in rows.items()} | {
        "y": [*rows["y"], 139],
        "x": [*rows["x"], 169],
    }
    for changed, fault in (
        ({name: column[1:] for name, column in rows.items()}, f"it lacks a row at {first}"),
        (added, "it should have no row at [139, 169]"),
        (rows | {"flat": [1.01 * value for value in rows["flat"]]}, f"its flat at {first} is"),
        ({name: column[::-1] for name, column in rows.items()}, "not in the order"),
    ):
        pyarrow.parquet.write_table(table.from_pydict(changed, table.schema), "peaks.parquet")
        assert fault in hc.verify(finished, all=True).problems[0]
    zarr.open_array("ratio.ome.zarr/0")[...] *= 1.05
    assert "is wrong" in hc.verify(finished).problems[0]


def test_a_table_of_a_statistic(client, rng):
    make_zarr("in.zarr", rng.random((3, 10, 12)), dimension_names=list("tyx"))
    description = job(
        [{"reduce": {"statistic": "std"}}], {"path": "in.zarr", "select": {"t": [2, 0]}}, {"path": "out.csv"}
    )
    hc.run(description, client)
    assert hc.verify(description).to_dict().items() >= {"values": 2, "problems": []}.items()


@pytest.mark.parametrize(
    ("statistic", "percent"), [("median", None), ("mad", None), ("percentile", 99.3), ("percentile", 100)]
)
def test_the_reference_sorts_more_voxels_than_it_holds(monkeypatch, rng, statistic, percent):
    monkeypatch.setattr(reduce_reference, "_PIECE_VOXELS", 40)
    monkeypatch.setattr(reduce_reference, "_SORTED_VOXELS", 40)
    for x in (rng.normal(size=1000), rng.integers(0, 3, 1000) * 1.0, np.arange(1000.0) % 32, np.sort(rng.random(1000))):
        x[::7] = np.nan
        source = ValueSampler(lambda box, x=x: Exact(x[box.slices()], np.ones(box.shape)), x.dtype, True)
        (result,) = exact_result(Reduce(statistic, (0,), x.size, percent), source, x.shape, Region.whole((1,))).values
        sorted_values = np.abs(x - np.nanmedian(x)) if statistic == "mad" else x
        assert result == pytest.approx(np.nanpercentile(sorted_values, percent or 50), 1e-12)
