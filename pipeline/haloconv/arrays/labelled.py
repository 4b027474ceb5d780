"""xarray in, xarray out."""

from __future__ import annotations

from typing import Any

from haloconv.axes import Axes, Axis


def axes_of(x: Any) -> Axes:
    """Dimension names, with voxel sizes from evenly spaced coordinates that have `units`."""
    return tuple(
        Axis.named(dim).along(x[dim].values, x[dim].attrs) if dim in x.coords else Axis.named(dim) for dim in x.dims
    )


def like(x: Any, data: Any) -> Any:
    """`x` with new values. Its encoding is dropped, since that could pack the result into the input's dtype."""
    result = x.copy(deep=False, data=data)
    result.encoding = {}
    return result
