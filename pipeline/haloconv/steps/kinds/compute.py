"""`compute`: arithmetic on results and inputs, value by value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from haloconv.settings.fields import shown
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.quantity import Effect, effect_of
from haloconv.steps.reference import Exact, Sampler, ValueSampler, exact_results, through, with_fft_rounding
from haloconv.steps.syntax import Operand, parse_expression
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.formula import OPERATIONS
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import INPUT, Value
from haloconv_workers.steps.bits import Bits
from haloconv_workers.steps.expression import Expression, Tree, source_tree
from haloconv_workers.steps.unpack import Unpack


def _text(value: Any) -> str:
    if not isinstance(value, str):
        cause = f'expected an expression as text, as in "x / flat", got {shown(value)}.'
        raise JobError(cause, "Put quotes round it.")
    parse_expression(value)
    return value


def _operand(context: Context, operand: Operand) -> Value:
    value = context.scope.value(operand.reference)
    if operand.mask is None:
        return value
    offset = 0
    if value.node != INPUT:
        step, sources = context.graph.nodes[value.node]
        # Unpacking would make floats of the flags, so the stored integers are read instead.
        if isinstance(step, Unpack) and step.scale == 1 and not step.offset % 1:
            value, offset = sources[0], int(step.offset)
    return context.graph.add(Bits(operand.mask, offset, context.where("")), value)


def _build(context: Context, text: str) -> Built:
    parsed = parse_expression(text)
    with context.at(""):
        sources = context.aligned({str(operand): _operand(context, operand) for operand in parsed.operands})
    meaning = {"expression": parsed.text}
    if parsed.tree == source_tree(0) and parsed.operands[0].mask is not None:
        return Built(sources[0], meaning)
    return Built(context.graph.add(Expression((parsed.tree,), where=context.where("")), *sources), meaning)


effect_of.register(Bits, lambda step: Effect("other"))
_EXACT_INTEGERS = 2**53
"""The reference holds flags in float64, which is exact up to here."""


@exact_results.register
def _bits(step: Bits, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    source = sources[0]
    assert isinstance(source, ValueSampler)
    flags, size = source(region)
    is_exact = np.abs(flags) < _EXACT_INTEGERS
    whole = np.where(is_exact, flags, 0).astype(np.int64).astype(object)
    picked = ((whole + step.offset) & step.mask_for(source.dtype)).astype(np.float64)
    is_unsure = np.isinf(size) | ~(is_exact | np.isnan(flags))
    return [Exact(np.where(np.isnan(flags), np.nan, picked), np.where(is_unsure, np.inf, 0.0))]


_FUNCTIONS: dict[str, Callable[..., Any]] = {**OPERATIONS, "square": np.square, "real": np.real, "imag": np.imag}
_JUMPS = ("less", "less_equal", "equal", "not_equal", "floor_divide", "remainder")
_DOUBTFUL_CONDITION = 1e-4
"""A condition may be zero but for rounding if it is under this share of its size."""


def is_doubtful(condition: Exact) -> Array:
    """A mask of the voxels at which rounding may decide whether a condition is zero."""
    doubtful: Array = (np.abs(condition.values) < _DOUBTFUL_CONDITION * condition.size) | np.isinf(condition.size)
    return doubtful


def _exact(tree: Tree, sources: Sequence[Exact]) -> Exact:
    """The float64 value of a tree, by NumPy's own complex arithmetic."""
    if tree.operation == "source":
        return sources[int(tree.value.real)]
    if tree.operation == "number":
        return Exact(np.array(tree.value), np.array(0.0))
    operands = [_exact(operand, sources) for operand in tree.operands]
    if tree.operation == "where":
        condition, chosen, other = operands
        is_true = condition.values != 0
        size = np.where(is_doubtful(condition), np.inf, np.where(is_true, chosen.size, other.size))
        return Exact(np.where(is_true, chosen.values, other.values), size)
    function = _FUNCTIONS[tree.operation]
    return through(lambda *values: function(*values) * 1.0, operands, may_jump=tree.operation in _JUMPS)


@exact_results.register
def _expression(step: Expression, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    operands = [with_fft_rounding(source, region) for source in sources]
    results = (_exact(tree, operands) for tree in step.trees)
    return [Exact(*(np.broadcast_to(array, region.shape).copy() for array in result)) for result in results]


COMPUTE = StepKind(
    Annotated[str, BeforeValidator(_text)], _build, "Does arithmetic on results and inputs, voxel by voxel."
)
