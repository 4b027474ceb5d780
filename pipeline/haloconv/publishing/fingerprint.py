"""A fingerprint describes a job as this release understands it, in named parts. docs/ledger.md has the format."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.base.version import VERSION, Correction
from haloconv.inputs.described import describe_inputs
from haloconv.inputs.inventory import digest
from haloconv.inputs.opening import Sources
from haloconv.job.model import Job

Fingerprint = dict[str, Any]
"""The parts by name, and under `release` the release that described them."""

_LONGEST_PART = 800
"""A part with more characters of JSON is kept as its digest, since the headers of files hold the fingerprint."""

_BY_IMAGE = ("steps", "selection", "axes", "values", "position")
"""The parts with one entry for each image."""

_WORDS = {
    "steps": "its steps or kernels",
    "weights": "its steps or kernels",
    "arrays": "its input",
    "extra_inputs": "its input",
    "sample": "its input",
    "sidecars": "its input's mask or world file",
    "selection": "its input's selection",
    "axes": "its input's axes or voxel sizes",
    "values": "its input's packing, nodata or units",
    "position": "its input's coordinates",
    "layouts": "its output settings",
    "file": "its output settings",
}
"""The words by which a message names each part."""


def _plain(value: Any) -> Any:
    """The value as it would be after writing and reading it as strict JSON."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _abridged(parts: Mapping[str, Any]) -> Fingerprint:
    """The parts as plain data. Where all images have the same entry, one stands for all. A long part is hashed."""
    abridged = {}
    for name, part in _plain(parts).items():
        is_repeated = name in _BY_IMAGE and all(entry == part[0] for entry in part)
        short = part[:1] if is_repeated else part
        abridged[name] = short if len(json.dumps(short)) <= _LONGEST_PART else {"sha256": digest(short)}
    return abridged


def input_parts(sources: Sources, samples: Sequence[Any]) -> Fingerprint:
    """The parts of a fingerprint that describe the inputs. Raises OSError."""
    return _abridged(describe_inputs(sources, samples))


def differing_parts(stored: Fingerprint, own: Fingerprint) -> list[str]:
    """The names of the parts that differ. A part that only one of the two has differs."""
    names = dict.fromkeys([*own, *stored])
    return [name for name in names if name != "release" and stored.get(name) != own.get(name)]


def in_words(parts: Sequence[str]) -> tuple[str, ...]:
    """The parts with these names, as they follow the words "which differs in"."""
    return tuple(dict.fromkeys(_WORDS.get(name, "settings that this release doesn't know") for name in parts))


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a job's output, in full. The fingerprint is its short form."""

    job: Job
    sources: Sources
    samples: Sequence[Any]
    """A sample of each image of `sources`."""
    meanings: Sequence[Any]
    """The settings of the steps, with sizes in pixels, for each image of the input."""
    weights: str
    """A digest of the weights as the steps use them, after every treatment."""
    functions: Sequence[Callable[..., Any]]
    """The user's functions that the steps call."""
    layouts: Sequence[tuple[str, dict[str, Any]]]
    """The key and the Zarr metadata of each array of the output, with the settings that the metadata doesn't show."""
    file: Sequence[Any] | None
    """The usual suffix, the compression and the number of levels of a single file, or those of each output."""
    halves_holes: bool
    """True if the pyramid leaves holes out of its means."""
    corrections: Sequence[Correction]
    """The faults that earlier releases had in this job."""
    hidden_arrays: Sequence[str] = ()
    """The keys of the arrays that the job stores between passes. They decide no result, so no fingerprint has them."""
    overviews: int = 0
    """The number of the output's overviews. Each has a pass but no entry in `layouts`, since `file` decides them."""

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """The short form of the recipe. Reading it for the first time may raise OSError."""
        own = {"steps": self.meanings, "weights": self.weights}
        output = {"layouts": self.layouts, "file": self.file}
        return {"release": VERSION, **_abridged(own), **input_parts(self.sources, self.samples), **_abridged(output)}
