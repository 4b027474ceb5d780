"""The workers that a job is planned for."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from haloconv.base.amounts import format_bytes
from haloconv.base.urls import is_url
from haloconv.job.model import Job
from haloconv_workers.core.device import TYPICAL_GPU, Cpu, Device, DeviceRequest, Gpu
from haloconv_workers.core.errors import DeviceError, located
from haloconv_workers.core.region import ceil_div
from haloconv_workers.cuda import nvcomp
from haloconv_workers.runtimes import current_device, passed_over, visible_devices

_CORES_A_CPU_WORKER = 8
"""More threads than this in one process would queue for the GIL."""
_GPU_THREADS = 8
_MEMORY_SHARE = 0.75
"""The share of a machine's or a worker's memory that a job may take. Dask pauses a worker at 0.8."""
_CLIENT_BYTES = 300 << 20


class Resources(NamedTuple):
    """Every figure but `workers` is for one worker, the least of them."""

    device: Device
    workers: int
    cores: int
    threads: int
    """The most blocks that it can work on at once."""
    memory: int
    device_memory: int | None
    origin: str
    nvcomp_missing: str | None
    """Why nvCOMP can't be used."""
    warnings: tuple[str, ...] = ()
    memory_bound: str | None = None
    """Why a larger `run.memory` would not raise `memory`, if it wouldn't."""
    is_local: bool = False
    """True if the run starts all the workers on this machine."""

    def cores_for_each(self, blocks: int) -> int:
        """The cores that a CPU worker may compute on, if there are so many blocks. `run.threads` limits them."""
        if self.threads < self.cores:
            return self.threads
        # The cores of a local worker that gets no block are free for the others.
        return self.cores * self.workers // min(blocks, self.workers) if self.is_local else self.cores

    def reusable(self, planned: int) -> int:
        """Freed memory that a worker may keep: half of what is spare, where that makes a GPU's codecs faster."""
        return (self.memory - planned) // 2 if self.device.kind == "cuda" else 0


def machine_cores() -> int:
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)


def machine_memory() -> int:
    """The bytes of memory that this machine has, or that its container or batch job is limited to."""
    from distributed.system import MEMORY_LIMIT

    return int(MEMORY_LIMIT)


class _Memory(NamedTuple):
    """The host memory that one worker can have, in bytes."""

    default: float
    most: float
    """What a larger `run.memory` is lowered to. Beyond this, the system or Dask would stop the worker."""
    bound: str
    """Why there is no more, as a message says it."""

    @classmethod
    def share_of_machine(cls, total: int, workers: int, reserved: int = 0) -> _Memory:
        """`reserved` bytes of the machine go to the client."""
        bound = f"the machine has {format_bytes(total)}" + (f" for {workers:,} workers" if workers > 1 else "")
        return cls((_MEMORY_SHARE * total - reserved) / workers, (total - reserved) / workers, bound)

    @classmethod
    def within_limit(cls, limit: int) -> _Memory:
        """For a worker that Dask limits to this many bytes."""
        usable = _MEMORY_SHARE * limit
        return cls(usable, usable, f"a job may use {format_bytes(int(usable))} of a worker's {format_bytes(limit)}")


def _resources(
    job: Job, device: Device, workers: int, cores: int, threads: int, memory: _Memory, sharers: int, origin: str
) -> Resources:
    """`sharers` workers use one GPU."""
    on_gpu = isinstance(device, Gpu)
    run = job.run
    card = int(0.85 * device.memory / sharers) if isinstance(device, Gpu) else None
    # A block waits for a server several times, and other blocks use the cores meanwhile.
    busy = 2 * cores + 2 if any(is_url(spec.path) for spec in (job.input, *job.outputs)) else cores + on_gpu
    threads = min(threads, run.threads or (min(_GPU_THREADS, busy) if on_gpu else busy))
    device_memory = card and min(card, run.device_memory or card)
    wanted = run.memory or memory.default
    allowed = int(min(wanted, memory.most))
    # Many workers are the cause of a shortage also where the job leaves their memory to the default.
    is_bound = wanted >= memory.most or (run.memory is None and workers == run.workers and workers > 1)
    bound = memory.bound if is_bound else None
    return Resources(device, workers, cores, threads, allowed, device_memory, origin, nvcomp.missing(), (), bound)


def local_devices(job: Job) -> tuple[Device, ...]:
    """The GPUs of this machine that a job may use, or else its CPU. Raises JobError."""
    with located(job.where("run.device")):
        return visible_devices(job.run.device)


def of_this_machine(job: Job) -> Resources:
    devices = local_devices(job)
    cores = machine_cores()
    on_gpu = devices[0].kind == "cuda"
    workers = job.run.workers or (len(devices) if on_gpu else ceil_div(cores, _CORES_A_CPU_WORKER))
    device = min(devices[:workers], key=lambda device: getattr(device, "memory", 0))
    memory = _Memory.share_of_machine(machine_memory(), workers, _CLIENT_BYTES)
    sharers = ceil_div(workers, len(devices))
    found = _resources(job, device, workers, max(1, cores // workers), 1 << 10, memory, sharers, "started by the run")
    return found._replace(warnings=tuple(passed_over(job.run.device)), is_local=True)


def of_batch_jobs(job: Job) -> Resources:
    """The workers that a batch system is expected to start."""
    cluster = job.run.cluster
    assert cluster is not None
    wants_gpu = job.run.device == "cuda" or (job.run.device == "auto" and "gpu" in " ".join(cluster.directives).lower())
    device = TYPICAL_GPU if wants_gpu else Cpu()
    memory = _Memory.within_limit(cluster.memory)
    return _resources(
        job, device, cluster.jobs, cluster.cores, cluster.cores, memory, 1, f"to be started by {cluster.kind}"
    )


class Probe(NamedTuple):
    """What a worker says of itself."""

    device: Device | None
    trouble: DeviceError | None
    host: str
    cores: int
    threads: int
    memory: int
    machine_memory: int
    nvcomp_missing: str | None
    warnings: tuple[str, ...] = ()


def probe(request: DeviceRequest, dask_worker: Any) -> Probe:
    import socket

    try:
        device = current_device(request)
        trouble = None
    except DeviceError as error:
        device = None
        trouble = error
    limit = dask_worker.memory_manager.memory_limit or 0
    return Probe(
        device,
        trouble,
        socket.gethostname(),
        machine_cores(),
        dask_worker.state.nthreads,
        limit,
        machine_memory(),
        nvcomp.missing(),
        tuple(passed_over(request)) if device else (),
    )


def of_workers(job: Job, probes: dict[str, Probe]) -> Resources:
    for address, worker in probes.items():
        if worker.trouble:
            cause = f"on the worker {address}, {worker.trouble.cause}"
            raise DeviceError(cause, worker.trouble.remedy, job.where("run.device"))
    found = list(probes.values())
    on_host = Counter(worker.host for worker in found)
    gpus = [worker.device for worker in found if isinstance(worker.device, Gpu)]
    sharers = max(Counter(gpu.uuid for gpu in gpus).values(), default=1)
    device: Device = min(gpus, key=lambda gpu: gpu.memory) if len(gpus) == len(found) else Cpu()
    # A GPU worker often has one thread, and still owns its share of the cores.
    cores = min(max(1, worker.cores // on_host[worker.host]) for worker in found)
    threads = min(worker.threads for worker in found)
    cores = job.run.cluster.cores if job.run.cluster else cores if device.kind == "cuda" else min(cores, threads)
    shares = [
        _Memory.within_limit(worker.memory)
        if worker.memory
        else _Memory.share_of_machine(worker.machine_memory, on_host[worker.host])
        for worker in found
    ]
    memory = min(shares, key=lambda share: share.most)._replace(default=min(share.default for share in shares))
    workers = job.run.cluster.jobs if job.run.cluster else len(found)
    resources = _resources(job, device, workers, cores, threads, memory, sharers, "on the cluster")
    return resources._replace(
        nvcomp_missing=next(filter(None, (worker.nvcomp_missing for worker in found)), None),
        warnings=tuple(dict.fromkeys(warning for worker in found for warning in worker.warnings)),
    )
