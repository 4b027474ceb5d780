"""Results that show themselves as text, as HTML in a notebook, and as JSON."""

from __future__ import annotations

import html
from abc import ABC, abstractmethod
from typing import Any


def printable(text: str) -> str:
    """Escape the control characters in a user's or a file's text, so that a terminal won't obey them."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


class Summary(ABC):
    """A result that is shown as a table, with a name and a text in each row."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The result as the data that `--json` prints."""

    @abstractmethod
    def _rows(self) -> list[tuple[str, str]]: ...

    def __str__(self) -> str:
        rows = self._rows()
        width = max(len(name) for name, _ in rows) + 2
        return "\n".join(name.ljust(width) + printable(text).replace("\n", "\n" + " " * width) for name, text in rows)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        cell = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
        rows = (
            f"<tr><th {cell}>{html.escape(name)}</th><td {cell}>{html.escape(text)}</td></tr>"
            for name, text in self._rows()
        )
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'
