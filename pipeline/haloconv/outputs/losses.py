"""Says what an output drops of its input's description, and how to keep it."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import Literal

from haloconv.array_io.zarr_array import ZarrArray
from haloconv.inputs.image import Image
from haloconv.outputs.image import OutputImage

Feature = Literal["map projection", "map attributes", "coordinates", "FITS header", "voxel sizes", "channel names"]

_REMEDIES: dict[Feature, str] = {
    "map projection": "Set output.format to xarray, or end the path in .tif or .nc",
    "map attributes": "Set output.format to xarray, or end the path in .tif or .nc",
    "coordinates": "Set output.format to xarray, or end the path in .nc",
    "FITS header": "End the path in .fits",
    "voxel sizes": "Set output.format to ome-zarr, or end the path in .ome.tif",
    "channel names": "Set output.format to ome-zarr, or end the path in .ome.tif",
}


def has_map_in_attributes(image: Image) -> bool:
    """As a GeoZarr array on its own has."""
    description = image.description
    return isinstance(image.array, ZarrArray) and bool(description.georeference) and not description.coordinates


def _features(image: Image) -> Iterator[Feature]:
    """Voxel sizes and names that follow from coordinates or from a header don't count again."""
    description = image.description
    if description.georeference:
        yield "map attributes" if has_map_in_attributes(image) else "map projection"
    if description.coordinates:
        yield "coordinates"
    if description.fits:
        yield "FITS header"
    if not (description.georeference or description.coordinates or description.fits):
        if any(axis.spacing for axis in image.axes):
            yield "voxel sizes"
        if any(axis.labels for axis in image.axes):
            yield "channel names"


def gdal_warnings(output: OutputImage) -> list[str]:
    """For a Zarr output that keeps its map."""
    if not output.selected.description.georeference or not output.layout.compression.checksum:
        return []
    return ["GDAL, and so QGIS, can't read Zarr chunks that carry a checksum. For them, set output.checksum: false."]


def loss_warnings(image: Image, kind: str, kept: Set[Feature]) -> list[str]:
    lost = [feature for feature in _features(image) if feature not in kept]
    if not lost:
        return []
    remedy = _REMEDIES["coordinates" if "coordinates" in lost else lost[0]]
    return [f"The output ({kind}) drops the input's {' and '.join(lost)}. {remedy}, to keep that."]
