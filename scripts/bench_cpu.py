"""Times one float32 array on one CPU core: haloconv, SciPy's fastest and OpenCV. Writes cpu.json and cpu.png.

Zero boundary, and each call allocates its result. Every result is checked against float64 before it is timed.
"""

import functools

import cv2
import measure
import numpy as np
import scipy.ndimage
import scipy.signal

import haloconv as hc

ROWS = [
    (2, 4096, 5, 0),
    (2, 4096, 13, 0),
    (2, 4096, 63, 0),
    (2, 4096, 0, 2),
    (3, 256, 3, 0),
    (3, 256, 0, 2),
    (3, 256, 31, 0),
]


def calls(x, weights, sigma):
    call = functools.partial
    if sigma:
        yield "haloconv", call(hc.gaussian_filter, x, sigma, mode="constant", device="cpu")
        yield "SciPy", call(scipy.ndimage.gaussian_filter, x, sigma, mode="constant")
        if x.ndim == 2:
            yield "OpenCV", call(cv2.GaussianBlur, x, weights.shape, sigma, borderType=cv2.BORDER_CONSTANT)
        return
    yield "haloconv", call(hc.convolve, x, weights, mode="constant", device="cpu")
    yield "SciPy", call(scipy.signal.fftconvolve, x, weights, "same")
    yield "SciPy", call(scipy.signal.oaconvolve, x, weights, "same")
    if weights.size < 50:
        yield "SciPy", call(scipy.ndimage.convolve, x, weights, mode="constant")
    if x.ndim == 2:
        yield "OpenCV", call(cv2.filter2D, x, -1, np.flip(weights).copy(), borderType=cv2.BORDER_CONSTANT)


def main():
    arguments, rng, rows = measure.parser(__doc__).parse_args(), np.random.default_rng(0), {}
    cv2.setNumThreads(1)
    for ndim, n, size, sigma in ROWS:
        x = rng.random((n,) * ndim, np.float32)
        weights = measure.gaussian_weights(sigma, ndim) if sigma else rng.random((size,) * ndim, np.float32)
        oracle, times, power = measure.Oracle(x, weights), {}, "²³"[ndim - 2]
        for name, call in calls(x, weights, sigma):
            oracle.check(call(), name)
            times[name] = min(times.get(name, np.inf), measure.median_ms(call, seconds=0.5))
        rows[label := f"{n}{power}, " + (f"Gaussian {sigma}" if sigma else f"{size}{power}")] = times
        print(f"{label:20}", "  ".join(f"{name} {ms:.0f}" for name, ms in times.items()), flush=True)
    measure.save(arguments.out, "cpu", rows)
    measure.plot(arguments.out, "cpu", "One float32 array on one core", "milliseconds", rows)


if __name__ == "__main__":
    main()
