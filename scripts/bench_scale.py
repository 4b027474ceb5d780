"""Shows that memory doesn't grow with the volume. Writes scale.json.

Plans a volume of 100 TB, then runs one job on a volume and on ten times that, by both halo routes. Each figure is
from the whole command. Peak memory is the resident size's high-water mark, as the kernel keeps it.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
import psutil
import sample


def high_water(pid):
    with contextlib.suppress(OSError, StopIteration):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])
    return 0


def command(verb, job, folder):
    (folder / "job.json").write_text(json.dumps(job))
    start, client, worker = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(
            [sys.executable, "-m", "haloconv", verb, folder / "job.json", "--json"],
            stdout=output,
            stderr=subprocess.DEVNULL,
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                client = max(client, high_water(process.pid))
                worker = max([worker, *(high_water(child.pid) for child in process.children())])
            time.sleep(0.05)
        output.seek(0)
        result = json.load(output)
    if "error" in result:
        raise SystemExit(result["error"])
    figures = {"seconds": round(time.perf_counter() - start, 2), "client_MB": client >> 20}
    plan = result.get("plan", result)
    return (
        figures
        | ({"worker_MB": worker >> 20} if worker else {})
        | {"planned_MB": plan["host_bytes"] >> 20, "blocks": plan["blocks"]}
    )


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--planes", type=int, default=1024, help="of 512x512, in the smaller volume")
    parser.add_argument("--memory", default="1GB")
    parser.add_argument("--device", default="auto")
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run = {"device": arguments.device, "memory": arguments.memory, "workers": 1, "fsync": False}
        job = {
            "input": "in.zarr",
            "steps": [{"gaussian": {"sigma": 2}}],
            "output": {"path": "out.zarr", "dtype": "uint16", "overwrite": True},
        }
        sample.create(folder / "in.zarr", (20_000, 50_000, 50_000), (128,) * 3)
        print("plan 100 TB", results.setdefault("plan 100 TB", command("plan", job, folder)), flush=True)
        for times in (1, 10):
            sample.make_volume(folder / "in.zarr", (arguments.planes * times, 512, 512), (64,) * 3)
            for halos in ("read", "overlap"):
                figures = command("run", {**job, "run": {**run, "halos": halos}}, folder)
                print(f"{halos} x{times}", results.setdefault(f"{halos} x{times}", figures), flush=True)
    measure.save(arguments.out, "scale", results)


if __name__ == "__main__":
    main()
