"""The stored values of a TIFF series, read strip by strip or tile by tile. The arguments are tifffile's objects."""

from __future__ import annotations

import contextlib
import math
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.array import cells_in
from haloconv.array_io.files.array import FileArray, Filler, FillingArray, RawArray
from haloconv.array_io.files.segments import SegmentedArray, Segments, gathered
from haloconv.array_io.files.sharing import shared
from haloconv.base.amounts import format_shape
from haloconv.base.extras import require
from haloconv.base.regular_files import check_regular
from haloconv.inputs.formats import jpeg, lerc
from haloconv.inputs.formats.plain_strips import direct_decoder
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.errors import JobError, cause_of
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div

ALL_PAGES = "pages"
"""In place of a series' number: the stack of all pages, whatever each says of itself."""
_MOST_PADDING = 1 << 26
"""Values of a tile that lie outside its page. They are decoded too, and no plan counts them."""
_LOCATED_SEGMENTS = 1 << 19
"""A reader remembers where about this many strips or tiles lie."""
_PAGE_WEIGHT = 32
"""Beside its strips or tiles, a page takes as much memory as this many more would."""


def open_tiff(path: str, as_pages: bool = False, **options: Any) -> Any:
    """Metadata may name other files as parts of an image. By default they are not followed."""
    check_regular(path)
    ignored = {"is_shaped": False} if as_pages else {}
    return require("tifffile", "tiff", "A TIFF file").TiffFile(path, **{"_multifile": False, **ignored, **options})


def shared_tiff(path: str, as_pages: bool = False) -> AbstractContextManager[Any]:
    """As `open_tiff`, but within `sharing` a file is parsed only once."""
    return shared(("TIFF", path, as_pages), lambda: open_tiff(path, as_pages))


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


def _along_series(lengths: Shape, page: Any, shape: Shape) -> Shape:
    """Lengths along a page's five dimensions, on the axes of a series of such pages. The other axes get 1."""
    by_axis = {axis: min(lengths[i], shape[axis]) for i, axis in _page_axes(page, shape).items()}
    return tuple(by_axis.get(axis, 1) for axis in range(len(shape)))


def chunk_shape(page: Any, shape: Shape) -> Shape:
    """One or more strips or tiles of one page, on the axes of a series of such pages."""
    stored = _segment_shape(page)
    segment = _along_series(stored, page, shape)
    if math.prod(stored) - math.prod(segment) > _MOST_PADDING:
        raise JobError(
            f"{page.parent.filehandle.path} has tiles of {format_shape(stored[1:4])}, absurdly large for pages of "
            f"{format_shape(page.shape)}.",
            "Check what wrote it.",
        )
    return gathered(segment, _along_series(page.shaped, page, shape), page.dtype.itemsize)


def _segments(array: FileArray, page: Any) -> Segments:
    """The strips or tiles of a page, as if it were the first of the array."""
    keyframe = page.keyframe
    pairs = _page_axes(keyframe, array.shape)
    stored = _segment_shape(keyframe)
    segment = _along_series(stored, keyframe, array.shape)
    counts = tuple(map(ceil_div, _along_series(keyframe.shaped, keyframe, array.shape), segment))
    long_dimensions = tuple(slice(None) if i in pairs else 0 for i in range(len(stored)))
    on_axes = tuple(slice(None) if axis in pairs.values() else None for axis in range(len(segment)))
    decode_page, tables, is_lerc = keyframe.decode, page.jpegtables, lerc.is_lerc(keyframe)
    is_own_jpeg = jpeg.needs_own_decoder(keyframe)

    def decode(content: memoryview, number: int) -> Array:
        if is_lerc:
            values = lerc.decode(content, keyframe, *stored[-2:])[None]
        elif is_own_jpeg:
            values = jpeg.decode(content, tables, stored[-1])[None]
        else:
            values = decode_page(content, number, jpegtables=tables)[0]
        return values[None][(*long_dimensions, ...)][on_axes]

    return Segments(
        segment, counts, page.dataoffsets, page.databytecounts, decode, array.fill, direct_decoder(keyframe)
    )


def located_page(array: FileArray, page: Any) -> SegmentedArray:
    """An array that is all in one page, with that page's strips or tiles."""
    return SegmentedArray.of(array, _segments(array, page))


def is_further_overview(file: Any, number: int) -> bool:
    """True if a series is an overview of the one before it. tifffile misses those once a side is down to one pixel."""
    series = file.series[number]
    if not number or not series.keyframe.is_reduced or series.keyframe.is_mask:
        return False
    finer = file.series[number - 1].levels[-1]
    sides = finer.keyframe.imagelength, finer.keyframe.imagewidth
    halved = tuple(ceil_div(length, 2) if axis in "YX" else length for axis, length in zip(finer.axes, finer.shape))
    return 1 in sides and (series.axes, series.shape) == (finer.axes, halved)


def levels_of(file: Any, number: int) -> list[Any]:
    """A series, and the coarser levels of its pyramid."""
    levels = list(file.series[number].levels)
    while (number := number + 1) < len(file.series) and is_further_overview(file, number):
        levels += file.series[number].levels
    return levels


@dataclass(frozen=True)
class TiffArray(FillingArray):
    """A TIFF series. Its member is its number and its level."""

    def _series(self, files: contextlib.ExitStack) -> Any:
        number, level = self.member
        as_pages = number == ALL_PAGES
        file = files.enter_context(shared_tiff(self.name, as_pages))
        return levels_of(file, 0 if as_pages else number)[level]

    def opened_to_fill(self, files: contextlib.ExitStack) -> Filler:
        series = self._series(files)
        descriptor = series.parent.filehandle.fileno()
        page_shape = _along_series(series.keyframe.shaped, series.keyframe, self.shape)
        page_counts = tuple(map(ceil_div, self.shape, page_shape))
        lock = threading.Lock()
        pages: Cache[Segments] = Cache(_LOCATED_SEGMENTS, lambda segments: _PAGE_WEIGHT + len(segments.offsets))

        def locate(number: int) -> Segments:
            with lock:
                if (page := series[number]) is None:
                    raise ValueError(f"page {number} is missing")
                return _segments(self, page)

        def fill(region: Region, out: Array) -> None:
            number = int(np.ravel_multi_index(next(cells_in(region, page_shape)), page_counts))
            pages.get(number, lambda: locate(number)).fill(descriptor, region.folded(page_shape), out)

        return fill

    def located(self) -> FileArray:
        with contextlib.ExitStack() as files:
            series = self._series(files)
            is_one_page = series.keyframe.size == math.prod(self.shape)
            return located_page(self, series[0]) if is_one_page else self


@dataclass(frozen=True)
class TiffPageArray(FillingArray):
    """One page. Its member is the position of its tags in the file."""

    def located(self) -> FileArray:
        with open_tiff(self.name) as file:
            file.filehandle.seek(self.member)
            page = require("tifffile", "tiff", "A TIFF file").TiffPage(file, 0)
            if (tuple(page.shape), page.dtype) != (self.shape, self.dtype):
                found = f"{format_shape(page.shape)} {page.dtype}"
                raise ValueError(f"it has a page of {found}, unlike the rest of its image")
            return located_page(self, page)

    def opened_to_fill(self, files: contextlib.ExitStack) -> Filler:
        return self.located().opened_to_fill(files)


def encoding_of(page: Any) -> str:
    codec = getattr(page.compression, "name", "none").lower()
    return f"TIFF, {'uncompressed' if codec == 'none' else codec}"


def check_readable(array: FileArray) -> None:
    """Raises JobError."""
    try:
        with contextlib.ExitStack() as files:
            array.opened(files)(Region.whole((1,) * len(array.shape)))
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
