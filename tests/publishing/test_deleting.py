"""Only what is provably Zarr data inside the output is ever deleted."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import haloconv as hc
from tests.helpers import IDENTITY, convolution, interrupt, job, make_zarr, read, run, snapshot

OVERWRITE = {"overwrite": True}


@pytest.fixture(autouse=True)
def x(folder, rng):
    make_zarr("in.zarr", values := rng.random((32, 32)), (8, 8))
    return values


def make_output(client, kind):
    if kind == "unfinished":
        interrupt(client, job(convolution([1, 2]), block=8))
    elif kind == "array":
        make_zarr("out.zarr", np.ones((4, 4)), (2, 2))
    else:
        zarr.create_group("out.zarr")
        make_zarr("out.zarr/plain/array", np.ones((4, 4)), (2, 2), zarr_format=2)


def assert_refused(client, message, *arguments, **keywords):
    before = snapshot(".")
    for attempt in (hc.plan, lambda description: hc.run(description, client)):
        with pytest.raises(hc.JobError, match=message):
            attempt(job(*arguments, **keywords))
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("kind", "stranger"),
    [
        ("group", "plain/notes.docx"),
        ("group", "plain/array/0.0.bak"),
        ("group", "plain/2024"),
        ("group", "OME/notes.txt"),
        ("array", "c/0/notes.txt"),
        ("array", "2024"),
        ("unfinished", "notes.txt"),
        ("unfinished", "c/0/deep/er/1"),
        ("unfinished", "runs/1/2"),
    ],
)
def test_a_strangers_file_at_any_depth_stops_overwrite(client, x, kind, stranger):
    make_output(client, kind)
    path = Path("out.zarr", stranger)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("years of work")
    assert_refused(client, f"holds {stranger}, .* Even overwrite won't", IDENTITY, output=OVERWRITE)
    path.unlink()
    run(client, IDENTITY, output=OVERWRITE)
    assert sorted(os.listdir("out.zarr")) == ["c", "zarr.json"]
    np.testing.assert_array_equal(read("out.zarr"), x)


def test_a_run_looks_further_than_a_plan(client, monkeypatch):
    monkeypatch.setattr("haloconv.publishing.destination._QUICK_LOOK", 1)
    make_output(client, "array")
    Path("out.zarr/c/1/notes.txt").write_text("mine")
    assert hc.plan(job(IDENTITY, output=OVERWRITE)).to_dict()["action"] == "replace"
    with pytest.raises(hc.JobError, match="c/1/notes.txt"):
        run(client, IDENTITY, output=OVERWRITE)
    assert read("out.zarr").all()


def test_files_beside_an_unfinished_output_and_in_its_ledger_outlast_it(client):
    make_output(client, "unfinished")
    kept = [Path("out.zarr", name) for name in ("notes.txt", ".haloconv/notes.txt", "c/.DS_Store")]
    for path in kept:
        path.write_text("mine")
    assert run(client, convolution([1, 2]))["state"] == "finished"
    kept.pop(0).unlink()
    run(client, IDENTITY, output=OVERWRITE)
    assert [path.read_text() for path in kept] == ["mine", "mine"]


@pytest.mark.parametrize("linked", ["c", "c/1", "c/1/2"])
@pytest.mark.parametrize("role", ["input", "kernel"])
def test_an_output_that_a_source_links_into_is_not_replaced(client, linked, role):
    shutil.copytree("in.zarr", "out.zarr")
    shutil.copytree("in.zarr", "view.zarr")
    (shutil.rmtree if os.path.isdir(f"view.zarr/{linked}") else os.unlink)(f"view.zarr/{linked}")
    os.symlink(os.path.abspath(f"out.zarr/{linked}"), f"view.zarr/{linked}")
    arguments = (IDENTITY, "view.zarr") if role == "input" else (convolution("view.zarr"),)
    assert_refused(client, f"overlaps the {role}, through a link", *arguments, output=OVERWRITE)


def test_a_link_in_the_output_is_neither_followed_nor_removed(client):
    make_output(client, "array")
    shutil.move("out.zarr/c", "elsewhere")
    os.symlink("../elsewhere", "out.zarr/c")
    assert_refused(client, "holds c, which is a link", IDENTITY, output=OVERWRITE)


def test_a_run_that_was_stopped_while_clearing_finishes_that(client, x, monkeypatch):
    from haloconv.stores.folder import Folder

    make_output(client, "group")
    remove = Folder.remove

    def stop_at_chunks(self, keys):
        if any(key.endswith("0.0") for key in keys):
            raise KeyboardInterrupt
        remove(self, keys)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "remove", stop_at_chunks)
        with pytest.raises(KeyboardInterrupt):
            run(client, IDENTITY, output=OVERWRITE)
    assert [name for name in snapshot("out.zarr") if "zarr" in name or ".z" in name] == []
    run(client, IDENTITY, output=OVERWRITE)
    assert sorted(os.listdir("out.zarr")) == ["c", "zarr.json"]
