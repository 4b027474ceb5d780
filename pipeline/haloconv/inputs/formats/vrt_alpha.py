"""The alpha band that `gdalbuildvrt -addalpha` adds to a VRT. It is opaque wherever a source covers the ground."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np

from haloconv.array_io.files.array import FileArray
from haloconv.inputs.formats.geotiff import COLOURS
from haloconv.inputs.model.image import Image
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.steps.unpack import Unpack

_OPAQUE = 255
_CONSTANT = {"ScaleRatio": "0", "ScaleOffset": str(_OPAQUE)}
"""How GDAL writes a source that is opaque whatever its values are."""
_MASK = "mask,"
"""How the number of a source's band begins if that band's mask is meant."""


@dataclass(frozen=True)
class Opacity(FileArray):
    """An array of a tile's shape that is opaque, but for a 0 at each hole of `masked`."""

    masked: FileArray | None
    unpack: Unpack

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        read = self.masked.opened(files) if self.masked else None

        def opacity(region: Region) -> Array:
            alpha = np.full(region.shape, _OPAQUE, self.dtype)
            if read:
                values = read(region)
                alpha[self.unpack.holes(values) | np.isnan(values)] = 0
            return alpha

        return opacity


def band_colours(tile: Image) -> tuple[str, ...]:
    colours = tile.description.extras.get(COLOURS)
    return tuple(colours.names) if colours else ()


def added_alpha(source: Element, tile: Image) -> tuple[Element, Image] | None:
    """An alpha band's source as a plain copy from an image of opacities. None if gdalbuildvrt didn't add the band."""
    array = tile.array
    band = source.findtext("SourceBand", "1")
    is_constant = all(source.findtext(key) == text for key, text in _CONSTANT.items())
    is_mask = band.startswith(_MASK) and "alpha" not in band_colours(tile)
    if is_constant == is_mask or source.find("NODATA") is not None or not isinstance(array, FileArray):
        return None
    plain = Element(source.tag)
    replaced = ("SourceBand", *(_CONSTANT if is_constant else ()))
    plain.extend(child for child in source if child.tag not in replaced)
    plain.append(number := Element("SourceBand"))
    number.text = band.removeprefix(_MASK)
    masked = array if is_mask or source.findtext("UseMaskBand") == "true" else None
    common = array.name, array.shape, np.dtype(np.uint8), array.chunks, 0, array.member, array.description
    opacity = Opacity(*common, masked, tile.unpack, reading="mask" if masked else "opaque")
    description = dataclasses.replace(tile.description, extras={})
    unpack = Unpack((0,) if masked else ())
    return plain, dataclasses.replace(tile, array=opacity, unpack=unpack, description=description, has_job_nodata=True)
