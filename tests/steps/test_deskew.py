"""`deskew` puts a skewed stack's values where they were in the sample, in any blocks."""

import math

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage
from scipy.spatial.distance import pdist

import haloconv as hc
from haloconv_workers.core.region import Region
from haloconv_workers.engines.cuda.interpolation import interpolation_unit
from haloconv_workers.runtimes import get_runtime
from tests.helpers import job, make_zarr, read, write
from tests.steps.regridded import axes_of, checked, in_blocks, program_of

PIXEL = 0.1
GEOMETRIES = [(32.45, "x"), (-32.45, "x"), (45, "y"), (-60, "y")]


def scan(angle):
    """The unit vector of the scan, along the planes and across them."""
    return math.copysign(math.cos(math.radians(angle)), angle), abs(math.sin(math.radians(angle)))


def in_sample(shape, step, angle, along):
    """The z, y and x of each voxel of a skewed stack, in micrometres."""
    plane, *pixels = np.indices(shape, float)
    position = dict(zip("yx", (index * PIXEL for index in pixels)))
    position[along] += plane * step * scan(angle)[0]
    return plane * step * scan(angle)[1], position["y"], position["x"]


def on_coverslip(points, angle, along):
    """Points of the sample, rotated by the angle so that the scan is level."""
    z, y, x = points
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    if along == "y":
        return z * cos - y * sin, y * cos + z * sin, x
    return z * cos - x * sin, y, x * cos + z * sin


def stack_axes(shape, names, step, angle, along):
    return axes_of(shape, names, {"z": step, "y": PIXEL, "x": PIXEL}, {"angle": f"{angle}deg", "along": along})


def shifted_planes(x, shear):
    """Each plane moved along the last axis by SciPy, and NaN beyond its ends."""
    shifts = np.round(np.arange(len(x)) * shear, 9)
    columns = np.arange(math.floor(shifts.min()), math.ceil(shifts.max()) + x.shape[2])
    planes = []
    for plane, shift in zip(x.astype(float), shifts):
        at = np.meshgrid(np.arange(x.shape[1]), columns - shift, indexing="ij")
        values = ndimage.map_coordinates(plane, at, order=1, mode="nearest")
        planes.append(np.where((at[1] >= -0.5) & (at[1] < x.shape[2] - 0.5), values, np.nan))
    return np.array(planes)


def assert_shifts_planes(runtime, rng, angle, along):
    x = rng.integers(0, 65536, (9, 21, 13), "u2")
    result = checked(runtime, [{"deskew": {}}], x, stack_axes(x.shape, "zyx", 0.3, angle, along), (4, 12, 9))
    order = (0, 1, 2) if along == "x" else (0, 2, 1)
    expected = shifted_planes(x.transpose(order), 3 * scan(angle)[0]).transpose(order)
    np.testing.assert_allclose(result, expected, atol=0.02)


def assert_rotates(runtime, rng, angle, along):
    x = rng.normal(size=(2, 11, 14, 17, 2)).astype("f4")
    x[rng.random(x.shape) < 0.1] = np.nan
    x[0, 3, 4, 5] = np.inf
    steps = [{"deskew": {"to": "coverslip"}}]
    axes = stack_axes(x.shape, "tzyxc", 0.37, angle, along)
    result = checked(runtime, steps, x, axes, (2, 5, 19, 13, 2))
    np.testing.assert_array_equal(result, in_blocks(runtime, program_of(steps, axes, "f4"), x))
    alone = checked(runtime, steps, x[1, ..., 0], stack_axes(x.shape[1:4], "zyx", 0.37, angle, along), (40, 40, 60))
    np.testing.assert_array_equal(result[1, ..., 0], alone)


@pytest.mark.parametrize(("angle", "along"), GEOMETRIES)
def test_to_the_sample_shifts_each_plane(device, rng, angle, along):
    assert_shifts_planes(get_runtime(device), rng, angle, along)


@pytest.mark.parametrize(("angle", "along"), GEOMETRIES)
def test_to_the_coverslip_with_holes_times_and_channels(device, rng, angle, along):
    assert_rotates(get_runtime(device), rng, angle, along)


def test_the_emulated_kernel(emulator, rng):
    assert_shifts_planes(emulator(), rng, -32.45, "y")
    x = rng.normal(size=(11, 14, 70)).astype("f4")
    x[rng.random(x.shape) < 0.1] = np.nan
    axes = stack_axes(x.shape, "zyx", 0.37, 32.45, "x")
    checked(emulator(), [{"deskew": {"to": "coverslip"}}], x, axes, (35, 11, 45))


@pytest.mark.parametrize(("capability", "source", "target"), [(75, "f2", "f4"), (90, "u2", "f4"), (120, "f8", "f8")])
def test_the_kernels_compile(capability, source, target):
    compiler = pytest.importorskip("haloconv_workers.cuda.compiler", reason="needs CuPy and NVRTC, but no GPU")
    unit = interpolation_unit(np.dtype(source), np.dtype(target), 5, keeps_planes=False)
    assert compiler.compile_unit(unit, capability).startswith(b"\x7fELF")


def test_a_coarse_step_leaves_no_stripes():
    """A wall across the planes is the same in every layer between them. A trilinear affine breaks it into beads."""
    shape, step = (16, 1, 200), 0.8
    _, _, x = in_sample(shape, step, 32.45, "x")
    wall = np.exp(-0.5 * ((x - 14) / 0.3) ** 2).astype("f4")
    axes = stack_axes(shape, "zyx", step, 32.45, "x")
    for settings in ({"voxel_size": "0.1um"}, {"to": "coverslip"}):
        result = in_blocks(get_runtime("cpu"), program_of([{"deskew": settings}], axes, "f4"), wall)
        heights = np.nanmax(result, axis=(1, 2))
        crest = heights[np.flatnonzero(heights > 0.9)[0] : np.flatnonzero(heights > 0.9)[-1]]
        assert len(crest) > 50 and crest[1:-1].min() > 0.96


def test_a_later_step_may_wrap_and_a_block_reads_only_its_part(rng):
    x = rng.normal(size=(8, 3, 12)).astype("f4")
    steps = [{"deskew": {"to": "coverslip"}}, {"uniform": {"size": 3, "mode": "wrap", "nan": "preserve"}}]
    checked(get_runtime("cpu"), steps, x, stack_axes(x.shape, "zyx", 0.3, 32.45, "x"), (3, 3, 8))

    volume = 100_000, 2000, 512
    program = program_of([{"deskew": {}}], stack_axes(volume, "zyx", 0.3, 60, "x"), "u2")
    (step, _), = program.nodes  # fmt: skip
    inside, outside = (Region((90_000, 0, start), (90_064, 256, start + 256)) for start in (135_200, 134_700))
    assert program.needs(inside, volume) == Region((90_000, 0, 105), (90_064, 256, 456))
    assert step.constant_in(inside, volume, [None]) is None
    assert math.isnan(step.constant_in(outside, volume, [None]))


def beads_in(points, beads, sigmas=(0.3, 0.2, 0.2)):
    return sum(np.exp(-0.5 * sum(((p - b) / s) ** 2 for p, b, s in zip(points, bead, sigmas))) for bead in beads)


def found_beads(path):
    """The beads of an OME-Zarr image, at the positions that its metadata gives."""
    group = zarr.open_group(path, mode="r")
    level = group.attrs["ome"]["multiscales"][0]["datasets"][0]
    placing = {entry["type"]: entry[entry["type"]] for entry in level["coordinateTransformations"]}
    values = np.nan_to_num(group[level["path"]][...])
    labels, count = ndimage.label(values > 0.005 * values.max())
    centres = np.array(ndimage.center_of_mass(values, labels, range(1, count + 1)))
    points = centres * placing["scale"] + placing.get("translation", 0)
    return points[np.argsort(points[:, 1] + points[:, 2])], placing["scale"]


def skewed_input(step, angle, along="x", **more):
    sizes = {"z": f"{step}um", "y": "100nm", "x": "100nm"}
    return {"path": "in.zarr", "voxel_size": sizes, "skew": {"angle": f"{angle}deg", "along": along}, **more}


@pytest.mark.usefixtures("folder")
class TestJobs:
    @pytest.mark.parametrize(
        ("angle", "along", "settings", "select", "scale"),
        [
            (32.45, "x", {}, {"z": "3:", "x": "4:", "y": "2:"}, [0.3 * math.sin(math.radians(32.45)), 0.1, 0.1]),
            (-32.45, "x", {"to": "coverslip"}, {"z": "2:47", "x": "5:"}, [0.1] * 3),
            (45, "y", {"to": "coverslip", "voxel_size": ["0.2um", "0.15um", "0.13um"]}, {}, [0.2, 0.15, 0.13]),
        ],
    )
    def test_beads_lie_where_they_were(self, client, angle, along, settings, select, scale):
        points = in_sample((50, 64, 64), 0.3, angle, along)
        beads = np.array([[axis[index] for axis in points] for index in [(13, 29, 33), (25, 34, 30), (37, 30, 35)]])
        beads += [[0.03, 0.02, -0.04], [-0.05, 0.01, 0.03], [0.07, -0.03, 0.0]]
        make_zarr("in.zarr", beads_in(points, beads).astype("f4"), (16, 32, 32), dimension_names=list("zyx"))
        source = skewed_input(0.3, angle, along, select=select)
        found, sizes = found_beads(write(client, [{"deskew": settings}], source, "out.ome.zarr", chunks=[16, 32, 32]))
        expected = np.transpose(on_coverslip(beads.T, angle, along)) if settings else beads
        expected = expected[np.argsort(expected[:, 1] + expected[:, 2])]
        assert sizes == scale if settings else sizes == pytest.approx(scale)
        np.testing.assert_allclose(found, expected, atol=0.004)
        np.testing.assert_allclose(pdist(found), pdist(expected), atol=0.004)

    def test_integers_mark_what_no_plane_covered(self, client, rng):
        make_zarr("in.zarr", x := rng.integers(100, 4000, (20, 6, 12), "u2"), dimension_names=list("zyx"))
        write(client, [{"deskew": {}}], skewed_input(0.3, 32.45), "out.ome.tif", dtype="uint16")
        with tifffile.TiffFile("out.ome.tif") as file:
            values = file.asarray()
            pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        np.testing.assert_allclose(values, np.nan_to_num(shifted_planes(x, 3 * scan(32.45)[0])), atol=0.501)
        assert pixels["PhysicalSizeZ"] == pytest.approx(0.3 * scan(32.45)[1])

    @pytest.mark.parametrize(
        ("change", "steps", "message"),
        [
            ({"skew": None}, [{"deskew": {}}], "Give input.skew"),
            ({}, [{"deskew": {}}, {"deskew": {}}], "only once"),
            ({"voxel_size": None}, [{"deskew": {}}], "stage's step as z"),
            ({"skew": {"angle": "0.56deg"}}, [{"deskew": {}}], "1deg to 179deg"),
            ({"skew": {"angle": 32}}, [{"deskew": {}}], "with its unit"),
            ({"axes": "tyx", "voxel_size": "1um"}, [{"deskew": {}}], "three spatial axes"),
            ({"select": {"z": "0:8:2"}}, [{"deskew": {}}], "no gaps"),
            ({}, [{"deskew": {"voxel_size": "1m"}}], "larger than the whole stack"),
            ({}, [{"deskew": {"voxel_size": "1e-30um"}}], "over the limit"),
            ({}, [{"gaussian": {"sigma": "0.3um"}}], "after deskew"),
            ({}, [{"median": {"size": "0.9um"}}], "after deskew"),
            ({}, [{"log": {"sigma": 2, "derivatives": "physical"}}], "after deskew"),
            ({}, [{"deskew": {}}, {"resample": {"like": "input"}}], "skewed or rotated"),
        ],
    )
    def test_refusals(self, change, steps, message):
        make_zarr("in.zarr", np.zeros((8, 9, 10), "u2"), dimension_names=list("zyx"))
        with pytest.raises(hc.JobError, match=message):
            hc.plan(job(steps, skewed_input(0.3, 32.45) | change))

    def test_a_flat_field_takes_the_skew_of_the_input(self, client, rng):
        make_zarr("in.zarr", x := rng.random((8, 9, 10), "f4"), dimension_names=list("zyx"))
        np.save("flat.npy", flat := rng.random((9, 10), "f4") + 1)
        description = job([{"compute": "x / flat"}, {"deskew": {}}], skewed_input(0.3, 32.45))
        with pytest.raises(hc.JobError, match="only in input"):
            hc.plan(description | {"extra_inputs": {"flat": {"path": "flat.npy", "skew": {"angle": "30deg"}}}})
        hc.run(description | {"extra_inputs": {"flat": "flat.npy"}}, client)
        np.testing.assert_allclose(read("out.zarr"), shifted_planes(x / flat, 3 * scan(32.45)[0]), atol=1e-6)

    def test_an_output_that_is_still_skewed_says_so(self):
        make_zarr("in.zarr", np.ones((8, 9, 10), "u2"), dimension_names=list("zyx"))
        for steps, is_skewed in ([{"bin": {"factor": 2}}], True), ([], True), ([{"deskew": {}}], False):
            warnings = hc.plan(job(steps, skewed_input(0.3, 32.45))).to_dict()["warnings"]
            assert any("still skewed" in warning for warning in warnings) == is_skewed

    def test_the_skew_is_part_of_a_job(self, client):
        make_zarr("in.zarr", np.ones((8, 9, 10), "u2"), dimension_names=list("zyx"))
        steps = [
            {"gaussian": {"sigma": {"y": "0.2um", "x": "0.2um"}}},
            {"deskew": {}},
            {"gaussian": {"sigma": "0.2um"}},
        ]
        hc.run(job(steps, skewed_input(0.3, 32.45)), client)
        with pytest.raises(hc.JobError, match="overwrite"):
            hc.run(job(steps, skewed_input(0.3, -32.45)), client)
