"""Writes loops in LLVM's code, and compiles them for this CPU.

LLVM alone takes a tenth of the time that numba would, so nothing is kept on disk. Arithmetic on an `Integer` or a
`Pointer` doesn't compute: it adds the instructions that will.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from haloconv_workers.core.layout import Array, DType

INDEX = ir.IntType(64)
POINTER = ir.PointerType()
_SMALL = ir.IntType(32)


@functools.cache
def _host_features() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features()


def lanes_of(dtype: DType) -> int:
    """How many values one of this CPU's widest registers holds."""
    features = _host_features()
    register_bytes = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
    return register_bytes // dtype.itemsize


def scalar_type(dtype: DType) -> Any:
    """LLVM's type for one value of an integer dtype, of float32 or of float64."""
    floats = {4: ir.FloatType(), 8: ir.DoubleType()}
    return floats[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def _value(operand: Integer | Pointer | int) -> Any:
    return INDEX(operand) if isinstance(operand, int) else operand.value


class Integer:
    """A signed integer of 64 bits."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder = builder
        self.value = value

    def __add__(self, other: Integer | int) -> Integer:
        return Integer(self._builder, self._builder.add(self.value, _value(other)))

    def __sub__(self, other: Integer | int) -> Integer:
        return Integer(self._builder, self._builder.sub(self.value, _value(other)))

    def __mul__(self, other: Integer | int) -> Integer:
        return Integer(self._builder, self._builder.mul(self.value, _value(other)))

    def __floordiv__(self, other: int) -> Integer:
        """For a value that isn't negative."""
        return Integer(self._builder, self._builder.udiv(self.value, INDEX(other)))

    def at_most(self, limit: Integer) -> Integer:
        return Integer(self._builder, self._builder.select(self.compared("<", limit), self.value, limit.value))

    def compared(self, operator: str, other: Integer | int) -> Any:
        """LLVM's truth value of a comparison such as `<` or `==`."""
        return self._builder.icmp_signed(operator, self.value, _value(other))


class Pointer:
    """An address, with the type of the values that it counts in."""

    def __init__(self, builder: Any, value: Any, element: Any) -> None:
        self._builder = builder
        self.value = value
        self._element = element

    def __add__(self, count: Integer | int) -> Pointer:
        moved = self._builder.gep(self.value, [_value(count)], source_etype=self._element)
        return Pointer(self._builder, moved, self._element)

    def __getitem__(self, index: Integer | int) -> Integer:
        """An entry of a table of integers."""
        return Integer(self._builder, (self + index).load())

    def load(self, kind: Any = None) -> Any:
        """LLVM's value at this address: one element, unless `kind` is another type such as a vector."""
        return self._builder.load(self.value, typ=kind or self._element, align=1)

    def store(self, value: Any) -> Any:
        return self._builder.store(value, self.value, align=1)


class Function:
    """A function that is being written. It returns nothing."""

    def __init__(self, module: Any, name: str, elements: Sequence[Any]) -> None:
        """Each argument is a pointer to values of one of `elements`, or an integer where that is None."""
        kinds = [INDEX if element is None else POINTER for element in elements]
        self.definition = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), name)
        self.builder = builder = ir.IRBuilder(self.definition.append_basic_block())
        self.arguments: list[Any] = [
            Integer(builder, value) if element is None else Pointer(builder, value, element)
            for value, element in zip(self.definition.args, elements)
        ]

    @contextlib.contextmanager
    def _turns(
        self, start: Integer | int, stop: Integer | int, advance: Callable[[Integer], Integer]
    ) -> Iterator[tuple[Integer, Integer]]:
        """A loop that gives its counter, and the counter's next value, which `advance` makes."""
        builder = self.builder
        before = builder.block
        head, body, after = (self.definition.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        counter = Integer(builder, builder.phi(INDEX))
        counter.value.add_incoming(_value(start), before)
        builder.cbranch(counter.compared("<", stop), body, after)
        builder.position_at_end(body)
        following = advance(counter)
        yield counter, following
        counter.value.add_incoming(following.value, builder.block)
        builder.branch(head)
        builder.position_at_end(after)

    @contextlib.contextmanager
    def loop(self, start: Integer | int, stop: Integer | int, step: int = 1) -> Iterator[Integer]:
        """What is written within this context runs for each of `range(start, stop, step)`."""
        with self._turns(start, stop, lambda counter: counter + step) as (counter, _):
            yield counter

    def shared_loop(
        self, counter: Pointer, stop: Integer
    ) -> contextlib.AbstractContextManager[tuple[Integer, Integer]]:
        """A loop over `range(stop)` whose turns all threads take from one counter, which starts at 0.

        It gives the turn, and the one that this thread will have next, which may be beyond the end.
        """

        def take() -> Integer:
            return Integer(self.builder, self.builder.atomic_rmw("add", counter.value, INDEX(1), "monotonic"))

        return self._turns(take(), stop, lambda _: take())

    def call(self, name: str, *arguments: Integer | Pointer | int) -> None:
        """Call an earlier function of the same module."""
        self.builder.call(self.definition.module.get_global(name), list(map(_value, arguments)))

    def call_at(self, address: Pointer, *arguments: Integer | Pointer | int) -> None:
        """Call a function of another module."""
        values = list(map(_value, arguments))
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        self.builder.call(self.builder.inttoptr(self.builder.ptrtoint(address.value, INDEX), kind.as_pointer()), values)

    def intrinsic(self, name: str, result: Any, *values: Any) -> Any:
        """Call one of LLVM's own functions."""
        module = self.definition.module
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), values)

    def spread(self, value: Any, lanes: int) -> Any:
        """A vector with one of LLVM's values in every lane."""
        first = self.builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _SMALL(0))
        return self.shuffled(first, first, [0] * lanes)

    def shuffled(self, a: Any, b: Any, lanes: Sequence[int]) -> Any:
        """A vector of these lanes of two others. The lanes of `b` are numbered after those of `a`."""
        return self.builder.shuffle_vector(a, b, ir.VectorType(_SMALL, len(lanes))(list(lanes)))

    def prefetch(self, address: Pointer) -> None:
        """Ask for a line to be brought to the second cache. The address may lie beyond its array."""
        to_read, second_cache, of_data = map(_SMALL, (0, 2, 1))
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), address.value, to_read, second_cache, of_data)


class MachineCode:
    """The compiled functions of a module. They run without Python's lock, and check no index."""

    def __init__(self, module: Any) -> None:
        features = _host_features().flatten()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=1, jit=True)
        # The machine code lives as long as its engine does.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
        self._engine.finalize_object()
        defined = [function for function in module.functions if not function.is_declaration]
        self.addresses: dict[str, int] = {own.name: self._engine.get_function_address(own.name) for own in defined}
        self._functions = {}
        for function in defined:
            kinds = (ctypes.c_int64 if argument.type == INDEX else ctypes.c_void_p for argument in function.args)
            self._functions[function.name] = ctypes.CFUNCTYPE(None, *kinds)(self.addresses[function.name])

    def call(self, name: str, *arguments: Array | int) -> None:
        """Run a function. An array stands for the address of its first value."""
        self._functions[name](*(own.ctypes.data if isinstance(own, np.ndarray) else own for own in arguments))
