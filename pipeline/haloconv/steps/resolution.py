"""Follows a radio image's resolution through the steps, so that a header never states a beam that no longer holds."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Literal

from haloconv.inputs.beams import Beam, loses_beam, with_beam, without_beam
from haloconv.inputs.cropping import Selected
from haloconv.inputs.image import Image
from haloconv_workers.program import INPUT, Node, Value

Resolution = Beam | Literal["input", "unknown"]


def resolution_of(
    values: Iterable[Value],
    nodes: Sequence[Node],
    beams: Mapping[Value, Beam],
    space: Sequence[int],
    ndim: int,
    origin: int = 0,
) -> Resolution:
    """The resolution that all these values have.

    `beams` has the results of `beam` steps, and `space` the spatial axes. `origin` is the position of the input whose
    beam counts. Any other input, such as a mask or a primary beam, has a say only once it has been brought to a beam.
    """
    found: dict[Value, set[Resolution]] = {Value(INPUT, origin): {"input"}}

    def joined(sources: Iterable[Value]) -> set[Resolution]:
        return {one for source in sources for one in ({beams[source]} if source in beams else found.get(source, ()))}

    for number, (step, sources) in enumerate(nodes):
        own = joined(sources)
        if own and any(step.reach(ndim)[axis] for axis in space):
            own = {"unknown"}
        found |= {Value(number, position): own for position in range(step.results)}
    resolutions = joined(values)
    return resolutions.pop() if len(resolutions) == 1 else "unknown"


def inputs_of(values: Iterable[Value], nodes: Sequence[Node], ends: Container[Value] = ()) -> set[int]:
    """The positions of the inputs that these values are computed from, other than by way of the values in `ends`."""
    pending = list(values)
    seen = set(pending)
    while pending:
        value = pending.pop()
        if value.node != INPUT and value not in ends:
            pending += set(nodes[value.node].sources) - seen
            seen.update(nodes[value.node].sources)
    return {value.position for value in seen if value.node == INPUT}


def follow_resolution(selected: Selected, resolution: Resolution) -> Selected:
    """The description of a result that has this resolution."""
    if isinstance(resolution, Beam):
        return with_beam(selected, resolution)
    return without_beam(selected) if resolution == "unknown" else selected


def resolution_warnings(image: Image, resolution: Resolution) -> list[str]:
    """The warning for a result that has lost its beam."""
    if resolution != "unknown" or not loses_beam(image.description.fits, image.axes):
        return []
    return [
        "The steps change the resolution, so the output states no beam, and no unit per beam. To smooth a radio image "
        "and keep those, use the step beam."
    ]
