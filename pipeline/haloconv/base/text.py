"""Decodes text files as editors and spreadsheets save them."""

from __future__ import annotations

import io
from typing import NamedTuple

from haloconv_workers.core.errors import JobError

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]


class DecodedText(NamedTuple):
    text: str
    """The text, with every line ending turned into a newline."""
    is_unicode: bool
    """False if the file is not Unicode. Such a file is read as Windows-1252, which may be the wrong alphabet."""


def decode(data: bytes) -> DecodedText:
    """The text of a file, in the encoding that chardet finds. Raises JobError if the file is not text."""
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise JobError("it is not a text file, or is cut short.", "Save it as UTF-8 text.")
    text = io.TextIOWrapper(io.BytesIO(data), encoding, "replace").read()
    return DecodedText(text, encoding.lower().startswith("utf"))
