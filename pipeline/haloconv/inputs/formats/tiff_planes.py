"""A folder or a pattern of TIFF files, as one volume."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from haloconv.array_io.files.array import FileArray, Filler, FillingArray
from haloconv.array_io.files.segments import SegmentedArray
from haloconv.array_io.files.stack import FileStack
from haloconv.array_io.sampling import spread
from haloconv.axes.axis import Axis
from haloconv.base import limits, patterns
from haloconv.base.amounts import format_shape
from haloconv.base.version import Correction
from haloconv.inputs.conventions.origins import ORIGIN
from haloconv.inputs.conventions.scales import CHANNEL_NAME
from haloconv.inputs.formats import file_names, geotiff_tiles, tiff
from haloconv.inputs.formats.file_names import MissingFileError, Token
from haloconv.inputs.formats.protocol import StoreFormat, reporting_damage
from haloconv.inputs.formats.tiff_positions import STAGE_POSITIONS
from haloconv.inputs.formats.tiff_twins import TiffOpener
from haloconv.inputs.model.description import Description, Georeference
from haloconv.inputs.model.image import Dataset, Image
from haloconv.settings.input import Input
from haloconv.stores.folder import Folder
from haloconv.stores.store import Store
from haloconv_workers.core.errors import JobError, cause_of
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.steps.unpack import Unpack

_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
_CHECKED_FILES = 64
"""How many files a plan opens. A run checks each one that it reads."""
_EACH = "filter each file on its own, with a pattern as the input's path and {name} in the output's"
_SKIP = "set the input's missing_files to skip, which stacks the files without the gap"
_MISORDERED = Correction("0.3.0", "files with signs or decimal points in their numbers were stacked out of order")

_OpenImage = Callable[[str], Image]


@dataclass(frozen=True)
class StackedFile(FillingArray):
    """One of the files. It may be compressed and cut into strips unlike the others. Its member is series and level."""

    unpack: Unpack
    georeference: Georeference | None
    opener: TiffOpener = dataclasses.field(compare=False)

    def checked(self, image: Image) -> FileArray:
        """The array of one file's image. Raises ValueError if it is unlike the first file's."""
        array = image.array
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"it is {format_shape(array.shape)} {array.dtype}, and the first file is "
                f"{format_shape(self.shape)} {self.dtype}"
            )
        if image.unpack != self.unpack or not isinstance(array, FileArray):
            raise ValueError("its values are scaled or stored unlike the first file's")
        if image.description.georeference != self.georeference:
            raise ValueError("it lies elsewhere on the map than the first file")
        return array

    def located(self) -> FileArray:
        image, array = self.opener.located(self.name)
        self.checked(image)
        return array if array.chunks == self.chunks or isinstance(array, SegmentedArray) else self

    def opened_to_fill(self, files: contextlib.ExitStack) -> Filler:
        """Read a file whose chunks are unlike the first file's."""
        array = self.checked(self.opener.image(self.name))
        read_chunk = array.opened(files)

        def fill(region: Region, out: Array) -> None:
            for chunk in map(array.chunk_region, array.chunks_in(region)):
                part = chunk.intersection(region)
                out[part.slices(region)] = read_chunk(chunk)[part.slices(chunk)]

        return fill


def _plane(array: FileArray, image: Image, opener: TiffOpener, spec: Input) -> StackedFile:
    return StackedFile(
        array.name,
        array.shape,
        array.dtype,
        array.chunks,
        array.fill,
        (spec.series, spec.level),
        array.description,
        image.unpack,
        image.description.georeference,
        opener,
        reading=array.reading,
    )


def _is_tiff(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".")


def _files(path: str) -> list[str]:
    """In natural order. Files of other formats, such as a log beside the planes, are left out."""
    if patterns.is_pattern(path):
        matches = patterns.expand(path)
    else:
        matches = [os.path.join(path, name) for name in sorted(os.listdir(path), key=patterns.natural_key)]
    files = [match for match in matches if _is_tiff(os.path.basename(match))]
    if not files:
        raise JobError(
            f"{path} matches no TIFF file, and only those are stacked.",
            "If the files are parts of one array, set input.join to the coordinate along which they follow each "
            f"other, such as time. Otherwise give one path, or {_EACH}.",
        )
    if len(files) > limits.PLANES:
        raise JobError(f"{path} has {len(files):,} files, over the limit of {limits.PLANES:,}.", "Match fewer.")
    return files


@contextlib.contextmanager
def _opening(path: str, whole: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise JobError(
            f"{path} can't be stacked with the other files of {whole}: {cause_of(error)}",
            f"Restore it, or leave it out with a pattern. If the files are unrelated images, {_EACH}.",
        ) from error


def _check_alike(array: FileStack, first: StackedFile, sample: Sequence[str], open_image: _OpenImage) -> None:
    """Check a sample of the files, and the smallest and the largest, which are most likely to be odd."""
    sizes = {path: os.path.getsize(path) for path in array.paths()}
    for path in (*sample, min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)):
        image = open_image(path)
        with _opening(path, array.name):
            first.checked(image)


def _names_of(tokens: Sequence[Token], image: Image) -> list[str]:
    """Files that the names don't explain are planes, unless each is a map or already has planes of its own."""
    taken = {axis.name for axis in image.axes}
    other = "file" if "z" in taken or image.description.georeference else "z"
    return [token.meaning if token.meaning and token.meaning not in taken else other for token in tokens]


def _check_gaps(tokens: Sequence[Token], axis_names: Sequence[str], example: str, spec: Input) -> list[str]:
    """Raise JobError for a gap in the files' numbers. If the job accepts gaps, return a warning for each."""
    warnings = []
    for token, name in zip(tokens, axis_names):
        is_channel = name == "file" or Axis.named(name).kind == "channel" or token.meaning == "position"
        if gap := file_names.first_gap(token, is_channel):
            problem = f"The numbers along {name} in names like {example} jump from {gap[0]} to {gap[1]}"
            if spec.missing_files == "error":
                raise JobError(f"{problem}.", f"Restore the missing files, or {_SKIP}.")
            warnings.append(f"{problem}. The files are stacked without the gap.")
    return warnings


def _arrange(names: Sequence[str], image: Image, spec: Input) -> tuple[list[Token], list[int], list[str]]:
    """The tokens and order of `file_names.arrange`, and warnings of gaps.

    A job that names exactly one new axis gets all the files along it.
    """
    own = image.axes
    wants_one_axis = spec.axes is not None and len(spec.axes) == len(own) + 1
    in_natural_order = [Token(None, range(len(names)))], file_names.natural_order(names)
    try:
        tokens, order = file_names.arrange(names)
        if spec.axes is None and len(set(_names_of(tokens, image))) < len(tokens):
            raise JobError(
                f"{len(tokens)} parts vary in names like {names[0]}, and it is unclear what they count.",
                f"Name all {len(tokens) + len(own)} axes in input.axes, in the order of those parts.",
            )
    except JobError as error:
        cause = f"{spec.path}: {error.cause}"
        if not wants_one_axis:
            stack_all = f"give input.axes {len(own) + 1} names to stack all the files in natural order"
            raise JobError(cause, f"{error.remedy} Or {stack_all}, or {_EACH}.") from None
        if isinstance(error, MissingFileError) and spec.missing_files == "error":
            raise JobError(cause, f"{error.remedy} Or {_SKIP}.") from None
        return *in_natural_order, []
    is_each_named = spec.axes is not None and len(spec.axes) == len(own) + len(tokens)
    axis_names = spec.axes if spec.axes and is_each_named else _names_of(tokens, image)
    gaps = _check_gaps(tokens, axis_names, names[0], spec)
    return (*in_natural_order, gaps) if wants_one_axis and len(tokens) > 1 else (tokens, order, gaps)


def _axis(token: Token, name: str) -> Axis:
    words = tuple(value for value in token.distinct if isinstance(value, str))
    return Axis.named(name, None if name in ("t", "z") else "channel")._replace(labels=words)


def _notes(token: Token, axis: Axis, example: str, spec: Input) -> Iterator[str]:
    if spec.axes is None and (axis.labels or axis.name != token.axis):
        yield (
            f"The {len(token.distinct):,} {'words' if axis.labels else 'numbers'} that vary in names like {example} "
            f"are taken as the {axis.kind} axis {axis.name}. input.axes overrides that."
        )


def _moved(georeference: Georeference | None, new_axes: int) -> Georeference | None:
    return georeference and georeference._replace(
        row_axis=georeference.row_axis + new_axes, column_axis=georeference.column_axis + new_axes
    )


def _stacked_extras(image: Image, new_axes: Sequence[Axis]) -> dict[str, Any]:
    """The first file's extras, as they hold for the stack. The other files may lie elsewhere, or show another dye."""
    extras = dict(image.description.extras)
    if origin := extras.pop(ORIGIN, None):
        extras[STAGE_POSITIONS] = origin
    if any(axis.kind == "channel" for axis in new_axes) and CHANNEL_NAME in extras:
        extras["channel names in the files"] = extras.pop(CHANNEL_NAME)
    return extras


def open_planes(spec: Input) -> Dataset:
    """Raises JobError or OSError."""
    files = _files(spec.path)
    with _opening(files[0], spec.path):
        dataset = tiff.TIFF.open(spec.model_copy(update={"path": files[0]}))
    image = dataset.images[0]
    # The files of one OME-TIFF say themselves how they belong together.
    if set(files) <= set(image.array.paths()):
        return dataclasses.replace(dataset, root=spec.path)
    if not isinstance(image.array, FileArray) or len(image.array.paths()) > 1:
        raise JobError(f"{spec.path} holds more than the OME-TIFF {files[0]}.", "Give the path of one file of it.")

    opener = TiffOpener(spec)

    @functools.cache
    def open_image(path: str) -> Image:
        with reporting_damage(path), _opening(path, spec.path):
            return opener.image(path)

    sample = [files[number] for number in spread(len(files), _CHECKED_FILES)]
    if geotiff_tiles.are_tiles(image, map(open_image, sample)):
        return geotiff_tiles.open_tiles(files, dataset, opener, spec)

    folder = os.path.commonpath(files)
    names = [path[len(folder) :].lstrip(os.sep) for path in files]
    tokens, order, gaps = _arrange(names, image, spec)
    axes = tuple(map(_axis, tokens, _names_of(tokens, image)))
    notes = [note for token, axis in zip(tokens, axes) for note in _notes(token, axis, names[0], spec)]
    first = _plane(image.array, image, opener, spec)
    counts = tuple(len(token.distinct) for token in tokens)
    array = FileStack.of(spec.path, counts, first, [(files[i], first.member) for i in order])
    _check_alike(array, first, sample, open_image)
    levels = tuple(counts + shape for shape in image.levels)
    description = Description(georeference=_moved(first.georeference, len(counts)), extras=_stacked_extras(image, axes))
    is_one_list = isinstance(tokens[0].values, range) if tokens else False
    was_misordered = order != sorted(order) if is_one_list else any(token.defies_natural_order for token in tokens)
    stacked = Image(
        array,
        axes + image.axes,
        unpack=image.unpack,
        levels=levels,
        description=description,
        corrections=image.corrections + ((_MISORDERED,) if was_misordered else ()),
        has_job_nodata=image.has_job_nodata,
        applied_packings=image.applied_packings,
    )
    return Dataset(
        "TIFF files", (stacked,), spec.path, notes=(*dataset.notes, *notes, *gaps), chosen_by=dataset.chosen_by
    )


def _recognises(store: Store) -> bool:
    return isinstance(store, Folder) and (patterns.is_pattern(store.name) or any(map(_is_tiff, store.names())))


TIFF_PLANES = StoreFormat("TIFF planes", _recognises, lambda _, spec: open_planes(spec))
