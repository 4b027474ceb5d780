"""Weights from files, and measured PSFs."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from astropy.io import fits

import haloconv as hc
from tests import reference
from tests.helpers import convolution, make_zarr, plan, read, run
from tests.inputs.test_zarr_and_ome import make_ome
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
MATRIX = [[1, 2.5, -3], [0.004, 5, 6]]


def loaded(weights, shape=(2, 3)):
    """The weights that a step uses, as its response to an impulse."""
    impulse = np.zeros(shape)
    impulse[tuple(n // 2 for n in shape)] = 1
    return hc.convolve(impulse, weights, mode="constant", method="direct", device="cpu")


def from_text(text, encoding="utf-8", shape=(2, 3)):
    Path("w.txt").write_bytes(text.encode(encoding))
    return loaded("w.txt", shape).tolist()


def test_two_quoted_numbers_are_no_decimal_comma():
    assert from_text('"0.5","-1.25"\n"3","0.004"', shape=(2, 2)) == [[0.5, -1.25], [3, 0.004]]


def test_every_shared_file_is_the_same_matrix(data):
    paths = sorted((data / "weights").iterdir())
    assert paths
    assert [loaded(str(path)).tolist() for path in paths] == [MATRIX] * len(paths)


@pytest.mark.parametrize(
    "text",
    [
        "1,2.5,-3\r0.004,5,6",
        '"1","2.5","-3"\n"0.004","5","6"\n',
        '"1","2,5","-3"\n"0,004","5","6"\n',
        "'1' '2.5' '-3'\n'.004' '5.' '+6'",
        "1 2,5 -3\n0,004 5 6\n",
        "1\t2,5\t-3\t\n0,004\t5\t6\t\n",
        "sep=;\n1;2,5;-3;\n4,0E-03;5;6;\n;;;\n",
        "1 | 2.5 | -3\n0.004 | 5 | 6",
        "Blur 3 by 2, version 7\n\na,b,c\n1, 2.5, -3  # top\n\n4d-3, 5, 6\n% end",
        "[[1, 2.5, -3], [0.004, 5, 6]]",
        "[1 2.5 -3; 0.004 5 6]",
        ",1,2.5,-3\n,0.004,5,6",
        "1\xa02.5\xa0–3\n0.004 5 6",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "utf-32", "cp1252"])
def test_text_as_people_save_it(text, encoding):
    assert from_text(text, encoding) == MATRIX


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,5\n", 'line 1: "1,5" could be two numbers'),
        ("1,5\n2,25\n", "could be two numbers"),
        ("1,234\t5\n6\t7", "decimals or thousands"),
        ("1.5;2,5\n1;2", "decimals or thousands"),
        ("1 2 3\n4 5\n", "line 2 has 2 values"),
        ("1,,3\n4,5,6\n", "line 1: a value is missing"),
        ("x1 2 3\n4 5 6\n", '"x1" is not a number'),
        ("l 2\n4 5\n", '"l" is not a number'),
        (",0,1\n0,1.5,2\n1,3,4\n", "a value is missing"),
        ("1 2 #N/A\n3 4 #N/A", "not a number"),
        ("1 2\n3 4\ntotal 10", '"total" is not a number'),
        ("1 2\n3 4\n\n5 6\n7 8", "may be planes"),
        ("nan nan\nnan nan", "NaN or infinite"),
        ("", "no numbers"),
    ],
)
def test_text_that_is_ambiguous_or_wrong(text, message):
    with pytest.raises(hc.JobError, match=f"w.txt: .*{message}"):
        from_text(text)


def test_binary_formats():
    matrix = np.array(MATRIX)
    np.save("w.npy", matrix)
    tifffile.imwrite("W.TIFF", matrix)
    make_zarr("w.zarr", matrix)
    fits.HDUList([fits.PrimaryHDU(matrix * 2), fits.ImageHDU(matrix)]).writeto("w.fits")
    for weights in ("w.npy", Path("W.TIFF"), "w.zarr", {"path": "w.fits", "hdu": 1}):
        assert loaded(weights).tolist() == MATRIX
    with pytest.raises(hc.JobError, match="Choose one:\n  hdu: 0"):
        loaded("w.fits")


def test_huge_weights_are_refused_unread():
    import zarr

    zarr.create_array("w.zarr", shape=(10**5, 10**5), dtype="f4")
    with pytest.raises(hc.JobError, match="w.zarr: the kernel is 100000x100000, over the limit"):
        loaded("w.zarr")


def test_real_psfs_are_warned_of_and_mended(data):
    make_zarr("in.zarr", np.ones((9, 9, 9)))

    def warnings(name, **options):
        return " ".join(plan(convolution({"path": str(data / name), **options}))["warnings"])

    raw = warnings("microscopy/pycudadecon_psf.tif")
    assert "mostly background" in raw
    assert "off centre" in raw
    assert "89% of its sum" in warnings("astro/sdss_psf.fits")
    assert warnings("microscopy/pycudadecon_psf.tif", background="median", center="peak", crop=31, normalize=True) == ""
    assert (
        warnings("microscopy/flowdec_bars_kernel.tif") == warnings("astro/AEGIS_F814w_PSF_images_01.fits", hdu=1) == ""
    )


def test_treatments():
    values = [[1, 1, 1, 1], [1, 1, 3, 9], [1, 1, 1, 0]]
    assert loaded({"values": values, "background": "border", "center": "peak", "crop": 3, "normalize": True}, (3, 3))[
        1
    ].tolist() == [0.2, 0.8, 0]
    assert loaded({"values": [4, 0, 3, 0, 0], "center": "centroid"}, (7,)).tolist() == [0, 0, 4, 0, 3, 0, 0]
    assert loaded({"values": [1, 2, 5], "background": 1.5}, (3,)).tolist() == [0, 0.5, 3.5]


@pytest.mark.parametrize("size", [0.1, 0.45])
def test_resampling_keeps_the_sum_and_the_physical_width(client, size):
    impulse = np.zeros((3, 81))
    impulse[:, 40] = 1
    make_ome(impulse, "yx", [0.25, 0.25])
    bell = np.exp(-0.5 * (np.arange(-int(7 / size), int(7 / size) + 1) * size / 1.5) ** 2)
    run(client, convolution({"values": bell, "voxel_size": f"{size}um", "resample": True}))
    response = read("out.zarr/0")[1]
    assert response.sum() == pytest.approx(bell.sum())
    assert_close(response / response.max(), np.exp(-0.5 * (np.arange(-40, 41) / 6) ** 2), 0.02)


@pytest.mark.parametrize("form", ["list", "names", "axis"])
def test_one_psf_for_each_channel(client, device, rng, form):
    x, psfs = rng.random((3, 20, 20)), rng.random((3, 5, 5))
    make_ome(x, "cyx", [1, 1, 1], labels=["DAPI", "GFP", "RFP"], chunks=(2, 8, 8))
    np.save("psfs.npy", psfs)
    weights = {
        "list": {"channels": list(psfs)},
        "names": {"channels": {"RFP": psfs[2], 0: psfs[0]}},
        "axis": {"path": "psfs.npy", "channel_axis": 0},
    }[form]
    run(
        client,
        convolution({**weights, "normalize": True}),
        {"path": "in.zarr", "select": {"c": [2, 0]}},
        block=8,
        device=device,
    )
    assert_close(read("out.zarr/0"), [reference.convolve(x[c], psfs[c] / psfs[c].sum()) for c in (2, 0)])
    if form == "names":
        with pytest.raises(hc.JobError, match="no kernels for the channels GFP"):
            plan(convolution(weights))
