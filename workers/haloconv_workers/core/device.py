"""Descriptions of devices. They are plain data, so a client with no GPU can plan for one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, Literal

DeviceKind = Literal["cpu", "cuda"]
DeviceRequest = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class Cpu:
    kind: ClassVar[DeviceKind] = "cpu"
    name: str = "CPU"


@dataclass(frozen=True)
class Gpu:
    kind: ClassVar[DeviceKind] = "cuda"
    name: str
    capability: int
    """Compute capability: 90 for sm_90."""
    memory: int
    multiprocessors: int
    clock: float
    """Cycles a second."""
    bandwidth: float
    """Bytes a second, at the memory bus's peak."""
    shared_per_block: int
    shared_per_multiprocessor: int
    threads_per_multiprocessor: int
    double_ratio: int
    """How many times slower float64 arithmetic is than float32."""
    scratch: int
    """Bytes that one FFT correlation may take for batches of patches."""
    index: int = field(default=0, compare=False)
    """Among the GPUs that its process sees."""
    uuid: str = field(default="", compare=False)
    """The same in every process, whatever number each sees the GPU under."""

    @property
    def lanes(self) -> int:
        """Float32 operations a multiprocessor starts in a cycle."""
        return 64 if self.capability <= 80 else 128


Device = Cpu | Gpu

OLDEST_CAPABILITY = 75

TYPICAL_GPU = Gpu("a typical 16 GB GPU", 75, 15 << 30, 40, 1.59e9, 320e9, 64 << 10, 64 << 10, 1024, 32, 480 << 20)
"""A T4, the smallest supported card. It stands in when a job is planned before its workers exist."""
