"""Writes a small simulated stack and a job for it, with which a new user can try the commands."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from haloconv.base.extras import require
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_SHAPE = (32, 256, 256)
_PLANE_STEP_UM = 0.5
_PIXEL_UM = 0.25
_CELLS = 12
_RADII_UM = (3, 7)
_MEMBRANE_UM = 0.6
_CAMERA_OFFSET = 100
_BACKGROUND_PHOTONS = 20
_MEMBRANE_PHOTONS = 15

_JOB = """\
input: cells.tif
steps:
  - gaussian: {sigma: 0.5um}
  - compute: x - 100            # the camera's offset
output: smooth.ome.tif
run: {block: [16, 256, 256]}    # so that even this small job has two blocks
"""


def _hollow_cells() -> Array:
    """A stack of dim membranes under heavy shot noise."""
    rng = np.random.default_rng(1)
    z, y, x = (np.arange(length) * size for length, size in zip(_SHAPE, (_PLANE_STEP_UM, _PIXEL_UM, _PIXEL_UM)))
    photons = np.full(_SHAPE, float(_BACKGROUND_PHOTONS))
    for _ in range(_CELLS):
        squares = np.ix_(*((along - rng.uniform(0, along[-1])) ** 2 for along in (z, y, x)))
        from_membrane = np.sqrt(sum(squares)) - rng.uniform(*_RADII_UM)
        photons += _MEMBRANE_PHOTONS * np.exp(-((from_membrane / _MEMBRANE_UM) ** 2))
    return (_CAMERA_OFFSET + rng.poisson(photons)).astype(np.uint16)


def write_example(folder: str) -> tuple[Path, Path]:
    """Write the stack and its job into a folder, and return their paths. No file is replaced."""
    tifffile = require("tifffile", "tiff", "The example")
    stack, job = Path(folder, "cells.tif"), Path(folder, "job.yaml")
    for path in (stack, job):
        if os.path.lexists(path):
            raise JobError(f"{path} exists already.", "Give another folder, as in haloconv example trial.")
    metadata = {"axes": "ZYX", "spacing": _PLANE_STEP_UM, "unit": "um"}
    values = _hollow_cells()
    try:
        stack.parent.mkdir(parents=True, exist_ok=True)
        with stack.open("xb") as file:
            tifffile.imwrite(file, values, imagej=True, resolution=(1 / _PIXEL_UM,) * 2, metadata=metadata)
        with job.open("x", encoding="utf-8") as text:
            text.write(_JOB)
    except OSError as error:
        raise JobError(f"Can't write into {folder}: {error.strerror}.", "Choose another folder.") from error
    return stack, job
