"""HDF5 chunks that are decoded apart from h5py, and those that are left to it, against h5py's own reading."""

import itertools

import h5py
import hdf5plugin
import numpy as np
import pytest

import haloconv as hc
from haloconv.array_io.files.segments import SegmentedArray
from tests.inputs.reading import assert_holds, opened, stored

pytestmark = pytest.mark.usefixtures("folder")

DECODED_HERE = {
    "none": {},
    "gzip": {"compression": "gzip"},
    "shuffled gzip": {"compression": "gzip", "shuffle": True},
    "lz4 in blocks": {**hdf5plugin.LZ4(nbytes=1000), "shuffle": True},
    "zstd": {**hdf5plugin.Zstd()},
    "blosc": {**hdf5plugin.Blosc("zstd")},
}
LEFT_TO_H5PY = {
    "checksum": {"compression": "gzip", "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "shuffle alone": {"shuffle": True},
}


def save(rng, dtype, options, libver=None):
    """One slab is never written, and one is noise that doesn't compress."""
    with h5py.File("in.h5", "w", libver=libver) as file:
        shape = (13, 40, 50)
        dataset = file.create_dataset(
            "a", shape, dtype, chunks=(4, 16, 24), fillvalue=7, maxshape=(None, 40, 60), **options
        )
        dataset[:4] = rng.integers(0, 9, (4, 40, 50))
        dataset[8:] = rng.integers(0, 256, (5, 40, 50 * dataset.dtype.itemsize), np.uint8).view(dtype)
        return dataset[...]


@pytest.mark.parametrize("name", [*DECODED_HERE, *LEFT_TO_H5PY])
def test_every_filter(rng, name):
    for dtype, libver in (("u1", None), (">u2", "latest"), ("<i4", "latest"), (">i8", None)):
        assert_holds("in.h5", save(rng, dtype, (DECODED_HERE | LEFT_TO_H5PY)[name], libver))
        assert isinstance(opened("in.h5").images[0].array.located(), SegmentedArray) == (name in DECODED_HERE)


def test_every_kind_of_chunk_index():
    """HDF5 chooses among five, by the format's version and by how far each axis can grow."""
    values = np.arange(343).reshape(7, 7, 7)
    for libver, most in itertools.product((None, "latest"), itertools.product((7, 12, None), repeat=3)):
        with h5py.File("in.h5", "w", libver=libver) as file:
            file.create_dataset("a", data=values, chunks=(2, 3, 4), maxshape=most, compression="gzip")
        assert_holds("in.h5", values)


@pytest.mark.parametrize("name", ["gzip", "lz4 in blocks", "zstd", "blosc"])
def test_a_damaged_chunk_is_an_error(rng, name):
    save(rng, "u2", DECODED_HERE[name])
    with h5py.File("in.h5", "r+") as file:
        _, content = file["a"].id.read_direct_chunk((0, 16, 24))
        file["a"].id.write_direct_chunk((0, 16, 24), content[: len(content) // 2])
    with pytest.raises(hc.RunError, match=r"in\.h5"):
        stored("in.h5")
