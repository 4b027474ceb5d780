"""Finds and checks the headers of a FITS file before astropy sees them.

astropy trusts a header. It loops over every axis that NAXIS claims, goes back to the same header for ever if a size is
negative, and keeps all that it reads while it looks for an END card.
"""

from __future__ import annotations

import bisect
import contextlib
import io
import math
import re
from typing import Any

from haloconv.base import limits
from haloconv.base.amounts import format_bytes
from haloconv.inputs.formats.plain_or_gzipped import greatest_content_bytes, open_content
from haloconv_workers.core.errors import JobError

_BLOCK_BYTES = 2880
_CARD_BYTES = 80
_END = re.compile(rb"END(?![A-Z0-9_-])")
_BITPIX = (8, 16, 32, 64, -32, -64)
_SIZE_CARD = re.compile(
    rb" *(?P<keyword>Z?BITPIX|Z?NAXIS\d*|ZTILE\d+|[PG]COUNT|TFIELDS|WCSAXES[A-Z]?|[AB]P?_ORDER) *=(?P<value>[^/]*)",
    re.IGNORECASE,
)
_GREATEST = {"NAXIS": limits.AXES, "ZNAXIS": limits.AXES, "TFIELDS": 999}
_GREATEST_SIZE = 1 << 62
_GREATEST_IN_WCS = 99
"""The standard allows this many world axes. No distortion polynomial is of a higher order."""


def _next_header(file: io.BufferedIOBase, most: int) -> bytes | None:
    """The blocks up to the next END card, or None if the file ends first. Raises ValueError after `most` bytes."""
    blocks = bytearray()
    while block := file.read(_BLOCK_BYTES):
        blocks += block
        if len(blocks) > most:
            raise ValueError(f"its headers go on for more than {format_bytes(limits.HEADER_BYTES)}")
        if any(_END.match(block, start) for start in range(0, len(block), _CARD_BYTES)):
            return bytes(blocks)
    return None


def _check_wcs_card(keyword: str, text: str) -> None:
    """Refuse a count for which wcslib would allocate a huge matrix. Any other fault of a WCS harms no filter."""
    number = 0.0
    with contextlib.suppress(ValueError):
        number = float(text.strip("' "))
    if number > _GREATEST_IN_WCS:
        raise ValueError(f"{keyword} is {text}, over the limit of {_GREATEST_IN_WCS}")


def _size(keyword: str, text: str) -> int:
    """The value of a card that says how large the data are. Raises ValueError."""
    if not re.fullmatch(r"[+-]?\d+", text):
        raise ValueError(f'{keyword} is "{text}", not a whole number')
    number = int(text)
    if keyword.endswith("BITPIX"):
        if number not in _BITPIX:
            raise ValueError(f"{keyword} is {number}, not one of {', '.join(map(str, _BITPIX))}")
    elif number < 0:
        raise ValueError(f"{keyword} is {number}, which is negative")
    elif number > (greatest := _GREATEST.get(keyword, _GREATEST_SIZE)):
        raise ValueError(f"{keyword} is {number}, over the limit of {greatest:,}")
    return number


def _sizes(header: bytes) -> dict[str, int]:
    """The cards that say how large the data are. Raises ValueError."""
    sizes: dict[str, int] = {}
    for start in range(0, len(header), _CARD_BYTES):
        if _END.match(header, start):
            break
        if card := _SIZE_CARD.match(header, start, start + _CARD_BYTES):
            keyword = card["keyword"].decode().upper()
            text = card["value"].decode("ascii", "replace").strip()
            if keyword.startswith("WCSAXES") or keyword.endswith("_ORDER"):
                _check_wcs_card(keyword, text)
            elif sizes.setdefault(keyword, number := _size(keyword, text)) != number:
                raise ValueError(f"{keyword} is given as both {sizes[keyword]} and {number}")
    return sizes


def _data_bytes(header: bytes) -> int:
    """How many bytes lie between a header and the next. Raises ValueError."""
    sizes = _sizes(header)
    if not sizes.get("NAXIS"):
        return 0
    try:
        lengths = [sizes[f"NAXIS{number}"] for number in range(1, sizes["NAXIS"] + 1)]
        itemsize = abs(sizes["BITPIX"]) // 8
    except KeyError as error:
        raise ValueError(f"the card {error.args[0]} is missing") from None
    has_random_groups = header.startswith(b"SIMPLE") and re.search(rb"GROUPS  = +T", header)
    values = math.prod(lengths[1:] if has_random_groups else lengths)
    size = itemsize * sizes.get("GCOUNT", 1) * (sizes.get("PCOUNT", 0) + values)
    return size + -size % _BLOCK_BYTES


class _HeadersOnly(io.RawIOBase):
    """A file that has the checked headers at their offsets, and ends wherever it is read outside them.

    astropy reads this in place of the real file, so a gzipped file is inflated only once.
    """

    def __init__(self, headers: dict[int, bytes], size: int) -> None:
        self._headers = headers
        self._offsets = list(headers)
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        offset = self._offsets[bisect.bisect_right(self._offsets, self._position) - 1]
        start = self._position - offset
        content = self._headers[offset][start : start + len(buffer)]
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def checked_headers(path: str) -> io.RawIOBase:
    """A FITS file without its data, for astropy to open. Raises JobError, or gzip's errors for a damaged file."""
    headers: dict[int, bytes] = {}
    offset = 0
    allowed = limits.HEADER_BYTES
    end_of_file = greatest_content_bytes(path)
    with open_content(path) as file:
        try:
            while header := _next_header(file, allowed):
                allowed -= len(header)
                end = offset + len(header) + _data_bytes(header)
                if end > _GREATEST_SIZE:
                    raise ValueError("it claims more data than any file can hold")
                headers[offset] = header
                offset = end
                if offset >= end_of_file:
                    break
                file.seek(offset)
            if not headers:
                raise ValueError("the file is cut short before the END card")
        except ValueError as error:
            raise JobError(
                f"{path} has no valid FITS header in HDU {len(headers)}: {error}.", "Check what wrote it."
            ) from None
    return _HeadersOnly(headers, offset)
