"""Decides whether a pass decodes and encodes on the CPU or on the GPU, and says why."""

from __future__ import annotations

import math

from haloconv.array_io.array import StoredArray
from haloconv.array_io.files.array import FileArray
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.cluster.resources import Resources
from haloconv.design.design import Design
from haloconv.gpu_io.staging import NVCOMP_CODECS
from haloconv.job.model import Job
from haloconv.planning.planned_pass import CodecRoute, PlannedPass
from haloconv_workers.codecs.chunks import MOST_AXES
from haloconv_workers.core.errors import JobError

_WORTHWHILE_BYTES = 256 << 20
_LEAST_CHUNK = 32 << 10
_MOST_FRAME = 16 << 20
_POOLED_CHUNKS = range(256 << 10, (32 << 20) + 1)
"""Chunk sizes in bytes. Smaller ones would each cost too much Python, and larger ones too much memory."""


def _suits_kernels(array: StoredArray) -> bool:
    return len(array.shape) <= MOST_AXES and array.dtype.itemsize <= 8


def _decodes_by_chunk(array: StoredArray) -> bool:
    """Whether to decode straight into pinned memory on the CPU, and leave the rest to the GPU."""
    common = array.common if isinstance(array, ZarrArray) else None
    quick = common is not None and (common.is_blosc or common.name in ("zstd", "none"))
    return (quick or isinstance(array, FileArray)) and _suits_kernels(array) and array.chunk_bytes in _POOLED_CHUNKS


def _obstacle(array: StoredArray) -> str | None:
    common = array.common if isinstance(array, ZarrArray) else None
    if not common or common.name not in NVCOMP_CODECS or common.shuffle == "bit":
        return f"the GPU handles zstd, Blosc zstd and Blosc lz4 without bit shuffle, not {array.encoding()}"
    if not _suits_kernels(array):
        return f"the GPU handles up to {MOST_AXES} dimensions and 8 bytes a value"
    if not common.is_blosc and array.chunk_bytes > _MOST_FRAME:
        return "its zstd chunks are over 16 MiB"
    return None


def _decoding_obstacle(job: Job, array: StoredArray) -> str | None:
    if obstacle := _obstacle(array):
        return obstacle
    assert isinstance(array, ZarrArray) and array.common
    if any(settings.get("checksum") for _, settings in array.codec_list()):
        return "only the CPU checks zstd's own checksum"
    if job.run.codecs == "auto" and not array.common.checksum:
        return "its chunks have no crc32c, so the GPU would notice less damage (run.codecs: gpu accepts that)"
    return None


def _encoding_obstacle(job: Job, array: ZarrArray) -> str | None:
    """nvCOMP has no levels. One that is only inherited from the input doesn't hold the output to the CPU."""
    asked = job.output.compressor
    if asked and asked.level != 1 and not _obstacle(array):
        return f"the GPU compresses as level 1 does, and output.compressor asks for level {asked.level}"
    return _obstacle(array)


def with_codec_routes(design: Design, index: int, resources: Resources) -> PlannedPass:
    """Choose where a pass decodes its input and encodes its result, before memory is considered."""
    job = design.job
    array_pass = design.passes[index]
    asked = job.run.codecs
    absent = "the workers have no GPU" if resources.device.kind == "cpu" else resources.nvcomp_missing
    if asked == "gpu" and absent:
        raise JobError(f"{job.where('run.codecs')}: gpu was asked for, but {absent}. Otherwise use auto.")
    general = "as asked" if asked == "cpu" else absent

    def route(array: StoredArray, obstacle: str | None, by_chunk: bool = False) -> CodecRoute:
        small = (
            math.prod(array_pass.shape) * array.dtype.itemsize < _WORTHWHILE_BYTES or array.chunk_bytes < _LEAST_CHUNK
        )
        why = (
            general
            or obstacle
            or ("the volume or its chunks are too small to gain" if small and asked == "auto" else None)
        )
        if why:
            return CodecRoute(False, why, by_chunk)
        return CodecRoute(True, "as asked" if asked == "gpu" else "it is faster", True)

    source = array_pass.source.array
    return PlannedPass(
        index,
        array_pass,
        decoding=route(
            source, _decoding_obstacle(job, source), resources.device.kind == "cuda" and _decodes_by_chunk(source)
        ),
        encoding=route(array_pass.sink.array, _encoding_obstacle(job, array_pass.sink.array)),
    )
