"""The independent reference for rank filters: pad by an index formula, and sort every window, in the input's dtype."""

import numpy as np

from tests.reference import source_index


def windows(x, footprint, mode="reflect", cval=0, origin=0, axes=None):
    """The values of each voxel's window, along a new last axis."""
    footprint = np.asarray(footprint, bool)
    axes = [axis % x.ndim for axis in (range(-footprint.ndim, 0) if axes is None else axes)]
    modes = [mode] * len(axes) if isinstance(mode, str) else mode
    for axis, taps, shift, axis_mode in zip(axes, footprint.shape, np.broadcast_to(origin, len(axes)), modes):
        before, length = taps // 2 + int(shift), x.shape[axis]
        after = taps - 1 - before
        if axis_mode == "constant":
            widths = [(before, after) if i == axis else (0, 0) for i in range(x.ndim)]
            x = np.pad(x, widths, constant_values=np.array(cval, x.dtype))
        else:
            x = x.take([source_index(i, length, axis_mode) for i in range(-before, length + after)], axis)
    return np.lib.stride_tricks.sliding_window_view(x, footprint.shape, axes)[..., footprint]


def percentile(x, footprint, q, nan="propagate", nodata=None, **options):
    """A hole is NaN in floats, and `nodata` in integers."""

    def is_hole(values):
        return values != values if nodata is None else values == x.dtype.type(nodata)

    values = windows(x, footprint, **options)
    holes = is_hole(values)
    valid = (~holes).sum(-1)
    ordered = np.sort(np.where(holes, values[~holes].max() if valid.any() else values, values), -1)
    rank = np.clip((valid * q / 100.0).astype(int), 0, np.maximum(valid - 1, 0))
    result = np.take_along_axis(ordered, rank[..., None], -1)[..., 0]
    lost = holes.any(-1) if nan == "propagate" else (valid == 0) | (is_hole(x) & (nan == "preserve"))
    if lost.any():
        result[lost] = np.nan if nodata is None else nodata
    return result


def noise(rng, shape, dtype):
    """Values from the dtype's whole range, with its extremes and some ties among them."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        x = (rng.standard_normal(shape) * 10.0 ** rng.integers(-3, 4, shape)).astype(dtype)
        special = [-np.inf, np.inf, limits.min, limits.max, limits.smallest_subnormal, 0.0, -0.0, 1, 1 + limits.eps]
    else:
        limits = np.iinfo(dtype)
        x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        special = [limits.min, limits.min + 1, limits.max - 1, limits.max, 0, 1]
    return np.where(rng.random(shape) < 0.2, rng.choice(np.array(special, dtype), shape), x)


def disk(radius, ndim=2):
    squares = np.indices((2 * radius + 1,) * ndim) - radius
    return (squares**2).sum(0) <= radius**2
