"""Finds the axes in the names of a set of files, such as `cell_t02_ch1_z017.tif`. Raises JobError."""

from __future__ import annotations

import collections
import contextlib
import datetime
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from haloconv.base.patterns import natural_key
from haloconv.inputs.formats.name_numbers import MARKED_NUMBER, Number, unmarked, value_of, with_marked_numbers
from haloconv_workers.core.errors import JobError

_AXIS_OF_TAG = {
    **dict.fromkeys(("t", "tp", "tm", "time", "timepoint", "frame"), "t"),
    **dict.fromkeys(("pos", "position", "tile", "well", "field", "fov", "site"), "position"),
    **dict.fromkeys(("c", "ch", "chn", "chan", "channel", "w"), "c"),
    **dict.fromkeys(("z", "slice", "plane", "section"), "z"),
}
_GUESS_OF_TAG = {
    **dict.fromkeys(("xy", "scene", "stage", "point", "series", "view", "angle", "row", "col"), "position"),
    "sk": "t",
}
"""Tags that name an axis without moving it: it stays where the numbers with unknown tags stand."""
_SHORT_FOR_POSITION = ("p", "s", "m", "f")
"""These stand for position, stage, mosaic tile and field beside other tags. Alone, they may count planes."""
_TIME_UNITS = ("msec", "msecabs", "ms", "sec", "min")
_LATTICE_STAMP = re.compile(r"[0-9]msec")
"""A lattice light-sheet microscope stamps each name with the time, and counts the times as stacks or iterations."""
_WELL = re.compile(r"[A-P](0?[1-9]|1[0-9]|2[0-4])")
_SITE_OR_WAVELENGTH = re.compile(r"_[sw][0-9]")
"""What follows the well in the names that an ImageXpress gives."""
_ROWS_THAT_ARE_TAGS = set("CFMP")
_ORDER = ("t", "position", "c", None, "z")
_SEPARATORS = re.compile(r"[-_. /]+")
_NUMBER = re.compile(r"([0-9]+)")
_DATE = re.compile(r"(19|20)[0-9]{6}")
_JITTER = 0.2
"""The share by which a step between time stamps, or between months, may exceed the shortest step."""


class MissingFileError(JobError):
    """The names form a grid, such as of times and planes, and one point of it has no file."""


class Token(NamedTuple):
    """A part of the names that varies: a number, or a word such as DAPI."""

    axis: str | None
    """None if the names don't say what it counts."""
    values: Sequence[Number] | Sequence[str]
    """One for each file."""
    guess: str | None = None
    """The likely axis, where the tag is not a sure one. It names the axis, and `axis` still gives its position."""

    @property
    def meaning(self) -> str | None:
        return self.guess or self.axis

    @property
    def distinct(self) -> list[Number | str]:
        return sorted(set(self.values), key=lambda value: natural_key(value) if isinstance(value, str) else value)

    @property
    def defies_natural_order(self) -> bool:
        """Whether signs or decimal points give the numbers another order than their digits do."""
        return self.distinct != sorted(set(self.values), key=lambda value: natural_key(str(value)))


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
    return JobError(f"{odd} is not named like {alike[0]}.", f"End the path in a pattern such as {pattern}.")


def _marked_stems(names: Sequence[str]) -> list[str]:
    return with_marked_numbers([name.rpartition(".")[0] or name for name in names], _AXIS_OF_TAG.keys())


def natural_order(names: Sequence[str]) -> list[int]:
    """The files' positions among `names`, sorted by their text and by the values of their numbers."""
    pieces = [MARKED_NUMBER.split(stem.casefold()) for stem in _marked_stems(names)]
    keys = [[value_of(part) if i % 2 else part for i, part in enumerate(parts)] for parts in pieces]
    is_plain = not any(isinstance(part, Decimal) for key in keys for part in key)
    return list(range(len(names))) if is_plain else sorted(range(len(names)), key=keys.__getitem__)


def _are_wells(words: Sequence[str], example: str) -> bool:
    """Whether the words that vary at one position in names like `example` are a plate's wells, such as A01 and B12."""
    if len(set(words)) < 2 or not all(map(_WELL.fullmatch, words)):
        return False
    rows = {word[0] for word in words}
    is_padded = all(len(word) == len("A01") for word in words)
    return len(rows) > 1 or bool(_SITE_OR_WAVELENGTH.search(example)) or (is_padded and not rows & _ROWS_THAT_ARE_TAGS)


def _guess(tag: str, unit: str, example: str) -> str | None:
    """The axis that a number is likely to count, from the text before and after it in a name like `example`."""
    if tag in _AXIS_OF_TAG:
        return None
    if unit in _TIME_UNITS or (tag in ("stack", "iter") and _LATTICE_STAMP.search(example)):
        return "t"
    tags = set(re.findall(r"([a-z]+)[-_ ]?[0-9]", example.lower()))
    # The Opera Phenix and the Operetta name an image as r01c01f01p01, by its field and its plane.
    is_plane = tag == "p" and "f" in tags
    if tag == "r" and tags >= {"c", "f"}:
        return "position"
    if tag in _SHORT_FOR_POSITION and not is_plane and tags & _AXIS_OF_TAG.keys():
        return "position"
    return _GUESS_OF_TAG.get(tag)


def _tokens(names: Sequence[str]) -> Iterator[Token]:
    split = [_SEPARATORS.split(stem) for stem in _marked_stems(names)]
    if len(set(map(len, split))) > 1:
        raise _stray(names)
    before = ""
    for words in zip(*split):
        pieces = [MARKED_NUMBER.split(word) for word in (words if len(set(words)) > 1 else words[:1])]
        has_several_texts = len({tuple(parts[::2]) for parts in pieces}) > 1
        if _are_wells(words, names[0]):
            yield Token("c" if has_several_texts else _AXIS_OF_TAG.get(words[0][0].lower()), words, "well")
        elif has_several_texts:
            yield Token("c", list(map(unmarked, words)))
        else:
            # Text and numbers alternate. A number's tag is the text before it, which may be a word of its own.
            for i in range(1, len(pieces[0]), 2):
                tag = (pieces[0][i - 1] or before).lower()
                numbers = [value_of(parts[i]) for parts in pieces]
                if len(set(numbers)) > 1:
                    yield Token(_AXIS_OF_TAG.get(tag), numbers, _guess(tag, pieces[0][i + 1].lower(), names[0]))
        before = words[0]


def _independent(tokens: Sequence[Token]) -> list[Token]:
    """Without those that follow from others, as a running number or a time stamp does."""
    kept: list[Token] = []
    told_apart = 1
    for token in sorted(tokens, key=lambda token: (token.axis is None, not isinstance(token.values[0], str))):
        count = len(set(zip(token.values, *(other.values for other in kept))))
        if count > told_apart:
            kept.append(token)
            told_apart = count
    return [token for token in tokens if any(token is other for other in kept)]


def _check_words(names: Sequence[str], tokens: Sequence[Token]) -> None:
    """Numbered planes with one stray name among them are not a set of channels."""
    if len(tokens) == 1 and isinstance(tokens[0].values[0], str) and tokens[0].guess != "well":
        forms = {_NUMBER.sub("0", str(word)) for word in tokens[0].values}
        if len(forms) < len(names):
            raise _stray(names)


def _check_complete(names: Sequence[str], tokens: Sequence[Token]) -> None:
    seen: dict[tuple[object, ...], str] = {}
    for name, *values in zip(names, *(token.values for token in tokens)):
        if (other := seen.setdefault(tuple(values), name)) != name:
            raise JobError(f"{other} and {name} have the same numbers.", "Move one away.")
    if len(seen) < math.prod(len(token.distinct) for token in tokens):
        absent = next(found for found in itertools.product(*(t.distinct for t in tokens)) if found not in seen)
        where = ", ".join(f"{token.meaning or 'number'} {value}" for token, value in zip(tokens, absent))
        raise MissingFileError(
            f"no file has {where}, in names like {names[0]}.", "Restore it, or match fewer with a pattern."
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
    positions = list(zip(*(map(rank.__getitem__, token.values) for rank, token in zip(ranks, tokens))))
    return tokens, sorted(range(len(names)), key=positions.__getitem__)


def _positions(numbers: list[Number]) -> list[int]:
    """Numbers as whole positions on a line. Dates such as 20200131 count in days, so that a month's end is no gap."""
    if numbers and all(_DATE.fullmatch(str(number)) for number in numbers):
        with contextlib.suppress(ValueError):
            return [datetime.date.fromisoformat(str(number)).toordinal() for number in numbers]
    decimals = max((len(f"{Decimal(number):f}".partition(".")[2]) for number in numbers), default=0)
    return [int(number * 10**decimals) for number in numbers]


def first_gap(token: Token, is_channel: bool) -> tuple[Number, Number] | None:
    """The first two numbers in a row between which a file is missing, to judge by the shortest step.

    Channels are often named by wavelength, so they have a gap only if every step is a multiple of the shortest.
    """
    numbers = [value for value in token.distinct if not isinstance(value, str)]
    steps = [after - before for before, after in itertools.pairwise(_positions(numbers))]
    shortest = min(steps, default=1)
    if is_channel and any(step % shortest for step in steps):
        return None
    # Positions that were rounded to whole numbers make steps that differ by one. With a step of 1, they are a count.
    slack = 0 if shortest == 1 else max(1, _JITTER * shortest)
    return next((pair for pair, step in zip(itertools.pairwise(numbers), steps) if step > shortest + slack), None)
