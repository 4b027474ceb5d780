"""A design says what a job computes and stores. It doesn't depend on the workers that run the job."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from haloconv.array_io.array import StoredArray
from haloconv.array_io.files.sharing import sharing
from haloconv.array_io.listing import ObjectGrid
from haloconv.base import limits
from haloconv.base.version import VERSION
from haloconv.design.collisions import check_outputs_apart
from haloconv.design.computing import FittedImage, ImageFitter
from haloconv.design.fingerprint import identity_of
from haloconv.design.graph import PassGraph
from haloconv.design.images import ImageDesign, PassRole, design_images
from haloconv.design.job_store import begun_arrays, open_job_store
from haloconv.design.members import Member, members_of
from haloconv.design.passes import Pass
from haloconv.design.reads import image_reads, other_reads
from haloconv.design.recording import recorded
from haloconv.design.storing import Target
from haloconv.inputs.model.reads import Needed, Read
from haloconv.inputs.opening import Sources, open_sources
from haloconv.job.model import Job
from haloconv.outputs.formats.table import choose_format
from haloconv.outputs.product import Product, Publication
from haloconv.outputs.provenance import PROVENANCE_VERSION
from haloconv.publishing.destination import Destination
from haloconv.publishing.exports import Exports
from haloconv.publishing.hidden_store import hidden_path
from haloconv.publishing.identity import Identity
from haloconv.publishing.overlap import check_paths_apart
from haloconv.settings.output import Output
from haloconv.steps.context import Notes
from haloconv.steps.deconvolution.auto import Choices, choices_as_json, with_choices
from haloconv.steps.fitted import FittedSteps
from haloconv.stores.store import WritableStore
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.executor import Tally


class _Fitted(NamedTuple):
    """A job with its inputs and its store opened, and with its steps fitted to each image."""

    job: Job
    opened: Sources
    store: WritableStore
    overwrite: bool
    members: Sequence[Member]
    images: tuple[FittedImage, ...]
    notes: Notes


@dataclass(frozen=True)
class Design:
    """All that follows from a job and its inputs: the passes, what they store, and where that is published."""

    job: Job
    product: Product
    images: tuple[FittedImage, ...]
    """The images of the job's input, each with the steps as they are fitted to it."""
    graph: PassGraph
    roles: tuple[PassRole, ...]
    """The role of each pass."""
    destination: Destination
    notes: Notes
    fitted: _Fitted
    """What the design was made from, before any count of iterations was chosen."""

    @property
    def steps(self) -> FittedSteps:
        """The steps as they are fitted to the first image."""
        return self.images[0].steps

    @property
    def passes(self) -> tuple[Pass, ...]:
        return self.graph.passes

    @functools.cached_property
    def _passes_by_publication(self) -> dict[int | None, list[int]]:
        found: dict[int | None, list[int]] = {}
        for index, role in enumerate(self.roles):
            found.setdefault(role.publication, []).append(index)
        return found

    def first_pass_of(self, publication: int) -> int:
        """The index of the first pass that stores a part of a publication."""
        return self._passes_by_publication[publication][0]

    def passes_for(self, publications: Iterable[int]) -> set[int]:
        """The indices of all the passes that these publications need, with those that fill hidden arrays."""
        return self.graph.with_earlier(index for own in publications for index in self._passes_by_publication[own])

    def spec_of(self, index: int) -> Output | None:
        """The settings of the output that a pass stores, or None if the pass fills a hidden array."""
        publication = self.roles[index].publication
        return None if publication is None else self.product.publications[publication].spec

    @property
    def output_name(self) -> str:
        """The path of the job's output, or those of all its outputs."""
        paths = ", ".join(spec.path for spec in self.job.outputs)
        return paths if self.product.is_exported else self.product.store.name

    @property
    def identity(self) -> Identity:
        return self.destination.identity

    @property
    def iterations(self) -> Choices:
        """The counts that the steps with `iterations: auto` have."""
        return self.destination.iterations

    @property
    def reads(self) -> tuple[Read, ...]:
        return self.destination.sources

    @property
    def input_objects(self) -> int:
        return _input_objects(self.reads)

    @property
    def missing_chunks(self) -> int | None:
        """The number of the input's chunks or shards that aren't stored, if that is known."""
        is_seen = not any(read.unseen for read in self.reads if read.image)
        return self.identity.inventory.absent if self.identity.inventory and is_seen else None

    def with_input_listed(self) -> Design:
        return dataclasses.replace(
            self, destination=dataclasses.replace(self.destination, identity=self.identity.listed())
        )

    def provenance(self, index: int, blocks: list[int], tally: Tally) -> dict[str, Any]:
        """The provenance of one publication."""
        identity = self.destination.identity_of(index)
        job = identity.job
        inputs = {"input": job.input, "extra_inputs": job.extra_inputs} if job.extra_inputs else {"input": job.input}
        image = self.roles[self.first_pass_of(index)].image
        return {
            "version": PROVENANCE_VERSION,
            "software": f"haloconv {VERSION}",
            "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            **identity.for_provenance(),
            "job": recorded({**inputs, "steps": job.steps, "output": job.first_output}),
            "steps": self.images[image].steps.meanings,
            **({"iterations": choices_as_json(self.iterations)} if self.iterations else {}),
            "block": blocks,
            **tally._asdict(),
        }


def _count_objects(array: StoredArray, needed: Needed) -> int:
    return ObjectGrid.holding(needed, array.objects).size


def _input_objects(reads: Sequence[Read]) -> int:
    return sum(_count_objects(read.image.array, read.needed) for read in reads if read.image)


def _check_size(job: Job, key: str, objects: int) -> None:
    if objects > limits.OBJECTS:
        remedy = "Select part of it." if key == "input" else "Give it larger chunks or shards."
        cause = f"it has {objects:.3g} chunks or shards, over the limit of {limits.OBJECTS:,}."
        raise JobError(cause, remedy, job.where(key))


def _check_functions(notes: Notes) -> None:
    for where, function in notes.functions:
        try:
            pickle.dumps(function)
        except Exception as error:
            raise JobError(
                f"the function can't be sent to workers ({error}).",
                "Create locks, open files and the like inside the function.",
                where,
            ) from error


def _design_images(
    job: Job, fitted: Sequence[FittedImage], members: Sequence[Member], store: WritableStore
) -> tuple[list[ImageDesign], tuple[Publication, ...]]:
    """The design of each image of the input, and the publication of each member."""
    formats = [choose_format(member.job.first_output, member.dataset) for member in members]
    targets: list[list[Target]] = [[] for _ in fitted]
    for index, (member, output_format) in enumerate(zip(members, formats)):
        for number, image in enumerate(member.dataset.images, member.first_image):
            targets[number].append(Target(index, member, output_format, image))
    images = design_images(fitted, targets, store, begun_arrays(job, store))
    publications = []
    for index, (member, output_format) in enumerate(zip(members, formats)):
        results = [result for image in member.among(images) for result in image.results_in(index)]
        outputs = tuple(result.output for result in results if result.output)
        tables = [result.table for result in results if result.table]
        with located(member.job.where("output")):
            if len(tables) > 1:
                cause = f"the input has {len(tables):,} images, and a table is made from one."
                raise JobError(cause, "Put {name} in the path to give each a table, or choose one in input.")
            output_format.check_together(outputs)
        publications.append(Publication(member.job, member.folder, member.dataset, output_format, outputs, *tables))
    return images, tuple(publications)


def _check_paths(job: Job, product: Product, reads: Sequence[Read]) -> None:
    """Refuse an output that overlaps what the job reads, or another of its outputs."""
    hidden = [hidden_path(spec.path) for spec in job.outputs] if product.is_exported else []
    for index in range(len(job.outputs)):
        alone = job.for_output(index)
        paths = [own.path for own in product.publications if own.key == alone.output_key and product.is_exported]
        stores = [product.store.name, *([hidden[index]] if product.is_exported else [])]
        check_paths_apart(alone, [*paths, *stores], reads)
    if len(job.outputs) > 1:
        check_outputs_apart(product.publications, [product.store.name, *hidden])


def _design(fitted: _Fitted, iterations: Choices = (), samples: Sequence[Any] | None = None) -> Design:
    """Design the passes and the outputs. `samples` spares sampling the inputs again for the fingerprint."""
    job, opened, store, overwrite, members, _, notes = fitted
    chosen = [own._replace(steps=with_choices(own.steps, iterations)) for own in fitted.images] if iterations else None
    images, publications = _design_images(job, chosen or fitted.images, members, store)
    product = Product(store, opened.main, publications)
    extras = [[extra.view for extra in image.fitted.extras] for image in images]
    graph = PassGraph([image.passes for image in images], extras)
    roles = {id(array_pass): role for image in images for array_pass, role in zip(image.passes, image.roles)}

    read_whole = other_reads(job, notes)
    reads = image_reads(opened, images) + read_whole
    _check_paths(job, product, reads)
    _check_functions(notes)
    _check_size(job, "input", _input_objects(reads))
    sinks = [array_pass.sink.array for array_pass in graph.passes]
    _check_size(job, "output", sum(_count_objects(array, [range(n) for n in array.shape]) for array in sinks))

    identity = identity_of(job, opened, images, dict(enumerate(publications)), reads, samples)

    def identify(index: int) -> Identity:
        member = members[index]
        own = {index: publications[index]}
        if not job.by_name:
            return identity_of(member.job, opened, images, own, reads, identity.recipe.samples)
        alone = opened._replace(main=member.dataset)
        own_images = member.among(images)
        return identity_of(member.job, alone, own_images, own, image_reads(alone, own_images) + read_whole)

    arrays = product.arrays | {(array.key, len(array.shape)) for array in sinks}
    target = Destination(store, identity, reads, arrays, overwrite=overwrite, iterations=iterations)
    if product.is_exported:
        alone = identify if job.by_name or len(job.outputs) > 1 else None
        keys = [array.key for array in sinks]
        target = Exports(
            store, identity, reads, arrays, publications, alone, keys, overwrite=overwrite, iterations=iterations
        )
    in_order = tuple(roles[id(own)] for own in graph.passes)
    return Design(job, product, tuple(image.fitted for image in images), graph, in_order, target, notes, fitted)


@sharing()
def design_job(job: Job) -> Design:
    """Check all of a job that doesn't depend on its workers or on what the output path holds.

    A step with `iterations: auto` can't run before `with_counts` has given it its counts.
    """
    opened = open_sources(job.input, job.extra_inputs, job.where, job.by_name)
    store, overwrite, leftovers = open_job_store(job)
    members = members_of(job, opened.main, store)
    notes = Notes([*opened.main.notes, *leftovers])
    images = tuple(map(ImageFitter(job, opened, notes).fit, opened.main.images))
    return _design(_Fitted(job, opened, store, overwrite, members, images, notes))


@sharing()
def with_counts(design: Design, iterations: Choices) -> Design:
    """The job's design with these counts for `iterations: auto`, and with the halos that follow from them."""
    notes = design.fitted.notes
    warnings = [*notes.warnings, *filter(None, (choice.warning for choice in iterations))]
    fitted = design.fitted._replace(notes=dataclasses.replace(notes, warnings=warnings))
    return dataclasses.replace(_design(fitted, iterations, design.identity.recipe.samples), fitted=design.fitted)
