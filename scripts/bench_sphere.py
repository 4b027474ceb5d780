"""Times Gaussians on the sphere against flat ones with the equator's sigma in pixels. Writes sphere_DEVICE.json.

The arrays are float32 stacks of global maps, and the CPU uses one core. Every result is checked before it is timed:
the flat filter against SciPy, and the one on the sphere against sums along great circles.
"""

import functools
import os

import measure
import numpy as np
import scipy.ndimage
import xarray as xr

from haloconv.api.prepared import Prepared
from haloconv_workers import executor
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.region import Region
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.base import Slab

CASES = [(1, 300, 32), (4, 100, 4), (4, 300, 4), (12, 25, 1), (12, 100, 1), (12, 400, 1)]
"""The pixels in a degree, the sigma in km, and the number of maps on the CPU."""
MORE_MAPS_ON_GPU = 16
EARTH_KM = 6371.0
CHECKED_LATITUDES = (-70, -30, 0, 45, 60)
SPHERE_TOLERANCE = 0.03
"""The error that the manual allows, here as a share of the largest departure from the mean."""


def random_maps(per_degree, count):
    latitudes = (np.arange(180 * per_degree) + 0.5) / per_degree - 90
    longitudes = np.arange(360 * per_degree) / per_degree
    values = np.random.default_rng(0).random((count, latitudes.size, longitudes.size), np.float32)
    return xr.DataArray(values, {"lat": latitudes, "lon": longitudes}, ("time", "lat", "lon"))


def bound_gaussian(runtime, maps, source, sigma, nan):
    """A Gaussian of the maps' coordinates, as a call on arrays that are already on the device."""
    prepared = Prepared({"gaussian": {"sigma": sigma, "nan": nan}}, None, "cpu" if runtime.xp is np else "cuda")
    program = prepared._fit(prepared._call(maps, {})).program
    slab = Slab(Region.whole(maps.shape), Layout.of(source))
    return executor.bind(program, runtime, maps.shape, [slab], slab)


def flat_error(plane, result, sigma):
    """The largest error in the first rows, against SciPy in float64."""
    rows = 8
    held = plane.values[: rows + int(4 * sigma) + 1].astype(np.float64)
    expected = scipy.ndimage.gaussian_filter1d(
        scipy.ndimage.gaussian_filter1d(held, sigma, 0)[:rows], sigma, mode="wrap"
    )
    return np.abs(result[:rows] - expected).max()


def sphere_error(plane, result, km):
    """The largest error in some rows, against the mean by area under a Gaussian of the great-circle distance."""
    latitudes, longitudes = np.radians(plane.lat.values), np.radians(plane.lon.values)
    rows = np.searchsorted(plane.lat.values, CHECKED_LATITUDES)
    expected = []
    for own in latitudes[rows]:
        is_near = np.abs(latitudes - own) < 5 * km / EARTH_KM
        near = latitudes[is_near, None]
        cosines = np.sin(own) * np.sin(near) + np.cos(own) * np.cos(near) * np.cos(longitudes)
        weights = np.exp(-0.5 * (np.arccos(cosines.clip(-1, 1)) * EARTH_KM / km) ** 2) * np.cos(near)
        spectra = np.fft.rfft(weights / weights.sum()) * np.fft.rfft(plane.values[is_near].astype(np.float64))
        expected.append(np.fft.irfft(spectra.sum(0), longitudes.size))
    return np.abs(result[rows] - expected).max() / np.abs(np.subtract(expected, 0.5)).max()


def time_case(runtime, per_degree, km, count):
    """The milliseconds of both filters, for each treatment of holes."""
    maps = random_maps(per_degree, count)
    source = runtime.upload(maps.values)
    out = runtime.empty(maps.shape, maps.dtype)
    pixels = float(np.degrees(km / EARTH_KM) * per_degree)
    filters = {
        "flat": (pixels, functools.partial(flat_error, sigma=pixels), 1e-5),
        "sphere": (f"{km}km", functools.partial(sphere_error, km=km), SPHERE_TOLERANCE),
    }
    results = {"propagate": {}, "preserve": {}}
    for nan, milliseconds in results.items():
        for name, (sigma, error_of, tolerance) in filters.items():
            call = functools.partial(bound_gaussian(runtime, maps, source, sigma, nan), source, out)
            out.fill(np.nan)
            call()
            error = error_of(maps[-1], measure.on_host(out[-1]))
            if not error <= tolerance:
                raise SystemExit(f"The {name} filter of {km} km is wrong: error {error:.1e}")
            milliseconds[name] = measure.median_ms(call, runtime.wait)
    return results


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    os.environ["HALOCONV_THREADS"] = "1"
    runtime = get_runtime(arguments.device)
    repeats = MORE_MAPS_ON_GPU if arguments.device == "cuda" else 1
    results = {}
    for per_degree, km, count in CASES:
        for nan, milliseconds in time_case(runtime, per_degree, km, count * repeats).items():
            label = f"1/{per_degree} degree, {km} km, {nan}"
            flat, sphere = milliseconds["flat"], milliseconds["sphere"]
            print(f"{label}: flat {flat:.2f} ms, sphere {sphere:.2f} ms, ratio {sphere / flat:.2f}", flush=True)
            results[label] = milliseconds
    measure.save(arguments.out, f"sphere_{arguments.device}", results)


if __name__ == "__main__":
    main()
