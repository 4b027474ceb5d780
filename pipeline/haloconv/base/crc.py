"""The checksum of everything that is stored."""

from __future__ import annotations

import fastcrc

from haloconv_workers.core.layout import Array


def crc32c(content: bytes | memoryview | Array, before: int = 0) -> int:
    """The CRC32C of contiguous bytes. `before` is that of the bytes which they follow.

    fastcrc lets other threads run meanwhile. google-crc32c, which Zarr uses, does so only for `bytes`.
    """
    return fastcrc.crc32.iscsi(content, before)
