"""Decides how one result of an image is stored in an output: its arrays or rows, its nodata value and its mask."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from haloconv.base.version import Correction
from haloconv.design.computing import FittedImage, ImageResult
from haloconv.design.fft_fault import fft_corrections
from haloconv.design.kept_integers import stored_dtype
from haloconv.design.masks import as_stored, within_mask
from haloconv.design.members import Member
from haloconv.design.passes import Computation
from haloconv.design.pyramids import bins_declared_holes
from haloconv.design.results import (
    has_empty_regions,
    output_warnings,
    pyramid_corrections,
    result_corrections,
    result_nodata,
)
from haloconv.design.sinks import ArraySink
from haloconv.design.statistic_tables import ROWS, is_no_image, with_table
from haloconv.design.tables import arrange_table
from haloconv.inputs.conventions.axis_tags import order_corrections
from haloconv.inputs.model.image import Image
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.formats.table_format import TableFormat
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.nodata import Nodata
from haloconv.outputs.own_cards import SoleExtra
from haloconv.outputs.product import StoredTable
from haloconv.steps.fitted import FittedSteps
from haloconv.steps.quantity import quantity_of
from haloconv.steps.resolution import resolution_warnings
from haloconv.stores.store import WritableStore
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.program import Program, pruned

_SAME_LEVEL = 0.1
"""The relative change of a flat image's level within which a result keeps the input's range of values."""


class Target(NamedTuple):
    """A publication that takes results of one image."""

    publication: int
    """The index of the publication."""
    member: Member
    format: OutputFormat
    image: Image
    """The image as this publication describes it."""


class StoredResult(NamedTuple):
    """One result of an image, as a publication stores it. It has either an `output` or a `table`."""

    publication: int
    steps: FittedSteps
    computation: Computation
    """The stored values as one program on the job's inputs."""
    sink: ArraySink
    output: OutputImage | None = None
    table: StoredTable | None = None
    corrections: tuple[Correction, ...] = ()
    """The faults that earlier releases had in this result."""
    bins_declared_holes: bool = False


def _keeps_value_range(program: Program, image: Image) -> bool:
    """True if a flat image keeps its level, as under a blur. The result then suits the input's display range."""
    # Two levels tell a gain from an offset.
    levels = [(program.of_constant(stored), image.unpack.of_constant(stored)) for stored in (1.0, 100.0)]
    return not program.names and all(
        result is not None and level is not None and math.isclose(result, level, rel_tol=_SAME_LEVEL)
        for result, level in levels
    )


def _sole_extra(fitted: FittedImage, program: Program) -> SoleExtra | None:
    """The extra input from which alone a result is made, if there is one."""
    first, *others = pruned(program.nodes, program.outputs).read
    if others or not first.position:
        return None
    return SoleExtra(fitted.inputs[first.position], quantity_of(program, of=first.position))


def _axis_suffixes(target: Target, fitted: FittedImage, name: str | None) -> Iterator[tuple[int, str]]:
    """The axes that a result can't share with the others in its output, each with a suffix for its name.

    An axis keeps its name in the results that have the input's voxels along it, or else the first result's. Results
    with the same voxels share the name of the first of them.
    """
    names = target.member.job.first_output.results
    if name is None or len(names) == 1:
        return
    grids = {own: fitted.result_grid(fitted.steps.only(own)) for own in names}
    for axis in grids[name].changed_axes:
        voxels = {own: (grid.shape[axis], grid.stored_map(axis)) for own, grid in grids.items()}
        plain = min(names, key=lambda own: axis in grids[own].changed_axes)
        if voxels[name] != voxels[plain]:
            yield axis, f"_{next(own for own in names if voxels[own] == voxels[name])}"


def _request(
    target: Target, fitted: FittedImage, result: ImageResult, name: str | None, store: WritableStore
) -> ImageRequest:
    """All that the target's format needs to know of a result. `name` is for a result with an array of its own."""
    job, dataset, folder, _ = target.member
    steps = result.steps
    program = result.computation.program
    keeps_grid = steps.grid.map == steps.input_grid.map
    return ImageRequest(
        job.first_output,
        store,
        folder,
        dataset,
        target.image,
        program.output,
        program.names,
        _keeps_value_range(program, target.image),
        steps.resolution,
        fitted.notes,
        job.where,
        result.quantity,
        result_nodata(job, fitted, result, target.format),
        grid=None if keeps_grid else steps.grid.on_selection(steps.input_grid),
        statistics=steps.result.statistics,
        name=name,
        has_empty_regions=has_empty_regions(job.first_output, program, target.format),
        sole_extra=_sole_extra(fitted, program),
        axis_suffixes=tuple(_axis_suffixes(target, fitted, name)),
    )


def _corrections(
    target: Target, fitted: FittedImage, result: ImageResult, output: OutputImage, nodata: Nodata
) -> Iterator[Correction]:
    """The faults that earlier releases had in this result. What they stored must not be continued."""
    image = target.image
    program = result.computation.program
    yield from result.steps.corrections
    if target.member.job.input.axes is None:
        yield from order_corrections(image.attributes, image.axes, output.arrangement.order)
    yield from result_corrections(target.member.job, fitted.inputs, program, nodata)
    yield from fft_corrections([result.computation])
    yield from (correction for extra in fitted.extras for correction in extra.corrections)
    yield from pyramid_corrections(fitted.inputs, program, output, fitted.notes.keeps_holes)


def _stored_result(
    target: Target, fitted: FittedImage, of: tuple[str | None, ...], store: WritableStore
) -> StoredResult:
    """How the results `of` are stored as one table, or as one array."""
    job = target.member.job
    is_table = any(fitted.steps.results[name].table for name in of)
    result = fitted.result(job, of, None if is_table else stored_dtype(job, fitted, of, target.format))
    if is_table:
        if result.computation.program.output.kind == "c":
            remedy = "Take their abs, real or imag with compute first."
            raise JobError("the values are complex, and a table holds real numbers.", remedy, job.where("output"))
        table, rows = arrange_table(target.member, fitted, result, target.format, store)
        result = within_mask(job, fitted, of, result)
        return StoredResult(target.publication, result.steps, result.computation, rows, table=table)

    request = _request(target, fitted, result, of[0] if target.format.keeps_results_apart else None, store)
    output = target.format.arrange(request)
    # A format may have chosen a nodata value of its own.
    nodata = request.nodata if output.hole is None else Nodata(output.hole, output.hole)
    notes = fitted.notes
    notes.warnings += output.selected.warnings
    notes.warnings += output_warnings(request, target.format, output)
    notes.warnings += resolution_warnings(target.image, result.steps.resolution)
    corrections = tuple(_corrections(target, fitted, result, output, nodata))

    array = output.levels[0].array
    result = as_stored(job, fitted, of, result, nodata, array.fill)
    return StoredResult(
        target.publication,
        result.steps,
        result.computation,
        ArraySink(array, output.arrangement),
        output,
        corrections=corrections,
        bins_declared_holes=bins_declared_holes(output, notes.keeps_holes),
    )


def stored_results(target: Target, fitted: FittedImage, store: WritableStore) -> list[StoredResult]:
    """The results that a publication takes of an image. A format keeps them apart, or stacks them as channels."""
    job = target.member.job
    names = job.first_output.results
    first = fitted.steps.results[names[0]]
    if isinstance(target.format, TableFormat) and not first.table and is_no_image(first.grid):
        with located(job.where("output.of")):
            fitted = fitted._replace(steps=with_table(fitted.steps, names, job.first_output.where))
        names = (ROWS,)
    groups = [(name,) for name in names] if target.format.keeps_results_apart else [names]
    return [_stored_result(target, fitted, of, store) for of in groups]
