"""Opens a job's input: one image, or a collection of them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from haloconv.array_io.files.sharing import sharing
from haloconv.base.patterns import is_pattern
from haloconv.base.urls import redacted
from haloconv.base.version import Correction
from haloconv.inputs.collection import collect, files_by_stem, variables_by_name
from haloconv.inputs.formats.table import open_file, open_in_store
from haloconv.inputs.joining.series import open_series
from haloconv.inputs.model.image import Ambiguous, Dataset, Image
from haloconv.inputs.selection.choices import Where, reading, with_choices
from haloconv.settings.input import Input
from haloconv.stores.archive import Archive
from haloconv.stores.opening import store_of
from haloconv_workers.core.errors import JobError, located

_CHOICES = ("series", "level", "hdu", "variable")
_SHARED_CACHE = Correction("0.3.0", "two extra inputs with the same bytes were taken for each other")


def _open_dataset(spec: Input) -> Dataset:
    if spec.array is not None:
        # Imported here, since a job with a path has no use for Dask's arrays.
        from haloconv.inputs.formats.python import open_array

        return open_array(spec)
    if spec.reads is not None:
        raise JobError(
            f"reads is for an array from Python, and {redacted(spec.path)} is a path.", "Leave that key out."
        )
    store = store_of(spec)
    if isinstance(store, Archive):
        return dataclasses.replace(open_in_store(store, spec), root=store.file)
    return open_file(spec) if os.path.isfile(spec.path) else open_in_store(store, spec)


def find_images(spec: Input) -> Dataset:
    """What the path holds, as stored. Raises JobError or OSError."""
    return open_series(spec, _open_chosen) if spec.join else _open_chosen(spec)


def _open_chosen(spec: Input) -> Dataset:
    dataset = _open_dataset(spec)
    for key in _CHOICES:
        if getattr(spec, key) not in (None, 0) and key not in dataset.chosen_by:
            name = redacted(spec.path)
            raise JobError(f"{name} is of the kind {dataset.kind}, which has no {key}.", "Leave that key out.")
    return dataset


def _all_series(spec: Input) -> list[int]:
    try:
        if find_images(spec.model_copy(update={"series": None})).kind == "TIFF":
            # A TIFF may have a default among several series. Asking for one that isn't there lists them.
            find_images(spec.model_copy(update={"series": -1}))
    except Ambiguous as found:
        if found.key != "series":
            raise
        return list(map(int, found.candidates))
    return [0]


def _open_each(spec: Input, where: Where, key: str, choices: Mapping[str, object]) -> dict[str, Dataset]:
    return {name: open_input(spec.model_copy(update={key: choice}), where) for name, choice in choices.items()}


def open_input(spec: Input, where: Where, by_name: bool = False) -> Dataset:
    """`by_name` says that the output's path has `{name}`. The result is then a Collection."""
    with reading(where("input"), redacted(spec.path)), contextlib.ExitStack() as stack:
        has_variables = isinstance(spec.variable, tuple)
        has_series = isinstance(spec.series, tuple) or spec.series == "all"
        if by_name and spec.array is not None and not has_variables:
            raise JobError("an array has no name for {name} in the output's path.", "Give the output its whole name.")
        if by_name and spec.join and not has_variables:
            raise JobError("joined files have no name for {name} in the output's path.", "Give it a whole name.")
        if by_name and not spec.join and (is_pattern(spec.path) or not (has_variables or has_series)):
            return collect(_open_each(spec, where, "path", files_by_stem(spec.path)), "file", redacted(spec.path))
        if has_variables or has_series:
            stack.enter_context(sharing())
        if has_variables:
            members = _open_each(spec, where, "variable", variables_by_name(spec.variable))
            return collect(members, "variable", next(iter(members.values())).root)
        if has_series:
            numbers = _all_series(spec) if spec.series == "all" else spec.series
            members = _open_each(spec, where, "series", {str(number): number for number in numbers})
            return collect(members, "series", next(iter(members.values())).root)
        dataset = find_images(spec)
    return with_choices(dataset, spec, where)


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


def _with_cache_correction(extras: dict[str, Dataset]) -> dict[str, Dataset]:
    """Mark the extra inputs from Python that have the same bytes in different shapes. Release 0.2 confused them."""
    # Imported here, since a job with paths has no use for Dask's arrays.
    from haloconv.array_io.python.array import PythonArray

    forms: dict[Hashable, Hashable] = {}
    for name, extra in extras.items():
        image = extra.images[0]
        if isinstance(array := image.array, PythonArray):
            form = array.shape, array.chunks, array.computed_dtype
            if forms.setdefault((array.token, array.sample), form) != form:
                marked = dataclasses.replace(image, corrections=(*image.corrections, _SHARED_CACHE))
                return extras | {name: dataclasses.replace(extra, images=(marked, *extra.images[1:]))}
    return extras


def open_sources(spec: Input, extra_specs: Mapping[str, Input], where: Where, by_name: bool = False) -> Sources:
    def where_in_extra(name: str) -> Where:
        return lambda key: where(f"extra_inputs.{name}{key.removeprefix('input')}")

    with located(where("input.pair_by")):
        if spec.pair_by == "index" and not spec.join:
            raise JobError(
                "this key is for an extra input, or for join.", "Move it to the one that lies on another grid."
            )
    for name, extra in extra_specs.items():
        if extra.skew is not None:
            cause = "an extra input lies on the input's stack, and so has the input's skew."
            raise JobError(cause, "Give skew only in input.", where(f"extra_inputs.{name}.skew"))
    extras = {name: open_input(extra, where_in_extra(name)) for name, extra in extra_specs.items()}
    if any(extra.array is not None for extra in extra_specs.values()):
        extras = _with_cache_correction(extras)
    return Sources(open_input(spec, where, by_name), extras)
