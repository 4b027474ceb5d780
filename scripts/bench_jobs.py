"""Times `haloconv run` as a user types it, on the layouts that users have. Writes jobs.json and jobs.png.

Each figure is seconds from a cold process to its exit, with fsync and no `run` keys. The input is uint16 and in the
page cache, and the step a Gaussian of sigma 2. Outputs are verified. Beside each row, in the same run:

floor   Writing and fsyncing the output's bytes, in files of its objects' sizes, from 16 threads.
copy    tensorstore, durably and with no filter, into the layout of the output's full level.
recipe  map_overlap with cupyx, or with SciPy if there is no GPU. It doesn't fsync.

The floor of a tiny job is a process that only imports its libraries. The two take turns, and each figure is the
least of five. The rows of step_jobs.py have that Gaussian on the first row's input beside them, as `yardstick`.
"""

import fnmatch
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import measure
import numcodecs
import peers
import sample
import step_jobs
import tensorstore as ts
import tifffile
import zarr

import haloconv as hc
from haloconv.cluster.resources import machine_cores
from haloconv.inspecting.verify import verify_job
from haloconv_workers.runtimes import visible_devices

SHAPE = (512, 2048, 2048)
TINY_SHAPES = ((32, 512, 512), (64, 64, 64))
FLOOR_THREADS = 16
UINT16 = {"dtype": "uint16"}
LZ4 = {"zarr_format": 2, "compressors": numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)}


def blosc_zstd(path, values):
    sample.create(path, values.shape, (128,) * 3).write(values).result()
    return zarr.open_array(path)


def zarr_default(path, values):
    return zarr.create_array(path, data=values, chunks=(128,) * 3)


def lz4_cubes(path, values):
    return zarr.create_array(path, data=values, chunks=(64,) * 3, **LZ4)


def ome_planes(path, values):
    """As bioformats2raw lays an image out, but for its axes of length 1."""
    scale = [{"type": "scale", "scale": [1.0, 0.3, 0.3]}]
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    multiscale = {"version": "0.4", "axes": axes, "datasets": [{"path": "0", "coordinateTransformations": scale}]}
    group = zarr.create_group(path, zarr_format=2, attributes={"multiscales": [multiscale]})
    keys = {"name": "v2", "separator": "/"}
    options = {"chunks": (1, 1024, 1024), "compressors": LZ4["compressors"], "chunk_key_encoding": keys}
    return group.create_array("0", data=values, **options)


def bigtiff(path, values):
    tifffile.imwrite(path, values, bigtiff=True, photometric="minisblack")


def tiff_planes(path, values, **options):
    path.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda z: tifffile.imwrite(path / f"z{z:04}.tif", values[z], **options), range(len(values))))


def deflated_planes(path, values):
    tiff_planes(path, values, compression="zlib", maxworkers=1)


def gzip_hdf5(path, values):
    """As BigDataViewer stores a level. h5py would compress it on one core."""
    import h5py

    def deflated(corner):
        return zlib.compress(values[tuple(slice(start, start + 64) for start in corner)].tobytes(), 2)

    corners = list(itertools.product(*(range(0, length, 64) for length in values.shape)))
    with h5py.File(path, "w") as file, ThreadPoolExecutor() as pool:
        dataset = file.create_dataset("cells", values.shape, values.dtype, chunks=(64,) * 3, compression="gzip")
        for corner, content in zip(corners, pool.map(deflated, corners)):
            dataset.id.write_direct_chunk(corner, content)


def fits_cube(path, values):
    from astropy.io import fits

    fits.writeto(path, values.view("i2"))


def mrc_map(path, values):
    import mrcfile

    with mrcfile.new_mmap(path, values.shape, mrc_mode=6) as file:
        file.data[...] = values


def netcdf(path, values):
    import xarray

    xarray.Dataset({"cells": (("z", "y", "x"), values)}).to_netcdf(path)


def geotiff(path, values):
    """The planes side by side, as one tiled map in UTM."""
    keys = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)
    tags = [(33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, 4e5, 5e6, 0)), (34735, "H", len(keys), keys)]
    image = values.reshape(-1, 16, *values.shape[1:]).swapaxes(1, 2).reshape(-1, 16 * values.shape[2])
    tifffile.imwrite(path, image, bigtiff=True, tile=(512, 512), extratags=tags, metadata=None)


ROWS = {
    "Blosc zstd": (blosc_zstd, UINT16),
    "Blosc zstd, float32 out": (blosc_zstd, {}),
    "zarr-python's default": (zarr_default, UINT16),
    "Zarr 2, lz4, 64³": (lz4_cubes, UINT16),
    "OME-Zarr planes": (ome_planes, UINT16),
    "OME-Zarr planes, pyramid": (ome_planes, {**UINT16, "pyramid": "auto"}),
    "TIFF planes": (tiff_planes, UINT16),
    "TIFF planes, deflated": (deflated_planes, UINT16),
    "gzip HDF5": (gzip_hdf5, UINT16),
    "BigTIFF": (bigtiff, UINT16),
    "BigTIFF to ImageJ TIFF": (bigtiff, {**UINT16, "path": "out.tif"}),
    "BigTIFF to OME-TIFF": (bigtiff, {**UINT16, "path": "out.ome.tif"}),
    "BigTIFF to OME-TIFF, gzip, pyramid": (
        bigtiff,
        {**UINT16, "path": "out.ome.tif", "compressor": "gzip", "pyramid": "auto"},
    ),
    "FITS to FITS": (fits_cube, {"dtype": "int16", "path": "out.fits"}),
    "MRC to MRC": (mrc_map, {**UINT16, "path": "out.mrc"}),
    "netCDF to netCDF": (netcdf, {**UINT16, "path": "out.nc"}),
    "GeoTIFF to GeoTIFF": (geotiff, {**UINT16, "path": "out.tif"}),
}
"""What makes the input, and the job's `output` keys."""


def seconds_of(call):
    os.sync()
    start = time.perf_counter()
    call()
    return round(time.perf_counter() - start, 2)


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def gaussian_job(output_keys):
    return step_jobs.job_of(step_jobs.GAUSSIAN, outputs=[{"path": "out.zarr", **output_keys}])


def outputs_of(folder, description):
    return [folder / output["path"] for output in description["output"]]


def file_sizes(outputs):
    return [path.stat().st_size for output in outputs for path in (output, *output.rglob("*")) if path.is_file()]


def run_command(folder, description, repeats):
    """The least time of a job, and its report. The outputs stay."""
    job = folder / "job.json"
    job.write_text(json.dumps(description))
    outputs = outputs_of(folder, description)
    reports = []

    def run():
        command = [sys.executable, "-m", "haloconv", "run", "--json", job]
        before = os.times()
        report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        after = os.times()
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        reports.append(report | {"cpu_seconds": round(cpu, 2)})

    times = []
    for _ in range(repeats):
        for output in outputs:
            remove(output)
        times.append(seconds_of(run))
    if problems := verify_job(hc.Job.load(job), 4).problems:
        raise SystemExit(problems[0])
    return min(times), reports[times.index(min(times))] | {"written_bytes": sum(file_sizes(outputs))}


def disk_floor(folder, sizes):
    content = memoryview(os.urandom(max(sizes)))

    def write(number):
        with open(folder / str(number), "wb", buffering=0) as file:
            file.write(content[: sizes[number]])
            os.fsync(file.fileno())

    folder.mkdir()
    with ThreadPoolExecutor(FLOOR_THREADS) as pool:
        seconds = seconds_of(lambda: list(pool.map(write, range(len(sizes)))))
    remove(folder)
    return seconds


def tensorstore_spec(path):
    driver = "zarr3" if (path / "zarr.json").exists() else "zarr"
    return {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}}


def peers_seconds(stored, output, on_gpu):
    """Each writes the output's full level afresh."""
    level = output / "0" if (output / "0/.zarray").exists() else output
    spec = ts.open(tensorstore_spec(level)).result().spec()
    source = ts.open(tensorstore_spec(Path(stored.store.root, stored.path))).result()
    target = ts.open(spec, create=True, delete_existing=True).result()
    seconds = {"copy": seconds_of(lambda: peers.copy(source.astype(target.dtype), target))}
    ts.open(spec, create=True, delete_existing=True).result()
    if on_gpu:
        peers.compile_recipe(zarr.open_array(level).dtype)
    return seconds | {"recipe": seconds_of(lambda: peers.recipe(stored, level, None, on_gpu))}


def import_floor(on_gpu):
    device = "import cupy; cupy.zeros(1)" if on_gpu else "import numba"
    command = [sys.executable, "-c", f"import distributed, zarr, tensorstore; {device}"]
    return seconds_of(lambda: subprocess.run(command, check=True))


def make_input(folder, shrink):
    remove(folder / "input")
    sample.make_volume(folder / "input", (SHAPE[0], *(n // shrink for n in SHAPE[1:])), (128,) * 3)


def chosen(rows, patterns):
    return {name: row for name, row in rows.items() if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)}


def large_rows(folder, arguments, on_gpu):
    if not (rows := chosen(ROWS, arguments.only or ["*"])):
        return
    make_input(folder, arguments.shrink)
    values = ts.open(tensorstore_spec(folder / "input")).result().read().result()
    made = None
    for name, (make, output_keys) in rows.items():
        if make is not made:
            remove(folder / "input")
            stored, made = make(folder / "input", values), make
        seconds, report = run_command(folder, gaussian_job(output_keys), arguments.repeats)
        output = folder / output_keys.get("path", "out.zarr")
        figures = {"haloconv": seconds, "floor": disk_floor(folder / "floor", file_sizes([output]))}
        if stored is not None and not arguments.no_peers and "pyramid" not in output_keys:
            figures |= peers_seconds(stored, output, on_gpu)
        remove(output)
        yield name, figures, report


def step_rows(folder, arguments):
    if not (rows := chosen(step_jobs.ROWS, arguments.only or ["*"])):
        return
    make_input(folder, arguments.shrink)
    if any(job["input"] == "tall" for job in rows.values()):
        step_jobs.make_tall_input(folder)
    yardstick, _ = run_command(folder, step_jobs.YARDSTICK, arguments.repeats)
    for name, job in rows.items():
        seconds, report = run_command(folder, job, arguments.repeats)
        floor = disk_floor(folder / "floor", file_sizes(outputs_of(folder, job)))
        yield name, {"haloconv": seconds, "floor": floor, "yardstick": yardstick}, report


def tiny_rows(folder, on_gpu):
    for shape in TINY_SHAPES:
        remove(folder / "input")
        sample.make_volume(folder / "input", shape, (32, 128, 128))
        runs, floors = [], []
        for _ in range(5):
            runs.append(run_command(folder, gaussian_job(UINT16), 1))
            floors.append(import_floor(on_gpu))
        seconds, report = min(runs, key=lambda run: run[0])
        yield "x".join(map(str, shape)), {"haloconv": seconds, "floor": min(floors)}, report


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--folder", help="where the volumes go; by default the temporary folder")
    parser.add_argument("--shrink", type=int, default=1, choices=[1, 2, 4], help="y and x, for a small machine")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", nargs="+", help="the large rows to time, by name or as in 'TIFF*'")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    device = visible_devices("auto")[0]
    on_gpu = device.kind == "cuda"
    results = {"machine": f"{device.name} with {machine_cores()} cores", "seconds": {}, "reports": {}}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        for rows in (
            () if arguments.only else tiny_rows(Path(name), on_gpu),
            large_rows(Path(name), arguments, on_gpu),
            step_rows(Path(name), arguments),
        ):
            for label, figures, report in rows:
                results["seconds"][label] = figures
                results["reports"][label] = report
                print(
                    f"{label:34}",
                    json.dumps(figures),
                    f"CPU {report['cpu_seconds']} s,",
                    report["bound_by"],
                    flush=True,
                )
                measure.save(arguments.out, "jobs", results)
    measure.plot(arguments.out, "jobs", f"Whole commands on {results['machine']}", "seconds", results["seconds"], False)


if __name__ == "__main__":
    main()
