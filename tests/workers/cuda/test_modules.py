"""Compiling and loading kernels, with stand-ins for the compiler and the GPU."""

import weakref

import pytest

from haloconv_workers.cuda.modules import Modules
from tests.helpers import wait_for


class Code:
    pass


def test_a_failed_compile_is_tried_again_and_a_good_one_is_loaded_once():
    outcomes = [OSError("no space left"), (b"code", True)]

    def cubin(_):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    modules = Modules(cubin, lambda code: [code])
    with pytest.raises(OSError, match="no space left"):
        modules.get("unit")
    loaded = modules.get("unit")
    assert loaded == [b"code"]
    assert modules.get("unit") is loaded
    assert (len(modules), modules.compiled) == (1, 1)


def test_machine_code_is_not_kept_once_it_is_loaded():
    modules = Modules(lambda _: (Code(), False), weakref.ref)
    modules.prepare("unit")
    code = modules.get("unit")
    assert wait_for(lambda: code() is None, seconds=5)
