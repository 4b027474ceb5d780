"""A job's steps once they are fitted to a volume, and the program that computes any of their results."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.base.amounts import format_shape
from haloconv.base.version import Correction
from haloconv.steps.graph import TableResult
from haloconv.steps.quantity import TakenStatistic
from haloconv.steps.resolution import Resolution
from haloconv.steps.value_grid import ValueGrid
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType
from haloconv_workers.program import INPUT, Node, Program, Value, program_arithmetic, pruned, result_dtypes
from haloconv_workers.steps.expression import Expression, source_tree


class FittedResult(NamedTuple):
    """One result that a job wants: an array, several arrays on one grid, or a table."""

    outputs: tuple[Value, ...]
    names: tuple[str, ...]
    """The names of the outputs, unless the result is a single array."""
    grid: ValueGrid
    resolution: Resolution
    table: TableResult | None = None
    """Set if the result is a table. Its arrays are then `outputs`, and the values that it holds itself are stale."""
    statistics: tuple[TakenStatistic, ...] = ()
    """The statistics that `bin` and `reduce` have taken of the values."""
    units: tuple[str, ...] = ()
    """The unit of each output, or an empty text where that isn't known."""


def check_one_grid(grids: Mapping[str, ValueGrid]) -> None:
    """Refuse results that are to lie side by side, but whose grids differ. `grids` has each under its name."""
    (first_name, first), *rest = grids.items()
    for name, grid in rest:
        if not grid.map.is_close(first.map):
            raise JobError(
                f"{first_name} ({format_shape(first.shape)}) and {name} ({format_shape(grid.shape)}) lie on different "
                "grids, so they can't be stored side by side.",
                "Give each an output of its own, or bring them onto one grid with the step resample.",
            )


def _saturating(nodes: list[Node], value: Value, dtype: DType, asked: DType) -> Value:
    """The value, or a new node that makes it a float if the output can't hold all its integers."""
    if dtype.kind in "fc" or np.can_cast(dtype, asked) or (asked.kind in "fc" and value.node != INPUT):
        return value
    nodes.append(Node(Expression((source_tree(0),), wide=dtype.itemsize >= 4 and value.node != INPUT), (value,)))
    return Value(len(nodes) - 1)


class FittedSteps(NamedTuple):
    """A job's steps, fitted to a volume. They suit any dtype.

    `outputs`, `names`, `grid`, `resolution` and `program` are those of the first result. `only` chooses another.
    """

    nodes: tuple[Node, ...]
    results: dict[str | None, FittedResult]
    """The wanted results, by the text that named each. None stands for the last step's result."""
    grids: dict[Value, ValueGrid]
    """The grid of each input, and of each result of a node."""
    stored: frozenset[Value]
    """The values that a job must store before any later step reads them."""
    meanings: list[dict[str, Any]]
    """The meaning of each step of the job."""
    first_nodes: list[int]
    """For each step of the job, the first of the nodes that it added."""
    corrections: tuple[Correction, ...]
    """The faults that earlier releases had in these steps, on this volume."""

    @property
    def result(self) -> FittedResult:
        return next(iter(self.results.values()))

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.result.outputs

    @property
    def names(self) -> tuple[str, ...]:
        return self.result.names

    @property
    def grid(self) -> ValueGrid:
        return self.result.grid

    @property
    def resolution(self) -> Resolution:
        return self.result.resolution

    @property
    def input_grid(self) -> ValueGrid:
        return self.grids[Value(INPUT)]

    def with_results(self, results: Mapping[str | None, FittedResult]) -> FittedSteps:
        """The steps with these results, and without the nodes that none of them needs."""
        nodes, values, kept = pruned(self.nodes, [value for result in results.values() for value in result.outputs])
        values |= {value: value for value in self.grids if value.node == INPUT}
        return self._replace(
            nodes=nodes,
            results={
                of: own._replace(outputs=tuple(map(values.__getitem__, own.outputs))) for of, own in results.items()
            },
            grids={new: self.grids[old] for old, new in values.items()},
            stored=frozenset(values[value] for value in self.stored if value in values),
            first_nodes=[bisect.bisect_left(kept, number) for number in self.first_nodes],
        )

    def only(self, *of: str | None) -> FittedSteps:
        """The steps for one of the wanted results, or for several that lie side by side under their names."""
        if len(of) == 1:
            return self.with_results({of[0]: self.results[of[0]]})
        chosen = {name or "x": self.results[name] for name in of}
        if tables := [name for name, result in chosen.items() if result.table]:
            raise JobError(f"{tables[0]} is a table, which can't lie beside other results.", "Give it its own output.")
        check_one_grid({name: result.grid for name, result in chosen.items()})
        names = [
            f"{name}_{inner}" if inner else name for name, result in chosen.items() for inner in result.names or [""]
        ]
        outputs = [value for result in chosen.values() for value in result.outputs]
        first = self.results[of[0]]
        is_alike = all(result.resolution == first.resolution for result in chosen.values())
        joined = FittedResult(tuple(outputs), tuple(names), first.grid, first.resolution if is_alike else "unknown")
        return self.with_results({None: joined})

    def program(self, inputs: Sequence[DType], output: str | None, where: Callable[[str], str]) -> Program:
        """The program for inputs of these dtypes, with the main input's first. `where` locates steps and dtype."""
        if len(self.results) > 1:
            return self.only(next(iter(self.results))).program(inputs, output, where)
        asked = None if output is None else np.dtype(output)
        real = program_arithmetic(self.nodes, inputs[0], asked)
        nodes = list(self.nodes)
        dtypes = result_dtypes(nodes, inputs, real)
        for step, sources in nodes:
            if not step.takes_complex and any(dtypes[value].kind == "c" for value in sources):
                raise JobError(
                    "the values are complex, but gradient_magnitude, deconvolution, the features, kernels that vary, "
                    "statistics that sort, reduce, peaks, bits and nan other than propagate need real ones.",
                    "Take their abs, real or imag with compute first.",
                    where("steps"),
                )
        result = np.result_type(*(dtypes[value] for value in self.outputs)).newbyteorder("=")
        if result.kind == "b":
            result = np.dtype(np.uint8)
        if result.kind == "c" and asked is not None and asked.kind != "c":
            raise JobError(
                f"the result is complex, and {asked} would lose half of it.", f"Use {result}.", where("dtype")
            )
        if not nodes and asked is not None and result.kind in "fc" and not np.can_cast(result, asked):
            nodes = [Node(Expression((source_tree(0),)), (value,)) for value in self.outputs]
            outputs = tuple(map(Value, range(len(nodes))))
        else:
            outputs = tuple(
                _saturating(nodes, value, dtypes[value], result if asked is None else asked) for value in self.outputs
            )
        own_grids = (self.grids[Value(INPUT, position)] for position in range(len(inputs)))
        input_grids = tuple(None if grid is self.input_grid else grid.map for grid in own_grids)
        return Program(
            tuple(nodes),
            outputs,
            self.names,
            real,
            result if asked is None else asked,
            input_grids=input_grids if any(input_grids) else (),
        )
