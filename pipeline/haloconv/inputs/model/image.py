"""An input array with its meaning, and the set of them that one job filters."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from haloconv.array_io.array import Reader, StoredArray
from haloconv.axes.axis import Axes
from haloconv.base.version import Correction
from haloconv.inputs.model.description import Description
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.unpack import Unpack


@dataclass(frozen=True)
class View:
    """A stored array, with only some indices along some axes."""

    array: StoredArray
    picks: dict[int, Shape] = field(default_factory=dict)
    turned: tuple[int, ...] = ()
    """The axes whose picks are all the columns of the globe in their order, but from another start."""

    @property
    def shape(self) -> Shape:
        return tuple(len(self.picks[a]) if a in self.picks else n for a, n in enumerate(self.array.shape))

    def _runs(self, axis: int, start: int, stop: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        if axis not in self.picks:
            return [((start, stop), (start, stop))]
        picks = self.picks[axis]
        cuts = [start, *(i for i in range(start + 1, stop) if picks[i] != picks[i - 1] + 1), stop]
        return [((a, b), (picks[a], picks[b - 1] + 1)) for a, b in itertools.pairwise(cuts)]

    def parts(self, region: Region) -> Iterator[tuple[Region, Region]]:
        """Each part of a region, which may wrap round the faces, with where it is stored."""
        for piece in region.split(self.shape):
            inside = piece.folded(self.shape)
            back = [a - b for a, b in zip(piece.start, inside.start)]
            for runs in itertools.product(*(self._runs(axis, *span) for axis, span in enumerate(inside.spans))):
                here, stored = map(Region.of, zip(*runs))
                yield here.moved(back), stored

    def read(self, reader: Reader, region: Region, out: Array) -> None:
        for part, stored in self.parts(region):
            reader(stored, out[part.slices(region)])


_SHOWN_CANDIDATES = 40


class Placement(NamedTuple):
    """Where an OME-Zarr image's voxels lie: `translation + scale * index`, in each axis's unit."""

    scale: tuple[float, ...]
    translation: tuple[float, ...]
    multiscale: dict[str, Any]
    omero: dict[str, Any] | None


@dataclass(frozen=True)
class Image:
    array: StoredArray
    axes: Axes
    attributes: dict[str, Any] = field(default_factory=dict)
    key: str = ""
    """Its key in the output: a plate's field, or an xarray store's variable."""
    unpack: Unpack = field(default_factory=Unpack)
    placement: Placement | None = None
    levels: tuple[Shape, ...] = ()
    """The shapes of the pyramid that it is one level of."""
    selected: dict[int, range | Shape] = field(default_factory=dict)
    """By axis. A range with step 1 is a window onto the whole axis; other indices are picked out before filtering.

    Columns that follow each other across the stored ends of a longitude are a window too: see `turned`.
    """
    description: Description = field(default_factory=Description)
    """Of the whole stored array, as `axes` and `attributes` are. `follow_selection` gives the output's."""
    hole_notes: tuple[str, ...] = ()
    """What was assumed about its missing values."""
    sidecars: tuple[str, ...] = ()
    """The files beside the array's own that give it meaning, such as a world file."""
    corrections: tuple[Correction, ...] = ()
    """The faults of earlier releases in reading this image."""
    has_job_nodata: bool = False
    """True if the reader has applied `input.nodata` already, since the array may no longer have the stored values."""
    applied_packings: tuple[Unpack, ...] = ()
    """The packings that the reader has applied already, since they differ between the array's files or bands."""

    def indices(self, axis: int) -> range | Shape:
        return self.selected.get(axis, range(self.array.shape[axis]))

    @property
    def selected_axes(self) -> Axes:
        """The axes of the view, as steps see them."""
        picks = self.view.picks
        return tuple(
            axis.with_channels(n, picks.get(i, range(n)), self.indices(i))
            for i, (axis, n) in enumerate(zip(self.axes, self.array.shape))
        )

    @functools.cached_property
    def turned(self) -> dict[int, Shape]:
        """The stored columns of the whole globe with the selection in their middle, if that crosses the stored ends."""
        turned = {}
        for axis, chosen in self.selected.items():
            if period := self.axes[axis].period_crossed_by(chosen, self.array.shape[axis]):
                margin = (period - len(chosen)) // 2
                before = (index % period for index in range(chosen[0] - margin, chosen[0]))
                after = (index % period for index in range(chosen[0] + len(chosen), chosen[0] + period - margin))
                turned[axis] = (*before, *chosen, *after)
        return turned

    @property
    def view(self) -> View:
        picks = {axis: tuple(s) for axis, s in self.selected.items() if not _is_window(s)}
        return View(self.array, picks | self.turned, tuple(self.turned))

    @property
    def window(self) -> Region:
        """The part of the view that the output holds."""
        spans = []
        for axis in range(len(self.axes)):
            chosen = self.indices(axis)
            start = chosen[0] if _is_window(chosen) and chosen else 0
            if axis in self.turned:
                start = self.turned[axis].index(chosen[0])
            spans.append((start, start + len(chosen)))
        return Region.of(spans)


def _is_window(indices: range | Shape) -> bool:
    return isinstance(indices, range) and indices.step == 1


@dataclass(frozen=True)
class Dataset:
    kind: str
    """In words: "Zarr array", "OME-Zarr plate"."""
    images: tuple[Image, ...]
    root: str
    """The store or file. An output may not overlap it."""
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Attributes by output key: a plate's and its wells', or what an OME-Zarr image has beside its OME metadata."""
    is_xarray_store: bool = False
    notes: tuple[str, ...] = ()
    chosen_by: tuple[str, ...] = ("variable",)
    """The keys of a job's input that can choose among the images of its kind."""


class Ambiguous(JobError):
    """A path holds several images, and the job doesn't say which."""

    key: str
    """The job's key that chooses an image."""
    candidates: dict[str, str]
    """A description of the image for each value of that key."""

    @classmethod
    def among(cls, name: str, key: str, candidates: dict[str, str], asked: object) -> Ambiguous:
        shown = itertools.islice(candidates.items(), _SHOWN_CANDIDATES)
        lines = [f"  {key}: {choice}  ({what})" for choice, what in shown]
        if len(candidates) > _SHOWN_CANDIDATES:
            lines.append(f"  and {len(candidates) - _SHOWN_CANDIDATES} more")
        problem = "holds several images" if asked is None else f'has no {key} "{asked}"'
        error = cls(f"{name} {problem}.", "\n".join(["Choose one:", *lines]))
        error.key = key
        error.candidates = candidates
        return error


def choose(name: str, key: str, candidates: dict[str, str], asked: object) -> str:
    """The candidate that was asked for, or the only one. Raises JobError."""
    if not candidates:
        raise JobError(f"{name} holds no numeric array.", "Check the path.")
    if asked is None and len(candidates) == 1:
        return next(iter(candidates))
    if asked is None or str(asked) not in candidates:
        raise Ambiguous.among(name, key, candidates, asked)
    return str(asked)
