"""Text in code pages and locales other than UTF-8."""

import os
from pathlib import Path

import numpy as np
import pytest

import haloconv as hc
from haloconv.steps.weights.text import parse_matrix
from tests.helpers import cli, make_zarr

pytestmark = pytest.mark.usefixtures("folder")
JOB = "# {remark}\ninput: in.zarr\nsteps: [gaussian: {{sigma: 0.4µm}}]\noutput: {name}.zarr\n"


def load(encoding, remark, name):
    Path("job.yaml").write_bytes(JOB.format(remark=remark, name=name).encode(encoding))
    return hc.Job.load("job.yaml")


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "результат"), ("cp1250", "łódź"), ("cp1252", "résumé")])
def test_a_name_in_a_code_page_is_never_misread(encoding, word):
    for unicode in ("utf-8", "utf-16"):
        assert Path(load(unicode, "", word).output.path).stem == word
    with pytest.raises(hc.JobError, match="Save it as UTF-8"):
        load(encoding, "", word)
    assert load(encoding, word, "out").model_dump() == load("utf-8", "", "out").model_dump()


@pytest.mark.parametrize("row", ["NA NA NA", "NA,NA,NA", "#N/A\t#N/A\t#N/A", "null null 1", "? ? ?", "<NA> <NA> <NA>"])
def test_a_first_row_of_missing_weights_is_no_title(row):
    separator = next(mark for mark in ",\t " if mark in row)
    with pytest.raises(ValueError, match="line 1: .* is not a number"):
        parse_matrix("\n".join([row, separator.join("123"), separator.join("456")]))


def test_info_in_an_ascii_locale():
    make_zarr("in.zarr", np.ones((2, 2)), dimension_names=["côté", "x"])
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert r"c\xf4t\xe9" in cli("info", "in.zarr", env=ascii_only).stdout
