"""Follows a radio image's resolution through the steps, so that a header never states a beam that no longer holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from haloconv.inputs.beams import Beam
from haloconv_workers.program import INPUT, Node, Value

Resolution = Beam | Literal["input", "unknown"]


def resolution_of(
    values: Iterable[Value], nodes: Sequence[Node], beams: Mapping[Value, Beam], space: Sequence[int], ndim: int
) -> Resolution:
    """The one that all these values have. `beams` has the results of `beam` steps, and `space` the spatial axes."""
    found: set[Resolution] = set()
    pending = list(values)
    seen = set(pending)
    while pending:
        value = pending.pop()
        if value in beams:
            found.add(beams[value])
        elif value == Value(INPUT):
            found.add("input")
        elif value.node != INPUT:
            step, sources = nodes[value.node]
            if any(step.reach(ndim)[axis] for axis in space):
                return "unknown"
            pending += set(sources) - seen
            seen.update(sources)
    return found.pop() if len(found) == 1 else "unknown"
