"""What the table of steps knows of each kind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from haloconv.steps.context import Context
from haloconv.steps.graph import Built


class StepKind(NamedTuple):
    """One kind of step, such as `gaussian`."""

    settings: Any
    """The pydantic model, or annotation, of what a job gives under the kind's name."""
    build: Callable[[Context, Any], Built]
    """A function that takes the step's settings, and adds its nodes to the context's graph. It raises JobError."""
    description: str
    """One sentence on what the step is for. The manual and the schema of job files show it."""
    changes_grid: bool = False
    """True if the step's result may have other voxels than its source.

    Extra inputs get their grids before any step is built, so this can't be derived. The builder checks it.
    """
    gives_table: bool = False
    """True if the step's result is a table, and not an array."""
