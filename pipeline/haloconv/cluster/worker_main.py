"""A worker process for a run's own cluster: `python -m haloconv.cluster.worker_main`.

It loads its libraries while the client plans, and then reads its `Orders` as one line of JSON on its standard input. A
line before them may name its GPU, so that it starts CUDA meanwhile too. It ends when its input closes, which happens
however its parent ends. As a module, it never imports the caller's script.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import shutil
import signal
import sys
import threading
from typing import Any, NamedTuple

SUPERVISED = "HALOCONV_SUPERVISED"

_LIBRARIES = ("distributed", "tensorstore", "haloconv.running.tasks", "haloconv.running.block_worker")
_M_ARENA_MAX = -8
"""An option of glibc's mallopt."""


class Orders(NamedTuple):
    scheduler: str
    key_file: str
    threads: int
    folder: str
    """For the key file and Dask's own files. The worker removes it if the client can't."""
    gpu: str | None
    """Its entry of CUDA_VISIBLE_DEVICES."""
    arenas: int
    """How many of them malloc may keep freed memory in."""


def _load_libraries() -> None:
    """A wrong guess at the device only costs time. Nothing here initialises CUDA."""
    for name in _LIBRARIES:
        importlib.import_module(name)
    if os.path.exists("/dev/nvidiactl"):
        with contextlib.suppress(ImportError):
            importlib.import_module("haloconv_workers.cuda.card")
        # The first block's chunks would all wait for this.
        importlib.import_module("numcodecs")
    else:
        from haloconv_workers.engines.choice import load_cpu_engines

        load_cpu_engines()


def _next_message() -> Any:
    if not (line := sys.stdin.readline()):
        os._exit(0)
    return json.loads(line)


def _start_cuda(gpu: str) -> None:
    from haloconv_workers.runtimes import get_runtime

    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    # The first block meets the same failure, and reports it.
    with contextlib.suppress(Exception):
        get_runtime("cuda")


def _limit_arenas(count: int) -> None:
    import ctypes

    if "MALLOC_ARENA_MAX" not in os.environ and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, count)


def _end_with_parent(folder: str) -> None:
    while os.read(0, 1):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


async def _serve(orders: Orders) -> None:
    from haloconv.cluster.security import PrivateWorker, mutual_tls

    async with PrivateWorker(
        orders.scheduler,
        host="127.0.0.1",
        security=mutual_tls(orders.key_file),
        nthreads=orders.threads,
        local_directory=orders.folder,
        # The plan bounds the memory, so Dask need not pause or spill.
        memory_limit=0,
    ) as worker:
        await worker.finished()


def main() -> None:
    import asyncio

    os.environ[SUPERVISED] = "1"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Imports make many objects and no garbage.
    gc.disable()
    _load_libraries()
    gc.freeze()
    gc.enable()
    while isinstance(message := _next_message(), str):
        _start_cuda(message)
    orders = Orders(*message)
    if orders.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = orders.gpu
    _limit_arenas(orders.arenas)
    threading.Thread(target=_end_with_parent, args=(orders.folder,), daemon=True).start()
    asyncio.run(_serve(orders))
    os._exit(1)


if __name__ == "__main__":
    main()
