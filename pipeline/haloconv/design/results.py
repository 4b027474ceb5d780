"""Decides how an image's result is stored and described: its nodata value, its quantity, and what its output drops."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from haloconv.base.version import Correction
from haloconv.design.computing import FittedImage, ImageResult
from haloconv.design.pyramids import bins_undeclared_holes
from haloconv.inputs.model.description import Selected
from haloconv.inputs.model.image import Image
from haloconv.job.model import Job
from haloconv.outputs.formats.ome_zarr import OmeZarr, suits_ome_zarr
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.formats.table import FILE_FORMATS
from haloconv.outputs.formats.xarray_store import XarrayZarr
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import loss_warnings
from haloconv.outputs.nodata import Nodata, choose_nodata, could_swap, declares_holes
from haloconv.settings.output import Output
from haloconv.steps.hole_free import is_free_of_holes
from haloconv.steps.quantity import ResultQuantity, effect_of, given_numbers
from haloconv_workers.core.errors import JobError, Refusal, located
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.program import INPUT, Program, Value
from haloconv_workers.steps.unpack import Unpack


def _check_fractions(job: Job, image: Image, program: Program, quantity: ResultQuantity) -> None:
    """Refuse to round a packed input's quantity more coarsely than the input has it."""
    finest = min((image.unpack, *image.applied_packings), key=lambda unpack: abs(unpack.scale))
    scale, offset = finest.scale, finest.offset
    step = abs(scale)
    if program.output.kind in "iu" and quantity != "other" and 0 < step < 1:
        shifted = f"(x {'-' if offset > 0 else '+'} {abs(offset):.12g})" if offset else "x"
        raise JobError(
            f"the input is packed in steps of {step:g}, and the result is not packed again, so {program.output} would "
            "lose its fractions.",
            f'Use float32. For integers, add a last step that says what they count: "compute: {shifted} / '
            f'{scale:.12g}" for the input\'s stored numbers, or "compute: (x + 0.5) // 1" for units.',
            job.where("output.dtype"),
        )


def makes_holes(program: Program) -> bool:
    """True if a step leaves voxels uncovered, as `deskew` does."""
    return any(effect and effect.makes_holes for effect in (effect_of(step) for step, _ in program.nodes))


def has_empty_regions(spec: Output, program: Program, output: OutputFormat) -> bool:
    """True if a step or the output's mask turns whole regions of a result into holes."""
    return makes_holes(program) or (spec.where is not None and output.readers_mask_holes)


def _inputs_behind(spec: Output, fitted: FittedImage, program: Program) -> Sequence[Image]:
    """The inputs whose holes a result may have. Flags that are stored beside an image have none of the image's."""
    if spec.of is None:
        return fitted.inputs
    read = {*program.outputs, *(source for _, sources in program.nodes for source in sources)}
    return [image for position, image in enumerate(fitted.inputs) if Value(INPUT, position) in read]


def result_nodata(job: Job, fitted: FittedImage, result: ImageResult, output: OutputFormat) -> Nodata:
    """The nodata value of a result in the one output of `job`. Raises JobError."""
    program = result.computation.program
    images = _inputs_behind(job.first_output, fitted, program)
    quantity = result.quantity
    _check_fractions(job, images[0], program, quantity)
    asked: int | Literal["none"] | None = job.first_output.nodata
    if asked is None and makes_holes(program) and not images[0].unpack.nodata and not is_free_of_holes(program):
        # Viewers ignore a nodata value. The lowest one looks like background, and leaves a maximum projection alone.
        asked = int(np.iinfo(program.output).min) if program.output.kind in "iu" else None
    # Where the output can't state the value, only one that the job gives will be known to its readers.
    if asked is None and not output.declares_nodata and job.input.nodata in (None, "none"):
        asked = "none"
    expects_holes = (
        any(map(declares_holes, images))
        or has_empty_regions(job.first_output, program, output)
        or (fitted.notes.keeps_holes and any(image.array.dtype.kind == "f" for image in images))
        or any(math.isnan(number) for step, _ in program.nodes for number in given_numbers(step))
    )
    chooses = expects_holes and output.declares_nodata
    with located(job.where("output.nodata")):
        return choose_nodata(asked, images[0], program, quantity, chooses, output.implied_nodata)


def storing(job: Job, program: Program, nodata: Nodata) -> Program:
    """The program, set to store holes as its output does, or to refuse them if the output can't mark them."""
    if program.output.kind not in "iu" or nodata.hole is not None:
        return dataclasses.replace(program, nodata=nodata.reserved)
    refusal = Refusal(
        f"the result has holes (NaN), and {program.output} has no value for them.",
        'Set output.nodata, or use float32, or add the step "compute: where(isnan(x), 0, x)".',
        job.where("output.dtype"),
    )
    return dataclasses.replace(program, nodata=nodata.reserved, hole_refusal=refusal)


def result_corrections(job: Job, images: Sequence[Image], program: Program, nodata: Nodata) -> Iterator[Correction]:
    """The faults that earlier releases had in unpacking these inputs and in storing their result."""
    if could_swap(nodata, images[0], program):
        yield Correction("0.3.0", "holes and valid values could get the same integer")
    is_plain_conversion = not job.steps and not job.first_output.dtype
    if is_plain_conversion and program.output.kind in "iu" and images[0].unpack != Unpack():
        yield Correction("0.3.0", "a conversion stored integers as floats")
    earlier = arithmetic_dtype(images[0].array.dtype, program.output)
    if any(i.unpack != Unpack() and i.unpack.precision(i.array.dtype) > earlier for i in images):
        yield Correction("0.3.0", "an input lost digits as it was unpacked in float32")


def pyramid_corrections(
    images: Sequence[Image], program: Program, output: OutputImage, keeps_holes: bool
) -> Iterator[Correction]:
    """The fault that earlier releases had in a pyramid with holes.

    They left holes out of the means only if the input's fill value or a filter declared them.
    """
    is_given_nan = any(math.isnan(number) for step, _ in program.nodes for number in given_numbers(step))
    were_averaged = bins_undeclared_holes(output, keeps_holes)
    if were_averaged and (is_given_nan or any(map(declares_holes, images))):
        yield Correction("0.3.0", "holes grew at each level of a pyramid")


def _other_formats(request: ImageRequest) -> Iterator[tuple[str, Selected]]:
    """The formats that could take the result: how a job chooses each, and what it would hold."""
    if suits_ome_zarr(request):
        yield "end the path in .ome.zarr", OmeZarr().held(request)
    suffixes = set()
    for entry in FILE_FORMATS:
        suffix = entry.suffixes[0]
        if suffix not in suffixes and entry.is_chosen(request.spec, request.dataset):
            suffixes.add(suffix)
            if request.dtype.name in entry.dtypes:
                yield f"end the path in {suffix}", entry.held(request)
    yield "write Zarr with output.format: xarray", XarrayZarr().held(request)


def output_warnings(request: ImageRequest, output_format: OutputFormat, output: OutputImage) -> list[str]:
    """The warnings about what an output doesn't say of its result."""
    kind = output_format.name([output])
    warnings = loss_warnings(kind, request.selected, output_format.held(request), _other_formats(request))
    if len(request.image.levels) > 1 and len(output.levels) == 1 and request.spec.pyramid is None:
        warnings.append(f"The output ({kind}) drops the input's pyramid. See output.pyramid to make one.")
    if output.hole is not None and not output_format.declares_nodata:
        warnings.append(f"The output ({kind}) can't state that {output.hole} stands for a hole. Tell its readers.")
    if request.result_grid.is_skewed:
        warnings.append(
            f"The output ({kind}) is still skewed, and can't state that, so viewers will show it distorted. Add the "
            "step deskew, or give input.skew again in the job that reads it."
        )
    return warnings
