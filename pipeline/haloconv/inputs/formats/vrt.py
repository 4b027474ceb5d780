"""GDAL's virtual rasters, as mosaics of TIFF files.

GDAL is never given the file, since a VRT can make it run code and reach servers. haloconv reads the XML, and opens
each source as it opens a job's input. So it takes only a VRT that copies pixels, as gdalbuildvrt and gdal_translate
write one.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from xml.etree import ElementTree

import numpy as np

from haloconv.array_io.mosaic import Piece
from haloconv.axes.axis import Axis
from haloconv.base import limits
from haloconv.base.extras import require
from haloconv.base.regular_files import open_regular
from haloconv.base.urls import is_url, redacted
from haloconv.inputs.formats.geotiff import COLOURS, BandColours
from haloconv.inputs.formats.geotiff_tiles import ON_GRID, on_map, open_tile, tile_axes
from haloconv.inputs.formats.pieces import with_pieces
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.formats.tiff import TIFF_MAGIC
from haloconv.inputs.formats.tiff_twins import TiffOpener
from haloconv.inputs.formats.vrt_alpha import added_alpha, band_colours
from haloconv.inputs.formats.xml_root import may_be_xml, root_name
from haloconv.inputs.model.description import Description, Georeference
from haloconv.inputs.model.image import Dataset, Image
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.unpack import Unpack, storable

Element = ElementTree.Element
_OpenSource = Callable[[str], Image]

_TRANSLATE = "Turn it into one GeoTIFF with gdal_translate."
_COPYING_SOURCES = ("SimpleSource", "ComplexSource")
_COPYING_KEYS = ("SourceFilename", "SourceBand", "SourceProperties", "SrcRect", "DstRect", "NODATA", "UseMaskBand")
_DTYPES = {"Byte": "uint8", "CInt16": "complex64", "CFloat32": "complex64", "CFloat64": "complex128"}
"""GDAL's names of dtypes, where they are not NumPy's."""


def _source_path(vrt: str, source: Element) -> str:
    element = source.find("SourceFilename")
    name = "" if element is None else element.text or ""
    if is_url(name) or name.startswith("/vsi"):
        shown = redacted(name[name.find("/", 1) + 1 :] if name.startswith("/vsi") else name).partition("?")[0]
        raise JobError(f"{vrt} takes pixels from {shown}, which is no local file.", "Copy its sources to this disk.")
    # Without relativeToVRT, GDAL looks in the folder that it runs in.
    is_relative = element is not None and element.get("relativeToVRT", element.get("relativetoVRT")) == "1"
    return os.path.abspath(os.path.join(os.path.dirname(os.path.realpath(vrt)), name) if is_relative else name)


def _open_source(vrt: str, opener: TiffOpener, spec: Input, path: str) -> Image:
    if not os.path.isfile(path):
        raise JobError(f"{vrt} takes pixels from {path}, which is not a file.", "Restore it, or build the VRT again.")
    with open_regular(path) as file:
        if file.read(4) not in TIFF_MAGIC:
            raise JobError(f"{vrt} takes pixels from {path}, which is not a TIFF file.", _TRANSLATE)
    return open_tile(path, opener, spec)


def _rectangle(vrt: str, source: Element, tag: str, default: Shape) -> Region:
    """The rows and columns of a source's SrcRect or DstRect."""
    if (element := source.find(tag)) is None:
        return Region.whole(default)
    row, column, height, width = (float(element.attrib[key]) for key in ("yOff", "xOff", "ySize", "xSize"))
    edges = np.array([[row, row + height], [column, column + width]])
    if not np.abs(edges - edges.round()).max() <= ON_GRID:
        raise JobError(f"{vrt} resamples {source.findtext('SourceFilename')}, which is off its grid.", _TRANSLATE)
    return Region.of([(round(start), round(stop)) for start, stop in edges.tolist()])


def _unpack(vrt: str, band: Element, source: Element, tile: Image, spec: Input) -> Unpack:
    """What a source's values mean. The holes of its own file count beside those that the VRT states."""
    dtype = tile.array.dtype
    stated = Unpack((), float(band.findtext("Scale") or 1), float(band.findtext("Offset") or 0))
    own = dataclasses.replace(tile.unpack, nodata=(), valid=None)
    if tile.has_job_nodata:
        # The tile's bands differ in scale, so its reader has unpacked them already.
        return tile.unpack
    if Unpack() not in (stated, own) and not np.allclose([stated.scale, stated.offset], [own.scale, own.offset]):
        raise JobError(f"{vrt} and its source {tile.array.name} state different scales.", "Build the VRT again.")
    texts = () if spec.nodata == "none" else (source.findtext("NODATA"), band.findtext("NoDataValue"))
    marked = (storable(float(text), dtype) for text in texts if text)
    nodata = dict.fromkeys([*tile.unpack.nodata, *(value for value in marked if value is not None and value == value)])
    return dataclasses.replace(stated if own == Unpack() else own, nodata=tuple(nodata))


def _check_copies(vrt: str, band: Element, source: Element, tile: Image) -> None:
    """Refuse a source whose values GDAL would change."""
    others = [child.tag for child in source if child.tag not in _COPYING_KEYS]
    if source.tag not in _COPYING_SOURCES or others or not source.findtext("SourceBand", "1").isdecimal():
        what = (*others, source.tag)[0]
        raise JobError(f"{vrt} computes its values from {tile.array.name} (see its {what}).", _TRANSLATE)
    name = band.get("dataType", "Byte")
    stored = colours.dtype if (colours := tile.description.extras.get(COLOURS)) else tile.array.dtype
    is_read_as_floats = tile.array.fill != tile.array.fill
    if not is_read_as_floats and not np.can_cast(stored, _DTYPES.get(name, name.lower())):
        raise JobError(f"{vrt} converts the {stored} of {tile.array.name} to {name}.", _TRANSLATE)


def _check_alpha(vrt: str, source: Element, tile: Image) -> None:
    """Refuse an alpha band that its source doesn't take for one. Only a source's own makes holes in the other bands."""
    alphas = [str(number) for number, colour in enumerate(band_colours(tile), 1) if colour == "alpha"]
    if source.findtext("SourceBand", "1") not in alphas:
        raise JobError(f"{vrt} makes an alpha band of values in {tile.array.name} that are none there.", _TRANSLATE)


def _pieces(spec: Input, bands: list[Element], shape: Shape, open_source: _OpenSource) -> Iterator[tuple[Piece, Image]]:
    vrt = spec.path
    for index, band in enumerate(bands):
        for source in (child for child in band if child.tag.endswith("Source")):
            tile = open_source(_source_path(vrt, source))
            is_alpha = (band.findtext("ColorInterp") or "").lower() == "alpha"
            if is_alpha and (added := added_alpha(source, tile)):
                source, tile = added
            elif is_alpha and index and spec.nodata != "none":
                _check_alpha(vrt, source, tile)
            _check_copies(vrt, band, source, tile)
            axes = tuple(None if axis is None else axis + len(shape) - 2 for axis in tile_axes(tile, 2))
            lengths = dict(zip(axes, tile.array.shape))
            size = lengths[len(shape) - 2], lengths[len(shape) - 1]
            taken, filled = _rectangle(vrt, source, "SrcRect", size), _rectangle(vrt, source, "DstRect", size)
            if taken.shape != filled.shape:
                raise JobError(f"{vrt} resamples {tile.array.name} to another pixel size.", _TRANSLATE)
            if not 1 <= (number := int(source.findtext("SourceBand", "1"))) <= lengths.get(None, 1):
                raise JobError(f"{vrt} takes band {number} of {tile.array.name}, which has none.", "Build it again.")
            shift = [to - start for to, start in zip(filled.start, taken.start)]
            filled = filled.intersection(Region.whole(size).moved(shift)).intersection(Region.whole(shape[-2:]))
            corner = tuple(
                number - 1 if a is None else filled.start[a - len(shape)] - shift[a - len(shape)] for a in axes
            )
            region = Region.of([(index, index + 1), *filled.spans][-len(shape) :])
            if region.size:
                yield Piece(tile.array, _unpack(vrt, band, source, tile, spec), region, axes, corner), tile


def _georeference(vrt: str, root: Element, ndim: int) -> Georeference | None:
    if root.find("GCPList") is not None:
        raise JobError(f"{vrt} is placed by control points.", _TRANSLATE)
    if not (text := root.findtext("GeoTransform")):
        return None
    c, a, b, f, d, e = map(float, text.split(","))
    # GDAL would also take a path or a URL here, and fetch the system from there.
    system = require("rasterio.crs", "geotiff", "A VRT's map").CRS
    stated = (root.findtext("SRS") or "").strip()
    code = re.fullmatch(r"EPSG:(\d+)", stated, re.IGNORECASE)
    crs = (system.from_epsg(int(code[1])) if code else system.from_wkt(stated)).to_wkt() if stated else None
    return Georeference(ndim - 2, ndim - 1, crs, (a, b, c, d, e, f))


def _check_masks(vrt: str, root: Element, sources: set[str]) -> None:
    """Refuse a mask that says more than the masks of the sources do. Those are read with each source."""
    for source in (child for band in root.iterfind(".//MaskBand/*") for child in band if child.tag.endswith("Source")):
        if not source.findtext("SourceBand", "").startswith("mask") or _source_path(vrt, source) not in sources:
            raise JobError(f"{vrt} has a mask of its own.", _TRANSLATE)


def _description(root: Element, bands: list[Element], first: Image) -> Description:
    colours = tuple((band.findtext("ColorInterp") or "undefined").lower() for band in bands)
    stored = first.description.extras.get(COLOURS)
    is_coloured = not set(colours) <= {"gray", "undefined", "palette"}
    extras = {COLOURS: BandColours(colours, stored.dtype if stored else first.array.dtype.name, None)}
    tags = root.iterfind("Metadata")
    return Description(
        bands[0].findtext("Description") if len(bands) == 1 else None,
        file_attributes={item.attrib["key"]: item.text or "" for own in tags if not own.get("domain") for item in own},
        extras=extras if is_coloured else {COLOURS: stored} if stored and colours == ("palette",) else {},
    )


def _open_dataset(spec: Input) -> Dataset:
    vrt = spec.path
    if os.path.getsize(vrt) > limits.VRT_BYTES:
        raise JobError(f"{vrt} is over the limit of {limits.VRT_BYTES:,} bytes.", "Split the mosaic.")
    with open_regular(vrt) as file:
        root = ElementTree.parse(file).getroot()
    bands = root.findall("VRTRasterBand")
    kinds = {element.get("subClass") for element in (root, *bands)} - {None, "VRTSourcedRasterBand"}
    if kinds or not bands:
        raise JobError(f"{vrt} is no plain mosaic, but a {next(iter(kinds), 'VRT without bands')}.", _TRANSLATE)
    if any(band.find("ColorTable") is not None for band in bands) and spec.palette != "indices":
        raise JobError(
            f"{vrt} has a palette.", "Expand it with gdal_translate -expand rgb, or set input.palette to indices."
        )
    shape: Shape = len(bands), int(root.attrib["rasterYSize"]), int(root.attrib["rasterXSize"])
    shape = shape[1:] if len(bands) == 1 else shape
    tile_spec = spec.model_copy(update={"palette": "indices", "series": None, "level": None})
    open_source = functools.cache(functools.partial(_open_source, vrt, TiffOpener(tile_spec), tile_spec))
    found = list(_pieces(spec, bands, shape, open_source))
    if not found or math.prod(shape) > limits.VOXELS:
        raise JobError(f"{vrt} has no source within its bounds, or an absurd size.", "Build the VRT again.")
    _check_masks(vrt, root, {tile.array.name for _, tile in found})

    first = found[0][1]
    units = {band.findtext("UnitType") for band in bands}
    attributes = {"units": unit} if len(units) == 1 and (unit := units.pop()) else {}
    names = tuple(band.findtext("Description") or "" for band in bands)
    axes = (Axis("c", "channel", labels=names if all(names) else ()), Axis("y"), Axis("x"))[-len(shape) :]
    sidecars = (vrt, *dict.fromkeys(path for _, tile in found for path in tile.sidecars))
    image = Image(first.array, axes, attributes, description=_description(root, bands, first), sidecars=sidecars)
    image = with_pieces(image, vrt, shape, [piece for piece, _ in found])
    return Dataset("VRT", (on_map(image, axes, _georeference(vrt, root, len(shape))),), vrt, chosen_by=())


VRT = InputFormat("VRT", lambda path, head: may_be_xml(head) and root_name(path) == "VRTDataset", _open_dataset)
