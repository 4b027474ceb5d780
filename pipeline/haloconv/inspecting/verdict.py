"""What `verify` found."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from haloconv.base.summary import Summary


class Finding(NamedTuple):
    """What one region showed."""

    error_squared: float = 0.0
    size_squared: float = 0.0
    """The square of the size that the error is relative to."""
    problem: str | None = None
    difference: float = 0.0
    """The largest difference, beyond that of rounding to the output's integers."""
    peak: float = 0.0
    """The largest value in the output near the region, if seams are measured."""


class Verdict(Summary):
    """The findings of all the regions that were checked. It is true if none had a problem."""

    def __init__(self, output: str, seam_bound: float) -> None:
        """`seam_bound` is the share of the peak by which the job lets blocks change its result."""
        self._output = output
        self._seam_bound = seam_bound
        self.regions = 0
        self.values = 0
        self.problems: list[str] = []
        self._error_squared = 0.0
        self._size_squared = 0.0
        self._difference = 0.0
        self._peak = 0.0

    def add(self, finding: Finding) -> None:
        self._error_squared += finding.error_squared
        self._size_squared += finding.size_squared
        self._difference = max(self._difference, finding.difference)
        self._peak = max(self._peak, finding.peak)
        if finding.problem and finding.problem not in self.problems:
            self.problems.append(finding.problem)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        error = math.sqrt(self._error_squared / self._size_squared) if self._size_squared else 0.0
        counts = {
            "regions": self.regions,
            "values": self.values,
            "relative_error": error if math.isfinite(error) else None,
        }
        seam = {"seam": self._difference / self._peak} if self._peak else {}
        return {"output": self._output, "ok": self.ok, **counts, **seam, "problems": self.problems}

    def _rows(self) -> list[tuple[str, str]]:
        fields = self.to_dict()
        error = fields["relative_error"] or 0
        checked = f"{self.values:,} values in {self.regions:,} regions; relative error {error:.1e}"
        seams = f"up to {fields.get('seam', 0):.2g} of the peak in these regions; the job allows {self._seam_bound:g}"
        return [
            ("Output", f"{self._output}: {'matches the reference' if self.ok else 'failed the check'}"),
            *([("Checked", checked)] if self.regions else []),
            *([("Seams", seams)] if "seam" in fields else []),
            *(("Problem", problem) for problem in self.problems),
        ]
