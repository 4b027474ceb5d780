"""Any order of runs and mishaps, for every kind of input and output.

An output that opens is either what it was before a run, or right for the job as it is now. It is never a mixture.
"""

import itertools
import os
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from astropy.io import fits
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import haloconv as hc
from tests import reference
from tests.helpers import convolution, job, make_zarr, run_until, snapshot
from tests.reference import assert_close

WEIGHTS = np.array([[1.0, 2, 4], [3, 5, 7]])
SHAPE, CHUNK = (16, 12), 4
KINDS = [
    ("path", "out.ome.tif"),
    ("path", "{name}.fits"),
    ("path", "{name}.zarr"),
    ("dask", "pyramid.ome.zarr"),
    ("numpy", "out.fits"),
    ("path", "out.ome.tif+pyramid.ome.zarr+out.zarr"),
]
"""How the input and the extra input are given, and the names of the outputs. Several outputs get a computed mask."""
FUNCTION = "import {helper}\n\ndef scale(x):\n    return x * {helper}.GAIN\n"


def read_levels(path):
    """The levels of an output, or None if it doesn't open."""
    if path.suffix != ".zarr":
        return [tifffile.imread(path) if path.suffix == ".tif" else fits.getdata(path)] if path.exists() else None
    if not (path / "zarr.json").exists():
        return None
    root = zarr.open(path, mode="r")
    return [root[...]] if isinstance(root, zarr.Array) else [root[level][...] for level in "01"]


class Mishaps(RuleBasedStateMachine):
    """The job convolves a frame, multiplies it by an extra input, and calls a function that imports a helper."""

    def __init__(self, client, root, given_as, output):
        super().__init__()
        self.client, self.root, self.given_as, self.output = client, Path(root).absolute(), given_as, output
        self.names = output.split("+")
        self.sources, self.results = self.root / "sources", self.root / "results"
        self.frames = {}
        self.damaged = set()

    @initialize(seed=st.integers(0, 9))
    def begin(self, seed):
        self.rng = np.random.default_rng(seed)
        self.results.mkdir(parents=True)
        self.add_frame()
        self.flat = self.store("flat.zarr")
        self.edit_helper()
        (self.sources / f"{self.root.name}_function.py").write_text(FUNCTION.format(helper=f"{self.root.name}_helper"))

    def store(self, name):
        values = self.rng.random(SHAPE, np.float32) + 1
        make_zarr(self.sources / name, values, (CHUNK, CHUNK), compressors=None)
        return values

    def rewrite_chunk(self, name, values, row):
        chunk = np.s_[CHUNK * row : CHUNK * (row + 1), :CHUNK]
        values[chunk] = self.rng.random((CHUNK, CHUNK)) + 1
        zarr.open_array(self.sources / name)[chunk] = values[chunk]

    def given(self, name, values):
        if self.given_as == "path":
            return name
        return da.from_zarr(str(self.sources / name)) if self.given_as == "dask" else values

    def description(self, overwrite):
        steps = [*convolution(WEIGHTS), {"compute": "x * flat"}]
        steps.append({"function": {"call": f"{self.root.name}_function:scale", "halo": 0}})
        outputs = [
            {"path": str(self.results / name), "overwrite": overwrite} | ({"pyramid": 2} if "pyramid" in name else {})
            for name in self.names
        ]
        if len(outputs) > 1:
            steps = [{"compute": "flat > 1.3", "name": "mask"}, steps[0] | {"of": "input"}, *steps[1:]]
        output = [own | {"where": "mask"} for own in outputs] if len(outputs) > 1 else outputs[0]
        source = "frames/*.zarr" if "{name}" in self.output else self.given("frames/f0.zarr", self.frames["f0"])
        extra_inputs = {"flat": self.given("flat.zarr", self.flat)}
        return job(steps, source, block=CHUNK, halos="read") | {"extra_inputs": extra_inputs, "output": output}

    def outputs(self):
        frames = self.frames.items()
        return {self.results / path.replace("{name}", name): frame for path in self.names for name, frame in frames}

    def assert_right(self, path, frame):
        expected = reference.convolve(frame, WEIGHTS) * self.flat * self.gain
        if len(self.names) > 1:
            expected *= self.flat > 1.3
        for level in read_levels(path):
            assert_close(level, expected)
            expected = expected.reshape(-1, 2, expected.shape[1] // 2, 2).mean((1, 3))

    @staticmethod
    def stored(path):
        """The content of an output, apart from a ledger."""
        if path.is_file():
            return path.read_bytes()
        return {key: content for key, content in snapshot(path).items() if not key.startswith(".haloconv")}

    def attempt(self, overwrite, run):
        """`run` takes the job, and returns its report unless it was stopped."""
        before = {path: self.stored(path) for path in self.outputs()}
        sources = {key: content for key, content in snapshot(self.sources).items() if "__pycache__" not in key}
        report = None
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.sources)
            try:
                report = run(self.description(overwrite))
            except hc.JobError as error:
                if overwrite or "overwrite" not in str(error):
                    raise
                assert before == {path: self.stored(path) for path in self.outputs()}
        assert snapshot(self.sources).items() >= sources.items()
        for path, frame in self.outputs().items():
            is_changed = self.stored(path) != before[path]
            if (report and report.state != "part finished") or (is_changed and read_levels(path)):
                self.assert_right(path, frame)
                self.damaged.discard(path)

    @rule(overwrite=st.booleans())
    def run(self, overwrite):
        self.attempt(overwrite, lambda description: hc.run(description, self.client))

    @rule(overwrite=st.booleans(), part=st.sampled_from(["1/2", "2/2"]))
    def part(self, overwrite, part):
        self.attempt(overwrite, lambda description: hc.run(description, self.client, part=part))

    @rule(overwrite=st.booleans(), blocks=st.integers(1, 11))
    def cancel(self, overwrite, blocks):
        self.attempt(overwrite, lambda description: run_until(self.client, description, blocks))

    @rule(row=st.integers(0, 3))
    def change_input(self, row):
        self.rewrite_chunk("frames/f0.zarr", self.frames["f0"], row)

    @rule(row=st.integers(0, 3))
    def change_extra_input(self, row):
        self.rewrite_chunk("flat.zarr", self.flat, row)

    @rule()
    def edit_helper(self):
        self.gain = int(self.rng.integers(100, 999))
        (self.sources / f"{self.root.name}_helper.py").write_text(f"GAIN = {self.gain}\n")

    @precondition(lambda self: "{name}" in self.output and len(self.frames) < 3)
    @rule()
    def add_frame(self):
        name = f"f{len(self.frames)}"
        self.frames[name] = self.store(f"frames/{name}.zarr")

    @rule(step=st.integers(1, 4))
    def purge(self, step):
        """Chunks go from finished and unfinished outputs, and from hidden stores."""
        for chunk in sorted(self.results.glob("**/c/*/*"))[::step]:
            chunk.unlink()

    @rule()
    def cut_a_finished_file(self):
        path = next(iter(self.outputs()))
        if path.is_file() and path not in self.damaged:
            os.truncate(path, path.stat().st_size * 3 // 4)
            self.damaged.add(path)

    def teardown(self):
        self.run(overwrite=False)
        self.run(overwrite=True)
        assert set(self.results.iterdir()) == set(self.outputs())


@pytest.mark.parametrize("kind", range(len(KINDS)), ids=["-".join(kind) for kind in KINDS])
def test_any_order_of_runs_and_mishaps(client, folder, monkeypatch, kind):
    # The inputs then have more chunks than their fingerprints sample.
    monkeypatch.setattr("haloconv.array_io.zarr.array._SAMPLED_OBJECTS", 3)
    roots = (f"kind{kind}_example{i}" for i in itertools.count())
    examples = int(os.environ.get("HALOCONV_EXAMPLES", 3))
    run_state_machine_as_test(
        lambda: Mishaps(client, next(roots), *KINDS[kind]),
        settings=settings(max_examples=examples, stateful_step_count=12, phases=[Phase.generate]),
    )
