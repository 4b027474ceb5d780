import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import reference
from tests.helpers import convolution, make_zarr

BATCH = {"cores": 1, "memory": "1GB", "walltime": "00:10:00", "interface": "lo"}

_SBATCH = r"""
cp "$1" job-$$.sh
cluster=$(sed -n 's/^#SBATCH --clusters=//p' "$1")
entry=queues/${cluster:-default}/$$
mkdir -p ${entry%/*}
sed -n 's/^#SBATCH -p //p' "$1" >$entry
# The job's own session ends itself when its entry is gone. So no process is ever signalled by its id.
supervise='(bash $0; rm -f $1) & while [ -e $1 ] && [ $SECONDS -lt 300 ]; do sleep 0.1; done; kill -KILL 0'
setsid bash -c "$supervise" job-$$.sh $entry >slurm-$$.out 2>&1 </dev/null &
echo $$ >>submitted
if grep -qx '#SBATCH --parsable' "$1"; then
    echo "$$${cluster:+;$cluster}"
else
    echo "Submitted batch job $$${cluster:+ on cluster $cluster}"
fi
"""
_READ_OPTIONS = """
cluster=default
for word; do case $word in --clusters=*) cluster=${word#*=};; --all) all=yes;; esac; done
"""
_SQUEUE = """
echo "$@" >>looks
[ $cluster = default ] || echo "CLUSTER: $cluster"
for number in $(ls queues/$cluster); do
    partition=$(cat queues/$cluster/$number)
    [ "$partition" = hidden -a -z "$all" ] || [ "${SQUEUE_PARTITION:-$partition}" != "$partition" ] || echo $number
done
"""


def finished(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def case(rng):
    x, weights = rng.random((320, 320)), rng.random((5, 4))
    make_zarr("in.zarr", x, (16, 16))
    return convolution(weights), reference.convolve(x, weights)


@pytest.fixture
def commands(folder, monkeypatch):
    """Puts shell scripts on the path, by name."""
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def install(**scripts):
        for name, text in scripts.items():
            Path(name).write_text(f"#!/bin/bash\n{text}\n")
            Path(name).chmod(0o755)

    return install


@pytest.fixture
def local_slurm(commands, folder):
    """A stand-in for Slurm that runs each batch job at once. A job is the file queues/CLUSTER/NUMBER while it lasts."""
    Path("queues/default").mkdir(parents=True)
    commands(sbatch=_SBATCH, squeue=_READ_OPTIONS + _SQUEUE, scancel=_READ_OPTIONS + "rm queues/$cluster/${@: -1}")
    yield {**BATCH, "kind": "slurm"}
    shutil.rmtree(folder / "queues")
