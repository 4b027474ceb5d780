"""Neuroglancer's precomputed volumes."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from haloconv.array_io.array import StoredArray
from haloconv.array_io.files.chunk_files import PrecomputedArray, open_decoder
from haloconv.array_io.files.sharded_precomputed import ShardedPrecomputed
from haloconv.axes.axis import Axis
from haloconv.axes.units import Quantity
from haloconv.inputs.conventions.origins import VOXELS, level_shift, origin_entry
from haloconv.inputs.conventions.scales import choose_level, voxel_size
from haloconv.inputs.formats.protocol import StoreFormat
from haloconv.inputs.model.description import Description
from haloconv.inputs.model.image import Dataset, Image
from haloconv.settings.input import Input
from haloconv.stores.folder import Folder
from haloconv.stores.remote import Remote
from haloconv.stores.store import Store
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Shape

_SCALE_KEYS = ("size", "encoding", "resolution", "sharding", "compressed_segmentation_block_size")
_LOOKED_AT = 16


def _decoder_spec(store: Store, info: dict[str, Any], scale: dict[str, Any]) -> dict[str, Any]:
    """Raises JobError for what tensorstore can't read."""
    own = {key: scale[key] for key in _SCALE_KEYS if scale.get(key) is not None}
    own["key"] = store.inside(scale["key"], "info")
    own["encoding"] = scale["encoding"]
    own["chunk_size"] = scale["chunk_sizes"][0]
    own["voxel_offset"] = scale.get("voxel_offset", [0, 0, 0])
    whole = {"type": "image", "data_type": info["data_type"].lower(), "num_channels": info["num_channels"]}
    spec = {"driver": "neuroglancer_precomputed", "multiscale_metadata": whole, "scale_metadata": own}
    open_decoder(spec, {})
    return spec


def _array(store: Store, spec: Input, decoder: dict[str, Any], channels: Shape) -> StoredArray:
    scale = decoder["scale_metadata"]
    shape = channels + tuple(reversed(scale["size"]))
    chunks = channels + tuple(reversed(scale["chunk_size"]))
    dtype = np.dtype(decoder["multiscale_metadata"]["data_type"])
    if "sharding" not in scale:
        first = itertools.islice(store.walk(scale["key"]) if not isinstance(store, Remote) else (), _LOOKED_AT)
        suffix = ".gz" if any(entry.key.endswith(".gz") for entry in first) else ""
        return PrecomputedArray(store.name, shape, dtype, chunks, 0, store, decoder, suffix)
    if isinstance(store, Folder):
        return ShardedPrecomputed(store.name, shape, dtype, chunks, 0, store, decoder, f"{Path(store.name).as_uri()}/")
    if isinstance(store, Remote) and store.is_web and not spec.storage_options and spec.path == store.name:
        return ShardedPrecomputed(store.name, shape, dtype, chunks, 0, store, decoder, f"{store.name}/")
    raise JobError(
        f"{store.name} is sharded, and such a volume is read only from a folder or a public web server.",
        "Give its https:// address, or copy it to a disk.",
    )


def _origin(scale: dict[str, Any], full: dict[str, Any]) -> list[Quantity]:
    """The first voxel's centre, with z first. The voxels of all scales have their corners on one grid."""
    origin = []
    for offset, size, finest in zip(scale.get("voxel_offset", [0, 0, 0]), scale["resolution"], full["resolution"]):
        factor = size / finest if size and finest else 1
        origin.append(Quantity(offset + level_shift(factor) / factor, VOXELS))
    return origin[::-1]


def _open_dataset(store: Store, spec: Input) -> Dataset:
    info = store.read_json("info")
    if info.get("type") == "segmentation":
        raise JobError(f"{store.name} is a segmentation, which filtering would ruin.", "Choose the image itself.")
    try:
        channels = (info["num_channels"],) if info["num_channels"] > 1 else ()
        shapes = [channels + tuple(reversed(scale["size"])) for scale in info["scales"]]
    except (LookupError, TypeError) as error:
        raise JobError(f"{store.label('info')} doesn't describe a volume ({error!r}).", "Correct it.") from None
    scale = info["scales"][choose_level(store.name, shapes, spec)]
    try:
        decoder = _decoder_spec(store, info, scale)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = str(error).partition(" [")[0]
        raise JobError(
            f"{store.name} can't be read ({cause}).", "Save it with the encoding raw, jpeg or png."
        ) from None
    sizes = [voxel_size(size, "nm") for size in reversed(scale["resolution"])]
    axes = (Axis.named("c"),) * len(channels) + tuple(Axis(name, spacing=size) for name, size in zip("zyx", sizes))
    description = Description(extras=origin_entry([*[None] * len(channels), *_origin(scale, info["scales"][0])]))
    image = Image(_array(store, spec, decoder, channels), axes, levels=tuple(shapes), description=description)
    return Dataset("Neuroglancer precomputed", (image,), store.name, chosen_by=("level",))


def _recognises(store: Store) -> bool:
    return (store.read("info", 0, 64) or b"").lstrip().startswith(b"{")


PRECOMPUTED = StoreFormat("Neuroglancer precomputed", _recognises, _open_dataset)
