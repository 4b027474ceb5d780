"""The `input` section of a job."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from haloconv.axes.per_axis import is_list
from haloconv.base.python_arrays import GivenArray, is_array, library_of, zarr_location
from haloconv.settings.fields import (
    Angle,
    AnyCase,
    AtPath,
    Location,
    Model,
    NameOrIndex,
    Spacings,
    at_least,
    axis_key,
    number,
    shown,
)
from haloconv_workers.core.errors import JobError

_LEAST_SKEW_ANGLE = 1
"""In degrees. A smaller angle is probably one in radians."""


def _axis_names(value: Any) -> Any:
    return re.findall(r"\w+" if re.search(r"[\s,]", value) else r"\w", value) if isinstance(value, str) else value


def _by_name(value: Any) -> Any:
    return {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else value


def _entry(value: Any) -> int | str:
    """A whole number is an index. A fraction or a date is a coordinate, and becomes text."""
    if isinstance(value, datetime.date | np.datetime64):
        return value.isoformat() if isinstance(value, datetime.date) else str(value)
    if isinstance(value, float | np.floating) and not value.is_integer():
        return str(value)
    return axis_key(value)


def _range(value: slice) -> str:
    bounds = ["" if part is None else str(_entry(part)) for part in (value.start, value.stop, value.step)]
    if all(re.fullmatch(r"-?\d*", bound) for bound in bounds):
        return ":".join(bounds)
    if value.step is not None:
        raise JobError("a range of coordinates has no step.", "Leave it out, or give indices.")
    return "..".join(bounds[:2])


def _selection(value: Any) -> Any:
    if isinstance(value, slice):
        return _range(value)
    return tuple(map(_entry, value)) if is_list(value) else _entry(value)


def _nodata(value: Any) -> float | str | None:
    if isinstance(value, str) and value.strip().lower() == "none":
        return "none"
    return None if value is None else number(value)


def _variable(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise JobError(f"expected a name, or a list of names, got {shown(value)}.")
    return str(value)


def _one_or_several(parse: Callable[[Any], Any], value: Any) -> Any:
    if not is_list(value):
        return None if value is None else parse(value)
    items = tuple(map(parse, value))
    if not items or len(set(items)) < len(items):
        raise JobError("the list is empty, or has an entry twice.", "List each once.")
    return items


def _series(value: Any) -> Any:
    is_all = isinstance(value, str) and value.strip().lower() == "all"
    return "all" if is_all else _one_or_several(at_least(0), value)


Variables = Annotated[
    Any, PlainValidator(lambda value: _one_or_several(_variable, value)), WithJsonSchema({"type": ["string", "array"]})
]
Series = Annotated[Any, PlainValidator(_series), WithJsonSchema({"type": ["integer", "string", "array"]})]
Selection = Annotated[Any, PlainValidator(_selection), WithJsonSchema({"type": ["number", "string", "array"]})]


def _slanted(angle: float) -> float:
    if not _LEAST_SKEW_ANGLE <= abs(angle) <= 180 - _LEAST_SKEW_ANGLE:
        raise JobError(
            f"the planes of a scan at {angle:g}deg would not lie apart, or the angle is over half a turn.",
            f"Give {_LEAST_SKEW_ANGLE}deg to {180 - _LEAST_SKEW_ANGLE}deg, with either sign.",
        )
    return angle


class SkewSettings(Model):
    angle: Annotated[Angle, AfterValidator(_slanted)]
    """The angle between the planes and the stage's motion. With a negative one, each plane lies further back."""
    along: Annotated[Literal["x", "y"], AnyCase] = "x"
    """The axis along which each plane lies further on than the one before."""


class Input(AtPath):
    """A path, or these keys."""

    array: SkipJsonSchema[Any] = None
    """From Python, a Zarr, Dask, xarray or NumPy array in place of `path`."""
    reads: SkipJsonSchema[tuple[Location, ...] | None] = None
    """For an array from Python: all the files, folders, stores and patterns that its own functions read."""
    variable: Variables = None
    """The array to take from a Zarr group, an xarray store or an HDF5 file; or a list of them."""
    series: Series = None
    """The image to take from a collection or a TIFF, counted from 0; or a list of them, or "all"."""
    level: Annotated[int, BeforeValidator(at_least(0))] | None = None
    """The level to take from a pyramid. 0 is the full resolution."""
    hdu: NameOrIndex = None
    """The HDU to take from a FITS file, by number or name."""
    join: str | None = None
    """The coordinate, such as time, along which the netCDF, FITS or Zarr files of a pattern make one array."""
    axes: Annotated[tuple[str, ...], BeforeValidator(_axis_names)] | None = None
    """Names for all the axes, in place of the stored ones."""
    voxel_size: Spacings = None
    """Voxel sizes with units, in place of the stored ones."""
    skew: SkewSettings | None = None
    """For a stack whose stage moved at an angle to its planes. The voxel size along z is then the stage's step."""
    select: Annotated[dict[str, Selection], BeforeValidator(_by_name)] = Field(default_factory=dict)
    """By axis: an index, a range of indices such as "10:20", a name, a coordinate such as "500hPa" or 2020-01-31, a
    range of coordinates such as "10deg..20deg", or a list."""
    nodata: Annotated[Any, PlainValidator(_nodata), WithJsonSchema({"type": ["number", "string", "null"]})] = None
    """A stored value that counts as NaN, beside those that the file declares. With "none", no value does."""
    palette: Annotated[Literal["colours", "indices"], AnyCase] | None = None
    """Whether to filter the colours of a TIFF that has a palette, or the stored indices."""
    missing_chunks: Annotated[Literal["fill", "error"], AnyCase] = "fill"
    """Whether a chunk that isn't stored reads as the fill value, or stops the job."""
    denied_chunks: Annotated[Literal["error", "absent"], AnyCase] = "error"
    """Whether an object that a server denies (403) stops the job or counts as absent, where no listing can tell."""
    missing_files: Annotated[Literal["error", "skip"], AnyCase] = "error"
    """Whether a gap in a set of files stops the job, or the files follow each other without the gap."""
    pair_by: Annotated[Literal["position", "index"], AnyCase] = "position"
    """Whether an extra input, or each joined file, must lie on the same grid, or is paired pixel by pixel."""
    assume_unchanged: bool = False
    """Continue an output, or take it as finished, even where no listing shows that this input is still the same."""

    @model_validator(mode="wrap")
    @classmethod
    def _from_python(cls, data: Any, parse: Callable[[Any], Input]) -> Input:
        """A Zarr array that has a path is read from there. Any other array's `path` is a name for messages."""
        keys = {"array": data} if is_array(data) else data
        if not isinstance(keys, Mapping) or (array := keys.get("array")) is None:
            return parse(data)
        others = {key: value for key, value in keys.items() if key != "array"}
        if not isinstance(array, GivenArray):
            if not is_array(array) or "path" in keys:
                raise JobError("array takes an array from Python, in place of path.", "Give one of the two.")
            if library_of(array) == "zarr" and (location := zarr_location(array)):
                return parse(location._asdict() | others)
            array = GivenArray(array)
        return parse(others | {"path": "array"}).model_copy(update={"path": str(array), "array": array})
