"""What the formats share that are a header and raw values, in a file that may be gzipped."""

from __future__ import annotations

import gzip
import io
import os

from haloconv.array_io import gzipped
from haloconv.array_io.file_array import FileArray, RawArray
from haloconv.base.regular_files import open_regular
from haloconv.stores.inflating import GREATEST_RATIO, GZIP_MAGIC
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape


def content_start(path: str, head: bytes) -> bytes:
    """A file's first bytes, inflated if need be."""
    return gzipped.inflated_start(path, 1024) if head.startswith(GZIP_MAGIC) else head


def _is_gzipped(path: str) -> bool:
    with open_regular(path) as file:
        return file.read(3) == GZIP_MAGIC + b"\x08"


def open_content(path: str) -> io.BufferedIOBase:
    """Open a file to read its headers, inflated if need be."""
    return gzip.open(path) if _is_gzipped(path) else open(path, "rb")


def greatest_content_bytes(path: str) -> int:
    """A plain file's size, or the most that a gzipped one can inflate to."""
    return os.path.getsize(path) * (GREATEST_RATIO if _is_gzipped(path) else 1)


def raw_values(path: str, kind: str, shape: Shape, dtype: DType, offset: int, member: object = None) -> FileArray:
    """`offset` is where the values start, once the file is inflated. Raises ValueError."""
    if min(shape, default=0) < 0 or offset < 0:
        raise ValueError(f"{path} has a negative size in its header. Check what wrote it.")
    return (gzipped.GzippedArray.at if _is_gzipped(path) else RawArray.at)(path, member, kind, shape, dtype, offset)
