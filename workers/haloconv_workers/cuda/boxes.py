"""Takes a statistic of each box of an array with one kernel. See boxes.cu."""

from __future__ import annotations

import numpy as np

from haloconv_workers.core.boxes import Boxes
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.region import Region, Shape, ceil_div, slab_shape
from haloconv_workers.cuda.frame import DIVISOR, Struct, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit, c_type
from haloconv_workers.cuda.pointwise import Launcher

THREADS = 256
SHARED_BYTES = 8 * THREADS // 32
"""Room for one partial result of each warp."""
_MOST_BOXES = 1 << 30
"""The most boxes in one launch, so that their numbers fit a `Divisor`."""
_VALUES_A_THREAD = 32
"""A box is shared among threads until each has at most this many values. A median holds that many in registers."""
_NARROW_BOX = 2
"""Neighbouring threads still share their loads if each takes a box that is this wide along the last axis."""
_LONGEST_LOOP = 1024
"""The most values that one thread takes from a narrow box."""


def lanes(boxes: Boxes) -> int:
    """The number of threads that share a box. It depends on the factors alone, so blocks don't change the rounding."""
    is_narrow = boxes.factors[-1] <= _NARROW_BOX and boxes.size <= _LONGEST_LOOP and boxes.statistic != "median"
    if boxes.halves or is_narrow:
        return 1
    return min(THREADS, 1 << (ceil_div(boxes.size, _VALUES_A_THREAD) - 1).bit_length())


def box_unit(file: str, boxes: Boxes, source: DType, **own_macros: int | str) -> Unit:
    """The compiled form of a kernel that includes box.cuh."""
    is_wide = source.itemsize == 8
    has_floats = source.kind == "f"
    macros: dict[str, int | str] = {
        "KEY_TYPE": "u64" if is_wide else "unsigned",
        "KEY_BITS": 8 * max(source.itemsize, 4 if has_floats else 1),
        "HAS_FLOATS": int(has_floats),
        "HAS_HOLE": int(boxes.hole is not None),
        "RANK": len(boxes.factors),
        "FACTORS": " ".join(f"FACTOR({factor})" for factor in boxes.factors),
        "BOX_SIZE": boxes.size,
        "LANES": lanes(boxes),
    }
    return Unit.of(file, source, np.dtype(np.float64 if is_wide else np.float32), **macros, **own_macros)


def boxes_unit(boxes: Boxes, source: DType, target: DType) -> Unit:
    """The compiled form of the kernel for these boxes and dtypes."""
    macros: dict[str, int | str] = {
        "HALVING" if boxes.halves else boxes.statistic.upper(): 1,
        "TARGET": c_type(target),
        "SUM_TYPE": c_type(boxes.sum_dtype(source, target)),
        "MOST_HELD_KEYS": _VALUES_A_THREAD,
    }
    if boxes.percent is not None:
        macros["QUANTILE"] = (boxes.percent / 100).hex()
    return box_unit("boxes.cu", boxes, source, **macros)


def _geometry(boxes: Boxes, source: Layout, target: Layout) -> Struct:
    rank = (len(source.shape),)
    value_dtype = np.result_type(source.dtype, np.float32) if source.dtype.kind == "f" else source.dtype
    lists = ((name, "i8", rank) for name in ("source_sizes", "source_strides", "target_strides"))
    return record(
        struct(*lists, ("hole", "S8"), ("target_sizes", DIVISOR, rank), ("count", "u4")),
        source.shape,
        [stride // source.dtype.itemsize for stride in source.strides],
        [stride // target.dtype.itemsize for stride in target.strides],
        np.array(boxes.hole or 0, value_dtype).tobytes(),
        list(map(divisor, target.shape)),
        target.size,
    )


def _source_part(part: Region, factors: Shape, shape: Shape) -> Region:
    return Region.of([(a * factor, min(b * factor, n)) for (a, b), factor, n in zip(part.spans, factors, shape)])


def bind_in_parts(
    launcher: Launcher, kernel: Kernel, boxes: Boxes, source: Layout, target: Layout, threads: int, *last: object
) -> Operation:
    """An operation that launches a kernel of box.cuh with this many threads for each box. `last` ends its arguments."""
    launches = []
    for part in Region.whole(target.shape).split(slab_shape(target.shape, _MOST_BOXES)):
        read = _source_part(part, boxes.factors, source.shape)
        geometry = _geometry(boxes, source.view(read.shape), target.view(part.shape))
        launch = launcher(kernel, ceil_div(part.size * threads, THREADS), geometry, *last)
        launches.append((launch, read.slices(), part.slices()))

    def run(x: Array, out: Array) -> None:
        for launch, read, written in launches:
            launch(x[read], out[written])

    return run


def bind_boxes(launcher: Launcher, boxes: Boxes, source: Layout, target: Layout) -> Operation:
    """An operation that fills the target with the statistic of each box of a real source."""
    kernel = Kernel(boxes_unit(boxes, source.dtype, target.dtype), "boxes", THREADS, SHARED_BYTES)
    return bind_in_parts(launcher, kernel, boxes, source, target, lanes(boxes))
