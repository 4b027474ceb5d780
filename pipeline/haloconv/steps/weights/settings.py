"""The keys that name weights, and their treatments."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator, TypeAdapter, ValidationInfo, WithJsonSchema, model_validator

from haloconv.base.placement import is_list
from haloconv.settings.fields import (
    AnyCase,
    Location,
    Model,
    NameOrIndex,
    Options,
    Spacings,
    length,
    number,
    per_axis,
    plain,
    shown,
)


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
    kind = dict[int | str, WeightsSettings] if isinstance(value, Mapping) else tuple[WeightsSettings, ...]
    return TypeAdapter(kind).validate_python(value if isinstance(value, Mapping) else list(value), context=info.context)


class WeightsSettings(Model):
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
