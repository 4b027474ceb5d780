"""Chooses the dtype and the holes of an image that is put together from several files."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haloconv.array_io.mosaic import Mosaic, Piece, PieceIndex
from haloconv.inputs.conventions import cf
from haloconv.inputs.conventions.packing import PACKING
from haloconv.inputs.model.image import Image
from haloconv_workers.core.region import Shape
from haloconv_workers.steps.unpack import Unpack


def in_common(first: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that two files share. One that differs, such as a day's date, isn't true of both together."""
    return {key: value for key, value in first.items() if key in other and repr(other[key]) == repr(value)}


def with_pieces(image: Image, name: str, shape: Shape, pieces: Sequence[Piece]) -> Image:
    """The image with a mosaic as its array. The pieces already have the holes that the job's `nodata` adds.

    The mosaic keeps the stored values if all pieces store them alike and have a way to mark any gap. Otherwise it has
    floats, and each piece is unpacked in its own way as it is read.
    """
    index = PieceIndex(shape, [piece.region for piece in pieces])
    forms = {(piece.array.dtype, piece.unpack) for piece in pieces}
    dtype, unpack = pieces[0].array.dtype, pieces[0].unpack
    unpacks = len(forms) > 1 or not (index.is_covered or dtype.kind in "fc" or unpack.nodata)
    attributes = image.attributes
    if unpacks:
        dtype = np.result_type(*(np.result_type(stored, own.precision(stored)) for stored, own in forms))
        unpack = Unpack()
        attributes = {key: value for key, value in attributes.items() if key not in PACKING}
    has_holes = not index.is_covered or any(own.nodata for _, own in forms)
    if has_holes and not unpack.nodata:
        attributes = attributes | cf.nan_marker(math.nan)
    fill = math.nan if dtype.kind in "fc" else (*unpack.nodata, 0)[0]
    coarsest = max(pieces, key=lambda piece: piece.array.chunk_bytes)
    chunks = tuple(map(min, coarsest.along_mosaic(coarsest.array.chunks, 1), shape))
    array = Mosaic(name, shape, dtype, chunks, fill, tuple(pieces), index, unpacks)
    applied = tuple(dict.fromkeys(piece.unpack for piece in pieces)) if unpacks else ()
    return dataclasses.replace(
        image,
        array=array,
        attributes=attributes,
        unpack=unpack,
        levels=(),
        has_job_nodata=True,
        applied_packings=image.applied_packings + applied,
    )
