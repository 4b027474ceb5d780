"""BigDataViewer and BigStitcher data sets, in HDF5 or N5. The path is the XML file's, or the data's beside it.

The channels of one tile, angle and illumination are a series.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from haloconv.array_io.array import StoredArray
from haloconv.array_io.files.hdf5_file import open_hdf5
from haloconv.array_io.files.sharing import parsed_once
from haloconv.axes.axis import Axis
from haloconv.axes.units import Quantity
from haloconv.inputs.conventions.origins import VOXELS, level_shift, origin_entry
from haloconv.inputs.conventions.scales import CHANNEL_NAME, choose_level
from haloconv.inputs.conventions.spim_data import Setup, SpimData, read_spim_data
from haloconv.inputs.formats import hdf5, hdf5_volumes, n5
from haloconv.inputs.formats.hdf5_volumes import Volume
from haloconv.inputs.formats.protocol import InputFormat, StoreFormat
from haloconv.inputs.formats.xml_root import may_be_xml, root_name
from haloconv.inputs.model.description import Description
from haloconv.inputs.model.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv.stores.folder import Folder
from haloconv.stores.store import Store
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Shape

_CELLS = re.compile(r"/?t\d+/s(\d+)/\d+/cells/?")


class _Container(Protocol):
    def setups(self) -> list[Setup]:
        """What is stored, for want of an XML file."""

    def factors(self, setup: int) -> list[list[float]]:
        """For each level, how much coarser it is along x, y and z."""

    def stacked(self, counts: Shape, views: Sequence[tuple[int, int]], level: int) -> StoredArray:
        """Each view is a time and a setup."""


def _numbers(names: Iterable[str], prefix: str) -> tuple[int, ...]:
    return tuple(sorted(int(name[len(prefix) :]) for name in names if re.fullmatch(f"{prefix}[0-9]+", name)))


class _Hdf5:
    def __init__(self, file: Any) -> None:
        self._file = file

    def setups(self) -> list[Setup]:
        times = _numbers(self._file, "t")
        return [
            Setup(number, tuple(time for time in times if f"s{number:02}" in self._file[f"t{time:05}"]))
            for number in _numbers(self._file, "s")
        ]

    def factors(self, setup: int) -> list[list[float]]:
        found: list[list[float]] = hdf5_volumes.dataset_at(self._file, f"s{setup:02}/resolutions")[...].tolist()
        return found

    def volume(self, key: str, setup: int) -> Volume:
        """Java has no unsigned types, so int16 stands for uint16, unless the setup names its type."""
        stored = hdf5_volumes.dataset_at(self._file, key).dtype
        group = self._file.get(f"s{setup:02}")
        named = np.ravel(group.attrs.get("dataType", "uint16") if group else "uint16").astype(str)[0]
        meant = np.dtype(named.lower())
        is_same_bits = {stored.kind, meant.kind} <= {"i", "u"} and stored.itemsize == meant.itemsize
        return hdf5_volumes.volume(self._file, key, dtype=meant if is_same_bits else stored)

    def stacked(self, counts: Shape, views: Sequence[tuple[int, int]], level: int) -> StoredArray:
        volumes = [self.volume(f"t{time:05}/s{setup:02}/{level}/cells", setup) for time, setup in views]
        return hdf5_volumes.stacked(self._file.filename, counts, volumes)


class _N5:
    def __init__(self, store: Store) -> None:
        self._store = store

    def setups(self) -> list[Setup]:
        names = self._store.names
        return [Setup(number, _numbers(names(f"setup{number}"), "timepoint")) for number in _numbers(names(), "setup")]

    def factors(self, setup: int) -> list[list[float]]:
        return n5.attributes_of(self._store, f"setup{setup}").get("downsamplingFactors") or [[1, 1, 1]]

    def stacked(self, counts: Shape, views: Sequence[tuple[int, int]], level: int) -> StoredArray:
        folders = [f"setup{setup}/timepoint{time}/s{level}" for time, setup in views]
        return n5.stacked(self._store, self._store.name, counts, folders)


def _series(setups: Sequence[Setup]) -> list[list[Setup]]:
    """Setups that differ in their channel and in nothing else go together."""
    groups: dict[Setup, list[Setup]] = {}
    for setup in setups:
        groups.setdefault(setup._replace(number=0, channel=None, registrations=frozenset()), []).append(setup)
    series = []
    for group in groups.values():
        are_channels = len({setup.channel for setup in group} - {None}) == len(group)
        series += [group] if are_channels else [[setup] for setup in group]
    return series


def _in_words(series: Sequence[Setup]) -> str:
    return ", ".join(filter(None, [f"setup {' and '.join(str(setup.number) for setup in series)}", series[0].view]))


def _placement(channels: Sequence[Setup], factors: Sequence[float], outer_axes: int) -> dict[str, Any]:
    """The views' registration as a description's extras. One that only scales and moves them all is an origin."""
    registrations = sorted({matrix for setup in channels for matrix in setup.registrations})
    if not registrations:
        return {}
    matrix = np.reshape(registrations[0], (3, 4))
    scales = matrix.diagonal()
    sizes = np.array([size.value if size else 1.0 for size in reversed(channels[0].sizes)])
    # BigStitcher measures the world in the finest voxels, so the scales are only proportional to the sizes.
    is_scaling = scales[0] > 0 and np.allclose(matrix[:, :3], np.diag(sizes * scales[0] / sizes[0]), rtol=1e-4)
    if len(registrations) > 1 or not is_scaling:
        return {"registration": registrations}
    starts = [(move / scale + level_shift(n)) / n for move, scale, n in zip(matrix[:, 3], scales, factors)]
    return origin_entry([*[None] * outer_axes, *(Quantity(float(start), VOXELS) for start in reversed(starts))])


def _image(container: _Container, setups: Sequence[Setup], spec: Input) -> Image:
    series = parsed_once(("series", spec.path), lambda: _series(setups))
    candidates = parsed_once(("views", spec.path), lambda: {str(i): _in_words(one) for i, one in enumerate(series)})
    channels = series[int(choose(spec.path, "series", candidates, spec.series))]
    first = channels[0]
    outer = {
        Axis("t", "time"): len(first.times),
        Axis("c", "channel", labels=tuple(str(setup.channel) for setup in channels)): len(channels),
    }
    outer = {axis: count for axis, count in outer.items() if count > 1}
    counts = tuple(outer.values())
    factors = container.factors(first.number)
    views = [(time, setup.number) for time in first.times for setup in channels]
    shapes = [counts + container.stacked((), views[:1], level).shape for level in range(len(factors))]
    level = choose_level(spec.path, shapes, spec)
    space = (
        Axis(name, spacing=size and size._replace(value=size.value * factor))
        for name, size, factor in zip("zyx", first.sizes, reversed(factors[level]), strict=True)
    )
    extras = _placement(channels, factors[level], len(outer))
    # A channel without a name has its number.
    if len(channels) == 1 and first.channel and first.channel not in ("0", "1"):
        extras[CHANNEL_NAME] = first.channel
    array = container.stacked(counts, views, level)
    return Image(array, (*outer, *space), levels=tuple(shapes), description=Description(extras=extras))


def _open(data_path: str, setups: Sequence[Setup] | None, spec: Input) -> Dataset:
    notes = []
    with contextlib.ExitStack() as files:
        container: _Container
        if os.path.isdir(data_path):
            container = _N5(Folder(data_path))
        else:
            container = _Hdf5(files.enter_context(open_hdf5(data_path)))
        if setups is None:
            setups = parsed_once(("setups", data_path), lambda: [one for one in container.setups() if one.times])
            notes.append(f"No XML file lies beside {data_path}, so it has no voxel size. input.voxel_size gives one.")
        image = _image(container, setups, spec)
    notes = notes if spec.voxel_size is None else []
    return Dataset("BigDataViewer", (image,), spec.path, notes=tuple(notes), chosen_by=("series", "level"))


def _spim_data(path: str) -> SpimData:
    return parsed_once(("XML", path), lambda: read_spim_data(path))


def _open_xml(spec: Input) -> Dataset:
    described = _spim_data(spec.path)
    if described.loader not in ("bdv.hdf5", "bdv.n5"):
        raise JobError(
            f"{spec.path} uses the image loader {described.loader}, and only bdv.hdf5 and bdv.n5 are read.",
            "Give the path of the images themselves.",
        )
    data_path = hdf5_volumes.check_inside(described.path, os.path.dirname(spec.path), spec.path)
    if not os.path.exists(data_path):
        raise JobError(f"{spec.path} names {data_path}, which isn't there.", "Copy the whole data set.")
    return _open(data_path, described.setups, spec)


def _is_spim_data(path: str) -> bool:
    return root_name(path) == "SpimData"


def _open_data(spec: Input) -> Dataset:
    """The HDF5 file or the N5 container, with the XML file of the same name if that describes it."""
    xml = f"{os.path.splitext(spec.path)[0]}.xml"
    with contextlib.suppress(FileNotFoundError):
        if _is_spim_data(xml) and (described := _spim_data(xml)).path == spec.path:
            dataset = _open(spec.path, described.setups, spec)
            return dataclasses.replace(dataset, images=(dataclasses.replace(dataset.images[0], sidecars=(xml,)),))
    return _open(spec.path, None, spec)


def _open_file(spec: Input) -> Dataset:
    if _is_spim_data(spec.path):
        return _open_xml(spec)
    if spec.variable is None:
        return _open_data(spec)
    dataset = hdf5.HDF5.open(spec)
    if not (match := _CELLS.fullmatch(spec.variable)):
        return dataset
    with open_hdf5(spec.path) as opened:
        return hdf5_volumes.corrected(dataset, _Hdf5(opened).volume(spec.variable, int(match[1])))


def _has_setups(file: Any) -> bool:
    return any(f"s{number:02}/resolutions" in file for number in _numbers(file, "s")) and bool(_numbers(file, "t"))


def _recognises_file(path: str, head: bytes) -> bool:
    return hdf5_volumes.holds(path, head, _has_setups) or (may_be_xml(head) and _is_spim_data(path))


def _open_store(store: Store, spec: Input) -> Dataset:
    return _open_data(spec) if spec.variable is None else n5.N5.open(store, spec)


def _recognises_store(store: Store) -> bool:
    return isinstance(store, Folder) and any(setup.times for setup in _N5(store).setups())


BIGDATAVIEWER = InputFormat("BigDataViewer", _recognises_file, _open_file)
BIGDATAVIEWER_N5 = StoreFormat("BigDataViewer", _recognises_store, _open_store)
