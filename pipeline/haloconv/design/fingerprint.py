"""Computes the identity of a job from its design."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from haloconv.design.computing import FittedImage
from haloconv.design.images import ImageDesign
from haloconv.inputs.described import take_samples
from haloconv.inputs.inventory import digest
from haloconv.inputs.model.reads import Read
from haloconv.inputs.opening import Sources
from haloconv.job.model import Job
from haloconv.outputs.formats.table import file_formats
from haloconv.outputs.product import Publication
from haloconv.publishing.fingerprint import Recipe
from haloconv.publishing.identity import Identity, reading_input
from haloconv.settings.output import Output
from haloconv.stores.store import join

_RESULT_KEYS = ("nodata", "of", "where", "attributes")
"""The keys that decide an output, but that its Zarr metadata doesn't show. A nodata of 0 has the metadata of none."""


def _file_settings(spec: Output) -> tuple[str, Any, Any] | None:
    formats = file_formats(spec.path)
    return (formats[0].suffixes[0], formats[0].compression(spec), spec.pyramid or 1) if formats else None


def _layouts(publication: Publication, with_folder: bool) -> list[tuple[str, dict[str, Any]]]:
    """The key of each array of a publication, with all that decides its content beside the steps and the input."""
    settings = {key: value for key in _RESULT_KEYS if (value := getattr(publication.spec, key)) not in (None, {})}
    if table := publication.table:
        columns = [[column.name, column.dtype.name, column.unit] for column in table.columns]
        return [(table.array.key if with_folder else "", table.array.metadata | settings | {"columns": columns})]
    levels = (level for output in publication.images for level in output.own_levels)
    folder = publication.folder if with_folder else ""
    return [(join(folder, level.node.key), level.node.metadata | settings) for level in levels]


def _meanings(fitted: FittedImage) -> list[dict[str, Any]]:
    """The meanings of the steps, and then where each extra input on another grid lies, since `pair_by` moves it."""
    own_axes = (extra.grid.own_axes for extra in fitted.extras if extra.grid.own_axes)
    return [*fitted.steps.meanings, *({"extra_grid": [[own.axis, *own.map] for own in axes]} for axes in own_axes)]


def identity_of(
    job: Job,
    opened: Sources,
    images: Sequence[ImageDesign],
    publications: Mapping[int, Publication],
    reads: Sequence[Read],
    samples: Sequence[Any] | None = None,
) -> Identity:
    """The identity of a job that has these publications, by their indices, and these reads.

    Weights and code count by their content, if all of it can be seen. `samples` spares sampling the inputs again.
    """
    hidden_code = [read for read in reads if read.unseen and read.is_code]
    results = [result for image in images for result in image.results if result.publication in publications]
    may_hold_nan = any(image.array.dtype.kind == "f" for image in opened.images)
    corrections = [correction for result in results for correction in result.corrections]
    corrections = [correction for correction in corrections if may_hold_nan or not correction.needs_nan]
    corrections += [correction for image in opened.images for correction in image.corrections]
    outputs = [output for publication in publications.values() for output in publication.images]
    is_list = len(job.outputs) > 1
    with reading_input(job, opened):
        recipe = Recipe(
            job=job,
            sources=opened,
            samples=take_samples(opened) if samples is None else samples,
            meanings=[_meanings(image.fitted) for image in images],
            weights=digest(sorted({used for image in images for used in image.fitted.notes.used_weights})),
            functions=[function for _, function in images[-1].fitted.notes.functions],
            layouts=[layout for publication in publications.values() for layout in _layouts(publication, is_list)],
            file=list(map(_file_settings, job.outputs)) if is_list else _file_settings(job.first_output),
            halves_holes=any(result.bins_declared_holes for result in results),
            corrections=tuple(dict.fromkeys(corrections)),
            overviews=sum(len(output.levels) - len(output.own_levels) for output in outputs),
            hidden_arrays=[key for image in images for key in image.hidden_arrays],
        )
        return Identity(recipe, recipe.fingerprint, [read for read in reads if read.image], hidden_code)
