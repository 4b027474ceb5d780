"""Lazy filtering. A Dask array's halos come from `map_overlap`, and a Zarr array's blocks read their own."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import delayed
from dask.tokenize import tokenize

from haloconv.api.zarr_chunks import ZarrChunks
from haloconv.base.amounts import format_shape
from haloconv_workers import executor
from haloconv_workers.core.device import DeviceRequest
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import Program
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.richardson_lucy import RichardsonLucy

_MOST_WORK = 3
_LARGE_TASK = 1 << 24
"""A task with more values than this, and more than `_MOST_WORK` times its chunk's, is warned of."""


def _thickened(chunks: Sequence[int], least: int) -> Shape:
    """Join neighbouring chunks until none is thinner than `least`, or one is left."""
    joined = [0]
    for size in chunks:
        if joined[-1] >= least:
            joined.append(0)
        joined[-1] += size
    return tuple(joined) if joined[-1] >= least or len(joined) == 1 else (*joined[:-2], joined[-2] + joined[-1])


def compute_block(
    program: Program,
    device: DeviceRequest,
    volume: Shape,
    inputs: Sequence[Array],
    held: Region | Sequence[Region],
    wanted: Region,
    is_on_gpu: bool,
) -> Array:
    """One block of a lazy result. With `is_on_gpu` it is a CuPy array, on the GPU that holds its inputs."""
    shape = program.result_shape(wanted.shape)
    if not is_on_gpu:
        out = np.empty(shape, program.output)
        executor.run_block(program, get_runtime(device), volume, list(map(np.asarray, inputs)), held, wanted, out)
        return out
    holders = (own.device for own in inputs if hasattr(own, "__cuda_array_interface__"))
    with next(holders, contextlib.nullcontext()):
        runtime = get_runtime("cuda")
        out = runtime.empty(shape, program.output)
        executor.launch(program, runtime, volume, list(map(runtime.xp.asarray, inputs)), held, wanted, out)
    return out


@dataclass(frozen=True)
class _Blocks:
    """What every task of one lazy filter shares. It is one object in the graph."""

    program: Program
    device: DeviceRequest
    edges: tuple[Shape, ...]
    depth: Shape

    @property
    def volume(self) -> Shape:
        return tuple(edges[-1] for edges in self.edges)

    def regions(self, block_id: Shape) -> tuple[Region, Region]:
        """A block, and the same with its halo."""
        volume = self.volume
        index = block_id[-len(volume) :]
        wanted = Region.of([(edges[i], edges[i + 1]) for edges, i in zip(self.edges, index)])
        grown = zip(wanted.grown(self.depth).spans, volume, self.program.wraps(len(volume)))
        held = Region.of(
            [(start, stop) if wraps else (max(0, start), min(length, stop)) for (start, stop), length, wraps in grown]
        )
        return wanted, held

    def compute(self, inputs: Sequence[Array], wanted: Region, held: Region) -> Array:
        is_on_gpu = hasattr(inputs[0], "__cuda_array_interface__")
        return compute_block(self.program, self.device, self.volume, inputs, held, wanted, is_on_gpu)


def _filter_block(*inputs: Array, blocks: _Blocks, block_id: Shape) -> Array:
    return blocks.compute(inputs, *blocks.regions(block_id))


def _read_and_filter_block(*, source: ZarrChunks, blocks: _Blocks, block_id: Shape) -> Array:
    wanted, held = blocks.regions(block_id)
    return blocks.compute([source.read(held)], wanted, held)


def _in_chunks(extra: Any, chunks: tuple[Shape, ...]) -> Any:
    """Broadcast, in the input's chunks."""
    own = tuple((1,) if length == 1 else sizes for length, sizes in zip(extra.shape, chunks))
    return da.broadcast_to(da.asarray(extra).rechunk(own), tuple(map(sum, chunks)), chunks)


def _warn_of_wide_halo(program: Program, chunks: tuple[Shape, ...], depth: Shape) -> None:
    task = tuple(min(sum(sizes), max(sizes) + 2 * reach) for sizes, reach in zip(chunks, depth))
    is_mostly_halo = math.prod(task) > _MOST_WORK * math.prod(map(max, chunks))
    steps = [member for step, _ in program.nodes for member in getattr(step, "steps", [step])]
    has_exact_halo = any(isinstance(step, RichardsonLucy) and not step.deconvolution.seam for step in steps)
    if math.prod(task) > _LARGE_TASK and is_mostly_halo and has_exact_halo:
        warnings.warn(
            f"richardson_lucy's halo of {format_shape(depth)} makes tasks of {format_shape(task)} values. Use "
            "deconvolve, whose halo is far smaller.",
            stacklevel=5,
        )


def check_filterable(x: Any, device: DeviceRequest) -> None:
    """Refuse a Dask array whose blocks can't be filtered on this device."""
    if any(map(math.isnan, x.shape)):
        raise JobError("The Dask array's chunk sizes are unknown.", "Call compute_chunk_sizes() first.")
    if isinstance(x._meta, np.ma.MaskedArray):
        raise JobError("The array is masked, and its mask would be lost.", "Fill it with NaN first.")
    if device == "cpu" and hasattr(x._meta, "__cuda_array_interface__"):
        raise JobError(
            "CuPy blocks never leave their GPU.", "Convert them to NumPy to filter on the CPU.", where="device"
        )


def filtered(x: Any, extras: Sequence[Any], program: Program, device: DeviceRequest, stored: Any = None) -> Any:
    """The lazy result of a program that keeps the grid, in the chunks of `x`. The extra inputs broadcast to `x`.

    `stored` is the Zarr array that `x` reads, if there is one.
    """
    if not x.size:
        return da.empty(program.result_shape(x.shape), dtype=program.output)
    halo = tuple(reach.halo for reach in program.reaches(x.shape))
    chunks = tuple(_thickened(sizes, max(1, reach)) for sizes, reach in zip(x.chunks, halo))
    depth = tuple(reach if len(sizes) > 1 else 0 for sizes, reach in zip(chunks, halo))
    _warn_of_wide_halo(program, chunks, depth)
    blocks = _Blocks(program, device, tuple((0, *itertools.accumulate(sizes)) for sizes in chunks), depth)
    token = tokenize(x, extras, blocks, stored is None)
    bank = [(len(program.names),)] if program.names else []
    options: dict[str, Any] = {
        "chunks": (*bank, *chunks),
        "meta": x._meta.astype(program.output).reshape((0,) * (x.ndim + len(bank))),
        "name": f"haloconv-filter-{token}",
        "blocks": delayed(blocks, name=f"haloconv-program-{token}", traverse=False),
    }
    if stored is not None and not extras and isinstance(x._meta, np.ndarray) and any(depth):
        source = delayed(ZarrChunks)(stored, x.dtype, dask_key_name=f"haloconv-chunks-{token}")
        return da.map_blocks(_read_and_filter_block, source=source, **options).rechunk((*bank, *x.chunks))
    result = da.map_overlap(
        _filter_block,
        x.rechunk(chunks),
        *(_in_chunks(extra, chunks) for extra in extras),
        depth=depth,
        boundary=tuple("periodic" if wraps else "none" for wraps in program.wraps(x.ndim)),
        trim=False,
        allow_rechunk=False,
        align_arrays=False,
        new_axis=[0] if bank else None,
        **options,
    )
    return result.rechunk((*bank, *x.chunks))
