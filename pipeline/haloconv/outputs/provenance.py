"""Where an output records what made it. docs/safety.md has the format."""

from __future__ import annotations

import json
import os
from typing import Any

PROVENANCE = "haloconv"
"""The attribute of the output's root that holds its provenance."""
PROVENANCE_VERSION = 2


def provenance_text(provenance: dict[str, Any]) -> str:
    """For a file's header: JSON in printable ASCII, with no space and nothing that XML or ImageJ would read."""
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
    return f"{earlier}\n{history_line(provenance)}" if earlier else history_line(provenance)
