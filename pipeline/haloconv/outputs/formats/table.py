"""Every output format, in the order in which they are asked whether a job is theirs."""

from __future__ import annotations

from haloconv.inputs.image import Dataset
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.formats.fits import Fits
from haloconv.outputs.formats.geotiff import GeoTiff
from haloconv.outputs.formats.imagej_tiff import ImageJTiff
from haloconv.outputs.formats.mrc import Mrc
from haloconv.outputs.formats.netcdf import Netcdf
from haloconv.outputs.formats.ome_tiff import OmeTiff
from haloconv.outputs.formats.ome_zarr import OmeZarr
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.formats.xarray_store import XarrayZarr
from haloconv.outputs.formats.zarr_array import PlainZarr
from haloconv.settings.output import Output

FILE_FORMATS: tuple[FileFormat, ...] = (OmeTiff(), GeoTiff(), ImageJTiff(), Fits(), Netcdf(), Mrc())
FORMATS: tuple[OutputFormat, ...] = (*FILE_FORMATS, XarrayZarr(), OmeZarr(), PlainZarr())
SUFFIXES = tuple(dict.fromkeys(entry.suffixes[0] for entry in FILE_FORMATS))
"""The usual one of each format."""


def file_formats(path: str) -> list[FileFormat]:
    """The formats that a path's suffix may stand for. There are none for a Zarr store."""
    return [entry for entry in FILE_FORMATS if path.lower().endswith(entry.suffixes)]


def choose_format(spec: Output, dataset: Dataset) -> OutputFormat:
    return next(entry for entry in FORMATS if entry.is_chosen(spec, dataset))
