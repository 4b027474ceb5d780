"""Finds the signs and decimal points in a set of file names, such as `z-3.tif` and `z_0.05.tif`.

Hyphens and full stops also separate the parts of a name, so only the whole set shows which they are.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence, Set
from decimal import Decimal

_MINUS = "\ue000"
_POINT = "\ue001"
"""Characters from Unicode's private area stand for signs and decimal points, so that no name is split at them."""
MARKED_NUMBER = re.compile(f"({_MINUS}?[0-9]+(?:{_POINT}[0-9]+)?)")

_NUMBER = re.compile(r"(?<![A-Za-z])(?P<tag>[A-Za-z]*+)(?P<lead>[-+_ =]{0,3}+)(?P<digits>[0-9]++(?:\.[0-9]++)*+)")

Number = int | Decimal


def unmarked(text: str) -> str:
    return text.replace(_MINUS, "-").replace(_POINT, ".")


def value_of(marked: str) -> Number:
    return int(marked) if marked.isdecimal() else Decimal(unmarked(marked))


def _are_signed(leads: Set[str]) -> bool:
    """Whether a hyphen before a number is a sign: some names lack it, or it follows another separator."""
    if len(leads) == 1:
        return leads <= {"_-", "--", "=-"}
    return len({lead[:-1] if lead.endswith(("-", "+")) else lead for lead in leads}) == 1


def _are_decimals(numbers: Set[str]) -> bool:
    """Whether numbers such as 1.25 are fractions. They may also be two counts, such as a stack's and a plane's."""
    parts = [number.split(".") for number in numbers]
    if max(map(len, parts)) != 2:
        return False
    if min(map(len, parts)) == 1:
        return True
    wholes, fractions = map(set, zip(*parts))
    if len(set(map(len, fractions))) > 1:
        # A fraction is padded with zeros in every name or in none, and a count goes from 9 to 10.
        return not any(len(fraction) > 1 and fraction.endswith("0") for fraction in fractions)
    is_grid = min(len(wholes), len(fractions)) > 1 and len(wholes) * len(fractions) == len(parts)
    steps = {after - before for before, after in itertools.pairwise(sorted(map(Decimal, numbers)))}
    return not is_grid or len(steps) == 1


def _marked(match: re.Match[str], is_signed: bool, is_decimal: bool) -> str:
    lead, digits = match["lead"], match["digits"]
    if is_signed and lead.endswith(("-", "+")):
        lead = lead[:-1] + (_MINUS if lead.endswith("-") else "")
    return match["tag"] + lead + (digits.replace(".", _POINT) if is_decimal else digits)


def with_marked_numbers(stems: Sequence[str], tags: Set[str]) -> list[str]:
    """The names with their signs and decimal points marked, for `MARKED_NUMBER`.

    Numbers in different names are paired by the tag that they follow, or else by their position from the end.
    """
    columns = collections.defaultdict(list)
    for index, stem in enumerate(stems):
        seen: collections.Counter[str] = collections.Counter()
        for match in reversed(list(_NUMBER.finditer(stem))):
            tag = match["tag"].lower() if match["tag"].lower() in tags else ""
            seen[tag] += 1
            columns[tag, seen[tag]].append((index, match))
    edits = []
    for column in columns.values():
        leads = {match["lead"] for _, match in column}
        numbers = {match["digits"] for _, match in column}
        is_signed, is_decimal = _are_signed(leads), _are_decimals(numbers)
        if len(column) == len(stems) and len(leads) + len(numbers) > 2 and (is_signed or is_decimal):
            edits += [(index, match.span(), _marked(match, is_signed, is_decimal)) for index, match in column]
    marked = list(stems)
    for index, (start, stop), text in sorted(edits, reverse=True):
        marked[index] = marked[index][:start] + text + marked[index][stop:]
    return marked
