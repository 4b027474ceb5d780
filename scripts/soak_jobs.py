"""The jobs that the soak runs. Each reads one file that has two versions."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import sample
import tifffile
import xarray
import zarr
from astropy.io import fits

SHAPE, CHUNKS = (64, 128, 160), (32,) * 3
INPUT = "scan1 #2.zarr"
ZARR_OUTPUT = "scan[1] #2.zarr"
"""As a pattern, this name would match the input's."""

FROM_PYTHON = """
import json, sys
import dask.array as da
import haloconv as hc

job = json.load(open("job.json"))
try:
    hc.run(job | {"input": da.from_zarr(job["input"]) + 1}, part=sys.argv[2] if sys.argv[1:] else None)
except hc.HaloconvError as error:
    print(error, file=sys.stderr)
    sys.exit(2 if isinstance(error, hc.JobError) else 1)
"""

IN_SMALL_PARTS = """
import haloconv.stores.uploads
from haloconv.cli import main

haloconv.stores.uploads.PART_BYTES = 5 << 20
main()
"""

IN_SMALL_STEPS = """
import time
from haloconv.cli import main
from haloconv.outputs import layout
from haloconv.running import placed_tiles, tiles_file

# Small objects are freed one by one and slowly, so that many faults come while tiles are being moved.
layout._GOOD_CHUNK = 1 << 19
tiles_file._BATCH_BYTES = 1
placed_tiles._BYTES_AT_ONCE = 1 << 18
free_moved = tiles_file.TilesFile.free_moved
tiles_file.TilesFile.free_moved = lambda file: (time.sleep(0.05), free_moved(file))
main()
"""
MAP = {"spatial:dimensions": ["y", "x"], "spatial:transform": [10, 0, 5e5, 0, -10, 4e6], "proj:code": "EPSG:32633"}


class Kind(NamedTuple):
    output: dict | list[dict]
    outputs: tuple[str, ...]
    """The paths that the job publishes."""
    changing: str = f"{INPUT}/c/0/0/1"
    input: str = INPUT
    last_steps: tuple[dict, ...] = ()
    extra_inputs: dict | None = None
    routes: tuple[str, ...] = ("read", "overlap")
    command: tuple[str, ...] = (sys.executable, "-m", "haloconv", "run", "job.json")
    is_in_bucket: bool = False
    """True if the outputs go to a bucket of SeaweedFS, which must be installed."""
    attributes: dict | None = None
    """Further attributes of the input."""

    def job(self, sigma, run):
        outputs = self.output if isinstance(self.output, list) else [self.output]
        return {
            "input": self.input,
            "extra_inputs": self.extra_inputs or {},
            "steps": [{"gaussian": {"sigma": sigma}, "name": "smooth"}, *self.last_steps],
            "output": [output | {"overwrite": True} for output in outputs],
            "run": run,
        }


def _to(path, output=None, **keys):
    return Kind({"path": path, **(output or {})}, (path,), **keys)


_STEPS_OF_PASSES = (
    {"reduce": {"statistic": "max", "axes": ["z"]}, "name": "projection"},
    {"compute": "smooth"},
    {"bin": {"factor": 16}, "name": "small"},
    {"compute": "small > 600", "name": "bright"},
    {"compute": "small"},
    {"median": {"size": 3}},
    {"resample": {"like": "input"}},
    {"compute": "smooth - x", "name": "flat"},
    {"peaks": {"above": 60, "size": 5}},
)
_OUTPUTS_OF_PASSES = [
    {"path": ZARR_OUTPUT, "of": "flat", "where": "bright", "pyramid": 2},
    {"path": "smooth.zarr", "of": "smooth"},
    {"path": "projection.fits", "of": "projection"},
    {"path": "peaks.csv"},
]
_OUTPUTS_OF_TILES = [
    {"path": "deflated.ome.tif", "compressor": "gzip", "pyramid": 2},
    {"path": "map.tif", "pyramid": 2},
    # The last of these overviews halves an odd length.
    {"path": "small-map.tif", "compressor": "zstd", "pyramid": 7},
]

KINDS = {
    "pyramid": _to(ZARR_OUTPUT, {"pyramid": 2}),
    "file": _to("result.ome.tif"),
    "netcdf": Kind(
        [{"path": "both.nc", "of": ["smooth", "rest"]}, {"path": "deflated.nc", "compressor": "gzip"}],
        ("both.nc", "deflated.nc"),
        last_steps=({"compute": "input - x", "name": "rest"},),
        routes=("read",),
    ),
    "bucket": Kind(
        [{"path": "result.fits"}, {"path": ZARR_OUTPUT, "chunks": 64}],
        ("result.fits", ZARR_OUTPUT),
        routes=("read",),
        command=(sys.executable, "-c", IN_SMALL_PARTS, "run", "job.json"),
        is_in_bucket=True,
    ),
    "tiles": Kind(
        _OUTPUTS_OF_TILES,
        tuple(output["path"] for output in _OUTPUTS_OF_TILES),
        routes=("read",),
        command=(sys.executable, "-c", IN_SMALL_STEPS, "run", "job.json"),
        attributes=MAP,
    ),
    "names": Kind({"path": "{name}.fits"}, ("scan1 #2.fits", "scan2.fits"), input="scan[12]*.zarr"),
    "extra": _to(
        ZARR_OUTPUT,
        changing="scan2.zarr/c/0/0/1",
        last_steps=({"compute": "x / flat"},),
        extra_inputs={"flat": "scan2.zarr"},
    ),
    "array": _to(ZARR_OUTPUT, {"chunks": 32}, command=(sys.executable, "-c", FROM_PYTHON)),
    "function": _to(ZARR_OUTPUT, changing="helper.py", last_steps=({"function": {"call": "own:scale", "halo": 0}},)),
    "passes": Kind(
        _OUTPUTS_OF_PASSES,
        tuple(output["path"] for output in _OUTPUTS_OF_PASSES),
        last_steps=_STEPS_OF_PASSES,
        routes=("read",),
    ),
}


def make_sources(folder, kind):
    """Write all that any job reads. Returns the two versions of the file that changes."""
    for name in (INPUT, "scan2.zarr"):
        sample.make_volume(folder / name, SHAPE, CHUNKS)
        zarr.open_array(folder / name).attrs.update(kind.attributes or {})
    (folder / "own.py").write_text("import helper\n\ndef scale(x):\n    return x * helper.GAIN\n")
    if kind.changing == "helper.py":
        return b"GAIN = 2\n", b"GAIN = 3\n"
    changing = folder / kind.changing
    return changing.read_bytes(), changing.with_name("2").read_bytes()


def content(path: Path, strangers=()):
    """What an output holds, apart from its provenance and what a kill leaves of its ledger. None if it doesn't open."""
    if path.suffix == ".csv":
        return {"rows": path.read_bytes()} if path.exists() else None
    if path.suffix != ".zarr" and not path.exists():
        return None
    if path.suffix == ".nc":
        return {name: own.values.tobytes() for name, own in xarray.load_dataset(path).variables.items()}
    if path.suffix == ".fits":
        return {"values": fits.getdata(path).tobytes()}
    if path.suffix == ".tif":
        with tifffile.TiffFile(path) as file:
            return {f"level {number}": level.asarray().tobytes() for number, level in enumerate(file.series[0].levels)}
    if not (path / "zarr.json").exists():
        return None
    files = {str(file.relative_to(path)): file for file in path.rglob("*") if file.is_file()}
    objects = {key: file.read_bytes() for key, file in files.items() if not key.startswith(".haloconv")}
    metadata = json.loads(objects["zarr.json"])
    del metadata["attributes"]["haloconv"]
    return {key: value for key, value in objects.items() if key not in strangers} | {"zarr.json": metadata}
