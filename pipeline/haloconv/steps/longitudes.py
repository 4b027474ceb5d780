"""Fits a whole program to a grid on the Earth: its seam, and what earlier releases got wrong there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from haloconv.axes.axis import Axes
from haloconv.axes.ground import METRE
from haloconv.axes.units import Quantity
from haloconv.settings.fields import Model
from haloconv.steps import sphere_reference  # noqa: F401
from haloconv.steps.graph import Graph
from haloconv.steps.quantity import effect_of, gain_of
from haloconv_workers.program import Node
from haloconv_workers.steps.seam import RepeatedSeam

gain_of.register(RepeatedSeam, lambda seam: gain_of(seam.step))
effect_of.register(RepeatedSeam, lambda seam: effect_of(seam.step))


def with_seams(graph: Graph, needed: Iterable[int]) -> list[Node]:
    """The graph's nodes. Each `needed` one that wraps round the globe counts a repeated column of longitudes once."""
    nodes = graph.nodes
    has_seam = False
    for number in needed:
        step, sources = nodes[number]
        axes = graph.grid(sources[0]).axes
        for index, axis in enumerate(axes):
            if not axis.meridians or not (period := axis.meridians.period) or period == axis.meridians.length:
                continue
            if step.wraps(len(axes))[index]:
                has_seam = True
                step = RepeatedSeam(step, index, period, axis.meridians.length - period)
        nodes[number] = Node(step, sources)
    if has_seam:
        graph.corrects("0.3.0", "a longitude that is stored twice was counted twice")
    return nodes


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
