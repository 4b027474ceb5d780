"""Files written into a folder."""

import errno
import subprocess
import sys

import pytest

from haloconv.stores.folder import Folder
from tests.helpers import snapshot


@pytest.mark.parametrize("durable", [False, True])
def test_writing_makes_folders_replaces_files_and_leaves_no_draft(folder, rng, durable):
    for _ in range(2):
        contents = {f"c/{i % 3}/{i}": rng.bytes(100 * i) for i in range(7)}
        Folder(str(folder / "out")).write_many(contents, durable)
        assert snapshot("out") == contents


def test_a_file_that_is_written_in_part_never_replaces_a_whole_one(folder):
    script = """
import resource
from haloconv.stores.folder import Folder

Folder("out").write("large", b"old", True)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    Folder("out").write_many({"small": b"new", "large": bytes(1001)}, True)
except OSError as error:
    print(error.errno)
"""
    assert int(subprocess.check_output([sys.executable, "-B", "-c", script])) == errno.EFBIG
    assert snapshot("out") == {"large": b"old"}
