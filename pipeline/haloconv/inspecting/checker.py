"""Compares regions of one published array or table with the float64 reference."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.array_io.array import Reader
from haloconv.design.passes import Computation, Pass
from haloconv.inputs.selection.extra import ExtraInput
from haloconv.inspecting.published import Published
from haloconv.inspecting.published_table import PublishedTable
from haloconv.inspecting.regions import Regions
from haloconv.inspecting.verdict import Finding
from haloconv.outputs.nodata import is_stored_right
from haloconv.steps import reference
from haloconv.steps.reference import Exact, Keeper, ValueSampler
from haloconv_workers.core.errors import DamageError, RunError
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import Value

REMEDY = "Run the job again with overwrite."
_SAFETY = 10
"""The margin on an estimate of the largest result near a region."""
_FFT_ERROR = 1e-3
"""The share of a result's size that an FFT's rounding stays under, whatever lies near it."""
_PATCH_REACH = {1: (1 << 20,), 2: (1024, 2048), 3: (256, 256, 1024)}
"""How far an FFT patch may carry one value's rounding error along each filtered axis, by their number."""


def _largest(sizes: Array) -> float:
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def _read_exactly(stored: ExtraInput, reader: Reader, region: Region) -> Exact:
    values = np.broadcast_to(stored.read(reader, region), region.shape)
    values = values.astype(np.result_type(values, np.float64))
    return Exact(values, np.nan_to_num(np.abs(values), posinf=0))


class Expectation(NamedTuple):
    """What the reference needs to give the values of one pass."""

    computation: Computation
    """The values as one program, on inputs that still exist once the job has finished."""
    readers: Sequence[Reader]
    """A reader for each of the computation's inputs."""
    keepers: Mapping[Value, Keeper]
    has_seams: bool
    """True if the job lets blocks change the result."""


class Checker(ABC):
    """Checks regions of one pass's result. Threads may share it."""

    def __init__(self, array_pass: Pass, expectation: Expectation) -> None:
        self._pass = array_pass
        self._computation, readers, self._keepers, self._has_seams = expectation
        self.regions = Regions(array_pass, self._computation)
        source = self._computation.source
        inputs = ExtraInput(source, tuple(range(len(source.shape))), strict=False), *self._computation.extras
        self._samplers = [
            ValueSampler(functools.partial(_read_exactly, stored, reader), stored.view.array.dtype, True)
            for stored, reader in zip(inputs, readers)
        ]

    @abstractmethod
    def _stored(self, region: Region) -> Array:
        """The published values of a region."""

    @abstractmethod
    def _like_stored(self, expected: Exact, stored: Array) -> Exact:
        """The reference's values for a region, in the form of the published ones."""

    @abstractmethod
    def _problem(self, region: Region, index: Shape, stored: float, expected: float) -> str:
        """The words for a wrong value. `index` is its index in the region's published values."""

    def marked_voxels(self, count: int, rng: np.random.Generator) -> list[Shape]:
        """Up to this many voxels that are worth a sample of their own."""
        return []

    def _expected(self, region: Region) -> Exact:
        computation = self._computation
        wanted = computation.wanted(region)
        with np.errstate(all="ignore"):
            return reference.evaluate(
                computation.program, self._samplers, computation.source.shape, wanted, self._keepers
            )

    def _pieces_near(self, region: Region) -> Iterator[Region]:
        """All that an FFT patch could have held with the region."""
        filters = self._computation.program.filters(len(region.shape))
        reaches = iter(_PATCH_REACH.get(sum(filters), ()))
        return self.regions.pieces(region.grown([next(reaches, 0) if is_filtered else 0 for is_filtered in filters]))

    def _contrast(self, region: Region) -> float:
        """How many times the largest input near a region exceeds the mean size of that in it."""
        computation = self._computation
        volume = computation.source.shape
        if any(grid != GridMap.identity(volume) for grid in computation.program.grids(volume).values()):
            return math.inf
        ratios = []
        for sample in self._samplers:
            largest = max(_largest(sample(computation.wanted(piece)).size) for piece in self._pieces_near(region))
            usual = float(sample(computation.wanted(region)).size.mean())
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

    def _peak_near(self, region: Region) -> float:
        around = region.grown(self.regions.halo).intersection(self.regions.whole)
        return _largest(np.abs(self._stored(around).astype(np.float64)))

    def _difference(self, stored: Array, values: Array) -> float:
        if stored.dtype.kind not in "iu":
            return _largest(np.abs(stored - values))
        limits = np.iinfo(stored.dtype)
        return _largest(np.abs(stored - np.clip(values, limits.min, limits.max)) - 0.5)

    def check(self, region: Region) -> Finding:
        try:
            stored = self._stored(region)
            peak = self._peak_near(region) if self._has_seams else 0.0
        except DamageError as error:
            return Finding(problem=str(error.with_remedy(REMEDY)))
        except RunError as error:
            return Finding(problem=str(error))
        expected = self._like_stored(self._expected(region), stored)
        wrong = self._wrong(stored, expected, _largest(expected.size))
        # What is allowed for seams is far more than an FFT's rounding.
        if not self._has_seams and (stored[wrong] != self._pass.sink.array.fill).any():
            wrong = self._wrong_beyond_fft_rounding(stored, expected, region)
        finite = np.isfinite(expected.values) & np.isfinite(stored) & np.isfinite(expected.size)
        with np.errstate(invalid="ignore"):
            errors = stored - expected.values
        # With seams, the sizes include what is allowed for those, and would make the error look far too small.
        sizes = expected.values if self._has_seams else expected.size
        squares = (float(np.square(np.abs(array[finite])).sum()) for array in (errors, sizes))
        problem = None
        if wrong.any():
            index = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
            problem = f"{self._problem(region, index, stored[index], expected.values[index])} {REMEDY}"
        difference = self._difference(stored, expected.values) if self._has_seams else 0.0
        return Finding(next(squares), next(squares), problem, difference, peak)


class ArrayChecker(Checker):
    """Checks an array of a Zarr store or of a file."""

    def __init__(self, array_pass: Pass, expectation: Expectation, published: Published, reader: Reader) -> None:
        super().__init__(array_pass, expectation)
        self._published = published
        self._reader = reader

    def _stored(self, region: Region) -> Array:
        stored_region = self._pass.sink.arrangement.stored(region)
        self._reader(stored_region, stored := np.empty(stored_region.shape, self._pass.sink.array.dtype))
        return stored

    def _like_stored(self, expected: Exact, stored: Array) -> Exact:
        return Exact(*map(self._pass.sink.arrangement.values, expected))

    def _problem(self, region: Region, index: Shape, stored: float, expected: float) -> str:
        position = [start + at for start, at in zip(self._pass.sink.arrangement.stored(region).start, index)]
        return f"{self._published.blame(tuple(position))}: {position} is {stored:.7g}, and should be {expected:.7g}."


class TableChecker(Checker):
    """Checks which rows a table has, and their measured values."""

    def __init__(self, array_pass: Pass, expectation: Expectation, table: PublishedTable) -> None:
        super().__init__(array_pass, expectation)
        self._table = table

    def marked_voxels(self, count: int, rng: np.random.Generator) -> list[Shape]:
        return self._table.some_rows(count, rng)

    def _stored(self, region: Region) -> Array:
        return self._table.read(region)

    def _like_stored(self, expected: Exact, stored: Array) -> Exact:
        """The first array says where the rows are. The others count only at the table's rows."""
        counts = np.broadcast_to(~np.isnan(stored[0]), stored.shape).copy()
        counts[0] = True
        return Exact(np.where(counts, expected.values, np.nan), np.where(counts, expected.size, 0))

    def _problem(self, region: Region, index: Shape, stored: float, expected: float) -> str:
        column, *within = index
        indices = self._table.indices_of([start + at for start, at in zip(region.start, within)])
        fault = f"its {self._pass.program.names[column]} at {indices} is {stored:.7g}, and should be {expected:.7g}"
        if column == 0 and math.isnan(stored + expected):
            fault = f"it {'lacks a' if math.isnan(stored) else 'should have no'} row at {indices}"
        return f"{self._table.path} is wrong: {fault}."
