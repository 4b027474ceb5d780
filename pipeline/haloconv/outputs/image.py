"""One image of an output: its arrays, and what they inherit from the input."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from haloconv.array_io.nodes import Node
from haloconv.array_io.zarr_array import ZarrArray
from haloconv.base.axes import Axes, Axis, bank_axis_name
from haloconv.inputs.image import Dataset, Image
from haloconv.inputs.packing import PACKING, is_packed
from haloconv.outputs.arrangement import Arrangement
from haloconv.outputs.layout import StorageLayout, choose_layout
from haloconv.outputs.provenance import PROVENANCE
from haloconv.settings.output import Output
from haloconv.stores.store import WritableStore
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape
from haloconv_workers.steps.unpack import storable


class Level(NamedTuple):
    node: Node
    array: ZarrArray
    layout: StorageLayout
    halving: Shape
    """How it follows from the level before, in the stored order of axes."""


class OutputImage(NamedTuple):
    image: Image
    arrangement: Arrangement
    names: tuple[str, ...]
    """The names of a bank's filters."""
    levels: tuple[Level, ...]
    metadata: dict[str, Any]
    """What its format adds to the attributes of its group."""
    needs_windows: bool = False
    """Whether viewers' display windows must come from the result itself."""


def fill_value(dataset: Dataset, image: Image, dtype: DType) -> float | None:
    """The output's fill value: the input's, unless holes need marking. None is format 2's "no fill value"."""
    unpack = image.unpack
    array = image.array
    if dtype.kind in "fc" and (unpack.nodata or dataset.xarray or array.fill != array.fill):
        return math.nan
    if dtype.kind == "c" and isinstance(array, ZarrArray) and array.metadata["fill_value"] is not None:
        return storable(array.fill * unpack.scale + unpack.offset, dtype) or 0
    marks = [storable(value, dtype) for value in unpack.nodata]
    if (mark := next((mark for mark in marks if mark is not None), None)) is not None:
        return mark
    if dataset.xarray or (isinstance(array, ZarrArray) and array.metadata["fill_value"] is None):
        return None
    return storable(array.fill.real * unpack.scale + unpack.offset if isinstance(array, ZarrArray) else 0, dtype) or 0


def _attributes(dataset: Dataset, image: Image, layout: StorageLayout, names: list[str | None]) -> dict[str, Any]:
    packed = dataset.xarray or is_packed(image.attributes) or image.unpack.valid
    dropped = ("_ARRAY_DIMENSIONS", PROVENANCE, *(PACKING if packed else ()))
    attributes = {key: value for key, value in image.attributes.items() if key not in dropped}
    if layout.zarr_format == 2 and all(names):
        attributes["_ARRAY_DIMENSIONS"] = names
    if (
        packed
        and layout.dtype.kind in "iu"
        and layout.fill in image.unpack.nodata
        and not (dataset.xarray and layout.zarr_format == 2)
    ):
        attributes["_FillValue"] = layout.fill
    if "fits_header" in attributes:
        attributes["fits_header"] = _moved_header(attributes["fits_header"], image)
    return attributes


def _moved_header(header: Any, image: Image) -> Any:
    """Keep a FITS header's world coordinates true for a selection. An unevenly selected axis loses its reference."""
    moved = dict(header) if image.selected else header
    for axis, indices in image.selected.items():
        number = len(image.axes) - axis
        if (reference := moved.pop(f"CRPIX{number}", None)) is None or not isinstance(indices, range):
            continue
        moved[f"CRPIX{number}"] = (
            reference - indices.start if indices.step == 1 else (reference - 1 - indices.start) / indices.step + 1
        )
        for key in moved.keys() & {f"CDELT{number}", *(f"CD{i + 1}_{number}" for i in range(len(image.axes)))}:
            moved[key] *= indices.step
    return moved


@dataclass(frozen=True)
class ImageRequest:
    """An image that a job asks for, before its format has arranged it."""

    spec: Output
    store: WritableStore
    dataset: Dataset
    image: Image
    dtype: DType
    result_names: tuple[str, ...]
    """The names of the results, if there are several."""
    keeps_scale: bool
    """Whether the result has about the values of the input, as a blur of it does."""
    place: Callable[[str], str]

    def axes(self, arrangement: Arrangement) -> Axes:
        """The output's, before any reordering."""
        if not self.result_names or arrangement.merged_into is not None:
            return self.image.axes
        return Axis(bank_axis_name([axis.name for axis in self.image.axes]), "channel"), *self.image.axes

    def layout(self, arrangement: Arrangement) -> StorageLayout:
        """That of the full level, before any reordering."""
        shape = arrangement.output_shape(self.image.window.shape)
        fill = fill_value(self.dataset, self.image, self.dtype)
        return choose_layout(self.spec, self.image, shape, self.axes(arrangement), self.dtype, fill, self.place)

    def level(self, key: str, layout: StorageLayout, names: list[str | None], halving: Shape) -> Level:
        """All arguments are in the stored order of axes."""
        array = layout.array(self.store, key, names)
        attributes = _attributes(self.dataset, self.image, layout, names)
        if self.result_names:
            attributes["filters"] = list(self.result_names)
        return Level(Node(key, array.metadata, attributes), array, layout, halving)

    def as_one_array(self) -> OutputImage:
        """Arrange the image with the input's order of axes, and several results along a new first one."""
        ndim = len(self.image.axes) + (1 if self.result_names else 0)
        arrangement = Arrangement(tuple(range(ndim)), len(self.result_names))
        names = [axis.name for axis in self.axes(arrangement)]
        level = self.level(self.image.key, self.layout(arrangement), names, (1,) * ndim)
        return OutputImage(self.image, arrangement, self.result_names, (level,), {})
