"""Where an output records what made it. docs/formats.md has the format."""

from __future__ import annotations

PROVENANCE = "haloconv"
"""The attribute of the output's root that holds its provenance."""
PROVENANCE_VERSION = 2
