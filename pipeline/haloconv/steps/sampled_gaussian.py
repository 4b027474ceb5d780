"""Sampled Gaussians and their derivatives, as `scipy.ndimage` defines them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.base import placement
from haloconv.base.axes import label
from haloconv.base.units import Quantity
from haloconv.steps.context import Context
from haloconv.steps.gaussian_factor import gaussian_factor
from haloconv.steps.hole_derivatives import derivative_across_holes
from haloconv.steps.linear import filter_meaning, linear_step, plain_linear, sizes_in_pixels
from haloconv.steps.settings import GaussianWidthSettings, SmoothSettings
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.program import Value

FWHM_IN_SIGMAS = math.sqrt(8 * math.log(2))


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
    zero_sum: bool = False
    """Whether second derivatives give exactly 0 on a constant at every sigma."""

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
        """The axes that have derivatives: those with a sigma above 0 and, if there are any such, a length above 1."""
        smoothed = [axis for axis, sigma in zip(self.axes, self.sigma) if sigma > 0]
        with self.context.at(self.key):
            if not smoothed:
                raise ValueError("a derivative needs a sigma above 0. Give one.")
        return [axis for axis in smoothed if not self.context.axes[axis].is_single] or smoothed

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
                factor = gaussian_factor(sigma, order, self.spec.truncate, radius, self.zero_sum)
                factors.append(factor * np.float64(scales[axis]) ** order if order else factor)
            placement.check_rank(self.context.axes, self.axes, [factor.size for factor in factors])
        return Stencil.product(factors, self.axes, [0] * len(self.axes))

    def smooth(self, source: Value, boundary: Boundary) -> Value:
        """Across holes, if the settings ask for that."""
        return self.context.graph.add(linear_step(self.context, self.spec, self.stencil(), boundary), source)

    def correlate(self, source: Value, along: Sequence[int] = ()) -> Value:
        """The source under the Gaussian, with one derivative along each of these axes. Holes spread."""
        step = plain_linear(self.context, self.spec, self.stencil(along), self.boundary)
        return self.context.graph.add(step, source)

    def derivative(self, source: Value, along: Sequence[int]) -> Value:
        """The same as `correlate`, but across holes if the settings ask for that."""
        if self.spec.nan == "propagate":
            return self.correlate(source, along)
        return derivative_across_holes(self, source, along)

    def differentiated(
        self, source: Value, along: Sequence[int], flat: Callable[[FittedGaussian, Value, Sequence[int]], Value]
    ) -> Value:
        """A derivative on any grid. `flat` takes a derivative of a Gaussian whose sigma is a number of pixels."""
        return flat(self, source, along)

    def meaning(self) -> dict[str, Any]:
        meaning: dict[str, Any] = {"axes": self.axes, "sigma": self.sigma, "truncate": self.spec.truncate}
        if any(radius is not None for radius in self.radius):
            meaning["radius"] = self.radius
        if self.derivatives != "pixel":
            meaning["derivatives"] = self.derivatives
        return meaning | filter_meaning(self.context, self.spec, self.axes)
