"""What the table of input formats knows of each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from haloconv.inputs.model.image import Dataset
from haloconv.settings.input import Input
from haloconv.stores.store import Store
from haloconv_workers.core.errors import HaloconvError, JobError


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


@contextlib.contextmanager
def reporting_damage(path: str) -> Iterator[None]:
    """Turn the many kinds of error that libraries raise for a damaged file into a JobError."""
    try:
        yield
    except (HaloconvError, ValueError, PermissionError):
        raise
    except Exception as error:
        raise JobError(f"{path} is damaged or cut short ({error!r}).", "Copy it again.") from error
