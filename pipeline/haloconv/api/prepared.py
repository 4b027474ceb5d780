"""A chain of steps that has been checked once, and that remembers its set-up for each kind of array it meets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from numpy.typing import DTypeLike
from pydantic import BeforeValidator, Field

from haloconv.api import eager, labelled
from haloconv.api.arguments import (
    broadcast_beside,
    is_instance,
    matched_extras,
    on_host,
    plain_array,
    unpacks_of,
)
from haloconv.api.array_counts import with_counts_for
from haloconv.api.calls import CallArguments, FittedCall
from haloconv.api.described import image_of_labelled, image_with
from haloconv.api.tables import rows_in, table_form
from haloconv.axes import per_axis
from haloconv.axes.axis import Axes, named_axes, sure_where_single
from haloconv.design.computing import FittedImage
from haloconv.evaluating.parts import cut_into_parts
from haloconv.inputs.conventions.labelled import DOUBTFUL_RANGE, axes_of, has_doubtful_range
from haloconv.inputs.selection.skewing import with_skew
from haloconv.outputs.result_grid import ResultGrid
from haloconv.settings.fields import AnyCase, DTypeName, Model, Spacings, paths_in
from haloconv.settings.input import SkewSettings
from haloconv.steps.build import Wanted, changes_grid, fit_steps
from haloconv.steps.context import Notes
from haloconv.steps.dtypes import check_numeric
from haloconv.steps.fitted import FittedSteps
from haloconv.steps.quantity import quantity_of
from haloconv.steps.table import Steps
from haloconv.tuning.jobs import has_auto
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.device import DeviceRequest
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.program import INPUT, Program, Value


class _Request(Model):
    steps: Steps
    dtype: DTypeName | None
    device: Annotated[DeviceRequest, AnyCase]
    voxel_size: Spacings = None
    skew: SkewSettings | None = None
    of: Annotated[tuple[str, ...], BeforeValidator(lambda of: [of] if isinstance(of, str) else of or ())] = Field(())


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
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`function` is the public function that made the only step, and messages then name its arguments.

        `options` may have `voxel_size`, `skew` and `of`.
        """
        self._function = function
        self._extra_inputs = dict(extra_inputs or {})
        self._options = dict(options or {})
        keys = {"steps": steps, "dtype": dtype, "device": device, **self._options}
        self._request = _Request.parse(keys, self._where)
        self.reads_files = any(paths_in(self._request.steps))
        self._has_auto = has_auto(self._request.steps)
        self._latest: tuple[Any, Any, Any] = None, None, None
        self._fitted: Cache[FittedCall] = Cache(16)
        self._bound: Cache[eager.BoundCall] = Cache(64)

    def __reduce__(self) -> tuple[Any, ...]:
        request = self._request
        return Prepared, (
            request.steps,
            request.dtype,
            request.device,
            self._function,
            self._extra_inputs,
            self._options,
        )

    @property
    def nbytes(self) -> int:
        """About how much memory the weights hold on to."""
        return 5 * _inline_bytes(self._request)

    def _where(self, path: str) -> str:
        if self._function is None:
            return path
        return f"{self._function}, {path.split('.', 2)[-1].removesuffix('.values')}"

    def _with_options(self, axes: Axes) -> Axes:
        """The axes with the caller's voxel size and skew."""
        request = self._request
        if request.voxel_size is not None:
            with located(self._where("voxel_size")):
                sizes = per_axis.voxel_sizes(axes, request.voxel_size)
            axes = tuple(axis.with_voxel_size(sizes[i]) if i in sizes else axis for i, axis in enumerate(axes))
        if request.skew is not None:
            with located("skew"):
                axes = with_skew(axes, request.skew)
        return axes

    def _call(self, x: Any, given: Mapping[str, Any]) -> CallArguments:
        array, names = plain_array(x, "The array")
        if is_instance(array, "dask.array", "Array"):
            from haloconv.api.lazy import check_filterable

            check_filterable(array, self._request.device)
        is_labelled = is_instance(x, "xarray", "DataArray")
        axes = axes_of(x) if is_labelled else sure_where_single(named_axes(names, array.ndim), array.shape)
        axes = self._with_options(axes)
        unit = x.attrs.get("units") if is_labelled else None
        extras = matched_extras(x, axes, array.shape, given)
        return CallArguments(array, axes, extras, unpacks_of(x, given), unit.strip() if isinstance(unit, str) else "")

    def _fit_anew(self, call: CallArguments) -> FittedCall:
        request = self._request
        check_numeric(call.array.dtype, "The array")
        if not call.axes:
            raise JobError("The array has no dimensions.", "Give one with at least one.")
        if not call.array.size and changes_grid(request.steps):
            raise JobError("The array is empty, and the steps change its grid.", "Give one that has values.")
        axes = tuple(axis.with_channels(n, range(n), range(n)) for axis, n in zip(call.axes, call.array.shape))
        chosen = request.of or (None,)
        # With `of`, the caller picks among the named results, so none of those counts as unread.
        named = [step.name for step in request.steps if step.name and request.of]
        notes = Notes()
        steps = fit_steps(
            request.steps,
            axes,
            "the array",
            self._where,
            notes,
            call.unpacks,
            unit=call.unit,
            wanted=[Wanted(name, "of" if request.of else "") for name in (*chosen, *named)],
            extra_grids={name: extra.grid for name, extra in call.extras.items()},
        )
        with located("of"):
            steps = steps.only(*chosen)
        return FittedCall(steps, self._program(call, steps), notes)

    def _program(self, call: CallArguments, steps: FittedSteps) -> Program:
        dtypes = [array.dtype for array in call.arrays]
        return steps.program(dtypes, self._request.dtype, lambda key: self._function or key)

    def _with_counts(self, call: CallArguments, fitted: FittedCall) -> FittedCall:
        """The steps with the counts for `iterations: auto`, which depend on the values and so are never cached."""
        steps, iterations = with_counts_for(fitted.steps, call.arrays, self._where)
        return FittedCall(steps, self._program(call, steps), fitted.notes, iterations)

    def _fit(self, call: CallArguments) -> FittedCall:
        return self._fitted.get(call.key, lambda: self._fit_anew(call))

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
                remedy = "Call it without the argument out, or give one variable."
                raise JobError("a Dataset gives a new Dataset.", remedy, where="out")
            return labelled.each_variable(
                x, lambda one: self._reached(one, given), lambda one: self._apply(one, None, given)
            )
        call = self._call(x, given)
        fitted = self._fit(call)
        if self._has_auto and call.array.size:
            fitted = self._with_counts(call, fitted)
        is_labelled = is_instance(x, "xarray", "DataArray")
        for message in (*fitted.notes.assumptions, *[DOUBTFUL_RANGE] * (is_labelled and has_doubtful_range(x))):
            labelled.warn(message)
        if fitted.steps.result.table:
            if out is not None:
                raise JobError("the result is a table.", "Call it without the argument out.", where="out")
            return self._table(x, call, fitted)
        values = self._computed(x, call, fitted, out.data if is_labelled and hasattr(out, "dims") else out)
        if not is_labelled:
            return values
        grid = fitted.steps.grid.map
        moved = None if grid == GridMap.identity(x.shape) else ResultGrid(image_of_labelled(x, call.axes), grid)
        names = fitted.program.names
        return labelled.like(x, values, names, quantity_of(fitted.program), moved, fitted.steps.result.statistics)

    def _reached(self, x: Any, given: Mapping[str, Any]) -> labelled.Reached:
        steps = self._fit(self._call(x, given)).steps
        if steps.result.table:
            raise JobError("the result is a table, which a Dataset can't hold.", "Give one variable.")
        reaches = [step.reach(x.ndim) for step, _ in steps.nodes]
        maps = [grid.map for value, grid in steps.grids.items() if value.node != INPUT]
        return labelled.Reached(
            {
                dim
                for axis, dim in enumerate(x.dims)
                if any(reach[axis] for reach in reaches) or not all(own.keeps(axis, x.shape) for own in maps)
            },
            {dim for axis, dim in enumerate(x.dims) if not steps.grid.map.keeps(axis, x.shape)},
        )

    def _table(self, x: Any, call: CallArguments, fitted: FittedCall) -> Any:
        array = call.array
        is_labelled = is_instance(x, "xarray", "DataArray")
        image = image_of_labelled(x, call.axes) if is_labelled else image_with(call.axes, array.shape, array.dtype)
        extras = (image_with(call.axes, extra.array.shape, extra.array.dtype) for extra in call.extras.values())
        whole = FittedImage((image, *extras), fitted.steps, fitted.notes, (), fitted.program.arithmetic)
        form = table_form(whole, fitted.steps)
        values = self._computed(x, call, fitted, None)
        if is_instance(values, "dask.array", "Array"):
            from haloconv.api.lazy_parts import lazy_table

            return lazy_table(values, form)
        return form.table([rows_in(values, (0,) * array.ndim)])

    def _computed(self, x: Any, call: CallArguments, fitted: FittedCall, out: Any) -> Array:
        """The result's values, as an array of the library that holds those of `x`."""
        if is_instance(call.array, "cupy", "ndarray"):
            return self._on_gpu(x, call, fitted, out)
        if is_instance(call.array, "dask.array", "Array"):
            if out is not None:
                remedy = "Call it without the argument out, and store the result."
                raise JobError("a lazy result can't be written into an array.", remedy, where="out")
            return self._lazily(call, fitted, x if is_instance(x, "zarr", "Array") else None)
        inputs = [call.array, *(on_host(extra.array) for extra in call.extras.values())]
        return eager.on_host(fitted.program, fitted.steps.stored, call.axes, self._request.device, inputs, out)

    def _lazily(self, call: CallArguments, fitted: FittedCall, stored: Any) -> Array:
        """`stored` is the Zarr array that the call's Dask array reads, if there is one."""
        from haloconv.api import lazy, lazy_parts

        x, program, device = call.array, fitted.program, self._request.device
        extras = [extra.array for extra in call.extras.values()]
        if fitted.is_on_one_grid or not x.size:
            return lazy.filtered(x, extras, program, device, stored)
        whole = Region.whole(fitted.steps.grid.shape)
        parts = cut_into_parts(program, x.shape, [own.dtype for own in (x, *extras)], fitted.steps.stored, whole)
        return lazy_parts.computed_in_parts(x, extras, parts, device, stored)

    def _on_gpu(self, x: Any, call: CallArguments, fitted: FittedCall, out: Array | None) -> Array:
        if self._request.device == "cpu":
            raise JobError(
                "a CuPy array never leaves its GPU.", "Pass x.get() to filter it on the CPU.", where="device"
            )
        array = call.array
        extras = [
            broadcast_beside(array, extra.array, fitted.steps.grids[Value(INPUT, position)].shape)
            for position, extra in enumerate(call.extras.values(), 1)
        ]
        form = _form(array, out)
        key = call.key, fitted.iterations, form, *(_form(extra, None) for extra in extras)
        run = self._bound.get(key, lambda: eager.bind_on_gpu(fitted.program, array, out, *extras))
        if x is array and not (extras or fitted.steps.result.table or self._has_auto):
            self._latest = type(x), form, run
        return run(array, out, *extras)
