"""Parses the JSON that haloconv finds in stores, files and ledgers."""

from __future__ import annotations

import json
from typing import Any

from haloconv.base import limits
from haloconv_workers.core.errors import JobError

_TOO_DEEP = f"it nests more than {limits.METADATA_NESTING} levels deep"


def parse_json(content: bytes | str) -> Any:
    """The parsed document. Raises ValueError if it is damaged, or too large or deep to be copied and sent safely."""
    if len(content) > limits.DOCUMENT_VALUES:
        encoded = content if isinstance(content, bytes) else content.encode(errors="replace")
        if sum(map(encoded.count, b",[{")) > limits.DOCUMENT_VALUES:
            raise ValueError(f"it holds more than {limits.DOCUMENT_VALUES:,} values")
    try:
        document = json.loads(content)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    # Each round goes one level deeper, and keeps only the lists and objects there.
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(limits.METADATA_NESTING):
        members = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [item for items in members for item in items if isinstance(item, dict | list)]
        if not level:
            return document
    raise ValueError(_TOO_DEEP)


def check_version(document: Any, name: str, newest: int) -> None:
    """Raise JobError unless a stored document has a version from 1 to `newest`."""
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise JobError(f"{name} is damaged: it has no valid version.", "Restore it, or remove the output.")
    if version > newest:
        raise JobError(f"{name} has version {version}, from a later haloconv.", "Upgrade haloconv.")
