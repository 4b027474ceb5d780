"""What the formats share that are a header and raw values, in a file that may be gzipped."""

from __future__ import annotations

from haloconv.array_io import gzipped
from haloconv.array_io.file_array import FileArray, RawArray
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape


def content_start(path: str, head: bytes) -> bytes:
    """A file's first bytes, inflated if need be."""
    return gzipped.inflated_start(path, 1024) if head.startswith(gzipped.MAGIC) else head


def raw_values(path: str, kind: str, shape: Shape, dtype: DType, offset: int, member: object = None) -> FileArray:
    """`offset` is where the values start, once the file is inflated. Raises ValueError."""
    with open(path, "rb") as file:
        is_gzipped = file.read(3) == gzipped.MAGIC + b"\x08"
    return (gzipped.GzippedArray.at if is_gzipped else RawArray.at)(path, member, kind, shape, dtype, offset)
