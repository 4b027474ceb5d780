"""One run's hold on an output: from claiming it, through recording blocks, to publishing it."""

from __future__ import annotations

import contextlib
import time
import uuid
from typing import Any

from haloconv.job.model import Job
from haloconv.outputs import destination, ledger
from haloconv.outputs.ledger import Claim, Fingerprint, Progress, Record
from haloconv.storage.store import LEDGER, WritableStore
from haloconv_workers.errors import RunError


class Tenure:
    """Its methods raise OSError when the store fails."""

    def __init__(self, job: Job, store: WritableStore, claim: Claim) -> None:
        self.claim, self._store, self._durable = claim, store, job.run.fsync
        self.record = Record(store, claim.token, self._durable)
        self.record.save()

    @classmethod
    def take(
        cls,
        job: Job,
        store: WritableStore,
        fingerprint: Fingerprint,
        grids: list[dict[str, Any]],
        blocks: int,
        shared: bool,
    ) -> Tenure | None:
        """Join the job's claim, whose grids may differ from those given, or make one. None if the job is finished."""
        recompute = not shared and destination.inspect(store).holds(fingerprint)
        while True:
            state = destination.inspect(store)
            action, found = destination.decide(job, store, state, fingerprint, not recompute), state.claim
            if action == "nothing":
                store.remove(LEDGER)
                return None
            if found and found.fingerprint == fingerprint:
                if found.ready and action == "resume":
                    return cls(job, store, found)
                if not found.ready and ledger.read_progress(store, found).live:
                    time.sleep(0.2)
                    continue
            claim = Claim(found.generation + 1 if found else 0, uuid.uuid4().hex, fingerprint, grids, blocks, False)
            tenure = cls(job, store, claim)
            # Between the look and the claim, another run may have done a whole job here.
            if store.create(claim.key, claim.encode(), True):
                if destination.inspect(store).published == state.published:
                    tenure._clear(anything=action != "start")
                    return tenure
                store.remove(claim.key)
            tenure.record.discard()

    def _clear(self, anything: bool) -> None:
        store, own = self._store, (self.claim.key, self.record.key)
        if anything:
            for name in store.names(LEDGER):
                if name.startswith(("token-", "run-")) and f"{LEDGER}/{name}" not in own:
                    store.remove(f"{LEDGER}/{name}")
            store.remove("", keep=[LEDGER])
        store.write(self.claim.token_key, b"1", True)
        self.claim = self.claim._replace(ready=True)
        store.write(self.claim.key, self.claim.encode(), True)

    def progress(self) -> Progress:
        return ledger.read_progress(self._store, self.claim)

    def is_published(self) -> bool:
        """Whether this or another run of the job has finished it."""
        state = destination.inspect(self._store)
        return state.holds(self.claim.fingerprint)

    def publish(self, objects: dict[str, bytes]) -> None:
        for key, content in objects.items():
            if self._store.size(self.claim.token_key) is None:
                raise RunError(f"Another job has taken over {self._store.name}. Give each job an output of its own.")
            self._store.write(key, content, self._durable)

    def end(self) -> None:
        """Remove the ledger of a published output, or else tell later runs that this one is over."""
        with contextlib.suppress(OSError):
            if not self.is_published():
                self.record.save(active=False)
            # Checked again, since the record may have outlived another run's removal of the ledger.
            if self.is_published():
                self._store.remove(LEDGER)
