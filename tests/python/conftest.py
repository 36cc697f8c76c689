"""Options and fixtures shared by the Python tests."""

from pathlib import Path

import pytest
import toy_model
from serving import Server

ROOT = Path(__file__).resolve().parents[2]


def pytest_addoption(parser):
    parser.addoption("--build-dir", default=ROOT / "build", help="the folder that holds the built programs")
    parser.addoption("--data-dir", help="a folder of public configs, chat templates and request traces")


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
