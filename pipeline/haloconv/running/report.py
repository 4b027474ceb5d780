"""What a run did, and where its time went."""

from __future__ import annotations

import collections
import math
import time
from typing import Any

from haloconv.base.amounts import format_bytes, format_duration
from haloconv.base.summary import Summary
from haloconv.planning.plan import Plan
from haloconv.publishing.ranges import Ranges
from haloconv.running.assignment import Outcome
from haloconv.steps.deconvolution.auto import choices_as_json, choices_in_words
from haloconv_workers.executor import Tally

_ACTIVITIES = ("read", "decode", "upload", "compute", "download", "encode", "write")
_LEAST_SHARE_SHOWN = 0.005
"""An activity that took a smaller share of the time is not printed."""
_BOUNDS = {
    "startup": "start-up",
    "read": "reading and decoding the input",
    "decode": "decoding on the GPU",
    "upload": "copying to the GPU",
    "compute": "the filters",
    "download": "copying from the GPU",
    "encode": "encoding on the GPU",
    "write": "encoding and writing the output",
}


class Report(Summary):
    """A run's progress, and in the end its result.

    It prints as a table, and `to_dict()` gives what `haloconv run --json` prints.
    """

    def __init__(self, output: str) -> None:
        self.output = output
        self.state = "starting"
        self.plan: Plan | None = None
        self.tally = Tally()
        self.workers = self.computed = self.skipped = self.earlier = self.pending = self.voxels = 0
        self.exported = self._to_export = 0
        """The voxels that have been written to the output's files, and that are to be."""
        self.slowest_block = 0.0
        """The seconds that the slowest block took."""
        self._expected = Ranges()
        self._exporting_since: float | None = None
        self._started = time.perf_counter()
        self._working_since: float | None = None
        """When the first block began."""
        self._ended: float | None = None
        self._seconds: collections.Counter[str] = collections.Counter()
        self._latest: dict[tuple[str, int], Outcome] = {}
        """The latest outcome, by worker and stage."""

    def begin(self) -> None:
        self.state = "running"

    def begin_export(self, voxels: int) -> None:
        self.state = "exporting"
        self._to_export = voxels
        self._exporting_since = time.perf_counter()

    def expect(self, blocks: Ranges) -> None:
        """Note the blocks that are left to do."""
        self._expected = blocks
        self.pending = len(self._expected)

    def count(self, number: int, skipped: bool, voxels: int) -> None:
        """Count a finished block. It may come unexpected, if it was made with the block of another pass."""
        if skipped:
            self.skipped += 1
        else:
            self.computed += 1
        if number in self._expected:
            self.pending -= 1
        self.voxels += voxels

    def add(self, outcome: Outcome, stage: int) -> None:
        """Note where a task's time went, and how its worker is doing."""
        # A block's own time leaves out its worker's start-up.
        began = max(self._started, time.perf_counter() - sum(outcome.seconds.values()))
        self._working_since = min(began, self._working_since or began)
        self.slowest_block = max(self.slowest_block, sum(outcome.seconds.values()))
        self._seconds.update(outcome.seconds)
        self._latest[outcome.worker, stage] = outcome

    def end(self, state: str) -> Report:
        self.state = state
        self._ended = time.perf_counter()
        return self

    @property
    def done(self) -> int:
        """The number of blocks that this run has finished."""
        return self.computed + self.skipped

    @property
    def counts(self) -> tuple[int, int]:
        """The number of blocks that any run has finished, and the number of all blocks."""
        return self.earlier + self.done, self.earlier + self.done + self.pending

    @property
    def rate(self) -> float:
        """The output voxels a second, counted from the first block's start."""
        now = self._exporting_since or self._ended or time.perf_counter()
        return self.voxels / (now - self._working_since) if self._working_since and self.voxels else 0.0

    @property
    def seconds_left(self) -> float:
        return self.pending * self.voxels / self.done / self.rate if self.done else math.inf

    @property
    def progress(self) -> str:
        if self.state == "exporting":
            return f"exporting, {self.exported / max(1, self._to_export):.0%}"
        if not self.workers:
            return "waiting for workers"
        done, total = self.counts
        pace = f", {format_rate(self.rate)}, {format_duration(self.seconds_left)} left" if self.done else ""
        return f"{done:,}/{total:,} blocks{pace}"

    @property
    def warnings(self) -> list[str]:
        """A warning if a worker exceeded run.memory, as one that holds data from other work can."""
        peak = max((outcome.counters["peak_host_bytes"] for outcome in self._latest.values()), default=0)
        if not self.plan or peak <= (self.plan.design.job.run.memory or math.inf):
            return []
        return [f"A worker held {format_bytes(peak)}, more than run.memory. Restart it, or use a smaller run.block."]

    @property
    def _startup_seconds(self) -> float:
        return (self._working_since or self._ended or time.perf_counter()) - self._started

    @property
    def _bound_by(self) -> str | None:
        if not self.computed:
            return None
        if self._startup_seconds > self.voxels / self.rate:
            return "startup"
        return max(_ACTIVITIES, key=self._seconds.__getitem__)

    def to_dict(self) -> dict[str, Any]:
        counters: collections.Counter[str] = collections.Counter()
        latest = list(self._latest.values())
        for outcome in latest:
            counters.update({name: n for name, n in outcome.counters.items() if not name.startswith("peak")})
        peaks = {
            name: max((o.counters[name] for o in latest), default=0)
            for name in ("peak_host_bytes", "peak_device_bytes")
        }
        now = self._ended or time.perf_counter()
        return {
            "state": self.state,
            "output": self.output,
            "seconds": round(now - self._started, 3),
            "startup_seconds": round(self._startup_seconds, 3),
            "export_seconds": round(now - (self._exporting_since or now), 3),
            "voxels": self.voxels,
            "voxels_per_second": round(self.rate),
            "blocks_computed": self.computed,
            "blocks_skipped": self.skipped,
            "blocks_earlier": self.earlier,
            "clipped": self.tally.clipped,
            "nan_filled": self.tally.filled,
            "chunks_missing": self.plan and self.plan.design.missing_chunks,
            "warnings": self.warnings,
            "devices": sorted({outcome.device for outcome in latest}),
            "workers_used": len({outcome.worker for outcome in latest}),
            "stage_seconds": {name: round(self._seconds[name], 3) for name in _ACTIVITIES},
            "bound_by": self._bound_by,
            "counters": dict(counters),
            **peaks,
            "plan": self.plan and self.plan.to_dict(),
        }

    def _rows(self) -> list[tuple[str, str]]:
        report = self.to_dict()
        state = {
            "finished": f"finished in {format_duration(report['seconds'])}",
            "already finished": "already finished; nothing was done",
            "part finished": "this part is done; the last part to end finishes the output",
        }.get(self.state, self.state)
        rows = [("Output", f"{self.output}: {state}")]
        if self.plan and (chosen := self.plan.design.iterations):
            rows.append(("Iterations", choices_in_words(choices_as_json(chosen))))
        if self.done or self.earlier or self.state == "part finished":
            others = [f", {n:,} {what}" for n, what in ((self.skipped, "empty"), (self.earlier, "done earlier")) if n]
            where = f" on {', '.join(report['devices'])} at {format_rate(self.rate)}" if self.done else ""
            rows.append(("Blocks", f"{self.computed:,} computed{where}{''.join(others)}"))
        if self.computed:
            total = sum(self._seconds.values())
            shares = ", ".join(
                f"{name} {self._seconds[name] / total:.0%}"
                for name in _ACTIVITIES
                if self._seconds[name] >= _LEAST_SHARE_SHOWN * total
            )
            device = (
                f", and {format_bytes(report['peak_device_bytes'])} on its GPU" if report["peak_device_bytes"] else ""
            )
            startup = format_duration(self._startup_seconds)
            rows.append(
                ("Time", f"start-up {startup}, then {shares}\nthe bottleneck was {_BOUNDS[report['bound_by']]}")
            )
            rows.append(("Memory", f"a worker used up to {format_bytes(report['peak_host_bytes'])}{device}"))
        if self.exported:
            rows.append(("Export", f"{format_duration(report['export_seconds'])} to finish and check the file"))
        if report["counters"].get("plan_misses") or report["counters"].get("plan_hits"):
            rows.append(("cuFFT plans", "{plan_misses:,} built, {plan_hits:,} reused".format(**report["counters"])))
        if self.tally.clipped:
            rows.append(("Clipped", f"{self.tally.clipped:,} values lay outside the output's dtype"))
        if self.tally.filled:
            rows.append(("Holes", f"{self.tally.filled:,} values became the nodata value"))
        if report["chunks_missing"]:
            rows.append(("Missing", f"{report['chunks_missing']:,} input chunks or shards were read as the fill value"))
        return rows + [("Warning", warning) for warning in report["warnings"]]


def format_rate(voxels_a_second: float) -> str:
    scale, prefix = (1e9, "G") if voxels_a_second >= 1e9 else (1e6, "M")
    return f"{voxels_a_second / scale:.3g} {prefix}voxel/s"
