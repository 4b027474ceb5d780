"""The JSON Schema of job files."""

from __future__ import annotations

from typing import Any

from haloconv.job.model import Job
from haloconv.steps.table import KINDS

_SHORTHANDS = {
    "Input": ["string"],
    "Output": ["string"],
    "Compressor": ["string"],
    "WeightsSettings": ["string", "array"],
}


def _without_titles(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {key: _without_titles(value) for key, value in schema.items() if key != "title"}
    return [_without_titles(item) for item in schema] if isinstance(schema, list) else schema


def job_schema() -> dict[str, Any]:
    schema = _without_titles(Job.model_json_schema())
    models = schema["$defs"]
    for name, types in _SHORTHANDS.items():
        models[name]["type"] = [*types, "object"]
    models["StepSettings"]["oneOf"] = [{"required": [kind]} for kind in KINDS]
    entries = models["StepSettings"]["properties"]["bank"]["anyOf"][0]
    entries["additionalProperties"] = {
        "anyOf": [entries["additionalProperties"]["items"], entries["additionalProperties"]]
    }
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "haloconv job", **schema}
