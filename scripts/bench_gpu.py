"""Times one array on the GPU: haloconv, cupyx, cuCIM, cuDNN and the floor, in one run. Writes gpu.json and gpu.png.

float32, dense random weights, zero boundary. A figure is the median of calls that each include a synchronisation.
Every result is checked against float64 before it is timed. cuDNN needs PyTorch. It and cuCIM are left out where they
are not installed.
"""

import contextlib
import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import cupy as cp
import cupyx.scipy.ndimage
import cupyx.scipy.signal
import measure
import numpy as np

import haloconv as hc
from haloconv_workers import runtimes
from haloconv_workers.cuda import compiler
from haloconv_workers.engines.cuda import guard

STARRED = [(4096, 9), (8192, 11), (16384, 13), (1024, 31), (2048, 63), (4096, 127)]
DENSE = [
    *((2, *row) for row in STARRED),
    *((2, 8192, k) for k in (3, 5, 31, 255)),
    *((3, 512, k) for k in (3, 5, 9, 31, 63)),
]
GAUSSIANS = [(ndim, n, sigma) for ndim, n in ((2, 8192), (3, 512)) for sigma in (2, 8)]
MOST_PRODUCTS = 1.2e11
"""The peers' direct methods are left out beyond this, where they take many times as long as their FFTs."""

wait = cp.cuda.Device().synchronize
rng = np.random.default_rng(0)


def cudnn(x, weights):
    import torch

    # cuDNN times its algorithms in the first call, and keeps the quickest. tf32 would lose float32's accuracy.
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    tensor, kernel = torch.as_tensor(x)[None, None], torch.as_tensor(cp.flip(weights).copy())[None, None]
    convolve = getattr(torch.nn.functional, f"conv{x.ndim}d")
    return lambda: cp.asarray(convolve(tensor, kernel, padding="same")[0, 0])


def peers(x, weights, sigma):
    """Those that can write into a given array get one, as haloconv does."""
    out = cp.empty_like(x)
    if sigma:
        found = {"cupyx ndimage": lambda: cupyx.scipy.ndimage.gaussian_filter(x, sigma, output=out, mode="constant")}
        with contextlib.suppress(ImportError):
            from cucim.skimage.filters import gaussian

            found["cuCIM"] = lambda: gaussian(x, sigma, mode="constant", preserve_range=True, out=out)
        return found
    weights = cp.asarray(weights, np.float32)
    found = {
        "cupyx fftconvolve": lambda: cupyx.scipy.signal.fftconvolve(x, weights, "same"),
        "cupyx oaconvolve": lambda: cupyx.scipy.signal.oaconvolve(x, weights, "same"),
    }
    if x.size * weights.size <= MOST_PRODUCTS:
        found["cupyx ndimage"] = lambda: cupyx.scipy.ndimage.convolve(x, weights, out, mode="constant")
        with contextlib.suppress(ImportError):
            found["cuDNN"] = cudnn(x, weights)
    return found


def ours(x, step):
    op, out = hc.prepare(step), cp.full(x.shape, np.nan, np.float32)
    return lambda: op(x, out=out)


def convolution(weights, **options):
    return {"convolve": {"weights": weights, "mode": "constant", **options}}


def row(ndim, n, size=None, sigma=None, with_peers=True):
    x = cp.random.random((n,) * ndim, np.float32)
    weights = measure.gaussian_weights(sigma, ndim) if sigma else rng.random((size,) * ndim, np.float32)
    oracle, copy = measure.Oracle(x, weights), cp.empty_like(x)
    calls = {"haloconv": ours(x, {"gaussian": {"sigma": sigma, "mode": "constant"}} if sigma else convolution(weights))}
    if with_peers:
        calls |= {} if sigma else {"haloconv cuFFT patches": ours(x, convolution(weights, method="patch_fft"))}
        calls |= peers(x, weights, sigma)
    times, errors = {}, {}
    for name, call in calls.items():
        errors[name] = oracle.check(call(), name, 1e-5 if name.startswith("haloconv") else 1e-4)
        times[name] = measure.median_ms(call, wait)
    times["floor"] = measure.median_ms(lambda: copy.data.copy_from_device_async(x.data, x.nbytes), wait)
    power = "²³"[ndim - 2]
    label = f"{n}{power}, " + (f"Gaussian {sigma}" if sigma else f"{size}{power}")
    print(
        f"{label:22}",
        "  ".join(f"{name} {ms:.3f}" for name, ms in times.items()),
        f" error {errors['haloconv']:.0e}",
        flush=True,
    )
    cp.fft.config.get_plan_cache().clear()
    cp.get_default_memory_pool().free_all_blocks()
    return label, times


def host_microseconds(call):
    """How long a call keeps the host, while the GPU keeps up."""
    times = []
    for _ in range(300):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        wait()
    return 1e6 * statistics.median(times[20:])


def overheads():
    x, found = cp.random.random((256, 256), np.float32), {}
    for size in (5, 31):
        weights = rng.random((size, size), np.float32)
        found[f"prepared, {size}²"] = host_microseconds(ours(x, convolution(weights)))
        found[f"plain, {size}²"] = host_microseconds(lambda weights=weights: hc.convolve(x, weights))
    return found


@contextlib.contextmanager
def no_guard():
    options, marks = compiler._options, cp.zeros(1 << 20, np.uint32)
    with (
        mock.patch.dict(runtimes._runtimes, clear=True),
        mock.patch.object(compiler, "_options", lambda *arguments: [*options(*arguments), "-DGUARD=0"]),
        mock.patch.object(guard, "guarded", lambda *given: lambda x, out: given[-1](x, out, marks, marks)),
    ):
        yield


def guard_costs():
    found = {}
    for shape, size in (((8192,) * 2, 11), ((8192,) * 2, 31), ((4096,) * 2, 127), ((512,) * 3, 31)):
        x, step = cp.random.random(shape, np.float32), convolution(rng.random((size,) * len(shape)))
        guarded, bare = ours(x, step), ours(x, step)
        with no_guard():
            bare()
        ratios = [measure.median_ms(guarded, wait, 0.05) / measure.median_ms(bare, wait, 0.05) for _ in range(3)]
        found[f"{shape[0]}, {size}, {len(shape)}-D"] = 100 * (statistics.median(ratios) - 1)
    return found


def off_sizes():
    """Time a pixel, relative to a 4096² float32 image."""
    found = {}
    for size in (3, 9, 31, 127):
        weights, times = rng.random((size, size), np.float32), {}
        for name, shape in {"round": (4096, 4096), "4099x4001": (4099, 4001), "4096x4096x3": (4096, 4096, 3)}.items():
            x = cp.random.random(shape, np.float32)
            call = ours(x, convolution(weights, axes=(0, 1)))
            measure.Oracle(x, weights.reshape(weights.shape + (1,) * (x.ndim - 2)), 20).check(call(), name)
            times[name] = measure.median_ms(call, wait) / x.size
        found[f"{size}²"] = {name: ms / times["round"] for name, ms in times.items() if name != "round"}
    return found


def richardson_lucy():
    """Milliseconds an iteration, for 512³ and a 31³ PSF, as the difference between runs of 2 and 6 iterations."""
    x, psf = cp.random.random((512,) * 3, np.float32) + 1, rng.random((31,) * 3, np.float32)
    there = cp.asarray(psf / psf.sum())
    back = cp.flip(there).copy()

    def peer(iterations):
        estimate = cp.full_like(x, 0.5)
        for _ in range(iterations):
            ratio = x / (cupyx.scipy.signal.fftconvolve(estimate, there, "same") + 1e-12)
            estimate *= cupyx.scipy.signal.fftconvolve(ratio, back, "same")
        return estimate

    calls = {n: ours(x, {"richardson_lucy": {"psf": psf, "iterations": n, "mode": "constant"}}) for n in (2, 6)}
    if not cp.linalg.norm((calls[6]() - peer(6)).ravel()) < 1e-5 * cp.linalg.norm(x.ravel()):
        raise SystemExit("The deconvolutions differ.")
    loops = {"haloconv": lambda n: calls[n](), "cupyx fftconvolve": peer}
    times = {
        name: [measure.median_ms(functools.partial(loop, n), wait) for n in (2, 6)] for name, loop in loops.items()
    }
    return {name: (long - short) / 4 for name, (short, long) in times.items()}


FIRST_USE = """
import json, sys, time, cupy, numpy, haloconv
x, weights = cupy.zeros((2048, 2048), "f4"), numpy.ones((int(sys.argv[2]),) * 2)
op = haloconv.prepare({"convolve": {"weights": weights, "method": sys.argv[1]}})
start = time.perf_counter()
op(x).device.synchronize()
print(json.dumps(time.perf_counter() - start))
"""


def first_use():
    """Seconds for a first call, in a new process with an empty cache."""
    cases = [("direct", 9), ("separable", 17), ("block_fft", 31), ("block_fft", 127), ("patch_fft", 31)]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "HALOCONV_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        commands = [[sys.executable, "-c", FIRST_USE, method, str(size)] for method, size in cases]
        processes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
        return {
            f"{method} {size}²": json.loads(process.communicate()[0])
            for (method, size), process in zip(cases, processes)
        }


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--no-peers", action="store_true", help="time only haloconv and the floor")
    arguments = parser.parse_args()
    with_peers = not arguments.no_peers
    rows = dict(row(ndim, n, size, with_peers=with_peers) for ndim, n, size in DENSE)
    rows |= dict(row(ndim, n, sigma=sigma, with_peers=with_peers) for ndim, n, sigma in GAUSSIANS)
    starred = [
        {**times, "fastest library": min((ms for name, ms in times.items() if name.startswith("cu")), default=math.nan)}
        for times in list(rows.values())[: len(STARRED)]
    ]
    means = {
        name: math.prod(times[name] for times in starred) ** (1 / len(starred))
        for name in starred[0]
        if all(name in times for times in starred)
    }
    results = {
        "device": runtimes.get_runtime("cuda").device.name,
        "milliseconds": rows,
        "geometric_mean_of_starred": means,
    }
    for name, part in {
        "host_microseconds": overheads,
        "guard_percent": guard_costs,
        "off_sizes": off_sizes,
        "first_use_seconds": first_use,
        "richardson_lucy_milliseconds": richardson_lucy,
    }.items():
        results[name] = part()
    print(json.dumps({name: value for name, value in results.items() if name != "milliseconds"}, ensure_ascii=False))
    measure.save(arguments.out, "gpu", results)
    measure.plot(arguments.out, "gpu", f"One float32 array on {results['device']}", "milliseconds", rows)


if __name__ == "__main__":
    main()
