"""Times one float32 array on one CPU core: haloconv, SciPy's fastest and OpenCV. Writes cpu.json and cpu.png.

Each call allocates its result. Every result is checked against float64 before it is timed.
"""

import functools
import os

import cv2
import measure
import numpy as np
import scipy.ndimage
import scipy.signal

import haloconv as hc

ROWS = [
    ((4096, 4096), 5, 0, "constant"),
    ((4096, 4096), 13, 0, "constant"),
    ((4096, 4096), 63, 0, "constant"),
    ((4096, 4096), 0, 2, "constant"),
    ((4001, 4099), 15, 0, "reflect"),
    ((4001, 4099), 55, 0, "reflect"),
    ((256, 256, 256), 3, 0, "constant"),
    ((256, 256, 256), 0, 2, "constant"),
    ((256, 256, 256), 31, 0, "constant"),
    ((250, 260, 270), 0, 2, "reflect"),
]
"""The shape, the weights' side or a Gaussian's sigma, and the mode."""
BORDERS = {"constant": cv2.BORDER_CONSTANT, "reflect": cv2.BORDER_REFLECT}


def calls(x, weights, sigma, mode):
    call = functools.partial
    if sigma:
        yield "haloconv", call(hc.gaussian_filter, x, sigma, mode=mode, device="cpu")
        yield "SciPy", call(scipy.ndimage.gaussian_filter, x, sigma, mode=mode)
        if x.ndim == 2:
            yield "OpenCV", call(cv2.GaussianBlur, x, weights.shape, sigma, borderType=BORDERS[mode])
        return
    yield "haloconv", call(hc.convolve, x, weights, mode=mode, device="cpu")
    for by_fft in (scipy.signal.fftconvolve, scipy.signal.oaconvolve):
        if mode == "constant":
            yield "SciPy", call(by_fft, x, weights, "same")
        else:
            yield "SciPy", lambda by_fft=by_fft: by_fft(np.pad(x, len(weights) // 2, "symmetric"), weights, "valid")
    if weights.size < 50:
        yield "SciPy", call(scipy.ndimage.convolve, x, weights, mode=mode)
    if x.ndim == 2:
        yield "OpenCV", call(cv2.filter2D, x, -1, np.flip(weights).copy(), borderType=BORDERS[mode])


def main():
    arguments, rng, rows = measure.parser(__doc__).parse_args(), np.random.default_rng(0), {}
    cv2.setNumThreads(1)
    os.environ["HALOCONV_THREADS"] = "1"
    for shape, size, sigma, mode in ROWS:
        x = rng.random(shape, np.float32)
        weights = measure.gaussian_weights(sigma, x.ndim) if sigma else rng.random((size,) * x.ndim, np.float32)
        border = 0 if mode == "constant" else len(weights) // 2
        oracle = measure.Oracle(np.pad(x, border, "symmetric"), weights, border=border)
        times = {}
        for name, call in calls(x, weights, sigma, mode):
            oracle.check(call(), name)
            times[name] = min(times.get(name, np.inf), measure.median_ms(call, seconds=0.5))
        filtered = f"Gaussian {sigma}" if sigma else f"{size}{'²³'[x.ndim - 2]}"
        rows[label := f"{'x'.join(map(str, shape))}, {filtered}, {mode}"] = times
        print(f"{label:36}", "  ".join(f"{name} {ms:.0f}" for name, ms in times.items()), flush=True)
    measure.save(arguments.out, "cpu", rows)
    measure.plot(arguments.out, "cpu", "One float32 array on one core", "milliseconds", rows)


if __name__ == "__main__":
    main()
