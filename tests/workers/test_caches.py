"""Compiled code is cached on disk where that is possible, and a run needs no such place."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core import caching

from haloconv_workers.cuda.cache_folders import kernel_cache
from haloconv_workers.engines.cpu.compiling import compiled


def doubled(number):
    return 2 * number


@pytest.mark.parametrize(
    ("owner", "method", "number"),
    [(caching._CacheLocator, "ensure_cache_path", errno.EROFS), (caching.IndexDataCacheFile, "save", errno.EDQUOT)],
)
def test_a_loop_runs_with_no_writable_folder_or_a_full_one(monkeypatch, tmp_path, owner, method, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(owner, method, fail)
    assert compiled(doubled)(21) == 42


def test_a_loop_is_compiled_once_where_a_folder_is_writable(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    first, second = compiled(doubled), compiled(doubled)
    assert first(1) == second(1) == 2
    assert (len(first.stats.cache_hits), len(second.stats.cache_hits)) == (0, 1)


def test_a_user_with_no_home_has_no_kernel_cache(monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(Path, "home", no_home)
    monkeypatch.delenv("HALOCONV_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert kernel_cache() is None


def test_gpus_are_looked_for_with_no_writable_home(tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "file").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUPY_CACHE")}
    script = "from haloconv_workers import runtimes; runtimes.visible_devices('auto'); import cupy"
    subprocess.run([sys.executable, "-c", script], env=environment | {"HOME": str(tmp_path / "file/home")}, check=True)
