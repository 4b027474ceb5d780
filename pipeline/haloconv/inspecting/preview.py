"""Computes one plane of a job in this process, to look at before the job is queued."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from haloconv.axes import find_axis, label, spatial
from haloconv.inputs.image import Image
from haloconv.inspecting.picture import side_by_side
from haloconv.job.model import Job, JobLike
from haloconv.planning.design import Design, design_job
from haloconv.planning.passes import Filtering
from haloconv.planning.resources import machine_cores
from haloconv.storage.array import Means
from haloconv.summary import Summary
from haloconv.units import format_bytes
from haloconv_workers import executor
from haloconv_workers.errors import JobError
from haloconv_workers.layout import Array
from haloconv_workers.program import Program
from haloconv_workers.region import Region
from haloconv_workers.runtimes import get_runtime

_SIDE = 512
_MOST_PIXELS = 4096**2


class Preview(Summary):
    """`before` is a plane of the input. `after` is the same of the result, or for a bank one plane a filter."""

    def __init__(self, before: Array, after: Array, names: tuple[str, ...], where: dict[str, Any]) -> None:
        self.before, self.after, self._names, self._where = before, after, names, where
        self._path: str | None = None

    def _repr_png_(self) -> bytes:
        where = ", ".join(f"{axis} {indices}" for axis, indices in self._where.items())
        return side_by_side(
            [
                (f"input: {where}", self.before),
                *(zip(self._names, self.after) if self._names else [("result", self.after)]),
            ]
        )

    def _repr_html_(self) -> None:  # type: ignore[override]
        """None, so that a notebook shows the picture."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture as a PNG. Only another PNG is replaced."""
        try:
            if os.path.exists(path):
                with open(path, "rb") as old:
                    if old.read(4) not in (b"", b"\x89PNG"):
                        raise JobError(f"{path} exists and is not a PNG. Choose another name.")
            Path(path).write_bytes(self._repr_png_())
        except OSError as error:
            raise JobError(f"Can't write {path}: {error.strerror}. Choose another place.") from error
        self._path = os.fspath(path)

    def to_dict(self) -> dict[str, Any]:
        return {"picture": self._path, "select": self._where}

    def _rows(self) -> list[tuple[str, str]]:
        return [
            ("Plane", ", ".join(f"{k} {v}" for k, v in self._where.items())),
            ("Picture", self._path or "not saved"),
        ]


def _plane(image: Image, chosen: set[int]) -> tuple[Region, list[int]]:
    """A plane of the selection, and its two axes. Unless the caller chose them, these are cut to their middles."""
    shape, space = image.window.shape, spatial(image.axes)
    long = [axis for axis, n in enumerate(shape) if n > 1]
    shown = sorted(sorted(long, key=lambda axis: (axis in space, axis))[-2:])
    spans = []
    for axis, n in enumerate(shape):
        size = 1 if axis not in shown else n if axis in chosen else min(n, _SIDE)
        start = (n - size + 1) // 2 if axis in shown or axis in space else 0
        spans.append((start, start + size))
    return Region.of(spans), shown


def _design(job: Job, select: Mapping[Any, Any]) -> tuple[Design, set[int]]:
    design = design_job(job)
    if not select:
        return design, set()
    axes = design.product.images[0].image.axes
    try:
        chosen = {find_axis(axes, key): value for key, value in select.items()}
    except ValueError as error:
        raise JobError(f"select: {error}") from None
    merged = {find_axis(axes, key): value for key, value in job.input.select.items()} | chosen
    keys = {**job.input.model_dump(), "select": {label(axes, axis): value for axis, value in merged.items()}}
    output = job.output.model_copy(update={"pyramid": job.output.pyramid and 1})
    return design_job(job.model_copy(update={"input": type(job.input).parse(keys, str), "output": output})), set(chosen)


def preview(job: JobLike, select: Mapping[Any, Any] | None = None) -> Preview:
    """Compute one plane of a job's result, with its true neighbours as the halo. Nothing is written.

    `select` is as the job's `input.select`. By default the plane is in the middle of the volume, at the first time and
    channel, and at most 512 pixels a side.
    """
    design, chosen = _design(Job.load(job), select or {})
    one, image, runtime = design.passes[0], design.product.images[0].image, get_runtime(design.job.run.device)
    (plane, shown), work, array = _plane(image, chosen), one.work, image.array
    assert isinstance(work, Filtering)
    if plane.size > _MOST_PIXELS:
        raise JobError(f"select: a plane of {plane.size:,} pixels is too large to draw. Choose at most 4096x4096.")
    needed, free = (
        work.estimate(runtime.device, array.dtype, plane).peak,
        getattr(runtime.device, "memory", psutil.virtual_memory().available),
    )
    if needed > free:
        raise JobError(
            f"The plane with its halo needs {format_bytes(needed)}, and there is {format_bytes(free)}. "
            "Select less, or use a smaller halo."
        )
    held, wanted = work.needs(plane), plane.moved(work.corner)
    one.source.read(array.reader(Means(machine_cores())), held, data := np.empty(held.shape, array.dtype))
    unpacked = np.result_type(work.program.arithmetic, np.complex64 if array.dtype.kind == "c" else np.float32)
    results = []
    for program in (Program((image.unpack,), work.program.arithmetic, unpacked), work.program):
        out = np.empty(program.result_shape(plane.shape), program.output)
        executor.run_block(program, runtime, work.volume, data, held, wanted, out)
        results.append(out.reshape(program.result_shape((1, 1, *(plane.shape[axis] for axis in shown))[-2:])))
    where = {}
    for axis, (a, b) in enumerate(plane.spans):
        indices = image.indices(axis)[a:b]
        where[label(image.axes, axis)] = f"{indices[0]}:{indices[-1] + 1}" if axis in shown else indices[0]
    return Preview(results[0], results[1], work.program.names, where)
