"""Fits a job's steps to each image of its input. That gives what the job computes, wherever it may be stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from haloconv.axes.axis import label
from haloconv.axes.value_units import conversion_factor
from haloconv.design.passes import Computation
from haloconv.inputs.conventions.beams import has_beam
from haloconv.inputs.model.image import Image
from haloconv.inputs.opening import Sources
from haloconv.inputs.selection.extra import ExtraInput, match_extra
from haloconv.job.model import Job
from haloconv.steps.build import FittedSteps, check_numeric, fit_steps
from haloconv.steps.context import Notes
from haloconv.steps.quantity import Quantity, Radio, quantity_of
from haloconv.steps.resolution import Resolution, Restored
from haloconv.steps.sums import stated_unit
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.program import Program


class FittedImage(NamedTuple):
    """What a job computes from one image."""

    inputs: tuple[Image, ...]
    """The image, and then each extra input."""
    steps: FittedSteps
    notes: Notes
    """What the steps found out as they were fitted to this image."""
    computation: Computation
    quantity: Quantity

    @property
    def image(self) -> Image:
        return self.inputs[0]


def _program(job: Job, image: Image, extras: Sequence[ExtraInput], steps: FittedSteps, notes: Notes) -> Program:
    dtypes = [image.array.dtype, *(extra.view.array.dtype for extra in extras)]
    program = steps.program(dtypes, job.output.dtype, lambda key: job.where(key.replace("dtype", "output.dtype")))
    reaches = program.reaches(image.view.shape)
    for axis in image.view.picks:
        is_filtered = reaches[axis].halo and axis not in image.turned
        if is_filtered or axis in notes.position_axes:
            cause = "this axis is filtered" if is_filtered else "the weights vary along this axis"
            raise JobError(
                f"{cause}, so its selection can have no gaps.",
                'Give an index, or a range such as "10:20".',
                job.where(f"input.select.{label(image.axes, axis)}"),
            )
    return program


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


def _extras(job: Job, opened: Sources, image: Image) -> tuple[ExtraInput, ...]:
    extras = []
    for name, extra in opened.extras.items():
        with located(job.where(f"extra_inputs.{name}")):
            check_numeric(extra.images[0].array.dtype, extra.root)
            extras.append(match_extra(image, extra, job.extra_inputs[name]))
    return tuple(extras)


class ImageFitter:
    """Fits a job's steps to one image after another. Images with the same axes and packing share their fitted steps."""

    def __init__(self, job: Job, opened: Sources, notes: Notes) -> None:
        self.job = job
        self._opened = opened
        self._notes = notes
        self._fitted: dict[Hashable, tuple[FittedSteps, Notes]] = {}

    def _fit_steps(self, image: Image) -> tuple[FittedSteps, Notes]:
        """Fit the steps to an image. The returned notes have its own weights, and share their lists with the job's."""
        job = self.job
        unit = stated_unit(image)
        key = image.selected_axes, image.unpack, unit
        if key in self._fitted:
            return self._fitted[key]
        extras = {name: extra.images[0].unpack for name, extra in self._opened.extras.items()}
        unpacks = {"input": image.unpack} | extras
        notes = dataclasses.replace(self._notes, used_weights={}, seam=0.0)
        header = image.description.fits
        others = [extra.images[0] for extra in self._opened.extras.values()]
        steps = fit_steps(
            job.steps, image.selected_axes, image.array.name, job.where, notes, unpacks, header, others, unit
        )
        self._notes.used_weights |= notes.used_weights
        self._notes.keeps_holes |= notes.keeps_holes
        self._notes.seam = max(self._notes.seam, notes.seam)
        if not notes.reads_header:
            self._fitted[key] = steps, notes
        return steps, notes

    def fit(self, image: Image) -> FittedImage:
        """Check the steps and the extra inputs against an image, and build its program. Raises JobError."""
        job = self.job
        with located(job.where("input")):
            check_numeric(image.array.dtype, image.array.name)
        extras = _extras(job, self._opened, image)
        steps, notes = self._fit_steps(image)
        program = _program(job, image, extras, steps, notes)
        inputs = image, *(extra.images[0] for extra in self._opened.extras.values())
        quantity = quantity_of(program, _radio(inputs, steps.resolution))
        strict = job.input.missing_chunks == "error"
        computation = Computation(image.view, program, image.window, extras, strict)
        return FittedImage(inputs, steps, notes, computation, quantity)
