"""Every format of a single file. All else is a Zarr store."""

from __future__ import annotations

from haloconv.inputs.formats import fits, hdf5, npy, tiff
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.image import Dataset
from haloconv.settings.input import Input
from haloconv_workers.core.errors import HaloconvError

FORMATS = (tiff.TIFF, hdf5.HDF5, fits.FITS, npy.NPY)
NAMES = ", ".join(entry.name for entry in FORMATS)
_HEAD_BYTES = 520


def file_format(path: str) -> InputFormat | None:
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return next((entry for entry in FORMATS if entry.recognises(path, head)), None)


def open_file(spec: Input) -> Dataset:
    """Raises ValueError or OSError."""
    if (found := file_format(spec.path)) is None:
        raise ValueError(f"{spec.path} is not Zarr, a zipped Zarr, or one of {NAMES}. Convert it to one of them.")
    try:
        return found.open(spec)
    except (HaloconvError, ValueError):
        raise
    except Exception as error:
        raise ValueError(f"{spec.path} is damaged or cut short ({error!r}). Copy it again.") from error
