"""Plans and runs jobs from Python."""

from __future__ import annotations

from typing import TYPE_CHECKING

from haloconv.api.handle import Handle
from haloconv.api.notebook import LiveOutput, in_notebook, progress_bar
from haloconv.cluster.connecting import expected_resources
from haloconv.job.model import Job, JobLike
from haloconv.planning.plan import Plan
from haloconv.planning.planner import look, make_plan
from haloconv.running.report import Report
from haloconv.running.runner import execute
from haloconv.tuning.jobs import tuned_design

if TYPE_CHECKING:
    from distributed import Client

_QUICKLY_LISTED = 20_000
"""A plan lists an input of up to this many objects. A run lists any."""


def plan(job: JobLike, client: Client | None = None) -> Plan:
    """Check a job, and say how it would run. Nothing is written, and no worker is started.

    Parameters
    ----------
    job : str, path, dict or Job
        A job file in YAML, JSON or TOML, or the same keys as a dict. See `run` for arrays as inputs.
    client : distributed.Client, optional
        The workers to plan for. By default they are those that `run` would use.

    Returns
    -------
    Plan
        It prints as a table, and `to_dict()` gives its content.

    Raises
    ------
    JobError
        If the job is wrong, or can't fit in the workers' memory.

    Examples
    --------
    >>> _ = zarr.create_array("raw.zarr", data=np.ones((64, 64), "uint16"))
    >>> job = {"input": "raw.zarr", "steps": [{"gaussian": {"sigma": 2}}], "output": "smooth.zarr"}
    >>> hc.plan(job).to_dict()["halo"]
    [8, 8]
    """
    design = tuned_design(Job.load(job))
    if design.input_objects <= _QUICKLY_LISTED:
        design = design.with_input_listed()
    action, claim = look(design)
    return make_plan(design, expected_resources(design.job, client), action, claim)


def run(job: JobLike, client: Client | None = None, *, part: str | None = None) -> Report:
    """Run a job to its end, or continue its unfinished output.

    Parameters
    ----------
    job : str, path, dict or Job
        A job file in YAML, JSON or TOML, or the same keys as a dict. In a dict, an input may be a Zarr, Dask, xarray or
        NumPy array, or `{"array": x, ...}` with the other keys of an input.
    client : distributed.Client, optional
        The workers to use. Without it they are those of the job's `run.scheduler` or `run.cluster`, else of the current
        Client, else workers that the run starts and ends.
    part : str, optional
        `"i/n"` computes share `i` of a job array of `n`. The last part to end publishes the output.

    Returns
    -------
    Report
        It prints as a table, and `to_dict()` gives its content.

    Raises
    ------
    JobError
        If the job is wrong. Nothing was touched.
    RunError
        If the run failed. Finished blocks are kept.

    Examples
    --------
    >>> _ = zarr.create_array("raw.zarr", data=np.ones((64, 64), "uint16"))
    >>> job = {"input": "raw.zarr", "steps": [{"gaussian": {"sigma": 2}}], "output": "smooth.zarr"}
    >>> hc.run(job).to_dict()["state"]
    'finished'
    """
    if not in_notebook():
        return execute(Job.load(job), client, part, lambda _: None)
    output = LiveOutput("")
    try:
        return execute(Job.load(job), client, part, lambda report: output.draw(progress_bar(report)))
    finally:
        output.draw("", at_once=True)


def start(job: JobLike, client: Client | None = None, *, part: str | None = None) -> Handle:
    """Start a job in the background, and return at once.

    Parameters
    ----------
    job, client, part
        As for `run`.

    Returns
    -------
    Handle
        It has `report`, `done()`, `result(timeout)` and `cancel()`. A notebook shows its progress live.

    Examples
    --------
    >>> _ = zarr.create_array("raw.zarr", data=np.ones((64, 64), "uint16"))
    >>> running = hc.start({"input": "raw.zarr", "steps": [{"uniform": {"size": 3}}], "output": "mean.zarr"})
    >>> running.result().to_dict()["state"]
    'finished'
    """
    return Handle(Job.load(job), client, part)
