"""Reads a matrix of weights from text, as programs, spreadsheets and people save it. Raises JobError."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haloconv.base import limits
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.stencil import Weights

_NUMBER = re.compile(r"[+-]?((\d++[.,]?\d*+|[.,]\d++)([ed][+-]?\d++)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_PLAIN = str.maketrans(
    {
        **dict.fromkeys("−–", "-"),
        **dict.fromkeys("\xa0\u2009\u202f\u3000", " "),
        **dict.fromkeys("“”'‘’", '"'),
        "\u200b": None,
    }
)
_NO_BRACKETS = str.maketrans(dict.fromkeys("[]{}", " "))
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_MISSING = re.compile(r"<?NA>?|#?N/A|N\.A\.|NULL|NONE|MISSING|#[A-Z/0]+[!?]|[?.]|--?", re.IGNORECASE)
"""What R, pandas, spreadsheets and people write for a value that they don't have."""
_BETWEEN = ',;| \t"'


class _Line(NamedTuple):
    number: int
    text: str


def _too_long(line: _Line) -> JobError:
    return JobError(
        f"line {line.number} is over the limit of {limits.WEIGHTS_LENGTH:,} values along an axis.",
        "Give one row of the kernel on each line.",
    )


def _words(line: _Line) -> list[str]:
    # A decimal comma splits a number into two words, so a row may have twice as many words as weights.
    most = 2 * limits.WEIGHTS_LENGTH
    words = re.split(f"[{_BETWEEN}]+", line.text.strip(_BETWEEN), maxsplit=most)
    if len(words) > most:
        raise _too_long(line)
    return words


def _is_title(line: _Line, width: int) -> bool:
    """Tell if a line is a title, above rows of `width` words.

    A row with one mistyped number is not a title, and neither is a row of missing values.
    """
    words = _words(line)
    if len(words) == width and all(_MISSING.fullmatch(word) or _NUMBER.fullmatch(word) for word in words):
        return False
    numbers = sum(bool(_NUMBER.fullmatch(word)) for word in words)
    if not any(map(str.isalpha, words[0])) or _NUMBER.fullmatch(words[0]) or words[0][0] in "0123456789+-.":
        return not numbers and not any(map(str.isdigit, line.text))
    is_mostly_text = 2 * numbers <= len(words)
    return numbers == 0 or (is_mostly_text and len(words) != width)


def _check_line_count(count: int) -> None:
    if count > limits.WEIGHTS_LENGTH:
        raise JobError(f"it has over {limits.WEIGHTS_LENGTH:,} lines or rows.", "Save the kernel as .npy.")


def _filled_lines(text: str) -> list[_Line]:
    """The lines that hold something, without comments and brackets. Each row in brackets becomes a line."""
    _check_line_count(text.count("\n"))
    lines: list[_Line] = []
    for number, line in enumerate(text.translate(_PLAIN).split("\n"), 1):
        # Spreadsheets write an error as #N/A or #DIV/0!, which is no comment.
        line = re.split(r"""(?:^|(?<=\s))"?(?:#(?![A-Z/0]+[!?]|N/A)|%|//|!)""", line, maxsplit=1)[0]
        line = re.sub(r"\]\s*+,?\s*+\[", "]\n[", line)
        if re.fullmatch(r"\s*\[.*\]\s*+", line) and "[[" not in line:
            line = line.replace(";", "\n")
        _check_line_count(len(lines) + line.count("\n"))
        lines += [_Line(number, part.strip(" ")) for part in line.translate(_NO_BRACKETS).split("\n")]
    return [line for line in lines if line.text.strip(_BETWEEN)]


def _data_lines(text: str) -> list[_Line]:
    filled = _filled_lines(text)
    width = len(_words(filled[-1])) if filled else 0
    rows = list(itertools.dropwhile(lambda line: _is_title(line, width), filled))
    if not rows:
        raise JobError("it holds no numbers.", "Give one row of the kernel on each line.")
    gaps = [0, *(i for i in range(1, len(rows)) if rows[i].number > rows[i - 1].number + 1), len(rows)]
    heights = set(np.diff(gaps).tolist())
    if len(gaps) > 2 and len(heights) == 1 and heights != {1}:
        raise JobError(
            f"it has {len(gaps) - 1} equal blocks of rows, which may be planes.",
            "Remove the lines between them, or save a 3-D kernel as .npy or TIFF.",
        )
    return rows


def _separator(rows: Sequence[_Line]) -> str:
    """A regular expression for what separates the numbers."""
    bare = [re.sub(r'"[^"]*"', "0", row.text).strip() for row in rows]
    for mark in ";|":
        if any(mark in text.rstrip(mark) for text in bare):
            return re.escape(mark)
    # A comma beside a quotation mark is no decimal comma.
    if any(re.search(r'"\s*,|,\s*"', re.sub(r'"[^"]*"', '""', row.text)) for row in rows):
        return ","
    if all(re.fullmatch(r"[+-]?\d+,\d+([eE][+-]?\d+)?", text) for text in bare):
        text = bare[0]
        raise JobError(
            f'line {rows[0].number}: "{text}" could be two numbers, or one with a decimal comma.',
            f'Write "{text.replace(",", ", ")}" or "{text.replace(",", ".")}".',
        )
    # Commas are decimal where they all stand between digits, and something else separates the numbers.
    spaced = any(re.search(r"\s", text) for text in bare) or any("," not in text for text in bare)
    if any(re.search(r",(?!\d)|(?<!\d),", text) for text in bare) or not spaced:
        return ","
    return (
        r"\t"
        if any("\t" in text for text in bare) and not any(re.search(r"\S +\S|\t\t", text) for text in bare)
        else r"\s+"
    )


def _cells(row: _Line, separator: str) -> list[str]:
    text = row.text.strip(" ;" if separator != ";" else " ")
    cells = []
    start = 0
    # A separator between quotation marks is part of a cell.
    for match in re.finditer(f'"[^"]*+"|({separator})', text):
        if match[1]:
            cells.append(text[start : match.start()])
            start = match.end()
            if len(cells) > limits.WEIGHTS_LENGTH:
                raise _too_long(row)
    cells.append(text[start:])
    cells = [cell.strip().removeprefix("=").strip('" ') for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def parse_matrix(text: str) -> Weights:
    rows = _data_lines(text)
    separator = _separator(rows)
    table = [_cells(row, separator) for row in rows]
    indent = min(next((i for i, cell in enumerate(cells) if cell), 0) for cells in table)
    table = [cells[indent:] for cells in table]
    for row, cells in zip(rows, table):
        if (bad := next((cell for cell in cells if not _NUMBER.fullmatch(cell)), None)) is not None:
            what = f'"{bad[:40]}" is not a number' if bad else "a value is missing"
            raise JobError(f"line {row.number}: {what}.", "Leave only the numbers, and start any remark with #.")
        if len(cells) != len(table[0]):
            raise JobError(
                f"line {row.number} has {len(cells)} values, and line {rows[0].number} has {len(table[0])}.",
                "Give every row the same length.",
            )
    with_comma = [(row, cell) for row, cells in zip(rows, table) for cell in cells if "," in cell]
    if with_comma:
        mixed = any("." in cell for cells in table for cell in cells)
        if mixed or (separator != ";" and all(_GROUPED.fullmatch(cell) for _, cell in with_comma)):
            row, cell = with_comma[0]
            raise JobError(
                f'line {row.number}: the comma in "{cell}" could mark decimals or thousands.',
                "Use decimal points throughout, and no thousands separator.",
            )
    return np.array([[float(cell.lower().replace(",", ".").replace("d", "e")) for cell in cells] for cells in table])
