"""A design says what a job computes and stores. It doesn't depend on the workers that run the job."""

from __future__ import annotations

import dataclasses
import datetime
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from haloconv.array_io.array import StoredArray
from haloconv.array_io.files.sharing import sharing
from haloconv.array_io.listing import ObjectGrid
from haloconv.base import limits
from haloconv.base.version import VERSION
from haloconv.design.computing import ImageFitter
from haloconv.design.fingerprint import identity_of
from haloconv.design.graph import PassGraph
from haloconv.design.images import ImageDesign, design_image
from haloconv.design.members import Member, member_folders, members_of
from haloconv.design.passes import Pass
from haloconv.design.reads import image_reads, other_reads
from haloconv.design.recording import recorded
from haloconv.inputs.model.reads import Needed, Read
from haloconv.inputs.opening import open_sources
from haloconv.job.model import Job
from haloconv.outputs.formats.table import choose_format, file_formats
from haloconv.outputs.product import Product, Publication
from haloconv.outputs.provenance import PROVENANCE_VERSION
from haloconv.publishing import destination
from haloconv.publishing.destination import Destination
from haloconv.publishing.exports import Exports
from haloconv.publishing.identity import Identity
from haloconv.publishing.overlap import check_paths_apart
from haloconv.steps.build import FittedSteps
from haloconv.steps.context import Notes
from haloconv.stores.folder import Folder
from haloconv.stores.store import WritableStore
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.executor import Tally


@dataclass(frozen=True)
class Design:
    job: Job
    product: Product
    fitted: tuple[FittedSteps, ...]
    """The steps as they are fitted to the first image of each publication."""
    graph: PassGraph
    destination: Destination
    notes: Notes

    @property
    def steps(self) -> FittedSteps:
        return self.fitted[0]

    @property
    def passes(self) -> tuple[Pass, ...]:
        return self.graph.passes

    @property
    def output_name(self) -> str:
        return self.job.output.path if self.product.is_exported else self.product.store.name

    @property
    def identity(self) -> Identity:
        return self.destination.identity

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
        sections = (
            ("input", "extra_inputs", "steps", "output") if self.job.extra_inputs else ("input", "steps", "output")
        )
        return {
            "version": PROVENANCE_VERSION,
            "software": f"haloconv {VERSION}",
            "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            **identity.for_provenance(),
            "job": {key: recorded(getattr(identity.job, key)) for key in sections},
            "steps": self.fitted[index].meanings,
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


def _publication(
    member: Member, fitter: ImageFitter, store: WritableStore, folder: str
) -> tuple[Publication, list[ImageDesign]]:
    job, dataset = member
    output_format = choose_format(job.output, dataset)
    images = [
        design_image(fitter.job, fitter.fit(image), dataset, output_format, store, folder) for image in dataset.images
    ]
    outputs = tuple(image.output for image in images)
    with located(job.where("output")):
        output_format.check_together(outputs)
    return Publication(job.output.path, folder, dataset, output_format, outputs), images


@sharing()
def design_job(job: Job) -> Design:
    """Check all of a job that doesn't depend on its workers or on what the output path holds."""
    opened = open_sources(job.input, job.extra_inputs, job.where, job.by_name)
    is_exported = job.by_name or bool(file_formats(job.output.path))
    store = destination.open_output(job, is_exported)
    members = members_of(job, opened.main, store)

    notes = Notes(list(opened.main.notes))
    fitter = ImageFitter(job, opened, notes)
    folders = member_folders(job, opened.main, store)
    publications, grouped = zip(
        *(_publication(member, fitter, store, folder) for member, folder in zip(members, folders))
    )
    images = [image for group in grouped for image in group]
    graph = PassGraph([image.passes for image in images])
    read_in_blocks = image_reads(opened, images)
    read_whole = other_reads(job, notes)
    reads = read_in_blocks + read_whole
    exported_paths = [member.job.output.path for member in members] if is_exported else []
    check_paths_apart(job, [*exported_paths, store.name], reads)
    _check_functions(notes)
    _check_size(job, "input", _input_objects(reads))
    targets = [array_pass.sink.array for array_pass in graph.passes]
    _check_size(job, "output", sum(_count_objects(target, [range(n) for n in target.shape]) for target in targets))

    def identify(index: int) -> Identity:
        alone = opened._replace(main=members[index].dataset)
        own_reads = image_reads(alone, grouped[index]) + read_whole
        return identity_of(members[index].job, alone, grouped[index], own_reads)

    product = Product(store, opened.main, publications)
    target = Destination(store, identity_of(job, opened, images, reads), reads, product.arrays)
    if is_exported:
        assert isinstance(store, Folder)
        alone = identify if job.by_name else None
        target = Exports(store, target.identity, target.sources, target.arrays, publications, alone)
    return Design(job, product, tuple(group[0].steps for group in grouped), graph, target, notes)
