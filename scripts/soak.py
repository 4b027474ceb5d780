"""Runs jobs under random faults, and compares each output that opens with an uninterrupted one, byte for byte.

During a run: SIGKILL, SIGTERM or Ctrl-C to the whole run, the client or a worker, at any time from start-up to
publishing; or the input's chunks vanish. Between runs: output chunks are purged, an input chunk changes, a stranger's
file is dropped, or another job takes the output over. A run may be one part of a job array, on either halo route.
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

SIGMAS = (1.5, 1.0)
OUTPUT = "scan[1] #2.zarr"
STRANGERS = ("notes.txt", "0/c/0/notes.docx", "plain/2024")
CHANGING = "c/0/0/1"
"""The input chunk that has two versions."""


class Soak:
    def __init__(self, folder, run_keys, seed):
        self.folder, self.run_keys, self.rng = folder, run_keys, random.Random(seed)
        self.input, self.output = folder / "scan1 #2.zarr", folder / OUTPUT
        self.faults = collections.Counter()
        self.compared = 0
        self.strangers = set()
        self.sigma, self.version = SIGMAS[0], 0
        self.held = None
        """The job and the input's version of an output that is finished."""
        sample.make_volume(self.input, (96, 192, 192), (32,) * 3)
        self.versions = [(self.input / key).read_bytes() for key in (CHANGING, "c/1/1/1")]
        self.expected = {}
        for self.version in (1, 0):
            (self.input / CHANGING).write_bytes(self.versions[self.version])
            for self.sigma in SIGMAS:
                began = time.monotonic()
                if self.start().wait():
                    raise SystemExit("An uninterrupted run failed.")
                self.duration = time.monotonic() - began
                self.expected[self.sigma, self.version] = self.objects()
                shutil.rmtree(self.output)

    def start(self, *arguments, **run):
        job = {
            "input": self.input.name,
            "steps": [{"gaussian": {"sigma": self.sigma}}],
            "output": {"path": OUTPUT, "pyramid": 2, "overwrite": True},
            "run": {"block": 32, "workers": 1, **self.run_keys, **run},
        }
        (self.folder / "job.json").write_text(json.dumps(job))
        command = [sys.executable, "-m", "haloconv", "run", self.folder / "job.json", *arguments]
        return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True)

    def objects(self):
        """All but the root's metadata, which has the time, and what a kill during publishing leaves of the ledger."""
        files = {str(file.relative_to(self.output)): file for file in self.output.rglob("*") if file.is_file()}
        return {
            key: file.read_bytes()
            for key, file in files.items()
            if key != "zarr.json" and key not in self.strangers and not key.startswith(".haloconv")
        }

    def between_runs(self):
        rng = self.rng
        chunks = [] if self.held else sorted(self.output.glob("*/c/*/*/*[0-9]"))
        for _ in range(rng.randrange(3) if chunks else 0):
            for chunk in rng.sample(chunks, min(len(chunks), rng.choice([1, 3, 20]))):
                chunk.unlink(missing_ok=True)
            self.faults["purge"] += 1
        if rng.random() < 0.3:
            self.version = 1 - self.version
            (self.input / CHANGING).write_bytes(self.versions[self.version])
            self.faults["input changed"] += 1
        if rng.random() < 0.15 and self.output.exists():
            self.sigma = rng.choice([sigma for sigma in SIGMAS if sigma != self.sigma])
            self.faults["another job"] += 1
        if rng.random() < 0.25 and self.output.exists():
            self.strangers.add(key := rng.choice(STRANGERS))
            (self.output / key).parent.mkdir(parents=True, exist_ok=True)
            (self.output / key).write_text(key)
            self.faults["stranger"] += 1

    def during_run(self, process):
        """Returns whether the run may fail for it."""
        workers = process.children()
        fault = self.rng.choice(["group", "group", "client", "input vanishes", *["worker"] * len(workers)])
        number = self.rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        if fault == "input vanishes":
            # Before its claim, a run would rightly take the absent chunks for the fill value.
            records = (json.loads(path.read_text()) for path in self.output.glob(".haloconv/run-*"))
            if not any(record["pid"] == process.pid for record in records):
                return False
            os.rename(self.input / "c", self.folder / "away")
            try:
                process.wait()
            finally:
                os.rename(self.folder / "away", self.input / "c")
        elif fault == "group":
            os.killpg(process.pid, number)
        else:
            os.kill(workers[0].pid if fault == "worker" else process.pid, number)
        self.faults[fault] += 1
        if fault != "worker":
            psutil.wait_procs(workers, 20)
        return fault != "worker"

    def run(self, with_faults):
        part = self.rng.choice([[], [], ["--part", "1/2"], ["--part", "2/2"]]) if with_faults else []
        process = self.start(*part, halos=self.rng.choice(["read", "overlap"]))
        may_fail = False
        if with_faults:
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(self.duration * self.rng.uniform(0.3, 1.05))
            with contextlib.suppress(psutil.Error, ProcessLookupError, FileNotFoundError):
                may_fail = process.poll() is None and self.during_run(process)
        errors = process.communicate()[1].decode()
        refused = process.returncode == 2 and self.strangers and "Even overwrite" in errors
        if process.returncode and not may_fail and not refused:
            raise SystemExit(f"A run failed:\n{errors}")
        self.check(succeeded=not process.returncode, must_open=not process.returncode and not part)
        if refused:
            while self.strangers:
                (self.output / self.strangers.pop()).unlink()

    def check(self, succeeded, must_open):
        if any((self.output / key).read_text() != key for key in self.strangers):
            raise SystemExit("A stranger's file was changed.")
        if not (self.output / "zarr.json").exists():
            if must_open:
                raise SystemExit("A run exited 0 and published nothing.")
            self.held = None
            return
        # A run that failed may have left the output that was there before.
        allowed = [(self.sigma, self.version), *([] if succeeded or not self.held else [self.held])]
        found = self.objects()
        self.held = next((key for key in allowed if self.expected[key] == found), None)
        if self.held is None:
            expected = self.expected[allowed[0]]
            wrong = [key for key in found.keys() | expected.keys() if found.get(key) != expected.get(key)]
            raise SystemExit(f"After {self.faults.total()} faults, these objects differ: {wrong[:10]}")
        self.compared += 1
        if self.rng.random() < 0.6:
            shutil.rmtree(self.output)
            self.held, self.strangers = None, set()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--codecs", default="auto", help="gpu tries the GPU's codecs, which auto keeps for larger jobs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        soak = Soak(Path(name), {"device": arguments.device, "codecs": arguments.codecs}, arguments.seed)
        while soak.faults.total() < arguments.faults:
            soak.between_runs()
            soak.run(with_faults=True)
            print(f"{soak.faults.total()} faults, {soak.compared} outputs compared", end="\r", file=sys.stderr)
        while soak.output.exists() and not soak.held:
            soak.run(with_faults=False)
    print(f"{soak.faults.total()} faults {dict(soak.faults)}.")
    print(f"No file was lost, and all {soak.compared} outputs equal an uninterrupted one, byte for byte.")


if __name__ == "__main__":
    main()
