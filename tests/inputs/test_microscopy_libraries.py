"""Files in every layout that a field's library offers are read as that library reads them."""

import itertools

import h5py
import hdf5plugin
import mrcfile
import nibabel
import numcodecs
import numpy as np
import pytest
import tifffile
import zarr

from haloconv.array_io.array import IoResources
from haloconv.array_io.readers import open_reader
from haloconv.axes.units import Quantity
from haloconv.inputs.conventions.origins import selected_origin
from haloconv.inputs.conventions.packing import unpacked
from haloconv_workers.core.errors import HaloconvError
from haloconv_workers.core.region import Region
from tests.inputs.reading import opened
from tests.inputs.test_n5_and_precomputed import SHARDING, save_n5, save_precomputed

pytestmark = pytest.mark.usefixtures("folder")


def sample(shape, dtype):
    """Random values over the whole range of an integer type."""
    rng = np.random.default_rng(list(shape))
    native = np.dtype(dtype).newbyteorder("=")
    if native.kind in "iu":
        return rng.integers(np.iinfo(native).min, np.iinfo(native).max, shape, native, endpoint=True).astype(dtype)
    values = rng.normal(0, 100, shape)
    return (values + 1j * values[::-1] if native.kind == "c" else values > 0 if native.kind == "b" else values).astype(
        dtype
    )


def assert_reads_as(source, expected, rtol=0):
    """Compare the whole image, and a part that starts inside a chunk."""
    image = opened(source).images[0]
    assert image.array.shape == expected.shape
    read = open_reader(image.array, IoResources(2))
    for region in (Region.whole(expected.shape), Region.of([(n // 3, n - n // 4) for n in expected.shape])):
        values = np.empty(region.shape, image.array.dtype)
        read(region, values)
        if rtol:
            np.testing.assert_allclose(unpacked(values, image.unpack), expected[region.slices()], rtol, rtol)
        else:
            np.testing.assert_array_equal(values, expected[region.slices()])
    return image


def geometry(image, unit):
    """The voxel size and the first centre along each spatial axis, by name."""
    one = Quantity(1, unit)
    return {
        axis.name: pytest.approx((axis.spacing.in_units_of(one), selected_origin(image, i).in_units_of(one)), rel=1e-5)
        for i, axis in enumerate(image.axes)
        if axis.kind == "space"
    }


def cases(*groups):
    return [pytest.param(*case, id="-".join(map(str, case))[:90]) for group in groups for case in group]


TIFF_LAYOUTS = [{}, {"rowsperstrip": 7}, {"tile": (16, 32)}, {"tile": (2, 16, 16), "volumetric": True}]
TIFF_CODECS = [
    *(("u2", {"compression": name}) for name in (None, "lzw", "zlib", "zstd", "lzma", "packbits")),
    *((dtype, {"compression": "zlib", "predictor": True}) for dtype in ("u1", "i2", "u4", "f2", "f4", "f8")),
    *((dtype, {"compression": "lzw", "predictor": True, "byteorder": ">"}) for dtype in ("u2", "f4")),
    *((dtype, {"byteorder": ">", "bigtiff": True}) for dtype in ("i1", "i4", "u8", "f8", "c8")),
]


@pytest.mark.parametrize(
    ("dtype", "options"),
    cases(
        [(dtype, codec | layout) for (dtype, codec), layout in itertools.product(TIFF_CODECS, TIFF_LAYOUTS)],
        [
            (dtype, {"compression": name} | layout)
            for dtype, name in [("u1", "jpeg"), ("u2", "jpeg2000"), ("u2", "jpegxl"), ("u2", "png"), ("f4", "lerc")]
            for layout in TIFF_LAYOUTS[1:3]
        ],
        [("?", {}), ("?", {"tile": (16, 16), "compression": "zlib"})],
        [("u2", {"truncate": True}), ("u2", {"metadata": None}), ("u1", {"photometric": "miniswhite"})],
    ),
)
def test_grey_tiff(dtype, options):
    tifffile.imwrite("in.tif", sample((5, 37, 43), dtype), **({"photometric": "minisblack"} | options))
    assert_reads_as("in.tif", tifffile.imread("in.tif"))


@pytest.mark.parametrize("layout", TIFF_LAYOUTS[:3], ids=str)
@pytest.mark.parametrize(("dtype", "options"), cases([TIFF_CODECS[0], TIFF_CODECS[2], *TIFF_CODECS[-6:-3]]))
def test_tiff_planes(dtype, options, layout):
    """The first file is opened in full and two are its twins. One has other tags, and one is stored otherwise."""
    values = sample((5, 200, 190), dtype)
    for z, own in enumerate([{}, {}, {"software": "other"}, {}, {"compression": "zstd"}]):
        tifffile.imwrite(f"z{z}.tif", values[z], **(options | layout | own))
    assert_reads_as("z*.tif", values)


@pytest.mark.parametrize("layout", TIFF_LAYOUTS[:3], ids=str)
@pytest.mark.parametrize(
    ("shape", "options"),
    cases(
        [((2, 37, 43, 3), {"compression": name}) for name in (None, "zlib", "jpeg", "webp")],
        [((2, 3, 37, 43), {"planarconfig": "separate", "compression": name}) for name in (None, "lzw")],
        [((37, 43, 4), {"extrasamples": ["unassalpha"], "compression": "zlib", "predictor": True})],
    ),
)
def test_colour_tiff(shape, options, layout):
    tifffile.imwrite("in.tif", sample(shape, "u1"), photometric="rgb", **options, **layout)
    image = assert_reads_as("in.tif", tifffile.imread("in.tif"))
    assert [n for axis, n in zip(image.axes, shape) if axis.kind == "channel"] == [4 if len(shape) == 3 else 3]


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("kind", "letters"),
    cases(
        [("imagej", letters) for letters in ("ZYX", "ZCYX", "TZCYX", "TZYXS")],
        [("ome", letters) for letters in ("ZYX", "CZYX", "ZCTYX", "CTZYX", "TZYXS", "ZSYX")],
    ),
)
def test_hyperstacks(kind, letters, compression):
    lengths = {"T": 2, "C": 4, "Z": 5, "Y": 9, "X": 11, "S": 3}
    sizes = {"spacing": 1.5, "unit": "um"} if kind == "imagej" else {"PhysicalSizeZ": 1500, "PhysicalSizeZUnit": "nm"}
    tifffile.imwrite(
        "in.tif",
        sample([lengths[letter] for letter in letters], "u1"),
        photometric="rgb" if "S" in letters else "minisblack",
        resolution=(4, 2),
        compression=compression,
        metadata={"axes": letters, **sizes} | ({"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5} if kind == "ome" else {}),
        **{kind: True},
    )
    image = assert_reads_as("in.tif", tifffile.imread("in.tif"))
    assert "".join(axis.name for axis in image.axes) == letters.lower().replace("s", "c")
    assert geometry(image, "um") == {"z": (1.5, 0), "y": (0.5, 0), "x": (0.25, 0)}


# If netCDF4 was imported first, h5py has found that library's Blosc filter, with which it can only read.
hdf5plugin.register("blosc", force=True)
HDF5_FILTERS = {
    "contiguous": {},
    "chunked": {"chunks": (2, 8, 16)},
    "gzip": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "szip": {"compression": "szip"},
    "growing": {"maxshape": (None, None, 43)},
    "scaleoffset": {"scaleoffset": 2},
    **{name: getattr(hdf5plugin, name)() for name in ("Blosc", "Blosc2", "Bitshuffle", "BZip2", "LZ4", "Zstd")},
}


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "<f4"])
@pytest.mark.parametrize("name", HDF5_FILTERS)
def test_hdf5_filters(name, dtype):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("a/b", data=sample((5, 37, 43), dtype), **HDF5_FILTERS[name])
    with h5py.File("in.h5") as file:
        expected = file["a/b"][...]
    assert_reads_as("in.h5", expected)


@pytest.mark.parametrize("options", [{"libver": "latest"}, *({"userblock_size": 512 << n} for n in (0, 1, 4))], ids=str)
@pytest.mark.parametrize("chunks", [None, (4, 4)])
def test_hdf5_files_with_unwritten_parts(options, chunks):
    with h5py.File("in.h5", "w", **options) as file:
        file.create_dataset("part", (9, 11), "i2", chunks=chunks, fillvalue=7)[:3, :5] = sample((3, 5), "i2")
        file.create_dataset("none", (9, 11), "i2", chunks=chunks, fillvalue=7)
        expected = {name: file[name][...] for name in file}
    for name, values in expected.items():
        assert_reads_as({"path": "in.h5", "variable": name}, values)


@pytest.mark.parametrize("dtype", ["?", "f2", ">f8", "c8", "u8", "12 of 16 bits", "enumeration"])
def test_hdf5_types(dtype):
    with h5py.File("in.h5", "w") as file:
        if dtype == "12 of 16 bits":
            kind = h5py.h5t.STD_I16LE.copy()
            kind.set_precision(12)
            kind.set_offset(2)
            h5py.h5d.create(file.id, b"a", kind, h5py.h5s.create_simple((9, 11)))
            file["a"][...] = sample((9, 11), "i1")
        elif dtype == "enumeration":
            file.create_dataset("a", data=sample((9, 11), "?"), dtype=h5py.enum_dtype({"no": 0, "yes": 1}, "u1"))
        else:
            file["a"] = sample((9, 11), dtype)
    with h5py.File("in.h5") as file:
        expected = file["a"][...]
    assert_reads_as("in.h5", expected)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("dtype", ["i1", "i2", ">i2", "u2", "f2", "f4", ">f4", "c8"])
@pytest.mark.parametrize("shape", [(9, 11), (5, 9, 11), (2, 5, 9, 11)], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:mrcfile")
def test_mrc(shape, dtype, compression):
    with mrcfile.new("in.mrc", sample(shape, dtype), compression=compression) as file:
        file.voxel_size = 1.5, 2.5, 3.5
        file.header.origin = 10, -20, 30
        file.set_extended_header(np.arange(25, dtype="u4"))
    image = assert_reads_as("in.mrc", mrcfile.read("in.mrc"))
    expected = {"x": (1.5, 10), "y": (2.5, -20), "z": (3.5, 30)}
    assert geometry(image, "angstrom") == dict(list(expected.items())[: len(shape)])


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f4", "f8"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [("Nifti1Image", "in.nii"), ("Nifti1Image", "in.nii.gz"), ("Nifti2Image", "in.nii"), ("Nifti1Pair", "in.hdr")],
)
def test_nifti(kind, name, dtype, order):
    kind = getattr(nibabel, kind)
    affine = nibabel.affines.from_matvec(np.diag([1.5, 2.5, 3.5]), [10, -20, 30])
    file = kind(sample((11, 9, 5, 2), "f4"), affine, kind.header_class(endianness=order), dtype=dtype)
    file.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a note"))
    file.to_filename(name)
    image = assert_reads_as(name, nibabel.load(name).get_fdata().T, rtol=1e-4)
    assert geometry(image, "mm") == {"x": (1.5, 10), "y": (2.5, -20), "z": (3.5, 30)}


ZARR_2 = {
    **{name: {"compressors": getattr(numcodecs, name)()} for name in ("Blosc", "Zstd", "GZip", "BZ2", "LZMA", "LZ4")},
    "fortran": {"order": "F"},
    "nested": {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "delta": {"filters": [numcodecs.Delta("<f4")]},
    "scaled": {"filters": [numcodecs.FixedScaleOffset(3, 10, "<f4", "<i2")]},
    "quantized": {"filters": [numcodecs.Quantize(1, "<f4"), numcodecs.Shuffle(4)]},
}
ZARR_3 = {
    "raw": {"compressors": None},
    "big": {"serializer": zarr.codecs.BytesCodec(endian="big")},
    "transposed": {"filters": [zarr.codecs.TransposeCodec(order=(1, 2, 0))]},
    "checked": {"compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]},
    "bitshuffle": {"compressors": zarr.codecs.BloscCodec(shuffle="bitshuffle")},
    "dotted": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "sharded": {"shards": (4, 16, 16)},
    "index first": {"shards": {"shape": (4, 16, 16), "index_location": "start"}},
    "transposed in shards": {"shards": (4, 16, 16), "filters": [zarr.codecs.TransposeCodec(order=(2, 0, 1))]},
}


@pytest.mark.parametrize(("zarr_format", "name"), [*((2, name) for name in ZARR_2), *((3, name) for name in ZARR_3)])
def test_zarr(zarr_format, name):
    options = {"zarr_format": zarr_format, **(ZARR_2 | ZARR_3)[name]}
    array = zarr.create_array("in.zarr", shape=(5, 17, 19), dtype="f4", chunks=(2, 8, 16), fill_value=7, **options)
    array[:3] = sample((3, 17, 19), "f4")
    assert_reads_as("in.zarr", array[...])


@pytest.mark.parametrize("dtype", ["u1", "i4", "f8"])
@pytest.mark.parametrize(
    "compression",
    [
        *("raw", "gzip", "bzip2", "xz", "zstd"),
        {"type": "gzip", "useZlib": True},
        {"type": "blosc", "cname": "zstd", "clevel": 3, "shuffle": 2},
    ],
    ids=str,
)
def test_n5(compression, dtype):
    assert_reads_as("in.n5", save_n5("in.n5", sample((5, 9, 11), dtype), compression).read().result())


@pytest.mark.parametrize("sharding", [None, SHARDING], ids=["files", "shards"])
@pytest.mark.parametrize(
    ("encoding", "dtype", "channels"),
    [("raw", "f4", 2), ("raw", "i2", 1), ("jpeg", "u1", 3), ("png", "u2", 1), ("compressed_segmentation", "u4", 1)],
)
def test_precomputed(encoding, dtype, channels, sharding):
    blocks = {"compressed_segmentation_block_size": [4, 4, 4]} if encoding.startswith("compressed") else {}
    scale = {"encoding": encoding, "voxel_offset": [100, -7, 3], "sharding": sharding, **blocks}
    expected = save_precomputed(sample((channels, 5, 9, 19), dtype), **scale)
    image = assert_reads_as("in", expected if channels > 1 else expected[0])
    assert geometry(image, "nm") == {"x": (4, 400), "y": (4, -28), "z": (40, 120)}


@pytest.mark.parametrize("shape", [(3, 40, 50), (40, 50, 1), (40, 1), (1, 50)], ids=str)
@pytest.mark.parametrize("compression", ["lzw", "zlib", "zstd"])
def test_strips_with_a_predictor_are_summed_along_their_rows(shape, compression):
    values = sample(shape, "u2")
    tifffile.imwrite(
        "in.tif", values, photometric="minisblack", compression=compression, predictor=True, rowsperstrip=8
    )
    assert_reads_as("in.tif", values.reshape(opened("in.tif").images[0].array.shape))


@pytest.mark.parametrize("compression", ["lzw", "zlib", "zstd"])
def test_a_strip_with_too_few_values_is_an_error(compression):
    values = sample((32, 50), "u2")
    encode = tifffile.TIFF.COMPRESSORS[{"lzw": 5, "zlib": 8, "zstd": 50000}[compression]]
    strips = [encode(values[start:stop].tobytes()) for start, stop in [(0, 8), (8, 12), (16, 24), (24, 32)]]
    tifffile.imwrite("in.tif", iter(strips), shape=values.shape, dtype="u2", compression=compression, rowsperstrip=8)
    with pytest.raises(HaloconvError, match="in.tif"):
        assert_reads_as("in.tif", values)
