"""Opens the files of a series, puts them in order, and refuses gaps and repeats. Faults are JobErrors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.array_io.array import StoredArray
from haloconv.array_io.files.sharing import sharing
from haloconv.array_io.mosaic import Piece
from haloconv.base import limits, patterns
from haloconv.base.amounts import format_shape
from haloconv.base.urls import is_url, redacted
from haloconv.inputs.formats.pieces import in_common, with_pieces
from haloconv.inputs.joining.cf_files import CfJoiner
from haloconv.inputs.joining.fits_files import FitsJoiner
from haloconv.inputs.joining.members import Joiner, disagreement
from haloconv.inputs.model.image import Dataset, Image
from haloconv.inputs.selection.job_nodata import with_job_nodata
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.unpack import Unpack

_GAP = 1.5
"""A step of more than this many usual steps is a gap. Months and ten-day periods stay below that."""
_REPEAT = 1e-3
"""A step of less than this share of the usual one is a repeat, which only rounding has moved."""


class _File(NamedTuple):
    path: str
    array: StoredArray
    unpack: Unpack
    coordinates: Array


def _paths(spec: Input) -> list[str]:
    if spec.array is not None or is_url(spec.path):
        raise JobError(
            f"join is for a pattern of local files, and {redacted(spec.path)} is none.",
            "Leave that key out, or give the array of xarray.open_mfdataset as the input from Python.",
        )
    paths = patterns.expand(spec.path) if patterns.is_pattern(spec.path) else [spec.path]
    if len(paths) > limits.IMAGES:
        raise JobError(
            f"{spec.path} matches {len(paths):,} files, over the limit of {limits.IMAGES:,}.", "Match fewer."
        )
    return paths


def _across(image: Image, axis: int | None) -> list[object]:
    """The names of an image's axes, and their lengths but for the joined one."""
    lengths = [None if number == axis else length for number, length in enumerate(image.array.shape)]
    return list(zip((own.name for own in image.axes), lengths))


def _in_words(image: Image) -> str:
    return f"{format_shape(image.array.shape)} ({', '.join(str(axis.name) for axis in image.axes)})"


def _order(files: Sequence[_File], name: str) -> tuple[list[int], int]:
    """The files' numbers in the order of their coordinates, and 1 if those rise or -1 if they fall."""
    directions: dict[float, str] = {}
    for file in files:
        values = file.coordinates
        signs = set(np.sign(np.diff(values.astype(np.float64))).tolist())
        if not np.isfinite(values).all() or signs not in (set(), {1}, {-1}):
            raise JobError(
                f"in {file.path}, {name} has a repeat or a missing value, or is out of order.", "Correct it."
            )
        directions |= dict.fromkeys(signs, file.path)
    if len(directions) > 1:
        raise disagreement(directions[1], directions[-1], f"{name} rises in one and falls in the other")
    direction = int(next(iter(directions), 1))
    return sorted(range(len(files)), key=lambda number: direction * float(files[number].coordinates[0])), direction


def _check_steps(files: Sequence[_File], direction: int, joiner: Joiner, spec: Input) -> list[str]:
    """Refuse a repeat or a gap between two files. If the job accepts gaps, give a warning of the first."""
    steps = direction * np.diff(np.concatenate([file.coordinates for file in files]).astype(np.float64))
    forward = np.sort(steps[steps > 0])
    usual = forward[(forward.size - 1) // 2] if forward.size else 0
    last_indices = np.cumsum([file.coordinates.size for file in files]) - 1
    gaps = []
    for before, after, step in zip(files, files[1:], steps[last_indices[:-1]]):
        if _REPEAT * usual < step <= _GAP * usual:
            continue
        ends = joiner.shown(before.coordinates[-1]), joiner.shown(after.coordinates[0])
        if step <= _REPEAT * usual:
            raise JobError(
                f"{spec.join} repeats: {before.path} ends at {ends[0]}, and {after.path} begins at {ends[1]}.",
                "Match only one of them, or cut off what they share.",
            )
        gaps.append(f"{spec.join} jumps from {ends[0]} in {before.path} to {ends[1]} in {after.path}.")
    if gaps and spec.missing_files == "error":
        remedy = (
            "Restore the missing files, or set the input's missing_files to skip, which joins them without the gap."
        )
        raise JobError(gaps[0], remedy)
    return [f"{gap} The files are joined without this gap or any later one." for gap in gaps[:1]]


def _pieces(files: Sequence[_File], axis: int | None) -> tuple[Shape, list[Piece]]:
    """The joined shape, and where each file lies in it."""
    pieces = []
    start = 0
    for file in files:
        ndim = len(file.array.shape)
        spans = Region.whole(file.array.shape if axis is not None else (1, *file.array.shape)).spans
        spans[axis or 0] = start, start + file.coordinates.size
        start += file.coordinates.size
        axes = tuple(range(len(spans)))[len(spans) - ndim :]
        pieces.append(Piece(file.array, file.unpack, Region.of(spans), axes, (0,) * ndim))
    return pieces[-1].region.stop, pieces


def open_series(spec: Input, open_one: Callable[[Input], Dataset]) -> Dataset:
    """Join the files that `spec.path` matches along `spec.join`. Raises JobError or OSError."""
    assert spec.join
    paths = _paths(spec)
    dataset = open_one(spec.model_copy(update={"path": paths[0]}))
    first = dataset.images[0]
    convention = FitsJoiner if first.description.fits else CfJoiner
    joiner: Joiner = convention(paths[0], first, spec.join, compares_grids=spec.pair_by == "position")
    files = []
    attributes = first.attributes
    for path in paths:
        # Its format, its variable and its coordinates are all read through one handle.
        with sharing():
            own = open_one(spec.model_copy(update={"path": path})) if path != paths[0] else dataset
            image = with_job_nodata(own.images[0], spec)
            if _across(image, joiner.axis) != _across(first, joiner.axis):
                raise disagreement(paths[0], path, f"one is {_in_words(first)} and the other {_in_words(image)}")
            coordinates = joiner.add(path, image)
        if not coordinates.size:
            raise JobError(f"{path} has nothing along {spec.join}.", "Restore it, or leave it out of the pattern.")
        files.append(_File(path, image.array, image.unpack, coordinates))
        attributes = in_common(attributes, image.attributes)

    order, direction = _order(files, spec.join)
    files = [files[number] for number in order]
    gaps = _check_steps(files, direction, joiner, spec)
    image = dataclasses.replace(first, attributes=attributes, corrections=())
    image = joiner.described(with_pieces(image, spec.path, *_pieces(files, joiner.axis)), order)
    kind = f"{dataset.kind}, {len(files):,} joined"
    return dataclasses.replace(dataset, kind=kind, images=(image,), root=spec.path, notes=(*dataset.notes, *gaps))
