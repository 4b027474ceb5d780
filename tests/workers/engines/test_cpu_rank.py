"""The CPU's schemes for rank filters that only large arrays or 8-bit values reach."""

import numpy as np
import pytest

from haloconv_workers import runtimes
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.cpu.rank import faces, levels, network, running
from haloconv_workers.engines.rank_choice import rank_offers
from tests import rank_reference
from tests.rank_reference import disk, noise
from tests.reference import MODES


def check_offers(detail, x, footprint, q, nan="propagate", nodata=None, mode="reflect", origin=0):
    """Compare each scheme whose detail has this text with sorted windows."""
    runtime = runtimes.get_runtime("cpu")
    expected = rank_reference.percentile(x, footprint, q, nan, nodata, mode=mode, cval=3, origin=origin)
    axes = range(x.ndim - footprint.ndim, x.ndim)
    stencil = Stencil.correlation(footprint.astype(float), axes, np.broadcast_to(origin, len(axes)).tolist())
    layouts = Layout.of(x), Layout.contiguous(x.shape, x.dtype)
    problem = RankProblem(stencil, q, Boundary.everywhere(mode, x.ndim, 3), *layouts, (0,) * x.ndim, nan, nodata)
    schemes = [scheme for scheme in rank_offers(runtime.device, problem, "auto") if detail in scheme.detail]
    assert schemes
    for scheme in schemes:
        scheme.bind(runtime)(x, result := np.full(x.shape, 77, x.dtype))
        np.testing.assert_array_equal(result, expected, f"{scheme.method}, {scheme.detail}", strict=True)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(faces, "_LEAST_INSIDE_BYTES", 1)
    monkeypatch.setattr(levels, "_WIDEST_TILE", 40)
    for module in (network, running):
        monkeypatch.setattr(module, "TILE_BYTES", 8192)


@pytest.mark.parametrize("mode", MODES)
def test_the_inside_is_read_where_it_lies(small_tiles, rng, mode):
    x = noise(rng, (7, 40, 310), "u2")
    for view in (x, x[::-1, ::2, 5:], x[..., ::-1], np.broadcast_to(x[:1], x.shape)):
        check_offers("edges apart", view, np.ones((3, 3)), 50, mode=mode, origin=(1, -1))
        check_offers("edges apart", view, np.ones((2, 5, 6)), 0, mode=mode)
    check_offers("edges apart", x, disk(1), 100, mode=mode)


@pytest.mark.parametrize("nan", ["propagate", "preserve"])
def test_only_some_tiles_of_the_inside_have_holes(small_tiles, rng, nan):
    x = noise(rng, (60, 150), "f4")
    x[[0, 30, 31], [7, 80, 149]] = np.nan
    before = x.copy()
    for size, q in [((3, 3), 50), ((7, 6), 100)]:
        check_offers("edges apart", x, np.ones(size), q, nan)
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(
    ("nan", "nodata"), [("propagate", None), ("propagate", 5), ("interpolate", 0), ("preserve", 5)]
)
def test_histograms_of_columns(small_tiles, rng, dtype, nan, nodata):
    x = noise(rng, (4, 20, 90), dtype)
    x[:, 3:14, 30:45] = nodata or 0
    for size, q in [((6, 9), 50), ((3, 4, 5), 99), ((7,), 1), ((2, 1, 1), 50)]:
        check_offers("by columns", x, np.ones(size), q, nan, nodata, mode="mirror")
    check_offers("by columns", x[0, 5], np.ones(8), 50, nan, nodata, mode="constant", origin=2)


def test_the_counts_of_the_largest_box_dont_overflow():
    x = np.array([[0, 0, 0], [0, 0, 255]], "u1")
    for q in (50, 99.999):
        check_offers("by columns", x, np.ones((255, 256)), q, mode="nearest")
