"""Any order of runs and mishaps: nothing foreign is lost, and an output that opens is right."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from zarr.core.buffer.cpu import Buffer

import haloconv as hc
from haloconv.stores.remote import Remote
from tests import reference
from tests.helpers import convolution, job, make_zarr, run_until, snapshot
from tests.reference import assert_close

WEIGHTS = [np.array([[1.0, 2, 4], [3, 5, 7]]), np.array([[2.0], [-1], [5]])]
NAMES = ["scan[1].zarr", "scan*.zarr", "scan?.zarr", "scan#1.zarr", "scan 1 µ.zarr"]
STRANGERS = ["notes.txt", "c/0/notes.docx", "deep/er/7", "2024", ".haloconv/notes.txt"]
SHAPE, CHUNK = (16, 12), 4


class OnDisk:
    def __init__(self, root):
        self.url, self.options = os.path.abspath(root), {}

    def objects(self):
        return snapshot(self.url)

    def put(self, key, content):
        Path(self.url, key).parent.mkdir(parents=True, exist_ok=True)
        Path(self.url, key).write_bytes(content)

    def remove(self, key):
        Path(self.url, key).unlink()


class OnS3:
    def __init__(self, root, options):
        import s3fs

        self.url, self.options = f"s3://bucket/{root}", options
        self._fs, self._root = s3fs.S3FileSystem(**options, use_listings_cache=False), f"bucket/{root}"

    def objects(self):
        return {path[len(self._root) + 1 :]: self._fs.cat_file(path) for path in self._fs.find(self._root)}

    def put(self, key, content):
        self._fs.pipe_file(f"{self._root}/{key}", content)

    def remove(self, key):
        self._fs.rm_file(f"{self._root}/{key}")


class Mishaps(RuleBasedStateMachine):
    """The input is scan1.zarr, which several of the output's names would match as patterns."""

    def __init__(self, client, place):
        super().__init__()
        self.client, self.place = client, place
        self.foreign = {}
        self.published = None
        """What the output must hold if it opens."""

    @initialize(name=st.sampled_from(NAMES), seed=st.integers(0, 9))
    def begin(self, name, seed):
        self.name, self.rng = name, np.random.default_rng(seed)
        self.x = self.rng.random(SHAPE)
        self.x[:8, :4] = 0
        self.store_input()

    def store_input(self):
        make_zarr("staged.zarr", self.x, (CHUNK, CHUNK), compressors=None, overwrite=True)
        staged = {f"scan1.zarr/{key}": content for key, content in snapshot("staged.zarr").items()}
        for key in [key for key in self.foreign if key.startswith("scan1.zarr/") and key not in staged]:
            self.place.remove(key)
            del self.foreign[key]
        for key, content in staged.items() - self.foreign.items():
            self.put_foreign(key, content)

    def put_foreign(self, key, content):
        self.place.put(key, content)
        self.foreign[key] = content

    def attempt(self, which, overwrite, part=None, stop_after=None):
        def location(name):
            return {"path": f"{self.place.url}/{name}", "storage_options": self.place.options}

        output = {**location(self.name), "overwrite": overwrite}
        description = job(convolution(WEIGHTS[which]), location("scan1.zarr"), output, block=CHUNK, halos="read")
        try:
            if stop_after:
                report = run_until(self.client, description, stop_after)
            else:
                report = hc.run(description, self.client, part=part)
        except hc.JobError as error:
            has_stranger = any(key.startswith(f"{self.name}/") for key in self.foreign)
            if not (
                ("Even overwrite" in str(error) and has_stranger) or ("another job" in str(error) and not overwrite)
            ):
                raise
        else:
            if report and report.state != "part finished":
                self.published = reference.convolve(self.x, WEIGHTS[which])
                assert f"{self.name}/zarr.json" in self.place.objects()

    @rule(which=st.integers(0, 1), overwrite=st.booleans())
    def run(self, which, overwrite):
        self.attempt(which, overwrite)

    @rule(which=st.integers(0, 1), overwrite=st.booleans(), part=st.sampled_from(["1/2", "2/2", "2/3"]))
    def part(self, which, overwrite, part):
        self.attempt(which, overwrite, part)

    @rule(which=st.integers(0, 1), overwrite=st.booleans(), blocks=st.integers(1, 6))
    def cancel(self, which, overwrite, blocks):
        self.attempt(which, overwrite, stop_after=blocks)

    def own_objects(self):
        start = f"{self.name}/"
        found = self.place.objects().items() - self.foreign.items()
        return {key.removeprefix(start): content for key, content in sorted(found) if key.startswith(start)}

    @rule(step=st.integers(1, 4))
    def purge(self, step):
        """A finished output that loses chunks is in test_invariants_of_every_kind.py."""
        if "zarr.json" not in (objects := self.own_objects()):
            for key in [key for key in objects if key.startswith("c/")][::step]:
                self.place.remove(f"{self.name}/{key}")

    @rule(row=st.integers(0, 3), column=st.integers(0, 2), empty=st.booleans())
    def change_input(self, row, column, empty):
        chunk = np.s_[CHUNK * row : CHUNK * (row + 1), CHUNK * column : CHUNK * (column + 1)]
        self.x[chunk] = 0 if empty else self.rng.random((CHUNK, CHUNK))
        self.store_input()

    @rule(key=st.sampled_from(STRANGERS))
    def drop_a_strangers_file(self, key):
        self.put_foreign(f"{self.name}/{key}", key.encode())

    @precondition(lambda self: any(key.startswith(f"{self.name}/") for key in self.foreign))
    @rule()
    def take_the_strangers_files_away(self):
        for key in [key for key in self.foreign if key.startswith(f"{self.name}/")]:
            self.place.remove(key)
            del self.foreign[key]

    @invariant()
    def nothing_foreign_is_lost_and_what_opens_is_right(self):
        objects = self.place.objects()
        assert objects.items() >= self.foreign.items()
        own = {key: content for key, content in objects.items() if key not in self.foreign}
        assert all(key.startswith(f"{self.name}/") for key in own)
        if f"{self.name}/zarr.json" in own:
            stored = {key.partition("/")[2]: Buffer.from_bytes(content) for key, content in own.items()}
            assert_close(zarr.open_array(zarr.storage.MemoryStore(stored), mode="r")[...], self.published)


@pytest.mark.parametrize("store", ["folder", pytest.param("s3", marks=pytest.mark.xdist_group("s3"))])
def test_any_order_of_runs_and_mishaps(request, client, folder, monkeypatch, store):
    monkeypatch.setattr(Remote, "rewrite_seconds", 0.0)
    # The input then has more chunks than its fingerprint samples.
    monkeypatch.setattr("haloconv.array_io.zarr.array._SAMPLED_OBJECTS", 3)
    roots = (f"mishaps-{i}" for i in itertools.count())

    def machine():
        root = next(roots)
        return Mishaps(client, OnDisk(root) if store == "folder" else OnS3(root, request.getfixturevalue("s3")))

    # Shrinking a failure would take many minutes.
    examples = int(os.environ.get("HALOCONV_EXAMPLES", 8 if store == "folder" else 2))
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=14, phases=[Phase.generate])
    )
