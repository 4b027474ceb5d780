"""An ImageJ hyperstack: uncompressed planes in one stretch, which ImageJ opens at any size."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.inputs.formats.tiff import TIFF_MAGIC
from haloconv.inputs.model.description import Selected
from haloconv.outputs.attributes import UNITS
from haloconv.outputs.formats.file_format import PROVENANCE_ROOM, FileContent, FileFormat, check_length, is_utf8
from haloconv.outputs.formats.planes import Planes, held_extras
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import holding
from haloconv.outputs.provenance import PROVENANCE, history_line, provenance_text
from haloconv.settings.output import Output
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import round_up

_AXES = "TZCYX"
_MOST_PLANE_VALUES = 2**31 - 1
_MOST_PLANE_BYTES = 2**32 - 1
"""A plane is one strip, whose size TIFF keeps in 32 bits."""
_MOST_PLANES = 2**31 - 1
_CLASSIC_BYTES = 2**32 - 2**25
"""TIFF can't address planes beyond this size. ImageJ then lists only the first, and knows that the rest follow."""
_DIRECTORY_BYTES = 256
"""An upper bound for the directory of one plane."""
_PAGE_BYTES = 4096
"""The planes begin at a multiple of this, since a file system writes whole pages faster."""
_MOST_LABELS = 100_000
"""ImageJ has a label for each plane. A file with more planes than this gets none."""
_UNITS = {"um": "micron", "nm": "nm", "m": "m", "deg": "deg"}
_VALUE_UNIT = re.compile(r"[\w /*^.%()-]+", re.ASCII)
"""A unit that ImageJ's description holds as it is. Any other unit is only in the Info."""
_STORABLE_SIZES = 1e-4, 1e4
"""TIFF holds a resolution as a ratio of 32-bit integers, which is precise for pixel sizes between these."""


def _calibration(planes: Planes) -> tuple[dict[str, Any], tuple[float, float] | None]:
    """The entries of ImageJ's description that calibrate an image, and its pixels per unit along x and y."""
    notes: dict[str, Any] = {}
    if seconds := planes.size_in("T", "s"):
        notes["finterval"] = seconds
    smallest, largest = _STORABLE_SIZES
    unit = next((unit for unit in _UNITS if smallest <= (planes.size_in("X", unit) or 0) <= largest), None)
    if unit is None:
        return notes, None
    width = planes.size_in("X", unit) or 1
    notes["unit"] = _UNITS[unit]
    if depth := planes.size_in("Z", unit):
        notes["spacing"] = depth
    for letter in "XYZ":
        # ImageJ states the pixel at which a coordinate is 0.
        if (start := planes.origin_in(letter, unit)) and (size := planes.size_in(letter, unit)):
            notes[f"{letter.lower()}origin"] = -start / size
    return notes, (1 / width, 1 / (planes.size_in("Y", unit) or width))


def _earlier_info(output: OutputImage) -> list[str]:
    """The lines that ImageJ's Show Info gives for the input, less its provenance and what the job sets anew."""
    header = output.selected.description.own_header
    info = header.content.get("Info") if header and header.format == "ImageJ" else None
    replaced = tuple(f"{name} = " for name in (PROVENANCE, *output.attributes.common, *output.attributes.flat()))
    return [line for line in str(info or "").splitlines() if not line.startswith(replaced)]


def _labels(planes: Planes) -> list[str]:
    """The label of each plane, or none at all."""
    count = math.prod(planes.shape("TZC"))
    names = planes.channel_names()
    return names * (count // len(names)) if names and count <= _MOST_LABELS else []


def _header_room(output: OutputImage) -> int:
    """The bytes in front of the planes. ImageJ keeps its text in UTF-16, with 4 bytes for the length of each label."""
    texts = [*_earlier_info(output), *output.attributes.lines(), *_labels(output.metadata["planes"])]
    text_bytes = sum(len(text.encode("utf-16-be", "replace")) + 4 for text in texts)
    return round_up(text_bytes + 2 * PROVENANCE_ROOM, _PAGE_BYTES)


def _raw_layout(output: OutputImage, offset: int) -> RawLayout:
    return RawLayout(output.layout.shape, output.layout.dtype.newbyteorder("<"), offset)


def _directory_bytes(tags: int) -> int:
    """The size of a TIFF directory, which has a count, its tags, and the offset of the next directory."""
    return 2 + 12 * tags + 4


def _lists_only_first_plane(count: int, plane_bytes: int) -> bool:
    return count * (plane_bytes + _DIRECTORY_BYTES) > _CLASSIC_BYTES


class ImageJTiff(FileFormat):
    title = "ImageJ TIFF"
    suffixes = (".tif", ".tiff")
    library = ("tifffile", "tiff")
    dtypes = ("float32", "uint8", "uint16", "int16")
    declares_nodata = False

    def recognises(self, head: bytes) -> bool:
        return head.startswith(TIFF_MAGIC)

    def held(self, request: ImageRequest) -> Selected:
        header = request.selected.description.own_header
        own = ["own_header"] if header and header.format == "ImageJ" else []
        return holding(request.selected, "voxel sizes", "channel names", *own, extras=held_extras(request))

    def arrange_in_file(self, request: ImageRequest) -> OutputImage:
        planes = Planes.of(request, "ImageJ")
        if math.prod(planes.shape("YX")) > _MOST_PLANE_VALUES or math.prod(planes.shape("TZC")) > _MOST_PLANES:
            raise JobError("ImageJ holds under 2^31 planes, and pixels in a plane.", "End the path in .ome.tif.")
        if (plane_bytes := math.prod(planes.shape("YX")) * request.dtype.itemsize) > _MOST_PLANE_BYTES:
            raise JobError(
                f"an ImageJ TIFF holds planes of under 4 GiB, and one here has {plane_bytes / 2**30:.1f} GiB.",
                "End the path in .ome.tif.",
            )
        if not is_utf8("".join(planes.channel_names())):
            raise JobError("a channel's name is not valid Unicode.", "Correct it in the input.")
        return request.for_export(planes.order(_AXES), {"planes": planes})

    def raw_layouts(self, spec: Output, images: Sequence[OutputImage]) -> list[RawLayout]:
        return [_raw_layout(images[0], _header_room(images[0]))]

    def write(self, path: str, content: FileContent) -> None:
        output = content.images[0]
        planes: Planes = output.metadata["planes"]
        layout = output.layout
        count = math.prod(planes.shape("TZC"))
        notes, resolution = _calibration(planes)
        info = [
            *output.attributes.lines(),
            f"history = {history_line(content.provenance)}",
            f"{PROVENANCE} = {provenance_text(content.provenance)}",
        ]
        notes |= {"axes": _AXES, "Info": "\n".join([*_earlier_info(output), *info])}
        if _VALUE_UNIT.fullmatch(unit := output.attributes.flat().get(UNITS, "")):
            notes["vunit"] = unit
        if labels := _labels(planes):
            notes["Labels"] = labels
        is_large = _lists_only_first_plane(count, math.prod(planes.shape("YX")) * layout.dtype.itemsize)
        with self.module().TiffWriter(path, imagej=True, byteorder="<") as file:
            offset, _ = file.write(
                shape=planes.shape(_AXES),
                dtype=layout.dtype,
                photometric="minisblack",
                resolution=resolution,
                metadata=notes,
                truncate=is_large,
                align=_header_room(output),
                returnoffset=True,
            )
        content.write_values(path, output.levels[0], _raw_layout(output, offset))

    def check_whole(self, stored: StoredFile) -> None:
        with stored.open() as opened, self.module().TiffFile(opened) as file:
            first = file.pages.first
            count = (file.imagej_metadata or {}).get("images", 1)
            if first.is_contiguous:
                check_length(stored, first.dataoffsets[0] + count * first.nbytes)
            # The directories of the later planes follow the values.
            if count > 1 and not _lists_only_first_plane(count, first.nbytes):
                last = file.pages[count - 1] if len(file.pages) >= count else None
                # tifffile leaves out a tag whose value lies beyond the file's end.
                if last is None or ("YResolution" in first.tags and "YResolution" not in last.tags):
                    raise ValueError("it is cut short in its list of planes")
                check_length(stored, last.offset + _directory_bytes(len(last.tags)))

    def read_provenance(self, stored: StoredFile) -> str | None:
        with stored.open() as opened, self.module().TiffFile(opened) as file:
            lines = str((file.imagej_metadata or {}).get("Info", "")).splitlines()
        return next((line.partition(" = ")[2] for line in lines if line.startswith(f"{PROVENANCE} = ")), None)
