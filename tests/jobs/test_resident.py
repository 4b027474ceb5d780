import platform
import subprocess
import sys

import pytest

from haloconv.planning.resources import Resources
from haloconv.running.local_cluster import malloc_arenas
from tests.emulator import H100

SCRIPT = """
import psutil
from haloconv.running.resident import Resident

size = lambda: psutil.Process().memory_info().rss
start = size()
pieces = [bytes([1]) * 50_000 for _ in range(4000)]
kept = pieces[::100]
del pieces
roomy = Resident(start + 400_000_000)
roomy.note()
assert roomy.peak > start + 150_000_000
tight = Resident(start + 100_000_000)
tight.note()
assert tight.peak < start + 50_000_000
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators keep memory in their own ways")
def test_freed_memory_is_given_back_only_beyond_the_plan():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


@pytest.mark.parametrize("gigabytes", [2, 5, 96])
def test_malloc_s_arenas_keep_a_small_share_of_a_gpu_worker_s_memory(gigabytes):
    resources = Resources(H100, 1, 16, 6, gigabytes << 30, None, "", None)
    assert 0 < malloc_arenas(resources) * (64 << 20) <= resources.memory / 16
