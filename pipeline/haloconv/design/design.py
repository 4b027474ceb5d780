"""What a job computes and stores, whatever runs it."""

from __future__ import annotations

import dataclasses
import datetime
import math
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from haloconv.array_io.array import StoredArray
from haloconv.array_io.listing import ObjectGrid
from haloconv.base import limits
from haloconv.base.axes import Axes, label
from haloconv.base.version import VERSION
from haloconv.design.passes import Filtering, Halving, Pass
from haloconv.design.recording import recorded
from haloconv.inputs.extra import ExtraInput, match_extra
from haloconv.inputs.image import Image, View
from haloconv.inputs.inventory import Needed, digest, fingerprint_of
from haloconv.inputs.opening import Sources, open_sources
from haloconv.job.model import Job
from haloconv.outputs import destination
from haloconv.outputs.arrangement import Arrangement
from haloconv.outputs.destination import Destination
from haloconv.outputs.formats.table import choose_format
from haloconv.outputs.identity import Identity, reading_input
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.overlap import check_apart
from haloconv.outputs.product import Product
from haloconv.outputs.provenance import PROVENANCE_VERSION
from haloconv.settings.fields import paths_in
from haloconv.steps.build import FittedSteps, check_numeric, fit_steps
from haloconv.steps.context import Notes
from haloconv_workers.core.errors import JobError
from haloconv_workers.executor import Tally
from haloconv_workers.program import Program
from haloconv_workers.steps.unpack import Unpack

_PROVENANCE_DIGESTS = 16


@dataclass(frozen=True)
class Design:
    job: Job
    product: Product
    steps: FittedSteps
    """The steps as they are fitted to the first image."""
    passes: tuple[Pass, ...]
    destination: Destination
    notes: Notes

    @property
    def identity(self) -> Identity:
        return self.destination.identity

    @property
    def input_objects(self) -> int:
        return _count_objects([image.array for image in self.identity.sources.images], self.identity.needed)

    @property
    def missing_chunks(self) -> int | None:
        """How many of the input's chunks or shards aren't stored, if it has been listed."""
        return self.identity.inventory.absent if self.identity.inventory else None

    def with_input_listed(self) -> Design:
        return dataclasses.replace(
            self, destination=dataclasses.replace(self.destination, identity=self.identity.listed())
        )

    def provenance(self, blocks: list[int], tally: Tally) -> dict[str, Any]:
        assert self.identity.inventory is not None
        sections = (
            ("input", "extra_inputs", "steps", "output") if self.job.extra_inputs else ("input", "steps", "output")
        )
        return {
            "version": PROVENANCE_VERSION,
            "software": f"haloconv {VERSION}",
            "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "fingerprint": self.identity.fingerprint,
            "weights": self.identity.weights,
            "input": self.identity.inventory.state.folded(_PROVENANCE_DIGESTS)._asdict(),
            "job": {key: recorded(getattr(self.job, key)) for key in sections},
            "steps": self.steps.meanings,
            "block": blocks,
            **tally._asdict(),
        }


def _program(job: Job, image: Image, extras: Sequence[ExtraInput], steps: FittedSteps) -> Program:
    dtypes = [image.array.dtype, *(extra.view.array.dtype for extra in extras)]
    program = steps.program(dtypes, job.output.dtype, lambda key: job.place(key.replace("dtype", "output.dtype")))
    halo = program.halo(len(image.axes))
    for axis in image.view.picks:
        if halo[axis]:
            raise JobError(
                f"{job.place(f'input.select.{label(image.axes, axis)}')}: this axis is filtered, so its selection "
                'can have no gaps. Give an index, or a range such as "10:20".'
            )
    return program


def _keeps_scale(program: Program, image: Image) -> bool:
    """Whether a flat image keeps its level, as under a blur. The result then suits the input's display window."""
    levels = [(program.of_constant(stored), image.unpack.of_constant(stored)) for stored in (1.0, 100.0)]
    return not program.names and all(
        result is not None and level is not None and math.isclose(result, level, rel_tol=0.1)
        for result, level in levels
    )


def _hole_value(notes: Notes, output: OutputImage) -> float | None:
    """What marks a hole in the output, if the input or the steps declare holes."""
    image = output.image
    array = output.levels[0].array
    if array.dtype.kind in "iu":
        return array.fill if array.fill in image.unpack.nodata else None
    return math.nan if array.fill != array.fill or notes.keeps_holes else None


def _needed(image: Image, program: Program) -> Needed:
    """Along each axis, the stored indices that any block may read."""
    needed: list[Sequence[int]] = []
    spans = image.window.grown(program.halo(len(image.axes))).spans
    for axis, ((start, stop), length) in enumerate(zip(spans, image.array.shape)):
        if axis in image.view.picks:
            needed.append(image.indices(axis))
        elif program.wraps(len(spans))[axis] and (start < 0 or stop > length):
            needed.append(range(length))
        else:
            needed.append(range(max(0, start), min(length, stop)))
    return needed


def _count_objects(arrays: Sequence[StoredArray], needed: Sequence[Needed]) -> int:
    return sum(ObjectGrid.holding(indices, array.objects).size for array, indices in zip(arrays, needed))


def _check_size(job: Job, key: str, arrays: Sequence[StoredArray], needed: Sequence[Needed]) -> None:
    objects = _count_objects(arrays, needed)
    if objects > limits.OBJECTS:
        remedy = "Select part of it" if key == "input" else "Give it larger chunks or shards"
        raise JobError(
            f"{job.place(key)}: it has {objects:.3g} chunks or shards, over the limit of {limits.OBJECTS:,}. {remedy}."
        )


def _passes(
    job: Job, output: OutputImage, extras: tuple[ExtraInput, ...], program: Program, notes: Notes
) -> Iterator[Pass]:
    image = output.image
    first = output.levels[0].array
    fill = first.fill.real
    work = Filtering(dataclasses.replace(program, fill=fill), image.view.shape, image.window.start, image.unpack.nodata)
    strict = job.input.missing_chunks == "error"
    yield Pass(0, image.view, work, first, output.arrangement, image.window.shape, strict, extras)
    for stage, (finer, level) in enumerate(zip(output.levels, output.levels[1:]), 1):
        halving = Halving(level.halving, finer.array.shape, fill, _hole_value(notes, output))
        yield Pass(
            stage,
            View(finer.array),
            halving,
            level.array,
            Arrangement(tuple(range(len(level.halving)))),
            level.array.shape,
        )


def _extras(job: Job, opened: Sources, image: Image) -> tuple[ExtraInput, ...]:
    extras = []
    for name, extra in opened.extras.items():
        place = job.place(f"extra_inputs.{name}")
        check_numeric(extra.images[0].array.dtype, f"{place}: {extra.root}")
        try:
            extras.append(match_extra(image, extra, job.extra_inputs[name]))
        except ValueError as error:
            raise JobError(f"{place}: {error}") from None
    return tuple(extras)


def _check_functions(notes: Notes) -> None:
    for place, function in notes.functions:
        try:
            pickle.dumps(function)
        except Exception as error:
            raise JobError(
                f"{place}: the function can't be sent to workers ({error}). Make what it can't take along inside it."
            ) from error


def design_job(job: Job) -> Design:
    """Check all of a job that doesn't depend on its workers or on what the output path holds."""
    opened = open_sources(job.input, job.extra_inputs, job.place)
    dataset = opened.main
    store = destination.open_output(job)
    inputs = [dataset.root, *(path for image in dataset.images for path in image.array.paths())]
    sources = [("the input", path) for path in dict.fromkeys(inputs)]
    sources += [(f"the extra input {name}", extra.root) for name, extra in opened.extras.items()]
    sources += [("the weights", path) for path in paths_in(job.steps)]
    if job.file:
        sources.append(("the job file", job.file))
    check_apart(job, store, sources)

    output_format = choose_format(job.output, dataset)
    notes = Notes(list(dataset.notes))
    outputs: list[OutputImage] = []
    passes: list[Pass] = []
    needed: list[Needed] = []
    steps: dict[tuple[Axes, Unpack], FittedSteps] = {}
    for image in dataset.images:
        check_numeric(image.array.dtype, f"{job.place('input')}: {image.array.name}")
        key = image.selected_axes, image.unpack
        extras = _extras(job, opened, image)
        if key not in steps:
            unpacks = {"input": image.unpack} | {name: extra.images[0].unpack for name, extra in opened.extras.items()}
            steps[key] = fit_steps(job.steps, image.selected_axes, image.array.name, job.place, notes, unpacks)
        program = _program(job, image, extras, steps[key])
        request = ImageRequest(
            job.output, store, dataset, image, program.output, program.names, _keeps_scale(program, image), job.place
        )
        outputs.append(output_format.arrange(request))
        passes += _passes(job, outputs[-1], extras, program, notes)
        needed.append(_needed(image, program))
    # The fields of a plate share each extra input, and may need different parts of it.
    shared = needed[0] if len(needed) == 1 else [range(length) for length in dataset.images[0].array.shape]
    needed += [extra.needed(shared) for extra in passes[0].extras]
    _check_functions(notes)
    _check_size(job, "input", [image.array for image in opened.images], needed)
    targets = [array_pass.target for array_pass in passes]
    _check_size(job, "output", targets, [[range(n) for n in target.shape] for target in targets])

    with reading_input(job, opened):
        fingerprint = {
            "steps": digest(list({axes: fitted.meanings for (axes, _), fitted in steps.items()}.values())),
            "input": fingerprint_of(opened),
            "output": digest([[level.node.key, level.node.metadata] for output in outputs for level in output.levels]),
        }
    halves_holes = any(array_pass.halves_holes for array_pass in passes)
    identity = Identity(
        job, fingerprint, digest(sorted(notes.used_weights)), recorded(job.steps), opened, needed, halves_holes
    )
    product = Product(store, dataset, output_format, tuple(outputs))
    return Design(
        job,
        product,
        next(iter(steps.values())),
        tuple(sorted(passes, key=lambda array_pass: array_pass.stage)),
        Destination(store, identity, tuple(sources), product.arrays),
        notes,
    )
