"""Measures how long a plan takes for many files: daily netCDF-4 files with `join`, and GeoTIFF tiles.

Each figure is CPU seconds of `haloconv.plan`, whose libraries are already imported. Writes planning.json.
"""

import tempfile
import time
from pathlib import Path

import measure
import netCDF4
import numpy as np
import rasterio

import haloconv as hc

GRID = {"lat": ("degrees_north", 90), "lon": ("degrees_east", 180)}
TILE = 64
TILES_IN_A_ROW = 100


def save_day(path, number):
    """Three packed variables, and twenty attributes of the file, as in a satellite's daily product."""
    with netCDF4.Dataset(path, "w") as file:
        file.setncatts({f"note_{index}": f"text {index}" for index in range(20)} | {"day": str(number)})
        for name, (units, length) in ({"time": ("days since 2000-01-01", None)} | GRID).items():
            file.createDimension(name, length)
            coordinate = file.createVariable(name, "f8", (name,))
            coordinate.setncatts({"units": units, "long_name": name})
            coordinate[:] = np.arange(length) / 2 if length else [number]
        for name in ("adt", "sla", "err"):
            variable = file.createVariable(name, "i2", ("time", *GRID), zlib=True, fill_value=-999)
            variable.setncatts({"units": "m", "long_name": name, "scale_factor": 0.01, "comment": "none"})
            variable[0] = 1


def save_tile(path, number):
    row, column = divmod(number, TILES_IN_A_ROW)
    transform = rasterio.Affine(30, 0, 4e5 + 30 * TILE * column, 0, -30, 5e6 - 30 * TILE * row)
    profile = {"crs": "EPSG:32633", "transform": transform, "nodata": -1, "compress": "deflate"}
    with rasterio.open(path, "w", "GTiff", TILE, TILE, 1, dtype="int16", **profile) as file:
        file.write(np.ones((1, TILE, TILE), np.int16))


KINDS = {"nc": (save_day, {"variable": "adt", "join": "time"}), "tif": (save_tile, {})}


def planning_seconds(pattern, keys):
    job = {"input": {"path": str(pattern), **keys}, "steps": [{"gaussian": {"sigma": 2}}]}
    start = time.process_time()
    hc.plan(job | {"output": str(pattern.parent / "out.zarr")})
    return round(time.process_time() - start, 2)


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    arguments = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for suffix, (save, keys) in KINDS.items():
            for number in range(arguments.files):
                save(Path(folder, f"{number:06}.{suffix}"), number)
            planning_seconds(Path(folder, f"00000?.{suffix}"), keys)
            results[suffix] = planning_seconds(Path(folder, f"*.{suffix}"), keys)
            print(f"{arguments.files:,} .{suffix} files: {results[suffix]} s", flush=True)
    measure.save(arguments.out, "planning", {"files": arguments.files, "cpu_seconds": results})


if __name__ == "__main__":
    main()
