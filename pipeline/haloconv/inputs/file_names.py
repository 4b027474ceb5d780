"""Finds the axes in the names of a set of files, such as `cell_t02_ch1_z017.tif`. Raises ValueError."""

from __future__ import annotations

import collections
import datetime
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from haloconv.base.patterns import natural_key

_AXIS_OF_TAG = {
    **dict.fromkeys(("t", "tp", "tm", "time", "timepoint", "frame"), "t"),
    **dict.fromkeys(("pos", "position", "tile", "well", "field", "fov", "site"), "position"),
    **dict.fromkeys(("c", "ch", "chn", "chan", "channel", "w"), "c"),
    **dict.fromkeys(("z", "slice", "plane", "section"), "z"),
}
_ORDER = ("t", "position", "c", None, "z")
_SEPARATORS = re.compile(r"[-_. /]+")
_NUMBER = re.compile(r"([0-9]+)")
_DATE = re.compile(r"(19|20)[0-9]{6}")
_JITTER = 0.2
"""The share by which a step between time stamps, or between months, may exceed the shortest step."""


class MissingFileError(ValueError):
    """The names form a grid, such as of times and planes, and one place in it has no file."""


class Token(NamedTuple):
    """A part of the names that varies: a number, or a word such as DAPI."""

    axis: str | None
    """None if the names don't say what it counts."""
    values: Sequence[int] | Sequence[str]
    """One for each file."""

    @property
    def distinct(self) -> list[int | str]:
        return sorted(set(self.values), key=lambda value: natural_key(str(value)))


def _stray(names: Sequence[str]) -> ValueError:
    """Blames a name that is unlike most, and offers a pattern for those."""
    forms = [_NUMBER.sub("0", name) for name in names]
    common = collections.Counter(forms).most_common(1)[0][0]
    alike = [name for name, form in zip(names, forms) if form == common]
    odd = next(name for name, form in zip(names, forms) if form != common)
    pattern = "".join(
        parts[0] if len(set(parts)) == 1 else "?" * len(parts[0]) if len(set(map(len, parts))) == 1 else "[0-9]*"
        for parts in zip(*map(_NUMBER.split, alike))
    )
    return ValueError(f"{odd} is not named like {alike[0]}. End the path in a pattern such as {pattern}")


def _tokens(names: Sequence[str]) -> Iterator[Token]:
    split = [_SEPARATORS.split(name.rpartition(".")[0] or name) for name in names]
    if len(set(map(len, split))) > 1:
        raise _stray(names)
    before = ""
    for words in zip(*split):
        pieces = [_NUMBER.split(word) for word in (words if len(set(words)) > 1 else words[:1])]
        if len({tuple(parts[::2]) for parts in pieces}) > 1:
            yield Token("c", words)
        else:
            # Text and numbers alternate. A number's tag is the text before it, which may be a word of its own.
            for i in range(1, len(pieces[0]), 2):
                tag = pieces[0][i - 1] or before
                numbers = [int(parts[i]) for parts in pieces]
                if len(set(numbers)) > 1:
                    yield Token(_AXIS_OF_TAG.get(tag.lower()), numbers)
        before = words[0]


def _independent(tokens: Sequence[Token]) -> list[Token]:
    """Without those that follow from others, as a running number or a time stamp does."""
    kept: list[Token] = []
    told_apart = 1
    for token in sorted(tokens, key=lambda token: (token.axis is None, isinstance(token.values[0], int))):
        count = len(set(zip(token.values, *(other.values for other in kept))))
        if count > told_apart:
            kept.append(token)
            told_apart = count
    return [token for token in tokens if any(token is other for other in kept)]


def _check_words(names: Sequence[str], tokens: Sequence[Token]) -> None:
    """Numbered planes with one stray name among them are not a set of channels."""
    if len(tokens) == 1 and isinstance(tokens[0].values[0], str):
        forms = {_NUMBER.sub("0", str(word)) for word in tokens[0].values}
        if len(forms) < len(names):
            raise _stray(names)


def _check_complete(names: Sequence[str], tokens: Sequence[Token]) -> None:
    seen: dict[tuple[object, ...], str] = {}
    for name, *values in zip(names, *(token.values for token in tokens)):
        if (other := seen.setdefault(tuple(values), name)) != name:
            raise ValueError(f"{other} and {name} have the same numbers. Move one away")
    if len(seen) < math.prod(len(token.distinct) for token in tokens):
        absent = next(found for found in itertools.product(*(t.distinct for t in tokens)) if found not in seen)
        where = ", ".join(f"{token.axis or 'number'} {value}" for token, value in zip(tokens, absent))
        raise MissingFileError(
            f"no file has {where}, in names like {names[0]}. Restore it, or match fewer with a pattern"
        )


def arrange(names: Sequence[str]) -> tuple[list[Token], list[int]]:
    """A token for each new axis, and the files' positions among `names` in C order.

    Where the tags say what the axes are, they come in the order time, position, channel, z. Otherwise they come as in
    the names.
    """
    tokens = _independent(list(_tokens(names)))
    _check_words(names, tokens)
    _check_complete(names, tokens)
    if len({token.axis for token in tokens}) == len(tokens):
        tokens.sort(key=lambda token: _ORDER.index(token.axis))
    ranks = [{value: rank for rank, value in enumerate(token.distinct)} for token in tokens]
    places = list(zip(*(map(rank.__getitem__, token.values) for rank, token in zip(ranks, tokens))))
    return tokens, sorted(range(len(names)), key=places.__getitem__)


def _places(numbers: list[int]) -> list[int]:
    """Numbers as places on a line. Dates such as 20200131 count in days, so that a month's end is no gap."""
    if not all(_DATE.fullmatch(str(number)) for number in numbers):
        return numbers
    try:
        return [datetime.date.fromisoformat(str(number)).toordinal() for number in numbers]
    except ValueError:
        return numbers


def first_gap(token: Token, is_channel: bool) -> tuple[int, int] | None:
    """The first two numbers in a row between which a file is missing, to judge by the shortest step.

    Channels are often named by wavelength, so they have a gap only if every step is a multiple of the shortest.
    """
    numbers = [value for value in token.distinct if isinstance(value, int)]
    steps = [after - before for before, after in itertools.pairwise(_places(numbers))]
    shortest = min(steps, default=1)
    if is_channel and any(step % shortest for step in steps):
        return None
    # Positions that were rounded to whole numbers make steps that differ by one. With a step of 1, they are a count.
    slack = 0 if shortest == 1 else max(1, _JITTER * shortest)
    return next((pair for pair, step in zip(itertools.pairwise(numbers), steps) if step > shortest + slack), None)
