"""Gives the results of one image their passes: for hidden arrays, for the outputs, and for their pyramids."""

from __future__ import annotations

import bisect
import functools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from haloconv.design.computing import FittedImage
from haloconv.design.hidden_arrays import HiddenArrays, UncutResult
from haloconv.design.passes import Computation, Pass
from haloconv.design.pyramids import level_passes
from haloconv.design.results import makes_holes
from haloconv.design.storing import StoredResult, Target, stored_results
from haloconv.inputs.model.image import Image
from haloconv.inputs.model.reads import Needed
from haloconv.outputs.nodata import declares_holes
from haloconv.steps.fitted import FittedSteps
from haloconv.stores.store import WritableStore
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.region import Region
from haloconv_workers.steps.base import Step

ADDED = -1
"""In a role's `nodes`, a node that no step of the job has made."""


class PassRole(NamedTuple):
    """What one pass does for its job."""

    image: int
    """The position of the pass's image in the job's input."""
    publication: int | None
    """The index of the publication that the pass stores a part of, or None if it fills a hidden array."""
    label: str
    """What a plan calls the pass's result."""
    nodes: tuple[int, ...]
    """For each node of the pass's program, its number among the image's fitted steps, or ADDED."""
    uncut: Computation | None = None
    """For the full level of an output: the same values as one program on the job's inputs, with no hidden array."""


class ImageDesign(NamedTuple):
    """How the results of one image are computed and stored."""

    fitted: FittedImage
    results: Sequence[StoredResult]
    passes: Sequence[Pass]
    """Each pass comes after those whose sinks it reads."""
    roles: Sequence[PassRole]
    needed: Needed

    def results_in(self, publication: int) -> list[StoredResult]:
        return [result for result in self.results if result.publication == publication]

    @property
    def hidden_arrays(self) -> list[str]:
        """The keys of the arrays that are stored between passes."""
        return [own.sink.array.key for own, role in zip(self.passes, self.roles) if role.publication is None]


def _read_region(computation: Computation) -> Region:
    """The region of the input's view that a computation may read. It may reach beyond the faces."""
    program = computation.program
    volume = computation.source.shape
    reaches = program.reaches(volume)
    if program.output_grid(volume) == GridMap.identity(volume) and all(reach.is_exact for reach in reaches):
        return computation.window.grown([reach.halo for reach in reaches])
    spans = computation.needs(Region.whole(computation.shape)).spans
    # Parts of an axis that wraps may reach round its faces, although the whole doesn't.
    return Region.of([(0, length) if reach.wraps else span for span, length, reach in zip(spans, volume, reaches)])


def _needed(image: Image, computations: Sequence[Computation]) -> Needed:
    """The stored indices along each axis that any block may read."""
    region = functools.reduce(Region.hull, map(_read_region, computations))
    wraps = map(any, zip(*(computation.program.wraps(len(image.axes)) for computation in computations)))
    needed: list[Sequence[int]] = []
    for axis, ((start, stop), length, is_wrapped) in enumerate(zip(region.spans, image.array.shape, wraps)):
        if columns := image.turned.get(axis):
            near = range(start, min(stop, start + len(columns)))
            needed.append(sorted(columns[index % len(columns)] for index in near))
        elif axis in image.view.picks:
            needed.append(image.indices(axis))
        elif is_wrapped and (start < 0 or stop > length):
            needed.append(range(length))
        else:
            needed.append(range(max(0, start), min(length, stop)))
    return needed


def _node_numbers(array_pass: Pass, steps: FittedSteps) -> tuple[int, ...]:
    """The number among the fitted steps of each of a pass's nodes. Cutting keeps the nodes' steps and their order."""
    numbers = []
    start = 0
    for step, _ in array_pass.program.nodes:
        number = next((n for n in range(start, len(steps.nodes)) if steps.nodes[n].step is step), ADDED)
        numbers.append(number)
        start = max(start, number + 1)
    return tuple(numbers)


def _hidden_role(number: int, array_pass: Pass, steps: FittedSteps, reduction: Step | None) -> PassRole:
    nodes = _node_numbers(array_pass, steps)
    last = next((own for own, node in enumerate(steps.nodes) if node.step is reduction), max(nodes))
    step = bisect.bisect_right(steps.first_nodes, last) - 1
    return PassRole(number, None, f"a stored result of steps[{max(step, 0)}]", nodes)


def _output_passes(
    number: int, fitted: FittedImage, result: StoredResult, last: Computation, path: str
) -> Iterator[tuple[Pass, PassRole]]:
    """The pass that stores a result, and those for the levels of its pyramid. `last` is the result's last part."""
    name = os.path.basename(path)
    first = Pass(last.source, last.program, last.window, last.extras, last.strict, sink=result.sink)
    yield first, PassRole(number, result.publication, name, _node_numbers(first, fitted.steps), result.computation)
    for level, array_pass in enumerate(level_passes(result.output) if result.output else (), 1):
        yield array_pass, PassRole(number, result.publication, f"level {level} of {name}", (ADDED,))


def design_image(number: int, fitted: FittedImage, targets: Sequence[Target], store: WritableStore) -> ImageDesign:
    """Arrange the results of the input's image with this number in their publications, and give them their passes."""
    results = [result for target in targets for result in stored_results(target, fitted, store)]
    uncut = [
        UncutResult(
            result.computation,
            result.steps.stored,
            result.sink.unit if result.output else None,
            declares_holes(fitted.image) or makes_holes(result.computation.program),
        )
        for result in results
    ]
    hidden = HiddenArrays(uncut, store, number, fitted.image.axes)
    found = [
        (own, _hidden_role(number, own, fitted.steps, reduction))
        for own, reduction in zip(hidden.passes, hidden.reductions)
    ]
    paths = {target.publication: target.member.job.first_output.path for target in targets}
    for result, last in zip(results, hidden.computations):
        found += _output_passes(number, fitted, result, last, paths[result.publication])
    passes, roles = zip(*found)
    return ImageDesign(fitted, results, passes, roles, _needed(fitted.image, [own.computation for own in results]))
