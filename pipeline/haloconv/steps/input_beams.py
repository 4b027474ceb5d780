"""The beams that the channels of a job's inputs have, and the check that no filter mixes different ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from haloconv.base.axes import label
from haloconv.inputs import beams
from haloconv.inputs.beams import Beam
from haloconv.inputs.description import FitsHeader
from haloconv.inputs.fits_axes import spectral_and_stokes
from haloconv.steps.context import Context
from haloconv.steps.resolution import inputs_of
from haloconv_workers.core.errors import JobError

Planes = dict[tuple[int, int], Beam]
"""Beams by the volume's stored channel and polarisation."""

_SAME_BEAM = 0.01
"""Beams whose variances differ by less than this share count as one. spectral-cube allows their areas as much."""
_LEAST_DEGREES = 1e-10
"""A flagged channel has a beam of 0, of NaN or of next to nothing."""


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
    """The beams of these channels in each selected polarisation, if the input has a table. Raises ValueError."""
    header = header_of(context, position)
    if header is None or (table := beams.read_table(header)) is None:
        return None
    stated = beams.table_beams(table)
    axes = channel_axes(context)
    # A table may give one beam for all channels, or for all polarisations.
    varies = [any(key[i] for key in stated) for i in range(2)]
    if any(is_varied and axis is None for is_varied, axis in zip(varies, axes)):
        raise ValueError("its table of beams has channels or polarisations that the header has no CTYPE for. Add it.")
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
                raise ValueError(f"its table of beams has no row for channel {channel}. Select the others.")
            found[channel, polarisation] = stated[key]
    return found


def has_size(beam: Beam, least: float) -> bool:
    """Whether a beam is wider than `least` degrees, and so is not that of a flagged channel."""
    return all(map(math.isfinite, beam)) and min(beam.major, beam.minor) > least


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


def _check_filter(context: Context, position: int, axis: int, reach: int, is_matched: bool) -> None:
    """Refuse one filter along the spectral axis of one input. `is_matched` says that `beam` comes before it."""
    channels = context.axes[axis].channels
    if channels is None or (is_matched and len(channels.wanted) == len(channels.stored)):
        return
    wanted = channels.wanted
    read = [channel for channel in channels.stored if min(wanted) - reach <= channel <= max(wanted) + reach]
    planes = table_planes(context, position, read) or {}
    # beam treats the channels beyond a selection as it does the first one.
    if (mixed := _first_mixed(planes, len(read) if is_matched else reach)) is None:
        return
    remedy = (
        "The step beam leaves out the channels beyond the selection, so run it as a job of its own."
        if is_matched
        else "Bring them to one first, with the step beam: {major: common}."
    )
    raise ValueError(
        f"a filter along {label(context.axes, axis)} would mix channels {mixed[0]} and {mixed[1]}, whose beams differ. "
        f"{remedy}"
    )


def check_spectral_filters(context: Context) -> None:
    """Refuse a filter along the spectral axis of a cube whose channels have different beams. Raises JobError."""
    ndim = len(context.axes)
    nodes = context.graph.nodes
    for step, sources in nodes:
        reach = step.reach(ndim)
        filtered = [axis for axis in range(ndim) if reach[axis] and context.axes[axis].channels]
        if not filtered or (spectral := channel_axes(context)[0]) not in filtered:
            continue
        unmatched = inputs_of(sources, nodes, context.beams)
        for position in sorted(inputs_of(sources, nodes)):
            try:
                _check_filter(context, position, spectral, reach[spectral], position not in unmatched)
            except ValueError as error:
                name = context.extra_images[position - 1].array.name if position else context.volume
                raise JobError(f"{context.place('steps')}: {name}: {error}") from None
