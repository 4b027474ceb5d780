"""Every kind of step, and the model of a step that follows from them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, create_model, model_validator

from haloconv.base import limits
from haloconv.base.placement import is_list
from haloconv.settings.fields import Model, shown
from haloconv.steps.kind import StepKind
from haloconv.steps.kinds import bank, convolve, derivatives, dog, gaussian, richardson_lucy, uniform

KINDS: dict[str, StepKind] = {
    "convolve": convolve.CONVOLVE,
    "correlate": convolve.CORRELATE,
    "gaussian": gaussian.GAUSSIAN,
    "uniform": uniform.UNIFORM,
    "dog": dog.DOG,
    "log": derivatives.LOG,
    "gradient_magnitude": derivatives.GRADIENT_MAGNITUDE,
    "richardson_lucy": richardson_lucy.RICHARDSON_LUCY,
    "bank": bank.BANK,
}


class BaseStep(Model):
    @model_validator(mode="before")
    @classmethod
    def _one_key(cls, data: Any) -> Any:
        if isinstance(data, cls):
            return data
        example = "as in gaussian: {sigma: 2}"
        if not isinstance(data, Mapping):
            raise ValueError(f"expected a step's name and its settings, {example}, got {shown(data)}.")
        given = {key: value for key, value in data.items() if value is not None} or {key: {} for key in data}
        if len(data) != 1 and not (len(given) == 1 and set(data) == set(cls.model_fields)):
            raise ValueError(
                f"a step has one name, but this has {', '.join(map(str, data)) or 'none'}. "
                f"Start each step with a dash, and put its settings inside it, {example}."
            )
        return given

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
        "StepSettings", __base__=BaseStep, __doc__="Exactly one of these keys.", __module__=__name__, **_FIELDS
    )


def _step_list(value: Any) -> Any:
    steps = [value] if isinstance(value, Mapping) else value
    if is_list(steps) and not 1 <= len(steps) <= limits.STEPS:
        raise ValueError(f"there are {len(steps)} steps. Give between 1 and {limits.STEPS}.")
    return steps


Steps = Annotated[tuple[StepSettings, ...], BeforeValidator(_step_list)]
