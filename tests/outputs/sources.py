"""Small inputs with the metadata of each field."""

import numpy as np
import pytest
import zarr

VOLUME = np.random.default_rng(0).uniform(1, 100, (6, 10, 13)).astype("f4")
CUBE_HEADER = {
    "CTYPE1": "RA---SIN",
    "CRVAL1": 83.0,
    "CRPIX1": 4.0,
    "CDELT1": -0.01,
    "CTYPE2": "DEC--SIN",
    "CRVAL2": -5.0,
    "CRPIX2": 7.0,
    "CDELT2": 0.01,
    "CTYPE3": "FREQ",
    "CRVAL3": 1.4e9,
    "CRPIX3": 2.0,
    "CDELT3": 1e6,
    "CUNIT3": "Hz",
    "BUNIT": "Jy/beam",
    "BMAJ": 0.04,
    "BMIN": 0.03,
    "BPA": 10.0,
}
SCALE = np.array([2.0, 0.5, 0.25])
TRANSLATION = np.array([10.0, -4.0, 3.0])


def cube(*extensions):
    fits = pytest.importorskip("astropy.io.fits")
    fits.HDUList([fits.PrimaryHDU(VOLUME, fits.Header(CUBE_HEADER)), *extensions]).writeto("in.fits")
    return "in.fits"


def stack(path="in.ome.zarr", channels=()):
    """An OME-Zarr image whose first voxel is not at the origin."""
    count = 1 if channels else 0
    axes = [{"name": "c", "type": "channel"}] * count
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    transforms = [
        {"type": "scale", "scale": [1.0] * count + SCALE.tolist()},
        {"type": "translation", "translation": [0.0] * count + TRANSLATION.tolist()},
    ]
    window = {"min": 0, "max": 100, "start": 0, "end": 100}
    entries = [{"label": label, "color": "FF0000", "window": window} for label in channels or ["only"]]
    attributes = {
        "multiscales": [
            {"version": "0.4", "axes": axes, "datasets": [{"path": "0", "coordinateTransformations": transforms}]}
        ],
        "omero": {"channels": entries, "rdefs": {"defaultZ": 5}},
    }
    values = np.stack([VOLUME] * len(channels)) if channels else VOLUME
    zarr.create_group(path, zarr_format=2, attributes=attributes).create_array("0", data=values)
    return path


def ocean(path="in.nc"):
    """Six months on a grid of latitude and longitude, which crosses the date line."""
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("netCDF4")
    edges = np.array([0, 31, 59, 90, 120, 151, 181.0])
    time = {"units": "days since 2001-01-01", "bounds": "time_bnds"}
    coordinates = {
        "time": ("time", (edges[:-1] + edges[1:]) / 2, time),
        "time_bnds": (("time", "nv"), np.stack([edges[:-1], edges[1:]], 1)),
        "lat": ("lat", np.arange(10.0, 20), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(175.0, 188), {"units": "degrees_east"}),
        "month": ("time", list("JFMAMJ")),
        "area": (("lat", "lon"), np.add.outer(np.arange(10.0), 3 * np.arange(13.0))),
    }
    attributes = {"units": "m", "long_name": "height", "cell_methods": "area: mean"}
    dataset = xarray.Dataset({"adt": (("time", "lat", "lon"), VOLUME, attributes)}, coordinates)
    if path.endswith(".nc"):
        dataset.to_netcdf(path)
    else:
        dataset.to_zarr(path, zarr_format=2)
    return {"path": path, "variable": "adt"}


def raster():
    rasterio = pytest.importorskip("rasterio")
    transform = rasterio.Affine(30, 0, 500_000, 0, -20, 4_000_000)
    options = {"count": 6, "height": 10, "width": 13, "dtype": "float32", "crs": "EPSG:32633", "transform": transform}
    with rasterio.open("in.tif", "w", interleave="band", **options) as file:
        file.write(VOLUME)
    return "in.tif"


def density(**fields):
    mrcfile = pytest.importorskip("mrcfile")
    with mrcfile.new("in.mrc", VOLUME) as file:
        file.voxel_size = tuple(SCALE[::-1])
        for name, value in fields.items():
            file.header[name] = value
    return "in.mrc"
