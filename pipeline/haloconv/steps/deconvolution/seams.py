"""How far a deconvolution reaches: the margin beyond a face, and the halo that keeps seams under a bound.

About a flat image, the iterations are a linear filter. Along each axis, its response follows from the sums of the PSF's
planes. The halo ends where the response to a step as high as the peak stays under the bound. Bright layers and edges
need most of that halo, and beads and filaments about half.
"""

from __future__ import annotations

import math

import numpy as np

from haloconv.steps.weights.psf import reach_beyond
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape
from haloconv_workers.steps.deconvolution.algorithm import Algorithm, sets_of
from haloconv_workers.steps.deconvolution.frame import plane_sums
from haloconv_workers.steps.linear import Linear

DEFAULT_SEAM = 0.001
"""The most, as a share of the peak, by which blocks may change a result."""
_BEYOND_MARGIN = 0.05
"""The share of a PSF that may reach beyond the margin, where the estimate's edge stands in for what is there."""
_SAFETY = 3
"""The bound is divided by this factor, since an image that is dark between its objects carries a change further."""
_LONGEST_RESPONSE = 1 << 15


def margin(algorithm: Algorithm, ndim: int) -> Shape:
    widths = []
    for axis, reach in enumerate(algorithm.blur.reach(ndim)):
        tails = (reach_beyond(*plane_sums(linear.stencil, axis), _BEYOND_MARGIN) for linear in sets_of(algorithm.blur))
        widths.append(max(1, *tails) if reach else 0)
    return tuple(widths)


def _spectrum(linear: Linear, axis: int, length: int) -> Array:
    planes, anchor = plane_sums(linear.stencil, axis)
    return np.fft.rfft(np.roll(np.pad(planes, (0, length - len(planes))), -anchor))


def _plain_spectrum(blur: Array, adjoint: Array, iterations: int) -> Array:
    """The spectrum after plain iterations. They sum a geometric series, so 100,000 cost no more than one."""
    gain = np.clip((blur * adjoint).real, np.finfo(float).tiny, np.nextafter(1, 0))
    return adjoint * (-np.expm1(iterations * np.log1p(-gain)) / gain)


def _response(algorithm: Algorithm, number: int, axis: int, length: int) -> Array:
    """The linearised iterations' response to a point, for one set of weights. Distance 0 is in the middle."""
    rules = {algorithm.plain, algorithm.rule(1)}
    blur = _spectrum(sets_of(algorithm.blur)[number], axis, length)
    backs = {rule: _spectrum(sets_of(rule.back)[number], axis, length) for rule in rules}
    if not algorithm.unmatched and not algorithm.has_momentum:
        spectrum = _plain_spectrum(blur, backs[algorithm.plain], algorithm.iterations)
        return np.fft.fftshift(np.fft.irfft(spectrum, length))
    extrapolated = previous = np.zeros_like(blur)
    for iteration in range(1, algorithm.iterations + 1):
        result = extrapolated + backs[algorithm.rule(iteration)] * (1 - blur * extrapolated)
        extrapolated = result + algorithm.momentum(iteration) * (result - previous)
        previous = result
    return np.fft.fftshift(np.fft.irfft(previous, length))


def _distance(algorithm: Algorithm, response: Array, seam: float) -> int:
    middle = len(response) // 2
    if algorithm.unmatched:
        # Its response swings about zero, and where the image is dark the swings don't cancel.
        return reach_beyond(np.abs(response), middle, seam / _SAFETY)
    to_a_step = np.abs([np.cumsum(response)[:middle], np.cumsum(response[::-1])[:middle]]).max(0)
    return middle - int(np.argmax(np.append(to_a_step, np.inf) > seam / _SAFETY))


def bounded_halo(algorithm: Algorithm, ndim: int, seam: float) -> Shape:
    """The halo that keeps the seams between blocks under this share of the peak."""
    modes, cval = algorithm.estimate_boundary(ndim)
    if not 0 <= cval < math.inf:
        # Such a constant may give NaN at the ends of a halo, and NaN doesn't fade as it spreads.
        return algorithm.exact_halo(ndim)
    halo = []
    for axis, (reach, exact) in enumerate(zip(algorithm.blur.reach(ndim), algorithm.exact_halo(ndim))):
        length = 2 * min(exact + 1, max(_LONGEST_RESPONSE, 16 * reach))
        responses = (_response(algorithm, number, axis, length) for number in range(len(sets_of(algorithm.blur))))
        needed = max(_distance(algorithm, response, seam) for response in responses)
        if modes[axis] == "constant":
            # The constant also lies beyond the ends of the halo, and spoils all that the PSF reaches from there.
            needed += reach
        halo.append(min(max(needed, reach), exact))
    return tuple(halo)


def halo(algorithm: Algorithm, ndim: int, seam: float) -> Shape:
    """The bounded halo, or the exact one if `seam` is 0."""
    return bounded_halo(algorithm, ndim, seam) if seam else algorithm.exact_halo(ndim)
