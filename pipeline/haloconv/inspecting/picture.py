"""Draws planes side by side, as a PNG."""

from __future__ import annotations

import io
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from haloconv.base.extras import require
from haloconv.base.regular_files import open_regular
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import ceil_div

_COLUMNS = 5
_INCHES = 4.2
_TITLE_WIDTH = 36
"""About so many letters fit above a panel."""
_MARK_COLOUR = "#ff9d1e"
_MOST_STRETCH = 100
"""A plane that is more than this many times as long as it is wide fills its panel, whatever its aspect."""


class Panel(NamedTuple):
    """One plane of a picture."""

    title: str
    values: Array
    aspect: float = 1.0
    """A pixel's height over its width."""
    marks: tuple[Array, Array] | None = None
    """The rows and the columns of the points to circle."""
    is_upward: bool = False
    """True if the first row is drawn at the bottom."""
    clipped: float = 0.5
    """The percentage of the values that lies beyond each end of the grey scale."""

    @property
    def proportion(self) -> float:
        """The plane's height over its width."""
        return float(self.aspect * self.values.shape[0] / self.values.shape[1])


class Graph(NamedTuple):
    """A curve over a logarithmic axis, with one position on that axis marked."""

    title: str
    labels: tuple[str, str]
    """The labels of the horizontal and the vertical axis."""
    x: Sequence[float]
    y: Sequence[float]
    marked: float


def _draw_graph(axes: Any, graph: Graph) -> None:
    axes.semilogx(graph.x, graph.y, "o-", markersize=3)
    axes.axvline(graph.marked, color=_MARK_COLOUR)
    # The first points may be so high that they would flatten the minimum.
    low, high = min(graph.y), max(graph.y[len(graph.y) // 2 :])
    if high > low:
        axes.set_ylim(low - (high - low) / 10, high + (high - low) / 2)
    axes.set_xticks(graph.x[:: 1 + len(graph.x) // 8])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_title(graph.title, parse_math=False)
    axes.set(xlabel=graph.labels[0], ylabel=graph.labels[1])


def side_by_side(panels: Sequence[Panel], graphs: Sequence[Graph] = ()) -> bytes:
    """Each plane has its own grey scale, and its holes are blue. The graphs follow the planes."""
    figures, matplotlib = (require(name, "plot", "A picture") for name in ("matplotlib.figure", "matplotlib"))
    columns = min(len(panels) + len(graphs), _COLUMNS)
    rows = ceil_div(len(panels) + len(graphs), _COLUMNS)
    tallest = max(panel.proportion for panel in panels)
    size = columns * _INCHES, rows * (0.5 + 0.8 * _INCHES * min(1.5, max(0.3, tallest)))
    figure = figures.Figure(figsize=size, layout="constrained")
    for number, panel in enumerate(panels, 1):
        plane = panel.values
        values = (np.abs(plane) if plane.dtype.kind == "c" else plane).astype(np.float64)
        finite = values[np.isfinite(values)]
        low, high = np.percentile(finite, [panel.clipped, 100 - panel.clipped]) if finite.size else (0, 1)
        axes = figure.add_subplot(rows, columns, number)
        colours = matplotlib.colormaps["gray"].with_extremes(bad="#3b6ea5")
        is_thin = len(plane) == 1 or max(panel.proportion, 1 / panel.proportion) > _MOST_STRETCH
        aspect = "auto" if is_thin else panel.aspect
        origin = "lower" if panel.is_upward else "upper"
        image = axes.imshow(values, cmap=colours, vmin=low, vmax=high, aspect=aspect, origin=origin)
        if panel.marks:
            axes.plot(
                *panel.marks[::-1], "o", markersize=11, fillstyle="none", color=_MARK_COLOUR, scalex=False, scaley=False
            )
        axes.set_title(textwrap.fill(panel.title, _TITLE_WIDTH), parse_math=False)
        axes.set_axis_off()
        figure.colorbar(image, ax=axes, shrink=0.8)
    for number, graph in enumerate(graphs, len(panels) + 1):
        _draw_graph(figure.add_subplot(rows, columns, number), graph)
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    return png.getvalue()


def save_png(picture: bytes, path: str | os.PathLike[str]) -> None:
    """Only another PNG is replaced."""
    try:
        if os.path.exists(path):
            with open_regular(os.fspath(path)) as old:
                if old.read(4) not in (b"", b"\x89PNG"):
                    raise JobError(f"{path} exists and is not a PNG.", "Choose another name.")
        Path(path).write_bytes(picture)
    except OSError as error:
        raise JobError(f"Can't write {path}: {error.strerror}.", "Choose another path.") from error
