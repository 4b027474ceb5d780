"""A step that calls the user's own function on each block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.errors import RunError
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep

_COPIES = 4
"""Of its block, the memory that a function is taken to need: its argument, its result and two temporaries."""


@dataclass(frozen=True)
class Function(UnaryStep):
    """The function gets a copy of a block with its halo, cut at the volume's faces, and returns that shape."""

    function: Callable[[Array], Array]
    name: str
    halo: Shape
    on_device: bool
    around: Shape = ()
    """The axes along which the halo goes on round the faces, as it does round the globe."""

    is_independent_of_blocks = False

    def reach(self, ndim: int) -> Shape:
        return self.halo

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return tuple(axis in self.around for axis in range(ndim))

    def with_halo(self, piece: Region, held: Region) -> Region:
        """The region that the function gets. Along a whole axis that wraps, it is longer than the one that is held."""
        grown = piece.grown(self.halo).spans
        return Region.of([grown[axis] if axis in self.around else span for axis, span in enumerate(held.spans)])

    def call(self, values: Array, block: Region) -> Array:
        """The function's result, with NaN wherever it is masked. Raises RunError, naming the block."""
        shape = values.shape
        try:
            result = self.function(values)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(
                f"{self.name} raised {type(error).__name__} on the block {block}: {error}.",
                "Correct it or its arguments.",
            ) from error
        kinds = "biufc" if values.dtype.kind == "c" else "biuf"
        if getattr(result, "shape", None) != shape or getattr(result.dtype, "kind", "?") not in kinds:
            found = f"{getattr(result, 'dtype', '')} {getattr(result, 'shape', '')} {type(result).__name__}".strip()
            raise RunError(
                f"{self.name} returned {found} on the block {block}.",
                f"It must return an array of the shape that it is given, here {shape}, and of real numbers for real "
                "ones.",
            )
        if np.ma.is_masked(result):
            return np.where(np.ma.getmask(result), np.float32(np.nan), np.asarray(result))
        return result

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        # Also where the halo is 0, no block reaches round a face.
        pieces = [(piece, self.needs(piece, volume)) for piece in target.region.split(volume)]

        def run(x: Array, out: Array) -> None:
            for piece, held in pieces:
                values = x[held.slices(source.region)].astype(x.dtype.newbyteorder("="), order="C")
                given = self.with_halo(piece, held)
                for axis in self.around:
                    if given.spans[axis] != held.spans[axis]:
                        values = values.take(runtime.xp.arange(*given.spans[axis]) % volume[axis], axis)
                result = self.call(values if self.on_device else runtime.download(values), piece.folded(volume))
                if not isinstance(result, runtime.xp.ndarray):
                    result = runtime.upload(np.asarray(result))
                out[piece.slices(target.region)] = result[piece.slices(given)]

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        given = self.with_halo(target.region, self.needs(target.region, volume))
        held = Slab.contiguous(given, target.layout.dtype)
        return Estimate((), 0.0, _COPIES * held.layout.nbytes, 0 if self.on_device else _COPIES * held.layout.nbytes)

    def of_constant(self, value: float) -> float | None:
        return None
