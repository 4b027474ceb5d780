"""OME-TIFF: tiled planes, with any pyramid in sub-directories as Bio-Formats has it. Each image is a series."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any
from xml.etree import ElementTree

from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.array_io.tiles.encoding import TileEncoding
from haloconv.axes.axis import spatial
from haloconv.base import limits
from haloconv.inputs.conventions.origins import ORIGIN
from haloconv.inputs.formats.tiff import TIFF_MAGIC
from haloconv.inputs.model.description import Selected
from haloconv.outputs.attributes import as_text
from haloconv.outputs.formats.bigtiff import write_directories
from haloconv.outputs.formats.file_format import FileContent, FileFormat, check_length
from haloconv.outputs.formats.planes import Planes, held_extras
from haloconv.outputs.formats.tiff_tiles import StoredTiles, add_tiles, raw_tiles, tiff_encoding
from haloconv.outputs.image import ImageRequest, Level, OutputImage
from haloconv.outputs.losses import holding
from haloconv.outputs.provenance import PROVENANCE, history_line, provenance_text
from haloconv.outputs.pyramid import plane_halvings
from haloconv.outputs.tiling import TILE
from haloconv.settings.output import Output
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.region import round_up

_AXES = "TCZYX"
_TILE_STEP = 16
"""TIFF wants a tile's sides to be multiples of this."""
_LONGEST_AXIS = 2**31 - 1
_FIRST_TILE = 4096
"""The offset of the first tile. Uncompressed tiles then fill whole pages, which a file system writes faster."""
_MOST_POSITIONS = 100_000
"""OME-XML has an element for each plane's position. More than this many would make the file slow to open."""
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _text(value: object) -> str:
    """A value as text without control characters, which XML can't hold. tifffile escapes the markup."""
    return _NOT_IN_XML.sub(" ", str(value))


def _colours(request: ImageRequest, count: int) -> list[int] | None:
    """The colours of an OME-Zarr input's selected channels, as OME's signed RGBA numbers."""
    image = request.image
    channels = (image.placement and image.placement.omero and image.placement.omero.get("channels")) or []
    kinds = [axis.kind for axis in image.axes]
    indices = request.result_grid.stored_indices(kinds.index("channel")) if "channel" in kinds else [0]
    colours = [str(channels[i].get("color", "")).lstrip("#") for i in indices if i < len(channels)]
    if len(colours) != count or not all(re.fullmatch("[0-9A-Fa-f]{6}", colour) for colour in colours):
        return None
    return [int.from_bytes(bytes.fromhex(f"{colour}FF"), signed=True) for colour in colours]


def _has_room_for_positions(request: ImageRequest) -> bool:
    lengths = request.result_shape
    in_plane = spatial(request.result_axes)[-2:]
    return math.prod(length for axis, length in enumerate(lengths) if axis not in in_plane) <= _MOST_POSITIONS


def _positions(planes: Planes) -> dict[str, list[Any]]:
    """The position of each plane in the microscope, under tifffile's keys."""
    count = math.prod(planes.shape("TCZ"))
    positions: dict[str, list[Any]] = {}
    for letter in "XYZ":
        if (start := planes.origin_in(letter, "um")) is not None:
            step = (planes.size_in("Z", "um") or 0) if letter == "Z" else 0
            stack = [start + step * z for z in range(planes.length("Z"))]
            positions[f"Position{letter}"] = stack * (count // len(stack))
            positions[f"Position{letter}Unit"] = ["µm"] * count
    return positions


def _metadata(request: ImageRequest, planes: Planes) -> dict[str, Any]:
    """An image's OME metadata, under tifffile's keys. OME's default units are micrometres and seconds."""
    image = request.image
    name = image.key or image.description.name or (image.placement and image.placement.multiscale.get("name"))
    sizes = {f"PhysicalSize{letter}": planes.size_in(letter, "um") for letter in "XYZ"}
    channels = {"Name": list(map(_text, planes.channel_names())), "Color": _colours(request, planes.length("C"))}
    metadata = {
        "axes": _AXES,
        "Name": name and _text(name),
        **sizes,
        "TimeIncrement": planes.size_in("T", "s"),
        "Channel": {key: values for key, values in channels.items() if values},
        "Plane": _has_room_for_positions(request) and _positions(planes),
    }
    return {key: value for key, value in metadata.items() if value}


def _attribute_annotations(output: OutputImage) -> list[dict[str, Any]]:
    """The job's attributes as a map annotation, which OMERO shows as key-value pairs."""
    pairs = {name: as_text(value) for name, value in output.attributes.flat().items()}
    return [{"Value": pairs}] if pairs else []


def _encoding(spec: Output, level: Level) -> TileEncoding:
    tile = tuple(min(TILE, round_up(length, _TILE_STEP)) for length in level.layout.shape[-2:])
    # Bio-Formats knows the predictor for floats only in its latest releases.
    return tiff_encoding(spec, level, tile, predicts_floats=False)


class OmeTiff(FileFormat):
    title = "OME-TIFF"
    suffixes = (".ome.tif", ".ome.tiff", ".ome.btf")
    library = ("tifffile", "tiff")
    dtypes = ("float32", "float64", "uint8", "int8", "uint16", "int16", "uint32", "int32", "complex64", "complex128")
    compressors = MappingProxyType({"gzip": "deflate", "zstd": "zstd"})
    declares_nodata = False
    has_pyramid = True
    holds_several = True

    def recognises(self, head: bytes) -> bool:
        return head.startswith(TIFF_MAGIC)

    def held(self, request: ImageRequest) -> Selected:
        extras = [name for name in held_extras(request) if name != ORIGIN or _has_room_for_positions(request)]
        return holding(request.selected, "voxel sizes", "channel names", extras=extras)

    def arrange_in_file(self, request: ImageRequest) -> OutputImage:
        planes = Planes.of(request, self.title)
        if planes.length("C") > limits.OME_CHANNELS or max(planes.shape(_AXES)) > _LONGEST_AXIS:
            raise JobError(
                f"OME-TIFF is written with up to {limits.OME_CHANNELS:,} channels, and under 2^31 values along an "
                "axis.",
                "Select fewer, or end the path in .zarr.",
            )
        order = planes.order(_AXES)
        with located(request.where("output.pyramid")):
            halvings = plane_halvings(tuple(planes.lengths[axis] for axis in order), request.spec.pyramid or 1)
        return request.for_export(order, {"planes": planes, "ome": _metadata(request, planes)}, halvings)

    def raw_layouts(self, spec: Output, images: Sequence[OutputImage]) -> list[RawLayout]:
        layouts: list[RawLayout] = []
        for level in () if self.compression(spec) else (level for output in images for level in output.levels):
            layouts.append(raw_tiles(level, _encoding(spec, level), layouts[-1].end if layouts else _FIRST_TILE))
        return layouts

    def tile_encoding(self, spec: Output, level: Level) -> TileEncoding | None:
        return _encoding(spec, level) if self.compression(spec) else None

    def _xml(self, content: FileContent) -> bytes:
        history = {"Description": _text(history_line(content.provenance))}
        provenance = {"Namespace": PROVENANCE, PROVENANCE: provenance_text(content.provenance)}
        xml = self.module().OmeXml()
        for index, output in enumerate(content.images):
            annotations = [*_attribute_annotations(output), *([] if index else [provenance])]
            metadata = output.metadata["ome"] | history | {"MapAnnotation": annotations}
            shape = output.metadata["planes"].shape(_AXES)
            # tifffile's stored shape has the planes, separate samples, depth, rows, columns and interleaved samples.
            stored_shape = math.prod(shape[:-2]), 1, 1, *shape[-2:], 1
            xml.addimage(output.layout.dtype, shape, stored_shape, **metadata)
        return str(xml.tostring(declaration=True)).encode()

    def write(self, path: str, content: FileContent) -> None:
        end = _FIRST_TILE
        images: list[list[StoredTiles]] = []
        with open(path, "wb") as file:
            for output in content.images:
                images.append([])
                for level in output.levels:
                    images[-1].append(tiles := add_tiles(path, content, level, _encoding(content.spec, level), end))
                    end = tiles.end
            write_directories(file, end, images, self._xml(content))

    def check_whole(self, stored: StoredFile) -> None:
        """The OME-XML is written last, at the end of the file."""
        with stored.open() as opened, self.module().TiffFile(opened) as file:
            if not file.is_ome:
                raise ValueError("its OME-XML is missing or cut short")
            description = file.pages.first.tags["ImageDescription"]
            check_length(stored, description.valueoffset + description.count)

    def read_provenance(self, stored: StoredFile) -> str | None:
        with (
            stored.open() as opened,
            self.module().TiffFile(opened) as file,
            contextlib.suppress(ElementTree.ParseError),
        ):
            return ElementTree.fromstring(file.ome_metadata or "").findtext(f".//{{*}}M[@K='{PROVENANCE}']")
        return None

    def input_keys(self, images: Sequence[OutputImage], image: int, level: int) -> dict[str, Any]:
        return {"series": image, "level": level}
