"""Single files, and lists of outputs, in a bucket of a real S3 server on loopback."""

import io
import os
import subprocess
import sys
import uuid
from pathlib import Path

import mrcfile
import numpy as np
import pandas
import pytest
import rasterio
import tifffile
import xarray
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.stores.scratch import scratch_folder
from tests.helpers import interrupt, job, make_zarr
from tests.s3 import SECRET, error

s3fs = pytest.importorskip("s3fs")
pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.xdist_group("s3")]

MAP = {"spatial:dimensions": ["y", "x"], "spatial:transform": [10, 0, 5e5, 0, -10, 4e6], "proj:code": "EPSG:32633"}
READERS = {
    "a.ome.tif": tifffile.imread,
    "geo.tif": lambda path: rasterio.open(path).read(),
    "a.fits": fits.getdata,
    "a.mrc": mrcfile.read,
    "a.nc": lambda path: xarray.load_dataset(path)["same"].values,
}


class Bucket:
    """A new folder in the bucket, which jobs reach through a proxy."""

    def __init__(self, s3, proxy):
        self.fs = s3fs.S3FileSystem(**s3, use_listings_cache=False)
        self.folder = f"bucket/{uuid.uuid4().hex}"
        self.proxy = proxy

    def output(self, name, **keys):
        return {"path": f"s3://{self.folder}/{name}", "storage_options": self.proxy.options, **keys}

    def listed(self):
        return sorted(path.removeprefix(f"{self.folder}/") for path in self.fs.find(self.folder))

    def content(self, name):
        return self.fs.cat_file(f"{self.folder}/{name}")

    def zarr(self, name):
        return zarr.open_array(f"s3://{self.folder}/{name}", mode="r", storage_options=self.proxy.options)[...]

    def state(self, name):
        return hc.status(f"s3://{self.folder}/{name}", storage_options=self.proxy.options).to_dict()["state"]

    def uploads(self):
        prefix = self.folder.removeprefix("bucket/")
        return self.fs.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=prefix).get("Uploads", [])

    def deny(self, method, text):
        self.proxy.answer = lambda own, path, *_: own == method and text in path and error(403, "AccessDenied")


@pytest.fixture
def bucket(s3, quirky_s3, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", scratch := str(tmp_path_factory.mktemp("scratch")))
    monkeypatch.setattr("tempfile.tempdir", scratch)
    yield Bucket(s3, quirky_s3)
    assert not list(Path(scratch).glob("haloconv-scratch-*"))


@pytest.fixture
def volume(rng):
    make_zarr("in.zarr", x := rng.random((2, 300, 270), np.float32), dimension_names=list("zyx"))
    return x


def writing(output, expression="x"):
    return job([{"compute": expression}]) | {"output": output}


def test_every_format_goes_to_a_bucket(client, bucket, volume):
    zarr.open_array("in.zarr").attrs.put(MAP)
    steps = [{"compute": "x", "name": "same"}, {"peaks": {"above": 0.9999, "size": 1}}]
    images = [bucket.output(name, of="same") for name in READERS]
    images[0]["compressor"] = "gzip"
    description = job(steps) | {"output": [*images, bucket.output("a.csv"), bucket.output("a.parquet")]}
    hc.run(description, client)
    assert bucket.listed() == sorted([*READERS, "a.csv", "a.csv-metadata.json", "a.parquet"])
    for name, read in READERS.items():
        Path(name).write_bytes(content := bucket.content(name))
        assert SECRET.encode() not in content
        np.testing.assert_array_equal(read(name), volume)
    for name, read in (("a.csv", pandas.read_csv), ("a.parquet", pandas.read_parquet)):
        np.testing.assert_array_equal(read(io.BytesIO(bucket.content(name))).iloc[:, :3], np.argwhere(volume > 0.9999))
    assert hc.verify(description, samples=1).ok
    for name in (*READERS, "a.csv", "a.parquet"):
        bucket.fs.pipe_file(f"{bucket.folder}/{name}", bucket.content(name)[:-30])
        assert bucket.state(name) == "damaged", name


def test_a_file_appears_only_when_whole_and_no_upload_is_left_unfinished(client, bucket, rng, monkeypatch):
    monkeypatch.setattr("haloconv.stores.uploads.PART_BYTES", 5 << 20)
    make_zarr("in.zarr", volume := rng.random((1200, 1100), np.float32), compressors=None)
    tifffile.imwrite(old := io.BytesIO(), np.zeros((3, 3)))
    bucket.fs.pipe({f"{bucket.folder}/a.tif": old.getvalue(), f"{bucket.folder}/a.tif.ovr": b"stale"})
    with pytest.raises(hc.JobError, match=r"a\.tif exists already"):
        hc.run(writing(bucket.output("a.tif")), client)
    description = writing(bucket.output("a.tif", overwrite=True))
    bucket.deny("PUT", "partNumber=2")
    with pytest.raises(hc.RunError, match="Can't write to s3://bucket/") as failure:
        hc.run(description, client)
    assert SECRET not in str(failure.value)
    assert not bucket.uploads()
    # A run that is killed aborts nothing.
    monkeypatch.setattr("haloconv.stores.uploads.abort_noted", lambda _: None)
    with pytest.raises(hc.RunError):
        hc.run(description, client)
    assert len(bucket.uploads()) == 1
    assert bucket.content("a.tif") == old.getvalue()
    assert bucket.state("a.tif") == "unfinished"
    bucket.deny(None, "")
    assert hc.run(description, client).to_dict()["blocks_computed"] == 0
    assert (bucket.listed(), bucket.uploads(), bucket.state("a.tif")) == (["a.tif"], [], "finished")
    np.testing.assert_array_equal(tifffile.imread(io.BytesIO(bucket.content("a.tif"))), volume)
    assert hc.run(writing(bucket.output("a.tif")), client).state == "already finished"
    with pytest.raises(hc.JobError, match="finished output of another job"):
        hc.run(writing(bucket.output("a.tif"), "-x"), client)
    bucket.deny("GET", "/a.tif")
    with pytest.raises(hc.JobError, match="can't look at"):
        bucket.state("a.tif")


def test_a_copy_of_a_zarr_store_that_was_stopped_begins_again(client, bucket, volume):
    store = bucket.output("a.zarr", chunks=[2, 150, 270], overwrite=True)
    description = writing([{"path": "b.zarr"}, store, bucket.output("c.fits")])
    make_zarr(f"s3://{bucket.folder}/a.zarr", np.ones(3), storage_options=bucket.proxy.options)
    bucket.deny("PUT", "/a.zarr/c/0/1/")
    with pytest.raises(hc.RunError, match=r"Can't write to s3://bucket/\w+/a\.zarr:"):
        hc.run(description, client)
    assert "a.zarr/zarr.json" not in bucket.listed()
    assert bucket.state("a.zarr") == bucket.state("c.fits") == "unfinished"
    bucket.deny(None, "")
    assert hc.run(description, client).to_dict()["blocks_computed"] == 0
    assert bucket.listed() == ["a.zarr/c/0/0/0", "a.zarr/c/0/1/0", "a.zarr/zarr.json", "c.fits"]
    assert sorted(os.listdir()) == ["b.zarr", "in.zarr"]
    for found in (bucket.zarr("a.zarr"), zarr.open_array("b.zarr"), fits.getdata(io.BytesIO(bucket.content("c.fits")))):
        np.testing.assert_array_equal(found, volume)
    assert (
        hc.run(writing(bucket.output("a.zarr", chunks=[2, 150, 270])), client).to_dict()["state"] == "already finished"
    )


def test_a_file_for_each_name_goes_to_a_bucket(client, bucket, rng, monkeypatch):
    for name, frame in zip("ab", frames := rng.random((2, 5, 6), np.float32)):
        fits.writeto(f"{name}.fits", frame)
    description = writing(bucket.output("{name}/out.fits")) | {"input": "*.fits"}
    with monkeypatch.context() as full:
        full.setattr("haloconv.stores.folder.Folder.free_bytes", lambda _: 100)
        assert "Set TMPDIR" in hc.plan(description).warnings[-1]
    interrupt(client, description, 1)
    assert bucket.state("{name}/out.fits") == "unfinished"
    assert hc.run(description, client).to_dict()["blocks_computed"] == 1
    assert (bucket.listed(), bucket.state("{name}/out.fits")) == (["a/out.fits", "b/out.fits"], "finished")
    np.testing.assert_array_equal([fits.getdata(io.BytesIO(bucket.content(key))) for key in bucket.listed()], frames)
    with pytest.raises(hc.JobError, match="has no folder"):
        hc.plan(description | {"output": description["output"] | {"path": "s3://{name}/out.fits"}})


def test_only_the_scratch_folder_of_a_killed_process_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    path = Path(sys.modules[scratch_folder.__module__].__file__)
    killed = f"import os, runpy\nwith runpy.run_path('{path}')['scratch_folder'](): os.kill(os.getpid(), 9)"
    with scratch_folder() as live:
        subprocess.run([sys.executable, "-c", killed], check=False)
        assert len(list(tmp_path.glob("haloconv-scratch-*"))) == 2
        with scratch_folder() as new:
            assert sorted(map(str, tmp_path.glob("haloconv-scratch-*"))) == sorted([live, new])
