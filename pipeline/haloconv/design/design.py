"""What a job computes and stores, whatever runs it."""

from __future__ import annotations

import dataclasses
import datetime
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from haloconv.array_io.array import StoredArray
from haloconv.array_io.listing import ObjectGrid
from haloconv.base import limits
from haloconv.base.axes import Axes, label
from haloconv.base.urls import redacted
from haloconv.base.version import VERSION
from haloconv.design.passes import Filtering, Halving, Pass
from haloconv.inputs.image import Image, View
from haloconv.inputs.inventory import Needed, digest, fingerprint_of
from haloconv.inputs.opening import open_input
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
from haloconv.settings.fields import Model, paths_in
from haloconv.steps.build import FittedSteps, check_numeric, fit_steps
from haloconv.steps.context import Notes
from haloconv_workers.core.errors import JobError
from haloconv_workers.executor import Tally
from haloconv_workers.program import Program
from haloconv_workers.steps.unpack import Unpack

_INLINE_WEIGHTS = 1024
"""Provenance repeats inline weights up to this many values. It always has their digest."""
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
        return _count_objects([image.array for image in self.identity.dataset.images], self.identity.needed)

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
        return {
            "version": PROVENANCE_VERSION,
            "software": f"haloconv {VERSION}",
            "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "fingerprint": self.identity.fingerprint,
            "weights": self.identity.weights,
            "input": self.identity.inventory.state.folded(_PROVENANCE_DIGESTS)._asdict(),
            "job": {key: _recorded(getattr(self.job, key)) for key in ("input", "steps", "output")},
            "steps": self.steps.meanings,
            "block": blocks,
            **tally._asdict(),
        }


def _recorded(value: Any) -> Any:
    """Part of a job as strict JSON, without credentials."""
    if isinstance(value, Model):
        given = {key: getattr(value, key) for key in type(value).model_fields if key in value.model_fields_set}
        return {
            key: redacted(v) if key == "path" and v else _recorded(v)
            for key, v in given.items()
            if key != "storage_options"
        }
    if isinstance(value, dict):
        return {str(key): _recorded(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return _recorded(value.tolist()) if value.size <= _INLINE_WEIGHTS else f"{value.size} values"
    if type(value) in (list, tuple):
        return [_recorded(item) for item in value]
    is_plain = value is None or isinstance(value, int | str) or (isinstance(value, float) and abs(value) < float("inf"))
    return value if is_plain else str(value)


def _program(job: Job, image: Image, steps: FittedSteps) -> Program:
    program = steps.program(
        image.array.dtype, job.output.dtype, lambda key: job.place(key.replace("dtype", "output.dtype"))
    )
    halo = program.halo(len(image.axes))
    for axis in image.view.picks:
        if halo[axis]:
            raise JobError(
                f"{job.place(f'input.select.{label(image.axes, axis)}')}: this axis is filtered, so its selection "
                'can have no gaps. Give an index, or a range such as "10:20".'
            )
    return program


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


def _passes(job: Job, output: OutputImage, program: Program, notes: Notes) -> Iterator[Pass]:
    image = output.image
    first = output.levels[0].array
    fill = first.fill.real
    work = Filtering(dataclasses.replace(program, fill=fill), image.view.shape, image.window.start, image.unpack.nodata)
    yield Pass(0, image.view, work, first, output.arrangement, image.window.shape, job.input.missing_chunks == "error")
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


def design_job(job: Job) -> Design:
    """Check all of a job that doesn't depend on its workers or on what the output path holds."""
    dataset = open_input(job.input, job.place)
    store = destination.open_output(job)
    inputs = [dataset.root, *(path for image in dataset.images for path in image.array.paths())]
    sources = [("the input", path) for path in dict.fromkeys(inputs)]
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
        if key not in steps:
            steps[key] = fit_steps(job.steps, image.selected_axes, image.array.name, job.place, notes, image.unpack)
        program = _program(job, image, steps[key])
        request = ImageRequest(job.output, store, dataset, image, program.output, program.names, job.place)
        outputs.append(output_format.arrange(request))
        passes += _passes(job, outputs[-1], program, notes)
        needed.append(_needed(image, program))
    _check_size(job, "input", [image.array for image in dataset.images], needed)
    targets = [array_pass.target for array_pass in passes]
    _check_size(job, "output", targets, [[range(n) for n in target.shape] for target in targets])

    with reading_input(job, dataset):
        fingerprint = {
            "steps": digest(list({axes: fitted.meanings for (axes, _), fitted in steps.items()}.values())),
            "input": fingerprint_of(dataset),
            "output": digest([[level.node.key, level.node.metadata] for output in outputs for level in output.levels]),
        }
    halves_holes = any(array_pass.halves_holes for array_pass in passes)
    identity = Identity(
        job, fingerprint, digest(sorted(notes.used_weights)), _recorded(job.steps), dataset, needed, halves_holes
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
