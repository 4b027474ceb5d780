"""What the formats of a single file share. Such a file is written from the chunks in a hidden store."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from haloconv.base.extras import require
from haloconv.inputs.model.image import Dataset
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.image import ImageRequest, Level, OutputImage
from haloconv.settings.output import Output
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape

Piece = tuple[Region, Array]

_ZARR_KEYS = ("chunks", "shards", "zarr_format", "format")


class Content(NamedTuple):
    """All that goes into one file."""

    spec: Output
    images: Sequence[OutputImage]
    provenance: dict[str, Any]
    pieces: Callable[[Level], Iterator[Piece]]
    """An array's values, a few megabytes at a time. `tiling.pieces_of` says in what order."""


class FileFormat(OutputFormat):
    title: str
    suffixes: tuple[str, ...]
    library: tuple[str, str]
    """The module that writes it, and the extra that installs that."""
    dtypes: tuple[str, ...]
    compressors: Mapping[str, str] = MappingProxyType({})
    """Its library's name for each compressor that it has."""
    has_pyramid = False
    holds_several = False
    needs_utf8_path = False

    @abstractmethod
    def recognises(self, head: bytes) -> bool:
        """Whether a file that begins so is of this format."""

    @abstractmethod
    def arrange_checked(self, request: ImageRequest) -> OutputImage:
        """Arrange an image whose dtype and settings suit the format. Raises ValueError for what it can't hold."""

    @abstractmethod
    def write(self, path: str, content: Content) -> None:
        """Write a new file, with memory that doesn't grow with it."""

    @abstractmethod
    def check_whole(self, path: str) -> None:
        """Raise an error that says why, unless the file holds all that its headers promise. No value is read."""

    @abstractmethod
    def read_provenance(self, path: str) -> str | None:
        """The JSON that `write` put into a file of this format."""

    def input_keys(self, images: Sequence[OutputImage], image: int, level: int) -> dict[str, Any]:
        """The keys of a job's `input` that choose one array of the file."""
        return {}

    def module(self) -> Any:
        return require(*self.library, f"Writing {self.title}")

    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        return True

    def name(self, images: Sequence[OutputImage]) -> str:
        return f"{self.title} file"

    def compression(self, spec: Output) -> str | None:
        return self.compressors.get(spec.compressor.name) if spec.compressor else None

    def _check_settings(self, request: ImageRequest) -> None:
        spec = request.spec
        for key in _ZARR_KEYS:
            if getattr(spec, key):
                raise JobError(
                    f"{request.where(f'output.{key}')}: this key is for Zarr, and the path's suffix asks for "
                    f"{self.title}. Leave the key out."
                )
        if spec.pyramid not in (None, 1) and not self.has_pyramid:
            raise JobError(
                f"{request.where('output.pyramid')}: {self.title} has no pyramid. Leave the key out, or end the path "
                "in .ome.tif or .zarr."
            )
        if spec.compressor and spec.compressor.name not in ("none", *self.compressors):
            raise JobError(
                f"{request.where('output.compressor')}: {self.title} is not written with {spec.compressor.name}. "
                f"Use {' or '.join(('none', *self.compressors))}."
            )
        if request.dtype.name not in self.dtypes:
            remedy = (
                "Take its abs, real or imag with compute, or end the path in .zarr"
                if request.dtype.kind == "c" and "complex64" not in self.dtypes
                else f"Give one of {', '.join(self.dtypes)}, or choose another format"
            )
            raise JobError(
                f"{request.where('output.dtype')}: the result is {request.dtype}, which {self.title} can't hold. "
                f"{remedy}."
            )

    def arrange(self, request: ImageRequest) -> OutputImage:
        self.module()
        self._check_settings(request)
        try:
            return self.arrange_checked(request)
        except JobError:
            raise
        except ValueError as error:
            raise JobError(f"{request.where('output')}: {error}") from None

    def check_together(self, images: Sequence[OutputImage]) -> None:
        if len(images) > 1 and not self.holds_several:
            raise ValueError(
                f"the input has {len(images):,} images, and one {self.title} file is written from one. Put {{name}} "
                "in the path to give each variable or series a file, or end the path in .ome.tif, .nc or .zarr."
            )


def check_length(path: str, needed: int) -> None:
    """Raise ValueError if a file has fewer bytes than its headers promise."""
    if (size := os.path.getsize(path)) < needed:
        raise ValueError(f"it is cut short, with {size:,} of {needed:,} bytes")


def is_utf8(text: str) -> bool:
    """Whether text can be stored as UTF-8. Python keeps the bytes of a name in another encoding as surrogates."""
    return text.encode(errors="replace").decode() == text


def write_values(path: str, offset: int, shape: Shape, pieces: Iterable[Piece]) -> None:
    """Put an array into a file in C order, from `offset` on. The values have the file's dtype and byte order."""
    with open(path, "r+b") as file:
        for region, values in pieces:
            first = int(np.ravel_multi_index(region.start, shape))
            has_whole_rows = region.shape[-1] == shape[-1]
            stretches = np.ascontiguousarray(values).reshape(-1, values.size if has_whole_rows else region.shape[-1])
            for row, stretch in enumerate(stretches):
                file.seek(offset + (first + row * shape[-1]) * values.itemsize)
                file.write(stretch.view(np.uint8).data)
