"""The base of every job model, and the kinds of value that several share."""

from __future__ import annotations

import contextlib
import difflib
import math
import numbers
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from haloconv.axes.per_axis import is_list
from haloconv.axes.units import Quantity, lookup_unit, parse_length
from haloconv.base.amounts import parse_bytes, split_number
from haloconv.base.urls import is_url, with_urls_redacted
from haloconv_workers.core.errors import JobError, JobErrors

M = TypeVar("M", bound="Model")

_MOST_ERRORS = 30
_LEAST_KEY_SIMILARITY = 0.5
"""A known key is suggested for an unknown one if difflib finds them this similar."""
_LONGEST_URL = 2000
"""Only so much of a value is searched for credentials. A message shows far less of it."""
_SECRET_KEYS = ("storage_options", "arguments")
"""No message shows what lies under these keys."""


class Model(BaseModel):
    """The base of every part of a job.

    The docstring under a field describes that key to users, in the manual and in the JSON Schema. It is Markdown, with
    links relative to docs/. After a change, run scripts/write_reference.py.
    """

    # With use_attribute_docstrings, every command would parse the models' source as it starts. job/schema.py does that.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    @classmethod
    def parse(
        cls: type[M],
        data: Any,
        where: Callable[[str], str],
        base: str | None = None,
        faults: Sequence[JobError] = (),
    ) -> M:
        """Validate `data`, and raise JobErrors for its faults. Relative paths start at `base`.

        `faults` were found earlier, and are reported too. Each has a key as its `where`.
        """
        try:
            parsed = cls.model_validate(data, context={"base": base})
            if not faults:
                return parsed
        except ValidationError as error:
            faults = [*faults, *_explained(cls, error)]
        errors = [JobError(fault.cause, fault.remedy, where(fault.where)) for fault in faults[:_MOST_ERRORS]]
        if len(faults) > _MOST_ERRORS:
            errors.append(JobError(f"and {len(faults) - _MOST_ERRORS} more."))
        raise JobErrors(errors)

    @classmethod
    def takes_beside_others(cls, key: str) -> bool:
        """Whether this key may be added to any other that this model has."""
        return key in cls.model_fields

    @classmethod
    def explain_unknown_key(cls, key: str) -> str:
        """The message for a key that this model doesn't have."""
        known = [name for name, field in cls.model_fields.items() if SkipJsonSchema not in map(type, field.metadata)]
        close = difflib.get_close_matches(key.lower(), known, 1, _LEAST_KEY_SIMILARITY)
        return "unknown key. " + (f'Did you mean "{close[0]}"?' if close else f"The keys here are {', '.join(known)}.")


def paths_in(value: Any) -> Iterator[str]:
    """The paths at any depth in parsed settings."""
    if isinstance(value, Model):
        yield from filter(None, [getattr(value, "path", None)])
        value = dict(value)
    for item in value.values() if isinstance(value, dict) else value if type(value) is tuple else ():
        yield from paths_in(item)


def _nested(annotation: Any) -> type[Model] | None:
    """The model inside an annotation such as `tuple[Step, ...] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, Model):
        return annotation
    return next(filter(None, map(_nested, getattr(annotation, "__args__", ()))), None)


def _unknown_key(model: type[Model], keys: tuple[int | str, ...]) -> str:
    unknown, beside = str(keys[-1]), None
    for key in keys[:-1]:
        field = model.model_fields.get(key) if isinstance(key, str) else None
        if field and (inner := _nested(field.annotation)):
            beside = key if model.takes_beside_others(unknown) else None
            model = inner
    if beside:
        return f"unknown key here. It goes one level further out, beside {beside}."
    return model.explain_unknown_key(unknown)


def _explained(model: type[Model], error: ValidationError) -> Iterator[JobError]:
    """Pydantic's faults, each with its key as its `where`."""
    for fault in error.errors(include_url=False):
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
        if fault["type"] in ("extra_forbidden", "invalid_key"):
            yield JobError(_unknown_key(model, fault["loc"]), where=key)
        elif fault["type"] == "missing":
            yield JobError("this key is required.", "Add it.", key)
        elif fault["type"] == "value_error":
            raised = fault["ctx"]["error"]
            if isinstance(raised, JobError):
                cause = f"{raised.where}: {raised.cause}" if raised.where else raised.cause
                yield JobError(cause, raised.remedy, key)
            else:
                yield JobError(str(raised), where=key)
        else:
            expected = {"model_type": "keys and values", "tuple_type": "a list"}.get(fault["type"])
            cause = f"expected {expected}" if expected else fault["msg"].replace("Input should be", "expected")
            may_be_secret = any(part in _SECRET_KEYS for part in fault["loc"])
            cause += "." if may_be_secret else f", got {shown(fault['input'])}."
            yield JobError(cause, where=key)


def shown(value: object) -> str:
    text = "nothing" if value is None else f'"{value}"' if isinstance(value, str) else repr(value)
    text = re.sub(rf"({'|'.join(_SECRET_KEYS)})': .*", r"\1': ...", with_urls_redacted(text[:_LONGEST_URL]))
    return text if len(text) <= 60 else text[:57] + "..."


def plain(value: Any) -> Any:
    """A parsed value as JSON holds it."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, Quantity):
        return str(value)
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def dumped(value: Any) -> Any:
    """A model, or a tuple of them, as the keys that were given."""
    return list(map(dumped, value)) if isinstance(value, tuple) else value.model_dump(exclude_unset=True)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(_lower)


def number(value: Any) -> float:
    if isinstance(value, str):
        text = value.strip().lower().replace("−", "-")
        if re.fullmatch(r"[+-]?\.?(nan|inf|infinity)", text):
            return float(text.replace(".", ""))
        _, unit = split_number(text, "2 or 10")
        # The error for an unknown unit would suggest known ones, and a plain number takes none of those either.
        if not unit or lookup_unit(unit):
            value = parse_length(text)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise JobError(f"expected a number, got {shown(str(value) if isinstance(value, Quantity) else value)}.")
    try:
        return float(value)
    except OverflowError:
        raise JobError("the number is too large.") from None


def integer(value: Any) -> int:
    if not number(value).is_integer():
        raise JobError(f"expected a whole number, got {shown(value)}.")
    return int(value) if isinstance(value, numbers.Integral) else int(number(value))


def at_least(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if integer(value) < least:
            raise JobError(f"expected {least} or more, got {shown(value)}.")
        return integer(value)

    return parse


def _is_foreign_quantity(value: Any) -> bool:
    return hasattr(value, "to") and (hasattr(value, "unit") or hasattr(value, "magnitude"))


def from_foreign(value: Any) -> Any:
    """A quantity of astropy or pint, as a number of pixels or as one of ours. An array of them becomes a list."""
    if not _is_foreign_quantity(value):
        return value
    is_pint = hasattr(value, "magnitude")
    size, unit = (value.magnitude, str(value.units)) if is_pint else (value.value, str(value.unit))
    if np.ndim(size):
        return list(map(from_foreign, value))
    if unit in ("", "dimensionless", "pix", "pixel"):
        return float(size)
    if (unit.islower() or unit == "Hz") and lookup_unit(unit):
        return Quantity(float(size), unit)
    for known in ("m", "deg", "s", "Hz", "m/s"):
        with contextlib.suppress(TypeError, ValueError):
            return from_foreign(value.to(known))
    raise JobError(f"{value} is no length, angle, time, frequency or speed.", "Give one of those, or pixels.")


def length(value: Any) -> float | Quantity:
    value = from_foreign(value)
    parsed = value if isinstance(value, Quantity) else parse_length(value) if isinstance(value, str) else number(value)
    if not 0 <= (parsed.value if isinstance(parsed, Quantity) else parsed) < math.inf:
        raise JobError(f"expected a finite size of 0 or more, got {shown(value)}.")
    return parsed


def spacing(value: Any) -> Quantity:
    size = length(value)
    if not isinstance(size, Quantity) or not size.value:
        raise JobError(f"expected a size with a unit, as in 0.4um, got {shown(value)}.")
    return size


def degrees(value: Any) -> float:
    value = from_foreign(value)
    angle = parse_length(value) if isinstance(value, str) else value
    size = angle.in_units_of(Quantity(1, "deg")) if isinstance(angle, Quantity) else 0.0 if angle == 0 else None
    if size is None or not math.isfinite(size):
        raise JobError(f"expected an angle with its unit, as in 30deg, got {shown(value)}.")
    return size


def axis_key(value: Any) -> int | str:
    return value if isinstance(value, str) else integer(value)


def per_axis(
    parse: Callable[[Any], Any], *types: str, optional: bool = False, choices: Sequence[str] = (), title: str = ""
) -> tuple[Any, ...]:
    """Annotations for one value for all axes, a list, or a mapping from axis names.

    `title` is what the manual calls one value, where its JSON types would say too little.
    """

    def parse_all(value: Any) -> Any:
        if value is None and optional:
            return None
        value = from_foreign(value)
        if isinstance(value, Mapping):
            return {axis_key(key): parse(item) for key, item in value.items()}
        return tuple(map(parse, value)) if is_list(value) else parse(value)

    single: dict[str, Any] = {"enum": list(choices)} if choices else {"type": list(types)}
    single |= {"title": title} if title else {}
    schema = {"anyOf": [single, {"type": "array", "items": single}, {"type": "object", "additionalProperties": single}]}
    return PlainValidator(parse_all), PlainSerializer(plain), WithJsonSchema(schema)


def _check_url(url: str) -> None:
    """Raise JobError for a URL with no host. The message leaves the URL out, since it may hold a password."""
    try:
        host = urllib.parse.urlsplit(url).hostname
    except ValueError:
        host = None
    if not host:
        raise JobError("the URL names no valid bucket or host.", "Write it as in s3://bucket/volume.zarr.")


def location(value: Any, info: ValidationInfo) -> str:
    if not isinstance(value, str | os.PathLike) or not (path := os.fsdecode(value)).strip() or "\0" in path:
        raise JobError(f"expected a path, got {shown(value)}.", "Put quotes round a name that looks like a number.")
    path = path.removeprefix("file://")
    if is_url(path):
        _check_url(path)
        return path.rstrip("/")
    path = os.path.join((info.context or {}).get("base") or os.getcwd(), os.path.expanduser(path))
    # After a symbolic link, ".." is the parent of the link's target, which normpath alone would get wrong.
    before, up, after = path.rpartition(f"{os.sep}..{os.sep}")
    return os.path.normpath(os.path.join(os.path.realpath(before + up), after) if up else path)


def _byte_count(value: Any) -> int:
    count = parse_bytes(value) if isinstance(value, str) else integer(value)
    if count < 1_000_000:
        raise JobError(f"{shown(value)} is under 1 MB.", "Give a unit, as in 8GB.")
    return count


def _dtype(value: Any) -> str:
    try:
        dtype = np.dtype(value.strip().lower() if isinstance(value, str) else value)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "iufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise JobError(
            f"{shown(value)} is not an output dtype.", "Use an integer, float or complex type, as in uint16 or float32."
        )
    return dtype.name


Location = Annotated[str, PlainValidator(location), WithJsonSchema({"type": "string", "title": "path"})]
Number = Annotated[float, BeforeValidator(number)]
Count = Annotated[int, BeforeValidator(at_least(1)), Field(ge=1)]
ByteCount = Annotated[
    int, PlainValidator(_byte_count), WithJsonSchema({"type": ["string", "integer"], "title": "bytes, as in 8GB"})
]
DTypeName = Annotated[str, PlainValidator(_dtype), WithJsonSchema({"type": "string", "title": "dtype"})]
NameOrIndex = Annotated[Any, PlainValidator(axis_key), WithJsonSchema({"type": ["integer", "string"]})] | None
Options = Annotated[dict[str, Any], Field(default_factory=dict, repr=False)]
Spacings = Annotated[Any, *per_axis(spacing, "string", optional=True, title="size with a unit")]
Length = Annotated[
    Any, PlainValidator(length), PlainSerializer(plain), WithJsonSchema({"type": ["number", "string"], "title": "size"})
]
OptionalLengths = Annotated[Any, *per_axis(length, "number", "string", optional=True, title="size")]
Angle = Annotated[
    float,
    PlainValidator(degrees),
    PlainSerializer(lambda angle: f"{angle!r}deg"),
    WithJsonSchema({"type": "string", "title": "angle with a unit"}),
]
"""In degrees."""
Positive = Annotated[Number, Field(gt=0, allow_inf_nan=False)]
Lengths = Annotated[Any, *per_axis(length, "number", "string", title="size")]
Offsets = Annotated[Any, *per_axis(integer, "integer")]
Orders = Annotated[Any, *per_axis(at_least(0), "integer")]
Extents = Annotated[Any, *per_axis(at_least(1), "integer", "string", optional=True, title="whole number")]
AsText = BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)


class AtPath(Model):
    path: Location
    """A file or a folder, or a URL such as `s3://bucket/volume.zarr`."""
    storage_options: Options
    """For a URL: the options that fsspec gets, such as `endpoint_url`. They are never stored."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, data: Any) -> Any:
        return data if isinstance(data, Mapping | cls) else {"path": data}
