"""Opens Zarr arrays with tensorstore, and keeps what it has under way within bounds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import tensorstore as ts

from haloconv.array_io.array import LEAST_UNIT_BYTES, IoResources
from haloconv.array_io.zarr.array import ZarrArray
from haloconv_workers.core.region import Region, Shape, ceil_div


def key_values(array: ZarrArray, io: IoResources) -> ts.KvStore:
    """The folder that holds a local array. Its writes are atomic, and durable if `io` says so."""
    spec = {"driver": "file", "path": f"{array.store.local_path()}/".replace("//", "/")}
    return ts.KvStore.open(spec, context=io.tensorstore[0]).result()


def open_array(array: ZarrArray, io: IoResources, kvstore: ts.KvStore, cached: bool = False) -> Any:
    """The array's metadata need not be stored. Raises JobError for what tensorstore doesn't support."""
    metadata = array.metadata
    if array.dtype.kind == "f" and type(metadata["fill_value"]) is int:
        # JavaScript writes 1e20 as an integer, and tensorstore takes none of over 64 bits.
        metadata = {**metadata, "fill_value": float(metadata["fill_value"])}
    spec = {
        "driver": "zarr3" if array.zarr_format == 3 else "zarr",
        "metadata": metadata,
        "recheck_cached_data": False,
    }
    return ts.open(
        spec,
        kvstore=kvstore / f"{array.key}/" if array.key else kvstore,
        open=True,
        assume_metadata=True,
        context=io.tensorstore[cached],
    ).result()


def batches(region: Region, unit: Shape, itemsize: int, limit: int) -> Iterator[Region]:
    """Cut a region along the grid of `unit`, so that each part touches at most `limit` bytes of units, or one."""
    room = max(1, limit // max(math.prod(unit) * itemsize, LEAST_UNIT_BYTES))
    counts: list[int] = []
    for (a, b), n in zip(reversed(region.spans), reversed(unit)):
        touched = ceil_div(b, n) - a // n
        counts.insert(0, ceil_div(touched, ceil_div(touched, room)))
        room = max(1, room // touched)
    corner = [a // n * n for a, n in zip(region.start, unit)]
    for part in region.moved([-c for c in corner]).split([n * k for n, k in zip(unit, counts)]):
        yield part.moved(corner)
