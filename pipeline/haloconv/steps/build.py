"""Turns a job's steps into the program that workers run."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes.axis import Axes
from haloconv.base.version import Correction
from haloconv.inputs.model.description import FitsHeader
from haloconv.inputs.model.image import Image
from haloconv.steps.context import Context, Notes
from haloconv.steps.graph import Built, Graph, Result, Several
from haloconv.steps.input_beams import fit_spectral_filters, result_resolution
from haloconv.steps.longitudes import note_cylindrical, with_seams
from haloconv.steps.resolution import Resolution
from haloconv.steps.scope import Binding, Scope
from haloconv.steps.syntax import parse_reference
from haloconv.steps.table import KINDS, StepSettings
from haloconv_workers.core.errors import JobError, JobErrors
from haloconv_workers.core.layout import DType
from haloconv_workers.program import INPUT, Node, Program, Value, program_arithmetic, result_dtypes
from haloconv_workers.steps.expression import Expression, source_tree
from haloconv_workers.steps.unpack import Unpack

_IDENTITY = Expression((source_tree(0),))


class FittedSteps(NamedTuple):
    """A job's steps, fitted to a volume. They suit any dtype."""

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    names: tuple[str, ...]
    """The names of the outputs, if the last step has several results."""
    meanings: list[dict[str, Any]]
    """The meaning of each step of the job."""
    first_nodes: list[int]
    """For each step of the job, the first of the nodes that it added."""
    resolution: Resolution
    corrections: tuple[Correction, ...]
    """The faults that earlier releases had in these steps, on this volume."""

    def program(self, inputs: Sequence[DType], output: str | None, where: Callable[[str], str]) -> Program:
        """The program for inputs of these dtypes, with the main input's first. `where` locates steps and dtype."""
        asked = None if output is None else np.dtype(output)
        real = program_arithmetic(self.nodes, inputs[0], asked)
        nodes, outputs = self.nodes, self.outputs
        if not nodes:
            stored = np.dtype(np.uint8) if inputs[0].kind == "b" else inputs[0].newbyteorder("=")
            if asked is None or np.can_cast(stored, asked):
                return Program((), outputs, (), real, stored if asked is None else asked)
            nodes, outputs = (Node(_IDENTITY, outputs),), (Value(0),)
        dtypes = result_dtypes(nodes, inputs, real)
        for step, sources in nodes:
            if not step.takes_complex and any(dtypes[value].kind == "c" for value in sources):
                raise JobError(
                    "the values are complex, but gradient_magnitude, deconvolution, the features, weights that vary "
                    "and nan other than propagate need real ones.",
                    "Take their abs, real or imag with compute first.",
                    where("steps"),
                )
        result = np.result_type(*(dtypes[value] for value in outputs))
        if result.kind == "c" and asked is not None and asked.kind != "c":
            raise JobError(
                f"the result is complex, and {asked} would lose half of it.", f"Use {result}.", where("dtype")
            )
        return Program(nodes, outputs, self.names, real, result if asked is None else asked)


def _build_step(context: Context, step: StepSettings) -> Built:
    if step.name in context.scope.bindings:
        cause = f'"{step.name}" already names an earlier result or an extra input.'
        raise JobError(cause, "Choose another name.", context.where("name"))
    labels = {"name": step.name} if step.name else {}
    if step.of is not None:
        reference = parse_reference(step.of)
        labels["of"] = str(reference)
        with context.at("of"):
            chosen = Binding(context.scope.result(reference))
        context = dataclasses.replace(context, scope=context.scope.binding("x", chosen))
    result, meaning = KINDS[step.kind].build(context.within(step.kind), getattr(step, step.kind))
    return Built(result, {step.kind: meaning | labels})


def _build_steps(contexts: Sequence[Context], steps: Sequence[StepSettings], first_nodes: list[int]) -> list[Built]:
    """Build a list of steps. Each step reads the one before it, and may read any earlier one by name.

    The number of each step's first node is appended to `first_nodes`.
    """
    scope = contexts[0].scope
    bindings = []

    def build(index: int) -> Built:
        nonlocal scope
        step = steps[index]
        context = dataclasses.replace(contexts[index], scope=scope)
        first_nodes.append(len(context.graph))
        bindings.append(binding := Binding(None))
        scope = scope.binding("x", binding)
        if step.name:
            scope = scope.binding(step.name, binding)
        built = _build_step(context, step)
        binding.result = built.result
        return built

    built = contexts[0].build_each(range(len(steps)), build)
    if unread := [context for context, binding in zip(contexts, bindings[:-1]) if not binding.is_read]:
        remedy = "Remove it, or read it with of or in a compute."
        raise JobErrors([JobError("no step reads its result.", remedy, context.where("")) for context in unread])
    return built


def _build_chain(context: Context, steps: StepSettings | tuple[StepSettings, ...]) -> tuple[Result, Any]:
    if not isinstance(steps, tuple):
        return _build_step(context, steps)
    if not steps:
        return context.graph.add(_IDENTITY, context.source()), []
    contexts = [dataclasses.replace(context, where=_entry_locator(context, index)) for index in range(len(steps))]
    built = _build_steps(contexts, steps, [])
    return built[-1].result, [step.meaning for step in built]


def _entry_locator(context: Context, index: int) -> Callable[[str], str]:
    return lambda key: f"{context.where('')}[{index}].{key}".rstrip(".")


def fit_steps(
    steps: Sequence[StepSettings],
    axes: Axes,
    volume: str,
    where: Callable[[str], str],
    notes: Notes,
    inputs: Mapping[str, Unpack],
    header: FitsHeader | None = None,
    extra_images: Sequence[Image] = (),
    unit: str = "",
) -> FittedSteps:
    """Fit a job's steps to a volume. `volume` is its name in messages, and `unit` is the unit of its values.

    `inputs` has `input` and then each extra input, with what turns its stored values into those that the steps see.
    """
    graph = Graph()
    bindings = {}
    for position, (name, unpack) in enumerate(inputs.items()):
        stored = Value(INPUT, position)
        bindings[name] = Binding(stored if unpack == Unpack() else graph.add(unpack, stored))
    scope = Scope({"x": bindings["input"], **bindings})
    context = Context(
        axes, volume, where, _build_chain, scope, notes, graph, header=header, extra_images=extra_images, unit=unit
    )
    first_nodes: list[int] = []
    contexts = [context.within(f"steps[{index}]") for index in range(len(steps))]
    built = _build_steps(contexts, steps, first_nodes) if steps else []
    if unread := [name for name, binding in bindings.items() if name != "input" and not binding.is_read]:
        raise JobError("no step reads it.", "Remove it, or use it in a compute.", where(f"extra_inputs.{unread[0]}"))

    fit_spectral_filters(context)
    result = built[-1].result if built else context.source()
    names, values = zip(*result.flattened()) if isinstance(result, Several) else ((), (result,))
    kept, nodes, outputs = graph.pruned(values)
    nodes = with_seams(nodes, axes, graph)
    note_cylindrical(steps, axes, graph)
    first_nodes = [bisect.bisect_left(kept, number) for number in first_nodes]
    meanings = [step.meaning for step in built]
    resolution = result_resolution(context, values)
    return FittedSteps(nodes, outputs, names, meanings, first_nodes, resolution, tuple(graph.corrections))


def check_numeric(dtype: DType, volume: str) -> None:
    """Refuse a volume whose dtype is not a number that the engines can hold."""
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise JobError(f"{volume} holds {dtype}, which can't be filtered.", "Give numbers of up to 64 bits a part.")
