"""Checks the values in a parsed JSON document. Each function raises ValueError for a wrong one."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


def of_type(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise ValueError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def whole_number(value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"expected a whole number from {least} to {most}")
    return value


def whole_numbers(values: Any, least: int, most: int) -> tuple[int, ...]:
    return tuple(whole_number(value, least, most) for value in of_type(values, list))
