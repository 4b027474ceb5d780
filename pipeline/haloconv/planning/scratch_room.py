"""Warns if this machine lacks the room to put a file together before it goes to a bucket."""

from __future__ import annotations

import math

from haloconv.base.amounts import format_bytes
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.product import Product, Publication
from haloconv.stores.folder import Folder
from haloconv.stores.scratch import scratch_root


def _uncompressed_bytes(publication: Publication) -> int:
    layouts = (level.layout for output in publication.images for level in output.levels)
    return sum(math.prod(layout.shape) * layout.dtype.itemsize for layout in layouts)


def scratch_warnings(product: Product) -> list[str]:
    """Files are put together one at a time, and in a hidden store on a disk if the job has one."""
    files = (own for own in product.publications if isinstance(own.format, FileFormat) and not own.is_local)
    largest = 0 if product.store.local_path() else max(map(_uncompressed_bytes, files), default=0)
    if not largest or (free := Folder(scratch_root()).free_bytes()) >= largest:
        return []
    return [
        f"A file of up to {format_bytes(largest)} is put together in {scratch_root()} before it is uploaded, and "
        f"{format_bytes(free)} is free there. Set TMPDIR to a folder with more room."
    ]
