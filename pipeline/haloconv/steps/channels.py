"""Settings that differ between channels, and the step that applies each to its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from haloconv.steps.context import Context
from haloconv.steps.reference import Exact, Sampler, exact_result, exact_results
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.base import UnaryStep
from haloconv_workers.steps.per_index import PerIndex

T = TypeVar("T")


def by_stored_channel(context: Context, given: Mapping[Any, T] | Sequence[T], what: str) -> tuple[int, dict[int, T]]:
    """The volume's channel axis, and the entry of each stored channel that has one.

    `what` is the entries' name, in the plural.
    """
    found = [i for i, axis in enumerate(context.axes) if axis.channels]
    if len(found) != 1:
        raise JobError(
            f"{what} by channel need one channel axis, and {context.volume} has {len(found)}.",
            "Name the channel axis c.",
        )
    channels = context.axes[found[0]].channels
    assert channels is not None
    if not isinstance(given, Mapping):
        if len(given) != len(channels.names):
            raise JobError(f"there are {len(given)} {what} for {len(channels.names)} channels.", "Give one for each.")
        given = dict(enumerate(given))
    indexed = {channels.find(key): value for key, value in given.items()}
    if missing := [channels.names[i] for i in channels.wanted if i not in indexed]:
        raise JobError(f"there are no {what} for the channels {', '.join(missing)}.", "Add them, or select the others.")
    return found[0], indexed


def per_channel(context: Context, axis: int, steps: Mapping[int, UnaryStep]) -> PerIndex:
    """The step that applies `steps`, which are by stored channel. A channel without a step is not in the output."""
    channels = context.axes[axis].channels
    assert channels is not None
    first = next(iter(steps.values()))
    return PerIndex(axis, tuple(steps.get(index, first) for index in channels.stored))


@exact_results.register
def _per_index(step: PerIndex, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    parts = [exact_result(member, sources[0], volume, part) for member, part in step.parts(region)]
    return [Exact(*(np.concatenate(arrays, step.axis) for arrays in zip(*parts)))]
