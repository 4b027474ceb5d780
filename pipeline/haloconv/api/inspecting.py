"""The commands `verify`, `status` and `info`, as functions."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from haloconv.base.summary import Summary
from haloconv.inspecting.info import read_info
from haloconv.inspecting.status import Status, read_status
from haloconv.inspecting.verdict import Verdict
from haloconv.inspecting.verify import verify_job
from haloconv.job.model import Job, JobLike
from haloconv.settings.fields import at_least
from haloconv_workers.core.errors import located


def verify(job: JobLike, *, all: bool = False, samples: int = 32, seed: int = 0) -> Verdict:
    """Compute regions of a job's finished outputs again in float64, by other means, and compare.

    Parameters
    ----------
    job : str, path, dict or Job
        A job file in YAML, JSON or TOML, or the same keys as a dict.
    all : bool
        Check every value, in place of samples.
    samples : int
        The number of regions to check.
    seed : int
        The seed that chooses the regions.

    Returns
    -------
    Verdict
        It has `ok` and `problems`, and is true if the check passed. A wrong or unfinished output raises no error.

    Examples
    --------
    >>> _ = zarr.create_array("raw.zarr", data=np.ones((64, 64), "uint16"))
    >>> hc.verify({"input": "raw.zarr", "steps": [{"gaussian": {"sigma": 2}}], "output": "smooth.zarr"}).problems
    ['It is not there. Run this job first.']
    """
    with located("samples"):
        samples = at_least(1)(samples)
    with located("seed"):
        seed = at_least(0)(seed)
    return verify_job(Job.load(job), None if all else samples, seed)


def status(output: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> Status:
    """Say how far an output has got.

    Parameters
    ----------
    output : str or path
        The output's path or URL.
    storage_options : mapping, optional
        The options for a URL, as in a job.

    Returns
    -------
    Status
        It has `finished`, and prints as a table. `to_dict()` gives its content.

    Examples
    --------
    >>> hc.status("smooth.zarr").to_dict()["state"]
    'not started'
    """
    return read_status(os.fspath(output), storage_options)


def info(path: str | os.PathLike[str], **keys: Any) -> Summary:
    """Say what a file or a store holds.

    Parameters
    ----------
    path : str or path
        A path, a pattern or a URL.
    keys : keyword arguments
        Any keys of a job's `input`, such as `series=1` or `storage_options`.

    Returns
    -------
    Summary
        It prints as a table, and `to_dict()` gives its content. If the path holds several images, it lists them.

    Examples
    --------
    >>> _ = zarr.create_array("raw.zarr", data=np.ones((64, 48), "uint16"))
    >>> hc.info("raw.zarr").to_dict()["shape"]
    [64, 48]
    """
    return read_info(os.fspath(path), keys=keys)
