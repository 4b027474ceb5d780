"""Keeps the steps that were prepared last, so that a repeated call of an array function has no set-up."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from haloconv.api.prepared import Prepared
from haloconv_workers.core.cache import Cache

_PLAIN_TYPES = frozenset({str, int, float, bool, type(None), type})
_HASHED_BYTES = 251
_KEPT_BYTES = 256 << 20
_BYTES_BESIDE_WEIGHTS = 4 << 20
"""What prepared steps are taken to hold apart from their weights."""

_recent: Cache[Prepared] = Cache(_KEPT_BYTES, lambda prepared: _BYTES_BESIDE_WEIGHTS + prepared.nbytes)


class _ArrayKey:
    """An array's values as a key. The hash samples them, and equality compares them all."""

    __slots__ = ("data", "form")

    def __init__(self, array: Any) -> None:
        self.form = (array.shape, array.dtype)
        self.data = array.tobytes()

    def __hash__(self) -> int:
        return hash((self.form, self.data[:: len(self.data) // _HASHED_BYTES + 1]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ArrayKey) and self.form == other.form and self.data == other.data


def _key(value: Any) -> Any:
    """A snapshot of arguments. Raises TypeError for those that could change unseen, such as a function's code."""
    if type(value) in _PLAIN_TYPES or isinstance(value, np.generic | np.dtype):
        return repr(value)
    if isinstance(value, dict) and "function" not in value:
        return dict, *((key, _key(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(_key(item) for item in value)
    if (type(value) is np.ndarray and not value.dtype.hasobject) or hasattr(value, "__cuda_array_interface__"):
        return _ArrayKey(value if isinstance(value, np.ndarray) else value.get())
    raise TypeError


def prepared_steps(
    steps: Any, dtype: DTypeLike | None, device: str, function: str | None = None, **options: Any
) -> Prepared:
    """The steps, prepared now or by an earlier call with equal arguments. `function` is the caller's public name."""
    options = {name: value for name, value in options.items() if value is not None}
    prepare = functools.partial(Prepared, steps, dtype, device, function, None, options)
    try:
        key = _key((steps, dtype, device, function, options))
    except TypeError:
        return prepare()
    prepared = _recent.get(key, prepare)
    # A file may have been written again, and a relative path may now lead elsewhere.
    return prepare() if prepared.reads_files else prepared
