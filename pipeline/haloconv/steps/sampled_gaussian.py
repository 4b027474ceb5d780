"""Sampled Gaussians and their derivatives, as `scipy.ndimage` defines them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import hermite_e

from haloconv.base import limits, placement
from haloconv.base.axes import label
from haloconv.base.units import Quantity
from haloconv.steps.context import Context
from haloconv.steps.holes import filled
from haloconv.steps.linear import filter_meaning, linear_step, plain_linear, sizes_in_pixels
from haloconv.steps.settings import GaussianWidthSettings, SmoothSettings
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.program import Value

FWHM_IN_SIGMAS = math.sqrt(8 * math.log(2))


def gaussian_factor(sigma: float, order: int, truncate: float, radius: float | None = None) -> Weights:
    """1-D correlation weights. A sigma of zero leaves the axis alone."""
    if sigma <= 1e-15:
        return np.ones(1)
    reach = truncate * sigma if radius is None else radius
    if 2 * reach + 1 > limits.WEIGHTS_LENGTH:
        raise ValueError(
            f"a sigma of {sigma:g} pixels makes {2 * reach:.3g} weights along an axis, over the limit of "
            f"{limits.WEIGHTS_LENGTH:,}. Check its unit, or filter a coarser level."
        )
    if sigma > limits.AXIS_LENGTH:
        raise ValueError(f"a sigma of {sigma:g} pixels is longer than any axis can be. Check its unit.")
    if order > limits.DERIVATIVE_ORDER:
        raise ValueError(f"the order is over the limit of {limits.DERIVATIVE_ORDER}. Use a lower one.")
    half = int(reach + 0.5)
    x = np.arange(-half, half + 1) / sigma
    bell = np.exp(-0.5 * x * x)
    weights: Weights = bell / bell.sum() * hermite_e.hermeval(x, [0] * order + [1]) / sigma**order
    return weights


def _pixels_a_unit(context: Context, chosen: Sequence[int]) -> dict[int, float]:
    """By axis, for derivatives per unit of length. Axes that measure the same thing use the last one's unit."""
    spacings = {}
    for axis in sorted(chosen):
        if (spacing := context.axes[axis].spacing) is None:
            raise ValueError(
                f"physical needs a voxel size, and {context.volume} has none for axis {label(context.axes, axis)}. "
                "Give input.voxel_size, or use pixel or normalized."
            )
        spacings[axis] = spacing
    units = [Quantity(1, spacing.unit) for spacing in reversed(spacings.values())]
    return {
        axis: next(filter(None, (unit.in_units_of(spacing) for unit in units))) for axis, spacing in spacings.items()
    }


class FittedGaussian(NamedTuple):
    """A Gaussian that is fitted to a volume's axes. Its lists have one value for each of `axes`."""

    context: Context
    spec: SmoothSettings
    key: str
    """The key of `spec` that gives its width."""
    axes: list[int]
    sigma: list[float]
    """In pixels."""
    radius: list[float | None]
    derivatives: str = "pixel"

    @classmethod
    def of(cls, context: Context, spec: SmoothSettings, key: str) -> FittedGaussian:
        chosen, sigma = sizes_in_pixels(context, spec, key)
        given = context.line_up(spec, "radius", chosen, None)
        with context.at("radius"):
            radius = [
                size and placement.in_pixels(context.axes, axis, size, context.volume)
                for axis, size in zip(chosen, given)
            ]
        return cls(context, spec, key, chosen, sigma, radius)

    @classmethod
    def of_width(cls, context: Context, spec: GaussianWidthSettings) -> FittedGaussian:
        """From `sigma` or `fwhm`, and `derivatives`."""
        if spec.fwhm is None:
            return cls.of(context, spec, "sigma")._replace(derivatives=spec.derivatives)
        fitted = cls.of(context, spec, "fwhm")
        return fitted._replace(sigma=[fwhm / FWHM_IN_SIGMAS for fwhm in fitted.sigma], derivatives=spec.derivatives)

    @property
    def boundary(self) -> Boundary:
        return self.context.boundary(self.spec, self.axes)

    def smoothed_axes(self) -> list[int]:
        """The axes whose sigma is above 0. Only these have derivatives."""
        smoothed = [axis for axis, sigma in zip(self.axes, self.sigma) if sigma > 0]
        with self.context.at(self.key):
            if not smoothed:
                raise ValueError("a derivative needs a sigma above 0. Give one.")
        return smoothed

    def _scales(self, axes: Sequence[int]) -> dict[int, float]:
        """What a derivative per pixel is multiplied by, along each of these axes."""
        if self.derivatives == "physical":
            with self.context.at("derivatives"):
                measured = [axis for axis in self.axes if axis in axes or self.context.axes[axis].spacing]
                return _pixels_a_unit(self.context, measured)
        return {axis: sigma if self.derivatives == "normalized" else 1.0 for axis, sigma in zip(self.axes, self.sigma)}

    def stencil(self, along: Sequence[int] = ()) -> Stencil:
        """With one derivative along each of these axes, which may repeat."""
        scales = self._scales(along)
        factors = []
        with self.context.at(self.key):
            for axis, sigma, radius in zip(self.axes, self.sigma, self.radius):
                order = along.count(axis) if sigma else 0
                factor = gaussian_factor(sigma, order, self.spec.truncate, radius)
                factors.append(factor * np.float64(scales[axis]) ** order if order else factor)
            placement.check_rank(self.context.axes, self.axes, [factor.size for factor in factors])
        return Stencil.product(factors, self.axes, [0] * len(self.axes))

    def smooth(self, source: Value, boundary: Boundary) -> Value:
        """Across holes, if the settings ask for that."""
        return self.context.graph.add(linear_step(self.context, self.spec, self.stencil(), boundary), source)

    def derivative(self, source: Value, along: Sequence[int]) -> Value:
        """Of the source with its holes filled, if the settings ask for that."""
        context = self.context
        if self.spec.nan != "propagate":
            source = filled(context, self.spec, source, self.stencil(), self.boundary)
        return context.graph.add(plain_linear(context, self.spec, self.stencil(along), self.boundary), source)

    def meaning(self) -> dict[str, Any]:
        meaning: dict[str, Any] = {"axes": self.axes, "sigma": self.sigma, "truncate": self.spec.truncate}
        if any(radius is not None for radius in self.radius):
            meaning["radius"] = self.radius
        if self.derivatives != "pixel":
            meaning["derivatives"] = self.derivatives
        return meaning | filter_meaning(self.context, self.spec, self.axes)
