"""Eigenvalue features, vesselness and template matching, against SciPy, LAPACK and scikit-image."""

import itertools

import numpy as np
import pytest
import scipy.ndimage
import scipy.spatial.transform
import skimage.feature
import xarray as xr

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from haloconv_workers.core.region import Region
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.base import Slab
from haloconv_workers.steps.features import Eigenvalues
from tests.helpers import job, make_zarr, plan, read, run
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
SHAPES = [(37, 45), (14, 19, 23)]


def derivative(x, sigma, *axes):
    return scipy.ndimage.gaussian_filter(x.astype("f8"), sigma, np.bincount(axes, minlength=x.ndim))


def eigenvalues(entry, size):
    """Largest first, along the first axis."""
    matrix = np.array([[entry(i, j) for j in range(size)] for i in range(size)])
    return np.moveaxis(np.linalg.eigvalsh(np.moveaxis(matrix, (0, 1), (-2, -1))), -1, 0)[::-1]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", SHAPES)
def test_hessian_and_structure_tensor(device, rng, shape, dtype):
    x, sigma = rng.normal(size=shape).astype(dtype), [1, 1.5, 1.1][: len(shape)]
    expected = eigenvalues(lambda i, j: derivative(x, sigma, i, j), x.ndim)
    assert_close(hc.apply(x, {"hessian": {"sigma": sigma}}, device=device), expected)

    def product(i, j):
        return scipy.ndimage.gaussian_filter(derivative(x, sigma, i) * derivative(x, sigma, j), 2)

    result = hc.apply(x, {"structure_tensor": {"sigma": sigma, "outer": 2}}, device=device)
    assert_close(result, eigenvalues(product, x.ndim))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_eigenvalues_that_nearly_coincide(device, rng, scale):
    gaps = np.concatenate([np.zeros(100), 10 ** rng.uniform(-8, 0, 3900)])
    values = np.stack([np.ones(4000), 1 + gaps, rng.choice([-2, 0, 1, 3], 4000)], -1) * scale
    values[0] = 0
    turns = scipy.spatial.transform.Rotation.from_quat(rng.normal(size=(4000, 4))).as_matrix()
    matrices = np.einsum("nij,nj,nkj->nik", turns, values, turns).astype("f4")
    runtime, slab = get_runtime(device), Slab.contiguous(Region.whole((4000,)), np.dtype("f4"))
    pairs = itertools.combinations_with_replacement(range(3), 2)
    sources = [runtime.upload(matrices[:, i, j].copy()) for i, j in pairs]
    targets = [runtime.empty((4000,), np.dtype("f4")) for _ in range(3)]
    Eigenvalues(3).bind(runtime, (4000,), [slab] * 6, [slab] * 3)(*sources, *targets)
    found = np.stack([target.get() if device == "cuda" else target for target in targets], -1)
    assert np.abs(found - np.linalg.eigvalsh(matrices.astype("f8"), "U")[:, ::-1]).max() < 2e-6 * scale


def vesselness(x, sigma, gamma, alpha, beta):
    """Equations 13 and 15 of Frangi et al. (1998), for bright vessels."""

    def entry(i, j):
        """SciPy's derivative, less what it makes of the local mean."""
        of_constant = derivative(np.ones_like(x), sigma, i, j)
        return (derivative(x, sigma, i, j) - of_constant * scipy.ndimage.gaussian_filter(x, sigma)) * sigma**2

    values = eigenvalues(entry, x.ndim)
    values = np.take_along_axis(values, np.argsort(np.abs(values), 0), 0)
    sizes = np.abs(values)
    blob = sizes[0] / (sizes[1] if x.ndim == 2 else np.sqrt(sizes[1] * sizes[2]))
    result = np.exp(-(blob**2) / (2 * beta**2)) * (1 - np.exp(-(values**2).sum(0) / (2 * gamma**2)))
    if x.ndim == 3:
        result *= 1 - np.exp(-((sizes[1] / sizes[2]) ** 2) / (2 * alpha**2))
    return np.where((values[1:] > 0).any(0), 0, result)


@pytest.mark.parametrize("shape", SHAPES)
def test_frangi(device, rng, shape):
    x, options = rng.normal(size=shape), {"gamma": 0.2, "alpha": 0.4, "beta": 0.7}
    expected = np.maximum(*(vesselness(x, sigma, **options) for sigma in (1, 2)))
    assert expected.max() > 0.3
    assert_close(hc.apply(x, {"frangi": {"sigmas": [1, 2], **options}}, device=device), expected, 1e-10)
    dark = hc.apply(-x.astype("f4"), {"frangi": {"sigmas": [1, 2], "bright": False, **options}}, device=device)
    assert_close(dark, expected)


@pytest.mark.parametrize("method", ["auto", "direct", "fft"])
@pytest.mark.parametrize("size", [(7, 10), (3, 4, 5)])
def test_template_matching_on_a_large_offset(device, rng, size, method):
    x, template = (60_000 + rng.normal(size=SHAPES[len(size) - 2])).astype("f4"), rng.random(size)
    inside = tuple(slice(n, -n) for n in size)
    expected = skimage.feature.match_template(x.astype("f8") - 60_000, template, pad_input=True)
    result = hc.apply(x, {"match_template": {"template": template, "method": method}}, device=device)
    assert result.dtype == np.float32
    assert_close(result[inside], expected[inside])


def test_a_flat_window_matches_nothing_and_a_flat_template_is_refused(device):
    step = {"match_template": {"template": [[1, 2, 4]]}}
    assert not hc.apply(np.full((9, 9), 1234.567, "f4"), step, device=device).any()
    with pytest.raises(hc.JobError, match="template: .*not flat"):
        hc.apply(np.ones((9, 9)), {"match_template": {"template": [[2, 2]]}}, device=device)


@pytest.mark.parametrize("halos", ["read", "overlap"])
@pytest.mark.parametrize("nan", ["propagate", "preserve"])
def test_features_as_a_job(client, device, rng, halos, nan):
    x = rng.normal(size=(12, 30, 33)).astype("f4")
    x[3, 4, 5] = np.nan
    make_zarr("in.zarr", x, (6, 10, 11), dimension_names=list("zyx"))
    bank = {
        "curves": {"hessian": {"sigma": 1, "nan": nan}},
        "grain": {"structure_tensor": {"sigma": 0.7, "outer": 1, "nan": nan}},
        "vessels": {"frangi": {"sigmas": [0.8, 1.2], "gamma": 0.2, "nan": nan}},
        "match": {"match_template": {"template": rng.random((2, 3, 4)).tolist(), "nan": nan}},
    }
    description = job([{"bank": bank}], halos=halos, block=[6, 20, 22], device=device)
    hc.run(description, client)
    result = read("out.zarr")
    assert_close(result, hc.apply(x, {"bank": bank}, device="cpu"))
    if nan == "preserve":
        assert np.isnan(result).sum() == len(result) == 8
    assert verify_job(hc.Job.load(description), None).ok


def test_several_results_are_named(rng):
    x = xr.DataArray(rng.random((20, 20)), dims=["y", "x"])
    result = hc.apply(x, {"bank": {"blur": {"gaussian": {"sigma": 1}}, "curves": {"hessian": {"sigma": 1}}}})
    assert result[result.dims[0]].values.tolist() == ["blur", "curves_0", "curves_1"]


@pytest.mark.parametrize(("derivatives", "expected"), [("physical", 6), ("normalized", 6 * 0.36), ("pixel", 0.22)])
def test_derivatives_on_unequal_voxels(client, derivatives, expected):
    """The Laplacian of the squared distance is 6 a square micrometre."""
    z, y, x = np.ix_(np.arange(-20, 21) * 0.3, *[np.arange(-40, 41) * 0.1] * 2)
    make_zarr("in.zarr", z**2 + y**2 + x**2, dimension_names=list("zyx"))
    source = {"path": "in.zarr", "voxel_size": {"z": "0.3um", "y": "100nm", "x": "0.1um"}}
    run(client, [{"log": {"sigma": "0.6um", "truncate": 6, "derivatives": derivatives}}], source)
    assert read("out.zarr")[20, 40, 40] == pytest.approx(expected, 1e-4)


def test_physical_derivatives_need_a_voxel_size():
    make_zarr("in.zarr", np.ones((9, 9)))
    with pytest.raises(hc.JobError, match=r"steps\[0\].log.derivatives: .*voxel_size"):
        plan([{"log": {"sigma": 1, "derivatives": "physical"}}])
