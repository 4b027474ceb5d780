"""The HDUs of a FITS file beside the image that a job reads."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from haloconv.inputs.model.description import Description

PROVENANCE_PREFIX = "haloconv|"
"""It begins each of the HISTORY cards that hold the provenance, and so marks an HDU as a job's result."""
EXTENSIONS = "FITS extensions"
"""Their key in `Description.extras`. It holds an `Extension` for each, by what a user calls it."""


class Extension(NamedTuple):
    number: int
    name: str
    bitpix: int
    start: int
    """Where its header starts in the file, once that is decompressed."""
    stop: int


def list_extensions(hdus: Any, used: set[int]) -> dict[str, Extension]:
    """The HDUs that hold data, but for those with the `used` numbers. `hdus` is astropy's list."""
    counts = collections.Counter(hdu.name for hdu in hdus)
    found = {}
    for number, hdu in enumerate(hdus):
        location = hdu.fileinfo()
        if number not in used and location["datSpan"]:
            label = hdu.name if hdu.name and counts[hdu.name] == 1 else f"{hdu.name} in HDU {number}".strip()
            stop = location["datLoc"] + location["datSpan"]
            found[label] = Extension(number, hdu.name.upper(), hdu.header["BITPIX"], location["hdrLoc"], stop)
    return found


def extensions_of(description: Description) -> dict[str, Extension]:
    return dict(description.extras.get(EXTENSIONS, {}))
