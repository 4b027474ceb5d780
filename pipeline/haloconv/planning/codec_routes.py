"""Decides whether a pass decodes and encodes on the CPU or on the GPU, and says why."""

from __future__ import annotations

import math

from haloconv.array_io.array import StoredArray
from haloconv.array_io.files.array import FileArray
from haloconv.array_io.files.stack import FileStack
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.cluster.resources import Resources
from haloconv.design.design import Design
from haloconv.design.graph import FromJob
from haloconv.design.rows import RowSink
from haloconv.gpu_io.staging import NVCOMP_CODECS
from haloconv.job.model import Job
from haloconv.planning.planned_pass import CodecRoute, PlannedPass
from haloconv.settings.output import Output
from haloconv_workers.codecs.chunks import MOST_AXES
from haloconv_workers.core.errors import JobError

_LEAST_VOLUME_BYTES = 256 << 20
"""On a smaller volume, the GPU's codecs take longer to start than they save."""
_LEAST_CHUNK_BYTES = 32 << 10
"""On smaller chunks, the GPU's codecs are no faster than the CPU's."""
_MOST_FRAME_BYTES = 16 << 20
"""The largest zstd frame that nvCOMP takes."""
_MOST_VALUE_BYTES = 8
"""The widest dtype that the GPU's chunk kernels take."""
_POOLED_CHUNK_BYTES = range(256 << 10, (32 << 20) + 1)
"""The sizes of chunk that the CPU decodes into pinned memory. Smaller ones cost too much time in Python."""


def _suits_kernels(array: StoredArray) -> bool:
    return len(array.shape) <= MOST_AXES and array.dtype.itemsize <= _MOST_VALUE_BYTES


def _decodes_by_chunk(array: StoredArray) -> bool:
    """True if the CPU should decode chunks straight into pinned memory, and the GPU assemble blocks from them."""
    common = array.common if isinstance(array, ZarrArray) else None
    has_quick_codec = common is not None and (common.is_blosc or common.name in ("zstd", "none"))
    has_reader = has_quick_codec or isinstance(array, FileArray | FileStack)
    return has_reader and _suits_kernels(array) and array.chunk_bytes in _POOLED_CHUNK_BYTES


def _obstacle(array: StoredArray) -> str | None:
    """The reason why the GPU can neither decode nor encode an array's chunks, if there is one."""
    common = array.common if isinstance(array, ZarrArray) else None
    if not common or common.name not in NVCOMP_CODECS or common.shuffle == "bit":
        return f"the GPU handles zstd, Blosc zstd and Blosc lz4 without bit shuffle, not {array.encoding()}"
    if not _suits_kernels(array):
        return f"the GPU handles up to {MOST_AXES} dimensions and {_MOST_VALUE_BYTES} bytes a value"
    if not common.is_blosc and array.chunk_bytes > _MOST_FRAME_BYTES:
        return f"its zstd chunks are over {_MOST_FRAME_BYTES >> 20} MiB"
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


def _encoding_obstacle(spec: Output | None, array: ZarrArray) -> str | None:
    """The reason why the GPU can't encode an output. nvCOMP has no levels, so a level that the job asks for is one."""
    asked = spec and spec.compressor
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
        raise JobError(f"gpu was asked for, but {absent}.", "Use auto instead.", job.where("run.codecs"))
    reason_for_all = "as asked" if asked == "cpu" else absent

    def route(array: StoredArray, voxels: float, obstacle: str | None, by_chunk: bool = False) -> CodecRoute:
        if reason := reason_for_all or obstacle:
            return CodecRoute(False, reason, by_chunk)
        volume_bytes = voxels * array.dtype.itemsize
        if asked == "auto" and (volume_bytes < _LEAST_VOLUME_BYTES or array.chunk_bytes < _LEAST_CHUNK_BYTES):
            return CodecRoute(False, "the volume or its chunks are too small to gain", by_chunk)
        return CodecRoute(True, "as asked" if asked == "gpu" else "it is faster", True)

    origins = design.graph.origins[index]
    source, target = array_pass.source.array, array_pass.sink.array
    written = math.prod(array_pass.shape)
    read = array_pass.handled_voxels if isinstance(origins[0], FromJob) else written
    by_chunk = resources.device.kind == "cuda" and _decodes_by_chunk(source)
    decoding = route(source, read, _decoding_obstacle(job, source), by_chunk)
    obstacle = _encoding_obstacle(design.spec_of(index), target)
    if isinstance(array_pass.sink, RowSink):
        obstacle = "the rows of a table are not compressed"
    return PlannedPass(index, array_pass, origins, decoding, route(target, written, obstacle))
