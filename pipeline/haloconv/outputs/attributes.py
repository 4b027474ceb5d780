"""The metadata that a job sets with `output.attributes`, such as units. Each format writes it in its own way."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from haloconv.inputs.model.description import Selected
from haloconv.outputs.provenance import PROVENANCE
from haloconv.settings.output import Output
from haloconv_workers.core.errors import JobError

UNITS = "units"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*")
"""The names that every format can hold."""
_OF_STORAGE = ("_FillValue", "missing_value", "scale_factor", "add_offset", "fits_header", PROVENANCE)
"""Attributes that haloconv sets itself, or that would make readers change the stored values."""
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class GivenAttributes(NamedTuple):
    """The attributes that a job gives to one array. A value of None removes the attribute that the input has."""

    common: Mapping[str, Any]
    by_result: Mapping[str, Mapping[str, Any]]
    """The attributes of single results, by their names, if the array has several results as its channels."""

    def nested(self) -> dict[str, Any]:
        """The attributes to write, with those of a single result under its name."""
        return stated(self.common) | {name: stated(own) for name, own in self.by_result.items()}

    def flat(self) -> dict[str, Any]:
        """The attributes to write, with those of a single result named as in `errors.units`."""
        own = {f"{name}.{key}": value for name, given in self.by_result.items() for key, value in given.items()}
        return stated({**self.common, **own})

    def lines(self) -> list[str]:
        """One line of the form "name = value" for each attribute. Text with a line break is quoted as in JSON."""
        texts = {name: as_text(value) for name, value in self.flat().items()}
        return [f"{name} = {text if text.isprintable() else json.dumps(text)}" for name, text in texts.items()]

    def refuse(self, is_reserved: Callable[[str], object], title: str) -> None:
        """Raise JobError for a name that has a meaning of its own in the format with this title."""
        for attributes in (self.common, *self.by_result.values()):
            for name in filter(is_reserved, attributes):
                raise JobError(f'{title} keeps the name "{name}" for itself.', "Give the attribute another name.")


def stated(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that have a value."""
    return {name: value for name, value in attributes.items() if value is not None}


def as_text(value: Any) -> str:
    """A value for a format that holds only text. Numbers and lists are written as JSON."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def names_in_of(spec: Output) -> tuple[str, ...]:
    """The names of the results that an output asks for. There are none if it takes the last result."""
    return tuple(name for name in spec.results if name is not None)


def _check(name: str, value: Any) -> None:
    if name in _OF_STORAGE:
        remedy = "Leave it out. To choose how values are stored, set output.dtype and output.nodata."
        raise JobError(f'"{name}" says how the output is stored, and haloconv sets that itself.', remedy)
    if not _NAME.fullmatch(name):
        remedy = "Begin it with a letter, and use only ASCII letters, digits and _ . -"
        raise JobError(f"{name!a} is not a name that every format can hold.", f"{remedy} in it.")
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise JobError(f'"{name}" has a number that is not finite.', "Write it as text, in quotes.") from None
    texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
    if any(map(_NOT_TEXT.search, texts)):
        raise JobError(f'"{name}" has a control character, or text that is not valid Unicode.', "Remove that.")
    if name == UNITS and not isinstance(value, str | None):
        raise JobError(f"units are text, and {as_text(value)} is not.", 'Put them in quotes, as in "1".')


def given_attributes(spec: Output, name: str | None, channels: Sequence[str]) -> GivenAttributes:
    """The attributes for the result with this `name`, or else for an array with these results as its `channels`.

    Raises JobError.
    """
    asked = names_in_of(spec)
    results = dict.fromkeys((*asked, *channels))
    common: dict[str, Any] = {}
    by_result: dict[str, dict[str, Any]] = {}
    for key, value in spec.attributes.items():
        if not isinstance(value, dict) or (key not in results and len(results) < 2):
            common[key] = value
        elif key in results:
            by_result[key] = value
        else:
            raise JobError(f'"{key}" is not a result of this output.', f"Use one of {', '.join(results)}.")
    for attributes in (common, *by_result.values()):
        for key, value in attributes.items():
            _check(key, value)
    if only := name or (asked[0] if len(asked) == 1 else None):
        common |= by_result.get(only, {})
        by_result = {key: value for key, value in by_result.items() if key in channels and key != only}
    return GivenAttributes(common, by_result)


def without_replaced(selected: Selected, given: GivenAttributes) -> Selected:
    """A result's description, without the inherited attributes that the job replaces or removes."""
    attributes = {name: value for name, value in selected.attributes.items() if name not in given.common}
    header = attributes.get("fits_header")
    if UNITS in given.common and isinstance(header, dict):
        others = {keyword: value for keyword, value in header.items() if keyword != "BUNIT"}
        attributes["fits_header"] = others | stated({"BUNIT": given.common[UNITS]})
    return selected._replace(attributes=attributes)
