"""A feed submits the tasks of one halo route. It keeps only a bounded number of tasks on the cluster."""

from __future__ import annotations

import collections
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from haloconv.planning.plan import Plan
from haloconv.running.assignment import Outcome
from haloconv.running.tasks import Received, filter_block, filter_blocks
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div

_TASKS_A_SECOND = 60
"""The most tasks to aim for. A task takes about 5 ms of the client's time, with a scheduler in its process."""
_LAST_TASKS_A_WORKER = 4
"""Tasks shrink toward the end, so that each worker has at least this many of them left."""


class Feed(ABC):
    """A source of tasks for the pending blocks of one stage."""

    def __init__(self, client: Any, plan: Plan, assignment: Any, pending: Sequence[range]) -> None:
        """`assignment` is the Dask future that holds the stage's `Assignment`."""
        self._client = client
        self._plan = plan
        self._assignment = assignment
        self._pending = collections.deque(pending)
        sizings = plan.sizings_of_stage(plan.stage_of_block(pending[0].start))
        self._threads = min(sizing.threads for sizing in sizings)
        self._queued_writes = min(sizing.queued_writes for sizing in sizings)
        self._name = uuid.uuid4().hex

    @abstractmethod
    def top_up(self, workers: Sequence[str]) -> list[Any]:
        """Submit as many tasks as the workers should have. Each future gives a list of `Outcome`s."""

    @abstractmethod
    def finished(self, number: int) -> None:
        """Note that a block has ended."""


class ReadFeed(Feed):
    """The feed for blocks that read their own halos. A worker gets consecutive blocks, which share cached chunks.

    A task is one block, until blocks end faster than the client and the scheduler can handle tasks. Then it is several.
    """

    def __init__(self, client: Any, plan: Plan, assignment: Any, pending: Sequence[range]) -> None:
        super().__init__(client, plan, assignment, pending)
        self._own: dict[str, range] = {}
        self._given_to: dict[int, str] = {}
        self._load = collections.Counter[str]()
        self._not_given = sum(map(len, pending))
        self._recent = collections.deque[float]()
        """When each block of the last second ended."""

    def _task_size(self, workers: int) -> int:
        """The number of blocks for a task. It is at most what a worker does in a second."""
        while self._recent and self._recent[0] < time.monotonic() - 1:
            self._recent.popleft()
        rate = len(self._recent)
        toward_end = self._not_given // (_LAST_TASKS_A_WORKER * workers)
        return max(1, min(ceil_div(rate, _TASKS_A_SECOND), rate // workers, toward_end))

    def _next_for(self, worker: str, count: int) -> range:
        """A worker's next blocks: from its own brick, from a new brick, or else from the busiest worker's brick."""
        if not self._own.get(worker):
            if self._pending:
                run = self._pending.popleft()
                cut = self._plan.numbering.brick(run.start)[0].stop - run.start
                # Blocks that share no chunks are bricks of their own.
                cut = max(cut, count)
                if rest := run[cut:]:
                    self._pending.appendleft(rest)
                self._own[worker] = run[:cut]
            elif self._own:
                busiest = max(self._own, key=lambda other: len(self._own[other]))
                run = self._own[busiest]
                self._own[busiest] = run[: len(run) // 2]
                self._own[worker] = run[len(run) // 2 :]
        run = self._own.get(worker, range(0))
        self._own[worker] = run[count:]
        return run[:count]

    def _submit(self, worker: str, numbers: range) -> Any:
        self._given_to |= dict.fromkeys(numbers, worker)
        self._load[worker] += len(numbers)
        self._not_given -= len(numbers)
        options = {
            "key": (f"haloconv-block-{self._name}", numbers.start),
            "workers": [worker],
            "allow_other_workers": True,
            "priority": -numbers.start,
        }
        return self._client.submit(filter_blocks, self._assignment, numbers, **options)

    def top_up(self, workers: Sequence[str]) -> list[Any]:
        for gone in self._own.keys() - set(workers):
            if orphaned := self._own.pop(gone):
                self._pending.appendleft(orphaned)
        size = self._task_size(max(1, len(workers)))
        # Enough that a worker doesn't wait for the client when its blocks end together.
        wanted = 2 * (self._threads + size - 1) + self._queued_writes
        futures = []
        while self._not_given and (hungry := [worker for worker in workers if self._load[worker] < wanted]):
            for worker in hungry:
                if numbers := self._next_for(worker, size):
                    futures.append(self._submit(worker, numbers))
        return futures

    def finished(self, number: int) -> None:
        self._load[self._given_to.pop(number)] -= 1
        self._recent.append(time.monotonic())


class _Group:
    """A box of blocks as the chunks of a Dask array, with a margin for the halo wherever the volume goes on::

    margin | block | block | last block, padded to the halo's length | margin
    """

    def __init__(self, plan: Plan, index: int, positions: Region) -> None:
        array_pass = plan.design.passes[index]
        self._grid = plan.sizings[index].grid
        self._index = index
        self._first = plan.numbering.of_pass(index).start
        self._positions = positions
        covered = self._grid.covering(positions)
        reaches = array_pass.reaches
        # Blocks at the faces wrap round, although the whole axis alone would not need to.
        round_faces = [
            reach.halo if reach.wraps and count > 1 else 0 for reach, count in zip(reaches, self._grid.counts)
        ]
        self._needed = array_pass.needs(covered).hull(array_pass.wanted(covered).grown(round_faces))
        self.edges = []
        self._margins = []
        for (a, b), (low, high), size, (_, offset, halo, *_) in zip(
            covered.spans, self._needed.spans, self._grid.block, reaches
        ):
            edges = [*range(a + offset, b + offset, size), b + offset]
            self._margins.append(int(low < edges[0]))
            if len(edges) > 2 or low < edges[0] or high > edges[-1]:
                edges[-1] = max(edges[-1], edges[-2] + halo)
            if high > edges[-1]:
                edges.append(edges[-1] + halo)
            if low < edges[0]:
                edges.insert(0, edges[0] - halo)
            self.edges.append(edges)
        self.depth = tuple((reach.halo if len(edges) > 2 else 0) for reach, edges in zip(reaches, self.edges))

    def cells(self) -> Iterator[tuple[int, Shape]]:
        """Each block's number, and its index among the chunks."""
        for step in np.ndindex(self._positions.shape):
            position = [a + i for a, i in zip(self._positions.start, step)]
            yield self._first + self._grid.number(position), tuple(i + m for i, m in zip(step, self._margins))

    def _piece(self, cell: Shape) -> Region:
        return Region.of([(edges[i], edges[i + 1]) for edges, i in zip(self.edges, cell)])

    def read(self, received: Received, block_id: Shape) -> Array:
        return received.worker.read_piece(self._index, self._piece(block_id), self._needed)

    def process(self, data: Array, received: Received, block_id: Shape) -> list[Outcome]:
        spans = zip(self._piece(block_id).spans, self.depth, self.edges)
        held = Region.of([(max(a - d, edges[0]), min(b + d, edges[-1])) for (a, b), d, edges in spans])
        position = [a + i - m for a, i, m in zip(self._positions.start, block_id, self._margins)]
        return filter_block(received, self._first + self._grid.number(position), (data, held))


class OverlapFeed(Feed):
    """The feed for `map_overlap`. It takes one group of blocks at a time, so that graphs and memory stay bounded."""

    def __init__(self, client: Any, plan: Plan, assignment: Any, pending: Sequence[range]) -> None:
        super().__init__(client, plan, assignment, pending)
        self._graphs = enumerate(self._groups())
        self._group_of: dict[int, int] = {}

    def _groups(self) -> Iterator[tuple[int, _Group, dict[int, Shape]]]:
        numbering = self._plan.numbering
        while self._pending:
            (numbers, brick) = numbering.brick(self._pending[0].start)
            index = numbering.pass_of(self._pending[0].start)
            runs = []
            while self._pending and self._pending[0].start < numbers.stop:
                run = self._pending.popleft()
                runs.append(run[: numbers.stop - run.start])
                if rest := run[numbers.stop - run.start :]:
                    self._pending.appendleft(rest)
            for box in Region.whole(brick.shape).split(self._plan.sizings[index].group):
                group = _Group(self._plan, index, box.moved(brick.start))
                if cells := {number: cell for number, cell in group.cells() if any(number in run for run in runs)}:
                    yield index, group, cells

    def top_up(self, workers: Sequence[str]) -> list[Any]:
        import dask.array as da

        futures = []
        while len(self._group_of) <= len(workers) * (self._threads + self._queued_writes) and (
            graph := next(self._graphs, None)
        ):
            serial, (index, group, cells) = graph
            token = f"{self._name}{serial:x}"
            ndim = len(group.depth)
            source = da.map_blocks(
                group.read,
                chunks=tuple(tuple(np.diff(edges).tolist()) for edges in group.edges),
                meta=np.empty((0,) * ndim, self._plan.design.passes[index].source.array.dtype),
                name=f"haloconv-read-{token}",
                received=self._assignment,
            )
            outcomes = da.map_overlap(
                group.process,
                source,
                depth=group.depth,
                boundary="none",
                trim=False,
                allow_rechunk=False,
                chunks=(1,) * ndim,
                meta=np.empty((0,) * ndim, object),
                name=f"haloconv-block-{token}",
                received=self._assignment,
            )
            keys = [(outcomes.name, *cell) for cell in cells.values()]
            futures += self._client.get(
                outcomes.__dask_optimize__(outcomes.dask, keys), keys, sync=False, priority=-serial
            )
            self._group_of |= dict.fromkeys(cells, serial)
        return futures

    def finished(self, number: int) -> None:
        del self._group_of[number]
