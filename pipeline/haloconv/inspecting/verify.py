"""Checks a job's finished outputs against the float64 reference.

The hidden arrays of a job are gone by then, so each output is computed as one program from the job's inputs. Only a
level of a pyramid is computed from the published level before it.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.pool import AsyncResult, ThreadPool

import numpy as np

from haloconv.array_io.array import IoResources
from haloconv.array_io.readers import open_reader
from haloconv.base.urls import redacted
from haloconv.cluster.resources import machine_cores
from haloconv.design.design import Design
from haloconv.design.graph import FromPass
from haloconv.inspecting.checker import REMEDY, ArrayChecker, Checker, Expectation, TableChecker
from haloconv.inspecting.kept_values import KeptValues
from haloconv.inspecting.published import Published, local_files, published_arrays
from haloconv.inspecting.published_table import PublishedTable
from haloconv.inspecting.verdict import Finding, Verdict
from haloconv.job.model import Job
from haloconv.publishing import destination
from haloconv.tuning.jobs import published_designs
from haloconv_workers.core.errors import cause_of
from haloconv_workers.core.region import Region, ceil_div

_MOST_PROBLEMS = 20
_MOST_THREADS = 16
_DECODED_BYTES = 256 << 20


def _unfinished(design: Design, indices: Sequence[int]) -> list[str]:
    """A problem for each of these publications whose path doesn't have this job's finished output."""
    problems = []
    store = design.product.store
    state = destination.inspect(store)
    for index in indices:
        publication = design.product.publications[index]
        if not design.destination.is_own(index):
            is_taken = publication.file.exists() if design.product.is_exported else state.published
            unpublished = "unfinished" if state.claim else "not there"
            found = "not an output of haloconv" if is_taken else unpublished
            if provenance := design.destination.provenance(index):
                differences = design.destination.identity_of(index).compare_finished(provenance).differences
                found = f"the output of another job, which differs in {' and '.join(differences)}"
            elif is_taken and design.destination.damage(index):
                found = "damaged"
            is_alone = not design.job.by_name and len(design.job.outputs) == 1
            problems.append(f"{'It' if is_alone else redacted(publication.path)} is {found}. Run this job first.")
    return problems


def _pyramid_levels(design: Design) -> dict[int, int]:
    """For each pass that stores a part of an output, its level in the output's pyramid."""
    levels: dict[int, int] = {}
    for index, role in enumerate(design.roles):
        origin = design.graph.origins[index][0]
        if role.publication is not None:
            levels[index] = levels[origin.index] + 1 if not role.uncut and isinstance(origin, FromPass) else 0
    return levels


class _Checkers:
    """Makes the checker of each pass."""

    def __init__(
        self, design: Design, published: Mapping[str, Published], paths: Mapping[str, str], verdict: Verdict
    ) -> None:
        """`published` has the outputs' arrays by key, and `paths` their `local_files`.

        A table that can't be read becomes a problem of the `verdict`.
        """
        self._design = design
        self._published = published
        self._paths = paths
        self._verdict = verdict
        self._io = IoResources(machine_cores(), _DECODED_BYTES)
        self._kept = KeptValues()

    def _expectation(self, index: int) -> Expectation | None:
        design = self._design
        role = design.roles[index]
        if role.uncut:
            readers = [open_reader(view.array, self._io) for view in role.uncut.inputs]
            return Expectation(role.uncut, readers, self._kept.keepers(role.uncut, role.image), bool(design.notes.seam))
        origin = design.graph.origins[index][0]
        assert isinstance(origin, FromPass)
        finer = self._published.get(design.passes[origin.index].sink.array.key)
        return Expectation(design.passes[index], [finer.reader(self._io)], {}, has_seams=False) if finer else None

    def of_pass(self, index: int) -> Checker | None:
        """The checker of a pass that stores a part of an output. None if that part can't be read."""
        design = self._design
        array_pass, role = design.passes[index], design.roles[index]
        assert role.publication is not None
        publication = design.product.publications[role.publication]
        if not (expectation := self._expectation(index)):
            return None
        if not publication.table:
            published = self._published.get(array_pass.sink.array.key)
            return ArrayChecker(array_pass, expectation, published, published.reader(self._io)) if published else None
        fitted = design.images[role.image]
        steps = fitted.steps.only(*publication.spec.results)
        grid = fitted.result_grid(steps)
        try:
            table = PublishedTable(publication, self._paths[publication.path], grid, len(array_pass.program.names))
        except (OSError, ValueError) as error:
            self._verdict.problems.append(f"{publication.path} is damaged: {cause_of(error)} {REMEDY}")
            return None
        return TableChecker(array_pass, expectation, table)


def _work(
    design: Design, indices: Sequence[int], checkers: _Checkers, samples: int | None, seed: int
) -> Iterator[tuple[Checker, Region]]:
    """Each region to check in these publications.

    The passes of one level share the samples, and each coarser level gets fewer.
    """
    rng = np.random.default_rng(seed)
    levels = _pyramid_levels(design)
    passes_of_level = collections.Counter(levels.values())
    chosen = set(indices)
    for index, level in levels.items():
        if design.roles[index].publication not in chosen or not (checker := checkers.of_pass(index)):
            continue
        regions = checker.regions.pieces(checker.regions.whole)
        if samples is not None:
            unit = design.passes[index].sink.unit
            block = tuple(design.destination.provenance(design.roles[index].publication or 0)["block"])
            count = ceil_div(samples, passes_of_level[level] * (1 + 3 * level))
            marked = checker.marked_voxels(count // 2, rng)
            regions = checker.regions.sampled(count, unit if level or len(block) != len(unit) else block, marked, rng)
        yield from ((checker, region) for region in regions)


def _check_regions(work: Iterator[tuple[Checker, Region]], verdict: Verdict) -> None:
    """Check regions on all cores, until the verdict has many problems."""
    threads = min(machine_cores(), _MOST_THREADS)
    waiting = collections.deque[AsyncResult[Finding]]()
    # Unlike an executor, this pool lets a signal end the process without waiting for the regions under way.
    with ThreadPool(threads) as pool:
        for checker, region in itertools.takewhile(lambda _: len(verdict.problems) < _MOST_PROBLEMS, work):
            waiting.append(pool.apply_async(checker.check, (region,)))
            verdict.regions += 1
            verdict.values += region.size
            if len(waiting) > threads:
                verdict.add(waiting.popleft().get())
        for future in waiting:
            verdict.add(future.get())


def verify_job(job: Job, samples: int | None, seed: int = 0) -> Verdict:
    """Check `samples` regions of a job's outputs, or with None all of them."""
    # With overwrite, the design would be that of the next output, which may have another form than the stored one.
    designs = list(published_designs(job.with_output_keys(overwrite=False)))
    design, _ = designs[0]
    verdict = Verdict(design.output_name, design.notes.seam)
    with contextlib.ExitStack() as files:
        with destination.looking_at(design.product.store, job.where("output")):
            verdict.problems = [problem for own in designs for problem in _unfinished(*own)][:_MOST_PROBLEMS]
            if verdict.problems:
                return verdict
            paths = files.enter_context(local_files(design.product))
            published, verdict.problems = published_arrays(design.product, paths)
        work = (
            _work(own, indices, _Checkers(own, published, paths, verdict), samples, seed) for own, indices in designs
        )
        _check_regions(itertools.chain.from_iterable(work), verdict)
    # A sample may miss a lost chunk that a listing shows.
    for index, publication in enumerate(() if verdict.problems else design.product.publications):
        if damage := design.destination.damage(index):
            verdict.problems.append(f"{redacted(publication.path)} is damaged: {damage}. {REMEDY}")
    if any("is wrong" in problem for problem in verdict.problems):
        verdict.problems += [
            f"{where}: this check gave the function a wider halo. If its own is too small, raise that first."
            for where, _ in design.notes.functions
        ]
    return verdict
