"""What the table of input formats knows of each."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from haloconv.inputs.model.image import Dataset
from haloconv.settings.input import Input
from haloconv.stores.store import Store


class InputFormat(NamedTuple):
    name: str
    recognises: Callable[[str, bytes], bool]
    """Given a file's path and its first 520 bytes, whether it has this format.

    Content counts for more, since names mislead.
    """
    open: Callable[[Input], Dataset]
    """Raises JobError or OSError."""


class StoreFormat(NamedTuple):
    """A format of many files, in a folder, a zip file or an object store."""

    name: str
    recognises: Callable[[Store], bool]
    open: Callable[[Store, Input], Dataset]
    """Raises JobError or OSError."""
