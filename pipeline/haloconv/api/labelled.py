"""xarray in, xarray out."""

from __future__ import annotations

from typing import Any

from haloconv.base.axes import Axes, Axis, bank_axis_name


def axes_of(x: Any) -> Axes:
    """Dimension names, with voxel sizes from evenly spaced coordinates that have `units`."""
    return tuple(
        Axis.named(dim).along(x[dim].values, x[dim].attrs) if dim in x.coords else Axis.named(dim) for dim in x.dims
    )


def like(x: Any, data: Any, names: tuple[str, ...]) -> Any:
    """`x` with new values, and a first dimension for a bank's `names`.

    Its encoding is dropped, since that could pack the result into the input's dtype.
    """
    x = x.expand_dims({bank_axis_name(x.dims): list(names)}) if names else x
    result = x.copy(deep=False, data=data)
    result.encoding = {}
    return result
