"""Opens single files: TIFF, HDF5, FITS and .npy. Each is read block by block. Raises ValueError."""

from __future__ import annotations

import importlib

from haloconv.inputs.image import Dataset
from haloconv.job.model import Input
from haloconv_workers.errors import HaloconvError

_SIGNATURES = {
    b"\x93NUMPY": "npy",
    b"SIMPLE  =": "fits",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "tiff"),
}


def file_format(path: str) -> str | None:
    """By content, since names mislead."""
    with open(path, "rb") as file:
        head = file.read(520)
    if head.startswith(b"\x1f\x8b") and path.lower().endswith((".fits.gz", ".fit.gz", ".fts.gz")):
        return "fits"
    # MATLAB puts 512 bytes of its own before HDF5's.
    return next((name for mark, name in _SIGNATURES.items() if head.startswith(mark) or head[512:] == mark), None)


def open_file(spec: Input) -> Dataset:
    if (name := file_format(spec.path)) is None:
        raise ValueError(
            f"{spec.path} is not Zarr, a zipped Zarr, TIFF, HDF5, FITS or .npy. Convert it to one of them."
        )
    try:
        dataset: Dataset = importlib.import_module(f"haloconv.inputs.{name}").open_dataset(spec)
    except (HaloconvError, ValueError):
        raise
    except Exception as error:
        raise ValueError(f"{spec.path} is damaged or cut short ({error!r}). Copy it again.") from error
    return dataset
