"""`beam`: brings a radio image, or each channel of a cube, to one resolution."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator, WithJsonSchema, model_validator
from pydantic.json_schema import SkipJsonSchema

from haloconv.base import limits
from haloconv.base.amounts import format_shape
from haloconv.inputs.conventions import beams
from haloconv.inputs.conventions.beams import Beam
from haloconv.inputs.model.description import FitsHeader
from haloconv.settings.fields import Angle, AnyCase, degrees
from haloconv.steps.band_limited import band_limited_gaussian, band_limited_shape
from haloconv.steps.channels import per_channel
from haloconv.steps.common_beam import common_beam
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.input_beams import (
    Planes,
    beam_of_values,
    channel_axes,
    has_size,
    header_of,
    sky_matrix_of,
    table_planes,
    units_of,
    wanted_along,
)
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import across_holes, filter_meaning, plain_linear
from haloconv.steps.resolution import Restored, inputs_of
from haloconv.steps.settings import AxisList, FilterSettings
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.layout import Array
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.program import Value
from haloconv_workers.steps.base import UnaryStep
from haloconv_workers.steps.unpack import Unpack

_ROUNDING = 1e-4
"""The share of a beam's variance by which headers and people round it."""
_LEAST_PIXELS = 1e-3
"""The least width of a real beam, in pixels. A flagged channel has a beam of 0, of NaN or of next to nothing."""
_POINT = Beam(0.0, 0.0, 0.0)
"""The beam of a model of the sky."""
_BLANK = Unpack(valid=(1, 0))
"""A step that makes a hole of every value, since none lies in its range."""


def _major(value: Any) -> float | str:
    return "common" if isinstance(value, str) and value.strip().lower() == "common" else degrees(value)


_Major = Annotated[
    Any,
    PlainValidator(_major),
    PlainSerializer(lambda major: major if major == "common" else f"{major!r}deg"),
    WithJsonSchema({"type": "string", "title": "angle with a unit"}),
]


class BeamSettings(FilterSettings):
    major: _Major
    """The new beam's full width at half maximum, as in `15arcsec`. `common` takes the smallest beam that holds those of
    all selected channels."""
    minor: Angle | None = None
    """The full width along the minor axis. By default the beam is round."""
    angle: Angle = 0.0
    """The position angle of the major axis, from north through east."""
    cutoff: Angle | None = None
    """Channels whose own beam has a longer major axis than this become holes."""
    per_beam: bool | None = None
    """Whether the values are per beam, as in Jy/beam, and so are rescaled. By default the header's `BUNIT` decides."""
    nan: Annotated[Literal["propagate", "interpolate", "preserve"], AnyCase] = "preserve"
    """Whether [NaN and nodata](filtering.md#nan-and-nodata) spread, are filled in, or stay as they are."""
    axes: SkipJsonSchema[AxisList] = None
    """This step refuses the key, so the manual and the schema leave it out."""

    @model_validator(mode="after")
    def _is_a_beam(self) -> Self:
        if self.axes is not None:
            raise JobError("a beam lies on the two celestial axes.", "Leave axes out.")
        if self.major == "common" and (self.minor is not None or self.angle):
            raise JobError("the common beam has its own minor axis and angle.", "Leave those keys out.")
        if any(isinstance(width, float) and width <= 0 for width in (self.major, self.minor, self.cutoff)):
            raise JobError("a beam's widths are more than 0.", "Give them as in 15arcsec.")
        if self.minor and self.minor > self.major:
            raise JobError("minor is larger than major.", "Swap them, and add 90deg to the angle.")
        return self


def _covariance(beam: Beam, to_pixels: Array) -> Array:
    """A beam's covariance in square pixels. The matrix `to_pixels` takes degrees east and north."""
    return to_pixels @ beam.covariance() @ to_pixels.T


def _difference(target: Array, own: Array) -> Array | None:
    """The covariance of the Gaussian that turns one beam into the other. None if the target doesn't hold it."""
    variances, directions = np.linalg.eigh(target - own)
    slack = _ROUNDING * np.trace(target) / 2
    if variances[0] < -slack:
        return None
    return directions * np.where(variances > slack, variances, 0) @ directions.T


def _origin(context: Context, source: Value) -> int:
    """The position of the input whose beam the source has: the input itself, or else one extra input."""
    inputs = inputs_of([source], context.graph.nodes)
    if len(inputs) > 1 and 0 not in inputs:
        raise JobError(
            "the step is given several extra inputs at once.", "Bring each to the beam, and then combine them."
        )
    return min(inputs, default=0)


def _input_beams(context: Context, origin: int, header: FitsHeader) -> Planes:
    """The beams of the selected planes. One beam for all has the key (0, 0) alone. Raises JobError."""
    if planes := table_planes(context, origin, wanted_along(context, channel_axes(context)[0])):
        return planes
    if header.by_keyword().get("CASAMBM") is True:
        raise JobError("it has a beam for each channel, but not their table.", "Give the FITS file that has it.")
    if (beam := beams.header_beam(header)) is None:
        raise JobError("its header states no beam.", "Add BMAJ, BMIN and BPA in degrees. A model needs BUNIT Jy/pixel.")
    return {(0, 0): beam}


def _usable(own: Planes, cutoff: float | None, least: float) -> dict[Beam, int]:
    """The beams that have a size and are within the cutoff, each with one of its channels."""
    # Tables hold their beams in float32.
    longest = (cutoff or math.inf) * (1 + 1e-6)
    return {beam: channel for (channel, _), beam in own.items() if has_size(beam, least) and beam.major <= longest}


def _check_any_usable(own: Planes, cutoff: float | None, least: float) -> None:
    if not (sized := _usable(own, None, least)):
        raise JobError("its beam has no size.", "Correct BMAJ and BMIN.")
    if not _usable(own, cutoff, least):
        raise JobError(f"even its smallest beam, {min(sized)}, is over the cutoff.", "Raise the cutoff.")


def _target(spec: BeamSettings, usable: dict[Beam, int]) -> Beam:
    if spec.major != "common":
        return Beam(spec.major, spec.minor or spec.major, spec.angle)
    if _POINT in usable:
        raise JobError("it is a model, so it has no beam for major: common to keep.", "Give the size of one.")
    return common_beam(usable)


def _rescales(spec: BeamSettings, header: FitsHeader) -> bool:
    """Tell if the values are per beam. Raises JobError."""
    if spec.per_beam is not None:
        return spec.per_beam
    if not str(header.by_keyword().get("BUNIT") or "").strip():
        raise JobError(
            "its header has no BUNIT to say whether the values are per beam.",
            "Give per_beam: true for Jy/beam, or false for K or MJy/sr.",
        )
    return beams.is_per_beam(header)


def _area_ratio(target: Beam, own: Beam, to_degrees: Array) -> float:
    """The factor that keeps a point source's peak at its flux. A model's values are per pixel."""
    if own == _POINT:
        return 2 * math.pi * beams.SIGMA_A_FWHM**2 * target.major * target.minor / abs(float(np.linalg.det(to_degrees)))
    return target.major * target.minor / (own.major * own.minor)


def _by_index(
    context: Context, axis: int | None, indices: Sequence[int], step_of: Callable[[int], UnaryStep]
) -> UnaryStep:
    steps = {index: step_of(index) for index in indices}
    if axis is None or len(set(steps.values())) == 1:
        return next(iter(steps.values()))
    return per_channel(context, axis, steps)


def _weights(target: Beam, usable: dict[Beam, int], to_pixels: Array, others: str) -> dict[Beam, Array]:
    """The weights that turn each usable beam into the target. Raises JobError.

    `others` names further remedies for a channel whose beam is too large. It is empty for an image with one beam.
    """
    differences = {}
    for beam, channel in usable.items():
        difference = _difference(_covariance(target, to_pixels), _covariance(beam, to_pixels))
        if difference is None:
            which = f"the beam of channel {channel}" if others else "its beam"
            widest = math.ceil(360_000 * max(max(other[:2]) for other in usable)) / 100
            raise JobError(
                f"{which}, {beam}, doesn't fit within {target}, and smoothing can't sharpen it.",
                f"A round beam with major: {widest:g}arcsec would do.{others}",
            )
        differences[beam] = difference
    shapes = list(map(band_limited_shape, differences.values()))
    if max(map(math.prod, shapes), default=0) > limits.WEIGHTS or sum(map(math.prod, shapes)) > limits.JOB_WEIGHTS:
        raise JobError(
            f"{target} needs {len(shapes):,} kernels of up to {format_shape(max(shapes))} voxels, which is over the "
            "limit.",
            "Check the unit, or select fewer channels.",
        )
    return {beam: band_limited_gaussian(difference) for beam, difference in differences.items()}


def _note_blank_channels(context: Context, own: Planes, usable: dict[Beam, int]) -> None:
    if blank := sorted({channel for (channel, _), beam in own.items() if beam not in usable}):
        context.notes.keeps_holes = True
        context.graph.corrects("0.3.0", "channels that have no beam were passed off as having the new one")
        context.notes.warnings.append(
            f"{context.where('')}: {len(blank):,} channels have no beam or are over the cutoff, the first being "
            f"{blank[0]}. They become holes."
        )


def _is_model(spec: BeamSettings, header: FitsHeader) -> bool:
    stated = beams.header_beam(header)
    is_smoothed = spec.per_beam is False and (header.has_beam_table or (stated is not None and stated.major > 0))
    return beams.is_model(header) and not is_smoothed


def _check_stored_channels(context: Context, source: Value) -> None:
    """Refuse a source whose channels are no longer those that a table of beams describes."""
    matrix = context.graph.grid(source).map.matrix
    if any(axis is not None and matrix[axis][axis] != 1 for axis in channel_axes(context)):
        raise JobError(
            "an earlier step has combined the channels, so the table of beams doesn't describe them.",
            "Put the step beam before that step.",
        )


def _build(context: Context, spec: BeamSettings) -> Built:
    source = context.source()
    with context.at(""):
        origin = _origin(context, source)
        name = context.extra_images[origin - 1].array.name if origin else context.volume
        if (header := header_of(context, origin)) is None:
            raise JobError(f"{name} has no FITS header to state its beam.", "Use convolve with a gaussian.")
        resolution = beam_of_values(context, [source], origin)
        if resolution == "unknown":
            raise JobError(
                "an earlier step has changed the resolution, or has mixed images whose beams differ.",
                "Bring each image to the beam first, and then filter or combine them.",
            )
        if resolution == "input" and header.has_beam_table:
            _check_stored_channels(context, source)
        with located(f"{context.where('')}: {name}"):
            sky, to_degrees = sky_matrix_of(context, source, context.fits_header() or header)
            to_pixels = np.linalg.inv(to_degrees)
            least = _LEAST_PIXELS / np.abs(to_pixels).max()
            was_model = _is_model(spec, header)
            if is_model := was_model and resolution == "input":
                own, usable = {(0, 0): _POINT}, {_POINT: 0}
            else:
                own = {(0, 0): resolution} if isinstance(resolution, Beam) else _input_beams(context, origin, header)
                _check_any_usable(own, spec.cutoff, least)
                usable = _usable(own, spec.cutoff, least)
            target = _target(spec, usable)
            others = " So would major: common, or a cutoff to leave such channels out." if len(own) > 1 else ""
            weights = _weights(target, usable, to_pixels, others)
            rescales = was_model or _rescales(spec, header)

    boundary = context.boundary(spec, sky)
    spectral, stokes = channel_axes(context)
    wanted = wanted_along(context, spectral)
    steps: dict[Beam, UnaryStep] = {}

    def add_steps(weights: dict[Beam, Array]) -> None:
        for beam, values in weights.items():
            scale = _area_ratio(target, beam, to_degrees) if rescales else 1
            stencil = Stencil.convolution(values * scale, sky, [0, 0])
            steps[beam] = across_holes(context, spec, plain_linear(context, spec, stencil, boundary))

    def whole_step(planes: Planes, channels: Sequence[int]) -> UnaryStep:
        def of_polarisation(polarisation: int) -> UnaryStep:
            def of_channel(channel: int) -> UnaryStep:
                return steps.get(planes.get((channel, polarisation)) or planes[0, 0], _BLANK)

            return _by_index(context, spectral, channels, of_channel)

        return _by_index(context, stokes, wanted_along(context, stokes), of_polarisation)

    def extend(channels: Sequence[int]) -> None:
        with context.at(""):
            beyond = table_planes(context, origin, channels) or {}
            sized = _usable(beyond, spec.cutoff, least)
            remedy = " A later filter reads that channel, so select it too, or give a cutoff to leave it out."
            add_steps(_weights(target, {beam: sized[beam] for beam in sized if beam not in steps}, to_pixels, remedy))
        _note_blank_channels(context, beyond, sized)
        if len(set((own | beyond).values())) > 1:
            context.graph.corrects("0.3.0", "channels beyond the selection were smoothed as if they had another's beam")
            context.graph.replace(result, whole_step(own | beyond, [*wanted, *channels]))

    add_steps(weights)
    _note_blank_channels(context, own, usable)
    if is_model and beams.has_beam(header):
        context.graph.corrects("0.3.0", "a model in values per pixel was taken to have its header's beam")
    result = context.graph.add(whole_step(own, wanted), source)
    unit = units_of(context).get(source, "")
    context.beams[result] = Restored(target, beams.restored_unit(unit) if was_model else unit)
    if header.has_beam_table and resolution == "input" and not is_model:
        context.beam_extensions[result] = extend
    digest = hashlib.sha256(repr((sorted(own.items()), to_degrees.round(15).tolist())).encode()).hexdigest()
    meaning = {"axes": sorted(sky), "beam": str(target), "degrees": list(target), "rescaled": rescales}
    if spec.cutoff is not None:
        meaning["cutoff"] = spec.cutoff
    return Built(result, meaning | {"beams_sha256": digest} | filter_meaning(context, spec, sky))


BEAM = StepKind(BeamSettings, _build, "Smooths a radio image, or each channel of a cube, to one restoring beam.")
