"""Splits a job whose output's path has `{name}` into the jobs that would write each output alone."""

from __future__ import annotations

from typing import Any, NamedTuple

from haloconv.inputs.collection import Collection, files_by_stem, variables_by_name
from haloconv.inputs.image import Dataset
from haloconv.job.model import NAME, Job
from haloconv_workers.core.errors import JobError


class Member(NamedTuple):
    job: Job
    dataset: Dataset


def _choices(job: Job, collection: Collection) -> dict[str, dict[str, Any]]:
    """For each name, the keys of `input` that choose it."""
    if collection.named_by == "file":
        return {name: {"path": path} for name, path in files_by_stem(job.input.path).items()}
    if collection.named_by == "variable":
        return {name: {"variable": path} for name, path in variables_by_name(job.input.variable).items()}
    return {name: {"series": int(name)} for name in collection.members}


def members_of(job: Job, dataset: Dataset) -> list[Member]:
    if not job.by_name:
        return [Member(job, dataset)]
    if not isinstance(dataset, Collection):
        raise JobError(f"{job.place('output')}: this input has no name to put in the place of {NAME}. Leave that out.")
    choices = _choices(job, dataset)
    members = []
    for name, member in dataset.members.items():
        if name.strip(".") == "":
            raise JobError(f'{job.place("input")}: "{name}" can\'t be part of a path. Write it in a job of its own.')
        source = job.input.model_copy(update=choices[name])
        output = job.output.model_copy(update={"path": job.output.path.replace(NAME, name)})
        members.append(Member(job.model_copy(update={"input": source, "output": output}), member))
    return members
