"""A worker process for a run's own cluster: `python -m haloconv.cluster.worker_main ADDRESS THREADS FOLDER`.

It is started as a module, so it never imports the caller's script. It ends when its standard input closes, which
happens however its parent ends.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import sys
import threading
from typing import Any

SUPERVISED = "HALOCONV_SUPERVISED"


def _end_with_parent(folder: str) -> None:
    while os.read(0, 1):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


async def _serve(address: str, threads: int, folder: str) -> None:
    from distributed import Worker

    # The plan bounds the memory, so Dask need not pause or spill.
    options: dict[str, Any] = {
        "host": "127.0.0.1",
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
        "memory_limit": 0,
    }
    async with Worker(address, nthreads=threads, local_directory=folder, **options) as worker:
        await worker.finished()


def main() -> None:
    address, threads, folder = sys.argv[1:]
    os.environ[SUPERVISED] = "1"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    asyncio.run(_serve(address, int(threads), folder))
    os._exit(1)


if __name__ == "__main__":
    main()
