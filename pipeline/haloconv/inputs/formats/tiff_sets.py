"""An image that lies in several TIFF files: multi-file OME-TIFF, and Micro-Manager's stacks. Raises JobError."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from typing import Any
from xml.etree import ElementTree

from haloconv.array_io.files.stack import FileStack
from haloconv.base import limits
from haloconv.inputs.formats.tiff_arrays import TiffPageArray, check_readable, chunk_shape, encoding_of, open_tiff
from haloconv.inputs.formats.xml_root import root_name
from haloconv_workers.core.errors import JobError


def is_companion(path: str) -> bool:
    """Whether a file is OME-XML on its own, as `name.companion.ome` is."""
    return root_name(path) == "OME"


def _beside(path: str, name: str) -> str:
    """Metadata may name other files, but only within its own folder."""
    if os.path.isabs(name) or os.pardir in os.path.normpath(name).split(os.sep):
        raise JobError(f"{path} names {name}, which lies outside its folder.", "Move it there, and correct the name.")
    return os.path.normpath(os.path.join(os.path.dirname(path), name))


def _parsed(text: str | None) -> Any:
    with contextlib.suppress(ElementTree.ParseError):
        return ElementTree.fromstring(text or "")
    return ElementTree.Element("OME")


def _xml_in(path: str) -> str | None:
    if is_companion(path):
        with open(path, "rb") as file:
            return file.read().decode("utf-8-sig", "replace")
    with open_tiff(path) as tiff:
        text: str | None = tiff.ome_metadata
    return text


def first_file(companion: str) -> str:
    """The first TIFF file that OME-XML names."""
    names = [uuid.get("FileName") for uuid in _parsed(_xml_in(companion)).iterfind(".//{*}TiffData/{*}UUID")]
    if not names or not names[0]:
        raise JobError(f"{companion} is OME-XML that names no TIFF file.", "Save the image as OME-TIFF.")
    return _beside(companion, names[0])


def _count(element: Any, attribute: str) -> int:
    text = element.get(attribute, "").strip().lstrip("+-")
    return int(text) if text.isdecimal() else 1


def _check_plane_counts(path: str, root: Any, page_values: int) -> None:
    """Refuse OME-XML that claims absurdly many planes. tifffile makes a list with an entry for each."""
    images = root.findall(".//{*}Pixels")
    in_images = sum(math.prod(_count(image, f"Size{axis}") for axis in "ZCT") for image in images)
    runs = root.iterfind(".//{*}TiffData")
    in_runs = sum(max(_count(run, "PlaneCount"), _count(run, "NumPlanes")) for run in runs)
    # tifffile also divides an image's values among pages, whatever size the XML gives a plane.
    in_pages = math.prod(_count(images[0], f"Size{axis}") for axis in "XYZCT") // max(1, page_values) if images else 0
    if max(in_images, in_runs, in_pages) > limits.OME_PLANES:
        raise JobError(
            f"{path} has OME-XML that claims more than {limits.OME_PLANES:,} planes.",
            "Correct the sizes of its Pixels, and their PlaneCount.",
        )


class OmeFiles:
    """The OME-XML that describes a TIFF file, and the other files that it names."""

    def __init__(self, path: str, file: Any, companion: str | None) -> None:
        self._path = path
        self.text = _xml_in(companion) if companion else file.ome_metadata
        self._root = _parsed(self.text)
        self._own_id = None if companion else self._root.get("UUID")
        self.absent_companion = None
        if (pointer := self._root.find("{*}BinaryOnly")) is not None:
            companion = _beside(path, pointer.get("MetadataFile", ""))
            if os.path.isfile(companion):
                self.text = _xml_in(companion)
                self._root = _parsed(self.text)
            else:
                self.absent_companion = companion
        _check_plane_counts(path, self._root, file.pages.first.size)
        self.has_companion = companion is not None and self.absent_companion is None

    def _files_of(self, element: Any) -> list[str]:
        named = {uuid.get("FileName"): uuid.text for uuid in element.iterfind(".//{*}TiffData/{*}UUID")}
        return [
            self._path if not name or (uuid and uuid == self._own_id) else _beside(self._path, name)
            for name, uuid in named.items()
        ]

    @functools.cached_property
    def others(self) -> list[str]:
        own = os.path.normpath(self._path).lower()
        return [path for path in self._files_of(self._root) if os.path.normpath(path).lower() != own]

    @functools.cached_property
    def missing(self) -> list[str]:
        return [path for path in self.others if not os.path.isfile(path)]

    @property
    def is_alone(self) -> bool:
        """Whether part of this file's own image lies in other files, and none of those is there."""
        is_self_contained = any(self._files_of(image) == [self._path] for image in self._root.iterfind("{*}Image"))
        return bool(self.others) and self.missing == self.others and not is_self_contained

    @functools.cached_property
    def _present_pixels(self) -> list[Any]:
        return [
            pixels
            for pixels in self._root.iterfind(".//{*}Pixels")
            if not self.missing or any(map(os.path.isfile, self._files_of(pixels) or [self._path]))
        ]

    def pixels(self, number: int) -> Any:
        """A series' Pixels element, or None. tifffile counts only the images of which it finds a file."""
        return self._present_pixels[number] if number < len(self._present_pixels) else None


def _as_named(page: Any, path: str) -> str:
    """A page's file. tifffile resolves links, and this keeps the spelling of `path` where it can."""
    real: str = page.parent.filehandle.path
    named = os.path.join(os.path.dirname(path), os.path.relpath(real, os.path.dirname(os.path.realpath(path))))
    return os.path.normpath(named) if os.path.isfile(named) and os.path.samefile(named, real) else real


def lies_in(series: Any, file: Any) -> bool:
    """Whether any page of a series is in this file."""
    return any(page is not None and page.parent.filehandle.path == file.filehandle.path for page in series)


def stacked_pages(path: str, series: Any, missing: list[str]) -> FileStack:
    pages = list(series)
    if absent := sum(page is None or not page.offset for page in pages):
        lack = f"{path} lacks {absent:,} of its {len(pages):,} planes"
        if missing:
            raise JobError(f"{lack}: {missing[0]} is missing.", "Put it there.")
        raise JobError(f"{lack}: a file is missing or cut short.", "Copy them again.")
    keyframe = series.keyframe
    shape = tuple(keyframe.shape)
    dtype = series.dtype.newbyteorder("=")
    chunks = chunk_shape(keyframe, shape)
    samples = {page.parent: page for page in pages}
    paths = {parent: _as_named(page, path) for parent, page in samples.items()}
    locations = [(paths[page.parent], page.offset) for page in pages]
    first = TiffPageArray(locations[0][0], shape, dtype, chunks, 0, locations[0][1], encoding_of(keyframe))
    check_readable(first)
    return FileStack.of(path, tuple(series.shape[: -len(shape)]), first, locations)
