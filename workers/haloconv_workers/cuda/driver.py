"""What CuPy doesn't ask of NVIDIA's driver."""

from __future__ import annotations

import ctypes

from haloconv_workers.core.errors import DeviceError

_UUID_BYTES = 16


def device_uuid(index: int) -> str:
    """The UUID of a visible GPU, or of the slice if it is a MIG slice. The CUDA runtime must have listed the GPUs.

    The UUID among the runtime's device properties is the whole card's, and so the same for all its slices.
    """
    driver = ctypes.CDLL("libcuda.so.1")
    device = ctypes.c_int()
    uuid = ctypes.create_string_buffer(_UUID_BYTES)
    if status := driver.cuDeviceGet(ctypes.pointer(device), index) or driver.cuDeviceGetUuid_v2(uuid, device):
        raise DeviceError(f"NVIDIA's driver gives no UUID for GPU {index} (CUDA error {status}).", "Check nvidia-smi.")
    return uuid.raw.hex()
