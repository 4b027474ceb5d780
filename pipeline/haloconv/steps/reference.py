"""A program's result in float64, by plain means that share no code with the executor or the engines.

Every value comes with a size: the result with absolute values throughout, against which rounding is judged.
This module has the counterparts of the steps that several kinds share.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import INPUT, Program, Value, result_dtypes
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.broadcast import Broadcast
from haloconv_workers.steps.combination import Combination
from haloconv_workers.steps.crop import Crop
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.unpack import Unpack

_DIRECT_TAPS = 64
"""Weights with more non-zero values than this are applied by FFT."""
NUDGE = 1e-5
"""The rounding of a value, as a share of its size."""
_LEAST_WEIGHT_SIZE = float(np.finfo(np.float32).tiny) / NUDGE
_REMEMBERED_REGIONS = 32
_REMEMBERED_BYTES = 512 << 20
_GATHERED_VALUES = 1 << 18
_FFT_RANGE = 1e8
"""An FFT in float64 is accurate enough for values down to the largest over this."""
FFT_ALLOWANCE = 100 / 3
"""An FFT's rounding stays under a thousandth of a result's size, which is this many times the usual allowance."""
_DOUBLE_GAIN = 1e7
"""The usual allowance is this many times smaller in float64, but the bound on an FFT's rounding is the same."""


class Exact(NamedTuple):
    """Values in float64, each with the size against which its rounding is judged."""

    values: Array
    size: Array


Sampler = Callable[[Region], Exact]
"""A function that gives the values of any region within the volume."""
Keeper = Callable[[Sampler, Region], Exact]
"""A function that gives a region of a sampler's values, and keeps them for later evaluations."""


def _index(i: int, n: int, mode: str) -> int:
    if mode == "wrap":
        return i % n
    if mode in ("nearest", "constant") or n == 1:
        return min(max(i, 0), n - 1)
    period = 2 * n - 2 if mode == "mirror" else 2 * n
    i %= period
    if i < n:
        return i
    return period - i if mode == "mirror" else period - 1 - i


def padded(field: Sampler, region: Region, volume: Shape, boundary: Boundary) -> Exact:
    """The values of a region that may reach beyond the faces, where the boundary gives them."""
    modes, cval = boundary
    axes = list(zip(region.spans, volume, modes))
    indices = [np.array([_index(i, n, mode) for i in range(a, b)]) for (a, b), n, mode in axes]
    runs = [np.split(used, np.flatnonzero(np.diff(used) > 1) + 1) for used in map(np.unique, indices)]
    result = None
    for box in itertools.product(*runs):
        part = field(Region.of([(int(run[0]), int(run[-1]) + 1) for run in box]))
        result = result or Exact(np.empty(region.shape, part.values.dtype), np.empty(region.shape))
        targets = [np.flatnonzero((index >= run[0]) & (index <= run[-1])) for index, run in zip(indices, box)]
        sources = np.ix_(*(index[target] - run[0] for index, target, run in zip(indices, targets, box)))
        for whole, piece in zip(result, part):
            whole[np.ix_(*targets)] = piece[sources]
    assert result is not None
    for axis, ((a, b), n, mode) in enumerate(axes):
        if mode != "constant":
            continue
        outside = (*(slice(None),) * axis, [i - a for i in range(a, b) if not 0 <= i < n])
        result.values[outside] = cval
        result.size[outside] = abs(cval) if np.isfinite(cval) else 0
    return result


def _typical(sizes: Array) -> float:
    """The median of the sizes that aren't zero."""
    return float(np.quantile(sizes[sizes > 0], 0.5, method="lower")) if sizes.any() else 0.0


def _by_fft(x: Array, weights: Array, keeps_faint: bool) -> Array:
    """`correlated_within` by FFT. Values far above the typical one are filtered apart, within their reach."""
    import scipy.fft

    def transformed(values: Array, factors: Array) -> Array:
        axes = [axis for axis, k in enumerate(weights.shape) if k > 1]
        is_real = not (np.iscomplexobj(values) or np.iscomplexobj(factors))
        forward, back = (scipy.fft.rfftn, scipy.fft.irfftn) if is_real else (scipy.fft.fftn, scipy.fft.ifftn)
        # What wraps round spoils only the results for which the weights reach beyond the values.
        lengths = [scipy.fft.next_fast_len(values.shape[axis], is_real) for axis in axes]
        spectrum = forward(values, lengths, axes)
        spectrum *= forward(np.flip(factors), lengths, axes)
        within = tuple(slice(k - 1, n) for n, k in zip(values.shape, weights.shape))
        result: Array = back(spectrum, lengths, axes, overwrite_x=True)[within]
        return result

    sizes = np.abs(x)
    top = float(sizes.max()) or 1.0
    is_huge = sizes > top / _FFT_RANGE
    is_even = is_huge.all() if keeps_faint else 2 * np.count_nonzero(is_huge) >= np.count_nonzero(sizes)
    if is_even or not is_huge.any():
        return transformed(x / top, weights) * top
    huge = np.where(is_huge, x / top, 0)
    reached = transformed(is_huge * 1.0, (weights != 0) * 1.0) > 0.5
    total = np.where(reached, transformed(huge, weights), 0)
    is_faint = transformed(np.abs(huge), np.abs(weights)) < np.abs(weights).max() / _FFT_RANGE**1.25
    windows = np.lib.stride_tricks.sliding_window_view(huge, weights.shape)
    faint = np.argwhere(reached & is_faint)
    count = max(1, _GATHERED_VALUES // weights.size)
    for start in range(0, len(faint), count):
        index = tuple(faint[start : start + count].T)
        total[index] = np.einsum("ij,j", windows[index].reshape(-1, weights.size), weights.ravel())
    return total * top + _by_fft(np.where(is_huge, 0, x), weights, keeps_faint)


def correlated_within(x: Array, weights: Array, keeps_faint: bool = False) -> Array:
    """The correlation of finite values, wherever the weights lie wholly within them.

    With `keeps_faint`, even the results far below a typical value's are accurate, and zeros are exact.
    """
    shape = [n - k + 1 for n, k in zip(x.shape, weights.shape)]
    if np.count_nonzero(weights) > _DIRECT_TAPS and max(weights.shape) < weights.size:
        return _by_fft(x, weights, keeps_faint)
    total = np.zeros(shape, np.result_type(x, weights))
    for index in np.argwhere(weights):
        total += weights[tuple(index)] * x[tuple(slice(k, k + n) for k, n in zip(index, shape))]
    return total


def correlated(x: Exact, passes: Sequence[Array], by_fft: bool = True) -> Exact:
    """The correlation with each of the passes in turn.

    With `by_fft`, the engine may have used an FFT. The size is then at least that of a typical value's result.
    """
    holes = ~np.isfinite(x.values)
    values = np.where(holes, 0, x.values)
    size = np.where(holes | np.isinf(x.size), 0, x.size)
    least = _typical(size) if by_fft else 0.0
    for weights in passes:
        least *= np.abs(weights).sum()
        values = correlated_within(values, weights, not by_fft)
        # The engines raise a weight that would underflow to the least normal number.
        weight_sizes = np.where(weights != 0, np.maximum(np.abs(weights), _LEAST_WEIGHT_SIZE), 0)
        size = np.abs(correlated_within(size, weight_sizes, not by_fft))
    size = np.maximum(size, least)
    if holes.any():
        for weights in passes:
            holes = correlated_within(holes * 1.0, (weights != 0) * 1.0) > 0.5
        values[holes] = np.nan
    if (unsure := np.isinf(x.size)).any():
        for weights in passes:
            unsure = correlated_within(unsure * 1.0, (weights != 0) * 1.0) > 0.5
        size[unsure] = np.inf
    return Exact(values, size)


@functools.singledispatch
def exact_results(step: Step, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    """A region of each of a step's results. The module of each kind registers this for the steps that it adds."""
    raise NotImplementedError(type(step))


def exact_result(step: Step, source: Sampler, volume: Shape, region: Region) -> Exact:
    return exact_results(step, [source], volume, region)[0]


@dataclass(frozen=True)
class ValueSampler:
    """The sampler of one value of a program."""

    sample: Sampler
    dtype: DType
    """The dtype in which the executor holds the value."""
    is_stored: bool
    """True if the value is an input, and so has no rounding error."""

    def __call__(self, region: Region) -> Exact:
        return self.sample(region)


def with_fft_rounding(source: Sampler, region: Region) -> Exact:
    """A source for a step that isn't linear. Its size allows for an FFT's rounding beside larger values."""
    values, size = source(region)
    if isinstance(source, ValueSampler) and source.is_stored:
        return Exact(values, size)
    is_double = isinstance(source, ValueSampler) and source.dtype in (np.float64, np.complex128)
    # A value under the least normal number has lost digits.
    size = size + (size > 0) * (float(np.finfo(np.float64 if is_double else np.float32).tiny) / NUDGE)
    allowance = FFT_ALLOWANCE * (_DOUBLE_GAIN if is_double else 1)
    return Exact(values, size + np.minimum(np.max(size, initial=0, where=np.isfinite(size)) / 30, allowance * size))


def through(function: Callable[..., Array], operands: Sequence[Exact], may_jump: bool = False) -> Exact:
    """Apply any function. The result's size is how far it moves when each operand moves by its own rounding.

    Where it jumps or stops being finite within that rounding, either answer is right: an infinite size says so.
    """
    arguments = [operand.values for operand in operands]
    values = function(*arguments)
    size = np.where(np.isfinite(values), np.abs(values), 0)
    for position, operand in enumerate(operands):
        moves = []
        for sign in (-1, 1):
            nudged = operand.values + sign * NUDGE * np.where(np.isinf(operand.size), 0, np.nan_to_num(operand.size))
            moved = function(*arguments[:position], nudged, *arguments[position + 1 :])
            stays_non_finite = ~np.isfinite(moved) & ~np.isfinite(values)
            moves.append(
                np.where(stays_non_finite, 0, np.nan_to_num(np.abs(moved - values), nan=np.inf, posinf=np.inf))
            )
        near, far = np.minimum(*moves), np.maximum(*moves)
        jumps = far > 10 * near + NUDGE * size if may_jump else False
        size = np.where(jumps, np.inf, size + far / NUDGE)
        if (unsure := np.isinf(operand.size)).any():
            size = np.where(unsure, np.inf, size)
    return Exact(values, size)


def evaluate(
    program: Program,
    inputs: Sequence[ValueSampler],
    volume: Shape,
    region: Region,
    keepers: Mapping[Value, Keeper] | None = None,
) -> Exact:
    """A region of a program's result. `volume` is the shape of its first input."""
    grids = program.grids(volume)
    dtypes = result_dtypes(program.nodes, [source.dtype for source in inputs], program.arithmetic)
    least_weight = _REMEMBERED_BYTES // _REMEMBERED_REGIONS
    recent: Cache[Sequence[Exact]] = Cache(
        _REMEMBERED_BYTES, lambda results: max(least_weight, sum(2 * own.values.nbytes for own in results))
    )

    def computed(value: Value, part: Region) -> Exact:
        step, sources = program.nodes[value.node]
        compute = functools.partial(exact_results, step, list(map(field_of, sources)), grids[sources[0]].shape, part)
        return recent.get((value.node, part), compute)[value.position]

    @functools.cache
    def field_of(value: Value) -> Sampler:
        if value.node == INPUT:
            return inputs[value.position]
        sampler: Sampler = functools.partial(computed, value)
        if keepers and value in keepers:
            sampler = functools.partial(keepers[value], sampler)
        return ValueSampler(sampler, dtypes[value], False)

    # Each step of a long chain takes several frames.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + 16 * len(program.nodes)))
    outputs = [field_of(value)(region) for value in program.outputs]
    recent.clear()
    return Exact(*map(np.stack, zip(*outputs))) if program.names else outputs[0]


def weights_and_input(step: Linear, field: Sampler, volume: Shape, region: Region) -> tuple[list[Array], Exact]:
    stencil = step.stencil
    ndim = len(volume)
    taps = stencil.spread(stencil.shape, ndim, 1)
    anchor = stencil.spread(stencil.anchor, ndim, 0)
    under = Region.of([(a - c, b - c + k - 1) for (a, b), c, k in zip(region.spans, anchor, taps)])
    passes = (
        [stencil.parts[0].reshape(taps)]
        if len(stencil.parts) == 1
        else [
            factor.reshape([-1 if a == axis else 1 for a in range(ndim)])
            for axis, factor in zip(stencil.axes, stencil.parts)
        ]
    )
    return passes, padded(field, under, volume, step.boundary)


@exact_results.register
def _linear(step: Linear, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    passes, x = weights_and_input(step, sources[0], volume, region)
    return [correlated(x, passes, by_fft=step.method not in ("direct", "separable"))]


@exact_results.register
def _unpack(step: Unpack, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    values, size = sources[0](region)
    values = np.where(step.holes(values), np.nan, values * step.scale + step.offset)
    return [Exact(values, size * abs(step.scale) + abs(step.offset))]


@exact_results.register
def _broadcast(step: Broadcast, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    source = sources[0](Region.of([(0, 1) if length == 1 else span for span, length in zip(region.spans, volume)]))
    return [Exact(*(np.broadcast_to(array, region.shape) for array in source))]


@exact_results.register
def _crop(step: Crop, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    return [sources[0](region.moved(step.box.start))]


@exact_results.register
def _combination(step: Combination, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    terms = [source(region) for source in sources]
    size = sum(term.size for term in terms)
    if step.magnitude:
        return [Exact(np.sqrt(sum(term.values**2 for term in terms)), size)]
    return [Exact(sum(factor * term.values for factor, term in zip(step.coefficients, terms)), size)]
