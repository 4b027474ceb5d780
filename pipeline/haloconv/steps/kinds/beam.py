"""`beam`: brings a radio image, or each channel of a cube, to one resolution."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import model_validator

from haloconv.base import limits
from haloconv.base.units import format_shape
from haloconv.inputs import beams, fits_axes
from haloconv.inputs.beams import Beam
from haloconv.inputs.description import FitsHeader
from haloconv.settings.fields import Angle, AnyCase
from haloconv.steps.band_limited import band_limited_gaussian, band_limited_shape
from haloconv.steps.channels import per_channel
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import across_holes, filter_meaning, plain_linear
from haloconv.steps.settings import FilterSettings
from haloconv_workers.core.layout import Array
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.steps.base import UnaryStep

_SIGMA_A_FWHM = 1 / math.sqrt(8 * math.log(2))
_ROUNDING = 1e-4
"""The share of a beam's variance by which headers and people round it."""
_LEAST_PIXELS = 1e-3
"""A flagged channel has a beam of 0, of NaN or of next to nothing."""


class BeamSettings(FilterSettings):
    major: Angle
    """The full width at half maximum to reach, with its unit."""
    minor: Angle | None = None
    """By default the beam is round."""
    angle: Angle = 0.0
    """The major axis's position angle, from north through east."""
    nan: Annotated[Literal["propagate", "interpolate", "preserve"], AnyCase] = "preserve"
    """By default blanked pixels stay blank, and don't spread."""

    @model_validator(mode="after")
    def _is_a_beam(self) -> Self:
        if self.axes is not None:
            raise ValueError("a beam lies on the two celestial axes. Leave axes out.")
        if self.major <= 0 or (self.minor is not None and self.minor <= 0):
            raise ValueError("a beam's widths are more than 0. Give them as in 15arcsec.")
        if self.minor and self.minor > self.major:
            raise ValueError("minor is larger than major. Swap them, and add 90deg to the angle.")
        return self


def _covariance(beam: Beam, to_pixels: Array) -> Array:
    """In square pixels. `to_pixels` takes degrees east and north."""
    east, north = math.sin(math.radians(beam.angle)), math.cos(math.radians(beam.angle))
    half_axes = _SIGMA_A_FWHM * np.array(
        [[east * beam.major, north * beam.minor], [north * beam.major, -east * beam.minor]]
    )
    return (to_pixels @ half_axes) @ (to_pixels @ half_axes).T


def _difference(target: Array, own: Array) -> Array | None:
    """The covariance of the Gaussian that turns one beam into the other. None if the target doesn't hold it."""
    variances, directions = np.linalg.eigh(target - own)
    slack = _ROUNDING * np.trace(target) / 2
    if variances[0] < -slack:
        return None
    return directions * np.where(variances > slack, variances, 0) @ directions.T


def _wanted(context: Context, axis: int | None) -> tuple[int, ...]:
    channels = None if axis is None else context.axes[axis].channels
    return channels.wanted if channels else (0,)


def _input_beams(context: Context, header: FitsHeader) -> dict[tuple[int, int], Beam]:
    """By channel and polarisation, for those that are selected. One beam for all has the key (0, 0) alone."""
    table = beams.read_table(header)
    if table is None:
        if header.by_keyword().get("CASAMBM") is True:
            raise ValueError("it has a beam for each channel, but not their table. Give the FITS file that has it.")
        if (beam := beams.header_beam(header)) is None:
            raise ValueError("its header states no beam. Add BMAJ, BMIN and BPA, in degrees.")
        return {(0, 0): beam}
    stated = beams.table_beams(table)
    spectral, stokes = fits_axes.spectral_and_stokes(header.by_keyword(), len(context.axes))
    # A table may give one beam for all channels, or for all polarisations.
    by_channel, by_polarisation = (any(key[i] for key in stated) for i in range(2))
    if (by_channel and spectral is None) or (by_polarisation and stokes is None):
        raise ValueError("its table of beams has channels or polarisations that the header has no CTYPE for. Add it.")
    found = {}
    for channel in _wanted(context, spectral):
        for polarisation in _wanted(context, stokes):
            key = channel if by_channel else 0, polarisation if by_polarisation else 0
            if key not in stated:
                raise ValueError(f"its table of beams has no row for channel {channel}. Select the others.")
            found[channel, polarisation] = stated[key]
    return found


def _by_index(context: Context, axis: int | None, step_of: Callable[[int], UnaryStep]) -> UnaryStep:
    steps = {index: step_of(index) for index in _wanted(context, axis)}
    if axis is None or len(set(steps.values())) == 1:
        return next(iter(steps.values()))
    return per_channel(context, axis, steps)


def _weights(target: Beam, own: Mapping[tuple[int, int], Beam], to_pixels: Array) -> dict[Beam, Array]:
    """For each of the beams that is usable. Raises ValueError."""
    least = _LEAST_PIXELS / np.abs(to_pixels).max()
    usable = {beam: key for key, beam in own.items() if all(map(math.isfinite, beam)) and min(beam[:2]) > least}
    if not usable:
        raise ValueError("its beam has no size. Correct BMAJ and BMIN.")
    differences = {}
    for beam, (channel, _) in usable.items():
        difference = _difference(_covariance(target, to_pixels), _covariance(beam, to_pixels))
        if difference is None:
            which = f"the beam of channel {channel}" if len(own) > 1 else "its beam"
            widest = math.ceil(360_000 * max(max(other[:2]) for other in usable)) / 100
            raise ValueError(
                f"{which}, {beam}, doesn't fit within {target}, and smoothing can't sharpen it. A round beam with "
                f"major: {widest:g}arcsec would do."
            )
        differences[beam] = difference
    shapes = list(map(band_limited_shape, differences.values()))
    if max(map(math.prod, shapes)) > limits.WEIGHTS or sum(map(math.prod, shapes)) > limits.JOB_WEIGHTS:
        raise ValueError(
            f"{target} needs {len(shapes):,} sets of up to {format_shape(max(shapes))} weights, which is over the "
            "limit. Check the unit, or select fewer channels."
        )
    return {beam: band_limited_gaussian(difference) for beam, difference in differences.items()}


def _build(context: Context, spec: BeamSettings) -> Built:
    source = context.source()
    target = Beam(spec.major, spec.minor or spec.major, spec.angle)
    header = context.fits_header()
    resolution = context.resolution([source])
    with context.at(""):
        if header is None:
            raise ValueError(f"{context.volume} has no FITS header to state its beam. Use convolve with a gaussian.")
        if resolution == "unknown":
            raise ValueError("an earlier step has changed the resolution. Put beam before the filters.")
        try:
            sky, to_degrees = fits_axes.sky_matrix(header.by_keyword(), len(context.axes))
            own = {(0, 0): resolution} if isinstance(resolution, Beam) else _input_beams(context, header)
            weights = _weights(target, own, np.linalg.inv(to_degrees))
        except ValueError as error:
            raise ValueError(f"{context.volume}: {error}") from None

    rescales = beams.is_per_beam(header)
    boundary = context.boundary(spec, sky)

    def convolution(values: Array) -> UnaryStep:
        stencil = Stencil.convolution(values, sky, [0, 0])
        return across_holes(context, spec, plain_linear(context, spec, stencil, boundary))

    steps = {}
    for beam, values in weights.items():
        scale = target.major * target.minor / (beam.major * beam.minor) if rescales else 1
        steps[beam] = convolution(scale * values)
    unchanged = convolution(np.ones((1, 1)))
    spectral, stokes = fits_axes.spectral_and_stokes(header.by_keyword(), len(context.axes))

    def plane(channel: int, polarisation: int) -> UnaryStep:
        return steps.get(own[channel, polarisation] if len(own) > 1 else next(iter(own.values())), unchanged)

    step = _by_index(context, stokes, lambda p: _by_index(context, spectral, lambda channel: plane(channel, p)))
    if flagged := sorted({channel for (channel, _), beam in own.items() if beam not in steps}):
        context.notes.warnings.append(
            f"{context.place('')}: {len(flagged):,} channels have no beam, the first being {flagged[0]}. They are "
            "left as they are."
        )
    if "BUNIT" not in header.by_keyword():
        context.notes.warnings.append(
            f"{context.place('')}: {context.volume} has no BUNIT, so it is not rescaled. If it is in Jy/beam, add that."
        )
    result = context.graph.add(step, source)
    context.beams[result] = target
    digest = hashlib.sha256(repr((sorted(own.items()), to_degrees.round(15).tolist())).encode()).hexdigest()
    meaning = {"axes": sorted(sky), "beam": str(target), "degrees": list(target), "rescaled": rescales}
    return Built(result, meaning | {"beams_sha256": digest} | filter_meaning(context, spec, sky))


BEAM = StepKind(BeamSettings, _build)
