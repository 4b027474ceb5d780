"""Fits a job's steps to each image of its input, and arranges the result in the output's format."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from haloconv.base.axes import label
from haloconv.base.value_units import conversion_factor
from haloconv.design.fft_fault import fft_corrections
from haloconv.design.passes import Pass
from haloconv.design.pyramids import bins_declared_holes, level_passes
from haloconv.design.results import output_warnings, pyramid_corrections, result_corrections, result_nodata, storing
from haloconv.design.sinks import ArraySink
from haloconv.inputs.axis_tags import order_corrections
from haloconv.inputs.beams import has_beam
from haloconv.inputs.extra import ExtraInput, match_extra
from haloconv.inputs.image import Dataset, Image
from haloconv.inputs.opening import Sources
from haloconv.inputs.reads import Needed
from haloconv.job.model import Job
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.nodata import Nodata
from haloconv.steps.build import FittedSteps, check_numeric, fit_steps
from haloconv.steps.context import Notes
from haloconv.steps.quantity import Radio, quantity_of
from haloconv.steps.resolution import Resolution, Restored, resolution_warnings
from haloconv.steps.sums import stated_unit
from haloconv.stores.store import WritableStore
from haloconv_workers.core.errors import JobError
from haloconv_workers.program import Program


class ImageDesign(NamedTuple):
    output: OutputImage
    steps: FittedSteps
    weights: frozenset[str]
    """The digests of the weights that its steps use."""
    passes: tuple[Pass, ...]
    needed: Needed
    functions: Sequence[Callable[..., Any]]
    """The user's functions that the job calls, in this image or in those before it."""
    bins_declared_holes: bool


def _program(job: Job, image: Image, extras: Sequence[ExtraInput], steps: FittedSteps, notes: Notes) -> Program:
    dtypes = [image.array.dtype, *(extra.view.array.dtype for extra in extras)]
    program = steps.program(dtypes, job.output.dtype, lambda key: job.place(key.replace("dtype", "output.dtype")))
    reaches = program.reaches(image.view.shape)
    for axis in image.view.picks:
        is_filtered = reaches[axis].halo and axis not in image.turned
        if is_filtered or axis in notes.position_axes:
            cause = "this axis is filtered" if is_filtered else "the weights vary along this axis"
            raise JobError(
                f"{job.place(f'input.select.{label(image.axes, axis)}')}: {cause}, so its selection "
                'can have no gaps. Give an index, or a range such as "10:20".'
            )
    return program


def _keeps_scale(program: Program, image: Image) -> bool:
    """Whether a flat image keeps its level, as under a blur. The result then suits the input's display window."""
    levels = [(program.of_constant(stored), image.unpack.of_constant(stored)) for stored in (1.0, 100.0)]
    return not program.names and all(
        result is not None and level is not None and math.isclose(result, level, rel_tol=0.1)
        for result, level in levels
    )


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


def _needed(image: Image, program: Program) -> Needed:
    """Along each axis, the stored indices that any block may read."""
    needed: list[Sequence[int]] = []
    reaches = program.reaches(image.view.shape)
    spans = image.window.grown([reach.halo for reach in reaches]).spans
    for axis, ((start, stop), length) in enumerate(zip(spans, image.array.shape)):
        if columns := image.turned.get(axis):
            near = range(start, min(stop, start + len(columns)))
            needed.append(sorted(columns[index % len(columns)] for index in near))
        elif axis in image.view.picks:
            needed.append(image.indices(axis))
        elif reaches[axis].wraps and (start < 0 or stop > length):
            needed.append(range(length))
        else:
            needed.append(range(max(0, start), min(length, stop)))
    return needed


def _extras(job: Job, opened: Sources, image: Image) -> tuple[ExtraInput, ...]:
    extras = []
    for name, extra in opened.extras.items():
        place = job.place(f"extra_inputs.{name}")
        check_numeric(extra.images[0].array.dtype, f"{place}: {extra.root}")
        try:
            extras.append(match_extra(image, extra, job.extra_inputs[name]))
        except ValueError as error:
            raise JobError(f"{place}: {error}") from None
    return tuple(extras)


class ImageDesigner:
    """Images with the same axes and packing share their fitted steps."""

    def __init__(self, job: Job, opened: Sources, store: WritableStore, notes: Notes) -> None:
        self._job = job
        self._opened = opened
        self._store = store
        self._notes = notes
        self._fitted: dict[Hashable, tuple[FittedSteps, Notes]] = {}

    def _fit(self, image: Image) -> tuple[FittedSteps, Notes]:
        """The notes have this image's own weights, and share their lists with the job's."""
        job = self._job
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
            job.steps, image.selected_axes, image.array.name, job.place, notes, unpacks, header, others, unit
        )
        self._notes.used_weights |= notes.used_weights
        self._notes.keeps_holes |= notes.keeps_holes
        self._notes.seam = max(self._notes.seam, notes.seam)
        if not notes.reads_header:
            self._fitted[key] = steps, notes
        return steps, notes

    def design(self, dataset: Dataset, image: Image, output_format: OutputFormat, folder: str) -> ImageDesign:
        """`folder` is where in the store its arrays lie."""
        job = self._job
        check_numeric(image.array.dtype, f"{job.place('input')}: {image.array.name}")
        extras = _extras(job, self._opened._replace(main=dataset), image)
        steps, notes = self._fit(image)
        program = _program(job, image, extras, steps, notes)
        inputs = [image, *(extra.images[0] for extra in self._opened.extras.values())]
        quantity = quantity_of(program, _radio(inputs, steps.resolution))
        nodata = result_nodata(job, inputs, program, quantity, notes.keeps_holes, output_format)
        request = ImageRequest(
            job.output,
            self._store,
            folder,
            dataset,
            image,
            program.output,
            program.names,
            _keeps_scale(program, image),
            steps.resolution,
            notes,
            job.place,
            quantity,
            nodata,
        )
        output = output_format.arrange(request)
        if output.hole is not None:
            # A format may have chosen a value of its own.
            nodata = Nodata(output.hole, output.hole)
        if job.input.axes is None:
            reordered = order_corrections(image.attributes, image.axes, output.arrangement.order)
            steps = steps._replace(corrections=(*steps.corrections, *reordered))
        notes.warnings += output.selected.warnings
        notes.warnings += output_warnings(request, output_format, output)
        notes.warnings += resolution_warnings(image, steps.resolution)
        strict = job.input.missing_chunks == "error"
        sink = ArraySink(output.levels[0].array, output.arrangement)
        first = Pass(image.view, storing(job, program, nodata), image.window, extras, strict, sink=sink)
        passes = first, *level_passes(output)
        corrections = *steps.corrections, *result_corrections(inputs, program, nodata), *fft_corrections(passes)
        corrections += tuple(correction for extra in extras for correction in extra.corrections)
        corrections += tuple(pyramid_corrections(inputs, program, output, notes.keeps_holes))
        steps = steps._replace(corrections=corrections)
        functions = [function for _, function in notes.functions]
        weights = frozenset(notes.used_weights)
        bins_holes = bins_declared_holes(output, notes.keeps_holes)
        return ImageDesign(output, steps, weights, passes, _needed(image, program), functions, bins_holes)
