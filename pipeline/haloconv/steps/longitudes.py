"""Fits a whole program to a grid on the Earth: its seam, and what earlier releases got wrong there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from haloconv.axes.axis import Axes
from haloconv.axes.ground import METRE
from haloconv.axes.units import Quantity
from haloconv.settings.fields import Model
from haloconv.steps import sphere_reference  # noqa: F401
from haloconv.steps.graph import Graph
from haloconv.steps.quantity import gain_of
from haloconv_workers.program import Node
from haloconv_workers.steps.seam import RepeatedSeam

gain_of.register(RepeatedSeam, lambda seam: gain_of(seam.step))


def with_seams(nodes: Sequence[Node], axes: Axes, graph: Graph) -> tuple[Node, ...]:
    """The nodes, with those that wrap round the globe made to count a repeated column of longitudes once."""
    for index, axis in enumerate(axes):
        if not axis.meridians or not (period := axis.meridians.period) or period == axis.meridians.length:
            continue
        repeats = axis.meridians.length - period
        if any(step.wraps(len(axes))[index] for step, _ in nodes):
            graph.corrects("0.3.0", "a longitude that is stored twice was counted twice")
        nodes = [
            Node(RepeatedSeam(step, index, period, repeats) if step.wraps(len(axes))[index] else step, sources)
            for step, sources in nodes
        ]
    return tuple(nodes)


def _quantities(settings: object) -> Iterator[Quantity]:
    if isinstance(settings, Quantity):
        yield settings
    elif isinstance(settings, Model | Mapping):
        yield from _quantities(tuple(dict(settings).values()))
    elif isinstance(settings, tuple | list):
        for item in settings:
            yield from _quantities(item)


def note_cylindrical(steps: Sequence[Model], axes: Axes, graph: Graph) -> None:
    """Say that earlier releases took a cylindrical projection's metres for distances, if the steps have any."""
    spacings = [axis.spacing for axis in axes if axis.is_on_earth and axis.parallels and axis.spacing]
    is_projected = any(spacing.in_units_of(METRE) for spacing in spacings)
    if is_projected and any(size.in_units_of(METRE) for size in _quantities(tuple(steps))):
        graph.corrects("0.3.0", "sizes in a cylindrical projection, such as Mercator, were not those on the ground")
