"""A variable of an xarray store, with its coordinates."""

from __future__ import annotations

import dataclasses
import functools
import itertools

import numpy as np

from haloconv.array_io.zarr import codecs
from haloconv.array_io.zarr.array import Chunks, ZarrArray, in_memory
from haloconv.array_io.zarr.nodes import ZarrNode, read_node
from haloconv.inputs.conventions import cf
from haloconv.inputs.conventions.cf_axes import with_coordinates
from haloconv.inputs.conventions.packing import KEEP_ALL, numbers, with_packing
from haloconv.inputs.model.description import Coordinate, Description
from haloconv.inputs.model.image import Dataset, Image
from haloconv.stores.store import Store, join
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import ceil_div


def _read_coordinate(store: Store, node: ZarrNode) -> Array:
    """All of a small array of any dtype, strings included."""
    array = ZarrArray.of(store, node.key, node.metadata, numeric=False)
    objects = {}
    for index in itertools.product(*(range(ceil_div(n, size)) for n, size in zip(array.shape, array.objects))):
        key = array.object_key(index) if index else join(node.key, "0" if node.zarr_format == 2 else "c")
        with Chunks(array).blaming(index):
            if (content := store.read(key)) is not None:
                is_blosc = not array.sharding and [name for name, _ in array.codec_list()][-1:] == ["blosc"]
                objects[key[len(node.key) + 1 :]] = codecs.whole_blosc(content) if is_blosc else content
    with Chunks(array).blaming((0,) * len(array.shape)):
        return np.asarray(in_memory(array.metadata, objects)[...])


def _is_masked(node: ZarrNode) -> bool:
    """In format 2, xarray keeps _FillValue as the array's fill value."""
    return node.zarr_format == 2 and node.metadata.get("fill_value") is not None


def _coordinate(store: Store, node: ZarrNode) -> Coordinate:
    attributes = {
        key: value for key, value in node.attributes.items() if key not in ("_ARRAY_DIMENSIONS", "_FillValue")
    }
    array = ZarrArray.of(store, node.key, node.metadata, numeric=False)
    if array.dtype.kind in "iuf":
        declared = numbers(node.attributes, "_FillValue")
        fills = [in_memory(array.metadata, {}).fill_value.item()] if _is_masked(node) else declared
        attributes |= {"_FillValue": fills[0]} if fills else {}
    dimensions = tuple(map(str, node.dimension_names or ()))
    read = functools.partial(_read_coordinate, store, node)
    return Coordinate(node.key.rpartition("/")[2], dimensions, array.shape, attributes, read)


def find_coordinates(store: Store, group: ZarrNode, variable: ZarrNode) -> tuple[Coordinate, ...]:
    def find(name: str) -> Coordinate | None:
        node = read_node(store, join(group.key, store.inside(name, variable.key)))
        if not node or not node.is_array or (node.dimension_names is None and node.metadata["shape"]):
            return None
        return _coordinate(store, node)

    name = variable.key.rpartition("/")[2]
    return cf.coordinates_of(name, variable.dimension_names or (), variable.attributes, find)


def _cached(coordinate: Coordinate) -> Coordinate:
    """An axis's own coordinate is needed several times."""
    if coordinate.dimensions != (coordinate.name,):
        return coordinate
    return Coordinate.of(coordinate.name, coordinate.dimensions, coordinate.read(), coordinate.attributes)


def open_variable(
    store: Store, group: ZarrNode, node: ZarrNode, image: Image, found: tuple[Coordinate, ...]
) -> Dataset:
    """`image` as a variable of the xarray store `group`, with the coordinates that were found for it."""
    name = node.key.rpartition("/")[2]
    dimensions = tuple(map(str, node.dimension_names or ()))
    coordinates, notes = cf.usable(found, dict(zip(dimensions, image.array.shape)))
    description = Description(name, dimensions, tuple(map(_cached, coordinates)), file_attributes=group.attributes)
    axes = tuple(
        axis.along(along.read(), along.attributes) if (along := description.along(i)) else axis
        for i, axis in enumerate(image.axes)
    )
    image = dataclasses.replace(image, axes=axes, key=name, description=description)
    image = with_packing(image, *([image.array.fill] if _is_masked(node) else []))
    if _is_masked(node) and image.array.fill == 0:
        note = (
            f"{image.array.name} has the fill value 0, which is Zarr's default. As in xarray, each 0 is taken as a "
            f"hole. If they are data, {KEEP_ALL}"
        )
        image = dataclasses.replace(image, hole_notes=(*image.hole_notes, note))
    return Dataset(
        "xarray variable", (with_coordinates(image),), store.label(group.key), is_xarray_store=True, notes=notes
    )
