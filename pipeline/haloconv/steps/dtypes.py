"""Refuses inputs whose values the steps can't compute with."""

from __future__ import annotations

from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType


def check_numeric(dtype: DType, volume_name: str) -> None:
    """Refuse a volume whose dtype is not a number that the engines can hold."""
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise JobError(
            f"{volume_name} holds {dtype}, which can't be filtered.",
            "Convert it to bool, an integer, a float up to float64, or a complex number up to complex128.",
        )
