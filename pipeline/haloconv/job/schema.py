"""The JSON Schema of job files. Each key is described by the docstring under its field."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import re
import sys
from typing import TYPE_CHECKING, Any

from pydantic.json_schema import GenerateJsonSchema

from haloconv.job.model import Job
from haloconv.settings.fields import Model
from haloconv.steps.table import KINDS

if TYPE_CHECKING:
    from pydantic_core.core_schema import ModelSchema

_SHORTHANDS = {
    "Input": ["string"],
    "Output": ["string"],
    "Compressor": ["string"],
    "WeightsSettings": ["string", "array"],
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
"""JSON Schema's names for the bounds of a number. Pydantic keeps its own names for a field that has a validator."""
_MARKDOWN_LINK = re.compile(r"\[([^][]+)\]\([^)]+\)")


@functools.cache
def _docstrings(module: str) -> dict[str, dict[str, str]]:
    """The docstring under each field in a module, on one line. The keys are the class's name and the field's."""
    found: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            for statements in itertools.pairwise(node.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(value=ast.Constant(value=str(text))):
                        found.setdefault(node.name, {})[field] = " ".join(text.split())
    return found


class _Describing(GenerateJsonSchema):
    """Gives each key its docstring. A title is kept only where it names the type of a value, such as "size"."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: ModelSchema) -> dict[str, Any]:
        described = super().model_schema(schema)
        for model in reversed(schema["cls"].__mro__):
            if issubclass(model, Model):
                for key, text in _docstrings(model.__module__).get(model.__name__, {}).items():
                    if key in described["properties"]:
                        described["properties"][key]["description"] = text
        return described


def markdown_schema() -> dict[str, Any]:
    """The schema from which the manual's tables are made. Its descriptions have links to the manual's pages."""
    schema = Job.model_json_schema(schema_generator=_Describing)
    models = schema["$defs"]
    for model in (schema, *models.values()):
        model.pop("title", None)
    for name, types in _SHORTHANDS.items():
        models[name]["type"] = [*types, "object"]
    models["StepSettings"]["oneOf"] = [{"required": [kind]} for kind in KINDS]
    entries = models["StepSettings"]["properties"]["bank"]["anyOf"][0]
    entries["additionalProperties"] = {
        "anyOf": [entries["additionalProperties"]["items"], entries["additionalProperties"]]
    }
    return schema


def _for_editors(part: Any) -> Any:
    """Part of a schema with standard names for its bounds, and with plain text in place of links."""
    if isinstance(part, dict):
        return {_BOUNDS.get(key, key): _for_editors(value) for key, value in part.items()}
    if isinstance(part, list):
        return list(map(_for_editors, part))
    return _MARKDOWN_LINK.sub(r"\1", part) if isinstance(part, str) else part


def job_schema() -> dict[str, Any]:
    """The schema for editors, which `haloconv schema` prints."""
    schema = _for_editors(markdown_schema())
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "haloconv job", **schema}
