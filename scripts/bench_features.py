"""Times `hessian` and `compute` on one float32 array, with their peers in the same run. Writes features_DEVICE.json.

On the GPU the array is 512³, and the peer is cupyx's Gaussians with one fused kernel for the eigenvalues. On one CPU
core it is 128³, and the peer is scikit-image. Every result is checked before it is timed.
"""

import itertools
import json
import os

import measure
import numpy as np
import scipy.ndimage

import haloconv as hc

SIGMA = 2
ORDERS = [np.bincount(pair, minlength=3).tolist() for pair in itertools.combinations_with_replacement(range(3), 2)]
CORNER = 32
"""Results are checked in a corner of this size."""

CLOSED_FORM = """
const float mean = (xx + yy + zz) / 3, a = xx - mean, b = yy - mean, c = zz - mean;
const float p = sqrtf((a * a + b * b + c * c + 2 * (xy * xy + xz * xz + yz * yz)) / 6);
const float determinant = a * (b * c - yz * yz) - xy * (xy * c - yz * xz) + xz * (xy * yz - b * xz);
const float angle = acosf(fminf(fmaxf(determinant / (2 * p * p * p), -1.f), 1.f)) / 3;
large = mean + 2 * p * cosf(angle);
small = mean + 2 * p * cosf(angle + 2.0943951f);
middle = 3 * mean - large - small;
"""


def check_hessian(x, result, name, tolerance):
    """Against SciPy and LAPACK in float64."""
    held = measure.on_host(x[(slice(CORNER + 4 * SIGMA),) * 3]).astype(np.float64)
    corner = (slice(CORNER),) * 3
    entries = [scipy.ndimage.gaussian_filter(held, SIGMA, order)[corner] for order in ORDERS]
    matrices = np.stack(entries, -1)[..., [[0, 1, 2], [1, 3, 4], [2, 4, 5]]]
    expected = np.linalg.eigvalsh(matrices)[..., ::-1]
    found = np.stack([measure.on_host(values[corner]) for values in result], -1)
    # scikit-image differentiates twice with narrower Gaussians, and so treats the faces in its own way.
    inner = (slice(4 * SIGMA, None),) * 3
    error = np.linalg.norm((found - expected)[inner]) / np.linalg.norm(expected[inner])
    if not error <= tolerance:
        raise SystemExit(f"{name} is wrong: relative error {error:.1e}")


def on_gpu():
    import cupy as cp
    import cupyx.scipy.ndimage

    wait = cp.cuda.Device().synchronize
    x, flat = (cp.random.random((512,) * 3, np.float32) + offset for offset in (0, 1))
    out = cp.empty((3, *x.shape), np.float32)
    eigenvalues = cp.ElementwiseKernel(
        "T xx, T xy, T xz, T yy, T yz, T zz", "T large, T middle, T small", CLOSED_FORM, "eigenvalues"
    )
    hessian = hc.prepare({"hessian": {"sigma": SIGMA}})
    hessians = {
        "haloconv": lambda: hessian(x, out=out),
        "cupyx": lambda: eigenvalues(*(cupyx.scipy.ndimage.gaussian_filter(x, SIGMA, order) for order in ORDERS), *out),
    }
    for name, call in hessians.items():
        out.fill(np.nan)
        check_hessian(x, call(), name, 1e-5 if name == "haloconv" else 1e-4)

    compute = hc.prepare({"compute": "max(x - 0.1, 0) / flat"})
    computes = {
        "haloconv": lambda: compute(x, out=out[0], extra_inputs={"flat": flat}),
        "cupy": lambda: cp.divide(cp.maximum(x - 0.1, 0), flat, out=out[1]),
    }
    cp.testing.assert_allclose(*(call() for call in computes.values()), 1e-6)
    results = {
        row: {name: measure.median_ms(call, wait, 0.3) for name, call in calls.items()}
        for row, calls in {"hessian": hessians, "compute": computes}.items()
    }
    # Two reads and a write are one and a half copies.
    copy = measure.median_ms(lambda: out.data.copy_from_device_async(x.data, x.nbytes), wait, 0.3)
    results["compute"]["floor"] = 1.5 * copy
    return results


def on_cpu():
    import skimage.feature

    os.environ["HALOCONV_THREADS"] = "1"
    x = np.random.default_rng(0).random((128,) * 3, np.float32)

    def peer():
        entries = skimage.feature.hessian_matrix(x, SIGMA, "reflect", order="rc", use_gaussian_derivatives=True)
        return skimage.feature.hessian_matrix_eigvals(entries)

    calls = {"haloconv": lambda: hc.apply(x, {"hessian": {"sigma": SIGMA}}, device="cpu"), "scikit-image": peer}
    for name, call in calls.items():
        check_hessian(x, call(), name, 1e-5 if name == "haloconv" else 0.1)
    return {"hessian": {name: measure.median_ms(call, seconds=1) for name, call in calls.items()}}


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    milliseconds = on_gpu() if arguments.device == "cuda" else on_cpu()
    print(json.dumps(milliseconds))
    measure.save(arguments.out, f"features_{arguments.device}", milliseconds)


if __name__ == "__main__":
    main()
