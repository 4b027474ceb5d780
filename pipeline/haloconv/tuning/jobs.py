"""Gives a job its counts of iterations: those that its output has recorded, or else new ones from its input."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from haloconv.design.computing import FittedImage
from haloconv.design.design import Design, design_job, with_counts
from haloconv.design.unstored import unstored_fitter
from haloconv.evaluating.stored import stored_sources
from haloconv.inputs.opening import Sources
from haloconv.job.model import Job
from haloconv.publishing import destination, ledger
from haloconv.publishing.fingerprint import differing_parts
from haloconv.publishing.member_record import read_members
from haloconv.steps.deconvolution.auto import Choices, choices_from_json
from haloconv.steps.masks import fitted_mask_name
from haloconv.steps.table import StepSettings
from haloconv.tuning.choosing import Chosen, auto_numbers, choose
from haloconv.tuning.sampled_image import SampledImage, Stored


def sampled_image(job: Job, fitted: FittedImage) -> SampledImage:
    """An image of a job, ready to be sampled."""
    results = fitted.steps.results
    outputs = [
        Stored(results[of].outputs, results[fitted_mask_name(spec.where, of)].outputs[0] if spec.where else None)
        for spec in job.outputs
        for of in spec.results
    ]
    is_strict = job.input.missing_chunks == "error"
    open_inputs = functools.partial(stored_sources, fitted.image.view, is_strict, fitted.extras)
    return SampledImage(fitted.steps, open_inputs, job.where, outputs)


def has_auto(steps: Iterable[StepSettings]) -> bool:
    """Tell if any of the steps, or of those within a `bank`, has `iterations: auto`."""
    for step in steps:
        settings = getattr(step, step.kind)
        if step.kind == "deconvolve" and settings.iterations == "auto":
            return True
        entries = settings.values() if step.kind == "bank" else ()
        if any(has_auto(entry if isinstance(entry, tuple) else [entry]) for entry in entries):
            return True
    return False


def unstored_choices(job: Job, opened: Sources, of: str | None, known: Choices = ()) -> Chosen:
    """The counts that one result of a job needs, as a new run would choose them. No output is opened."""
    if not has_auto(job.steps):
        return Chosen((), {})
    images = list(map(unstored_fitter(job, opened, of).fit, opened.main.images))
    steps = images[0].steps
    masks = [spec.where for spec in job.outputs if spec.where]
    numbers = {number for name in (of, *masks) for number in auto_numbers(steps.only(name))}
    return choose([sampled_image(job, fitted) for fitted in images], known, numbers)


def _is_same_job(design: Design, index: int, recorded: dict[str, Any]) -> bool:
    """Tell if a provenance, or a member of the ledger, has the fingerprint of one publication."""
    stored = recorded.get("fingerprint")
    return isinstance(stored, dict) and not differing_parts(stored, design.destination.identity_of(index).fingerprint)


def published_choices(design: Design, index: int) -> Choices:
    """The counts with which this job has made one of its publications, if it has. Raises OSError."""
    provenance = design.destination.provenance(index)
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return choices_from_json(provenance["iterations"]) if _is_same_job(design, index, provenance) else ()
    return ()


def _claimed_choices(design: Design) -> Choices:
    """The counts of an unfinished run of this job, or of one that shares an output with it. Raises OSError."""
    store = design.product.store
    if not (claim := ledger.read_claim(store)):
        return ()
    if not differing_parts(claim.fingerprint, design.identity.fingerprint):
        return claim.iterations
    members = read_members(store, claim.token)
    identities = members.identities if members else {}
    folders = (publication.folder for publication in design.product.publications)
    shares_one = any(_is_same_job(design, index, identities.get(folder, {})) for index, folder in enumerate(folders))
    return claim.iterations if shares_one else ()


def _recorded_choices(design: Design, keep_finished: bool) -> Iterator[Choices]:
    """The counts that the ledger has, and then those of each finished output that stays."""
    yield _claimed_choices(design)
    for index, publication in enumerate(design.product.publications):
        if keep_finished or not publication.spec.overwrite:
            yield published_choices(design, index)


def tuned_design(job: Job, keep_finished: bool = False) -> Design:
    """The design of a job, with a count for each step that has `iterations: auto`. Raises JobError.

    With `keep_finished`, a finished output stays even with `overwrite`, and so its counts hold.
    """
    design = design_job(job)
    if not has_auto(job.steps):
        return design
    with destination.looking_at(design.product.store, job.where("output")):
        recorded = next(filter(None, _recorded_choices(design, keep_finished)), ())
    return with_counts(design, choose([sampled_image(job, fitted) for fitted in design.images], recorded).choices)


def published_designs(job: Job) -> Iterator[tuple[Design, Sequence[int]]]:
    """Each design with which a job's outputs were made, and the indices of its publications. Nothing is sampled.

    Outputs that were made by separate runs may have different counts.
    """
    design = design_job(job)
    by_counts: dict[Choices, list[int]] = {}
    with destination.looking_at(design.product.store, job.where("output")):
        for index in range(len(design.product.publications)):
            by_counts.setdefault(published_choices(design, index) if has_auto(job.steps) else (), []).append(index)
    for iterations, indices in by_counts.items():
        yield with_counts(design, iterations) if iterations else design, indices
