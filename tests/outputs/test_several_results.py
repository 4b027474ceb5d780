"""Several results in one output, with the attributes that the job gives them."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import zarr

from haloconv.outputs.formats.fits import Fits
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import JobError
from tests.outputs.exporting import PROVENANCE, Result, arrange, binned, export
from tests.outputs.sources import VOLUME, cube, density, ocean, raster, stack

pytestmark = pytest.mark.usefixtures("folder")

FLAGS = np.random.default_rng(1).integers(0, 2**32, VOLUME.shape, "u4")
SCIENCE = (
    Result(VOLUME, name="sci"),
    Result(VOLUME / 7, name="err", quantity="other"),
    Result(FLAGS, name="dq", quantity="other"),
)
CHANNELS = Result(np.stack([VOLUME, -VOLUME]), channels=("large", "small"))
TEXT = 'it\'s <b> &amp; "µ" = 1\nimages=9 haloconv|x'
"""Markup for each of the formats."""


def test_an_image_its_errors_and_its_flags_are_extensions_of_a_fits_file():
    fits = pytest.importorskip("astropy.io.fits")
    nddata = pytest.importorskip("astropy.nddata")
    source = {"path": cube(fits.ImageHDU(VOLUME, name="DQ"), fits.ImageHDU(VOLUME, name="CON")), "hdu": 0}
    export(source, "out.fits", *SCIENCE, attributes={"observer": "O'Neil", "err": {"units": "mJy/beam"}})
    with fits.open("out.fits") as hdus:
        hdus.verify("exception")
        assert [hdu.name for hdu in hdus] == ["PRIMARY", "SCI", "ERR", "DQ", "CON"]
        for result, unit in zip(SCIENCE, ["Jy/beam", "mJy/beam", None]):
            hdu = hdus[result.name]
            np.testing.assert_array_equal(hdu.data, result.values)
            assert hdu.data.dtype.name == result.values.dtype.name
            assert (hdu.header.get("BUNIT"), hdu.header["OBSERVER"], hdu.header["CRVAL1"]) == (unit, "O'Neil", 83)
        end = hdus["DQ"].fileinfo()["hdrLoc"]
    assert nddata.CCDData.read("out.fits", hdu="SCI").unit == "Jy/beam"
    assert json.loads(Fits().read_provenance(StoredFile.at("out.fits"))) == PROVENANCE
    os.truncate("out.fits", end)
    with pytest.raises(ValueError, match="2 of 4 extensions"):
        Fits().check_whole(StoredFile.at("out.fits"))


def test_extensions_may_lie_on_different_grids():
    fits = pytest.importorskip("astropy.io.fits")
    export(cube(), "out.fits", SCIENCE[0], binned(VOLUME, (6, 1, 1), name="mom0"))
    assert [fits.getval("out.fits", "CDELT3", name) for name in ("SCI", "MOM0")] == [1e6, 6e6]


@pytest.mark.parametrize(("path", "keys"), [("out.nc", {}), ("out.zarr", {"format": "xarray"})])
def test_results_are_variables_with_their_own_dtypes_and_attributes(path, keys):
    xarray = pytest.importorskip("xarray")
    attributes = {
        "comment": TEXT,
        "sci": {"long_name": None, "ancillary_variables": "err dq"},
        "err": {"units": "cm"},
        "dq": {"flag_masks": [1, 2], "flag_meanings": "land ice"},
    }
    with xarray.open_dataset(export(ocean(), path, *SCIENCE, attributes=attributes, **keys)) as found:
        for result in SCIENCE:
            np.testing.assert_array_equal(found[result.name].values, result.values, strict=True)
            assert found[result.name].dims == ("time", "lat", "lon")
        expected = {"units": "m", "cell_methods": "area: mean", "ancillary_variables": "err dq", "comment": TEXT}
        assert found.sci.attrs == expected
        assert found.err.attrs == {"units": "cm", "comment": TEXT}
        assert list(found.dq.flag_masks) == [1, 2]


@pytest.mark.parametrize(
    ("make", "path", "results", "message"),
    [
        (ocean, "out.nc", [SCIENCE[0], binned(VOLUME, (6, 1, 1), name="mean")], "an output of its own"),
        (ocean, "out.nc", [Result(VOLUME, name="lat")], "name of an axis or a coordinate"),
        (cube, "out.fits", [Result(VOLUME, name="a"), Result(VOLUME, name="A")], 'two extensions would be named "A"'),
    ],
)
def test_results_that_one_file_cannot_hold_are_refused(make, path, results, message):
    with pytest.raises(JobError, match=message):
        arrange(make(), path, *results)


def test_results_are_bands_with_their_own_units():
    rasterio = pytest.importorskip("rasterio")
    attributes = {"units": "m", "note": TEXT, "small": {"units": "cm", "scale": 2}}
    with rasterio.open(export(raster(), "out.tif", CHANNELS, attributes=attributes)) as file:
        np.testing.assert_array_equal(file.read(4), -VOLUME[1])
        assert [name.split()[-1] for name in file.descriptions] == ["large", "small"] * 6
        assert file.units == ("m", "cm") * 6
        assert (file.tags()["note"], file.tags(4)["scale"]) == (TEXT, "2")


def test_results_are_channels_of_an_ome_zarr_image():
    attributes = {"note": TEXT, "small": {"units": "cm"}}
    group = zarr.open_group(export(stack(), "out.zarr", CHANNELS, attributes=attributes), mode="r")
    np.testing.assert_array_equal(group["0"][...], CHANNELS.values)
    assert [channel["label"] for channel in group.attrs["omero"]["channels"]] == ["large", "small"]
    assert {name: group.attrs[name] for name in attributes} == attributes


def test_an_ome_tiff_has_the_attributes_as_an_annotation():
    tifffile = pytest.importorskip("tifffile")
    attributes = {"Description": TEXT, "Value": [1, 2], "small": {"units": "cm"}}
    with tifffile.TiffFile(export(stack(), "out.ome.tif", CHANNELS, attributes=attributes)) as file:
        root = ElementTree.fromstring(file.ome_metadata)
    pairs = {pair.get("K"): pair.text for pair in root.iterfind(".//{*}M")}
    assert json.loads(pairs.pop("haloconv")) == PROVENANCE
    assert pairs == {"Description": TEXT, "Value": "[1, 2]", "small.units": "cm"}
    assert [channel.get("Name") for channel in root.iterfind(".//{*}Channel")] == ["large", "small"]


@pytest.mark.parametrize(("units", "vunit"), [("photons/s", "photons/s"), ("µ\nslices=2", None)])
def test_an_imagej_tiff_has_the_attributes_in_its_info(units, vunit):
    tifffile = pytest.importorskip("tifffile")
    with tifffile.TiffFile(export(stack(), "out.tif", CHANNELS, attributes={"note": TEXT, "units": units})) as file:
        notes = file.imagej_metadata
    info = dict(line.split(" = ", 1) for line in notes["Info"].splitlines())
    assert json.loads(info["note"]) == TEXT
    assert (notes.get("vunit"), notes["slices"], notes["Labels"][:2]) == (vunit, 6, ["large", "small"])


def test_an_mrc_file_has_the_attributes_as_labels():
    mrcfile = pytest.importorskip("mrcfile")
    with mrcfile.open(export(density(), "out.mrc", Result(VOLUME), attributes={"units": "e/A^3"})) as file:
        assert "units = e/A^3" in file.get_labels()


def test_text_in_a_fits_header_stays_text():
    fits = pytest.importorskip("astropy.io.fits")
    plain = "END / it's = 1 " * 9 + "."
    attributes = {"long_name": plain, "note": TEXT, "a.b": 1 / 3, "ok": True, "bmaj": None, "pair": "a: 1"}
    attributes["history"] = "haloconv|{"
    header = fits.getheader(export(cube(), "out.fits", Result(VOLUME), attributes=attributes))
    assert (header["LONG_NAME"], header["OK"], "BMAJ" in header) == (plain, True, False)
    assert header["NOTE"].encode().decode("unicode_escape") == TEXT
    assert b"PAIR    = 'a: 1" in Path("out.fits").read_bytes()
    assert header["A.B"] == pytest.approx(1 / 3)
    assert json.loads(Fits().read_provenance(StoredFile.at("out.fits"))) == PROVENANCE


def test_units_also_replace_those_of_a_header_that_zarr_keeps():
    attributes = zarr.open_array(export(cube(), "out.zarr", Result(VOLUME), attributes={"units": "K"})).attrs
    assert (attributes["units"], attributes["fits_header"]["BUNIT"]) == ("K", "K")


@pytest.mark.parametrize(
    ("make", "path", "attributes", "message"),
    [
        (stack, "out.zarr", {"scale_factor": 2}, "says how the output is stored"),
        (stack, "out.zarr", {"a=b": 2}, "not a name that every format can hold"),
        (stack, "out.zarr", {"note": "a\0"}, "control character"),
        (stack, "out.zarr", {"units": 1}, "units are text"),
        (stack, "out.zarr", {"lage": {"units": "m"}}, '"lage" is not a result of this output. Use one of large'),
        (stack, "out.zarr", {"multiscales": 1}, "OME-Zarr keeps the name"),
        (ocean, "out.nc", {"CLASS": "a"}, "netCDF keeps the name"),
        (cube, "out.fits", {"naxis1": 1}, "FITS keeps the name"),
        (cube, "out.fits", {"a" * 80: 1}, "a FITS card can't hold"),
        (raster, "out.tif", {"small": {"ns": 1}}, "GeoTIFF keeps the name"),
        (density, "out.mrc", {"note": "a" * 80}, "MRC holds up to 8 attributes"),
    ],
)
def test_an_attribute_that_would_spoil_the_output_is_refused(make, path, attributes, message):
    with pytest.raises(JobError, match=f"^output.attributes: .*{message}"):
        arrange(make(), path, CHANNELS, attributes=attributes)
