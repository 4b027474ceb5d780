"""A GeoTIFF has the layout of a cloud-optimised one."""

import numpy as np
import pytest

from tests.helpers import write

rasterio = pytest.importorskip("rasterio")
tifffile = pytest.importorskip("tifffile")
pytestmark = pytest.mark.usefixtures("folder")

ROTATED_POLE = "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=40 +lon_0=10 +R=6371000"
"""A CRS that GDAL keeps in a sidecar."""


@pytest.mark.parametrize(
    ("crs", "keys"),
    [("EPSG:32633", {}), ("EPSG:32633", {"pyramid": 3, "compressor": "zstd"}), (ROTATED_POLE, {"pyramid": 2})],
)
def test_directories_come_first_and_the_full_image_last(client, crs, keys):
    values = np.random.default_rng(0).random((2, 600, 530), "f4")
    values[:, :256] = np.nan
    transform = rasterio.Affine(0.01, 0, 5, 0, -0.01, 4)
    options = {"count": 2, "height": 600, "width": 530, "dtype": "float32", "interleave": "band"}
    with rasterio.open("in.tif", "w", crs=crs, transform=transform, **options) as file:
        file.write(values)
        file.descriptions = "red", "nir"
    write(client, [], "in.tif", "out.tif", attributes={"units": "K"}, **keys)
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as file:
        np.testing.assert_array_equal(file.read(), values)
        assert (file.crs, file.transform) == (source.crs, transform)
        assert (file.descriptions, file.units) == (("red", "nir"), ("K", "K"))
        assert np.isnan(file.nodata)
    with tifffile.TiffFile("out.tif") as file:
        pages = list(file.pages)
    assert len(pages) == keys.get("pyramid", 1)
    assert all(page.is_tiled for page in pages)
    starts = [page.offset for page in pages] + [min(page.dataoffsets) for page in reversed(pages)]
    assert starts == sorted(starts)
    assert starts[0] < 300
