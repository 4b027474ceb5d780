"""Imaris files. Their data sets are padded to whole chunks, and attributes give the true size."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import re
from typing import Any

import numpy as np

from haloconv.array_io.files.hdf5_file import open_hdf5
from haloconv.axes.axis import Axes, Axis
from haloconv.axes.units import Quantity
from haloconv.inputs.conventions.origins import origin_entry, position
from haloconv.inputs.conventions.scales import CHANNEL_NAME, choose_level, voxel_size
from haloconv.inputs.formats import hdf5, hdf5_volumes
from haloconv.inputs.formats.hdf5_volumes import Volume
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.model.description import Description
from haloconv.inputs.model.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv_workers.core.region import Shape

_DATA = re.compile(r"/?(DataSet\d*/ResolutionLevel \d+/TimePoint \d+/Channel \d+)/Data/?")
_UNNAMED = ("", "(name not specified)")


def _text(file: Any, group: str, name: str) -> str:
    """Imaris stores each attribute as an array of single characters. An absent one is empty."""
    items = np.ravel(file[group].attrs.get(name, ()) if group in file else ()).tolist()
    content = b"".join(item if isinstance(item, bytes) else str(item).encode() for item in items)
    try:
        return content.decode().strip("\0 ")
    except UnicodeDecodeError:
        return content.decode("latin-1").strip("\0 ")


def _count(file: Any, prefix: str) -> int:
    return next(number for number in itertools.count() if f"{prefix}{number}" not in file)


def _shape(file: Any, channel: str) -> Shape:
    """The size without the padding."""
    stored = hdf5_volumes.dataset_at(file, f"{channel}/Data").shape
    sizes = [_text(file, channel, f"ImageSize{letter}") for letter in "ZYX"]
    if not any(sizes) and "/ResolutionLevel 0/" in channel:
        info = channel.partition("/")[0].replace("DataSet", "DataSetInfo")
        sizes = [_text(file, f"{info}/Image", letter) for letter in "ZYX"]
    return tuple(int(float(size)) if size else length for size, length in zip(sizes, stored))


def _volume(file: Any, channel: str) -> Volume:
    return hdf5_volumes.volume(file, f"{channel}/Data", _shape(file, channel))


def _space(file: Any, info: str, shape: Shape) -> Axes:
    image = f"{info}/Image"
    unit = _text(file, image, "Unit") or "um"
    axes = []
    for name, number, length in zip("zyx", (2, 1, 0), shape):
        size = None
        with contextlib.suppress(ValueError):
            size = (
                float(_text(file, image, f"ExtMax{number}")) - float(_text(file, image, f"ExtMin{number}"))
            ) / length
        axes.append(Axis(name, spacing=voxel_size(size, unit)))
    return tuple(axes)


def _origin(file: Any, info: str, space: Axes) -> list[Quantity | None]:
    """The centre of the first voxel, with z first. Imaris states the outer face of that voxel."""
    origin = []
    for number, axis in zip((2, 1, 0), space):
        size = axis.spacing
        face = size and position(_text(file, f"{info}/Image", f"ExtMin{number}"), size.unit)
        origin.append(Quantity(face.value + size.value / 2, size.unit) if size and face else None)
    return origin


def _time_step(file: Any, info: str, count: int) -> Quantity | None:
    """The interval between the time points, if it is even to within 1%."""
    try:
        texts = (_text(file, f"{info}/TimeInfo", f"TimePoint{i + 1}") for i in range(count))
        times = list(map(datetime.datetime.fromisoformat, texts))
    except ValueError:
        return None
    steps = [(later - earlier).total_seconds() for earlier, later in itertools.pairwise(times)]
    return voxel_size(np.mean(steps), "s") if steps and np.allclose(steps, np.mean(steps), rtol=0.01) else None


def _image(file: Any, spec: Input, number: str) -> Image:
    """`number` follows "DataSet" in the name of the image's group."""
    levels = f"DataSet{number}/ResolutionLevel "
    info = f"DataSetInfo{number}"
    times = _count(file, f"{levels}0/TimePoint ")
    channels = _count(file, f"{levels}0/TimePoint 0/Channel ")
    labels = tuple(_text(file, f"{info}/Channel {c}", "Name") for c in range(channels))
    outer = {
        Axis("t", "time", _time_step(file, info, times)): times,
        Axis("c", "channel", labels=labels if all(labels) and len(set(labels)) == channels else ()): channels,
    }
    outer = {axis: count for axis, count in outer.items() if count > 1}
    counts = tuple(outer.values())
    shapes = [counts + _shape(file, f"{levels}{i}/TimePoint 0/Channel 0") for i in range(_count(file, levels))]
    level = choose_level(spec.path, shapes, spec)
    volumes = [
        _volume(file, f"{levels}{level}/TimePoint {t}/Channel {c}") for t in range(times) for c in range(channels)
    ]
    array = hdf5_volumes.stacked(spec.path, counts, volumes)
    space = _space(file, info, volumes[0].shape)
    extras = origin_entry([*[None] * len(outer), *_origin(file, info, space)])
    if channels == 1 and labels[0] not in _UNNAMED:
        extras[CHANNEL_NAME] = labels[0]
    return Image(array, (*outer, *space), levels=tuple(shapes), description=Description(extras=extras))


def _open_dataset(spec: Input) -> Dataset:
    with open_hdf5(spec.path) as file:
        if spec.variable is not None:
            dataset = hdf5.HDF5.open(spec)
            match = _DATA.fullmatch(spec.variable)
            return hdf5_volumes.corrected(dataset, _volume(file, match[1])) if match else dataset
        others = itertools.takewhile(lambda number: f"DataSet{number}" in file, map(str, itertools.count(1)))
        candidates = {number or "0": f"DataSet{number}" for number in ("", *others)}
        chosen = choose(spec.path, "series", candidates, spec.series)
        image = _image(file, spec, "" if chosen == "0" else chosen)
    return Dataset("Imaris", (image,), spec.path, chosen_by=("series", "level"))


def _recognises(path: str, head: bytes) -> bool:
    return hdf5_volumes.holds(path, head, lambda file: "DataSet/ResolutionLevel 0" in file)


IMARIS = InputFormat("Imaris", _recognises, _open_dataset)
