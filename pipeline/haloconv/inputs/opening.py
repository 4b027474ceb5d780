"""Opens a job's input, and applies the job's choices to each image in it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from haloconv.array_io.array import StoredArray
from haloconv.base import limits, placement
from haloconv.base.axes import Axes, Axis, find_axis
from haloconv.base.patterns import is_pattern
from haloconv.base.units import format_shape
from haloconv.base.urls import redacted
from haloconv.inputs.collection import collect, files_by_stem, variables_by_name
from haloconv.inputs.formats.table import open_file
from haloconv.inputs.formats.zarr_stores import open_zarr
from haloconv.inputs.image import Ambiguous, Dataset, Image
from haloconv.inputs.selection import selected_indices
from haloconv.settings.input import Input
from haloconv.stores.archive import Archive
from haloconv.stores.opening import open_store
from haloconv_workers.core.errors import JobError
from haloconv_workers.steps.unpack import storable

Place = Callable[[str], str]

_CHOICES = ("series", "level", "hdu", "variable")


def find_images(spec: Input) -> Dataset:
    """What the path holds, as stored. Raises ValueError or OSError."""
    store = open_store(spec.path, spec.storage_options)
    if os.path.isfile(spec.path) and not isinstance(store, Archive):
        dataset = open_file(spec)
    else:
        dataset = open_zarr(store, spec)
    for key in _CHOICES:
        if getattr(spec, key) not in (None, 0) and key not in dataset.chosen_by:
            raise ValueError(f"{store.name} is of the kind {dataset.kind}, which has no {key}. Leave that key out.")
    return dataclasses.replace(dataset, root=store.file) if isinstance(store, Archive) else dataset


@contextlib.contextmanager
def _at(place: str, name: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(
            f"{place}: can't read {name}: {error.strerror or error}. Check the path and its access."
        ) from error
    except ValueError as error:
        raise JobError(f"{place}: {error}") from error


def _check_shape(array: StoredArray) -> None:
    shape = array.shape
    if len(shape) > limits.AXES or max(shape) > limits.AXIS_LENGTH or math.prod(shape) > limits.VOXELS:
        raise ValueError(
            f"{array.name} is {format_shape(shape)}, over the limit of {limits.AXES} axes, 2^40 voxels along one and "
            "2^60 in all. Check its metadata."
        )


def _check_channels(array: StoredArray, axes: Axes) -> None:
    for axis, length in zip(axes, array.shape):
        if axis.kind == "channel" and length > limits.CHANNELS:
            raise ValueError(
                f"{array.name} has {length:,} channels, over the limit of {limits.CHANNELS:,}. If {axis.name} is not "
                "a channel axis, give it another name in input.axes."
            )


def _customised(image: Image, spec: Input, place: Place) -> Image:
    axes = image.axes
    array = image.array
    unpack = image.unpack
    with _at(place("input")):
        if not array.shape or 0 in array.shape:
            raise ValueError(f"{array.name} has the shape {list(array.shape)}, so there is nothing to filter.")
        _check_shape(array)
    with _at(place("input.axes")):
        if spec.axes is not None:
            if not len(spec.axes) == len(set(spec.axes)) == len(axes):
                raise ValueError(f"{array.name} has {len(axes)} dimensions. Give that many different names.")
            axes = tuple(
                Axis.named(name)._replace(spacing=old.spacing, labels=old.labels) for name, old in zip(spec.axes, axes)
            )
    with _at(place("input.voxel_size")):
        if spec.voxel_size is not None:
            chosen = placement.axes_of_sizes(axes, spec.voxel_size, None)
            sizes = dict(zip(chosen, placement.line_up(axes, chosen, spec.voxel_size, None)))
            axes = tuple(axis._replace(spacing=sizes.get(i, axis.spacing)) for i, axis in enumerate(axes))
    with _at(place("input.nodata")):
        if spec.nodata is not None and spec.nodata == spec.nodata:
            if (value := storable(spec.nodata, array.dtype)) is None:
                raise ValueError(
                    f"{array.name} holds {array.dtype}, which can't be {spec.nodata:g}. Give a stored value."
                )
            unpack = dataclasses.replace(unpack, nodata=tuple(dict.fromkeys((*unpack.nodata, value))))
    selected = {}
    for key, selection in spec.select.items():
        with _at(place(f"input.select.{key}")):
            axis = find_axis(axes, key)
            if axis in selected:
                raise ValueError("this axis is selected twice. Keep one.")
            selected[axis] = selected_indices(axes[axis], array.shape[axis], selection)
    with _at(place("input")):
        _check_channels(array, axes)
    return dataclasses.replace(image, axes=axes, unpack=unpack, selected=selected)


def _all_series(spec: Input) -> list[int]:
    try:
        find_images(spec.model_copy(update={"series": None}))
    except Ambiguous as found:
        if found.key != "series":
            raise
        return list(map(int, found.candidates))
    return [0]


def _open_each(spec: Input, place: Place, key: str, choices: Mapping[str, object]) -> dict[str, Dataset]:
    return {name: open_input(spec.model_copy(update={key: choice}), place) for name, choice in choices.items()}


def open_input(spec: Input, place: Place, by_name: bool = False) -> Dataset:
    """`by_name` says that the output's path has `{name}`. The result is then a Collection."""
    with _at(place("input"), redacted(spec.path)):
        has_variables = isinstance(spec.variable, tuple)
        has_series = isinstance(spec.series, tuple) or spec.series == "all"
        if by_name and (is_pattern(spec.path) or not (has_variables or has_series)):
            return collect(_open_each(spec, place, "path", files_by_stem(spec.path)), "file", redacted(spec.path))
        if has_variables:
            members = _open_each(spec, place, "variable", variables_by_name(spec.variable))
            return collect(members, "variable", next(iter(members.values())).root)
        if has_series:
            numbers = _all_series(spec) if spec.series == "all" else spec.series
            members = _open_each(spec, place, "series", {str(number): number for number in numbers})
            return collect(members, "series", next(iter(members.values())).root)
        dataset = find_images(spec)
    return dataclasses.replace(dataset, images=tuple(_customised(image, spec, place) for image in dataset.images))


class Sources(NamedTuple):
    """All the images that a job reads."""

    main: Dataset
    extras: dict[str, Dataset]

    @property
    def images(self) -> list[Image]:
        return [image for dataset in (self.main, *self.extras.values()) for image in dataset.images]

    @property
    def roots(self) -> str:
        return ", ".join(dataset.root for dataset in (self.main, *self.extras.values()))


def open_sources(spec: Input, extra_specs: Mapping[str, Input], place: Place, by_name: bool = False) -> Sources:
    def extra_place(name: str) -> Place:
        return lambda key: place(f"extra_inputs.{name}{key.removeprefix('input')}")

    extras = {name: open_input(extra, extra_place(name)) for name, extra in extra_specs.items()}
    return Sources(open_input(spec, place, by_name), extras)
