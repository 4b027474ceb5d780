"""The number of this release, and the record of a fault that gave wrong results in earlier ones."""

from __future__ import annotations

from typing import NamedTuple

VERSION = "0.3.0"


def release_number(release: str) -> tuple[int, ...]:
    """A release such as "0.3.0" as numbers that sort. Raises ValueError."""
    return tuple(map(int, release.split(".")))


class Correction(NamedTuple):
    """A fault that gave one job a wrong result. Blocks that earlier releases stored for it are not trusted."""

    release: str
    """The first release without the fault."""
    fault: str
    """The fault, as a clause: "derivatives were inexact for a sigma under one voxel"."""
    needs_nan: bool = False
    """True if the fault showed only where the stored input is NaN, so that an input of integers was spared."""

    def affects(self, release: str) -> bool:
        return release_number(release) < release_number(self.release)
