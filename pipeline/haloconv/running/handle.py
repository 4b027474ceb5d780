"""Starts a job: in the caller's thread, or in the background to be watched and cancelled."""

from __future__ import annotations

import html
import sys
import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from haloconv.job.model import Job, JobLike
from haloconv.running import clusters
from haloconv.running.report import Report
from haloconv.running.runner import execute
from haloconv.storage.store import redacted
from haloconv_workers.errors import RunError

if TYPE_CHECKING:
    from distributed import Client

_REDRAW_SECONDS = 0.5


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _bar(report: Report) -> str:
    done, total = report.counts
    return f'<progress value="{done}" max="{max(1, total)}"></progress> {html.escape(report.progress)}'


class _LiveOutput:
    """A notebook output that is drawn again as the run goes on."""

    def __init__(self, content: str) -> None:
        self._drawn = 0.0
        self._handle = sys.modules["IPython"].display.display({"text/html": content}, raw=True, display_id=True)

    def draw(self, content: str, at_once: bool = False) -> None:
        if at_once or time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._drawn = time.monotonic()
            self._handle.update({"text/html": content}, raw=True)


class _Cancelled(Exception):
    pass


class Handle:
    """A job that is running in the background. In a notebook it shows live progress."""

    def __init__(self, job: Job, client: Client | None, part: str | None) -> None:
        self.report = Report(redacted(job.output.path))
        """The progress so far, and in the end the result."""
        self._result: Future[Report] = Future()
        self._cancelled, self._outputs = threading.Event(), list[_LiveOutput]()
        arguments = job, clusters.existing_client(job, client), part
        threading.Thread(target=self._work, args=arguments, name="haloconv-run").start()

    def _watch(self, report: Report) -> None:
        self.report = report
        for output in self._outputs:
            output.draw(_bar(report))
        if self._cancelled.is_set():
            raise _Cancelled

    def _work(self, job: Job, client: Client | None, part: str | None) -> None:
        try:
            self.report = execute(job, client, part, self._watch)
            self._result.set_result(self.report)
        except _Cancelled:
            self.report.end("cancelled")
            self._result.set_exception(
                RunError("The run was cancelled. Finished blocks are kept: run the job again to continue.")
            )
        except BaseException as error:
            self.report.end("failed")
            self._result.set_exception(error)
        for output in self._outputs:
            output.draw(self._repr_html_(), at_once=True)

    def done(self) -> bool:
        return self._result.done()

    def result(self, timeout: float | None = None) -> Report:
        """Wait for the end. Raises the run's error, or TimeoutError."""
        return self._result.result(timeout)

    def cancel(self) -> None:
        """Stop the run, and wait for that. Running the job again continues it."""
        self._cancelled.set()
        self._result.exception()

    def __repr__(self) -> str:
        return (
            str(self._result.exception() or self.report)
            if self.done()
            else f"{self.report.output}: {self.report.progress}"
        )

    def _repr_html_(self) -> str:
        if not self.done():
            return _bar(self.report)
        return f"<pre>{html.escape(repr(self))}</pre>" if self._result.exception() else self.report._repr_html_()

    def _ipython_display_(self, **_: Any) -> None:
        if not _in_notebook():
            return print(repr(self))
        self._outputs.append(output := _LiveOutput(self._repr_html_()))
        return output.draw(self._repr_html_(), at_once=True)


def start(job: JobLike, client: Client | None = None, *, part: str | None = None) -> Handle:
    """As `run`, without waiting."""
    return Handle(Job.load(job), client, part)


def run(job: JobLike, client: Client | None = None, *, part: str | None = None) -> Report:
    """Run a job to its end, or continue its unfinished output.

    `job` is a path, a dict or a `Job`. It runs on `client`, else on the job's `run.scheduler` or `run.cluster`, else
    on the current Client, else on workers that it starts and ends. `part="i/n"` computes one share of a job array.
    """
    if not _in_notebook():
        return execute(Job.load(job), client, part, lambda _: None)
    output = _LiveOutput("")
    try:
        return execute(Job.load(job), client, part, lambda report: output.draw(_bar(report)))
    finally:
        output.draw("", at_once=True)
