"""A job's stored inputs, as the sources of an evaluation."""

from __future__ import annotations

from collections.abc import Sequence

from haloconv.array_io.array import IoResources, refuse_missing
from haloconv.array_io.readers import open_reader
from haloconv.cluster.resources import machine_cores
from haloconv.evaluating.evaluation import Source
from haloconv.inputs.model.image import View
from haloconv.inputs.selection.extra import ExtraInput
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

_DECODED_BYTES = 256 << 20
"""The decoded chunks that are kept, since neighbouring slices need the same ones."""


class _Stored(Source):
    """One of the job's inputs."""

    def __init__(self, stored: ExtraInput, io: IoResources) -> None:
        self._stored = stored
        self._reader = open_reader(stored.view.array, io)
        self.dtype = stored.view.array.dtype

    def read(self, region: Region) -> Array:
        if self._stored.strict:
            refuse_missing(self._stored.view.array, self._stored.stored_parts(region))
        return self._stored.read(self._reader, region)


def stored_sources(view: View, strict: bool, extras: Sequence[ExtraInput]) -> list[Source]:
    """Open an image, and then each extra input. With `strict`, a missing chunk of the image is an error."""
    io = IoResources(machine_cores(), _DECODED_BYTES)
    main = ExtraInput(view, tuple(range(len(view.shape))), strict)
    return [_Stored(stored, io) for stored in (main, *extras)]
