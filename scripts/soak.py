"""Kills runs at random moments, resumes them, and compares each finished output with an uninterrupted one.

A kill hits the whole run, the client alone or one worker, with SIGKILL or SIGTERM, at any time from start-up to
publishing. The halo route changes from run to run.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import sample


def start(folder, output, **run):
    job = {
        "input": "in.zarr",
        "steps": [{"gaussian": {"sigma": 1.5}}],
        "output": {"path": output, "pyramid": 2},
        "run": {"block": 32, **run},
    }
    (folder / "job.json").write_text(json.dumps(job))
    command = [sys.executable, "-m", "haloconv", "run", folder / "job.json"]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True)


def chunks(path):
    return {
        str(file.relative_to(path)): file.read_bytes()
        for file in path.rglob("*")
        if file.is_file() and file != path / "zarr.json"
    }


def strike(process, rng):
    """Returns what was hit, and the run's workers."""
    workers = process.children()
    target = rng.choice(["group", "group", "client", *["worker"] * bool(workers)])
    number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
    (os.killpg if target == "group" else os.kill)(workers[0].pid if target == "worker" else process.pid, number)
    return target, workers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    rng, kills, compared = random.Random(arguments.seed), collections.Counter(), 0
    with tempfile.TemporaryDirectory() as name:
        folder, options = Path(name), {"device": arguments.device, "workers": 1}
        out = folder / "out.zarr"
        sample.make_volume(folder / "in.zarr", (96, 256, 256), (32,) * 3)
        began = time.monotonic()
        if start(folder, "whole.zarr", **options).wait():
            raise SystemExit("The uninterrupted run failed.")
        duration, expected = time.monotonic() - began, chunks(folder / "whole.zarr")
        while kills.total() < arguments.kills or out.exists():
            process, target, workers = (
                start(folder, "out.zarr", halos=rng.choice(["read", "overlap"]), **options),
                None,
                [],
            )
            time.sleep(duration * rng.uniform(0.35, 1))
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if kills.total() < arguments.kills and process.poll() is None:
                    target, workers = strike(process, rng)
                    kills[target] += 1
            errors = process.communicate()[1].decode()
            if process.returncode and target in (None, "worker"):
                raise SystemExit(f"A run failed:\n{errors}")
            psutil.wait_procs(workers, 0.1)
            if (out / "zarr.json").exists():
                if (out / ".haloconv").exists() and start(folder, "out.zarr", **options).wait():
                    raise SystemExit("The run after a kill during publishing failed.")
                found = chunks(out)
                if wrong := [key for key in found.keys() | expected.keys() if found.get(key) != expected.get(key)]:
                    raise SystemExit(f"After {kills.total()} kills, these objects differ: {wrong[:10]}")
                compared += 1
                shutil.rmtree(out)
    print(f"{kills.total()} kills {dict(kills)}: all {compared} outputs equal the uninterrupted one, byte for byte.")


if __name__ == "__main__":
    main()
