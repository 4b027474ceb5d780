"""Compiles a network to vector instructions, with numba's own compiler, LLVM.

Each footprint, rank and dtype has its own network. LLVM alone compiles a small one in some hundredths of a second,
which is too quick to need a cache on disk.
"""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import ir

from haloconv_workers.core.layout import DType
from haloconv_workers.cpu.machine_code import INDEX, POINTER, MachineCode, lanes_of, scalar_type
from haloconv_workers.engines.selection_networks import Network, Pick


class _Emitter:
    """Writes the function that `CompiledNetwork` describes."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self._lanes = lanes_of(dtype)
        self._scalar = scalar_type(dtype)
        self._vector = ir.VectorType(self._scalar, self._lanes)
        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [POINTER] * 4 + [INDEX] * 2)
        self._function = ir.Function(self.module, signature, "network")
        self._builder = ir.IRBuilder(self._function.append_basic_block())

    def _entry(self, table: Any, index: Any) -> Any:
        return self._builder.load(self._builder.gep(table, [index], source_etype=INDEX), typ=INDEX)

    def _moved(self, pointer: Any, by: Any) -> Any:
        return self._builder.gep(pointer, [by], source_etype=self._scalar)

    def _picked(self, pick: Pick, a: Any, b: Any) -> Any:
        builder = self._builder
        compare = {"f": builder.fcmp_ordered, "i": builder.icmp_signed, "u": builder.icmp_unsigned}[self._dtype.kind]
        return builder.select(compare("<" if pick == "min" else ">", a, b), a, b)

    def _begin_loop(self) -> Any:
        """The counter of a new loop, which starts at 0."""
        before, body = self._builder.block, self._function.append_basic_block()
        self._builder.branch(body)
        self._builder.position_at_end(body)
        counter = self._builder.phi(INDEX)
        counter.add_incoming(INDEX(0), before)
        return counter

    def _end_loop(self, counter: Any, step: int, stop: Any) -> None:
        builder = self._builder
        following = builder.add(counter, INDEX(step))
        counter.add_incoming(following, builder.block)
        after = self._function.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", following, stop), counter.parent, after)
        builder.position_at_end(after)

    def emit(self, network: Network) -> None:
        builder = self._builder
        source, target, offsets, starts, count, length = self._function.args
        row_offsets = [self._entry(offsets, INDEX(row)) for row in range(network.rows + len(network.outputs))]
        last_column = builder.sub(length, INDEX(self._lanes))
        group = self._begin_loop()
        source = self._moved(source, self._entry(starts, group))
        target = self._moved(target, self._entry(starts, builder.add(group, count)))
        counter = self._begin_loop()
        column = builder.select(builder.icmp_signed("<", counter, last_column), counter, last_column)
        source, target = self._moved(source, column), self._moved(target, column)
        values: dict[int, Any] = {}

        def value(number: int) -> Any:
            """An input is loaded where it is first used, so that it takes no register before."""
            if number not in values:
                row, place = network.inputs[number]
                address = self._moved(self._moved(source, row_offsets[row]), INDEX(place))
                values[number] = builder.load(address, typ=self._vector, align=1)
            return values[number]

        for number, (pick, a, b) in enumerate(network.operations, len(network.inputs)):
            values[number] = self._picked(pick, value(a), value(b))
        for number, offset in zip(network.outputs, row_offsets[network.rows :]):
            builder.store(value(number), self._moved(target, offset), align=1)
        self._end_loop(counter, self._lanes, length)
        self._end_loop(group, 1, count)
        builder.ret_void()


class CompiledNetwork:
    """Machine code that applies a network at every place along some rows. It runs without Python's lock."""

    def __init__(self, network: Network, dtype: DType) -> None:
        emitter = _Emitter(dtype)
        emitter.emit(network)
        self._code = MachineCode(emitter.module)

    def __call__(self, source: int, target: int, offsets: int, starts: int, count: int, length: int) -> None:
        """Apply the network to `count` groups of rows, each `length` long, which is at least one vector.

        The first four arguments are addresses. `starts` has where each group begins in the source, and then where each
        begins in the target. `offsets` has where each of the network's rows begins within a group, and then where each
        of its outputs does. Both are int64, and count values.
        """
        self._code.call("network", source, target, offsets, starts, count, length)


compiled_network = functools.lru_cache(maxsize=256)(CompiledNetwork)
