import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from haloconv_workers import runtimes

ROOT = Path(__file__).parent.parent
HAS_GPU = runtimes.visible_devices("auto")[0].kind == "cuda"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail at once if there is no GPU")
    parser.addoption("--emulate", action="store_true", help="also run the conformance suite on emulated CUDA (slow)")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("--require-gpu: no GPU is usable")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_generate_tests(metafunc):
    """`device` is each device, and `engine` each device and method as keyword arguments."""
    kinds = ["cpu", "cuda", *(["emulated"] if metafunc.config.getoption("--emulate") else [])]

    def case(value, kind, name):
        return pytest.param(value, id=name, marks=[pytest.mark.gpu] * (kind == "cuda"))

    if "engine" in metafunc.fixturenames:
        methods = ["auto", "direct", "separable", "patch_fft", "block_fft"]
        pairs = [(kind, method) for kind in kinds for method in methods if (kind, method) != ("cpu", "block_fft")]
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
def engine(request, monkeypatch):
    kind, method = request.param
    if kind == "emulated":
        runtime = request.getfixturevalue("emulator")(multiprocessors=2, bandwidth=50e9)
        for module in ("eager", "lazy"):
            monkeypatch.setattr(f"haloconv.arrays.{module}.get_runtime", lambda _: runtime)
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
