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
    jobs: Count = 1
    cores: Count
    """For each batch job."""
    memory: ByteCount
    """For each batch job."""
    walltime: _Word | None = None
    queue: _Word | None = None
    account: _Word | None = None
    interface: _Word | None = None
    """The network interface on which the scheduler and the workers listen."""
    directives: tuple[Annotated[str, AfterValidator(_line)], ...] = ()
    """More options for the batch system, such as --gres=gpu:1."""
    prologue: tuple[str, ...] = ()
    """Shell commands that run before each worker starts."""
    log_directory: Location | None = None


def _scheduler(value: Any, info: ValidationInfo) -> str:
    is_address = isinstance(value, str) and re.fullmatch(r"[\w.-]+:\d+", value)
    return f"tcp://{value}" if is_address else location(value, info)


class Run(Model):
    """Changes the speed, not the answer."""

    device: Annotated[DeviceRequest, AnyCase] = "auto"
    halos: Annotated[Literal["auto", "overlap", "read"], AnyCase] = "auto"
    """Whether halos come from Dask's map_overlap, or each block reads its own."""
    block: Extents = None
    """What one task computes. It is rounded up to whole shards or chunks."""
    workers: Count | None = None
    """Worker processes to start. By default one for each GPU, or one for every eight cores."""
    threads: Count | None = None
    """Blocks that a worker works on at once."""
    memory: ByteCount | None = None
    """Host memory for each worker."""
    device_memory: ByteCount | None = None
    """GPU memory for each worker."""
    codecs: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"
    """Where zstd and Blosc zstd chunks are decoded and encoded."""
    fsync: bool = True
    """False survives a kill, but not a power cut."""
    scheduler: Annotated[str, BeforeValidator(_scheduler)] | None = None
    """A running Dask scheduler's address, or its scheduler file."""
    cluster: Cluster | None = None

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if self.scheduler and self.cluster:
            raise JobError("scheduler and cluster both say where to run.", "Keep one.")
        return self
