"""A lease is one run's right to write an output. It claims the output, records blocks, and publishes."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Callable
from typing import Any, Protocol

from haloconv.publishing import contents, destination, fence, ledger
from haloconv.publishing.destination import Decision, Destination
from haloconv.publishing.ledger import Claim, Progress, Recorder
from haloconv.publishing.liveness import SILENCE_SECONDS
from haloconv.publishing.ranges import Ranges
from haloconv_workers.core.errors import InputError, JobError, RunError

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 10.0
"""How long a run waits for the last writes of a stopped one before it refuses to start."""


class Blocks(Protocol):
    """What a lease needs to know of a job's blocks."""

    def grids(self) -> tuple[list[dict[str, Any]], int]:
        """The grids of a new claim, and their number of blocks."""

    def stale(self, claim: Claim, done: Ranges, changed: frozenset[int]) -> Ranges:
        """The blocks of `done` that depend on these entries of the input's state."""


class Lease:
    """A run's right to write one output. Its methods raise OSError when the store fails.

    Call `end` whatever happens."""

    def __init__(self, target: Destination, claim: Claim, recompute: bool) -> None:
        self.claim = claim
        self._target = target
        self._required_token = claim.token if recompute else None
        self._store = target.store
        self._identity = target.identity
        self._durable = target.identity.job.run.fsync
        self._next_claim_write = 0.0
        self.recorder = Recorder(target.store, claim.token, self._durable)

    @classmethod
    def take(cls, target: Destination, blocks: Blocks, recompute: bool, tick: Callable[[], None]) -> Lease | None:
        """Join the job's claim, whose grids may differ from those of `blocks`, or make one.

        Returns None if the job is finished and `recompute` is false. `tick` is called during any wait, and
        may raise.
        """
        while True:
            decision = target.decide(keep_finished=not recompute, thorough=True)
            if decision.action == "nothing":
                return None
            if decision.waits:
                tick()
                time.sleep(_POLL_SECONDS)
                continue
            claim = _claim_for(target, decision, blocks)
            if writer := fence.wait_for_writers(target.store, claim.token, _PATIENCE_SECONDS, tick):
                raise target.refusal(
                    f"is still being written by a worker of an earlier run ({writer.process}).",
                    "Wait for that write to end, or stop the worker.",
                )
            lease = cls(target, claim, recompute)
            try:
                if lease._acquire(decision, target.arrays, tick):
                    return lease
            except BaseException:
                lease._abandon()
                raise
            lease._abandon()

    def _acquire(self, decision: Decision, own_arrays: ledger.Arrays, tick: Callable[[], None]) -> bool:
        """Make or join the claim. Returns False if another run has changed the output since the decision.

        The record is saved before the claim is read or made. So of a run that joins a claim and one that supersedes
        it, at least one sees the other.
        """
        store = self._store
        found = decision.state.claim
        joins = found is not None and found.token == self.claim.token
        self.recorder.save()
        if joins:
            current = ledger.read_claim(store)
            if current is None or current.token != self.claim.token:
                return False
        elif not self._create_claim(decision):
            return False

        store.remove([key for key in ledger.own_keys(store, "token-") if key != fence.token_key(self.claim.token)])
        if left := set(ledger.own_keys(store, "token-")) - {fence.token_key(self.claim.token)}:
            raise ledger.not_removed(store, left.pop())
        if writer := fence.wait_for_writers(store, self.claim.token, SILENCE_SECONDS + _PATIENCE_SECONDS, tick):
            raise RunError(
                f"A write by {writer.process} to {store.name} doesn't end.", "Stop that worker, and run again."
            )
        if decision.action == "replace":
            contents.clear(store, decision.arrays)
        if not self.claim.ready:
            ledger.remove_values(store)
        # A purge of old files may have taken the token of a claim that is joined.
        if store.size(fence.token_key(self.claim.token)) is None:
            store.write(fence.token_key(self.claim.token), b"1", True)
        if not self.claim.ready or (found and joins and found.encode() != self.claim.encode()):
            self._rewrite_claim(self.claim._replace(ready=True, arrays=own_arrays))
        return True

    def _create_claim(self, decision: Decision) -> bool:
        store = self._store
        found = decision.state.claim
        if not store.create(self.claim.key, self.claim.encode(), True):
            return False
        self._next_claim_write = time.monotonic() + store.rewrite_seconds
        # Since the decision, a run may have joined the old claim, or done a whole job here.
        published = destination.inspect(store).published
        joined = found and not published and ledger.read_progress(store, found).live
        if joined or repr(published) != repr(decision.state.published):
            store.remove([self.claim.key])
            return False
        return True

    def _rewrite_claim(self, claim: Claim) -> None:
        time.sleep(max(0, self._next_claim_write - time.monotonic()))
        self._store.write(claim.key, claim.encode(), True)
        self._next_claim_write = time.monotonic() + self._store.rewrite_seconds
        self.claim = claim

    def _abandon(self) -> None:
        """Give up before any block is done. Removing the record works even on a full disk."""
        self.recorder.close()
        with contextlib.suppress(OSError):
            self._store.remove([self.recorder.key])

    def progress(self) -> Progress:
        """The progress that all runs have recorded, with this run's latest blocks whether they are saved or not."""
        saved = ledger.read_progress(self._store, self.claim).records
        others = [record for record in saved if record.key != self.recorder.key]
        return Progress(self.claim, [*others, self.recorder.record])

    def is_published(self) -> bool:
        """True if this or another run of the job has finished it."""
        return self._target.is_published(self._required_token)

    def is_finished(self, index: int) -> bool:
        """True if this or another run of the job has finished one of the job's publications."""
        return self._target.is_finished(index, self._required_token)

    def check_input(self) -> None:
        """Raise InputError unless the input is what it was when this run began."""
        if changed := self._identity.input_changes():
            # Should the old files be put back, the blocks that read the others must still be done again.
            assert self.claim.input is not None
            self._rewrite_claim(self.claim._replace(input=self.claim.input.distrusting(changed)))
            raise InputError(
                f"{self._identity.sources.roots} changed during the run, so {self._store.name} is not published.",
                "Let whatever writes the input finish first.",
            )

    def publish(self, objects: dict[str, bytes]) -> None:
        """Write the last objects, in order."""
        with fence.Fence(self._store, self.claim.token).writing():
            for key, content in objects.items():
                self._store.write(key, content, self._durable)

    def end(self) -> None:
        """Remove the ledger of a published output, or else tell later runs that this one is over."""
        self.recorder.close()
        with contextlib.suppress(OSError, JobError):
            if not self.is_published():
                self.recorder.save()
            # Checked again, since the record may have outlived another run's removal of the ledger.
            if self.is_published():
                self._target.clean_up(self.claim.token)


def _claim_for(target: Destination, decision: Decision, blocks: Blocks) -> Claim:
    identity = target.identity
    found = decision.state.claim
    assert identity.inventory is not None
    own: dict[str, Any] = {
        "fingerprint": identity.fingerprint,
        "input": identity.inventory.state,
        "arrays": target.arrays | decision.arrays,
    }
    generation = found.generation + 1 if found else 0
    if found is None or decision.action != "resume":
        grids, count = blocks.grids()
        return Claim(generation, uuid.uuid4().hex, grids=grids, blocks=count, ready=False, **own)
    if not decision.changed:
        return found._replace(**own)
    stale = blocks.stale(found, ledger.read_progress(target.store, found).done, decision.changed)
    earlier = {token: before | stale for token, before in {**found.earlier, found.token: Ranges()}.items()}
    return found._replace(generation=generation, token=uuid.uuid4().hex, earlier=earlier, **own)
