"""What the table of steps knows of each kind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from haloconv.steps.context import Context
from haloconv.steps.graph import Built


class StepKind(NamedTuple):
    settings: Any
    """The pydantic model, or annotation, of what a job gives under the kind's name."""
    build: Callable[[Context, Any], Built]
    """Adds the step's nodes to the context's graph, given its settings. Raises JobError."""
    description: str | None = None
    """What the schema of job files says of it."""
