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
    """The codec. `blosc` means `blosc-zstd`, and `deflate` and `zlib` mean `gzip`."""
    level: Annotated[int, BeforeValidator(integer), Field(ge=0, le=22)] = 1
    """A higher level gives a smaller output, and takes longer. It goes up to 22 for `zstd`, and up to 9 for the
    others."""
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
    """What to store: a step's `name`, `input` or an extra input, or [a list of
    them](jobs.md#several-results-in-one-output). An input keeps its integers. By default it is the last step's
    result."""
    where: str | None = None
    """The name of a result or an extra input to use as a [mask](jobs.md#masks). Where the mask is 0, the output is
    empty."""
    format: Annotated[Literal["ome-zarr", "xarray"], AnyCase] | None = None
    """The form of a Zarr output. By default it is the input's. The format of a single file comes from its suffix."""
    dtype: DTypeName | None = None
    """The type of the stored values, such as `uint16`. By default it is the result's: [usually
    float32](filtering.md#precision)."""
    nodata: Annotated[Any, PlainValidator(_nodata), WithJsonSchema({"type": ["integer", "string", "null"]})] = None
    """The stored value for a hole in an integer output, or `none`. [By default](formats.md#holes-in-an-integer-output)
    there is one only if the job expects holes."""
    attributes: dict[str, JsonValue] = Field(default_factory=dict)
    """[Metadata](jobs.md#attributes) to set, as in `{units: K}`, beside what the input has."""
    chunks: Extents = None
    """The shape of a Zarr output's chunks, in voxels. By default it follows the input's."""
    shards: Annotated[Extents, WrapValidator(_or_none)] = None
    """The shape of a shard, which is a multiple of the chunks' shape. Shards imply Zarr format 3. By default they
    follow the input's, and `none` drops those."""
    compressor: Compressor | None = None
    """A codec's name such as `zstd` or `none`, or [the keys of a compressor](jobs.md#outputcompressor). By default a
    Zarr output follows the input, and a single file is uncompressed."""
    zarr_format: Annotated[Literal[2, 3], BeforeValidator(integer)] | None = None
    """The Zarr format. For OME-Zarr, 2 gives version 0.4 and 3 gives 0.5. By default it is that of a Zarr input, and
    otherwise 3."""
    checksum: bool = True
    """Whether each chunk in Zarr format 3 carries a CRC32C. Without one, a flipped bit can go unnoticed."""
    pyramid: Annotated[Any, PlainValidator(_levels), WithJsonSchema({"type": ["integer", "string"]})] = None
    """The number of resolution levels, counting the full one, or `auto`. It makes a Zarr output OME-Zarr. By default an
    OME-Zarr output has as many levels as the input."""
    overwrite: bool = False
    """Replace another job's output, another Zarr store or a file of the same format, or compute a finished output
    again. It removes [nothing else](safety.md#what-overwrite-removes)."""

    @property
    def results(self) -> tuple[str | None, ...]:
        """The names of the results that it stores. None stands for the last step's result."""
        return self.of if isinstance(self.of, tuple) else (self.of,)
