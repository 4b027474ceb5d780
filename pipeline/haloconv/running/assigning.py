"""Turns a plan into the assignment that the workers get for one stage."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Container, Mapping, Sequence

from haloconv.array_io.listing import Listing
from haloconv.inputs.model.image import View
from haloconv.planning.plan import Plan
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.sizing import CUDA_CONTEXT
from haloconv.publishing.ledger import Claim
from haloconv.running.assignment import Assignment

Listings = Mapping[int, Sequence[Listing | None]]
"""By the index of a pass, a listing of each of its inputs. A listing says which objects of an array are stored."""


def _listed(view: View, listing: Listing | None) -> View:
    """The view with a listing of its array. The objects' sizes and versions are dropped, as no worker uses them."""
    if listing is None:
        return view
    array = dataclasses.replace(view.array, listing=dataclasses.replace(listing, sizes=(), versions=()))
    return dataclasses.replace(view, array=array)


def _with_listings(planned: PlannedPass, by_pass: Listings) -> PlannedPass:
    """The pass and its siblings with a listing for each of their inputs. A pass that `by_pass` lacks stays as it is."""
    if not (listings := by_pass.get(planned.index)):
        return planned
    array_pass = planned.array_pass
    extras = (
        dataclasses.replace(extra, view=_listed(extra.view, listing))
        for extra, listing in zip(array_pass.extras, listings[1:])
    )
    listed = dataclasses.replace(array_pass, source=_listed(array_pass.source, listings[0]), extras=tuple(extras))
    siblings = tuple(_with_listings(sibling, by_pass) for sibling in planned.siblings)
    return dataclasses.replace(planned, array_pass=listed, siblings=siblings)


def make_assignment(plan: Plan, claim: Claim, stage: int, listings: Listings, unneeded: Container[int]) -> Assignment:
    """The assignment for a stage. A worker gets the most memory and the fewest threads that any pass plans for.

    Nothing is stored for the passes in `unneeded`.
    """
    job = plan.design.job
    sizings = plan.sizings_of_stage(stage)
    input_buffers, result_buffers = zip(*(sizing.buffer_bytes for sizing in sizings))
    planned_bytes = max(sizing.host_bytes for sizing in sizings)
    return Assignment(
        passes=tuple(_with_listings(sizing.planned, listings) for sizing in plan.sizings),
        unneeded=unneeded,
        numbering=plan.numbering,
        token=claim.token,
        # A claim lists earlier claims only if the input has changed since they wrote their blocks.
        stale_objects=bool(claim.earlier),
        # If the plan is for GPUs, a worker without one must fail, and not fall back to the CPU.
        device="cuda" if plan.resources.device.kind == "cuda" else job.run.device,
        scratch=getattr(plan.resources.device, "scratch", None),
        host_bytes=planned_bytes + plan.resources.reusable(planned_bytes),
        pinned_bytes=max(sizing.pinned_bytes for sizing in sizings),
        device_bytes=max(sizing.device_bytes for sizing in sizings),
        array_limit=(plan.resources.device_memory or sys.maxsize) - CUDA_CONTEXT,
        cores=plan.resources.cores,
        threads=min(sizing.threads for sizing in sizings),
        helpers=min(sizing.helpers for sizing in sizings),
        queued_writes=min(sizing.queued_writes for sizing in sizings),
        cache_bytes=max(sizing.cache_bytes for sizing in sizings),
        extra_cache_bytes=sizings[0].extra_cache_bytes,
        batch_bytes=min(sizing.batch_bytes for sizing in sizings),
        buffer_bytes=(max(input_buffers), max(result_buffers)),
        durable=job.run.fsync,
    )
