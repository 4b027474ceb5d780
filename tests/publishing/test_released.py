"""What earlier releases stored still opens, and their unfinished jobs continue.

Each archive holds inputs, and pairs of jobs with the outputs that a release left: one finished and one unfinished.
"""

import os
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
import zarr

import haloconv as hc
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.axes.units import Quantity
from haloconv.base.version import Correction
from haloconv.inputs.selection import choices
from haloconv.inspecting.status import read_status
from haloconv.inspecting.verify import verify_job
from haloconv.steps.kinds import gaussian
from haloconv.steps.table import KINDS
from tests.conftest import ROOT
from tests.reference import assert_close

CORRECTED = {
    "features-": "vesselness depended on the background",
    "beam-": "an FFT's rounding could spoil the results around very large values",
}
"""The jobs before 0.3.0 whose results have been corrected, each with its fault. They open, and are not continued."""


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
    assert read_status(finished.first_output.path).finished
    if archive.name < "0.3" and (fault := CORRECTED.get(stem)):
        # The refusal would also name any part of the fingerprint that differs.
        assert all(f", {fault})." in refusal for refusal in actions(stem))
        return
    assert hc.run(finished, client).to_dict()["state"] == "already finished"
    is_zarr = finished.first_output.path.endswith(".zarr")
    assert verify_job(finished, None if is_zarr else 2).ok

    recorded = read_status(unfinished.first_output.path).to_dict()["blocks_done"]
    report = hc.run(unfinished, client).to_dict()
    assert recorded > 0
    assert report["blocks_computed"] > 0
    # Ledger version 1 doesn't say which chunks were left out, so blocks that lack one are done again.
    assert 0 < report["blocks_earlier"] <= recorded if "sparse" in stem else report["blocks_earlier"] == recorded
    if not is_zarr:
        assert verify_job(unfinished, 2).ok
        return
    expected, resumed = arrays(finished.first_output.path), arrays(unfinished.first_output.path)
    assert resumed.keys() == expected.keys()
    for name, array in expected.items():
        assert resumed[name].metadata.to_dict() | {"attributes": 0} == array.metadata.to_dict() | {"attributes": 0}
        assert_close(resumed[name][...], array[...], 1e-5)


def extract(release):
    with tarfile.open(ROOT / f"tests/jobs/released/{release}.tar.gz") as tar:
        tar.extractall(filter="data")


def actions(stem):
    """What a run would do with a finished and with an unfinished output, or why it would refuse."""
    found = []
    for state in ("finished", "unfinished"):
        try:
            found.append(hc.plan(f"{stem}{state}.yaml").to_dict()["action"])
        except hc.JobError as error:
            found.append(str(error))
    return found


def correct_narrow_gaussians(monkeypatch, release):
    def build(context, spec):
        built = gaussian.GAUSSIAN.build(context, spec)
        if min(built.meaning["sigma"]) < 1:
            context.graph.corrects(release, "narrow Gaussians were wrong")
        return built

    monkeypatch.setitem(KINDS, "gaussian", gaussian.GAUSSIAN._replace(build=build))


def change_reading(monkeypatch, change):
    customised = choices._customised
    monkeypatch.setattr(choices, "_customised", lambda *arguments: change(customised(*arguments)))


def test_a_step_discounts_the_old_blocks_of_the_jobs_that_it_corrects(client, folder, monkeypatch):
    extract("0.2.0-conventions")
    correct_narrow_gaussians(monkeypatch, "0.3.0")
    for refusal in actions("levels-"):
        assert "this release corrects (in haloconv 0.2.0, narrow Gaussians were wrong)" in refusal
    assert read_status("levels-finished.zarr").finished
    assert actions("matrix-") == ["nothing", "resume"]

    description = yaml.safe_load(Path("levels-unfinished.yaml").read_text())
    replacing = description | {"output": description["output"] | {"overwrite": True}}
    assert hc.run(replacing, client).to_dict()["blocks_earlier"] == 0
    assert actions("levels-")[1] == "nothing"
    correct_narrow_gaussians(monkeypatch, "0.10.0")
    assert f"in haloconv {hc.__version__}, narrow Gaussians were wrong" in actions("levels-")[1]


@pytest.mark.parametrize(("release", "counts"), [("0.2.0", True), ("0.3.0", False)])
def test_a_reader_discounts_the_blocks_of_the_releases_before_its_correction(folder, monkeypatch, release, counts):
    extract("0.2.0-conventions")
    change_reading(monkeypatch, lambda image: replace(image, corrections=(Correction(release, "holes read as 0"),)))
    found = actions("world-file-")
    assert found == ["nothing", "resume"] if counts else all("holes read as 0" in refusal for refusal in found)


def test_old_jobs_continue_when_a_reader_learns_sizes_and_attributes(folder, monkeypatch):
    def understand(image):
        axes = tuple(axis.with_spacing(Quantity(2, "um")) for axis in image.axes)
        return replace(image, axes=axes, attributes={"new": 1})

    extract("0.2.0-conventions")
    change_reading(monkeypatch, understand)
    assert actions("world-file-") == ["nothing", "resume"]


def test_corrected_metadata_is_noticed_in_an_old_output(folder):
    extract("0.2.0-conventions")
    Path("map.tfw").write_text("30\n0\n0\n-30\n6000\n9000\n")
    assert "differs in its input's mask or world file" in actions("world-file-")[0]
    path = Path("milliarcseconds-finished.yaml")
    path.write_text(path.read_text().replace("1mas", "2mas"))
    assert "differs in its input's axes or voxel sizes" in actions("milliarcseconds-")[0]
    zarr.open_array("levels.zarr/heat")[0, 0, 0] += 1
    assert all("differs in its input" in refusal for refusal in actions("levels-"))


def test_a_large_input_of_version_1_is_judged_by_its_dates(folder, monkeypatch):
    extract("0.1.0")
    monkeypatch.setattr(ZarrArray, "is_sampled_whole", lambda _: False)
    chunks = [path for path in Path("in.zarr/c").rglob("*") if path.is_file()]
    for path in chunks:
        os.utime(path, (1, 1))
    # The finished output names another path, and has no listing to compare with.
    refusal, action = actions("")
    assert ("set input.assume_unchanged" in refusal, action) == (True, "resume")
    chunks[0].touch()
    assert "set input.assume_unchanged" in actions("")[1]
