"""The keys that name weights, and their treatments."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator, TypeAdapter, ValidationInfo, WithJsonSchema, model_validator
from pydantic.json_schema import SkipJsonSchema

from haloconv.axes.per_axis import is_list
from haloconv.axes.units import Quantity
from haloconv.base import limits
from haloconv.base.python_arrays import is_array, mapped_file
from haloconv.settings.fields import (
    Angle,
    AnyCase,
    Length,
    Location,
    Model,
    NameOrIndex,
    OptionalLengths,
    Options,
    Spacings,
    axis_key,
    dumped,
    from_foreign,
    length,
    number,
    plain,
    shown,
)
from haloconv.steps.weights.optics_settings import Optics
from haloconv_workers.core.errors import JobError


def _values(value: Any) -> Any:
    if value is None:
        return None
    try:
        array = np.array(value.get() if hasattr(value, "__cuda_array_interface__") else value)
    except ValueError:
        raise JobError("the kernel is ragged.", "Give every row the same length.") from None
    if array.dtype.kind in "UO":
        array = np.array([number(item) for item in array.ravel().tolist()]).reshape(array.shape)
    array.flags.writeable = False
    return array


def _sources(value: Any) -> dict[str, Any]:
    """The keys that say where an array from Python is read from."""
    is_in_memory = type(value) is np.ndarray and not mapped_file(value)
    if is_in_memory or not is_array(value) or hasattr(value, "__cuda_array_interface__"):
        return {}
    # Imported here, since most weights have no use for Dask's arrays.
    from haloconv.inputs.formats.python import sources_of

    return {key: found for key, found in zip(("sources", "unseen"), sources_of(value)) if found}


def _coordinate_steps(labelled: Any) -> dict[str, Any]:
    """The key for a DataArray's voxel sizes, if it has any."""
    # Imported here, since most weights are no DataArray.
    from haloconv.inputs.conventions.labelled import axes_of

    spacings = [axis.spacing for axis in axes_of(labelled)] if hasattr(labelled, "coords") else []
    return {"coordinate_steps": tuple(size and str(size) for size in spacings)} if any(spacings) else {}


def _background(value: Any) -> float | str | None:
    word = value.strip().lower() if isinstance(value, str) else None
    if value is None or word in ("median", "border"):
        return word
    with contextlib.suppress(ValueError):
        if math.isfinite(number(value)):
            return number(value)
    raise JobError(f"expected median, border or a number, got {shown(value)}.")


def _channels(value: Any, info: ValidationInfo) -> Any:
    if value is None:
        return None
    if not isinstance(value, Mapping) and not is_list(value):
        raise JobError(f"expected a list of kernels, or a mapping from channel names, got {shown(value)}.")
    kind = dict[int | str, WeightsSettings] if isinstance(value, Mapping) else tuple[WeightsSettings, ...]
    return TypeAdapter(kind).validate_python(value if isinstance(value, Mapping) else list(value), context=info.context)


def _sets(value: Any, info: ValidationInfo) -> Any:
    if value is None:
        return None
    if not is_list(value):
        raise JobError(f"expected a list of kernels, got {shown(value)}.")
    if len(value) > limits.SETS:
        raise JobError(f"there are {len(value):,} sets, over the limit of {limits.SETS:,}.", "Give fewer.")
    return TypeAdapter(tuple[WeightsSettings, ...]).validate_python(list(value), context=info.context)


def _dumped_weights(value: Any) -> Any:
    """Nested weights as the keys that were given. Older pydantic can't dump a model whose class it hasn't built yet."""
    if isinstance(value, Mapping):
        return {key: dumped(entry) for key, entry in value.items()}
    return None if value is None else dumped(value)


_AS_GIVEN = PlainSerializer(_dumped_weights)


def _positions(value: Any) -> dict[int | str, tuple[float | Quantity, ...]] | None:
    if value is None:
        return None
    lists = {key: from_foreign(item) for key, item in value.items()} if isinstance(value, Mapping) else {}
    if not lists or not all(is_list(item) and len(item) for item in lists.values()):
        raise JobError(f"expected a list for each axis, as in {{z: [0um, 200um]}}, got {shown(value)}.")
    return {axis_key(key): tuple(map(length, item)) for key, item in lists.items()}


def _pair(value: Any) -> tuple[float | Quantity, ...]:
    value = from_foreign(value)
    if not is_list(value) or len(value) != 2:
        raise JobError(f"expected two sizes, as in [3, 5], got {shown(value)}.")
    return tuple(map(length, value))


def _widths(value: Any) -> tuple[float | Quantity, ...]:
    value = from_foreign(value)
    return _pair(value if is_list(value) else [value, value])


class EllipticalGaussian(Model):
    fwhm: Annotated[
        Any,
        PlainValidator(_widths),
        PlainSerializer(plain),
        WithJsonSchema({"type": ["array", "number", "string"], "title": "size or list"}),
    ]
    """The full widths at half maximum, as `[major, minor]`, or one for both."""
    angle: Angle = 0.0
    """The direction of the major axis, from x toward y, as in `30deg`."""


class WeightsSettings(Model):
    """Weights are given as a nested list, as a path, or with these keys."""

    path: Location | None = None
    """A file that holds the kernel: `.npy`, Zarr, TIFF, FITS, HDF5 or [text](kernels.md#text-files)."""
    values: Annotated[Any, PlainValidator(_values), PlainSerializer(plain), WithJsonSchema({"type": "array"})] = None
    """The kernel itself, as a nested list."""
    sources: SkipJsonSchema[tuple[str, ...]] = ()
    """The paths that an array given as `values` was read from. They are found while it is copied."""
    unseen: SkipJsonSchema[str | None] = None
    """Why the array in `values` may have other sources too."""
    dims: tuple[str, ...] | None = None
    """Names for the kernel's axes, which are then matched to the image's by name. By default a DataArray, netCDF and
    Zarr give their own."""
    coordinate_steps: SkipJsonSchema[tuple[str | None, ...] | None] = None
    """The voxel sizes that the coordinates of a DataArray give."""
    disk: Length | None = None
    """A radius. The kernel averages the voxels within it."""
    annulus: Annotated[Any, PlainValidator(_pair), PlainSerializer(plain), WithJsonSchema({"type": "array"})] | None = (
        None
    )
    """Two radii, as `[inner, outer]`. The kernel averages the voxels beyond the first and within the second."""
    gaussian: EllipticalGaussian | None = None
    """An [elliptical Gaussian](kernels.md#shapes) in a plane."""
    optics: Optics | None = None
    """A microscope's PSF, [computed from its optics](deconvolution.md#psfs)."""
    hdu: NameOrIndex = None
    """Which HDU to read from a FITS file, by number or name."""
    variable: str | None = None
    """Which array to read from a Zarr group or an HDF5 file."""
    storage_options: Options
    """For a URL: the options that fsspec gets. They are never stored."""
    channels: Annotated[Any, PlainValidator(_channels), _AS_GIVEN, WithJsonSchema({"type": ["array", "object"]})] = None
    """One kernel for each channel: a list, or a mapping from channel names. The keys beside it apply to all of them."""
    channel_axis: NameOrIndex = None
    """The axis along which the file has one kernel for each channel. If both files name their channels, they are paired
    by name."""
    positions: Annotated[
        Any, PlainValidator(_positions), PlainSerializer(plain), WithJsonSchema({"type": "object"})
    ] = None
    """For [kernels that vary](kernels.md#kernels-that-vary): where the `sets` lie along each axis, as in `{z: [0um,
    200um]}`."""
    sets: Annotated[Any, PlainValidator(_sets), _AS_GIVEN, WithJsonSchema({"type": "array"})] = None
    """One kernel for each of the `positions`. The keys beside it apply to all of them."""
    beads: bool = False
    """The file is a raw image of beads, and [the PSF is measured from them](deconvolution.md#psfs)."""
    background: Annotated[Any, PlainValidator(_background), WithJsonSchema({"type": ["number", "string"]})] = None
    """What to subtract: a number, the `median`, or the median of the `border`. Negative results become 0."""
    center: Annotated[Literal["peak", "centroid", "middle"], AnyCase] | None = None
    """Pad the kernel so that this point is in the middle: to the nearest voxel, or exactly if it is resampled. `middle`
    says that a PSF is meant to be off centre."""
    resample: bool | None = None
    """Whether to [resample the kernel](kernels.md#voxel-sizes) to the image's voxels, keeping its sum. By default that
    is done if both sizes are known, and differ by over 2%."""
    voxel_size: Spacings = None
    """The kernel's own voxel size, if its file has none or a wrong one."""
    skewed: bool | None = None
    """For a [skewed stack](resampling.md#steps-before-deskew): `false` says that the PSF is upright, and skews it. By
    default it is taken to be skewed already, and a deconvolution refuses one that doesn't look so."""
    crop: OptionalLengths = None
    """Keep at most this much of the middle."""
    normalize: bool = False
    """Scale the kernel to a sum of 1."""
    squared: bool = False
    """Square each weight, to [filter an image of variances](kernels.md#variances)."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, data: Any) -> Any:
        if isinstance(data, cls):
            return data
        keys = (
            data if isinstance(data, Mapping) else {"path" if isinstance(data, str | os.PathLike) else "values": data}
        )
        keys = {**_sources(keys.get("values")), **keys}
        dims = getattr(keys.get("values"), "dims", None)
        if not isinstance(dims, tuple):
            return keys
        return {"dims": tuple(map(str, dims)), **_coordinate_steps(keys["values"]), **keys}

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.path, self.values, self.channels, self.sets, *self._shapes)) != 1:
            raise JobError("give exactly one of path, values, channels, sets, disk, annulus, gaussian and optics.")
        if (self.positions is None) != (self.sets is None):
            raise JobError("positions and sets go together.", "Give both or neither.")
        if self.sets is not None:
            self._check_sets()
        by_channel = self.channels.values() if isinstance(self.channels, Mapping) else self.channels or ()
        entries = (*by_channel, *(self.sets or ()))
        if any(entry.inheriting(self).squared != self.squared for entry in entries):
            raise JobError("squared applies to all channels or sets at once.", "Give it beside channels or sets.")
        if self.beads and (self.is_named or self.background is not None):
            raise JobError("beads is for a measured image, and finds its background.", "Leave one of the keys out.")
        if self.skewed is not None and self.is_named:
            raise JobError("skewed is for a measured PSF.", "Leave it out.")
        return self

    def _check_sets(self) -> None:
        if len(self.sets) != (count := math.prod(map(len, self.positions.values()))):
            raise JobError(f"there are {len(self.sets)} sets for {count} positions.", "Give one for each.")
        is_nested = any(entry.sets or entry.channels or entry.channel_axis is not None for entry in self.sets)
        if is_nested or self.channel_axis is not None:
            raise JobError("each set is one array.", "Give channels on the outside, and positions for each channel.")

    def inheriting(self, outer: WeightsSettings) -> WeightsSettings:
        """These settings, with the keys that `outer` gives for all its channels or sets. Their own keys win."""
        inherited = outer.model_fields_set - self.model_fields_set - {"channels", "positions", "sets"}
        return self.model_copy(update={key: getattr(outer, key) for key in inherited})

    @property
    def _shapes(self) -> tuple[Any, ...]:
        return self.disk, self.annulus, self.gaussian, self.optics

    @property
    def is_named(self) -> bool:
        """True if the weights are a shape that is drawn on the volume's voxels."""
        return any(shape is not None for shape in self._shapes)
