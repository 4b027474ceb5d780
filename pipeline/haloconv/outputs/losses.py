"""Says what an output drops, by comparing the description of its result with the description that its format holds."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from haloconv.array_io.zarr.array import ZarrArray
from haloconv.inputs.conventions.packing import PACKING
from haloconv.inputs.model.description import Description, Selected
from haloconv.inputs.model.image import Image
from haloconv.outputs.image import OutputImage
from haloconv.outputs.provenance import PROVENANCE

_MOST_NAMES = 5
"""The most attributes, coordinates or extensions that a warning lists by name."""
_NOT_CONTENT = (*PACKING, PROVENANCE, "fits_header", "coordinates", "grid_mapping")
"""Attributes that say how a file is stored, or that only repeat or point to other parts of the description."""


class Fact(NamedTuple):
    """One thing that a description says."""

    part: str
    """The kind of metadata, in a user's words, such as "coordinates"."""
    member: str = ""
    """The name of the coordinate or the attribute, if the part has several."""


def has_map_in_attributes(image: Image) -> bool:
    """Tell if an image has its map in its own attributes, as a GeoZarr array has."""
    description = image.description
    return isinstance(image.array, ZarrArray) and bool(description.georeference) and not description.coordinates


def gdal_warnings(output: OutputImage) -> list[str]:
    """The warnings for a Zarr output that keeps its map."""
    if not output.selected.description.georeference or not output.layout.compression.checksum:
        return []
    return ["GDAL, and so QGIS, can't read Zarr chunks that carry a checksum. For them, set output.checksum: false."]


def holding(selected: Selected, *parts: str, extras: Collection[str] = ()) -> Selected:
    """A description with only these parts: fields of `Description`, "attributes", "voxel sizes" and "channel names"."""
    whole = selected.description
    fields = {name: getattr(whole, name) for name in {*parts} - {"attributes", "voxel sizes", "channel names"}}
    fields["extras"] = {name: value for name, value in whole.extras.items() if name in extras}
    axes = tuple(
        axis._replace(
            spacing=axis.spacing if "voxel sizes" in parts else None,
            labels=axis.labels if "channel names" in parts else (),
        )
        for axis in selected.axes
    )
    attributes = selected.attributes if "attributes" in parts else {}
    return selected._replace(axes=axes, attributes=attributes, description=Description(**fields))


def _attribute_facts(part: str, attributes: Iterable[Any]) -> list[Fact]:
    return [Fact(part, name) for name in map(str, attributes) if name not in _NOT_CONTENT and not name.startswith("_")]


def _field_facts(name: str, value: Any) -> list[Fact]:
    """The facts in one field of a description. A field that needs no better words is called by its own name."""
    match name:
        case "name" | "dimensions":
            return []
        case "coordinates":
            return [Fact(name, coordinate.name) for coordinate in value]
        case "georeference":
            stated = [key for key in value._fields if getattr(value, key) and not key.endswith("_axis")]
            return [Fact("map", key.replace("_", " ")) for key in stated]
        case "fits":
            return [Fact("FITS header")]
        case "own_header":
            return [Fact(f"{value.format} header")]
        case "file_attributes":
            return _attribute_facts("global attributes", value)
        case "extras":
            members = {part: content if isinstance(content, Mapping) else [""] for part, content in value.items()}
            return [Fact(part, str(member)) for part, names in members.items() for member in names]
    return [Fact(name.replace("_", " "))]


def _facts(selected: Selected) -> Iterator[Fact]:
    description = selected.description
    for field in dataclasses.fields(description):
        value = getattr(description, field.name)
        if value is not None and not (isinstance(value, Collection) and len(value) == 0):
            yield from _field_facts(field.name, value)
    if any(axis.spacing for axis in selected.axes):
        yield Fact("voxel sizes")
    if any(axis.labels for axis in selected.axes):
        yield Fact("channel names")
    yield from _attribute_facts("attributes", selected.attributes)


def _lost_facts(result: Selected, held: Selected) -> list[Fact]:
    """The facts that a result's description has, and that its output doesn't hold."""
    kept = set(_facts(held))
    description = result.description
    if description.georeference or description.coordinates or description.fits:
        # Voxel sizes and names follow from these, and are kept or lost with them.
        kept |= {Fact("voxel sizes"), Fact("channel names")}
    return [fact for fact in _facts(result) if fact not in kept]


def _in_words(facts: Iterable[Fact]) -> str:
    """A list of facts for a warning, such as "origin and extensions (ERR, DQ)"."""
    members: dict[str, list[str]] = {}
    for fact in facts:
        members.setdefault(fact.part, []).extend([fact.member] if fact.member else [])
    phrases = []
    for part, names in members.items():
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        phrases.append(f"{part} ({', '.join(names[:_MOST_NAMES])}{more})" if names else part)
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _either(choices: Iterable[str]) -> str:
    """The choices joined by "or". Those that differ only in their last word say the rest once."""
    by_start = itertools.groupby((choice.rpartition(" ") for choice in choices), key=lambda parts: parts[:2])
    return ", or ".join("".join(start) + " or ".join(last for *_, last in alike) for start, alike in by_start)


def loss_warnings(kind: str, result: Selected, held: Selected, others: Iterable[tuple[str, Selected]]) -> list[str]:
    """The warning about what an output of this kind drops, which suggests the formats that drop the least.

    `others` has, for each other format, the words that say how to choose it, and the description that it would hold.
    """
    lost = _lost_facts(result, held)
    if not lost:
        return []
    warning = f"The output ({kind}) drops the input's {_in_words(lost)}."
    losses = {choice: set(_lost_facts(result, other)) for choice, other in others}
    fewest = min(map(len, losses.values()), default=len(lost))
    if fewest >= len(lost):
        return [warning]
    first, *rest = (choice for choice, facts in losses.items() if len(facts) == fewest)
    alike = [first, *(choice for choice in rest if losses[choice] == losses[first])]
    saved = [fact for fact in lost if fact not in losses[first]]
    kept = f"the {_in_words(saved)}" if fewest else "that"
    return [f"{warning} To keep {kept}, {_either(alike)}."]
