"""Makes all passes for one image of the input: those for hidden arrays, for the outputs, and for their pyramids."""

from __future__ import annotations

import bisect
import collections
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from haloconv.design.computing import FittedImage
from haloconv.design.hidden_arrays import HiddenArrays, UncutResult
from haloconv.design.in_place import in_place_if_possible
from haloconv.design.input_indices import input_indices
from haloconv.design.passes import Computation, Pass
from haloconv.design.pyramids import level_passes
from haloconv.design.results import makes_holes
from haloconv.design.storing import StoredResult, Target, stored_results
from haloconv.design.tiles import in_tiles_if_possible
from haloconv.inputs.model.reads import Needed
from haloconv.outputs.nodata import declares_holes
from haloconv.publishing.ledger import Arrays
from haloconv.steps.fitted import FittedSteps
from haloconv.stores.store import WritableStore
from haloconv_workers.steps.base import Step

NOT_FROM_A_STEP = -1
"""In `PassRole.nodes`, a node that no step of the job has made, such as the `Where` of an output's mask."""


class PassRole(NamedTuple):
    """What one pass does for its job."""

    image: int
    """The position of the pass's image in the job's input."""
    publication: int | None
    """The index of the publication that the pass stores a part of, or None if it fills a hidden array."""
    label: str
    """What a plan calls the pass's result."""
    nodes: tuple[int, ...]
    """For each node of the pass's program, its index in the image's `FittedSteps.nodes`, or NOT_FROM_A_STEP."""
    uncut: Computation | None = None
    """For the pass that stores a result at full resolution: its computation before cutting, which `verify` needs."""


class ImageDesign(NamedTuple):
    """How the results of one image are computed and stored."""

    fitted: FittedImage
    results: Sequence[StoredResult]
    passes: Sequence[Pass]
    """Each pass comes after those whose sinks it reads."""
    roles: Sequence[PassRole]
    needed: Needed
    """Along each axis of the input's stored array, the indices that any block may read."""

    def results_in(self, publication: int) -> list[StoredResult]:
        return [result for result in self.results if result.publication == publication]

    @property
    def hidden_arrays(self) -> list[str]:
        """The keys of the arrays that are stored between passes."""
        pairs = zip(self.passes, self.roles)
        return [array_pass.sink.array.key for array_pass, role in pairs if role.publication is None]


def _node_numbers(array_pass: Pass, steps: FittedSteps) -> tuple[int, ...]:
    """The index in `steps.nodes` of each of a pass's nodes. Cutting keeps the nodes' steps and their order."""
    numbers = []
    start = 0
    for step, _ in array_pass.program.nodes:
        number = next((n for n in range(start, len(steps.nodes)) if steps.nodes[n].step is step), NOT_FROM_A_STEP)
        numbers.append(number)
        start = max(start, number + 1)
    return tuple(numbers)


def _hidden_role(number: int, array_pass: Pass, steps: FittedSteps, reduction: Step | None) -> PassRole:
    """The role of a pass that fills a hidden array. Its label names the job's step that made its last node.

    The phases of a `reduction` are not among the fitted nodes, so the reduction's own node stands for them.
    """
    nodes = _node_numbers(array_pass, steps)
    last_node = next((index for index, node in enumerate(steps.nodes) if node.step is reduction), max(nodes))
    job_step = bisect.bisect_right(steps.first_nodes, last_node) - 1
    # The nodes before the first step's unpack the inputs.
    label = f"a stored result of steps[{job_step}]" if job_step >= 0 else "a stored copy of an input"
    return PassRole(number, None, label, nodes)


def _output_passes(
    number: int, fitted: FittedImage, result: StoredResult, last: Computation, path: str
) -> Iterator[tuple[Pass, PassRole]]:
    """The pass that stores a result, and those for the levels of its pyramid. `last` is what cutting has left."""
    name = os.path.basename(path)
    first = Pass.of(last, result.sink)
    yield first, PassRole(number, result.publication, name, _node_numbers(first, fitted.steps), result.computation)
    for level, array_pass in enumerate(level_passes(result.output) if result.output else (), 1):
        yield array_pass, PassRole(number, result.publication, f"level {level} of {name}", (NOT_FROM_A_STEP,))


def _design_image(
    number: int, fitted: FittedImage, results: list[StoredResult], paths: Mapping[int, str], store: WritableStore
) -> ImageDesign:
    """Make the passes of the input's image `number`. `paths` has the path of each publication."""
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
        (array_pass, _hidden_role(number, array_pass, fitted.steps, reduction))
        for array_pass, reduction in zip(hidden.passes, hidden.reductions)
    ]
    for result, last in zip(results, hidden.computations):
        found += _output_passes(number, fitted, result, last, paths[result.publication])
    passes, roles = zip(*found)
    needed = input_indices(fitted.image, [result.computation for result in results])
    return ImageDesign(fitted, results, passes, roles, needed)


def design_images(
    images: Sequence[FittedImage], targets: Sequence[Sequence[Target]], store: WritableStore, begun: Arrays
) -> list[ImageDesign]:
    """Design the input's images: arrange their results in their publications, and make their passes.

    `targets` has the publications of each image. `begun` has the arrays that an unfinished job has claimed.
    """
    arranged: dict[int, list[tuple[int, StoredResult]]] = collections.defaultdict(list)
    for number, fitted in enumerate(images):
        for target in targets[number]:
            arranged[target.publication] += [(number, result) for result in stored_results(target, fitted, store)]
    # Where a result lies in its file depends on the results of the other images.
    results: list[list[StoredResult]] = [[] for _ in images]
    by_publication = {target.publication: target for own in targets for target in own}
    for publication, target in sorted(by_publication.items()):
        numbers, own = zip(*arranged[publication])
        for number, result in zip(numbers, in_place_if_possible(target, list(own), begun)):
            results[number].append(in_tiles_if_possible(target, result, begun))
    paths = {publication: target.member.job.first_output.path for publication, target in by_publication.items()}
    return [_design_image(number, fitted, results[number], paths, store) for number, fitted in enumerate(images)]
