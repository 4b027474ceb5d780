"""Finds the range of values in which a viewer should show each channel of a result, from a sample of its chunks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from haloconv.array_io.array import IoResources
from haloconv.array_io.zarr.reader import careful_reader
from haloconv.outputs.image import Level
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, ceil_div

_SAMPLED_BYTES = 256 << 20
"""The most bytes that are decoded for all channels together."""
_CHUNKS_PER_CHANNEL = 8
_VALUES_PER_CHUNK = 1 << 14
_PERCENTILES = 0.1, 99.9

Window = dict[str, float]


def _window(values: Array) -> Window:
    if not values.size:
        return {"min": 0.0, "max": 1.0, "start": 0.0, "end": 1.0}
    low, high = float(values.min()), float(values.max())
    start, end = map(float, np.percentile(values, _PERCENTILES))
    if start == end:
        # If nearly all values are equal, the window must span the few that differ.
        start, end = low, high
    if start == end:
        end = high = start + max(1.0, abs(start))
    return {"min": low, "max": high, "start": start, "end": end}


def _sample(level: Level, io: IoResources, channel_axis: int | None, channel: int, rng: np.random.Generator) -> Array:
    """The finite values of part of one chunk, without its holes."""
    array = level.array
    spans = []
    for axis, (length, size) in enumerate(zip(array.shape, array.chunks)):
        start = size * int(rng.integers(ceil_div(length, size)))
        spans.append((channel, channel + 1) if axis == channel_axis else (start, min(length, start + size)))
    region = Region.of(spans)
    careful_reader(array, io)(region, values := np.empty(region.shape, array.dtype))
    # An odd stride doesn't fall into step with the rows of a chunk.
    stride = (values.size // _VALUES_PER_CHUNK) | 1
    values = values.ravel()[::stride]
    values = values if level.hole is None else values[values != level.hole]
    values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
    return values[np.isfinite(values)]


def sampled_windows(levels: Sequence[Level], channel_axis: int | None) -> list[Window]:
    """A display window for each channel of these finished arrays. The fields of a plate share their windows."""
    arrays = [level.array for level in levels]
    channels = max(1 if channel_axis is None else array.shape[channel_axis] for array in arrays)
    affordable = max(1, _SAMPLED_BYTES // arrays[0].chunk_bytes)
    # If there are too many channels, each shares the window of one before it.
    stride = ceil_div(channels, affordable)
    count = max(1, min(_CHUNKS_PER_CHANNEL, affordable // channels))
    io = IoResources(1)
    rng = np.random.default_rng(0)
    windows = []
    for channel in range(0, channels, stride):
        with_channel = [level for level in levels if channel_axis is None or channel < level.array.shape[channel_axis]]
        chosen = [with_channel[int(rng.integers(len(with_channel)))] for _ in range(count)]
        samples = [_sample(level, io, channel_axis, channel, rng) for level in chosen]
        windows += [_window(np.concatenate(samples))] * stride
    return windows[:channels]
