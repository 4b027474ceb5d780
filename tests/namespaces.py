"""Namespaces for what a test does as root, so that it can't reach the machine's processes, mounts or network."""

import contextlib
import os
import subprocess
from typing import NamedTuple

import pytest

_UNSHARE = ["unshare", "--mount", "--pid", "--net", "--ipc", "--uts", "--fork", "--kill-child", "--mount-proc"]
_FIRST_PROCESS = """
set -e
[ $$ = 1 ]
for folder in /run /dev/shm /sys/fs/cgroup; do mount -n -t tmpfs -o size=64m tmpfs $folder; done
echo ready
cat
true
"""
"""Hides the machine's control groups and service sockets, and then collects orphans until its input closes."""


class Container(NamedTuple):
    pid: int
    """A process in the container's mount and network namespaces. It is not collected while the container is in use."""

    def command(self, *words):
        """The command line that runs `words` in the container, in the current folder."""
        files = {"mount": "mnt", "pid": "pid_for_children", "net": "net", "ipc": "ipc", "uts": "uts"}
        options = [f"--{kind}=/proc/{self.pid}/ns/{name}" for kind, name in files.items()]
        return ["nsenter", *options, "env", "-C", os.getcwd(), *map(str, words)]

    def ip(self, text):
        """Configure the container's network. `text` may name another container by its `pid`."""
        subprocess.run(["nsenter", f"--net=/proc/{self.pid}/ns/net", "ip", *text.split()], check=True)


@contextlib.contextmanager
def container():
    """Give a container with the machine's files and host name, or skip the test. Its loopback interface is down.

    The kernel ends every process and mount in it when the context ends, or the test process dies. No signal is sent.
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*_UNSHARE, "sh", "-c", _FIRST_PROCESS], text=True, **pipes) as holder:
        if holder.stdout.readline() != "ready\n":
            pytest.skip(f"can't make namespaces: {holder.stderr.read()}")
        for name in ("mnt", "pid_for_children", "net"):
            assert os.readlink(f"/proc/{holder.pid}/ns/{name}") != os.readlink(f"/proc/self/ns/{name}")
        yield Container(holder.pid)
