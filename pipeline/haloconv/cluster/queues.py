"""Finds batch jobs in their queues, and says how to cancel them."""

from __future__ import annotations

import getpass
import os
import re
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from haloconv.settings.run import Cluster

_ENDED = re.compile(r"\s(Eqw|DONE|EXIT)\s|\s[CF]\s+\S+\s*$")
"""A line of a queue that still shows a job which is over: SGE's and LSF's states, and PBS's last column but one."""
_SLURM_CLUSTER = re.compile(r"\d(?: on cluster |;)([\w.-]+)")
"""The cluster in sbatch's answer, without and with --parsable."""
_ANSWER_SECONDS = 60


class Submission(NamedTuple):
    """A batch job's identity. Each Slurm cluster and each PBS server numbers its own jobs."""

    number: str
    server: str | None
    """The Slurm cluster or PBS server that has the job, unless that is the default one."""


def submission_of(spec: Cluster, number: str, answer: str) -> Submission:
    """The identity of a new batch job. `answer` is what the command that submitted it printed."""
    if spec.kind == "slurm" and (match := _SLURM_CLUSTER.search(answer)):
        return Submission(number, match[1])
    if spec.kind == "pbs" and spec.queue and "@" in spec.queue:
        return Submission(number, spec.queue.partition("@")[2])
    return Submission(number, None)


def cancel_arguments(kind: str, submission: Submission) -> list[str]:
    """The arguments that name a batch job to scancel, qdel or bkill. The number alone may name another job."""
    number, server = submission
    if server is None:
        return [number]
    return [f"--clusters={server}", number] if kind == "slurm" else [f"{number}.{server}"]


def _queue_command(kind: str, server: str | None) -> list[str]:
    user = getpass.getuser()
    if kind == "slurm":
        # Without --all, squeue leaves out hidden partitions.
        command = ["squeue", "--all", "--noheader", "--format=%i", "--user", user]
        return [*command, f"--clusters={server}"] if server else command
    command = ["bjobs" if kind == "lsf" else "qstat", "-u", user]
    return [*command, f"@{server}"] if server else command


def queued_jobs(kind: str, server: str | None = None) -> set[str]:
    """The numbers of this user's batch jobs that are waiting or running. Raises OSError or SubprocessError."""
    # A user's defaults for squeue, such as SQUEUE_PARTITION, would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = _queue_command(kind, server)
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_ANSWER_SECONDS, env=environment
    )
    # LSF counts an empty queue as a failure.
    if "No unfinished job found" not in result.stdout + result.stderr:
        result.check_returncode()
    lines = (line for line in result.stdout.splitlines() if not _ENDED.search(line))
    return {match[1] for line in lines if (match := re.match(r"\s*(\d+)", line))}


def not_queued(kind: str, submissions: Collection[Submission]) -> set[Submission]:
    """The submissions that their queues don't show. Raises OSError or SubprocessError."""
    queues = {server: queued_jobs(kind, server) for server in {submission.server for submission in submissions}}
    return {submission for submission in submissions if submission.number not in queues[submission.server]}
