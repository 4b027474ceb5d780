"""The columns of a table that say where its rows lie in the world: on the sky, on a map, in time, or in the sample."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes.axis import Axes, label, skewed_axis
from haloconv.axes.units import Quantity, lookup_unit
from haloconv.base.extras import require
from haloconv.inputs.conventions.cf_axes import unit_of
from haloconv.inputs.conventions.dates import Calendar
from haloconv.inputs.conventions.georeferencing import crs_unit
from haloconv.inputs.conventions.packing import decoded
from haloconv.inputs.conventions.projections import on_plane
from haloconv.inputs.model.description import FRAME_TIMES, Coordinate, Description, FitsHeader
from haloconv.inputs.selection.moved_coordinates import interpolated
from haloconv.outputs.result_grid import ResultGrid
from haloconv.outputs.tables import Column
from haloconv_workers.core.layout import Array

_NUMBER = np.dtype(np.float64)
_TEXT = np.dtype(object)
_SYMBOLS = "km m cm mm um nm pm ft d h min s ms deg arcsec Hz hPa Pa m/s km/s"
"""The short names of units, for the names of columns."""
_DISTORTION_TABLES = ("CPDIS", "D2IM")
"""A header with a keyword that begins like these has lookup tables in other HDUs of its file."""
_POSITION_DIGITS = 13
"""Positions are rounded to this many digits of the largest, so that 3 * 0.1 is written as 0.3."""


class WorldColumns(NamedTuple):
    """Columns whose values are computed together."""

    columns: Sequence[Column]
    values: Callable[[Sequence[Array]], Sequence[Array]]
    """A function from the rows' indices on the result's grid to one array for each column."""
    axes: Sequence[int] = ()
    """The axes whose positions these columns give."""


def _symbol(unit: str | None) -> str | None:
    """The short name of a unit, such as "um" for "micrometer"."""
    size = lookup_unit(unit or "")
    return next((symbol for symbol in _SYMBOLS.split() if lookup_unit(symbol) == size), None)


def _wcs(header: FitsHeader) -> Any:
    """Astropy's world coordinates of a header. Raises ValueError if wcslib refuses them."""
    fits, wcs = (
        require(name, "fits", "A table with coordinates on the sky") for name in ("astropy.io.fits", "astropy.wcs")
    )
    with warnings.catch_warnings(action="ignore"):
        if header.path and any(card.keyword.startswith(_DISTORTION_TABLES) for card in header.cards):
            with fits.open(header.path, memmap=False) as file:
                return wcs.WCS(file[header.hdu].header, file)
        return wcs.WCS(fits.Header(list(header.by_keyword().items())))


def _stored_positions(grid: ResultGrid, indices: Sequence[Array]) -> list[Array]:
    """The centres of a result's voxels, as fractional indices of the input's stored array."""
    on_selection = np.array(grid.map.matrix) @ (np.array(indices) + 0.5) + np.array(grid.map.offset)[:, None] - 0.5
    positions = []
    for axis, along in enumerate(on_selection):
        chosen = grid.image.indices(axis)
        if isinstance(chosen, range):
            positions.append(chosen.start + chosen.step * along)
        else:
            positions.append(interpolated(np.array(chosen), along))
    return positions


def _on_sky(grid: ResultGrid, problems: list[str]) -> Iterator[WorldColumns]:
    """The input's own header is used, since its distortions can't all be moved to another grid."""
    header = grid.image.description.fits
    if not header or not any(card.keyword.startswith("CTYPE") and str(card.value).strip() for card in header.cards):
        return
    try:
        system = _wcs(header)
        system.wcs.set()
    except (ValueError, KeyError, MemoryError) as error:
        reason = str(error).strip().rpartition("\n")[2]
        problems.append(f"The table has no world coordinates, because astropy refuses the header: {reason}")
        return
    ndim = len(grid.shape)
    typed = [number for number, kind in enumerate(system.wcs.ctype) if kind.strip()]
    frame = system.wcs.radesys.strip()
    names = [kind.partition("-")[0].strip().lower() for kind in system.wcs.ctype]
    columns = [
        Column(
            names[number] if names.count(names[number]) == 1 else f"{names[number]}{number + 1}",
            _NUMBER,
            str(system.wcs.cunit[number]).replace(" ", "") or None,
            frame if frame and number in (system.wcs.lng, system.wcs.lat) else None,
        )
        for number in typed
    ]

    def values(indices: Sequence[Array]) -> Sequence[Array]:
        pixels = _stored_positions(grid, indices)[::-1]
        pixels += [np.zeros_like(pixels[0])] * (system.naxis - ndim)
        world = system.all_pix2world(np.stack(pixels[: system.naxis], 1), 0)
        return [world[:, number] for number in typed]

    yield WorldColumns(columns, values, [ndim - 1 - number for number in typed])


def _of_frames(grid: ResultGrid) -> Iterator[WorldColumns]:
    """The times of FITS frames that were joined at uneven steps."""
    if times := grid.image.description.extras.get(FRAME_TIMES):
        column = Column("mjd", _NUMBER, "d", "modified Julian date")
        yield WorldColumns([column], lambda at: [interpolated(np.array(times), _stored_positions(grid, at)[0])], [0])


def _as_dates(values: Array, coordinate: Coordinate) -> Array | None:
    """A coordinate's dates in ISO 8601, or None if it has none. Numbers stay numbers if cftime can't read them."""
    if values.dtype.kind == "M":
        is_whole = (values == values.astype("M8[s]")).all()
        return np.datetime_as_string(values, "s" if is_whole else "us").astype(object)
    units = str(coordinate.attributes.get("units"))
    if " since " not in units or values.dtype.kind not in "iuf":
        return None
    try:
        return Calendar(units, str(coordinate.attributes.get("calendar", "standard"))).texts(values)
    except (ValueError, OverflowError):
        return None


def _of_coordinate(coordinate: Coordinate, axes: Sequence[int]) -> WorldColumns:
    @functools.cache
    def everywhere() -> Array:
        values = decoded(coordinate.read(), coordinate.attributes)
        if (dates := _as_dates(values, coordinate)) is not None:
            return dates
        return values if values.dtype.kind in "iuf" else values.astype(str).astype(object)

    # A coordinate with several axes is large, so it is read only when rows are written.
    dtype = everywhere().dtype.newbyteorder("=") if len(axes) == 1 else _NUMBER
    unit = None if dtype == _TEXT else unit_of(coordinate)
    description = coordinate.attributes.get("long_name") or coordinate.attributes.get("standard_name")
    column = Column(coordinate.name, dtype, unit, description and str(description))
    return WorldColumns([column], lambda at: [everywhere()[tuple(at[axis] for axis in axes)].astype(dtype)], axes)


def _of_coordinates(description: Description) -> Iterator[WorldColumns]:
    """CF's coordinates. Bounds have a dimension that is no axis, and are left out."""
    for coordinate in description.coordinates:
        if coordinate.dimensions and set(coordinate.dimensions) <= set(description.dimensions):
            yield _of_coordinate(coordinate, list(map(description.dimensions.index, coordinate.dimensions)))


def _on_map(description: Description) -> Iterator[WorldColumns]:
    georeference = description.georeference
    if not georeference or not (transform := georeference.transform):
        return
    rows, columns = georeference.row_axis, georeference.column_axis
    size = crs_unit(georeference.crs) if georeference.crs else None
    unit = size and ("deg" if size == Quantity(1, "degree") else "m" if size == Quantity(1, "m") else str(size))
    names = ("lon", "lat") if unit == "deg" else ("map_x", "map_y")
    yield WorldColumns(
        [Column(name, _NUMBER, unit, georeference.crs) for name in names],
        lambda at: on_plane(transform, at[rows], at[columns]),
        [rows, columns],
    )


def _positions(grid: ResultGrid, axis: int, unit: str) -> tuple[Array, float]:
    """The centre of each voxel along an axis that has a voxel size, and the centre of the first stored voxel."""
    sizes = grid.origin(axis), grid.image.axes[axis].spacing
    first, step = (size.in_units_of(Quantity(1, unit)) or size.value for size in sizes if size)
    along = grid.stored_map(axis)
    stored = np.array(grid.stored_indices(axis))
    steps = stored - stored[0] if stored.size else along.scale * np.arange(grid.shape[axis])
    return first + step * steps, first - step * along.first_centre


def _along_axis(grid: ResultGrid, axis: int, unit: str) -> WorldColumns:
    """The positions along an axis, by its voxel size. In a stack that is still skewed, they are those in the sample."""
    positions, _ = _positions(grid, axis, unit)
    planes, shifts = axis, np.zeros(len(positions))
    if found := skewed_axis(grid.image.axes):
        across, skew = found
        if axis in (across, skew.along) and not grid.is_deskewed:
            stage, start = _positions(grid, across, unit)
            planes, shifts = across, (stage - start) * (skew.sine - 1 if axis == across else skew.cosine)
    decimals = _POSITION_DIGITS - math.ceil(math.log10(np.abs(positions).max() + np.abs(shifts).max() or 1))
    column = Column(label(grid.image.axes, axis), _NUMBER, unit)
    return WorldColumns([column], lambda at: [np.round(positions[at[axis]] + shifts[at[planes]], decimals)])


def _of_axes(grid: ResultGrid, axes: Axes, chosen: Sequence[int]) -> Iterator[WorldColumns]:
    """The labels along each chosen axis, or else its positions. Lengths in different units all become micrometres."""
    sizes = {axis: size for axis in chosen if (size := grid.image.axes[axis].spacing)}
    lengths = {axis: _symbol(size.unit) for axis, size in sizes.items() if size.in_units_of(Quantity(1, "m"))}
    for axis in chosen:
        if axes[axis].labels:
            yield _of_labels(label(axes, axis), axis, np.array(axes[axis].labels, object))
        elif axis in sizes:
            is_mixed = axis in lengths and len(set(lengths.values())) > 1
            yield _along_axis(grid, axis, "um" if is_mixed else sizes[axis].unit)


def _of_labels(name: str, axis: int, labels: Array) -> WorldColumns:
    return WorldColumns([Column(name, _TEXT)], lambda at: [labels[at[axis]]])


def _renamed(column: Column, taken: Sequence[str]) -> Column:
    """A column whose name is taken, as that of an axis is, gets its unit as a suffix."""
    suffix = "label" if column.dtype == _TEXT else (_symbol(column.unit) or "world").replace("/", "_per_")
    return column._replace(name=f"{column.name}_{suffix}") if column.name in taken else column


def world_columns(grid: ResultGrid, taken: Sequence[str], problems: list[str]) -> list[WorldColumns]:
    """The columns for all that the input says of positions. `taken` has the other columns' names.

    A sentence is added to `problems` for coordinates that can't be given.
    """
    selected = grid.description()
    found = [*_on_sky(grid, problems), *_of_frames(grid), *_of_coordinates(selected.description)]
    placed = {axis for own in found for axis in own.axes}
    found += (own for own in _on_map(selected.description) if placed.isdisjoint(own.axes))
    placed = {axis for own in found for axis in own.axes}
    found += _of_axes(grid, selected.axes, [axis for axis in range(len(grid.shape)) if axis not in placed])
    return [own._replace(columns=[_renamed(column, taken) for column in own.columns]) for own in found]
