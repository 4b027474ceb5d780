"""A denied object is not an absent one, and no credentials show in messages or outputs."""

import errno
import functools
import http.server
import io
import os
import re
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts

import haloconv as hc
from haloconv.array_io.zarr.array import Chunks
from haloconv.array_io.zarr.nodes import read_node
from haloconv.base.urls import redacted, with_urls_redacted
from haloconv.gpu_io import extents
from haloconv.inspecting.verify import verify_job
from haloconv.stores.remote import Remote
from tests.helpers import IDENTITY, job, make_zarr, plan, read, run, snapshot

pytest.importorskip("aiohttp")
SIGNATURE = "?Credential=hunter2%2Fus-east-1&Signature=hunter2%2Bx%3D"


@pytest.fixture
def server(folder):
    """A web server on loopback that answers 403 for the paths in `denied`, and with `hides` for absent ones too."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            path, mark, query = self.path.partition("?")
            own.queries.add(mark + query)
            if path.startswith(own.denied) or (own.hides and not os.path.isfile(self.translate_path(path))):
                return self.send_error(403)
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if not span or not os.path.isfile(self.translate_path(path)):
                return super().send_head()
            whole, start = Path(self.translate_path(path)).read_bytes(), int(span[1])
            part = whole[start : int(span[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(whole)}")
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            return io.BytesIO(part)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as own:
        own.denied, own.hides, own.queries, own.url = (), False, set(), f"http://127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        own.shutdown()


def save_as(kind, values):
    """Store a volume at `in`, and return the path of one object that holds values."""
    if kind in ("zarr", "shards"):
        make_zarr("in", values, (4, 4, 4), shards=(4, 8, 8) if kind == "shards" else None)
        return "/in/c/0/0/0"
    spec = {"driver": "n5" if kind == "n5" else "neuroglancer_precomputed", "kvstore": Path("in").resolve().as_uri()}
    stored = values.T if kind == "n5" else values.T[..., None]
    if kind == "sharded precomputed":
        bits = {"preshift_bits": 0, "minishard_bits": 0, "shard_bits": 1}
        spec["scale_metadata"] = {"sharding": {"@type": "neuroglancer_uint64_sharded_v1", "hash": "identity", **bits}}
    layout = ts.ChunkLayout(read_chunk_shape=(4, 4, 4, 1)[: stored.ndim])
    ts.open(spec, create=True, dtype=values.dtype, shape=stored.shape, chunk_layout=layout).result()[...] = stored
    return "/in/" + min(name for name in snapshot("in") if "/" in name)


@pytest.mark.parametrize("kind", ["zarr", "shards", "n5", "precomputed", "sharded precomputed"])
def test_a_denied_chunk_is_an_error_in_every_format(client, server, rng, monkeypatch, kind):
    chunk = save_as(kind, x := rng.random((4, 8, 16), np.float32))
    description = job(IDENTITY, f"{server.url}/in")
    hc.run(description, client)
    np.testing.assert_array_equal(read("out.zarr"), x)
    server.denied = (chunk,)
    with pytest.raises(hc.HaloconvError, match="403"):
        verify_job(hc.Job.load(description), None)
    # The sample of a large input may miss the chunk, and then a worker is the first to ask for it.
    for array in (
        "zarr.array.ZarrArray",
        "files.chunk_files.ChunkFiles",
        "files.sharded_precomputed.ShardedPrecomputed",
    ):
        monkeypatch.setattr(f"haloconv.array_io.{array}.identity", lambda _: {})
    with pytest.raises(hc.HaloconvError, match="403"):
        run(client, IDENTITY, f"{server.url}/in", {"path": "second.zarr"})


@pytest.mark.parametrize("kind", ["zarr", "shards"])
def test_a_denied_chunk_is_an_error_on_its_way_to_the_gpu(server, rng, kind):
    server.denied = (save_as(kind, rng.random((4, 8, 16), np.float32)),)
    store = Remote(f"{server.url}/in", {}, "error")
    with ThreadPoolExecutor(1) as pool, pytest.raises(hc.HaloconvError, match="denied_chunks to absent"):
        extents.find(Chunks(read_node(store).array(store)), [(0, 0, 0)], pool)


@pytest.mark.parametrize("kind", ["zarr", "n5", "precomputed"])
def test_the_user_may_say_that_denied_means_absent(client, server, rng, kind):
    x = rng.random((4, 8, 16), np.float32)
    os.remove(save_as(kind, x)[1:])
    x[:, :4, :4] = 0
    server.hides = True
    with pytest.raises(hc.JobError, match="denied_chunks to absent"):
        plan(IDENTITY, f"{server.url}/in")
    run(client, IDENTITY, {"path": f"{server.url}/in", "denied_chunks": "absent"})
    np.testing.assert_array_equal(read("out.zarr"), x)
    # Once access has ended, the metadata is denied too.
    server.denied = ("/",)
    with pytest.raises(PermissionError):
        Remote(f"{server.url}/in", {}, "absent").read("c/0/0/0")


@pytest.mark.parametrize("kind", ["zarr", "n5", "precomputed"])
def test_a_volume_with_all_its_chunks_needs_no_key(server, rng, kind):
    save_as(kind, rng.random((4, 8, 16), np.float32))
    server.hides = True
    assert plan(IDENTITY, f"{server.url}/in")["action"] == "start"


def test_denied_attributes_are_not_taken_for_absent(server):
    make_zarr("in", np.ones((4, 4)), zarr_format=2, attributes={"scale_factor": 2})
    server.hides = True
    assert plan(IDENTITY, f"{server.url}/in")["action"] == "start"
    server.denied = ("/in/.zattrs",)
    with pytest.raises(hc.JobError, match=r"\.zattrs is denied"):
        plan(IDENTITY, f"{server.url}/in")


def test_googles_403_is_a_denial_and_is_not_tried_again(monkeypatch):
    tries = []

    class Forbidding:
        def cat_file(self, path, **_):
            tries.append(path)
            raise OSError(f"Forbidden: {path}\nThe caller has no storage.objects.get access.")

        def find(self, path, **_):
            raise OSError(f"Forbidden: {path}\nThe caller has no storage.objects.list access.")

    monkeypatch.setattr("haloconv.stores.remote.require", lambda *_: None)
    monkeypatch.setattr("fsspec.filesystem", lambda *_, **__: Forbidding())
    with pytest.raises(PermissionError) as caught:
        Remote("gs://bucket/in", {"token": "anon", "endpoint_url": "http://127.0.0.1:9"}).read("c/0")
    assert (caught.value.errno, tries) == (errno.EACCES, ["bucket/in/c/0"])


def test_a_signature_reaches_the_server_as_written_and_nothing_else(client, server, caplog):
    make_zarr("an input", np.ones((4, 4)))
    url = f"{server.url}/an input{SIGNATURE}"
    report = run(client, IDENTITY, url)
    assert server.queries == {SIGNATURE}
    server.denied = ("/",)
    with pytest.raises(hc.JobError, match="403") as caught:
        plan(IDENTITY, url)
    shown = [report, snapshot("out.zarr"), traceback.format_exception(caught.value), caplog.text]
    assert "hunter2" not in str(shown)


@pytest.mark.parametrize("side", ["source", "output"])
@pytest.mark.parametrize(
    "url",
    [
        "s3://hunter2:hunter2/hunter2@bucket/x.zarr",
        "s3://hunter2:hunter2@bucket/x.zarr",
        "http://hunter2:hunter2/hunter2@127.0.0.1:9/x.zarr",
        "http://hunter2:hunter2?hunter2@127.0.0.1:9/x.zarr",
        "simplecache::http://127.0.0.1:9/x.zarr?token=hunter2",
    ],
)
def test_credentials_that_cannot_be_used_are_refused_and_not_shown(folder, url, side):
    make_zarr("in.zarr", np.ones(4))
    with pytest.raises(hc.JobError, match="credentials|bucket or host") as caught:
        plan(IDENTITY, **{side: url if side == "source" else {"path": url}})
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("url", ["s3://bucket/a:b@c?d", "https://host:80/a@b", "s3://arn:aws:s3:r:1:accesspoint/a/b@c"])
def test_a_key_may_have_the_punctuation_of_credentials(url):
    assert redacted(url) == url


def test_every_url_in_a_message_is_redacted():
    message = "403, url='https://me:pw@host/a?sig=b/c', from s3://KEY:a/b@bucket/x"
    assert with_urls_redacted(message) == "403, url='https://host/a', from s3://bucket/x"
