"""The volume that a step will filter, and how to name the step in messages."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from haloconv.axes import per_axis
from haloconv.axes.axis import Axes
from haloconv.axes.per_axis import is_list
from haloconv.base import limits
from haloconv.inputs.model.description import FitsHeader
from haloconv.inputs.model.image import Image
from haloconv.inputs.model.reads import Read
from haloconv.settings.fields import Model
from haloconv.steps.graph import Graph, Result
from haloconv.steps.resolution import Restored
from haloconv.steps.scope import Scope
from haloconv.steps.settings import FilterSettings
from haloconv.steps.syntax import Reference
from haloconv.steps.user_code import UserFunction
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.program import Value

T = TypeVar("T")
R = TypeVar("R")


class TreatedWeights(NamedTuple):
    """Weights that a step was given, after every treatment."""

    name: str
    """Their place in the job, and their file."""
    axes: tuple[str, ...]
    values: Weights


@dataclass
class Notes:
    """What the builders find out about a job, beside its graph."""

    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    """Those of the warnings that say which axes were taken not to be space."""
    used_weights: dict[str, TreatedWeights] = field(default_factory=dict)
    """By their digests."""
    weights_by_name: dict[str, TreatedWeights] = field(default_factory=dict)
    """The same, once for each step, channel and position that has them."""
    iterative_halos: set[str] = field(default_factory=set)
    """The `halo` settings of the steps that deconvolve."""
    seam: float = 0.0
    """The share of the peak by which the steps let blocks change the result."""
    position_axes: set[int] = field(default_factory=set)
    """Those along which any weights vary."""
    reads_header: bool = False
    """Whether the steps depend on the image's FITS header, and so suit no other image."""
    keeps_holes: bool = False
    """Whether any step filters across holes."""
    functions: list[tuple[str, UserFunction]] = field(default_factory=list)
    """The user's own functions that steps call, each after its place in the job."""
    reads: list[Read] = field(default_factory=list)
    """The weights that the steps have read."""


@dataclass
class Context:
    axes: Axes
    volume: str
    """What messages call the volume."""
    where: Callable[[str], str]
    build_chain: Callable[[Context, Any], tuple[Result, Any]]
    """Builds a step or a list of steps on `x`, for a step that holds others. Gives their result and meaning."""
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
    """For each of those, a function that makes its step treat these channels beyond the selection too."""

    def fits_header(self) -> FitsHeader | None:
        self.notes.reads_header = True
        return self.header

    def build_each(self, items: Iterable[T], build: Callable[[T], R]) -> list[R]:
        """Raises one JobError for all the items that are wrong."""
        built = []
        faults = []
        for item in items:
            try:
                built.append(build(item))
            except JobError as error:
                faults.append(str(error))
                if self.is_over_limit:
                    break
        if faults:
            raise JobError("\n".join(faults))
        return built

    @property
    def is_over_limit(self) -> bool:
        return sum(self.weight_counts) > limits.JOB_WEIGHTS or len(self.graph) > limits.NODES

    def hold(self, stencil: Stencil) -> None:
        """Count a stencil toward the limit for the whole job."""
        self.weight_counts.append(sum(part.size for part in stencil.parts))
        if len(self.graph) > limits.NODES:
            raise JobError(f"{self.where('')}: the steps come to over {limits.NODES:,} filters. Split the job.")
        if self.is_over_limit:
            raise JobError(
                f"{self.where('')}: with this step, the job has over {limits.JOB_WEIGHTS:,} weights in all. Use "
                "smaller weights, or split the job."
            )

    def within(self, prefix: str) -> Context:
        return dataclasses.replace(self, where=lambda key: self.where(f"{prefix}.{key}".rstrip(".")))

    @contextlib.contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Blame `key` for a ValueError."""
        try:
            yield
        except JobError:
            raise
        except ValueError as error:
            raise JobError(f"{self.where(key)}: {error}") from None

    def source(self) -> Value:
        """The one array that a filter reads."""
        with self.at(""):
            return self.scope.value(Reference("x"))

    def listed(self, spec: FilterSettings) -> list[int] | None:
        with self.at("axes"):
            return None if spec.axes is None else per_axis.listed_axes(self.axes, spec.axes)

    def line_up(self, spec: Model, key: str, chosen: Sequence[int], default: Any = 0) -> list[Any]:
        with self.at(key):
            return per_axis.line_up(self.axes, chosen, getattr(spec, key), default)

    def pixels(self, spec: Model, key: str, chosen: Sequence[int], default: float = 0) -> list[float]:
        sizes = self.line_up(spec, key, chosen, default)
        with self.at(key):
            return [float(per_axis.in_pixels(self.axes, a, size, self.volume)) for a, size in zip(chosen, sizes)]

    def boundary(self, spec: FilterSettings, chosen: Sequence[int]) -> Boundary:
        """The boundary of a step that filters the `chosen` axes. An axis with no mode takes its default."""
        everything = range(len(self.axes))
        is_for_all = not is_list(spec.mode) or len(spec.mode) == len(everything) != len(chosen)
        listed = everything if is_for_all else chosen
        given = dict(zip(listed, self.line_up(spec, "mode", listed, None)))
        for axis in chosen:
            if given[axis] is None and self.axes[axis].spans_globe:
                given[axis] = "wrap"
                self.graph.corrects("0.3.0", "a longitude that spans the globe was reflected at its ends")
            given[axis] = given[axis] or "reflect"
        # The axes that it doesn't filter follow the first that it does, so that equal steps are equal.
        modes = tuple(given[axis if axis in chosen else min(chosen)] for axis in everything)
        return Boundary(modes, spec.cval if "constant" in modes else 0.0)

    def origin(self, spec: Model, chosen: Sequence[int], lengths: Sequence[int]) -> list[int]:
        origin = self.line_up(spec, "origin", chosen)
        with self.at("origin"):
            for o, n in zip(origin, lengths):
                if not -(n // 2) <= o <= (n - 1) // 2:
                    raise ValueError(f"{o} lies outside weights of length {n}. Use {-(n // 2)} to {(n - 1) // 2}.")
        return origin
