"""Splits a job with several outputs, or with `{name}` in their paths, into the jobs that would write each alone."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from haloconv.array_io.zarr.nodes import read_node
from haloconv.inputs.collection import Collection, files_by_stem, variables_by_name
from haloconv.inputs.model.image import Dataset
from haloconv.job.model import NAME, Job
from haloconv.outputs.formats.ome_zarr import OmeZarr
from haloconv.outputs.formats.table import choose_format, file_formats
from haloconv.outputs.pyramid import inherited_levels, without_pyramid
from haloconv.publishing import ledger, migration
from haloconv.publishing.destination import inspect, looking_at
from haloconv.publishing.signposts import relative_path
from haloconv.stores.opening import open_writable
from haloconv.stores.store import Store, join
from haloconv_workers.core.errors import JobError

_T = TypeVar("_T")

_FOLDER_DIGITS = 16
_OME_ATTRIBUTES = {"ome", "multiscales", "plate", "bioformats2raw.layout"}


class Member(NamedTuple):
    """One output, with the job that would write it alone."""

    job: Job
    dataset: Dataset
    folder: str = ""
    """The folder of its arrays in the store that blocks are written to. It is empty for the store's root."""
    first_image: int = 0
    """The position of its first image among those of the job's input."""

    def among(self, by_image: Sequence[_T]) -> Sequence[_T]:
        """The member's own entries of a list that has one for each image of the job's input."""
        return by_image[self.first_image : self.first_image + len(self.dataset.images)]


def _choices(job: Job, collection: Collection) -> dict[str, dict[str, Any]]:
    """The keys of `input` that choose each member of a collection, by the member's name."""
    if collection.named_by == "file":
        return {name: {"path": path} for name, path in files_by_stem(job.input.path).items()}
    if collection.named_by == "variable":
        return {name: {"variable": path} for name, path in variables_by_name(job.input.variable).items()}
    return {name: {"series": int(name)} for name in collection.members}


def _folder_named(name: str) -> str:
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:_FOLDER_DIGITS]


def _folders(job: Job, members: list[Member], dataset: Dataset, store: Store) -> list[str]:
    """The folder of each member. It follows from the member's name or path, so it stays when others come and go."""
    if len(job.outputs) > 1:
        return [_folder_named(relative_path(store.name, member.job.first_output.path)) for member in members]
    if not job.by_name or not isinstance(dataset, Collection):
        return ["0" if file_formats(job.first_output.path) else ""]
    claim = ledger.read_claim(store)
    if claim and (numbered := migration.numbered_folders(claim.arrays or (), len(dataset.members))):
        return numbered
    return list(map(_folder_named, dataset.members))


def _published_store(job: Job) -> Store:
    return open_writable(job.first_output.path, job.first_output.storage_options)


def _begun_in_another_form(member: Member, store: Store, claim: ledger.Claim | None) -> bool:
    """True if an output that is to be kept or continued lies at the member's path, and is not OME-Zarr."""
    job, dataset, folder, _ = member
    published = inspect(_published_store(job) if folder else store).published
    if published and not job.first_output.overwrite:
        return not published.attributes.keys() & _OME_ATTRIBUTES
    if not claim:
        return False
    image = dataset.images[0]
    first_level = join(folder, image.key if isinstance(dataset, Collection) or image.placement else "", "0")
    return migration.ignored_ome_suffix(claim.arrays or (), folder, first_level)


def _begun_with_one_level(member: Member, store: Store, claim: ledger.Claim | None) -> bool:
    """True if an OME-Zarr output that is to be kept or continued lies at the member's path, and has no pyramid."""
    job, dataset, folder, _ = member
    image = dataset.images[0]
    key = image.key if isinstance(dataset, Collection) or image.placement else ""
    own_store = _published_store(job) if folder else store
    if inspect(own_store).published and not job.first_output.overwrite:
        return bool(read_node(own_store, join(key, "0"))) and not read_node(own_store, join(key, "1"))
    if not claim:
        return False
    if claim.arrays is None:
        return len(claim.grids) == len(dataset.images)
    arrays = {name for name, _ in claim.arrays}
    return join(folder, key, "0") in arrays and join(folder, key, "1") not in arrays


def _asks_for_ome_zarr_by_name(member: Member) -> bool:
    output = member.job.first_output
    is_named_ome = output.path.lower().rstrip("/").endswith(".ome.zarr")
    return is_named_ome and not output.format and not member.dataset.images[0].placement


def _inherits_pyramid(member: Member) -> bool:
    job, dataset = member.job, member.dataset
    has_pyramid = any(inherited_levels(image) > 1 for image in dataset.images)
    return (
        has_pyramid and not job.first_output.pyramid and isinstance(choose_format(job.first_output, dataset), OmeZarr)
    )


def _in_their_forms(members: list[Member], store: Store) -> Iterator[Member]:
    """Give each member the form of Zarr store that it is written in.

    A path that ends in .ome.zarr asks for OME-Zarr, and an input with a pyramid asks for a pyramid. But a store
    that is there already keeps its form.
    """
    claim = ledger.read_claim(store)
    for asked in members:
        member = asked
        if _asks_for_ome_zarr_by_name(member) and not _begun_in_another_form(member, store, claim):
            member = member._replace(job=member.job.with_output_keys(format="ome-zarr"))
        if _inherits_pyramid(member) and _begun_with_one_level(member, store, claim):
            images = tuple(map(without_pyramid, member.dataset.images))
            member = member._replace(dataset=dataclasses.replace(member.dataset, images=images))
        yield member


def members_of(job: Job, dataset: Dataset, store: Store) -> list[Member]:
    """The files and stores of a job whose blocks are written to `store`, in the order of the job's outputs."""
    members = []
    for alone in map(job.for_output, range(len(job.outputs))):
        members += _named_members(alone, dataset) if job.by_name else [Member(alone, dataset)]
    with looking_at(store, job.where("output")):
        folders = _folders(job, members, dataset, store)
        members = [member._replace(folder=folder) for member, folder in zip(members, folders)]
        if any(_asks_for_ome_zarr_by_name(member) or _inherits_pyramid(member) for member in members):
            return list(_in_their_forms(members, store))
    return members


def _named_members(job: Job, dataset: Dataset) -> list[Member]:
    if not isinstance(dataset, Collection):
        raise JobError(f"this input has no name to put in for {NAME}.", f"Leave {NAME} out.", job.where("output"))
    choices = _choices(job, dataset)
    members = []
    first_image = 0
    for name, member in dataset.members.items():
        if name.strip(".") == "":
            raise JobError(f'"{name}" can\'t be part of a path.', "Write it in a job of its own.", job.where("input"))
        named = job.with_output_keys(path=job.first_output.path.replace(NAME, name))
        source = job.input.model_copy(update=choices[name])
        members.append(Member(named.model_copy(update={"input": source}), member, first_image=first_image))
        first_image += len(member.images)
    return members
