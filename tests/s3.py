"""A real S3 server on loopback, and a proxy that gives it the quirks of other stores."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest

from tests.helpers import wait_for

SECRET = "not-a-real-secret"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


@contextlib.contextmanager
def seaweed(home):
    """Storage options for a SeaweedFS server with one bucket."""
    import s3fs

    identity = {
        "name": "test",
        "credentials": [{"accessKey": "dummy", "secretKey": SECRET}],
        "actions": ["Admin", "Read", "List", "Write"],
    }
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names))))
    usage = subprocess.run(["weed", "server", "-h"], capture_output=True, text=True).stderr
    optional = [
        "master.telemetry=false",
        "s3.port.iceberg=0",
        "s3.port.lance=0",
        "master.raftHashicorp=true",
        "volume.preStopSeconds=0",
    ]
    flags = [
        "ip=127.0.0.1",
        "ip.bind=127.0.0.1",
        "s3.ip.bind=127.0.0.1",
        f"dir={home}",
        "s3",
        f"s3.config={home}/s3.json",
        "volume.max=0",
        "master.volumeSizeLimitMB=64",
    ]
    flags += [
        *(f"{name}={port}" for name, port in ports.items()),
        *(flag for flag in optional if f"-{flag.partition('=')[0]}" in usage),
    ]
    found = {"key": "dummy", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}"}
    environment = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
    with (
        open(home / "log", "w") as log,
        subprocess.Popen(
            ["weed", "server", *(f"-{flag}" for flag in flags)], cwd=home, stdout=log, stderr=log, env=environment
        ) as server,
    ):
        try:

            def listening():
                assert server.poll() is None, (home / "log").read_text()
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

            wait_for(listening)
            s3fs.S3FileSystem(**found).mkdir("bucket")
            yield found
        finally:
            server.kill()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    with seaweed(tmp_path_factory.mktemp("seaweed")) as options:
        yield options


@pytest.fixture
def quirky_s3(s3):
    """`answer(method, path, headers, status)` may give a status and a body in place of the server's.

    It is asked before a request is passed on, with a status of None, and again afterwards.
    """
    proxy = SimpleNamespace(answer=lambda *_: None, requests=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        # Otherwise each answer waits 40 ms between its headers and its body.
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            proxy.requests.append((self.command, self.path, time.monotonic()))
            headers = {}
            if not (reply := proxy.answer(self.command, self.path, self.headers, None)):
                with contextlib.closing(
                    http.client.HTTPConnection(s3["endpoint_url"].removeprefix("http://"))
                ) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    response = server.getresponse()
                    content = response.read()
                if not (reply := proxy.answer(self.command, self.path, self.headers, response.status)):
                    reply, headers = (response.status, content), dict(response.getheaders())
            self.send_response_only(reply[0])
            headers.pop("Transfer-Encoding", None)
            for name, value in {"Content-Length": len(reply[1]), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(reply[1])

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        proxy.options = {**s3, "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        yield proxy
        server.shutdown()


def error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
