"""Steps that apply several others to one input: weighted sums of their results, and banks of them."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from haloconv_workers.device import Device
from haloconv_workers.layout import Array, DType, Layout, Operation
from haloconv_workers.region import Region, Shape
from haloconv_workers.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, Step, common_constant
from haloconv_workers.steps.sharing import Job, Schedule, schedule


class _Fan(Step):
    @property
    @abstractmethod
    def members(self) -> tuple[Step, ...]:
        """One for each output."""

    @abstractmethod
    def _outputs(self, out: Array) -> Sequence[Array]: ...

    @functools.cached_property
    def leaves(self) -> list[Step]:
        """The different steps that read the input."""
        return list(dict.fromkeys(leaf for one in self.members for leaf in getattr(one, "terms", [one])))

    @property
    def wraps(self) -> bool:
        return any(leaf.wraps for leaf in self.leaves)

    @property
    def takes_complex(self) -> bool:
        return all(leaf.takes_complex for leaf in self.leaves) and not any(
            getattr(one, "magnitude", 0) for one in self.members
        )

    def reach(self, ndim: int) -> Shape:
        return tuple(map(max, zip(*(leaf.reach(ndim) for leaf in self.leaves))))

    def needs(self, wanted: Region, volume: Shape) -> Region:
        return functools.reduce(Region.hull, (leaf.needs(wanted, volume) for leaf in self.leaves))

    def _schedule(
        self, device: Device, volume: Shape, source: Slab, target: Slab
    ) -> tuple[Schedule, list[Layout | int]]:
        """With each leaf's place: the output that it is, or the layout of a temporary array."""
        real, places = np.finfo(target.layout.dtype).dtype, list[Layout | int]()
        for leaf in self.leaves:
            dtype = leaf.result_dtype(source.layout.dtype, real)
            is_output = leaf in self.members and dtype == target.layout.dtype
            places.append(self.members.index(leaf) if is_output else Layout.contiguous(target.region.shape, dtype))
        slabs = [target if isinstance(place, int) else Slab(target.region, place) for place in places]
        return schedule(device, volume, source, list(map(Job, self.leaves, slabs))), places

    def bind(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        (plan, places), leaves = self._schedule(runtime.device, volume, source, target), self.leaves
        fill = plan.bind(runtime)

        def run(x: Array, out: Array) -> None:
            outputs = self._outputs(out)
            arrays = [outputs[p] if isinstance(p, int) else runtime.empty(p.shape, p.dtype) for p in places]
            fill(x, arrays)
            for index, (member, output) in enumerate(zip(self.members, outputs)):
                if isinstance(member, Combination):
                    member.combine(runtime.xp, lambda term: arrays[leaves.index(term)], output)
                elif index not in places:
                    output[...] = arrays[leaves.index(member)]

        return run

    def estimate(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        plan, places = self._schedule(device, volume, source, target)
        held = sum(place.nbytes for place in places if not isinstance(place, int))
        return Estimate.in_turn([plan.estimate], held + target.layout.nbytes * bool(held))


@dataclass(frozen=True)
class Combination(_Fan):
    """The sum of the terms' results times their coefficients, or with `magnitude` the root of their squares' sum."""

    terms: tuple[Step, ...]
    coefficients: tuple[complex, ...]
    magnitude: bool = False

    @property
    def members(self) -> tuple[Step, ...]:
        return (self,)

    def _outputs(self, out: Array) -> Sequence[Array]:
        return [out]

    def result_dtype(self, source: DType, real: DType) -> DType:
        is_complex = any(coefficient.imag for coefficient in self.coefficients)
        return super().result_dtype(np.dtype(np.complex64) if is_complex else source, real)

    def combine(self, xp: ModuleType, result_of: Callable[[Step], Array], out: Array) -> None:
        first, *rest = map(result_of, self.terms)
        with np.errstate(invalid="ignore", over="ignore"):
            if self.magnitude:
                out = out.real
                xp.absolute(first, out=out)
                for values in rest:
                    xp.hypot(out, values, out=out)
                return
            xp.multiply(first, self.coefficients[0], out=out)
            for values, coefficient in zip(rest, self.coefficients[1:]):
                out += values if coefficient == 1 else values * coefficient

    def of_constant(self, value: float) -> float | None:
        results = [term.of_constant(value) for term in self.terms]
        if None in results:
            return None
        return math.nan if any(result != result for result in results) else 0.0 if not any(results) else None


@dataclass(frozen=True)
class Bank(_Fan):
    """Several results from one input, along a new first axis. Only a program's last step may be one."""

    names: tuple[str, ...]
    filters: tuple[Step, ...]

    @property
    def members(self) -> tuple[Step, ...]:
        return self.filters

    def _outputs(self, out: Array) -> Sequence[Array]:
        return [out[index] for index in range(len(self.filters))]

    def result_dtype(self, source: DType, real: DType) -> DType:
        return np.result_type(*(one.result_dtype(source, real) for one in self.filters))

    def of_constant(self, value: float) -> float | None:
        return common_constant(self.filters, value)
