"""Metadata that follows a change of grid keeps each voxel at its place in the world."""

import numpy as np
import pytest
import rasterio.transform
from astropy.io import fits
from astropy.wcs import WCS

from haloconv.axes.axis import Axis
from haloconv.axes.units import Quantity
from haloconv.inputs.model.description import Card, ControlPoint, Description, FitsHeader, Georeference, Selected
from haloconv.inputs.selection.regridding import follow_grid
from haloconv_workers.core.grid import AxisMap, GridMap

ROWS, COLUMNS = np.mgrid[:3, :4].reshape(2, -1)
# Each case has the maps, and the rows and columns of the source at which the new voxels have their centres.
CASES = {
    "boxes": (GridMap.of_boxes((12, 12), (4, 3)).axes, 4 * ROWS + 1.5, 3 * COLUMNS + 1),
    "selection": ([*map(AxisMap.of_indices, (range(5, 11, 2), range(9, 5, -1)))], 5 + 2 * ROWS, 9 - COLUMNS),
    "finer": ((AxisMap(0.5, 2), AxisMap(0.25)), 1.75 + ROWS / 2, COLUMNS / 4 - 0.375),
}


@pytest.mark.parametrize("case", CASES)
def test_voxels_keep_their_places_on_the_sky_and_on_the_map(case):
    maps, source_rows, source_columns = CASES[case]
    header = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 30.0, "CRVAL2": -20.0, "CRPIX1": 4.5, "CRPIX2": 7}
    header |= {"CD1_1": -0.01, "CD1_2": 0.003, "CD2_1": 0.002, "CD2_2": 0.02}
    transform = (30.0, 2.0, 5e5, 3.0, -20.0, 4e6)
    point = ControlPoint(source_rows[6] + 0.5, source_columns[6] + 0.5, 1, 2, 0)
    rpcs = {"line_off": source_rows[6], "samp_off": source_columns[6], "line_scale": 1.0, "samp_scale": 1.0}
    description = Description(
        georeference=Georeference(0, 1, None, transform, (point,), rpcs),
        fits=FitsHeader(tuple(Card(*item) for item in header.items())),
    )
    axes = (Axis()._replace(spacing=Quantity(2.0, "m")),) * 2
    moved = follow_grid(Selected(axes, {}, description, ()), (3, 4), dict(enumerate(maps)))

    steps = source_rows[4] - source_rows[0], source_columns[1] - source_columns[0]
    assert [axis.spacing.value for axis in moved.axes] == [2 * abs(step) for step in steps]
    sky = WCS(fits.Header(moved.description.fits.by_keyword())).wcs_pix2world(COLUMNS, ROWS, 0)
    np.testing.assert_allclose(sky, WCS(fits.Header(header)).wcs_pix2world(source_columns, source_rows, 0), 1e-12)
    place = moved.description.georeference
    expected = rasterio.transform.xy(rasterio.Affine(*transform), source_rows, source_columns)
    np.testing.assert_allclose(rasterio.transform.xy(rasterio.Affine(*place.transform), ROWS, COLUMNS), expected, 1e-12)
    assert place.control_points[0][:2] == (ROWS[6] + 0.5, COLUMNS[6] + 0.5)
    assert (place.rpcs["line_off"], place.rpcs["samp_off"]) == (ROWS[6], COLUMNS[6])
