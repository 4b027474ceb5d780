"""Describes an array from a caller as an image, so that it is matched and regridded as a job's input is."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from haloconv.array_io.array import StoredArray
from haloconv.axes.axis import Axes
from haloconv.inputs.conventions import labelled
from haloconv.inputs.model.description import Description
from haloconv.inputs.model.image import Image
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape


@dataclass(frozen=True)
class _Unstored(StoredArray):
    """The shape and dtype of an array whose values its caller holds. No job reads it."""

    def identity(self) -> NoReturn:
        raise TypeError(f"{self.name} is not stored.")

    def is_sampled_whole(self) -> bool:
        return False

    def list_objects(self, indices: Sequence[Sequence[int]]) -> NoReturn:
        raise TypeError(f"{self.name} is not stored.")

    def encoding(self) -> str:
        return "in memory"


def image_with(axes: Axes, shape: Shape, dtype: DType, description: Description | None = None) -> Image:
    """An image that has no values."""
    return Image(_Unstored("the array", shape, dtype, shape, 0), axes, description=description or Description())


def image_of_labelled(x: Any, axes: Axes) -> Image:
    """The image of a DataArray, with its dates as numbers and with its attributes as they are."""
    image = labelled.image_of(x, image_with(axes, x.shape, x.dtype).array)
    return dataclasses.replace(image, axes=axes, attributes=dict(x.attrs))
