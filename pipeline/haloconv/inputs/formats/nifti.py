"""NIfTI-1 and NIfTI-2, plain or gzipped. The axes are in the order of storage, which is the reverse of nibabel's."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from haloconv.axes.axis import Axis
from haloconv.base import limits, patterns
from haloconv.base.amounts import format_bytes
from haloconv.base.extras import require
from haloconv.inputs.conventions.origins import origin_entry, position
from haloconv.inputs.conventions.scales import voxel_size
from haloconv.inputs.formats.plain_or_gzipped import content_start, open_content, raw_values
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.model.description import Description
from haloconv.inputs.model.image import Dataset, Image
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.steps.unpack import Unpack

_NAMES = ("x", "y", "z", "t", "c", "axis5", "axis6")
_NIFTI_2 = (b"n+2\0", b"ni2\0")
_TIME_UNITS = {"sec": "s", "msec": "ms", "usec": "us"}


def _axes(header: Any) -> list[Axis]:
    """With x first."""
    length_unit, time_unit = header.get_xyzt_units()
    units = ["mm" if length_unit == "unknown" else length_unit] * 3 + [_TIME_UNITS.get(time_unit), None, None, None]
    return [
        Axis.named(name, "channel" if i > 3 else None)._replace(spacing=voxel_size(size, unit))
        for i, (name, size, unit) in enumerate(zip(_NAMES, header.get_zooms(), units))
    ]


def _placement(header: Any, axes: Sequence[Axis]) -> dict[str, Any]:
    """The affine as a description's extras. One that neither turns nor mirrors the image is an origin."""
    if not header["sform_code"] and not header["qform_code"]:
        return {}
    affine = header.get_best_affine()
    sizes = header["pixdim"][1:4]
    if not np.allclose(affine[:3, :3], np.diag(sizes), rtol=1e-5, atol=1e-6 * sizes.max()):
        return {"NIfTI affine": affine.tolist()}
    moves = dict(zip("xyz", affine[:3, 3]))
    return origin_entry(axis.spacing and position(moves.get(str(axis.name)), axis.spacing.unit) for axis in axes)


def _check_extensions(nibabel: Any, path: str) -> None:
    """Parse the header from a limited start of the file, since nibabel reads whatever an extension claims."""
    with open_content(path) as file:
        start = file.read(nibabel.Nifti2Header.single_vox_offset)
        kind = nibabel.Nifti2Header if start[4:8] in _NIFTI_2 else nibabel.Nifti1Header
        has_extensions = start[kind.sizeof_hdr :][:1].strip(b"\0")
        if not has_extensions:
            return
        start += file.read(limits.HEADER_BYTES)
    try:
        kind.from_fileobj(io.BytesIO(start), check=False)
    except nibabel.spatialimages.HeaderDataError:
        raise JobError(
            f"{path} has header extensions that are damaged, or over the limit of {format_bytes(limits.HEADER_BYTES)}.",
            "Check what wrote it.",
        ) from None


def _open_dataset(spec: Input) -> Dataset:
    nibabel = require("nibabel", "nifti", "A NIfTI file")
    _check_extensions(nibabel, spec.path)
    try:
        file = nibabel.load(spec.path, mmap=False)
    except nibabel.filebasedimages.ImageFileError as error:
        raise JobError(f"{spec.path} can't be read ({error}).", "End its name in .nii or .nii.gz.") from None
    if not isinstance(file, nibabel.Nifti1Pair):
        raise JobError(f"{spec.path} is a {type(file).__name__}, whose values lie on no grid.", "Choose a volume.")
    stored = file.dataobj
    # A vector at each voxel has the shape x, y, z, 1, n.
    kept = [(axis, n) for i, (axis, n) in enumerate(zip(_axes(file.header), stored.shape)) if i < 3 or n > 1]
    axes, shape = zip(*reversed(kept))
    dtype = stored.dtype
    if dtype.names:
        axes += (Axis("rgb" if any(axis.name == "c" for axis in axes) else "c", "channel", labels=dtype.names),)
        shape += (len(dtype.names),)
        dtype = np.dtype(np.uint8)
    array = raw_values(stored.file_like, "NIfTI", tuple(map(int, shape)), dtype, stored.offset)
    notes = []
    if file.header.get_xyzt_units()[0] == "unknown" and spec.voxel_size is None:
        notes.append(f"{spec.path} has no unit for its voxel size, so mm is assumed. input.voxel_size overrides that.")
    description = Description(patterns.stem(spec.path), extras=_placement(file.header, axes))
    image = Image(array, axes, unpack=Unpack((), float(stored.slope), float(stored.inter)), description=description)
    return Dataset("NIfTI", (image,), spec.path, notes=tuple(notes), chosen_by=())


def _recognises(path: str, head: bytes) -> bool:
    start = content_start(path, head)
    return start[344:348] in (b"n+1\0", b"ni1\0") or start[4:8] in _NIFTI_2


NIFTI = InputFormat("NIfTI", _recognises, _open_dataset)
