"""Applies `input.skew` to an image's axes."""

from __future__ import annotations

from haloconv.axes.axis import Axes, label, spatial
from haloconv.axes.doubtful_sizes import AssumedSize
from haloconv.axes.ground import METRE
from haloconv.axes.skew import Skew
from haloconv.settings.input import SkewSettings
from haloconv_workers.core.errors import JobError


def _stack_axis(axes: Axes, letter: str) -> int:
    """The spatial axis with this name. Where the names are others, the three spatial axes are z, y and x in turn."""
    stack = spatial(axes)
    if len(stack) != 3:
        names = ", ".join(label(axes, axis) for axis in stack) or "none"
        raise JobError(
            f"a skewed stack has three spatial axes, and this image has {len(stack)} ({names}).",
            "Name its axes in input.axes, as in [t, z, y, x].",
        )
    named = {str(axes[axis].name).lower(): axis for axis in stack}
    others = [own for own in "zyx" if own not in named]
    unnamed = [axis for axis in stack if str(axes[axis].name).lower() not in ("z", "y", "x")]
    return (dict(zip(others, unnamed)) | named)[letter]


def with_skew(axes: Axes, spec: SkewSettings) -> Axes:
    """The axes, with the skew on the one along which the planes lie. Raises JobError."""
    planes = _stack_axis(axes, "z")
    along = _stack_axis(axes, spec.along)
    for axis in (planes, along):
        size = axes[axis].spacing
        if size is None or isinstance(size, AssumedSize) or not size.in_units_of(METRE):
            raise JobError(
                f"a skew needs the voxel size along {label(axes, axis)}, and the image states no true length for it.",
                "Give input.voxel_size, with the stage's step as z.",
            )
    skew = Skew(spec.angle % 180, along)
    return tuple(axis._replace(skew=skew) if index == planes else axis for index, axis in enumerate(axes))
