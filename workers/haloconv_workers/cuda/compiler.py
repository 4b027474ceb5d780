"""Compiles `.cu` files with NVRTC and caches the result on disk. Needs neither a GPU nor a driver."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import tempfile
from pathlib import Path

from cupy_backends.cuda.libs import nvrtc

from haloconv_workers.core.errors import DeviceError, RunError
from haloconv_workers.cuda.cache_folders import kernel_cache
from haloconv_workers.cuda.kernel import Unit

KERNELS = Path(__file__).parent / "kernels"
_CHECKSUM = hashlib.sha256().digest_size


@functools.cache
def _sources() -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted(KERNELS.glob("*.cu*"))}


def _options(unit: Unit, capability: int) -> list[str]:
    return [f"-arch=sm_{capability}", "-std=c++17", *(f"-D{name}={value}" for name, value in unit.macros)]


def compile_unit(unit: Unit, capability: int) -> bytes:
    headers = {name: text for name, text in _sources().items() if name.endswith(".cuh")}
    program = nvrtc.createProgram(
        _sources()[unit.file], unit.file, [text.encode() for text in headers.values()], [n.encode() for n in headers]
    )
    try:
        nvrtc.compileProgram(program, _options(unit, capability))
        # CuPy drops the last byte, a zero, as if the code were a C string.
        return bytes(nvrtc.getCUBIN(program)) + b"\0"
    except nvrtc.NVRTCError:
        raise RunError(f"{unit} doesn't compile for sm_{capability}:\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def cubin(unit: Unit, capability: int) -> tuple[bytes, bool]:
    """Machine code for a unit, and whether it had to be compiled. A damaged or unwritable cache only costs time."""
    try:
        version = nvrtc.getVersion()
    except RuntimeError as error:
        raise DeviceError(f"CUDA's compiler NVRTC can't be loaded ({error}).", "Install CuPy's ctk extra.") from None
    key = repr((version, unit.file, _options(unit, capability), _sources()))
    if (cache := kernel_cache()) is None:
        return compile_unit(unit, capability), True
    path = cache / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM:]).digest() == stored[:_CHECKSUM]:
            return stored[_CHECKSUM:], False
    code = compile_unit(unit, capability)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "draft")
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    return code, True
