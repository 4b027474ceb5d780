"""The provenance, in which an output records what made it. docs/ledger.md has the format."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from haloconv.base.documents import check_version
from haloconv.base.json_checks import of_type, whole_numbers
from haloconv_workers.core.errors import JobError

PROVENANCE = "haloconv"
"""The attribute of the output's root that holds its provenance."""
PROVENANCE_VERSION = 3
_TYPES: dict[str, type[Any]] = {"software": str, "finished": str, "fingerprint": dict, "job": dict, "steps": list}


def check_provenance(provenance: dict[str, Any], output: str) -> None:
    """Raise JobError if the provenance of `output` is damaged, or comes from a later release."""
    name = f"The provenance of {output}"
    check_version(provenance, name, PROVENANCE_VERSION)
    try:
        for key, kind in _TYPES.items():
            of_type(provenance[key], kind)
        whole_numbers(provenance["block"], 1, sys.maxsize)
        whole_numbers([provenance["clipped"], provenance["filled"]], 0, sys.maxsize)
    except (KeyError, ValueError):
        raise JobError(f"{name} is damaged.", "Restore the output, or remove it and run the job again.") from None


def provenance_text(provenance: dict[str, Any]) -> str:
    """The provenance for a file's header: JSON in printable ASCII, with no space and no markup of XML or ImageJ."""
    text = json.dumps(provenance, separators=(",", ":"))
    for character in " <>&=\x7f":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text


def history_line(provenance: dict[str, Any]) -> str:
    """One line for the history that a file keeps of itself. Unprintable characters in the input's name are escaped."""
    steps = ", ".join(kind for meaning in provenance["steps"] for kind in meaning) or "converted"
    source = os.path.basename(provenance["job"]["input"]["path"])
    source = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in source)
    return f"{provenance['finished']} {provenance['software']}: {steps}, from {source}"


def extended_history(earlier: object, provenance: dict[str, Any]) -> str:
    """The history of an input, with a further line for this job."""
    return f"{earlier}\n{history_line(provenance)}" if earlier else history_line(provenance)
