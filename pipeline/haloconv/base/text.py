"""Decodes text files as editors and spreadsheets save them."""

from __future__ import annotations

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, or Windows-1252, with any line ending turned into a newline. Raises ValueError."""
    import chardet

    # DOS programs end a text with Ctrl-Z, which would make it count as binary.
    sample = data.rstrip(b"\x1a")
    encoding = chardet.detect(sample, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None or "\0" in (text := data.decode(encoding, "replace")):
        raise ValueError("it is not a text file, or is cut short. Save it as UTF-8 text.")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
