"""Absurd and damaged input is refused with a message, before it takes much time or memory."""

import gzip
import json
import os
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import mrcfile
import netCDF4
import nibabel
import numpy as np
import pytest
import tifffile
from astropy.io import fits

import haloconv as hc
from haloconv.base import limits, patterns
from haloconv.base.documents import parse_json
from haloconv.inputs.formats.netcdf_header import check_header
from haloconv.steps.weights.text import parse_matrix
from haloconv.stores import archive, inflating
from haloconv_workers.core.errors import JobError
from tests.helpers import IDENTITY, job, make_zarr, plan, save
from tests.inputs.reading import assert_holds

pytestmark = pytest.mark.usefixtures("folder")

VALUES = np.arange(4 * 6 * 8, dtype=np.float32).reshape(4, 6, 8)


def assert_refused(source, message):
    with pytest.raises(JobError, match=message):
        plan(IDENTITY, source)


def overwrite(path, start, content):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(content)


def gzipped(path):
    Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes(), 1))
    return f"{path}.gz"


def zipped(store, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("in.zip", "w", method, compresslevel=1) as file:
        for path in filter(Path.is_file, Path(store).rglob("*")):
            file.write(path)
    return "in.zip"


@pytest.mark.parametrize(
    ("keyword", "value", "message"),
    [
        ("NAXIS", 2**31, "NAXIS is 2147483648, over the limit"),
        ("NAXIS", -1, "NAXIS is -1, which is negative"),
        ("NAXIS", 4, "NAXIS4 is missing"),
        ("NAXIS1", -30, "NAXIS1 is -30, which is negative"),
        ("NAXIS1", 10**12, "cut short"),
        ("NAXIS2", "'six'", "not a whole number"),
        ("BITPIX", 12, "BITPIX is 12"),
        ("PCOUNT", -3000, "PCOUNT is -3000"),
        ("WCSAXES", 10**5, "WCSAXES is 100000, over the limit"),
        ("A_ORDER", 10**5, "A_ORDER is 100000, over the limit"),
    ],
)
def test_fits_cards_that_claim_absurd_sizes(keyword, value, message):
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(VALUES, fits.Header({"WCSAXES": 3, "A_ORDER": 2}))]).writeto(
        "a.fits"
    )
    start = Path("a.fits").read_bytes().rindex(f"{keyword:8}=".encode())
    overwrite("a.fits", start + 10, f"{value:>20}".encode())
    assert_refused("a.fits", message)
    assert_refused(gzipped("a.fits"), message)


def test_a_fits_header_that_never_ends(monkeypatch):
    monkeypatch.setattr(limits, "HEADER_BYTES", 100_000)
    fits.writeto("a.fits", VALUES)
    os.truncate("a.fits", 50_000)
    assert_holds("a.fits", VALUES)
    os.truncate("a.fits", 1_000_000)
    assert_refused(gzipped("a.fits"), "HDU 1: its headers go on for more than 100 kB")


def test_fits_images_are_found_behind_random_groups_and_a_heap():
    groups = fits.GroupData(np.ones((50, 3, 9), np.float32), parnames=["u"], pardata=[np.ones(50)], bitpix=-32)
    heap = fits.BinTableHDU.from_columns([fits.Column("A", "PJ()", array=[np.arange(900), np.arange(2)])])
    fits.HDUList([fits.GroupsHDU(groups), heap, fits.ImageHDU(VALUES)]).writeto("a.fits")
    assert_holds({"path": "a.fits", "hdu": 2}, VALUES)


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize(("path", "start", "message"), [("a.mrc", 92, "cut short"), ("a.nii", 352, "extensions")])
def test_a_claim_of_a_2_gb_header_allocates_little(path, start, message, is_gzipped):
    mrcfile.write("a.mrc", VALUES)
    image = nibabel.Nifti1Image(VALUES, np.eye(4))
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"text"))
    image.to_filename("a.nii")
    assert_holds("a.nii", VALUES.T)
    overwrite(path, start, (2**31 - 16).to_bytes(4, "little"))
    tracemalloc.start()
    try:
        assert_refused(gzipped(path) if is_gzipped else path, message)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_hdf5_groups_nest_up_to_a_limit_and_may_form_loops():
    with h5py.File("a.h5", "w") as file:
        file["g/" * limits.METADATA_NESTING + "v"] = VALUES
        file["g/g/loop"] = file["g"]
        file["g/soft"] = h5py.SoftLink("/g/soft")
        file["outside"] = h5py.ExternalLink("absent.h5", "/")
    assert_holds("a.h5", VALUES)
    with h5py.File("b.h5", "w") as file:
        file["g/" * 2000 + "v"] = VALUES
    assert_refused("b.h5", "nests groups more than 64 levels deep")


@pytest.mark.parametrize(
    ("pipe", "source"),
    [
        ("a.tif", "a.tif"),
        ("planes/z0.tif", "planes"),
        ("planes/z2.tif", "planes/*.tif"),
        ("in.zarr/zarr.json", "in.zarr"),
        ("in.zarr/c/1/0/0", "in.zarr"),
    ],
)
def test_a_pipe_in_the_place_of_a_file(pipe, source):
    os.mkdir("planes")
    for z, plane in enumerate(VALUES):
        tifffile.imwrite(f"planes/z{z}.tif", plane)
    make_zarr("in.zarr", VALUES, (2, 6, 8))
    Path(pipe).unlink(missing_ok=True)
    os.mkfifo(pipe)
    assert_refused(source, f"{pipe} is a pipe or a device")


def test_a_job_may_come_through_a_pipe_that_has_a_writer():
    reading, writing = os.pipe()
    os.write(writing, json.dumps(job(IDENTITY, "/in.zarr")).encode())
    os.close(writing)
    assert hc.Job.load(f"/dev/fd/{reading}").input.path == "/in.zarr"
    os.close(reading)
    os.mkfifo("job.yaml")
    with pytest.raises(JobError, match="it is not a job"):
        hc.Job.load("job.yaml")


def test_two_stars_follow_links_but_no_loop(folder):
    for name in ("data/a/b/1.tif", "data/2.tif", "data/.hidden/3.tif", "elsewhere/4.tif"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    os.symlink("../elsewhere", "data/link")
    expected = [f"{folder}/data/{name}" for name in ("2.tif", "a/b/1.tif", "link/4.tif")]
    for pattern in (f"{folder}/data/**/*.tif", f"{folder}/data/{'**/' * 50}*.tif"):
        assert patterns.expand(pattern) == expected
        assert patterns.would_match(pattern, f"{folder}/data/{'new/' * 30}5.tif")
        assert not patterns.would_match(pattern, f"{folder}/data/{'new/' * 30}.hidden/5.tif")
    os.symlink("..", "data/a/up")
    assert_refused("data/**/*.tif", "data/a/up leads back to a folder above it")


def test_two_stars_stop_where_links_multiply_the_ways_to_a_folder(monkeypatch):
    monkeypatch.setattr(limits, "REPEATED_FOLDERS", 100)
    for level in range(30):
        os.mkdir(f"d{level}")
        for name in "ab":
            os.symlink(f"../d{level + 1}", f"d{level}/{name}")
    assert_refused("d0/**/*.tif", "lead to the same folders more than 100 times")


def test_deep_keys_in_an_override_and_in_toml():
    with pytest.raises(JobError, match="nests more than 32 levels"):
        hc.Job.load(save(job(IDENTITY)), ["a." * 5000 + "a=1"])
    for text in ("{}a = 1", "[{}a]", "b = {{{}a = 1}}"):
        Path("job.toml").write_text(text.format("a.'b'." * 100_000))
        with pytest.raises(JobError, match="nests more than 32 levels"):
            hc.Job.load("job.toml")


def test_json_is_limited_in_depth_and_in_values(monkeypatch):
    assert parse_json("[" * 64 + "]" * 64)
    for depth in (65, 100_000):
        with pytest.raises(ValueError, match="nests more than 64 levels"):
            parse_json("[" * depth + "]" * depth)
    monkeypatch.setattr(limits, "DOCUMENT_VALUES", 100)
    with pytest.raises(ValueError, match="more than 100 values"):
        parse_json(json.dumps([{}] * 60))


def test_too_many_sigmas():
    with pytest.raises(JobError, match="199 sigmas. Give between 1 and 32"):
        plan([{"frangi": {"sigmas": list(range(1, 200)), "gamma": 1}}])


@pytest.mark.parametrize(
    ("piece", "count", "message"),
    [
        ("1,", 7_000_000, "line 1 is over the limit"),
        ("1\n", 7_000_000, "lines or rows"),
        ("1", 200_000, "is not a number"),
        ('"1",', 50_000, "is not a number"),
    ],
)
def test_endless_weights(piece, count, message):
    with pytest.raises(ValueError, match=message):
        parse_matrix(piece * count + "x")


@pytest.mark.parametrize("member", ["in.zarr/zarr.json", "in.zarr/c/1/0/0", "in.n5/0/0/0"])
def test_a_zip_member_that_would_inflate_beyond_reason(member, monkeypatch):
    monkeypatch.setattr(limits, "DOCUMENT_BYTES", 100_000)
    monkeypatch.setattr(archive, "_SLACK_BYTES", 0)
    make_zarr("in.zarr", VALUES, (2, 6, 8))
    os.makedirs("in.n5/0/0")
    layout = {"dimensions": [8, 6, 4], "blockSize": [8, 6, 4], "dataType": "uint8", "compression": {"type": "raw"}}
    Path("in.n5/attributes.json").write_text(json.dumps(layout))
    Path(member).write_bytes(b" " * 1_000_000)
    store = member.partition("/")[0]
    assert_refused(f"{zipped(store)}/{store}", "would inflate to 1 MB")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zipped_shard_is_read_in_place(method, rng, monkeypatch):
    values = rng.integers(0, 50, (64, 128, 256), np.uint8)
    make_zarr("in.zarr", values, (1, 128, 256), shards=values.shape, compressors=None)
    opened_members = []
    passed_bytes = []

    def counting(function, record, measure):
        def counted(*arguments):
            result = function(*arguments)
            record.append(measure(result))
            return result

        return counted

    zipped("in.zarr", method)
    monkeypatch.setattr(zipfile.ZipFile, "open", counting(zipfile.ZipFile.open, opened_members, lambda file: file.name))
    monkeypatch.setattr(inflating._Cursor, "read", counting(inflating._Cursor.read, passed_bytes, len))
    assert_holds("in.zip", values)
    assert set(opened_members) == {"in.zarr/zarr.json"}
    assert sum(passed_bytes) < 4 * values.nbytes


def test_a_deflated_member_keeps_its_checksum_when_read_in_ranges():
    with zipfile.ZipFile("in.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as file:
        file.writestr("shard", b"a" * 1000)
    overwrite("in.zip", 500, b"b")
    with pytest.raises(OSError, match="CRC"):
        archive.find("in.zip").read("shard", -16)


@pytest.mark.parametrize("attribute", ["SizeZ", "SizeY", "PlaneCount"])
def test_ome_xml_that_claims_billions_of_planes(attribute):
    tifffile.imwrite("a.ome.tif", VALUES, metadata={"axes": "ZYX"})
    description = tifffile.tiffcomment("a.ome.tif").replace(f' {attribute}="', f' {attribute}="400000000')
    tifffile.tiffcomment("a.ome.tif", description.encode())
    assert_refused("a.ome.tif", "claims more than 10,000,000 planes")


@pytest.mark.parametrize("level", [99, "x"])
def test_an_invalid_compression_level_is_not_inherited(level):
    make_zarr("in.zarr", VALUES, zarr_format=2, compressors={"id": "zstd", "level": 1})
    metadata = json.loads(Path("in.zarr/.zarray").read_text())
    metadata["compressor"]["level"] = level
    Path("in.zarr/.zarray").write_text(json.dumps(metadata))
    assert "blosc-zstd level 1" in str(hc.plan(job(IDENTITY)))


def test_tiff_tiles_far_larger_than_their_page():
    tifffile.imwrite("a.tif", VALUES[0], tile=(16, 16), compression="zlib")
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        file.pages.first.tags["TileWidth"].overwrite(1 << 30)
    assert_refused("a.tif", "has tiles of 1x16x1073741824")


@pytest.mark.parametrize("record_variables", [0, 1, 2])
@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
def test_a_netcdf_header_says_where_the_last_value_ends(kind, record_variables):
    with netCDF4.Dataset("a.nc", "w", format=kind) as file:
        file.title = "odd"
        file.createDimension("time", None)
        file.createDimension("x", 3)
        file.createVariable("scalar", "f8").valid_range = np.int16([1, 2, 3])
        file.createVariable("fixed", "i1", ("x",))[:] = 77
        for name in "uv"[:record_variables]:
            file.createVariable(name, "i1", ("time", "x"))[:5] = np.full((5, 3), 77)
    end = Path("a.nc").read_bytes().rindex(bytes([77])) + 1
    os.truncate("a.nc", end)
    check_header("a.nc")
    os.truncate("a.nc", end - 1)
    with pytest.raises(ValueError, match="cut short"):
        check_header("a.nc")
    overwrite("a.nc", 16 if kind.endswith("DATA") else 12, b"\x7f")
    with pytest.raises(ValueError, match="no valid netCDF header"):
        check_header("a.nc")


def test_chunks_larger_than_any_array():
    make_zarr("in.zarr", VALUES, zarr_format=2)
    metadata = json.loads(Path("in.zarr/.zarray").read_text())
    Path("in.zarr/.zarray").write_text(json.dumps(metadata | {"chunks": [4, 6, 2**64]}))
    assert_refused("in.zarr", "has chunks or shards of 4x6x18446744073709551616")


def test_a_float_fill_value_that_is_written_as_a_huge_integer():
    make_zarr("in.zarr", VALUES)
    metadata = json.loads(Path("in.zarr/zarr.json").read_text())
    Path("in.zarr/zarr.json").write_text(json.dumps(metadata | {"fill_value": 10**20}))
    assert_holds("in.zarr", VALUES)
