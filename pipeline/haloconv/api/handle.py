"""A job that runs in the background, to be watched and cancelled."""

from __future__ import annotations

import html
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from haloconv.api.notebook import LiveOutput, in_notebook, progress_bar
from haloconv.base.urls import redacted
from haloconv.cluster import connecting
from haloconv.job.model import Job
from haloconv.running.report import Report
from haloconv.running.runner import execute
from haloconv_workers.core.errors import RunError

if TYPE_CHECKING:
    from distributed import Client


class _Cancelled(Exception):
    pass


class Handle:
    """A job that is running in the background, as `start` gives it. In a notebook it shows live progress.

    Attributes
    ----------
    report : Report
        The progress so far, and in the end the result.
    """

    def __init__(self, job: Job, client: Client | None, part: str | None) -> None:
        self.report = Report(redacted(job.first_output.path))
        self._result: Future[Report] = Future()
        self._cancelled = threading.Event()
        self._outputs: list[LiveOutput] = []
        arguments = job, connecting.existing_client(job, client), part
        threading.Thread(target=self._work, args=arguments, name="haloconv-run").start()

    def _watch(self, report: Report) -> None:
        self.report = report
        for output in self._outputs:
            output.draw(progress_bar(report))
        if self._cancelled.is_set():
            raise _Cancelled

    def _work(self, job: Job, client: Client | None, part: str | None) -> None:
        try:
            self.report = execute(job, client, part, self._watch)
            self._result.set_result(self.report)
        except _Cancelled:
            self.report.end("cancelled")
            self._result.set_exception(
                RunError("The run was cancelled.", "Finished blocks are kept: run the job again to continue.")
            )
        except BaseException as error:
            self.report.end("failed")
            self._result.set_exception(error)
        for output in self._outputs:
            output.draw(self._repr_html_(), at_once=True)

    def done(self) -> bool:
        """Tell if the run has ended, whether it finished, failed or was cancelled."""
        return self._result.done()

    def result(self, timeout: float | None = None) -> Report:
        """Wait for the run to end, and return its report. If the run failed, raise its error.

        Parameters
        ----------
        timeout : float, optional
            The most seconds to wait. After that, TimeoutError is raised and the run goes on.
        """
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
            return progress_bar(self.report)
        return f"<pre>{html.escape(repr(self))}</pre>" if self._result.exception() else self.report._repr_html_()

    def _ipython_display_(self, **_: Any) -> None:
        if not in_notebook():
            return print(repr(self))
        self._outputs.append(output := LiveOutput(self._repr_html_()))
        return output.draw(self._repr_html_(), at_once=True)
