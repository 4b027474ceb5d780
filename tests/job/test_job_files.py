"""Job files as people type them."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml

import haloconv as hc
from haloconv.job.schema import job_schema
from haloconv.settings import files
from tests.conftest import ROOT
from tests.helpers import convolution, make_zarr, plan

pytestmark = pytest.mark.usefixtures("folder")

CLEAN = {
    "input": {"path": "my data/in.zarr", "select": {"z": "10:20"}},
    "steps": [{"gaussian": {"sigma": 0.001, "mode": "wrap"}}],
    "output": {"path": "out.zarr", "dtype": "uint16", "overwrite": True},
    "run": {"memory": 8_000_000_000, "device": "cpu"},
}
TYPED = """\
# a remark, in µm
input:
  path: my data/in.zarr
  select: {z: 10:20}
steps:
- gaussian: {sigma: 1e-3, mode: Grid-Wrap}
output: {path: out.zarr, dtype: UInt16, overwrite: yes}
run: {memory: 8 gb, device: CPU}
"""
TOML = """\
input = {path = "my data/in.zarr", select = {z = "10:20"}}
output = {path = "out.zarr", dtype = "uint16", overwrite = true}
run = {memory = "8GB", device = "cpu"}
[[steps]]
gaussian = {sigma = 1e-3, mode = "wrap"}
"""


def load(text, name="job.yaml", overrides=()):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return hc.Job.load(name, overrides)


@pytest.mark.parametrize(
    ("name", "text"), [("job.yaml", TYPED), ("JOB.JSON", json.dumps(CLEAN, indent="\t")), ("job.toml", TOML)]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_any_syntax_and_encoding_gives_one_job(name, text, encoding, newline):
    assert load(text.replace("\n", newline).encode(encoding), name).model_dump() == hc.Job.load(CLEAN).model_dump()


def test_sizes_homes_and_overrides(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    overrides = [
        "run.memory=8 GiB",
        "steps[0].gaussian.sigma=[1, 2]",
        "steps.0.gaussian.mode=mirror",
        "output=~/o.zarr",
        "output.dtype=f8",
    ]
    job = load(TYPED, overrides=overrides)
    assert (job.run.memory, job.output.path, job.output.dtype) == (8 << 30, "/home/someone/o.zarr", "float64")
    assert (job.steps[0].gaussian.sigma, job.steps[0].gaussian.mode) == ((1, 2), "mirror")
    assert hc.Job.load(job, ["run.workers=3"]).model_dump(exclude={"run"}) == job.model_dump(exclude={"run"})


def test_all_errors_come_at_once_with_their_places():
    with pytest.raises(hc.JobError) as caught:
        load(
            "input: a\ninput: b\nsteps:\n- gausian: {sigma: 1}\n"
            "- gaussian:\n    sigma: 1,5\n    mod: wrap\nrun: {memory: 8, device: gpu}\n"
        )
    assert str(caught.value).splitlines() == [
        "job.yaml, input: this key is given twice. Keep one.",
        'job.yaml, steps[0].gausian: unknown step. Did you mean "gaussian"?',
        'job.yaml, steps[1].gaussian.sigma: "1,5" is not a number like 2 or 0.4um. '
        "Use a decimal point, and brackets round a list.",
        'job.yaml, steps[1].gaussian.mod: unknown key. Did you mean "mode"?',
        "job.yaml, run.device: expected 'auto', 'cpu' or 'cuda', got \"gpu\".",
        "job.yaml, run.memory: 8 is under 1 MB. Give a unit, as in 8GB.",
    ]


@pytest.mark.parametrize("steps", ["[{}: {{}}]", "[bank: {{a: {{{}: {{}}}}}}]", "[bank: {{a: [{}: {{}}]}}]"])
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("Gauss", 'Did you mean "gaussian"'),
        ("deconvolved", 'Did you mean "deconvolve"'),
        ("threshold", "The steps are bank, beam, .* use the step function"),
        ("dilate", "The steps are bank, beam, .* use the step function"),
    ],
)
def test_a_step_is_suggested_only_if_its_name_is_close(steps, name, advice):
    with pytest.raises(hc.JobError, match=f"{name}: unknown step. {advice}"):
        load(f"input: a\noutput: b\nsteps: {steps.format(name)}")


def test_names_that_look_like_numbers_stay_text():
    names = ["001", "0x1F", "2024_01_05", "2024-01-05", "10:20", "no", "="]
    assert files.overridden({}, [f"a=[{', '.join(names)}]"]) == {"a": names}
    assert files.overridden({}, ["a=[0, -10, 1e-3, 01.5, True, ~]"]) == {"a": [0, -10, 0.001, 1.5, True, None]}


def test_a_mapping_merges_another_and_overrides_its_keys():
    steps = "[gaussian: &first {sigma: 1, mode: wrap}, gaussian: {<<: *first, sigma: 2}]"
    second = load(f"input: a\noutput: b\nsteps: {steps}").steps[1].gaussian
    assert (second.sigma, second.mode) == (2, "wrap")


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("job.yaml", LAUGHS, "aliases expanded"),
        ("job.yaml", "a: &a [*a]", "inside itself"),
        ("job.yaml", "a: " + "[" * 100_000, "levels deep"),
        ("job.json", "[" * 100_000, "levels deep"),
        ("job.toml", "a = " + "[" * 100_000, "levels deep"),
        ("job.yaml", "#" * 1_000_001, "over the limit"),
        ("job.yaml", "input: a\noutput: b\nsteps: [" + "gaussian: {sigma: 1}," * 257 + "]", "at most 256"),
        ("job.yaml", "input: !!python/object/apply:os.getcwd []", "line 1"),
        ("job.yaml", "run:\n\tworkers: 2", "not tabs"),
        ("job.yaml", "output: {path: out/{name}.zarr}", "Put quotes round a path with {name}"),
        ("job.yaml", "input: *.tif", "Put quotes round a pattern"),
        ("job.yaml", "input: a\nsteps: [gaussian: {sigma: 1, name: soft}]", "name: .*further out, beside gaussian"),
        ("job.yaml", "input: a\nsteps: [deconvolve: {psf: {path: p, offset: 1}}]", "offset: .*further out, beside psf"),
        ("job.yaml", "input: a\nsteps: [bin: {factor: 2, median: true}]", "median: unknown key. The keys here"),
        ("job.yaml", "input: a\nsteps: [peaks: {above: 5sigma}]", 'above: expected a number, got "5sigma".$'),
        ("job.yaml", "", "not a job"),
        ("job.yaml", b"\x89PNG\0\0\0\0", "not a text file"),
        ("job.json", '{"input": "a", "input": "b"}', "input: this key is given twice"),
        ("job.yaml", "input: a\noutput: b\nsteps:\n- gaussian:\n  sigma: 2", "inside it"),
        ("job.yaml", "input: a\noutput: b\nsteps: [gaussian: {sigma: 1,5}]", "gaussian"),
        ("job.yaml", "input: a\noutput: b\nsteps: [gaussian: {sigma: true}]", "expected a number"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_files_are_refused(name, text, message):
    with pytest.raises(hc.JobError, match=message):
        load(text, name)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"gaussian": {"sigma": 1e9}}], r"steps\[0\].gaussian.sigma: .* over the limit"),
        ([{"gaussian": {"sigma": 1e4, "method": "fft"}}], "method: fft would need"),
        ([{"gaussian": {"sigma": "0.4um"}}], r"needs a voxel size, and .*in.zarr has none"),
        ([{"gaussian": {"sigma": -1}}], "0 or more"),
        ([{"gaussian": {"sigma": [1, 1, 1]}}], "across the channel axis c. If you mean that, give axes"),
        ([{"gaussian": {"sigma": {"z": 1}}}], 'no axis "z". The axes are c, y, x'),
        (convolution(np.ones((2, 2, 2))), "give axes"),
        (convolution([1, 2], origin=1), "origin: 1 lies outside"),
        (convolution([1, 2], axes=["y", "x"]), "axes lists 2"),
        (convolution([[1, 2], [3]]), "ragged"),
        (convolution([]), "empty"),
        (convolution([1, "nan"]), "NaN or infinite"),
        (convolution([1, 2], method="block_fft"), "needs a GPU"),
        (convolution("absent.npy"), "absent.npy: No such file"),
    ],
)
def test_steps_that_do_not_fit_the_volume(steps, message):
    make_zarr("in.zarr", np.ones((3, 8, 8)), dimension_names=list("cyx"))
    with pytest.raises(hc.JobError, match=message):
        plan(steps)


def test_the_published_schema_is_current_and_fits_the_examples():
    assert json.loads((ROOT / "configs/job.schema.json").read_text()) == job_schema()
    validator = jsonschema.Draft202012Validator(job_schema())
    for path in (ROOT / "configs").glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
        assert hc.Job.load(path).steps
    assert not validator.is_valid({**CLEAN, "steps": [{"gausian": {"sigma": 1}}]})
