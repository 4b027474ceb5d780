"""The manual describes every key, step and public name as the source has them, and its links lead somewhere."""

import re

import numpy as np
import pytest
import tifffile
import yaml
from astropy.io import fits

import haloconv as hc
from haloconv.running.report import Report
from haloconv.steps.table import KINDS
from scripts import write_reference
from tests.conftest import ROOT
from tests.helpers import make_zarr

PAGES = {page: page.read_text() for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
MANUAL = "".join(PAGES.values())
CODE = re.compile(r"```.*?```", re.DOTALL)


def test_the_generated_parts_are_current():
    stale = [path.name for path, text in write_reference.current_texts().items() if text != path.read_text()]
    assert stale == [], "Run python scripts/write_reference.py."


def test_every_key_has_a_description_and_a_place_in_the_manual():
    shown = set(re.findall(r"<!-- keys: (\w+) -->", MANUAL))
    steps = write_reference.MODELS["StepSettings"]["properties"]
    shown |= {write_reference.model_name(steps[kind]) for kind in shown & KINDS.keys()}
    models = {name: model["properties"] for name, model in write_reference.MODELS.items() if "properties" in model}
    assert models.keys() - shown == set()
    assert [(name, key) for name, keys in models.items() for key in keys if not keys[key].get("description")] == []


def test_every_public_name_is_in_the_reference():
    assert set(dir(hc)) - set(re.findall(r"<!-- python: (\w+) -->", MANUAL)) == {"__version__"}


@pytest.fixture
def files(folder, rng):
    """The files that the steps' examples name."""
    make_zarr("raw.zarr", rng.integers(0, 99, (8, 32, 32), np.uint16), dimension_names=list("zyx"))
    tifffile.imwrite("lattice.tif", np.ones((8, 32, 32), np.uint16))
    np.save("kernel.npy", rng.random((3, 3)))
    np.save("psf.npy", np.pad([[4.0]], 1, constant_values=1))
    sky = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CDELT1": -0.0005, "CDELT2": 0.0005}
    beam = {"BUNIT": "Jy/beam", "BMAJ": 0.002, "BMIN": 0.002, "BPA": 0}
    fits.writeto("cube.fits", np.ones((32, 32), np.float32), fits.Header(sky | beam))


@pytest.mark.parametrize("kind", KINDS)
def test_a_steps_entry_has_its_keys_and_an_example_that_plans(files, kind):
    (entry,) = re.findall(rf"^## `{kind}`\n\n<!-- purpose: {kind} -->(.*?)(?=^## |^# |\Z)", MANUAL, re.M | re.S)
    assert (f"<!-- keys: {kind} -->" in entry) == hasattr(KINDS[kind].settings, "model_fields")
    example = yaml.safe_load(re.search(r"```yaml\n(.*?)```", entry, re.DOTALL)[1])
    job = {"input": {"path": "raw.zarr", "voxel_size": "0.5um"}, "output": "out.zarr", "run": {"device": "cpu"}}
    assert [step["step"] for step in hc.plan(job | example).to_dict()["steps"]] == [kind]


def test_the_keys_of_a_plan_and_a_report_are_listed(files):
    plan = hc.plan({"input": "raw.zarr", "steps": [], "output": "out.zarr", "run": {"device": "cpu"}})
    tables = PAGES[ROOT / "docs/commands.md"].split("\n| Key of ")[1:]
    for table, result in zip(tables, (plan, Report("out.zarr")), strict=True):
        first_column = "".join(re.findall(r"^\|([^|]*)", table, re.M))
        assert set(re.findall(r"`(\w+)`", first_column)) == result.to_dict().keys()


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", CODE.sub("", PAGES[page]), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def test_the_links_between_pages():
    broken = [
        f"{page.name}: {name}#{anchor}"
        for page, text in PAGES.items()
        for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", CODE.sub("", text))
        if not leads_somewhere((page.parent / name).resolve() if name else page, anchor)
    ]
    assert broken == []


def test_the_pages_that_messages_and_comments_name():
    files = [*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("workers/**/*.py"), *ROOT.glob("configs/*.*")]
    broken = [
        f"{file.name}: {name}#{anchor}"
        for file in [*files, ROOT / "docs/tour.ipynb"]
        for name, anchor in re.findall(r"([\w-]+\.md)\b#?([\w-]*)", file.read_text())
        if not any(leads_somewhere(folder / name, anchor) for folder in (ROOT, ROOT / "docs"))
    ]
    assert broken == []
