"""Names one compiled form of a kernel, and estimates how long a launch takes."""

from __future__ import annotations

from typing import NamedTuple

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import ceil_div

C_TYPES = {
    "b1": "unsigned char",
    "i1": "signed char",
    "u1": "unsigned char",
    "i2": "short",
    "u2": "unsigned short",
    "i4": "int",
    "u4": "unsigned",
    "i8": "long long",
    "u8": "unsigned long long",
    "f2": "Half",
    "f4": "float",
    "f8": "double",
}

LAUNCH_SECONDS = 3e-6
_USABLE_BANDWIDTH = 0.87


def c_type(dtype: DType) -> str:
    return C_TYPES[f"{dtype.kind}{dtype.itemsize}"]


class Unit(NamedTuple):
    """A `.cu` file with its macros: what the compiler sees."""

    file: str
    macros: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, file: str, source: DType, real: DType, **macros: int | str) -> Unit:
        return cls(file, (("SOURCE", c_type(source)), ("REAL", c_type(real)), *macros.items()))


class Kernel(NamedTuple):
    unit: Unit
    name: str
    threads: int
    shared: int = 0
    """Bytes of dynamic shared memory."""

    def resident(self, gpu: Gpu, registers: int) -> int:
        """Thread blocks on a multiprocessor at once, with this many registers a thread. 0 if the kernel doesn't fit."""
        if self.shared > gpu.shared_per_block:
            return 0
        reserved = gpu.shared_per_multiprocessor - gpu.shared_per_block
        by_shared = gpu.shared_per_multiprocessor // max(1, self.shared + reserved)
        return min(by_shared, 65536 // (registers * self.threads), gpu.threads_per_multiprocessor // self.threads, 16)


def launch_seconds(gpu: Gpu, traffic: float, blocks: int, instructions: float, overlap: float = 3.0) -> float:
    """A launch that moves `traffic` bytes, in `blocks` thread blocks that each issue `instructions` over all threads.

    Memory time and arithmetic time combine as a norm of order `overlap`: 1 adds them, and infinity hides the lesser.
    """
    memory = traffic / (_USABLE_BANDWIDTH * gpu.bandwidth)
    arithmetic = ceil_div(blocks, gpu.multiprocessors) * instructions / (gpu.lanes * gpu.clock)
    return float(LAUNCH_SECONDS + (memory**overlap + arithmetic**overlap) ** (1 / overlap))
