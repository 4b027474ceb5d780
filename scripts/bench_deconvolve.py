"""Times deconvolution beside the recipe that people write today. Writes deconvolve_DEVICE.json.

quality    Each algorithm's error and seconds on simulated stacks, whose truth is known.
iteration  One iteration over its two convolutions.
job        A Zarr volume, as a whole command with default settings and on started workers. Outputs are verified.
arrays     NumPy arrays on the CPU, whatever the device is: an iteration on one core, and on all of them.
modest     Whole commands on modest hardware: an eighth of the GPU's volume with no GPU, and all of it within 8 GB.

On the CPU, quality and iteration use one core.

The recipe is map_overlap with a halo of the PSF's radius plus 5, and 50 plain iterations of fftconvolve, on threads.
It uses cupyx on a GPU, and SciPy without one.
"""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import dask.array as da
import measure
import numpy as np
import sample
import stacks
import zarr

import haloconv as hc
from haloconv.cluster.local import local_cluster
from haloconv.cluster.processes import WorkerProcesses
from haloconv.inspecting.verify import verify_job

RECIPE_ITERATIONS = 50
RECIPE_THREADS = 8
PSF_SHAPE = (63, 31, 31)
ITERATIONS = {"plain": (20, 50), "accelerated": (10, 20), "wiener_butterworth": (4, 8), "wiener": (1,)}
SIZES = {
    "cuda": {"stack": (128, 256, 256), "array": (512, 512, 512), "volume": (512, 2048, 2048), "block": (256, 512, 512)},
    "cpu": {"stack": (48, 96, 96), "array": (192, 256, 256), "volume": (128, 512, 512), "block": (128, 256, 256)},
}
EIGHTH = (256, 1024, 1024)
SMALL_CARD = {"device": "cuda", "device_memory": "8GB", "memory": "8GB"}


def libraries(device):
    """The array module, its signal module, and what waits for the device."""
    if device == "cpu":
        import scipy.signal

        return np, scipy.signal, lambda: None
    import cupy
    import cupyx.scipy.signal

    return cupy, cupyx.scipy.signal, cupy.cuda.Device().synchronize


def recipe_block(values, psf, device):
    xp, signal, _ = libraries(device)
    observed = xp.maximum(xp.asarray(values).astype(np.float32), 0)
    psf = xp.asarray(psf, np.float32)
    estimate = xp.full_like(observed, 0.5)
    for _ in range(RECIPE_ITERATIONS):
        ratio = observed / (signal.fftconvolve(estimate, psf, "same") + 1e-12)
        estimate *= signal.fftconvolve(ratio, xp.flip(psf), "same")
    return measure.on_host(estimate)


def recipe(x, psf, device):
    depth = tuple(n // 2 + 5 for n in psf.shape)
    block = functools.partial(recipe_block, psf=psf, device=device)
    return x.map_overlap(block, depth=depth, boundary="reflect", meta=np.empty((0, 0, 0), np.float32))


def wide_psf():
    """A Gaussian that leans, as a light sheet's PSF does. It is no product of 1D profiles, so no shortcut applies."""
    z, y, x = np.ix_(*(np.arange(n) - n // 2 for n in PSF_SHAPE))
    psf = np.exp(-0.5 * ((z / 7) ** 2 + (y / 3.5) ** 2 + ((x - z / 10) / 3.5) ** 2))
    return psf / psf.sum()


def widefield_psf():
    """Two cones of light that meet at the focus. It is larger than the thin stack along two axes."""
    z, y, x = np.ix_(*(np.arange(n) - n // 2 for n in (79, 181, 181)))
    variance = 1.5**2 + (2 * z) ** 2
    psf = np.exp(-0.5 * (x**2 + y**2) / variance) / variance
    return psf / psf.sum()


def one_core():
    """A context, or a decorator, within which calls on NumPy arrays use one core."""
    return mock.patch.dict(os.environ, HALOCONV_THREADS="1")


def step(psf, algorithm, **options):
    return {"deconvolve": {"psf": psf, "algorithm": algorithm, **options}}


@one_core()
def quality(device):
    xp, _, wait = libraries(device)
    rows = []
    for microscope in stacks.MICROSCOPES:
        psf = stacks.psf_of(microscope)
        for counts in (200, 2000):
            truth, x = stacks.stack(psf, counts, SIZES[device]["stack"])
            held = xp.asarray(x)
            calls = {"recipe 50": recipe(da.from_array(x, chunks=-1), psf, device).compute}
            for algorithm, tried in ITERATIONS.items():
                for iterations in tried:
                    prepared = hc.prepare(step(psf, algorithm, iterations=iterations), device=device)
                    calls[f"{algorithm} {iterations}"] = functools.partial(prepared, held)
            row = {"stack": f"{microscope}, {counts} counts", "raw": round(stacks.error(x, truth), 3)}
            for name, call in calls.items():
                seconds = measure.median_ms(call, wait, least=1) / 1000
                row[name] = {
                    "error": round(stacks.error(measure.on_host(call()), truth), 3),
                    "seconds": round(seconds, 3),
                }
            print(json.dumps(row), flush=True)
            rows.append(row)
    return rows


@one_core()
def iteration(device):
    xp, _, wait = libraries(device)
    x = xp.asarray(np.random.default_rng(0).random(SIZES[device]["array"], np.float32))
    out = xp.empty_like(x)
    psf = wide_psf()

    def milliseconds(steps):
        return measure.median_ms(functools.partial(hc.prepare(steps, device=device), x, out=out), wait, 0.5, 2)

    results = {"convolution_ms": milliseconds({"convolve": {"weights": psf}})}
    for algorithm in ("accelerated", "wiener_butterworth", "plain"):
        few, many = (milliseconds(step(psf, algorithm, iterations=count)) for count in (3, 8))
        results[algorithm] = round((many - few) / 5 / (2 * results["convolution_ms"]), 3)
    print(json.dumps(results), flush=True)
    return results


def arrays(_):
    """An iteration is the difference between two counts of them, in seconds of the clock and of the CPU."""
    cases = {
        "thin stack": ("deconvolve", (40, 201, 101), widefield_psf()),
        "block": ("deconvolve", (256, 320, 320), wide_psf()),
        "separable PSF": ("richardson_lucy", (96, 256, 256), measure.gaussian_weights(1.5, 3)),
    }
    few, many = 2, 7

    def seconds(kind, x, psf, iterations):
        prepared = hc.prepare({kind: {"psf": psf, "iterations": iterations}}, device="cpu")
        start = np.array([time.perf_counter(), time.process_time()])
        prepared(x)
        return np.array([time.perf_counter(), time.process_time()]) - start

    results = {}
    for name, (kind, shape, psf) in cases.items():
        call = functools.partial(seconds, kind, np.random.default_rng(0).poisson(100, shape).astype(np.uint16), psf)
        call(few)
        for cores, limit in (("one core", one_core()), ("all cores", contextlib.nullcontext())):
            with limit:
                clock, cpu = np.round((call(many) - call(few)) / (many - few), 3).tolist()
            results[f"{name}, {cores}"] = {"seconds": clock, "CPU seconds": cpu}
    print(json.dumps(results), flush=True)
    return results


def timed(call, output):
    shutil.rmtree(output, ignore_errors=True)
    start = time.perf_counter()
    call()
    return round(time.perf_counter() - start, 2)


def commands(job, folder):
    """The seconds of two whole commands. The first also compiles whichever kernels aren't in the cache on disk."""
    (folder / "job.json").write_text(json.dumps(job))
    command = [sys.executable, "-m", "haloconv", "run", str(folder / "job.json")]
    run = functools.partial(subprocess.run, command, check=True, capture_output=True)
    return {f"{which} command": timed(run, job["output"]) for which in ("first", "second")}


def check(job):
    print(verdict := verify_job(job, 2), flush=True)
    if not verdict.ok:
        raise SystemExit(1)


def modest(device, folder):
    cases = {"an eighth with no GPU": (EIGHTH, {"device": "cpu"})}
    if device == "cuda":
        cases["within 8 GB"] = SIZES[device]["volume"], SMALL_CARD
    np.save(folder / "psf.npy", wide_psf())
    results = {}
    for number, (name, (shape, run)) in enumerate(cases.items()):
        source, output = (folder / f"modest_{side}_{number}.zarr" for side in ("in", "out"))
        sample.make_volume(source, shape, (128,) * 3)
        steps = [step(str(folder / "psf.npy"), "accelerated")]
        job = {"input": str(source), "steps": steps, "output": str(output), "run": run}
        results[name] = commands(job, folder)
        print(json.dumps({name: results[name]}), flush=True)
        check(hc.Job.load(job))
    return results


def jobs(device, folder):
    source, output = folder / "in.zarr", folder / "out.zarr"
    finished = []
    sample.make_volume(source, SIZES[device]["volume"], (128,) * 3)
    np.save(folder / "psf.npy", psf := wide_psf())

    def by_recipe():
        result = recipe(da.from_zarr(str(source), chunks=SIZES[device]["block"]), psf, device)
        target = zarr.create_array(output, shape=result.shape, chunks=(128,) * 3, dtype="f4")
        da.store(result, target, lock=False, scheduler="threads", num_workers=RECIPE_THREADS)

    # cupyx compiles its kernels on their first use, which is no part of the recipe's time.
    recipe_block(np.ones(PSF_SHAPE, np.uint16), psf, device)
    results = {"recipe": timed(by_recipe, output)}
    for algorithm in ("accelerated", "wiener_butterworth"):
        steps = [step(str(folder / "psf.npy"), algorithm)]
        job = {"input": str(source), "steps": steps, "output": str(output), "run": {"device": device}}
        whole = commands(job, folder)
        finished.append(hc.Job.load(job | {"output": str(output.rename(folder / f"{algorithm}.zarr"))}))
        resources = hc.plan(job).local_workers.resources
        with WorkerProcesses(verbose=False) as processes, local_cluster(resources, processes) as client:
            started = min(timed(functools.partial(hc.run, job, client), output) for _ in range(2))
        results[algorithm] = whole | {"started workers": started}
    print(json.dumps(results), flush=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(check, finished))
    return results


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--device", choices=list(SIZES), default="cuda")
    parser.add_argument("--only", choices=["quality", "iteration", "job", "arrays", "modest"])
    parser.add_argument("--work", type=Path, help="where the volumes go")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        parts = {"quality": quality, "iteration": iteration, "arrays": arrays}
        parts |= {
            name: functools.partial(part, folder=Path(folder)) for name, part in (("job", jobs), ("modest", modest))
        }
        results = {name: part(arguments.device) for name, part in parts.items() if arguments.only in (None, name)}
    measure.save(arguments.out, f"deconvolve_{arguments.device}", results)


if __name__ == "__main__":
    main()
