"""Tells a user how to make the halo of a job's deconvolutions smaller, with the keys that those steps have.

A step's *meaning* is its settings as they go into the job's fingerprint.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


def _options(meanings: Any) -> Iterator[str]:
    """One phrase for each iterative deconvolution in these meanings. A bank holds the meanings of its filters."""
    if isinstance(meanings, list | tuple):
        for meaning in meanings:
            yield from _options(meaning)
    elif isinstance(meanings, Mapping):
        for kind, settings in meanings.items():
            if kind == "bank":
                yield from _options(settings["filters"])
            elif kind == "richardson_lucy":
                is_exact = settings["halo"] == "exact"
                yield "give richardson_lucy halo: auto" if is_exact else "crop the PSF of richardson_lucy"
            elif kind == "deconvolve" and settings["algorithm"] != "wiener":
                has_seam = settings["seam"] > 0
                yield "give deconvolve a larger seam, or crop its PSF" if has_seam else "give deconvolve halo: auto"


def halo_advice(meanings: Any) -> str | None:
    """What would shrink the halo, as a phrase such as "give deconvolve halo: auto". None if no step iterates."""
    return " and ".join(dict.fromkeys(_options(meanings))) or None
