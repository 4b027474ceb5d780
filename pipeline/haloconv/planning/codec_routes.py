"""Decides whether a pass decodes and encodes on the CPU or on the GPU, and says why."""

from __future__ import annotations

import dataclasses
import math

from haloconv.job.model import Job
from haloconv.planning.passes import CodecRoute, Pass
from haloconv.planning.resources import Resources
from haloconv.storage.array import StoredArray
from haloconv.storage.zarr_array import ZarrArray
from haloconv_workers.codecs.chunks import MOST_AXES
from haloconv_workers.errors import JobError

_WORTHWHILE_BYTES = 256 << 20
_LEAST_CHUNK, _MOST_FRAME = 32 << 10, 16 << 20


def _chunk_bytes(array: StoredArray) -> int:
    return math.prod(array.chunks) * array.dtype.itemsize


def _obstacle(array: StoredArray) -> str | None:
    common = array.common if isinstance(array, ZarrArray) else None
    if not common or common.name not in ("zstd", "blosc-zstd") or common.shuffle == "bit":
        return f"the GPU handles zstd and Blosc zstd without bit shuffle, not {array.encoding()}"
    if len(array.shape) > MOST_AXES or array.dtype.itemsize > 8:
        return f"the GPU handles up to {MOST_AXES} dimensions and 8 bytes a value"
    if not common.is_blosc and _chunk_bytes(array) > _MOST_FRAME:
        return "its zstd chunks are over 16 MiB"
    return None


def _decoding_obstacle(job: Job, array: StoredArray) -> str | None:
    if job.run.halos == "overlap":
        return "map_overlap exchanges decoded values"
    if obstacle := _obstacle(array):
        return obstacle
    assert isinstance(array, ZarrArray) and array.common
    if any(settings.get("checksum") for _, settings in array.codec_list()):
        return "only the CPU checks zstd's own checksum"
    if job.run.codecs == "auto" and not array.common.checksum:
        return "its chunks have no crc32c, so the GPU would notice less damage (run.codecs: gpu accepts that)"
    return None


def _encoding_obstacle(array: ZarrArray) -> str | None:
    assert array.common
    return _obstacle(array) or (
        f"the GPU compresses as level 1 does, not level {array.common.level}" if array.common.level != 1 else None
    )


def routed(job: Job, one: Pass, resources: Resources) -> Pass:
    asked = job.run.codecs
    absent = "the workers have no GPU" if resources.device.kind == "cpu" else resources.nvcomp_missing
    if asked == "gpu" and absent:
        raise JobError(f"{job.place('run.codecs')}: gpu was asked for, but {absent}. Otherwise use auto.")
    general = "as asked" if asked == "cpu" else absent

    def route(array: StoredArray, obstacle: str | None) -> CodecRoute:
        small = math.prod(one.shape) * array.dtype.itemsize < _WORTHWHILE_BYTES or _chunk_bytes(array) < _LEAST_CHUNK
        why = (
            general
            or obstacle
            or ("the volume or its chunks are too small to gain" if small and asked == "auto" else None)
        )
        return CodecRoute(False, why) if why else CodecRoute(True, "as asked" if asked == "gpu" else "it is faster")

    source = one.source.array
    return dataclasses.replace(
        one,
        decoding=route(source, _decoding_obstacle(job, source)),
        encoding=route(one.target, _encoding_obstacle(one.target)),
    )
