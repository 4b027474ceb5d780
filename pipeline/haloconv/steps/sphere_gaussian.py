"""Gaussians whose width is a distance on the Earth, and derivatives per metre on it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from haloconv.steps.sphere import Globe
from haloconv_workers.core.boundary import Boundary, Mode
from haloconv_workers.core.row_weights import RowWeights
from haloconv_workers.program import Value
from haloconv_workers.steps.combination import Combination
from haloconv_workers.steps.sphere_gaussian import Meridional, Width, Zonal, early_radii, rounds_of
from haloconv_workers.steps.sphere_scale import PerMetre

_SIGMA_FOR_COMB = 5.0
"""The least sigma, in the widest row's pixels, at which a comb saves more than its extra pass costs.

A comb is a Gaussian that reads only every few pixels, after a narrow one has smoothed between them.
"""
_WHOLE_GAUSSIAN = 4.0
"""A Gaussian that reaches this many sigmas has no edge to speak of."""


def _late_passes(zonal: Zonal, mode: Mode) -> list[RowWeights]:
    """The passes along the rows that follow the one across them."""
    widest = float(zonal.parallels.radii(zonal.parallels.sample()).max()) * zonal.meridians.step
    # A comb would show the step between the values and a constant beyond the faces, or the edge of a cut Gaussian.
    is_smooth = mode in ("wrap", "reflect", "mirror") and zonal.width.truncate >= _WHOLE_GAUSSIAN
    if not is_smooth or zonal.width.sigma < _SIGMA_FOR_COMB * widest:
        return [zonal]
    return [dataclasses.replace(zonal, role=role, has_comb=True) for role in ("fine", "main")]


def gaussian_passes(globe: Globe, widths: Mapping[int, Width], boundary: Boundary) -> list[RowWeights]:
    """The passes of a Gaussian that has these widths, by axis."""
    parallels, meridians, column = globe.parallels, globe.meridians, globe.column_axis
    north = widths.get(globe.row_axis)
    if column is None or column not in widths or not meridians:
        return [Meridional(parallels, north, 0.0)] if north else []
    mode = boundary.modes[column]
    if not north:
        return _late_passes(Zonal(parallels, meridians, widths[column], is_alone=True), mode)
    rounds = rounds_of(parallels, north.sigma)
    north, east = north.share(rounds), widths[column].share(rounds)
    zonal = Zonal(parallels, meridians, east, early=early_radii(parallels, north.sigma))
    early = [dataclasses.replace(zonal, role="early")] if zonal.early else []
    return [*early, Meridional(parallels, north, east.sigma), *_late_passes(zonal, mode)] * rounds


def per_metre(
    globe: Globe,
    per_pixel: Callable[[Sequence[int]], Value],
    along: Sequence[int],
    measured: Sequence[int],
    row_sigma: float,
    factor: float,
) -> Value:
    """A derivative, times `factor`, that is per metre along the `measured` axes: northward, and toward later columns.

    `per_pixel` gives the derivative along any axes, and `row_sigma` is its sigma across the rows. A second derivative
    is taken along great circles, so that those along the two axes sum to the Laplacian on the sphere.
    """
    row, column = globe.row_axis, globe.column_axis
    north = along.count(row) if row in measured else 0
    east = sum(axis == column and axis in measured for axis in along)
    others = [axis for axis in along if axis not in measured]
    step = globe.meridians.step if globe.meridians else math.nan
    parallels = globe.parallels
    terms = [(list(along), PerMetre(parallels, row_sigma, north, east, factor / step**east))]
    if (north, east) == (2, 0) and (parallels.listed or parallels.mercator is not None):
        terms.append(([*others, row], PerMetre(parallels, row_sigma, 3, 0, -factor, "stretch")))
    elif (north, east) == (0, 2) and row in measured:
        terms.append(([*others, row], PerMetre(parallels, row_sigma, 1, 1, -factor, "sine")))
    elif (north, east) == (1, 1) and column is not None:
        terms.append(([*others, column], PerMetre(parallels, row_sigma, 0, 2, factor / step, "sine")))
    unread = Boundary.everywhere("reflect", len(globe.context.axes))
    scaled = [globe.through(per_pixel(axes), [scale], unread) for axes, scale in terms]
    return globe.context.graph.add(Combination((1, 1)), *scaled) if len(scaled) > 1 else scaled[0]
