"""The volume that a step will filter, and how to name the step in messages."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from haloconv.axes import per_axis
from haloconv.axes.axis import Axes
from haloconv.axes.per_axis import is_list
from haloconv.axes.units import Quantity
from haloconv.base import limits
from haloconv.base.amounts import format_shape
from haloconv.inputs.model.description import FitsHeader
from haloconv.inputs.model.image import Image
from haloconv.inputs.model.reads import Read
from haloconv.settings.fields import Model
from haloconv.steps.graph import Graph, Result
from haloconv.steps.resolution import Restored
from haloconv.steps.scope import Scope
from haloconv.steps.settings import WindowSettings
from haloconv.steps.syntax import Reference, parse_reference
from haloconv.steps.user_code import UserFunction
from haloconv.steps.value_grid import ValueGrid
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.errors import JobError, JobErrors, located
from haloconv_workers.core.region import Region
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.program import Value
from haloconv_workers.steps.broadcast import Broadcast
from haloconv_workers.steps.crop import Crop

T = TypeVar("T")
R = TypeVar("R")


class BeadCounts(NamedTuple):
    """What became of the beads in an image. One that is left out counts under the first reason that applies."""

    used: int
    at_edge: int
    near_another: int
    too_bright: int


class TreatedWeights(NamedTuple):
    """Weights that a step was given, after every treatment."""

    name: str
    """The key of the weights in the job, and their file."""
    axes: tuple[str, ...]
    values: Weights
    widths: tuple[float, ...] | None = None
    """For a PSF, its full width at half maximum along each axis, in voxels."""
    voxel_sizes: tuple[Quantity | None, ...] = ()
    """The size of a voxel along each axis. Across the planes of a skewed stack, it is their distance."""
    beads: BeadCounts | None = None


@dataclass
class Notes:
    """What the builders find out about a job, beside its graph."""

    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    """The warnings that say which axes were taken not to be space."""
    used_weights: dict[str, TreatedWeights] = field(default_factory=dict)
    """The weights of all steps, by their digests."""
    weights_by_name: dict[str, TreatedWeights] = field(default_factory=dict)
    """The weights by their names: once for each step, channel and position that has them."""
    iterative_halos: set[str] = field(default_factory=set)
    """The `halo` settings of the steps that deconvolve."""
    seam: float = 0.0
    """The share of the peak by which the steps let blocks change the result."""
    position_axes: set[int] = field(default_factory=set)
    """The axes along which any weights vary."""
    reads_header: bool = False
    """True if the steps depend on the image's FITS header, and so suit no other image."""
    keeps_holes: bool = False
    """True if any step filters across holes."""
    functions: list[tuple[str, UserFunction]] = field(default_factory=list)
    """The user's own functions that steps call, each paired with its key in the job."""
    reads: list[Read] = field(default_factory=list)
    """The weights that the steps have read."""


def _mismatch(grids: Mapping[str, ValueGrid], name: str) -> JobError:
    """The refusal to combine the value of this name with the others."""
    grid = grids[name]
    other = next(
        (key for key, own in grids.items() if not grid.broadcasts_to(own) and not own.broadcasts_to(grid)), name
    )
    for stray, fixed in ((name, other), (other, name)):
        if (error := grids[stray].mismatch) is not None:
            like = "input" if fixed == "x" else fixed
            remedy = f"{error.remedy} To interpolate it, add the step resample: {{like: {like}}} with of: {stray}."
            return error.with_remedy(remedy.strip())
    shapes = [format_shape(grids[key].shape) for key in (other, name)]
    detail = (
        " and ".join(shapes) if shapes[0] != shapes[1] else f"both {shapes[0]}, with their voxels at other positions"
    )
    return JobError(
        f"{other} and {name} lie on different grids ({detail}).",
        "Bring one onto the other's grid first, with the step resample: {like: NAME}.",
    )


@dataclass
class Context:
    """All that the builder of one step works with: the axes, the named results and the graph so far."""

    axes: Axes
    """The axes of the step's source, with that grid's lengths and voxel sizes."""
    volume: str
    """The name of the volume in messages."""
    where: Callable[[str], str]
    """A function that gives the location of one of the step's keys, for messages."""
    build_chain: Callable[[Context, Any], tuple[Result, Any]]
    """A function that builds the inner steps of a step such as `bank`, and gives their result and meaning."""
    scope: Scope
    notes: Notes
    graph: Graph
    weight_counts: list[int] = field(default_factory=list)
    """The number of values in each stencil so far."""
    header: FitsHeader | None = None
    extra_images: Sequence[Image] = ()
    """The extra inputs of a job, in their order."""
    unit: str = ""
    """The unit of the input's values, if it states one."""
    beams: dict[Value, Restored] = field(default_factory=dict)
    """The results that have been brought to a resolution."""
    beam_extensions: dict[Value, Callable[[Sequence[int]], None]] = field(default_factory=dict)
    """For each result in `beams`, a function that makes its step also treat some channels beyond the selection."""

    def fits_header(self) -> FitsHeader | None:
        """The image's FITS header. Asking for it records that the steps suit only this image."""
        self.notes.reads_header = True
        return self.header

    def build_each(self, items: Iterable[T], build: Callable[[T], R]) -> list[R]:
        """Build each item, and raise the faults of all the items together."""
        built = []
        faults: list[JobError] = []
        for item in items:
            try:
                built.append(build(item))
            except JobError as error:
                faults += error.errors if isinstance(error, JobErrors) else [error]
                if self.is_over_limit:
                    break
        if faults:
            raise JobErrors(faults)
        return built

    @property
    def is_over_limit(self) -> bool:
        return sum(self.weight_counts) > limits.JOB_WEIGHTS or len(self.graph) > limits.NODES

    def hold(self, stencil: Stencil) -> None:
        """Count a stencil toward the limit for the whole job."""
        self.weight_counts.append(sum(part.size for part in stencil.parts))
        if len(self.graph) > limits.NODES:
            raise JobError(f"the steps come to over {limits.NODES:,} filters.", "Split the job.", self.where(""))
        if self.is_over_limit:
            raise JobError(
                f"with this step, the job's kernels have over {limits.JOB_WEIGHTS:,} values in all.",
                "Use smaller kernels, or split the job.",
                self.where(""),
            )

    def within(self, prefix: str) -> Context:
        """A context whose messages name the keys under `prefix`."""
        return dataclasses.replace(self, where=lambda key: self.where(f"{prefix}.{key}".rstrip(".")))

    def at(self, key: str) -> AbstractContextManager[None]:
        """Give `key` as the location of any error within that has no location yet."""
        return located(self.where(key))

    def source(self) -> Value:
        """The one array that a filter reads."""
        with self.at(""):
            return self.scope.value(Reference("x"))

    def named(self, key: str, text: str) -> Value:
        """The array that the text of a key such as `like` names: an input, or an earlier result."""
        with self.at(key):
            return self.scope.value(parse_reference(text))

    def cropped(self, value: Value, axes: Iterable[int]) -> Value:
        """A value cut to the job's selection along these axes. A step that changes the grid along them reads this."""
        grid = self.graph.grid(value)
        spans = [(0, length) for length in grid.shape]
        for axis in axes:
            spans[axis] = grid.window.spans[axis]
        box = Region.of(spans)
        return value if box.shape == grid.shape else self.graph.add(Crop(box), value)

    def aligned(self, values: Mapping[str, Value], key: str = "") -> list[Value]:
        """Values on one grid, with axes of length 1 broadcast. `values` has each under its name in messages."""
        grids = {name: self.graph.grid(value) for name, value in values.items()}
        # Of the grids that differ only along axes of length 1, the one with the fewest such axes comes first.
        common = functools.reduce(
            ValueGrid.stretched_like, sorted(grids.values(), key=lambda grid: grid.shape.count(1))
        )
        aligned = []
        for name, value in values.items():
            grid = grids[name]
            if not grid.map.is_close(common.map):
                if not grid.broadcasts_to(common):
                    with self.at(key):
                        raise _mismatch(grids, name)
                value = self.graph.add(Broadcast(common.map.relative_to(grid.map)), value, grid=common)
            aligned.append(value)
        return aligned

    def listed(self, spec: WindowSettings) -> list[int] | None:
        """The axes that the step's key `axes` names, or None if the step doesn't have that key."""
        with self.at("axes"):
            return None if spec.axes is None else per_axis.listed_axes(self.axes, spec.axes)

    def line_up(self, spec: Model, key: str, chosen: Sequence[int], default: Any = 0) -> list[Any]:
        """The value of a key on each of the `chosen` axes."""
        with self.at(key):
            return per_axis.line_up(self.axes, chosen, getattr(spec, key), default)

    def pixels(self, spec: Model, key: str, chosen: Sequence[int], default: float = 0) -> list[float]:
        """The size that a key gives on each of the `chosen` axes, in pixels."""
        sizes = self.line_up(spec, key, chosen, default)
        with self.at(key):
            return [float(per_axis.in_pixels(self.axes, a, size, self.volume)) for a, size in zip(chosen, sizes)]

    def boundary(self, spec: WindowSettings, chosen: Sequence[int]) -> Boundary:
        """The boundary of a step that filters the `chosen` axes. An axis with no mode takes its default."""
        everything = range(len(self.axes))
        lists_chosen_axes = is_list(spec.mode) and (len(spec.mode) == len(chosen) or len(spec.mode) != len(everything))
        listed = chosen if lists_chosen_axes else everything
        given = dict(zip(listed, self.line_up(spec, "mode", listed, None)))
        for axis in chosen:
            if given[axis] is None and self.axes[axis].spans_globe:
                given[axis] = "wrap"
                self.graph.corrects("0.3.0", "a longitude that spans the globe was reflected at its ends")
            given[axis] = given[axis] or "reflect"
        # An unfiltered axis takes the mode of the first filtered one, so that equal steps compare as equal.
        modes = tuple(given[axis if axis in chosen else min(chosen)] for axis in everything)
        return Boundary(modes, spec.cval if "constant" in modes else 0.0)

    def origin(self, spec: Model, chosen: Sequence[int], lengths: Sequence[int]) -> list[int]:
        """The step's origin on each of the `chosen` axes, checked against the `lengths` of its weights."""
        origin = self.line_up(spec, "origin", chosen)
        for shift, length in zip(origin, lengths):
            least, most = -(length // 2), (length - 1) // 2
            if not least <= shift <= most:
                cause = f"{shift} lies outside a kernel of length {length}."
                raise JobError(cause, f"Use {least} to {most}.", self.where("origin"))
        return origin
