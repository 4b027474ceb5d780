"""Checks a finished output against the float64 reference."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, NamedTuple

import numpy as np

from haloconv.array_io.array import IoResources
from haloconv.array_io.readers import open_reader
from haloconv.base.summary import Summary
from haloconv.base.urls import redacted
from haloconv.cluster.resources import machine_cores
from haloconv.design.design import Design, design_job
from haloconv.design.graph import FromJob
from haloconv.design.passes import Pass
from haloconv.inputs.model.image import View
from haloconv.inspecting.published import Published, published_arrays
from haloconv.job.model import Job
from haloconv.outputs.nodata import is_stored_right
from haloconv.publishing import destination
from haloconv.steps import reference
from haloconv.steps.reference import Exact, Sampler, ValueSampler
from haloconv_workers.core.errors import DamageError, RunError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div

_SAMPLE_VALUES = 1 << 15
_PIECE_VALUES = 1 << 21
_MOST_PROBLEMS = 20
_SAFETY = 10
"""The margin on an estimate of the largest result near a region."""
_FFT_ERROR = 1e-3
"""The share of a result's size that an FFT's rounding stays under, whatever lies near it."""
_PATCH_REACH = {1: (1 << 20,), 2: (1024, 2048), 3: (256, 256, 1024)}
"""How far an FFT patch may carry one value's rounding error along each filtered axis, by their number."""


class _Finding(NamedTuple):
    """What one region showed."""

    error_squared: float = 0.0
    size_squared: float = 0.0
    """What the error is relative to."""
    problem: str | None = None
    difference: float = 0.0
    """The largest, beyond that of rounding to the output's integers."""
    peak: float = 0.0
    """The largest value in the output near the region, if seams are measured."""


class Verdict(Summary):
    def __init__(self, output: str, seam_bound: float) -> None:
        """`seam_bound` is the share of the peak by which the job lets blocks change its result."""
        self._output = output
        self._seam_bound = seam_bound
        self.regions = 0
        self.values = 0
        self.problems: list[str] = []
        self._error_squared = 0.0
        self._size_squared = 0.0
        self._difference = 0.0
        self._peak = 0.0

    def add(self, finding: _Finding) -> None:
        self._error_squared += finding.error_squared
        self._size_squared += finding.size_squared
        self._difference = max(self._difference, finding.difference)
        self._peak = max(self._peak, finding.peak)
        if finding.problem and finding.problem not in self.problems:
            self.problems.append(finding.problem)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        error = math.sqrt(self._error_squared / self._size_squared) if self._size_squared else 0.0
        counts = {
            "regions": self.regions,
            "values": self.values,
            "relative_error": error if math.isfinite(error) else None,
        }
        seam = {"seam": self._difference / self._peak} if self._peak else {}
        return {"output": self._output, "ok": self.ok, **counts, **seam, "problems": self.problems}

    def _rows(self) -> list[tuple[str, str]]:
        fields = self.to_dict()
        error = fields["relative_error"] or 0
        checked = f"{self.values:,} values in {self.regions:,} regions; relative error {error:.1e}"
        seams = f"up to {fields.get('seam', 0):.2g} of the peak in these regions; the job allows {self._seam_bound:g}"
        return [
            ("Output", f"{self._output}: {'matches the reference' if self.ok else 'failed the check'}"),
            *([("Checked", checked)] if self.regions else []),
            *([("Seams", seams)] if "seam" in fields else []),
            *(("Problem", problem) for problem in self.problems),
        ]


def _box(array_pass: Pass, values: int) -> Shape:
    """A shape of about so many values, long on the axes that have a halo."""
    box = [1] * len(array_pass.shape)
    halos = [reach.halo for reach in array_pass.reaches]
    while math.prod(box) < values and (room := [a for a, n in enumerate(array_pass.shape) if box[a] < n]):
        axis = min(reversed(room), key=lambda a: box[a] / (halos[a] + 1))
        box[axis] = min(array_pass.shape[axis], 2 * box[axis])
    return tuple(box)


def _sampled(array_pass: Pass, block: Shape, count: int, rng: np.random.Generator) -> Iterator[Region]:
    """The first and last corners, then regions that on each axis lie at a face, across a seam, or anywhere."""
    box = _box(array_pass, _SAMPLE_VALUES)
    if math.prod(map(ceil_div, array_pass.shape, box)) <= count:
        yield from Region.whole(array_pass.shape).split(box)
        return
    for i in range(count):
        spans = []
        for n, size, step in zip(array_pass.shape, box, block):
            seam = step * int(rng.integers(1, max(2, ceil_div(n, step))))
            centre = (0, n)[i] if i < 2 else rng.choice([0, n, seam, int(rng.integers(n))], p=[0.1, 0.1, 0.45, 0.35])
            start = min(max(0, int(centre) - size // 2), n - size)
            spans.append((start, start + size))
        yield Region.of(spans)


def _cheaper(array_pass: Pass, sampled: list[Region]) -> Iterator[Region]:
    """The sampled regions, or all of the output where their halos overlap so much that it takes under half the work."""
    budget = sum(array_pass.needs(region).size for region in sampled) / 2
    whole = Region.whole(array_pass.shape)
    box = _box(array_pass, _PIECE_VALUES)
    if whole.size < budget and sum(array_pass.needs(piece).size for piece in whole.split(box)) < budget:
        return whole.split(box)
    return iter(sampled)


def _as_exact(stored: Array) -> Exact:
    values = stored.astype(np.result_type(stored, np.float64))
    return Exact(values, np.nan_to_num(np.abs(values), posinf=0))


class _Checker:
    def __init__(self, design: Design, index: int, published: Mapping[str, Published], io: IoResources) -> None:
        """Prepare to check the pass with this index. `published` has the output's arrays by key."""
        array_pass = design.passes[index]
        notes = design.notes
        origin = design.graph.origins[index][0]
        self._has_seams = bool(notes.seam) and isinstance(origin, FromJob)
        self._extra_readers = [open_reader(extra.view.array, io) for extra in array_pass.extras]
        self._pass = array_pass
        source = array_pass.source.array
        # A pass that reads another's sink is checked against that array as it was published.
        stored = None if isinstance(origin, FromJob) else published.get(design.passes[origin.index].sink.array.key)
        self._input = stored.reader(io) if stored else open_reader(source, io)
        self._published = published[array_pass.sink.array.key]
        self._output = self._published.reader(io)

    def _source(self, region: Region) -> Exact:
        source: View = self._pass.source
        source.read(self._input, region, values := np.empty(region.shape, source.array.dtype))
        return _as_exact(values)

    def _extra(self, position: int, region: Region) -> Exact:
        values = self._pass.extras[position].read(self._extra_readers[position], region)
        return _as_exact(np.broadcast_to(values, region.shape))

    def _samplers(self) -> list[ValueSampler]:
        samplers: list[Sampler] = [
            self._source,
            *(functools.partial(self._extra, position) for position in range(len(self._extra_readers))),
        ]
        return [ValueSampler(sampler, dtype, True) for sampler, dtype in zip(samplers, self._pass.input_dtypes)]

    def _expected(self, region: Region) -> Exact:
        array_pass = self._pass
        volume = array_pass.source.shape
        with np.errstate(all="ignore"):
            result = reference.evaluate(array_pass.program, self._samplers(), volume, array_pass.wanted(region))
            return Exact(*map(self._pass.sink.arrangement.values, result))

    def _pieces_near(self, region: Region) -> Iterator[Region]:
        """All that an FFT patch could have held with the region."""
        array_pass = self._pass
        halos = [reach.halo for reach in array_pass.reaches]
        reaches = iter(_PATCH_REACH.get(sum(map(bool, halos)), ()))
        around = region.grown([(next(reaches, 0) if halo else 0) for halo in halos])
        return around.intersection(Region.whole(array_pass.shape)).split(_box(array_pass, _PIECE_VALUES))

    def _contrast(self, region: Region) -> float:
        """How many times the largest input near a region exceeds the mean size of that in it."""
        if any(reach.scale > 1 for reach in self._pass.reaches):
            return math.inf
        ratios = []
        for sample in self._samplers():
            largest = max(_largest(sample(self._pass.wanted(piece)).size) for piece in self._pieces_near(region))
            usual = float(sample(self._pass.wanted(region)).size.mean())
            ratios.append(largest / usual if usual else math.inf)
        return max(ratios)

    def _wrong_beyond_fft_rounding(self, stored: Array, expected: Exact, region: Region) -> Array:
        """An FFT's rounding grows with the largest value in a patch, up to a thousandth of a result's own size.

        That value may lie outside the region. The reference of all that takes long, but the input alone shows
        when an error is far too large for this cause.
        """
        bound = _SAFETY * self._contrast(region) * _largest(expected.size)
        if (wrong := self._wrong(stored, expected, bound if bound > 0 else math.inf)).any():
            return wrong
        largest = max(_largest(self._expected(piece).size) for piece in self._pieces_near(region))
        return self._wrong(stored, expected, largest)

    def _wrong(self, stored: Array, expected: Exact, largest: float) -> Array:
        array_pass = self._pass
        dtype = array_pass.sink.array.dtype
        accuracy = 1e-12 if array_pass.program.arithmetic == np.float64 and not self._has_seams else 1e-5
        values = expected.values
        # The seams of an iteration are not bound by each result's own size.
        most = math.inf if self._has_seams else _FFT_ERROR * expected.size
        allowed = 3 * accuracy * expected.size + np.minimum(accuracy * largest / 5, most)
        with np.errstate(all="ignore"):
            if dtype.kind in "iu":
                return ~is_stored_right(stored, values, allowed, array_pass.program.nodata) & np.isfinite(allowed)
            floats = np.finfo(dtype)
            close = np.abs(stored - values) <= allowed + floats.eps * np.abs(values) + floats.tiny
            return ~np.where(np.abs(values) <= floats.max, close, ~np.isfinite(stored)) & np.isfinite(allowed)

    def _stored(self, region: Region) -> Array:
        stored_region = self._pass.sink.arrangement.stored(region)
        self._output(stored_region, stored := np.empty(stored_region.shape, self._pass.sink.array.dtype))
        return stored

    def _peak_near(self, region: Region) -> float:
        around = region.grown([reach.halo for reach in self._pass.reaches])
        return _largest(np.abs(self._stored(around.intersection(Region.whole(self._pass.shape))).astype(np.float64)))

    def _difference(self, stored: Array, values: Array) -> float:
        if stored.dtype.kind not in "iu":
            return _largest(np.abs(stored - values))
        limits = np.iinfo(stored.dtype)
        return _largest(np.abs(stored - np.clip(values, limits.min, limits.max)) - 0.5)

    def check(self, region: Region) -> _Finding:
        array_pass = self._pass
        stored_region = array_pass.sink.arrangement.stored(region)
        try:
            stored = self._stored(region)
            peak = self._peak_near(region) if self._has_seams else 0.0
        except DamageError as error:
            return _Finding(problem=str(error.with_remedy("Run the job again with overwrite.")))
        except RunError as error:
            return _Finding(problem=str(error))
        expected = self._expected(region)
        wrong = self._wrong(stored, expected, _largest(expected.size))
        # What is allowed for seams is far more than an FFT's rounding.
        if not self._has_seams and (stored[wrong] != array_pass.sink.array.fill).any():
            wrong = self._wrong_beyond_fft_rounding(stored, expected, region)
        finite = np.isfinite(expected.values) & np.isfinite(stored) & np.isfinite(expected.size)
        squares = (float(np.square(np.abs(array[finite])).sum()) for array in (stored - expected.values, expected.size))
        problem = None
        if wrong.any():
            index = np.unravel_index(np.argmax(wrong), wrong.shape)
            position = [int(a + i) for a, i in zip(stored_region.start, index)]
            problem = (
                f"{self._published.blame(tuple(position))}: {position} is "
                f"{stored[index]:.7g}, and should be {expected.values[index]:.7g}. Run the job again with overwrite."
            )
        difference = self._difference(stored, expected.values) if self._has_seams else 0.0
        return _Finding(next(squares), next(squares), problem, difference, peak)


def _largest(sizes: Array) -> float:
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def _unfinished(design: Design) -> list[str]:
    """A problem for each path that doesn't have this job's finished output."""
    problems = []
    store = design.product.store
    state = destination.inspect(store)
    for index, publication in enumerate(design.product.publications):
        if not design.destination.is_own(index):
            is_taken = os.path.lexists(publication.path) if design.product.is_exported else state.published
            unpublished = "unfinished" if state.claim else "not there"
            found = "not an output of haloconv" if is_taken else unpublished
            if provenance := design.destination.provenance(index):
                differences = design.destination.identity_of(index).compare_finished(provenance).differences
                found = f"the output of another job, which differs in {' and '.join(differences)}"
            elif is_taken and design.destination.damage(index):
                found = "damaged"
            problems.append(f"{publication.path if design.job.by_name else 'It'} is {found}. Run this job first.")
    return problems[:_MOST_PROBLEMS]


def verify_job(job: Job, samples: int | None, seed: int = 0) -> Verdict:
    """`samples` regions are checked, or with None all of the output."""
    # With overwrite, the design would be that of the next output, which may have another form than the stored one.
    design = design_job(job.with_output_keys(overwrite=False))
    rng = np.random.default_rng(seed)
    verdict = Verdict(design.output_name, design.notes.seam)
    with destination.looking_at(design.product.store, job.where("output")):
        verdict.problems = _unfinished(design)
        if verdict.problems:
            return verdict
        block = tuple(design.destination.provenance()["block"])
        published, verdict.problems = published_arrays(design.product)

    def regions(index: int) -> Iterator[Region]:
        array_pass = design.passes[index]
        stage = design.graph.stage_of[index]
        if samples is None:
            return Region.whole(array_pass.shape).split(_box(array_pass, _PIECE_VALUES))
        sampled = _sampled(
            array_pass,
            block if stage == 0 and len(block) == len(array_pass.shape) else array_pass.sink.unit,
            ceil_div(samples, len(design.graph.stages[stage]) * (1 + 3 * stage)),
            rng,
        )
        return _cheaper(array_pass, list(sampled))

    cores = machine_cores()
    io = IoResources(cores, 256 << 20)
    waiting = collections.deque[AsyncResult[_Finding]]()
    work = (
        (checker, region)
        for index, array_pass in enumerate(design.passes)
        if array_pass.sink.array.key in published
        for checker in [_Checker(design, index, published, io)]
        for region in regions(index)
    )
    # Unlike an executor, this pool lets a signal end the process without waiting for the regions under way.
    with ThreadPool(min(cores, 16)) as pool:
        for checker, region in itertools.takewhile(lambda _: len(verdict.problems) < _MOST_PROBLEMS, work):
            waiting.append(pool.apply_async(checker.check, (region,)))
            verdict.regions += 1
            verdict.values += region.size
            if len(waiting) > min(cores, 16):
                verdict.add(waiting.popleft().get())
        for future in waiting:
            verdict.add(future.get())
    # A sample may miss a lost chunk that a listing shows.
    for index, publication in enumerate(() if verdict.problems else design.product.publications):
        if damage := design.destination.damage(index):
            verdict.problems.append(
                f"{redacted(publication.path)} is damaged: {damage}. Run the job again with overwrite."
            )
    if any("is wrong" in problem for problem in verdict.problems):
        verdict.problems += [
            f"{where}: this check gave the function a wider halo. If its own is too small, raise that first."
            for where, _ in design.notes.functions
        ]
    return verdict
