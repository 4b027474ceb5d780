"""Runs the CUDA kernels on the CPU, compiled by g++, so that their arithmetic is tested without a GPU."""

import ctypes
import dataclasses
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import haloconv_workers
from haloconv_workers.core.device import Gpu
from haloconv_workers.cuda.runtime import CudaRuntime
from tests.emulator.streams import decode_stream, encode_stream

KERNELS = Path(haloconv_workers.__file__).parent / "cuda/kernels"
HEADERS = [Path(__file__).with_name(name) for name in ("threads.h", "tensor_cores.h")]

H100 = Gpu("H100", 90, 80 << 30, 132, 1.98e9, 3.35e12, 227 << 10, 228 << 10, 2048, 2, 2560 << 20)


@functools.cache
def library(unit):
    source = (KERNELS / unit.file).read_text()
    names = re.findall(r'extern "C" __global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(', source)
    text = source + "".join(f"EXPORT({name})\n" for name in names)
    everything = [unit, text, *(path.read_text() for path in [*HEADERS, *sorted(KERNELS.glob("*.cuh"))])]
    folder = Path(tempfile.gettempdir(), f"haloconv-emulator-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr(everything).encode()).hexdigest()}.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-Og", "-w", "-shared", "-fPIC", *(f"-include{path}" for path in HEADERS), "-I", KERNELS]
        macros = [f"-D{name}={value}" for name, value in unit.macros]
        subprocess.run(["g++", *flags, *macros, "-xc++", "-", "-o", draft], input=text, text=True, check=True)
        draft.replace(path)
    return ctypes.CDLL(path)


def by_value(argument):
    if argument is None or (isinstance(argument, np.ndarray) and argument.dtype.kind != "V"):
        return np.array([0 if argument is None else argument.ctypes.data], np.uint64)
    return np.array(argument)


class Workspace:
    def __init__(self, patch, batch, dtype):
        self.patch, self.axes = patch, range(1, 1 + len(patch))
        self.samples = np.zeros((batch, *patch), dtype)
        self.spectra = np.fft.rfftn(self.samples, axes=self.axes).copy()

    @np.errstate(all="ignore")
    def forward(self):
        self.spectra[...] = np.fft.rfftn(self.samples, axes=self.axes)

    @np.errstate(all="ignore")
    def inverse(self):
        self.samples[...] = np.fft.irfftn(self.spectra, self.patch, self.axes, norm="forward")


class Emulator(CudaRuntime):
    xp = np

    def __init__(self, device=H100, **changes):
        super().__init__(64 << 20)
        self.device = dataclasses.replace(device, **changes)

    def empty(self, shape, dtype):
        return np.full(np.prod(shape, dtype=int) * dtype.itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)

    def upload(self, host):
        return np.require(host, host.dtype.newbyteorder("="), "A")

    def download(self, array, out=None):
        if out is not None:
            out[...] = array
        return array if out is None else out

    def constant(self, host):
        return np.ascontiguousarray(host)

    def address(self, array):
        return array.ctypes.data

    def transfer(self, source, target, nbytes):
        ctypes.memmove(target, source, nbytes)

    def decompress(self, codec, sources, sizes, targets, lengths):
        def one(source, size, target, length):
            if (values := decode_stream(codec, ctypes.string_at(source, size), length)) is not None:
                ctypes.memmove(target, values, length)
            return values is not None

        return np.array([one(*row) for row in np.stack([sources, sizes, targets, lengths], 1).tolist()])

    def compress(self, codec, sources, lengths):
        assert not (sources % 4).any()
        runs = zip(sources.tolist(), lengths.tolist())
        frames = [np.frombuffer(encode_stream(codec, ctypes.string_at(*run)), np.uint8) for run in runs]
        return frames, np.array([frame.ctypes.data for frame in frames]), np.array([frame.size for frame in frames])

    def launcher(self, kernel, blocks, *last):
        assert kernel.shared <= self.device.shared_per_block
        function = getattr(library(kernel.unit), f"launch_{kernel.name}")

        def launch(*arguments):
            values = [by_value(argument) for argument in (*arguments, *last)]
            assert sum(value.nbytes for value in values) <= 4096
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            sizes = (ctypes.c_size_t * len(values))(*(value.nbytes for value in values))
            assert function(blocks, kernel.threads, ctypes.c_size_t(kernel.shared), pointers, sizes, len(values)) == 0

        return launch

    def transform_batches(self, patch, batch, dtype, count, work):
        space = Workspace(patch, batch, dtype)
        for index in range(count):
            work(index, space)
