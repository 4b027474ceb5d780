"""NumPy's .npy files. Nothing is ever unpickled."""

from __future__ import annotations

import numpy as np

from haloconv.array_io.files.array import RawArray
from haloconv.axes.axis import named_axes
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.model.image import Dataset, Image
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError


def _open_dataset(spec: Input) -> Dataset:
    with open(spec.path, "rb") as file:
        try:
            first = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
            shape, fortran, dtype = read_header(file)
        except ValueError as error:
            raise JobError(f"{spec.path} has a damaged header ({error}).", "Save it again.") from None
        offset = file.tell()
    if dtype.kind not in "biufc":
        what = "Python objects, such as ragged rows" if dtype.hasobject else dtype
        raise JobError(f"{spec.path} holds {what}, not numbers.", "Save a rectangular numeric array.")
    array = RawArray.at(spec.path, None, ".npy", shape, dtype, offset, fortran)
    return Dataset(".npy", (Image(array, named_axes(None, len(shape))),), spec.path, chosen_by=())


def _recognises(path: str, head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


NPY = InputFormat(".npy", _recognises, _open_dataset)
