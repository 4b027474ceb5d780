"""Finds out what lies at the paths of an exported output, and whether a job may put its own there.

An *exported* output is computed in a hidden store, and is then written or moved to its path. Each file or Zarr store is
finished on its own, and has the provenance that a job for it alone would give it.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from haloconv.base.documents import parse_json
from haloconv.outputs.formats.file_format import FileFormat, is_utf8
from haloconv.outputs.product import Publication
from haloconv.outputs.provenance import check_provenance, provenance_text
from haloconv.publishing import contents, destination, ledger
from haloconv.publishing.destination import Action, Decision, Destination
from haloconv.publishing.hidden_store import hidden_store, remove_hidden_store
from haloconv.publishing.identity import Identity
from haloconv.publishing.member_record import read_members
from haloconv.publishing.overlap import check_paths_apart, check_replaceable
from haloconv.publishing.signposts import other_stores, remove_signposted
from haloconv.publishing.wholeness import damage_refusal, file_damage
from haloconv.stores.folder import Folder
from haloconv.stores.store import LEDGER, WritableStore
from haloconv.stores.stored_file import RequestError, StoredFile
from haloconv_workers.core.errors import JobError, located

_HEAD_BYTES = 1024
"""This many bytes from the start of a file tell its format."""


def is_of_format(file: StoredFile, file_format: FileFormat) -> bool:
    """True if a path holds a regular file that begins as this format's files do."""
    if file.version() is None:
        return False
    with file.open() as opened:
        return file_format.recognises(opened.read(_HEAD_BYTES))


def _is_empty_file(file: StoredFile) -> bool:
    return file.version() is not None and not file.size()


def file_provenance(file: StoredFile, file_format: FileFormat) -> dict[str, Any]:
    """The provenance of a file. It is empty for a file that another program wrote or that is too damaged."""
    file_format.module()
    try:
        found = parse_json(file_format.read_provenance(file) or "{}")
    except RequestError:
        raise
    except Exception:  # each library has errors of its own for a damaged file
        return {}
    if not isinstance(found, dict) or "version" not in found:
        return {}
    check_provenance(found, file.name)
    return found


def _sidecars(publication: Publication) -> list[StoredFile]:
    """The sidecars that lie beside an output's path. A Zarr store has none."""
    own = publication.format
    return publication.file.sidecars(own.sidecar_suffixes) if isinstance(own, FileFormat) else []


def _check_name(publication: Publication) -> None:
    """Refuse a path that the file system or the format's library would refuse only after all the work."""
    if not publication.is_local:
        return
    path = publication.path
    output_format = publication.format
    if isinstance(output_format, FileFormat) and output_format.needs_utf8_path and not is_utf8(path):
        raise JobError(f"{output_format.title} is written only to paths in UTF-8, and {path!a} is not.", "Rename it.")
    folder = destination.nearest_folder(Folder(os.path.dirname(path)))
    longest = os.pathconf(folder, "PC_NAME_MAX")
    for name in path.split(os.sep):
        if len(os.fsencode(name)) > longest:
            raise JobError(f"the name {name} is over the file system's limit of {longest} bytes.", "Shorten it.")


@dataclass(frozen=True)
class Exports(Destination):
    """Outputs that are put in place from a hidden store. `store` is the hidden store, which holds the ledger."""

    publications: tuple[Publication, ...]
    identify: Callable[[int], Identity] | None
    """With `{name}` or several outputs, a function that gives the identity of a job for one publication alone."""
    pass_arrays: Sequence[str]
    """The key of each pass's array, in the order of the passes."""
    _identities: dict[int, Identity] = field(default_factory=dict, init=False)
    _provenances: dict[tuple[str, Hashable], dict[str, Any]] = field(default_factory=dict, init=False)

    def identity_of(self, index: int) -> Identity:
        if self.identify is None:
            return self.identity
        if index not in self._identities:
            alone = self.identify(index)
            if alone.sources is self.identity.sources:
                alone = dataclasses.replace(alone, inventory=self.identity.inventory, run=self.identity.run)
            elif self.identity.inventory:
                alone = alone.listed()
            self._identities[index] = alone
        return self._identities[index]

    def provenance(self, index: int = 0) -> dict[str, Any]:
        publication = self.publications[index]
        if not isinstance(publication.format, FileFormat):
            return destination.inspect(publication.store).provenance
        file = publication.file
        if (version := file.version()) is None:
            return {}
        if (key := (file.name, version)) not in self._provenances:
            is_readable = is_of_format(file, publication.format)
            self._provenances[key] = file_provenance(file, publication.format) if is_readable else {}
        return self._provenances[key]

    def damage(self, index: int = 0) -> str | None:
        publication = self.publications[index]
        if not isinstance(publication.format, FileFormat):
            return self._store_damage(publication.store, self.provenance(index))
        key = publication.path, repr(publication.file.version())
        damage = None if key in self.found_whole else file_damage(publication.file, publication.format)
        if not damage:
            self.found_whole.add(key)
        return damage

    def note_written(self, index: int, provenance: dict[str, Any]) -> None:
        publication = self.publications[index]
        if isinstance(publication.format, FileFormat):
            version = publication.file.version()
            self._provenances[publication.file.name, version] = parse_json(provenance_text(provenance))
            self.found_whole.add((publication.path, repr(version)))
        else:
            self.found_whole.add((publication.path, repr(self.provenance(index))))

    def is_own(self, index: int = 0, token: str | None = None) -> bool:
        provenance = self.provenance(index)
        is_outdated = self.publications[index].spec.overwrite and token not in (None, provenance.get("claim"))
        if not provenance or is_outdated:
            return False
        return not self.identity_of(index).compare_finished(provenance).differences

    def is_published(self, token: str | None = None) -> bool:
        return all(self.is_finished(index, token) for index in range(len(self.publications)))

    def recomputes(self, action: Action) -> bool:
        return any(publication.spec.overwrite for publication in self.publications)

    def alone(self, index: int) -> Destination:
        """The path of an output that is a Zarr store, as the destination of a job that would write it alone."""
        publication = self.publications[index]
        arrays = frozenset((key.removeprefix(publication.folder).lstrip("/"), n) for key, n in publication.arrays)
        return Destination(
            publication.store,
            self.identity_of(index),
            self.sources,
            arrays,
            overwrite=publication.spec.overwrite,
            found_whole=self.found_whole,
        )

    def _store_action(self, index: int, keep_finished: bool, thorough: bool) -> Action:
        """The action for an output that is a Zarr store, if something lies at its path. Raises JobError."""
        alone = self.alone(index)
        store = alone.store
        is_local = self.publications[index].is_local
        if is_local and (os.path.islink(store.name) or not os.path.isdir(store.name)):
            raise alone.refusal("is a file or a link, not a Zarr store.", "Move it away.")
        decision = alone.decide(keep_finished, thorough)
        # The claim of a copy from a hidden store has no blocks.
        claim = decision.state.claim
        if claim and (claim.blocks or not claim.fingerprint) and not decision.state.published:
            raise alone.refusal("is the unfinished output of a job that writes it alone.", "Finish it, or remove it.")
        if is_local and decision.action != "nothing":
            # An export replaces the whole folder. So any foreign file is in the way, even one in the ledger's folder.
            ledger_keys = set(ledger.own_keys(store))
            for entry in store.walk("" if decision.action == "start" else LEDGER):
                key = entry.key if decision.action == "start" else f"{LEDGER}/{entry.key}"
                alone.refuse_foreign(None if key in ledger_keys else key)
        return decision.action

    def _check_sidecars(self, publication: Publication) -> None:
        """Refuse a file's path if putting the file there would remove a sidecar that has to stay."""
        for sidecar in _sidecars(publication):
            assert isinstance(publication.format, FileFormat)
            # A run that is killed as it moves its file into place may leave its own sidecar there.
            may_remove = publication.spec.overwrite or ledger.read_claim(self.store)
            if os.path.isdir(sidecar.local_path or "") or not (
                may_remove or publication.format.is_own_sidecar(sidecar)
            ):
                reader = "GDAL" if publication.images else "programs"
                raise JobError(
                    f"{sidecar.name} exists, and {reader} would read it as part of the new file.",
                    "Remove it, or choose another path.",
                )

    def action_for(self, index: int, keep_finished: bool, thorough: bool) -> Action:
        """The action for one of the paths. Raises JobError if what lies there may not be replaced."""
        with located(self.publications[index].where):
            return self._action_for(index, keep_finished, thorough)

    def _action_for(self, index: int, keep_finished: bool, thorough: bool) -> Action:
        publication = self.publications[index]
        job = publication.job
        if not publication.file.exists():
            _check_name(publication)
            self._check_sidecars(publication)
            return "start"
        if not isinstance(publication.format, FileFormat):
            return self._store_action(index, keep_finished, thorough)
        if not _is_empty_file(publication.file) and not is_of_format(publication.file, publication.format):
            what = "a link" if os.path.islink(publication.path) else f"no {publication.format.title} file"
            raise JobError(
                f"{publication.path} exists, and is {what}.", "Even overwrite won't replace it: move it away."
            )
        if self.is_finished(index) and (keep_finished or not publication.spec.overwrite):
            return "nothing"
        if publication.spec.overwrite:
            _check_name(publication)
            self._check_sidecars(publication)
            check_replaceable(job, publication.path, self.sources)
            return "replace"
        damage = self.damage(index)
        if damage and self.is_own(index):
            raise damage_refusal(publication.path, damage, publication.where)
        what = f"exists already, and may be damaged ({damage})" if damage else "exists already"
        if provenance := self.provenance(index):
            differences = self.identity_of(index).compare_finished(provenance).differences
            what = f"is the finished output of another job, which differs in {' and '.join(differences)}"
        raise JobError(
            f"{publication.path} {what}.", "Remove it, choose another path, or set output.overwrite to replace it."
        )

    def _with_other_members(self) -> Decision | None:
        """The decision for an unfinished job that had other outputs, but shares some with this job.

        The shared outputs keep their blocks, and the arrays of all others are removed from the hidden store.
        """
        if self.identify is None:
            return None
        state = destination.inspect(self.store)
        claim = state.claim
        if not claim or not claim.ready or claim.fingerprint == self.identity.fingerprint:
            return None
        # The blocks that are kept must have the counts of iterations that this job's have.
        if not set(claim.iterations) <= set(self.iterations):
            return None
        progress = ledger.read_progress(self.store, claim)
        # Blocks of a run whose input changed under it may come from either state of the input.
        if progress.input_failed or not (record := read_members(self.store, claim.token)):
            return None
        kept = {
            array
            for index, publication in enumerate(self.publications)
            if (identity := record.identities.get(publication.folder))
            and not self.identity_of(index).compare_finished(identity).differences
            for array in publication.arrays
        }
        if not kept:
            return None
        if progress.live:
            raise self.refusal(f"is being written by {progress.live[0]}.", "Run this job when that has ended.")
        survey = contents.survey(self.store, claim, None)
        self.refuse_foreign(survey.foreign_key)
        kept_keys = {key for key, _ in kept}
        grids = [record.grids.get(key, {}) if key in kept_keys else {} for key in self.pass_arrays]
        return Decision("replace", state, arrays=survey.arrays - kept, continued=claim._replace(grids=grids))

    def decide(self, keep_finished: bool, thorough: bool) -> Decision:
        actions = {self.action_for(index, keep_finished, thorough) for index in range(len(self.publications))}
        if actions == {"nothing"}:
            return Decision("nothing", destination.inspect(self.store))
        if found := [sidecar.name for publication in self.publications for sidecar in _sidecars(publication)]:
            check_paths_apart(self.identity.job, found, self.sources)
        decision = self._with_other_members() or super().decide(keep_finished, thorough)
        # Old files stay until the new ones are whole. In the hidden store there is then nothing to remove.
        return decision._replace(action="replace") if decision.action == "start" and "replace" in actions else decision

    def clean_up(self, token: str | None = None) -> None:
        """Remove the hidden store, unless a job that is to replace these files has begun in it."""
        claim = ledger.read_claim(self.store)
        published_tokens = (self.provenance(index).get("claim") for index in range(len(self.publications)))
        if claim is None or claim.token == token or claim.token in published_tokens:
            # A kill may have left the ledger of a copy in a store that is finished.
            for index, publication in enumerate(self.publications):
                is_copied = not (publication.is_local and self.store.local_path())
                if is_copied and not isinstance(publication.format, FileFormat):
                    self.alone(index).clean_up()
            for other in other_stores(self.store, self.own_stores.values()):
                remove_signposted(other)
            remove_hidden_store(self.store, claim)

    @functools.cached_property
    def own_stores(self) -> dict[str, WritableStore]:
        """The hidden store beside each output, by the output's key in the job.

        An output's draft is written there, on the output's own file system, so that a rename can put it in place.
        """
        job = self.identity.job
        return {
            job.for_output(index).output_key: hidden_store(spec.path, spec.storage_options)
            for index, spec in enumerate(job.outputs)
        }
