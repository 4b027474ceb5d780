"""The model of a job, which is the same whether it comes from Python or from a file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, TypeAdapter, ValidationInfo

from haloconv.base import limits
from haloconv.settings import files
from haloconv.settings.fields import Model
from haloconv.settings.input import Input
from haloconv.settings.output import Output
from haloconv.settings.run import Run
from haloconv.steps.syntax import checked_name
from haloconv.steps.table import Steps
from haloconv_workers.core.errors import JobError

NAME = "{name}"
"""The placeholder in an output's path for the name of each file, variable or series of the input."""
_MOST_OUTPUTS = 64
_OUTPUT_KEY = re.compile(r"output(?=$|\.)")


def _one_or_several(value: Any, info: ValidationInfo) -> Output | tuple[Output, ...] | None:
    """Parse `output`. Choosing its form here keeps the faults of the other form out of the messages."""
    if not isinstance(value, list | tuple):
        return None if value is None else Output.model_validate(value, context=info.context)
    if not 1 <= len(value) <= _MOST_OUTPUTS:
        raise ValueError(f"the list has {len(value):,} outputs. Give from 1 to {_MOST_OUTPUTS}.")
    outputs = TypeAdapter(tuple[Output, ...]).validate_python(value, context=info.context)
    if len({NAME in output.path for output in outputs}) > 1:
        raise ValueError(f"only some of the paths have {NAME}. Put it in all of them, or in none.")
    return outputs


class Job(Model):
    """A checked job. Its attributes are the keys of a job file."""

    input: Input
    """The image to read: a path, or [the keys of an input](jobs.md#input)."""
    extra_inputs: Annotated[
        dict[Annotated[str, AfterValidator(checked_name)], Input], Field(max_length=limits.EXTRA_INPUTS)
    ] = Field(default_factory=dict)
    """[More images](jobs.md#extra_inputs) for the steps to read, by name. Each is given as `input` is."""
    steps: Steps
    """The [steps](steps.md), in order. With `[]`, the job converts the input to the output's format, and keeps its
    dtype. Integers become floats only if they are packed, or have holes that need NaN, such as those of a mask."""
    output: Annotated[Output | tuple[Output, ...] | None, BeforeValidator(_one_or_several)] = None
    """What to write: a path, [the keys of an output](jobs.md#output), or [a list of outputs](jobs.md#several-outputs).
    A job that is only previewed needs none."""
    run: Annotated[Run, BeforeValidator(lambda run: {} if run is None else run)] = Field(default_factory=Run)
    """[Where and how the job runs](jobs.md#run)."""

    _file: str | None = PrivateAttr(None)
    _output_key: str = PrivateAttr("output")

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
    def outputs(self) -> tuple[Output, ...]:
        """All the outputs of the job, which may be none."""
        return (self.output,) if isinstance(self.output, Output) else self.output or ()

    @property
    def first_output(self) -> Output:
        """The job's only output, or the first of its list. Raises JobError if it has none."""
        if not self.outputs:
            raise JobError(
                "this key is required.", "Add it. Only a preview and hc.open need none.", self.where("output")
            )
        return self.outputs[0]

    @property
    def output_key(self) -> str:
        """The key of `output` in the job's file. For a job from `for_output`, that may be `output[1]`."""
        return self._output_key

    def for_output(self, index: int) -> Job:
        """The job that has only one of this job's outputs. Its messages still name that output's entry in the list."""
        alone = self.model_copy(update={"output": self.outputs[index]})
        if isinstance(self.output, tuple):
            alone._output_key = f"output[{index}]"
        return alone

    def with_output_keys(self, **keys: Any) -> Job:
        """The job with these keys set in each of its outputs. The values are not checked."""
        outputs = tuple(output.model_copy(update=keys) for output in self.outputs)
        return self.model_copy(update={"output": outputs[0] if isinstance(self.output, Output) else outputs or None})

    @property
    def by_name(self) -> bool:
        """True if each image has an output of its own, whose path has the image's name for `{name}`."""
        return any(NAME in output.path for output in self.outputs)

    def where(self, key: str) -> str:
        """The text by which messages name a key of this job."""
        return _where(self._file, self._output_key + key.removeprefix("output") if _OUTPUT_KEY.match(key) else key)


JobLike = Job | Mapping[str, Any] | str | os.PathLike[str]


def _where(file: str | None, key: str) -> str:
    return ", ".join(filter(None, (file, key.removesuffix(".values")))) or "job"
