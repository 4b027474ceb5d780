"""Describes a job's inputs as plain data, for its fingerprint."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from haloconv.array_io.files.array import FileArray
from haloconv.axes.axis import Axis
from haloconv.inputs.conventions.origins import ORIGIN
from haloconv.inputs.inventory import digest
from haloconv.inputs.model.description import Coordinate
from haloconv.inputs.model.image import Dataset, Image
from haloconv.inputs.opening import Sources

_SAMPLED_IMAGES = 8
_STATISTICS_SIDECAR = ".aux.xml"
"""Viewers write their statistics into this sidecar. What haloconv reads from it is described by value."""


def _sampled_in(dataset: Dataset) -> list[bool]:
    stride = max(1, len(dataset.images) // _SAMPLED_IMAGES)
    return [index % stride == 0 for index in range(len(dataset.images))]


def sampled_images(sources: Sources) -> list[bool]:
    """For each image, whether the fingerprint has a sample of it. Of a plate or a collection, only a few have one."""
    return [is_sampled for dataset in (sources.main, *sources.extras.values()) for is_sampled in _sampled_in(dataset)]


def take_samples(sources: Sources) -> list[Any]:
    """For each image, a sample of its content, or else its shape and dtype. Raises OSError."""
    return [
        image.array.identity() if is_sampled else [image.array.shape, image.array.dtype.name]
        for image, is_sampled in zip(sources.images, sampled_images(sources))
    ]


def stored_form(image: Image) -> list[Any]:
    """How an image's array is stored, apart from its values."""
    array = image.array
    return [array.shape, array.dtype.name, getattr(array, "metadata", None), getattr(array, "member", None)]


def _array(image: Image) -> dict[str, Any]:
    array = image.array
    return {"key": image.key, "shape": array.shape, "dtype": array.dtype.name, "storage": digest(stored_form(image))}


def _selection(image: Image) -> dict[str, Any]:
    return {
        str(axis): {"start": chosen.start, "stop": chosen.stop, "step": chosen.step}
        if isinstance(chosen, range)
        else chosen
        for axis, chosen in sorted(image.selected.items())
    }


def _axis(axis: Axis) -> dict[str, Any]:
    stated = {
        "name": axis.name,
        "kind": axis.kind,
        "voxel_size": axis.spacing,
        "labels": axis.labels,
        "skew": axis.skew and axis.skew._asdict(),
    }
    return {key: value for key, value in stated.items() if value}


def _values(image: Image) -> dict[str, Any]:
    unpack = image.unpack
    packing = {"nodata": unpack.nodata, "scale": unpack.scale, "offset": unpack.offset, "valid": unpack.valid}
    return packing | {"units": image.attributes.get("units")}


def _coordinate(image: Image, coordinate: Coordinate) -> dict[str, Any]:
    described = {"dimensions": coordinate.dimensions, "attributes": coordinate.attributes}
    # Curvilinear coordinates are as large as a plane. In the image's own file, the sample and the listing cover them.
    if len(coordinate.shape) > 1 and isinstance(image.array, FileArray):
        return described
    values = np.asarray(coordinate.read())
    content = repr(values.tolist()).encode() if values.dtype.kind in "OT" else values.tobytes()
    return described | {"dtype": values.dtype.str, "sha256": hashlib.sha256(content).hexdigest()}


def _position(image: Image) -> dict[str, Any]:
    description = image.description
    stated = {
        "coordinates": {coordinate.name: _coordinate(image, coordinate) for coordinate in description.coordinates},
        "map": description.georeference and description.georeference._asdict(),
        "fits": description.fits and description.fits.by_keyword(),
        "origin": description.extras.get(ORIGIN),
        "scale": image.placement and image.placement.scale,
        "translation": image.placement and image.placement.translation,
        "transformations": image.placement and image.placement.multiscale.get("coordinateTransformations"),
    }
    return {key: value for key, value in stated.items() if value}


def telling_sidecars(image: Image) -> list[str]:
    """The sidecars that are written only when the image's values or position change."""
    return [path for path in image.sidecars if not path.endswith(_STATISTICS_SIDECAR)]


def _file_digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_inputs(sources: Sources, samples: Sequence[Any]) -> dict[str, Any]:
    """The parts of a fingerprint that describe the inputs. Most have one entry for each image. Raises OSError."""
    images = sources.images
    return {
        "arrays": list(map(_array, images)),
        "extra_inputs": list(sources.extras),
        "sample": digest(samples),
        "sidecars": [_file_digest(path) for image in images for path in telling_sidecars(image)],
        "selection": list(map(_selection, images)),
        "axes": [list(map(_axis, image.axes)) for image in images],
        "values": list(map(_values, images)),
        "position": list(map(_position, images)),
    }
