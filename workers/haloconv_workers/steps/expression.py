"""Steps that compute expressions of their sources. Complex arithmetic is spelled out in real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.errors import JobError
from haloconv_workers.core.formula import Term, call
from haloconv_workers.core.layout import DType
from haloconv_workers.steps.pointwise import PointwiseStep, Scalar


class Tree(NamedTuple):
    """An expression."""

    operation: str
    """One of a formula's operations, `square`, `real` or `imag`; or `source` or `number` for a leaf."""
    operands: tuple[Tree, ...] = ()
    value: complex = 0
    """A leaf's number, or the position of its source."""


def source_tree(position: int) -> Tree:
    return Tree("source", (), position)


def _imaginary(z: Scalar) -> Term:
    return z.imaginary or z.real.recording.term(0)


def _product(a: Scalar, b: Scalar) -> Scalar:
    if a.imaginary is None:
        return Scalar(a.real * b.real, b.imaginary and a.real * b.imaginary)
    if b.imaginary is None:
        return _product(b, a)
    return Scalar(a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real)


def _modulus(z: Scalar) -> Term:
    return call("hypot", z.real, _imaginary(z))


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    if b.imaginary is None:
        return Scalar(a.real / b.real, _imaginary(a) / b.real)
    # Dividing by the modulus twice overflows no sooner than the result does.
    size = _modulus(b)
    return _quotient(_product(a, Scalar(b.real / size, -b.imaginary / size)), Scalar(size))


def _polar(size: Term, angle: Term) -> Scalar:
    return Scalar(size * call("cos", angle), size * call("sin", angle))


def _angle(z: Scalar) -> Term:
    return call("arctan2", _imaginary(z), z.real)


def _exp(z: Scalar) -> Scalar:
    return _polar(call("exp", z.real), _imaginary(z))


def _log(z: Scalar) -> Scalar:
    return Scalar(call("log", _modulus(z)), _angle(z))


def _power(a: Scalar, b: Scalar) -> Scalar:
    if b.imaginary is None:
        return _polar(call("power", _modulus(a), b.real), _angle(a) * b.real)
    return _exp(_product(_log(a), b))


def _equal(a: Scalar, b: Scalar) -> Term:
    return call("equal", a.real, b.real) * call("equal", _imaginary(a), _imaginary(b))


_COMPLEX: dict[str, Callable[..., Scalar]] = {
    "add": lambda a, b: Scalar(a.real + b.real, _imaginary(a) + _imaginary(b)),
    "subtract": lambda a, b: Scalar(a.real - b.real, _imaginary(a) - _imaginary(b)),
    "negative": lambda z: Scalar(-z.real, -z.imaginary),
    "multiply": _product,
    "divide": _quotient,
    "power": _power,
    "abs": lambda z: Scalar(_modulus(z)),
    "sqrt": lambda z: _polar(call("sqrt", _modulus(z)), _angle(z) * 0.5),
    "exp": _exp,
    "log": _log,
    "log10": lambda z: Scalar(call("log10", _modulus(z)), _angle(z) / math.log(10)),
    "equal": lambda a, b: Scalar(_equal(a, b)),
    "not_equal": lambda a, b: Scalar(call("equal", _equal(a, b), 0)),
    "isnan": lambda z: Scalar(call("max", call("isnan", z.real), call("isnan", z.imaginary))),
    "where": lambda condition, a, b: Scalar(
        call("where", _modulus(condition), a.real, b.real),
        call("where", _modulus(condition), _imaginary(a), _imaginary(b)),
    ),
}
_IN_WORDS = {"less": "< and >", "less_equal": "<= and >=", "floor_divide": "//", "remainder": "%"}


@dataclass(frozen=True)
class Expression(PointwiseStep):
    """A step that computes each of its results from its sources, voxel by voxel."""

    trees: tuple[Tree, ...]
    """The expression of each result."""
    wide: bool = False
    """True if the results are float64 whatever the program's arithmetic is."""
    where: str = field(default="steps", compare=False)
    """The step's location in the job, for messages."""

    @property
    def results(self) -> int:
        return len(self.trees)

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return super().result_dtype(sources, np.dtype(np.float64) if self.wide else real)

    def compute(self, sources: Sequence[Scalar]) -> Sequence[Scalar]:
        recording = sources[0].real.recording
        # A tree may use one branch many times over.
        known: dict[int, Scalar] = {}

        def evaluate(tree: Tree) -> Scalar:
            if id(tree) not in known:
                known[id(tree)] = evaluate_anew(tree)
            return known[id(tree)]

        def evaluate_anew(tree: Tree) -> Scalar:
            operation, operands, value = tree
            if operation == "source":
                return sources[int(value.real)]
            if operation == "number":
                return Scalar(recording.term(value.real), recording.term(value.imag) if value.imag else None)
            return self._apply(operation, list(map(evaluate, operands)))

        return list(map(evaluate, self.trees))

    def _apply(self, operation: str, operands: Sequence[Scalar]) -> Scalar:
        if operation in ("real", "imag"):
            return Scalar(operands[0].real if operation == "real" else _imaginary(operands[0]))
        if operation == "square":
            return _product(operands[0], operands[0])
        if all(operand.imaginary is None for operand in operands):
            return Scalar(call(operation, *(operand.real for operand in operands)))
        if operation not in _COMPLEX:
            raise JobError(
                f"{_IN_WORDS.get(operation, operation)} can't take complex values.",
                "Take their abs, real or imag first.",
                self.where,
            )
        return _COMPLEX[operation](*operands)
