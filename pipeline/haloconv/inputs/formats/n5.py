"""N5: a data set, a pyramid `s0`, `s1`, ..., or N5 Viewer's channels `c0`, `c1`, ... of those."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from haloconv.array_io.files.chunk_files import N5Array, open_decoder
from haloconv.axes.axis import Axes, Axis
from haloconv.axes.units import Quantity
from haloconv.base.amounts import format_shape
from haloconv.inputs.conventions.origins import VOXELS, level_shift, origin_entry, position
from haloconv.inputs.conventions.scales import choose_level, voxel_size
from haloconv.inputs.formats.protocol import StoreFormat
from haloconv.inputs.model.description import Description
from haloconv.inputs.model.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv.stores.opening import store_of
from haloconv.stores.store import Store, join
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Shape

Attributes = dict[str, Any]

_SEARCH_DEPTH = 4
_MOST_CANDIDATES = 2000
_CODEC_SETTINGS = ("type", "level", "useZlib", "blockSize", "preset", "cname", "clevel", "shuffle", "blocksize")
"""The settings that tensorstore accepts. Java adds others that matter only in writing, such as `nthreads`."""
_BLOSC_DEFAULTS = {"cname": "lz4", "clevel": 5, "shuffle": 0}
_AUTOMATIC_SHUFFLE = -1


def attributes_of(store: Store, key: str) -> Attributes:
    found = store.read_json(join(key, "attributes.json"))
    return found if isinstance(found, dict) else {}


def _compression(attributes: Attributes) -> Attributes:
    """A data set's compression, in the terms that tensorstore accepts."""
    # The first version of N5 named the compression, and had no settings for it.
    stated = attributes.get("compression") or {"type": attributes.get("compressionType", "raw")}
    settings = {key: value for key, value in stated.items() if key in _CODEC_SETTINGS}
    if settings.get("type") != "blosc":
        return settings
    # Each Blosc chunk says itself how it was compressed and shuffled.
    if settings.get("shuffle") == _AUTOMATIC_SHUFFLE:
        del settings["shuffle"]
    return settings | {key: value for key, value in _BLOSC_DEFAULTS.items() if key not in settings}


def _layout(store: Store, key: str) -> Attributes:
    attributes = attributes_of(store, key)
    if not {"dimensions", "blockSize", "dataType"} <= attributes.keys():
        raise JobError(f"{store.label(key)} is not an N5 data set, or is missing.", "Copy the whole container.")
    layout = {name: attributes[name] for name in ("dimensions", "blockSize", "dataType")}
    return layout | {"compression": _compression(attributes)}


def stacked(store: Store, name: str, counts: Shape, folders: Sequence[str]) -> N5Array:
    """These data sets, in C order along new first axes of these lengths."""
    layout = _layout(store, folders[0])
    for folder in folders[1:]:
        if _layout(store, folder) != layout:
            raise JobError(
                f"{store.label(folder)} differs from {folders[0]} in its size, blocks, type or compression.",
                "Give the path of one of them.",
            )
    spec = {"driver": "n5", "metadata": layout}
    try:
        open_decoder(spec, {})
    except ValueError as error:
        cause = str(error).partition(" [")[0]
        raise JobError(
            f"{store.label(folders[0])} can't be read ({cause}).", "Save it as numbers, with gzip, zstd or Blosc."
        ) from None
    shape = counts + tuple(reversed(layout["dimensions"]))
    chunks = (1,) * len(counts) + tuple(reversed(layout["blockSize"]))
    return N5Array(name, shape, np.dtype(layout["dataType"]), chunks, 0, store, spec, tuple(folders))


def _levels(store: Store, key: str) -> list[str]:
    if "dimensions" in attributes_of(store, key):
        return [key]
    keys = (join(key, f"s{i}") for i in itertools.count())
    return list(itertools.takewhile(lambda key: "dimensions" in attributes_of(store, key), keys))


def _channels(store: Store, key: str) -> list[str]:
    """The data set or pyramid of each channel. There are none if the key is no image."""
    if _levels(store, key):
        return [key]
    keys = (join(key, f"c{i}") for i in itertools.count())
    return list(itertools.takewhile(lambda key: bool(_levels(store, key)), keys))


def _candidates(store: Store, key: str, depth: int) -> Iterator[tuple[str, str]]:
    for name in store.names(key):
        if channels := _channels(store, member := join(key, name)):
            layout = _layout(store, _levels(store, channels[0])[0])
            yield member, f"{format_shape(reversed(layout['dimensions']))} {layout['dataType']}"
        elif depth:
            yield from _candidates(store, member, depth - 1)


def _level_in_name(path: str) -> int | None:
    match = re.search(r"/s([0-9]+)$", path)
    return int(match[1]) if match else None


def _inherited(store: Store, key: str, spec: Input) -> Attributes:
    """The attributes of the groups above a data set, the nearest counting most."""
    above = []
    # A path may lead straight to a level. Its parent may be closed to us.
    folder = spec.path.rpartition("/")[0]
    with contextlib.suppress(JobError, OSError):
        if not key and _level_in_name(spec.path) is not None and not folder.endswith(":/"):
            above.append(attributes_of(store_of(spec, folder), ""))
    parts = key.split("/") if key else []
    above += [attributes_of(store, join(*parts[:count])) for count in range(len(parts))]
    return {name: value for attributes in above for name, value in attributes.items()}


def _calibration(attributes: Attributes, ndim: int) -> tuple[Sequence[Any], Sequence[Any]]:
    """Sizes and units with x first, as N5 Viewer, Neuroglancer or ImageJ states them."""
    resolution = attributes.get("pixelResolution")
    if isinstance(resolution, dict):
        return resolution["dimensions"], [resolution.get("unit")] * ndim
    if "resolution" in attributes and "units" in attributes:
        return attributes["resolution"], attributes["units"]
    sizes = {"x": "pixelWidth", "y": "pixelHeight", "z": "pixelDepth", "t": "frameInterval"}
    names = _names(attributes, ndim)
    return [attributes.get(sizes.get(name, "")) for name in names], [attributes.get(f"{name}Unit") for name in names]


def _names(attributes: Attributes, ndim: int) -> list[str]:
    """With x first."""
    if len(attributes.get("axes") or ()) == ndim and all(attributes["axes"]):
        return list(map(str, attributes["axes"]))
    counts = {"c": "numChannels", "z": "numSlices", "t": "numFrames"}
    imagej = ["x", "y", *(name for name, key in counts.items() if attributes.get(key, 1) > 1)]
    return imagej if len(imagej) == ndim else [*"xyz", *(f"axis{i}" for i in range(3, ndim))][:ndim]


def _origin(attributes: Attributes, names: Sequence[str], units: Sequence[Any]) -> list[Quantity | None]:
    """The full level's first centre with x first, as Paintera's `offset` or ImageJ's origin in pixels states it."""
    if isinstance(offsets := attributes.get("offset"), list) and len(offsets) == len(names):
        return list(map(position, offsets, [*units, *[None] * len(names)]))
    zeros = [position(attributes.get(f"{name}Origin"), VOXELS) for name in names]
    return [zero and Quantity(-zero.value, VOXELS) for zero in zeros]


def _at_level(origin: Quantity | None, spacing: Quantity | None, factor: float) -> Quantity | None:
    """The first centre of a level that is `factor` times as coarse as the one whose first centre is at `origin`."""
    if origin is None or origin.unit == VOXELS:
        return Quantity(((origin.value if origin else 0) + level_shift(factor)) / factor, VOXELS)
    return spacing and Quantity(origin.value + level_shift(factor) * spacing.value / factor, origin.unit)


def _geometry(own: Attributes, inherited: Attributes, level: int) -> tuple[Axes, list[Quantity | None]]:
    """A data set's axes, and its first voxel's centre along each."""
    ndim = len(own["dimensions"])
    attributes = inherited | own
    if isinstance(cosem := own.get("transform"), dict) and "scale" in cosem:
        # COSEM's form is for this level, and has z first unless it says otherwise.
        order = 1 if cosem.get("ordering", cosem.get("order")) == "F" else -1
        names, sizes, units = (cosem[key][::order] for key in ("axes", "scale", "units"))
        factors = [1] * ndim
        origin = list(map(position, cosem.get("translate", [0] * ndim)[::order], units))
    else:
        names = _names(attributes, ndim)
        sizes, units = _calibration(attributes, ndim)
        is_own = any(map(voxel_size, *_calibration(own, ndim)))
        by_level = inherited.get("downsamplingFactors") or inherited.get("scales") or ()
        # A coarse level with no factors has no known size.
        factors = by_level[level] if level < len(by_level) else []
        factors = own.get("downsamplingFactors") or ([1] * ndim if is_own or not level else factors)
        origin = _origin(attributes, names, units)
    spacings = dict(enumerate(map(voxel_size, sizes, units, factors)))
    labels = attributes.get("coordinateArrays") or {}
    axes = (
        Axis.named(name, "channel" if name.startswith("axis") or name.endswith(("^", "'")) else None)._replace(
            spacing=spacings.get(i), labels=tuple(map(str, labels.get(name, ())))
        )
        for i, name in enumerate(names)
    )
    starts = dict(enumerate(map(_at_level, origin, map(spacings.get, range(ndim)), factors)))
    return tuple(axes)[::-1], [starts.get(i) for i in reversed(range(ndim))]


def _image_key(store: Store, spec: Input) -> str:
    key = store.inside(spec.variable.strip("/"), "variable") if spec.variable else ""
    if _channels(store, key):
        return key
    candidates = dict(itertools.islice(_candidates(store, "", _SEARCH_DEPTH), _MOST_CANDIDATES))
    return choose(store.name, "variable", candidates, spec.variable)


def _open_dataset(store: Store, spec: Input) -> Dataset:
    key = _image_key(store, spec)
    pyramids = [_levels(store, channel) for channel in _channels(store, key)]
    counts = (len(pyramids),) if len(pyramids) > 1 else ()
    shapes = [counts + tuple(reversed(_layout(store, keys[0])["dimensions"])) for keys in zip(*pyramids)]
    level = choose_level(store.label(key), shapes, spec)
    array = stacked(store, store.label(key), counts, [levels[level] for levels in pyramids])

    first = array.folders[0]
    number = _level_in_name(store.label(first)) or 0
    try:
        axes, origin = _geometry(attributes_of(store, first), _inherited(store, first, spec), number)
        axes = (Axis.named("c"),) * len(counts) + axes
        if len(axes) != len(array.shape):
            raise ValueError(f"{len(axes)} axes for {len(array.shape)} dimensions")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise JobError(
            f"{store.label(first)} has attributes that can't be read ({error!r}).", "Correct them."
        ) from None
    notes = []
    if spec.axes is None and any(axis.name == "axis3" for axis in axes):
        notes.append(f"{array.name} doesn't name its axes. The last three are taken as z, y and x: see input.axes.")
    description = Description(extras=origin_entry([*[None] * len(counts), *origin]))
    image = Image(array, axes, levels=tuple(shapes), description=description)
    return Dataset("N5", (image,), store.name, notes=tuple(notes), chosen_by=("variable", "level"))


def _recognises(store: Store) -> bool:
    """A group needs no attributes of its own."""
    keys = ("attributes.json", "s0/attributes.json", "c0/s0/attributes.json")
    # A server that denies absent keys also denies these for a volume of another format.
    with contextlib.suppress(PermissionError):
        if any(store.size(key) is not None for key in keys):
            return True
    return store.name.endswith(".n5") and bool(store.names())


N5 = StoreFormat("N5", _recognises, _open_dataset)
