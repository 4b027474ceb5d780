"""`hessian` and `structure_tensor`: the eigenvalues of a matrix of Gaussian derivatives, largest first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haloconv.axes import per_axis
from haloconv.axes.units import Quantity
from haloconv.settings.fields import Lengths
from haloconv.steps.context import Context
from haloconv.steps.derivative import derivative, without_single_axes
from haloconv.steps.graph import Built, Several
from haloconv.steps.holes import with_holes_of
from haloconv.steps.kind import StepKind
from haloconv.steps.reference import Exact, Sampler, exact_results
from haloconv.steps.sampled_gaussian import FittedGaussian
from haloconv.steps.settings import GaussianWidthSettings
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import Value
from haloconv_workers.steps.expression import Expression, Tree, source_tree
from haloconv_workers.steps.features import Eigenvalues, upper_triangle


class StructureTensorSettings(GaussianWidthSettings):
    outer: Lengths
    """The sigma of the Gaussian that smooths the products of the derivatives."""


def matrix_axes(gaussian: FittedGaussian) -> list[int]:
    axes = sorted(gaussian.smoothed_axes())
    with gaussian.context.at(gaussian.key):
        per_axis.check_rank(gaussian.context.axes, axes, [2] * len(axes))
    return axes


def hessian_entries(gaussian: FittedGaussian, source: Value) -> list[Value]:
    gaussian = without_single_axes(gaussian)
    axes = matrix_axes(gaussian)
    return [derivative(gaussian, source, [axes[row], axes[column]]) for row, column in upper_triangle(len(axes))]


def _eigenvalues_of(gaussian: FittedGaussian, source: Value, entries: Sequence[Value]) -> Several:
    context = gaussian.context
    results = context.graph.add_several(Eigenvalues(len(matrix_axes(gaussian))), *entries)
    return Several.numbered(with_holes_of(context, gaussian.spec, source, results))


def _build_hessian(context: Context, spec: GaussianWidthSettings) -> Built:
    source = context.source()
    gaussian = FittedGaussian.of_width(context, spec)
    return Built(_eigenvalues_of(gaussian, source, hessian_entries(gaussian, source)), gaussian.meaning())


def _build_structure_tensor(context: Context, spec: StructureTensorSettings) -> Built:
    source = context.source()
    inner = FittedGaussian.of_width(context, spec)
    # `radius` is the inner Gaussian's. A scalar `outer` smooths along the same axes as that does.
    update: dict[str, Any] = {"radius": None}
    if not isinstance(spec.outer, Mapping | tuple) or isinstance(spec.outer, Quantity):
        update["outer"] = dict.fromkeys(matrix_axes(inner), spec.outer)
    outer = FittedGaussian.of(context, spec.model_copy(update=update), "outer")
    gradient = [derivative(without_single_axes(inner), source, [axis]) for axis in matrix_axes(inner)]
    trees = (Tree("multiply", (source_tree(row), source_tree(column))) for row, column in upper_triangle(len(gradient)))
    products = context.graph.add_several(Expression(tuple(trees)), *gradient)
    boundary = context.boundary(spec, list(dict.fromkeys(inner.axes + outer.axes)))
    # Far inside a large hole there are no derivatives, and the smoothing goes across that too.
    entries = [outer.smooth(product, boundary) for product in products]
    meaning = inner.meaning() | {"outer_axes": outer.axes, "outer": outer.sigma, "modes": list(boundary.modes)}
    return Built(_eigenvalues_of(inner, source, entries), meaning)


def exact_eigenvalues(entries: Sequence[Exact], size: int) -> list[Exact]:
    """The eigenvalues by LAPACK, largest first. An eigenvalue's error is at most that of the matrix."""
    matrix = np.empty((*entries[0].values.shape, size, size))
    for (row, column), entry in zip(upper_triangle(size), entries):
        matrix[..., row, column] = matrix[..., column, row] = entry.values
    holes = ~np.isfinite(matrix).all((-2, -1))
    matrix[holes] = 0
    values = np.linalg.eigvalsh(matrix)
    values[holes] = np.nan
    total = sum(entry.size for entry in entries)
    return [Exact(values[..., position], total) for position in reversed(range(size))]


@exact_results.register
def _eigenvalues(step: Eigenvalues, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    return exact_eigenvalues([source(region) for source in sources], step.size)


HESSIAN = StepKind(
    GaussianWidthSettings,
    _build_hessian,
    "Measures curvature, which tells ridges, sheets and blobs apart. It has one result for each axis.",
)
STRUCTURE_TENSOR = StepKind(
    StructureTensorSettings,
    _build_structure_tensor,
    "Measures texture, and how strongly it is oriented. It has one result for each axis.",
)
