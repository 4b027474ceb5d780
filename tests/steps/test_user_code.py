"""Which code of the user's a function step runs, and which edits make it another job."""

import functools
import importlib
import os
import pickle
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import haloconv as hc
from haloconv.steps.user_code import NamedFunction, UserFunction
from tests.helpers import make_zarr, plan, read, run, snapshot

pytestmark = pytest.mark.usefixtures("folder")
HELPER = """
GAIN = {gain}

class Settings:
    _gain = {gain}

def scale(values):
    return values * GAIN
"""
WAYS_TO_A_HELPER = {
    "imported": "from helper import scale\ndef f(x): return scale(x)",
    "imported inside": "def f(x):\n    import helper\n    return helper.scale(x)",
    "class attribute": "from helper import Settings\ndef f(x): return x * Settings._gain",
    "module passed on": "import helper\ndef use(m, x): return m.scale(x)\ndef f(x): return use(helper, x)",
    "getattr": "import helper\ndef f(x): return getattr(helper, 'sca' + 'le')(x)",
    "relative import": "def f(x):\n    from kit.tools.front import scale\n    return scale(x)",
    "computed name at import": "import importlib\nf = importlib.import_module('helper').scale",
    "cached": "import functools, helper\n@functools.cache\ndef gain(): return helper.GAIN\nf = lambda x: x * gain()",
    "dataclass": "import dataclasses, helper\n@dataclasses.dataclass\nclass F:\n    gain: int\n"
    "    def __call__(self, x): return x * self.gain\nf = F(helper.GAIN)",
}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def named(text="filters:f", **arguments):
    return UserFunction(NamedFunction(text, os.getcwd()), arguments)


def as_sent(function):
    return pickle.loads(pickle.dumps(function))


def step(call="filters:f", **arguments):
    return [{"function": {"call": call, "halo": 0, "arguments": arguments}}]


@pytest.fixture
def elsewhere(folder, monkeypatch):
    """A folder on the search path, as that of an editable install is. Its modules are forgotten afterwards."""
    monkeypatch.syspath_prepend(folder / "elsewhere")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (folder / "elsewhere").mkdir()
    yield
    for name in ("filters", "helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("way", WAYS_TO_A_HELPER)
def test_an_edited_helper_changes_the_digest_and_the_result(way):
    front = {
        "kit/__init__.py": "",
        "kit/tools/front.py": "from ..back import scale",
        "kit/back.py": "from helper import *",
    }
    write({"filters.py": WAYS_TO_A_HELPER[way], **front})
    found = []
    for gain in (2, 3, 2):
        write({"helper.py": HELPER.format(gain=gain)})
        found.append(named())
    assert found[0].digest == found[2].digest != found[1].digest
    assert found[0].unseen is None
    assert os.path.abspath("helper.py") in found[0].files
    os.remove("helper.py")
    assert [function(5) for function in found] == [as_sent(function)(5) for function in found] == [10, 15, 10]
    assert not {"filters", "helper", "kit"} & sys.modules.keys()


def test_the_modules_beside_the_job_run_on_workers_too(client, rng, elsewhere):
    write({"elsewhere/filters.py": "def f(x): return -x", "elsewhere/helper.py": HELPER.format(gain=-1)})
    others = [importlib.import_module(name) for name in ("filters", "helper")]
    source = "import helper\nhelper.GAIN += 1\ndef f(x):\n    import helper, late\n    return late.add(helper.scale(x))"
    write({"filters.py": source, "helper.py": HELPER.format(gain=2)})
    make_zarr("in.zarr", x := rng.random((16, 16), np.float32), (8, 8))
    for offset in (1, 2):
        write({"late.py": f"def add(x): return x + {offset}"})
        run(client, step(), output={"path": f"{offset}.zarr"}, block=8)
        np.testing.assert_array_equal(read(f"{offset}.zarr"), 3 * x + offset)
    with pytest.raises(hc.JobError, match="another job"):
        plan(step(), output={"path": "1.zarr"})
    assert others == [sys.modules["filters"], sys.modules["helper"]]


def test_an_editable_install_counts_as_it_is_loaded_and_as_it_is_saved(elsewhere):
    write({"elsewhere/filters.py": WAYS_TO_A_HELPER["getattr"], "elsewhere/helper.py": HELPER.format(gain=2)})
    first = named()
    write({"elsewhere/helper.py": HELPER.format(gain=3)})
    stale = named()
    assert as_sent(stale)(5) == 10
    importlib.reload(sys.modules["helper"])
    reloaded = named()
    assert as_sent(reloaded)(5) == 15
    assert len({first.digest, stale.digest, reloaded.digest}) == 3


def test_a_function_that_was_installed_again_is_another(folder, monkeypatch):
    write({"site-packages/installed_filters.py": "def f(x): return x"})
    monkeypatch.syspath_prepend(folder / "site-packages")
    first = named("installed_filters:f")
    write({"site-packages/installed_filters.py": "def f(x): return -x"})
    assert named("installed_filters:f").digest != first.digest
    assert first.files == ()
    del sys.modules["installed_filters"]


def test_a_numba_function_keeps_its_digest():
    write({"filters.py": "import numba\n@numba.njit\ndef f(x): return 2 * x"})
    first, again = named(), named()
    assert (first.digest, first.unseen, first.files) == (again.digest, None, (os.path.abspath("filters.py"),))
    assert as_sent(first)(4) == 8


def test_closures_partials_objects_and_arrays_count_by_their_values():
    class Scale:
        def __init__(self, gain):
            self.gain = gain

        def __call__(self, x):
            return x * self.gain

    def closure(gain):
        return lambda x: x * gain

    makers = [closure, Scale, lambda g: Scale(g).__call__, lambda g: functools.partial(np.multiply, np.full(9999, g))]
    for make in makers:
        first, other, again = (UserFunction(make(gain), {}) for gain in (2, 3, 2))
        assert first.digest == again.digest != other.digest
        assert first.unseen is None


def test_a_notebooks_function_counts_by_what_it_uses():
    def in_notebook(cells):
        exec(cells, namespace := {"__name__": "__main__", "client": threading.Lock()})
        function = UserFunction(namespace["f"], {})
        assert function.unseen is None
        return function.digest

    cells = "gain = 2\ndef g(x): return x + 1\ndef f(x): return g(x.client) * gain"
    assert in_notebook(cells) == in_notebook(f"workers = 4\n{cells}")
    assert len({in_notebook(text) for text in (cells, cells.replace("2", "3"), cells.replace("+", "-"))}) == 3


def test_the_digest_is_the_same_in_another_process_and_folder():
    source = (
        "import dataclasses, enum, helper, numpy as np\nclass Kind(enum.Enum):\n    A = 1\nWORDS = set('abcdefg')\n"
        "@dataclasses.dataclass\nclass S:\n    gain: float = 2\n"
        "def f(x): return helper.scale(np.abs(x)) * S().gain * Kind.A.value if x in {'p', 'q', 'r'} | WORDS else x"
    )
    for folder in (".", "moved"):
        write({f"{folder}/filters.py": source, f"{folder}/helper.py": HELPER.format(gain=2)})
    script = (
        "import os; from haloconv.steps.user_code import *;"
        "print(UserFunction(NamedFunction('filters:f', os.getcwd()), {'mode': 'a'}).digest)"
    )
    other = subprocess.check_output([sys.executable, "-c", script], cwd="moved", text=True)
    here = named(mode="a")
    assert (here.digest, here.unseen) == (other.strip(), None)


@pytest.mark.parametrize("body", ["importlib.import_module(name)", "exec(name)", "sys.path.append(name)"])
def test_code_that_is_chosen_while_it_runs_is_unseen(body):
    write({"filters.py": f"import importlib, sys\ndef f(x, name): {body}"})
    assert "f chooses what code to load" in named(name="helper").unseen


def test_no_text_of_the_arguments_is_stored_or_shown(client, caplog):
    write({"filters.py": "def f(x, size, login, fail=False):\n    if fail: raise KeyError(login)\n    return x"})
    make_zarr("in.zarr", np.ones((8, 8)))
    login = {"tokens": ["hunter" + "2"]}
    shown = [plan(step(size=5, login=login)), run(client, step(size=5, login=login)), snapshot("out.zarr")]
    assert '"size": 5' in Path("out.zarr/zarr.json").read_text()
    with pytest.raises(hc.RunError, match="raised KeyError .*<login>") as caught:
        run(client, step(size=5, login=login, fail=True), output={"path": "failed.zarr"})
    shown += [traceback.format_exception(caught.value), snapshot("failed.zarr"), caplog.text, client.get_worker_logs()]
    assert "hunter2" not in str(shown)


def test_an_output_of_code_that_cannot_be_seen_is_never_taken_as_finished(client):
    write({"filters.py": "import importlib\ndef f(x, name): return importlib.import_module(name).negative(x)"})
    make_zarr("in.zarr", np.ones((8, 8)))
    run(client, step(name="numpy"))
    with pytest.raises(hc.JobError, match="chooses what code to load"):
        plan(step(name="numpy"))
