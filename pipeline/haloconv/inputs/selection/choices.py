"""Applies a job's choices to each image of its input: names, voxel sizes, a skew, a missing value and a selection."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

from haloconv.array_io.array import StoredArray
from haloconv.axes import per_axis
from haloconv.axes.axis import Axes, Axis, find_axis, sure_where_single
from haloconv.base import limits
from haloconv.base.amounts import format_shape
from haloconv.inputs.conventions.cf_axes import with_scale_checked
from haloconv.inputs.model.image import Dataset, Image
from haloconv.inputs.selection.job_nodata import with_job_nodata
from haloconv.inputs.selection.regridding import follow_selection
from haloconv.inputs.selection.select import selected_indices
from haloconv.inputs.selection.skewing import with_skew
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError, located

Where = Callable[[str], str]


@contextlib.contextmanager
def reading(where: str, name: str) -> Iterator[None]:
    """Locate the faults in opening the input `name`, and turn an OSError into one."""
    with located(where):
        try:
            yield
        except OSError as error:
            cause = f"can't read {name}: {error.strerror or error}."
            raise JobError(cause, "Check the path and its access.") from error


def _check_shape(array: StoredArray) -> None:
    shape = array.shape
    if len(shape) > limits.AXES or max(shape) > limits.AXIS_LENGTH or math.prod(shape) > limits.VOXELS:
        raise JobError(
            f"{array.name} is {format_shape(shape)}, over the limit of {limits.AXES} axes, 2^40 voxels along one and "
            "2^60 in all.",
            "Check its metadata.",
        )


def _check_channels(array: StoredArray, axes: Axes) -> None:
    for axis, length in zip(axes, array.shape):
        if axis.kind == "channel" and length > limits.CHANNELS:
            raise JobError(
                f"{array.name} has {length:,} channels, over the limit of {limits.CHANNELS:,}.",
                f"If {axis.name} is not a channel axis, give it another name in input.axes.",
            )


def _customised(image: Image, spec: Input, where: Where) -> Image:
    axes = image.axes
    array = image.array
    with located(where("input")):
        if not array.shape or 0 in array.shape:
            raise JobError(f"{array.name} has the shape {list(array.shape)}, so there is nothing to filter.")
        _check_shape(array)
    with located(where("input.axes")):
        if spec.axes is not None:
            if not len(spec.axes) == len(set(spec.axes)) == len(axes):
                raise JobError(f"{array.name} has {len(axes)} dimensions.", "Give that many different names.")
            axes = tuple(map(Axis.renamed, axes, spec.axes))
    with located(where("input.voxel_size")):
        sizes = per_axis.voxel_sizes(axes, spec.voxel_size)
        axes = tuple(axis.with_voxel_size(sizes[i]) if i in sizes else axis for i, axis in enumerate(axes))
    with located(where("input.skew")):
        if spec.skew is not None:
            axes = with_skew(axes, spec.skew)
    with located(where("input.nodata")):
        image = with_job_nodata(image, spec)
    image = dataclasses.replace(image, axes=axes)
    selected = {}
    for key, selection in spec.select.items():
        with reading(where(f"input.select.{key}"), array.name):
            axis = find_axis(axes, key)
            if axis in selected:
                raise JobError("this axis is selected twice.", "Keep one.")
            selected[axis] = selected_indices(image, axis, selection)
    with located(where("input")):
        _check_channels(array, axes)
    image = dataclasses.replace(image, selected=selected)
    indices = list(map(image.indices, range(len(axes))))
    checked = with_scale_checked(axes, image.description, image.attributes, indices)
    axes = tuple(axis if sizes.get(i) else checked[i] for i, axis in enumerate(axes))
    return dataclasses.replace(image, axes=sure_where_single(axes, image.window.shape))


def _notes(image: Image, spec: Input) -> Iterator[str]:
    if spec.nodata != "none":
        yield from image.hole_notes
    yield from follow_selection(image).warnings


def with_choices(dataset: Dataset, spec: Input, where: Where) -> Dataset:
    """Its notes gain what was assumed, and what a selection loses."""
    images = tuple(_customised(image, spec, where) for image in dataset.images)
    notes = [note for image in images for note in _notes(image, spec)]
    return dataclasses.replace(dataset, images=images, notes=tuple(dict.fromkeys((*dataset.notes, *notes))))
