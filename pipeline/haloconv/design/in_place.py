"""Decides which results workers write straight into their file, and not as the chunks of a hidden store."""

from __future__ import annotations

import dataclasses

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
    """The results that a publication takes of an image, with sinks in its file if their offsets there are known.

    `begun` has the arrays of the store's claim. A job that has begun with chunks, as 0.2.0 did, goes on with them.
    """
    result, *others = results
    output = result.output
    if output is None or others or len(target.member.dataset.images) > 1 or not isinstance(target.format, FileFormat):
        return results
    chunked = output.levels[0].array
    layouts = target.format.raw_layouts(target.member.job.first_output, output)
    if not layouts or (chunked.key, len(chunked.shape)) in begun:
        return results
    assert isinstance(chunked.store, Folder)
    file = ValuesFile(chunked.store, tuple(map(_key, output.levels)), layouts[0].offset, layouts[-1].end)
    levels = tuple(_level_in_place(level, raw, file) for level, raw in zip(output.levels, layouts, strict=True))
    sink = dataclasses.replace(result.sink, array=levels[0].array)
    return [result._replace(sink=sink, output=output._replace(levels=levels))]
