"""Chooses the store that takes a job's blocks and its ledger: the output itself, or a hidden store beside one."""

from __future__ import annotations

from typing import NamedTuple

from haloconv.base.urls import is_url
from haloconv.job.model import Job
from haloconv.outputs.formats.table import file_formats
from haloconv.publishing import destination, ledger
from haloconv.publishing.hidden_store import hidden_store
from haloconv.publishing.signposts import find_begun
from haloconv.stores.store import WritableStore


class JobStore(NamedTuple):
    """The store that takes a job's blocks and its ledger."""

    store: WritableStore
    overwrite: bool
    """True if the job may replace what another job has begun in the store."""
    warnings: list[str]
    """A warning for each other hidden store in which a job for one of these outputs has left its blocks."""


def exports_outputs(job: Job) -> bool:
    """True unless the job's blocks are written straight into its one Zarr store."""
    return len(job.outputs) > 1 or job.by_name or bool(file_formats(job.first_output.path))


def _begun_in(job: Job) -> WritableStore | None:
    """The hidden store of an unfinished job that has this job's one output."""
    spec = job.first_output
    with destination.looking_at(hidden_store(spec.path, spec.storage_options), job.where("output")):
        begun = find_begun(spec.path, spec.storage_options)
    return begun.store if begun else None


def begun_arrays(job: Job, store: WritableStore) -> ledger.Arrays:
    """The arrays that an unfinished job has claimed in the hidden store, if this job has such a store."""
    with destination.looking_at(store, job.where("output")):
        claim = ledger.read_claim(store) if exports_outputs(job) else None
    return (claim and claim.arrays) or frozenset()


def open_job_store(job: Job) -> JobStore:
    """Open the store for a job's blocks. Raises JobError.

    A job with several outputs stays in the hidden store in which it has begun, even if its list has changed since.
    A new job takes the hidden store of its first Zarr output, whose blocks then only have to be renamed.
    """
    # `first_output` refuses a job that has no output.
    _ = job.first_output
    jobs = [job.for_output(index) for index in range(len(job.outputs))]
    # The Zarr outputs go first. Every output is opened, so that a fault in any path is found now.
    jobs.sort(key=lambda alone: bool(file_formats(alone.first_output.path)))
    store, *_ = [destination.open_output(alone, exports_outputs(job)) for alone in jobs]
    # The credentials for a Zarr store that is written in place may reach nothing beside it.
    searched = [alone for alone in jobs if exports_outputs(job) or not is_url(alone.first_output.path)]
    begun = [(alone.first_output, found) for alone in searched if (found := _begun_in(alone))]
    if begun and len(jobs) > 1:
        _, store = begun[0]
    outputs_in_store = [spec for spec, found in begun if found.name == store.name] or job.outputs
    warnings = [
        f"{found.name} holds the unfinished blocks of another job for {spec.path}, and this job doesn't use them. "
        "Remove that folder to free its space."
        for spec, found in begun
        if found.name != store.name
    ]
    return JobStore(store, all(spec.overwrite for spec in outputs_in_store), warnings)
