"""Times each codec route on started workers, beside the recipe and a copy. Writes codecs.json and codecs.png.

uint16 in and out, Blosc zstd level 1 with byte shuffle, page cache warm, no fsync, workers already started, each
output new. A figure is the best of the repeats, in billions of voxels a second. Our outputs are verified.
Without a GPU the recipe uses SciPy. The peers let Blosc choose its block size, and haloconv sets 512 KiB; the copy is
also timed with that.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
import numpy as np
import peers
import sample
import tensorstore as ts
import zarr

import haloconv as hc
from haloconv.cluster.local import local_cluster
from haloconv.cluster.processes import WorkerProcesses
from haloconv.cluster.resources import machine_cores, of_this_machine
from haloconv.inspecting.verify import verify_job


def volumes(shrink):
    cube, sheet = (
        ((512 // min(shrink, 2), 2048 // shrink, 2048 // shrink), (128,) * 3),
        ((32768 // shrink, 65536 // shrink // min(shrink, 2)), (1024,) * 2),
    )
    return {
        "3D Gaussian 2": (cube, {}, None),
        "3D 31³": (cube, {}, 31),
        "2D 63²": (sheet, {}, 63),
        "3D Gaussian 2, crc32c": (cube, {"checksum": True}, None),
        "3D Gaussian 2, sharded": (cube, {"shards": (256,) * 3}, None),
        "3D Gaussian 2, plain zstd": (cube, {"compressor": "zstd"}, None),
    }


def copy(source, target):
    peers.copy(ts.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(source)}}).result(), target)


def size_on_disk(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def best(repeats, output, prepare, call):
    """The least time, and the result that came with it."""
    runs = []
    for _ in range(repeats):
        shutil.rmtree(output, ignore_errors=True)
        prepared, start = prepare(), time.perf_counter()
        result = call(prepared)
        runs.append((time.perf_counter() - start, result))
    return min(runs, key=lambda run: run[0])


def description(folder, weights, checksum, **run):
    steps = [{"gaussian": {"sigma": 2}} if weights is None else {"convolve": {"weights": weights}}]
    return {
        "input": str(folder / "in.zarr"),
        "steps": steps,
        "output": {"path": str(folder / "out.zarr"), "dtype": "uint16", "checksum": checksum},
        "run": {"fsync": False, **run},
    }


def verify(job):
    verdict = verify_job(hc.Job.load(job), 4)
    if not verdict.ok:
        raise SystemExit(str(verdict))


def details(report, folder):
    """A report with the plan's figures beside it."""
    plan = report.pop("plan")
    planned = {key: plan[key] for key in ("block", "decodes", "host_bytes", "device_bytes", "codecs")}
    return {**report, **planned, "output_bytes": size_on_disk(folder / "out.zarr")}


def command(arguments):
    return subprocess.run([sys.executable, "-m", "haloconv", *arguments], check=True, capture_output=True).stdout


def row(folder, client, arguments, on_gpu, layout, options, size, main):
    (shape, chunks), source, output = layout, folder / "in.zarr", folder / "out.zarr"
    weights = size and np.random.default_rng(0).random((size,) * len(shape))
    weights = None if size is None else weights / weights.sum()
    rates, reports, voxels = {}, {}, math.prod(shape) / 1e9

    def empty(blocksize=0):
        return sample.create(output, shape, chunks, blocksize=blocksize, **options)

    rates["tensorstore copy"] = voxels / best(arguments.repeats, output, empty, lambda target: copy(source, target))[0]
    if main:
        seconds = best(arguments.repeats, output, lambda: empty(512 << 10), lambda target: copy(source, target))[0]
        rates["tensorstore copy, 512 KiB blocks"] = voxels / seconds
    if main and not arguments.no_recipe:
        rates["recipe"] = (
            voxels
            / best(
                arguments.repeats,
                output,
                empty,
                lambda _: peers.recipe(zarr.open_array(source), output, weights, on_gpu),
            )[0]
        )
    routes = {"codecs cpu": {"codecs": "cpu"}}
    routes |= {"codecs gpu": {"codecs": "gpu"}, "codecs auto": {}} if on_gpu else {}
    routes |= {"halos overlap": {"codecs": "cpu", "halos": "overlap"}} if main else {}
    for name, run in routes.items():
        job = description(folder, weights, options.get("checksum", False), **run)
        seconds, report = best(
            arguments.repeats, output, lambda job=job: job, lambda job: hc.run(job, client).to_dict()
        )
        verify(job)
        rates[f"haloconv, {name}"] = voxels / seconds
        reports[name] = details(report, folder)
    if main and size is None:
        job = description(folder, None, False)
        job["steps"] *= 3
        rates["haloconv, chain of three, codecs auto"] = (
            voxels / best(arguments.repeats, output, lambda: job, lambda job: hc.run(job, client))[0]
        )
        verify(job)
    return rates, reports


def whole_commands(folder, on_gpu):
    """Start-up and fsync included. Earlier runs have warmed the caches of compiled code."""
    large = {f"16 GiB, codecs {codecs}": ((2048,) * 3, {"codecs": codecs}) for codecs in ("gpu", "cpu")}
    large["16 GiB, tight memory"] = (2048,) * 3, {"memory": "2GB", "device_memory": "8GB"}
    for name, (shape, run) in {"64 MB": ((128, 512, 512), {}), **(large if on_gpu else {})}.items():
        if not (folder / "in.zarr").exists() or zarr.open_array(folder / "in.zarr").shape != shape:
            sample.make_volume(folder / "in.zarr", shape, (128,) * 3)
        os.sync()
        (folder / "job.json").write_text(json.dumps(job := description(folder, None, False, **run, fsync=True)))
        seconds, printed = best(
            1 if run else 3, folder / "out.zarr", lambda: ["run", "--json", folder / "job.json"], command
        )
        verify(job)
        yield name, {"command_seconds": seconds, **details(json.loads(printed), folder)}
    yield "--help", {"command_seconds": measure.median_ms(lambda: command(["--help"])) / 1e3}


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--folder", help="where the volumes go; by default the temporary folder")
    parser.add_argument("--shrink", type=int, default=1, choices=[1, 2, 4], help="for a small machine")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--rows", type=int, default=6, help="only the first this many")
    parser.add_argument("--no-recipe", action="store_true")
    parser.add_argument("--no-commands", action="store_true")
    arguments = parser.parse_args()
    results, made = {"gigavoxels_a_second": {}, "details": {}}, None
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        resources = of_this_machine(hc.Job.load(description(folder, None, False)))
        on_gpu, results["machine"] = (
            resources.device.kind == "cuda",
            f"{resources.device.name} with {machine_cores()} cores",
        )
        with WorkerProcesses(verbose=False) as processes, local_cluster(resources, processes) as client:
            client.wait_for_workers(resources.workers)
            for number, (label, (layout, options, size)) in enumerate(
                list(volumes(arguments.shrink).items())[: arguments.rows]
            ):
                if made != (layout, options):
                    sample.make_volume(folder / "in.zarr", *layout, **options)
                    made = layout, options
                rates, results["details"][label] = row(
                    folder, client, arguments, on_gpu, layout, options, size, number < 3
                )
                results["gigavoxels_a_second"][label] = rates
                print(f"{label:26}", "  ".join(f"{key} {rate:.3g}" for key, rate in rates.items()), flush=True)
                measure.save(arguments.out, "codecs", results)
        if not arguments.no_commands:
            shutil.rmtree(folder / "in.zarr", ignore_errors=True)
            for label, found in whole_commands(folder, on_gpu):
                results["details"][label] = found
                print(f"{label:26} {found['command_seconds']:.2f} s", flush=True)
                measure.save(arguments.out, "codecs", results)
    if not arguments.rows:
        return
    measure.plot(
        arguments.out,
        "codecs",
        f"Zarr to Zarr on {results['machine']}",
        "billions of voxels a second",
        results["gigavoxels_a_second"],
        log=False,
    )


if __name__ == "__main__":
    main()
