"""Decodes text files as editors and spreadsheets save them."""

from __future__ import annotations

import io

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_CODE_PAGE = "cp1252"


def encoding_of(data: bytes) -> str:
    """The encoding of a text: UTF-8, -16 or -32, or Windows-1252. Raises ValueError."""
    import chardet

    # DOS programs end a text with Ctrl-Z, which is no part of it.
    data = data.removesuffix(b"\x1a")
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=[*_UNICODE, _CODE_PAGE])["encoding"]
    if encoding is None:
        raise ValueError("it is not a text file, or is cut short. Save it as UTF-8 text.")
    return encoding


def decode(data: bytes) -> str:
    """The text, with any line ending turned into a newline. Raises ValueError."""
    return (
        io.TextIOWrapper(io.BytesIO(data), encoding_of(data), "replace")
        .read()
        .replace("\ufeff", "")
        .removesuffix("\x1a")
    )
