"""The volume that a step will filter, and how to name the step in messages."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from haloconv import limits
from haloconv.axes import Axes
from haloconv.job import steps as specs
from haloconv.job.fields import Model
from haloconv.programs import placement
from haloconv_workers.errors import JobError
from haloconv_workers.stencil import Stencil
from haloconv_workers.steps.base import Step


class Built(NamedTuple):
    step: Step
    meaning: dict[str, Any]
    """What decides the result, in the user's terms. Fingerprints hash it, so its form must not change."""


@dataclass
class Context:
    axes: Axes
    volume: str
    place: Callable[[str], str]
    warnings: list[str] = field(default_factory=list)
    used_weights: list[str] = field(default_factory=list)
    """A digest of each set of weights that a step was given, after every treatment."""
    weight_counts: list[int] = field(default_factory=list)
    """The number of values in each stencil so far."""

    @property
    def is_over_limit(self) -> bool:
        return sum(self.weight_counts) > limits.JOB_WEIGHTS

    def hold(self, stencil: Stencil) -> None:
        """Count a stencil toward the limit for the whole job."""
        self.weight_counts.append(sum(part.size for part in stencil.parts))
        if self.is_over_limit:
            raise JobError(
                f"{self.place('')}: with this step, the job has over {limits.JOB_WEIGHTS:,} weights in all. Use "
                "smaller weights, or split the job."
            )

    def within(self, prefix: str) -> Context:
        return dataclasses.replace(self, place=lambda key: self.place(f"{prefix}.{key}".rstrip(".")))

    @contextlib.contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Blame `key` for a ValueError."""
        try:
            yield
        except JobError:
            raise
        except ValueError as error:
            raise JobError(f"{self.place(key)}: {error}") from None

    def listed(self, spec: specs.Filter) -> list[int] | None:
        with self.at("axes"):
            return None if spec.axes is None else placement.listed_axes(self.axes, spec.axes)

    def line_up(self, spec: Model, key: str, chosen: Sequence[int], default: Any = 0) -> list[Any]:
        with self.at(key):
            return placement.line_up(self.axes, chosen, getattr(spec, key), default)

    def pixels(self, spec: Model, key: str, chosen: Sequence[int], default: float = 0) -> list[float]:
        sizes = self.line_up(spec, key, chosen, default)
        with self.at(key):
            return [float(placement.in_pixels(self.axes, a, size, self.volume)) for a, size in zip(chosen, sizes)]

    def origin(self, spec: Model, chosen: Sequence[int], lengths: Sequence[int]) -> list[int]:
        origin = self.line_up(spec, "origin", chosen)
        with self.at("origin"):
            for o, n in zip(origin, lengths):
                if not -(n // 2) <= o <= (n - 1) // 2:
                    raise ValueError(f"{o} lies outside weights of length {n}. Use {-(n // 2)} to {(n - 1) // 2}.")
        return origin
