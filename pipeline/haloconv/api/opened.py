"""A job's result as a lazy array."""

from __future__ import annotations

import functools
import math
import operator
import uuid
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from haloconv.api.job_result import JobResult
from haloconv.array_io.files.sharing import sharing
from haloconv.axes.axis import bank_axis_name
from haloconv.base.amounts import format_shape
from haloconv.design.hidden_arrays import chunks_by_size
from haloconv.design.unstored import unstored_result
from haloconv.inputs.opening import open_sources
from haloconv.job.model import Job, JobLike
from haloconv.steps.deconvolution.auto import Choices
from haloconv.tuning.choosing import log_choices
from haloconv.tuning.jobs import unstored_choices
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape

_KEPT_COPIES = 4
"""The number of unpickled results that a process keeps, so that Dask's tasks share each one's statistics."""


def _for_each_axis(key: Any, ndim: int) -> list[Any]:
    """The entries of a NumPy index, with a slice for each axis that it leaves out. `None` and `...` stay in place."""
    entries = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, entry in enumerate(entries) if entry is Ellipsis]
    left_out = ndim - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if left_out < 0 or len(ellipses) > 1:
        raise IndexError(f"Too many indices for an array with {ndim} axes.")
    after = ellipses[0] + 1 if ellipses else len(entries)
    return [*entries[:after], *[slice(None)] * left_out, *entries[after:]]


def _picked(entry: Any, length: int) -> tuple[Array, Any]:
    """The sorted indices that an entry reads along an axis, and the entry that picks the same from just those."""
    if isinstance(entry, slice):
        chosen = range(length)[entry]
        direction = 1 if chosen.step > 0 else -1
        return np.arange(chosen.start, chosen.stop, chosen.step)[::direction], slice(None, None, direction)
    asked = np.asarray(entry)
    if asked.dtype.kind == "b" and asked.shape == (length,):
        asked = np.flatnonzero(asked)
    if asked.dtype.kind not in "iu" and asked.size:
        raise IndexError("An index is an integer, a slice, an array of integers, or a mask for one axis.")
    if ((asked < -length) | (asked >= length)).any():
        raise IndexError(f"An index lies outside an axis of length {length}.")
    indices, positions = np.unique(asked.astype(np.intp) % length, return_inverse=True)
    return indices, positions.reshape(asked.shape) if asked.ndim else operator.index(positions.item())


class LazyResult:
    """A job's result. Indexing it as a NumPy array computes just that part, and gives a NumPy array.

    Attributes
    ----------
    shape, dtype, ndim, size, nbytes
        As for a NumPy array.
    chunks : tuple of int
        The shape of the parts that are quick to compute. Dask's own chunks are multiples of it.
    axes : tuple
        The name of each axis, or None.
    voxel_size : tuple
        The voxel size along each axis with its unit, or None.
    names : tuple of str
        The names of several results, which lie along the first axis.
    nodata : int or None
        The value that stands for a hole in an integer result.
    """

    def __init__(self, job: Job, of: str | None, token: str, iterations: Choices | None = None) -> None:
        """A copy in another process is given the `iterations` that the first has chosen."""
        with sharing():
            opened = open_sources(job.input, job.extra_inputs, job.where, job.by_name)
            if len(opened.main.images) > 1:
                cause = f"it has {len(opened.main.images):,} images, and an array is made from one."
                raise JobError(cause, "Give the path, variable or series of one.", job.where("input"))
            if iterations is None:
                iterations = unstored_choices(job, opened, of).choices
                log_choices(iterations)
            _, result = unstored_result(job, opened, of, iterations)
        self._arguments = job, of, token, iterations
        self._token = token
        if result.steps.result.table:
            remedy = "Name an earlier result with of, or run the job to get the table."
            raise JobError("the result is a table, and not an array.", remedy, "of" if of else job.where("steps"))
        program = result.computation.program
        axes = result.steps.grid.axes
        window = result.computation.shape
        self._result = JobResult(result.computation, result.steps.stored, axes, job.run.device)
        several = [None] if program.names else []
        names = [axis.name for axis in axes]
        self.shape: Shape = program.result_shape(window)
        self.dtype = program.output
        self.chunks: Shape = program.result_shape(chunks_by_size(window, window, axes))
        self.names = program.names
        self.axes = (*(bank_axis_name(names) for _ in several), *names)
        self.voxel_size = (*several, *(axis.spacing and str(axis.spacing) for axis in axes))
        self.nodata = program.nodata

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        lengths = iter(self.shape)
        indices = []
        within = []
        for entry in _for_each_axis(key, self.ndim):
            if entry is not None and entry is not Ellipsis:
                along, entry = _picked(entry, next(lengths))
                indices.append(along)
            within.append(entry)
        if not all(map(len, indices)):
            values = np.empty(list(map(len, indices)), self.dtype)
        elif self.names:
            values = self._result.take(indices[1:], tuple(indices[0].tolist()))
        else:
            values = self._result.take(indices)
        return values[tuple(within)]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A lazy result has no values to share, so it must be computed.")
        return np.asarray(self[...], dtype)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, self._arguments

    def __repr__(self) -> str:
        return f"<haloconv result, {format_shape(self.shape)} {self.dtype}, computed where it is indexed>"


_copies: Cache[LazyResult] = Cache(_KEPT_COPIES)


def _unpickled(job: Job, of: str | None, token: str, iterations: Choices) -> LazyResult:
    return _copies.get(token, functools.partial(LazyResult, job, of, token, iterations))


def open(job: JobLike, *, of: str | None = None) -> LazyResult:
    """Open a job's result as a lazy array, which computes only the part that is indexed. Nothing is written.

    Parameters
    ----------
    job : str, path, dict or Job
        A job file in YAML, JSON or TOML, or the same keys as a dict. It needs no `output`.
    of : str, optional
        The name of the result. By default it is the last step's. If an output stores the result, the array has that
        output's dtype, nodata value and mask.

    Returns
    -------
    LazyResult
        It has `shape`, `dtype`, `axes` and `voxel_size`, and is indexed as a NumPy array is. napari and
        `dask.array.from_array` take it as it is. A statistic of the whole volume is computed once, and kept.

    Raises
    ------
    JobError
        If the job is wrong, or if the result is a table.

    Examples
    --------
    >>> _ = zarr.create_array("huge.zarr", shape=(5000, 5000, 5000), chunks=(64, 64, 64), dtype="uint16")
    >>> result = hc.open({"input": "huge.zarr", "steps": [{"bin": {"factor": 2}}, {"gaussian": {"sigma": 2}}]})
    >>> result.shape, result[1200, :40, :50].shape
    ((2500, 2500, 2500), (40, 50))
    """
    return LazyResult(Job.load(job), of, uuid.uuid4().hex)
