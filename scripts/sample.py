"""Makes the sample volumes of the benchmarks."""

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


def make_volume(path, shape, chunks, shards=None, **options):
    array, unit = create(path, shape, chunks, shards, **options), shards or chunks

    def write(index):
        start = [i * n for i, n in zip(index, unit)]
        box = tuple(slice(a, min(a + n, total)) for a, n, total in zip(start, unit, shape))
        array[box] = values(start, [part.stop - part.start for part in box])

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, np.ndindex(*(-(-total // n) for total, n in zip(shape, unit)))))
