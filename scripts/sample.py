"""Makes sample volumes, and draws a job's before and after."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorstore as ts


def values(start, shape):
    """Smooth structure with shot noise, as uint16. It compresses about 1.9 times."""
    grids = np.ogrid[tuple(slice(a, a + n) for a, n in zip(start, shape))]
    waves = [np.sin(grid / (9.0 + 4 * axis) + axis).astype(np.float32) for axis, grid in enumerate(grids)]
    mean = 500 + 130 * sum(waves) * (3 / len(waves))
    noise = np.random.default_rng(start).standard_normal(shape, np.float32)
    return np.maximum(mean + np.sqrt(mean) * noise, 0).astype(np.uint16)


def cells(start, shape):
    """Dim, hollow cells under heavy noise."""
    z, y, x = np.ogrid[tuple(slice(a, a + n) for a, n in zip(start, shape))]
    mean = np.full(shape, 6, np.float32)
    for cz, cy, cx, radius in np.random.default_rng(1).uniform((20, 20, 20, 14), (44, 492, 492, 34), (40, 4)):
        distance = np.sqrt(((z - cz) ** 2 + (y - cy) ** 2 + (x - cx) ** 2).astype(np.float32))
        mean += 4 * np.exp(-(((distance - radius) / 2.5) ** 2))
    return np.random.default_rng(start).poisson(mean).astype(np.uint16)


def codecs(compressor, checksum, blocksize):
    blosc = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "typesize": 2, "blocksize": blocksize}
    settings = blosc if compressor == "blosc" else {"level": 1, "checksum": False}
    little = {"name": "bytes", "configuration": {"endian": "little"}}
    return [little, {"name": compressor, "configuration": settings}, *[{"name": "crc32c"}] * checksum]


def create(path, shape, chunks, shards=None, compressor="blosc", checksum=False, blocksize=0):
    """An empty uint16 array in Zarr format 3, replacing any at `path`."""
    chain = codecs(compressor, checksum, blocksize)
    if shards:
        chain = [{"name": "sharding_indexed", "configuration": {"chunk_shape": list(chunks), "codecs": chain}}]
    metadata = {
        "shape": list(shape),
        "data_type": "uint16",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(shards or chunks)}},
        "codecs": chain,
        "dimension_names": list("zyx"[-len(shape) :]),
    }
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
    return ts.open(spec, create=True, delete_existing=True, context=ts.Context({"file_io_sync": False})).result()


def make_volume(path, shape, chunks, shards=None, content=values, **options):
    array, unit = create(path, shape, chunks, shards, **options), shards or chunks

    def write(index):
        start = [i * n for i, n in zip(index, unit)]
        box = tuple(slice(a, min(a + n, total)) for a, n, total in zip(start, unit, shape))
        array[box] = content(start, [part.stop - part.start for part in box])

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, np.ndindex(*(-(-total // n) for total, n in zip(shape, unit)))))


def draw(before, after, path):
    import zarr

    from haloconv.inspecting.picture import Panel, side_by_side

    planes = [zarr.open_array(store, mode="r") for store in (before, after)]
    panels = [Panel(title, array[array.shape[0] // 2]) for title, array in zip(("before", "after"), planes)]
    with open(path, "wb") as file:
        file.write(side_by_side(panels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["volume", "picture"])
    parser.add_argument("paths", nargs="+", help="volume: where to make it; picture: before, after and the PNG")
    arguments = parser.parse_args()
    if arguments.what == "volume":
        make_volume(arguments.paths[0], (64, 512, 512), (32, 128, 128), content=cells)
    else:
        draw(*arguments.paths)
