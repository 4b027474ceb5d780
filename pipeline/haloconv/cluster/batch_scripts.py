"""What each batch system is asked for, in its own terms."""

from __future__ import annotations

import re
import shlex
import sys
from typing import Any

from haloconv.settings.run import Cluster
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import ceil_div

_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")


def _walltime(spec: Cluster) -> str | None:
    """`[days-]hours:minutes:seconds` is converted for the systems that lack it. Other forms are their own."""
    if spec.kind == "slurm" or not (match := _CLOCK.fullmatch(spec.walltime or "")):
        return spec.walltime
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    hours += 24 * days
    if spec.kind != "lsf":
        return f"{hours:02}:{minutes:02}:{seconds:02}"
    hours, minutes = divmod(60 * hours + minutes + ceil_div(seconds, 60), 60)
    return f"{hours:02}:{minutes:02}"


def _sge_directives(spec: Cluster) -> list[str]:
    """dask-jobqueue asks SGE for neither cores nor memory. Sites name both as they like, so the job's own go first."""
    given = " ".join(spec.directives)
    directives = []
    if spec.cores > 1 and not re.search(r"(^|\s)-pe\s", given):
        directives.append(f"-pe smp {spec.cores}")
    if not re.search(r"(mem\w*|h_rss|h_data)=", given):
        # SGE counts memory for each core.
        directives.append(f"-l mem_free={ceil_div(spec.memory, spec.cores << 20)}M")
    return directives


def jobqueue_options(spec: Cluster) -> dict[str, Any]:
    """The arguments of a dask-jobqueue cluster. Raises JobError."""
    if spec.log_directory and shlex.quote(spec.log_directory) != spec.log_directory:
        raise JobError(
            f"log_directory {spec.log_directory} would not stay plain text in a batch script.", "Use a plainer path."
        )
    return {
        "cores": spec.cores,
        "memory": f"{spec.memory}B",
        "processes": 1,
        "queue": spec.queue,
        "account" if spec.kind in ("slurm", "pbs") else "project": spec.account,
        "walltime": _walltime(spec),
        "interface": spec.interface,
        "job_extra_directives": [*(_sge_directives(spec) if spec.kind == "sge" else []), *spec.directives],
        "job_script_prologue": list(spec.prologue),
        "log_directory": spec.log_directory,
        "job_name": "haloconv",
        # Before Python 3.11.12, Dask's profiler can hang a worker (CPython issue 106883).
        "python": f"env DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False {shlex.quote(sys.executable)}",
    }
