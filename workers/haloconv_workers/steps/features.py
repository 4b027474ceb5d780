"""Pointwise steps on the entries of a symmetric matrix, and on the sums that match a template."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from haloconv_workers.core.formula import Term, call, fold_terms
from haloconv_workers.steps.pointwise import PointwiseStep, Scalar

_TINY = 1e-37
"""It keeps a quotient finite in float32 where the divisor is zero."""
FLAT_WINDOW = 1e-14
"""A window is flat if its variance is under this share of its mean square, which is float64's rounding."""


def upper_triangle(size: int) -> list[tuple[int, int]]:
    """The order in which steps take the entries of a symmetric matrix."""
    return list(itertools.combinations_with_replacement(range(size), 2))


def _inner(a: Sequence[Term], b: Sequence[Term]) -> Term:
    """Of two symmetric matrices, each as its diagonal and then the entries above it."""
    products = [x * y for x, y in zip(a, b)]
    return fold_terms("add", products[:3]) + fold_terms("add", products[3:]) * 2


def _eigenvalues_of_three(entries: Sequence[Term]) -> list[Term]:
    """The eigenvalues are `mean + radius * cos(angle + 2 pi k / 3)`.

    The textbook takes 3 * angle as an arccosine, which loses half its digits where two eigenvalues nearly coincide.
    Here it is the angle between the matrix and its square, both without their traces. Its sine comes from the part of
    the square that is perpendicular to the matrix, and so is accurate near zero.
    """
    xx, xy, xz, yy, yz, zz = entries
    third = 1 / 3
    mean = (xx + yy + zz) * third
    dx = ((xx - yy) + (xx - zz)) * third
    dy = ((yy - xx) + (yy - zz)) * third
    traceless = [dx, dy, -(dx + dy), xy, xz, yz]
    # Scaled to about 1, so that its sixth powers neither overflow nor vanish.
    scale = call("max", fold_terms("max", map(abs, traceless)), _TINY)
    inverse = call("divide", 1, scale)
    a, b, c, ab, ac, bc = matrix = [entry * inverse for entry in traceless]
    norm_squared = _inner(matrix, matrix)
    shift = norm_squared * third
    square = [
        a * a + ab * ab + ac * ac - shift,
        ab * ab + b * b + bc * bc - shift,
        ac * ac + bc * bc + c * c - shift,
        ac * bc - ab * c,
        ab * bc - ac * b,
        ab * ac - bc * a,
    ]
    along = _inner(matrix, square)
    share = along / call("max", norm_squared, _TINY)
    across = [of_square - entry * share for entry, of_square in zip(matrix, square)]
    angle = call("arctan2", call("sqrt", norm_squared * _inner(across, across)), along) * third
    radius = call("sqrt", norm_squared * (2 / 3)) * scale
    cosine = radius * call("cos", angle)
    sine = radius * call("sin", angle) * math.sqrt(0.75)
    largest = mean + cosine
    middle = mean - cosine * 0.5
    return [largest, call("min", middle + sine, largest), middle - sine]


def eigenvalues(entries: Sequence[Term]) -> list[Term]:
    """Largest first, for a symmetric matrix of size 1, 2 or 3."""
    if len(entries) == 1:
        return list(entries)
    if len(entries) == 6:
        return _eigenvalues_of_three(entries)
    xx, xy, yy = entries
    mean = (xx + yy) * 0.5
    radius = call("hypot", (xx - yy) * 0.5, xy)
    return [mean + radius, mean - radius]


@dataclass(frozen=True)
class Eigenvalues(PointwiseStep):
    """Its sources are the upper triangle of a symmetric matrix."""

    size: int

    takes_complex = False

    @property
    def results(self) -> int:
        return self.size

    def compute(self, sources: Sequence[Scalar]) -> Sequence[Scalar]:
        return list(map(Scalar, eigenvalues([source.real for source in sources])))


def _by_magnitude(values: list[Term]) -> list[Term]:
    """Smallest first."""
    for i in (0, 1, 0) if len(values) == 3 else (0,):
        first, second = values[i : i + 2]
        swap = abs(second) < abs(first)
        values[i : i + 2] = call("where", swap, second, first), call("where", swap, first, second)
    return values


@dataclass(frozen=True)
class Vesselness(PointwiseStep):
    """Frangi's measure. Its sources are the upper triangle of a Hessian, and then any measure to take the larger of."""

    size: int
    alpha: float
    beta: float
    gamma: float
    bright: bool

    takes_complex = False

    def compute(self, sources: Sequence[Scalar]) -> Sequence[Scalar]:
        count = len(upper_triangle(self.size))
        values = _by_magnitude(eigenvalues([source.real for source in sources[:count]]))
        # The curvatures across a vessel, which are positive if it has the right sign.
        across = [-value if self.bright else value for value in values[1:]]
        safe = [call("max", value, _TINY) for value in across]

        def square(term: Term) -> Term:
            return term * term

        strength = fold_terms("add", (square(value / self.gamma) for value in values))
        blobness = fold_terms("multiply", (abs(values[0]) / value for value in safe))
        if self.size == 2:
            blobness = square(blobness)
        measure = -call("expm1", strength * -0.5) * call("exp", blobness * (-0.5 / self.beta**2))
        if self.size == 3:
            measure = measure * -call("expm1", square(safe[0] / safe[1]) * (-0.5 / self.alpha**2))
        measure = call("where", call("less_equal", fold_terms("min", across), 0), 0, measure)
        return [Scalar(fold_terms("max", [measure, *(source.real for source in sources[count:])]))]


@dataclass(frozen=True)
class NormalisedCorrelation(PointwiseStep):
    """Its sources are a window's sum, its sum of squares, and its correlation with a centred template of length 1."""

    count: int
    """The values in a window."""

    takes_complex = False

    def compute(self, sources: Sequence[Scalar]) -> Sequence[Scalar]:
        total, squares, correlation = (source.real for source in sources)
        spread = squares - total * total / self.count
        score = call("max", call("min", correlation / call("sqrt", spread), 1), -1)
        return [Scalar(call("where", call("less_equal", spread, squares * FLAT_WINDOW), 0, score))]
