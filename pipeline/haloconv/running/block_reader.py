"""Reads the inputs of a worker's blocks onto its device."""

from __future__ import annotations

import functools

from haloconv.array_io.array import IoResources, Reader, refuse_missing
from haloconv.array_io.files.array import FileArray
from haloconv.array_io.files.stack import FileStack
from haloconv.array_io.readers import open_reader
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.base import limits
from haloconv.base.stopwatch import Stopwatch
from haloconv.design.graph import Origin
from haloconv.gpu_io.file_reader import FileReader
from haloconv.gpu_io.gpu_reader import GpuReader
from haloconv.gpu_io.nvcomp_reader import NvcompReader
from haloconv.gpu_io.protocols import DeviceReader
from haloconv.gpu_io.staging import Buffer, Staging
from haloconv.inputs.selection.extra import ExtraInput
from haloconv.planning.joint import JointExtra
from haloconv.planning.planned_pass import PlannedPass
from haloconv.running.assignment import Assignment
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime

_OPEN_READERS_PER_THREAD = 2
"""A plate has thousands of passes, so only the latest readers stay open."""


class BlockReader:
    """One worker's open inputs. Its methods are safe on several threads."""

    def __init__(self, assignment: Assignment, runtime: Runtime, io: IoResources, staging: Staging | None) -> None:
        self._runtime = runtime
        self._io = io
        self._staging = staging
        self._extra_io = IoResources(assignment.cores, assignment.extra_cache_bytes, assignment.batch_bytes)
        self._extra_readers: Cache[Reader] = Cache(limits.EXTRA_INPUTS)
        self._readers: Cache[Reader] = Cache(_OPEN_READERS_PER_THREAD * assignment.threads)
        self._device_readers: Cache[DeviceReader] = Cache(_OPEN_READERS_PER_THREAD * assignment.threads)

    def _device_reader(self, planned: PlannedPass) -> DeviceReader:
        array = planned.array_pass.source.array
        staging = self._staging
        assert staging is not None
        if isinstance(array, FileArray | FileStack):
            return self._device_readers.get(planned.index, functools.partial(FileReader, array, staging))
        assert isinstance(array, ZarrArray)
        kind = NvcompReader if planned.decoding.on_gpu else GpuReader
        return self._device_readers.get(planned.index, lambda: kind(array, staging))

    def read_on_host(self, planned: PlannedPass, region: Region, out: Array) -> None:
        """Fill a host array with a region of a pass's source."""
        source = planned.array_pass.source
        source.read(self._readers.get(planned.index, lambda: open_reader(source.array, self._io)), region, out)

    def load_source(
        self, planned: PlannedPass, needed: Region, given: Array | None, buffer: Buffer, watch: Stopwatch
    ) -> Array:
        """The source's values on the device: `given`, which map_overlap has read, or else the region `needed`."""
        runtime = self._runtime
        source = planned.array_pass.source
        if planned.array_pass.strict:
            refuse_missing(source.array, [stored for _, stored in source.parts(needed)])
        if planned.decoding.by_chunk:
            x = runtime.empty(needed.shape, source.array.dtype)
            source.read(lambda region, out: self._device_reader(planned).read(region, out, watch), needed, x)
            return x
        if given is None:
            self.read_on_host(planned, needed, given := buffer.array(needed.shape, source.array.dtype))
        return self._upload(given, watch)

    def _upload(self, values: Array, watch: Stopwatch) -> Array:
        watch.lap("read")
        x = self._runtime.upload(values)
        self._runtime.wait()
        watch.lap("upload")
        return x

    def _read_extra(self, extra: ExtraInput, origin: Origin, region: Region) -> Array:
        array = extra.view.array
        if extra.strict:
            refuse_missing(array, extra.stored_parts(region))
        reader = self._extra_readers.get(origin, functools.partial(open_reader, array, self._extra_io))
        return extra.read(reader, region)

    def read_input(self, planned: PlannedPass, position: int, region: Region) -> Array:
        """A region of one of a pass's extra inputs, on the host. The source has position 0."""
        return self._read_extra(planned.array_pass.extras[position - 1], planned.origins[position], region)

    def load_extra(self, extra: JointExtra, region: Region, watch: Stopwatch) -> Array:
        """A region of an extra input on the device. Each block reads its own, even under map_overlap."""
        return self._upload(self._read_extra(extra.input, extra.origin, region), watch)
