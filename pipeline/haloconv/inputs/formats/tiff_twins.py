"""Opens the many TIFF files of a stack or a mosaic.

Working out what a file means takes several times as long as reading its tags, and most files of a set are *twins*:
their tags differ only in where their strips lie, and perhaps in where they lie on a map. The first of such files is
opened in full, and says what the others mean.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Hashable
from typing import Any, NamedTuple

from haloconv.array_io.files.array import FileArray, RawArray
from haloconv.array_io.files.sharing import sharing
from haloconv.inputs.formats import geotiff, tiff
from haloconv.inputs.formats.tiff_arrays import TiffArray, check_readable, located_page, shared_tiff
from haloconv.inputs.model.image import Image
from haloconv.settings.input import Input

_CHOICES = ("series", "level", "nodata", "palette")
"""The keys of a job's input that say how a TIFF file is read."""
_SEGMENT_TAGS = (273, 279, 324, 325)
"""The numbers of the tags with the offsets and the sizes of strips and tiles."""
_PIXEL_SCALE = 33550
_TIE_POINT = 33922
_TRANSFORMATION = 34264
"""The numbers of the tags that place a GeoTIFF."""
_MOST_PAGES = 16
"""An image and its overviews have no more pages than this."""
_MOST_MODELS = 16
"""The tiles at a mosaic's edges may have other sizes, and so other models."""


class _Tags(NamedTuple):
    shared: Hashable
    """All that twins have in common."""
    corner: tuple[float, ...]
    """The map's x and y at the file's tie point, or zeros."""


class _Model(NamedTuple):
    """A file that was opened in full."""

    image: Image
    corner: tuple[float, ...]


def _value(tag: Any) -> Hashable:
    """A tag's value in a form that can be compared. tifffile parses some into arrays, which can't."""
    if tag.code in _SEGMENT_TAGS:
        return int(tag.count)
    value = tag.value
    is_plain = all(isinstance(item, int | float | str) for item in (value if isinstance(value, tuple) else (value,)))
    comparable: Hashable = value if is_plain else tag.astuple()
    return comparable


def _tags_of(file: Any) -> _Tags | None:
    """A file's tags, or None if its meaning also depends on its values, on its name or on files that it names."""
    pages = list(itertools.islice(file.pages, _MOST_PAGES + 1))
    first = file.pages.first
    if len(pages) > _MOST_PAGES or first.is_ome or first.is_micromanager:
        return None
    if any(page.is_frame or page.is_mask or page.extrasamples or page.subifds for page in pages):
        return None
    values = [{tag.code: _value(tag) for tag in page.tags.values()} for page in pages]
    tie = tuple(first.tags.valueof(_TIE_POINT, ()))
    has_corner = len(tie) == 6 and _PIXEL_SCALE in values[0] and _TRANSFORMATION not in values[0]
    if has_corner:
        values[0][_TIE_POINT] = (*tie[:3], tie[5])
    shared = file.byteorder, first.is_final, *(tuple(own.items()) for own in values)
    return _Tags(shared, tie[3:5] if has_corner else (0, 0))


def _can_be_model(image: Image, page: Any) -> bool:
    """Whether an image is just the stored values of its file's first page."""
    array = image.array
    is_plain = isinstance(array, RawArray if page.is_final else TiffArray) and array.member == [0, 0]
    return is_plain and math.prod(array.shape) == page.size


def _twin(model: _Model, path: str, page: Any, corner: tuple[float, ...]) -> tuple[Image, FileArray] | None:
    """The image of a twin and its located array. None if the model has no map transform that could be moved."""
    description = model.image.description
    if corner != model.corner:
        if not (grid := description.georeference) or not grid.transform:
            return None
        a, b, c, d, e, f = grid.transform
        east, north = (own - first for own, first in zip(corner, model.corner))
        moved = grid._replace(transform=(a, b, c + east, d, e, f + north))
        description = dataclasses.replace(description, georeference=moved)
    like = model.image.array
    array: FileArray
    located: FileArray
    if isinstance(like, RawArray):
        array = located = RawArray.at(path, like.member, "TIFF", like.shape, like.stored, page.dataoffsets[0])
    else:
        assert isinstance(like, TiffArray)
        array = dataclasses.replace(like, name=path)
        located = located_page(array, page)
    return dataclasses.replace(model.image, array=array, description=description), located


class TiffOpener:
    """Opens the files of one input, and parses each once. It is safe on several threads, and can be sent to workers.

    A twin's axes are its model's, so they don't say where on the Earth it lies. Its georeference does.
    """

    def __init__(self, spec: Input) -> None:
        self._choices = {key: getattr(spec, key) for key in _CHOICES}
        self._models: dict[Hashable, _Model] = {}
        self._may_have_sidecars: dict[str, bool] = {}
        """By folder."""

    def _has_sidecars(self, path: str) -> bool:
        if (folder := os.path.dirname(path)) not in self._may_have_sidecars:
            self._may_have_sidecars[folder] = geotiff.may_have_sidecars(folder)
        return self._may_have_sidecars[folder] and bool(geotiff.sidecars_of(path))

    def _open(self, path: str) -> tuple[Image, FileArray | None]:
        """A file's image. A twin also has its located array, from which nothing has been read yet."""
        with shared_tiff(path) as file:
            try:
                tags = None if self._has_sidecars(path) else _tags_of(file)
            except Exception:
                # Opening the file in full shows whether a damaged tag or overview matters.
                tags = None
            page = file.pages.first
            if tags and (model := self._models.get(tags.shared)) and (twin := _twin(model, path, page, tags.corner)):
                return twin
            image = tiff.TIFF.open(Input.model_construct(path=path, **self._choices)).images[0]
            if tags and len(self._models) < _MOST_MODELS and _can_be_model(image, page):
                self._models[tags.shared] = _Model(image, tags.corner)
            return image, None

    def image(self, path: str) -> Image:
        """A file's image, whose first value can be read. Raises JobError, OSError or the library's own error."""
        with sharing():
            image, located = self._open(path)
        if located and not isinstance(located, RawArray):
            check_readable(located)
        return image

    def located(self, path: str) -> tuple[Image, FileArray]:
        """A file's image, and its array in the form that is quickest to read. It raises as `image` does."""
        with sharing():
            image, located = self._open(path)
            if not isinstance(image.array, FileArray):
                raise ValueError("its values lie in several files")
            return image, located or image.array.located()
