"""A GPU's UUID, from a stand-in for NVIDIA's driver that is called as C is."""

import ctypes
import types

import pytest

from haloconv_workers.core.errors import DeviceError
from haloconv_workers.cuda.driver import device_uuid

INVALID_DEVICE = 101


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.c_int)
def get_device(device, index):
    device[0] = 10 + index
    return 0 if index < 2 else INVALID_DEVICE


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
def get_slice_uuid(uuid, device):
    ctypes.memmove(uuid, bytes(15) + bytes([device]), 16)
    return 0


def test_mig_slices_of_one_card_have_uuids_of_their_own(monkeypatch):
    driver = types.SimpleNamespace(cuDeviceGet=get_device, cuDeviceGetUuid_v2=get_slice_uuid)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    assert [device_uuid(index) for index in range(2)] == ["00" * 15 + "0a", "00" * 15 + "0b"]
    with pytest.raises(DeviceError, match="no UUID for GPU 2 .CUDA error 101"):
        device_uuid(2)
