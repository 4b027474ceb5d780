"""The `output` section of a job."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PlainValidator,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from haloconv.settings.fields import (
    AnyCase,
    AtPath,
    DTypeName,
    Extents,
    Model,
    at_least,
    integer,
    shown,
)

_OTHER_NAMES = {"blosc": "blosc-zstd", "deflate": "gzip", "zlib": "gzip"}
_HIGHEST_LEVEL = 9
"""The highest level of every compressor but zstd."""


class Compressor(Model):
    """The compressor of an output. Give its name alone, or these keys."""

    name: Annotated[
        Literal["none", "zstd", "gzip", "blosc-zstd", "blosc-lz4", "blosc-lz4hc", "blosc-zlib", "blosc-blosclz"],
        BeforeValidator(lambda name: _OTHER_NAMES.get(name.lower(), name) if isinstance(name, str) else name),
        AnyCase,
    ]
    level: Annotated[int, BeforeValidator(integer), Field(ge=0, le=22)] = 1
    shuffle: Annotated[Literal["byte", "bit", "none"], AnyCase] = "byte"
    """How Blosc reorders values before it compresses them."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, data: Any) -> Any:
        return data if isinstance(data, Mapping | cls) else {"name": data}

    @model_validator(mode="after")
    def _level_exists(self) -> Self:
        if self.level > _HIGHEST_LEVEL and self.name != "zstd":
            raise ValueError(f"{self.name} has no level {self.level}. Use 0 to {_HIGHEST_LEVEL}.")
        return self


def _or_none(value: Any, parse: Callable[[Any], Any]) -> Any:
    return () if value is False or (isinstance(value, str) and value.lower() == "none") else parse(value)


def _levels(value: Any) -> int | str | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == "auto"):
        return value and "auto"
    try:
        return at_least(1)(value)
    except ValueError:
        raise ValueError(f"expected auto or a number of levels from 1, got {shown(value)}.") from None


def _nodata(value: Any) -> int | str | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return value and "none"
    try:
        return integer(value)
    except ValueError:
        raise ValueError(f"expected a whole number or none, got {shown(value)}.") from None


def _result_names(value: Any) -> str | tuple[str, ...] | None:
    if value is None:
        return None
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"expected the name of a result, or a list of such names, got {shown(value)}.")
    names = [name.strip() for name in names]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f'"{repeated[0]}" is listed twice. List each result once.')
    return names[0] if isinstance(value, str) else tuple(names)


_NAMES_SCHEMA = {"type": ["string", "array", "null"], "items": {"type": "string"}}


class Output(AtPath):
    """An output of a job. Give its path alone, or these keys. Keys that are left out follow the input."""

    of: Annotated[Any, PlainValidator(_result_names), WithJsonSchema(_NAMES_SCHEMA)] = None
    """The name of the result to store, or a list of names. By default it is the last step's result."""
    where: str | None = None
    """The name of a result or an extra input. Where that is 0, the output has its nodata or fill value."""
    format: Annotated[Literal["ome-zarr", "xarray"], AnyCase] | None = None
    """The form of a Zarr output. By default it is the input's. A file's format is given by the path's suffix."""
    dtype: DTypeName | None = None
    """The type of the stored values. By default it is float32, or float64 for float64 and wide integers."""
    nodata: Annotated[Any, PlainValidator(_nodata), WithJsonSchema({"type": ["integer", "string", "null"]})] = None
    """The stored value for a hole in an integer output, or "none". A valid result never takes it."""
    attributes: dict[str, JsonValue] = Field(default_factory=dict)
    """Metadata to set, such as units. Under the name of a result in `of`, they are for that result alone."""
    chunks: Extents = None
    shards: Annotated[Extents, WrapValidator(_or_none)] = None
    """The shape of a shard, which is a multiple of the chunks' shape, or "none"."""
    compressor: Compressor | None = None
    zarr_format: Annotated[Literal[2, 3], BeforeValidator(integer)] | None = None
    checksum: bool = True
    """Give each chunk in Zarr format 3 a CRC32C."""
    pyramid: Annotated[Any, PlainValidator(_levels), WithJsonSchema({"type": ["integer", "string"]})] = None
    """The number of levels, counting the full one, or "auto". A Zarr output is then OME-Zarr."""
    overwrite: bool = False
    """Replace another job's output, or compute a finished one again."""

    @property
    def results(self) -> tuple[str | None, ...]:
        """The names of the results that it stores. None stands for the last step's result."""
        return self.of if isinstance(self.of, tuple) else (self.of,)
