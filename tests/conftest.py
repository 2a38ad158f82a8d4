import functools
import io
import logging
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import topic_lines
from hypothesis import HealthCheck, settings

import embedgpu
from embedgpu.backends.choice import open_backend
from embedgpu.cli.main import main
from embedgpu.prediction.warm_up import ask_made_up_models

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="run the GPU's kernels on an emulator, which needs g++")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with Ctrl-C ignored.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # For the workers, which use every core already.
    if config.getoption("--emulate"):
        emulator = str(Path(__file__).parent / "emulator")
        sys.path.insert(0, emulator)
        os.environ.update(PYTHONPATH=emulator, EMBEDGPU_REQUIRE_GPU="1")


@functools.cache
def gpu_problem():
    try:
        open_backend("gpu", 1)
    except embedgpu.DeviceError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_problem():
        if os.environ.get("EMBEDGPU_REQUIRE_GPU"):
            pytest.fail(gpu_problem())
        pytest.skip("no usable GPU")


def pytest_report_header():
    return f"GPU: {gpu_problem() or 'usable'}"


@pytest.fixture(scope="session", autouse=True)
def warm_start():
    """With an empty cache, the first small queries would take plain steps, here and in a test's subprocesses."""
    ask_made_up_models()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def backend(device):
    return open_backend(device, 2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Every test works in an empty folder, and leaves the log as it found it."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    logging.getLogger("embedgpu").handlers.clear()
    for name in ("embedgpu", "embedgpu.timing"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def topics(folder):
    """train.txt and test.txt, whose labels follow from their words."""
    (folder / "train.txt").write_text(topic_lines(600, seed=0))
    (folder / "test.txt").write_text(topic_lines(100, seed=1))


class Result(NamedTuple):
    code: int
    out: bytes
    err: str


@pytest.fixture
def cli(capfdbinary, monkeypatch):
    """Run a command in this process. Its exit code must be `expect`."""

    def run(*words, stdin=b"", expect=0):
        words = words[0].split() if len(words) == 1 else words
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        capfdbinary.readouterr()
        code = main([str(word) for word in words])
        out, err = capfdbinary.readouterr()
        assert code == expect, err.decode(errors="replace")
        return Result(code, out, err.decode(errors="replace"))

    return run
