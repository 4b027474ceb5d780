"""A folder or a pattern of GeoTIFF tiles on one grid, as one mosaic."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np

from haloconv.array_io.mosaic import Piece, PieceIndex
from haloconv.axes.axis import Axes, Axis
from haloconv.base import limits
from haloconv.base.extras import require
from haloconv.inputs.conventions import georeferencing
from haloconv.inputs.formats.pieces import in_common, with_pieces
from haloconv.inputs.formats.protocol import reporting_damage
from haloconv.inputs.formats.tiff_twins import TiffOpener
from haloconv.inputs.model.description import Georeference
from haloconv.inputs.model.image import Dataset, Image
from haloconv.inputs.selection.job_nodata import with_job_nodata
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Region

ON_GRID = 0.01
"""A tile's corner may lie this many pixels off the grid, as it does when its coordinates were rounded."""
_MOST_OVERLAP = 0.5
"""Files that share more than this part of their area are scenes of one place, and not tiles."""
_WARP = "Put the files on one grid with gdalwarp, or put {name} in the output's path to filter each on its own."


def open_tile(path: str, opener: TiffOpener, spec: Input) -> Image:
    """One TIFF file of a mosaic, with the job's own nodata value. Raises JobError or OSError."""
    with reporting_damage(path):
        return with_job_nodata(opener.image(path), spec)


def tile_axes(image: Image, ndim: int) -> tuple[int | None, ...]:
    """For each axis of a tile, the axis of a mosaic that has its bands first and then rows and columns."""
    by_name = {"y": ndim - 2, "x": ndim - 1}
    axes = tuple(by_name.get(str(axis.name), 0 if ndim == 3 else None) for axis in image.axes)
    if len(axes) > 3 or not set(by_name.values()) <= set(axes):
        raise JobError(f"{image.array.name} is not one map with bands.", "Leave it out of the mosaic.")
    return axes


def on_map(image: Image, axes: Axes, georeference: Georeference | None) -> Image:
    """A mosaic's image with its map. `axes` end with the rows and the columns, and have no pixel sizes yet."""
    if georeference:
        axes = georeferencing.with_pixel_sizes(axes, georeference, image.array.shape)
    description = dataclasses.replace(image.description, georeference=georeference)
    return dataclasses.replace(image, axes=axes, description=description)


@functools.lru_cache(16)
def _is_same_crs(first: str | None, other: str | None) -> bool:
    system = require("rasterio.crs", "geotiff", "A mosaic").CRS
    return first == other or bool(first and other and system.from_wkt(first) == system.from_wkt(other))


def _corner(first: Image, tile: Image) -> tuple[int, int]:
    """The row and the column of a tile's first pixel on the first tile's grid. Raises JobError."""
    grid, own = first.description.georeference, tile.description.georeference
    assert grid and grid.transform
    both = f"{first.array.name} and {tile.array.name}"
    if not own or not own.transform:
        raise JobError(f"{tile.array.name} has no map transform, and {first.array.name} has one.", "Leave it out.")
    if not _is_same_crs(grid.crs, own.crs):
        raise JobError(f"{both} have different coordinate systems.", _WARP)
    to_map, own_to_map = (
        np.array([*transform, 0, 0, 1]).reshape(3, 3) for transform in (grid.transform, own.transform)
    )
    height, width = tile.array.shape[own.row_axis], tile.array.shape[own.column_axis]
    corners = np.array([[0, width, 0], [0, 0, height], [1, 1, 1]])
    shifts = (np.linalg.solve(to_map, own_to_map @ corners) - corners)[:2]
    if not np.ptp(shifts, axis=1).max() <= ON_GRID:
        raise JobError(f"{both} have pixels of different sizes or directions.", _WARP)
    column, row = shifts[:, 0].round()
    if (off_grid := np.abs(shifts[:, 0] - (column, row)).max()) > ON_GRID:
        raise JobError(f"the grids of {both} are shifted by {off_grid:.2g} of a pixel.", _WARP)
    return int(row), int(column)


def _piece(first: Image, tile: Image) -> Piece:
    """A tile on the first tile's grid, where its rows and columns may be negative. Raises JobError."""
    ndim = len(first.axes)
    if _bands(tile) != _bands(first):
        raise JobError(
            f"{first.array.name} and {tile.array.name} differ in the number, names or units of their bands.",
            "Match only the tiles of one product.",
        )
    piece = Piece(tile.array, tile.unpack, Region.whole((1,) * ndim), tile_axes(tile, ndim), (0,) * ndim)
    region = Region.whole(piece.along_mosaic(tile.array.shape, 1)).moved((0, *_corner(first, tile))[-ndim:])
    return piece._replace(region=region)


def _bands(image: Image) -> object:
    lengths = zip(image.axes, image.array.shape)
    return image.attributes.get("units"), [(n, axis.labels) for axis, n in lengths if axis.name not in ("y", "x")]


def _check_side_by_side(pieces: Sequence[Piece], index: PieceIndex) -> None:
    for number, piece in enumerate(pieces):
        for other in (pieces[under] for under in index.under(number)):
            if piece.region.intersection(other.region).size > _MOST_OVERLAP * max(piece.region.size, other.region.size):
                raise JobError(
                    f"{other.array.name} and {piece.array.name} cover mostly the same ground, so they may be two "
                    "dates or bands and not two tiles.",
                    "Match the tiles of one date and band. To lay these over each other, list them with gdalbuildvrt.",
                )


def are_tiles(first: Image, others: Iterable[Image]) -> bool:
    """Tell whether any of the other files lies elsewhere on the map than the first. Raises JobError or OSError."""
    grid = first.description.georeference
    if not grid or not grid.transform:
        return False
    found = (image.description.georeference for image in others)
    return any(own and own.transform and own.transform != grid.transform for own in found)


def open_tiles(files: Sequence[str], dataset: Dataset, opener: TiffOpener, spec: Input) -> Dataset:
    """Open files that `are_tiles`. `dataset` is the first file's. Raises JobError or OSError."""
    if len(files) > limits.IMAGES:
        raise JobError(f"{spec.path} has {len(files):,} tiles, over the limit of {limits.IMAGES:,}.", "Match fewer.")
    first = with_job_nodata(dataset.images[0], spec)
    pieces = []
    tags = first.description.file_attributes
    sidecars: list[str] = []
    for path in files:
        tile = open_tile(path, opener, spec)
        pieces.append(_piece(first, tile))
        tags = in_common(tags, tile.description.file_attributes)
        sidecars += tile.sidecars
    hull = functools.reduce(Region.hull, (piece.region for piece in pieces))
    pieces = [piece._replace(region=piece.region.moved([-start for start in hull.start])) for piece in pieces]
    _check_side_by_side(pieces, PieceIndex(hull.shape, [piece.region for piece in pieces]))

    grid = first.description.georeference
    assert grid and grid.transform
    ndim = len(hull.shape)
    georeference = Georeference(ndim - 2, ndim - 1, grid.crs, georeferencing.shifted(grid.transform, *hull.start[-2:]))
    description = dataclasses.replace(first.description, file_attributes=tags)
    image = dataclasses.replace(first, description=description, sidecars=tuple(sidecars), corrections=())
    image = on_map(with_pieces(image, spec.path, hull.shape, pieces), _plain_axes(first), georeference)
    return dataclasses.replace(dataset, kind="GeoTIFF tiles", images=(image,), root=spec.path)


def _plain_axes(tile: Image) -> Axes:
    """A tile's axes in a mosaic's order, without what depends on where the tile lies."""
    return *(axis for axis in tile.axes if axis.name not in ("y", "x")), Axis("y"), Axis("x")
