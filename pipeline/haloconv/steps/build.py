"""Builds the graph of nodes that a job's steps give for one image, and finds the results that its outputs want."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from haloconv.axes.axis import Axes
from haloconv.inputs.model.description import FitsHeader
from haloconv.inputs.model.image import Image
from haloconv.inputs.selection.extra import ExtraGrid
from haloconv.steps.context import Context, Notes
from haloconv.steps.fitted import FittedResult, FittedSteps, check_one_grid
from haloconv.steps.graph import Built, Graph, Result, TableResult, named_arrays
from haloconv.steps.input_beams import fit_spectral_filters, result_resolution, units_of
from haloconv.steps.longitudes import note_cylindrical, with_seams
from haloconv.steps.masks import fitted_mask_name, mask_for
from haloconv.steps.quantity import statistics_of
from haloconv.steps.scope import Binding, Scope
from haloconv.steps.settings import WindowSettings
from haloconv.steps.syntax import Reference, parse_reference
from haloconv.steps.table import KINDS, StepSettings
from haloconv.steps.value_grid import ValueGrid
from haloconv_workers.core.errors import JobError, JobErrors, located
from haloconv_workers.core.region import Region
from haloconv_workers.program import INPUT, Value, pruned
from haloconv_workers.steps.broadcast import Broadcast
from haloconv_workers.steps.expression import Expression, source_tree
from haloconv_workers.steps.unpack import Unpack

_PREVIOUS = "x"
"""The name under which a step reads the result of the step before it, or the result that its `of` names."""


class Wanted(NamedTuple):
    """A result that an output stores (`output.of`), or uses as its mask (`output.where`)."""

    of: str | None = None
    """The text that names the result, or None for the last step's result."""
    where: str = ""
    """The location of that text in the job, for messages."""
    masks: tuple[str | None, ...] = ()
    """If this result is a mask: the wanted results that it masks. It is then brought onto the grid of each."""


def _check_keeps_grid(graph: Graph, first_node: int, kind: str) -> None:
    """Catch a kind of step that changes the grid, and doesn't say so. Any step may broadcast its sources."""
    for number, (step, sources) in enumerate(graph.nodes[first_node:], first_node):
        if not isinstance(step, Broadcast) and graph.grids[Value(number)].map != graph.grids[sources[0]].map:
            raise TypeError(f"The step {kind} changes the grid, so its StepKind needs changes_grid=True.")


def _build_step(context: Context, step: StepSettings) -> Built:
    """Add one step's nodes to the graph. Returns its result, and its settings as they go into the fingerprint."""
    if step.name in context.scope.bindings:
        cause = f'"{step.name}" already names an earlier result or an extra input.'
        raise JobError(cause, "Choose another name.", context.where("name"))
    labels = {"name": step.name} if step.name else {}
    if step.of is not None:
        reference = parse_reference(step.of)
        labels["of"] = str(reference)
        with context.at("of"):
            chosen = Binding(context.scope.result(reference))
        context = dataclasses.replace(context, scope=context.scope.with_binding(_PREVIOUS, chosen))
    source = context.scope.bindings[_PREVIOUS].result
    grid = context.graph.grid(source or Value(INPUT))
    context = dataclasses.replace(context, axes=grid.axes)
    spec = getattr(step, step.kind)
    if isinstance(spec, WindowSettings):
        spec = spec.with_hole_rule(grid.is_coarse)
    first_node = len(context.graph)
    result, meaning = KINDS[step.kind].build(context.within(step.kind), spec)
    if not changes_grid([step]):
        _check_keeps_grid(context.graph, first_node, step.kind)
    return Built(result, {step.kind: meaning | labels})


class _Chain(NamedTuple):
    """A list of steps that has been built."""

    built: list[Built]
    first_nodes: list[int]
    """The number of each step's first node."""
    scope: Scope
    """The names after the last step."""
    earlier: list[tuple[Binding, str]]
    """The result of each step but the last, with the step's location."""

    def check_all_read(self) -> None:
        if unread := [where for binding, where in self.earlier if not binding.is_read]:
            remedy = "Remove the step, or give it a name and use that in a later step's of or compute."
            raise JobErrors([JobError("no step reads its result.", remedy, where) for where in unread])


def _build_steps(outer: Context, contexts: Sequence[Context], steps: Sequence[StepSettings]) -> _Chain:
    """Build a list of steps. Each step reads the one before it, and may read any earlier one by name."""
    scope = outer.scope
    bindings = []
    first_nodes = []

    def build(index: int) -> Built:
        nonlocal scope
        step = steps[index]
        context = dataclasses.replace(contexts[index], scope=scope)
        first_nodes.append(len(context.graph))
        binding = Binding(None)
        bindings.append((binding, context.where("")))
        scope = scope.with_binding(_PREVIOUS, binding)
        if step.name:
            scope = scope.with_binding(step.name, binding)
        built = _build_step(context, step)
        binding.result = built.result
        return built

    built = outer.build_each(range(len(steps)), build)
    return _Chain(built, first_nodes, scope, bindings[:-1])


def _build_nested_steps(context: Context, steps: StepSettings | tuple[StepSettings, ...]) -> tuple[Result, Any]:
    """Build a step or a list of steps within another step, as in a `bank`. Returns the result and the settings."""
    if not isinstance(steps, tuple):
        return _build_step(context, steps)
    if not steps:
        # Each empty list gets a step of its own, since a plan tells the nodes of a pass apart by their steps' identity.
        return context.graph.add(Expression((source_tree(0),)), context.source()), []
    contexts = [dataclasses.replace(context, where=_entry_locator(context, index)) for index in range(len(steps))]
    chain = _build_steps(context, contexts, steps)
    chain.check_all_read()
    return chain.built[-1].result, [step.meaning for step in chain.built]


def _entry_locator(context: Context, index: int) -> Callable[[str], str]:
    return lambda key: f"{context.where('')}[{index}].{key}".rstrip(".")


def _find(context: Context, scope: Scope, wanted: Wanted) -> Result:
    with located(wanted.where or context.where("steps")):
        if wanted.masks and wanted.of and "[" not in wanted.of and set(wanted.of) & set("./"):
            raise JobError(
                "where takes a name, and not a path.", "Put the file in extra_inputs, and give its name there."
            )
        result = scope.result(Reference(_PREVIOUS) if wanted.of is None else parse_reference(wanted.of))
        names, values = named_arrays(result)
        if names:
            check_one_grid(dict(zip(names, map(context.graph.grid, values))))
    return result


def _fitted_masks(context: Context, wanted: Sequence[Wanted], found: Mapping[str | None, Result]) -> dict[str, Value]:
    """Each mask on the grid of each result that it masks. `found` has the wanted results by their names."""
    masks = {}
    for name, where, masked in wanted:
        for of in masked:
            assert name is not None
            with located(where):
                masks[fitted_mask_name(name, of)] = mask_for(context, name, found[name], found[of])
    return masks


def _fitted_result(context: Context, result: Result) -> FittedResult:
    names, values = named_arrays(result)
    table = result if isinstance(result, TableResult) else None
    statistics = statistics_of(values, context.graph.nodes)
    resolution = result_resolution(context, values)
    known = units_of(context)
    units = tuple(known.get(value, "") for value in values)
    return FittedResult(values, names, context.graph.grid(result), resolution, table, statistics, units)


def changes_grid(steps: Sequence[StepSettings]) -> bool:
    """Tell if any of the steps, or of those within a `bank` step, is of a kind that changes the grid."""
    entries = (entry for step in steps if step.kind == "bank" for entry in getattr(step, step.kind).values())
    return any(KINDS[step.kind].changes_grid for step in steps) or any(
        changes_grid(entry if isinstance(entry, tuple) else [entry]) for entry in entries
    )


def _extra_grid(input_grid: ValueGrid, extra: ExtraGrid | None, where: str, is_one_grid: bool) -> ValueGrid:
    """The grid of an extra input.

    If no step changes the grid, an extra input that lacks some axes gets the input's grid. It is then repeated along
    those axes, which takes no copy.
    """
    if extra is None or (is_one_grid and not extra.own_axes):
        return input_grid
    mismatch = extra.mismatch.within(where) if extra.mismatch else None
    return input_grid.of_extra(extra, mismatch)


def fit_steps(
    steps: Sequence[StepSettings],
    axes: Axes,
    volume_name: str,
    where: Callable[[str], str],
    notes: Notes,
    inputs: Mapping[str, Unpack],
    header: FitsHeader | None = None,
    extra_images: Sequence[Image] = (),
    unit: str = "",
    *,
    wanted: Sequence[Wanted] = (Wanted(),),
    window: Region | None = None,
    extra_grids: Mapping[str, ExtraGrid] | None = None,
) -> FittedSteps:
    """Build a job's steps for one volume. Raises JobError.

    Parameters
    ----------
    axes, volume_name, unit, header
        The volume's axes, its name in messages, the unit of its values, and its FITS header if it has one.
    where
        Gives the location of a key of the job, for messages.
    notes
        Collects the warnings of the steps, and the files that they read.
    inputs
        The step that unpacks the stored values of each input, by its name. "input" is first, and the extras follow.
    extra_images, extra_grids
        The image of each extra input, and how its grid differs from the input's.
    wanted
        The results that are needed. Nodes that none of them depends on are dropped.
    window
        The region of the volume that the job selects.
    """
    input_grid = ValueGrid.of_input(axes, window)
    extra_grids = extra_grids or {}
    is_one_grid = not changes_grid(steps)
    graph = Graph(
        [_extra_grid(input_grid, extra_grids.get(name), where(f"extra_inputs.{name}"), is_one_grid) for name in inputs]
    )
    bindings = {}
    for position, (name, unpack) in enumerate(inputs.items()):
        stored = Value(INPUT, position)
        bindings[name] = Binding(stored if unpack == Unpack() else graph.add(unpack, stored))
    scope = Scope({_PREVIOUS: bindings["input"], **bindings})
    context = Context(
        axes,
        volume_name,
        where,
        _build_nested_steps,
        scope,
        notes,
        graph,
        header=header,
        extra_images=extra_images,
        unit=unit,
    )
    chain = _build_steps(context, [context.within(f"steps[{index}]") for index in range(len(steps))], steps)
    found = dict(context.build_each(wanted, lambda one: (one.of, _find(context, chain.scope, one))))
    chain.check_all_read()
    if unread := [name for name, binding in bindings.items() if name != "input" and not binding.is_read]:
        remedy = "Remove it, or use its name in a step's of or compute."
        raise JobErrors([JobError("no step reads it.", remedy, where(f"extra_inputs.{name}")) for name in unread])

    # A filter along a radio cube's spectral axis must read channels that have one beam.
    fit_spectral_filters(context)
    found.update(_fitted_masks(context, wanted, found).items())
    results = {of: _fitted_result(context, result) for of, result in found.items()}
    needed = pruned(graph.nodes, [value for result in results.values() for value in result.outputs]).kept
    # Steps that wrap round the globe must count a repeated column of longitudes once.
    nodes = tuple(with_seams(graph, needed))
    # Earlier releases measured distances in cylindrical projections wrongly, so their blocks can't be continued.
    note_cylindrical(steps, axes, graph)
    meanings = [step.meaning for step in chain.built]
    corrections = tuple(graph.corrections)
    whole = FittedSteps(nodes, results, graph.grids, frozenset(graph.stored), meanings, chain.first_nodes, corrections)
    # This drops the nodes that no result needs.
    return whole.with_results(results)
