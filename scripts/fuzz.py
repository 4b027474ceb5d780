"""Feeds damaged input to haloconv's parsers, under a cap on memory and time.

    python scripts/fuzz.py --cases 2000              every target
    python scripts/fuzz.py fits --first 731 -v       one case again, with its traceback

A target damages a sound example and hands it to haloconv. The case passes if haloconv takes it, or refuses it with a
message. Any other exception, a failed allocation or a case that takes too long is a finding, and the exit status is 1.
A case depends only on the seed, its target and its number.
"""

import argparse
import collections
import contextlib
import faulthandler
import gzip
import json
import logging
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
import zlib
from pathlib import Path

import h5py
import mrcfile
import nibabel
import numcodecs
import numpy as np
import tifffile
import xarray
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.array_io.array import IoResources
from haloconv.array_io.readers import open_reader
from haloconv.array_io.zarr import codecs
from haloconv.array_io.zarr.shards import Sharding
from haloconv.axes import units
from haloconv.base import amounts
from haloconv.base.text import decode
from haloconv.inputs.opening import open_input
from haloconv.inspecting.info import read_info
from haloconv.inspecting.status import read_status
from haloconv.steps.syntax import parse_expression, parse_reference
from haloconv.steps.weights.text import parse_matrix
from haloconv_workers.codecs.containers import parse_blosc, parse_zstd
from haloconv_workers.core.errors import HaloconvError
from haloconv_workers.core.region import Region

MEMORY_BYTES = 2_000_000_000
CASE_CPU_SECONDS = 10
STUCK_SECONDS = 60
"""A case that waits, or loops inside a library, can't be interrupted. After this long the process ends."""
LARGEST_READ_BYTES = 1 << 20

VALUES = np.arange(4 * 12 * 16, dtype=np.float32).reshape(4, 12, 16)
NUMBERS = [0, 1, -1, 2, 3, 99, 255, 1000, -2880, 65536, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, 2**64, 10**30]
NUMBERS += [0.5, -0.5, 1e-320, 1e308, -1e308]
ODD_VALUES = [*NUMBERS, float("nan"), float("inf"), None, True, "", "x", "1", "..", [], {}, [[]], [1], {"a": 1}]
FRAGMENTS = [*"()[]{},;:.-+*/|&~#%!=<>\"' \t\n\0e09x\\", "..", "**", "nan", "inf", "µm", "٣", "²", "\udc80", "&a", "*a"]


def damaged_text(rng, text):
    """The text with numbers replaced, and with fragments put in, cut out or repeated many times."""
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        stop = min(len(text), start + rng.randint(1, 6))
        numbers = list(re.finditer(r"\d+(\.\d+)?", text[:2000]))
        way = rng.random()
        if way < 0.35 and numbers:
            number = rng.choice(numbers)
            text = text[: number.start()] + str(rng.choice(NUMBERS)) + text[number.end() :]
        elif way < 0.7:
            text = text[:start] + rng.choice(FRAGMENTS) + text[start:]
        elif way < 0.92:
            text = text[:start] + text[stop:]
        else:
            piece = rng.choice([text[start:stop], rng.choice(FRAGMENTS)])
            text = text[:start] + piece * rng.choice([3, 40, 1500, 40_000]) + text[start:]
    return text


def damaged_bytes(rng, content, header_bytes=None):
    """The content cut short, or with bits flipped and extreme integers written among its first `header_bytes`."""
    if rng.random() < 0.1:
        return content[: rng.randrange(len(content))]
    damaged = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        position = rng.randrange(min(len(content), header_bytes or len(content)))
        if rng.random() < 0.4:
            damaged[position] ^= 1 << rng.randrange(8)
        else:
            width = rng.choice([1, 2, 4, 4, 8])
            position -= position % width
            number = int(rng.choice(NUMBERS)) % 256**width
            damaged[position : position + width] = number.to_bytes(width, rng.choice(["little", "big"]))
    return bytes(damaged)


def damaged_json(rng, content):
    """The document with one value replaced or removed, or else with its text damaged."""
    if rng.random() < 0.15:
        return encoded(damaged_text(rng, content.decode()))
    document = json.loads(content)
    places = []
    pending = [document]
    for parent in pending:
        for key, item in parent.items() if isinstance(parent, dict) else enumerate(parent):
            places.append((parent, key))
            if isinstance(item, dict | list):
                pending.append(item)
    parent, key = rng.choice(places)
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = rng.choice(ODD_VALUES)
    return json.dumps(document).encode()


def damaged_fits(rng, content):
    """The file with the values of some cards replaced."""
    if rng.random() < 0.2:
        return damaged_bytes(rng, content)
    cards = [start for start in range(0, len(content), 80) if content[start + 8 : start + 10] == b"= "]
    damaged = bytearray(content)
    for start in rng.sample(cards, rng.randint(1, 2)):
        value = rng.choice([*NUMBERS, "'x'", "'1'", "''", "T", "", "NaN", "(1, 2)"])
        damaged[start + 10 : start + 80] = str(value).upper().rjust(20).ljust(70).encode()
    return bytes(damaged)


def encoded(text):
    return text.encode(errors="surrogateescape")


def job(source, output="out.zarr"):
    return {"input": source, "steps": [{"gaussian": {"sigma": 1}}], "output": output, "run": {"device": "cpu"}}


def use_input(source, output="out.zarr"):
    """Plan a job on an input, and read its values if they are few."""
    loaded = hc.Job.load(job(source, output))
    with contextlib.suppress(HaloconvError):
        str(read_info(loaded.input.path, None, ()))
    str(hc.plan(loaded))
    array = open_input(loaded.input, loaded.where).images[0].array
    whole = Region.whole(array.shape)
    if max(whole.size * array.dtype.itemsize, array.chunk_bytes) <= LARGEST_READ_BYTES:
        open_reader(array, IoResources(1))(whole, np.empty(array.shape, array.dtype))


@contextlib.contextmanager
def replaced(path, content):
    """Give a file other content for a while."""
    original = Path(path).read_bytes()
    Path(path).write_bytes(content)
    try:
        yield
    finally:
        Path(path).write_bytes(original)


def text_target(parsers, *examples):
    """A function that runs one case. These parsers refuse with ValueError."""

    def case(rng):
        text = damaged_text(rng, rng.choice(examples))
        for parse in parsers:
            with contextlib.suppress(ValueError):
                parse(text)

    return case


def file_target(damage, *paths):
    """A function that runs one case on one of these files. A name that ends in .gz gets gzipped content."""
    contents = {path: Path(path.removesuffix(".gz")).read_bytes() for path in paths}

    def case(rng):
        path = rng.choice(paths)
        content = damage(rng, contents[path])
        if path.endswith(".gz"):
            content = gzip.compress(content, mtime=0)
            content = damaged_bytes(rng, content) if rng.random() < 0.2 else content
        # A new name for each case keeps it clear of whatever a library remembers of the last file.
        damaged = Path(f"{rng.getrandbits(64):x}-{path}")
        damaged.write_bytes(content)
        try:
            use_input(str(damaged))
        finally:
            damaged.unlink()

    return case


def expressions():
    examples = ["where((x > 1.5) & ~isnan(y), x['a'][0] ** 2, -clip(x, 0, 1e3) // 3)", "1 < x <= 2j % 7", "b[0]"]
    return text_target([parse_expression, parse_reference], *examples)


def sizes():
    return text_target([units.parse_length, amounts.parse_bytes], "0.4um", " 1.5e3 arcsec", "8 GiB", "2PB", "12")


def weights():
    examples = [
        "1, 2, 3\n4, 5, 6\n",
        'a;b\n"1,5";2\n3;4e-2 # note\n',
        "[[1 2] [3 4]]",
        "[1 2; 3 4]",
        '"1","2"\n"3","4"',
    ]
    return text_target([lambda text: parse_matrix(decode(encoded(text)).text)], *examples)


def selections():
    coordinates = {
        "time": ("time", np.arange(4.0), {"units": "days since 2020-01-30"}),
        "lat": ("lat", np.linspace(50, 39, 12), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(16) * 22.5, {"units": "degrees_east"}),
    }
    xarray.Dataset({"v": (tuple(coordinates), VALUES)}, coordinates).to_zarr("grid.zarr", consolidated=False)
    examples = ["1:3", "-2::2", "2", "40..45deg", "350..10", "45.0", "2020-01-31T00:00:00.5+01:00", "2020-01..2020-02"]

    def case(rng):
        select = {rng.choice(list(coordinates)): damaged_text(rng, rng.choice(examples))}
        loaded = hc.Job.load(job({"path": "grid.zarr", "select": select}))
        open_input(loaded.input, loaded.where)

    return case


def job_files():
    np.save("in.npy", VALUES)
    description = job({"path": "in.npy", "axes": "zyx", "voxel_size": {"z": "2um", "y": "1um", "x": "1um"}})
    description["steps"] += [{"convolve": {"weights": [[1, 2], [3, 4]], "origin": 0}}, {"uniform": {"size": [1, 3, 3]}}]
    description["output"] = {"path": "out.zarr", "chunks": [2, 8, 8], "dtype": "uint16"}
    examples = {
        "job.json": json.dumps(description),
        "job.yaml": "input: in.npy\nsteps:\n  - &a {gaussian: {sigma: [1, 2.5, 1]}}\n  - *a\noutput: out.zarr\n",
        "job.toml": 'input = "in.npy"\noutput.path = "out.zarr"\n[[steps]]\ngaussian = {sigma = 1.5}\n',
    }

    def case(rng):
        name, text = rng.choice(list(examples.items()))
        overrides = []
        if rng.random() < 0.2:
            overrides = [damaged_text(rng, "steps[0].gaussian.sigma=[1, 2, 3]")]
            content = text.encode()
        else:
            content = damaged_json(rng, text.encode()) if name == "job.json" else encoded(damaged_text(rng, text))
        Path(name).write_bytes(content)
        hc.plan(hc.Job.load(name, [*overrides, "run.device=cpu"]))

    return case


def ledgers():
    zarr.create_array("in.zarr", data=VALUES, chunks=(4, 4, 4))
    description = job("in.zarr", {"path": "unfinished.zarr", "chunks": 4})
    description["run"] |= {"block": 4, "workers": 1}
    hc.run(description, part="1/2")
    documents = {path: path.read_bytes() for path in sorted(Path("unfinished.zarr/.haloconv").glob("*.json"))}

    def case(rng):
        path, content = rng.choice(list(documents.items()))
        with replaced(path, damaged_json(rng, content)):
            with contextlib.suppress(HaloconvError):
                str(read_status("unfinished.zarr"))
            str(hc.plan(description))

    return case


def containers():
    values = np.arange(5000, dtype=np.uint16) // 7
    encoders = {
        "blosc-zstd": numcodecs.Blosc("zstd", blocksize=2048),
        "blosc-lz4": numcodecs.Blosc("lz4", blocksize=2048),
        "zstd": numcodecs.Zstd(),
        "gzip": numcodecs.Zlib(),
    }
    sharding = Sharding((2, 2), checksum=False)
    index = sharding.encode_index({(0, 0): (0, 100), (1, 1): (100, 50)})

    def case(rng):
        name, encoder = rng.choice(list(encoders.items()))
        content = damaged_bytes(rng, encoder.encode(values), rng.choice([48, None]))
        # The parsers for the GPU never raise, and need four spare bytes.
        place = np.frombuffer(content + bytes(4), np.uint8), np.array([0]), np.array([len(content)]), values.nbytes
        parsed = parse_zstd(*place) if name == "zstd" else parse_blosc(*place, 2, "LZ4" if "lz4" in name else "Zstd")
        assert (parsed.streams.offset + parsed.streams.size <= len(content)).all()
        assert (parsed.streams.position + parsed.streams.length <= values.nbytes).all()
        with contextlib.suppress(ValueError, RuntimeError, zlib.error):
            codecs.decode(content, codecs.Compression(name), np.empty_like(values))
        with contextlib.suppress(ValueError):
            sharding.parse(damaged_bytes(rng, index))

    return case


def fits_files():
    cards = {"WCSAXES": 3, "CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CTYPE3": "FREQ", "CD1_1": -1e-3, "CD2_2": 1e-3}
    header = fits.Header(cards | {"CDELT3": 1e6, "CRPIX1": 4.0, "CUNIT3": "Hz", "BMAJ": 3e-3, "BLANK": -1})
    integers = VALUES.astype(np.uint16)
    table = fits.BinTableHDU.from_columns([fits.Column("A", "E", array=[1.0])])
    fits.HDUList([fits.PrimaryHDU(integers, header), table]).writeto("plain.fits")
    fits.HDUList([fits.PrimaryHDU(), fits.CompImageHDU(integers, header)]).writeto("tiled.fits")
    return file_target(damaged_fits, "plain.fits", "plain.fits.gz", "tiled.fits")


def raw_files():
    """MRC, NIfTI and .npy."""
    mrcfile.write("in.mrc", VALUES, voxel_size=2)
    image = nibabel.Nifti1Image(VALUES, np.eye(4))
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"text"))
    image.to_filename("in.nii")
    np.save("in.npy", VALUES)

    def damage(rng, content):
        return damaged_bytes(rng, content, rng.choice([128, 368]))

    return file_target(damage, "in.mrc", "in.mrc.gz", "in.nii", "in.nii.gz", "in.npy")


def tiff_files():
    small = VALUES[:2, :4, :6].astype(np.uint8)
    tifffile.imwrite("ij.tif", small, imagej=True, resolution=(2, 2), metadata={"axes": "ZYX", "unit": "um"})
    tifffile.imwrite("in.ome.tif", small, metadata={"axes": "ZYX", "PhysicalSizeX": 0.5, "UUID": "urn:uuid:1"})
    tifffile.imwrite("tiled.tif", small, tile=(16, 16), compression="zlib")
    return file_target(damaged_bytes, "ij.tif", "in.ome.tif", "tiled.tif")


def tiff_descriptions():
    """The text in which ImageJ, OME and tifffile say how a TIFF file's pages make an image."""
    planes = VALUES[:, :4, :6].astype(np.uint8)
    ome = tifffile.OmeXml(UUID="urn:uuid:1")
    ome.addimage(planes.dtype, planes.shape, (4, 1, 1, 4, 6, 1), axes="ZYX", PhysicalSizeX=0.5)
    examples = [
        re.sub(r' xmlns:xsi="[^"]*"| xsi:\S+="[^"]*"| Creator="[^"]*"', "", ome.tostring(declaration=True)),
        "ImageJ=1.54f\nimages=4\nchannels=2\nslices=2\nframes=1\nunit=um\nspacing=2.0\nfinterval=3\n",
        '{"shape": [2, 2, 4, 6], "axes": "CZYX"}',
    ]

    def case(rng):
        description = encoded(damaged_text(rng, rng.choice(examples)))
        tifffile.imwrite("in.tif", planes, photometric="minisblack", description=description, metadata=None)
        use_input("in.tif")

    return case


def virtual_rasters():
    """A VRT of two tiles with an added alpha band, as gdalbuildvrt writes it."""
    for name in "ab":
        tifffile.imwrite(f"{name}.tif", VALUES[0, :4, :6].astype(np.uint8), compression="zlib")

    def sources(more):
        return "".join(
            f'<ComplexSource><SourceFilename relativeToVRT="1">{name}.tif</SourceFilename><SourceBand>1</SourceBand>'
            '<SrcRect xOff="0" yOff="0" xSize="6" ySize="4"/>'
            f'<DstRect xOff="{column}" yOff="1" xSize="6" ySize="4"/>{more}</ComplexSource>'
            for name, column in (("a", 0), ("b", 5))
        )

    example = (
        '<VRTDataset rasterXSize="11" rasterYSize="5"><SRS>EPSG:32633</SRS>'
        '<GeoTransform>5e5, 30, 0, 4e6, 0, -30</GeoTransform><Metadata><MDI key="a">b</MDI></Metadata>'
        '<VRTRasterBand dataType="Byte" band="1"><NoDataValue>3</NoDataValue><Scale>2</Scale><Offset>1</Offset>'
        f"{sources('<NODATA>3</NODATA>')}</VRTRasterBand>"
        '<VRTRasterBand dataType="Byte" band="2"><ColorInterp>Alpha</ColorInterp>'
        f"{sources('<ScaleOffset>255</ScaleOffset><ScaleRatio>0</ScaleRatio>')}</VRTRasterBand></VRTDataset>"
    )
    numbers = list(re.finditer(r'(?<=[">, ])-?\d[\de]*(?=["<,])', example))
    odd_numbers = ["0", "-1", "0.5", "7", "100000", "4000000000", "1e18", "1e400", "nan", "", "9" * 30]

    def case(rng):
        # Most damage to the text leaves no XML, so three cases in four change only numbers.
        text = damaged_text(rng, example) if rng.random() < 0.25 else example
        for number in sorted(rng.sample(numbers, rng.randint(1, 2)), key=re.Match.start, reverse=True):
            text = text[: number.start()] + rng.choice(odd_numbers) + text[number.end() :]
        Path("in.vrt").write_bytes(encoded(text))
        use_input("in.vrt")

    return case


def hdf5_files():
    """HDF5, and netCDF-3."""
    small = VALUES[:2, :4, :6]
    with h5py.File("in.h5", "w") as file:
        dataset = file.create_dataset("a/b", data=small, chunks=(1, 4, 6), compression="gzip")
        dataset.attrs["element_size_um"] = [2.0, 1.0, 1.0]
    variable = ("time", "y", "x"), small, {"scale_factor": 2.0}
    xarray.Dataset({"v": variable}, {"x": np.arange(6.0)}).to_netcdf("in.nc", engine="scipy", unlimited_dims=["time"])
    return file_target(damaged_bytes, "in.h5", "in.nc")


def zip_files():
    zarr.create_array("sharded.zarr", data=VALUES, chunks=(2, 6, 8), shards=(4, 12, 8))
    for name, method in {"stored.zip": zipfile.ZIP_STORED, "deflated.zip": zipfile.ZIP_DEFLATED}.items():
        with zipfile.ZipFile(name, "w") as file:
            for path in sorted(filter(Path.is_file, Path("sharded.zarr").rglob("*"))):
                file.writestr(zipfile.ZipInfo(str(path)), path.read_bytes(), method)

    def damage(rng, content):
        # A zip file's directory is at its end.
        return damaged_bytes(rng, content[::-1], rng.choice([250, None]))[::-1]

    return file_target(damage, "stored.zip", "deflated.zip")


def store_metadata():
    """Zarr 2 and 3, OME-Zarr, N5 and precomputed."""
    zarr.create_array("v2.zarr", data=VALUES, chunks=(2, 6, 8), zarr_format=2)
    zarr.create_array("v3.zarr", data=VALUES, chunks=(2, 6, 8), shards=(4, 12, 8), dimension_names=list("zyx"))
    transforms = [{"type": "scale", "scale": [1, 1, 1]}, {"type": "translation", "translation": [0, 2, 2]}]
    axes = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space", "unit": "micrometer"} for name in "yx")]
    image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": transforms}]}
    channels = [{"label": label, "color": "FF0000", "window": {"start": 0, "end": 9}} for label in "abcd"]
    ome = {"version": "0.5", "multiscales": [image], "omero": {"channels": channels}}
    zarr.create_group("in.ome.zarr", attributes={"ome": ome}).create_array("0", data=VALUES)
    n5 = {"dimensions": [16, 12, 4], "blockSize": [8, 8, 4], "dataType": "uint8", "compression": {"type": "gzip"}}
    scale = {"key": "s", "size": [16, 12, 4], "chunk_sizes": [[8, 8, 4]], "encoding": "raw", "resolution": [4, 4, 40]}
    written = {
        "in.n5/attributes.json": n5 | {"pixelResolution": {"dimensions": [1, 1, 2], "unit": "um"}},
        "volume/info": {"type": "image", "data_type": "uint8", "num_channels": 1, "scales": [scale]},
    }
    for name, document in written.items():
        Path(name).parent.mkdir()
        Path(name).write_text(json.dumps(document))
    paths = [Path(name) for name in ("v2.zarr/.zarray", "v3.zarr/zarr.json", "in.ome.zarr/zarr.json", *written)]

    def case(rng):
        path = rng.choice(paths)
        with replaced(path, damaged_json(rng, path.read_bytes())):
            use_input(str(path.parent), rng.choice(["out.zarr", "out.ome.zarr"]))

    return case


TARGETS = {
    "expressions": expressions,
    "sizes": sizes,
    "weights": weights,
    "selections": selections,
    "jobs": job_files,
    "vrt": virtual_rasters,
    "ledgers": ledgers,
    "containers": containers,
    "fits": fits_files,
    "raw": raw_files,
    "tiff": tiff_files,
    "descriptions": tiff_descriptions,
    "hdf5": hdf5_files,
    "zip": zip_files,
    "metadata": store_metadata,
}
"""Each writes its sound examples to the working folder, and returns a function that runs one case."""


class TooSlow(BaseException):
    """It is no Exception, so that haloconv can't take it for a damaged file."""


def too_slow(*_):
    raise TooSlow(f"it took over {CASE_CPU_SECONDS} s")


def finding_of(case, rng):
    """The exception that shows a fault, or None if the case passes."""
    faulthandler.dump_traceback_later(STUCK_SECONDS, exit=True)
    signal.setitimer(signal.ITIMER_PROF, CASE_CPU_SECONDS)
    try:
        case(rng)
    except HaloconvError as error:
        # A refusal for want of memory comes only from the cap. Without it, the memory would have been taken.
        cause = error
        while cause and not isinstance(cause, MemoryError):
            cause = cause.__cause__ or cause.__context__
        return cause
    except (Exception, TooSlow) as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
    return None


def place_of(error):
    """The last line of haloconv that an exception passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if re.search(r"/haloconv(_workers)?/\w+/", frame.filename)), None)
    frame = frame or frames[-1]
    return f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}"


def fuzz(name, options):
    """Run one target's cases, and print the first finding at each place. Returns the number of findings."""
    case = TARGETS[name]()
    findings = collections.Counter()
    deadline = time.process_time() + options.seconds
    count = 0
    while count < options.cases and time.process_time() < deadline:
        number = options.first + count
        count += 1
        if options.verbose:
            print(f"{name} {number}", flush=True)
        if (error := finding_of(case, random.Random(f"{options.seed} {name} {number}"))) is not None:
            kind = f"{type(error).__name__} at {place_of(error)}"
            if not findings[kind]:
                print(f"{name} --first {number}: {kind}: {str(error)[:200]!a}", flush=True)
            if options.verbose:
                traceback.print_exception(error)
            findings[kind] += 1
    print(f"{name}: {count:,} cases, {findings.total():,} findings", flush=True)
    return findings.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument("--cases", type=int, default=1, help="for each target")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="the most CPU time for each target")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", "-v", action="store_true", help="print each case's number, and tracebacks")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, too_slow)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.disable()
    findings = 0
    for name in options.targets or TARGETS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            findings += fuzz(name, options)
    sys.exit(1 if findings else 0)


if __name__ == "__main__":
    main()
