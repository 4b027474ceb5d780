"""A cloud-optimised GeoTIFF. Every axis but the map's two goes into its bands."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, BinaryIO

from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.array_io.tiles.encoding import TileEncoding
from haloconv.inputs.conventions.grid_mappings import placed_by_grid_mapping, stated_grid_mapping
from haloconv.inputs.conventions.packing import PACKING
from haloconv.inputs.formats.geotiff import COLOURS
from haloconv.inputs.formats.tiff import TIFF_MAGIC
from haloconv.inputs.model.description import Georeference, Selected
from haloconv.inputs.model.image import Dataset
from haloconv.outputs.attributes import UNITS, as_text, stated
from haloconv.outputs.formats.cloud_optimised import CloudOptimised, tiles_end
from haloconv.outputs.formats.file_format import PROVENANCE_ROOM, FileContent, FileFormat, check_length, is_utf8
from haloconv.outputs.formats.geotiff_colours import Colouring, colouring
from haloconv.outputs.formats.planes import merged_labels
from haloconv.outputs.formats.tiff_directories import DirectoryReader, Fields, Tag
from haloconv.outputs.formats.tiff_tiles import tiff_encoding
from haloconv.outputs.image import ImageRequest, Level, OutputImage, Overviews
from haloconv.outputs.losses import holding
from haloconv.outputs.nodata import Nodata
from haloconv.outputs.provenance import PROVENANCE, extended_history, provenance_text
from haloconv.outputs.pyramid import plane_halvings
from haloconv.outputs.tiling import TILE
from haloconv.settings.output import Output
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import JobError, located

_MOST_BANDS = 65535
_LONGEST_AXIS = 2**31 - 1
_GDAL = {"GDAL_PAM_ENABLED": "YES", "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
"""GDAL reads no sidecar. It writes one for a CRS that TIFF keys can't hold."""
_ESCAPED_GROWTH = 3
"""GDAL escapes text for XML twice, which makes JSON up to about so many times as long."""
_ITEM_BYTES = 96
"""What GDAL adds to each tag, name, unit and colour, or takes for a control point."""
_BAND_BYTES = 6
"""What each directory takes for one band."""
_OPENED_NAME = "stored.tif"
"""What GDAL calls a file in a bucket, whose own name it could take for a URL or a pattern."""
_ARGUMENTS = ("bidx", "ns")
"""rasterio would take tags of these names for its own arguments."""
_NOT_TAGS = (
    *PACKING,
    PROVENANCE,
    "_ARRAY_DIMENSIONS",
    "coordinates",
    "grid_mapping",
    "STATISTICS_",
    "spatial:",
    "proj:",
)


def _labels(request: ImageRequest, axis: int) -> Sequence[str]:
    """A label for each index along one of the result's axes: its name, its coordinate, or else the index."""
    own = request.result_axes[axis]
    length = request.result_shape[axis]
    position = axis - (len(request.result_axes) - len(request.image.axes))
    if own.labels:
        return own.labels
    if coordinate := request.selected.description.along(position):
        units = coordinate.attributes.get("units", "")
        return [f"{own.name}={value} {units}".strip() for value in coordinate.read().tolist()]
    indices = request.result_grid.stored_indices(position) or range(length)
    return [f"{own.name or axis}={index}" for index in indices] if length > 1 else [""]


def _tags(attributes: Mapping[str, Any]) -> dict[str, str]:
    return {key: as_text(value) for key, value in attributes.items() if not key.startswith(_NOT_TAGS)}


def _given_tags(attributes: Mapping[str, Any]) -> dict[str, str]:
    return {name: as_text(value) for name, value in stated(attributes).items()}


def _band_tags(output: OutputImage, count: int) -> list[dict[str, str]]:
    """The attributes that the job gives to each band's own result. The results alternate from band to band."""
    names = output.names or ("",)
    return [_given_tags(output.attributes.by_result.get(names[band % len(names)], {})) for band in range(count)]


def _check_text(texts: Mapping[str, str]) -> None:
    """Raise JobError for text that is not UTF-8, which GDAL refuses, or that has a NUL, where GDAL would cut it off."""
    for name, text in texts.items():
        if not is_utf8(name + text) or "\0" in name + text:
            raise JobError(
                f"a GeoTIFF can't hold the attribute {name!a}, which has a NUL or is not UTF-8.",
                "Correct it in the input, or end the path in .zarr.",
            )


def _file_tags(output: OutputImage) -> dict[str, str]:
    """The input's attributes and the job's, which go before those."""
    tags = _tags(output.selected.description.file_attributes | output.selected.attributes)
    given = output.attributes.common
    return {name: text for name, text in tags.items() if name not in given} | _given_tags(given)


def _metadata_room(output: OutputImage) -> int:
    """An estimate, on the high side, of the bytes that GDAL makes of all metadata with the provenance."""
    bands = math.prod(output.layout.shape[:-2])
    tags = _file_tags(output)
    texts = [*map("".join, tags.items()), *output.metadata["descriptions"]]
    for own in _band_tags(output, bands):
        texts += [*map("".join, own.items()), own.get(UNITS, tags.get(UNITS, ""))]
    text_bytes = PROVENANCE_ROOM + sum(len(text.encode(errors="replace")) for text in texts)
    items = len(texts) + bands + len(output.metadata["map"].get("gcps", ()))
    # Each level has the palette, with three 16-bit numbers for every value that the dtype has.
    palette = 6 << 8 * output.layout.dtype.itemsize if output.metadata["colours"].palette else 0
    return _ESCAPED_GROWTH * text_bytes + _ITEM_BYTES * items + len(output.levels) * (palette + _BAND_BYTES * bands)


def _encoding(spec: Output, level: Level) -> TileEncoding:
    return tiff_encoding(spec, level, (TILE, TILE), predicts_floats=True)


def _layout(spec: Output, output: OutputImage) -> CloudOptimised:
    return CloudOptimised(output.levels, _encoding(spec, output.levels[0]))


def _map_options(rasterio: Any, georeference: Georeference) -> dict[str, Any]:
    """A georeference as arguments of `rasterio.open`."""
    options: dict[str, Any] = {"crs": georeference.crs and rasterio.crs.CRS.from_user_input(georeference.crs)}
    if georeference.transform:
        options["transform"] = rasterio.Affine(*georeference.transform)
    elif georeference.control_points:
        options["gcps"] = [rasterio.control.GroundControlPoint(*point) for point in georeference.control_points]
    if georeference.rpcs:
        options["rpcs"] = rasterio.rpc.RPC(**georeference.rpcs)
    return options


class GeoTiff(FileFormat):
    title = "GeoTIFF"
    readers_mask_holes = True
    suffixes = (".tif", ".tiff")
    library = ("rasterio", "geotiff")
    dtypes = ("float32", "float64", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64",
              "complex64", "complex128")  # fmt: skip
    compressors = MappingProxyType({"gzip": "deflate", "zstd": "zstd"})
    has_pyramid = True
    needs_utf8_path = True

    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        return dataset.images[0].description.georeference is not None

    def recognises(self, head: bytes) -> bool:
        return head.startswith(TIFF_MAGIC)

    def held(self, request: ImageRequest) -> Selected:
        parts = ("georeference", "file_attributes", "attributes", "voxel sizes", "channel names")
        held = holding(request.selected, *parts, extras=(COLOURS,) if colouring(request).names else ())
        description = request.selected.description
        if description.georeference is None:
            return holding(request.selected)
        # The transform, the CRS and the bands' names stand for these coordinates.
        own = [*map(description.along, range(len(held.axes))), stated_grid_mapping(request.selected)]
        return held._replace(description=dataclasses.replace(held.description, coordinates=tuple(filter(None, own))))

    def arrange_in_file(self, request: ImageRequest) -> OutputImage:
        georeference = request.selected.description.georeference
        if georeference is None:
            raise JobError("a GeoTIFF needs evenly spaced rows and columns.", "Select ranges, or end the path in .nc.")
        georeference = placed_by_grid_mapping(georeference, request.selected)
        shape = request.result_shape
        added = len(shape) - len(request.image.axes)
        plane = [georeference.row_axis + added, georeference.column_axis + added]
        bands = [axis for axis in (*range(added, len(shape)), *range(added)) if axis not in plane]
        if math.prod(shape[axis] for axis in bands) > _MOST_BANDS or max(shape) > _LONGEST_AXIS:
            raise JobError(
                f"a GeoTIFF holds up to {_MOST_BANDS:,} bands of under 2^31 rows and columns.",
                "Select fewer, or end the path in .nc.",
            )
        order = [*bands, *plane]
        with located(request.where("output.pyramid")):
            halvings = plane_halvings(tuple(shape[axis] for axis in order), request.spec.pyramid or 1)
        is_named = any(request.result_axes[axis].labels or request.selected.description.coordinates for axis in bands)
        descriptions = merged_labels([_labels(request, axis) for axis in bands]) if is_named else []
        if not bands and request.quantity in ("stored", "same") and (name := request.selected.description.name):
            descriptions = [name]
        request.refuse_attributes(_ARGUMENTS.__contains__, self.title)
        colours = colouring(request)
        metadata = {
            "map": _map_options(self.module(), georeference),
            "descriptions": descriptions,
            "colours": colours,
        }
        _check_text(_tags(request.selected.description.file_attributes | request.selected.attributes))
        _check_text({"band names": "".join(descriptions)})
        if "alpha" in colours.names and request.nodata.hole is not None and request.spec.nodata is None:
            # With 0 as the nodata value, a hole is also transparent, and an opaque pixel keeps its alpha.
            request = dataclasses.replace(request, nodata=Nodata(0, 0))
        # The mean of a palette's indices would be no colour of the image.
        overviews: Overviews = "nearest" if colours.palette else "mean"
        return request.for_export(order, metadata, halvings)._replace(overviews=overviews)

    def raw_layouts(self, spec: Output, images: Sequence[OutputImage]) -> list[RawLayout]:
        if self.compression(spec):
            return []
        layout = _layout(spec, images[0])
        return layout.raw_layouts(layout.header_room(_metadata_room(images[0])))

    def tile_encoding(self, spec: Output, level: Level) -> TileEncoding | None:
        return _encoding(spec, level) if self.compression(spec) else None

    def _describe(self, file: Any, content: FileContent) -> None:
        output = content.images[0]
        tags = _file_tags(output)
        tags["history"] = extended_history(tags.get("history"), content.provenance)
        file.update_tags(**{key: value for key, value in tags.items() if key not in _ARGUMENTS})
        file.update_tags(**{PROVENANCE: provenance_text(content.provenance)})
        if descriptions := output.metadata["descriptions"]:
            file.descriptions = descriptions
        colours: Colouring = output.metadata["colours"]
        if colours.palette:
            file.write_colormap(1, colours.palette)
        elif colours.names:
            file.colorinterp = [self.module().enums.ColorInterp[name] for name in colours.names]
        band_tags = _band_tags(output, file.count)
        for band, own in enumerate(band_tags, 1):
            if own:
                file.update_tags(band, **own)
        if any(units := [own.get(UNITS, tags.get(UNITS, "")) for own in band_tags]):
            file.units = units

    def _described_fields(self, path: str, content: FileContent) -> Fields:
        """Let GDAL write a file of one pixel with the bands, the map and the metadata, and take its fields.

        GDAL puts a CRS that TIFF keys can't hold into a sidecar, which then serves the real file at that path.
        """
        rasterio = self.module()
        output = content.images[0]
        *bands, _, _ = output.layout.shape
        dtype = output.layout.dtype
        options = {"count": math.prod(bands), "height": 1, "width": 1, "dtype": dtype.name, "interleave": "band"}
        options |= {"nodata": math.nan if dtype.kind in "fc" else output.hole, **output.metadata["map"]}
        options |= {"photometric": output.metadata["colours"].photometric, "sparse_ok": True}
        with (
            rasterio.Env(**_GDAL),
            warnings.catch_warnings(action="ignore"),
            rasterio.open(path, "w", driver="GTiff", **options) as file,
        ):
            self._describe(file, content)
        with open(path, "rb") as stored:
            fields = next(DirectoryReader(stored, os.path.getsize(path)).directories(), {})
        # GDAL writes its directory as it closes a file, and rasterio only logs an error then.
        if Tag.GDAL_METADATA not in fields:
            raise ValueError("its metadata was not stored")
        return fields

    def write(self, path: str, content: FileContent) -> None:
        in_place = self.raw_layouts(content.spec, content.images)
        room = in_place[-1].offset if in_place else 0
        _layout(content.spec, content.images[0]).write(path, content, self._described_fields(path, content), room)

    def check_whole(self, stored: StoredFile) -> None:
        with stored.open() as file:
            check_length(stored, tiles_end(file, stored.size()))

    def read_provenance(self, stored: StoredFile) -> str | None:
        rasterio = self.module()
        with contextlib.ExitStack() as stack:

            def opener(name: str, mode: str = "rb") -> BinaryIO:
                """GDAL reads through Python, so it needs no credentials for a bucket."""
                if name != _OPENED_NAME:
                    raise FileNotFoundError(name)
                return stack.enter_context(stored.open())

            name, options = (stored.local_path, {}) if stored.local_path else (_OPENED_NAME, {"opener": opener})
            with (
                rasterio.Env(**_GDAL),
                warnings.catch_warnings(action="ignore"),
                rasterio.open(name, **options) as file,
            ):
                text: str | None = file.tags().get(PROVENANCE)
        return text

    def input_keys(self, images: Sequence[OutputImage], image: int, level: int) -> dict[str, Any]:
        return {"level": level} | ({"palette": "indices"} if images[image].metadata["colours"].palette else {})
