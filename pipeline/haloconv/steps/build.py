"""Turns a job's steps into the program that workers run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.base.axes import Axes
from haloconv.steps.context import Context, Notes
from haloconv.steps.graph import Built
from haloconv.steps.table import KINDS, StepSettings
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.program import INPUT, Node, Program, Value, result_dtypes
from haloconv_workers.steps.unpack import Unpack


class FittedSteps(NamedTuple):
    """A job's steps, fitted to a volume. They suit any dtype."""

    nodes: tuple[Node, ...]
    built: list[Built]
    """What each step of the job has become."""
    first_nodes: list[int]
    """For each step of the job, the first of the nodes that it added."""

    @property
    def meanings(self) -> list[dict[str, Any]]:
        return [step.meaning for step in self.built]

    def program(self, source: DType, output: str | None, place: Callable[[str], str]) -> Program:
        """`place` names the keys steps and dtype."""
        asked = None if output is None else np.dtype(output)
        real = arithmetic_dtype(source, asked)
        dtypes = result_dtypes(self.nodes, [source], real)
        for step, sources in self.nodes:
            if not step.takes_complex and any(dtypes[value].kind == "c" for value in sources):
                raise JobError(
                    f"{place('steps')}: the values are complex, but gradient_magnitude, richardson_lucy and nan other "
                    "than propagate need real ones. Filter the real and imaginary parts apart."
                )
        last = self.built[-1]
        result = np.result_type(*(dtypes[value] for value in last.results))
        if result.kind == "c" and asked is not None and asked.kind != "c":
            raise JobError(f"{place('dtype')}: the result is complex, and {asked} would lose half of it. Use {result}.")
        return Program(self.nodes, last.results, last.names, real, result if asked is None else asked)


def _build_step(context: Context, step: StepSettings, source: Value) -> Built:
    built = KINDS[step.kind].build(context.within(step.kind), getattr(step, step.kind), source)
    return built._replace(meaning={step.kind: built.meaning})


def fit_steps(
    steps: Sequence[StepSettings], axes: Axes, volume: str, place: Callable[[str], str], notes: Notes, unpack: Unpack
) -> FittedSteps:
    """`volume` is what messages call it, and `unpack` turns its stored values into those that the steps see."""
    context = Context(axes, volume, place, _build_step, notes)
    current = Value(INPUT)
    if unpack != Unpack():
        (current,) = context.graph.add(unpack, current)
    first_nodes = []

    def build(index: int) -> Built:
        nonlocal current
        first_nodes.append(len(context.graph.nodes))
        within = context.within(f"steps[{index}]")
        built = _build_step(within, steps[index], current)
        if built.names and index < len(steps) - 1:
            raise JobError(
                f"{within.place('bank')}: only the last step can be a bank. Move it there, or run a second job."
            )
        current = built.results[0]
        return built

    built = context.build_each(range(len(steps)), build)
    return FittedSteps(context.graph.nodes, built, first_nodes)


def check_numeric(dtype: DType, volume: str) -> None:
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise JobError(f"{volume} holds {dtype}, which can't be filtered. Give numbers of up to 64 bits a part.")
