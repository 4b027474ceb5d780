"""The model of a job, which is the same whether it comes from Python or from a file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr

from haloconv.base import limits
from haloconv.settings import files
from haloconv.settings.fields import Model
from haloconv.settings.input import Input
from haloconv.settings.output import Output
from haloconv.settings.run import Run
from haloconv.steps.syntax import checked_name
from haloconv.steps.table import Steps

NAME = "{name}"
"""The placeholder in an output's path for the name of each file, variable or series of the input."""


class Job(Model):
    """A haloconv job."""

    input: Input
    extra_inputs: Annotated[
        dict[Annotated[str, AfterValidator(checked_name)], Input], Field(max_length=limits.EXTRA_INPUTS)
    ] = Field(default_factory=dict)
    """More arrays for the steps to read, by name. Each has the keys of `input`."""
    steps: Steps
    output: Output
    run: Annotated[Run, BeforeValidator(lambda run: {} if run is None else run)] = Field(default_factory=Run)

    _file: str | None = PrivateAttr(None)

    @classmethod
    def load(cls, job: JobLike, overrides: Sequence[str] = ()) -> Job:
        """Read and check a job. Its input is not opened.

        Parameters
        ----------
        job : str, path, dict or Job
            A job file in YAML, JSON or TOML, or the same keys as a dict.
        overrides : sequence of str
            Each is `key.key=value`, as for `--set`. The value is YAML.

        Returns
        -------
        Job
            It is frozen, and its paths are absolute.

        Examples
        --------
        >>> job = {"input": "raw.zarr", "steps": [{"gaussian": {"sigma": 2}}], "output": "smooth.zarr"}
        >>> hc.Job.load(job, ["run.workers=4"]).run.workers
        4
        """
        if isinstance(job, Job) and not overrides:
            return job
        path = os.path.expanduser(job) if isinstance(job, str | os.PathLike) else None
        data: Any = job.model_dump(exclude_unset=True) if isinstance(job, Job) else job
        data, faults = files.read(path) if path is not None else (data, [])
        data = files.overridden(data, overrides)
        if isinstance(data, Mapping):
            data = {key: value for key, value in data.items() if key != "$schema"}
        base = path and os.path.dirname(os.path.abspath(path))
        loaded = cls.parse(data, lambda key: _where(path, key), base, faults)
        loaded._file = path
        return loaded

    @property
    def file(self) -> str | None:
        return self._file

    @property
    def by_name(self) -> bool:
        """True if each image has an output of its own, whose path has the image's name for `{name}`."""
        return NAME in self.output.path

    def where(self, key: str) -> str:
        """The text by which messages name a key of this job."""
        return _where(self._file, key)


JobLike = Job | Mapping[str, Any] | str | os.PathLike[str]


def _where(file: str | None, key: str) -> str:
    return ", ".join(filter(None, (file, key.removesuffix(".values")))) or "job"
