"""What a job computes and stores, whatever runs it."""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import haloconv
from haloconv.axes import label
from haloconv.inputs.image import Image, View
from haloconv.inputs.opening import open_input
from haloconv.job.fields import Model
from haloconv.job.model import Job
from haloconv.outputs import destination, ledger
from haloconv.outputs.arrangement import Arrangement
from haloconv.outputs.product import OutputImage, Product, output_image
from haloconv.planning.passes import Filtering, Halving, Pass
from haloconv.programs.build import build_steps, check_numeric, make_program
from haloconv.programs.context import Built, Context
from haloconv.storage.store import redacted
from haloconv_workers.errors import JobError
from haloconv_workers.executor import Tally
from haloconv_workers.program import Program
from haloconv_workers.steps.unpack import Unpack

_INLINE_WEIGHTS = 1024
"""Provenance repeats inline weights up to this many values. It always has their digest."""


@dataclass(frozen=True)
class Design:
    job: Job
    product: Product
    steps: list[Built]
    """For the first image."""
    passes: tuple[Pass, ...]
    fingerprint: ledger.Fingerprint
    warnings: tuple[str, ...]

    def uses_halo(self, kind: str) -> bool:
        """Whether any step deconvolves with this kind of halo."""
        steps = [member for step in self.job.steps for member in (step.bank or {"": step}).values()]
        return any(step.richardson_lucy and step.richardson_lucy.halo == kind for step in steps)

    def provenance(self, blocks: list[int], tally: Tally) -> dict[str, Any]:
        return {
            "version": ledger.VERSION,
            "software": f"haloconv {haloconv.__version__}",
            "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "fingerprint": self.fingerprint,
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


def _digest(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _identity(image: Image, sampled: bool) -> Any:
    unpack = image.unpack
    return {
        "array": image.array.identity() if sampled else [image.array.shape, image.array.dtype.name],
        "key": image.key,
        "axes": [[axis.name, axis.kind, axis.spacing and str(axis.spacing)] for axis in image.axes],
        "selected": [[axis, repr(indices)] for axis, indices in sorted(image.selected.items())],
        "unpack": [[float(value) for value in unpack.nodata], float(unpack.scale), float(unpack.offset)],
    }


def _files(value: Any) -> Iterator[str]:
    """The paths in a job's steps."""
    if isinstance(value, Model):
        yield from filter(None, [getattr(value, "path", None)])
        value = dict(value)
    for item in value.values() if isinstance(value, dict) else value if type(value) is tuple else ():
        yield from _files(item)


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


def _passes(job: Job, output: OutputImage, program: Program) -> Iterator[Pass]:
    image, first = output.image, output.levels[0].array
    fill = first.fill.real
    work = Filtering(dataclasses.replace(program, fill=fill), image.view.shape, image.window.start)
    yield Pass(0, image.view, work, first, output.arrangement, image.window.shape, job.input.missing_chunks == "error")
    for stage, (finer, level) in enumerate(zip(output.levels, output.levels[1:]), 1):
        halving = Halving(level.halving, finer.array.shape, fill)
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
    dataset, store = open_input(job.input, job.place), destination.open_output(job)
    sources = [("the input", dataset.root), *(("the input", p) for i in dataset.images for p in i.array.paths())]
    sources += [
        *(("the weights", path) for path in _files(job.steps)),
        *[("the job file", job.file or "")] * bool(job.file),
    ]
    destination.check_apart(job, store, dict.fromkeys(sources))

    warnings, outputs, passes, steps = list(dataset.notes), [], list[Pass](), dict[Any, list[Built]]()
    for image in dataset.images:
        check_numeric(image.array.dtype, f"{job.place('input')}: {image.array.name}")
        axes = image.selected_axes
        if axes not in steps:
            steps[axes] = build_steps(Context(axes, image.array.name, job.place, warnings), job.steps)
        program = _program(job, image, steps[axes])
        outputs.append(output_image(job.output, store, dataset, image, program, job.place))
        passes += _passes(job, outputs[-1], program)

    stride = max(1, len(outputs) // 8)
    try:
        inputs = [_identity(image, sampled=i % stride == 0) for i, image in enumerate(dataset.images)]
    except OSError as error:
        raise JobError(
            f"{job.place('input')}: can't read {dataset.root}: {error.strerror}. Check its access."
        ) from error
    fingerprint = {
        "steps": _digest([[one.meaning for one in built] for built in steps.values()]),
        "input": _digest(inputs),
        "output": _digest([[level.node.key, level.node.metadata] for one in outputs for level in one.levels]),
    }
    product, ordered = Product(store, dataset, tuple(outputs)), tuple(sorted(passes, key=lambda one: one.stage))
    return Design(job, product, next(iter(steps.values())), ordered, fingerprint, tuple(dict.fromkeys(warnings)))
