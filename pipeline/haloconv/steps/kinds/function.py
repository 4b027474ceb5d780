"""`function`: the user's own code, on each block with a halo."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PlainValidator, ValidationInfo, WithJsonSchema, field_serializer

from haloconv.axes import per_axis
from haloconv.axes.per_axis import is_list
from haloconv.axes.units import Quantity
from haloconv.base import limits
from haloconv.settings.fields import AnyCase, Lengths, Model, shown
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.reference import Exact, Sampler, ValueSampler, exact_results, padded, through, with_fft_rounding
from haloconv.steps.user_code import NamedFunction, UserFunction, callable_name
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.function import Function

_CHECKING_MARGIN = 8
"""`verify` gives a function twice its halo and this much more, and so notices a halo that is too small."""


def _call(value: Any, info: ValidationInfo) -> Any:
    if callable(value) or isinstance(value, NamedFunction):
        return value
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.]*:\w[\w.]*", value.strip()):
        raise JobError(f'expected module:name, as in "scipy.ndimage:median_filter", got {shown(value)}.')
    return NamedFunction(value.strip(), (info.context or {}).get("base") or os.getcwd())


class FunctionSettings(Model):
    call: Annotated[Any, PlainValidator(_call), WithJsonSchema({"type": "string"})]
    """The function, as `module:name`. It takes an array, and returns one of the same shape. From Python, give any
    callable."""
    arguments: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Keyword arguments for the function."""
    halo: Lengths
    """How far the function looks from each voxel. One value is for all spatial axes. `verify` uses a wider halo, and so
    finds one that is too small."""
    on: Annotated[Literal["host", "device"], AnyCase] = "host"
    """With `host`, the function gets NumPy arrays. With `device`, it gets CuPy arrays on a GPU worker."""

    @field_serializer("call")
    def _as_given(self, call: Any) -> Any:
        return call


def _halo(context: Context, spec: FunctionSettings) -> Shape:
    everything = range(len(context.axes))
    is_for_all = is_list(spec.halo) and len(spec.halo) == len(everything)
    with context.at("halo"):
        chosen = per_axis.axes_of_sizes(context.axes, spec.halo, everything if is_for_all else None)
    given = dict(zip(chosen, context.line_up(spec, "halo", chosen)))
    with context.at("halo"):
        sizes = {
            axis: per_axis.in_pixels(context.axes, axis, size, context.volume)
            for axis, size in given.items()
            # An axis of length 1 needs no voxel size, as it has no neighbours.
            if not (isinstance(size, Quantity) and context.axes[axis].is_single and not context.axes[axis].spacing)
        }
    return tuple(math.ceil(min(sizes.get(axis, 0), limits.AXIS_LENGTH)) for axis in everything)


def _build(context: Context, spec: FunctionSettings) -> Built:
    source = context.source()
    name = spec.call.text if isinstance(spec.call, NamedFunction) else callable_name(spec.call)
    with context.at("call"):
        call = UserFunction(spec.call, spec.arguments)
    halo = _halo(context, spec)
    context.notes.functions.append((context.where("call"), call))
    around = tuple(index for index, axis in enumerate(context.axes) if halo[index] and axis.spans_globe)
    if around:
        context.graph.corrects("0.3.0", "a longitude that spans the globe was cut at its ends")
    step = Function(call, name, halo, spec.on == "device", around)
    meaning = {"call": name, "halo": list(halo), "on": spec.on, "code_sha256": call.digest}
    return Built(context.graph.add(step, source), meaning)


@exact_results.register
def _function(step: Function, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    source = sources[0]
    assert isinstance(source, ValueSampler)
    held = region.grown([2 * halo + _CHECKING_MARGIN for halo in step.halo]).intersection(Region.whole(volume))
    held = step.with_halo(region, held)
    runtime = get_runtime("auto" if step.on_device else "cpu")

    def call(values: Array) -> Array:
        result = step.call(runtime.upload(values.astype(source.dtype)), region)
        result = np.asarray(result.get() if hasattr(result, "__cuda_array_interface__") else result)
        return result.astype(np.result_type(result, np.float64))[region.slices(held)]

    around = Boundary.everywhere("wrap", len(volume))
    values, size = padded(lambda part: with_fft_rounding(source, part), held, volume, around)
    if source.is_stored:
        result = call(values)
        return [Exact(result, np.nan_to_num(np.abs(result), posinf=0))]
    unsure = np.isinf(size)
    result, size = through(call, [Exact(values, np.where(unsure, 0, size))], may_jump=True)
    return [Exact(result, np.full_like(size, np.inf) if unsure.any() else size)]


FUNCTION = StepKind(
    FunctionSettings, _build, "Runs a Python function on each block, for any filter that haloconv lacks."
)
