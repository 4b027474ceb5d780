"""An MRC2014 file: an image, a volume, or a stack of either."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.axes.axis import spatial
from haloconv.inputs.conventions.origins import ORIGIN
from haloconv.inputs.formats.mrc import SYMMETRY_RECORDS, read_extended_text, read_header
from haloconv.inputs.model.description import Selected
from haloconv.outputs.formats.file_format import PROVENANCE_ROOM, FileContent, FileFormat, Piece, check_length
from haloconv.outputs.formats.planes import Planes
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import holding
from haloconv.outputs.provenance import PROVENANCE, history_line, provenance_text
from haloconv.settings.output import Output
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import round_up

_LONGEST_AXIS = 2**31 - 1
_HEADER_BYTES = 1024
_SUMMED_FLOATS = 1 << 19
"""The statistics take so many floats at a time, since they need a copy in float64."""
_MOST_LABELS = 10
_LINE = 80
"""The characters of a label, and of a line of the extended header."""
_STACK_OF_IMAGES, _VOLUME, _STACK_OF_VOLUMES = 0, 1, 401
"""The space groups by which MRC tells these kinds of file apart."""
_STARTS = ("nxstart", "nystart", "nzstart")
_KEPT = ("cellb", "mapc", "mapr", "maps", "origin", "nlabl", "label", *_STARTS)


class _Statistics(NamedTuple):
    """The range, mean and deviation of the finite values. Viewers set their contrast and contour level by those."""

    size: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of the squared differences from the mean."""
    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of_floats(cls, values: Array) -> _Statistics:
        if not values.size:
            return cls()
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(high - low):
            return cls.of_floats(values[np.isfinite(values)])
        mean = float(values.mean(dtype=np.float64))
        differences = np.subtract(values, mean, dtype=np.float64)
        return cls(values.size, mean, float(np.einsum("i,i", differences, differences)), low, high)

    @classmethod
    def of_integers(cls, values: Array) -> _Statistics:
        """MRC's integers have 16 bits at most, so their sums are exact and need no copy."""
        size = values.size
        total = int(values.sum(dtype=np.int64))
        squares = (size * int(np.einsum("i,i", values, values, dtype=np.int64)) - total**2) / size
        return cls(size, total / size, squares, float(values.min()), float(values.max()))

    def merged(self, other: _Statistics) -> _Statistics:
        if not other.size:
            return self
        size = self.size + other.size
        shift = other.mean - self.mean
        squares = self.squares + other.squares + shift**2 * self.size * other.size / size
        mean = self.mean + shift * other.size / size
        return _Statistics(size, mean, squares, min(self.low, other.low), max(self.high, other.high))

    def fields(self) -> dict[str, float]:
        """The header's statistics. In MRC, values that contradict each other mean that none are known."""
        if not self.size:
            return {"dmin": 0, "dmax": -1, "dmean": -2, "rms": -1}
        return {"dmin": self.low, "dmax": self.high, "dmean": self.mean, "rms": math.sqrt(self.squares / self.size)}


def _piece_statistics(piece: Piece) -> _Statistics:
    values = piece[1].reshape(-1)
    if values.dtype.kind != "f":
        return _Statistics.of_integers(values)
    parts = (values[start : start + _SUMMED_FLOATS] for start in range(0, values.size, _SUMMED_FLOATS))
    return functools.reduce(_Statistics.merged, map(_Statistics.of_floats, parts))


def _statistics(content: FileContent) -> _Statistics:
    """The statistics of the result. Complex values have none."""
    level = content.images[0].levels[0]
    pieces = () if level.layout.dtype.kind == "c" else content.pieces(level)
    return functools.reduce(_Statistics.merged, content.map(_piece_statistics, pieces), _Statistics())


def _extended_header(output: OutputImage, text: bytes = b"") -> bytes:
    """Any symmetry records, and then the provenance's text in the room for it, as whole lines."""
    records: bytes = output.metadata["symmetry"]
    return records + text.ljust(round_up(max(len(text), PROVENANCE_ROOM), _LINE))


def _raw_layout(output: OutputImage, extended: bytes) -> RawLayout:
    return RawLayout(output.layout.shape, output.layout.dtype, _HEADER_BYTES + len(extended))


def _planes(request: ImageRequest) -> Planes:
    """The result's planes. The axes of an MRC input stay in their order, which its header explains."""
    planes = Planes.of(request, "MRC", turns_projections=False)
    if _own_header(request) is None:
        return planes
    *depth, rows, columns = spatial(planes.axes)
    return planes._replace(groups=planes.groups | {"Z": depth, "Y": [rows], "X": [columns]})


def _own_header(request: ImageRequest) -> Any:
    header = request.image.description.own_header
    return header.content if header and header.format == "MRC" else None


def _fields(request: ImageRequest, planes: Planes) -> dict[str, Any]:
    """The header's geometry. Counts and starts go by columns, rows and sections, and the cell by x, y and z."""
    columns, rows, depth = planes.shape("XYZ")
    images = planes.length("T") * planes.length("C")
    old = _own_header(request)
    fields = {} if old is None else {key: old[key] for key in _KEPT}
    volume_group = _VOLUME if images == 1 else _STACK_OF_VOLUMES
    group = volume_group if planes.groups["Z"] else _STACK_OF_IMAGES
    fields |= {"nx": columns, "ny": rows, "nz": depth * images, "ispg": group}
    world = [int(fields.get(key, default)) - 1 for default, key in enumerate(("mapc", "mapr", "maps"), 1)]
    world = world if sorted(world) == [0, 1, 2] else [0, 1, 2]
    sizes = [planes.size_in(letter, "angstrom") or 0.0 for letter in "XYZ"]
    counts = [columns, rows, depth]
    if _keeps_unit_cell(request):
        # A crystallographic map is a box in a unit cell that is sampled on its own grid.
        fields |= {key: old[key] for key in ("ispg", "mx", "my", "mz", "cella")}
    else:
        fields |= {key: counts[world.index(i)] for i, key in enumerate(("mx", "my", "mz"))}
        fields["cella"] = tuple(counts[world.index(i)] * sizes[world.index(i)] for i in range(3))
    if old is None and planes.origin:
        return fields | {"origin": tuple(planes.origin_in(letter, "angstrom") or 0.0 for letter in "XYZ")}
    return fields | _moved(request, planes, fields, world)


def _keeps_unit_cell(request: ImageRequest) -> bool:
    """Tell if the result is one volume on the grid of an MRC input, so that the input's space group holds for it."""
    old = _own_header(request)
    space = spatial(request.result_axes)
    is_one_volume = len(space) == 3 and all(n == 1 for axis, n in enumerate(request.result_shape) if axis not in space)
    return old is not None and is_one_volume and 0 < old["ispg"] < _STACK_OF_VOLUMES and _keeps_sampling(request)


def _symmetry_records(request: ImageRequest) -> bytes:
    """The input's symmetry records as whole lines, if they hold for the result."""
    records: bytes = request.image.description.extras.get(SYMMETRY_RECORDS, b"") if _keeps_unit_cell(request) else b""
    return records.replace(b"\0", b" ").ljust(round_up(len(records), _LINE))


def _keeps_sampling(request: ImageRequest) -> bool:
    spacings = [axis.spacing for axis in request.selected.axes]
    keeps_spacings = spacings == [axis.spacing for axis in request.image.axes]
    return keeps_spacings and not request.result_grid.changed_axes and not _sizes_are_given(request)


def _sizes_are_given(request: ImageRequest) -> bool:
    """Tell if the job has replaced the header's voxel sizes with others."""
    old = _own_header(request)
    stored = sorted(float(old["cella"][axis]) / max(1, int(old[f"m{axis}"])) for axis in "xyz")
    planes = Planes.of(request, "MRC", turns_projections=False)
    return not np.allclose(stored, sorted(planes.size_in(letter, "angstrom") or 0.0 for letter in "XYZ"), rtol=1e-5)


def _moved(request: ImageRequest, planes: Planes, fields: dict[str, Any], world: list[int]) -> dict[str, Any]:
    """The fields that say where the first voxel lies. Viewers read the origin if there is one, and else the starts."""
    added = len(planes.axes) - len(request.image.axes)
    origin = [float(fields["origin"][axis]) for axis in "xyz"] if "origin" in fields else [0.0] * 3
    has_origin = any(origin)
    sizes = [planes.size_in(letter, "angstrom") or 0 for letter in "XYZ"]
    # The starts are whole voxels, and a binned grid begins between those.
    needs_origin = bool(request.result_grid.changed_axes) and all(sizes[:2])
    moved: dict[str, Any] = {}
    for letter, key, world_axis, size in zip("XYZ", _STARTS, world, sizes):
        for axis in planes.groups[letter][-1:]:
            grid = request.result_grid.stored_map(axis - added)
            steps = grid.first_centre / grid.scale
            start = int(fields.get(key, 0)) / grid.scale + steps
            if has_origin:
                origin[world_axis] += steps * size
            elif needs_origin:
                origin[world_axis] = start * size
                moved[key] = 0
            else:
                moved[key] = round(start)
    return moved | {"origin": tuple(origin)}


def _check_labels(request: ImageRequest) -> None:
    """Raise JobError unless the job's attributes fit into labels, between the input's first label and the history."""
    labels = request.attributes.lines()
    most = _MOST_LABELS - 2
    if len(labels) > most or any(len(label) > _LINE or not label.isascii() for label in labels):
        cause = f'MRC holds up to {most} attributes, each as "name = value" in {_LINE} ASCII characters.'
        raise JobError(cause, "Shorten them, or end the path in .zarr.", request.where("output.attributes"))


def _add_label(header: Any, text: str) -> None:
    """Add a label. With no room left, the second gives way, since the first says where the map came from."""
    labels = [label for label in header["label"].tolist() if label.strip()]
    if len(labels) == _MOST_LABELS:
        del labels[1]
    labels.append(text.encode("ascii", "replace")[:_LINE])
    header["label"] = [*labels, *[b""] * (_MOST_LABELS - len(labels))]
    header["nlabl"] = len(labels)


class Mrc(FileFormat):
    title = "MRC"
    suffixes = (".mrc", ".mrcs", ".map")
    library = ("mrcfile", "mrc")
    dtypes = ("float32", "float16", "int8", "uint16", "int16", "complex64")
    declares_nodata = False

    def recognises(self, head: bytes) -> bool:
        return head[208:211] == b"MAP"

    def held(self, request: ImageRequest) -> Selected:
        own = [] if _own_header(request) is None else ["own_header"]
        extras = [ORIGIN] if own or request.result_grid.has_origin else []
        extras += [SYMMETRY_RECORDS] if _symmetry_records(request) else []
        return holding(request.selected, "voxel sizes", *own, extras=extras)

    def arrange_in_file(self, request: ImageRequest) -> OutputImage:
        planes = _planes(request)
        if max(*planes.shape("YX"), math.prod(planes.shape("TCZ"))) > _LONGEST_AXIS:
            raise JobError("MRC holds under 2^31 columns, rows and sections.", "End the path in .zarr.")
        _check_labels(request)
        metadata = {"fields": _fields(request, planes), "symmetry": _symmetry_records(request)}
        return request.for_export(planes.order("TCZYX"), metadata)

    def raw_layouts(self, spec: Output, images: Sequence[OutputImage]) -> list[RawLayout]:
        return [_raw_layout(images[0], _extended_header(images[0]))]

    def write(self, path: str, content: FileContent) -> None:
        mrcfile = self.module()
        output = content.images[0]
        layout = output.layout
        text = f"{PROVENANCE} {provenance_text(content.provenance)}".encode()
        extended = _extended_header(output, text)
        with mrcfile.new(path) as file:
            header = file.header.copy()
        header["label"] = b""
        header["exttyp"] = b"MRCO"
        header["nsymbt"] = len(extended)
        header["mode"] = mrcfile.utils.mode_from_dtype(layout.dtype)
        content.write_values(path, output.levels[0], _raw_layout(output, extended))
        for key, value in (output.metadata["fields"] | _statistics(content).fields()).items():
            header[key] = value
        for label in (*output.attributes.lines(), history_line(content.provenance)):
            _add_label(header, label)
        with open(path, "r+b") as file:
            file.write(header.tobytes() + extended)

    def check_whole(self, stored: StoredFile) -> None:
        with stored.open() as file:
            header = read_header(file, stored.name)
        count = math.prod(int(header[key]) for key in ("nx", "ny", "nz"))
        itemsize = self.module().utils.data_dtype_from_header(header).itemsize
        check_length(stored, header.nbytes + int(header["nsymbt"]) + count * itemsize)

    def read_provenance(self, stored: StoredFile) -> str | None:
        """The provenance follows any symmetry records in the extended header."""
        with stored.open() as file:
            extended = read_extended_text(file, read_header(file, stored.name)) or b""
        _, found, text = extended.decode("ascii").partition(f"{PROVENANCE} ")
        return text if found else None
