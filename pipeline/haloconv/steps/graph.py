"""Collects the nodes of a program while its steps are built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from haloconv.base.version import Correction
from haloconv.steps.value_grid import ValueGrid
from haloconv_workers.core.errors import JobError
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
            elif isinstance(member, TableResult):
                raise JobError(f'"{name}" is a table, which can\'t lie beside arrays.', "Make it a step of its own.")
            else:
                yield name, member


@dataclass(frozen=True)
class TableResult:
    """A result that is a table. It has a row for each voxel at which its first array is not NaN."""

    arrays: Several
    """The arrays from which the rows are made. They lie on one grid."""
    units: tuple[str, ...] = ()
    """The unit of each array, or an empty text where that isn't known."""


Result = Value | Several | TableResult


def named_arrays(result: Result) -> tuple[tuple[str, ...], tuple[Value, ...]]:
    """The names and the values of a result's arrays. A single array has no name."""
    if isinstance(result, Value):
        return (), (result,)
    names, values = zip(*(result.arrays if isinstance(result, TableResult) else result).flattened())
    return names, values


class Built(NamedTuple):
    """What one step of a job has become."""

    result: Result
    meaning: dict[str, Any]
    """The settings that decide the result, in the user's terms. A job's fingerprint includes them.

    A new setting appears here only where it differs from what earlier releases did. Otherwise none of their jobs with
    this kind of step would continue.
    """


class Graph:
    """The nodes of a program that is being built, with the grid of each value."""

    def __init__(self, inputs: Sequence[ValueGrid]) -> None:
        """`inputs` has the grid of the input, and then that of each extra input."""
        self._numbers: dict[Node, int] = {}
        self._nodes: list[Node] = []
        self.grids = {Value(INPUT, position): grid for position, grid in enumerate(inputs)}
        self.stored: set[Value] = set()
        self.corrections: list[Correction] = []

    def corrects(self, release: str, fault: str, needs_nan: bool = False) -> None:
        """Say that releases before `release` got this job wrong. What they stored for it then doesn't count."""
        self.corrections.append(Correction(release, fault, needs_nan))

    def __len__(self) -> int:
        return len(self._nodes)

    @property
    def nodes(self) -> list[Node]:
        return list(self._nodes)

    def grid(self, result: Result) -> ValueGrid:
        """The grid of a value, or of the first array of a result that has several."""
        return self.grids[named_arrays(result)[1][0]]

    def add_several(self, step: Step, *sources: Value, grid: ValueGrid | None = None) -> tuple[Value, ...]:
        """Add a step on sources that share a grid, and give its results. An equal step on them is computed once.

        By default the results' `grid` follows from the step's `grid_map`.
        """
        number = self._numbers.setdefault(Node(step, sources), len(self._nodes))
        results = tuple(Value(number, position) for position in range(step.results))
        if number == len(self._nodes):
            self._nodes.append(Node(step, sources))
            own = self.grids[sources[0]]
            self.grids |= dict.fromkeys(results, grid or own.then(step.grid_map(own.shape)))
        return results

    def add(self, step: Step, *sources: Value, grid: ValueGrid | None = None) -> Value:
        """Add a step that has one result, and give that result."""
        (result,) = self.add_several(step, *sources, grid=grid)
        return result

    def store(self, *values: Value) -> None:
        """Mark values that a job computes in a pass of their own and stores, before any later step reads them."""
        self.stored.update(values)

    def replace(self, result: Value, step: Step) -> None:
        """Compute a result with another step, from the same sources."""
        self._numbers.pop(self._nodes[result.node], None)
        self._nodes[result.node] = Node(step, self._nodes[result.node].sources)
