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
    """The angle between the planes and the stage's motion, as in `32.45deg`. If beads come out as long streaks, change
    its sign."""
    along: Annotated[Literal["x", "y"], AnyCase] = "x"
    """The axis along which each plane is shifted from the one before."""


class Input(AtPath):
    """A path, or these keys."""

    array: SkipJsonSchema[Any] = None
    """From Python, a Zarr, Dask, xarray or NumPy array in place of `path`."""
    reads: SkipJsonSchema[tuple[Location, ...] | None] = None
    """For an array from Python: all the files, folders, stores and patterns that its own functions read."""
    variable: Variables = None
    """Which array to read from a Zarr group, an xarray store, a netCDF file or an HDF5 file. A list reads
    [several](formats.md#several-files)."""
    series: Series = None
    """Which image to read from a collection or a TIFF, counted from 0. A list, or `all`, reads
    [several](formats.md#several-files)."""
    level: Annotated[int, BeforeValidator(at_least(0))] | None = None
    """Which level to read from a pyramid. By default it is 0, the full resolution."""
    hdu: NameOrIndex = None
    """Which HDU to read from a FITS file: a number, a name, or a name and a version as in `"SCI,2"`."""
    join: str | None = None
    """The coordinate, such as `time`, along which the files of a pattern [make one array](formats.md#joining-files)."""
    axes: Annotated[tuple[str, ...], BeforeValidator(_axis_names)] | None = None
    """Names for all the axes, in place of the stored ones, as in `[y, x, c]`."""
    voxel_size: Spacings = None
    """The voxel size, in place of the stored one, as in `{z: 1um, y: 90nm, x: 90nm}`."""
    skew: SkewSettings | None = None
    """The [geometry of a light-sheet stack](resampling.md#skewed-stacks) whose stage moved at an angle to its
    planes."""
    select: Annotated[dict[str, Selection], BeforeValidator(_by_name)] = Field(default_factory=dict)
    """The [part to use](jobs.md#selections), by axis, as in `{c: DAPI, z: "10:200"}`. By default it is the whole
    image."""
    nodata: Annotated[Any, PlainValidator(_nodata), WithJsonSchema({"type": ["number", "string", "null"]})] = None
    """A stored value that counts as NaN, beside those that the file declares. With `none`, no value does."""
    palette: Annotated[Literal["colours", "indices"], AnyCase] | None = None
    """For a TIFF with a palette: whether to filter its colours, or the stored indices. By default [the palette
    decides](formats.md#what-a-file-means)."""
    missing_chunks: Annotated[Literal["fill", "error"], AnyCase] = "fill"
    """Whether a chunk that isn't stored reads as the fill value, or stops the job. Most writers leave out chunks that
    hold only the fill value. The report counts them."""
    denied_chunks: Annotated[Literal["error", "absent"], AnyCase] = "error"
    """Whether a chunk that [a server denies with 403](clusters.md#object-stores) stops the job, or counts as absent.
    This matters only where no listing shows which chunks exist."""
    missing_files: Annotated[Literal["error", "skip"], AnyCase] = "error"
    """Whether a gap in a set of numbered or joined files stops the job. With `skip`, the files follow each other
    without the gap."""
    pair_by: Annotated[Literal["position", "index"], AnyCase] = "position"
    """With `position`, an [extra input](jobs.md#extra_inputs) or a joined file must lie where the input does. With
    `index`, their pixels are paired wherever they lie."""
    assume_unchanged: bool = False
    """Continue an output, or take it as finished, even [where haloconv can't
    check](safety.md#which-job-an-output-belongs-to) that this input is still the same."""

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
