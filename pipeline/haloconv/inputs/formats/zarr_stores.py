"""Finds the image in a Zarr store. Raises JobError."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

from haloconv.array_io.zarr.nodes import ZarrNode, children, read_node
from haloconv.axes.axis import named_axes
from haloconv.base.amounts import format_shape
from haloconv.inputs.conventions import cf, fits_axes, ome, xarray_stores
from haloconv.inputs.conventions.axis_tags import tagged_axes
from haloconv.inputs.conventions.cf_axes import with_coordinates
from haloconv.inputs.conventions.packing import with_packing
from haloconv.inputs.model.description import Card, Description, FitsHeader
from haloconv.inputs.model.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv.stores.opening import store_of
from haloconv.stores.store import LEDGER, Store
from haloconv_workers.core.errors import JobError

_JOINABLE = {".nc": "netCDF", ".nc4": "netCDF", ".fits": "FITS"}
"""The suffixes of files that a user may expect to be read as a folder, as TIFF files are."""
_SEARCH_DEPTH = 4
_MOST_CANDIDATES = 2000


def _plain(image: Image) -> Dataset:
    """An array on its own. Its attributes may still hold a map's transform, a FITS header or ilastik's axes."""
    image = with_packing(image)
    attributes = image.attributes
    if isinstance(values := attributes.get("fits_header"), dict):
        header = FitsHeader(tuple(Card(*item) for item in values.items()))
        axes = fits_axes.understood_axes(image.axes, values)
        image = dataclasses.replace(image, axes=axes, description=Description(fits=header))
    elif all(names := tuple(axis.name or "" for axis in image.axes)):
        image = with_coordinates(dataclasses.replace(image, description=Description(dimensions=names)))
    else:
        image = dataclasses.replace(image, axes=tagged_axes(attributes, image.axes))
    return Dataset("Zarr array", (image,), image.array.paths()[0])


def _array(store: Store, node: ZarrNode, parent: tuple[Store, ZarrNode, ZarrNode] | None, in_group: bool) -> Dataset:
    """`parent` is the enclosing group's store and node, and this array's node there."""
    array = node.array(store)
    axes = named_axes(node.dimension_names, len(array.shape))
    image = Image(array, axes, node.attributes)
    if parent:
        outer, group, member = parent
        multiscales = ome.metadata(group).get("multiscales")
        with contextlib.suppress(LookupError, TypeError, ValueError):
            # One level of an OME-Zarr image is a plain array, but its channel axis is still not to be filtered.
            paths = [str(dataset["path"]) for dataset in (multiscales or [])[0]["datasets"]]
            level = ome.image(outer, group, paths.index(member.key.rpartition("/")[2]))
            return Dataset("Zarr array", (with_packing(dataclasses.replace(image, axes=level.axes)),), array.paths()[0])
        if axes and all(axis.name for axis in axes):
            coordinates = xarray_stores.find_coordinates(outer, group, member)
            if in_group or coordinates:
                return xarray_stores.open_variable(outer, group, member, image, coordinates)
    return _plain(image)


def _enclosing(spec: Input, node: ZarrNode) -> tuple[Store, ZarrNode, ZarrNode] | None:
    folder, _, name = spec.path.rpartition("/")
    # The parent may be a bucket or a folder that is closed to us, and then the array stands alone.
    with contextlib.suppress(JobError, OSError):
        if folder.strip("/") and not folder.endswith(":/") and "?" not in name:
            outer = store_of(spec, folder)
            if (group := read_node(outer)) and not group.is_array:
                return outer, group, node._replace(key=name)
    return None


def _candidates(store: Store, group: ZarrNode, depth: int) -> Iterator[tuple[ZarrNode, str]]:
    """Arrays that aren't coordinates of others, and OME-Zarr images."""
    members = list(children(store, group))
    described = {
        name for node in members if node.is_array for name in cf.referenced(node.dimension_names or (), node.attributes)
    }
    for node in members:
        if node.is_array:
            if node.key.rpartition("/")[2] not in described and node.metadata["shape"]:
                dtype = node.metadata.get("data_type") or node.metadata.get("dtype")
                yield (
                    node,
                    f"{format_shape(node.metadata['shape'])} {dtype['name'] if isinstance(dtype, dict) else dtype}",
                )
        elif {"multiscales", "plate", "bioformats2raw.layout"} & ome.metadata(node).keys():
            yield node, "OME-Zarr"
        elif depth:
            yield from _candidates(store, node, depth - 1)


def _root(store: Store) -> ZarrNode:
    root = read_node(store)
    # The first bioformats2raw put its store in a subfolder.
    root = root or (read_node(store, "data.zarr") if store.size("METADATA.ome.xml") is not None else None)
    if root:
        return root
    names = store.names()
    if LEDGER in names:
        raise JobError(f"{store.name} is an unfinished haloconv output.", "Run its job to the end first.")
    if suffix := next((own for own in _JOINABLE if any(name.endswith(own) for name in names)), None):
        raise JobError(
            f"{store.name} is a folder of {_JOINABLE[suffix]} files.",
            f"Give one of them, or the pattern {store.label(f'*{suffix}')}. With a pattern, set join to a coordinate "
            "such as time, or put {name} in the output's path.",
        )
    inner = [name for name in names if name.endswith(".zarr")]
    hint = (
        f"Did you mean {store.label(inner[0])}?"
        if inner
        else "Check the path. Those in a job file start at its folder."
    )
    state = "holds no Zarr metadata" if names else "does not exist, or is empty"
    raise JobError(f"{store.name} {state}.", hint)


def open_zarr(store: Store, spec: Input) -> Dataset:
    root = _root(store)
    if root.is_array:
        return _array(store, root, _enclosing(spec, root), in_group=False)
    if spec.variable is None and (dataset := ome.open_ome(store, root, spec)):
        return dataset
    node = spec.variable and read_node(store, store.inside(f"{root.key}/{spec.variable}".strip("/"), "variable"))
    if not node:
        found = list(itertools.islice(_candidates(store, root, _SEARCH_DEPTH), _MOST_CANDIDATES))
        key = choose(store.name, "variable", {n.key: what for n, what in found}, spec.variable)
        node = next(n for n, _ in found if n.key == key)
    if node.is_array:
        group = read_node(store, node.key.rpartition("/")[0])
        dataset = _array(store, node, (store, group, node) if group else None, in_group=True)
    elif not (dataset := ome.open_ome(store, node, spec)):
        raise JobError(f"{store.label(node.key)} is a group.", "Choose an array in it.")
    return dataclasses.replace(dataset, root=store.name)
