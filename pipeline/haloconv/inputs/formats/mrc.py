"""MRC and CCP4 maps, tomograms and image stacks, plain or gzipped."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from haloconv.axes.axis import Axes, Axis
from haloconv.axes.doubtful_sizes import ObliqueSize
from haloconv.axes.units import Quantity
from haloconv.base import limits, patterns
from haloconv.base.extras import require
from haloconv.inputs.conventions.origins import VOXELS, origin_entry, position
from haloconv.inputs.conventions.scales import voxel_size
from haloconv.inputs.formats.plain_or_gzipped import content_start, open_content, raw_values
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.model.description import Description, OwnHeader
from haloconv.inputs.model.image import Dataset, Image
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType

SYMMETRY_RECORDS = "symmetry records"
"""The key among a description's extras."""

_TEXT = re.compile(rb"[ -~\r\n]*+\0*+")
_STACK_SUFFIXES = (".mrcs", ".st", ".ali", ".preali")
_SUFFIXES = (".mrc", ".map", ".rec", ".ccp4", *_STACK_SUFFIXES)
_HEADER_BYTES = 1024
_NSYMBT_BYTES = slice(92, 96)
"""Where the header gives the length of the extended header."""
_NEARLY_SQUARE = 1.2
"""The degrees by which a cell's angle may differ from a right one. Distances are then true to about 1%."""
_IMOD_STAMP = 1146047817
_IMOD_WORDS = slice(38, 40)
"""Where IMOD keeps its stamp and its flags, among the header's 32-bit words."""


def read_header(file: io.BufferedIOBase | BinaryIO, path: str) -> Any:
    """An MRC file's header, without the extended header that follows it. Raises JobError."""
    interpreter = require("mrcfile.mrcinterpreter", "mrc", "An MRC file").MrcInterpreter
    block = bytearray(file.read(_HEADER_BYTES))
    # mrcfile would allocate whatever length the header claims for the extended header, so it is shown none.
    extended_length = bytes(block[_NSYMBT_BYTES])
    block[_NSYMBT_BYTES] = bytes(len(extended_length))
    try:
        # Many programs leave out the map ID or the machine stamp, which mrcfile can do without.
        with warnings.catch_warnings(action="ignore"):
            header = interpreter(io.BytesIO(block), permissive=True, header_only=True).header
        header.nsymbt = np.frombuffer(extended_length, header.nsymbt.dtype)[0]
        if min(header.nx, header.ny, header.nz) < 1 or header.nsymbt < 0:
            raise ValueError("a size is not positive")
    except ValueError as error:
        raise JobError(f"{path} has no valid MRC header ({error}).", "Check what wrote it.") from None
    return header


def read_extended_text(file: io.BufferedIOBase | BinaryIO, header: Any) -> bytes | None:
    """The extended header, if it is text. Symmetry records are, and the tables of a microscope's settings are not."""
    if header.nsymbt > limits.HEADER_BYTES:
        return None
    file.seek(_HEADER_BYTES)
    content = file.read(int(header.nsymbt))
    return content if _TEXT.fullmatch(content) else None


def _extended_entry(path: str, header: Any) -> dict[str, Any]:
    """The extended header as a description's extras. The provenance of an earlier job is left out."""
    with open_content(path) as file:
        text = read_extended_text(file, header)
    if text is None:
        return {"extended header": int(header.nsymbt)}
    records = text.partition(b"haloconv ")[0]
    return {SYMMETRY_RECORDS: records} if records.strip(b" \0") else {}


def _origin(header: Any, axes: Axes) -> Iterator[Quantity | None]:
    """The first voxel's centre along each axis. Viewers go by the origin if there is one, and else by the starts."""
    starts = [None, header.nzstart, header.nystart, header.nxstart][-len(axes) :]
    for axis, start in zip(axes, starts):
        if axis.kind != "space":
            yield None
        elif any(header.origin.item()):
            yield position(header.origin[axis.name], "angstrom")
        else:
            yield position(start, VOXELS)


def _dtype(mrcfile: Any, header: Any, path: str) -> DType:
    try:
        dtype: DType = mrcfile.utils.data_dtype_from_header(header)
    except ValueError:
        raise JobError(
            f"{path} has the MRC mode {header.mode}, and only 0, 1, 2, 4, 6 and 12 are read.",
            "Convert it, for example with IMOD's newstack -mode 2.",
        ) from None
    if dtype != np.int8:
        return dtype
    # The standard has signed bytes. IMOD says in a flag which it wrote; other writers show it by their maximum.
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype)[_IMOD_WORDS]
    is_unsigned = not flags & 1 if stamp == _IMOD_STAMP else header.dmax > 127
    return np.dtype(np.uint8) if is_unsigned else dtype


def _axes(header: Any) -> Axes:
    """Sections, rows and columns."""
    order = [int(header.maps), int(header.mapr), int(header.mapc)]
    names = ["xyz"[number - 1] for number in order] if sorted(order) == [1, 2, 3] else "zyx"
    samples = {name: header[f"m{name}"] for name in names}
    sizes = {name: header.cella[name] / np.float32(count) for name, count in samples.items() if count > 0}
    return tuple(Axis(name, spacing=voxel_size(sizes.get(name), "angstrom")) for name in names)


def _with_oblique_marked(header: Any, axes: Axes) -> Axes:
    """Each of the cell's three angles lies between two axes. Some programs leave the angles at zero."""
    space = {axis.name for axis in axes if axis.kind == "space"}
    pairs = zip(("yz", "xz", "xy"), header.cellb.item())
    skewed = "".join(pair for pair, angle in pairs if angle and abs(angle - 90) > _NEARLY_SQUARE and set(pair) <= space)
    return tuple(
        axis.with_spacing(ObliqueSize(*axis.spacing)) if axis.spacing and axis.name in set(skewed) else axis
        for axis in axes
    )


def _is_image_stack(header: Any, path: str) -> bool:
    """Space group 0 is the standard's mark, but older programs give it to tomograms too."""
    is_named_so = path.lower().removesuffix(".gz").endswith(_STACK_SUFFIXES)
    return is_named_so or bool(header.ispg == 0 and header.mz == 1)


def _open_dataset(spec: Input) -> Dataset:
    mrcfile = require("mrcfile", "mrc", "An MRC file")
    path = spec.path
    with open_content(path) as file:
        header = read_header(file, path)
    dtype = _dtype(mrcfile, header, path)
    shape = mrcfile.utils.data_shape_from_header(header)
    array = raw_values(path, "MRC", shape, dtype, header.nbytes + int(header.nsymbt))

    axes = (Axis("volume", "channel"), *_axes(header))[-len(shape) :]
    notes = []
    if len(shape) == 3 and _is_image_stack(header, path):
        axes = (axes[0]._replace(name="image", kind="channel"), *axes[1:])
        notes.append(f"{path} is taken as a stack of separate images. If it is a volume, set input.axes to zyx.")
    elif len(shape) == 3 and header.ispg == 0:
        notes.append(f"{path} is taken as a volume. If it is a stack of separate images, set input.axes to tyx.")
    notes = notes if spec.axes is None else []
    if dtype == np.uint8:
        notes.append(f"The bytes of {path} are taken as unsigned, as its header's IMOD flags or its maximum show.")
    axes = _with_oblique_marked(header, axes)
    extras = origin_entry(_origin(header, axes)) | _extended_entry(path, header)
    description = Description(patterns.stem(path), own_header=OwnHeader("MRC", np.array(header)), extras=extras)
    image = Image(array, axes, description=description)
    return Dataset("MRC", (image,), path, notes=tuple(notes), chosen_by=())


def _recognises(path: str, head: bytes) -> bool:
    has_map_id = content_start(path, head)[208:212] in (b"MAP ", b"MAP\0")
    return has_map_id or path.lower().removesuffix(".gz").endswith(_SUFFIXES)


MRC = InputFormat("MRC", _recognises, _open_dataset)
