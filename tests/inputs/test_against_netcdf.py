"""Files in every format, layout, codec and packing that netCDF4 and xarray write are read as those read them."""

import itertools

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

from haloconv.array_io.readers import read_region
from haloconv.inputs.conventions.packing import decoded
from haloconv_workers.core.region import Region
from tests.inputs.reading import meant, notes, opened
from tests.inputs.test_cf import saved

pytestmark = [
    pytest.mark.usefixtures("folder"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type"),
]
SHAPE = (3, 11, 14)
DIMENSIONS = ("time", "lat", "lon")
CLASSIC = ["i1", "i2", "i4", "f4", "f8"]
WIDER = [*CLASSIC, "u1", "u2", "u4", "i8", "u8"]
PACKINGS = [
    {},
    {"_FillValue": 7},
    {"missing_value": [7, 9]},
    {"_FillValue": 7, "missing_value": 9, "scale_factor": np.float32(0.25), "add_offset": np.float32(-3)},
    {"scale_factor": -1e-3, "valid_range": [5, 90]},
    {"add_offset": 273.15, "valid_min": 5},
]


def written(rng, container, dtype, packing=(), records=SHAPE[0], unlimited=False, **options):
    """Only the first `records` of the variable are written."""
    packing = dict(packing)
    with netCDF4.Dataset("in.nc", "w", format=container) as file:
        for name, length in zip(DIMENSIONS, SHAPE):
            file.createDimension(name, None if unlimited and name == "time" else length)
            file.createVariable(name, "f4", (name,))[:] = 10 - np.arange(length) / 4
        variable = file.createVariable("v", dtype, DIMENSIONS, fill_value=packing.pop("_FillValue", None), **options)
        variable.set_auto_maskandscale(False)
        variable[:records] = (100 * rng.random(SHAPE)).astype(dtype)[:records]
        for key, value in packing.items():
            is_factor = key in ("scale_factor", "add_offset")
            variable.setncattr(key, value if is_factor else np.array(value, np.dtype(dtype).newbyteorder("=")))
    return "in.nc"


def assert_read_as_by_netcdf4(path, case, records=None):
    with netCDF4.Dataset(path) as file:
        expected = file["v"][:records].astype(float).filled(np.nan)
        coordinates = {name: file[name][: records if name == "time" else None].tolist() for name in DIMENSIONS}
    np.testing.assert_allclose(meant(path), expected, rtol=2e-7, atol=1e-6, err_msg=str(case))
    found = opened(path).images[0].description.coordinates
    assert {own.name: own.read().tolist() for own in found} == coordinates, case


@pytest.mark.parametrize(
    "container", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4_CLASSIC", "NETCDF4"]
)
def test_every_dtype_and_packing(rng, container):
    dtypes = WIDER if container in ("NETCDF4", "NETCDF3_64BIT_DATA") else CLASSIC
    for dtype in dtypes:
        for number in rng.choice(len(PACKINGS), 2, replace=False):
            path = written(rng, container, dtype, PACKINGS[number], unlimited=rng.random() < 0.5)
            assert_read_as_by_netcdf4(path, (dtype, PACKINGS[number]))


@pytest.mark.parametrize(
    "options",
    [
        {"contiguous": True},
        {"chunksizes": (2, 4, 5), "fletcher32": True},
        {"compression": "zlib", "shuffle": True, "chunksizes": (1, 11, 3)},
        {"compression": "zlib", "significant_digits": 2, "quantize_mode": "BitRound"},
        {"compression": "zstd"},
        {"compression": "bzip2"},
        {"compression": "szip"},
        {"compression": "blosc_lz4"},
        {"compression": "blosc_zstd", "blosc_shuffle": 2},
    ],
    ids=str,
)
def test_every_layout_and_codec(rng, options):
    codec = options.get("compression", "zlib").partition("_")[0]
    with netCDF4.Dataset("probe.nc", "w") as file:
        if codec != "zlib" and not getattr(file, f"has_{codec}_filter")():
            pytest.skip(f"netCDF4 has no {codec}")
    dtypes = {"little": "<f4", "big": ">f4"} if "quantize_mode" in options else {"little": "<i4", "big": ">i4"}
    for endian, dtype in dtypes.items():
        assert_read_as_by_netcdf4(written(rng, "NETCDF4", dtype, PACKINGS[3], endian=endian, **options), endian)


@pytest.mark.parametrize("container", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_what_was_never_written_is_a_hole(rng, container):
    for dtype, packing, records in itertools.product(["i2", "f4"], PACKINGS[:2], [0, 2]):
        assert_read_as_by_netcdf4(written(rng, container, dtype, packing, records), (dtype, packing, records))


def test_a_variable_with_fewer_records_than_its_file_keeps_their_times(rng):
    assert_read_as_by_netcdf4(written(rng, "NETCDF4", "f4", records=2, unlimited=True), None, records=2)
    assert not notes("in.nc")


@pytest.mark.parametrize("container", ["NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
def test_records_over_2_gib(container):
    """The file is sparse, and takes a few kilobytes."""
    with netCDF4.Dataset("in.nc", "w", format=container) as file:
        file.set_fill_off()
        for name, length in {"time": None, "y": 25_000, "x": 25_000}.items():
            file.createDimension(name, length)
        file.createVariable("time", "f8", ("time",))
        file.createVariable("v", "f4", ("time", "y", "x"))[1, -1, -3:] = [1, 2, 3]
    array = opened("in.nc").images[0].array
    assert array.shape == (2, 25_000, 25_000)
    assert read_region(array, Region.of([(1, 2), (24_999, 25_000), (24_997, 25_000)])).tolist() == [[[1, 2, 3]]]


ENCODINGS = [
    {},
    {"dtype": "float32", "_FillValue": -9999.0},
    {"dtype": "float32", "_FillValue": None, "missing_value": np.float32(1e20)},
    {"dtype": "int16", "scale_factor": 0.01, "add_offset": 50.0, "_FillValue": -32768},
    {"dtype": "int8", "_Unsigned": "true", "scale_factor": 0.5, "_FillValue": -1},
    {"dtype": "int32", "scale_factor": 1e-6, "missing_value": -1},
]
ZARR_LAYOUTS = {
    "zarr2": [{"chunks": (2, 4, 5)}, {"compressors": None}, {"compressors": {"id": "zlib"}}],
    "zarr3": [{"chunks": (1, 4, 7), "shards": (2, 8, 7)}, {"compressors": zarr.codecs.BloscCodec()}, {}],
}


@pytest.mark.parametrize("container", ["NETCDF3_CLASSIC", "NETCDF4", "zarr2", "zarr3"])
def test_every_encoding_of_xarray(rng, container):
    values = np.where(rng.random(SHAPE) < 0.1, np.nan, 100 * rng.random(SHAPE))
    values[:2, :8] = np.nan
    coordinates = {"time": xr.date_range("2001-01-01", periods=3), "lat": -np.arange(11) / 4, "lon": np.arange(14.0)}
    dataset = xr.Dataset({"v": (DIMENSIONS, values)}, coordinates)
    packed = {"dtype": "int16", "scale_factor": 0.25, "_FillValue": 99}
    for encoding, layout in zip(ENCODINGS, itertools.cycle(ZARR_LAYOUTS.get(container, [{}]))):
        dataset.v.encoding, dataset.lat.encoding = encoding | layout, packed
        path = saved(dataset, container)
        with xr.open_dataset(path, decode_times=False) as expected:
            np.testing.assert_allclose(meant(path), expected.v, rtol=2e-7, err_msg=str(encoding))
            found = {own.name: own for own in opened(path).images[0].description.coordinates}
            for name in DIMENSIONS:
                np.testing.assert_array_equal(decoded(found[name].read(), found[name].attributes), expected[name])
