"""Checks a finished output against the float64 reference."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from haloconv.inputs.image import View
from haloconv.inspecting import reference
from haloconv.inspecting.reference import Exact
from haloconv.job.model import Job
from haloconv.outputs import destination
from haloconv.planning.design import design_job
from haloconv.planning.passes import Filtering, Halving, Pass
from haloconv.planning.resources import machine_cores
from haloconv.storage.array import Means
from haloconv.storage.nodes import read_node
from haloconv.storage.zarr_reader import careful_reader
from haloconv.summary import Summary
from haloconv_workers.errors import RunError
from haloconv_workers.layout import Array
from haloconv_workers.program import arithmetic_dtype
from haloconv_workers.region import Region, Shape, ceil_div

_SAMPLE_VALUES, _PIECE_VALUES = 1 << 15, 1 << 21
_MOST_PROBLEMS = 20
_PATCH_REACH = {1: 1 << 20, 2: 1024, 3: 256}
"""How far an FFT patch may carry one value's rounding error, by the number of filtered axes."""


class Verdict(Summary):
    def __init__(self, output: str) -> None:
        self._output, self.regions, self.values, self.problems = output, 0, 0, list[str]()
        self.error_squared = self.size_squared = 0.0

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        error = math.sqrt(self.error_squared / self.size_squared) if self.size_squared else 0.0
        counts = {
            "regions": self.regions,
            "values": self.values,
            "relative_error": error if math.isfinite(error) else None,
        }
        return {"output": self._output, "ok": self.ok, **counts, "problems": self.problems}

    def _rows(self) -> list[tuple[str, str]]:
        error = self.to_dict()["relative_error"] or 0
        checked = f"{self.values:,} values in {self.regions:,} regions; relative error {error:.1e}"
        return [
            ("Output", f"{self._output}: {'matches the reference' if self.ok else 'failed the check'}"),
            *[("Checked", checked)] * bool(self.regions),
            *(("Problem", problem) for problem in self.problems),
        ]


def _box(one: Pass, values: int) -> Shape:
    """A shape of about so many values, long on the axes that have a halo."""
    box, halos = [1] * len(one.shape), [reach.halo for reach in one.work.reaches()]
    while math.prod(box) < values and (room := [a for a, n in enumerate(one.shape) if box[a] < n]):
        axis = min(reversed(room), key=lambda a: box[a] / (halos[a] + 1))
        box[axis] = min(one.shape[axis], 2 * box[axis])
    return tuple(box)


def _sampled(one: Pass, block: Shape, count: int, rng: np.random.Generator) -> Iterator[Region]:
    """The first and last corners, then regions that on each axis lie at a face, across a seam, or anywhere."""
    box = _box(one, _SAMPLE_VALUES)
    if math.prod(map(ceil_div, one.shape, box)) <= count:
        yield from Region.whole(one.shape).split(box)
        return
    for i in range(count):
        spans = []
        for n, size, step in zip(one.shape, box, block):
            seam = step * int(rng.integers(1, max(2, ceil_div(n, step))))
            centre = (0, n)[i] if i < 2 else rng.choice([0, n, seam, int(rng.integers(n))], p=[0.1, 0.1, 0.45, 0.35])
            start = min(max(0, int(centre) - size // 2), n - size)
            spans.append((start, start + size))
        yield Region.of(spans)


class _Checker:
    def __init__(self, one: Pass, means: Means, approximate: bool) -> None:
        self._approximate = approximate
        self._one, self._input, self._output = one, one.source.array.reader(means), careful_reader(one.target, means)
        if isinstance(one.work, Filtering):
            self._field = reference.chained(one.work.program.steps, self._source, one.work.volume)

    def _source(self, region: Region) -> Exact:
        source: View = self._one.source
        source.read(self._input, region, values := np.empty(region.shape, source.array.dtype))
        values = values.astype(np.result_type(values, np.float64))
        return Exact(values, np.nan_to_num(np.abs(values), posinf=0))

    def _expected(self, region: Region) -> Exact:
        work = self._one.work
        with np.errstate(all="ignore"):
            if isinstance(work, Halving):
                return reference.halved(self._source(work.needs(region)), work.factors, work.hole)
            assert isinstance(work, Filtering)
            return Exact(*map(self._one.arrangement.values, self._field(region.moved(work.corner))))

    def _largest_nearby(self, region: Region) -> float:
        """FFTs round relative to the largest value in a patch, which may lie outside the region."""
        one = self._one
        halos = [reach.halo for reach in one.work.reaches()]
        reach = _PATCH_REACH.get(sum(map(bool, halos)), 0)
        around = region.grown([reach * bool(halo) for halo in halos])
        pieces = around.intersection(Region.whole(one.shape)).split(_box(one, _PIECE_VALUES))
        return max(_largest(self._expected(piece).size) for piece in pieces)

    def _wrong(self, stored: Array, expected: Exact, largest: float) -> Array:
        one = self._one
        dtype = one.target.dtype
        arithmetic = one.work.program.arithmetic if isinstance(one.work, Filtering) else arithmetic_dtype(dtype, None)
        accuracy = 1e-12 if arithmetic == np.float64 and not self._approximate else 1e-5
        values, allowed = expected.values, accuracy * (3 * expected.size + largest / 5)
        with np.errstate(all="ignore"):
            if dtype.kind in "iu":
                limits, holes = np.iinfo(dtype), ~np.isfinite(values)
                close = np.abs(stored - np.clip(values, limits.min, limits.max)) <= 0.5 + allowed
                return ~np.where(
                    holes, np.isin(stored, (one.target.fill, limits.min, limits.max)), close
                ) & np.isfinite(allowed)
            floats = np.finfo(dtype)
            close = np.abs(stored - values) <= allowed + floats.eps * np.abs(values) + floats.tiny
            return ~np.where(np.abs(values) <= floats.max, close, ~np.isfinite(stored)) & np.isfinite(allowed)

    def check(self, region: Region) -> tuple[float, float, str | None]:
        """The squared error, the squared size that it is relative to, and any problem."""
        one = self._one
        place = one.arrangement.stored(region)
        stored = np.empty(place.shape, one.target.dtype)
        try:
            self._output(place, stored)
        except RunError as error:
            return 0, 0, str(error).replace("Restore it from its source", "Run the job again with overwrite")
        expected = self._expected(region)
        wrong = self._wrong(stored, expected, _largest(expected.size))
        if wrong.any() and (stored[wrong] != one.target.fill).any():
            wrong = self._wrong(stored, expected, self._largest_nearby(region))
        finite = np.isfinite(expected.values) & np.isfinite(stored) & np.isfinite(expected.size)
        squares = (float(np.square(np.abs(array[finite])).sum()) for array in (stored - expected.values, expected.size))
        problem = None
        if wrong.any():
            index = np.unravel_index(np.argmax(wrong), wrong.shape)
            position = [int(a + i) for a, i in zip(place.start, index)]
            chunk = tuple(i // n for i, n in zip(position, one.target.chunks))
            missing = one.target.first_missing(Region(tuple(position), tuple(i + 1 for i in position)))
            problem = (
                f"The {one.target.chunk_name(chunk)} is {'missing' if missing else 'wrong'}: {position} is "
                f"{stored[index]:.7g}, and should be {expected.values[index]:.7g}. Run the job again with overwrite."
            )
        return next(squares), next(squares), problem


def _largest(sizes: Array) -> float:
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def verify_job(job: Job, samples: int | None, seed: int = 0) -> Verdict:
    """`samples` regions are checked, or with None all of the output."""
    design = design_job(job)
    store, rng = design.product.store, np.random.default_rng(seed)
    verdict = Verdict(store.name)
    with destination.looking_at(store, job.place("output")):
        state = destination.inspect(store)
        nodes = [read_node(store, one.target.key) for one in design.passes] if state.published else []
    if not destination.is_finished(state, design.identity):
        unpublished = "unfinished" if state.claim else "not there"
        found = "the output of another job, or its input has changed" if state.published else unpublished
        verdict.problems.append(f"It is {found}. Run this job first.")
        return verdict
    for one, node in zip(design.passes, nodes):
        if not node or any(node.metadata.get(key) != value for key, value in one.target.metadata.items()):
            verdict.problems.append(
                f"The metadata of {one.target.name} is missing or changed. Run the job again with overwrite."
            )

    def regions(one: Pass) -> Iterator[Region]:
        if samples is None:
            return Region.whole(one.shape).split(_box(one, _PIECE_VALUES))
        peers = sum(other.stage == one.stage for other in design.passes)
        return _sampled(
            one,
            one.unit if one.stage else tuple(state.provenance["block"]),
            ceil_div(samples, peers * (1 + 3 * one.stage)),
            rng,
        )

    def note(future: Future[tuple[float, float, str | None]]) -> None:
        error, size, problem = future.result()
        verdict.error_squared, verdict.size_squared = verdict.error_squared + error, verdict.size_squared + size
        verdict.problems += [problem] if problem and problem not in verdict.problems else []

    cores = machine_cores()
    means, waiting = Means(cores, 256 << 20), collections.deque[Future[tuple[float, float, str | None]]]()
    work = (
        (checker, region)
        for one in design.passes
        for checker in [_Checker(one, means, design.uses_halo("auto"))]
        for region in regions(one)
    )
    with ThreadPoolExecutor(min(cores, 16)) as pool:
        for checker, region in itertools.takewhile(lambda _: len(verdict.problems) < _MOST_PROBLEMS, work):
            waiting.append(pool.submit(checker.check, region))
            verdict.regions, verdict.values = verdict.regions + 1, verdict.values + region.size
            if len(waiting) > min(cores, 16):
                note(waiting.popleft())
        for future in waiting:
            note(future)
    return verdict
