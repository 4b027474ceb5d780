"""What earlier releases stored still opens, and their unfinished jobs continue.

Each archive holds inputs, and pairs of jobs with the outputs that a release left: one finished and one unfinished.
"""

import tarfile

import pytest
import zarr

import haloconv as hc
from haloconv.inspecting.status import read_status
from haloconv.inspecting.verify import verify_job
from tests.conftest import ROOT
from tests.reference import assert_close


def released_jobs():
    for archive in sorted(ROOT.glob("tests/jobs/released/*.tar.gz")):
        with tarfile.open(archive) as tar:
            stems = [name.removesuffix("unfinished.yaml") for name in tar.getnames() if "unfinished.yaml" in name]
        for stem in stems:
            yield pytest.param(archive, stem, id=f"{archive.name.removesuffix('.tar.gz')}:{stem.rstrip('-')}")


def arrays(path):
    node = zarr.open(path, mode="r")
    return {"": node} if isinstance(node, zarr.Array) else dict(node.arrays())


@pytest.mark.parametrize(("archive", "stem"), list(released_jobs()))
def test_what_a_release_stored_is_continued(client, folder, archive, stem):
    with tarfile.open(archive) as tar:
        tar.extractall(filter="data")
    finished, unfinished = (hc.Job.load(f"{stem}{state}.yaml") for state in ("finished", "unfinished"))
    assert hc.run(finished, client).to_dict()["state"] == "already finished"
    assert read_status(finished.output.path).finished
    is_zarr = finished.output.path.endswith(".zarr")
    assert verify_job(finished, None if is_zarr else 2).ok

    recorded = read_status(unfinished.output.path).to_dict()["blocks_done"]
    report = hc.run(unfinished, client).to_dict()
    assert recorded > 0
    assert report["blocks_computed"] > 0
    # Ledger version 1 doesn't say which chunks were left out, so blocks that lack one are done again.
    assert 0 < report["blocks_earlier"] <= recorded if "sparse" in stem else report["blocks_earlier"] == recorded
    if not is_zarr:
        assert verify_job(unfinished, 2).ok
        return
    expected, resumed = arrays(finished.output.path), arrays(unfinished.output.path)
    assert resumed.keys() == expected.keys()
    for name, array in expected.items():
        assert resumed[name].metadata.to_dict() | {"attributes": 0} == array.metadata.to_dict() | {"attributes": 0}
        assert_close(resumed[name][...], array[...], 1e-5)
