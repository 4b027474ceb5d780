"""Every kind of step, and the model of a step that follows from them."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, create_model, model_validator

from haloconv.axes.per_axis import is_list
from haloconv.base import limits
from haloconv.settings.fields import Model, shown
from haloconv.steps.kind import StepKind
from haloconv.steps.kinds import (
    bank,
    beam,
    bin,
    compute,
    convolve,
    deconvolve,
    derivatives,
    deskew,
    dog,
    eigenvalues,
    frangi,
    function,
    gaussian,
    match_template,
    peaks,
    rank,
    reduce,
    resample,
    richardson_lucy,
    std,
    uniform,
)
from haloconv.steps.syntax import checked_name, parse_reference

KINDS: dict[str, StepKind] = {
    "convolve": convolve.CONVOLVE,
    "correlate": convolve.CORRELATE,
    "gaussian": gaussian.GAUSSIAN,
    "uniform": uniform.UNIFORM,
    "median": rank.MEDIAN_FILTER,
    "percentile": rank.PERCENTILE,
    "minimum": rank.MINIMUM_FILTER,
    "maximum": rank.MAXIMUM_FILTER,
    "tophat": rank.TOP_HAT,
    "std": std.STD,
    "dog": dog.DOG,
    "log": derivatives.LOG,
    "gradient_magnitude": derivatives.GRADIENT_MAGNITUDE,
    "deconvolve": deconvolve.DECONVOLVE,
    "richardson_lucy": richardson_lucy.RICHARDSON_LUCY,
    "beam": beam.BEAM,
    "hessian": eigenvalues.HESSIAN,
    "structure_tensor": eigenvalues.STRUCTURE_TENSOR,
    "frangi": frangi.FRANGI,
    "match_template": match_template.MATCH_TEMPLATE,
    "bin": bin.BIN,
    "resample": resample.RESAMPLE,
    "deskew": deskew.DESKEW,
    "reduce": reduce.REDUCE,
    "peaks": peaks.PEAKS,
    "compute": compute.COMPUTE,
    "function": function.FUNCTION,
    "bank": bank.BANK,
}
_LEAST_NAME_SIMILARITY = 0.7
"""A step is suggested for an unknown one if difflib finds their names this similar.

A slip of the keyboard scores more. Another filter's name scores less: "median" and "hessian" have 0.62.
"""


def _checked_reference(text: str) -> str:
    parse_reference(text)
    return text


class BaseStep(Model):
    name: Annotated[str, AfterValidator(checked_name)] | None = None
    """A name for the step's result, by which later steps and outputs can read it."""
    of: Annotated[str, AfterValidator(_checked_reference)] | None = None
    """What the step reads: `input`, an extra input, or the name of an earlier result. By default it reads the result of
    the step before."""

    @model_validator(mode="before")
    @classmethod
    def _one_key(cls, data: Any) -> Any:
        if isinstance(data, cls):
            return data
        example = "as in gaussian: {sigma: 2}"
        if not isinstance(data, Mapping):
            raise ValueError(f"expected a step's name and its settings, {example}, got {shown(data)}.")
        labels = {key: data[key] for key in ("name", "of") if key in data}
        kinds = {key: value for key, value in data.items() if key not in labels}
        # A dump of the model has every kind, and all but one are None.
        if kinds.keys() == KINDS.keys():
            kinds = {key: value for key, value in kinds.items() if value is not None}
        if len(kinds) != 1:
            raise ValueError(
                f"a step is of one kind, but this has {', '.join(map(str, kinds)) or 'none'}. "
                f"Start each step with a dash, and put its settings inside it, {example}."
            )
        return labels | {key: {} if value is None else value for key, value in kinds.items()}

    @classmethod
    def takes_beside_others(cls, key: str) -> bool:
        return key in BaseStep.model_fields

    @classmethod
    def explain_unknown_key(cls, key: str) -> str:
        if close := difflib.get_close_matches(key.lower(), KINDS, 1, _LEAST_NAME_SIMILARITY):
            return f'unknown step. Did you mean "{close[0]}"?'
        return (
            f"unknown step. The steps are {', '.join(sorted(KINDS))}. For any other filter, use the step function, "
            "which runs a Python function on each block."
        )

    @property
    def kind(self) -> str:
        return next(key for key in self.model_fields_set if key in KINDS)


_FIELDS: dict[str, Any] = {
    name: (kind.settings | None, Field(None, description=kind.description)) for name, kind in KINDS.items()
}
if TYPE_CHECKING:
    StepSettings = BaseStep
else:
    StepSettings = create_model(
        "StepSettings",
        __base__=BaseStep,
        __doc__="One kind of step, with `name` and `of` if it needs them.",
        __module__=__name__,
        **_FIELDS,
    )


def _step_list(value: Any) -> Any:
    steps = [value] if isinstance(value, Mapping) else value
    if is_list(steps) and len(steps) > limits.STEPS:
        raise ValueError(f"there are {len(steps)} steps. Give at most {limits.STEPS}.")
    return steps


Steps = Annotated[tuple[StepSettings, ...], BeforeValidator(_step_list)]
