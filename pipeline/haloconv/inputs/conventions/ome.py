"""Reads OME-Zarr leniently: images, bioformats2raw collections and plates, of any version. Raises JobError."""

from __future__ import annotations

import itertools
from typing import Any

from haloconv.array_io.files.sharing import parsed_once
from haloconv.array_io.zarr.nodes import ZarrNode, read_node
from haloconv.axes.axis import Axes, Axis
from haloconv.axes.units import Quantity, lookup_unit
from haloconv.base.amounts import format_shape
from haloconv.inputs.conventions.origins import VOXELS, origin_entry, position
from haloconv.inputs.conventions.packing import with_packing
from haloconv.inputs.conventions.scales import CHANNEL_NAME
from haloconv.inputs.model.description import Description
from haloconv.inputs.model.image import Dataset, Image, Placement, choose
from haloconv.settings.input import Input
from haloconv.stores.store import Store, join
from haloconv_workers.core.errors import JobError

KEYS = ("ome", "multiscales", "omero", "plate", "well", "bioformats2raw.layout", "image-label", "labels", "series")


def metadata(node: ZarrNode) -> dict[str, Any]:
    """Version 0.5 keeps its keys under "ome", and earlier ones among the attributes."""
    nested = node.attributes.get("ome")
    return {**node.attributes, **nested} if isinstance(nested, dict) else node.attributes


def _member(store: Store, group: ZarrNode, path: object) -> ZarrNode:
    key = join(group.key, store.inside(str(path) if isinstance(path, int) else path, group.key))
    if (node := read_node(store, key)) is None:
        raise JobError(f"{store.label(group.key)} lists {path}, which isn't there.", "Copy the whole store.")
    return node


def _transform(transforms: Any, ndim: int) -> tuple[list[float], list[float]]:
    """The scale and translation that a list of transformations comes to."""
    scale = [1.0] * ndim
    shift = [0.0] * ndim
    for transform in transforms or ():
        kind = transform.get("type")
        if kind == "sequence":
            factors, moves = _transform(transform.get("transformations"), ndim)
        else:
            if kind in ("scale", "translation") and "path" not in transform and len(transform[kind]) != ndim:
                raise ValueError(f"a {kind} has {len(transform[kind])} values for {ndim} axes")
            factors = transform.get("scale") or [1.0] * ndim
            moves = transform.get("translation") or [0.0] * ndim
        scale = [s * float(f) for s, f in zip(scale, factors)]
        shift = [t * float(f) + float(m) for t, f, m in zip(shift, factors, moves)]
    return scale, shift


def _system_name(end: Any) -> Any:
    """Drafts of 0.6 give a transformation's input and output as names, and later ones as mappings."""
    return end.get("name") if isinstance(end, dict) else end


def _is_scaling(transform: dict[str, Any]) -> bool:
    if transform.get("type") == "sequence":
        return all(map(_is_scaling, transform["transformations"]))
    return transform.get("type") in ("identity", "scale", "translation") and "path" not in transform


def _in_one_system(multiscale: dict[str, Any], level: int) -> dict[str, Any]:
    """Version 0.6 in the terms of earlier ones, with the axes of the coordinate system that the levels lead to.

    Scales and translations are followed on from there, as far as the axes keep their names.
    """
    systems = {system["name"]: system["axes"] for system in multiscale["coordinateSystems"]}
    own = multiscale["datasets"][level].get("coordinateTransformations") or [{}]
    name = _system_name(own[-1].get("output")) or next(iter(systems))
    followed = []
    for transform in multiscale.get("coordinateTransformations") or ():
        target = _system_name(transform.get("output"))
        has_same_axes = [axis["name"] for axis in systems.get(target, ())] == [axis["name"] for axis in systems[name]]
        if _system_name(transform.get("input")) == name and has_same_axes and _is_scaling(transform):
            followed.append(transform)
            name = target
    return {**multiscale, "axes": systems[name], "coordinateTransformations": followed}


def _axes(multiscale: dict[str, Any], omero: Any, scale: list[float], array: ZarrNode) -> Axes:
    shape = array.metadata["shape"]
    declared = multiscale.get("axes") or array.dimension_names or list("tczyx"[-len(shape) :])
    if len(declared) != len(shape):
        raise ValueError(f"it has {len(declared)} axes for an array of {len(shape)} dimensions")
    axes = []
    for entry, size, length in zip(declared, scale, shape):
        entry = entry if isinstance(entry, dict) else {"name": entry}
        axis = Axis.named(entry["name"], entry.get("type"))
        unit = entry.get("unit")
        if isinstance(unit, str) and lookup_unit(unit) and size:
            axis = axis.with_spacing(Quantity(abs(size), unit))
        channels = (omero or {}).get("channels") or ()
        if axis.holds_channels and len(channels) >= length:
            axis = axis._replace(labels=tuple(str(c.get("label", i)) for i, c in enumerate(channels[:length])))
        axes.append(axis)
    return tuple(axes)


def _extras(axes: Axes, placement: Placement) -> dict[str, Any]:
    """The origin and an only channel's name, for outputs in other formats."""
    steps = zip(axes, placement.translation, placement.scale)
    extras = origin_entry(
        position(shift / scale, VOXELS) if axis.kind == "space" and scale > 0 else None for axis, shift, scale in steps
    )
    channels: list[Any] = (placement.omero or {}).get("channels") or []
    if len(channels) == 1 and not any(axis.holds_channels for axis in axes):
        label = channels[0].get("label") if isinstance(channels[0], dict) else None
        extras |= {CHANNEL_NAME: str(label)} if label else {}
    return extras


def image(store: Store, group: ZarrNode, level: int | None, key: str = "") -> Image:
    name = store.label(group.key)
    ome = metadata(group)
    try:
        multiscale = ome["multiscales"][0]
        paths = [dataset["path"] for dataset in multiscale["datasets"]]
    except (LookupError, TypeError):
        raise JobError(f"{name} has no valid multiscales metadata.", "Give the path of one of its arrays.") from None
    if (level or 0) >= len(paths):
        raise JobError(f"{name} has {len(paths)} levels, so no level {level}.", "Count from 0.")
    node = _member(store, group, paths[level or 0])
    others = (
        [read_node(store, join(group.key, store.inside(str(path), group.key))) for path in paths] if not key else []
    )
    array = node.array(store)
    try:
        if "coordinateSystems" in multiscale and "axes" not in multiscale:
            multiscale = _in_one_system(multiscale, level or 0)
        transforms = multiscale["datasets"][level or 0].get("coordinateTransformations") or []
        scale, shift = _transform([*transforms, *(multiscale.get("coordinateTransformations") or [])], len(array.shape))
        axes = _axes(multiscale, ome.get("omero"), scale, node)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise JobError(f"{name} has OME metadata that can't be read ({error}).", "Correct it.") from None
    from_this_level = multiscale | {"datasets": multiscale["datasets"][level or 0 :]}
    placement = Placement(tuple(scale), tuple(shift), from_this_level, ome.get("omero"))
    levels = tuple(tuple(other.metadata["shape"]) for other in others if other and other.is_array)
    description = Description(
        str(multiscale["name"]) if multiscale.get("name") else None, extras=_extras(axes, placement)
    )
    found = Image(array, axes, node.attributes, key, placement=placement, levels=levels, description=description)
    return with_packing(found)


def _own_attributes(group: ZarrNode) -> dict[str, Any]:
    return {key: value for key, value in group.attributes.items() if key not in KEYS}


def _label_notes(store: Store, groups: list[ZarrNode]) -> tuple[str, ...]:
    found = [read_node(store, join(group.key, "labels")) for group in groups]
    names = {str(name) for node in found if node for name in metadata(node).get("labels", ["unnamed"]) or ()}
    return (f"Label images ({', '.join(sorted(names))}) are neither filtered nor copied.",) if names else ()


def _transform_notes(group: ZarrNode, found: Image) -> tuple[str, ...]:
    assert found.placement is not None
    stated = metadata(group)["multiscales"][0].get("coordinateTransformations") or ()
    left = [item for item in stated if item not in found.placement.multiscale["coordinateTransformations"]]
    kinds = ", ".join(sorted({str(item.get("type")) for item in left}))
    return (f"Transformations to other coordinate systems ({kinds}) are neither applied nor copied.",) if left else ()


def _plate(store: Store, root: ZarrNode, spec: Input) -> Dataset:
    plate = metadata(root)["plate"]
    groups = {"": {**_own_attributes(root), "plate": plate}}
    images = []
    fields = []
    try:
        for well in (_member(store, root, entry["path"]) for entry in plate["wells"]):
            key = well.key[len(root.key) :].lstrip("/")
            groups[key] = {"well": metadata(well)["well"]}
            for entry in groups[key]["well"]["images"]:
                fields.append(field := _member(store, well, entry["path"]))
                images.append(image(store, field, spec.level, field.key[len(root.key) :].lstrip("/")))
                groups[images[-1].key] = _own_attributes(field)
    except (LookupError, TypeError) as error:
        raise JobError(
            f"{store.label(root.key)} has plate metadata that can't be read ({error!r}).", "Correct it."
        ) from None
    if not images or len({member.key for member in images}) < len(images):
        raise JobError(f"{store.label(root.key)} lists no field, or one field twice.", "Correct its metadata.")
    notes = _label_notes(store, fields)
    return Dataset(
        "OME-Zarr plate", tuple(images), store.label(root.key), groups, notes=notes, chosen_by=("variable", "level")
    )


def _series(store: Store, root: ZarrNode) -> list[ZarrNode]:
    if "well" in metadata(root):
        return [_member(store, root, entry["path"]) for entry in metadata(root)["well"]["images"]]
    index = read_node(store, join(root.key, "OME"))
    if index and (paths := metadata(index).get("series")):
        return [_member(store, root, path) for path in paths]
    numbered = (read_node(store, join(root.key, str(i))) for i in itertools.count())
    return [node for node in itertools.takewhile(bool, numbered) if node]


def _series_with_shapes(store: Store, root: ZarrNode) -> tuple[list[ZarrNode], dict[str, str]]:
    series = _series(store, root)
    return series, {str(i): format_shape(image(store, node, 0, "-").array.shape) for i, node in enumerate(series)}


def open_ome(store: Store, root: ZarrNode, spec: Input) -> Dataset | None:
    """Open an image, a collection or a plate. Returns None if the group is not OME-Zarr."""
    ome = metadata(root)
    group = root
    if "plate" in ome:
        return _plate(store, root, spec)
    if "multiscales" in ome:
        choose(store.label(root.key), "series", {"0": "the only image"}, spec.series)
    elif "bioformats2raw.layout" in ome or "well" in ome:
        series, shapes = parsed_once(("series", store.label(root.key)), lambda: _series_with_shapes(store, root))
        group = series[int(choose(store.label(root.key), "series", shapes, spec.series))]
    else:
        return None
    if "image-label" in metadata(group):
        raise JobError(
            f"{store.label(group.key)} is a label image, which filtering would ruin.", "Choose the image itself."
        )
    images = (image(store, group, spec.level),)
    groups = {"": _own_attributes(group)}
    notes = _label_notes(store, [group]) + _transform_notes(group, images[0])
    chosen_by = ("variable", "series", "level")
    return Dataset("OME-Zarr image", images, store.label(root.key), groups, notes=notes, chosen_by=chosen_by)
