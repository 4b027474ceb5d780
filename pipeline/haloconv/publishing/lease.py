"""A lease is one run's hold on an output, from claiming it to publishing it. docs/ledger.md has the formats.

The *claim* is a file in the ledger that says which job the output belongs to. All runs of that job join the same claim,
so several may hold a lease at once. Each run lists its finished blocks in a *record* of its own. A run supersedes a
claim by making one of the next *generation*, with a new random *token*. It then removes the old token's file and waits
for the writes in progress, so that no worker of the old claim writes again (see fence.py).
"""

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
"""How long a run waits for the last writes of a stopped run, before it refuses to start.

Once the run has made its claim, it also waits for as long as a silent writer on another host counts as alive.
"""


class Blocks(Protocol):
    """What a lease needs to know of a job's blocks."""

    def grids(self) -> tuple[list[dict[str, Any]], int]:
        """The block grid of each pass as JSON, for a new claim, and the number of blocks in all of them."""

    def stale(self, claim: Claim, done: Ranges, changed: frozenset[int]) -> Ranges:
        """The blocks of `done` that read changed input. `changed` has positions among the input state's digests."""


class Lease:
    """One run's hold on an output. Its methods raise OSError when the store fails.

    Call `end` whatever happens."""

    def __init__(self, target: Destination, claim: Claim, recompute: bool) -> None:
        self.claim = claim
        self._target = target
        self._required_token = claim.token if recompute else None
        """With `recompute`, an output counts as finished only if it was published under this claim."""
        self._store = target.store
        self._identity = target.identity
        self._durable = target.identity.job.run.fsync
        self._next_claim_write = 0.0
        self.recorder = Recorder(target.store, claim.token, self._durable)

    @classmethod
    def take(cls, target: Destination, blocks: Blocks, recompute: bool, tick: Callable[[], None]) -> Lease | None:
        """Join the job's claim, or make one. A joined claim keeps its block grids, so the caller may have to replan.

        Returns None if the job is finished and `recompute` is false. `tick` is called during any wait, and may raise.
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

        This run saves its record first. If one run joins a claim while another supersedes it, at least one of them
        then sees the other.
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

        # Revoke the tokens of all other claims, and wait until their writes have ended.
        store.remove([key for key in ledger.own_keys(store, "token-") if key != fence.token_key(self.claim.token)])
        if left := set(ledger.own_keys(store, "token-")) - {fence.token_key(self.claim.token)}:
            raise ledger.not_removed(store, left.pop())
        if writer := fence.wait_for_writers(store, self.claim.token, SILENCE_SECONDS + _PATIENCE_SECONDS, tick):
            raise RunError(
                f"A worker of an earlier run ({writer.process}) is still writing to {store.name}.",
                "Stop that worker, and run again.",
            )
        if decision.action == "replace":
            contents.clear(store, decision.arrays)
        # A claim is ready once all that an earlier job left has been removed, which includes its hidden arrays.
        if not self.claim.ready:
            ledger.remove_hidden_arrays(store)
        # A new claim has no token file yet, and a purge of old files may have deleted that of a joined claim.
        if store.size(fence.token_key(self.claim.token)) is None:
            store.write(fence.token_key(self.claim.token), b"1", True)
        differs_from_stored = joins and found is not None and found.encode() != self.claim.encode()
        if not self.claim.ready or differs_from_stored:
            self._rewrite_claim(self.claim._replace(ready=True, arrays=own_arrays))
        return True

    def _create_claim(self, decision: Decision) -> bool:
        """Store the new claim. Returns False, and leaves none, if another run has got there first."""
        store = self._store
        found = decision.state.claim
        if not store.create(self.claim.key, self.claim.encode(), True):
            return False
        self._next_claim_write = time.monotonic() + store.rewrite_seconds
        # Since the decision, a run may have joined the old claim, or done a whole job here.
        published = destination.inspect(store).published
        is_old_claim_live = found and not published and ledger.read_progress(store, found).live
        # The provenances are compared as text, since they may hold NaN, which equals nothing.
        if is_old_claim_live or repr(published) != repr(decision.state.published):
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
        """True if this or another run of the job has published all of its outputs."""
        return self._target.is_published(self._required_token)

    def is_finished(self, index: int) -> bool:
        """True if this or another run of the job has published the publication with this index."""
        return self._target.is_finished(index, self._required_token)

    def check_input(self) -> None:
        """Raise InputError unless the input is what it was when this run began.

        Any change is noted in the claim. The blocks that read the changed files are then computed again even if the
        original files are put back.
        """
        if changed := self._identity.input_changes():
            assert self.claim.input is not None
            with fence.Fence(self._store, self.claim.token).writing():
                self._rewrite_claim(self.claim._replace(input=self.claim.input.distrusting(changed)))
            raise InputError(
                f"{self._identity.sources.roots} changed during the run, so {self._store.name} is not published.",
                "Let whatever writes the input finish first.",
            )

    def publish(self, objects: dict[str, bytes]) -> None:
        """Write the metadata that makes the output open, in order. Raises RunError if the claim is superseded."""
        with fence.Fence(self._store, self.claim.token).writing():
            for key, content in objects.items():
                self._store.write(key, content, self._durable)

    def end(self) -> None:
        """Remove the ledger of a published output, or else tell later runs that this one is over."""
        self.recorder.close()
        with contextlib.suppress(OSError, JobError):
            if not self.is_published():
                self.recorder.save()
            # Another run may have published and removed the ledger meanwhile. The record just saved must then go too.
            if self.is_published():
                self._target.clean_up(self.claim.token)


def _claim_for(target: Destination, decision: Decision, blocks: Blocks) -> Claim:
    """The claim under which this run is to write: a new one, or the one that it continues."""
    identity = target.identity
    found = decision.state.claim
    assert identity.inventory is not None
    own: dict[str, Any] = {
        "fingerprint": identity.fingerprint,
        "input": identity.inventory.state,
        "arrays": target.arrays | decision.arrays,
    }
    generation = found.generation + 1 if found else 0
    grids, count = blocks.grids()
    if found is None or decision.action != "resume":
        return Claim(
            generation, uuid.uuid4().hex, grids=grids, blocks=count, ready=False, iterations=target.iterations, **own
        )
    found = found.with_further_grids(grids)
    if not decision.changed:
        return found._replace(**own)
    # The input has changed. The next generation keeps the grids, and the earlier claims' blocks but for the stale ones.
    stale = blocks.stale(found, ledger.read_progress(target.store, found).done, decision.changed)
    earlier = {token: before | stale for token, before in {**found.earlier, found.token: Ranges()}.items()}
    return found._replace(generation=generation, token=uuid.uuid4().hex, earlier=earlier, **own)
