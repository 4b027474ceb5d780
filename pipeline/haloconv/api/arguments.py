"""Takes the arrays that callers give, of whatever library, and lines extra inputs up with the input."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from haloconv.base.axes import Axes, named_axes
from haloconv.base.matching import aligned, check_coordinates, match_axes
from haloconv.steps.build import check_numeric
from haloconv.steps.syntax import checked_name
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape
from haloconv_workers.runtimes import get_runtime


def is_instance(x: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller doesn't use."""
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name, ()))


def plain_array(x: Any, what: str) -> tuple[Array, Sequence[object] | None]:
    """A NumPy, CuPy or Dask array, and the names of its dimensions if it had any. `what` names it in messages."""
    if is_instance(x, "xarray", "DataArray"):
        return x.data, x.dims
    if is_instance(x, "zarr", "Array"):
        import dask.array as da

        names = getattr(x.metadata, "dimension_names", None) or x.attrs.get("_ARRAY_DIMENSIONS")
        return da.from_zarr(x, chunks=x.shards or x.chunks), names
    if isinstance(x, np.ma.MaskedArray):
        raise JobError(f"{what} is masked, and its mask would be lost. Pass x.astype(float).filled(nan).")
    is_kept = is_instance(x, "cupy", "ndarray") or is_instance(x, "dask.array", "Array")
    return x if is_kept else np.asarray(x), None


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise JobError(f"extra_inputs.{name}: {error}") from None


def aligned_extras(axes: Axes, shape: Shape, given: Mapping[str, Any]) -> dict[str, Array]:
    """Each with the input's order of axes, and length 1 on those that it lacks."""
    extras = {}
    for name, value in given.items():
        with _blaming(name):
            checked_name(str(name))
            if isinstance(value, str | os.PathLike | Mapping):
                raise ValueError("this takes arrays. Open the file first, or run a job.")
            array, names = plain_array(value, "it")
            check_numeric(array.dtype, "it")
            matched = match_axes(axes, shape, named_axes(names, array.ndim), array.shape)
        extras[name] = aligned(array, matched, len(shape))
    return extras


def check_same_grid(x: Any, given: Mapping[str, Any]) -> None:
    """Refuse an extra DataArray whose coordinates differ from those of the DataArray `x`."""
    for name, extra in given.items():
        for dim in extra.dims if is_instance(extra, "xarray", "DataArray") else ():
            if dim in x.coords and dim in extra.coords and x.sizes.get(dim) == extra.sizes[dim] > 1:
                with _blaming(name):
                    check_coordinates(dim, x[dim].values, extra[dim].values)


def on_host(extra: Array) -> Array:
    if is_instance(extra, "dask.array", "Array"):
        extra = extra.compute()
    return extra.get() if is_instance(extra, "cupy", "ndarray") else np.asarray(extra)


def broadcast_beside(x: Array, extra: Array) -> Array:
    """An extra input on the GPU that holds the CuPy array `x`, and with its shape."""
    cupy = sys.modules["cupy"]
    with x.device:
        extra = cupy.asarray(extra) if isinstance(extra, cupy.ndarray) else get_runtime("cuda").upload(on_host(extra))
    return extra if extra.shape == x.shape else cupy.broadcast_to(extra, x.shape)
