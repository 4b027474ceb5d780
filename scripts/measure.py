"""What the benchmarks share: timing, an exact check, and their output files."""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np


def parser(description):
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("--out", type=Path, default=Path("work/benchmarks"), help="where the results go")
    return found


def median_ms(call, wait=lambda: None, seconds=0.15, least=3):
    """The median time of one call and its synchronisation, after one call to warm up."""
    call()
    wait()
    times, end = [], time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def gaussian_weights(sigma, ndim):
    radius = int(4 * sigma + 0.5)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return np.einsum(",".join("ijk"[:ndim]), *[bell / bell.sum()] * ndim)


class Oracle:
    """The float64 convolution with odd weights and a zero boundary, at two corners and at random points."""

    def __init__(self, x, weights, count=400, border=0):
        """With a `border`, `x` is the input padded by this much in another mode."""
        xp = np if isinstance(x, np.ndarray) else __import__("cupy")
        count = max(16, min(count, 10**7 // weights.size))
        shape = np.subtract(x.shape, 2 * border)
        points = np.random.default_rng(0).integers(0, shape, (count, x.ndim))
        points[:2] = np.zeros(x.ndim), shape - 1
        self._points, self._expected = tuple(xp.asarray(axis) for axis in points.T), []
        flipped = np.flip(weights).astype(np.float64)
        for point in points + border:
            low = point - np.array(weights.shape) // 2
            inside = tuple(slice(max(0, a), min(n, a + k)) for a, k, n in zip(low, weights.shape, x.shape))
            window = x[inside] if xp is np else x[inside].get()
            under = tuple(slice(part.start - a, part.stop - a) for part, a in zip(inside, low))
            self._expected.append((window * flipped[under]).sum())

    def error(self, result):
        values = on_host(result[self._points])
        return float(np.linalg.norm(values - self._expected) / np.linalg.norm(self._expected))

    def check(self, result, name, tolerance=1e-5):
        error = self.error(result)
        if not error <= tolerance:
            raise SystemExit(f"{name} is wrong: relative error {error:.1e}")
        return error


def save(folder, name, results):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1))


def plot(folder, name, title, unit, rows, log=True):
    """`rows` maps a row's label to its figures by series."""
    from matplotlib.figure import Figure

    series = list(dict.fromkeys(key for figures in rows.values() for key in figures))
    figure = Figure(figsize=(9, 1.6 + 0.33 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    for key, marker in zip(series, "os^vD<>Pph*"):
        points = [(figures[key], i) for i, figures in enumerate(rows.values()) if figures.get(key)]
        style = {"marker": "|", "color": "black", "s": 160} if key == "floor" else {"marker": marker}
        axes.scatter(*zip(*points), label=key, zorder=3, **style)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xscale="log" if log else "linear", xlabel=unit, title=title, ylim=(len(rows) - 0.5, -0.5))
    if not log:
        axes.set_xlim(0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(folder / f"{name}.png", dpi=90)
