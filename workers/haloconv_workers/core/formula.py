"""Arithmetic on real values, one position at a time, as a list of instructions that any device can run.

A formula is recorded by doing arithmetic on `Term` objects. A comparison gives 0 or 1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "power": np.power,
    "negative": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log10": np.log10,
    "sin": np.sin,
    "cos": np.cos,
    "arctan": np.arctan,
    "arctan2": np.arctan2,
    "hypot": np.hypot,
    "min": np.minimum,
    "max": np.maximum,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "isnan": np.isnan,
    "where": np.where,
}
"""What each operation means. formula.cuh has a function for each."""


class Instruction(NamedTuple):
    operation: str
    """One of `OPERATIONS`, or `source`, or `constant`."""
    arguments: tuple[int, ...]
    """Earlier instructions, or else the position of the source or of the constant."""

    @property
    def is_leaf(self) -> bool:
        return self.operation in ("source", "constant")


class Formula(NamedTuple):
    instructions: tuple[Instruction, ...]
    constants: tuple[float, ...]
    results: tuple[int, ...]


class Recording:
    """Collects instructions. An instruction that is asked for twice is kept once."""

    def __init__(self) -> None:
        self._instructions: dict[Instruction, int] = {}
        self._constants: dict[str, int] = {}

    def emit(self, operation: str, *arguments: int) -> Term:
        return Term(self, self._instructions.setdefault(Instruction(operation, arguments), len(self._instructions)))

    def term(self, value: Operand) -> Term:
        if isinstance(value, Term):
            return value
        return self.emit("constant", self._constants.setdefault(repr(float(value)), len(self._constants)))

    def finish(self, results: Sequence[Operand]) -> Formula:
        positions = tuple(self.term(result).position for result in results)
        return Formula(tuple(self._instructions), tuple(map(float, self._constants)), positions)


@dataclass(frozen=True)
class Term:
    """The result of one instruction."""

    recording: Recording
    position: int

    def __add__(self, other: Operand) -> Term:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Term:
        return call("subtract", self, other)

    def __mul__(self, other: Operand) -> Term:
        return call("multiply", self, other)

    def __truediv__(self, other: Operand) -> Term:
        return call("divide", self, other)

    def __neg__(self) -> Term:
        return call("negative", self)

    def __abs__(self) -> Term:
        return call("abs", self)

    def __lt__(self, other: Operand) -> Term:
        return call("less", self, other)


Operand = Term | float


def call(operation: str, *operands: Operand) -> Term:
    """At least one operand is a `Term`."""
    recording = next(operand.recording for operand in operands if isinstance(operand, Term))
    return recording.emit(operation, *(recording.term(operand).position for operand in operands))


def fold_terms(operation: str, terms: Iterable[Term]) -> Term:
    return functools.reduce(functools.partial(call, operation), terms)


def record_formula(sources: int, compute: Callable[..., Sequence[Operand]]) -> Formula:
    """`compute` takes a term for each source, and returns the results."""
    recording = Recording()
    return recording.finish(compute(*(recording.emit("source", position) for position in range(sources))))
