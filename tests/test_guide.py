"""Compares the first job and the page on safety with what the commands really print."""

import logging
import re
import shlex
import signal
from pathlib import Path

import pytest
import scipy.ndimage
import tifffile
from typer.testing import CliRunner

from haloconv.cli.commands import app
from tests.conftest import ROOT
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")

PAGES_FOLDER = "/data"
DEPENDS_ON_THE_MACHINE = (
    r"(?<=method )\w+ \(.*",
    r"(?<=Workers   ).*",
    r"(?<=is decoded )1\.\d\d",
    r"[\d.]+ [kMG]B of the [\d.]+ [MG]B",
    r"(?<=used up to )[\d.]+ [MG]B",
    r"[\d.e+]+ [MG]voxel/s",
    r"[\d.]+ s\b",
    r"(?<=, then ).*%",
    r"(?<=bottleneck was ).*",
    r"\d{4}-\d\d-\d\dT[\d:+]+",
    r"(?<=relative error )\d\.\de-0[78]",
)
PROGRESS_LINE = re.compile(r"^\d\d:\d\d:\d\d .*\n", re.MULTILINE)


@pytest.fixture
def type_in(client, monkeypatch):
    """Runs a command line in this process, on the tests' workers, and gives what it printed."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging.getLogger("haloconv"), "handlers", [])

    def printed_by(line):
        program, *arguments = shlex.split(line)
        if program == "cat":
            return Path(*arguments).read_text()
        on_cpu = ["--set", "run.device=cpu"] if "job.yaml" in arguments else []
        with client.as_current():
            result = CliRunner().invoke(app, [*arguments, *on_cpu], catch_exceptions=False)
        return PROGRESS_LINE.sub("", result.output)

    return printed_by


def portable(text):
    for pattern in DEPENDS_ON_THE_MACHINE:
        text = re.sub(pattern, "...", text)
    return text


def test_the_commands_print_what_the_page_shows(type_in, folder):
    sessions = "".join(re.findall(r"```console\n(.*?)```", (ROOT / "docs/first-job.md").read_text(), re.DOTALL))
    for entry in re.split(r"^\$ ", sessions, flags=re.MULTILINE)[1:]:
        line, _, shown = entry.partition("\n")
        assert portable(type_in(line).replace(str(folder), PAGES_FOLDER)) == portable(shown), line
        if line.endswith("--part 1/2"):
            assert not Path("smooth.ome.tif").exists()
    expected = scipy.ndimage.gaussian_filter(tifffile.imread("cells.tif").astype(float), (1, 2, 2)) - 100
    assert_close(tifffile.imread("smooth.ome.tif"), expected)
    assert Path("preview.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_replaces_no_file(type_in):
    Path("job.yaml").write_text("mine")
    assert "job.yaml exists already" in type_in("haloconv example")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("job.yaml", "mine")]


def test_the_page_on_safety_quotes_real_messages():
    tables = re.findall(
        r"^\| (?:The message says|It `differs in`) .*?\n\n", (ROOT / "docs/safety.md").read_text(), re.S | re.M
    )
    first_cells = re.findall(r"^\|(.*?)\|", "".join(tables), re.MULTILINE)
    quotes = re.findall(r"`(.*?)`", "".join(first_cells))
    source = "".join(path.read_text() for path in (ROOT / "pipeline").rglob("*.py"))
    assert len(tables) == 3
    assert [quote for quote in quotes if quote not in source] == []
