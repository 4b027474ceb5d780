"""Times the rank filters on one array, in billions of voxels a second. Writes rank_DEVICE.json and rank_DEVICE.png.

On one CPU core the peers are SciPy and OpenCV, and the time is the process's CPU time. On a GPU they are cuCIM and
cupyx. A peer that isn't installed is left out, and a slow one gets a smaller array. Each call allocates its result.
haloconv is also timed on its worst cases: noise over the whole range, and a constant. Every result is checked against
sorted windows before it is timed.
"""

import functools
import importlib.util
import math
import os
import statistics
import time
from typing import NamedTuple

import measure
import numpy as np
import scipy.ndimage

import haloconv as hc

SHAPES = {"cpu": {2: (2048, 2048), 3: (96, 192, 192)}, "cuda": {2: (4096, 4096), 3: (256, 512, 512)}}
SMALL_SHAPES = {2: (512, 1024), 3: (48, 80, 80)}
"""On a CPU, these are the arrays of the medians whose windows have over LARGE_WINDOW voxels."""
LARGE_WINDOW = 200
PEER_VALUES = {"cpu": 1e7, "cuda": 1e9}
"""A peer whose work grows with the window gets an array whose windows have about this many values in all."""
LEAST_PEER_VOXELS = {"cpu": 0, "cuda": 1 << 19}
"""That array still has enough voxels to fill a large GPU."""
CUCIM_SORTS_UP_TO = 150
"""cuCIM takes histograms for the median of a 2-D window with more voxels than this."""
CHECKED_VOXELS = 24


class Row(NamedTuple):
    step: str
    ndim: int
    side: int
    dtype: str = "uint16"
    is_disk: bool = False

    @property
    def label(self):
        window = f"disk {self.side // 2}" if self.is_disk else f"{self.side}{'²³'[self.ndim - 2]}"
        return f"{self.step} {window}, {self.dtype}"

    @property
    def footprint(self):
        offsets = np.indices((self.side,) * self.ndim) - self.side // 2
        return (offsets**2).sum(0) <= ((self.side // 2) ** 2 if self.is_disk else math.inf)


ROWS = [
    *(Row("median", 3, side) for side in (3, 5, 7, 11, 21)),
    *(Row("median", 3, side, "float32") for side in (3, 5)),
    *(Row("median", 2, side) for side in (3, 5, 15, 51)),
    *(Row("median", 2, side, "float32") for side in (3, 5)),
    *(Row("median", 2, side, "uint8") for side in (3, 5, 9, 15, 21, 51)),
    *(Row("minimum", 3, side) for side in (3, 15, 51)),
    *(Row("minimum", 2, side) for side in (3, 15, 51)),
    Row("tophat", 2, 51, is_disk=True),
]


@functools.lru_cache(maxsize=3)
def volume(kind, shape, dtype):
    """`image` is smooth structure with shot noise."""
    rng = np.random.default_rng(0)
    top = 255 if dtype == "uint8" else 65535
    if kind == "constant":
        return np.full(shape, 100, dtype)
    if kind == "noise":
        return rng.random(shape, np.float32) if dtype == "float32" else rng.integers(0, top + 1, shape, dtype)
    waves = math.prod(np.ix_(*(np.sin(np.arange(length, dtype="f4") / 20) for length in shape)))
    light = min(top / 3, 2000) * (1.05 + waves)
    return np.clip(light + np.sqrt(light) * rng.standard_normal(shape, np.float32), 0, top).astype(dtype)


def expected_at(row, x, point):
    """The result at a voxel, with the nearest value beyond the faces."""
    footprint = row.footprint
    reach = row.side // 2

    def around(centre):
        indices = (np.clip(np.arange(at - reach, at + reach + 1), 0, n - 1) for at, n in zip(centre, x.shape))
        return x[np.ix_(*indices)][footprint]

    if row.step == "tophat":
        centres = np.clip(np.argwhere(footprint) - reach + point, 0, np.subtract(x.shape, 1))
        return x[tuple(point)] - max(around(centre).min() for centre in centres)
    values = np.sort(around(point))
    return values[0 if row.step == "minimum" else values.size // 2]


def check(row, x, result, name):
    points = np.random.default_rng(0).integers(0, x.shape, (3 if row.step == "tophat" else CHECKED_VOXELS, x.ndim))
    points[:2] = np.zeros(x.ndim), np.subtract(x.shape, 1)
    for point in points:
        if result.dtype != x.dtype or result[tuple(point)].item() != expected_at(row, x, point):
            raise SystemExit(f"{name} is wrong at {point} for {row.label}")


def ndimage_call(ndimage, row, xp):
    function = {"median": ndimage.median_filter, "minimum": ndimage.minimum_filter, "tophat": ndimage.white_tophat}
    window = {"footprint": xp.asarray(row.footprint)} if row.is_disk else {"size": row.side}
    return functools.partial(function[row.step], mode="nearest", **window)


def cpu_peers(row):
    """Each peer's name and call, and True if it looks at every voxel of every window."""
    yield "SciPy", ndimage_call(scipy.ndimage, row, np), row.step != "minimum"
    if row.ndim == 3 or not importlib.util.find_spec("cv2"):
        return
    import cv2

    cv2.setNumThreads(1)
    if row.step != "median":
        operation = cv2.MORPH_ERODE if row.step == "minimum" else cv2.MORPH_TOPHAT
        options = {"kernel": row.footprint.astype("u1"), "borderType": cv2.BORDER_REPLICATE}
        yield "OpenCV", functools.partial(cv2.morphologyEx, op=operation, **options), False
    elif row.side <= 5 or row.dtype == "uint8":
        yield "OpenCV", functools.partial(cv2.medianBlur, ksize=row.side), False


def gpu_peers(row):
    import cupy
    import cupyx.scipy.ndimage

    yield "cupyx", ndimage_call(cupyx.scipy.ndimage, row, cupy), row.step != "minimum"
    if not importlib.util.find_spec("cucim"):
        return
    from cucim.skimage import filters, morphology

    footprint = cupy.asarray(row.footprint) if row.is_disk else (row.side,) * row.ndim
    function = {"median": filters.median, "minimum": morphology.erosion, "tophat": morphology.white_tophat}[row.step]
    takes_histograms = row.step == "median" and row.ndim == 2 and row.side**2 > CUCIM_SORTS_UP_TO
    sees_every_voxel = row.step != "minimum" and not takes_histograms
    yield "cuCIM", functools.partial(function, footprint=footprint, mode="nearest"), sees_every_voxel


def cpu_seconds(call, budget=0.06):
    """The least CPU time of a few calls."""
    times = []
    while sum(times) < budget and len(times) < 10:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def gpu_seconds(call, wait, budget=0.1):
    """The median time of a few calls, each with its synchronisation."""
    times = []
    while sum(times) < budget:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def rate(row, name, call, x, device):
    """Billions of voxels a second, and the seconds of the first call, which may compile."""
    xp = np if device == "cpu" else __import__("cupy")
    resident = xp.asarray(x)
    start = time.perf_counter()
    result = call(resident)
    result.flat[0].item()
    first = time.perf_counter() - start
    check(row, x, result, name)
    if device == "cpu":
        return x.size / cpu_seconds(lambda: call(x)) / 1e9, first
    return x.size / gpu_seconds(lambda: call(resident), xp.cuda.runtime.deviceSynchronize) / 1e9, first


def smaller(x, row, device):
    voxels = max(LEAST_PEER_VOXELS[device], PEER_VALUES[device] / row.side**row.ndim)
    side = max(8, round(voxels ** (1 / row.ndim)))
    return np.ascontiguousarray(x[(slice(side),) * row.ndim])


def measured(row, arguments):
    device = arguments.device
    is_slow = device == "cpu" and row.step == "median" and row.side**row.ndim > LARGE_WINDOW
    shape = (SMALL_SHAPES if is_slow else SHAPES[device])[row.ndim]
    window = {"footprint": {"disk": row.side // 2}} if row.is_disk else {"size": row.side}
    ours = hc.prepare({row.step: window | {"mode": "nearest", "method": arguments.method}}, device=device)
    image = volume("image", shape, row.dtype)
    rates = {}
    rates["haloconv"], first = rate(row, "haloconv", ours, image, device)
    for kind in () if arguments.no_worst_cases else ("noise", "constant"):
        rates[f"haloconv, {kind}"], _ = rate(row, "haloconv", ours, volume(kind, shape, row.dtype), device)
    for name, call, is_slow_peer in (cpu_peers if device == "cpu" else gpu_peers)(row):
        if name in arguments.peers:
            try:
                rates[name], _ = rate(row, name, call, smaller(image, row, device) if is_slow_peer else image, device)
            except (MemoryError, RuntimeError, ValueError) as error:
                print(f"{name} can't compute {row.label}: {type(error).__name__}")
    print(f"{row.label:26}", *(f"{name} {value:.3g} " for name, value in rates.items()), f"first call {first:.1f} s")
    return rates


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose labels contain one of these texts")
    parser.add_argument("--peers", nargs="*", default=["SciPy", "OpenCV", "cuCIM", "cupyx"])
    parser.add_argument("--method", default="auto", help="haloconv's method")
    parser.add_argument("--no-worst-cases", action="store_true")
    arguments = parser.parse_args()
    os.environ["HALOCONV_THREADS"] = "1"
    rows = {row.label: measured(row, arguments) for row in ROWS if any(text in row.label for text in arguments.only)}
    name = f"rank_{arguments.device}"
    measure.save(arguments.out, name, rows)
    measure.plot(arguments.out, name, "Rank filters on one array", "billions of voxels a second", rows)


if __name__ == "__main__":
    main()
