"""TIFF files: plain, ImageJ, OME and BigTIFF."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np

from haloconv.array_io.file_array import FileArray, RawArray
from haloconv.base.axes import Axes, Axis
from haloconv.base.extras import require
from haloconv.base.units import Quantity, format_shape, lookup_unit
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.steps.unpack import Unpack, storable


def _open(path: str) -> Any:
    """Metadata may name other files as parts of an image. They are not followed."""
    return require("tifffile", "tiff", "A TIFF file").TiffFile(path, _multifile=False)


def _segment_shape(page: Any) -> Shape:
    """A strip or tile within a page's five dimensions: separate samples, depth, length, width, samples."""
    _, _, length, width, samples = page.shaped
    if page.is_tiled:
        return 1, page.tiledepth, page.tilelength, page.tilewidth, samples
    return 1, 1, min(page.rowsperstrip or length, length), width, samples


def _page_axes(page: Any, shape: Shape) -> dict[int, int]:
    """For each of a page's dimensions that is longer than 1, the series' axis."""
    long = [axis for axis, n in enumerate(shape) if n > 1]
    own = [i for i, n in enumerate(page.shaped) if n > 1]
    pairs = dict(zip(reversed(own), reversed(long)))
    if len(pairs) < len(own) or any(page.shaped[i] != shape[axis] for i, axis in pairs.items()):
        raise ValueError(f"its pages of {format_shape(page.shape)} don't tile its shape {format_shape(shape)}")
    return pairs


@dataclass(frozen=True)
class TiffArray(FileArray):
    """A TIFF series whose chunks are its strips or tiles."""

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        file = files.enter_context(_open(self.name))
        lock = threading.Lock()
        series = file.series[self.member[0]].levels[self.member[1]]
        first = series.keyframe
        pairs = _page_axes(first, self.shape)
        segment = _segment_shape(first)
        decode = first.decode
        outer = [axis for axis in range(len(self.shape)) if axis not in pairs.values()]
        counts = [ceil_div(n, k) for n, k in zip(first.shaped, segment)]

        def read(region: Region) -> Array:
            number = int(
                np.ravel_multi_index([0, *(region.start[a] for a in outer)], [1, *(self.shape[a] for a in outer)])
            )
            index = int(
                np.ravel_multi_index(
                    [region.start[pairs[i]] // segment[i] if i in pairs else 0 for i in range(5)], counts
                )
            )
            with lock:
                if (page := series[number]) is None:
                    raise ValueError(f"page {number} is missing")
                offset = page.dataoffsets[index]
                size = page.databytecounts[index]
            if not size:
                return np.full(region.shape, self.fill, self.dtype)
            content = os.pread(file.filehandle.fileno(), size, offset)
            if len(content) < size:
                raise ValueError("the file is cut short")
            values = decode(content, index, jpegtables=page.jpegtables)[0]
            return values[tuple(slice(region.shape[pairs[i]] if i in pairs else 1) for i in range(1, 5))].reshape(
                region.shape
            )

        return read


def _array(path: str, file: Any, series: Any, member: list[int], fill: float) -> FileArray:
    shape = tuple(series.shape)
    page = series.keyframe
    if series.dataoffset is not None:
        return RawArray.at(path, member, "TIFF", shape, series.dtype.newbyteorder(file.byteorder), series.dataoffset)
    try:
        pairs = _page_axes(page, shape)
        segment = _segment_shape(page)
        by_axis = {axis: min(segment[i], shape[axis]) for i, axis in pairs.items()}
        chunks = tuple(by_axis.get(axis, 1) for axis in range(len(shape)))
        if any(series[i] is None for i in {0, len(series) - 1}) or len(series) * page.size != math.prod(shape):
            raise ValueError("some of its pages are missing, or lie in other files")
        array = TiffArray(
            path, shape, series.dtype.newbyteorder("="), chunks, fill, member, f"TIFF, {page.compression.name.lower()}"
        )
        with contextlib.ExitStack() as files:
            array.opened(files)(Region.whole(chunks))
    except (ValueError, KeyError, ImportError, NotImplementedError) as error:
        raise ValueError(f"{path} can't be read: {error}. Install the tiff extra, or save the image again.") from error
    return array


def _calibration(file: Any, number: int) -> tuple[dict[str, tuple[Any, Any]], tuple[str, ...]]:
    """Voxel sizes with their units by axis letter, and channel names."""
    if file.is_ome:
        with contextlib.suppress(ElementTree.ParseError, IndexError):
            pixels = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")[number]
            sizes = {a: (pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "um")) for a in "XYZ"}
            sizes["T"] = pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s")
            return sizes, tuple(channel.get("Name") or "" for channel in pixels.findall("{*}Channel"))
    if file.is_imagej:
        notes = file.imagej_metadata or {}
        tags = file.pages.first.tags
        unit = str(notes.get("unit")).replace("\\u00B5", "u")
        sizes = {
            "Z": (notes.get("spacing"), notes.get("zunit", unit)),
            "T": (notes.get("finterval"), notes.get("tunit", "s")),
        }
        for letter in "XY":
            if (ratio := tags.valueof(f"{letter}Resolution")) and ratio[0]:
                sizes[letter] = ratio[1] / ratio[0], notes.get("yunit", unit) if letter == "Y" else unit
        return sizes, ()
    return {}, ()


def _axes(file: Any, number: int, series: Any) -> Axes:
    letters = series.axes
    (sizes, labels) = _calibration(file, number)
    full = file.series[number].shape
    axes = []
    for i, (letter, n) in enumerate(zip(letters, series.shape)):
        # Pages that the file doesn't explain are planes.
        is_stack = letter in "IQ" and "Z" not in letters and letters[i + 1 :].lstrip("S").startswith("YX")
        name = "z" if is_stack else "c" if letter == "S" and "C" not in letters else letter.lower()
        axis = Axis.named(
            name if letters.count(letter) == 1 or is_stack else f"{name}{i}", ("channel" if letter in "SCE" else "")
        )
        size, unit = sizes.get("Z" if is_stack else letter, (None, None))
        if size and lookup_unit(str(unit)) and math.isfinite(float(size)):
            axis = axis._replace(spacing=Quantity(abs(float(size)) * max(1, round(full[i] / n)), unit))
        axes.append(axis._replace(labels=labels) if letter == "C" and len(labels) == n and all(labels) else axis)
    return tuple(axes)


def _open_dataset(spec: Input) -> Dataset:
    with _open(spec.path) as file:
        candidates = {str(i): f"{format_shape(s.shape)} {s.axes} {s.name}".strip() for i, s in enumerate(file.series)}
        number = int(choose(spec.path, "series", candidates, spec.series))
        levels = file.series[number].levels
        level = int(
            choose(spec.path, "level", {str(i): format_shape(s.shape) for i, s in enumerate(levels)}, spec.level or 0)
        )
        series = levels[level]
        text = file.pages.first.tags.valueof("GDAL_NODATA")
        promised = (file.imagej_metadata or {}).get("images", 0) if file.is_imagej else 0
        if promised * series.keyframe.size > file.series[number].size and series.kind != "imagej":
            raise ValueError(f"{spec.path} is cut short: it should hold {promised} planes. Copy it again.")
        nodata = None if text is None else storable(float(text), series.dtype)
        array = _array(spec.path, file, series, [number, level], nodata or 0)
        unpack = Unpack((nodata,) if nodata is not None and nodata == nodata else ())
        image = Image(array, _axes(file, number, series), unpack=unpack, levels=tuple(s.shape for s in levels))
    return Dataset("TIFF", (image,), spec.path, chosen_by=("series", "level"))


def _recognises(path: str, head: bytes) -> bool:
    return head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


TIFF = InputFormat("TIFF", _recognises, _open_dataset)
