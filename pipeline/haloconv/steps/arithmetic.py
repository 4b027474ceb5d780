"""Carries one property of values, such as their unit, through the filters and the arithmetic of a program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from haloconv_workers.program import Node, Value
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.combination import Combination
from haloconv_workers.steps.expression import Expression, Tree

T = TypeVar("T")

COMPARISONS = ("less", "less_equal", "equal", "not_equal", "isnan")


class Rules(ABC, Generic[T]):
    """The rules by which a result's property follows from those of its operands."""

    @abstractmethod
    def of_number(self, value: complex) -> T: ...

    @abstractmethod
    def of_operation(self, operation: str, operands: Sequence[T]) -> T: ...

    @abstractmethod
    def of_filter(self, step: Step, sources: Sequence[T]) -> T:
        """The property of each result of a step that is not arithmetic."""

    def simplified(self, tree: Tree) -> Tree:
        """A tree whose result has the same property."""
        return tree

    def of_step(self, step: Step, sources: Sequence[T]) -> list[T]:
        """The property of each of a step's results."""
        if isinstance(step, Combination):
            if step.magnitude:
                return [self.of_operation("hypot", sources)]
            factors = map(self.of_number, step.coefficients)
            return [self.of_operation("add", [self.of_operation("multiply", pair) for pair in zip(factors, sources)])]
        if not isinstance(step, Expression):
            return [self.of_filter(step, sources)] * step.results
        # A tree may use one branch many times over.
        known: dict[int, T] = {}

        def of_tree(tree: Tree) -> T:
            tree = self.simplified(tree)
            if tree.operation == "source":
                return sources[int(tree.value.real)]
            if tree.operation == "number":
                return self.of_number(tree.value)
            if id(tree) not in known:
                known[id(tree)] = self.of_operation(tree.operation, list(map(of_tree, tree.operands)))
            return known[id(tree)]

        return list(map(of_tree, step.trees))

    def follow(self, nodes: Sequence[Node], given: Mapping[Value, T], default: T) -> dict[Value, T]:
        """The property of every result. An input that is not in `given` has the default."""
        found = dict(given)
        for number, (step, sources) in enumerate(nodes):
            for position, result in enumerate(self.of_step(step, [found.get(source, default) for source in sources])):
                found.setdefault(Value(number, position), result)
        return found
