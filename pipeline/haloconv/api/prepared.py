"""A chain of steps that has been checked once, and that remembers its set-up for each kind of array it meets."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numpy.typing import DTypeLike

from haloconv.api import eager
from haloconv.base.axes import Axes, named_axes
from haloconv.settings.fields import AnyCase, DTypeName, Model, paths_in
from haloconv.steps.build import check_numeric, fit_steps
from haloconv.steps.context import Notes
from haloconv.steps.table import Steps
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.device import DeviceRequest
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.program import Program
from haloconv_workers.steps.unpack import Unpack


class _Request(Model):
    steps: Steps
    dtype: DTypeName | None
    device: Annotated[DeviceRequest, AnyCase]


def _is(x: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller doesn't use."""
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name, ()))


def _inline_bytes(value: Any) -> int:
    if isinstance(value, Model):
        value = tuple(item for _, item in value)
    return sum(map(_inline_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)


def _form(x: Array, out: Array | None) -> Any:
    """What a call on CuPy arrays is bound to."""
    if out is None:
        return x.shape, x.strides, x.dtype, x.data.device_id
    return x.shape, x.strides, x.dtype, x.data.device_id, type(out), out.shape, out.strides, out.dtype


class Prepared:
    """Call it as `op(x, out=None)`. Weights given as arrays are copied when it is made."""

    def __init__(self, steps: Any, dtype: DTypeLike | None, device: str, function: str | None = None) -> None:
        """`function` is the public function that made the only step. Messages then name its arguments."""
        self._function = function
        self._request = _Request.parse({"steps": steps, "dtype": dtype, "device": device}, self._place)
        self.reads_files = any(paths_in(self._request.steps))
        self._latest: tuple[Any, Any, Any] = None, None, None
        self._programs: Cache[Program] = Cache(16)
        self._bound: Cache[Callable[[Array, Array | None], Array]] = Cache(64)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (self._request.steps, self._request.dtype, self._request.device, self._function)

    @property
    def nbytes(self) -> int:
        """About how much memory the weights hold on to."""
        return 5 * _inline_bytes(self._request)

    def _place(self, path: str) -> str:
        if self._function is None:
            return path
        return f"{self._function}, {path.split('.', 2)[-1].removesuffix('.values')}"

    def _program(self, axes: Axes, x: Array) -> Program:
        axes = tuple(axis.with_channels(n, range(n), range(n)) for axis, n in zip(axes, x.shape))
        dtype = x.dtype

        def build() -> Program:
            check_numeric(dtype, "The array")
            if not axes:
                raise JobError("The array has no dimensions. Give one with at least one.")
            fitted = fit_steps(self._request.steps, axes, "the array", self._place, Notes(), Unpack())
            return fitted.program(dtype, self._request.dtype, lambda key: self._function or key)

        return self._programs.get((axes, dtype), build)

    def __call__(self, x: Any, out: Any = None) -> Any:
        # The commonest call, with a CuPy array like the last one, takes as few microseconds as it can.
        kind, form, run = self._latest
        if type(x) is kind and form == _form(x, out):
            return run(x, out)
        return self._apply(x, out, None)

    def _apply(self, x: Any, out: Any, axes: Axes | None) -> Any:
        if _is(x, "cupy", "ndarray"):
            run = self._bound.get((axes, _form(x, out)), lambda: self._bind(x, out, axes))
            self._latest = (type(x), _form(x, out), run) if axes is None else self._latest
            return run(x, out)
        if _is(x, "xarray", "DataArray"):
            from haloconv.api.labelled import axes_of, like

            axes = axes_of(x)
            values = self._apply(x.data, out.data if hasattr(out, "dims") else out, axes)
            return like(x, values, self._program(axes, x).names)
        if _is(x, "dask.array", "Array") or _is(x, "zarr", "Array"):
            from haloconv.api import lazy

            if out is not None:
                raise JobError(
                    "out: a lazy result can't be written into an array. Leave out away, and store the result."
                )
            x, names = lazy.as_dask(x)
            return lazy.filtered(x, self._program(axes or named_axes(names, x.ndim), x), self._request.device)
        if isinstance(x, np.ma.MaskedArray):
            raise JobError("The array is masked, and its mask would be lost. Pass x.astype(float).filled(nan).")
        x = np.asarray(x)
        return eager.on_host(self._program(axes or named_axes(None, x.ndim), x), self._request.device, x, out)

    def _bind(self, x: Array, out: Array | None, axes: Axes | None) -> Callable[[Array, Array | None], Array]:
        if self._request.device == "cpu":
            raise JobError("device: a CuPy array never leaves its GPU. Pass x.get() to filter it on the CPU.")
        return eager.bind_on_gpu(self._program(axes or named_axes(None, x.ndim), x), x, out)
