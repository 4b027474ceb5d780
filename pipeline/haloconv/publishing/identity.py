"""Decides whether what lies at the output path was made by the same job, from the same input.

A job's *fingerprint* describes its settings and a sample of its input. The input's *state* has digests of the sizes and
versions of its objects. Each *entry* of the state covers some of them, and so shows which blocks a change affects.

When in doubt, it is another job: evidence that is missing never counts as a match.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from haloconv.base.json_checks import of_type
from haloconv.base.urls import is_url, redacted
from haloconv.base.version import release_number
from haloconv.inputs.collection import Collection, collect, files_by_stem
from haloconv.inputs.described import sampled_images, take_samples
from haloconv.inputs.inventory import InputState, Inventory
from haloconv.inputs.model.reads import Read
from haloconv.inputs.opening import Sources, open_input, open_sources
from haloconv.job.model import Job
from haloconv.publishing import migration
from haloconv.publishing.fingerprint import Fingerprint, Recipe, differing_parts, in_words, input_parts
from haloconv.publishing.ledger import Claim
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError, RunError

LATER_STAGES = -1
"""Among the changed entries, this is none of the input's. It marks the passes that read other passes as stale."""

_PROVENANCE_DIGESTS = 16
"""The number of digests into which a provenance folds the listing of the input."""
_UNCHECKED = "The input can't be checked before publishing"


class Comparison(NamedTuple):
    """How a job compares with the one that wrote an output."""

    differences: tuple[str, ...]
    """The differences, as they follow the words "which differs in". There are none if it is the same job."""
    changed: frozenset[int] = frozenset()
    """For the same job, the entries of the input's state that have changed. Blocks that read them are stale."""


_DAMAGED_LEDGER = Comparison(("its ledger, which is damaged",))


class _Gap(NamedTuple):
    """Something that a job reads, in which a change could go unnoticed."""

    cause: str
    remedy: str


@dataclass(frozen=True)
class Identity:
    """The identity of a job tells it from any other: its fingerprint, and the listing of its input."""

    recipe: Recipe
    fingerprint: Fingerprint
    reads: Sequence[Read]
    """The reads of the images of `sources`, in order."""
    hidden_code: Sequence[Read] = ()
    """The reads of the user's code that the fingerprint may not cover in full."""
    inventory: Inventory | None = None
    """The listing of the input. Until that is taken it is None, and only the fingerprint is compared."""
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    """A random name, by which a run knows its own output where nothing else shows that the input is the same."""

    @property
    def job(self) -> Job:
        return self.recipe.job

    @property
    def sources(self) -> Sources:
        return self.recipe.sources

    @property
    def _path(self) -> str:
        return redacted(self.job.input.path)

    @property
    def _specs(self) -> dict[str, Input]:
        """The settings of each input, by its key in the job."""
        return {"input": self.job.input} | {
            f"extra_inputs.{name}": spec for name, spec in self.job.extra_inputs.items()
        }

    def listed(self) -> Identity:
        """This identity with a listing of the inputs as they are now."""
        with reading_input(self.job, self.sources):
            inventory = Inventory.take(self._path, self.reads, sampled_images(self.sources), self.run)
        if self.hidden_code:
            inventory = dataclasses.replace(inventory, state=inventory.state._replace(unchecked=self.run))
        return dataclasses.replace(self, inventory=inventory)

    def for_provenance(self) -> dict[str, Any]:
        """The keys of a provenance that `compare_finished` reads."""
        assert self.inventory is not None
        return {"fingerprint": self.fingerprint, "input": self.inventory.state.folded(_PROVENANCE_DIGESTS)._asdict()}

    def _reopened(self) -> Sources:
        """The inputs as they are now. A file that has come to match the input's pattern since is left out."""
        job = self.job
        main = self.sources.main
        if not (isinstance(main, Collection) and main.named_by == "file"):
            return open_sources(job.input, job.extra_inputs, job.where, job.by_name)
        paths = files_by_stem(job.input.path)
        if gone := [name for name in main.members if name not in paths]:
            raise JobError(f"{gone[0]} no longer matches {self._path}.", "Put it back.")
        first, *others = (job.input.model_copy(update={"path": paths[name]}) for name in main.members)
        opened = open_sources(first, job.extra_inputs, job.where)
        members = [opened.main, *(open_input(spec, job.where) for spec in others)]
        return opened._replace(main=collect(dict(zip(main.members, members)), "file", main.root))

    def input_changes(self) -> frozenset[int]:
        """Open, sample and list the inputs again. Returns the entries of their state that have changed."""
        assert self.inventory is not None
        before = self.inventory.state
        everything = frozenset(range(len(before.sizes)))
        try:
            sources = self._reopened()
            with reading_input(self.job, sources):
                parts = differing_parts(
                    self.fingerprint, self.fingerprint | input_parts(sources, take_samples(sources))
                )
                if set(parts) - {"sample"}:
                    return everything
                reads = [dataclasses.replace(read, image=image) for read, image in zip(self.reads, sources.images)]
                now = Inventory.take(self._path, reads, sampled_images(sources), self.run).state
        except JobError as error:
            raise RunError(f"{_UNCHECKED}: {error.cause}", error.remedy, error.where) from error
        except (OSError, ValueError) as error:
            raise RunError(f"{_UNCHECKED}: {error}") from error
        changed = before.changes(now)
        # If the sample differs and the listing doesn't say where, no block can be trusted.
        is_explained = changed and self._listing_tells_all()
        return everything if parts and not is_explained else changed

    def _listing_tells_all(self) -> bool:
        """True if the listing shows any change to the inputs' values. An array from Python also depends on code."""
        assert self.inventory is not None
        is_stored = all(spec.array is None for spec in self._specs.values())
        return is_stored and all(found.objects for found in self.inventory.evidence)

    def _gaps(self) -> list[_Gap]:
        """The gaps in the evidence, but for those in inputs that the job says are unchanged."""
        assert self.inventory is not None
        specs = self._specs
        gaps = [
            _Gap(
                f"a change to {read.role} could go unnoticed, since {read.unseen}",
                "import its modules by name, and give it data as extra inputs",
            )
            for read in self.hidden_code
        ]
        for read, found in zip(self.reads, self.inventory.evidence):
            if found.gap and not specs[read.key].assume_unchanged:
                promise = f"set {read.key}.assume_unchanged if it doesn't change"
                naming = f"name what it reads in {read.key}.reads, or " if read.unseen else ""
                gaps.append(_Gap(f"a change to {read.role} could go unnoticed, since {found.gap}", naming + promise))
        return gaps

    def check_parts(self) -> None:
        """Raise JobError unless each run that is started with `--part` can tell that the others read the same input."""
        if gaps := self._gaps():
            raise JobError(
                f"the parts can't check that they read the same data: {gaps[0].cause}.",
                f"Run the job whole, or {gaps[0].remedy}.",
                "part",
            )

    def _is_here(self, path: str) -> bool:
        """True if a path that an earlier run recorded is that of this job's input."""
        if is_url(path) or is_url(self._path):
            return path == self._path
        return "\0" not in path and os.path.realpath(path) == os.path.realpath(self._path)

    def _doubt(self, stored: InputState, now: InputState) -> str | None:
        """The reason, with its remedy, why two states can't show that the input is the same. None if they can."""
        if stored.unchecked == now.unchecked:
            return None
        if gaps := self._gaps():
            return f"{gaps[0].cause}; to avoid that, {gaps[0].remedy}"
        if any(spec.assume_unchanged for spec in self._specs.values()):
            return None
        return "the earlier run has no full listing of it; to keep the output, set input.assume_unchanged"

    def _compare_input(self, stored: InputState, finished: bool) -> Comparison:
        """Compare the listings of inputs that have the same fingerprint."""
        assert self.inventory is not None
        now = self.inventory.state
        if stored.unchecked == now.unchecked and not stored.changes(now):
            return Comparison(())
        is_here = self._is_here(stored.path)
        is_comparable = bool(stored.unchecked) == bool(now.unchecked)
        is_all_hashed = self.inventory.is_sampled_whole and not self.hidden_code
        # The fingerprint covers every value of a small input, so its files' dates don't matter.
        if is_all_hashed and (finished or not is_here or not is_comparable):
            return Comparison((), frozenset() if finished else stored.distrusted)
        if doubt := self._doubt(stored, now):
            return Comparison((f"what it read, for all that can be checked ({doubt})",))
        changed = stored.changes(now) if is_comparable else stored.distrusted
        if changed and not is_here:
            if not stored.could_be_copied_to(now):
                return Comparison((f"its input, which was {stored.path}",))
            if not self.job.input.assume_unchanged:
                remedy = "the files have other dates; if they are only copies, set input.assume_unchanged"
                return Comparison((f"its input, which was {stored.path} ({remedy})",))
            return Comparison(())
        if changed and finished:
            return Comparison(("its input, part of which has been written since",))
        return Comparison((), changed)

    def _in_words(self, parts: Sequence[str]) -> tuple[str, ...]:
        """The differing parts of two fingerprints, as they follow the words "which differs in"."""
        if list(parts) == ["arrays"] and any(spec.array is not None for spec in self._specs.values()):
            causes = "a moved store, other metadata or dask.delayed without pure=True gives another name"
            return (f"its input's shape or its name in Dask ({causes})",)
        return in_words(parts)

    def resuming_warnings(self) -> list[str]:
        """The warning, if any, that a run could not be continued. The inputs must have been listed."""
        gaps = self._gaps()[:1] if self.inventory else []
        return [f"If this run stops, it can't be continued: {gap.cause}. To allow that, {gap.remedy}." for gap in gaps]

    def _corrections(self, stored: Fingerprint) -> tuple[str, ...]:
        """The difference, if any, that the release which made an output had faults in this job's result."""
        release = of_type(stored["release"], str)
        faults = [correction.fault for correction in self.recipe.corrections if correction.affects(release)]
        return (
            (f"its result, which this release corrects (in haloconv {release}, {'; '.join(faults)})",) if faults else ()
        )

    def compare_finished(self, provenance: dict[str, Any]) -> Comparison:
        """Compare this job with the one that a provenance records."""
        try:
            past = migration.finished_job(provenance, self.recipe, self.inventory)
            differences = self._corrections(past.fingerprint) + past.faults
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            return Comparison(("its provenance, which is damaged",))
        differences += self._in_words(differing_parts(past.fingerprint, self.fingerprint))
        if differences or past.state is None:
            return Comparison(differences)
        return self._compare_input(past.state, finished=True)

    def compare_unfinished(self, claim: Claim, input_failed: bool, began: float | None) -> Comparison:
        """Compare this job with the one that made a claim.

        `input_failed` says that a run stopped on damaged input, and `began` is when the claim's first run began.
        """
        if not claim.fingerprint or claim.input is None:
            return _DAMAGED_LEDGER
        past = migration.unfinished_job(claim.fingerprint, claim.input, began, self.recipe, self.inventory)
        parts = differing_parts(past.fingerprint, self.fingerprint)
        corrections = self._corrections(past.fingerprint)
        # Restoring a damaged chunk may have changed the sample. The listing then has to show what was written.
        if parts == ["sample"] and input_failed and not corrections:
            if past.state is None:
                return Comparison(())
            if changed := self._restored(past.state):
                return Comparison((), changed)
        if corrections or parts:
            return Comparison(corrections + self._in_words(parts))
        if not {key for key, _ in claim.arrays or ()}.issuperset(self.recipe.hidden_arrays):
            return Comparison(("the results that it stores between passes",))
        # Before 0.3.0, overviews had no passes.
        overviews = self.recipe.overviews if release_number(claim.fingerprint["release"]) >= (0, 3, 0) else 0
        if len(claim.grids) != len(self.recipe.layouts) + len(self.recipe.hidden_arrays) + overviews:
            return _DAMAGED_LEDGER
        if past.state is None:
            return Comparison(())
        comparison = self._compare_input(past.state, finished=False)
        if past.has_wrong_pyramid:
            return comparison._replace(changed=comparison.changed | {LATER_STAGES})
        return comparison

    def _restored(self, stored: InputState) -> frozenset[int]:
        """The entries that have been written in place. Empty unless the listing would show every such write."""
        assert self.inventory is not None
        is_checked = not stored.unchecked and not self.hidden_code
        is_told = is_checked and self._listing_tells_all() and self._is_here(stored.path)
        return stored.changes(self.inventory.state) if is_told else frozenset()


@contextlib.contextmanager
def reading_input(job: Job, sources: Sources) -> Iterator[None]:
    """Turn a failure to read the input into a JobError."""
    try:
        yield
    except OSError as error:
        cause = f"can't read {sources.roots}: {error.strerror}."
        raise JobError(cause, "Restore it, or check its access.", job.where("input")) from error
