"""The release, and how a step or a reader says that earlier releases got a job wrong."""

from __future__ import annotations

from typing import NamedTuple

VERSION = "0.3.0"


def release_number(release: str) -> tuple[int, ...]:
    """A release such as "0.3.0" as numbers that sort. Raises ValueError."""
    return tuple(map(int, release.split(".")))


class Correction(NamedTuple):
    """A fault that gave one job a wrong result. What earlier releases stored for that job doesn't count."""

    release: str
    """The first release without the fault."""
    fault: str
    """What was wrong, as a clause: "derivatives were inexact for a sigma under one voxel"."""
    needs_nan: bool = False
    """Whether the fault showed only where the stored input is NaN, so that an input of integers was spared."""

    def affects(self, release: str) -> bool:
        return release_number(release) < release_number(self.release)
