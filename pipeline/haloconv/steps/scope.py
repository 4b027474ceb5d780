"""What names stand for while steps are built, and which results have been read."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from haloconv.steps.graph import Result, Several, TableResult
from haloconv.steps.syntax import Reference
from haloconv_workers.core.errors import JobError
from haloconv_workers.program import INPUT, Value

_MOST_CHOICES_SHOWN = 12


@dataclass(eq=False)
class Binding:
    """The result that a name stands for."""

    result: Result | None
    """The result is None if its step has a fault. Later steps are then checked as if they read the input."""
    is_read: bool = False


def _picked(result: Result, reference: Reference, count: int) -> Result:
    """The member that the reference's pick number `count` chooses."""
    whole = Reference(reference.name, reference.picks[:count])
    pick = reference.picks[count]
    if not isinstance(result, Several):
        kind = "a table" if isinstance(result, TableResult) else "a single array"
        raise JobError(f"{whole} is {kind}, so there is nothing to pick from.", "Leave the brackets out.")
    members = list(result.members.values())
    if isinstance(pick, int) and -len(members) <= pick < len(members):
        return members[pick]
    if isinstance(pick, str) and pick in result.members:
        return result.members[pick]
    raise JobError(f"{whole} has no result {pick!r}.", f"Pick one of {_choices(whole, result)}.")


def _choices(whole: Reference, result: Several) -> str:
    picks = (position if name == str(position) else name for position, name in enumerate(result.members))
    shown = itertools.islice(picks, _MOST_CHOICES_SHOWN)
    return ", ".join(str(Reference(whole.name, (*whole.picks, pick))) for pick in shown)


class Scope(NamedTuple):
    """The names that one step can use."""

    bindings: Mapping[str, Binding]

    def with_binding(self, name: str, value: Binding) -> Scope:
        """A scope with one more name, or with a new `x`."""
        return Scope({**self.bindings, name: value})

    def result(self, reference: Reference) -> Result:
        """The result that a reference names, which then counts as read."""
        if reference.name not in self.bindings:
            raise JobError(
                f'"{reference.name}" is neither an earlier step\'s name nor an extra input.',
                f"The names here are {', '.join(self.bindings)}.",
            )
        found = self.bindings[reference.name]
        found.is_read = True
        if (result := found.result) is None:
            return Value(INPUT)
        for count in range(len(reference.picks)):
            result = _picked(result, reference, count)
        return result

    def value(self, reference: Reference) -> Value:
        """The single array that a reference names."""
        if isinstance(result := self.result(reference), Several):
            raise JobError(
                f"{reference} has {len(result.members)} results, and one is needed here.",
                f"Pick it, in compute or with of: {_choices(reference, result)}.",
            )
        if isinstance(result, TableResult):
            raise JobError(
                f"{reference} is a table, and a step reads only arrays.",
                "Name an earlier result, and read that with of.",
            )
        return result
