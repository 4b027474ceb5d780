"""Tells what kind of XML a file holds, however long the comments at its start are."""

from __future__ import annotations

import contextlib
from xml.etree import ElementTree

from haloconv.base.regular_files import open_regular

_PIECE_BYTES = 4096
_MOST_PIECES = 256
_BEFORE_XML = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"
"""White space and byte order marks, in UTF-8 and UTF-16."""


def may_be_xml(head: bytes) -> bool:
    """Tell from a file's first bytes whether it is worth opening again to look for XML."""
    return head.lstrip(_BEFORE_XML)[:1] in (b"<", b"")


def root_name(path: str) -> str | None:
    """The name of a file's root element, without its namespace. The result is None if the file is not XML."""
    parser: ElementTree.XMLPullParser[ElementTree.Element] = ElementTree.XMLPullParser(["start"])
    with open_regular(path) as file, contextlib.suppress(ElementTree.ParseError, LookupError, ValueError):
        for number in range(_MOST_PIECES):
            piece = file.read(_PIECE_BYTES)
            parser.feed(piece if number else piece.lstrip())
            for event in parser.read_events():
                if isinstance(root := event[-1], ElementTree.Element):
                    return root.tag.rpartition("}")[2]
    return None
