"""How far an output has got."""

from __future__ import annotations

import datetime
import glob
import os
from collections.abc import Mapping, Sequence
from typing import Any

from haloconv.base.summary import Summary
from haloconv.base.urls import is_url
from haloconv.job.model import NAME
from haloconv.outputs.formats.table import file_formats
from haloconv.publishing import destination, fence, ledger
from haloconv.publishing.exports import file_provenance, is_of_format
from haloconv.publishing.ledger import Claim
from haloconv.publishing.signposts import find_begun
from haloconv.publishing.wholeness import file_damage, store_damage
from haloconv.settings import files
from haloconv.settings.input import Input
from haloconv.stores.folder import Folder
from haloconv.stores.opening import open_store
from haloconv.stores.store import Store
from haloconv_workers.core.errors import JobError

StorageOptions = str | Mapping[str, Any] | None
"""The options for a URL: as YAML from the command line, or as a mapping."""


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


def _output_at(path: str) -> tuple[dict[str, Any], str | None]:
    """The provenance of what lies at a path, and any damage to it."""
    if os.path.isdir(path):
        provenance = destination.inspect(Folder(path)).provenance
        return provenance, store_damage(Folder(path), provenance)
    candidates = [entry for entry in file_formats(path) if is_of_format(path, entry)]
    for entry in candidates:
        if provenance := file_provenance(path, entry):
            return provenance, file_damage(path, entry)
    # A cut may have taken the provenance too.
    return {}, file_damage(path, candidates[0]) if candidates else None


def _pending_status(path: str) -> Status | None:
    """The status of the job that has yet to export to a path, if there is one. An old output may still lie there."""
    begun = find_begun(path)
    if not begun or not begun.writes_output:
        return None
    status = _ledger_status(begun.store, path, begun.claim)
    if NAME in path or not os.path.lexists(path) or not (provenance := _output_at(path)[0]):
        return status
    fields = status.to_dict()
    is_newer = not fields["runs"] and provenance["finished"] > (fields["updated"] or provenance["finished"])
    return None if provenance.get("claim") == begun.claim.token or is_newer else status


def _export_status(path: str) -> Status:
    paths = glob.glob(glob.escape(path).replace(NAME, "*"))
    outputs = {found: _output_at(found) for found in sorted(paths)}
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
        if is_url(spec.path) or ledger.read_claim(store):
            return _store_status(store)
        is_exported = NAME in spec.path or file_formats(spec.path)
        return _pending_status(spec.path) or (_export_status(spec.path) if is_exported else _store_status(store))
