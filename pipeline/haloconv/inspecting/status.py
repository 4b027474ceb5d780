"""How far an output has got."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from haloconv.base.summary import Summary
from haloconv.base.urls import is_url
from haloconv.job.model import NAME
from haloconv.outputs.formats.table import file_formats
from haloconv.publishing import destination, fence, ledger
from haloconv.publishing.exports import file_provenance, is_of_format
from haloconv.publishing.hidden_store import hidden_path
from haloconv.publishing.ledger import Claim
from haloconv.publishing.signposts import find_begun
from haloconv.publishing.wholeness import file_damage, store_damage
from haloconv.settings import files
from haloconv.settings.input import Input
from haloconv.steps.deconvolution.auto import choices_as_json, choices_from_json, choices_in_words
from haloconv.stores.opening import open_store, open_writable
from haloconv.stores.remote import Remote
from haloconv.stores.store import LEDGER, Store
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import JobError

StorageOptions = str | Mapping[str, Any] | None
"""The options for a URL: as YAML from the command line, or as a mapping."""
_Options = Mapping[str, Any] | None


def spec_of(
    path: str, options: StorageOptions, overrides: Sequence[str] = (), keys: Mapping[str, Any] | None = None
) -> Input:
    """A path with further keys, read as a job's input would be. Each of `overrides` is `key=value`."""
    data = {**(keys or {}), "path": path}
    if isinstance(options, Mapping):
        data["storage_options"] = options
    elif options:
        overrides = (*overrides, f"storage_options={options}")
    return Input.parse(files.overridden(data, overrides), lambda key: key or "path")


class Status(Summary):
    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self.finished = fields["state"] == "finished"

    def to_dict(self) -> dict[str, Any]:
        return self._fields

    def _rows(self) -> list[tuple[str, str]]:
        fields = self._fields
        rows = [("Output", f"{fields['output']}: {fields['state']}")]
        if "damage" in fields:
            rows.append(("Damage", fields["damage"]))
        if "count" in fields:
            rows.append(("Outputs", f"{fields['count']:,}"))
        if provenance := fields.get("provenance"):
            rows.append(("Made", f"{provenance['finished']}, by {provenance['software']}"))
            # A record that is damaged still leaves the rest of the status to be told.
            with contextlib.suppress(KeyError, TypeError, ValueError):
                if choices := choices_from_json(provenance["iterations"]):
                    rows.append(("Iterations", choices_in_words(choices_as_json(choices))))
        if fields.get("blocks"):
            done = fields["blocks_done"]
            blocks = fields["blocks"]
            rows.append(("Blocks", f"{done:,} of {blocks:,} ({done / blocks:.1%})"))
            rows.append(("Runs", ", ".join(fields["runs"]) or "none is going on; run the job again to continue"))
            rows.append(("Updated", fields["updated"] or "never"))
        return rows


def _ledger_status(store: Store, name: str, claim: Claim) -> Status:
    if not claim.fingerprint:
        raise JobError(f"The ledger of {name} is damaged.", "Run its job with output.overwrite to start again.")
    progress = ledger.read_progress(store, claim)
    writers = fence.live_writers(store)
    updated = progress.updated and datetime.datetime.fromtimestamp(progress.updated, datetime.UTC).isoformat(
        timespec="seconds"
    )
    counts = {"blocks": claim.blocks, "blocks_done": len(progress.done)}
    runs = list(dict.fromkeys(map(str, [*progress.live, *(writer.process for writer in writers)])))
    state = "running" if runs else "unfinished"
    return Status({"output": name, "state": state, **counts, "runs": runs, "updated": updated})


def _not_an_output(name: str) -> JobError:
    return JobError(f"{name} is not an output of haloconv.", "See what it holds with haloconv info.")


def _finished_or_damaged(damage: str | None) -> dict[str, str]:
    return {"state": "damaged", "damage": damage} if damage else {"state": "finished"}


def _store_status(store: Store) -> Status:
    state = destination.inspect(store)
    if state.provenance:
        damage = store_damage(store, state.provenance)
        return Status({"output": store.name, **_finished_or_damaged(damage), "provenance": state.provenance})
    if state.published or state.stranger:
        raise _not_an_output(store.name)
    if state.claim:
        return _ledger_status(store, store.name, state.claim)
    return Status({"output": store.name, "state": "not started"})


def _output_at(path: str, options: _Options) -> tuple[dict[str, Any], str | None]:
    """The provenance of what lies at a path, and any damage to it."""
    file = StoredFile.at(path, options)
    if file.version() is None:
        store = open_writable(path, options)
        provenance = destination.inspect(store).provenance
        return provenance, store_damage(store, provenance)
    candidates = [entry for entry in file_formats(path) if is_of_format(file, entry)]
    for entry in candidates:
        if provenance := file_provenance(file, entry):
            return provenance, file_damage(file, entry)
    # A cut may have taken the provenance too.
    return {}, file_damage(file, candidates[0]) if candidates else None


def _pending_status(path: str, options: _Options) -> Status | None:
    """The status of the job that has yet to export to a path, if there is one. An old output may still lie there."""
    begun = find_begun(path, options)
    if not begun or not begun.writes_output:
        return None
    status = _ledger_status(begun.store, path, begun.claim)
    if NAME in path or not (provenance := _output_at(path, options)[0]):
        return status
    fields = status.to_dict()
    is_newer = not fields["runs"] and provenance["finished"] > (fields["updated"] or provenance["finished"])
    return None if provenance.get("claim") == begun.claim.token or is_newer else status


def _may_be_output(name: str, pattern: str) -> bool:
    """False for a hidden store, and for a hidden file unless the pattern asks for one."""
    return NAME not in name and not name.endswith(LEDGER) and (pattern.startswith(".") or not name.startswith("."))


def _matching(path: str, options: _Options) -> list[str]:
    """The paths at which something lies, with any name in place of `{name}`."""
    if NAME not in path:
        return [path] if StoredFile.at(path, options).exists() else []
    folder = os.path.dirname(path.partition(NAME)[0])
    part, slash, rest = path.removeprefix(folder).lstrip("/").partition("/")
    pattern = re.compile(".*".join(map(re.escape, part.split(NAME))), re.DOTALL)
    names = (name for name in open_writable(folder, options).names() if pattern.fullmatch(name))
    paths = (os.path.join(folder, name) + slash + rest for name in names if _may_be_output(name, part))
    return [found for own in paths for found in _matching(own, options)]


def _export_status(path: str, options: _Options) -> Status:
    paths = _matching(path, options)
    outputs = {found: _output_at(found, options) for found in paths}
    provenances = [provenance for provenance, _ in outputs.values() if provenance]
    for found, (_, damage) in outputs.items():
        if damage:
            return Status({"output": path, **_finished_or_damaged(f"{found}: {damage}" if NAME in path else damage)})
    if provenances:
        latest = max(provenances, key=lambda found: found["finished"])
        count = {"count": len(provenances)} if NAME in path else {}
        return Status({"output": path, "state": "finished", **count, "provenance": latest})
    if paths and NAME not in path:
        raise _not_an_output(path)
    return Status({"output": path, "state": "not started"})


def read_status(path: str, options: StorageOptions = None) -> Status:
    spec = spec_of(path, options)
    store = open_store(spec.path, spec.storage_options)
    with destination.looking_at(store, "status"):
        options = spec.storage_options
        if isinstance(store, Remote) and (store.is_web or not is_url(hidden_path(store.name))):
            return _store_status(store)
        if NAME in spec.path or file_formats(spec.path):
            return _pending_status(spec.path, options) or _export_status(spec.path, options)
        claim = ledger.read_claim(store)
        # A claim without blocks is that of a copy from a hidden store.
        if not claim or not claim.blocks:
            # The credentials for a Zarr store may reach nothing beside it.
            with contextlib.suppress(PermissionError):
                if pending := _pending_status(spec.path, options):
                    return pending
        return _store_status(store)
