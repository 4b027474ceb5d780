"""What the formats share that are a header and raw values, in a file that may be compressed by gzip or bzip2."""

from __future__ import annotations

import bz2
import gzip
import io
import os
from typing import Literal

from haloconv.array_io.files import bzipped, gzipped
from haloconv.array_io.files.array import FileArray, RawArray
from haloconv.base.regular_files import open_regular
from haloconv.stores.inflating import GREATEST_RATIO, GZIP_MAGIC
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape


def content_start(path: str, head: bytes) -> bytes:
    """A file's first bytes, inflated if need be."""
    return gzipped.inflated_start(path, 1024) if head.startswith(GZIP_MAGIC) else head


def _compression(path: str) -> Literal["gzip", "bzip2"] | None:
    with open_regular(path) as file:
        magic = file.read(3)
    return "gzip" if magic == GZIP_MAGIC + b"\x08" else "bzip2" if magic == bzipped.BZIP2_MAGIC else None


def open_content(path: str) -> io.BufferedIOBase:
    """Open a file to read it from its start on, decompressed if need be."""
    compression = _compression(path)
    return gzip.open(path) if compression == "gzip" else bz2.open(path) if compression else open(path, "rb")


def greatest_content_bytes(path: str) -> int:
    """A plain file's size, or the most that is read from a compressed one."""
    compression = _compression(path)
    if compression == "bzip2":
        return bzipped.greatest_content_bytes(path)
    return os.path.getsize(path) * (GREATEST_RATIO if compression else 1)


def raw_values(path: str, kind: str, shape: Shape, dtype: DType, offset: int, member: object = None) -> FileArray:
    """`offset` is where the values start, once the file is inflated. Raises JobError."""
    if min(shape, default=0) < 0 or offset < 0:
        raise JobError(f"{path} has a negative size in its header.", "Check what wrote it.")
    compression = _compression(path)
    if compression == "bzip2":
        return bzipped.BzippedArray.at(path, member, kind, shape, dtype, offset)
    return (gzipped.GzippedArray.at if compression else RawArray.at)(path, member, kind, shape, dtype, offset)
