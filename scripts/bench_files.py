"""Measures exports to single files, and a job on many small ones. Writes files.json.

Each figure is from a whole command with default settings, on the CPU, under Linux. Every output is verified.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
import numpy as np
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.inspecting.verify import verify_job

STEPS = [{"gaussian": {"sigma": 2}}]
PLANE = (1024, 1024)
PLANES = 64
"""In the smaller volume, which is 268 MB as float32."""
OUTPUTS = ("out.ome.tif", "out.tif", "geo.tif", "out.fits", "out.nc", "out.mrc")
PYRAMIDS = ("out.ome.tif", "geo.tif")
"""These are also written with gzip and a pyramid."""
MAP = {"spatial:dimensions": ["y", "x"], "spatial:transform": [10, 0, 5e5, 0, -10, 4e6], "proj:code": "EPSG:32633"}
FILES = 200
FRAME = (512, 512)

CLIENT = """
import json, re, sys, haloconv
report = haloconv.run(json.loads(sys.argv[1])).to_dict()
peak = 1024 * int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
print(json.dumps({"client_mb": round(peak / 1e6), "export_seconds": report["export_seconds"]}))
"""


def command(source, output, **keys):
    job = {"input": str(source), "steps": STEPS, "output": {"path": str(output), **keys}, "run": {"device": "cpu"}}
    start = time.perf_counter()
    result = subprocess.run([sys.executable, "-c", CLIENT, json.dumps(job)], stdout=subprocess.PIPE, check=True)
    seconds = time.perf_counter() - start
    if problems := verify_job(hc.Job.load(job), 4).problems:
        raise SystemExit(f"{output} is wrong: {problems[0]}")
    return {"seconds": round(seconds, 2), **json.loads(result.stdout)}


def exports(folder, planes):
    slab = np.random.default_rng(0).poisson(100, (PLANES, *PLANE)).astype(np.uint16)
    source = folder / f"{planes}.zarr"
    stored = zarr.create_array(
        source, shape=(planes, *PLANE), chunks=(64, 256, 256), dtype="u2", dimension_names=list("zyx")
    )
    for start in range(0, planes, PLANES):
        stored[start : start + PLANES] = slab
    results = {}
    rows = [(name, name, {}) for name in OUTPUTS]
    rows += [(f"{name}, gzip, pyramid", name, {"compressor": "gzip", "pyramid": "auto"}) for name in PYRAMIDS]
    rows.append(("out.nc, gzip", "out.nc", {"compressor": "gzip"}))
    for row, name, keys in rows:
        stored.attrs.put(MAP if name == "geo.tif" else {})
        results[row] = command(source, folder / name, **keys)
        (folder / name).unlink()
        print(planes, "planes,", row, results[row], flush=True)
    return results


def many_files(folder):
    frames = np.random.default_rng(0).normal(size=(FILES, *FRAME)).astype(np.float32)
    (folder / "frames").mkdir()
    for number, frame in enumerate(frames):
        fits.writeto(folder / f"frames/{number}.fits", frame)
    fits.writeto(folder / "mosaic.fits", frames.reshape(20 * FRAME[0], -1))
    results = {
        "one file": command(folder / "mosaic.fits", folder / "smooth.fits"),
        f"{FILES} files": command(folder / "frames/*.fits", folder / "smooth/{name}.fits"),
    }
    print(results, flush=True)
    return results


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--only", choices=["exports", "many"])
    parser.add_argument("--work", type=Path, help="where the volumes go; they need 7 GB")
    arguments = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        if arguments.only != "exports":
            results["many"] = many_files(Path(folder))
        if arguments.only != "many":
            results["exports"] = {planes: exports(Path(folder), planes) for planes in (PLANES, 10 * PLANES)}
    measure.save(arguments.out, "files", results)


if __name__ == "__main__":
    main()
