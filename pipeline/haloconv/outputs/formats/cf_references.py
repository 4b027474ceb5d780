"""Keeps the references in CF attributes true, if an output lacks some variables or renames them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping, Set
from typing import Any

from haloconv.inputs.conventions import cf

_LISTS = ("coordinates", "ancillary_variables")
"""Attributes that list variables, and stay true if one is left out."""
_WHOLES = ("bounds", "climatology", "grid_mapping")
"""Attributes that mean nothing unless all their variables are there."""


def _kept_text(key: str, text: str, present: Set[str]) -> str:
    # An output has no groups, so a variable's path becomes its name.
    words = [posixpath.basename(word) for word in text.split()]
    if key in _LISTS:
        return " ".join(word for word in words if word in present)
    if key in _WHOLES:
        return " ".join(words) if all(word.rstrip(":") in present for word in words) else ""
    terms = cf.terms(" ".join(words))
    kept = [f"{term}: {name}" for term, name in terms if name in present]
    return " ".join(kept) if key == "cell_measures" or len(kept) == len(terms) else ""


def renamed_references(attributes: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, str]:
    """The attributes that change if variables and dimensions get these new `names`."""
    changed = {}
    for key in (*_LISTS, *_WHOLES, "cell_methods"):
        if isinstance(text := attributes.get(key), str):
            # Only a word before a colon names a dimension in `cell_methods`.
            pattern = r"[^\s:]+(?=:)" if key == "cell_methods" else r"[^\s:]+"
            if (new := re.sub(pattern, lambda word: names.get(word[0], word[0]), text)) != text:
                changed[key] = new
    return changed


def without_dangling(attributes: Mapping[str, Any], present: Set[str]) -> dict[str, Any]:
    """The attributes without their references to variables other than the `present` ones."""
    kept = dict(attributes)
    for key in (*_LISTS, *_WHOLES, "cell_measures", "formula_terms"):
        if isinstance(text := kept.get(key), str):
            kept[key] = _kept_text(key, text, present)
            if not kept[key]:
                del kept[key]
    return kept
