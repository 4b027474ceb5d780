"""Loads and checks weights. Raises JobError, naming the file."""

from __future__ import annotations

import hashlib
import math
import os
from typing import NamedTuple

import numpy as np

from haloconv.array_io.readers import read_region
from haloconv.axes.axis import Axes, named_axes
from haloconv.base import limits
from haloconv.base.amounts import format_bytes, format_shape
from haloconv.base.text import decode
from haloconv.base.urls import is_url, redacted
from haloconv.inputs.conventions.packing import unpacked
from haloconv.inputs.formats import table
from haloconv.inputs.formats.table import file_format
from haloconv.inputs.model.reads import Read, paths_of
from haloconv.inputs.opening import find_images
from haloconv.settings.input import Input
from haloconv.steps.weights.kernel_scale import check_no_polynomial, oversampling, with_kernel_scale, with_steps
from haloconv.steps.weights.settings import WeightsSettings
from haloconv.steps.weights.text import parse_matrix
from haloconv_workers.core.errors import HaloconvError, JobError, located
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.stencil import Weights

_DIGESTED_AT_ONCE = 1 << 20


class Loaded(NamedTuple):
    values: Weights
    axes: Axes
    name: str
    is_drawn: bool = False
    """True if the values were computed here, so that another machine may round them differently."""
    has_own_names: bool = False
    """True if the user named the weights' axes, as in xarray. They are then matched to the volume's by name."""
    paths: tuple[str, ...] = ()
    """The files and stores that the weights were read from."""
    oversampling: float | None = None
    """How many of the weights' pixels make one of the image's along the last two axes, if the file says so."""

    @property
    def digest(self) -> str:
        if self.is_drawn:
            return treated_digest(self.values)
        digest = hashlib.sha256(repr(self.values.shape).encode())
        digest.update(np.ascontiguousarray(self.values, self.values.dtype.newbyteorder("<")).view(np.uint8).data)
        return digest.hexdigest()


def treated_digest(weights: Weights) -> str:
    """A digest of about seven digits of each weight, so that machines that round differently agree."""
    digest = hashlib.sha256(repr(weights.shape).encode())
    values = np.ravel(weights).view(np.float64)
    for start in range(0, values.size, _DIGESTED_AT_ONCE):
        # Adding zero makes a negative zero positive.
        mantissas, exponents = np.frexp(values[start : start + _DIGESTED_AT_ONCE] + 0.0)
        digest.update(np.ldexp(mantissas.astype(np.float32).astype("<f8"), exponents).data)
    return digest.hexdigest()


def check_size(shape: Shape) -> None:
    if not shape or not math.prod(shape):
        raise JobError(f"the kernel is {'empty' if shape else 'one number'}.", "Give a list or an array of numbers.")
    if math.prod(shape) > limits.WEIGHTS or max(shape) > limits.WEIGHTS_LENGTH:
        raise JobError(
            f"the kernel is {format_shape(shape)}, over the limit of {limits.WEIGHTS:,} values and "
            f"{limits.WEIGHTS_LENGTH:,} along an axis.",
            "Use smaller ones.",
        )


def _checked(array: Array) -> Array:
    if array.dtype.kind not in "biufc":
        raise JobError(f"the kernel's values are {array.dtype}.", "Give numbers.")
    check_size(array.shape)
    weights: Array = np.asarray(array, np.complex128 if array.dtype.kind == "c" else np.float64)
    if not np.isfinite(weights).all():
        bad = np.argwhere(~np.isfinite(weights))
        raise JobError(
            f"{len(bad)} of the kernel's values are NaN or infinite, the first at {bad[0].tolist()}.", "Replace them."
        )
    return weights


def _from_image(spec: WeightsSettings, name: str) -> Loaded:
    """Read weights from anything that could be a job's input. The readers' own errors name the file."""
    dataset = find_images(Input(**spec.model_dump(include={"path", "hdu", "variable", "storage_options"})))
    image = dataset.images[0]
    header = image.description.fits
    with located(name):
        check_size(image.array.shape)
        check_no_polynomial(header, image.array.shape)
    values = unpacked(read_region(image.array, Region.whole(image.array.shape)), image.unpack)
    with located(name):
        return Loaded(
            _checked(values),
            with_kernel_scale(image.axes, header),
            name,
            has_own_names=bool(image.description.dimensions),
            paths=paths_of(dataset, image),
            oversampling=oversampling(header),
        )


def _from_text(path: str, name: str) -> Loaded:
    with open(path, "rb") as file:
        content = file.read(limits.WEIGHTS_TEXT_BYTES + 1)
    if len(content) > limits.WEIGHTS_TEXT_BYTES:
        raise JobError(
            f"it is over the limit of {format_bytes(limits.WEIGHTS_TEXT_BYTES)} for text.", "Save it as .npy."
        )
    try:
        text = decode(content).text
    except ValueError:
        raise JobError(f"it is not Zarr, text, or one of {table.NAMES}.", "Save it as one of them.") from None
    return Loaded(_checked(parse_matrix(text)), named_axes(None, 2), name, paths=(path,))


def _from_file(spec: WeightsSettings, path: str, name: str) -> Loaded:
    if os.path.exists(path) and not os.path.isdir(path) and not os.path.isfile(path):
        raise JobError("it is a pipe or a device, not a file.", "Save the kernel to a file.", name)
    if is_url(path) or os.path.isdir(path) or ".zip" in path.lower() or file_format(path):
        return _from_image(spec, name)
    with located(name):
        return _from_text(path, name)


def _named(loaded: Loaded, dims: tuple[str, ...] | None) -> Loaded:
    if dims is None:
        return loaded
    if not len(dims) == len({dim.lower() for dim in dims}) == loaded.values.ndim:
        raise JobError(f"the kernel has {loaded.values.ndim} dimensions.", "Give that many different names in dims.")
    return loaded._replace(
        axes=tuple(axis._replace(name=dim) for axis, dim in zip(loaded.axes, dims)), has_own_names=True
    )


def _load(spec: WeightsSettings, where: str) -> Loaded:
    if spec.path is None:
        axes = with_steps(named_axes(None, spec.values.ndim), spec.coordinate_steps)
        return _named(Loaded(_checked(spec.values), axes, "the kernel"), spec.dims)

    name = redacted(spec.path)
    try:
        loaded = _from_file(spec, spec.path, name)
    except OSError as error:
        remedy = "Check the path, which is relative to the job file."
        raise JobError(f"{error.strerror}.", remedy, f"{where}: {name}") from None
    except HaloconvError as error:
        raise JobError(error.cause, error.remedy, error.where).within(where) from None
    with located(f"{where}: {name}"):
        return _named(loaded, spec.dims)


def load_weights(spec: WeightsSettings, where: str, reads: list[Read]) -> Loaded:
    """Load weights from their file or their values, and add their sources to `reads`. `where` names their key."""
    with located(where):
        loaded = _load(spec, where)
    reads.append(Read("steps", "the kernel", (*loaded.paths, *spec.sources), spec.unseen))
    return loaded
