"""What the formats of a single file share. Its blocks go into a hidden store first."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.array_io.tiles.encoding import TileEncoding, codec_library
from haloconv.base.extras import require
from haloconv.base.ordered import OrderedMap, in_turn
from haloconv.inputs.model.image import Dataset
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.image import ImageRequest, Level, OutputImage
from haloconv.outputs.tables import Table
from haloconv.settings.output import Output
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

Piece = tuple[Region, Array]
"""A box of an array, with its values."""

PROVENANCE_ROOM = 16 << 10
"""A header in front of the values has room for so many characters of provenance, which is known only at the end."""
_ZARR_KEYS = ("chunks", "shards", "zarr_format", "format")


class FileTiles(Protocol):
    """The encoded tiles of a file, for the levels that have a `FileFormat.tile_encoding`."""

    def sizes(self, level: Level) -> Array:
        """The bytes of each tile, in an array with the shape of the level's grid of tiles."""

    def place(self, level: Level, offsets: Array) -> None:
        """Say at which offsets the file has holes for the tiles, which are put there once the rest is written."""


class FileContent(NamedTuple):
    """All that goes into one file."""

    spec: Output
    images: Sequence[OutputImage]
    provenance: dict[str, Any]
    pieces: Callable[[Level], Iterator[Piece]]
    """Gives an array's values, a few megabytes at a time."""
    tiles: FileTiles
    table: Table | None = None
    """The table, in a file that has no images."""
    map: OrderedMap = in_turn
    is_in_place: Callable[[RawLayout], bool] = lambda _: False
    """Tells if workers have written values with this layout. The rest of the file is then joined to those."""

    def write_values(self, path: str, level: Level, raw: RawLayout) -> None:
        """Put a level's values into a file, or leave a hole for them if they are in place."""
        with open(path, "r+b", buffering=0) as file:
            if os.fstat(file.fileno()).st_size < raw.end:
                file.truncate(raw.end)
            if not self.is_in_place(raw):
                for region, values in self.pieces(level):
                    raw.write(file.fileno(), region, values)


class FileFormat(OutputFormat):
    """A format whose output is a single file."""

    title: str
    suffixes: tuple[str, ...]
    library: tuple[str, str]
    """The module that writes the format, and the extra that installs that module."""
    dtypes: tuple[str, ...]
    compressors: Mapping[str, str] = MappingProxyType({})
    """The library's name for each compressor that the format has."""
    has_pyramid = False
    holds_several = False
    """True if one file can hold the results of several input images."""
    needs_utf8_path = False
    sidecar_suffixes: tuple[str, ...] = (".aux.xml", ".ovr", ".ovr.aux.xml", ".msk", ".msk.aux.xml", ".msk.ovr")
    """The endings that, after a file's whole name, give the names of the files that readers take as part of it.

    The default has GDAL's, for statistics and a CRS, for overviews and for a mask.
    """

    @abstractmethod
    def recognises(self, head: bytes) -> bool:
        """Tell from a file's first bytes if it is of this format."""

    @abstractmethod
    def arrange_in_file(self, request: ImageRequest) -> OutputImage:
        """Put a result's axes in the file's order, and prepare its header.

        The dtype and the settings are known to suit the format. Raises JobError for whatever else it can't hold.
        """

    @abstractmethod
    def write(self, path: str, content: FileContent) -> None:
        """Write a new file, with memory that doesn't grow with the file."""

    @abstractmethod
    def check_whole(self, stored: StoredFile) -> None:
        """Raise an error that says why, unless the file holds all that its headers promise. No voxel is read."""

    @abstractmethod
    def read_provenance(self, stored: StoredFile) -> str | None:
        """The JSON that `write` put into a file of this format."""

    def raw_layouts(self, spec: Output, images: Sequence[OutputImage]) -> list[RawLayout]:
        """The layout of each level of each image, so that workers can write a file in place.

        Nothing but zeros may lie between two levels. The list is empty if the values' offsets aren't known in advance,
        as in a compressed file.
        """
        return []

    def tile_encoding(self, spec: Output, level: Level) -> TileEncoding | None:
        """How the file's tiles of a level are encoded, so that workers can do it. `write` then uses `content.tiles`."""
        return None

    def is_own_sidecar(self, sidecar: StoredFile) -> bool:
        """Tell if a sidecar is only haloconv's record of a file, so that nothing is lost when it is replaced."""
        return False

    def input_keys(self, images: Sequence[OutputImage], image: int, level: int) -> dict[str, Any]:
        """The keys of a job's `input` that choose one array of the file."""
        return {}

    def module(self) -> Any:
        """The library that writes the format. Raises JobError if it is not installed."""
        return require(*self.library, f"Writing {self.title}")

    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        return True

    def name(self, images: Sequence[OutputImage]) -> str:
        return f"{self.title} file"

    def compression(self, spec: Output) -> str | None:
        """The library's name for the job's compressor, if the job asks for one."""
        return self.compressors.get(spec.compressor.name) if spec.compressor else None

    def check_settings(self, spec: Output, where: Callable[[str], str]) -> None:
        """Raise JobError for a key of the output that the format has no use for."""
        for key in _ZARR_KEYS:
            if getattr(spec, key):
                cause = f"this key is for Zarr, and the path's suffix asks for {self.title}."
                raise JobError(cause, "Leave the key out.", where(f"output.{key}"))
        if spec.pyramid not in (None, 1) and not self.has_pyramid:
            remedy = "Leave the key out, or end the path in .ome.tif or .zarr."
            raise JobError(f"{self.title} has no pyramid.", remedy, where("output.pyramid"))
        choices = ("none", *self.compressors)
        if spec.compressor and spec.compressor.name not in choices:
            cause = f"{self.title} is not written with {spec.compressor.name}."
            raise JobError(cause, f"Use {' or '.join(choices)}.", where("output.compressor"))

    def _check_dtype(self, request: ImageRequest) -> None:
        if request.dtype.name in self.dtypes:
            return
        remedy = f"Give one of {', '.join(self.dtypes)}, or choose another format."
        if request.dtype.kind == "c" and "complex64" not in self.dtypes:
            remedy = "Take its abs, real or imag with compute, or end the path in .zarr."
        cause = f"the result is {request.dtype}, which {self.title} can't hold."
        raise JobError(cause, remedy, request.where("output.dtype"))

    def arrange(self, request: ImageRequest) -> OutputImage:
        self.module()
        self.check_settings(request.spec, request.where)
        self._check_dtype(request)
        with located(request.where("output")):
            output = self.arrange_in_file(request)
            if self.compression(request.spec) and self.tile_encoding(request.spec, output.levels[0]):
                codec_library()
        return output

    def check_together(self, images: Sequence[OutputImage]) -> None:
        count = len({id(output.image) for output in images})
        if count > 1 and not self.holds_several:
            raise JobError(
                f"the input has {count:,} images, and one {self.title} file is written from one.",
                "Put {name} in the path to give each variable or series a file, or end the path in .ome.tif, .nc or "
                ".zarr.",
            )


def check_length(stored: StoredFile, needed: int) -> None:
    """Raise ValueError if a file has fewer bytes than its headers promise."""
    if (size := stored.size()) < needed:
        raise ValueError(f"it is cut short, with {size:,} of {needed:,} bytes")


def is_utf8(text: str) -> bool:
    """Tell if text can be stored as UTF-8. Python keeps the bytes of a name in another encoding as surrogates."""
    return text.encode(errors="replace").decode() == text
