"""A deconvolution with `iterations: auto`, and how it becomes an ordinary one once its counts are chosen.

The builder can't see any values, so it adds an `AutoDeconvolution`. `haloconv.tuning` then samples the node's source,
and `with_choices` replaces the node.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from haloconv.base import limits
from haloconv.base.json_checks import of_type, whole_number
from haloconv.steps.deconvolution import seams
from haloconv.steps.fitted import FittedSteps
from haloconv.steps.value_grid import ValueGrid
from haloconv_workers.core.layout import Operation
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.program import Node, Value
from haloconv_workers.steps.base import Slab, Step, UnaryStep
from haloconv_workers.steps.deconvolution.step import Deconvolution
from haloconv_workers.steps.per_index import PerIndex

Basis = Literal["samples", "limit", "no signal", "no noise"]
"""What a count rests on. With the last two the samples can't tell, and the count is the algorithm's default."""

_REMEDY = "Compare some counts with haloconv preview --iterations, and give one."
_DOUBTS: dict[Basis, str] = {
    "limit": "the most that it tries. More might be better, or the PSF may not match the image.",
    "no signal": "the default, since it found too little that stands out of the noise.",
    "no noise": "the default, since the voxels show no noise of their own. Smoothing and interpolation cause that, and "
    "so does sharp detail that fills the image.",
}

ChoiceKey = tuple[int, int | None]
"""The number of a step among those with `iterations: auto`, and a stored channel, or None if there are no channels."""


class Choice(NamedTuple):
    """The count of iterations for one channel of one step. docs/ledger.md has its stored form."""

    number: int
    channel: int | None
    label: str
    """The step and the channel, in words."""
    iterations: int
    basis: Basis

    @property
    def key(self) -> ChoiceKey:
        return self.number, self.channel

    @property
    def warning(self) -> str | None:
        doubt = _DOUBTS.get(self.basis)
        return doubt and f"{self.label}: iterations: auto took {self.iterations}, {doubt} {_REMEDY}"


Choices = tuple[Choice, ...]


def choices_as_json(choices: Choices) -> list[dict[str, Any]]:
    return [choice._asdict() for choice in choices]


def choices_in_words(entries: list[dict[str, Any]]) -> str:
    """One line for each count that `choices_as_json` gave."""
    return "\n".join(f"{entry['iterations']} for {entry['label']}" for entry in entries)


def choices_from_json(entries: Any) -> Choices:
    """Read what `choices_as_json` gave. Raises KeyError, TypeError or ValueError if it is damaged."""

    def choice(entry: Any) -> Choice:
        if entry["basis"] not in get_args(Basis):
            raise ValueError("the basis of a count is unknown")
        channel = None if entry["channel"] is None else of_type(entry["channel"], int)
        iterations = whole_number(entry["iterations"], 1, limits.DECONVOLVE_ITERATIONS)
        return Choice(of_type(entry["number"], int), channel, of_type(entry["label"], str), iterations, entry["basis"])

    return tuple(map(choice, of_type(entries, list)))


@dataclass(frozen=True, kw_only=True)
class AutoDeconvolution(Deconvolution):
    """A deconvolution whose count is still to be chosen. Until then it has the default count and halo."""

    number: int
    """The step's number among those of the job that have `iterations: auto`."""

    def with_count(self, count: int) -> Deconvolution:
        algorithm = self.algorithm._replace(iterations=count)
        return Deconvolution(algorithm, self.margin, seams.halo(algorithm, len(self.halo), self.seam), self.seam)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        raise TypeError("A deconvolution with iterations: auto can't run before its count is chosen.")


def is_auto(step: Step) -> bool:
    return isinstance(step.steps[0] if isinstance(step, PerIndex) else step, AutoDeconvolution)


class AutoChannel(NamedTuple):
    """One channel of a node that needs a count."""

    step: AutoDeconvolution
    source: Value
    label: str
    channel: int | None = None
    """The channel's stored index. Like the axis and the position along it, it is None if there are no channels."""
    axis: int | None = None
    position: int | None = None

    @property
    def key(self) -> ChoiceKey:
        return self.step.number, self.channel


def _channel_axis(step: Step, grid: ValueGrid) -> int | None:
    """The axis along which each index gets a count of its own."""
    found = [index for index, axis in enumerate(grid.axes) if axis.channels]
    return found[0] if len(found) == 1 and not step.reach(len(grid.axes))[found[0]] else None


def _channels(steps: FittedSteps, node: int) -> Iterator[AutoChannel]:
    step, (source,) = steps.nodes[node]
    grid = steps.grids[source]
    label = f"steps[{bisect.bisect_right(steps.first_nodes, node) - 1}]"
    if (axis := _channel_axis(step, grid)) is None:
        assert isinstance(step, AutoDeconvolution)
        yield AutoChannel(step, source, label)
        return
    channels = grid.axes[axis].channels
    assert channels is not None
    for position, stored in enumerate(channels.stored):
        own = step.steps[position] if isinstance(step, PerIndex) else step
        assert isinstance(own, AutoDeconvolution)
        if stored in channels.wanted:
            yield AutoChannel(own, source, f"{label}, channel {channels.names[stored]}", stored, axis, position)


def auto_channels(steps: FittedSteps) -> dict[int, list[AutoChannel]]:
    """The wanted channels of each node that still needs its counts, by the node's index."""
    return {index: list(_channels(steps, index)) for index, node in enumerate(steps.nodes) if is_auto(node.step)}


@functools.lru_cache(maxsize=64)
def _with_count(step: AutoDeconvolution, count: int) -> Deconvolution:
    """Thousands of images may share a step, and finding its halo takes milliseconds."""
    return step.with_count(count)


def _chosen_step(channels: list[AutoChannel], counts: dict[ChoiceKey, int], shape: Shape) -> UnaryStep:
    by_position = {own.position: _with_count(own.step, counts[own.key]) for own in channels}
    first, *others = by_position.values()
    axis = channels[0].axis
    if axis is None or all(other is first for other in others):
        return first
    return PerIndex(axis, tuple(by_position.get(position, first) for position in range(shape[axis])))


def with_choices(steps: FittedSteps, choices: Iterable[Choice]) -> FittedSteps:
    """The steps with these counts, and with the halos that follow. A node that lacks a count stays as it is."""
    counts = {choice.key: choice.iterations for choice in choices}
    nodes = list(steps.nodes)
    for index, channels in auto_channels(steps).items():
        if all(own.key in counts for own in channels):
            source = channels[0].source
            nodes[index] = Node(_chosen_step(channels, counts, steps.grids[source].shape), (source,))
    return steps._replace(nodes=tuple(nodes))
