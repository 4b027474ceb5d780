"""Weights that differ by row, on the CPU and in emulated CUDA, against sums over a padded array."""

from dataclasses import dataclass

import numpy as np
import pytest

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.region import Region
from haloconv_workers.core.row_weights import Band, Load, RowWeights, Runs
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.base import Slab
from haloconv_workers.steps.by_row import ByRow

PADDING = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


@dataclass(frozen=True)
class RandomWeights(RowWeights):
    is_band: bool
    longest: int = 0
    stride: int = 1
    load = Load(1, 1, 1)

    @property
    def reach(self):
        return 2, self.longest

    def dense(self, row):
        """In each line of the weights, one stretch is not zero."""
        rng = np.random.default_rng(row)
        weights = rng.uniform(0.1, 1, (5, 2 * self.longest + 1))
        for line in weights:
            start, stop = np.sort(rng.integers(0, line.size + 1, 2))
            line[:start] = line[stop:] = 0
        weights[:, np.arange(weights.shape[1]) % self.stride > 0] = 0
        return weights

    def table(self, rows):
        dense = np.array([self.dense(row) for row in rows])
        if self.is_band:
            return Band(dense[..., 0])
        first = (dense != 0).argmax(2)
        packed = dense[..., :: self.stride]
        at = np.arange(first.size).reshape(first.shape) * packed.shape[2] + first // self.stride
        count = (dense != 0).sum(2)
        return Runs.of(np.arange(-2, 3), first - self.longest, count, at, 2.0, packed.ravel() / 2, self.stride)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def runtime(request):
    return request.getfixturevalue("emulator")() if request.param == "emulated" else get_runtime(request.param)


@pytest.mark.parametrize(
    ("weights", "columns", "mode", "order"),
    [
        (RandomWeights(True), 9, "constant", (0, 1, 2)),
        (RandomWeights(True), 600, "mirror", (2, 0, 1)),
        (RandomWeights(True), 70, "wrap", (0, 1, 2)),
        (RandomWeights(False, 6), 1600, "reflect", (0, 1, 2)),
        (RandomWeights(False, 9), 5, "constant", (1, 2, 0)),
        (RandomWeights(False, 400), 90, "wrap", (0, 1, 2)),
        (RandomWeights(False, 900, 4), 90, "reflect", (0, 1, 2)),
        (RandomWeights(False, 3), 70, "nearest", (0, 2, 1)),
    ],
)
def test_each_row_gets_its_own_weights(runtime, weights, columns, mode, order, rng):
    x = rng.random((2, 11, columns), np.float32)
    x[0, 4, 2] = np.nan
    options = {"constant_values": 0.5} if mode == "constant" else {}
    padded = np.pad(x.astype("f8"), [(0, 0), (2, 2), (weights.longest,) * 2], PADDING[mode], **options)
    expected = np.zeros(x.shape)
    for row in range(11):
        dense = weights.dense(row)
        for down, right in np.argwhere(dense):
            expected[:, row] += dense[down, right] * padded[:, row + down, right : right + columns]
    stored = runtime.upload(np.ascontiguousarray(x.transpose(order)))
    step = ByRow(weights, order.index(1), order.index(2), Boundary.everywhere(mode, 3, 0.5))
    spans = [(0, 2), (0, 11), (0, columns)] if mode == "wrap" else [(0, 2), (1, 11), (1, columns)]
    wanted = Region.of([spans[axis] for axis in order])
    out = runtime.empty(wanted.shape, x.dtype)
    source = Slab(Region.whole(stored.shape), Layout.of(stored))
    step.bind_unary(runtime, stored.shape, source, Slab(wanted, Layout.of(out)))(stored, out)
    np.testing.assert_allclose(runtime.download(out), expected.transpose(order)[wanted.slices()], rtol=1e-5)


@dataclass(frozen=True)
class DeepBand(RowWeights):
    is_band = True
    reach = (45, 0)
    load = Load(1, 1, 1)

    def table(self, rows):
        weights = np.random.default_rng(0).uniform(-0.1, 1, (75, 91))
        # The GPU takes a quicker loop where many neighbouring rows have no zero.
        weights[:, 30:80] += 0.2
        return Band(weights.clip(0)[rows])


@pytest.mark.parametrize(("stored", "dtype", "mode"), [("f4", "f4", "constant"), ("i2", "f8", "reflect")])
def test_a_band_of_many_rows_spreads_a_hole_only_under_its_weights(runtime, stored, dtype, mode, rng):
    x = rng.uniform(1, 99, (75, 150)).astype(stored)
    x[40, 140] = np.nan if stored == "f4" else 0
    padded = np.pad(x.astype("f8"), [(45, 45), (0, 0)], PADDING[mode])
    band = DeepBand().table(np.arange(75)).weights
    expected = [weights[weights > 0] @ padded[row : row + 91][weights > 0] for row, weights in enumerate(band)]
    arrays = runtime.upload(x), runtime.empty(x.shape, np.dtype(dtype))
    slabs = [Slab(Region.whole(x.shape), Layout.of(array)) for array in arrays]
    ByRow(DeepBand(), 0, 1, Boundary.everywhere(mode, 2, 0.0)).bind_unary(runtime, x.shape, *slabs)(*arrays)
    np.testing.assert_allclose(runtime.download(arrays[1]), expected, rtol=50 * np.finfo(dtype).eps)
