"""Steps as a job file or a function call gives them. `haloconv.programs` fits them to a volume."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from haloconv import limits
from haloconv.job.fields import (
    AnyCase,
    Count,
    Lengths,
    Location,
    Model,
    NameOrIndex,
    Number,
    Offsets,
    Options,
    Orders,
    Spacings,
    axis_key,
    is_list,
    length,
    number,
    per_axis,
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


def _background(value: Any) -> float | str | None:
    word = value.strip().lower() if isinstance(value, str) else None
    if value is None or word in ("median", "border"):
        return word
    with contextlib.suppress(ValueError):
        if math.isfinite(number(value)):
            return number(value)
    raise ValueError(f"expected median, border or a number, got {shown(value)}.")


def _channels(value: Any, info: ValidationInfo) -> Any:
    if value is None:
        return None
    if not isinstance(value, Mapping) and not is_list(value):
        raise ValueError(f"expected a list of weights, or a mapping from channel names, got {shown(value)}.")
    kind = dict[int | str, Weights] if isinstance(value, Mapping) else tuple[Weights, ...]
    return TypeAdapter(kind).validate_python(value if isinstance(value, Mapping) else list(value), context=info.context)


class Weights(Model):
    """A nested list, a path, or these keys."""

    path: Location | None = None
    """A file that holds the weights."""
    values: Annotated[Any, PlainValidator(_values), PlainSerializer(plain), WithJsonSchema({"type": "array"})] = None
    """The weights themselves, as a nested list."""
    hdu: NameOrIndex = None
    """The HDU to take from a FITS file, by number or name."""
    variable: str | None = None
    """The array to take from a Zarr group or an HDF5 file."""
    storage_options: Options
    channels: Annotated[Any, PlainValidator(_channels), WithJsonSchema({"type": ["array", "object"]})] = None
    """Weights for each channel: a list, or a mapping from channel names. The keys below apply to all of them."""
    channel_axis: NameOrIndex = None
    """The axis of the weights along which they hold one set for each channel."""
    background: Annotated[Any, PlainValidator(_background), WithJsonSchema({"type": ["number", "string"]})] = None
    """Subtract a level, the median, or the median of the border. Negative results become zero."""
    center: Annotated[Literal["peak", "centroid"], AnyCase] | None = None
    """Move this point to the middle, by whole voxels."""
    resample: bool = False
    """Resample to the image's voxel size."""
    voxel_size: Spacings = None
    """The weights' own voxel size, if their file has none."""
    crop: Annotated[Any, *per_axis(length, "number", "string", optional=True)] = None
    """Keep at most this much of the middle."""
    normalize: bool = False
    """Scale to a sum of 1."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, data: Any) -> Any:
        if isinstance(data, Mapping | cls):
            return data
        return {"path" if isinstance(data, str | os.PathLike) else "values": data}

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.path, self.values, self.channels)) != 1:
            raise ValueError("give exactly one of path, values and channels.")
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
    nan: Annotated[Literal["propagate", "interpolate", "preserve"], AnyCase] = "propagate"
    """Whether NaN spreads, is filled in from its neighbours, or is left out of them and kept."""
    min_weight: Annotated[Number, Field(gt=0, le=1)] = 0.01
    """With interpolate or preserve, an output is NaN where less of the weight than this is valid."""


class Convolve(Filter):
    weights: Weights
    origin: Offsets = 0
    """Moves the weights' centre, as in scipy.ndimage."""


class Smooth(Filter):
    truncate: Annotated[Number, Field(ge=0, allow_inf_nan=False)] = 4.0
    """Where the weights end, in sigmas."""


class Derivatives(Smooth):
    sigma: Lengths
    """In pixels or with a unit: one value, a list, or a mapping from axis names."""


class Gaussian(Derivatives):
    order: Orders = 0
    """The derivative to take along each axis."""


class Dog(Smooth):
    low: Lengths
    """The sigma of the Gaussian that is kept."""
    high: Lengths
    """The sigma of the Gaussian that is subtracted."""


class Uniform(Filter):
    size: Lengths
    origin: Offsets = 0


class RichardsonLucy(Filter):
    psf: Weights
    """It is scaled to sum to 1."""
    iterations: Annotated[Count, Field(le=limits.ITERATIONS)] = 10
    halo: Annotated[Literal["exact", "auto"], AnyCase] = "exact"
    """Exact is 2 x radius x iterations. Auto is smaller, and lets blocks change the result slightly."""


def _filters(value: Any) -> Any:
    if isinstance(value, Mapping) and not 1 <= len(value) <= limits.STEPS:
        raise ValueError(f"there are {len(value)} filters. Name between 1 and {limits.STEPS}.")
    return {str(name): step for name, step in value.items()} if isinstance(value, Mapping) else value


class Step(Model):
    """Exactly one of these keys."""

    convolve: Convolve | None = None
    correlate: Convolve | None = None
    gaussian: Gaussian | None = None
    uniform: Uniform | None = None
    dog: Dog | None = None
    log: Derivatives | None = None
    gradient_magnitude: Derivatives | None = None
    richardson_lucy: RichardsonLucy | None = None
    bank: Annotated[dict[str, Step], BeforeValidator(_filters)] | None = None
    """Named filters, whose results lie along a channel axis."""

    @model_validator(mode="before")
    @classmethod
    def _one_key(cls, data: Any) -> Any:
        if isinstance(data, cls):
            return data
        example = "as in gaussian: {sigma: 2}"
        if not isinstance(data, Mapping):
            raise ValueError(f"expected a step's name and its settings, {example}, got {shown(data)}.")
        given = {key: value for key, value in data.items() if value is not None} or {key: {} for key in data}
        if len(data) != 1 and not (len(given) == 1 and set(data) == set(cls.model_fields)):
            raise ValueError(
                f"a step has one name, but this has {', '.join(map(str, data)) or 'none'}. "
                f"Start each step with a dash, and put its settings inside it, {example}."
            )
        return given

    @property
    def name(self) -> str:
        return next(iter(self.model_fields_set))


def _step_list(value: Any) -> Any:
    steps = [value] if isinstance(value, Mapping) else value
    if is_list(steps) and not 1 <= len(steps) <= limits.STEPS:
        raise ValueError(f"there are {len(steps)} steps. Give between 1 and {limits.STEPS}.")
    return steps


Steps = Annotated[tuple[Step, ...], BeforeValidator(_step_list)]
