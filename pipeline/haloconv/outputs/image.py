"""One image of an output: its arrays, and what they inherit from the input."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from haloconv.array_io.zarr.array import ZarrArray
from haloconv.array_io.zarr.nodes import ZarrNode
from haloconv.axes.axis import Axes, Axis, bank_axis_name
from haloconv.inputs.conventions.packing import PACKING
from haloconv.inputs.model.description import Selected
from haloconv.inputs.model.image import Dataset, Image
from haloconv.outputs.arrangement import Arrangement
from haloconv.outputs.attributes import GivenAttributes, given_attributes, without_replaced
from haloconv.outputs.inherited import follow_steps, without_merged_beams
from haloconv.outputs.layout import StorageLayout, choose_layout
from haloconv.outputs.nodata import Nodata
from haloconv.outputs.own_cards import SoleExtra, with_cards_of
from haloconv.outputs.provenance import PROVENANCE
from haloconv.outputs.result_grid import ResultGrid
from haloconv.outputs.tiling import hidden_layout
from haloconv.settings.output import Output
from haloconv.steps.context import Notes
from haloconv.steps.quantity import ResultQuantity
from haloconv.steps.resolution import Resolution, follow_resolution
from haloconv.stores.store import WritableStore, join
from haloconv_workers.core.errors import located
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.steps.unpack import storable

Overviews = Literal["mean", "nearest"]
"""How the values of a map's overviews are found."""


class Level(NamedTuple):
    """One array of an output: the full image, or a coarser level of its pyramid."""

    node: ZarrNode
    """The array's metadata. Its key is relative to the published store."""
    array: ZarrArray
    """The array that blocks are written to. For an output that is exported, it lies in the hidden store."""
    layout: StorageLayout
    halving: Shape
    """For each stored axis: 2 if it was halved from the level before, and else 1."""
    hole: int | None
    """The stored value of a hole, in an integer array that has one."""


class OutputImage(NamedTuple):
    """A result as its format has arranged it."""

    image: Image
    """The image of the input that the result is computed from."""
    selected: Selected
    """The result's description: that of the input's selection, as the steps have changed it."""
    arrangement: Arrangement
    """The order of the stored axes, and the axis along which several results lie."""
    names: tuple[str, ...]
    """The names of the results, if the image has several as its channels."""
    levels: tuple[Level, ...]
    metadata: dict[str, Any]
    """What the format has prepared for writing, such as a group's attributes or a file's header."""
    attributes: GivenAttributes
    """The attributes that the job sets."""
    needs_display_range: bool = False
    """True if the display ranges for viewers must be found from the result's values."""
    overviews: Overviews | None = None
    """Set if the coarser levels are overviews, which have the extent of the full level. Otherwise they are bins."""

    @property
    def own_levels(self) -> tuple[Level, ...]:
        """The levels that a fingerprint describes. Overviews are left out, as they were before they had passes."""
        return self.levels[:1] if self.overviews else self.levels

    @property
    def layout(self) -> StorageLayout:
        """The layout of the full level."""
        return self.levels[0].layout

    @property
    def hole(self) -> int | None:
        """The nodata value that an integer output declares, if it has one."""
        return self.levels[0].hole


def is_for_xarray(spec: Output, dataset: Dataset) -> bool:
    """True if an output follows xarray's conventions for fill values."""
    return dataset.is_xarray_store or spec.format == "xarray"


def fill_value(image: Image, dtype: DType, hole: int | None, for_xarray: bool, has_empty_regions: bool) -> float | None:
    """The output's fill value. None is Zarr 2's "no fill value".

    It is the value that marks holes, if there may be any. Otherwise a store for xarray has none, since xarray would
    mask it. Any other output has the Zarr input's fill value in unpacked units, or 0 if that can't be had or stored.
    """
    if hole is not None:
        return hole
    unpack = image.unpack
    array = image.array
    if dtype.kind in "fc" and (has_empty_regions or unpack.nodata or for_xarray or cmath.isnan(array.fill)):
        return math.nan
    if not isinstance(array, ZarrArray):
        return None if for_xarray else (storable(0, dtype) or 0)
    if for_xarray or array.metadata["fill_value"] is None:
        return None
    fill = array.fill if dtype.kind == "c" else array.fill.real
    return storable(fill * unpack.scale + unpack.offset, dtype) or 0


@dataclass(frozen=True)
class ImageRequest:
    """An image that a job asks for, before its format has arranged it."""

    spec: Output
    """The job's settings for this output."""
    store: WritableStore
    folder: str
    """The folder of the store in which the image's arrays lie."""
    dataset: Dataset
    """The job's input."""
    image: Image
    """The image of the input that the result is computed from."""
    dtype: DType
    result_names: tuple[str, ...]
    """The names of the results, if there are several."""
    keeps_value_range: bool
    """True if the result has about the values of the input, as a blur of it does."""
    resolution: Resolution
    """What the steps have done to the beam of a radio image."""
    notes: Notes
    """What the steps found out as they were fitted to this image. A format adds its warnings here."""
    where: Callable[[str], str]
    """Gives the location of a key of the job, for messages."""
    quantity: ResultQuantity
    """Whether the result still measures what the input does, and in the same units."""
    nodata: Nodata
    grid: GridMap | None = None
    """How the result's grid lies on the input's selection. By default it is the selection's own grid."""
    statistics: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Each statistic that binned or reduced the result, in order, with the axes that it was taken along."""
    name: str | None = None
    """The result's name, if `output.of` gives one and the result has an array of its own."""
    has_empty_regions: bool = False
    """True if whole regions of the result may be holes. Chunks that hold only holes are then not stored."""
    sole_extra: SoleExtra | None = None
    """Set if the result is made from one extra input, and not from `image`."""
    axis_suffixes: tuple[tuple[int, str], ...] = ()
    """The axes along which other results of the output have other voxels, each with a suffix to tell it apart."""

    @functools.cached_property
    def result_grid(self) -> ResultGrid:
        return ResultGrid(self.image, self.grid or GridMap.identity(self.image.window.shape))

    @functools.cached_property
    def attributes(self) -> GivenAttributes:
        """The attributes that the job sets. Raises JobError."""
        with located(self.where("output.attributes")):
            return given_attributes(self.spec, self.name, self.result_names)

    @functools.cached_property
    def selected(self) -> Selected:
        """The input's description, as it holds on the result's grid and after the steps."""
        selected = follow_steps(self.result_grid.description(), self.quantity)
        if self.sole_extra:
            selected = with_cards_of(selected, self.image, self.sole_extra)
        selected = follow_resolution(selected, self.resolution)
        selected = without_merged_beams(selected, self.result_grid.changed_axes)
        return without_replaced(selected, self.attributes)

    def refuse_attributes(self, is_reserved: Callable[[str], object], title: str) -> None:
        """Raise JobError if the job sets an attribute whose name has a meaning of its own in this format."""
        with located(self.where("output.attributes")):
            self.attributes.refuse(is_reserved, title)

    @property
    def _for_xarray(self) -> bool:
        return is_for_xarray(self.spec, self.dataset)

    @property
    def _fill(self) -> float | None:
        return fill_value(self.image, self.dtype, self.nodata.hole, self._for_xarray, self.has_empty_regions)

    def axes_with_input_spacing(self, arrangement: Arrangement) -> Axes:
        """The output's axes before any reordering, for their names and kinds.

        Their voxel sizes are the input's, even if the steps change the grid. `result_axes` has the result's.
        """
        if not self.result_names or arrangement.merged_into is not None:
            return self.image.axes
        return self.result_axes[0], *self.image.axes

    @property
    def result_axes(self) -> Axes:
        """The axes of the result's grid, after one for the results if there are several."""
        axes = self.selected.axes
        name = bank_axis_name([axis.name for axis in axes])
        return (Axis(name, "channel", labels=self.result_names), *axes) if self.result_names else axes

    @property
    def result_shape(self) -> Shape:
        """The lengths of `result_axes`."""
        shape = self.result_grid.shape
        return (len(self.result_names), *shape) if self.result_names else shape

    @property
    def _coarseness(self) -> Shape:
        """For each of `result_axes`, the number of the input's voxels that one of the result's spans."""
        coarseness = self.result_grid.coarseness
        return (1, *coarseness) if self.result_names else coarseness

    def layout(self, arrangement: Arrangement) -> StorageLayout:
        """The layout of the full level, before its axes are reordered."""
        shape = arrangement.output_shape(self.result_grid.shape)
        axes = self.axes_with_input_spacing(arrangement)
        coarseness = self._coarseness[-len(shape) :]
        return choose_layout(self.spec, self.image, shape, axes, self.dtype, self._fill, self.where, coarseness)

    def _array_attributes(self, layout: StorageLayout, axis_names: Sequence[str | None]) -> dict[str, Any]:
        dropped = ("_ARRAY_DIMENSIONS", PROVENANCE, *PACKING)
        attributes = {key: value for key, value in self.selected.attributes.items() if key not in dropped}
        if layout.zarr_format == 2 and all(axis_names):
            attributes["_ARRAY_DIMENSIONS"] = list(axis_names)
        if self.nodata.hole is not None and not (self._for_xarray and layout.zarr_format == 2):
            attributes["_FillValue"] = layout.fill
        if self.result_names:
            # Users read the names of the results under this key. It has nothing to do with Zarr 2's codecs.
            attributes["filters"] = list(self.result_names)
        return attributes | self.attributes.nested()

    def level(self, key: str, layout: StorageLayout, axis_names: Sequence[str | None], halving: Shape) -> Level:
        """One array of the output. The arguments are in the stored order of axes."""
        array = layout.array(self.store, join(self.folder, key), axis_names)
        node = ZarrNode(key, array.metadata, self._array_attributes(layout, axis_names))
        return Level(node, array, layout, halving, self.nodata.hole)

    def arranged(self, arrangement: Arrangement, levels: Sequence[Level], metadata: dict[str, Any]) -> OutputImage:
        """The image with the arrays and the metadata that its format has made."""
        names = self.result_names
        return OutputImage(self.image, self.selected, arrangement, names, tuple(levels), metadata, self.attributes)

    def as_one_array(self, key: str, axis_names: Sequence[str | None]) -> OutputImage:
        """Arrange the image as a Zarr array with the `result_axes`, which get these names."""
        arrangement = Arrangement(tuple(range(len(axis_names))), len(self.result_names))
        level = self.level(key, self.layout(arrangement), axis_names, (1,) * len(axis_names))
        return self.arranged(arrangement, [level], {})

    def for_export(self, order: Sequence[int], metadata: dict[str, Any], halvings: Sequence[Shape] = ()) -> OutputImage:
        """Arrange the image as Zarr arrays in the hidden store, from which a file is exported.

        The arrays have the `result_axes` in this `order`. `halvings` are in that order too.
        """
        axes = tuple(self.result_axes[axis] for axis in order)
        shape = tuple(self.result_shape[axis] for axis in order)
        coarseness = tuple(self._coarseness[axis] for axis in order)
        levels = []
        for number, halving in enumerate([(1,) * len(shape), *halvings]):
            shape = tuple(map(ceil_div, shape, halving))
            layout = hidden_layout(shape, axes, self.dtype, self._fill, coarseness)
            key = join(self.image.key, self.name or "", str(number))
            levels.append(self.level(key, layout, [None] * len(shape), halving))
        return self.arranged(Arrangement(tuple(order), len(self.result_names)), levels, metadata)
