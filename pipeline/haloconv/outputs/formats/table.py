"""Lists every output format. A job gets the first one that suits its path and its input."""

from __future__ import annotations

import os
import re

from haloconv.inputs.model.image import Dataset
from haloconv.outputs.formats.csv_table import Csv
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.formats.fits import Fits
from haloconv.outputs.formats.geotiff import GeoTiff
from haloconv.outputs.formats.imagej_tiff import ImageJTiff
from haloconv.outputs.formats.mrc import Mrc
from haloconv.outputs.formats.netcdf import Netcdf
from haloconv.outputs.formats.ome_tiff import OmeTiff
from haloconv.outputs.formats.ome_zarr import OmeZarr
from haloconv.outputs.formats.parquet import Parquet
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.formats.table_format import TableFormat
from haloconv.outputs.formats.xarray_store import XarrayZarr
from haloconv.outputs.formats.zarr_array import PlainZarr
from haloconv.settings.output import Output
from haloconv.stores.store import LEDGER, METADATA

FILE_FORMATS: tuple[FileFormat, ...] = (OmeTiff(), GeoTiff(), ImageJTiff(), Fits(), Netcdf(), Mrc())
TABLE_FORMATS: tuple[TableFormat, ...] = (Csv(), Parquet())
ZARR_FORMATS: tuple[OutputFormat, ...] = (XarrayZarr(), OmeZarr(), PlainZarr())
SUFFIXES = tuple(dict.fromkeys(entry.suffixes[0] for entry in FILE_FORMATS))
"""The usual suffix of each file format for images."""
_UNWRITTEN_SUFFIX = re.compile(
    r"""\.(
        tsv|txt|json|xml|xlsx?|npy|npz|mat|pkl|raw|bin|dat                  # tables and dumps
        |zip|tar|tgz|gz|bz2|xz|zst|fz                                       # archives
        |png|jpe?g|jp2|gif|bmp|webp|exr|pdf|svg|avi|mp4|mov                 # pictures and films
        |h5|hdf5?|he5|n5|precomputed|ims|czi|nd2|lif|lsm|oib|oir|dv|svs     # microscopy
        |btf|tf2|tf8|stk|dm3|dm4|em|rec|st|ccp4                             # kinds of TIFF, and electron microscopy
        |nii|nrrd|nhdr|mha|mhd|dcm|mgz|vtk|vti                              # medical images
        |asdf|vrt|gpkg|img|asc|grd|grib2?|grb2?|cdf|nc3|cog|gtiff?|geotiff?|se?gy  # astronomy and geoscience
    )/*$""",
    re.VERBOSE | re.IGNORECASE,
)


def is_named_for_unwritten_format(path: str) -> bool:
    """Tell if a path has the suffix of a well-known format that haloconv doesn't write."""
    return bool(_UNWRITTEN_SUFFIX.search(path)) and not file_formats(path)


def holds_zarr(path: str) -> bool:
    """Tell if a Zarr store lies at a path. Finished or not, it stays a Zarr store whatever its suffix."""
    return any(os.path.exists(os.path.join(path, name)) for name in (LEDGER, *METADATA))


def file_formats(path: str) -> list[FileFormat]:
    """The formats that a path's suffix may stand for. There are none for a Zarr store."""
    formats = (*FILE_FORMATS, *TABLE_FORMATS)
    return [entry for entry in formats if path.lower().endswith(entry.suffixes) and not holds_zarr(path)]


def choose_format(spec: Output, dataset: Dataset) -> OutputFormat:
    """The format of an output of this input."""
    return next(entry for entry in (*file_formats(spec.path), *ZARR_FORMATS) if entry.is_chosen(spec, dataset))
