"""BigDataViewer's XML file, which describes the views of a data set. Raises JobError."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from haloconv.axes.units import Quantity
from haloconv.base import limits
from haloconv.inputs.conventions.scales import voxel_size
from haloconv_workers.core.errors import JobError

Affine = tuple[float, ...]
"""A transform from voxels to the world: the rows of a 3x4 matrix, with x first."""


class Setup(NamedTuple):
    """One channel of one tile, angle and illumination."""

    number: int
    times: tuple[int, ...]
    sizes: tuple[Quantity | None, ...] = (None, None, None)
    """The voxel size, with z first."""
    channel: str | None = None
    view: str = ""
    """Its size and its other attributes, in words."""
    registrations: frozenset[Affine] = frozenset()
    """The different transforms that its time points have."""


class SpimData(NamedTuple):
    loader: str
    """Such as "bdv.hdf5"."""
    path: str
    """Of the HDF5 file or the N5 container."""
    setups: tuple[Setup, ...]


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _times(element: ElementTree.Element) -> list[int]:
    """They are a range, a list, or a pattern such as "0-10:2, 15"."""
    if element.get("type") == "range":
        pattern = f"{_text(element, 'first')}-{_text(element, 'last')}"
    else:
        pattern = _text(element, "integerpattern") or ",".join(item.text or "" for item in element.iter("id"))
    spans = re.findall(r"(\d+)(?:\s*-\s*(\d+))?(?:\s*:\s*(\d+))?", pattern)
    ranges = [range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in spans]
    if sum(map(len, ranges)) > limits.PLANES:
        raise ValueError(f"it has over {limits.PLANES:,} time points")
    return sorted(set().union(*ranges))


def _registrations(root: ElementTree.Element) -> dict[int, set[Affine]]:
    """The transforms of each setup. A view lists several, of which the last is applied first."""
    found: dict[int, set[Affine]] = {}
    for view in root.iter("ViewRegistration"):
        whole = np.eye(4)
        for affine in view.iter("affine"):
            whole = whole @ np.array([*(affine.text or "").split(), 0, 0, 0, 1], float).reshape(4, 4)
        found.setdefault(int(view.attrib["setup"]), set()).add(tuple(whole[:3].ravel().tolist()))
    return found


def _setups(sequence: ElementTree.Element, registrations: dict[int, set[Affine]]) -> tuple[Setup, ...]:
    (timepoints,) = sequence.findall("Timepoints")
    times = _times(timepoints)
    missing = {(int(view.attrib["setup"]), int(view.attrib["timepoint"])) for view in sequence.iter("MissingView")}
    names = {_text(channel, "id"): _text(channel, "name") for channel in sequence.iter("Channel")}
    setups = []
    for element in sequence.iter("ViewSetup"):
        number = int(_text(element, "id"))
        attributes = {item.tag: (item.text or "").strip() for item in element.findall("attributes/*")}
        channel = attributes.pop("channel", None)
        sizes = reversed(_text(element, "voxelSize/size").split() or [""] * 3)
        shape = "x".join(reversed(_text(element, "size").split()))
        setup = Setup(
            number,
            tuple(time for time in times if (number, time) not in missing),
            tuple(voxel_size(size, _text(element, "voxelSize/unit")) for size in sizes),
            channel and (names.get(channel) or channel),
            ", ".join(filter(None, [shape, *(f"{name} {value}" for name, value in attributes.items())])),
            frozenset(registrations.get(number, ())),
        )
        setups += [setup] if setup.times else []
    return tuple(setups)


@functools.lru_cache(maxsize=1)
def _parsed(path: str, content: bytes) -> SpimData:
    """A job may open each of a thousand tiles."""
    try:
        root = ElementTree.fromstring(content)
        (sequence,) = root.findall("SequenceDescription")
        (loader,) = sequence.findall("ImageLoader")
        data_path = _text(loader, "hdf5") or _text(loader, "n5") or _text(loader, "zarr")
        data_path = os.path.join(os.path.dirname(path), _text(root, "BasePath"), data_path)
        setups = _setups(sequence, _registrations(root))
        return SpimData(loader.attrib["format"], os.path.normpath(data_path.replace("\\", "/")), setups)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise JobError(f"{path} is not valid BigDataViewer XML ({error}).", "Restore it.") from None


def read_spim_data(path: str) -> SpimData:
    with open(path, "rb") as file:
        return _parsed(path, file.read())
