"""Times deconvolution, vesselness and template matching on the GPU, beside cuCIM. Writes cucim.json.

The arrays are float32 and already on the GPU. A figure is the median of calls that each include a synchronisation.
The two results of each row are compared away from the faces before they are timed.
"""

import cupy as cp
import measure
import numpy as np
from cucim.skimage import feature, filters, restoration
from cupyx.scipy import ndimage

import haloconv as hc

ITERATIONS = 10
SIGMAS = (2, 3, 4)
GAMMA = 0.05
ROUNDING = 1e-4

rng = np.random.default_rng(0)


def deconvolution(shape, size):
    psf = rng.random(size, np.float32)
    # cuCIM mirrors only the first two axes of a PSF, so this one is symmetric along the last.
    psf = (psf + psf[..., ::-1]) / (2 * psf.sum())
    x, held = cp.random.random(shape, np.float32) + 1, cp.asarray(psf)
    step = {"richardson_lucy": {"psf": psf, "iterations": ITERATIONS, "mode": "constant"}}
    return x, step, lambda: restoration.richardson_lucy(x, held, ITERATIONS, clip=False), ROUNDING


def vesselness(shape, sigmas):
    x = ndimage.gaussian_filter(cp.random.standard_normal(shape, np.float32), 3)
    x /= x.std()

    def peer():
        # cuCIM's Hessian isn't normalised by the scale. Dividing each scale's gamma has the same effect.
        scales = (filters.frangi(x, [sigma], gamma=GAMMA / sigma**2, black_ridges=False) for sigma in sigmas)
        best = next(scales)
        for scale in scales:
            cp.maximum(best, scale, out=best)
        return best

    # cuCIM differentiates twice with narrower Gaussians, so its weights differ a little.
    return x, {"frangi": {"sigmas": list(sigmas), "gamma": GAMMA}}, peer, 0.1


def template_matching(shape, size):
    x, template = cp.random.random(shape, np.float32), rng.random(size, np.float32)
    held = cp.asarray(template)
    step = {"match_template": {"template": template}}
    return x, step, lambda: feature.match_template(x, held, pad_input=True), ROUNDING


ROWS = {
    "richardson_lucy, 512³, 31³": (deconvolution, (512,) * 3, (31,) * 3),
    "frangi, 512³": (vesselness, (512,) * 3, SIGMAS),
    "frangi, 8192²": (vesselness, (8192,) * 2, SIGMAS),
    "match_template, 512³, 15³": (template_matching, (512,) * 3, (15,) * 3),
    "match_template, 8192², 63²": (template_matching, (8192,) * 2, (63,) * 2),
}


def time_row(label):
    make, *sizes = ROWS[label]
    x, step, peer, tolerance = make(*sizes)
    prepared = hc.prepare(step)
    calls = {"haloconv": lambda: prepared(x), "cuCIM": peer}
    middle = tuple(slice(n // 4, -n // 4) for n in x.shape)
    ours, theirs = (call()[middle] for call in calls.values())
    difference = float(cp.linalg.norm((ours - theirs).ravel()) / cp.linalg.norm(theirs.ravel()))
    if not difference <= tolerance:
        raise SystemExit(f"{label}: the results differ by {difference:.1e}")
    times = {name: measure.median_ms(call, cp.cuda.Device().synchronize) for name, call in calls.items()}
    print(f"{label:28}", *(f"{name} {ms:.2f}" for name, ms in times.items()), f"differ by {difference:.0e}", flush=True)
    cp.fft.config.get_plan_cache().clear()
    cp.get_default_memory_pool().free_all_blocks()
    return times


def main():
    arguments = measure.parser(__doc__).parse_args()
    measure.save(arguments.out, "cucim", {label: time_row(label) for label in ROWS})


if __name__ == "__main__":
    main()
