"""Shares a job's blocks among its *parts*: the runs of a job array, each of which is started with `--part i/n`.

The runs know of each other only through the ledger, and need not run at the same time. Each takes its share of the
first stage. If later stages hold much of the work, the runs that are still there wait for the first stage to end, and
share those too. There nobody waits: a run that has done its share helps with what is left, since the owner of those
blocks may have ended. A block that two runs compute does no harm. One run does the remaining stages, and publishes.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import NamedTuple

from haloconv.planning.fusing import chains
from haloconv.planning.plan import Plan
from haloconv.publishing.lease import Lease
from haloconv.publishing.ledger import Progress
from haloconv.publishing.ranges import Ranges
from haloconv_workers.core.errors import JobError

_WORTH_SHARING = 0.25
"""A stage is worth waiting for if it handles at least this share of the voxels that the first stage does."""
_LEAST_PATIENCE_SECONDS = 60.0
"""A run stops waiting once the others have finished no block for this long, or for twice its own slowest block."""
_LEAST_POLL_SECONDS = 0.5
_PAUSE_PER_POLL = 10
"""A waiting run reads the ledger again after this multiple of the time that reading it took."""
_TICK_SECONDS = 0.1


def _by_position(blocks: Ranges, first: int, stop: int) -> Ranges:
    """A slice of some blocks in their order."""
    found = Ranges()
    passed = 0
    for start, end in blocks.runs():
        found.add(max(start, start + first - passed), min(end, start + stop - passed))
        passed += end - start
    return found


class Part(NamedTuple):
    """The `i/n` of `--part`: which of several equal shares of the blocks a run computes."""

    position: int
    """The number of the share, from 0."""
    total: int

    def of(self, blocks: Ranges) -> Ranges:
        """This part's share of some blocks. It is consecutive among them."""
        return _by_position(blocks, *(len(blocks) * edge // self.total for edge in (self.position, self.position + 1)))


def parse_part(part: str | None) -> Part | None:
    """Parse "i/n". Batch systems count from 0 or from 1, so 0/n means n/n."""
    if part is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", part)
    position, count = map(int, match.groups()) if match else (0, 0)
    if not count or position > count:
        raise JobError(f'"{part}" is not i/n with i from 1 to n.', "Give one such as 3/8.", "part")
    return Part((position - 1) % count, count)


def last_shared_stage(plan: Plan) -> int:
    """The last stage that holds enough work for the parts to share it. The levels of a pyramid never do."""
    graph = plan.design.graph
    voxels = [0.0] * len(graph.stages)
    for index, *_ in chains(graph):
        if index not in plan.leaders:
            voxels[graph.stage_of[index]] += graph.passes[index].handled_voxels
    return max(stage for stage, count in enumerate(voxels) if count >= _WORTH_SHARING * voxels[0])


class OtherRuns:
    """What one run learns of the job's other runs from the ledger. Its methods raise OSError."""

    def __init__(self, lease: Lease, tick: Callable[[], None]) -> None:
        self._lease = lease
        self._tick = tick

    def have_all_begun(self, part: Part) -> bool:
        """True if the ledger has as many runs as there are parts, so that none should still be in a queue."""
        return len(self._lease.progress().records) >= part.total

    def _live(self, progress: Progress) -> list[str]:
        own = self._lease.recorder.key
        return [record.key for record in progress.records if record.key != own and record.is_live]

    def wait_for(self, blocks: Ranges, slowest_block: float) -> None:
        """Wait until these blocks are recorded, or until no other run seems to be working on them."""
        patience = max(_LEAST_PATIENCE_SECONDS, 2 * slowest_block)
        fewest = len(blocks) + 1
        progressed = time.monotonic()
        while True:
            began = time.monotonic()
            progress = self._lease.progress()
            left = len(blocks - progress.done)
            if left < fewest:
                fewest, progressed = left, began
            if not left or not self._live(progress) or began - progressed > patience:
                return
            next_poll = began + max(_LEAST_POLL_SECONDS, _PAUSE_PER_POLL * (time.monotonic() - began))
            while time.monotonic() < next_poll:
                self._tick()
                time.sleep(_TICK_SECONDS)

    def to_help_with(self, left: Ranges, most: int) -> Ranges:
        """This run's next blocks among those that are left. Beside other runs it takes at most `most` at once."""
        own = self._lease.recorder.key
        runs = sorted([own, *self._live(self._lease.progress())])
        if len(runs) == 1:
            return left
        share = Part(runs.index(own), len(runs)).of(left) or left
        # The part that owns these blocks works from their start, so a helper takes them from the end.
        return _by_position(share, len(share) - most, len(share))

    def is_chosen_to_finish(self, blocks: Ranges) -> bool:
        """True for just one of the live runs that have worked on these blocks, or for any run if there is none."""
        own = self._lease.recorder.key
        records = self._lease.progress().records
        keys = (record.key for record in records if record.is_live and len(blocks - record.done) < len(blocks))
        return min(keys, default=own) == own
