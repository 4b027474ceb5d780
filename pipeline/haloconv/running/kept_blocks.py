"""Carries the finished blocks of a job over to its next claim, when outputs have come or gone between runs."""

from __future__ import annotations

import hashlib

from haloconv.design.design import Design
from haloconv.outputs.provenance import PROVENANCE_VERSION
from haloconv.planning.grid import BlockGrid, Numbering
from haloconv.publishing import ledger
from haloconv.publishing.exports import Exports
from haloconv.publishing.ledger import Claim
from haloconv.publishing.member_record import MemberRecord, read_members, write_members
from haloconv.publishing.ranges import Ranges
from haloconv.publishing.signposts import put_signpost, relative_path
from haloconv.stores.store import LEDGER


def _members(exports: Exports, claim: Claim) -> MemberRecord:
    identities = {}
    unfinished = set()
    for index, publication in enumerate(exports.publications):
        identities[publication.folder] = {"version": PROVENANCE_VERSION, **exports.identity_of(index).for_provenance()}
        if publication.key not in unfinished and not exports.is_finished(index, claim.token):
            unfinished.add(publication.key)
    outputs = {
        relative_path(exports.store.name, own.name): key in unfinished for key, own in exports.own_stores.items()
    }
    return MemberRecord(dict(zip(exports.pass_arrays, claim.grids)), identities, outputs)


def record_members(design: Design, claim: Claim) -> None:
    """Record the identity of each output, and put up its signpost, before any block is computed. Raises OSError."""
    exports = design.destination
    assert isinstance(exports, Exports)
    durable = design.job.run.fsync
    if not read_members(exports.store, claim.token):
        write_members(exports.store, claim.token, _members(exports, claim), durable)
    for own in exports.own_stores.values():
        if own.name != exports.store.name:
            put_signpost(own, exports.store, durable)


def _shifts(design: Design, record: MemberRecord, continued: Claim, claim: Claim) -> list[tuple[range, int]]:
    """For each pass that is kept, the old numbers of its blocks and what to add to get the new ones."""
    old_numbering = Numbering([BlockGrid.from_json(grid) for grid in record.grids.values()])
    new_numbering = Numbering([BlockGrid.from_json(grid) for grid in claim.grids])
    old_numbers = {key: old_numbering.of_pass(index) for index, key in enumerate(record.grids)}
    shifts = []
    for index, array_pass in enumerate(design.passes):
        if continued.grids[index] == claim.grids[index]:
            numbers = old_numbers[array_pass.sink.array.key]
            shifts.append((numbers, new_numbering.of_pass(index).start - numbers.start))
    return shifts


def carry_blocks_over(design: Design, continued: Claim, claim: Claim) -> None:
    """Copy the runs' records from the `continued` claim to the new one, with the blocks' new numbers. Raises OSError.

    The copies are audited against listings as any record is.
    """
    store = design.product.store
    is_known = continued.token == claim.token or continued.token in claim.earlier
    if is_known or not (members := read_members(store, continued.token)):
        return
    shifts = _shifts(design, members, continued, claim)
    progress = ledger.read_progress(store, continued)
    for record in progress.records:
        valid = progress.valid(record)
        done = Ranges()
        for numbers, shift in shifts:
            for start, stop in _runs_within(valid, numbers):
                done.add(start + shift, stop + shift)
        # Two runs that carry the same record over write the same copy.
        name = hashlib.blake2b(f"{record.key}{claim.token}".encode(), digest_size=16).hexdigest()
        left_out = record.left_out if len(done) == len(record.done) else None
        copy = record._replace(
            key=f"{LEDGER}/run-{name}.json", token=claim.token, active=False, done=done, left_out=left_out
        )
        if done:
            store.write(copy.key, copy.encode(), design.job.run.fsync)


def _runs_within(blocks: Ranges, numbers: range) -> list[tuple[int, int]]:
    """The runs of `blocks` among `numbers`, in a time that doesn't grow with the runs elsewhere."""
    gaps = Ranges((gap.start, gap.stop) for gap in blocks.gaps(numbers))
    return [(run.start, run.stop) for run in gaps.gaps(numbers)]
