"""The public rank filters on arrays. They take the arguments of `scipy.ndimage`, in its order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from haloconv.api.functions import AxesLike
from haloconv.api.recent import prepared_steps


def _filtered(kind: str, x: Any, keys: dict[str, Any], output: Any, device: str, voxel_size: Any) -> Any:
    out = output if isinstance(getattr(output, "shape", None), tuple) and not isinstance(output, np.dtype) else None
    dtype = output if out is None else out.dtype
    wants_bool = getattr(x, "dtype", None) == np.bool_ if dtype is None else dtype in (bool, np.bool_, "bool")
    if not wants_bool:
        return prepared_steps({kind: keys}, dtype, device, f"{kind}_filter", voxel_size=voxel_size)(x, out)
    # Steps keep bool as uint8.
    result = prepared_steps({kind: keys}, None, device, f"{kind}_filter", voxel_size=voxel_size)(x).astype(bool)
    if out is None:
        return result
    out[...] = result
    return out


def median_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = None,
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: AxesLike = None,
    nan: str = "propagate",
    method: str = "auto",
    device: str = "auto",
    voxel_size: Any = None,
) -> Any:
    """Take the median of each voxel's window, with the values that `scipy.ndimage.median_filter` gives.

    Parameters
    ----------
    input : NumPy, CuPy, Dask, Zarr or xarray array, or xarray Dataset
        The values to filter. In a Dataset, each variable that has the filtered dimensions is filtered.
    size : int, str, sequence or mapping
        The sides of a box, in pixels or with a unit as in `"2um"`: one for all spatial axes, one for each, or a mapping
        from axis names. Of an even number of values, the median is the higher of the middle two.
    footprint : array, nested list, path or mapping
        The window in place of `size`, given as a kernel is. It covers the voxels where an array is not zero, or a
        shape such as `{"disk": "30um"}`.
    output : array or dtype, optional
        An array to fill, which may be `input`, or else the result's dtype. By default that is the input's dtype, or a
        float if the input's can't hold `cval`.
    mode, cval, origin, axes, device, voxel_size
        As for `convolve`.
    nan : str
        With `propagate`, a window that has NaN gives NaN. `interpolate` takes the median of the other values, and
        `preserve` does so too but leaves each NaN where it is.
    method : str
        `auto`, `network`, `histogram`, `bisection` or `running`. It changes the speed, not the answer.

    Returns
    -------
    array
        An array of the same kind as `input`, except that a Zarr array gives a Dask array. A Dask array is lazy.

    Examples
    --------
    >>> hc.median_filter(np.array([1, 2, 900, 4, 5], "uint16"), 3)
    array([1, 2, 4, 5, 5], dtype=uint16)
    """
    keys = dict(size=size, footprint=footprint, mode=mode, cval=cval, origin=origin, axes=axes, nan=nan, method=method)
    return _filtered("median", input, keys, output, device, voxel_size)


def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = None,
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: AxesLike = None,
    nan: str = "propagate",
    method: str = "auto",
    device: str = "auto",
    voxel_size: Any = None,
) -> Any:
    """Take the minimum of each voxel's window, with the values that `scipy.ndimage.minimum_filter` gives.

    Parameters
    ----------
    input : NumPy, CuPy, Dask, Zarr or xarray array, or xarray Dataset
        The values to filter. In a Dataset, each variable that has the filtered dimensions is filtered.
    size, footprint, output, mode, cval, origin, axes, nan, method, device, voxel_size
        As for `median_filter`.

    Returns
    -------
    array
        An array of the same kind as `input`, except that a Zarr array gives a Dask array. A Dask array is lazy.

    Examples
    --------
    >>> hc.minimum_filter(np.array([1, 2, 900, 4, 5], "uint16"), 3)
    array([1, 1, 2, 4, 4], dtype=uint16)
    """
    keys = dict(size=size, footprint=footprint, mode=mode, cval=cval, origin=origin, axes=axes, nan=nan, method=method)
    return _filtered("minimum", input, keys, output, device, voxel_size)


def maximum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = None,
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: AxesLike = None,
    nan: str = "propagate",
    method: str = "auto",
    device: str = "auto",
    voxel_size: Any = None,
) -> Any:
    """Take the maximum of each voxel's window, with the values that `scipy.ndimage.maximum_filter` gives.

    Parameters
    ----------
    input : NumPy, CuPy, Dask, Zarr or xarray array, or xarray Dataset
        The values to filter. In a Dataset, each variable that has the filtered dimensions is filtered.
    size, footprint, output, mode, cval, origin, axes, nan, method, device, voxel_size
        As for `median_filter`.

    Returns
    -------
    array
        An array of the same kind as `input`, except that a Zarr array gives a Dask array. A Dask array is lazy.

    Examples
    --------
    >>> hc.maximum_filter(np.array([1, 2, 900, 4, 5], "uint16"), 3)
    array([  2, 900, 900, 900,   5], dtype=uint16)
    """
    keys = dict(size=size, footprint=footprint, mode=mode, cval=cval, origin=origin, axes=axes, nan=nan, method=method)
    return _filtered("maximum", input, keys, output, device, voxel_size)
