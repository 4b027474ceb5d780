"""Saves a job's weights as its steps use them, and draws their sections."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from haloconv.base.amounts import format_shape
from haloconv.base.summary import Summary
from haloconv.design.design import design_job
from haloconv.inspecting.picture import Panel, save_png, side_by_side
from haloconv.job.model import Job
from haloconv.steps.context import TreatedWeights
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_LEFT_OUT = {"at_edge": "at an edge", "near_another": "near another", "too_bright": "in a clump or saturated"}


def _widths(weights: TreatedWeights) -> list[dict[str, Any]] | None:
    """A PSF's full width at half maximum along each of its axes. The size and unit are None without a voxel size."""
    if weights.widths is None:
        return None
    return [
        {"axis": axis, "voxels": width, "size": voxel and width * voxel.value, "unit": voxel and voxel.unit}
        for axis, width, voxel in zip(weights.axes, weights.widths, weights.voxel_sizes)
    ]


def _width_in_words(width: dict[str, Any]) -> str:
    size = f" ({float(format(width['size'], '.3g')):g} {width['unit']})" if width["unit"] else ""
    return f"{width['axis']} {width['voxels']:.1f} voxels{size}"


def _beads_in_words(beads: dict[str, int]) -> str:
    left_out = ", ".join(f"{beads[key]:,} {reason}" for key, reason in _LEFT_OUT.items() if beads[key])
    return f"{beads['used']:,} used" + (f"; left out: {left_out}" if left_out else "")


class SavedWeights(Summary):
    def __init__(self, entries: list[dict[str, Any]], warnings: list[str]) -> None:
        self._entries = entries
        self._warnings = warnings

    def to_dict(self) -> dict[str, Any]:
        return {"weights": self._entries, "warnings": self._warnings}

    def _rows(self) -> list[tuple[str, str]]:
        rows = []
        for entry in self._entries:
            form = f"{format_shape(entry['shape'])} ({', '.join(entry['axes'])})"
            rows.append(("Kernel", f"{entry['name']}, {form}"))
            if entry["fwhm"]:
                rows.append(("FWHM", ", ".join(map(_width_in_words, entry["fwhm"]))))
            if entry["beads"]:
                rows.append(("Beads", _beads_in_words(entry["beads"])))
            rows.append(("Saved", f"{entry['path']}, {entry['picture']}"))
        return rows + [("Warning", warning) for warning in self._warnings]


def _sections(weights: TreatedWeights) -> Iterator[Panel]:
    """Through the middle, along each pair of the longest three axes. A square root brings out the faint parts."""
    magnitude = np.sqrt(np.abs(weights.values))
    values = magnitude if weights.values.dtype.kind == "c" else np.copysign(magnitude, weights.values)
    if values.ndim == 1:
        yield Panel(f"square root, {weights.axes[0]}", values[None], clipped=0)
    longest = sorted(np.argsort(values.shape)[-3:].tolist())
    for pair in itertools.combinations(longest, 2):
        index = tuple(slice(None) if axis in pair else n // 2 for axis, n in enumerate(values.shape))
        yield Panel(f"square root, {weights.axes[pair[0]]} by {weights.axes[pair[1]]}", values[index], clipped=0)


def _save_array(values: Array, path: str) -> None:
    """A file that is there already is never replaced."""
    np.save(content := io.BytesIO(), values)
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(path):
            Path(path).write_bytes(content.getvalue())
        elif not os.path.isfile(path) or Path(path).read_bytes() != content.getvalue():
            raise JobError(f"{path} exists and holds something else.", "Remove it, or choose another folder.")
    except OSError as error:
        raise JobError(f"Can't write {path}: {error.strerror}.", "Choose another folder.") from error


def save_weights(job: Job, folder: str) -> SavedWeights:
    """Files are named by their weights' digest, so that those of different settings lie side by side."""
    notes = design_job(job).notes
    if not notes.used_weights:
        raise JobError(
            "no step has a kernel, a PSF or a template, so there is nothing to save.", where=job.where("steps")
        )
    entries = []
    for digest, weights in notes.used_weights.items():
        stem = os.path.join(folder, f"weights-{digest[:8]}")
        picture = side_by_side(list(_sections(weights)))
        _save_array(weights.values, f"{stem}.npy")
        save_png(picture, f"{stem}.png")
        form = {"shape": list(weights.values.shape), "axes": list(weights.axes)}
        measured = {"fwhm": _widths(weights), "beads": weights.beads and weights.beads._asdict()}
        entries.append({"name": weights.name, **form, **measured, "path": f"{stem}.npy", "picture": f"{stem}.png"})
    return SavedWeights(entries, list(dict.fromkeys(notes.warnings)))
