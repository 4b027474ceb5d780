"""Walks through Python's compiled code."""

from __future__ import annotations

import types
from collections.abc import Iterator


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a code object, and then the code of each function and class that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)
