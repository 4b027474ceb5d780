"""Keeps the input's integer dtype for an output that stores that input itself, or a rank filter of it.

Without this the output would be float, since the steps see floats if the input has a nodata value, which becomes NaN,
or if FITS has shifted its unsigned integers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from haloconv.design.computing import FittedImage
from haloconv.design.passes import Computation
from haloconv.job.model import Job
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.nodata import declares_holes
from haloconv.steps.fitted import FittedSteps
from haloconv_workers.core.layout import DType
from haloconv_workers.program import INPUT, Node, Value, pruned, result_dtypes
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.by_latitude import ByLatitude
from haloconv_workers.steps.per_index import PerIndex
from haloconv_workers.steps.rank import Rank
from haloconv_workers.steps.seam import RepeatedSeam
from haloconv_workers.steps.top_hat import TopHat
from haloconv_workers.steps.unpack import Unpack


def _innermost(step: Step) -> Step:
    """The step that does the arithmetic, within those that only choose where it applies."""
    while isinstance(step, RepeatedSeam | ByLatitude | PerIndex):
        step = step.steps[0] if isinstance(step, PerIndex) else step.step
    return step


def _kept_dtype(
    nodes: Sequence[Node], outputs: Sequence[Value], inputs: Sequence[DType], named_inputs: Collection[Value]
) -> str | None:
    """The name of the input's integer dtype, if the outputs are `named_inputs` or rank filters of it. Else None."""
    # `dtypes` has the values that still hold an input's integers. Those in `ranked` have been through a rank filter.
    dtypes = {Value(INPUT, position): dtype for position, dtype in enumerate(inputs) if dtype.kind in "iu"}
    ranked: set[Value] = set()
    for number, (outer, sources) in enumerate(nodes):
        step, dtype = _innermost(outer), dtypes.get(sources[0])
        if dtype is None or not dtypes.keys() >= set(sources):
            continue
        if isinstance(step, Unpack):
            dtype = step.integer_dtype(dtype)
        elif isinstance(step, Rank):
            dtype = dtype if step.cval_in(dtype) is not None else None
        elif not isinstance(step, TopHat):
            dtype = None
        if dtype is not None:
            dtypes[Value(number)] = dtype
            if isinstance(step, Rank) or ranked.intersection(sources):
                ranked.add(Value(number))
    kept = ranked | (dtypes.keys() & named_inputs)
    names = {dtypes[value].name if value in kept else None for value in outputs}
    return names.pop() if len(names) == 1 else None


def stored_dtype(job: Job, fitted: FittedImage, of: Sequence[str | None], output: OutputFormat) -> str | None:
    """The dtype in which the one output of `job` stores the results `of`, or None for the one that the steps give."""
    spec = job.first_output
    if spec.dtype:
        return spec.dtype
    is_nodata_given = isinstance(spec.nodata, int) or job.input.nodata not in (None, "none")
    can_mark_holes = spec.nodata != "none" and (output.declares_nodata or is_nodata_given)
    if not can_mark_holes and any(map(declares_holes, fitted.inputs)):
        return None
    outputs = [value for name in of for value in fitted.steps.results[name].outputs]
    inputs = [name for name in of if name in ("input", *job.extra_inputs) or not job.steps]
    named_inputs = [fitted.steps.results[name].outputs[0] for name in inputs]
    return _kept_dtype(fitted.steps.nodes, outputs, [image.array.dtype for image in fitted.inputs], named_inputs)


def without_round_trip(computation: Computation, steps: FittedSteps) -> Computation:
    """The computation without a last step that only turns the output's own nodata value into NaN.

    That spares two conversions, and keeps every digit of 64-bit integers.
    """
    program = computation.program
    output, *others = program.outputs
    if others or output.node == INPUT or output in steps.stored or program.nodata is None or program.hole_refusal:
        return computation
    step, (source, *_) = program.nodes[output.node]
    if step != Unpack((program.nodata,)) or not program.follows_nodata(source):
        return computation
    if result_dtypes(program.nodes, computation.input_dtypes, program.arithmetic)[source] != program.output:
        return computation
    kept = pruned(program.nodes, [source])
    shorter = dataclasses.replace(program, nodes=kept.nodes, outputs=(kept.values[source],))
    return dataclasses.replace(computation, program=shorter)
