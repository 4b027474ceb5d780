"""The public functions on arrays. docs/python.md says what their arguments mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from haloconv.arrays.prepared import Prepared
from haloconv_workers.cache import Cache

AxesLike = int | str | Sequence[int | str] | None
StepsLike = Sequence[Mapping[str, Any]] | Mapping[str, Any]

_PLAIN = frozenset({str, int, float, bool, type(None), type})


class _Content:
    """An array's values as a key. The hash samples them, and equality compares them all."""

    __slots__ = ("data", "form")

    def __init__(self, array: Any) -> None:
        self.form, self.data = (array.shape, array.dtype), array.tobytes()

    def __hash__(self) -> int:
        return hash((self.form, self.data[:: len(self.data) // 251 + 1]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Content) and self.form == other.form and self.data == other.data


def _key(value: Any) -> Any:
    """A snapshot of arguments. Raises TypeError for those that could change unseen."""
    if type(value) in _PLAIN or isinstance(value, np.generic | np.dtype):
        return repr(value)
    if isinstance(value, dict):
        return dict, *((key, _key(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(_key(item) for item in value)
    if (type(value) is np.ndarray and not value.dtype.hasobject) or hasattr(value, "__cuda_array_interface__"):
        return _Content(value if isinstance(value, np.ndarray) else value.get())
    raise TypeError


_recent: Cache[Prepared] = Cache(256 << 20, lambda prepared: (4 << 20) + prepared.nbytes)


def _reuse(steps: StepsLike, dtype: DTypeLike | None, device: str, function: str | None = None) -> Prepared:
    try:
        key = _key((steps, dtype, device, function))
    except TypeError:
        return Prepared(steps, dtype, device, function)
    prepared = _recent.get(key, lambda: Prepared(steps, dtype, device, function))
    # A file may have been written again, and a relative path may now lead elsewhere.
    return Prepared(steps, dtype, device, function) if prepared.reads_files else prepared


def prepare(steps: StepsLike, *, dtype: DTypeLike | None = None, device: str = "auto") -> Prepared:
    """Prepare a chain of steps once. The result is called as `op(x, out=None)`, with no set-up for a known layout."""
    return Prepared(steps, dtype, device)


def apply(x: Any, steps: StepsLike, *, dtype: DTypeLike | None = None, device: str = "auto") -> Any:
    """Apply a chain of steps, written as in a job file: `[{"gaussian": {"sigma": 2}}, ...]`."""
    return _reuse(steps, dtype, device)(x)


def convolve(
    x: Any,
    weights: Any,
    *,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    axes: AxesLike = None,
    method: str = "auto",
    nan: str = "propagate",
    dtype: DTypeLike | None = None,
    device: str = "auto",
) -> Any:
    """Convolve as `scipy.ndimage.convolve` does, along up to three axes.

    NumPy, CuPy and xarray arrays come back as they came; Dask and Zarr arrays give a lazy Dask array. The result is
    float32, or float64 for float64 and wide integers, unless `dtype` says otherwise.
    """
    step = dict(weights=weights, mode=mode, cval=cval, origin=origin, axes=axes, method=method, nan=nan)
    return _reuse({"convolve": step}, dtype, device, "convolve")(x)


def correlate(
    x: Any,
    weights: Any,
    *,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    axes: AxesLike = None,
    method: str = "auto",
    nan: str = "propagate",
    dtype: DTypeLike | None = None,
    device: str = "auto",
) -> Any:
    """Correlate as `scipy.ndimage.correlate` does. The arguments and the result are those of `convolve`."""
    step = dict(weights=weights, mode=mode, cval=cval, origin=origin, axes=axes, method=method, nan=nan)
    return _reuse({"correlate": step}, dtype, device, "correlate")(x)


def gaussian_filter(
    x: Any,
    sigma: Any,
    *,
    order: Any = 0,
    truncate: float = 4.0,
    mode: str = "reflect",
    cval: float = 0.0,
    axes: AxesLike = None,
    method: str = "auto",
    nan: str = "propagate",
    dtype: DTypeLike | None = None,
    device: str = "auto",
) -> Any:
    """Filter with a Gaussian or its derivatives, as `scipy.ndimage.gaussian_filter` does. See `convolve`."""
    step = dict(sigma=sigma, order=order, truncate=truncate, mode=mode, cval=cval, axes=axes, method=method, nan=nan)
    return _reuse({"gaussian": step}, dtype, device, "gaussian_filter")(x)
