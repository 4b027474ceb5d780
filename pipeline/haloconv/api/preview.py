"""Computes one plane of a job in this process, to look at before the job is queued."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import psutil

from haloconv.array_io.array import IoResources
from haloconv.array_io.files.sharing import sharing
from haloconv.array_io.readers import open_reader
from haloconv.axes.axis import find_axis, label, spatial
from haloconv.base.amounts import format_bytes
from haloconv.base.summary import Summary
from haloconv.cluster.resources import machine_cores
from haloconv.design.passes import Computation
from haloconv.design.unstored import unstored_result
from haloconv.inputs.model.image import Image
from haloconv.inputs.opening import Sources, open_sources
from haloconv.inspecting.picture import save_png, side_by_side
from haloconv.job.model import Job, JobLike
from haloconv_workers import executor
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.program import INPUT, Node, Program, Value
from haloconv_workers.runtimes import get_runtime

_SIDE = 512
_MOST_PIXELS = 4096**2
_MOST_COUNTS = 20


class Preview(Summary):
    """`before` is a plane of the input. `after` is the same of the result, or for a bank one plane a filter."""

    def __init__(self, before: Array, after: Array, names: tuple[str, ...], where: dict[str, Any]) -> None:
        self.before = before
        self.after = after
        self.names = names
        self.where = where
        self._path: str | None = None

    def _repr_png_(self) -> bytes:
        where = ", ".join(f"{axis} {indices}" for axis, indices in self.where.items())
        return side_by_side(
            [
                (f"input: {where}", self.before),
                *(
                    zip(self.names, self.after.reshape(-1, *self.before.shape))
                    if self.names
                    else [("result", self.after)]
                ),
            ]
        )

    def _repr_html_(self) -> None:  # type: ignore[override]
        """None, so that a notebook shows the picture."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture as a PNG. Only another PNG is replaced."""
        save_png(self._repr_png_(), path)
        self._path = os.fspath(path)

    def to_dict(self) -> dict[str, Any]:
        return {"picture": self._path, "select": self.where}

    def _rows(self) -> list[tuple[str, str]]:
        return [
            ("Plane", ", ".join(f"{k} {v}" for k, v in self.where.items())),
            ("Picture", self._path or "not saved"),
        ]


def _plane(image: Image, chosen: set[int]) -> tuple[Region, list[int]]:
    """A plane of the selection, and its two axes. Unless the caller chose them, these are cut to their middles."""
    shape = image.window.shape
    space = spatial(image.axes)
    long = [axis for axis, n in enumerate(shape) if n > 1]
    shown = sorted(sorted(long, key=lambda axis: (axis in space, axis))[-2:])
    spans = []
    for axis, n in enumerate(shape):
        size = 1 if axis not in shown else n if axis in chosen else min(n, _SIDE)
        start = (n - size + 1) // 2 if axis in shown or axis in space else 0
        spans.append((start, start + size))
    return Region.of(spans), shown


def _opened(job: Job) -> Sources:
    return open_sources(job.input, job.extra_inputs, job.where, job.by_name)


def _with_selection(job: Job, select: Mapping[Any, Any]) -> tuple[Job, set[int]]:
    """The job with `select` laid over its input's own selection, and the axes that `select` names."""
    if not select:
        return job, set()
    axes = _opened(job).main.images[0].axes
    with located("select"):
        chosen = {find_axis(axes, key): value for key, value in select.items()}
    merged = {find_axis(axes, key): value for key, value in job.input.select.items()} | chosen
    keys = {**job.input.model_dump(), "select": {label(axes, axis): value for axis, value in merged.items()}}
    return job.model_copy(update={"input": type(job.input).parse(keys, str)}), set(chosen)


@sharing()
def _first_computation(job: Job) -> tuple[Image, Computation]:
    """The job's first image, and what is computed from it. Holes become what the output's format would store."""
    fitted, result = unstored_result(job, _opened(job))
    return fitted.image, result.computation


def _preview(job: Job, select: Mapping[Any, Any]) -> Preview:
    job, chosen = _with_selection(job, select)
    image, computation = _first_computation(job)
    runtime = get_runtime(job.run.device)
    plane, shown = _plane(image, chosen)
    array = image.array
    if plane.size > _MOST_PIXELS:
        raise JobError(
            f"a plane of {plane.size:,} pixels is too large to draw.", "Choose at most 4096x4096.", where="select"
        )
    needed = computation.estimate(runtime.device, plane).peak
    free = getattr(runtime.device, "memory", psutil.virtual_memory().available)
    if needed > free:
        raise JobError(
            f"The plane with its halo needs {format_bytes(needed)}, and there is {format_bytes(free)}.",
            "Select less, or use a smaller halo.",
        )
    held = computation.needs(plane)
    wanted = computation.wanted(plane)
    computation.source.read(
        open_reader(array, IoResources(machine_cores())), held, data := np.empty(held.shape, array.dtype)
    )
    io = IoResources(machine_cores())
    extras = [extra.read(open_reader(extra.view.array, io), held) for extra in computation.extras]
    unpacked = np.result_type(computation.program.arithmetic, np.complex64 if array.dtype.kind == "c" else np.float32)
    results = []
    unpacking = Program(
        (Node(image.unpack, (Value(INPUT),)),), (Value(0),), (), computation.program.arithmetic, unpacked
    )
    for program in (unpacking, computation.program):
        out = np.empty(program.result_shape(plane.shape), program.output)
        executor.run_block(program, runtime, computation.source.shape, [data, *extras], held, wanted, out)
        results.append(out.reshape(program.result_shape((1, 1, *(plane.shape[axis] for axis in shown))[-2:])))
    where = {}
    for axis, (a, b) in enumerate(plane.spans):
        indices = image.indices(axis)[a:b]
        where[label(image.axes, axis)] = f"{indices[0]}:{indices[-1] + 1}" if axis in shown else indices[0]
    return Preview(results[0], results[1], computation.program.names, where)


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
    job: JobLike, select: Mapping[Any, Any] | None = None, *, iterations: Sequence[int] | None = None
) -> Preview:
    """Compute one plane of a job's result, with its true neighbours as the halo. The output is not opened.

    Parameters
    ----------
    job : str, path, dict or Job
        A job file in YAML, JSON or TOML, or the same keys as a dict.
    select : mapping, optional
        As the job's `input.select`. By default the plane is in the middle of the volume, at the first time and channel,
        and at most 512 pixels a side.
    iterations : sequence of int, optional
        Deconvolve with each of these counts in place of the job's. `after` then has a first axis for them.

    Returns
    -------
    Preview
        It has the arrays `before` and `after`, and `save(path)` for a PNG. A notebook shows it as a picture.

    Examples
    --------
    >>> _ = zarr.create_array("stack.zarr", data=np.ones((9, 20, 30), "uint16"), dimension_names=["z", "y", "x"])
    >>> job = {"input": "stack.zarr", "steps": [{"gaussian": {"sigma": 2}}], "output": "smooth.zarr"}
    >>> hc.preview(job, {"z": 4}).after.shape
    (20, 30)
    """
    loaded = Job.load(job)
    if iterations is None:
        return _preview(loaded, select or {})
    if not 1 <= len(iterations) <= _MOST_COUNTS:
        raise JobError(
            f"there are {len(iterations)} counts.", f"Give between 1 and {_MOST_COUNTS}.", where="iterations"
        )
    jobs = [_with_iterations(loaded, count) for count in iterations]
    previews = [_preview(variant, select or {}) for variant in jobs]
    first = previews[0]
    names = tuple(f"{name} {count} iterations".strip() for count in iterations for name in first.names or [""])
    return Preview(first.before, np.stack([found.after for found in previews]), names, first.where)
