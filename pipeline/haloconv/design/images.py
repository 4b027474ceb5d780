"""Decides how the result of each image is stored: its arrays in the output's format, and the passes that fill them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from haloconv.design.computing import FittedImage
from haloconv.design.fft_fault import fft_corrections
from haloconv.design.passes import Pass
from haloconv.design.pyramids import bins_declared_holes, level_passes
from haloconv.design.results import output_warnings, pyramid_corrections, result_corrections, result_nodata, storing
from haloconv.design.sinks import ArraySink
from haloconv.inputs.conventions.axis_tags import order_corrections
from haloconv.inputs.model.image import Dataset, Image
from haloconv.inputs.model.reads import Needed
from haloconv.job.model import Job
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.nodata import Nodata
from haloconv.steps.build import FittedSteps
from haloconv.steps.resolution import resolution_warnings
from haloconv.stores.store import WritableStore
from haloconv_workers.program import Program

_SAME_LEVEL = 0.1
"""The relative change of a flat image's level within which a result keeps the input's scale."""


class ImageDesign(NamedTuple):
    """How the result of one image is computed and stored."""

    output: OutputImage
    steps: FittedSteps
    weights: frozenset[str]
    """The digests of the weights that the image's steps use."""
    passes: tuple[Pass, ...]
    needed: Needed
    functions: Sequence[Callable[..., Any]]
    """The user's functions that the job calls, in this image or in those before it."""
    bins_declared_holes: bool


def _keeps_scale(program: Program, image: Image) -> bool:
    """True if a flat image keeps its level, as under a blur. The result then suits the input's display window."""
    levels = [(program.of_constant(stored), image.unpack.of_constant(stored)) for stored in (1.0, 100.0)]
    return not program.names and all(
        result is not None and level is not None and math.isclose(result, level, rel_tol=_SAME_LEVEL)
        for result, level in levels
    )


def _needed(image: Image, program: Program) -> Needed:
    """The stored indices along each axis that any block may read."""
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


def design_image(
    job: Job, fitted: FittedImage, dataset: Dataset, output_format: OutputFormat, store: WritableStore, folder: str
) -> ImageDesign:
    """Arrange an image's result in the output, and give it its passes. `folder` is where in `store` its arrays lie."""
    inputs, steps, notes, computation, quantity = fitted
    image = fitted.image
    program = computation.program
    nodata = result_nodata(job, inputs, program, quantity, notes.keeps_holes, output_format)
    request = ImageRequest(
        job.output,
        store,
        folder,
        dataset,
        image,
        program.output,
        program.names,
        _keeps_scale(program, image),
        steps.resolution,
        notes,
        job.where,
        quantity,
        nodata,
    )
    output = output_format.arrange(request)
    if output.hole is not None:
        # A format may have chosen a value of its own.
        nodata = Nodata(output.hole, output.hole)
    notes.warnings += output.selected.warnings
    notes.warnings += output_warnings(request, output_format, output)
    notes.warnings += resolution_warnings(image, steps.resolution)

    sink = ArraySink(output.levels[0].array, output.arrangement)
    stored = storing(job, program, nodata)
    first = Pass(computation.source, stored, computation.window, computation.extras, computation.strict, sink=sink)
    passes = first, *level_passes(output)

    corrections = list(steps.corrections)
    if job.input.axes is None:
        corrections += order_corrections(image.attributes, image.axes, output.arrangement.order)
    corrections += result_corrections(inputs, program, nodata)
    corrections += fft_corrections(passes)
    corrections += (correction for extra in computation.extras for correction in extra.corrections)
    corrections += pyramid_corrections(inputs, program, output, notes.keeps_holes)
    return ImageDesign(
        output=output,
        steps=steps._replace(corrections=tuple(corrections)),
        weights=frozenset(notes.used_weights),
        passes=passes,
        needed=_needed(image, program),
        functions=[function for _, function in notes.functions],
        bins_declared_holes=bins_declared_holes(output, notes.keeps_holes),
    )
