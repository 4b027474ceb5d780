"""What a job computes and stores, whatever runs it."""

from __future__ import annotations

import dataclasses
import datetime
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import haloconv
from haloconv import limits
from haloconv.axes import label
from haloconv.inputs.image import Image, View
from haloconv.inputs.inventory import Needed, digest, fingerprint_of
from haloconv.inputs.opening import open_input
from haloconv.job.fields import Model, paths_in
from haloconv.job.model import Job
from haloconv.outputs import destination
from haloconv.outputs.arrangement import Arrangement
from haloconv.outputs.destination import Destination
from haloconv.outputs.identity import Identity, reading_input
from haloconv.outputs.overlap import check_apart
from haloconv.outputs.product import PROVENANCE_VERSION, OutputImage, Product, output_image
from haloconv.planning.passes import Filtering, Halving, Pass
from haloconv.programs.build import build_steps, check_numeric, make_program
from haloconv.programs.context import Built, Context
from haloconv.storage.array import StoredArray
from haloconv.storage.listing import ObjectGrid
from haloconv.storage.store import redacted
from haloconv_workers.errors import JobError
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
    steps: list[Built]
    """For the first image."""
    passes: tuple[Pass, ...]
    destination: Destination
    warnings: tuple[str, ...]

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

    def uses_halo(self, kind: str) -> bool:
        """Whether any step deconvolves with this kind of halo."""
        steps = [member for step in self.job.steps for member in (step.bank or {"": step}).values()]
        return any(step.richardson_lucy and step.richardson_lucy.halo == kind for step in steps)

    def provenance(self, blocks: list[int], tally: Tally) -> dict[str, Any]:
        assert self.identity.inventory is not None
        return {
            "version": PROVENANCE_VERSION,
            "software": f"haloconv {haloconv.__version__}",
            "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "fingerprint": self.identity.fingerprint,
            "weights": self.identity.weights,
            "input": self.identity.inventory.state.folded(_PROVENANCE_DIGESTS)._asdict(),
            "job": {key: _recorded(getattr(self.job, key)) for key in ("input", "steps", "output")},
            "steps": [one.meaning for one in self.steps],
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


def _program(job: Job, image: Image, built: list[Built]) -> Program:
    steps = [*[image.unpack] * (image.unpack != Unpack()), *(one.step for one in built)]
    program = make_program(
        steps, image.array.dtype, job.output.dtype, lambda key: job.place(key.replace("dtype", "output.dtype"))
    )
    halo = program.halo(len(image.axes))
    for axis in image.view.picks:
        if halo[axis]:
            raise JobError(
                f"{job.place(f'input.select.{label(image.axes, axis)}')}: this axis is filtered, so its selection "
                'can have no gaps. Give an index, or a range such as "10:20".'
            )
    return program


def _hole_value(job: Job, output: OutputImage) -> float | None:
    """What marks a hole in the output, if the input or the steps declare holes."""
    image, array = output.image, output.levels[0].array
    if array.dtype.kind in "iu":
        return array.fill if array.fill in image.unpack.nodata else None
    filters = [getattr(member, member.name) for step in job.steps for member in (step.bank or {"": step}).values()]
    declared = array.fill != array.fill or any(settings.nan != "propagate" for settings in filters)
    return math.nan if declared else None


def _needed(image: Image, program: Program) -> Needed:
    """Along each axis, the stored indices that any block may read."""
    needed: list[Sequence[int]] = []
    spans = image.window.grown(program.halo(len(image.axes))).spans
    for axis, ((start, stop), length) in enumerate(zip(spans, image.array.shape)):
        if axis in image.view.picks:
            needed.append(image.indices(axis))
        elif program.wraps and (start < 0 or stop > length):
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


def _passes(job: Job, output: OutputImage, program: Program) -> Iterator[Pass]:
    image, first = output.image, output.levels[0].array
    fill = first.fill.real
    work = Filtering(dataclasses.replace(program, fill=fill), image.view.shape, image.window.start)
    yield Pass(0, image.view, work, first, output.arrangement, image.window.shape, job.input.missing_chunks == "error")
    for stage, (finer, level) in enumerate(zip(output.levels, output.levels[1:]), 1):
        halving = Halving(level.halving, finer.array.shape, fill, _hole_value(job, output))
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

    warnings = list(dataset.notes)
    used_weights: list[str] = []
    outputs: list[OutputImage] = []
    passes: list[Pass] = []
    needed: list[Needed] = []
    steps: dict[Any, list[Built]] = {}
    for image in dataset.images:
        check_numeric(image.array.dtype, f"{job.place('input')}: {image.array.name}")
        axes = image.selected_axes
        if axes not in steps:
            steps[axes] = build_steps(Context(axes, image.array.name, job.place, warnings, used_weights), job.steps)
        program = _program(job, image, steps[axes])
        outputs.append(output_image(job.output, store, dataset, image, program, job.place))
        passes += _passes(job, outputs[-1], program)
        needed.append(_needed(image, program))
    _check_size(job, "input", [image.array for image in dataset.images], needed)
    targets = [one.target for one in passes]
    _check_size(job, "output", targets, [[range(n) for n in target.shape] for target in targets])

    with reading_input(job, dataset):
        fingerprint = {
            "steps": digest([[one.meaning for one in built] for built in steps.values()]),
            "input": fingerprint_of(dataset),
            "output": digest([[level.node.key, level.node.metadata] for output in outputs for level in output.levels]),
        }
    halves_holes = any(one.halves_holes for one in passes)
    identity = Identity(
        job, fingerprint, digest(sorted(used_weights)), _recorded(job.steps), dataset, needed, halves_holes
    )
    product = Product(store, dataset, tuple(outputs))
    return Design(
        job,
        product,
        next(iter(steps.values())),
        tuple(sorted(passes, key=lambda one: one.stage)),
        Destination(store, identity, tuple(sources), product.arrays),
        tuple(dict.fromkeys(warnings)),
    )
