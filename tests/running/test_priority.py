import subprocess
import sys

import pytest

SCRIPT = """
import os, tensorstore
from haloconv.running.priority import Priority

def nice_values():
    return {os.getpriority(os.PRIO_PROCESS, int(thread)) for thread in os.listdir("/proc/self/task")}

priority, own = Priority(), os.nice(0)
priority.lower_encoders()
assert nice_values() == {own}
metadata = {"shape": [99], "chunks": [1], "dtype": "<u2"}
tensorstore.open({"driver": "zarr", "kvstore": "memory://", "metadata": metadata}, create=True).result()[:] = 1
priority.lower_encoders()
Priority().lower_encoders()
assert os.nice(0) == own
assert nice_values() == {own, min(19, own + 10)}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives threads a nice value")
def test_tensorstore_s_threads_give_way_to_python_s():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
