"""What GDAL says of a TIFF file: where it lies on a map, its bands' scales, names and colours, and its mask."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import pathlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from haloconv.array_io.files.array import FileArray
from haloconv.axes.axis import apart_from_map
from haloconv.base.extras import require
from haloconv.base.regular_files import check_regular
from haloconv.base.version import Correction
from haloconv.inputs.conventions import cf, georeferencing
from haloconv.inputs.formats.tiff_values import Noted
from haloconv.inputs.model.description import ControlPoint, Georeference
from haloconv.inputs.model.image import Image
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.grid import AxisMap
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, round_up
from haloconv_workers.steps.unpack import Unpack, storable

_WORLD_SUFFIXES = (".tfw", ".tifw", ".wld")
_ADDED_SUFFIXES = (".aux.xml", ".msk")
"""A world file's suffix replaces the TIFF file's own, and these are added to it."""
_TAGS = ("GeoKeyDirectoryTag", "ModelTiepointTag", "ModelTransformationTag", "RPCCoefficientTag", "GDAL_METADATA")
_CHUNK_PIXELS = 1 << 18
_LOOKED_AT_VALUES = 8 << 20
_ALPHA_WAS_DATA = Correction("0.3.0", "the transparent pixels of an alpha band were filtered as values")
COLOURS = "colours"
"""The key of a file's `BandColours` in `Description.extras`."""


class BandColours(NamedTuple):
    """How viewers show a GeoTIFF's bands."""

    names: tuple[str, ...]
    """GDAL's colour interpretation of each stored band, such as "red" or "alpha"."""
    dtype: str
    """The stored dtype. It says which alpha is opaque, and how long the palette is."""
    palette: dict[int, tuple[int, ...]] | None


def may_have_sidecars(folder: str) -> bool:
    """False if no TIFF file in a folder has a sidecar. That is quicker to ask than each file. Raises OSError."""
    return any(name.lower().endswith(_WORLD_SUFFIXES + _ADDED_SUFFIXES) for name in os.listdir(folder or "."))


def sidecars_of(path: str) -> tuple[str, ...]:
    """The world files, metadata and mask that lie beside a TIFF file, and that GDAL reads with it."""
    stem = os.path.splitext(path)[0]
    worlds = [stem + spelling for suffix in _WORLD_SUFFIXES for spelling in (suffix, suffix.upper())]
    return tuple(filter(os.path.exists, [*worlds, *(path + suffix for suffix in _ADDED_SUFFIXES)]))


def _has_mask(path: str, file: Any) -> bool:
    return any(series.keyframe.is_mask for series in file.series) or os.path.isfile(f"{path}.msk")


def is_for_gdal(path: str, file: Any) -> bool:
    return any(tag in file.pages.first.tags for tag in _TAGS) or _has_mask(path, file) or bool(sidecars_of(path))


@contextlib.contextmanager
def _open(path: str, level: int = 0) -> Iterator[Any]:
    rasterio = require("rasterio", "geotiff", "A GeoTIFF's map, scale and mask")
    for sidecar in (*sidecars_of(path), f"{path}.ovr"):
        check_regular(sidecar)
    # GDAL takes any format as a mask, and some of those lead to other files and to servers.
    with contextlib.suppress(FileNotFoundError), open(f"{path}.msk", "rb") as mask:
        if mask.read(2) not in (b"II", b"MM"):
            raise JobError(f"{path}.msk is not a TIFF file.", "Remove it, or make the mask again.")
    overview = {"overview_level": level - 1} if level else {}
    with rasterio.Env(), rasterio.DatasetReader(pathlib.Path(path).absolute(), driver="GTiff", **overview) as source:
        yield source


def _alpha_band(source: Any) -> int | None:
    """The number of the band that GDAL takes as the mask of the others."""
    return source.count if "alpha" in {flag.name for flag in source.mask_flag_enums[0]} else None


@dataclass(frozen=True)
class GdalArray(FileArray):
    """Floats, with NaN where GDAL's mask has holes. Its member is its series and its level."""

    band_axis: int | None
    is_masked: bool
    bands: tuple[Unpack, ...]
    """What each band's values mean, if the bands differ in that."""

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        def read(region: Region) -> Array:
            spans = list(region.spans)
            bands = range(1) if self.band_axis is None else range(*spans.pop(self.band_axis))
            numbers = [band + 1 for band in bands]
            # GDAL's handles are not safe on several threads, and keep what they decode until they are closed.
            with _open(self.name, self.member[1]) as source:
                stored = source.read(numbers, window=tuple(spans))
                values = stored.astype(self.dtype)
                if self.is_masked:
                    # GDAL gives an alpha band no mask of its own. It has the holes that it gives the first band.
                    masked_as = [1 if number == _alpha_band(source) else number for number in numbers]
                    values[source.read_masks(masked_as, window=tuple(spans)) == 0] = np.nan
            for plane, stored_plane, unpack in zip(values, stored, self.bands[bands.start :]):
                plane *= unpack.scale
                plane += unpack.offset
                plane[unpack.holes(stored_plane)] = np.nan
            return values[0] if self.band_axis is None else np.moveaxis(values, 0, self.band_axis)

        return read


def _georeference(source: Any, rows: int, columns: int, shape: Shape) -> Georeference | None:
    points, points_crs = source.gcps
    transform = None if source.transform.is_identity else tuple(source.transform)[:6]
    if not (transform or points or source.rpcs):
        return None
    crs = source.crs or points_crs
    controls = tuple(ControlPoint(point.row, point.col, point.x, point.y, point.z or 0.0) for point in points)
    georeference = Georeference(
        rows, columns, crs.to_wkt() if crs else None, transform, controls, source.rpcs and source.rpcs.to_dict()
    )
    return georeferencing.moved(
        georeference, AxisMap(source.height / shape[rows]), AxisMap(source.width / shape[columns])
    )


def _gdal_array(image: Image, letters: str, is_masked: bool, bands: tuple[Unpack, ...]) -> GdalArray:
    array = image.array
    if not isinstance(array, FileArray) or letters not in ("YX", "YXS", "SYX") or array.member[0] != 0:
        raise JobError(f"{array.name} has several pages with masks or scales.", "Save each as a file of its own.")
    chunks = list(array.chunks)
    rows, columns = letters.index("Y"), letters.index("X")
    chunks[columns] = min(array.shape[columns], round_up(math.isqrt(_CHUNK_PIXELS), chunks[columns]))
    chunks[rows] = min(array.shape[rows], round_up(max(1, _CHUNK_PIXELS // chunks[columns]), chunks[rows]))
    return GdalArray(
        array.name,
        array.shape,
        np.result_type(array.dtype, np.float32),
        tuple(chunks),
        math.nan,
        array.member,
        f"{array.description}, {'masked' if is_masked else 'scaled by band'}",
        letters.index("S") if "S" in letters else None,
        is_masked,
        bands,
        reading=f"masked {is_masked}, bands {[[band.nodata, band.scale, band.offset] for band in bands]}",
    )


def _may_mask(source: Any) -> bool:
    """Whether it has a mask or an alpha band that may hide a pixel. A small one is read to see that."""
    if not {flag.name for band in source.mask_flag_enums for flag in band} - {"nodata", "all_valid"}:
        return False
    is_small = source.count * source.height * source.width <= _LOOKED_AT_VALUES
    return not is_small or not source.read_masks().all()


def _with_values(image: Image, source: Any, letters: str, spec: Input) -> Image:
    dtype = image.array.dtype
    # A file beside it may give the value too.
    beside = () if source.nodata is None or image.unpack.nodata else (storable(source.nodata, dtype),)
    nodata = (*image.unpack.nodata, *(value for value in beside if value is not None and value == value))
    bands = tuple(Unpack(nodata, scale, offset) for scale, offset in zip(source.scales, source.offsets))
    is_masked = spec.nodata != "none" and _may_mask(source)
    if is_masked and _alpha_band(source):
        image = dataclasses.replace(image, corrections=(*image.corrections, _ALPHA_WAS_DATA))
    if len(set(bands)) == 1:
        array = _gdal_array(image, letters, True, ()) if is_masked else image.array
        return dataclasses.replace(image, array=array, unpack=bands[0])
    given = None if spec.nodata in (None, "none") else storable(spec.nodata, dtype)
    holes = () if spec.nodata == "none" else nodata if given is None else (*nodata, given)
    bands = tuple(dataclasses.replace(band, nodata=holes) for band in bands)
    array = _gdal_array(image, letters, is_masked, bands)
    return dataclasses.replace(image, array=array, unpack=Unpack(), has_job_nodata=True, applied_packings=bands)


def _colours(source: Any, spec: Input) -> BandColours | None:
    names = tuple(colour.name for colour in source.colorinterp)
    if names == ("palette",):
        return BandColours(names, source.dtypes[0], source.colormap(1)) if spec.palette == "indices" else None
    # GDAL names the colours that it would convert these inks to.
    is_cmyk = source.tags(ns="IMAGE_STRUCTURE").get("SOURCE_COLOR_SPACE") == "CMYK"
    return None if is_cmyk or set(names) <= {"gray", "undefined"} else BandColours(names, source.dtypes[0], None)


def _described(image: Image, source: Any, letters: str, spec: Input) -> Image:
    rows, columns = letters.index("Y"), letters.index("X")
    axes = image.axes
    if georeference := _georeference(source, rows, columns, image.array.shape):
        axes = georeferencing.with_pixel_sizes(axes, georeference, image.array.shape)
        axes = apart_from_map(axes, {rows, columns}, "a map's axes")
    if all(source.descriptions):
        axes = tuple(axis._replace(labels=source.descriptions) if a == "S" else axis for a, axis in zip(letters, axes))
    name = source.descriptions[0] if source.count == 1 else None
    extras = image.description.extras | ({COLOURS: colours} if (colours := _colours(source, spec)) else {})
    description = dataclasses.replace(
        image.description, name=name, georeference=georeference, file_attributes=source.tags(), extras=extras
    )
    units = {"units": source.units[0]} if source.units[0] and len(set(source.units)) == 1 else {}
    attributes = image.attributes | units | cf.nan_marker(source.nodata)
    return dataclasses.replace(image, axes=axes, attributes=attributes, description=description)


def with_gdal_metadata(image: Image, file: Any, series: Any, spec: Input) -> Noted:
    """Without rasterio, a file is read only if that can't change its values. Raises JobError."""
    path = image.array.name
    image = dataclasses.replace(image, sidecars=sidecars_of(path))
    try:
        require("rasterio", "geotiff", f"Reading the map, scale and mask of {path}")
    except JobError as error:
        stated = str(file.pages.first.tags.valueof("GDAL_METADATA"))
        if _has_mask(path, file) or 'role="scale"' in stated or 'role="offset"' in stated:
            raise
        return image, (f"The map is not read. {error.cause} {error.remedy}",)
    with warnings.catch_warnings(action="ignore"), _open(path) as source:
        return _with_values(_described(image, source, series.axes, spec), source, series.axes, spec), ()
