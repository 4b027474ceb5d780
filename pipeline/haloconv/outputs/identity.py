"""Decides whether what lies at the output path was made by the same job, from the same input."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from haloconv.base.urls import is_url, redacted
from haloconv.inputs import inventory
from haloconv.inputs.inventory import InputState, Inventory, Needed
from haloconv.inputs.opening import Sources, open_input, open_sources
from haloconv.job.model import Job
from haloconv.outputs.ledger import Claim, Fingerprint
from haloconv_workers.core.errors import JobError, RunError

_PARTS = {"steps": "its steps or weights", "input": "its input", "output": "its output settings"}


class Comparison(NamedTuple):
    differences: tuple[str, ...]
    """In words. There are none if it is the same job."""
    changed: frozenset[int] = frozenset()
    """For the same job, the entries of the input's state that have changed. Blocks that read them are stale."""


def _backgrounds(steps: Any) -> Iterator[Any]:
    """Every `background` in steps that are given as plain data."""
    if isinstance(steps, dict) and steps.get("background") is not None:
        yield steps["background"]
    for item in steps.values() if isinstance(steps, dict) else steps if isinstance(steps, list) else ():
        yield from _backgrounds(item)


@dataclass(frozen=True)
class Identity:
    """What tells this job from any other."""

    job: Job
    fingerprint: Fingerprint
    weights: str
    """A digest of the weights as the steps use them, after every treatment."""
    steps: Any
    """The job's steps, as the provenance records them."""
    sources: Sources
    needed: Sequence[Needed]
    """What the job reads of each image."""
    halves_holes: bool
    """Whether its pyramid leaves holes out of the means."""
    inventory: Inventory | None = None
    """None until the input is listed. Only its sample is compared then."""

    @property
    def _path(self) -> str:
        return redacted(self.job.input.path)

    def listed(self) -> Identity:
        with reading_input(self.job, self.sources):
            return dataclasses.replace(self, inventory=Inventory.take(self._path, self.sources, self.needed))

    def input_changes(self) -> frozenset[int]:
        """Open, sample and list the input again. Returns the entries of its state that have changed."""
        assert self.inventory is not None
        before = self.inventory.state
        try:
            sources = open_sources(self.job.input, self.job.extra_inputs, self.job.place, self.job.by_name)
            with reading_input(self.job, sources):
                same_sample = inventory.fingerprint_of(sources) == self.fingerprint["input"]
                now = Inventory.take(self._path, sources, self.needed).state
        except JobError as error:
            raise RunError(f"The input can't be checked before publishing. {error}") from error
        changes = before.changes(now, moved=False) if now.form == before.form else set()
        if not changes and not (same_sample and now.form == before.form):
            return frozenset(range(len(before.sizes)))
        return frozenset(changes)

    def _is_here(self, path: str) -> bool:
        if is_url(path) or is_url(self._path):
            return path == self._path
        return os.path.realpath(path) == os.path.realpath(self._path)

    def _input_at(self, path: str) -> Sources | None:
        """An earlier input, if it still exists. Our credentials go to no other kind of store, and no other server."""
        origins = [url.split("/")[: 3 if url.startswith("http") else 1] for url in (path, self._path) if is_url(url)]
        if is_url(path) and origins != [origins[0]] * 2:
            return None
        with contextlib.suppress(JobError):
            return self.sources._replace(
                main=open_input(self.job.input.model_copy(update={"path": path}), self.job.place, self.job.by_name)
            )
        return None

    def _compare_input(self, stored: InputState, finished: bool) -> Comparison:
        assert self.inventory is not None
        here = self._is_here(stored.path)
        changed = frozenset(stored.changes(self.inventory.state, moved=False))
        if changed and not here:
            if self._input_at(stored.path) and not inventory.is_sampled_whole(self.sources):
                return Comparison((f"its input, which was {stored.path}",))
            changed = frozenset(stored.changes(self.inventory.state, moved=True))
        if changed and finished and not inventory.is_sampled_whole(self.sources):
            return Comparison(("its input, part of which has been written since",))
        return Comparison((), frozenset() if finished else changed)

    def _differences(self, fingerprint: Any, weights: str | None) -> list[str]:
        """The parts that differ."""
        found = fingerprint if isinstance(fingerprint, dict) else {}
        parts = [part for part in _PARTS if found.get(part) != self.fingerprint[part]]
        return ["steps", *parts] if "steps" not in parts and weights not in (None, self.weights) else parts

    def compare_finished(self, provenance: dict[str, Any]) -> Comparison:
        parts = self._differences(provenance.get("fingerprint"), provenance.get("weights"))
        is_first_version = provenance.get("version") == 1
        # Version 1 has no digest of the treated weights, and its fingerprint leaves out a background of 0.
        if (
            is_first_version
            and not parts
            and [*_backgrounds(provenance["job"]["steps"])] != [*_backgrounds(self.steps)]
        ):
            parts = ["steps"]
        if is_first_version and not parts and self.halves_holes and provenance["filled"]:
            return Comparison(("its pyramid, whose means took the fill value for data",))
        if parts or self.inventory is None:
            return Comparison(tuple(_PARTS[part] for part in parts))
        if not is_first_version:
            return self._compare_input(InputState.from_json(provenance["input"]), finished=True)
        # Version 1 has no listing either, but an input that is still at its old path can be listed now.
        path = provenance["job"]["input"]["path"]
        if self._is_here(path) or not (sources := self._input_at(path)):
            return Comparison(())
        with reading_input(self.job, sources):
            return self._compare_input(Inventory.take(path, sources, self.needed).state, finished=True)

    def compare_unfinished(self, claim: Claim, input_failed: bool) -> Comparison:
        """`input_failed` says that a run stopped on damaged input. Restoring that may have changed the sample."""
        parts = self._differences(claim.fingerprint, claim.weights)
        stored = claim.input
        restored = bool(
            parts == ["input"] and input_failed and stored and stored.form == inventory.form_of(self.sources)
        )
        if parts and not restored:
            return Comparison(tuple(_PARTS[part] for part in parts))
        if stored is None or self.inventory is None:
            return Comparison(())
        if restored and None in self.inventory.listings:
            return Comparison((), frozenset(range(len(stored.sizes))))
        return self._compare_input(stored, finished=False)


@contextlib.contextmanager
def reading_input(job: Job, sources: Sources) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(
            f"{job.place('input')}: can't read {sources.roots}: {error.strerror}. Restore it, or check its access."
        ) from error
