"""The independent reference: float64, padded by an index formula, summed over shifted slices."""

import numpy as np

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
VOXEL_OVER_NORM = 10
"""How many times the tolerance of the error's norm a single voxel may be off."""


def source_index(i, n, mode):
    if mode == "wrap":
        return i % n
    if mode == "nearest" or n == 1:
        return min(max(i, 0), n - 1)
    period = 2 * n if mode == "reflect" else 2 * n - 2
    i %= period
    return i if i < n else period - i - (mode == "reflect")


def padded(x, axes, before, after, modes, cval):
    """`modes` is one for all the axes, or a list."""
    x = np.asarray(x).astype(np.result_type(x, np.float64))
    for axis, a, b, mode in zip(axes, before, after, [modes] * len(axes) if isinstance(modes, str) else modes):
        if mode == "constant":
            widths = [(a, b) if i == axis % x.ndim else (0, 0) for i in range(x.ndim)]
            x = np.pad(x, widths, constant_values=cval)
        else:
            x = x.take([source_index(i, x.shape[axis], mode) for i in range(-a, x.shape[axis] + b)], axis)
    return x


def _sum(x, weights, axes, before, mode, cval):
    after = [n - 1 - a for n, a in zip(weights.shape, before)]
    shape, x = np.shape(x), padded(np.asarray(x), axes, before, after, mode, cval)
    total = np.zeros(shape, np.result_type(x, weights))
    with np.errstate(invalid="ignore"):
        for index in np.argwhere(weights):
            window = [slice(None)] * x.ndim
            for axis, k in zip(axes, index):
                window[axis] = slice(k, k + shape[axis])
            total += weights[tuple(index)] * x[tuple(window)]
    return total


def _arguments(weights, origin, axes):
    weights = np.asarray(weights)
    axes = list(range(-weights.ndim, 0)) if axes is None else list(axes)
    return weights.astype(np.result_type(weights, np.float64)), np.broadcast_to(origin, weights.ndim), axes


def correlate(x, weights, mode="reflect", cval=0.0, origin=0, axes=None):
    """out[i] = sum of conj(w[k]) x[i + k - centre], with centre = n // 2 + origin."""
    weights, origin, axes = _arguments(weights, origin, axes)
    return _sum(x, weights.conj(), axes, [n // 2 + o for n, o in zip(weights.shape, origin)], mode, cval)


def convolve(x, weights, mode="reflect", cval=0.0, origin=0, axes=None):
    """out[i] = sum of w[k] x[i - k + centre]."""
    weights, origin, axes = _arguments(weights, origin, axes)
    return _sum(x, np.flip(weights), axes, [n - 1 - (n // 2 + o) for n, o in zip(weights.shape, origin)], mode, cval)


def chain(x, steps):
    for step in steps:
        ((name, settings),) = step.items()
        settings = {key: value for key, value in settings.items() if key != "method"}
        x = {"convolve": convolve, "correlate": correlate}[name](x, **settings)
    return x


def assert_close(actual, expected, tolerance=None, scale=None):
    """Non-finite in the same places, and elsewhere within the documented accuracy.

    The error's norm would hide a few wrong voxels, such as a seam. So each voxel is bounded too, relative to the larger
    of its own value and the root mean square of all.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), finite)
    if not finite.any():
        return
    tolerance = tolerance or (1e-12 if actual.dtype in (np.float64, np.complex128) else 1e-5)
    sizes = np.abs((expected if scale is None else scale)[finite].astype(np.complex128))
    errors = np.abs(actual[finite].astype(np.complex128) - expected[finite])
    assert np.linalg.norm(errors) <= tolerance * np.linalg.norm(sizes)
    excess = errors - VOXEL_OVER_NORM * tolerance * np.maximum(sizes, np.sqrt(np.mean(sizes**2)))
    worst = excess.argmax()
    assert excess[worst] <= 0, f"an error of {errors[worst]:.3g} in {sizes[worst]:.3g} at {np.argwhere(finite)[worst]}"
