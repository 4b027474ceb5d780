"""Fits a job's steps to each image of its input. That gives what the job computes, wherever it may be stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.axes.axis import label
from haloconv.axes.value_units import conversion_factor
from haloconv.design.passes import Computation
from haloconv.inputs.conventions.beams import has_beam
from haloconv.inputs.model.image import Image
from haloconv.inputs.opening import Sources
from haloconv.inputs.selection.extra import ExtraInput, match_extra
from haloconv.job.model import Job
from haloconv.outputs.result_grid import ResultGrid
from haloconv.steps.build import Wanted, fit_steps
from haloconv.steps.context import Notes
from haloconv.steps.dtypes import check_numeric
from haloconv.steps.fitted import FittedSteps
from haloconv.steps.quantity import Radio, ResultQuantity, quantity_of
from haloconv.steps.resolution import Resolution, Restored
from haloconv.steps.sums import stated_unit
from haloconv.steps.syntax import parse_reference
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.layout import DType
from haloconv_workers.program import program_arithmetic


class ImageResult(NamedTuple):
    """One result of an image: an array, several arrays side by side, or a table."""

    steps: FittedSteps
    """The steps that this result needs."""
    computation: Computation
    """The result as one program on the job's inputs."""
    quantity: ResultQuantity


class FittedImage(NamedTuple):
    """A job's steps and extra inputs, fitted to one image."""

    inputs: tuple[Image, ...]
    """The image, and then each extra input."""
    steps: FittedSteps
    """The steps, with every result that the job's outputs name."""
    notes: Notes
    """What the steps found out as they were fitted to this image."""
    extras: tuple[ExtraInput, ...]
    arithmetic: DType
    """The precision of all the image's results. They share it, so that they can share their work."""

    @property
    def image(self) -> Image:
        return self.inputs[0]

    def result_grid(self, steps: FittedSteps) -> ResultGrid:
        """Where the one result of `steps` lies on the image."""
        return ResultGrid(self.image, steps.grid.on_selection(steps.input_grid))

    def computation(self, job: Job, steps: FittedSteps, dtype: str | None) -> Computation:
        """The computation of the one result of `steps`, as this dtype or else as its own."""
        dtypes = [image.array.dtype for image in self.inputs]
        program = steps.program(dtypes, dtype, lambda key: job.where(key.replace("dtype", "output.dtype")))
        program = dataclasses.replace(program, arithmetic=np.result_type(program.arithmetic, self.arithmetic))
        return Computation(
            self.image.view, program, steps.grid.window, self.extras, job.input.missing_chunks == "error"
        )

    def result(self, job: Job, of: Sequence[str | None], dtype: str | None) -> ImageResult:
        """The result with one of the wanted names, or several side by side. Raises JobError."""
        with located(job.where("output.of")):
            steps = self.steps.only(*of)
        computation = self.computation(job, steps, dtype)
        return ImageResult(steps, computation, quantity_of(computation.program, _radio(self.inputs, steps.resolution)))


def _radio(inputs: Sequence[Image], resolution: Resolution) -> Radio | None:
    """What the rules of units may assume of a radio image. `inputs` has the input and the extra ones."""
    header = inputs[0].description.fits
    is_restored = isinstance(resolution, Restored)
    if not is_restored and not (resolution == "input" and header and has_beam(header)):
        return None
    units = list(map(stated_unit, inputs))
    ratios = [position for position, unit in enumerate(units) if position and unit in ("", "1")]
    peers = [position for position, unit in enumerate(units) if conversion_factor(unit, units[0]) == 1]
    return Radio(is_restored, ratios, peers)


def _check_gaps(job: Job, image: Image, steps: FittedSteps, notes: Notes) -> None:
    """Refuse a selection with gaps along an axis on which the steps need a voxel's true neighbours or position."""
    ndim = len(image.axes)
    for axis in image.view.picks:
        is_filtered = axis not in image.turned and any(step.reach(ndim)[axis] for step, _ in steps.nodes)
        if is_filtered or axis in notes.position_axes:
            cause = "this axis is filtered" if is_filtered else "the kernel varies along this axis"
            raise JobError(
                f"{cause}, so its selection can have no gaps.",
                'Give an index, or a range such as "10:20".',
                job.where(f"input.select.{label(image.axes, axis)}"),
            )


def _extras(job: Job, opened: Sources, image: Image) -> tuple[ExtraInput, ...]:
    extras = []
    deskews = any(step.kind == "deskew" for step in job.steps)
    masks = {spec.where for spec in job.outputs}
    for name, extra in opened.extras.items():
        with located(job.where(f"extra_inputs.{name}")):
            check_numeric(extra.images[0].array.dtype, extra.root)
            extras.append(match_extra(image, extra, job.extra_inputs[name], deskews and name in masks))
    return tuple(extras)


def _named_by_outputs(job: Job) -> Iterator[Wanted]:
    """The results that a job's outputs store, and those that they use as masks."""
    for index, spec in enumerate(job.outputs):
        where = job.for_output(index).where
        yield from (Wanted(of, where("output.of")) for of in spec.results)
        if spec.where is not None:
            yield Wanted(spec.where, where("output.where"), masks=spec.results)


def _check_last_step_read(job: Job) -> None:
    """Refuse a job whose outputs all leave out its last step. The builder does the same for the other steps."""
    if not job.steps or not job.outputs:
        return
    names = {"x" if wanted.of is None else parse_reference(wanted.of).name for wanted in _named_by_outputs(job)}
    if names.isdisjoint({"x", job.steps[-1].name}):
        remedy = "Remove it, or add an output without of, which stores the last step's result."
        raise JobError("no output stores its result.", remedy, job.where(f"steps[{len(job.steps) - 1}]"))


class ImageFitter:
    """Fits a job's steps to one image after another. Images with the same axes and packing share their fitted steps."""

    def __init__(self, job: Job, opened: Sources, notes: Notes, also: Sequence[Wanted] = ()) -> None:
        """`also` has results that the caller wants beside those that the job's outputs name."""
        self._job = job
        self._opened = opened
        self._notes = notes
        self._wanted = [*_named_by_outputs(job), *also]
        self._fitted: dict[Hashable, tuple[FittedSteps, Notes]] = {}

    def _fit_steps(self, image: Image, extras: Sequence[ExtraInput]) -> tuple[FittedSteps, Notes]:
        """Fit the steps to an image. The returned notes have its own weights, and share their lists with the job's."""
        job = self._job
        unit = stated_unit(image)
        extra_grids = {name: extra.grid for name, extra in zip(self._opened.extras, extras)}
        key = image.selected_axes, image.unpack, unit, image.window, *extra_grids.values()
        if key in self._fitted:
            return self._fitted[key]
        others = {name: extra.images[0] for name, extra in self._opened.extras.items()}
        unpacks = {name: own.unpack for name, own in ({"input": image} | others).items()}
        notes = dataclasses.replace(self._notes, used_weights={}, seam=0.0)
        steps = fit_steps(
            job.steps,
            image.selected_axes,
            image.array.name,
            job.where,
            notes,
            unpacks,
            image.description.fits,
            list(others.values()),
            unit,
            wanted=self._wanted,
            window=image.window,
            extra_grids=extra_grids,
        )
        _check_last_step_read(job)
        self._notes.used_weights |= notes.used_weights
        self._notes.keeps_holes |= notes.keeps_holes
        self._notes.seam = max(self._notes.seam, notes.seam)
        if not notes.reads_header:
            self._fitted[key] = steps, notes
        return steps, notes

    def fit(self, image: Image) -> FittedImage:
        """Check the steps and the extra inputs against an image. Raises JobError."""
        job = self._job
        with located(job.where("input")):
            check_numeric(image.array.dtype, image.array.name)
        extras = _extras(job, self._opened, image)
        steps, notes = self._fit_steps(image, extras)
        _check_gaps(job, image, steps, notes)
        inputs = image, *(extra.images[0] for extra in self._opened.extras.values())
        asked = [np.dtype(spec.dtype) if spec.dtype else None for spec in job.outputs] or [None]
        arithmetic = np.result_type(*(program_arithmetic(steps.nodes, image.array.dtype, dtype) for dtype in asked))
        return FittedImage(inputs, steps, notes, extras, arithmetic)
