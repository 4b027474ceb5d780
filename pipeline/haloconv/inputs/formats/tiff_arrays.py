"""The stored values of a TIFF series, read strip by strip or tile by tile. The arguments are tifffile's objects."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.files.array import FileArray, RawArray
from haloconv.array_io.files.sharing import shared
from haloconv.base.amounts import format_shape
from haloconv.base.extras import require
from haloconv.base.regular_files import check_regular
from haloconv.inputs.formats import lerc
from haloconv_workers.core.errors import JobError, cause_of
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div

ALL_PAGES = "pages"
"""In place of a series' number: the stack of all pages, whatever each says of itself."""
_MOST_PADDING = 1 << 26
"""Values of a tile that lie outside its page. They are decoded too, and no plan counts them."""


def open_tiff(path: str, as_pages: bool = False, **options: Any) -> Any:
    """Metadata may name other files as parts of an image. By default they are not followed."""
    check_regular(path)
    ignored = {"is_shaped": False} if as_pages else {}
    return require("tifffile", "tiff", "A TIFF file").TiffFile(path, **{"_multifile": False, **ignored, **options})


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


def chunk_shape(page: Any, shape: Shape) -> Shape:
    """A strip or tile, on the axes of a series of such pages."""
    segment = _segment_shape(page)
    by_axis = {axis: min(segment[i], shape[axis]) for i, axis in _page_axes(page, shape).items()}
    if math.prod(segment) - math.prod(by_axis.values()) > _MOST_PADDING:
        raise JobError(
            f"{page.parent.filehandle.path} has tiles of {format_shape(segment[1:4])}, absurdly large for pages of "
            f"{format_shape(page.shape)}.",
            "Check what wrote it.",
        )
    return tuple(by_axis.get(axis, 1) for axis in range(len(shape)))


def _page_reader(array: FileArray, descriptor: int, keyframe: Any) -> Callable[[Any, Region], Array]:
    """The function takes a page that is stored as `keyframe` is, and a region of the array that lies in it."""
    pairs = _page_axes(keyframe, array.shape)
    segment = _segment_shape(keyframe)
    counts = list(map(ceil_div, keyframe.shaped, segment))
    decode = keyframe.decode
    file_bytes = os.fstat(descriptor).st_size

    def read_segment(page: Any, part: Region) -> Array:
        index = int(np.ravel_multi_index([start // n for start, n in zip(part.start, segment)], counts))
        if not (size := page.databytecounts[index]):
            return np.full(part.shape, array.fill, array.dtype)
        offset = page.dataoffsets[index]
        # The size is checked first, since pread allocates whatever it is asked for.
        if offset + size > file_bytes or len(content := os.pread(descriptor, size, offset)) < size:
            raise ValueError("the file is cut short")
        if lerc.is_lerc(keyframe):
            values = lerc.decode(content, keyframe, *segment[-2:])[None]
        else:
            values = decode(content, index, jpegtables=page.jpegtables)[0]
        return values[None][part.folded(segment).slices()]

    def read(page: Any, region: Region) -> Array:
        wanted = Region.of([region.spans[pairs[i]] if i in pairs else (0, 1) for i in range(5)])
        first, *others = wanted.split(segment)
        if not others:
            return read_segment(page, first).reshape(region.shape)
        values = np.empty(wanted.shape, array.dtype)
        for part in (first, *others):
            values[part.slices(wanted)] = read_segment(page, part)
        return values.reshape(region.shape)

    return read


@dataclass(frozen=True)
class TiffArray(FileArray):
    """A TIFF series whose chunks are its strips or tiles. Its member is its number and its level."""

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        number, level = self.member
        as_pages = number == ALL_PAGES
        file = files.enter_context(shared(("TIFF", self.name, as_pages), lambda: open_tiff(self.name, as_pages)))
        lock = threading.Lock()
        series = file.series[0 if number == ALL_PAGES else number].levels[level]
        read_page = _page_reader(self, file.filehandle.fileno(), series.keyframe)
        inner = _page_axes(series.keyframe, self.shape).values()
        outer = [axis for axis in range(len(self.shape)) if axis not in inner]

        def read(region: Region) -> Array:
            position = [0, *(region.start[axis] for axis in outer)]
            number = int(np.ravel_multi_index(position, [1, *(self.shape[axis] for axis in outer)]))
            with lock:
                page = series[number]
            if page is None:
                raise ValueError(f"page {number} is missing")
            return read_page(page, region)

        return read


@dataclass(frozen=True)
class TiffPageArray(FileArray):
    """One page. Its member is the position of its tags in the file."""

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        file = files.enter_context(open_tiff(self.name))
        file.filehandle.seek(self.member)
        page = require("tifffile", "tiff", "A TIFF file").TiffPage(file, 0)
        if (tuple(page.shape), page.dtype) != (self.shape, self.dtype):
            raise ValueError(f"it has a page of {format_shape(page.shape)} {page.dtype}, unlike the rest of its image")
        read_page = _page_reader(self, file.filehandle.fileno(), page)
        return lambda region: read_page(page, region)


def encoding_of(page: Any) -> str:
    return f"TIFF, {getattr(page.compression, 'name', 'none').lower()}"


def check_readable(array: FileArray) -> None:
    """Raises JobError."""
    try:
        with contextlib.ExitStack() as files:
            array.opened(files)(Region.whole(array.chunks))
    except (ValueError, KeyError, ImportError, NotImplementedError) as error:
        raise _unreadable(array.name, cause_of(error)) from error


def _unreadable(path: str, cause: str) -> JobError:
    return JobError(f"{path} can't be read: {cause}", "Install the tiff extra, or save the image again.")


def series_array(path: str, file: Any, series: Any, member: list[Any], fill: float) -> FileArray:
    """Raises JobError."""
    shape = tuple(series.shape)
    page = series.keyframe
    if series.dataoffset is not None:
        return RawArray.at(path, member, "TIFF", shape, series.dtype.newbyteorder(file.byteorder), series.dataoffset)
    if any(series[i] is None for i in {0, len(series) - 1}) or len(series) * page.size != math.prod(shape):
        raise _unreadable(path, "some of its pages are missing, or lie in other files.")
    try:
        chunks = chunk_shape(page, shape)
    except ValueError as error:
        raise _unreadable(path, cause_of(error)) from error
    array = TiffArray(path, shape, series.dtype.newbyteorder("="), chunks, fill, member, encoding_of(page))
    check_readable(array)
    return array
