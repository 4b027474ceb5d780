"""Words a plan's content as the rows that `haloconv plan` prints."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from haloconv.base.amounts import format_bytes, format_shape
from haloconv.steps.deconvolution.auto import choices_in_words

_ACTIONS = {
    "start": "a new output",
    "replace": "replaces what is there",
    "nothing": "already finished, so a run does nothing",
    "resume": "continues an unfinished output",
}
_DEFAULTS = {"cval": "0.0", "method": "auto", "nan": "propagate", "truncate": 4.0, "tv": 0, "offset": 0}
"""A step's setting is not printed if it has this value."""
_UNSAID = ("filters", "channels", "sets", "high_axes", "outer_axes", "modes", "scales", "degrees", "_sha256")
"""A step's setting is not printed if its key ends with one of these."""
_IN_VOXELS = ("sigma", "size", "factor")
"""A job may give these settings in any unit, and a plan has them in voxels."""
_LISTED_KERNELS = 12
_LISTED_VALUES = 12
"""Of a longer list in a step's settings, only the ends are printed."""


def _input(source: dict[str, Any]) -> str:
    names = f" ({', '.join(map(str, source['axes']))})" if any(source["axes"]) else ""
    count = f" {source['images']} images of" if source["images"] > 1 else ""
    selected = (
        f"\nselected: {format_shape(source['selected_shape'])}" if source["selected_shape"] != source["shape"] else ""
    )
    encoding = source["encoding"].removeprefix(f"{source['kind']}, ")
    return (
        f"{source['path']}\n{source['kind']},{count} {format_shape(source['shape'])}{names} {source['dtype']}, "
        f"chunks {format_shape(source['chunks'])}, {encoding}{selected}"
    )


def _output(output: dict[str, Any], action: str) -> str:
    if "columns" in output:
        return f"{output['path']}: {_ACTIONS[action]}\n{output['kind']}, columns {', '.join(output['columns'])}"
    shards = f" in shards of {format_shape(output['shards'])}" if output["shards"] else ""
    levels = f"\nlevels: {', '.join(map(format_shape, output['levels']))}" if len(output["levels"]) > 1 else ""
    chunks = f"chunks {format_shape(output['chunks'])}{shards}, " if output["chunks"] else ""
    count = f"{output['count']:,} outputs; the first: " if output["count"] > 1 else ""
    hidden = f"\nunfinished work is kept in {output['hidden_store']}" if output["hidden_store"] else ""
    return (
        f"{output['path']}: {_ACTIONS[action]}\n{count}{output['kind']}, {format_shape(output['shape'])} "
        f"{output['dtype']}, {chunks}{output['encoding']}{levels}\n"
        f"{format_bytes(output['bytes'])} before compression{hidden}"
    )


def _value(value: Any) -> str:
    if isinstance(value, list) and len(value) > _LISTED_VALUES:
        return f"[{_value(value[0])}, ..., {_value(value[-1])}]"
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        return _value(value[0])
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _is_worth_saying(key: str, value: Any) -> bool:
    is_all_zero = key in ("origin", "order") and isinstance(value, list | tuple) and not any(value)
    return not key.endswith(_UNSAID) and value != _DEFAULTS.get(key) and not is_all_zero


def _setting(key: str, value: Any, axis_names: list[str | None]) -> str:
    if key == "weights_shape":
        return f"kernel {format_shape(value)}"
    if key == "axes" and all(axis in range(len(axis_names)) for axis in value):
        value = [axis_names[axis] or axis for axis in value]
    unit = " voxels" if key in _IN_VOXELS else ""
    return f"{key} {_value(value)}{unit}"


def _step(step: dict[str, Any], axis_names: list[str | None]) -> str:
    settings = (
        _setting(key, value, axis_names) for key, value in step["settings"].items() if _is_worth_saying(key, value)
    )
    methods = {
        entry["method"]: f"method {entry['method']} ({entry['detail']}): {entry['reason']}" for entry in step["methods"]
    }
    return "\n".join([f"{step['step']}: {', '.join(settings)}", *methods.values()])


def _kernels(entries: list[dict[str, Any]]) -> str:
    lines = [f"{entry['name']}, {format_shape(entry['shape'])} ({', '.join(entry['axes'])})" for entry in entries]
    more = [f"and {len(lines) - _LISTED_KERNELS:,} more"] if len(lines) > _LISTED_KERNELS else []
    return "\n".join([*lines[:_LISTED_KERNELS], *more])


def _pass(entry: dict[str, Any]) -> str:
    memory = format_bytes(entry["host_bytes"])
    return (
        f"reads {', '.join(entry['reads'])}\nmakes {', '.join(dict.fromkeys(entry['makes']))}\n"
        f"{format_shape(entry['shape'])} in blocks of {format_shape(entry['block'])}, {memory} a worker"
    )


def _blocks(plan: dict[str, Any], has_passes: bool) -> str:
    which = " in all; the largest pass has blocks" if has_passes else ""
    done = f"; {plan['blocks_done']:,} done" if plan["blocks_done"] else ""
    in_tasks = ", in 1 task" if plan["tasks"] == 1 else f", in {plan['tasks']:,} tasks"
    tasks = in_tasks if plan["tasks"] != plan["blocks"] else ""
    blocks = f"{plan['blocks']:,}{which} of {format_shape(plan['block'])}{tasks}{done}"
    halos = "halos" if None in plan["halo"] else f"a halo of {format_shape(plan['halo'])}"
    return f"{blocks}\nwith {halos}, they come to {plan['work']:.2f} times the volume"


def _codec_rows(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Where chunks are decoded and encoded is a choice only if the workers have a GPU."""
    decoding = f"each input chunk is decoded {plan['decodes']:.2f} times"
    if plan["device"] == "cpu":
        yield "Decoding", decoding
        return
    routes = {side: f"on the {route['on'].upper()}: {route['reason']}" for side, route in plan["codecs"].items()}
    yield "Decoding", f"{decoding}, {routes['input']}"
    yield "Encoding", routes["output"]


def plan_rows(plan: dict[str, Any], workers_origin: str) -> Iterator[tuple[str, str]]:
    yield "Input", _input(plan["input"])
    for name, extra in plan["extra_inputs"].items():
        yield "Extra input", f"{name}: {extra['path']}, {format_shape(extra['shape'])} {extra['dtype']}"
    for number, step in enumerate(plan["steps"], 1):
        yield f"Step {number}", _step(step, plan["input"]["axes"])
    if plan["weights"]:
        yield "Kernels", _kernels(plan["weights"])
    if plan["iterations"]:
        yield "Iterations", choices_in_words(plan["iterations"])
    for output in plan["outputs"]:
        yield "Output", _output(output, plan["action"])
    has_passes = plan["hidden_bytes"] > 0 or len(plan["outputs"]) > 1
    if has_passes:
        for number, entry in enumerate(plan["passes"], 1):
            yield f"Pass {number}", _pass(entry)
        hidden = f"; {format_bytes(plan['hidden_bytes'])} is stored between passes" if plan["hidden_bytes"] else ""
        yield "Readings", f"the input is read {plan['readings']:.2f} times in all{hidden}"
    threads = "1 thread" if plan["threads"] == 1 else f"{plan['threads']} threads"
    threads += f" on {plan['threads'] + plan['helpers']} cores" if plan["helpers"] else ""
    yield "Workers", f"{plan['workers']} on {plan['device_name']} with {threads}, {workers_origin}"
    yield "Blocks", _blocks(plan, has_passes)
    if plan["halos"] == "overlap":
        yield "Halos", "from Dask's map_overlap, as run.halos asks"
    yield from _codec_rows(plan)
    memory = f"a worker needs {format_bytes(plan['host_bytes'])} of the {format_bytes(plan['host_limit'])} it may use"
    if plan["device_limit"]:
        memory += f", and {format_bytes(plan['device_bytes'])} of {format_bytes(plan['device_limit'])} on its GPU"
    yield "Memory", memory
    for warning in plan["warnings"]:
        yield "Warning", warning
