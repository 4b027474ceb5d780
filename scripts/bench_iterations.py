"""Measures `iterations: auto`. Writes iterations_ALGORITHM_SPECIMEN.json.

quality  The error with the chosen count, over that with the best count, on simulated stacks whose truth is known.
cost     The CPU seconds that choosing takes for a volume of 16 GiB, with a PSF of 63x31x31. With a GPU, also the
         seconds of the whole command, and of the same with the chosen count in the job.

A "camera" stack has a gain, an offset and whole numbers, and its PSF is measured from a noisy image of beads.
"""

import json
import tempfile
import time
from pathlib import Path

import bench_deconvolve
import measure
import numpy as np
import scipy.signal
import stacks
import zarr

import haloconv as hc
from haloconv.design.design import design_job
from haloconv.steps.deconvolution.auto import auto_channels
from haloconv.tuning.jobs import tuned_design
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.region import Region
from haloconv_workers.engines.rounding import iterating_on
from haloconv_workers.runtimes import get_runtime, visible_devices
from haloconv_workers.steps.deconvolution.frame import BlockFrame
from haloconv_workers.steps.deconvolution.iterations import bind_each_iteration

SHAPE = (64, 128, 128)
SEED = 4
"""The search's constants were fitted to stacks with other seeds."""
CAMERA_COUNTS = 500
GAIN = 2.2
OFFSET = 100
BEAD_COUNTS = 3000
LARGE_SHAPE = (2048, 2048, 2048)
LARGE_COUNTS = 200
PAST_THE_BEST = 1.02
"""The best count is known once the error has risen to this multiple of its least."""


def by_camera(photons):
    return np.rint(np.maximum(GAIN * photons + OFFSET, 0)).astype(np.uint16)


def beads_image(psf):
    """Four beads in one plane, as the camera records them."""
    rng = np.random.default_rng(SEED)
    beads = np.zeros((48, 128, 128))
    beads[24, 32::64, 32::64] = BEAD_COUNTS / psf.max()
    light = np.maximum(scipy.signal.fftconvolve(beads, psf, "same"), 0)
    return by_camera(rng.poisson(light) + rng.normal(0, stacks.READ_NOISE, light.shape))


def description(folder, settings, iterations):
    steps = [{"deconvolve": settings | {"iterations": iterations}}]
    return {"input": str(folder / "in.zarr"), "steps": steps, "output": str(folder / "out.zarr")}


def job_for(folder, settings):
    return hc.Job.load(description(folder, settings, "auto"))


def each_result(step, x, settings):
    """The result of each count from 1 on."""
    if step.algorithm.unmatched:
        # Its last iteration differs from the others, so each count needs a run of its own.
        for count in range(1, 2000):
            yield hc.apply(x, {"deconvolve": settings | {"iterations": count}}, device="cpu")
    observed = np.maximum(x.astype(np.float32) - settings["offset"], 0)
    frame = BlockFrame.around(Region.whole(x.shape), x.shape, step.margin, observed.dtype, True)
    endless = step.algorithm._replace(iterations=2000)
    runtime = get_runtime("cpu")
    estimates = bind_each_iteration(runtime, endless, frame, Layout.of(observed), False)(observed)
    while True:
        with iterating_on(runtime, observed):
            estimate = next(estimates)
        yield estimate[frame.observed.slices()]


def compare(folder, truth, x, settings):
    zarr.create_array(folder / "in.zarr", data=x, overwrite=True)
    job = job_for(folder, settings)
    (choice,) = tuned_design(job).iterations
    ((channel,),) = auto_channels(design_job(job).steps).values()
    default = channel.step.algorithm.iterations
    errors = []
    for result in each_result(channel.step, x, settings):
        errors.append(stacks.error(result, truth))
        if len(errors) >= max(choice.iterations, default) and errors[-1] > PAST_THE_BEST * min(errors):
            break
    return {
        "chosen": choice.iterations,
        "basis": choice.basis,
        "best": int(np.argmin(errors)) + 1,
        "best error": round(min(errors), 3),
        "auto over best": round(errors[choice.iterations - 1] / min(errors), 3),
        "default over best": round(errors[default - 1] / min(errors), 3),
    }


def quality(folder, algorithm, levels, specimen):
    rows = []
    for microscope in stacks.MICROSCOPES:
        psf = stacks.psf_of(microscope)
        for level in levels:
            truth, x = stacks.stack(psf, CAMERA_COUNTS if level == "camera" else int(level), SHAPE, SEED, specimen)
            settings = {"psf": psf, "algorithm": algorithm, "offset": 0}
            if level == "camera":
                truth, x = GAIN * truth, by_camera(x)
                settings |= {"psf": {"values": beads_image(psf), "beads": True}, "offset": OFFSET}
            rows.append({"stack": f"{microscope}, {level}", **compare(folder, truth, x, settings)})
            print(json.dumps(rows[-1]), flush=True)
    return rows


def make_large_input(folder, psf):
    """Every chunk of the volume is a link to one simulated stack, which saves the time to simulate 16 GiB."""
    chunk = (128,) * 3
    volume = zarr.create_array(folder / "in.zarr", shape=LARGE_SHAPE, chunks=chunk, dtype="u2", overwrite=True)
    volume.blocks[0, 0, 0] = by_camera(stacks.stack(psf, LARGE_COUNTS, chunk, SEED)[1])
    paths = [folder.joinpath("in.zarr", "c", *map(str, index)) for index in np.ndindex(volume.cdata_shape)]
    for path in paths[1:]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(paths[0])


def cost(folder, algorithm):
    make_large_input(folder, psf := bench_deconvolve.wide_psf())
    np.save(folder / "psf.npy", psf)
    settings = {"psf": str(folder / "psf.npy"), "algorithm": algorithm, "offset": OFFSET}
    job = job_for(folder, settings)

    def seconds(call):
        start = time.process_time()
        call(job)
        return time.process_time() - start

    # The first call also compiles any loops that aren't in the cache on disk.
    (choice,) = tuned_design(job).iterations
    results = {"chosen": choice.iterations, "CPU seconds": round(seconds(tuned_design) - seconds(design_job), 2)}
    if visible_devices("auto")[0].kind == "cuda":
        for count in (choice.iterations, "auto"):
            results[f"iterations: {count}"] = bench_deconvolve.commands(description(folder, settings, count), folder)
    print(json.dumps(results), flush=True)
    return results


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--algorithm", choices=["accelerated", "wiener_butterworth", "plain"], default="accelerated")
    parser.add_argument("--counts", nargs="+", default=["20", "200", "1000", "5000", "camera"])
    parser.add_argument("--specimen", choices=stacks.SPECIMENS, default="puncta")
    parser.add_argument("--only", choices=["quality", "cost"])
    arguments = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "cost":
            results["quality"] = quality(Path(folder), arguments.algorithm, arguments.counts, arguments.specimen)
        if arguments.only != "quality":
            results["cost"] = cost(Path(folder), arguments.algorithm)
    measure.save(arguments.out, f"iterations_{arguments.algorithm}_{arguments.specimen}", results)


if __name__ == "__main__":
    main()
