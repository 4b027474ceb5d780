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
    assert hc.run(f"{stem}finished.yaml", client).to_dict()["state"] == "already finished"
    assert read_status(f"{stem}finished.zarr").finished
    assert verify_job(hc.Job.load(f"{stem}finished.yaml"), None).ok

    recorded = read_status(f"{stem}unfinished.zarr").to_dict()["blocks_done"]
    report = hc.run(f"{stem}unfinished.yaml", client).to_dict()
    assert report["blocks_computed"] > 0
    # Ledger version 1 doesn't say which chunks were left out, so blocks that lack one are done again.
    assert 0 < report["blocks_earlier"] <= recorded if "sparse" in stem else report["blocks_earlier"] == recorded
    expected, resumed = arrays(f"{stem}finished.zarr"), arrays(f"{stem}unfinished.zarr")
    assert resumed.keys() == expected.keys()
    for name, array in expected.items():
        assert resumed[name].metadata.to_dict() | {"attributes": 0} == array.metadata.to_dict() | {"attributes": 0}
        assert_close(resumed[name][...], array[...], 1e-5)
