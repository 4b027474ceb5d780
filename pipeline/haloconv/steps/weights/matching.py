"""Transposes weights whose axes have names, to match the volume's axes of those names. Raises JobError."""

from __future__ import annotations

from haloconv.axes.axis import Axes
from haloconv.steps.weights.load import Loaded
from haloconv_workers.core.errors import JobError


def _names(axes: Axes) -> list[str]:
    return [(axis.name or "").lower() for axis in axes]


def matched_by_name(loaded: Loaded, axes: Axes, listed: list[int] | None) -> tuple[Loaded, list[int] | None]:
    """The weights in the order of the axes that they filter, and those axes. `listed` is the step's `axes`.

    Weights go by position unless the volume has a name for each of their axes that is longer than 1.
    """
    names = _names(axes)
    own = _names(loaded.axes)
    shape = loaded.values.shape
    targets = {i: names.index(name) for i, name in enumerate(own) if name and name in names}
    if not loaded.has_own_names or not targets:
        return loaded, listed
    if any(n > 1 and i not in targets for i, n in enumerate(shape)):
        by_position = dict(zip(reversed(range(len(own))), reversed(range(len(axes)) if listed is None else listed)))
        if listed is None and any(by_position.get(i) != axis for i, axis in targets.items()):
            raise JobError(
                f"the axes of {loaded.name} are {', '.join(own)}, and only some of those are among {', '.join(names)}.",
                "Rename them, or give axes to pair them by position.",
            )
        return loaded, listed
    if listed is not None and set(listed) != set(targets.values()):
        return loaded, listed
    chosen = sorted(targets.values()) if listed is None else listed
    order = sorted(targets, key=lambda i: chosen.index(targets[i]))
    single = [i for i in range(len(own)) if i not in targets]
    values = loaded.values.transpose([*order, *single]).reshape([shape[i] for i in order])
    return loaded._replace(values=values, axes=tuple(loaded.axes[i] for i in order)), chosen


def check_order(loaded: Loaded, axes: Axes, chosen: list[int]) -> None:
    """Refuse weights that have the volume's axes in another order.

    Most image formats name their axes only by custom, which is too weak a reason to transpose the weights.
    """
    own = _names(loaded.axes)
    theirs = [_names(axes)[axis] for axis in chosen]
    if own != theirs and sorted(own) == sorted(theirs) and all(own):
        raise JobError(
            f"{loaded.name} has the axes {', '.join(own)}, and the image has {', '.join(theirs)}.",
            f"To match them by name, give the kernel dims: [{', '.join(own)}]. To pair them by position, give the "
            f"step axes: [{', '.join(theirs)}].",
        )
