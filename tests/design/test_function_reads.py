"""The files that a function names or holds are protected, and count toward its job's identity."""

import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr
from astropy.io import fits

import haloconv as hc
from tests.helpers import IDENTITY, interrupt, job, make_zarr, plan, read, run, snapshot
from tests.reference import assert_close


@pytest.fixture
def x(folder, rng):
    return make_zarr("in.zarr", rng.random((32, 32), np.float32), (8, 8))[...]


def calling(function, **arguments):
    return [{"function": {"call": function, "halo": 0, "arguments": arguments}}]


@pytest.mark.parametrize("opener", [zarr.open_array, da.from_zarr])
def test_a_store_that_a_function_holds_is_not_replaced(x, opener):
    make_zarr("gain.zarr", np.full((4, 4), 2.0))
    gain = opener("gain.zarr")
    with pytest.raises(hc.JobError, match="overlaps what a function reads"):
        plan(calling(lambda values: values * float(gain[0, 0])), output={"path": "gain.zarr", "overwrite": True})


@pytest.mark.parametrize("named_in", ["arguments", "code"])
def test_a_corrected_file_that_a_function_names_makes_another_job(client, x, folder, named_in):
    np.save(path := str(folder / "gain.npy"), 2)
    if named_in == "arguments":
        steps = calling(lambda values, file: values * np.load(file), file=path)
    else:
        steps = calling(lambda values: values * np.load(path))
    interrupt(client, job(steps, block=8))
    np.save(path, 3)
    with pytest.raises(hc.JobError, match="another job"):
        plan(steps, block=8)
    np.save(path, 2)
    assert run(client, steps, block=8)["blocks_earlier"] == 3
    assert_close(read("out.zarr"), 2 * x)


def test_a_module_that_is_imported_in_the_call_keeps_its_live_settings(client, x, folder, monkeypatch):
    Path("live_settings.py").write_text("GAIN = 2\n")
    Path("live_filter.py").write_text("def scale(x):\n    import live_settings\n    return x * live_settings.GAIN\n")
    monkeypatch.syspath_prepend(folder)
    import live_filter
    import live_settings

    try:
        live_settings.GAIN = 5
        run(client, calling(live_filter.scale))
        assert_close(read("out.zarr"), 5 * x)
        live_settings.GAIN = 7
        with pytest.raises(hc.JobError, match="another job"):
            plan(calling(live_filter.scale))
    finally:
        del sys.modules["live_filter"], sys.modules["live_settings"]


def test_the_file_that_astropy_has_mapped_is_not_replaced(x):
    fits.writeto("raw.fits", x)
    with fits.open("raw.fits") as hdus, pytest.raises(hc.JobError, match="overlaps the input"):
        plan(IDENTITY, hdus[0].data, {"path": "raw.fits", "overwrite": True})


def test_overwrite_spares_an_array_that_was_added_to_an_output(client, x):
    output = {"path": "out.ome.zarr", "overwrite": True}
    run(client, IDENTITY, output=output)
    make_zarr("out.ome.zarr/labels/cells/0", np.ones((4, 4), np.uint8))
    before = snapshot("out.ome.zarr")
    with pytest.raises(hc.JobError, match="labels/cells/0, which was added"):
        run(client, IDENTITY, output=output)
    assert snapshot("out.ome.zarr") == before


def test_overwrite_replaces_an_empty_file(client, x):
    Path("out.fits").touch()
    run(client, IDENTITY, output={"path": "out.fits", "overwrite": True})
    assert_close(fits.getdata("out.fits"), x)
