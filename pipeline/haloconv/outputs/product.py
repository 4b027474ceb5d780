"""Everything that a job writes: its arrays, and the metadata that is published once they are complete."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes import Axis, bank_axis_name
from haloconv.inputs import cf
from haloconv.inputs.image import Dataset, Image
from haloconv.job.model import Output
from haloconv.outputs import ome, xarray_store
from haloconv.outputs.arrangement import Arrangement
from haloconv.outputs.layout import Layout, choose_layout
from haloconv.outputs.pyramid import halvings
from haloconv.storage.nodes import Node, encode
from haloconv.storage.store import WritableStore, join
from haloconv.storage.zarr_array import ZarrArray
from haloconv_workers.errors import JobError
from haloconv_workers.layout import DType
from haloconv_workers.program import Program
from haloconv_workers.region import Shape, ceil_div
from haloconv_workers.steps.unpack import storable

PROVENANCE = "haloconv"
"""The attribute of the output's root that holds its provenance."""
PROVENANCE_VERSION = 2


class Level(NamedTuple):
    node: Node
    array: ZarrArray
    layout: Layout
    halving: Shape
    """How it follows from the level before, in the stored order of axes."""


class OutputImage(NamedTuple):
    image: Image
    arrangement: Arrangement
    names: tuple[str, ...]
    """The names of a bank's filters."""
    levels: tuple[Level, ...]
    ome: dict[str, Any] | None


def fill_value(dataset: Dataset, image: Image, dtype: DType) -> float | None:
    """The input's, unless holes need marking. None is format 2's "no fill value"."""
    unpack, array = image.unpack, image.array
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


def _attributes(dataset: Dataset, image: Image, layout: Layout, names: list[str | None]) -> dict[str, Any]:
    packed = dataset.xarray or any(key in image.attributes for key in cf.PACKING[:4])
    dropped = ("_ARRAY_DIMENSIONS", PROVENANCE, *(cf.PACKING if packed else ()))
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


def output_image(
    spec: Output, store: WritableStore, dataset: Dataset, image: Image, program: Program, place: Callable[[str], str]
) -> OutputImage:
    is_ome, bank, dtype = bool(image.placement or spec.pyramid), program.names, program.output
    channels = [i for i, axis in enumerate(image.axes) if axis.kind == "channel"]
    arrangement = Arrangement((), len(bank), channels[0] if bank and is_ome and channels else None)
    new_axes = (Axis(bank_axis_name([axis.name for axis in image.axes]), "channel"),) * (
        bool(bank) and arrangement.merged_into is None
    )
    axes, shape = new_axes + image.axes, arrangement.output_shape(image.window.shape)
    layout = choose_layout(spec, image, shape, axes, dtype, fill_value(dataset, image, dtype), place)
    order, names = tuple(range(len(axes))), [axis.name for axis in axes]

    def level(key: str, layout: Layout, halving: Shape) -> Level:
        ordered, layout = [names[i] for i in order], layout.permuted(order)
        array = layout.array(store, key, ordered)
        node = Node(
            key,
            array.metadata,
            _attributes(dataset, image, layout, ordered) | ({"filters": list(bank)} if bank else {}),
        )
        return Level(node, array, layout, tuple(halving[i] for i in order))

    steps = [(1,) * len(shape)]
    if not is_ome:
        return OutputImage(image, arrangement._replace(order=order), bank, (level(image.key, layout, steps[0]),), None)
    try:
        if dataset.xarray:
            raise ValueError("an xarray store has no pyramid. Leave the key out.")
        rulers = [*map(ome.Ruler, new_axes), *ome.rulers(image)]
        order, names = ome.axis_order(axes), [*ome.axis_names(axes)]
        steps += halvings(shape, axes, ome.voxel_sizes(rulers), spec.pyramid or 1)
    except ValueError as error:
        raise JobError(f"{place('output.pyramid' if spec.pyramid else 'input')}: {error}") from None
    layout, levels, factors = layout._replace(separator="/"), [], [steps[0]]
    for number, halving in enumerate(steps):
        if number:
            layout = layout.resized(tuple(map(ceil_div, layout.shape, halving)))
            factors.append(tuple(map(operator.mul, factors[-1], halving)))
        levels.append(level(join(image.key, str(number)), layout, halving))
    try:
        metadata = ome.image_metadata(image, rulers, order, factors, bank)
    except ValueError as error:
        raise JobError(f"{place('output')}: {error}") from None
    return OutputImage(image, arrangement._replace(order=order), bank, tuple(levels), metadata)


@dataclass(frozen=True)
class Product:
    store: WritableStore
    dataset: Dataset
    images: tuple[OutputImage, ...]

    @property
    def zarr_format(self) -> int:
        return self.images[0].levels[0].layout.zarr_format

    @property
    def kind(self) -> str:
        if self.images[0].ome:
            return f"OME-Zarr {ome.VERSIONS[self.zarr_format]} {'plate' if self.images[0].image.key else 'image'}"
        return "xarray store" if self.dataset.xarray else "Zarr array"

    @property
    def arrays(self) -> frozenset[tuple[str, int]]:
        """Every array that it has, by key and number of dimensions."""
        arrays = {(level.node.key, len(level.layout.shape)) for output in self.images for level in output.levels}
        if source := self.dataset.xarray:
            arrays |= {(node.key.rpartition("/")[2], len(node.metadata["shape"])) for node in source.coordinates}
            if self.images[0].names:
                arrays.add((bank_axis_name([axis.name for axis in self.images[0].image.axes]), 1))
        return frozenset(arrays)

    def _groups(self) -> list[Node]:
        """Deepest first."""
        attributes = dict(self.dataset.groups)
        for one in self.images:
            attributes[one.image.key] = {**attributes.get(one.image.key, {}), **(one.ome or {})}
        for key in list(attributes):
            while key:
                attributes.setdefault(key := key.rpartition("/")[0], {})
        keys = sorted(attributes, key=len, reverse=True)
        return [Node.group(key, self.zarr_format, ome.versioned(attributes[key], self.zarr_format)) for key in keys]

    def objects(self, provenance: dict[str, Any]) -> dict[str, bytes]:
        """All that is left to write once the chunks are there, in order. The last object makes the output open."""
        nodes, chunks, source = (
            [level.node for one in self.images for level in one.levels],
            dict[str, bytes](),
            self.dataset.xarray,
        )
        first = self.images[0]
        if source:
            for coordinate in source.coordinates:
                node, content = xarray_store.copy_coordinate(source, coordinate, first.image, self.zarr_format)
                nodes.append(node)
                chunks |= content
            if first.names:
                dim = bank_axis_name([axis.name for axis in first.image.axes])
                node, content = xarray_store.stored(dim, np.array(first.names, object), [dim], {}, self.zarr_format)
                nodes.append(node)
                chunks |= content
            nodes.append(Node.group("", self.zarr_format, source.group.attributes))
        elif first.ome:
            nodes += self._groups()
        *members, root = nodes
        root = root._replace(attributes={**root.attributes, PROVENANCE: provenance})
        documents = {key: document for node in members for key, document in node.documents().items()}
        documents |= xarray_store.consolidated(root, members) if source else root.documents()
        return {**chunks, **{key: encode(document) for key, document in documents.items()}}
