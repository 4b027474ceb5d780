"""Shows a run's progress: a bar on a terminal, and plain lines in a batch log."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from haloconv.running.report import Report

_FIRST_LINE_SECONDS = 2
_LONGEST_SILENCE = 60


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[Report], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("planning", total=None)

        def show(report: Report) -> None:
            done, total = report.counts
            bar.update(task, description=report.progress, completed=done, total=total or None)

        yield show


class _Lines:
    """Often at first, and then once a minute."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due = 0.0

    def __call__(self, report: Report) -> None:
        elapsed = time.monotonic() - self._start
        if elapsed >= self._due and (report.done or elapsed > _FIRST_LINE_SECONDS):
            self._due = elapsed + min(_LONGEST_SILENCE, max(_FIRST_LINE_SECONDS, elapsed))
            print(time.strftime("%H:%M:%S"), report.progress, file=sys.stderr, flush=True)


def watching() -> contextlib.AbstractContextManager[Callable[[Report], None]]:
    return _bar() if sys.stderr.isatty() else contextlib.nullcontext(_Lines())
