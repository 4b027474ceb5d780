"""Previews, background runs, and the example notebook."""

import os
from pathlib import Path

import pytest
import zarr

import haloconv as hc
from tests import reference
from tests.conftest import ROOT
from tests.helpers import cli, cli_json, convolution, job, make_zarr, read, save, wait_for
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")


def test_a_preview_is_a_plane_of_the_result(device, rng):
    x, weights = rng.random((2, 9, 40, 50)), rng.random((3, 4, 5))
    make_zarr("in.zarr", x, (1, 4, 16, 16), dimension_names=list("czyx"))
    description, expected = job(convolution(weights), device=device), reference.convolve(x, weights)
    for select, index in (({}, (0, 4)), ({"c": 1, "y": 7, "x": "10:30"}, (1, slice(None), 7, slice(10, 30)))):
        preview = hc.preview(description, select)
        assert_close(preview.before, x[index])
        assert_close(preview.after, expected[index])
    assert os.listdir() == ["in.zarr"]


def test_a_preview_does_not_open_the_output(rng, monkeypatch):
    make_zarr("in.zarr", x := rng.random((20, 30)).astype("f4"), (8, 8))
    monkeypatch.delattr("haloconv.publishing.destination.open_output")
    assert_close(hc.preview(job([{"compute": "2 * x"}])).after, 2 * x)


def test_the_command_draws_a_bank_on_a_huge_volume():
    zarr.create_array("in.zarr", shape=(20_000, 50_000, 50_000), chunks=(64,) * 3, dtype="u2")
    path = save(job([{"bank": {"$x^": {"gaussian": {"sigma": 1}}, "b": {"log": {"sigma": 1}}}}]))
    assert cli_json("preview", path, "--select", "0=77")["select"] == {"0": 77, "1": "24744:25256", "2": "24744:25256"}
    assert Path("preview.png").read_bytes().startswith(b"\x89PNG")
    assert "not a PNG" in cli("preview", path, "--out", path, status=2).stderr


def test_a_job_is_started_watched_cancelled_and_continued(client, rng):
    x, weights = rng.random((112, 112)), rng.random((3, 4))
    make_zarr("in.zarr", x, (8, 8))
    with client.as_current():
        running = hc.start(description := job(convolution(weights), block=8))
    wait_for(lambda: running.report.done)
    assert "<progress" in running._repr_html_()
    running.cancel()
    with pytest.raises(hc.RunError, match="cancelled"):
        running.result()
    assert hc.start(description, client).result().to_dict()["blocks_earlier"] > 0
    assert_close(read("out.zarr"), reference.convolve(x, weights))


def test_the_notebook_runs(folder):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "docs/tour.ipynb", 4)
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": folder}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in data for data in shown)
    assert any("finished in" in data.get("text/html", "") for data in shown)
