"""Turns a job's steps into the program that workers run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from haloconv.job import steps as specs
from haloconv.programs import filters
from haloconv.programs.context import Built, Context
from haloconv_workers.errors import JobError
from haloconv_workers.layout import DType
from haloconv_workers.program import Program, arithmetic_dtype
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.combination import Bank

_BUILDERS: dict[str, Callable[[Context, Any], Built]] = {
    "convolve": partial(filters.weighted, flip=True),
    "correlate": partial(filters.weighted, flip=False),
    "gaussian": filters.gaussian,
    "uniform": filters.uniform,
    "dog": filters.dog,
    "log": partial(filters.derivatives, order=2),
    "gradient_magnitude": partial(filters.derivatives, order=1),
    "richardson_lucy": filters.richardson_lucy,
}


def _build_all(places: Sequence[Context], steps: Sequence[specs.Step], bank_allowed: bool) -> list[Built]:
    """Raises one JobError for all the steps that are wrong."""
    built, faults = [], []
    for number, (context, step) in enumerate(zip(places, steps), 1):
        try:
            built.append(_build(context.within(step.name), step, bank_allowed and number == len(steps)))
        except JobError as error:
            faults.append(str(error))
            if context.is_over_limit:
                break
    if faults:
        raise JobError("\n".join(faults))
    return built


def _build(context: Context, step: specs.Step, bank_allowed: bool) -> Built:
    if step.bank is not None:
        if not bank_allowed:
            raise JobError(
                f"{context.place('')}: only the last step can be a bank. Move it there, or run a second job."
            )
        members = _build_all([context.within(name) for name in step.bank], list(step.bank.values()), False)
        meaning = {"names": list(step.bank), "filters": [one.meaning for one in members]}
        return Built(Bank(tuple(step.bank), tuple(one.step for one in members)), {"bank": meaning})
    spec: specs.Filter = getattr(step, step.name)
    built, meaning = _BUILDERS[step.name](context, spec)
    meaning |= {"mode": spec.mode, "cval": repr(spec.cval), "method": spec.method, "nan": spec.nan}
    return Built(built, {step.name: meaning | ({} if spec.nan == "propagate" else {"min_weight": spec.min_weight})})


def build_steps(context: Context, steps: Sequence[specs.Step]) -> list[Built]:
    return _build_all([context.within(f"steps[{index}]") for index in range(len(steps))], steps, True)


def make_program(steps: Sequence[Step], source: DType, output: str | None, place: Callable[[str], str]) -> Program:
    """`place` names the keys steps and dtype."""
    asked = None if output is None else np.dtype(output)
    real, result = arithmetic_dtype(source, asked), source
    for step in steps:
        if result.kind == "c" and not step.takes_complex:
            raise JobError(
                f"{place('steps')}: the values are complex, but gradient_magnitude, richardson_lucy and nan other "
                "than propagate need real ones. Filter the real and imaginary parts apart."
            )
        result = step.result_dtype(result, real)
    if result.kind == "c" and asked is not None and asked.kind != "c":
        raise JobError(f"{place('dtype')}: the result is complex, and {asked} would lose half of it. Use {result}.")
    return Program(tuple(steps), real, result if asked is None else asked)


def check_numeric(dtype: DType, volume: str) -> None:
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise JobError(f"{volume} holds {dtype}, which can't be filtered. Give numbers of up to 64 bits a part.")
