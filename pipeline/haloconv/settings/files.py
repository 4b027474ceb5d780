"""Reads job files, in YAML, JSON or TOML, into plain data."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import yaml
import yamlcore  # type: ignore[import-untyped]

from haloconv.axes.units import parse_length
from haloconv.base import limits
from haloconv.base.amounts import format_bytes
from haloconv.base.text import decode
from haloconv_workers.core.errors import JobError, located

if TYPE_CHECKING:
    _Base = yaml.SafeLoader
else:
    _Base = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_TAG = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map", "merge"))}
_STAYS_TEXT = re.compile(r"[-+]?(0[0-9]+|0[ox]\w+|[0-9]{101,}|\.[a-zA-Z]+)")
"""A job keeps these numbers of YAML 1.2 as text, such as `001`, `0x1F` and `.nan`, since they may be names."""


class _Mapping(dict[Any, Any]):
    """Remembers the keys that were given twice."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]] = ()) -> None:
        super().__init__()
        self.repeated = []
        for key, value in pairs:
            if key in self:
                self.repeated.append(key)
            self[key] = value


class _Loader(_Base):
    """A loader that reads scalars by the core schema of YAML 1.2, and merges mappings at the key `<<`.

    YAML 1.1 reads `10:20` as 620, `no` as false, `2024_01_05` as a number and `1e-3` as text.
    """

    yaml_implicit_resolvers = yamlcore.CoreLoader.yaml_implicit_resolvers

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        """The tag that a node without one is taken to have."""
        is_unquoted = kind is yaml.ScalarNode and implicit[0]
        if is_unquoted and value == "<<":
            return f"{_TAG}merge"
        if is_unquoted and _STAYS_TEXT.fullmatch(value):
            return f"{_TAG}str"
        return str(super().resolve(kind, value, implicit))  # type: ignore[no-untyped-call]

    def construct_job_mapping(self, node: yaml.Node) -> _Mapping:
        if not isinstance(node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem="!!map needs keys and values", problem_mark=node.start_mark)
        own = sum(key.tag != f"{_TAG}merge" for key, _ in node.value)
        self.flatten_mapping(node)
        pairs = [(self.construct_object(k, deep=True), self.construct_object(v, deep=True)) for k, v in node.value]
        if any(isinstance(key, dict | list) for key, _ in pairs):
            raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=node.start_mark)
        mapping = _Mapping(pairs[len(pairs) - own :])
        mapping.update({key: value for key, value in pairs[: len(pairs) - own] if key not in mapping})
        return mapping


_Loader.add_constructor(f"{_TAG}map", _Loader.construct_job_mapping)

_TOO_DEEP = f"it nests more than {limits.JOB_NESTING} levels deep.", "Flatten it."
_TOO_MANY = f"it holds more than {limits.JOB_VALUES:,} values, with aliases expanded.", "Put a large kernel in a file."
_DEEP_TOML_KEY = re.compile(
    rf"""(?:^|[\[{{,])[ \t]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{limits.JOB_NESTING}}}""",
    re.MULTILINE,
)
"""tomllib takes time and memory that grow with the square of the number of parts in a dotted key."""
_SHOWN_KEY_LENGTH = 200


def _check_size(text: str) -> None:
    """Count the values that a YAML text would expand to, without building any."""
    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if getattr(event, "tag", None) not in _TAGS:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise JobError(f"line {line}: a job has no use for the tag {getattr(event, 'tag', '')}.", "Remove it.")
        if isinstance(event, yaml.CollectionStartEvent):
            sizes.pop(event.anchor, None)
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in opened):
                raise JobError(f"the alias *{event.anchor} lies inside itself.", "Remove it.")
            count += sizes.get(event.anchor, 0)
        if isinstance(event, yaml.NodeEvent):
            count += 1
        if count > limits.JOB_VALUES or len(opened) > limits.JOB_NESTING:
            raise JobError(*(_TOO_MANY if count > limits.JOB_VALUES else _TOO_DEEP))


def _remedy_for_line(line: str) -> str:
    """What most likely mends a line that isn't YAML."""
    if "\t" in line:
        return "Indent with spaces, not tabs."
    if "{name}" in line:
        return 'Put quotes round a path with {name}, as in "out/{name}.zarr".'
    if re.search(r"[:,\[]\s+\*", line):
        return 'Put quotes round a pattern that starts with *, as in "*.tif".'
    return "Check the indentation, quotes and brackets there."


def _yaml(text: str) -> Any:
    try:
        _check_size(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        if "nesting depth" in str(error.problem):
            raise JobError(*_TOO_DEEP) from None
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        line = "".join(text.split("\n")[mark.line : mark.line + 1]) if mark else ""
        raise JobError(f"{where}{error.problem}.", _remedy_for_line(line)) from None
    except LookupError:
        raise JobError("a value doesn't suit the tag before it, such as !!bool or !!int.", "Remove the tag.") from None
    except yaml.YAMLError as error:
        raise JobError(f"it is not YAML ({str(error).splitlines()[0]}).", "Save it as plain text.") from None


def _faults(data: Any) -> Iterator[JobError]:
    """A fault for each repeated key, with that key as its `where`. Raises JobError beyond the limits."""
    pending = [(data, "", 1)]
    count = 0
    while pending:
        value, path, depth = pending.pop()
        count += len(value)
        if count > limits.JOB_VALUES or depth > limits.JOB_NESTING:
            raise JobError(*(_TOO_MANY if count > limits.JOB_VALUES else _TOO_DEEP))
        for key in getattr(value, "repeated", ()):
            yield JobError("this key is given twice.", "Keep one.", f"{path}.{key}".lstrip("."))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list):
                pending.append((item, f"{path}.{key}" if isinstance(value, dict) else f"{path}[{key}]", depth + 1))


def _check_letters(data: Any) -> None:
    """Refuse the names in a file that is not Unicode, if they depend on its code page. Raises JobError.

    Such a file doesn't state its code page, and a few letters are too little to tell it by. A size such as 0.4µm is
    safe, since its unit is known or refused.
    """
    if isinstance(data, dict | list):
        for item in (*data, *data.values()) if isinstance(data, dict) else data:
            _check_letters(item)
    elif isinstance(data, str) and not data.isascii():
        try:
            parse_length(data)
        except ValueError:
            shown = re.sub(r"[^ -~]", "?", data[:_SHOWN_KEY_LENGTH])
            raise JobError(
                f'it is not saved as Unicode, so the letters marked ? in "{shown}" could be of any alphabet.',
                "Save it as UTF-8.",
            ) from None


def _parse(text: str, suffix: str) -> Any:
    # Windows keyboards and word processors put in spaces that don't break.
    text = text.replace("\xa0", " ")
    if suffix == "toml" and _DEEP_TOML_KEY.search(text):
        raise JobError(*_TOO_DEEP)
    try:
        if suffix == "json":
            return json.loads(text, object_pairs_hook=_Mapping)
        return tomllib.loads(text) if suffix == "toml" else _yaml(text)
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        raise JobError(f"it is not valid {suffix.upper()}: {error}.", "Correct that line.") from None
    except RecursionError:
        raise JobError(*_TOO_DEEP) from None


def _open_without_waiting(path: str, flags: int) -> int:
    """Open a file or a pipe. A pipe that no program writes to is then empty, where a plain open would wait for ever."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def read(path: str) -> tuple[Any, list[JobError]]:
    """A file's data, and the faults in it that don't stop it from being validated."""
    with located(path):
        try:
            with open(path, "rb", opener=_open_without_waiting) as file:
                content = file.read(limits.JOB_FILE_BYTES + 1)
        except OSError as error:
            raise JobError(f"{error.strerror}.", "Give the path of a job file.") from None
        if len(content) > limits.JOB_FILE_BYTES:
            raise JobError(
                f"it is over the limit of {format_bytes(limits.JOB_FILE_BYTES)}.", "Put a large kernel in a file."
            )
        text, is_unicode = decode(content)
        data = _parse(text, path.rpartition(".")[2].lower())
        if not isinstance(data, dict):
            raise JobError("it is not a job.", "Give the keys input, steps and output.")
        faults = list(_faults(data))
        if not is_unicode:
            _check_letters(data)
        return data, faults


def _replaced(data: Any, keys: Sequence[str], value: Any, parent: str = "") -> Any:
    if not keys:
        return value
    key, *rest = keys
    if isinstance(data, list | tuple):
        if parent == "output" and not key.isdecimal():
            return [_replaced(item, keys, value) for item in data]
        if not key.isdecimal() or int(key) >= len(data):
            raise JobError(f"there is no entry {key} in a list of {len(data)}.", "Count from 0.")
        return [_replaced(item, rest, value) if i == int(key) else item for i, item in enumerate(data)]
    if not isinstance(data, Mapping):
        data = {} if data is None else {"name" if parent == "compressor" else "path": data}
    return {**data, key: _replaced(data.get(key), rest, value, key)}


def overridden(data: Any, overrides: Sequence[str]) -> Any:
    """A copy of `data` with each `key.key[index]=value` applied. Values are YAML.

    In a list of outputs, `output.key` stands for that key of each.
    """
    for override in overrides:
        path, equals, text = override.partition("=")
        with located(f"--set {path[:_SHOWN_KEY_LENGTH]}"):
            if not equals or not path.strip():
                raise JobError("expected key=value, as in run.workers=4 or steps[0].gaussian.sigma=3.")
            keys = re.findall(r"[^.\[\]\s]+", path)
            if len(keys) > limits.JOB_NESTING:
                raise JobError(*_TOO_DEEP)
            data = _replaced(data, keys, _yaml(text))
    return data
