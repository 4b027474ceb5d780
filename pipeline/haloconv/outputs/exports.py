"""What lies at the paths of an exported output, and whether a job may put its own there.

Each file, or with `{name}` each Zarr store, is finished on its own, and has the provenance of a job for it alone.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from haloconv.outputs import destination, ledger
from haloconv.outputs.destination import Action, Decision, Destination
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.hidden_store import remove_hidden_store
from haloconv.outputs.identity import Identity
from haloconv.outputs.product import Publication
from haloconv.outputs.provenance import PROVENANCE_VERSION
from haloconv.stores.folder import Folder
from haloconv_workers.core.errors import JobError

_HEAD_BYTES = 1024


def is_of_format(path: str, file_format: FileFormat) -> bool:
    """A link or a folder never is."""
    if not stat.S_ISREG(os.lstat(path).st_mode):
        return False
    with open(path, "rb") as file:
        return file_format.recognises(file.read(_HEAD_BYTES))


def file_provenance(path: str, file_format: FileFormat) -> dict[str, Any]:
    """Empty for a file that another program wrote, or that is too damaged to say."""
    file_format.module()
    try:
        found = json.loads(file_format.read_provenance(path) or "{}")
    except Exception:  # each library has errors of its own for a damaged file
        return {}
    if not isinstance(found, dict) or "version" not in found:
        return {}
    ledger.check_version(found, f"The provenance of {path}", PROVENANCE_VERSION)
    return found


def _version(path: str) -> tuple[int, ...]:
    status = os.lstat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Exports(Destination):
    """Its store is the hidden one, which has the ledger and is never published itself."""

    store: Folder
    publications: tuple[Publication, ...]
    identify: Callable[[int], Identity] | None
    """With `{name}`: gives the identity of a job for one of the publications alone."""
    _identities: dict[int, Identity] = field(default_factory=dict, init=False)
    _provenances: dict[tuple[int, ...], dict[str, Any]] = field(default_factory=dict, init=False)

    def identity_of(self, index: int) -> Identity:
        if self.identify is None:
            return self.identity
        if index not in self._identities:
            alone = self.identify(index)
            self._identities[index] = alone.listed() if self.identity.inventory else alone
        return self._identities[index]

    def provenance(self, index: int = 0) -> dict[str, Any]:
        path = self.publications[index].path
        output_format = self.publications[index].format
        if not os.path.lexists(path):
            return {}
        if not isinstance(output_format, FileFormat):
            return destination.inspect(Folder(path)).provenance
        if (version := _version(path)) not in self._provenances:
            is_readable = is_of_format(path, output_format)
            self._provenances[version] = file_provenance(path, output_format) if is_readable else {}
        return self._provenances[version]

    def note_written(self, index: int, provenance: dict[str, Any]) -> None:
        """Saves reading it back."""
        self._provenances[_version(self.publications[index].path)] = provenance

    def is_finished(self, index: int = 0, token: str | None = None) -> bool:
        provenance = self.provenance(index)
        if not provenance or token not in (None, provenance.get("claim")):
            return False
        return not self.identity_of(index).compare_finished(provenance).differences

    def is_published(self, token: str | None = None) -> bool:
        return all(self.is_finished(index, token) for index in range(len(self.publications)))

    def recomputes(self, action: Action) -> bool:
        return self.identity.job.output.overwrite

    def _store_action(self, index: int, keep_finished: bool, thorough: bool) -> Action:
        alone = Destination(Folder(self.publications[index].path), self.identity_of(index), self.sources, frozenset())
        if os.path.islink(alone.store.name) or not os.path.isdir(alone.store.name):
            raise JobError(f"{alone.place} is a file or a link, not a Zarr store. Move it away.")
        decision = alone.decide(keep_finished, thorough)
        if decision.state.claim and not decision.state.published:
            raise JobError(
                f"{alone.place} is the unfinished output of a job without {{name}}. Finish it, or remove it."
            )
        return decision.action

    def action_for(self, index: int, keep_finished: bool, thorough: bool) -> Action:
        """What is to be done with one of the paths. Raises JobError if what lies there may not be replaced."""
        publication = self.publications[index]
        job = self.identity.job
        place = f"{job.place('output')}: {publication.path}"
        if not os.path.lexists(publication.path):
            return "start"
        if not isinstance(publication.format, FileFormat):
            return self._store_action(index, keep_finished, thorough)
        if not is_of_format(publication.path, publication.format):
            what = "a link" if os.path.islink(publication.path) else f"no {publication.format.title} file"
            raise JobError(f"{place} exists, and is {what}. Even overwrite won't replace it: move it away.")
        if self.is_finished(index) and (keep_finished or not job.output.overwrite):
            return "nothing"
        if job.output.overwrite:
            return "replace"
        what = "exists already"
        if provenance := self.provenance(index):
            differences = self.identity_of(index).compare_finished(provenance).differences
            what = f"is the finished output of another job, which differs in {' and '.join(differences)}"
        raise JobError(f"{place} {what}. Choose another path, or set output.overwrite to replace it.")

    def decide(self, keep_finished: bool, thorough: bool) -> Decision:
        actions = {self.action_for(index, keep_finished, thorough) for index in range(len(self.publications))}
        if actions == {"nothing"}:
            return Decision("nothing", destination.inspect(self.store))
        decision = super().decide(keep_finished, thorough)
        # Old files stay until the new ones are whole. In the hidden store there is then nothing to remove.
        return decision._replace(action="replace") if decision.action == "start" and "replace" in actions else decision

    def clean_up(self, token: str | None = None) -> None:
        """A job that is to replace these files may have begun in the hidden store, which then stays."""
        claim = ledger.read_claim(self.store)
        own = (self.provenance(index).get("claim") for index in range(len(self.publications)))
        if claim is None or claim.token == token or claim.token in own:
            remove_hidden_store(self.store, claim)
