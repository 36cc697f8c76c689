"""Options and fixtures shared by the Python tests."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import toy_model
from bounds import WIDE_CPU
from oracle_cache import Oracle
from oracle_models import MODELS
from serving import Server

ROOT = Path(__file__).resolve().parents[2]


def pytest_addoption(parser):
    parser.addoption("--build-dir", default=ROOT / "build", help="the folder that holds the built programs")
    parser.addoption("--data-dir", help="a folder of public configs, chat templates and request traces")
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="for the tests marked `device`")
    parser.addoption(
        "--exhaustive", action="store_true", help="every model in every layout, and 1,000 mixes of options"
    )


def pytest_configure(config):
    """`import latens` takes the sources in python/, and the build's library."""
    os.environ["LATENS_LIBRARY"] = str(
        Path(config.getoption("--build-dir")).resolve() / "public/liblatens.so"
    )


def pytest_runtest_teardown():
    """The recurrent references leave gigabytes of free gaps in the heap."""
    ctypes.CDLL(None).malloc_trim(0)


def pytest_generate_tests(metafunc):
    if "fast_backend" in metafunc.fixturenames:
        on_gpu = metafunc.config.getoption("--device") == "cuda"
        metafunc.parametrize("fast_backend", ["cuda", "hopper"] if on_gpu else ["cpu"], indirect=True)


@pytest.fixture(scope="session")
def has_hopper(device):
    if device != "cuda" or os.environ.get("LATENS_PORTABLE_CUDA") == "1":
        return False
    import torch

    return torch.cuda.get_device_capability() == (9, 0)


@pytest.fixture
def fast_backend(request, has_hopper):
    if request.param == "hopper" and not has_hopper:
        pytest.skip("needs sm_90")
    return request.param


@pytest.fixture(scope="session")
def build_dir(request):
    return Path(request.config.getoption("--build-dir")).resolve()


@pytest.fixture(scope="session")
def data_dir(request):
    folder = request.config.getoption("--data-dir")
    if not folder:
        pytest.skip("needs --data-dir")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def toy_checkpoint(tmp_path_factory):
    return toy_model.write_checkpoint(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def serve_toy(build_dir, toy_checkpoint):
    """Makes a Server of the toy model, with further flags."""
    return lambda *flags, **more: Server(build_dir, toy_checkpoint, *toy_model.FLAGS, *flags, **more)


@pytest.fixture(scope="session")
def device(request, build_dir, toy_checkpoint):
    name = request.config.getoption("--device")
    command = [build_dir / "latens", "plan", toy_checkpoint, "--device", name]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode and name == "cuda":
        pytest.skip(result.stderr.strip())
    return name


@pytest.fixture(scope="session")
def oracle(build_dir):
    return Oracle(os.environ.get("LATENS_TEST_CACHE", build_dir / "oracle"))


@pytest.fixture(scope="session")
def serve(build_dir, device):
    """Makes a Server in float32 whose unused memory holds NaN. Later flags override these."""
    flags = ["--device", device, "--dtype", "float32", "--poison-memory", "--threads", 2]
    flags += ["--kv-cache-memory-bytes", 128 << 20, "--max-model-len", 2048, "--max-num-batched-tokens", 1024]

    def start(model, *more, **options):
        own = MODELS.get(Path(model).name, {}).get("flags", ())
        options["env"] = WIDE_CPU | (options.get("env") or {})
        return Server(build_dir, model, *flags, *own, *more, **options)

    return start
