"""An OME-Zarr image or plate, with a pyramid if the input has one or the job asks for one."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from haloconv.array_io.zarr.nodes import ZarrNode
from haloconv.inputs.collection import Collection
from haloconv.inputs.conventions.origins import ORIGIN
from haloconv.inputs.conventions.scales import CHANNEL_NAME
from haloconv.inputs.model.description import Selected
from haloconv.inputs.model.image import Dataset
from haloconv.outputs.arrangement import Arrangement
from haloconv.outputs.formats import ome_metadata
from haloconv.outputs.formats.ome_metadata import Ruler
from haloconv.outputs.formats.protocol import ZarrFormat, documents_of
from haloconv.outputs.formats.windows import sampled_windows
from haloconv.outputs.image import ImageRequest, Level, OutputImage
from haloconv.outputs.losses import holding
from haloconv.outputs.pyramid import all_halvings, halvings, inherited_levels
from haloconv.settings.output import Output
from haloconv.stores.store import join
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.region import Shape, ceil_div


def _levels(request: ImageRequest, arrangement: Arrangement, rulers: list[Ruler]) -> tuple[list[Level], list[Shape]]:
    """The levels of the pyramid, and the size of each level's voxel in voxels of the full level."""
    axes = request.axes_with_input_spacing(arrangement)
    layout = request.layout(arrangement)._replace(separator="/")
    names = ome_metadata.axis_names(axes)
    unhalved = (1,) * len(axes)
    sizes = ome_metadata.voxel_sizes(rulers)
    if request.spec.pyramid:
        steps = halvings(layout.shape, axes, sizes, request.spec.pyramid)
    else:
        steps = list(itertools.islice(all_halvings(layout.shape, axes, sizes), inherited_levels(request.image) - 1))
    order = arrangement.order
    levels = []
    factors = [unhalved]
    for number, halving in enumerate([unhalved, *steps]):
        if number:
            layout = layout.resized(tuple(map(ceil_div, layout.shape, halving)))
            factors.append(tuple(map(operator.mul, factors[-1], halving)))
        key = join(request.image.key, str(number))
        levels.append(
            request.level(key, layout.permuted(order), [names[i] for i in order], tuple(halving[i] for i in order))
        )
    return levels, factors


def _needs_display_range(request: ImageRequest) -> bool:
    """Tell if the display windows must be found from the result.

    A result that keeps the input's scale keeps its windows. Without any, unsigned integers show their whole range.
    """
    placement = request.image.placement
    channels = (placement and placement.omero and placement.omero.get("channels")) or [{}]
    merges_channels = any(request.image.axes[axis].holds_channels for axis in request.result_grid.changed_axes)
    has_windows = all(entry.get("window") for entry in channels) and not merges_channels
    return not request.keeps_value_range or (not has_windows and request.dtype.kind != "u")


def _with_windows(images: Sequence[OutputImage]) -> Sequence[OutputImage]:
    wanting = [output for output in images if output.needs_display_range]
    if not wanting:
        return images
    kinds = [axis["type"] for axis in wanting[0].metadata["multiscales"][0]["axes"]]
    channel_axis = kinds.index("channel") if "channel" in kinds else None
    windows = sampled_windows([output.levels[0] for output in wanting], channel_axis)

    def with_windows(output: OutputImage) -> OutputImage:
        count = 1 if channel_axis is None else output.levels[0].array.shape[channel_axis]
        return output._replace(metadata=ome_metadata.with_windows(output.metadata, windows[:count]))

    return [with_windows(output) if output.needs_display_range else output for output in images]


def _groups(dataset: Dataset, images: Sequence[OutputImage]) -> list[ZarrNode]:
    """The output's groups, deepest first, so the root is last."""
    attributes = dict(dataset.groups)
    if isinstance(dataset, Collection):
        attributes = {"": {"bioformats2raw.layout": 3}, "OME": {"series": [output.image.key for output in images]}}
    for output in images:
        inherited = attributes.get(output.image.key, {})
        kept = {name: value for name, value in inherited.items() if name not in output.attributes.common}
        attributes[output.image.key] = kept | output.attributes.nested() | output.metadata
    for key in list(attributes):
        while key:
            key = key.rpartition("/")[0]
            attributes.setdefault(key, {})
    zarr_format = images[0].levels[0].layout.zarr_format
    keys = sorted(attributes, key=len, reverse=True)
    return [ZarrNode.group(key, zarr_format, ome_metadata.versioned(attributes[key], zarr_format)) for key in keys]


def suits_ome_zarr(request: ImageRequest) -> bool:
    """Tell if OME-Zarr is worth suggesting: the result has calibrated axes that it can hold, and is no map."""
    description = request.selected.description
    try:
        ome_metadata.axis_order(request.result_axes)
    except JobError:
        return False
    is_calibrated = any(axis.spacing or axis.labels for axis in request.selected.axes)
    return is_calibrated and not (description.georeference or description.coordinates or description.fits)


class OmeZarr(ZarrFormat):
    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        return spec.format == "ome-zarr" or bool(dataset.images[0].placement or spec.pyramid)

    def name(self, images: Sequence[OutputImage]) -> str:
        version = ome_metadata.VERSIONS[images[0].levels[0].layout.zarr_format]
        key = images[0].image.key
        return f"OME-Zarr {version} {'plate' if '/' in key else 'collection' if key else 'image'}"

    def held(self, request: ImageRequest) -> Selected:
        extras = [ORIGIN] if request.result_names else [ORIGIN, CHANNEL_NAME]
        return holding(request.selected, "attributes", "fits", "voxel sizes", "channel names", extras=extras)

    def arrange(self, request: ImageRequest) -> OutputImage:
        if not isinstance(request.dataset, Collection) and not request.image.placement:
            # An xarray variable has its name as its key, but one image is the root of its store.
            request = dataclasses.replace(request, image=dataclasses.replace(request.image, key=""))
        request.refuse_attributes(("ome", *ome_metadata.OME_KEYS).__contains__, "OME-Zarr")
        image = request.image
        names = request.result_names
        channel_axis = next((i for i, axis in enumerate(image.axes) if axis.holds_channels), None)
        arrangement = Arrangement((), len(names), channel_axis if names else None)
        axes = request.axes_with_input_spacing(arrangement)
        rulers = [*map(Ruler, axes[: len(axes) - len(image.axes)]), *ome_metadata.rulers(request.result_grid)]
        with located(request.where("output.pyramid" if request.spec.pyramid else "input")):
            arrangement = arrangement._replace(order=ome_metadata.axis_order(axes))
            levels, factors = _levels(request, arrangement, rulers)
            metadata = ome_metadata.image_metadata(request.result_grid, rulers, arrangement.order, factors, names)
        return request.arranged(arrangement, levels, metadata)._replace(
            needs_display_range=_needs_display_range(request)
        )

    def finish(self, dataset: Dataset, images: Sequence[OutputImage], attributes: dict[str, Any]) -> dict[str, bytes]:
        *groups, root = _groups(dataset, _with_windows(images))
        arrays = [level.node for output in images for level in output.levels]
        return documents_of([*arrays, *groups, root.with_attributes(attributes)])
