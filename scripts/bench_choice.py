"""Compares method auto with every forced method on random shapes, on the GPU. Writes choice.json.

Odd extents, thin slabs, 1xK weights, anisotropic PSFs and uint16 input. Use a seed that the costs were not fitted to.
"""

import concurrent.futures
import contextlib
import math
import multiprocessing

import measure
import numpy as np

import haloconv as hc

METHODS = ("auto", "direct", "separable", "tensor", "block_fft", "patch_fft")
MOST_DIRECT_TAPS = 1500


def cases(seed, count):
    rng = np.random.default_rng(seed)

    def odd(low, high):
        return int(math.exp(rng.uniform(math.log(low), math.log(high)))) | 1

    found = [((301, 509, 487), (61, 21, 21), "uint16", False), ((4099, 4001), (11, 11), "float32", False)]
    kinds = [
        lambda: ((odd(700, 9000), odd(700, 9000)), (odd(3, 200),) * 2),
        lambda: ((odd(700, 9000), odd(700, 9000)), (odd(3, 40), odd(3, 40))),
        lambda: ((odd(700, 9000), odd(700, 9000)), [(1, odd(3, 500)), (odd(3, 500), 1)][rng.integers(2)]),
        lambda: ((odd(90, 500), odd(200, 700), odd(200, 700)), (odd(3, 41),) * 3),
        lambda: ((odd(90, 500), odd(200, 700), odd(200, 700)), (odd(3, 61), *(odd(3, 25),) * 2)),
        lambda: ((odd(3, 30), odd(900, 2500), odd(900, 2500)), (odd(3, 9), *(odd(3, 25),) * 2)),
    ]
    while len(found) < count:
        found.append(
            (*kinds[len(found) % len(kinds)](), ["float32", "uint16"][rng.integers(2)], bool(rng.random() < 0.3))
        )
    return found


def prepared(case, method):
    """The input, the weights and a call, or None if the method doesn't apply."""
    import cupy as cp

    shape, size, dtype, separable = case
    rng = np.random.default_rng(0)
    weights = np.einsum(",".join("ijk"[: len(size)]), *map(rng.random, size)) if separable else rng.random(size)
    if method == "direct" and weights.size > MOST_DIRECT_TAPS:
        return None
    x, out = (cp.random.random(shape, np.float32) * 1000).astype(dtype), cp.empty(shape, np.float32)
    op = hc.prepare({"convolve": {"weights": weights, "mode": "constant", "method": method}})
    with contextlib.suppress(hc.JobError):
        op(x, out=out)
        return x, weights, lambda: op(x, out=out)
    return None


def compile_for(case):
    import cupy as cp

    for method in METHODS:
        prepared(case, method)
        cp.get_default_memory_pool().free_all_blocks()


def main():
    import cupy as cp

    parser = measure.parser(__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--count", type=int, default=48)
    arguments = parser.parse_args()
    chosen, rows = cases(arguments.seed, arguments.count), []
    with concurrent.futures.ProcessPoolExecutor(12, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_for, chosen))
    for case in chosen:
        times = {}
        for method in METHODS:
            if found := prepared(case, method):
                x, weights, call = found
                measure.Oracle(x, weights, 16).check(call(), f"{method} on {case}")
                times[method] = measure.median_ms(call, cp.cuda.Device().synchronize, 0.02, 5)
        ratio = times["auto"] / min(ms for method, ms in times.items() if method != "auto")
        rows.append({"case": case, "milliseconds": times, "auto_over_best": ratio})
        if ratio > 1.08:
            print(case, {method: round(ms, 3) for method, ms in times.items()}, flush=True)
        cp.get_default_memory_pool().free_all_blocks()
    ratios = [row["auto_over_best"] for row in rows]
    print(f"auto over the best forced method, {len(rows)} cases: mean {np.mean(ratios):.3f}, worst {max(ratios):.3f}")
    measure.save(arguments.out, "choice", rows)


if __name__ == "__main__":
    main()
