"""Every input format, in the order in which they are asked whether a path is theirs."""

from __future__ import annotations

import dataclasses
import math

from haloconv.array_io.files.sharing import parsed_once
from haloconv.array_io.zarr.nodes import read_node
from haloconv.axes.doubtful_sizes import with_placeholders_marked
from haloconv.base import limits
from haloconv.base.amounts import format_shape
from haloconv.base.regular_files import check_regular, open_regular
from haloconv.inputs.formats import (
    bigdataviewer,
    fits,
    hdf5,
    imaris,
    mrc,
    n5,
    netcdf,
    nifti,
    npy,
    precomputed,
    tiff,
    tiff_planes,
    vrt,
)
from haloconv.inputs.formats.protocol import InputFormat, reporting_damage
from haloconv.inputs.formats.zarr_stores import open_zarr
from haloconv.inputs.model.image import Dataset
from haloconv.settings.input import Input
from haloconv.stores.folder import Folder
from haloconv.stores.store import Store
from haloconv_workers.core.errors import JobError

FORMATS = (
    tiff.TIFF,
    imaris.IMARIS,
    bigdataviewer.BIGDATAVIEWER,
    vrt.VRT,
    hdf5.HDF5,
    netcdf.NETCDF3,
    fits.FITS,
    npy.NPY,
    nifti.NIFTI,
    mrc.MRC,
)
STORE_FORMATS = (
    bigdataviewer.BIGDATAVIEWER_N5,
    n5.N5,
    precomputed.PRECOMPUTED,
    tiff_planes.TIFF_PLANES,
)
"""Beside Zarr, which comes first."""
NAMES = ", ".join(entry.name for entry in FORMATS)
_HEAD_BYTES = 520


def file_format(path: str) -> InputFormat | None:
    with open_regular(path) as file:
        head = file.read(_HEAD_BYTES)
    with reporting_damage(path):
        return next((entry for entry in FORMATS if entry.recognises(path, head)), None)


def _with_placeholders_marked(dataset: Dataset) -> Dataset:
    images = (dataclasses.replace(image, axes=with_placeholders_marked(image.axes)) for image in dataset.images)
    return dataclasses.replace(dataset, images=tuple(images))


def open_file(spec: Input) -> Dataset:
    """Raises JobError or OSError."""
    found = parsed_once(("format", spec.path), lambda: file_format(spec.path))
    if found is None:
        raise JobError(f"{spec.path} is not Zarr, a zipped Zarr, or one of {NAMES}.", "Convert it to one of them.")
    with reporting_damage(spec.path):
        return _with_placeholders_marked(found.open(spec))


def _with_checked_chunks(dataset: Dataset) -> Dataset:
    """Raises JobError if metadata claims chunks or shards that are larger than any array can be."""
    for image in dataset.images:
        objects = image.array.objects
        if max(objects, default=0) > limits.AXIS_LENGTH or math.prod(objects) > limits.VOXELS:
            raise JobError(
                f"{image.array.name} has chunks or shards of {format_shape(objects)}, over the limit of 2^40 voxels "
                "along an axis and 2^60 in all.",
                "Check its metadata.",
            )
    return dataset


def open_in_store(store: Store, spec: Input) -> Dataset:
    """Raises JobError or OSError. The Zarr reader explains a path that holds nothing known."""
    if isinstance(store, Folder):
        check_regular(store.name)
    others = () if read_node(store) else STORE_FORMATS
    if (found := next((entry for entry in others if entry.recognises(store)), None)) is None:
        return _with_placeholders_marked(_with_checked_chunks(open_zarr(store, spec)))
    with reporting_damage(store.name):
        return _with_placeholders_marked(_with_checked_chunks(found.open(store, spec)))
