"""Takes the arrays that callers give, of whatever library, and lines extra inputs up with the input."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.api.described import image_with
from haloconv.axes.axis import Axes, named_axes
from haloconv.axes.matching import aligned
from haloconv.inputs.conventions import labelled
from haloconv.inputs.conventions.labelled import mapped
from haloconv.inputs.conventions.packing import declared_packing
from haloconv.inputs.selection.extra import ExtraGrid, match_grid
from haloconv.steps.dtypes import check_numeric
from haloconv.steps.syntax import checked_name
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.unpack import Unpack


def is_instance(x: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller doesn't use."""
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name, ()))


def _check_is_array(x: Any, what: str) -> None:
    if isinstance(x, str | os.PathLike):
        raise JobError(
            f"{what} is a path, and this function takes arrays.", "Open it first, or give it to haloconv.run."
        )
    if isinstance(x, Mapping) or is_instance(x, "zarr", "Group") or is_instance(x, "astropy.io.fits", "HDUList"):
        names = [hdu.name for hdu in x] if isinstance(x, list) else list(x.keys())
        example = f", such as x[{names[0]!r}]" if names else ""
        raise JobError(f"{what} is a {type(x).__name__}, which holds several things.", f"Give one array{example}.")
    if isinstance(x, np.ma.MaskedArray):
        raise JobError(f"{what} is masked, and its mask would be lost.", "Pass x.astype(float).filled(nan).")


def _with_holes(x: Any) -> Array:
    """As a NumPy array. Where astropy's or netCDF4's objects have a mask, it has NaN."""
    is_nddata = is_instance(x, "astropy.nddata", "NDData")
    holder = x if is_nddata else np.asanyarray(x)
    values = np.asarray(x.data if is_nddata else holder)
    mask = getattr(holder, "mask", None)
    if mask is None or values.dtype.kind not in "biufc" or not np.any(mask):
        return values
    return np.where(mask, np.nan, values.astype(np.result_type(values, np.float32), copy=False))


def packing_of(x: Any, what: str) -> tuple[DType | None, Unpack]:
    """What the attributes of a DataArray or a Zarr array say: its values' true dtype, and what they stand for."""
    with located(what):
        if is_instance(x, "xarray", "DataArray"):
            return labelled.unpack_of(x)
        if is_instance(x, "zarr", "Array"):
            return declared_packing(x.attrs.asdict(), x.dtype)
    return None, Unpack()


def unpacks_of(x: Any, given: Mapping[str, Any]) -> dict[str, Unpack]:
    """For the input, and then for each extra one."""
    extras = {name: packing_of(extra, f"extra_inputs.{name}")[1] for name, extra in given.items()}
    return {"input": packing_of(x, "The array")[1], **extras}


def plain_array(x: Any, what: str) -> tuple[Array, Sequence[object] | None]:
    """A NumPy, CuPy or Dask array, and the names of its dimensions if it had any. `what` names it in messages."""
    if is_instance(x, "xarray", "DataArray"):
        array, names = x.data, x.dims
    elif is_instance(x, "zarr", "Array"):
        import dask.array as da

        array = da.from_zarr(x, chunks=x.shards or x.chunks)
        names = getattr(x.metadata, "dimension_names", None) or x.attrs.get("_ARRAY_DIMENSIONS")
    else:
        _check_is_array(x, what)
        is_kept = type(x) is np.ndarray or is_instance(x, "cupy", "ndarray") or is_instance(x, "dask.array", "Array")
        return x if is_kept else _with_holes(x), None
    dtype, _ = packing_of(x, what)
    return array if dtype == array.dtype else array.astype(dtype), names


class Extra(NamedTuple):
    """An extra input, with the input's order of axes and with length 1 on those that it lacks."""

    array: Array
    grid: ExtraGrid


def _matched(x: Any, axes: Axes, shape: Shape, value: Any) -> Extra:
    if isinstance(value, str | os.PathLike | Mapping):
        raise JobError("this takes arrays.", "Open the file first, or run a job.")
    array, names = plain_array(value, "it")
    check_numeric(array.dtype, "it")
    has_coordinates = is_instance(x, "xarray", "DataArray") and is_instance(value, "xarray", "DataArray") and x.size
    own_axes, own_description = mapped(value) if has_coordinates else (named_axes(names, array.ndim), None)
    image = image_with(axes, shape, array.dtype, mapped(x)[1] if has_coordinates else None)
    extra = image_with(own_axes, array.shape, array.dtype, own_description)
    matched, grid = match_grid(image, extra, not has_coordinates, "pass its .data")
    return Extra(aligned(array, matched, len(shape)), grid)


def matched_extras(x: Any, axes: Axes, shape: Shape, given: Mapping[str, Any]) -> dict[str, Extra]:
    """The extra inputs of an input with these axes and this shape. Two DataArrays are aligned by their coordinates."""
    extras = {}
    for name, value in given.items():
        with located(f"extra_inputs.{name}"):
            checked_name(str(name))
            extras[name] = _matched(x, axes, shape, value)
    return extras


def on_host(extra: Array) -> Array:
    if is_instance(extra, "dask.array", "Array"):
        extra = extra.compute()
    return extra.get() if is_instance(extra, "cupy", "ndarray") else np.asarray(extra)


def broadcast_beside(x: Array, extra: Array, shape: Shape) -> Array:
    """An extra input on the GPU that holds the CuPy array `x`, and with this shape."""
    cupy = sys.modules["cupy"]
    with x.device:
        extra = cupy.asarray(extra) if isinstance(extra, cupy.ndarray) else get_runtime("cuda").upload(on_host(extra))
    return extra if extra.shape == shape else cupy.broadcast_to(extra, shape)
