"""A cloud-optimised GeoTIFF. Every axis but the map's two goes into its bands."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from haloconv.base.extras import require
from haloconv.inputs.conventions.grid_mappings import placed_by_grid_mapping, stated_grid_mapping
from haloconv.inputs.conventions.packing import PACKING
from haloconv.inputs.formats.geotiff import COLOURS
from haloconv.inputs.formats.tiff import TIFF_MAGIC
from haloconv.inputs.model.description import Georeference, Selected
from haloconv.inputs.model.image import Dataset
from haloconv.outputs.attributes import UNITS, as_text, stated
from haloconv.outputs.formats.file_format import FileContent, FileFormat, check_length, is_utf8
from haloconv.outputs.formats.geotiff_colours import Colouring, colouring
from haloconv.outputs.formats.planes import merged_labels
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import holding
from haloconv.outputs.nodata import Nodata
from haloconv.outputs.provenance import PROVENANCE, extended_history, provenance_text
from haloconv.outputs.pyramid import plane_halvings
from haloconv.outputs.tiling import TILE
from haloconv.settings.output import Output
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.region import ceil_div

_MOST_BANDS = 65535
_LONGEST_AXIS = 2**31 - 1
_GDAL = {"GDAL_CACHEMAX": 64 << 20, "GDAL_PAM_ENABLED": "YES", "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
"""GDAL gets a bounded cache and reads no sidecar. It writes one for a CRS that TIFF keys can't hold."""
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


def _tile_spans(file: Any) -> Iterator[tuple[int, int]]:
    """The offset and the size of each tile of an image or an overview. Both are 0 for a tile that isn't stored."""
    height, width = file.block_shapes[0]
    rows = range(ceil_div(file.height, height))
    columns = range(ceil_div(file.width, width))
    # Bands that are interleaved by pixel share their tiles.
    bands = file.indexes[:1] if file.profile.get("interleave") == "pixel" else file.indexes
    for band, row, column in itertools.product(bands, rows, columns):
        offset = file.get_tag_item(f"BLOCK_OFFSET_{column}_{row}", "TIFF", band)
        size = file.get_tag_item(f"BLOCK_SIZE_{column}_{row}", "TIFF", band)
        yield int(offset or 0), int(size or 0)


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
        with located(request.where("output.pyramid")):
            overviews = len(plane_halvings(tuple(shape[axis] for axis in plane), request.spec.pyramid or 1))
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
            "overviews": [2**level for level in range(1, overviews + 1)],
        }
        _check_text(_tags(request.selected.description.file_attributes | request.selected.attributes))
        _check_text({"band names": "".join(descriptions)})
        if "alpha" in colours.names and request.nodata.hole is not None and request.spec.nodata is None:
            # With 0 as the nodata value, a hole is also transparent, and an opaque pixel keeps its alpha.
            request = dataclasses.replace(request, nodata=Nodata(0, 0))
        return request.for_export([*bands, *plane], metadata)

    def _tile_options(self, content: FileContent) -> dict[str, Any]:
        """GDAL's creation options, which say how the tiles are stored."""
        options: dict[str, Any] = {"tiled": True, "blockxsize": TILE, "blockysize": TILE}
        options |= {"interleave": "band", "bigtiff": "if_safer"}
        options |= {"photometric": content.images[0].metadata["colours"].photometric}
        compressor = content.spec.compressor
        if compressor and (compression := self.compression(content.spec)):
            level = "zlevel" if compression == "deflate" else "zstd_level"
            options |= {"compress": compression, level: max(1, compressor.level), "num_threads": "all_cpus"}
        return options

    def _options(self, content: FileContent) -> dict[str, Any]:
        output = content.images[0]
        *bands, rows, columns = output.layout.shape
        dtype = output.layout.dtype
        options = {"count": math.prod(bands), "height": rows, "width": columns, "dtype": dtype.name}
        options |= {"nodata": math.nan if dtype.kind in "fc" else output.hole}
        return options | self._tile_options(content) | dict(output.metadata["map"])

    def _describe(self, file: Any, content: FileContent) -> None:
        output = content.images[0]
        tags = _tags(output.selected.description.file_attributes | output.selected.attributes)
        given = output.attributes.common
        tags = {name: text for name, text in tags.items() if name not in given} | _given_tags(given)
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

    def _write_tiles(self, path: str, content: FileContent) -> None:
        """Write a file whose overviews, if it has any, follow its image."""
        rasterio = self.module()
        output = content.images[0]
        outer = output.layout.shape[:-2]
        with rasterio.open(path, "w", driver="GTiff", **self._options(content)) as file:
            self._describe(file, content)
            for region, values in content.pieces(output.levels[0]):
                planes = values.reshape(-1, *values.shape[-2:])
                first = 1 + int(np.ravel_multi_index((0, *region.start[:-2]), (1, *outer)))
                file.write(planes, list(range(first, first + len(planes))), window=tuple(region.spans[-2:]))
            if overviews := output.metadata["overviews"]:
                file.build_overviews(overviews, rasterio.enums.Resampling.average)

    def _check_overviews(self, path: str, count: int) -> None:
        """GDAL writes its last tiles and directories as it closes a file, and rasterio only logs an error then."""
        with self.module().open(path) as file:
            if len(file.overviews(1)) != count:
                raise ValueError("some of its overviews were not stored")

    def _move_overviews_forward(self, path: str, content: FileContent) -> None:
        """Write a file again in the order that makes it cloud-optimised: its directories, overviews and image."""
        # A copy would fill missing tiles with holes, and then look whole.
        self.check_whole(path)
        copy = require("rasterio.shutil", "geotiff", "Writing GeoTIFF").copy
        ordered = f"{path}-ordered"
        # GDAL must see the sidecar in which it may have put the CRS. That sidecar then serves the copy.
        with self.module().Env(GDAL_DISABLE_READDIR_ON_OPEN="FALSE"):
            copy(path, ordered, driver="GTiff", copy_src_overviews=True, **self._tile_options(content))
        os.replace(ordered, path)

    def write(self, path: str, content: FileContent) -> None:
        count = len(content.images[0].metadata["overviews"])
        with self.module().Env(**_GDAL), warnings.catch_warnings(action="ignore"):
            self._write_tiles(path, content)
            self._check_overviews(path, count)
            if count:
                self._move_overviews_forward(path, content)
                self._check_overviews(path, count)

    def check_whole(self, path: str) -> None:
        rasterio = self.module()
        levels = []
        with rasterio.Env(**_GDAL), rasterio.open(path, driver="GTiff") as file:
            levels.append(np.fromiter(_tile_spans(file), (np.int64, 2)))
            for level in range(len(file.overviews(1))):
                with rasterio.open(path, driver="GTiff", overview_level=level) as overview:
                    levels.append(np.fromiter(_tile_spans(overview), (np.int64, 2)))
        spans = np.concatenate(levels)
        offsets, sizes = spans[np.argsort(spans[:, 0])].T
        check_length(path, int(offsets[-1] + sizes[-1]))
        # After a write that failed, the next tile is written at the same offset.
        if not sizes.all() or (offsets[:-1] + sizes[:-1] > offsets[1:]).any():
            raise ValueError("some of its tiles are not stored")

    def read_provenance(self, path: str) -> str | None:
        rasterio = self.module()
        with rasterio.Env(**_GDAL), warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
            text: str | None = file.tags().get(PROVENANCE)
        return text

    def input_keys(self, images: Sequence[OutputImage], image: int, level: int) -> dict[str, Any]:
        return {"palette": "indices"} if images[image].metadata["colours"].palette else {}
