"""Files read and written many at a time."""

import errno
import os
import subprocess
import sys

import google_crc32c
import numpy as np
import pytest

from haloconv.array_io import codecs
from haloconv.stores import bulk
from haloconv.stores.folder import Folder
from tests.helpers import snapshot


def test_sizes_and_reads_say_which_files_failed(folder, rng):
    content, out = rng.bytes(1000), np.zeros((4, 300), np.uint8)
    (folder / "µ b").write_bytes(content)
    paths, before = ["µ b", "absent", "µ b", "µ b"], os.listdir("/dev/fd")
    assert bulk.stat(paths)[0].tolist() == [1000, -1, 1000, 1000]
    assert bulk.stat(["µ b", "."])[1].tolist() == [os.stat("µ b").st_mtime_ns, -1]
    done = bulk.read(paths, [5, 0, 701, 700], out.ctypes.data + 300 * np.arange(4), np.array([200, 9, 300, 300]))
    assert done.tolist() == [True, False, False, True]
    assert out[0].tobytes() == content[5:205] + bytes(100)
    assert out[3].tobytes() == content[700:]
    assert len(os.listdir("/dev/fd")) <= len(before)


@pytest.mark.parametrize("durable", [False, True])
def test_writing_makes_folders_replaces_files_and_leaves_no_draft(folder, rng, durable):
    for _ in range(2):
        contents = {f"c/{i % 3}/{i}": rng.integers(0, 256, 100 * i, np.uint8) for i in range(7)}
        Folder(str(folder / "out")).write_many(contents, durable)
        assert snapshot("out") == {key: content.tobytes() for key, content in contents.items()}


def test_a_file_that_is_written_in_part_never_replaces_a_whole_one(folder):
    script = """
import resource, numpy as np
from haloconv.stores.folder import Folder

Folder("out").write("large", b"old", True)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    Folder("out").write_many({"large": np.ones(1001, "u1"), "small": np.ones(3, "u1")}, True)
except OSError as error:
    print(error.errno)
"""
    assert int(subprocess.check_output([sys.executable, "-B", "-c", script])) == errno.EFBIG
    assert snapshot("out") == {"large": b"old", "small": b"\1\1\1"}


@pytest.mark.parametrize("library", [True, False])
def test_checksums(rng, monkeypatch, library):
    if not library:
        monkeypatch.setattr(codecs, "_crc32c", lambda: None)
    buffer, (starts, ends) = rng.integers(0, 256, 5000, np.uint8), np.sort(rng.integers(0, 5000, (2, 40)), axis=0)
    expected = [google_crc32c.value(buffer[a:b].tobytes()) for a, b in zip(starts, ends)]
    assert codecs.checksums(buffer, starts, ends).view("<u4").ravel().tolist() == expected
