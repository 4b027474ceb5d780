"""Tells what kind of XML a file holds, however long the comments at its start are."""

from __future__ import annotations

import contextlib
from xml.etree import ElementTree

from haloconv.base.regular_files import open_regular

_PIECE_BYTES = 4096
_MOST_PIECES = 256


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
