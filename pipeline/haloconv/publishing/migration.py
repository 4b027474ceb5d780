"""Reads the ledgers and provenances of versions 1 and 2, which haloconv 0.1.0 and 0.2.0 wrote. This module is frozen.

Those releases stored three digests: of the steps, of the input and of the output's layout. A digest can't be taken
apart. So this module computes the old digests for today's job, and where one matches, it answers with today's parts.

The old digests cover the axes as those releases read them, and today's readers know more. So each reading that they
could have had is tried. A reader may therefore improve freely. If that changes a job's values, the digest of the steps
or of the packing differs, or else the reader states a `Correction`.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import hashlib
import inspect
import itertools
import math
import os
import re
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes.units import Quantity
from haloconv.base.compiled_code import nested_code
from haloconv.base.json_checks import of_type
from haloconv.base.urls import is_url, redacted
from haloconv.inputs.described import stored_form, telling_sidecars
from haloconv.inputs.inventory import InputState, Inventory, digest
from haloconv.inputs.model.image import Image
from haloconv.publishing.fingerprint import Fingerprint, Recipe
from haloconv.settings.fields import Model
from haloconv.steps.user_code import UserFunction
from haloconv.steps.user_modules import UserModules

_RELEASES = {1: "0.1.0", 2: "0.2.0"}
_OLD = "old_digests"
"""The key under which an upgraded fingerprint keeps the old one."""
_MOST_READINGS = 2048
_KINDS = {"t": "time", "time": "time", "c": "channel", "channel": "channel", "band": "channel"}
_METRIC = re.compile(r"(kilo|centi|milli|micro|nano|pico)?(meter|second)|[kcmunp]?[ms]")
_CELESTIAL = ("RA--", "DEC-", "GLON", "GLAT")
_HOLES_AVERAGED = "its pyramid, whose means took the fill value for data"
_HOLES_UNMARKED = "its holes, which were stored as valid integers"


class PastJob(NamedTuple):
    """What an output records of its job, in today's terms."""

    fingerprint: Fingerprint
    state: InputState | None
    """None if today's input is not listed, so that there is nothing to compare it with."""
    faults: tuple[str, ...] = ()
    """What is wrong with a finished output, in words."""
    has_wrong_pyramid: bool = False
    """Whether the blocks of an unfinished output's pyramid don't count."""


# Documents


def _wrapped(document: Mapping[str, Any]) -> Fingerprint:
    old = dict(of_type(document["fingerprint"], dict))
    if document["version"] == 2:
        old |= {"weights": document["weights"], "form": document["input"]["form"]}
    return {"release": _RELEASES[document["version"]], _OLD: old}


def _state(document: Mapping[str, Any]) -> dict[str, Any]:
    if document["version"] == 2:
        return {**document["input"], "unchecked": None}
    return {"path": "", "sizes": [0], "versions": [0], "unchecked": _RELEASES[1]}


def upgraded_claim(document: dict[str, Any]) -> dict[str, Any]:
    """A claim with today's keys. Version 1 has no listing of the input, and doesn't name its arrays."""
    if document["version"] not in _RELEASES:
        return document
    return {"arrays": None, "earlier": {}, **document, "fingerprint": _wrapped(document), "input": _state(document)}


def upgraded_record(document: dict[str, Any]) -> dict[str, Any]:
    """A run's record with today's keys. Version 1 doesn't say how many chunks were left out."""
    return {"left_out": None, "input_failed": False, **document} if document["version"] == 1 else document


def could_be_claimed(ndim: int, grids: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a claim that names no arrays may own one of `ndim` dimensions: those of a grid, or one more in a bank."""
    return not grids or any(ndim - len(grid["shape"]) in (0, 1) for grid in grids)


def numbered_folders(arrays: Iterable[tuple[str, int]], count: int) -> list[str] | None:
    """The folders of `count` outputs in a hidden store, if the claimed `arrays` lie in folders that 0.2.0 numbered."""
    is_numbered = any(key.partition("/")[0] == "0" for key, _ in arrays)
    return [str(number) for number in range(count)] if is_numbered else None


def ignored_ome_suffix(arrays: Iterable[tuple[str, int]], folder: str, first_level: str) -> bool:
    """Whether a claim's output in `folder` was begun in another form, as the old releases did for a .ome.zarr path.

    Those wrote in place or in numbered folders. In OME-Zarr, the claim would have the array `first_level`.
    """
    could_be_old = not folder or numbered_folders(arrays, 1) is not None
    return could_be_old and all(key != first_level for key, _ in arrays)


# The old digest of the input


def _fits_size(image: Image, axis: int) -> Quantity | None:
    """The pixel size by CD or CDELT alone."""
    header = image.description.fits.by_keyword() if image.description.fits else {}
    ndim = len(image.axes)
    number = ndim - axis
    with contextlib.suppress(TypeError, ValueError):
        column = [float(header.get(f"CD{row}_{number}", 0)) for row in range(1, ndim + 1)]
        is_celestial = str(header.get(f"CTYPE{number}", "")).strip().upper().startswith(_CELESTIAL)
        unit = str(header.get(f"CUNIT{number}") or ("deg" if is_celestial else ""))
        return Quantity(abs(math.hypot(*column) or header.get(f"CDELT{number}", 0)), unit)
    return None


def _coordinate_size(image: Image, axis: int) -> Quantity | None:
    """The mean step of a coordinate's stored values."""
    coordinate = image.description.along(axis)
    if coordinate is None or (values := coordinate.read()).dtype.kind not in "iuf" or values.size < 2:
        return None
    return Quantity(abs(float(np.diff(values.astype(np.float64)).mean())), str(coordinate.attributes.get("units")))


def _axis_readings(image: Image, index: int) -> list[tuple[str, str | None]]:
    """The kinds and voxel sizes that an axis may have had, the likeliest first. Every list has the same length."""
    if index >= len(image.axes):
        return [("", None)] * 9
    axis = image.axes[index]
    kinds = "space" if axis.may_be_space else axis.kind, _KINDS.get(str(axis.name).lower(), "space"), axis.kind
    sizes = [axis.spacing, None, _fits_size(image, index) or _coordinate_size(image, index)]
    # Both releases read an OME-Zarr image's scale, so an axis that had none has been given one since.
    if image.placement and axis.spacing and _METRIC.fullmatch(axis.spacing.unit):
        sizes = [axis.spacing] * 3
    return [(kind, size and f"{size.value:.12g} {size.unit}") for kind in kinds for size in sizes]


def _described(image: Image, array: Any, axes: list[list[str | None]]) -> dict[str, Any]:
    unpack = image.unpack
    nodata = [repr(value) if value.imag else float(value.real) for value in unpack.nodata]
    return {
        "array": array,
        "key": image.key,
        "axes": axes,
        "selected": [[axis, repr(indices)] for axis, indices in sorted(image.selected.items())],
        "unpack": [nodata, float(unpack.scale), float(unpack.offset)],
        **({"valid": list(map(float, unpack.valid))} if unpack.valid else {}),
    }


def _descriptions(images: Sequence[Image], arrays: Sequence[Any]) -> Iterator[list[dict[str, Any]]]:
    """Each description that the images of one input may have had. They were all read by the same rules."""
    ndim = max(len(image.axes) for image in images)
    choices = [dict.fromkeys(zip(*(_axis_readings(image, index) for image in images))) for index in range(ndim)]
    for has_names, *chosen in itertools.islice(itertools.product((True, False), *choices), _MOST_READINGS):
        yield [
            _described(
                image,
                array,
                [[axis.name if has_names else None, *reading[number]] for axis, reading in zip(image.axes, chosen)],
            )
            for number, (image, array) in enumerate(zip(images, arrays))
        ]


def _readings(recipe: Recipe, arrays: Sequence[Any]) -> Iterator[tuple[list[dict[str, Any]], ...]]:
    """Each combination of a description of the input with one of every extra input."""
    remaining = iter(arrays)
    datasets = recipe.sources.main, *recipe.sources.extras.values()
    main, *extras = (_descriptions(found.images, [next(remaining) for _ in found.images]) for found in datasets)
    of_extras = list(map(list, extras))
    combinations = ((own, *others) for own in main for others in itertools.product(*of_extras))
    return itertools.islice(combinations, 8 * _MOST_READINGS)


def _input_digests(recipe: Recipe) -> Iterator[str]:
    for descriptions in _readings(recipe, recipe.samples):
        main, *extras = map(digest, descriptions)
        yield digest([main, dict(zip(recipe.sources.extras, extras))]) if extras else main


def _form_digests(recipe: Recipe) -> Iterator[str]:
    for descriptions in _readings(recipe, list(map(stored_form, recipe.sources.images))):
        yield digest(list(itertools.chain(*descriptions)))


# The old digests of the steps and of the output


def _code_description(value: Any, modules: UserModules, around: tuple[int, ...] = ()) -> Any:
    """A value as version 2 described it. Raises LookupError for the kinds of value whose changes it overlooked."""

    def of(item: Any) -> Any:
        return _code_description(item, modules, (*around, id(value)))

    if value is None or isinstance(value, str | bytes | int | float | complex | np.generic | np.dtype | os.PathLike):
        return repr(value)
    if id(value) in around:
        return "again"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, Mapping):
        return sorted(([of(key), of(item)] for key, item in value.items()), key=repr)
    if isinstance(value, list | tuple):
        return list(map(of, value))
    if isinstance(value, set | frozenset):
        return sorted(map(of, value), key=repr)
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), of(value.co_consts), value.co_names, value.co_varnames]
    if isinstance(value, functools.partial):
        return of([value.func, value.args, value.keywords])
    if isinstance(value, types.ModuleType) and not modules.is_users(value.__name__):
        return value.__name__
    if isinstance(value, types.FunctionType) and modules.is_users(str(value.__globals__.get("__name__"))):
        if vars(value).keys() - {"__wrapped__"}:
            raise LookupError("a function's attributes")
        names = {name for code in nested_code(value.__code__) for name in code.co_names}
        used = {name: item for name, item in value.__globals__.items() if name in names}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return of([value.__code__, value.__defaults__, value.__kwdefaults__, cells, used])
    if isinstance(value, types.ModuleType) or (isinstance(value, type) and modules.is_users(value.__module__)):
        raise LookupError("a module or a class of the user's")
    if hasattr(value, "__wrapped__"):
        if modules.is_users(str(getattr(value, "__module__", None))):
            raise LookupError("the settings of a library's decorator")
        return of(value.__wrapped__)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc):
        return f"{getattr(value, '__module__', None) or 'numpy'}.{value.__name__}"
    raise LookupError("an object")


def _code_digest(call: UserFunction) -> str | None:
    """A function's `code_sha256` in version 2, or None where that digest could stay the same through an edit."""
    if call.unseen or call.imports_when_called or call.data_paths:
        return None
    own_code = getattr(inspect.unwrap(call.function), "__code__", None)
    try:
        return digest(_code_description([call.function, own_code, call.arguments], UserModules(None)))
    except (LookupError, RecursionError):
        return None


def _with_old_code(meaning: Any, old_digests: Mapping[str, str | None]) -> Any:
    """The meaning of a step, with the digest that version 2 had for each function."""
    if isinstance(meaning, dict):
        old = {"code_sha256": old_digests.get(code)} if isinstance(code := meaning.get("code_sha256"), str) else {}
        return {key: _with_old_code(item, old_digests) for key, item in meaning.items()} | old
    return [_with_old_code(item, old_digests) for item in meaning] if isinstance(meaning, list | tuple) else meaning


def _steps_digest(recipe: Recipe) -> str:
    by_axes = {image.selected_axes: meanings for image, meanings in zip(recipe.sources.main.images, recipe.meanings)}
    calls = [call for call in recipe.functions if isinstance(call, UserFunction)]
    return digest(_with_old_code(list(by_axes.values()), {call.digest: _code_digest(call) for call in calls}))


def _output_digests(recipe: Recipe) -> Iterator[str]:
    for left_out in (None, "dimension_names"):
        layouts = [
            [key, {name: value for name, value in metadata.items() if name != left_out}]
            for key, metadata in recipe.layouts
        ]
        yield digest([*layouts, recipe.file] if recipe.file else layouts)


def _settings(steps: Any, key: str) -> Iterator[Any]:
    """Every value of a setting in a job's steps, which are models or plain data."""
    steps = vars(steps) if isinstance(steps, Model) else steps
    if isinstance(steps, dict) and steps.get(key) is not None:
        yield steps[key]
    for item in steps.values() if isinstance(steps, dict) else steps if isinstance(steps, list | tuple) else ():
        yield from _settings(item, key)


def _translated(stored: Fingerprint, recipe: Recipe) -> Fingerprint:
    """Today's fingerprint, less the parts that the old digests contradict."""
    old = of_type(stored[_OLD], dict)
    # Version 1 has no digest of the treated weights, and had no `beads`.
    has_weights = (
        old["weights"] == recipe.weights if "weights" in old else not any(_settings(recipe.job.steps, "beads"))
    )
    has_input = str(old.get("input")) in _input_digests(recipe)
    holds = {
        "steps": old.get("steps") == _steps_digest(recipe),
        "weights": has_weights,
        "sample": has_input,
        "arrays": has_input or ("form" in old and old["form"] in _form_digests(recipe)),
        "layouts": str(old.get("output")) in _output_digests(recipe),
    }
    agreed = {name: part for name, part in recipe.fingerprint.items() if holds.get(name, True)}
    return agreed | {"release": stored["release"]}


# Judging


def _old_state(state: InputState, path: str, time: float | None, inventory: Inventory | None) -> InputState | None:
    """The state of an old job's input. `time` is when the job had begun, or when it was finished."""
    if inventory is None:
        return None
    now = inventory.state
    if state.unchecked != _RELEASES[1]:
        # Version 2 has zeros for an input that it could not list.
        lacks_listing = any(not found.listing and not found.is_sampled_whole for found in inventory.evidence)
        return state._replace(unchecked=_RELEASES[2]) if lacks_listing or now.unchecked else state
    # Version 1 has no listing. Files whose dates are all older than the job have not been written since.
    dates = [listing.newest if listing else None for listing in inventory.listings]
    is_dated = time is not None and not is_url(path) and not is_url(now.path) and not now.unchecked
    is_here = is_dated and os.path.realpath(path) == os.path.realpath(now.path)
    if time is not None and is_here and all(date is not None and date < time * 1e9 for date in dates):
        return now
    return now._replace(unchecked=_RELEASES[1])


def _as_written(setting: Any) -> Any:
    if isinstance(setting, Quantity):
        return f"{setting.value:.12g} {setting.unit}"
    if isinstance(setting, Mapping):
        return {str(key): _as_written(item) for key, item in setting.items()}
    return list(map(_as_written, setting)) if isinstance(setting, list | tuple) else setting


def _contradicted(provenance: Mapping[str, Any], finished: float, recipe: Recipe) -> Iterator[str]:
    """The parts that the old digests leave out, where the rest of a provenance shows that they differ."""
    job = provenance["job"]
    if any(job["input"].get(key) != _as_written(getattr(recipe.job.input, key)) for key in ("axes", "voxel_size")):
        yield "axes"
    sidecars = [path for image in recipe.sources.images for path in telling_sidecars(image)]
    if any(os.path.getmtime(path) > finished for path in sidecars):
        yield "sidecars"
    # The digest of the steps leaves out a background of 0.
    backgrounds = [list(_settings(steps, "background")) for steps in (job["steps"], recipe.job.steps)]
    if provenance["version"] == 1 and backgrounds[0] != backgrounds[1]:
        yield "steps"


def finished_job(provenance: Mapping[str, Any], recipe: Recipe, inventory: Inventory | None) -> PastJob:
    """What a provenance of any version records. A damaged one raises what reading its keys raises."""
    if "release" in provenance["fingerprint"]:
        state = InputState.from_json(provenance["input"])
        return PastJob(of_type(provenance["fingerprint"], dict), state if inventory else None)
    # The time is cut to whole seconds.
    finished = datetime.datetime.fromisoformat(provenance["finished"]).timestamp() + 1
    contradicted = set(_contradicted(provenance, finished, recipe))
    fingerprint = {
        name: part for name, part in _translated(_wrapped(provenance), recipe).items() if name not in contradicted
    }
    listed = InputState.from_json(_state(provenance))
    path = of_type(provenance["job"]["input"]["path"], str)
    averaged_holes = provenance["version"] == 1 and recipe.halves_holes and provenance["filled"]
    faults: tuple[str, ...] = (_HOLES_AVERAGED,) if averaged_holes else ()
    # These releases declared a nodata value only where the input had one that the output could hold.
    marks = [value for image in recipe.sources.main.images for value in image.unpack.nodata]
    if provenance["filled"] and not any(metadata["fill_value"] in marks for _, metadata in recipe.layouts):
        faults += (_HOLES_UNMARKED,)
    return PastJob(fingerprint, _old_state(listed, path, finished, inventory), faults)


def unfinished_job(
    fingerprint: Fingerprint, state: InputState, began: float | None, recipe: Recipe, inventory: Inventory | None
) -> PastJob:
    """What a claim of any version records. `began` is when its first run began."""
    if _OLD not in fingerprint:
        return PastJob(fingerprint, state if inventory else None)
    old_state = _old_state(state, redacted(recipe.job.input.path), began, inventory)
    has_wrong_pyramid = fingerprint["release"] == _RELEASES[1] and recipe.halves_holes
    return PastJob(_translated(fingerprint, recipe), old_state, has_wrong_pyramid=has_wrong_pyramid)
