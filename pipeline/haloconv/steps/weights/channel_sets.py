"""Pairs the channels in one file of weights with those of the image. Raises JobError."""

from __future__ import annotations

from haloconv.axes.axis import Axis, label, spatial
from haloconv.axes.channel_names import channel_order
from haloconv.steps.context import Context
from haloconv.steps.weights.load import Loaded
from haloconv_workers.core.errors import JobError

_REMEDY = "Rename them, or give each channel a file of its own under channels."


def channels_in_image_order(context: Context, axis: Axis, length: int) -> list[int]:
    """For each stored channel of the image, the index of its weights along the weights' channel `axis`."""
    names = next((own.labels for own in context.axes if own.channels), ())
    order = channel_order(names, axis.labels, _REMEDY)
    if order is None:
        return list(range(length))
    context.graph.corrects("0.3.0", "a file's kernels were paired with channels by index, against their names")
    return order


def check_no_channels(context: Context, loaded: Loaded) -> None:
    """Refuse a file with weights for several channels, where the job names neither `channel_axis` nor `axes`.

    Many programs save a stack's planes as channels, so nameless ones count only if space has too few axes for them.
    """
    if not any(axis.channels for axis in context.axes):
        return
    has_too_many = sum(length > 1 for length in loaded.values.shape) > len(spatial(context.axes))
    for index, (axis, length) in enumerate(zip(loaded.axes, loaded.values.shape)):
        if axis.kind == "channel" and not axis.is_inferred and length > 1 and (axis.labels or has_too_many):
            raise JobError(
                f"{loaded.name} has {length} channels.",
                "To filter each channel of the image with its own, give the kernel as {path: ..., channel_axis: "
                f"{label(loaded.axes, index)}}}.",
            )
