"""`bank`: several named steps on one source, whose results lie side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from haloconv.base import limits
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv_workers.core.errors import JobError
from haloconv_workers.program import Value


def _filters(value: Any) -> Any:
    if isinstance(value, Mapping) and not 1 <= len(value) <= limits.STEPS:
        raise ValueError(f"there are {len(value)} filters. Name between 1 and {limits.STEPS}.")
    return {str(name): step for name, step in value.items()} if isinstance(value, Mapping) else value


def _build(context: Context, entries: Mapping[str, Any], source: Value) -> Built:
    def build_entry(name: str) -> Built:
        built = context.build_step(context.within(name), entries[name], source)
        if built.names:
            raise JobError(f"{context.within(name).place('bank')}: only the last step can be a bank. Move it there.")
        return built

    members = context.build_each(entries, build_entry)
    meaning = {"names": list(entries), "filters": [member.meaning for member in members]}
    return Built(tuple(member.results[0] for member in members), meaning, tuple(entries))


# The table defines StepSettings, from this and every other kind.
_Entries = Annotated[dict[str, "StepSettings"], BeforeValidator(_filters)]  # type: ignore[name-defined]  # noqa: F821
BANK = StepKind(_Entries, _build, "Named filters, whose results lie along a channel axis.")
