"""Parses the expressions of `compute` and `of`.

Python's parser gives the syntax tree, of which only what is listed here is accepted. Nothing is evaluated as Python.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import json
import keyword
import math
import unicodedata
import warnings
from typing import NamedTuple

import numpy as np

from haloconv.base import limits
from haloconv.settings.fields import shown
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.formula import OPERATIONS
from haloconv_workers.steps.bits import ALL_BITS
from haloconv_workers.steps.expression import Tree, source_tree
from haloconv_workers.steps.reduction.statistics import STATISTICS

FUNCTIONS: dict[str, int] = {
    **dict.fromkeys(("abs", "sqrt", "exp", "log", "log10", "isnan", "arctan", "sin", "cos", "real", "imag"), 1),
    **dict.fromkeys(("min", "max", "hypot", "arctan2"), 2),
    **dict.fromkeys(("clip", "where"), 3),
}
"""The functions, with their numbers of arguments. `min`, `max` and `hypot` also take more."""
CONSTANTS = {"nan": math.nan, "pi": math.pi, "inf": math.inf}
_ARITHMETIC: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
}
_LOGIC: dict[type[ast.AST], str] = {ast.BitAnd: "min", ast.And: "min", ast.BitOr: "max", ast.Or: "max"}
_COMPARISONS: dict[type[ast.AST], tuple[str, bool]] = {
    ast.Lt: ("less", False),
    ast.LtE: ("less_equal", False),
    ast.Gt: ("less", True),
    ast.GtE: ("less_equal", True),
    ast.Eq: ("equal", False),
    ast.NotEq: ("not_equal", False),
}
"""For each comparison: its operation, and True if the operands are swapped."""
_HINTS: dict[type[ast.AST], str] = {
    ast.BitXor: "Write a power as **.",
    ast.IfExp: "Use where(condition, a, b).",
    ast.Attribute: "Write functions bare, as in sqrt(x).",
    ast.Tuple: "Write decimals with a point. For several results, use a bank.",
}
_PLAIN = str.maketrans({"−": "-", "×": "*", "“": '"', "”": '"', "‘": "'", "’": "'", "\n": " "})  # noqa: RUF001


class Reference(NamedTuple):
    """A name, and any picks among its results, as in `x["edges"][0]`."""

    name: str
    picks: tuple[int | str, ...] = ()

    def __str__(self) -> str:
        return self.name + "".join(f"[{json.dumps(pick, ensure_ascii=False)}]" for pick in self.picks)


class Operand(NamedTuple):
    """One array that an expression reads: a result, or some of its bits."""

    reference: Reference
    mask: int | None = None

    def __str__(self) -> str:
        return str(self.reference) if self.mask is None else f"bits({self.reference}, {self.mask})"


class ParsedExpression(NamedTuple):
    text: str
    """The expression, with Python's usual spacing."""
    tree: Tree
    operands: tuple[Operand, ...]
    """The arrays that the tree's sources stand for."""


def _syntax_tree(text: str) -> ast.expr:
    if len(text) > limits.EXPRESSION_LENGTH:
        raise JobError(f"it has over {limits.EXPRESSION_LENGTH:,} characters.", "Split it into several steps.")
    try:
        with warnings.catch_warnings(action="ignore"):
            root = ast.parse(text.translate(_PLAIN).strip(), mode="eval").body
    except SyntaxError as error:
        raise JobError(f"{shown(text)} is not an expression: {error.msg}, at character {error.offset or 1}.") from None
    except (RecursionError, MemoryError):
        root = None
    level: list[ast.AST] = [] if root is None else [root]
    parts = depth = 0
    while level:
        parts += len(level)
        depth += 1
        level = [child for node in level for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    if root is None or parts > limits.EXPRESSION_PARTS or depth > limits.EXPRESSION_DEPTH:
        raise JobError(
            f"it has over {limits.EXPRESSION_PARTS} parts, or nests over {limits.EXPRESSION_DEPTH} deep.",
            "Split it into several steps.",
        )
    return root


def _reference(node: ast.expr) -> Reference:
    if isinstance(node, ast.Name):
        return Reference(node.id)
    if isinstance(node, ast.Subscript):
        with contextlib.suppress(ValueError, TypeError):
            if type(pick := ast.literal_eval(node.slice)) in (int, str):
                name, picks = _reference(node.value)
                return Reference(name, (*picks, pick))
    raise JobError(
        f"{shown(ast.unparse(node))} names no result.", 'Give a name, or pick among results as in x[0] or x["edges"].'
    )


def parse_reference(text: str) -> Reference:
    return _reference(_syntax_tree(text))


def _number(value: complex) -> Tree:
    return Tree("number", (), value)


def _operation(name: str, *operands: Tree) -> Tree:
    """The tree of one operation. An operation on real numbers alone is worked out at once, in float64."""
    if name in OPERATIONS and all(operand.operation == "number" and not operand.value.imag for operand in operands):
        with np.errstate(all="ignore"):
            return _number(float(OPERATIONS[name](*(np.float64(operand.value.real) for operand in operands))))
    if name == "power" and operands[1] == _number(2):
        return Tree("square", operands[:1])
    return Tree(name, operands)


def _is_condition(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not | ast.Invert)
    if isinstance(node, ast.BinOp | ast.BoolOp):
        return type(node.op) in _LOGIC
    return isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and ast.unparse(node.func) == "isnan")


def _mask(node: ast.expr) -> int:
    """The exact value of a mask of bits, such as `1 << 40 | 5` or `~4`."""
    mask = None
    match node:
        case ast.Constant(value=int() as number):
            mask = number
        case ast.UnaryOp(op=ast.Invert()):
            mask = ~_mask(node.operand)
        case ast.BinOp(op=ast.BitOr() | ast.Add()):
            left, right = _mask(node.left), _mask(node.right)
            mask = left | right if isinstance(node.op, ast.BitOr) else left + right
        case ast.BinOp(op=ast.LShift() | ast.Pow()) if 0 <= (count := _mask(node.right)) < ALL_BITS.bit_length():
            mask = _mask(node.left) << count if isinstance(node.op, ast.LShift) else _mask(node.left) ** count
    if mask is None or not ~ALL_BITS <= mask <= ALL_BITS:
        raise JobError(
            f"{shown(ast.unparse(node))} is not a mask of up to 64 bits.",
            "Give a whole number, as in bits(dq, 5), bits(dq, 0x10), bits(dq, 1 << 40 | 1) or bits(dq, ~4).",
        )
    return mask


class _Translator:
    def __init__(self) -> None:
        self.operands: dict[Operand, int] = {}

    def _source(self, operand: Operand) -> Tree:
        return source_tree(self.operands.setdefault(operand, len(self.operands)))

    def tree(self, node: ast.expr) -> Tree:
        match node:
            case ast.Constant(value=int() | float() | complex() as value):
                try:
                    return _number(complex(value) if value.imag else float(value.real))
                except OverflowError:
                    raise JobError("a number in it is too large.", "Check its digits.") from None
            case ast.Name(id=name) if name in CONSTANTS:
                return _number(CONSTANTS[name])
            case ast.Name() | ast.Subscript():
                return self._source(Operand(_reference(node)))
            case ast.UnaryOp(op=ast.UAdd()):
                return self.tree(node.operand)
            case ast.UnaryOp(op=ast.USub()):
                return _operation("negative", self.tree(node.operand))
            case ast.UnaryOp():
                return _operation("equal", self._condition(node.operand), _number(0))
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                return _operation(_ARITHMETIC[type(node.op)], self.tree(node.left), self.tree(node.right))
            case ast.BinOp() | ast.BoolOp() if type(node.op) in _LOGIC:
                operands = node.values if isinstance(node, ast.BoolOp) else [node.left, node.right]
                return functools.reduce(
                    functools.partial(_operation, _LOGIC[type(node.op)]), map(self._condition, operands)
                )
            case ast.Compare() if all(type(op) in _COMPARISONS for op in node.ops):
                return self._comparison(node)
            case ast.Call(func=ast.Name(id=name)) if not node.keywords:
                return self._call(name, node.args)
        culprit = node.func if isinstance(node, ast.Call) else getattr(node, "op", node)
        hint = _HINTS.get(type(culprit), f"Use arithmetic, comparisons and {', '.join(FUNCTIONS)}, bits.")
        raise JobError(f"{shown(ast.unparse(node))} is not allowed in an expression.", hint)

    def _condition(self, node: ast.expr) -> Tree:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "bits":
            return _operation("not_equal", self.tree(node), _number(0))
        if not _is_condition(node):
            raise JobError(
                f"&, | and ~ join comparisons, and {shown(ast.unparse(node))} is none.",
                "Write as in (x > 1) & (x < 5). To test bits, write bits(dq, 4) for dq & 4.",
            )
        return self.tree(node)

    def _comparison(self, node: ast.Compare) -> Tree:
        links = []
        for op, pair in zip(node.ops, itertools.pairwise(map(self.tree, [node.left, *node.comparators]))):
            name, swapped = _COMPARISONS[type(op)]
            links.append(_operation(name, *(reversed(pair) if swapped else pair)))
        return functools.reduce(functools.partial(_operation, "min"), links)

    def _call(self, name: str, arguments: list[ast.expr]) -> Tree:
        if name == "bits":
            if len(arguments) != 2 or not isinstance(arguments[0], ast.Name | ast.Subscript):
                raise JobError("bits takes the name of some flags, and a mask.", "Write as in bits(dq, 5).")
            return self._source(Operand(_reference(arguments[0]), _mask(arguments[1]) & ALL_BITS))
        if name not in FUNCTIONS and name in STATISTICS:
            raise JobError(
                f'there is no function "{name}", since an expression works voxel by voxel.',
                f"Use the name of an earlier step, such as {{reduce: {{statistic: {name}}}, name: level}}.",
            )
        if name not in FUNCTIONS:
            raise JobError(f'there is no function "{name}".', f"The functions are {', '.join(FUNCTIONS)}, bits.")
        operands = list(map(self.tree, arguments))
        if name in ("min", "max", "hypot") and len(operands) >= 2:
            return functools.reduce(functools.partial(_operation, name), operands)
        if len(operands) != FUNCTIONS[name]:
            raise JobError(
                f"{name} works value by value, and takes {FUNCTIONS[name]} here, not {len(operands)}.",
                "Give that many arguments.",
            )
        if name == "clip":
            return _operation("min", _operation("max", *operands[:2]), operands[2])
        return _operation(name, *operands)


def parse_expression(text: str) -> ParsedExpression:
    root = _syntax_tree(text)
    translator = _Translator()
    tree = translator.tree(root)
    if not 1 <= len(translator.operands) <= limits.EXPRESSION_OPERANDS:
        raise JobError(
            f"it reads {len(translator.operands)} arrays.",
            f"Use between 1 and {limits.EXPRESSION_OPERANDS}, such as x.",
        )
    return ParsedExpression(ast.unparse(root), tree, tuple(translator.operands))


def checked_name(name: str) -> str:
    """Check that a name suits a result or an extra input, and return it."""
    if not name.isidentifier() or keyword.iskeyword(name) or unicodedata.normalize("NFKC", name) != name:
        raise JobError(f"{shown(name)} can't stand in an expression.", "Use plain letters, digits and _.")
    if name in ("x", "input", *FUNCTIONS, *CONSTANTS):
        raise JobError(f'"{name}" already has a meaning in expressions.', "Choose another name.")
    return name
