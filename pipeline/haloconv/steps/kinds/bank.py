"""`bank`: several named steps on one source, whose results lie side by side."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, ValidationError, WrapValidator

from haloconv.axes.per_axis import is_list
from haloconv.base import limits
from haloconv.settings.fields import dumped
from haloconv.steps.context import Context
from haloconv.steps.graph import Built, Several
from haloconv.steps.kind import StepKind
from haloconv_workers.core.errors import JobError


def _filters(value: Any) -> Any:
    if isinstance(value, Mapping) and not 1 <= len(value) <= limits.STEPS:
        raise JobError(f"there are {len(value)} filters.", f"Name between 1 and {limits.STEPS}.")
    return {str(name): step for name, step in value.items()} if isinstance(value, Mapping) else value


def _build(context: Context, entries: Mapping[str, Any]) -> Built:
    members = context.build_each(entries, lambda name: context.build_chain(context.within(name), entries[name]))
    result = Several({name: member for name, (member, _) in zip(entries, members)})
    names = [name for name, _ in result.flattened()]
    with context.at(""):
        if len(names) > limits.NODES:
            raise JobError(f"the bank has over {limits.NODES:,} results.", "Split the job.")
        if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise JobError(f'two of its results are named "{repeated[0]}".', "Rename an entry.")
    return Built(result, {"names": list(entries), "filters": [meaning for _, meaning in members]})


def _entry(value: Any, parse: Callable[[Any], Any]) -> Any:
    """Parse an entry, which is one step or a list of them. One step stays as it is, and is not made a list."""
    if is_list(value):
        return parse(value)
    try:
        return parse([value])[0]
    except ValidationError as error:
        faults: Any = [{**fault, "loc": fault["loc"][1:]} for fault in error.errors()]
        raise ValidationError.from_exception_data(error.title, faults) from None


# The table defines StepSettings, from this and every other kind.
_Chain = Annotated[tuple["StepSettings", ...], WrapValidator(_entry), PlainSerializer(dumped)]  # type: ignore[name-defined]  # noqa: F821
BANK = StepKind(
    Annotated[dict[str, _Chain], BeforeValidator(_filters)],
    _build,
    "Applies several named steps to the same source, and gives their results side by side.",
)
