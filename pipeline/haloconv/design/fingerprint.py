"""Computes the identity of a job from its design."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from haloconv.design.images import ImageDesign
from haloconv.design.reads import all_needed
from haloconv.design.recording import recorded
from haloconv.inputs.inventory import digest, fingerprint_of
from haloconv.inputs.opening import Sources
from haloconv.job.model import Job
from haloconv.outputs.formats.table import file_formats
from haloconv.outputs.identity import Identity, reading_input


def identity_of(job: Job, opened: Sources, images: Sequence[ImageDesign]) -> Identity:
    """Ledgers and provenances hold these digests, so what goes into them must not change."""
    meanings = {image.output.image.selected_axes: image.steps.meanings for image in images}
    layouts: list[Any] = [[level.node.key, level.node.metadata] for image in images for level in image.output.levels]
    if formats := file_formats(job.output.path):
        layouts.append([formats[0].suffixes[0], formats[0].compression(job.output), job.output.pyramid or 1])
    with reading_input(job, opened):
        fingerprint = {
            "steps": digest(list(meanings.values())),
            "input": fingerprint_of(opened),
            "output": digest(layouts),
        }
    weights = digest(sorted({used for image in images for used in image.weights}))
    halves_holes = any(array_pass.halves_holes for image in images for array_pass in image.passes)
    return Identity(job, fingerprint, weights, recorded(job.steps), opened, all_needed(images), halves_holes)
