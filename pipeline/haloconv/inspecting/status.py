"""How far an output has got."""

from __future__ import annotations

import datetime
from typing import Any

from haloconv.base.summary import Summary
from haloconv.outputs import destination, fence, ledger
from haloconv.settings import files
from haloconv.settings.input import Input
from haloconv.stores.opening import open_store
from haloconv_workers.core.errors import JobError


def spec_of(path: str, options: str | None, overrides: tuple[str, ...] = ()) -> Input:
    """A path from the command line, read as a job's input would be."""
    given = (*overrides, *([f"storage_options={options}"] if options else []))
    return Input.parse(files.overridden({"path": path}, given), lambda key: key or "path")


class Status(Summary):
    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self.finished = fields["state"] == "finished"

    def to_dict(self) -> dict[str, Any]:
        return self._fields

    def _rows(self) -> list[tuple[str, str]]:
        fields = self._fields
        rows = [("Output", f"{fields['output']}: {fields['state']}")]
        if provenance := fields.get("provenance"):
            rows.append(("Made", f"{provenance['finished']}, by {provenance['software']}"))
        if fields.get("blocks"):
            done = fields["blocks_done"]
            blocks = fields["blocks"]
            rows.append(("Blocks", f"{done:,} of {blocks:,} ({done / blocks:.1%})"))
            rows.append(("Runs", ", ".join(fields["runs"]) or "none is going on; run the job again to continue"))
            rows.append(("Updated", fields["updated"] or "never"))
        return rows


def read_status(path: str, options: str | None = None) -> Status:
    spec = spec_of(path, options)
    store = open_store(spec.path, spec.storage_options)
    with destination.looking_at(store, "status"):
        state = destination.inspect(store)
        progress = state.claim and ledger.read_progress(store, state.claim)
        writers = fence.live_writers(store) if state.claim else []
    if state.provenance:
        return Status({"output": store.name, "state": "finished", "provenance": state.provenance})
    if state.published or state.stranger:
        raise JobError(f"{store.name} is not an output of haloconv. See what it holds with haloconv info.")
    if not state.claim or not progress:
        return Status({"output": store.name, "state": "not started"})
    updated = progress.updated and datetime.datetime.fromtimestamp(progress.updated, datetime.UTC).isoformat(
        timespec="seconds"
    )
    counts = {"blocks": state.claim.blocks, "blocks_done": len(progress.done)}
    runs = list(dict.fromkeys(map(str, [*progress.live, *(writer.process for writer in writers)])))
    state_name = "running" if runs else "unfinished"
    return Status({"output": store.name, "state": state_name, **counts, "runs": runs, "updated": updated})
