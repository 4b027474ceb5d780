"""The failures that haloconv expects. Each has three fields: where it is, its cause and its remedy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self


class HaloconvError(Exception):
    """The base of every expected failure. Its message is "where: cause remedy".

    Attributes
    ----------
    where : str
        The key, file or argument that is at fault. It is empty if the cause names that itself.
    cause : str
        What is wrong, in whole sentences.
    remedy : str
        What the user can do about it, in whole sentences.
    """

    def __init__(self, cause: str, remedy: str = "", where: str = "") -> None:
        super().__init__(cause, remedy, where)
        self.cause = cause
        self.remedy = remedy
        self.where = where

    def __str__(self) -> str:
        sentences = f"{self.cause} {self.remedy}" if self.remedy else self.cause
        return f"{self.where}: {sentences}" if self.where else sentences

    def with_remedy(self, remedy: str) -> Self:
        """The same failure with another remedy, for a caller that knows better what the user can do."""
        return type(self)(self.cause, remedy, self.where)

    def with_further_remedy(self, remedy: str) -> Self:
        """The same failure with one more remedy. That gets a line of its own if there is a remedy already."""
        return self.with_remedy(f"{self.remedy}\n{remedy}" if self.remedy else remedy)

    def within(self, outer: str) -> Self:
        """The same failure with a wider location, such as a file or a variable, before its own."""
        return type(self)(self.cause, self.remedy, f"{outer}: {self.where}" if self.where else outer)


class JobError(HaloconvError, ValueError):
    """The job or the call is wrong. Nothing was touched, unless a run met values that the job can't take."""


class DeviceError(JobError):
    """The device that was asked for is absent."""


class DataError(JobError):
    """The values don't suit the steps. A run finds that out only when it reaches them."""


class Refusal(NamedTuple):
    """The fields of a DataError that is prepared on the client, for a worker to raise if it meets the fault."""

    cause: str
    remedy: str
    where: str

    def error(self) -> DataError:
        return DataError(self.cause, self.remedy, self.where)


class RunError(HaloconvError, RuntimeError):
    """The work started and failed. Finished blocks are kept."""


class InputError(RunError):
    """Part of the input is damaged, missing or changing. Once it is restored, the same job continues."""


class DamageError(InputError):
    """Stored values can't be decoded."""


class JobErrors(JobError):
    """Several faults of one request, with one line for each. The fields are those of the first."""

    def __init__(self, errors: Sequence[JobError]) -> None:
        super().__init__(errors[0].cause, errors[0].remedy, errors[0].where)
        self.errors = tuple(errors)
        self.args = (self.errors,)

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))

    def with_remedy(self, remedy: str) -> Self:
        return type(self)([error.with_remedy(remedy) for error in self.errors])

    def within(self, outer: str) -> Self:
        return type(self)([error.within(outer) for error in self.errors])


def cause_of(error: Exception) -> str:
    """The cause of one of our errors, or else a library's message, with a full stop."""
    return error.cause if isinstance(error, HaloconvError) else f"{str(error).rstrip('.')}."


@contextmanager
def located(where: str) -> Iterator[None]:
    """Say where the fault is, for a JobError that doesn't know yet and for a library's ValueError."""
    try:
        yield
    except JobError as error:
        for fault in (error, *getattr(error, "errors", ())):
            fault.where = fault.where or where
        raise
    except ValueError as error:
        raise JobError(str(error), where=where) from error
