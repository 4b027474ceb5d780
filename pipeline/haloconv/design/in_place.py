"""Decides which results workers write straight into their file, and not as the chunks of a hidden store."""

from __future__ import annotations

import dataclasses
import itertools

from haloconv.array_io.in_place.array import InPlaceArray
from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.array_io.in_place.values_file import ValuesFile
from haloconv.design.storing import StoredResult, Target
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.image import Level
from haloconv.publishing.ledger import Arrays
from haloconv.stores.folder import Folder


def _key(level: Level) -> str:
    """The key of a level's receipts. It differs from that of its chunks, so a claim shows which a job has."""
    return f"{level.array.key}-in-place"


def _level_in_place(level: Level, raw: RawLayout, file: ValuesFile) -> Level:
    chunked = level.array
    array = InPlaceArray(
        name=file.store.label(_key(level)),
        shape=chunked.shape,
        dtype=chunked.dtype,
        chunks=chunked.objects,
        fill=chunked.fill,
        store=file.store,
        key=_key(level),
        metadata=chunked.metadata,
        sharding=None,
        raw=raw,
        file=file,
    )
    return level._replace(array=array)


def in_place_if_possible(target: Target, results: list[StoredResult], begun: Arrays) -> list[StoredResult]:
    """All the results of one publication, with sinks in its file if their offsets there are known.

    `begun` has the arrays of the store's claim. A job that has begun with chunks, as 0.2.0 did, goes on with them.
    """
    images = [result.output for result in results if result.output]
    if len(images) < len(results) or not isinstance(target.format, FileFormat):
        return results
    levels = [level for output in images for level in output.levels]
    store = levels[0].array.store
    if not isinstance(store, Folder) or any((level.array.key, len(level.array.shape)) in begun for level in levels):
        return results
    if not (layouts := target.format.raw_layouts(target.member.job.first_output, images)):
        return results
    span = min(raw.offset for raw in layouts), max(raw.end for raw in layouts)
    file = ValuesFile(store, tuple(map(_key, levels)), *span)
    placed = (_level_in_place(level, raw, file) for level, raw in zip(levels, layouts, strict=True))
    return [
        with_levels(result, tuple(itertools.islice(placed, len(output.levels))))
        for result, output in zip(results, images)
    ]


def with_levels(result: StoredResult, levels: tuple[Level, ...]) -> StoredResult:
    """A result that is stored in these arrays."""
    assert result.output is not None
    sink = dataclasses.replace(result.sink, array=levels[0].array)
    return result._replace(sink=sink, output=result.output._replace(levels=levels))
