"""The keys that every filter takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, ValidationError, WithJsonSchema, model_validator

from haloconv.axes.per_axis import is_list
from haloconv.settings.fields import AnyCase, Model, Number, OptionalLengths, axis_key, per_axis, shown
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.problem import Method

_MODE_ALIASES = {"grid-mirror": "reflect", "grid-wrap": "wrap", "grid-constant": "constant"}
_MODES = ["reflect", "mirror", "nearest", "wrap", "constant", *_MODE_ALIASES]


def _mode(value: Any) -> str:
    name = value.strip().lower() if isinstance(value, str) else None
    if name not in _MODES:
        raise JobError(f"expected 'reflect', 'mirror', 'nearest', 'wrap' or 'constant', got {shown(value)}.")
    return _MODE_ALIASES.get(name, name)


def _axis_list(value: Any) -> tuple[int | str, ...] | None:
    if value is not None and is_list(value) and len(value) == 0:
        raise JobError("the list is empty.", "Name at least one axis, or leave the key out.")
    return None if value is None else tuple(map(axis_key, value if is_list(value) else [value]))


AxisList = Annotated[Any, PlainValidator(_axis_list), WithJsonSchema({"type": ["array", "string", "integer"]})]


class WindowSettings(Model):
    """The keys of every step that reads a window of neighbours."""

    mode: Annotated[Any, *per_axis(_mode, "string", optional=True, choices=_MODES, title="text")] = None
    """What lies beyond the [edges](filtering.md#edges): `reflect`, `mirror`, `nearest`, `wrap` or `constant`. By
    default an axis reflects, but a global longitude wraps."""
    cval: Number = 0.0
    """The value beyond the edges, with `mode: constant`."""
    axes: AxisList = None
    """The [axes](filtering.md#axes) to filter, by name or position. By default they are spatial axes."""
    nan: Annotated[Literal["propagate", "interpolate", "preserve"], AnyCase] | None = None
    """Whether [NaN and nodata](filtering.md#nan-and-nodata) spread, are filled in, or stay as they are. By default it
    is `propagate`, but `preserve` on voxels larger than the input's."""

    def with_hole_rule(self, is_coarse: bool) -> Self:
        """These settings with a value for `nan`. Builders get no others.

        On a coarse grid, a hole that spread by one voxel would take many of the input's valid voxels with it.
        """
        return self if self.nan else self.model_copy(update={"nan": "preserve" if is_coarse else "propagate"})


class FilterSettings(WindowSettings):
    """The keys that every linear filter takes."""

    method: Annotated[Method, AnyCase] = "auto"
    """The [algorithm](filtering.md#methods). It changes the speed, not the answer."""
    min_weight: Annotated[Number, Field(gt=0, le=1)] = 0.01
    """An average [across NaN](filtering.md#nan-and-nodata) is NaN where less than this share of the kernel has
    values."""


class SmoothSettings(FilterSettings):
    """The keys of the filters whose weights have tails."""

    truncate: Annotated[Number, Field(ge=0, allow_inf_nan=False)] = 4.0
    """Where the kernel ends, in sigmas."""
    radius: OptionalLengths = None
    """Where the kernel ends, in place of `truncate`."""


class GaussianWidthSettings(SmoothSettings):
    """The keys of the steps that take a Gaussian's derivatives."""

    sigma: OptionalLengths = None
    """The Gaussian's standard deviation. Give this or `fwhm`."""
    fwhm: OptionalLengths = None
    """The full width at half maximum, in place of `sigma`."""
    derivatives: Annotated[Literal["pixel", "physical", "normalized"], AnyCase] = "pixel"
    """Whether [derivatives](filtering.md#derivatives) are per pixel, per unit of length, or per sigma."""

    @model_validator(mode="wrap")
    @classmethod
    def _one_width(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        """A missing sigma is reported along with the other faults, as any required key is."""
        if not isinstance(data, Mapping) or (data.get("sigma") is None) != (data.get("fwhm") is None):
            return validate(data)
        if data.get("sigma") is not None:
            raise JobError("sigma and fwhm both give the width.", "Keep one.")
        faults: list[Any] = [{"type": "missing", "loc": ("sigma",), "input": data}]
        try:
            validate(data)
        except ValidationError as error:
            faults += error.errors()
        raise ValidationError.from_exception_data(cls.__name__, faults)
