"""Collects the nodes of a program while its steps are built."""

from __future__ import annotations

from typing import Any, NamedTuple

from haloconv_workers.program import Node, Value
from haloconv_workers.steps.base import Step


class Built(NamedTuple):
    """What one step of a job has become."""

    results: tuple[Value, ...]
    meaning: dict[str, Any]
    """What decides the result, in the user's terms. Fingerprints hash it, so its form must not change."""
    names: tuple[str, ...] = ()
    """One for each result, if they are to lie along a channel axis."""


class Graph:
    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self._numbers)

    def add(self, step: Step, *sources: Value) -> tuple[Value, ...]:
        """The step's results. An equal step on the same sources is computed once."""
        number = self._numbers.setdefault(Node(step, sources), len(self._numbers))
        return tuple(Value(number, position) for position in range(step.results))
