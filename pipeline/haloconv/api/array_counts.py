"""Chooses the counts for `iterations: auto` from the arrays of one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from haloconv.api.arguments import is_instance, on_host
from haloconv.evaluating.evaluation import Source, wrapped_part
from haloconv.steps.deconvolution.auto import Choices, with_choices
from haloconv.steps.fitted import FittedSteps
from haloconv.tuning.choosing import choose, log_choices
from haloconv.tuning.sampled_image import SampledImage
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region


class _Sliced(Source):
    """A NumPy, CuPy or Dask array. Only the parts that are read are computed, or copied to the host."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.dtype = array.dtype

    def read(self, region: Region) -> Array:
        return on_host(wrapped_part(self._array, region))


def with_counts_for(
    steps: FittedSteps, arrays: Sequence[Array], where: Callable[[str], str]
) -> tuple[FittedSteps, Choices]:
    """The steps with their counts for an array and its extra inputs, and those counts."""
    for array in arrays:
        if is_instance(array, "cupy", "ndarray"):
            # Other threads read the samples, and they don't wait for the caller's stream.
            array.device.synchronize()
    choices = choose([SampledImage(steps, lambda: list(map(_Sliced, arrays)), where)]).choices
    log_choices(choices)
    return with_choices(steps, choices), choices
