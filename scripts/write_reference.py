"""Writes the parts of the manual that come from the source, and configs/job.schema.json.

In the pages under docs/, it replaces what stands between one of these lines and the next `<!-- end -->`:

    <!-- keys: NAME -->      the keys of a step such as gaussian, or of a model such as Output
    <!-- purpose: STEP -->   what that step is for
    <!-- steps -->           the list of all steps
    <!-- python: NAME -->    a public function or class, from its signature and its numpydoc docstring
"""

import functools
import inspect
import json
import re
from pathlib import Path

import haloconv as hc
from haloconv.job.schema import job_schema, markdown_schema
from haloconv.steps.table import KINDS

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))
GENERATED = re.compile(r"^(<!-- (keys|purpose|steps|python)(?:: (\S+))? -->\n).*?^(?=<!-- end -->)", re.M | re.S)
ENTRY = re.compile(r"^(\S.*)\n((?: +.*\n?)+)", re.M)
SCHEMA = markdown_schema()
MODELS = {"Job": SCHEMA, **SCHEMA["$defs"]}
SHARED_KEYS = ["truncate", "radius", "axes", "mode", "cval", "nan", "min_weight", "method"]
"""The keys that many steps have. They come last in a step's table, in this order."""
TYPE_NAMES = {
    "integer": "whole number",
    "number": "number",
    "string": "text",
    "boolean": "`true` or `false`",
    "array": "list",
    "object": "mapping",
    "size": "[size](filtering.md#sizes)",
    "WeightsSettings": "[kernel](kernels.md)",
}


def table(header, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def model_name(schema):
    """The name of the model that a key's value is, or "" if it is none."""
    return schema.get("anyOf", [schema])[0].get("$ref", "").rpartition("/")[2]


def types_of(schema):
    """The names of all that a key accepts, other than null."""
    if "anyOf" in schema:
        return [name for choice in schema["anyOf"] for name in types_of(choice)]
    if name := schema.get("title") or model_name(schema):
        return types_of(MODELS[name]) if name in MODELS.keys() - TYPE_NAMES.keys() else [TYPE_NAMES.get(name, name)]
    if "enum" in schema:
        return [f"`{value}`" for value in schema["enum"]]
    names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    return [TYPE_NAMES[name] for name in names if name != "null"]


def key_row(key, schema, is_required):
    *others, last = dict.fromkeys(types_of(schema))
    default = schema.get("default")
    shown = "" if default in (None, []) else "`" + json.dumps(default).strip('"').removesuffix(".0") + "`"
    types = f"{', '.join(others)} or {last}" if others else last
    return f"`{key}`", types, "required" if is_required else shown, schema.get("description", "")


def keys(name):
    model = MODELS[model_name(MODELS["StepSettings"]["properties"][name]) if name in KINDS else name]
    own = [key for key in model["properties"] if key not in (KINDS if name == "StepSettings" else ())]
    if name in KINDS:
        own = [key for key in own if key not in SHARED_KEYS] + [key for key in SHARED_KEYS if key in own]
    rows = [key_row(key, model["properties"][key], key in model.get("required", ())) for key in own]
    return table(("Key", "Type", "Default", "Meaning"), rows)


def purpose(step):
    return KINDS[step].description


def steps(_):
    """Each step links to the page that has its purpose."""
    pages = {step: page.name for page in PAGES for step in re.findall(r"<!-- purpose: (\w+) -->", page.read_text())}
    return table(("Step", "What it does"), [(f"[`{step}`]({pages[step]}#{step})", purpose(step)) for step in KINDS])


def signature(name, function):
    """A function's signature, without annotations and `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def section(title, text):
    """One section of a numpydoc docstring, as Markdown. An entry is `name : type`, with indented lines below it."""
    if title == "Examples":
        return f"```pycon\n{text.strip()}\n```"
    entries = [(*head.partition(" : ")[::2], " ".join(body.split())) for head, body in ENTRY.findall(text)]
    if title in ("Returns", "Raises"):
        return "\n\n".join(f"**{title}** `{name}`. {meaning}" for name, _, meaning in entries)
    rows = [(", ".join(f"`{name}`" for name in names.split(", ")), kind, meaning) for names, kind, meaning in entries]
    return table((title, "Type", "Meaning"), rows)


def python(name):
    public = functools.reduce(getattr, name.split("."), hc)
    summary, *sections = re.split(r"^(\w+)\n-+\n", inspect.getdoc(public), flags=re.M)
    if inspect.isclass(public):
        bases = [base.__name__ for base in public.__bases__ if issubclass(base, Exception)]
        head = f"class {name}({', '.join(bases)})" if bases else f"class {name}"
    else:
        head = signature(name, public)
    return "\n\n".join([f"### `{name}`", f"`{head}`", summary.strip(), *map(section, sections[::2], sections[1::2])])


def current_texts():
    """What each file should hold, by its path."""
    writers = {"keys": keys, "purpose": purpose, "steps": steps, "python": python}

    def rewritten(match):
        marker, kind, name = match.groups()
        return f"{marker}{writers[kind](name)}\n"

    texts = {page: GENERATED.sub(rewritten, page.read_text()) for page in PAGES}
    return texts | {ROOT / "configs/job.schema.json": json.dumps(job_schema(), indent=2) + "\n"}


if __name__ == "__main__":
    for path, text in current_texts().items():
        if text != path.read_text():
            path.write_text(text)
            print(f"Wrote {path.relative_to(ROOT)}")
