"""The beams that the channels of a job's inputs have, and the beam and unit of what is computed from them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from haloconv.axes.axis import label
from haloconv.inputs.conventions import beams
from haloconv.inputs.conventions.beams import Beam
from haloconv.inputs.conventions.fits_axes import sky_matrix, spectral_and_stokes
from haloconv.inputs.model.description import FitsHeader
from haloconv.steps.context import Context
from haloconv.steps.resolution import PointSource, Resolution, Restored, ancestors_of, beam_of, inputs_of
from haloconv.steps.sums import follow_units, stated_unit
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.layout import Array
from haloconv_workers.program import INPUT, Value

Planes = dict[tuple[int, int], Beam]
"""Beams by the volume's stored channel and polarisation."""

_SAME_BEAM = 0.01
"""Beams whose variances differ by less than this share count as one. spectral-cube allows their areas as much."""
_LEAST_DEGREES = 1e-10
"""The least width of a real beam. A flagged channel has a beam of 0, of NaN or of next to nothing."""


def header_of(context: Context, position: int) -> FitsHeader | None:
    """The header of the input, or of the extra input at this position after it."""
    return context.extra_images[position - 1].description.fits if position else context.fits_header()


def channel_axes(context: Context) -> tuple[int | None, int | None]:
    """The volume's spectral and Stokes axes."""
    header = context.fits_header()
    return spectral_and_stokes(header.by_keyword() if header else {}, len(context.axes))


def wanted_along(context: Context, axis: int | None) -> tuple[int, ...]:
    """The stored indices along a spectral or Stokes axis that are in the output."""
    channels = None if axis is None else context.axes[axis].channels
    return channels.wanted if channels else (0,)


def _own_indices(context: Context, position: int, header: FitsHeader) -> list[Sequence[int] | None]:
    """For an extra input's spectral and Stokes axes, the stored indices that its own selection leaves."""
    if not position:
        return [None, None]
    image = context.extra_images[position - 1]
    axes = spectral_and_stokes(header.by_keyword(), len(image.axes))
    return [None if axis is None else image.indices(axis) for axis in axes]


def table_planes(context: Context, position: int, channels: Sequence[int]) -> Planes | None:
    """The beams of these channels in each selected polarisation, if the input has a table. Raises JobError."""
    header = header_of(context, position)
    if header is None or (table := beams.read_table(header)) is None:
        return None
    stated = beams.table_beams(table)
    axes = channel_axes(context)
    # A table may give one beam for all channels, or for all polarisations.
    varies = [any(key[i] for key in stated) for i in range(2)]
    if any(is_varied and axis is None for is_varied, axis in zip(varies, axes)):
        raise JobError("its table of beams has channels or polarisations that the header has no CTYPE for.", "Add it.")
    own = _own_indices(context, position, header)

    def row(part: int, index: int) -> int:
        if not varies[part]:
            return 0
        # An extra input with one plane along an axis goes with each of the input's.
        return indices[min(index, len(indices) - 1)] if (indices := own[part]) else index

    found = {}
    for channel in channels:
        for polarisation in wanted_along(context, axes[1]):
            key = row(0, channel), row(1, polarisation)
            if key not in stated:
                raise JobError(f"its table of beams has no row for channel {channel}.", "Select the others.")
            found[channel, polarisation] = stated[key]
    return found


def has_size(beam: Beam, least: float) -> bool:
    """Tell if a beam is wider than `least` degrees, and so is not that of a flagged channel."""
    return all(map(math.isfinite, beam)) and min(beam.major, beam.minor) > least


def _is_same(first: Beam, second: Beam) -> bool:
    own = first.covariance()
    return bool(np.abs(own - second.covariance()).max() <= _SAME_BEAM * np.trace(own) / 2)


def _stated_beams(context: Context, position: int) -> Planes:
    """The beams that an input states for its selected planes. One beam for all has the key (0, 0) alone."""
    header = header_of(context, position)
    if header is None or beams.is_model(header):
        return {}
    try:
        planes = table_planes(context, position, wanted_along(context, channel_axes(context)[0]))
    except ValueError:
        # Only a step that needs each channel's beam refuses a table that doesn't give it.
        planes = None
    planes = planes or ({(0, 0): beam} if (beam := beams.header_beam(header)) else {})
    return {key: beam for key, beam in planes.items() if has_size(beam, _LEAST_DEGREES)}


def _agree(first: Planes, second: Planes) -> bool:
    """Tell if two images both state beams, and those are the same in each plane."""
    if len(first) > 1 and len(second) > 1:
        return all(_is_same(beam, second[key]) for key, beam in first.items() if key in second)
    return bool(first and second) and all(_is_same(a, b) for a in first.values() for b in second.values())


def _unit_of(context: Context, position: int) -> str:
    return stated_unit(context.extra_images[position - 1]) if position else context.unit


def beam_of_values(context: Context, values: Sequence[Value], origin: int = 0) -> Beam | Literal["input", "unknown"]:
    """The beam that all these values have. "input" stands for the beams of the input at the position `origin`."""
    header = context.header
    has_beam = header is not None and beams.has_beam(header)
    if header and (has_beam or context.extra_images):
        context.notes.reads_header = True
    own = _stated_beams(context, origin) if origin or has_beam else {}
    used = ancestors_of(values, context.graph.nodes, context.beams)
    known = [result.beam for value, result in context.beams.items() if value in used]

    def shown(planes: Planes) -> PointSource:
        """How a point source looks under these beams. Beams that differ only by rounding count as one."""
        width = max(beam.major for beam in planes.values())
        if same := next((beam for beam in known if _agree(planes, {(0, 0): beam})), None):
            return PointSource(same, width)
        if _agree(planes, own):
            return PointSource("input", width)
        if len(distinct := set(planes.values())) > 1:
            return PointSource("unknown", width)
        known.extend(distinct)
        return PointSource(known[-1], width)

    given = {value: PointSource(result.beam, result.beam.major) for value, result in context.beams.items()}
    # CASA's residual states neither a beam nor a unit.
    beamless = PointSource("input" if has_beam or _unit_of(context, origin) else "unstated")
    given[Value(INPUT, origin)] = shown(own) if own else beamless
    for position in sorted({*range(1, 1 + len(context.extra_images))} - {origin}):
        if planes := _stated_beams(context, position):
            role: Literal["image", "factor"] = "image" if _unit_of(context, position) else "factor"
            given[Value(INPUT, position)] = shown(planes)._replace(role=role)
        elif own and (other := header_of(context, position)) and beams.is_model(other):
            given[Value(INPUT, position)] = PointSource("unknown", role="factor")
    return beam_of(values, context.graph.nodes, given, context.axes)


def units_of(context: Context) -> dict[Value, str]:
    """The unit of each value so far, where it is known. Raises JobError for a sum of different units."""
    stated = {Value(INPUT, position): _unit_of(context, position) for position in range(1 + len(context.extra_images))}
    return follow_units(context.graph.nodes, stated | {value: own.unit for value, own in context.beams.items()})


def result_resolution(context: Context, values: Sequence[Value]) -> Resolution:
    """The beam and the unit of a job's results. Raises JobError for a sum of different units."""
    units = units_of(context)
    beam = beam_of_values(context, values)
    if not isinstance(beam, Beam):
        return beam
    found = {units.get(value, "") for value in values}
    return Restored(beam, found.pop() if len(found) == 1 else "")


def _first_mixed(planes: Planes, reach: int) -> tuple[int, int] | None:
    """Two channels with different beams that a filter of this reach would combine."""
    for polarisation in {polarisation for _, polarisation in planes}:
        sized = {c: beam for (c, p), beam in planes.items() if p == polarisation and has_size(beam, _LEAST_DEGREES)}
        channels = np.array(sorted(sized))
        covariances = np.array([sized[channel].covariance() for channel in channels]).reshape(-1, 2, 2)
        allowed = _SAME_BEAM * np.trace(covariances, axis1=1, axis2=2) / 2
        for shift in range(1, min(2 * reach + 1, len(channels))):
            differs = np.abs(covariances[shift:] - covariances[:-shift]).max(axis=(1, 2)) > allowed[shift:]
            if len(mixed := np.flatnonzero(differs & (channels[shift:] - channels[:-shift] <= 2 * reach))):
                return int(channels[mixed[0]]), int(channels[mixed[0] + shift])
    return None


def _near_selection(context: Context, axis: int, reach: int, wraps: bool) -> list[int]:
    """The stored channels within this reach of the selected ones."""
    channels = context.axes[axis].channels
    assert channels is not None
    near = range(min(channels.wanted) - reach, max(channels.wanted) + reach + 1)
    return sorted({index % len(channels.names) if wraps else index for index in near} & set(channels.stored))


def _check_filter(context: Context, position: int, axis: int, reach: int, wraps: bool) -> None:
    """Refuse one filter along the spectral axis of an input that has not been brought to one beam."""
    if (header := header_of(context, position)) is None or beams.is_model(header):
        return
    planes = table_planes(context, position, _near_selection(context, axis, reach, wraps)) or {}
    if mixed := _first_mixed(planes, reach):
        raise JobError(
            f"a filter along {label(context.axes, axis)} would mix channels {mixed[0]} and {mixed[1]}, whose beams "
            "differ.",
            "Bring them to one first, with the step beam: {major: common}.",
        )


def check_one_beam(context: Context, source: Value, axes: Sequence[int]) -> None:
    """Refuse to combine the selected channels of a cube along one of these axes, unless they have one beam."""
    if not any(context.axes[axis].channels for axis in axes) or (axis := channel_axes(context)[0]) not in axes:
        return
    on_input = dataclasses.replace(context, axes=context.graph.grid(Value(INPUT)).axes)
    for position in sorted(inputs_of([source], context.graph.nodes, context.beams)):
        planes = _stated_beams(on_input, position)
        first_of_polarisation: dict[int, int] = {}
        for (channel, polarisation), beam in planes.items():
            first = first_of_polarisation.setdefault(polarisation, channel)
            if not _is_same(planes[first, polarisation], beam):
                raise JobError(
                    f"it combines channels along {label(context.axes, axis or 0)}, but the beams of channels {first} "
                    f"and {channel} differ.",
                    "Bring them to one first, with the step beam: {major: common}.",
                    context.where(""),
                )


def sky_matrix_of(context: Context, source: Value, header: FitsHeader) -> tuple[list[int], Array]:
    """A value's two axes on the sky, and the degrees east and north that one of its pixels leads along each.

    `header` describes the input's grid.
    """
    sky, to_degrees = sky_matrix(header.by_keyword(), len(context.axes))
    scales = np.array(context.graph.grid(source).map.matrix)[np.ix_(sky, sky)]
    return sky, to_degrees if np.array_equal(scales, np.eye(2)) else to_degrees @ scales


def fit_spectral_filters(context: Context) -> None:
    """Make sure that each filter along the spectral axis reads channels of one beam. Raises JobError.

    A `beam` step before such a filter is extended to the channels beyond the selection that the filter reads.
    """
    ndim = len(context.axes)
    nodes = context.graph.nodes
    margins = [0] * len(nodes)
    wraps = False
    spectral = None
    for number, (step, sources) in reversed(list(enumerate(nodes))):
        reach = step.reach(ndim)
        margin = margins[number]
        filtered = [axis for axis in range(ndim) if reach[axis] and context.axes[axis].channels]
        if filtered and (axis := channel_axes(context)[0]) is not None and axis in filtered:
            spectral = axis
            margin += reach[axis]
            wraps |= step.wraps(ndim)[axis]
            for position in sorted(inputs_of(sources, nodes, context.beams)):
                name = context.extra_images[position - 1].array.name if position else context.volume
                with located(f"{context.where('steps')}: {name}"):
                    _check_filter(context, position, axis, reach[axis], wraps)
        for source in sources:
            if source.node != INPUT:
                margins[source.node] = max(margins[source.node], margin)
    for result, extend in context.beam_extensions.items():
        if spectral is not None and margins[result.node]:
            near = _near_selection(context, spectral, margins[result.node], wraps)
            if beyond := sorted(set(near) - set(wanted_along(context, spectral))):
                extend(beyond)
