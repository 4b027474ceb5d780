"""The failures that haloconv expects. Each message names the place, the cause and the remedy."""


class HaloconvError(Exception):
    """Base of every expected failure."""


class JobError(HaloconvError, ValueError):
    """The request is wrong, and nothing was touched."""


class DeviceError(JobError):
    """The device that was asked for is absent."""


class DataError(JobError):
    """The values don't suit the steps. A run finds that out only when it reaches them."""


class RunError(HaloconvError, RuntimeError):
    """The work started and failed. Finished blocks are kept."""


class InputError(RunError):
    """Part of the input is damaged, missing or changing. Once it is restored, the same job continues."""
