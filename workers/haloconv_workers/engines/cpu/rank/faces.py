"""Filters the inside of an array apart from its faces.

A small window costs little more than a copy of the array does. The inside needs no boundary, so its tiles are read
where they lie, and only the thin layers at the faces are gathered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime

Engine = Callable[[RankProblem], Iterable[Scheme]]

_MOST_VOXELS = 27
"""Beside a larger window's network, gathering a tile takes no time to speak of."""
_LEAST_INSIDE_BYTES = 1 << 20
_SECONDS_PER_ROW_END = 40e-9
"""The layers at the ends of the rows use only a few values of each line of the cache."""


def _layers(whole: Region, inside: Region) -> Iterator[Region]:
    """Boxes that together are the part of `whole` around `inside`."""
    for axis, ((start, stop), (low, high)) in enumerate(zip(whole.spans, inside.spans)):
        for a, b in ((start, low), (high, stop)):
            if a < b:
                yield Region.of([*inside.spans[:axis], (a, b), *whole.spans[axis + 1 :]])


def _part(problem: RankProblem, part: Region) -> RankProblem:
    return problem._replace(target=problem.target.view(part.shape), offset=part.moved(problem.offset).start)


def _faces_apart(engine: Engine, problem: RankProblem) -> Iterator[Scheme]:
    """The scheme that gives each part to an engine, if the window is cheap and the array is large."""
    is_cheap = problem.count <= _MOST_VOXELS or (problem.is_extreme and problem.is_box)
    axes = zip(problem.source.shape, problem.shift, problem.taps)
    whole = Region.whole(problem.target.shape)
    inside = whole.intersection(Region.of([(-shift, length - shift - taps + 1) for length, shift, taps in axes]))
    is_large = inside.size * problem.dtype.itemsize >= _LEAST_INSIDE_BYTES
    if not is_cheap or not is_large or inside == whole or problem.is_one_of_many:
        return
    parts = [inside, *_layers(whole, inside)]
    offers = [list(engine(_part(problem, part))) for part in parts]
    if not all(offers):
        return
    schemes = [min(own, key=lambda scheme: scheme.seconds) for own in offers]

    def bind(runtime: Runtime) -> Operation:
        calls = [(scheme.bind(runtime), part.slices()) for scheme, part in zip(schemes, parts)]

        def run(source: Array, target: Array) -> None:
            for operation, index in calls:
                operation(source, target[index])

        return run

    row_ends = sum(part.size // part.shape[-1] for part in parts[1:])
    seconds = sum(scheme.seconds for scheme in schemes) + row_ends * _SECONDS_PER_ROW_END
    scratch = max(scheme.scratch for scheme in schemes)
    yield Scheme(schemes[0].method, f"{schemes[0].detail}, and the edges apart", seconds, scratch, bind)


def with_faces_apart(engine: Engine) -> Engine:
    """The engine that offers this scheme beside its own."""
    return lambda problem: [*engine(problem), *_faces_apart(engine, problem)]
