"""Decides which colours the bands of a GeoTIFF output are shown in."""

from __future__ import annotations

from typing import NamedTuple

from haloconv.inputs.formats.geotiff import COLOURS, BandColours
from haloconv.outputs.image import ImageRequest

_RGB = ("red", "green", "blue")


class Colouring(NamedTuple):
    names: tuple[str, ...] = ()
    """GDAL's colour interpretation of each band. It is empty for plain values."""
    palette: dict[int, tuple[int, ...]] | None = None

    @property
    def photometric(self) -> str:
        """The TIFF's photometric interpretation. Programs other than GDAL know the colours only from this."""
        return "palette" if self.palette else "rgb" if self.names[:3] == _RGB else "minisblack"


def colouring(request: ImageRequest) -> Colouring:
    """The colours of the selected bands. An alpha band and a palette hold only for values like the input's."""
    image = request.image
    georeference = image.description.georeference
    if georeference is None or request.result_names:
        return Colouring()
    bands = [axis for axis in range(len(image.axes)) if axis not in (georeference.row_axis, georeference.column_axis)]
    stored: BandColours | None = image.description.extras.get(COLOURS)
    if stored is None:
        return Colouring(_RGB) if [request.selected.axes[axis].labels for axis in bands] == [_RGB] else Colouring()
    keeps_values = request.quantity in ("stored", "same")
    if stored.palette:
        is_valid = keeps_values and request.dtype.name == stored.dtype and not bands
        return Colouring(stored.names, stored.palette) if is_valid else Colouring()
    if [image.array.shape[axis] for axis in bands] != [len(stored.names)] or bands[
        0
    ] in request.result_grid.changed_axes:
        return Colouring()
    keeps_alpha = keeps_values and (request.dtype.name == stored.dtype or request.dtype.kind == "f")
    names = [stored.names[band] for band in image.indices(bands[0])]
    return Colouring(tuple("undefined" if name == "alpha" and not keeps_alpha else name for name in names))
