"""Opens an HDF5 file for reading, even if this process already has it open."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from haloconv.array_io.files.sharing import shared
from haloconv.base.extras import require
from haloconv.base.regular_files import check_regular
from haloconv_workers.core.errors import JobError


def open_hdf5(path: str) -> Any:
    """It takes no lock, which shared file systems often refuse."""
    h5py = require("h5py", "hdf5", "An HDF5 file")
    check_regular(path)
    try:
        return h5py.File(path, "r", locking=False, rdcc_nbytes=0)
    except OSError as error:
        if "locking" not in str(error):
            raise
    # HDF5 shares a file that is open already, and then wants the same settings.
    file = h5py.File(path, "r")
    # Workers can't see what has been written, but is still in this process's buffers.
    file.flush()
    return file


def shared_hdf5(path: str) -> AbstractContextManager[Any]:
    """As `open_hdf5`, but within `sharing` a file is opened only once."""
    return shared(("HDF5", path), lambda: open_hdf5(path))


def load_filters(dataset: Any) -> None:
    """Lets h5py decode a data set that uses LZ4 or another plugin. Raises JobError if there is none for it."""
    if dataset.dtype.kind == "O":
        # netCDF never filters strings of variable length. HDF5 can crash when it is asked for their settings, if
        # they are open through one handle and were last read through another that has since been closed.
        return
    is_available = require("h5py", "hdf5", "An HDF5 file").h5z.filter_avail
    settings = dataset.id.get_create_plist()
    for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not is_available(number):
            require("hdf5plugin", "hdf5", f"The HDF5 filter {number} of {dataset.file.filename}")
        if not is_available(number):
            raise JobError(
                f"{dataset.file.filename} is compressed with the HDF5 filter {number}, which isn't installed.",
                "Set HDF5_PLUGIN_PATH to its folder, or save the file with gzip.",
            )
