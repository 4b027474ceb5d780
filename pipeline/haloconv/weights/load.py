"""Loads and checks weights."""

from __future__ import annotations

import hashlib
import math

import numpy as np

from haloconv import limits
from haloconv.job.steps import Weights as Spec
from haloconv.units import format_shape
from haloconv_workers.layout import Array
from haloconv_workers.stencil import Weights


def digest(weights: Weights) -> str:
    return hashlib.sha256(repr(weights.shape).encode() + weights.astype("<f8").tobytes()).hexdigest()


def _checked(array: Array) -> Weights:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"the weights are {array.dtype}. Give real numbers.")
    if not array.ndim or not math.prod(array.shape):
        raise ValueError(f"the weights are {'empty' if array.ndim else 'one number'}. Give a list or an array of them.")
    if math.prod(array.shape) > limits.WEIGHTS or max(array.shape) > limits.WEIGHTS_LENGTH:
        raise ValueError(
            f"the weights are {format_shape(array.shape)}, over the limit of {limits.WEIGHTS:,} values and "
            f"{limits.WEIGHTS_LENGTH:,} along an axis. Crop them."
        )
    weights = np.array(array, np.float64)
    if not np.isfinite(weights).all():
        bad = np.argwhere(~np.isfinite(weights))
        raise ValueError(
            f"{len(bad)} of the weights are NaN or infinite, the first at {bad[0].tolist()}. Replace them."
        )
    return weights


def load_weights(spec: Spec) -> Weights:
    """Raises ValueError, naming the file."""
    if spec.path is None:
        return _checked(spec.values)
    try:
        return _checked(np.lib.format.open_memmap(spec.path, "r"))
    except OSError as error:
        raise ValueError(f"{spec.path}: {error.strerror}. Check the path, which is relative to the job file.") from None
    except ValueError as error:
        raise ValueError(f"{spec.path}: {error}") from None
