"""The arrays of one call of a prepared chain, and the steps as they are fitted to them."""

from __future__ import annotations

from typing import Any, NamedTuple

from haloconv.api.arguments import (
    Extra,
)
from haloconv.axes.axis import Axes
from haloconv.steps.context import Notes
from haloconv.steps.deconvolution.auto import Choices
from haloconv.steps.fitted import FittedSteps
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array
from haloconv_workers.program import Program
from haloconv_workers.steps.unpack import Unpack


class CallArguments(NamedTuple):
    """The arrays of one call."""

    array: Array
    axes: Axes
    extras: dict[str, Extra]
    unpacks: dict[str, Unpack]
    unit: str

    @property
    def arrays(self) -> list[Array]:
        """The array, and then each extra input."""
        return [self.array, *(extra.array for extra in self.extras.values())]

    @property
    def key(self) -> Any:
        """All that the fitted steps depend on."""
        extras = ((extra.array.dtype, extra.grid) for extra in self.extras.values())
        return self.array.shape, self.array.dtype, self.axes, self.unit, *self.unpacks.items(), *extras


class FittedCall(NamedTuple):
    steps: FittedSteps
    program: Program
    notes: Notes
    iterations: Choices = ()
    """The counts that `iterations: auto` has chosen for the values of this call."""

    @property
    def is_on_one_grid(self) -> bool:
        """True if every value lies on the input's grid."""
        same = GridMap.identity(self.steps.input_grid.shape)
        return all(grid.map == same for grid in self.steps.grids.values())
