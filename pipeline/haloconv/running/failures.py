"""Turns what a task or the scheduler raised into an error that tells the user what to do."""

from __future__ import annotations

from haloconv_workers.core.errors import DataError, HaloconvError, RunError


def after_writing(error: DataError) -> DataError:
    """The refusal of some values, for a run that may have written part of its output."""
    return error.with_further_remedy("After correcting the job, set output.overwrite to replace the partial output.")


def lost_scheduler(error: BaseException) -> RunError:
    """The error for a request to the scheduler that failed, or for a task that the scheduler cancelled."""
    cause = f"The scheduler was lost, or dropped the run's tasks ({error})."
    return RunError(cause, "Check that the scheduler is running.")


def task_failure(error: BaseException) -> HaloconvError:
    """The error to show the user for one that a task ended with."""
    from distributed import KilledWorker

    if isinstance(error, DataError):
        return after_writing(error)
    if isinstance(error, HaloconvError):
        # Any other JobError, such as a worker's DeviceError, would promise that nothing was touched.
        kind = type(error) if isinstance(error, RunError) else RunError
        return kind(error.cause, error.remedy, error.where)
    if isinstance(error, KilledWorker):
        return RunError(
            "Several workers died on the same block.",
            "If they ran out of memory, lower run.memory, so that blocks are smaller. If their GPU failed, their logs "
            "or --verbose say how.",
        )
    return RunError(f"A worker failed with {type(error).__name__}: {error}.", "See where with --verbose.")
