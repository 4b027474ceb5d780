"""Steps as a job file or a function call gives them. `haloconv.programs` fits them to a volume."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema, model_validator

from haloconv import limits
from haloconv.job.fields import (
    AnyCase,
    Lengths,
    Location,
    Model,
    Number,
    Offsets,
    Orders,
    axis_key,
    is_list,
    number,
    plain,
    shown,
)
from haloconv_workers.boundary import Mode
from haloconv_workers.engines.problem import Method

_MODE_ALIASES = {"grid-mirror": "reflect", "grid-wrap": "wrap", "grid-constant": "constant"}
_MODES = ["reflect", "mirror", "nearest", "wrap", "constant", *_MODE_ALIASES]


def _mode(value: Any) -> Any:
    return _MODE_ALIASES.get(value.strip().lower(), value.strip().lower()) if isinstance(value, str) else value


def _axis_list(value: Any) -> tuple[int | str, ...] | None:
    if value is not None and is_list(value) and len(value) == 0:
        raise ValueError("the list is empty. Name at least one axis, or leave the key out.")
    return None if value is None else tuple(map(axis_key, value if is_list(value) else [value]))


def _values(value: Any) -> Any:
    if value is None:
        return None
    try:
        array = np.array(value.get() if hasattr(value, "__cuda_array_interface__") else value)
    except ValueError:
        raise ValueError("the weights are ragged. Give every row the same length.") from None
    if array.dtype.kind in "UO":
        array = np.array([number(item) for item in array.ravel().tolist()]).reshape(array.shape)
    array.flags.writeable = False
    return array


class Weights(Model):
    """A nested list, a path, or these keys."""

    path: Location | None = None
    """A file that holds the weights."""
    values: Annotated[Any, PlainValidator(_values), PlainSerializer(plain), WithJsonSchema({"type": "array"})] = None
    """The weights themselves, as a nested list."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, data: Any) -> Any:
        if isinstance(data, Mapping | cls):
            return data
        return {"path" if isinstance(data, str | os.PathLike) else "values": data}

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.values is None):
            raise ValueError("give the weights as a nested list or as a path, and not both.")
        return self


class Filter(Model):
    """The keys that every step takes."""

    mode: Annotated[Mode, BeforeValidator(_mode), WithJsonSchema({"enum": _MODES})] = "reflect"
    """What lies beyond the volume's faces, as in scipy.ndimage."""
    cval: Number = 0.0
    """The value beyond the faces in the constant mode."""
    axes: Annotated[Any, PlainValidator(_axis_list), WithJsonSchema({"type": ["array", "string", "integer"]})] = None
    """The axes to filter, by name or position."""
    method: Annotated[Method, AnyCase] = "auto"
    """Changes the speed, not the answer."""
    nan: Annotated[Literal["propagate"], AnyCase] = "propagate"
    """What non-finite values do."""


class Convolve(Filter):
    weights: Weights
    origin: Offsets = 0
    """Moves the weights' centre, as in scipy.ndimage."""


class Gaussian(Filter):
    sigma: Lengths
    """In pixels or with a unit: one value, a list, or a mapping from axis names."""
    order: Orders = 0
    """The derivative to take along each axis."""
    truncate: Annotated[Number, Field(ge=0, allow_inf_nan=False)] = 4.0
    """Where the weights end, in sigmas."""


class Step(Model):
    """Exactly one of these keys."""

    convolve: Convolve | None = None
    correlate: Convolve | None = None
    gaussian: Gaussian | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_key(cls, data: Any) -> Any:
        if isinstance(data, cls):
            return data
        example = "as in gaussian: {sigma: 2}"
        if not isinstance(data, Mapping):
            raise ValueError(f"expected a step's name and its settings, {example}, got {shown(data)}.")
        given = {key: value for key, value in data.items() if value is not None} or dict.fromkeys(data, {})
        if len(given) != 1:
            raise ValueError(
                f"a step has one name, but this has {', '.join(map(str, data)) or 'none'}. "
                f"Start each step with a dash, and put its settings inside it, {example}."
            )
        return given

    @property
    def name(self) -> str:
        return next(iter(self.model_fields_set))

    @property
    def settings(self) -> Model:
        settings: Model = getattr(self, self.name)
        return settings


def _step_list(value: Any) -> Any:
    steps = [value] if isinstance(value, Mapping) else value
    if is_list(steps) and not 1 <= len(steps) <= limits.STEPS:
        raise ValueError(f"there are {len(steps)} steps. Give between 1 and {limits.STEPS}.")
    return steps


Steps = Annotated[tuple[Step, ...], BeforeValidator(_step_list)]
