"""Runs jobs under random faults, and compares each output that opens with an uninterrupted one, byte for byte.

During a run: SIGKILL, SIGTERM or Ctrl-C to the whole run, the client or a worker, at any time from start-up to
publishing; or the input's chunks vanish. Between runs: output chunks are purged, a finished output is damaged, a file
that the job reads changes, a stranger's file is dropped, or another job takes the output over. A run may be one part of
a job array, on any halo route that it allows. The faults are shared among the kinds of job in soak_jobs.py.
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
import soak_bucket
import soak_jobs

SIGMAS = (1.5, 1.0)
STRANGERS = ("notes.txt", "0/c/0/notes.docx", "plain/2024")
DAMAGED = "damaged"


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Soak:
    def __init__(self, folder, kind, run_keys, seed, bucket):
        self.bucket = bucket
        """For outputs in a bucket, the mirror that keeps their copies in the folder."""
        self.folder, self.kind, self.run_keys, self.rng = folder, kind, run_keys, random.Random(seed)
        self.outputs = [folder / name for name in kind.outputs]
        self.faults = collections.Counter()
        self.compared = 0
        self.strangers = set()
        """The keys of strangers' files in the first output."""
        self.held = dict.fromkeys(self.outputs)
        """For each output that opens: the sigma and the version that made it, or DAMAGED."""
        self.versions = soak_jobs.make_sources(folder, kind)
        self.expected = {}
        for version in (1, 0):
            self.write_version(version)
            for self.sigma in SIGMAS:
                began = time.monotonic()
                process = self.start()
                errors = self.wait_for(process)
                if process.returncode:
                    raise SystemExit(f"An uninterrupted run failed:\n{errors}")
                self.duration = time.monotonic() - began
                self.expected[self.sigma, version] = {path: soak_jobs.content(path) for path in self.outputs}
                for path in self.outputs:
                    remove(path)

    def write_version(self, version):
        self.version = version
        (self.folder / self.kind.changing).write_bytes(self.versions[version])

    def start(self, *arguments, **run):
        job = self.kind.job(self.sigma, {"block": 32, "workers": 1, **self.run_keys, **run})
        if self.bucket:
            self.bucket.push()
            job["output"] = list(map(self.bucket.output, job["output"]))
        (self.folder / "job.json").write_text(json.dumps(job))
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "start_new_session": True}
        return psutil.Popen([*self.kind.command, *arguments], cwd=self.folder, **options)

    def wait_for(self, process):
        """Returns a run's errors."""
        errors = process.communicate()[1].decode()
        if self.bucket:
            self.bucket.pull()
        return errors

    def purge(self):
        stores = [*self.folder.glob(".*.haloconv"), *self.outputs]
        for store in stores:
            chunks = sorted(store.glob("**/c/*/*/*[0-9]")) if store.is_dir() else []
            chunks += sorted(store.glob("*/tiles-*")) if store.is_dir() and self.rng.random() < 0.5 else []
            for chunk in self.rng.sample(chunks, min(len(chunks), self.rng.choice([1, 3, 20]))):
                chunk.unlink()
            if chunks:
                self.faults["purge"] += 1
            if chunks and self.held.get(store):
                self.held[store] = DAMAGED

    def between_runs(self):
        rng, first = self.rng, self.outputs[0]
        if rng.random() < 0.4:
            self.purge()
        if rng.random() < 0.2 and first.is_file() and self.held[first] != DAMAGED:
            os.truncate(first, first.stat().st_size // 2)
            self.held[first] = DAMAGED
            self.faults["file cut"] += 1
        if rng.random() < 0.3:
            self.write_version(1 - self.version)
            self.faults["source changed"] += 1
        if rng.random() < 0.15:
            self.sigma = rng.choice([sigma for sigma in SIGMAS if sigma != self.sigma])
            self.faults["another job"] += 1
        if rng.random() < 0.25 and first.is_dir():
            self.strangers.add(key := rng.choice(STRANGERS))
            (first / key).parent.mkdir(parents=True, exist_ok=True)
            (first / key).write_text(key)
            self.faults["stranger"] += 1

    def hide_input(self, process):
        """Returns whether it did. Before its claim, a run would rightly take the absent chunks for the fill value."""
        records = (json.loads(path.read_text()) for path in self.folder.glob("*/.haloconv/run-*"))
        if not any(record["pid"] == process.pid for record in records):
            return False
        chunks = self.folder / soak_jobs.INPUT / "c"
        os.rename(chunks, self.folder / "away")
        try:
            process.wait()
        finally:
            os.rename(self.folder / "away", chunks)
        return True

    def during_run(self, process):
        """Returns whether the run may fail for it.

        No reused process id is signalled: the client is not yet reaped, and psutil checks a worker's start time.
        """
        workers = process.children()
        fault = self.rng.choice(["group", "group", "client", "input vanishes", *["worker"] * len(workers)])
        number = self.rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        if fault == "input vanishes":
            if not self.hide_input(process):
                return False
        elif fault == "group":
            os.killpg(process.pid, number)
        else:
            (workers[0] if fault == "worker" else process).send_signal(number)
        self.faults[fault] += 1
        if fault != "worker":
            psutil.wait_procs(workers, 20)
        return fault != "worker"

    def run(self, with_faults):
        part = self.rng.choice([[], [], ["--part", "1/2"], ["--part", "2/2"]]) if with_faults else []
        before = {path: self.state(path) for path, held in self.held.items() if held == DAMAGED}
        process = self.start(*part, halos=self.rng.choice(self.kind.routes))
        may_fail = False
        if with_faults:
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(self.duration * self.rng.uniform(0.4, 1.15))
            with contextlib.suppress(psutil.Error, ProcessLookupError, FileNotFoundError):
                may_fail = process.poll() is None and self.during_run(process)
        errors = self.wait_for(process)
        refused = process.returncode == 2 and self.strangers and "Even overwrite" in errors
        if process.returncode and not may_fail and not refused:
            raise SystemExit(f"A run failed:\n{errors}")
        if any((self.outputs[0] / key).read_text() != key for key in self.strangers):
            raise SystemExit("A stranger's file was changed.")
        for path in self.outputs:
            must_be_current = not process.returncode and not part
            if must_be_current or self.state(path) != before.get(path):
                self.check(path, must_be_current)
        if refused:
            while self.strangers:
                (self.outputs[0] / self.strangers.pop()).unlink()
        if all(self.held.values()) and self.rng.random() < 0.5:
            for path in self.outputs:
                remove(path)
            self.held, self.strangers = dict.fromkeys(self.outputs), set()

    @staticmethod
    def state(path):
        """What changes when an output is published again."""
        last_written = path / "zarr.json" if path.is_dir() else path
        return last_written.stat().st_mtime_ns if last_written.exists() else 0

    def check(self, path, must_be_current):
        found = soak_jobs.content(path, self.strangers)
        if found is None:
            if must_be_current:
                raise SystemExit(f"A run exited 0 and did not publish {path.name}.")
            self.held[path] = None
            return
        current = self.sigma, self.version
        # A run that did not finish may have left the output that was there before.
        allowed = [current] if must_be_current else [current, self.held[path]]
        self.held[path] = next((key for key in allowed if self.expected.get(key, {}).get(path) == found), None)
        if self.held[path] is None:
            expected = self.expected[current][path]
            wrong = [key for key in found.keys() | expected.keys() if found.get(key) != expected.get(key)]
            raise SystemExit(f"After {self.faults.total()} faults, these parts of {path.name} differ: {wrong[:10]}")
        self.compared += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="end each kind's faults after this long")
    parser.add_argument("--kinds", nargs="+", choices=soak_jobs.KINDS, default=list(soak_jobs.KINDS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--codecs", default="auto", help="gpu tries the GPU's codecs, which auto keeps for larger jobs")
    arguments = parser.parse_args()
    run_keys = {"device": arguments.device, "codecs": arguments.codecs}
    faults, compared = collections.Counter(), 0
    for name in arguments.kinds:
        kind = soak_jobs.KINDS[name]
        deadline = time.monotonic() + arguments.seconds
        with (
            tempfile.TemporaryDirectory() as folder,
            soak_bucket.mirrored(Path(folder)) if kind.is_in_bucket else contextlib.nullcontext() as bucket,
        ):
            soak = Soak(Path(folder), kind, run_keys, f"{name} {arguments.seed}", bucket)
            while soak.faults.total() < arguments.faults / len(arguments.kinds) and time.monotonic() < deadline:
                soak.between_runs()
                soak.run(with_faults=True)
                print(f"{name}: {soak.faults.total()} faults, {soak.compared} outputs compared", file=sys.stderr)
            # The first may be refused for a stranger's file, which is then taken away.
            for _ in range(1 + bool(soak.strangers)):
                soak.run(with_faults=False)
            if bucket:
                bucket.check_no_upload_is_left()
        faults, compared = faults + soak.faults, compared + soak.compared
    print(f"{faults.total()} faults {dict(faults)}.")
    print(f"No file was lost, and all {compared} outputs equal an uninterrupted one, byte for byte.")


if __name__ == "__main__":
    main()
