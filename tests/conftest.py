import functools
import http.server
import os
import resource
import shutil
import threading
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, settings

from haloconv_workers import runtimes

pytest_plugins = ["tests.s3"]

ROOT = Path(__file__).parent.parent
HAS_GPU = runtimes.visible_devices("auto")[0].kind == "cuda"

DUMMY_AWS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
os.environ.update(DUMMY_AWS)
"""Without keys, S3 clients would look for a cloud's metadata service."""
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
"""Before Python 3.11.12, Dask's profiler can hang a worker. See docs/clusters.md."""

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail at once if there is no GPU")
    parser.addoption("--no-pool", action="store_true", help="give each GPU array an allocation of its own")
    parser.addoption("--hosts", action="store_true", help="also start network namespaces and Slurm (needs root)")
    parser.addoption("--slow", action="store_true", help="also run the costly variants of some tests")
    parser.addoption("--emulate", action="store_true", help="also run the conformance suite on emulated CUDA (slow)")


def cap_memory():
    """A test that runs away then fails with MemoryError, and the machine survives. Child processes inherit the cap."""
    cap = max(psutil.virtual_memory().total // 3, 8 << 30)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or soft > cap:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def pytest_configure(config):
    cap_memory()
    if config.getoption("--no-pool"):
        import cupy

        cupy.cuda.set_allocator(None)
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("--require-gpu: no GPU is usable")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


def pytest_generate_tests(metafunc):
    """`device` is each device, and `engine` each device and method as keyword arguments."""
    kinds = ["cpu", "cuda", *(["emulated"] if metafunc.config.getoption("--emulate") else [])]

    def case(value, kind, name):
        return pytest.param(value, id=name, marks=[pytest.mark.gpu] * (kind == "cuda"))

    if "engine" in metafunc.fixturenames:
        methods = ["auto", "direct", "separable", "patch_fft", "block_fft"]
        pairs = [(kind, method) for kind in kinds for method in methods if (kind, method) != ("cpu", "block_fft")]
        pairs += [(kind, method) for kind in kinds[1:] for method in getattr(metafunc.module, "MORE_GPU_METHODS", ())]
        metafunc.parametrize("engine", [case(pair, pair[0], "-".join(pair)) for pair in pairs], indirect=True)
    elif "device" in metafunc.fixturenames:
        metafunc.parametrize("device", [case(kind, kind, kind) for kind in kinds[:2]])


@pytest.fixture
def emulator():
    if not shutil.which("g++"):
        pytest.skip("no g++")
    from tests.emulator import Emulator

    return Emulator


@pytest.fixture
def as_if_on_an_h100(monkeypatch):
    """For plans: a machine with that GPU, nvCOMP, 16 cores and 128 GiB."""
    from haloconv.cluster import resources
    from tests.emulator import H100

    monkeypatch.setattr(resources, "visible_devices", lambda _: (H100,))
    monkeypatch.setattr(resources, "machine_cores", lambda: 16)
    monkeypatch.setattr(resources, "machine_memory", lambda: 128 << 30)
    monkeypatch.setattr(resources.nvcomp, "missing", lambda: None)


@pytest.fixture
def engine(request, monkeypatch):
    kind, method = request.param
    if kind == "emulated":
        runtime = request.getfixturevalue("emulator")(multiprocessors=2, bandwidth=50e9)
        for module in ("eager", "lazy"):
            monkeypatch.setattr(f"haloconv.api.{module}.get_runtime", lambda _: runtime)
    return {"device": "cpu" if kind == "cpu" else "cuda", "method": method}


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.originalname.encode()))


@pytest.fixture
def data():
    """Files that other programs wrote. They are not part of the project."""
    folder = Path(os.environ.get("HALOCONV_TEST_DATA") or ROOT.parent / "shared/data")
    if not folder.is_dir():
        pytest.skip(f"no test data in {folder}")
    return folder


@pytest.fixture(scope="session")
def client():
    """Two real worker processes. They are not the current Client, so a job uses them only when given them."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "4GB", "silence_logs": 60}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster, set_as_default=False) as own,
    ):
        yield own


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def web(folder):
    """A web server for the test's folder, on loopback. It answers 503 as often as `failures` says for a path."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            path = self.path.partition("?")[0]
            server.requests.append(path)
            if server.requests.count(path) <= server.failures.get(path, 0):
                return self.send_error(503)
            return super().send_head()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.requests, server.failures, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
