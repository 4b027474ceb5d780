"""The public functions on arrays. docs/python-reference.md is written from their docstrings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from haloconv.api.prepared import Prepared
from haloconv.api.recent import prepared_steps

AxesLike = int | str | Sequence[int | str] | None
StepsLike = Sequence[Mapping[str, Any]] | Mapping[str, Any]


def prepare(
    steps: StepsLike,
    *,
    dtype: DTypeLike | None = None,
    device: str = "auto",
    extra_inputs: Mapping[str, Any] | None = None,
    voxel_size: Any = None,
    skew: Mapping[str, Any] | None = None,
    of: str | Sequence[str] | None = None,
) -> Prepared:
    """Check steps once, for use on many arrays.

    Parameters
    ----------
    steps : sequence of mappings
        As for `apply`. Kernels that are given as arrays are copied.
    extra_inputs : mapping, optional
        As for `apply`. They are not copied, and a call may give its own in their place.
    dtype, device, voxel_size, skew, of
        As for `apply`.

    Returns
    -------
    callable
        `op(x, out=None, extra_inputs=None)` does what `apply` does, with no set-up for a known shape and dtype. `out`
        may be `x`.

    Examples
    --------
    >>> double = hc.prepare({"convolve": {"weights": [2]}})
    >>> x = np.arange(3.0)
    >>> double(x, out=x)
    array([0., 2., 4.])
    """
    return Prepared(steps, dtype, device, None, extra_inputs, {"voxel_size": voxel_size, "skew": skew, "of": of})


def apply(
    x: Any,
    steps: StepsLike,
    *,
    dtype: DTypeLike | None = None,
    device: str = "auto",
    extra_inputs: Mapping[str, Any] | None = None,
    voxel_size: Any = None,
    skew: Mapping[str, Any] | None = None,
    of: str | Sequence[str] | None = None,
) -> Any:
    """Apply steps that are written as in a job file.

    Parameters
    ----------
    x : NumPy, CuPy, Dask, Zarr or xarray array, or xarray Dataset
        The values to filter. In a Dataset, each variable that has the filtered dimensions is filtered.
    steps : sequence of mappings
        The steps, as in `[{"gaussian": {"sigma": 2}}, ...]`. A single step needs no list.
    extra_inputs : mapping, optional
        More arrays for the steps to read, by name. Their axes are matched by name, or else from the right.
    dtype : dtype, optional
        The result's dtype. By default it is float32, or float64 for float64 and for 32- and 64-bit integers.
        The rank filters keep the input's dtype.
    device : str
        `auto`, `cpu` or `cuda`. `cuda` never falls back to the CPU.
    voxel_size : str, sequence or mapping, optional
        The voxel size with its unit, as in `["2um", "0.5um", "0.5um"]`, so that sizes may have units. A DataArray's
        coordinates give one too.
    skew : mapping, optional
        As a job's `input.skew`, for the step `deskew`.
    of : str or sequence, optional
        The name of the result, or the names of several. By default it is the last step's.

    Returns
    -------
    array
        An array of the same kind as `x`, except that a Zarr array gives a Dask array. A Dask array is lazy.
        Several results, such as a bank's, lie along a new first axis. A table is a structured NumPy array, and for a
        lazy `x` a `dask.delayed` one.

    Examples
    --------
    >>> bank = {"soft": {"gaussian": {"sigma": 2}}, "edges": {"gradient_magnitude": {"sigma": 1}}}
    >>> hc.apply(np.ones((8, 8)), [{"uniform": {"size": 3}}, {"bank": bank}]).shape
    (2, 8, 8)
    >>> hc.apply(np.arange(6), {"bin": {"factor": "1um", "statistic": "max"}}, voxel_size="500nm")
    array([1, 3, 5])
    """
    return prepared_steps(steps, dtype, device, voxel_size=voxel_size, skew=skew, of=of)(x, extra_inputs=extra_inputs)


def convolve(
    x: Any,
    weights: Any,
    *,
    mode: str | None = None,
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    axes: AxesLike = None,
    method: str = "auto",
    nan: str = "propagate",
    dtype: DTypeLike | None = None,
    device: str = "auto",
    voxel_size: Any = None,
) -> Any:
    """Convolve along up to three axes, as `scipy.ndimage.convolve` does.

    Parameters
    ----------
    x : NumPy, CuPy, Dask, Zarr or xarray array, or xarray Dataset
        The values to filter. In a Dataset, each variable that has the filtered dimensions is filtered.
    weights : array, nested list, path or mapping
        The kernel. One with N dimensions filters the last N spatial axes, or else its axis `i` goes with `axes[i]`.
        A mapping has the keys of a job's kernel, as in `{"disk": 5}`.
    origin : int or sequence
        Shifts the kernel by this many voxels, as in SciPy.
    mode : str, sequence or mapping, optional
        What lies beyond the edges: `reflect`, `mirror`, `nearest`, `wrap` or `constant`. Give one for all axes, one for
        each filtered axis, or a mapping from axis names, which may leave axes out. By default an axis reflects, but a
        DataArray's longitude wraps if it spans the globe.
    cval : float
        The value beyond the edges in the constant mode.
    axes : int, str or sequence, optional
        The axes to filter, by position or name. By default they are the spatial axes, never time or channel.
    method : str
        `auto`, `direct`, `separable`, `tensor`, `fft`, `patch_fft` or `block_fft`. It changes the speed, not the
        answer.
    nan : str
        `propagate` spreads NaN, `interpolate` fills it in from its neighbours, and `preserve` leaves it where it is.
    dtype : dtype, optional
        The result's dtype. By default it is float32, or float64 for float64 and for 32- and 64-bit integers.
    device : str
        `auto`, `cpu` or `cuda`. `cuda` never falls back to the CPU.
    voxel_size : str, sequence or mapping, optional
        The voxel size with its unit, as in `["2um", "0.5um", "0.5um"]`, so that sizes may have units. A DataArray's
        coordinates give one too.

    Returns
    -------
    array
        An array of the same kind as `x`, except that a Zarr array gives a Dask array. A Dask array is lazy.

    Examples
    --------
    >>> hc.convolve(np.array([0, 0, 1, 0, 0], "uint8"), [1, 2, 3])
    array([0., 1., 2., 3., 0.], dtype=float32)
    """
    step = dict(weights=weights, mode=mode, cval=cval, origin=origin, axes=axes, method=method, nan=nan)
    return prepared_steps({"convolve": step}, dtype, device, "convolve", voxel_size=voxel_size)(x)


def correlate(
    x: Any,
    weights: Any,
    *,
    mode: str | None = None,
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    axes: AxesLike = None,
    method: str = "auto",
    nan: str = "propagate",
    dtype: DTypeLike | None = None,
    device: str = "auto",
    voxel_size: Any = None,
) -> Any:
    """Correlate along up to three axes, as `scipy.ndimage.correlate` does.

    Parameters
    ----------
    x : NumPy, CuPy, Dask, Zarr or xarray array, or xarray Dataset
        The values to filter. In a Dataset, each variable that has the filtered dimensions is filtered.
    weights : array, nested list, path or mapping
        The kernel, as for `convolve`, but it is not flipped. A complex kernel is conjugated.
    mode, cval, origin, axes, method, nan, dtype, device, voxel_size
        As for `convolve`.

    Returns
    -------
    array
        An array of the same kind as `x`, except that a Zarr array gives a Dask array. A Dask array is lazy.

    Examples
    --------
    >>> hc.correlate(np.array([0, 0, 1, 0, 0], "uint8"), [1, 2, 3])
    array([0., 3., 2., 1., 0.], dtype=float32)
    """
    step = dict(weights=weights, mode=mode, cval=cval, origin=origin, axes=axes, method=method, nan=nan)
    return prepared_steps({"correlate": step}, dtype, device, "correlate", voxel_size=voxel_size)(x)


def gaussian_filter(
    x: Any,
    sigma: Any = None,
    *,
    fwhm: Any = None,
    radius: Any = None,
    derivatives: str = "pixel",
    order: Any = 0,
    truncate: float = 4.0,
    mode: str | None = None,
    cval: float = 0.0,
    axes: AxesLike = None,
    method: str = "auto",
    nan: str = "propagate",
    dtype: DTypeLike | None = None,
    device: str = "auto",
    voxel_size: Any = None,
) -> Any:
    """Filter with a Gaussian or its derivatives, as `scipy.ndimage.gaussian_filter` does.

    Parameters
    ----------
    x : NumPy, CuPy, Dask, Zarr or xarray array, or xarray Dataset
        The values to filter. In a Dataset, each variable that has the filtered dimensions is filtered.
    sigma : float, str, sequence or mapping
        The standard deviation, in pixels or with a unit as in `"0.4um"`. Give one for all spatial axes, one for each,
        or a mapping from axis names.
    fwhm : float, str, sequence or mapping, optional
        The full width at half maximum, in place of `sigma`.
    order : int, sequence or mapping
        The derivative to take along each axis.
    derivatives : str
        The unit of that derivative: per `pixel`, per unit of length (`physical`), or per sigma (`normalized`).
    radius : int, str, sequence or mapping, optional
        Where the kernel ends, in place of `truncate`.
    truncate : float
        Where the kernel ends, in sigmas.
    mode, cval, axes, method, nan, dtype, device, voxel_size
        As for `convolve`.

    Returns
    -------
    array
        An array of the same kind as `x`, except that a Zarr array gives a Dask array. A Dask array is lazy.

    Examples
    --------
    >>> globe = np.zeros((4, 6))
    >>> globe[0, 0] = 1
    >>> hc.gaussian_filter(globe, 1, mode=["reflect", "wrap"])[0].round(2)
    array([0.26, 0.16, 0.03, 0.01, 0.03, 0.16])
    """
    step = dict(sigma=sigma, order=order, truncate=truncate, mode=mode, cval=cval, axes=axes, method=method, nan=nan)
    if fwhm is not None or radius is not None or derivatives != "pixel":
        step |= dict(fwhm=fwhm, radius=radius, derivatives=derivatives)
    return prepared_steps({"gaussian": step}, dtype, device, "gaussian_filter", voxel_size=voxel_size)(x)
