"""What BigDataViewer and Imaris share: HDF5 files with a data set for each time, channel and level."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.files.hdf5_chunks import Hdf5Array, chunks_of
from haloconv.array_io.files.hdf5_file import load_filters, shared_hdf5
from haloconv.array_io.files.stack import FileStack
from haloconv.base.amounts import format_shape
from haloconv.inputs.model.image import Dataset
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def holds(path: str, head: bytes, test: Callable[[Any], bool]) -> bool:
    """Whether it is an HDF5 file that passes a test. The plain reader reports a damaged one."""
    if head.startswith(_SIGNATURE):
        with contextlib.suppress(OSError), shared_hdf5(path) as file:
            return test(file)
    return False


@dataclass(frozen=True)
class Volume(Hdf5Array):
    """A data set, cropped to this shape and with its bits read as this dtype. Its member is its key and that dtype."""

    @property
    def key(self) -> str:
        return str(self.member[0])


def check_inside(path: str, folder: str, named_by: str) -> str:
    """Metadata may name other files, but only within its own folder."""
    if os.path.relpath(path, folder).split(os.sep)[0] == os.pardir:
        raise JobError(
            f"{named_by} names {path}, which lies outside its folder.", "Move it there, and correct the name."
        )
    return os.path.normpath(path)


def dataset_at(file: Any, key: str) -> Any:
    """It may lie in another file, behind a link. Raises JobError."""
    if (dataset := file.get(key)) is None:
        raise JobError(f"{file.filename} lacks {key}, or the file that holds it.", "Copy the whole data set.")
    if dataset.external or dataset.is_virtual:
        raise JobError(f"{file.filename} keeps {key} in other files, which haloconv doesn't follow.", "Run h5repack.")
    return dataset


def volume(file: Any, key: str, shape: Shape | None = None, dtype: DType | None = None) -> Volume:
    """Raises JobError, also for a compression that h5py lacks."""
    dataset = dataset_at(file, key)
    path = check_inside(dataset.file.filename, os.path.dirname(file.filename), file.filename)
    shape = shape or dataset.shape
    if len(shape) != dataset.ndim or any(n > stored for n, stored in zip(shape, dataset.shape)):
        raise JobError(f"{path} says that {key} is {format_shape(shape)}, which it is not.", "Save the image again.")
    dtype = np.dtype(dtype or dataset.dtype).newbyteorder("=")
    load_filters(dataset)
    description = f"HDF5, {dataset.compression or 'uncompressed'}"
    return Volume(path, shape, dtype, chunks_of(dataset, shape), 0, [dataset.name, dtype.name], description)


def stacked(name: str, counts: Shape, volumes: Sequence[Volume]) -> FileStack:
    first = volumes[0]
    for other in volumes:
        if (other.shape, other.dtype) != (first.shape, first.dtype):
            raise JobError(
                f"{other.member[0]} in {other.name} is {format_shape(other.shape)} {other.dtype}, unlike "
                f"{first.member[0]}.",
                "Give the HDF5 file as the path, and one of them as variable.",
            )
    return FileStack.of(name, counts, first, [(other.name, other.member) for other in volumes])


def corrected(dataset: Dataset, array: Volume) -> Dataset:
    """A data set that was opened as plain HDF5, cropped or read as unsigned if it needs to be."""
    image = dataset.images[0]
    if (array.shape, array.dtype) == (image.array.shape, image.array.dtype):
        return dataset
    return dataclasses.replace(dataset, images=(dataclasses.replace(image, array=array),))
