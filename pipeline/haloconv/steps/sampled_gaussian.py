"""Sampled Gaussians and their derivatives, as `scipy.ndimage` defines them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes import ground, per_axis
from haloconv.axes.axis import label
from haloconv.axes.units import Quantity
from haloconv.steps.context import Context
from haloconv.steps.gaussian_factor import gaussian_factor
from haloconv.steps.linear import filter_meaning, fitted_sizes, linear_step, plain_linear
from haloconv.steps.settings import GaussianWidthSettings, SmoothSettings
from haloconv.steps.sphere import Globe, mean_across_holes
from haloconv.steps.sphere_gaussian import gaussian_passes, per_metre
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.program import Value
from haloconv_workers.steps.sphere_gaussian import Width

FWHM_IN_SIGMAS = math.sqrt(8 * math.log(2))
_DIFFERENCING_SIGMA = 1.0
"""The sigma, in pixels, of the flat part that takes the derivatives of a Gaussian on the Earth.

The rest of that Gaussian only smooths.
"""
_MOST_NARROWING = 4
"""Holes are filled for pixels up to this many times narrower than the widest, as they are at 75 degrees."""


def _pixels_a_unit(context: Context, chosen: Sequence[int], in_metres: bool) -> dict[int, float]:
    """The pixels in one unit of length, by axis. Axes that measure the same thing use the last one's unit."""
    spacings = {}
    for axis in sorted(chosen):
        if (spacing := context.axes[axis].spacing) is None:
            raise JobError(
                f"physical needs a voxel size, and {context.volume} has none for axis {label(context.axes, axis)}.",
                "Give input.voxel_size, or use pixel or normalized.",
            )
        spacings[axis] = (in_metres and context.axes[axis].ground_size) or spacing
    units = [ground.METRE] * in_metres + [Quantity(1, spacing.unit) for spacing in reversed(spacings.values())]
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
    """The sigmas in pixels. For an axis in `widths`, this is the least sigma at any latitude."""
    radius: list[float | None]
    derivatives: str = "pixel"
    zero_sum: bool = False
    """True if second derivatives give exactly 0 on a constant at every sigma."""
    widths: Mapping[int, Width] = {}
    """By axis, the sigmas that are distances on the Earth, if their number of pixels differs with the latitude."""

    @classmethod
    def of(cls, context: Context, spec: SmoothSettings, key: str, in_sigmas: float = 1.0) -> FittedGaussian:
        """Fit the Gaussian whose width is under `key`. That width is `in_sigmas` sigmas."""
        chosen, pixels, distances = fitted_sizes(context, spec, key)
        radius = []
        widths = {}
        for axis, size in zip(chosen, context.line_up(spec, "radius", chosen, None)):
            with context.at("radius"):
                if axis not in distances:
                    radius.append(size and per_axis.in_pixels(context.axes, axis, size, context.volume))
                    continue
                metres = ground.in_metres(context.axes, axis, size)
                if size is not None and metres is None:
                    raise JobError("the width is a distance on the Earth.", "Give the radius as one too, or truncate.")
            sigma = distances[axis] / in_sigmas
            widths[axis] = Width(sigma, metres / sigma if metres else spec.truncate)
            radius.append(None)
        return cls(context, spec, key, chosen, [size / in_sigmas for size in pixels], radius, widths=widths)

    @classmethod
    def of_width(cls, context: Context, spec: GaussianWidthSettings) -> FittedGaussian:
        """Fit the Gaussian that the keys `sigma` or `fwhm`, and `derivatives`, describe."""
        fitted = cls.of(context, spec, "sigma") if spec.fwhm is None else cls.of(context, spec, "fwhm", FWHM_IN_SIGMAS)
        return fitted._replace(derivatives=spec.derivatives)

    @property
    def boundary(self) -> Boundary:
        return self.context.boundary(self.spec, self.axes)

    def smoothed_axes(self) -> list[int]:
        """The axes that have derivatives: those with a sigma above 0 and, if there are any such, a length above 1."""
        smoothed = [axis for axis, sigma in zip(self.axes, self.sigma) if sigma > 0]
        with self.context.at(self.key):
            if not smoothed:
                raise JobError("a derivative needs a sigma above 0.", "Give one.")
        return [axis for axis in smoothed if not self.context.axes[axis].is_single] or smoothed

    def _with_sigma(self, by_axis: Mapping[int, float]) -> FittedGaussian:
        return self._replace(sigma=[by_axis.get(axis, sigma) for axis, sigma in zip(self.axes, self.sigma)])

    def _scales(self, axes: Sequence[int]) -> dict[int, float]:
        """What a derivative per pixel is multiplied by, along each of these axes, where the grid is flat."""
        if self.derivatives != "physical":
            is_normalized = self.derivatives == "normalized"
            return {axis: sigma if is_normalized else 1.0 for axis, sigma in zip(self.axes, self.sigma)}
        own = self.context.axes
        smoothed = [own[axis] for axis, sigma in zip(self.axes, self.sigma) if sigma]
        in_metres = any(axis.is_on_earth or axis.is_on_map for axis in smoothed)
        measured = [axis for axis in self.axes if axis in axes or own[axis].spacing]
        with self.context.at("derivatives"):
            for axis in axes:
                per_axis.check_unskewed(own, axis)
            scales = _pixels_a_unit(self.context, measured, in_metres)
            if any(scales[axis] != _pixels_a_unit(self.context, measured, False)[axis] for axis in axes):
                self.context.graph.corrects("0.3.0", "physical derivatives on the Earth were not per metre")
        return {axis: -scale if own[axis].falls else scale for axis, scale in scales.items()}

    def stencil(self, along: Sequence[int] = ()) -> Stencil:
        """The Gaussian's stencil, with one derivative along each of these axes, which may repeat."""
        scales = self._scales(along)
        factors = []
        with self.context.at(self.key):
            for axis, sigma, radius in zip(self.axes, self.sigma, self.radius):
                order = along.count(axis) if sigma else 0
                factor = gaussian_factor(sigma, order, self.spec.truncate, radius, self.zero_sum)
                factors.append(factor * np.float64(scales[axis]) ** order if order else factor)
            per_axis.check_rank(self.context.axes, self.axes, [factor.size for factor in factors])
        return Stencil.product(factors, self.axes, [0] * len(self.axes))

    def _on_earth(self, source: Value, boundary: Boundary, widths: Mapping[int, Width]) -> Value:
        """The source smoothed by these widths alone. Holes spread."""
        globe = Globe.of(self.context)
        passes = gaussian_passes(globe, widths, boundary)
        globe.check(self.spec, self.key, passes)
        return globe.through(source, passes, boundary)

    def _mean(self, source: Value, boundary: Boundary) -> Value:
        """The source smoothed along all the axes, of which some are in `widths`. Holes spread."""
        flat = self._with_sigma(dict.fromkeys(self.widths, 0.0)).stencil()
        if flat.size > 1:
            source = self.context.graph.add(plain_linear(self.context, self.spec, flat, boundary), source)
        return self._on_earth(source, boundary, self.widths)

    def smooth(self, source: Value, boundary: Boundary) -> Value:
        """Smooth the source, across its holes if the settings ask for that."""
        if self.widths:
            return mean_across_holes(self.context, self.spec, source, boundary, self._mean)
        return self.context.graph.add(linear_step(self.context, self.spec, self.stencil(), boundary), source)

    def _filling_holes(self) -> FittedGaussian:
        """The Gaussian for a part of a step, which leaves it to the step to put the holes back."""
        nan = "propagate" if self.spec.nan == "propagate" else "interpolate"
        return self._replace(spec=self.spec.model_copy(update={"nan": nan}))

    def correlate(self, source: Value, along: Sequence[int] = ()) -> Value:
        """The source under the Gaussian, with one derivative along each of these axes. Holes should be filled first.

        If the Gaussian has `widths`, `along` must be empty. `differentiated` sees to that.
        """
        if self.widths:
            return self._filling_holes().smooth(source, self.boundary)
        step = plain_linear(self.context, self.spec, self.stencil(along), self.boundary)
        return self.context.graph.add(step, source)

    def _per_metre_axes(self, along: Sequence[int]) -> list[int]:
        """The smoothed axes along which a derivative's scale differs with the latitude, if `along` has one of them."""
        if self.derivatives == "physical":
            with self.context.at("derivatives"):
                if not [axis for axis in along if ground.is_on_earth(self.context.axes, axis)]:
                    return []
            self.context.graph.corrects("0.3.0", "physical derivatives on the Earth were not per metre")
            return [axis for axis, sigma in zip(self.axes, self.sigma) if sigma and self.context.axes[axis].is_on_earth]
        return list(self.widths) if self.derivatives == "normalized" and self.widths.keys() & set(along) else []

    def _factor(self, along: Sequence[int], measured: Sequence[int]) -> float:
        """The part of a derivative's scale that is the same at every latitude."""
        scales = self._scales([axis for axis in along if axis not in measured])
        for axis in measured:
            own = self.context.axes[axis]
            is_physical = self.derivatives == "physical"
            # `per_metre` points north and toward later columns. Only a physical derivative follows the coordinates.
            is_reversed = own.falls and is_physical == (own.parallels is None)
            scales[axis] = (1 if is_physical else self.widths[axis].sigma) * (-1 if is_reversed else 1)
        return math.prod(scales[axis] for axis in along)

    def differentiated(
        self, source: Value, along: Sequence[int], flat: Callable[[FittedGaussian, Value, Sequence[int]], Value]
    ) -> Value:
        """A derivative on any grid. `flat` takes a derivative of a Gaussian whose sigma is a number of pixels."""
        context = self.context
        is_directed = self.derivatives == "physical" and hasattr(self.spec, "order")
        if is_directed and sum(context.axes[axis].falls for axis in along) % 2:
            context.graph.corrects("0.3.0", "a physical derivative pointed against a falling coordinate")
        sigmas = dict(zip(self.axes, self.sigma))
        if self.widths and not along:
            narrowest = {axis: ground.pixel_sizes(context.axes, axis).min() for axis in self.widths}
            most = {axis: width.sigma / max(narrowest[axis], 1e-9) for axis, width in self.widths.items()}
            filling = {axis: min(most[axis], _MOST_NARROWING * sigmas[axis]) for axis in self.widths}
            return flat(self._with_sigma(filling), source, along)

        taken = {axis: min(sigmas[axis], _DIFFERENCING_SIGMA) for axis in self.widths}
        rest = {axis: width._replace(taken=taken[axis] ** 2) for axis, width in self.widths.items()}
        narrow = self._with_sigma(taken)._replace(widths={})
        # To smooth first is right even at a pole. But it would bend slopes at holes, and second derivatives would
        # magnify its rounding.
        if rest and len(along) == 1 and self.spec.nan == "propagate":
            source = self._on_earth(source, self.boundary, rest)
            rest = {}
        if measured := self._per_metre_axes(along):
            globe = Globe.of(context)
            # The narrow pixels near a pole would magnify any share of a constant that the weights let through.
            per_pixel = functools.partial(flat, narrow._replace(derivatives="pixel", zero_sum=True), source)
            row_sigma = (sigmas | taken).get(globe.row_axis, 0.0)
            result = per_metre(globe, per_pixel, along, measured, row_sigma, self._factor(along, measured))
        else:
            result = flat(narrow, source, along)
        if not rest:
            return result
        beyond = self.boundary.with_cval(math.nan if math.isnan(self.boundary.cval) else 0.0)
        smoothing = functools.partial(self._on_earth, widths=rest)
        return mean_across_holes(context, self._filling_holes().spec, result, beyond, smoothing)

    def meaning(self) -> dict[str, Any]:
        meaning: dict[str, Any] = {"axes": self.axes, "sigma": self.sigma, "truncate": self.spec.truncate}
        if any(radius is not None for radius in self.radius):
            meaning["radius"] = self.radius
        if self.widths and self.spec.radius is not None:
            meaning["truncate_on_earth"] = [width.truncate for width in self.widths.values()]
        if self.widths:
            meaning["sigma_m"] = [self.widths[axis].sigma if axis in self.widths else None for axis in self.axes]
        if self.derivatives != "pixel":
            meaning["derivatives"] = self.derivatives
        return meaning | filter_meaning(self.context, self.spec, self.axes)
