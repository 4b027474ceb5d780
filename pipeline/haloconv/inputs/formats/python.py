"""An array from Python: Dask, xarray, NumPy, Zarr in a store that has no path, or any other that can be sliced."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from haloconv.array_io.python.array import PythonArray, source_paths
from haloconv.array_io.python.parcel import UUID
from haloconv.array_io.python.sources import find_sources
from haloconv.axes.axis import named_axes
from haloconv.base.amounts import format_shape
from haloconv.base.python_arrays import library_of
from haloconv.inputs.conventions import labelled
from haloconv.inputs.conventions.cf_axes import plain_attributes
from haloconv.inputs.conventions.packing import with_packing
from haloconv.inputs.model.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError

_NOTED_REPETITION = 30
"""Halos from `map_overlap` stay below this."""


def _bare_variable(x: Any) -> Any:
    """The values of an xarray object without their attributes. A variable loads only what is sliced."""
    variable = getattr(x, "variable", x).copy(deep=False)
    variable.attrs = {}
    variable.encoding = {}
    return variable


def _origin(x: Any) -> str | None:
    """The file that an xarray object was loaded from, which an output must not replace."""
    origin = x.encoding.get("source") if library_of(x) == "xarray" else None
    return origin if isinstance(origin, str) and os.path.isfile(origin) else None


def sources_of(x: Any) -> tuple[tuple[str, ...], str | None]:
    """The paths that an array is read from, and why there may be others."""
    sources = find_sources(_bare_variable(x) if library_of(x) == "xarray" else x)
    return tuple(filter(None, [*source_paths(sources), _origin(x)])), sources.unseen


def _labelled(name: str, x: Any, spec: Input) -> Image:
    if x.chunks is not None:
        return labelled.image_of(x, PythonArray.of(name, x.data, spec))
    preferred = x.encoding.get("preferred_chunks", {})
    lengths = [preferred.get(dim, 1) for dim in x.dims]
    is_chunked = preferred and all(isinstance(length, int) for length in lengths)
    chunks = tuple(map(min, lengths, x.shape)) if is_chunked else None
    return labelled.image_of(x, PythonArray.of(name, _bare_variable(x), spec, chunks))


def _from_dataset(dataset: Any, spec: Input) -> Image:
    variables = {str(name): x for name, x in dataset.data_vars.items() if x.ndim and x.dtype.kind in "biufc"}
    candidates = {name: f"{format_shape(x.shape)} {x.dtype}" for name, x in variables.items()}
    name = choose(spec.path, "variable", candidates, spec.variable)
    image = _labelled(f"{name} of {spec.path}", variables[name], spec)
    description = dataclasses.replace(image.description, file_attributes=plain_attributes(dataset.attrs))
    return dataclasses.replace(image, description=description)


def _from_zarr(x: Any, spec: Input) -> Image:
    attributes = dict(x.attrs)
    names = getattr(x.metadata, "dimension_names", None) or attributes.pop("_ARRAY_DIMENSIONS", None)
    return with_packing(Image(PythonArray.of(spec.path, x, spec, x.chunks), named_axes(names, x.ndim), attributes))


def _image(x: Any, spec: Input) -> Image:
    if library_of(x) == "xarray" and hasattr(x, "data_vars"):
        return _from_dataset(x, spec)
    if not hasattr(x, "dtype"):
        raise JobError(f"{spec.path} is a group in a store that has no path.", "Give one of its arrays.")
    if library_of(x) == "xarray" and hasattr(x, "coords"):
        return _labelled(spec.path, x, spec)
    if library_of(x) == "zarr":
        return _from_zarr(x, spec)
    return Image(PythonArray.of(spec.path, x, spec), named_axes(getattr(x, "dims", None), len(x.shape)))


def _notes(array: PythonArray, x: Any) -> Iterator[str]:
    if array.repetition > _NOTED_REPETITION:
        yield (
            f"Each chunk of {array.name} depends on many others, so its tasks run about {array.repetition:,.0f} times "
            "each. Compute reductions first, as in x - x.mean().compute()."
        )
    graph = x.__dask_graph__() if hasattr(x, "__dask_graph__") else None
    if array.token and any(UUID.search(str(layer)) for layer in getattr(graph, "layers", ())):
        yield (
            f"{array.name} gets a new name each time it is built, so a new process can't continue this run. Give "
            "dask.delayed pure=True."
        )


def open_array(spec: Input) -> Dataset:
    """Raises JobError."""
    x = spec.array.values
    image = _image(x, spec)
    assert isinstance(image.array, PythonArray)
    root = _origin(x) or spec.path
    chosen_by = ("variable",) if hasattr(x, "data_vars") else ()
    return Dataset("array from Python", (image,), root, notes=tuple(_notes(image.array, x)), chosen_by=chosen_by)
