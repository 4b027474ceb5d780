"""Computes one plane of a job in this process, to look at before the job is queued."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from haloconv.api.job_result import JobResult
from haloconv.api.preview_plane import ShownPlane, input_plane, result_plane
from haloconv.api.tables import rows_in, table_form
from haloconv.array_io.files.sharing import sharing
from haloconv.axes.axis import find_axis, label
from haloconv.base.summary import Summary
from haloconv.design.computing import FittedImage, ImageResult
from haloconv.design.passes import Computation
from haloconv.design.unstored import unstored_result
from haloconv.inputs.opening import Sources, open_sources
from haloconv.inspecting.picture import Graph, Panel, save_png, side_by_side
from haloconv.job.model import Job, JobLike
from haloconv.outputs.result_grid import ResultGrid
from haloconv.steps.build import changes_grid
from haloconv.steps.deconvolution.auto import choices_as_json, choices_in_words
from haloconv.steps.fitted import FittedSteps
from haloconv.steps.table import KINDS
from haloconv.tuning.choosing import Chosen, auto_numbers
from haloconv.tuning.jobs import has_auto, unstored_choices
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array
from haloconv_workers.program import INPUT, Node, Program, Value
from haloconv_workers.steps.where import Where

_MOST_COUNTS = 20
_MOST_GRAPHS = 8


class Preview(Summary):
    """`before` is a plane of the input. `after` is that of the result, with a first axis if there are several."""

    def __init__(
        self,
        before: Panel,
        after: Panel,
        names: tuple[str, ...],
        where: dict[str, Any],
        table: Array | None = None,
        chosen: Chosen | None = None,
    ) -> None:
        self.panels = before, after
        self.before = before.values
        self.after = after.values
        self.names = names
        self.where = where
        self.table = table
        """For a result that is a table, the rows that are drawn. `after` is then the image that was searched."""
        self._chosen = chosen or Chosen((), {})
        self._path: str | None = None

    def _graphs(self) -> list[Graph]:
        """For `iterations: auto`: the error that the samples suggest for each count, and the count that was taken."""
        choices, curves = self._chosen
        labels = "iterations", "estimated extra squared error (relative)"
        return [
            Graph(f"{choice.label}: {choice.iterations} iterations", labels, *curves[choice.key], choice.iterations)
            for choice in choices
            if choice.key in curves and curves[choice.key].counts
        ][:_MOST_GRAPHS]

    def _repr_png_(self) -> bytes:
        before, after = self.panels
        planes = zip(self.names or [after.title], self.after.reshape(-1, *self.after.shape[-2:]))
        return side_by_side(
            [before, *(after._replace(title=name, values=plane) for name, plane in planes)], self._graphs()
        )

    def _repr_html_(self) -> None:  # type: ignore[override]
        """None, so that a notebook shows the picture."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture as a PNG. Only another PNG is replaced."""
        save_png(self._repr_png_(), path)
        self._path = os.fspath(path)

    def to_dict(self) -> dict[str, Any]:
        rows = {} if self.table is None else {"rows": len(self.table)}
        iterations = {"iterations": choices_as_json(self._chosen.choices)} if self._chosen.choices else {}
        return {"picture": self._path, "select": self.where, **rows, **iterations}

    def _rows(self) -> list[tuple[str, str]]:
        rows = [] if self.table is None else [("Peaks", f"{len(self.table):,} in or beside this plane")]
        if choices := self._chosen.choices:
            rows.append(("Iterations", choices_in_words(choices_as_json(choices))))
            rows += [("Warning", choice.warning) for choice in choices if choice.warning]
        return [("Plane", _in_words(self.where)), *rows, ("Picture", self._path or "not saved")]


def _in_words(where: Mapping[str, Any]) -> str:
    return ", ".join(f"{axis} {indices}" for axis, indices in where.items())


def _opened(job: Job) -> Sources:
    return open_sources(job.input, job.extra_inputs, job.where, job.by_name)


def _with_input_selection(job: Job, select: Mapping[str, Any]) -> Job:
    keys = {**job.input.model_dump(), "select": select}
    return job.model_copy(update={"input": type(job.input).parse(keys, str)})


def _search_of(steps: FittedSteps) -> Node:
    """The node that finds the rows of a table, before any mask drops some."""
    node = steps.nodes[steps.outputs[0].node]
    return steps.nodes[node.sources[0].node] if isinstance(node.step, Where) else node


def _depends_on_selection(steps: FittedSteps, axis: int) -> bool:
    """Tell if selecting less along an axis would change a plane, as it does a projection or the peaks beside it."""
    shape = steps.input_grid.shape
    if steps.result.table and _search_of(steps).step.reach(len(shape))[axis]:
        return True
    return not all(grid.map.keeps(axis, shape) for value, grid in steps.grids.items() if value.node != INPUT)


def _split_selection(job: Job, select: Mapping[Any, Any], of: str | None) -> tuple[Job, dict[int, Any], set[int]]:
    """The job with `select` laid over its input's selection, the rest of `select`, and all the axes that it names.

    The rest picks from the result of the job's own selection.
    """
    if not select:
        return job, {}, set()
    opened = _opened(job)
    axes = opened.main.images[0].axes
    with located("select"):
        by_label = {label(axes, find_axis(axes, key)): value for key, value in select.items()}
    chosen = {find_axis(axes, key): own for key, own in _with_input_selection(job, by_label).input.select.items()}
    picked = {}
    if changes_grid(job.steps) or any(KINDS[step.kind].gives_table for step in job.steps):
        steps = unstored_result(job, opened, of)[1].steps
        picked = {axis: own for axis, own in chosen.items() if _depends_on_selection(steps, axis)}
    merged = {find_axis(axes, key): own for key, own in job.input.select.items()}
    merged |= {axis: own for axis, own in chosen.items() if axis not in picked}
    return _with_input_selection(job, {label(axes, axis): own for axis, own in merged.items()}), picked, set(chosen)


def _located(grid: ResultGrid, plane: ShownPlane) -> dict[str, Any]:
    """Where a plane lies, by axis: in the input's stored indices, unless the steps changed the axis."""
    where: dict[str, Any] = {}
    for axis, along in enumerate(plane.indices):
        stored = grid.stored_indices(axis) or range(grid.shape[axis])
        first, last = stored[along[0]], stored[along[-1]]
        where[label(grid.image.axes, axis)] = f"{first}:{last + 1}" if axis in plane.shown else first
    return where


def _input_panel(job: Job, fitted: FittedImage, grid: ResultGrid, plane: ShownPlane) -> Panel:
    """The input's plane, unpacked and with its holes as NaN."""
    image = fitted.image
    dtype = np.result_type(fitted.arithmetic, np.complex64 if image.array.dtype.kind == "c" else np.float32)
    unpacking = Program((Node(image.unpack, (Value(INPUT),)),), (Value(0),), (), fitted.arithmetic, dtype)
    unpacked = JobResult(Computation(image.view, unpacking, image.window), (), image.axes, job.run.device)
    own = input_plane(image, grid.map, plane)
    title = f"input: {_in_words(_located(ResultGrid(image, GridMap.identity(image.window.shape)), own))}"
    axes = fitted.steps.input_grid.axes
    values = unpacked.take(own.arrays).reshape(own.shape)
    return Panel(title, values, own.aspect(axes), is_upward=own.is_upward(image, axes))


def _with_peaks(job: Job, fitted: FittedImage, result: ImageResult, plane: ShownPlane) -> tuple[Panel, Array]:
    """The image that a table's step searched, marked with the peaks whose windows reach the plane, and their rows."""
    steps = result.steps
    axes = steps.grid.axes
    search, (source,) = _search_of(steps)
    # One program gives the table's arrays and then the image, so that both share what they keep.
    both = steps.with_results({None: steps.result._replace(outputs=(*steps.outputs, source), names=(*steps.names, ""))})
    computation = fitted.computation(job, both, None)
    computed = JobResult(computation, both.stored, axes, job.run.device)
    *columns, image = range(len(both.outputs))
    margins = [0 if axis in plane.shown else reach for axis, reach in enumerate(search.reach(len(axes)))]
    near = [
        np.arange(max(0, along[0] - margin), min(length, along[-1] + 1 + margin))
        for along, margin, length in zip(plane.indices, margins, computation.shape)
    ]
    rows = rows_in(computed.take(near, tuple(columns)), tuple(along[0] for along in near))
    positions = [np.interp(rows.indices[a], plane.arrays[a], np.arange(len(plane.indices[a]))) for a in plane.shown]
    *_, down, across = [np.zeros(len(rows.indices[0]))] * 2 + positions
    panel = Panel(
        "peaks", computed.take(plane.arrays, (image,)).reshape(plane.shape), plane.aspect(axes), (down, across)
    )
    return panel, table_form(fitted, steps).table([rows])


def _preview(job: Job, select: Mapping[Any, Any], of: str | None) -> Preview:
    with sharing():
        # The counts are those of the whole job, whichever plane is shown.
        counts = unstored_choices(job, _opened(job), of) if has_auto(job.steps) else Chosen((), {})
        job, picked, chosen = _split_selection(job, select, of)
        opened = _opened(job)
        fitted, result = unstored_result(job, opened, of, counts.choices)
        if auto_numbers(result.steps):
            # `select` has named a channel that the job leaves out.
            counts = unstored_choices(job, opened, of)
            fitted, result = unstored_result(job, opened, of, counts.choices)
    steps = result.steps
    grid = fitted.result_grid(steps)
    plane = result_plane(grid, steps.grid.axes, picked, chosen)
    names, table = result.computation.program.names, None
    if steps.result.table:
        names, (after, table) = (), _with_peaks(job, fitted, result, plane)
    else:
        values = JobResult(result.computation, steps.stored, steps.grid.axes, job.run.device).take(plane.arrays)
        shape = result.computation.program.result_shape(plane.shape)
        after = Panel(of or "result", values.reshape(shape), plane.aspect(steps.grid.axes))
    after = after._replace(is_upward=plane.is_upward(fitted.image, steps.grid.axes))
    return Preview(_input_panel(job, fitted, grid, plane), after, names, _located(grid, plane), table, counts)


def _iterating(steps: Any) -> Iterator[dict[str, Any]]:
    """The settings of each step that iterates, among a job's dumped steps or a bank's entry."""
    for step in [steps] if isinstance(steps, dict) else steps:
        for entry in (step.get("bank") or {}).values():
            yield from _iterating(entry)
        settings = step.get("deconvolve") or step.get("richardson_lucy")
        if settings and settings.get("algorithm") != "wiener":
            yield settings


def _with_iterations(job: Job, count: int) -> Job:
    keys = job.model_dump(exclude_unset=True)
    iterating = list(_iterating(keys["steps"]))
    if not iterating:
        raise JobError("no step iterates.", "Leave iterations out.", where=job.where("steps"))
    for settings in iterating:
        settings["iterations"] = count
    return job.model_copy(update={"steps": Job.load(keys).steps})


def preview(
    job: JobLike,
    select: Mapping[Any, Any] | None = None,
    *,
    of: str | None = None,
    iterations: Sequence[int] | None = None,
) -> Preview:
    """Compute one plane of a job's result, with its true neighbours as the halo. The output is not opened.

    Parameters
    ----------
    job : str, path, dict or Job
        A job file in YAML, JSON or TOML, or the same keys as a dict. It needs no `output`.
    select : mapping, optional
        As the job's `input.select`. By default the plane is in the middle of the volume, at the first time and channel,
        and at most 512 pixels a side. Along an axis that the steps change, an index counts the result's voxels.
    of : str, optional
        The name of the result. By default it is the last step's.
    iterations : sequence of int, optional
        Deconvolve with each of these counts in place of the job's. `after` then has a first axis for them.

    Returns
    -------
    Preview
        It has the arrays `before` and `after`, and `save(path)` for a PNG. A notebook shows it as a picture.
        For `peaks`, `after` is the image that was searched, and `table` has the rows that are drawn on it.
        For `iterations: auto`, the picture also has the curve from which each count was chosen.

    Examples
    --------
    >>> _ = zarr.create_array("stack.zarr", data=np.ones((9, 20, 30), "uint16"), dimension_names=["z", "y", "x"])
    >>> job = {"input": "stack.zarr", "steps": [{"gaussian": {"sigma": 2}}], "output": "smooth.zarr"}
    >>> hc.preview(job, {"z": 4}).after.shape
    (20, 30)
    """
    loaded = Job.load(job)
    if iterations is None:
        return _preview(loaded, select or {}, of)
    if not 1 <= len(iterations) <= _MOST_COUNTS:
        raise JobError(
            f"there are {len(iterations)} counts.", f"Give between 1 and {_MOST_COUNTS}.", where="iterations"
        )
    jobs = [_with_iterations(loaded, count) for count in iterations]
    first = _preview(jobs[0], select or {}, of)
    if first.table is not None:
        raise JobError("the result is a table.", "Name the deconvolved result with of.", where="iterations")
    previews = [first, *(_preview(variant, select or {}, of) for variant in jobs[1:])]
    names = tuple(f"{name} {count} iterations".strip() for count in iterations for name in first.names or [""])
    before, after = first.panels
    return Preview(before, after._replace(values=np.stack([own.after for own in previews])), names, first.where)
