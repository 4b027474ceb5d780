"""Whether the process that left a record is at work, as seen from other processes and containers."""

import json
import os
import subprocess
import sys
import time

import psutil

from haloconv.publishing.liveness import SILENCE_SECONDS, Process
from tests.namespaces import container

DESCRIBE = (
    "import json, haloconv.publishing.liveness as m; print(json.dumps(m.Process.current()._asdict()), flush=True)"
)


def long_ago():
    return time.time() - SILENCE_SECONDS - 1


def test_a_process_in_a_container_with_our_host_name_is_judged_by_its_heartbeat():
    with container() as other:
        command = other.command(sys.executable, "-c", f"{DESCRIBE}; import sys; sys.stdin.read()")
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
            process = Process.from_json(json.loads(running.stdout.readline()))
            assert process.host == Process.current().host
            assert process.is_alive(time.time())
            assert not process.is_alive(long_ago())


def test_a_process_beside_ours_is_looked_up_unless_its_record_is_too_old_to_say_so():
    ended = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE]))
    living = Process.current()._asdict()
    assert not Process.from_json(ended).is_alive(time.time())
    assert Process.from_json(living).is_alive(long_ago())

    del ended["process_table"], living["process_table"]
    assert Process.from_json(ended).is_alive(time.time())
    assert not Process.from_json(ended).is_alive(long_ago())
    assert Process.from_json(living).is_alive(long_ago())


def test_a_zombie_is_at_work_until_its_last_thread_has_ended():
    leave = "threading.Thread(target=lambda: os._exit(len(os.read(0, 1)))).start(); ctypes.CDLL(None).pthread_exit(0)"
    command = [sys.executable, "-c", f"{DESCRIBE}; import ctypes, os, threading; {leave}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        process = Process.from_json(json.loads(running.stdout.readline()))
        while psutil.Process(running.pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        assert process.is_alive(long_ago())
        running.stdin.close()
        os.waitid(os.P_PID, running.pid, os.WEXITED | os.WNOWAIT)
        assert not process.is_alive(time.time())
