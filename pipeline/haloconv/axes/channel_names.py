"""Pairs the channels of an image with those of a flat field or a PSF, by their names."""

from __future__ import annotations

from collections.abc import Sequence

from haloconv_workers.core.errors import JobError


def channel_order(names: Sequence[str], other_names: Sequence[str], remedy: str) -> list[int] | None:
    """For each channel of an image, the index of the other file's channel of that name. Raises JobError.

    The result is None if the names say nothing against pairing by index: they are unrelated, or in the same order.
    """
    own, other = ([name.strip().casefold() for name in listed] for listed in (names, other_names))
    is_complete = all(other.count(name) == 1 for name in own)
    is_in_order = all(other[index : index + 1] == [name] for index, name in enumerate(own) if name in other)
    if is_in_order and (len(own) == len(other) or not is_complete):
        return None
    if not is_complete:
        raise JobError(
            f"its channels are {', '.join(other_names)}, and the input's are {', '.join(names)}. Only some of the "
            "names match, and at other indices.",
            remedy,
        )
    return [other.index(name) for name in own] if own else None
