"""Shows a run's progress in a notebook."""

from __future__ import annotations

import html
import sys
import time

from haloconv.running.report import Report

_REDRAW_SECONDS = 0.5


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def progress_bar(report: Report) -> str:
    done, total = report.counts
    return f'<progress value="{done}" max="{max(1, total)}"></progress> {html.escape(report.progress)}'


class LiveOutput:
    """A notebook output that is drawn again as the run goes on."""

    def __init__(self, content: str) -> None:
        self._drawn = 0.0
        self._handle = sys.modules["IPython"].display.display({"text/html": content}, raw=True, display_id=True)

    def draw(self, content: str, at_once: bool = False) -> None:
        if at_once or time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._drawn = time.monotonic()
            self._handle.update({"text/html": content}, raw=True)
