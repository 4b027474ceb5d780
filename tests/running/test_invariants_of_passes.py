"""Any order of runs and mishaps, for a job with several outputs, a mask and arrays that are stored between passes."""

import itertools
import os

import numpy as np
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from tests import reference
from tests.reference import assert_close
from tests.running.test_invariants_of_every_kind import CHUNK, WEIGHTS, Mishaps, read_levels

STEPS = [
    {"reduce": {"statistic": "mean"}, "name": "mean"},
    {"compute": "flat > 1.7", "name": "bright"},
    {"compute": "scaled - mean", "name": "centred"},
    {"bin": {"factor": 2}},
]


class MishapsOfPasses(Mishaps):
    """The job goes on from the plain one's result. One output is made in its first stage, and two in its last."""

    def description(self, overwrite):
        description = super().description(overwrite)
        *first, last = description["steps"]
        description["steps"] = [*first, last | {"name": "scaled"}, *STEPS]
        keys = [{"of": "scaled"}, {"of": "centred", "where": "bright"}, {"chunks": CHUNK // 2}]
        outputs = [{"path": str(path), "overwrite": overwrite, **own} for path, own in zip(self.outputs(), keys)]
        return description | {"output": outputs}

    def outputs(self):
        return {self.results / name: self.frames["f0"] for name in ("scaled.fits", "masked.zarr", "binned.zarr")}

    def assert_right(self, path, frame):
        scaled = reference.convolve(frame, WEIGHTS) * self.flat * self.gain
        centred = scaled - scaled.mean()
        expected = {
            "scaled": scaled,
            "masked": np.where(self.flat > 1.7, centred, 0),
            "binned": centred.reshape(-1, 2, centred.shape[1] // 2, 2).mean((1, 3)),
        }
        assert_close(read_levels(path)[0], expected[path.stem])


def test_any_order_of_runs_and_mishaps(client, folder, monkeypatch):
    # The inputs then have more chunks than their fingerprints sample.
    monkeypatch.setattr("haloconv.array_io.zarr.array._SAMPLED_OBJECTS", 3)
    roots = (f"passes_example{i}" for i in itertools.count())
    examples = int(os.environ.get("HALOCONV_EXAMPLES", 3))
    run_state_machine_as_test(
        lambda: MishapsOfPasses(client, next(roots), "path", "several"),
        settings=settings(max_examples=examples, stateful_step_count=12, phases=[Phase.generate]),
    )
