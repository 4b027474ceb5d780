"""The `run` section of a job: where and how it runs."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ValidationInfo,
    model_validator,
)

from haloconv.settings.fields import (
    AnyCase,
    AsText,
    ByteCount,
    Count,
    Extents,
    Location,
    Model,
    location,
    shown,
)
from haloconv_workers.core.device import DeviceRequest
from haloconv_workers.core.errors import JobError


def _word(text: str) -> str:
    if not re.fullmatch(r"[\w.,:@+=/-]+", text):
        raise JobError(
            f"{shown(text)} would not stay plain text in a batch script.", "Use letters, digits and .,:@+=/-_."
        )
    return text


def _line(text: str) -> str:
    if not text.isprintable():
        raise JobError(f"{shown(text)} is not one line of text.", "Give each directive as its own entry.")
    return text


_Word = Annotated[str, AsText, AfterValidator(_word)]


class Cluster(Model):
    """Workers from a batch system, one for each batch job."""

    kind: Annotated[Literal["slurm", "pbs", "lsf", "sge"], AnyCase]
    """The batch system."""
    jobs: Count = 1
    """The number of batch jobs. Each runs one worker."""
    cores: Count
    """The cores of each batch job."""
    memory: ByteCount
    """The memory of each batch job."""
    walltime: _Word | None = None
    """The time limit of each batch job, as `[days-]hours:minutes:seconds` or in the batch system's own form. By default
    it is 30 minutes. A batch job that ends is replaced."""
    queue: _Word | None = None
    """The queue or partition to submit to."""
    account: _Word | None = None
    """The account or project to charge."""
    interface: _Word | None = None
    """The network interface on which the scheduler and the workers listen. By default the scheduler listens on all."""
    directives: tuple[Annotated[str, AfterValidator(_line)], ...] = ()
    """More options for the batch system, such as `--gres=gpu:1`."""
    prologue: tuple[str, ...] = ()
    """Shell commands to run before each worker starts. No other text in `cluster` is run as a command."""
    log_directory: Location | None = None
    """The folder for the batch jobs' logs."""


def _scheduler(value: Any, info: ValidationInfo) -> str:
    is_address = isinstance(value, str) and re.fullmatch(r"[\w.-]+:\d+", value)
    return f"tcp://{value}" if is_address else location(value, info)


class Run(Model):
    """Changes the speed, not the answer."""

    device: Annotated[DeviceRequest, AnyCase] = "auto"
    """What computes. `auto` uses a GPU if there is one. `cuda` never falls back to the CPU."""
    halos: Annotated[Literal["auto", "overlap", "read"], AnyCase] = "auto"
    """How a block gets its halo. With `read`, which `auto` means, it reads the halo itself. `overlap` uses Dask's
    `map_overlap`, which takes only a job that makes one array on the input's grid, in one pass and without `where`."""
    block: Extents = None
    """The shape of a block, rounded up to whole shards or chunks. It counts the result's voxels, but the input's under
    `bin` and `reduce`. An unfinished output keeps its own blocks. By default the plan chooses."""
    workers: Count | None = None
    """The number of worker processes to start. By default there is one for each GPU, or else one for every eight
    cores."""
    threads: Count | None = None
    """The number of blocks that a worker computes at once. By default the plan chooses, and takes more for a bucket or
    a web server. On the CPU, it also limits the cores that those blocks are computed on."""
    memory: ByteCount | None = None
    """The [memory](jobs.md#memory) that each worker may use. By default the workers share 75% of the machine's."""
    device_memory: ByteCount | None = None
    """The [GPU memory](jobs.md#memory) that each worker may use. By default it is 85% of the GPU's, and it can't be
    more."""
    codecs: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"
    """[Where chunks are decoded and encoded](jobs.md#codecs-on-the-gpu)."""
    fsync: bool = True
    """Wait until each block is on the disk. With `false`, finished blocks survive a kill, but not a power cut."""
    scheduler: Annotated[str, BeforeValidator(_scheduler)] | None = None
    """The address of a running Dask scheduler, or its scheduler file. By default the run [starts its own
    workers](clusters.md)."""
    cluster: Cluster | None = None
    """Start the workers through a batch system, with [these keys](jobs.md#runcluster)."""

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if self.scheduler and self.cluster:
            raise JobError("scheduler and cluster both say where to run.", "Keep one.")
        return self
