"""Collects the nodes of a program while its steps are built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from haloconv.base.version import Correction
from haloconv_workers.program import INPUT, Node, Value
from haloconv_workers.steps.base import Step


@dataclass(frozen=True)
class Several:
    """The results of a step that has more than one, in order and by name."""

    members: Mapping[str, Result]

    @classmethod
    def numbered(cls, values: Sequence[Value]) -> Several:
        return cls({str(position): value for position, value in enumerate(values)})

    def flattened(self) -> Iterator[tuple[str, Value]]:
        """Each array with its name. The members of a member are named as in `hessian_0`."""
        for name, member in self.members.items():
            if isinstance(member, Several):
                yield from ((f"{name}_{inner}", value) for inner, value in member.flattened())
            else:
                yield name, member


Result = Value | Several


class Built(NamedTuple):
    """What one step of a job has become."""

    result: Result
    meaning: dict[str, Any]
    """The settings that decide the result, in the user's terms. A job's fingerprint includes them.

    A new setting appears here only where it differs from what earlier releases did. Otherwise none of their jobs with
    this kind of step would continue.
    """


class Graph:
    """The nodes of a program that is being built."""

    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}
        self._nodes: list[Node] = []
        self.corrections: list[Correction] = []

    def corrects(self, release: str, fault: str, needs_nan: bool = False) -> None:
        """Say that releases before `release` got this job wrong. What they stored for it then doesn't count."""
        self.corrections.append(Correction(release, fault, needs_nan))

    def __len__(self) -> int:
        return len(self._nodes)

    @property
    def nodes(self) -> list[Node]:
        return list(self._nodes)

    def add_several(self, step: Step, *sources: Value) -> tuple[Value, ...]:
        """Add a step, and give its results. An equal step on the same sources is computed once."""
        number = self._numbers.setdefault(Node(step, sources), len(self._nodes))
        if number == len(self._nodes):
            self._nodes.append(Node(step, sources))
        return tuple(Value(number, position) for position in range(step.results))

    def add(self, step: Step, *sources: Value) -> Value:
        """Add a step that has one result, and give that result."""
        (result,) = self.add_several(step, *sources)
        return result

    def replace(self, result: Value, step: Step) -> None:
        """Compute a result with another step, from the same sources."""
        self._numbers.pop(self._nodes[result.node], None)
        self._nodes[result.node] = Node(step, self._nodes[result.node].sources)

    def pruned(self, outputs: Sequence[Value]) -> tuple[list[int], tuple[Node, ...], tuple[Value, ...]]:
        """The graph without the nodes that the outputs don't need.

        This gives the old numbers of the kept nodes, and then those nodes and the outputs with new numbers.
        """
        nodes = self.nodes
        needed = {output.node for output in outputs}
        for number in reversed(range(len(nodes))):
            if number in needed:
                needed.update(source.node for source in nodes[number].sources)
        kept = sorted(needed - {INPUT})
        numbers = {INPUT: INPUT} | {old: new for new, old in enumerate(kept)}

        def renumbered(values: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(Value(numbers[value.node], value.position) for value in values)

        return kept, tuple(Node(nodes[old].step, renumbered(nodes[old].sources)) for old in kept), renumbered(outputs)
