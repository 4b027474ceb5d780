"""Every public function documents its arguments, and has an example that runs."""

import doctest
import inspect
import re

import numpy as np
import pytest
import zarr

import haloconv as hc

FUNCTIONS = [*filter(inspect.isfunction, (getattr(hc, name) for name in dir(hc))), hc.Job.load]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_a_public_functions_docstring(folder, client, function):
    text = inspect.getdoc(function)
    parameters = text.partition("Parameters\n----------\n")[2].partition("Returns\n-------\n")[0]
    documented = {name for line in re.findall(r"^\w[^:\n]*", parameters, re.M) for name in line.strip().split(", ")}
    assert documented == set(inspect.signature(function).parameters)
    example = doctest.DocTestParser().get_doctest(text, {"hc": hc, "np": np, "zarr": zarr}, function.__name__, None, 0)
    with client.as_current():
        failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
