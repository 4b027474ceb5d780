"""What the tests of input formats share."""

import numpy as np

import haloconv as hc
from haloconv.array_io.array import IoResources
from haloconv.array_io.readers import open_reader
from haloconv.inputs.conventions.packing import unpacked
from haloconv.inputs.opening import open_input
from haloconv_workers.core.region import Region
from tests import reference
from tests.helpers import IDENTITY, convolution, job, read, run

WEIGHTS = np.array([[1.0, 2, 4], [3, 0, 7]])


def opened(source):
    loaded = hc.Job.load(job(IDENTITY, source))
    return open_input(loaded.input, loaded.where)


def stored(source):
    """The first image's values, read in this process."""
    array = opened(source).images[0].array
    values = np.empty(array.shape, array.dtype)
    open_reader(array, IoResources(2))(Region.whole(array.shape), values)
    return values


def assert_holds(source, expected):
    np.testing.assert_array_equal(stored(source), expected.astype(expected.dtype.newbyteorder("=")), strict=True)


def axes(source):
    """Each axis in words, such as "z space 2 um"."""
    found = opened(source).images[0].axes
    return [" ".join(map(str, filter(None, (axis.name, axis.kind, axis.spacing, *axis.labels)))) for axis in found]


def notes(source):
    return " ".join(opened(source).notes)


def assert_filters(client, source, values, block=16):
    """Workers filter it in several blocks."""
    run(client, convolution(WEIGHTS), source, {"chunks": 8, "overwrite": True}, block=block)
    reference.assert_close(read("out.zarr"), reference.convolve(values, WEIGHTS, axes=(-2, -1)))


def meant(source):
    """The first image's values as steps see them."""
    return unpacked(stored(source), opened(source).images[0].unpack)
