"""Every output format, in the order in which they are asked whether a job is theirs."""

from __future__ import annotations

from haloconv.inputs.image import Dataset
from haloconv.outputs.formats.ome_zarr import OmeZarr
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.formats.xarray_store import XarrayZarr
from haloconv.outputs.formats.zarr_array import PlainZarr
from haloconv.settings.output import Output

FORMATS: tuple[OutputFormat, ...] = (XarrayZarr(), OmeZarr(), PlainZarr())


def choose_format(spec: Output, dataset: Dataset) -> OutputFormat:
    return next(entry for entry in FORMATS if entry.is_chosen(spec, dataset))
