"""Times `gaussian_filter` of a uint16 array in memory, as a notebook calls it. Writes notebook.json.

Figures are billions of voxels a second, for sigma 2. Each call allocates its result, which is checked against float64.
"""

import functools
import json

import dask.array as da
import measure
import numpy as np

import haloconv as hc
from haloconv.cluster.resources import machine_cores
from haloconv_workers.runtimes import visible_devices

SHAPE = (256, 1024, 1024)
CHUNKS = (128, 256, 256)


def stored(lazy):
    """Each thread fills its own part of the result. `compute` joins the chunks on one."""
    da.store(lazy, out := np.empty(lazy.shape, lazy.dtype), lock=False)
    return out


def main():
    arguments = measure.parser(__doc__).parse_args()
    x = np.random.default_rng(0).integers(0, 4096, SHAPE, np.uint16)
    lazy = da.from_array(x, CHUNKS, name=False)
    oracle = measure.Oracle(np.pad(x, 8, "symmetric"), measure.gaussian_weights(2, 3), border=8)
    gpu = visible_devices("auto")[0]
    results = {"machine": f"{gpu.name} with {machine_cores()} cores"}
    for device in dict.fromkeys([gpu.kind, "cpu"]):
        filtered = hc.gaussian_filter(lazy, 2, device=device)
        calls = {
            "NumPy": functools.partial(hc.gaussian_filter, x, 2, device=device),
            "Dask on threads": filtered.compute,
            "Dask on threads, stored": functools.partial(stored, filtered),
        }
        for name, call in calls.items():
            oracle.check(call(), name)
            results[f"{name}, {device}"] = round(x.size / measure.median_ms(call) / 1e6, 2)
        results[f"Dask on threads, kept in chunks, {device}"] = round(
            x.size / measure.median_ms(filtered.persist) / 1e6, 2
        )
    results["Dask on threads, a copy of each chunk as float32"] = round(
        x.size / measure.median_ms(lazy.astype(np.float32).compute) / 1e6, 2
    )
    print(json.dumps(results))
    measure.save(arguments.out, "notebook", results)


if __name__ == "__main__":
    main()
