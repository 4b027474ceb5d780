"""Stores this version's outputs in tests/jobs/released, for the tests of every later version to continue.

Run it once, for a release. Each job is run whole, and again as the first of two parts.
"""

import contextlib
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import rasterio
import tifffile
import xarray as xr
import yaml
import zarr
from astropy.io import fits
from distributed import Client
from scipy import ndimage

import haloconv as hc

RELEASED = Path(__file__).resolve().parent.parent / "tests/jobs/released"
WEIGHTS = [[1, 2, 4], [3, 1, 7], [2, 0, 1]]
PSF = [[1, 2, 1], [2, 9, 3], [1, 2, 1]]
BLUR = [{"gaussian": {"sigma": 1}}]
COMPRESSED = {"compressor": "gzip"}
VARYING = {"positions": {"x": [0, 40]}, "sets": [WEIGHTS, PSF]}

JOBS = {
    "graph": {
        "extra_inputs": {"flat": "flat.npy"},
        "steps": [{"compute": "max(x - 10, 0) / flat", "name": "even"}, *BLUR, {"compute": "even - x"}],
    },
    "features": {
        "steps": [
            {
                "bank": {
                    "curves": {"hessian": {"sigma": 1, "derivatives": "normalized"}},
                    "texture": {"structure_tensor": {"sigma": 1, "outer": 1}},
                    "vessels": {"frangi": {"sigmas": [1], "gamma": 9}},
                    "match": {"match_template": {"template": WEIGHTS}},
                }
            }
        ]
    },
    "function": {"steps": [{"function": {"call": "scipy.ndimage:median_filter", "arguments": {"size": 3}, "halo": 1}}]},
    "disk": {"steps": [{"convolve": {"weights": {"disk": 2}, "mode": {"x": "wrap"}}}]},
    "varying": {"steps": [{"convolve": {"weights": VARYING}}]},
    "deconvolve": {"steps": [{"deconvolve": {"psf": PSF, "iterations": 3, "offset": 5}}]},
    "pyramid": {"input": "in.ome.tif", "steps": BLUR, "output": {"suffix": ".ome.zarr", "pyramid": 2}},
    "ome-tiff": {"input": "wide.ome.tif", "steps": BLUR, "output": {"suffix": ".ome.tif"}},
    "beam": {"input": "in.fits", "steps": [{"beam": {"major": "5arcsec"}}], "output": {"suffix": ".fits"}},
    "netcdf": {"input": "in.nc", "steps": BLUR, "output": {"suffix": ".nc"}},
    "levels": {"input": "levels.zarr/heat", "steps": [{"gaussian": {"sigma": [0.5, 1, 1]}}]},
    "matrix": {"input": "matrix.fits", "steps": [{"gaussian": {"sigma": "2arcsec"}}]},
    "world-file": {"input": "map.tif", "steps": BLUR},
    "ranks": {"steps": [{"median": {"size": 3}}, {"tophat": {"footprint": {"disk": 2}}}, {"std": {"size": 3}}]},
    "masked": {"extra_inputs": {"mask": "mask.npy"}, "steps": BLUR, "output": {"where": "mask"}},
    "chosen-count": {"input": "spots.zarr", "steps": [{"deconvolve": {"psf": PSF, "iterations": "auto"}}]},
    "table": {
        "input": "long.zarr",
        "steps": [
            {"reduce": {"statistic": "median"}, "name": "median"},
            {"compute": "input / median"},
            {"peaks": {"above": 5, "size": 1}},
        ],
        "output": {"suffix": ".csv"},
    },
    "two-outputs": {
        "input": {"path": "stack.zarr", "voxel_size": "1um", "skew": {"angle": "30deg", "along": "x"}},
        "steps": [
            {"deskew": {}, "name": "volume"},
            {"bin": {"factor": 2}},
            {"resample": {"like": "volume"}},
            {"reduce": {"statistic": "max", "axes": ["z"]}},
        ],
        "output": [{"of": "volume"}, {"suffix": "-max.zarr"}],
    },
    "tiles": {"input": "wide.ome.tif", "steps": BLUR, "output": {"suffix": ".ome.tif", **COMPRESSED, "pyramid": 2}},
    "geotiff": {"input": "tiles/*.tif", "steps": BLUR, "output": {"suffix": ".tif", **COMPRESSED, "pyramid": 2}},
    "joined": {
        "input": {"path": "days/*.nc", "join": "time"},
        "steps": [{"gaussian": {"sigma": "1km"}}],
        "output": {"suffix": ".nc", **COMPRESSED},
    },
}


def make_inputs():
    rng = np.random.default_rng(0)
    x = rng.poisson(50, (32, 48)).astype(np.uint16)
    zarr.create_array("in.zarr", data=x, chunks=(16, 16), dimension_names=["y", "x"])
    np.save("flat.npy", rng.uniform(1, 2, x.shape).astype(np.float32))
    sizes = {"axes": "YX", "PhysicalSizeX": 0.2, "PhysicalSizeY": 0.2}
    tifffile.imwrite("in.ome.tif", x, metadata=sizes)
    # A single file's blocks are large. These have several, and repeated values keep the archive small.
    wide = np.tile(x[0], (40, 700)).astype(np.float32)
    tifffile.imwrite("wide.ome.tif", wide, metadata=sizes)
    second = 1 / 3600
    sky = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CDELT1": -second, "CDELT2": second, "BUNIT": "Jy/beam"}
    fits.writeto("in.fits", wide, fits.Header(sky | {"BMAJ": 3 * second, "BMIN": 3 * second, "BPA": 0}))
    xr.Dataset({"height": (("y", "x"), wide)}, {"y": np.arange(40.0)}).to_netcdf("in.nc")
    make_inputs_with_conventions(x)
    make_inputs_of_many_files(wide)
    np.save("mask.npy", np.arange(x.size).reshape(x.shape) % 48 < 24)
    zarr.create_array("stack.zarr", data=x.reshape(2, 48, 16), dimension_names=["z", "y", "x"])
    # A reduction has several blocks only from millions of voxels on.
    long = np.tile(x[0], (64, 2800))
    long[::20, ::30_000] = 500
    zarr.create_array("long.zarr", data=long, chunks=(64, 16_384))
    spots = ndimage.convolve(100.0 * (rng.random((64, 96)) > 0.97), np.array(PSF))
    zarr.create_array("spots.zarr", data=rng.poisson(20 + spots).astype(np.uint16))


def make_inputs_of_many_files(wide):
    """GeoTIFF tiles for a mosaic, and a netCDF file for each of two days."""
    Path("tiles").mkdir()
    Path("days").mkdir()
    for index, half in enumerate(np.hsplit(wide, 2)):
        height, width = half.shape
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 5e5 + index * width, 0, -1, 4e6)}
        with rasterio.open(f"tiles/{index}.tif", "w", "GTiff", width, height, 1, dtype=half.dtype, **place) as tile:
            tile.write(half, 1)
        coordinates = {
            "time": ("time", [index], {"units": "days since 2020-01-01"}),
            "lat": ("lat", 40 + np.arange(height) / 100, {"units": "degrees_north"}),
            "lon": ("lon", np.arange(width) / 100, {"units": "degrees_east"}),
        }
        day = xr.Dataset({"height": (tuple(coordinates), half[None] + index)}, coordinates)
        day.to_netcdf(f"days/{index}.nc")


def make_inputs_with_conventions(x):
    """Inputs whose axes take some interpreting, which a later release may do differently."""
    coordinates = {
        "depth": ("depth", [0.0, 10.0], {"units": "m"}),
        "lat": ("lat", np.linspace(10, 13.1, 32, dtype=np.float32), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(48.0)),
    }
    levels = xr.Dataset({"heat": (tuple(coordinates), np.stack([x, x[::-1]]).astype(np.float32))}, coordinates)
    levels.to_zarr("levels.zarr", consolidated=False)
    sky = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": 1.0, "CDELT2": 1.0}
    fits.writeto("matrix.fits", x.astype(np.float32), fits.Header(sky | {"PC1_1": -1 / 3600, "PC2_2": 1 / 3600}))
    tifffile.imwrite("map.tif", x)
    Path("map.tfw").write_text("30\n0\n0\n-30\n5000\n9000\n")


def with_path(keys, stem):
    """An output's keys, with a path in place of its suffix."""
    output = dict(keys)
    output["path"] = stem + output.pop("suffix", ".zarr")
    return output | {"chunks": 16} if output["path"].endswith(".zarr") else output


def run_jobs(client):
    for name, keys in JOBS.items():
        for state, part in (("finished", None), ("unfinished", "1/2")):
            stem, given = f"{name}-{state}", keys.get("output", {})
            output = [with_path(own, stem) for own in given] if isinstance(given, list) else with_path(given, stem)
            job = {"input": "in.zarr", **keys, "output": output, "run": {"device": "cpu", "fsync": False, "block": 16}}
            Path(f"{stem}.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
            hc.run(f"{stem}.yaml", client, part=part)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    with (
        tempfile.TemporaryDirectory(prefix="haloconv-") as folder,
        contextlib.chdir(folder),
        mock.patch("socket.gethostname", return_value="localhost"),
        Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client,
    ):
        make_inputs()
        run_jobs(client)
        with tarfile.open(RELEASED / f"{hc.__version__}.tar.gz", "x:gz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=without_owner)


if __name__ == "__main__":
    main()
