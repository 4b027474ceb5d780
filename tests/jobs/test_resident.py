import platform
import subprocess
import sys

import pytest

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
