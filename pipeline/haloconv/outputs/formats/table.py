"""Every output format, in the order in which they are asked whether a job is theirs."""

from __future__ import annotations

import os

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
from haloconv.stores.store import LEDGER, METADATA

FILE_FORMATS: tuple[FileFormat, ...] = (OmeTiff(), GeoTiff(), ImageJTiff(), Fits(), Netcdf(), Mrc())
ZARR_FORMATS: tuple[OutputFormat, ...] = (XarrayZarr(), OmeZarr(), PlainZarr())
SUFFIXES = tuple(dict.fromkeys(entry.suffixes[0] for entry in FILE_FORMATS))
"""The usual one of each format."""


def holds_zarr(path: str) -> bool:
    """A store that is there already, finished or not, stays one whatever its name."""
    return any(os.path.exists(os.path.join(path, name)) for name in (LEDGER, *METADATA))


def file_formats(path: str) -> list[FileFormat]:
    """The formats that a path's suffix may stand for. There are none for a Zarr store."""
    return [entry for entry in FILE_FORMATS if path.lower().endswith(entry.suffixes) and not holds_zarr(path)]


def choose_format(spec: Output, dataset: Dataset) -> OutputFormat:
    return next(entry for entry in (*file_formats(spec.path), *ZARR_FORMATS) if entry.is_chosen(spec, dataset))
