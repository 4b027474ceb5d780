"""TIFF files: plain, ImageJ, OME, GeoTIFF and BigTIFF."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from haloconv.array_io.files.sharing import parsed_once, shared
from haloconv.base.amounts import format_shape
from haloconv.base.regular_files import open_regular
from haloconv.inputs.formats import geotiff, jpeg, lerc, tiff_positions, tiff_sets, tiff_values
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.formats.tiff_arrays import (
    ALL_PAGES,
    is_further_overview,
    levels_of,
    open_tiff,
    series_array,
    shared_tiff,
)
from haloconv.inputs.formats.tiff_axes import series_axes
from haloconv.inputs.formats.tiff_sets import OmeFiles
from haloconv.inputs.formats.xml_root import may_be_xml
from haloconv.inputs.model.description import Description
from haloconv.inputs.model.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.steps.unpack import Unpack

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _was_appended(file: Any) -> bool:
    """Whether there are several pages, each of which describes itself as the whole of an unnamed image."""
    if file.is_ome or not file.is_shaped:
        return False
    first = file.series[0]
    are_planes = all(
        series.size == first.keyframe.size and series.shape == first.shape and series.name == first.name
        for series in file.series
    )
    return are_planes and len(file.series) > 1


def _check_length(path: str, file: Any, series: Any) -> None:
    promised = (file.imagej_metadata or {}).get("images", 0) if file.is_imagej else 0
    if promised * series.keyframe.size > series.size and series.kind not in ("imagej", "ome", "mmstack"):
        raise JobError(f"{path} is cut short: it should hold {promised} planes.", "Copy it again.")


def _set_notes(path: str, ome: OmeFiles) -> list[str]:
    absent = ome.absent_companion or (ome.missing[0] if ome.is_alone else None)
    note = f"{path} is part of a set, but {absent} isn't there, so only its own pages are read, as planes along z."
    return [f"{note} Put the other files beside it, or name its axes in input.axes."] if absent else []


def _with_meaning(image: Image, file: Any, series: Any, spec: Input) -> tiff_values.Noted:
    image, notes = tiff_values.with_calibration(image, file)
    path = image.array.name
    if "YX" in series.axes and parsed_once(("for GDAL", path), lambda: geotiff.is_for_gdal(path, file)):
        image, more = geotiff.with_gdal_metadata(image, file, series, spec)
        notes += more
    image, more = tiff_values.with_palette(image, file, series.keyframe, spec)
    return image, notes + more


class _Contents(NamedTuple):
    """An open TIFF file, and the series that a job can choose from."""

    path: str
    """The TIFF file, also where the job names its companion."""
    file: Any
    described: Any
    """The file as its own metadata describes it. `file` may join it with others, or ignore that metadata."""
    ome: OmeFiles
    is_set: bool
    is_appended: bool
    notes: list[str]
    candidates: dict[str, str]
    default: int | None
    """The only series that lies in this file of a set."""


@contextlib.contextmanager
def _contents(spec: Input) -> Iterator[_Contents]:
    with open_regular(spec.path) as stream:
        companion = None if stream.read(4) in TIFF_MAGIC else spec.path
    path = tiff_sets.first_file(companion) if companion else spec.path
    with contextlib.ExitStack() as files:
        file = described = files.enter_context(shared_tiff(path))
        ome = OmeFiles(path, file, companion)
        notes = _set_notes(path, ome)
        is_set = (bool(ome.others) or ome.has_companion) and not ome.is_alone
        is_appended = False
        if is_set:
            file = files.enter_context(open_tiff(path, _multifile=True, omexml=ome.text, is_shaped=False))
        elif spec.series is None and _was_appended(file):
            pages = files.enter_context(shared_tiff(path, as_pages=True))
            if is_appended := len(pages.series) == 1:
                file = pages
                notes.append(
                    f"{path} was appended to plane by plane, and its {len(file.pages):,} planes are taken as a stack "
                    "along z. input.axes names that axis otherwise, and input.series picks one plane."
                )

        images = {i: series for i, series in enumerate(file.series) if not series.keyframe.is_mask or i == 0}
        images = {i: series for i, series in images.items() if not is_further_overview(file, i)}
        own = [i for i, series in images.items() if tiff_sets.lies_in(series, file)] if is_set and not companion else []
        candidates = {str(i): f"{format_shape(s.shape)} {s.axes} {s.name}".strip() for i, s in images.items()}
        default = own[0] if len(own) == 1 else None
        yield _Contents(path, file, described, ome, is_set, is_appended, notes, candidates, default)


def _open_dataset(spec: Input) -> Dataset:
    with shared(("TIFF contents", spec.path, spec.series is None), lambda: _contents(spec)) as contents:
        path, file, described, ome, is_set, is_appended, notes, candidates, default = contents
        number = int(choose(spec.path, "series", candidates, default if spec.series is None else spec.series))
        levels = levels_of(file, number)
        shapes = {str(i): format_shape(level.shape) for i, level in enumerate(levels)}
        level = int(choose(spec.path, "level", shapes, spec.level or 0))
        series = levels[level]
        _check_length(path, described, levels[0])
        nodata = tiff_values.gdal_nodata(file, series.dtype)
        member = [ALL_PAGES if is_appended else number, level]
        image = Image(
            tiff_sets.stacked_pages(path, series, ome.missing)
            if is_set or series.is_multifile
            else series_array(path, file, series, member, nodata[0] if nodata else 0),
            series_axes(described, series, levels[0].shape, ome.pixels(number)),
            unpack=Unpack(tuple(value for value in nodata if value == value)),
            levels=tuple(level.shape for level in levels),
            description=Description(levels[0].name or None),
            corrections=lerc.corrections(series.keyframe) + jpeg.corrections(series.keyframe),
        )
        image, assumed = tiff_positions.with_position(image, described, ome.pixels(number), spec)
        image, more = _with_meaning(image, described, series, spec)
    return Dataset("TIFF", (image,), spec.path, notes=(*notes, *assumed, *more), chosen_by=("series", "level"))


def _recognises(path: str, head: bytes) -> bool:
    return head.startswith(TIFF_MAGIC) or (may_be_xml(head) and tiff_sets.is_companion(path))


TIFF = InputFormat("TIFF", _recognises, _open_dataset)
