"""A chain of steps that has been checked once, and that remembers its set-up for each kind of array it meets."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Annotated, Any

from numpy.typing import DTypeLike

from haloconv.api import eager, labelled
from haloconv.api.arguments import (
    aligned_extras,
    broadcast_beside,
    check_same_grid,
    is_instance,
    on_host,
    plain_array,
    unpacks_of,
)
from haloconv.axes.axis import Axes, named_axes, sure_where_single
from haloconv.inputs.conventions.labelled import DOUBTFUL_RANGE, axes_of, has_doubtful_range
from haloconv.settings.fields import AnyCase, DTypeName, Model, paths_in
from haloconv.steps.build import check_numeric, fit_steps
from haloconv.steps.context import Notes
from haloconv.steps.quantity import quantity_of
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
    """Call it as `op(x, out=None, extra_inputs=None)`. Weights given as arrays are copied when it is made."""

    def __init__(
        self,
        steps: Any,
        dtype: DTypeLike | None,
        device: str,
        function: str | None = None,
        extra_inputs: Mapping[str, Any] | None = None,
    ) -> None:
        """`function` is the public function that made the only step. Messages then name its arguments."""
        self._function = function
        self._extra_inputs = dict(extra_inputs or {})
        self._request = _Request.parse({"steps": steps, "dtype": dtype, "device": device}, self._where)
        self.reads_files = any(paths_in(self._request.steps))
        self._latest: tuple[Any, Any, Any] = None, None, None
        self._programs: Cache[tuple[Program, list[str]]] = Cache(16)
        self._bound: Cache[tuple[eager.BoundCall, tuple[str, ...]]] = Cache(64)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (
            self._request.steps,
            self._request.dtype,
            self._request.device,
            self._function,
            self._extra_inputs,
        )

    @property
    def nbytes(self) -> int:
        """About how much memory the weights hold on to."""
        return 5 * _inline_bytes(self._request)

    def _where(self, path: str) -> str:
        if self._function is None:
            return path
        return f"{self._function}, {path.split('.', 2)[-1].removesuffix('.values')}"

    def _program(self, axes: Axes, x: Array, extras: Mapping[str, Array], unpacks: Mapping[str, Unpack]) -> Program:
        axes = tuple(axis.with_channels(n, range(n), range(n)) for axis, n in zip(axes, x.shape))
        dtypes = (x.dtype, *(extra.dtype for extra in extras.values()))

        def build() -> tuple[Program, list[str]]:
            check_numeric(x.dtype, "The array")
            if not axes:
                raise JobError("The array has no dimensions.", "Give one with at least one.")
            notes = Notes()
            fitted = fit_steps(self._request.steps, axes, "the array", self._where, notes, unpacks)
            return fitted.program(dtypes, self._request.dtype, lambda key: self._function or key), notes.assumptions

        program, assumptions = self._programs.get((axes, dtypes, tuple(unpacks.items())), build)
        for assumption in assumptions:
            labelled.warn(assumption)
        return program

    def __call__(self, x: Any, out: Any = None, *, extra_inputs: Mapping[str, Any] | None = None) -> Any:
        if extra_inputs or self._extra_inputs:
            return self._apply(x, out, {**self._extra_inputs, **(extra_inputs or {})})
        # The commonest call, with a CuPy array like the last one, takes as few microseconds as it can.
        kind, form, run = self._latest
        if type(x) is kind and form == _form(x, out):
            return run(x, out)
        return self._apply(x, out, {})

    def _apply(self, x: Any, out: Any, given: Mapping[str, Any]) -> Any:
        if is_instance(x, "xarray", "Dataset"):
            if out is not None:
                raise JobError(
                    "a Dataset gives a new Dataset.",
                    "Call it without the argument out, or give one variable.",
                    where="out",
                )
            return labelled.each_variable(
                x, lambda one: self._reached(one, given), lambda one: self._apply(one, None, given)
            )
        array, names = plain_array(x, "The array")
        unpacks = unpacks_of(x, given)
        if not is_instance(x, "xarray", "DataArray"):
            axes = None if names is None else sure_where_single(named_axes(names, array.ndim), array.shape)
            stored = x if is_instance(x, "zarr", "Array") else None
            return self._filter(array, out, axes, given, unpacks, stored)[0]
        check_same_grid(x, given)
        if has_doubtful_range(x):
            labelled.warn(DOUBTFUL_RANGE)
        axes = axes_of(x)
        values, results = self._filter(array, out.data if hasattr(out, "dims") else out, axes, given, unpacks)
        with warnings.catch_warnings(action="ignore"):
            program = self._program(axes, array, aligned_extras(axes, array.shape, given), unpacks)
        return labelled.like(x, values, results, quantity_of(program))

    def _reached(self, x: Any, given: Mapping[str, Any]) -> set[Any]:
        """The dimensions of a DataArray along which the steps filter."""
        axes = axes_of(x)
        with warnings.catch_warnings(action="ignore"):
            program = self._program(axes, x, aligned_extras(axes, x.shape, given), unpacks_of(x, given))
        return {dim for dim, reach in zip(x.dims, program.reaches(x.shape)) if reach.halo}

    def _filter(
        self,
        x: Array,
        out: Any,
        axes: Axes | None,
        given: Mapping[str, Any],
        unpacks: Mapping[str, Unpack],
        stored: Any = None,
    ) -> tuple[Array, tuple[str, ...]]:
        """The result, and the names of its parts if it has several. `stored` is the Zarr array that `x` reads."""
        if is_instance(x, "cupy", "ndarray"):
            if self._request.device == "cpu":
                raise JobError(
                    "a CuPy array never leaves its GPU.", "Pass x.get() to filter it on the CPU.", where="device"
                )
            return self._on_gpu(x, out, axes, given, unpacks)
        axes = axes or named_axes(None, x.ndim)
        extras = aligned_extras(axes, x.shape, given)
        program = self._program(axes, x, extras, unpacks)
        if is_instance(x, "dask.array", "Array"):
            from haloconv.api import lazy

            if out is not None:
                raise JobError(
                    "a lazy result can't be written into an array.",
                    "Call it without the argument out, and store the result.",
                    where="out",
                )
            return lazy.filtered(x, list(extras.values()), program, self._request.device, stored), program.names
        inputs = [x, *map(on_host, extras.values())]
        return eager.on_host(program, self._request.device, inputs, out), program.names

    def _on_gpu(
        self, x: Array, out: Array | None, axes: Axes | None, given: Mapping[str, Any], unpacks: Mapping[str, Unpack]
    ) -> tuple[Array, tuple[str, ...]]:
        extras = {}
        if given:
            aligned = aligned_extras(axes or named_axes(None, x.ndim), x.shape, given)
            extras = {name: broadcast_beside(x, extra) for name, extra in aligned.items()}

        def bind() -> tuple[eager.BoundCall, tuple[str, ...]]:
            program = self._program(axes or named_axes(None, x.ndim), x, extras, unpacks)
            return eager.bind_on_gpu(program, x, out, *extras.values()), program.names

        form = _form(x, out)
        key = axes, form, tuple(unpacks.items()), *(_form(extra, None) for extra in extras.values())
        run, names = self._bound.get(key, bind)
        if axes is None and not extras:
            self._latest = type(x), form, run
        return run(x, out, *extras.values()), names
