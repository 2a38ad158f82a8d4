"""Choosing the cache folder."""

import sys
from pathlib import Path

import pytest

from embedgpu.system.caches import cache_folder, is_writable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems have other usual folders")


@pytest.fixture
def chosen_with(folder, monkeypatch):
    """The cache folder of a process with these variables. A folder under `file` cannot be made, even by root."""
    Path("file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    for name in ("HOME", "XDG_CACHE_HOME", "EMBEDGPU_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)

    def choose(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(folder / value))
        return cache_folder.__wrapped__().relative_to(folder)

    return choose


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "home/.cache/embedgpu"),
        ({"XDG_CACHE_HOME": "xdg"}, "xdg/embedgpu"),
        ({"XDG_CACHE_HOME": "xdg", "EMBEDGPU_CACHE_DIR": "own"}, "own"),
        ({"EMBEDGPU_CACHE_DIR": "file/own"}, "home/.cache/embedgpu"),
    ],
)
def test_the_variable_comes_before_the_usual_folder(chosen_with, variables, expected):
    assert chosen_with(HOME="home", **variables) == Path(expected)


@pytest.mark.parametrize("variables", [{"HOME": "file/home"}, {}], ids=["unwritable", "none"])
def test_without_a_usable_home_the_cache_is_temporary_and_private(chosen_with, variables, monkeypatch, caplog):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # As in a container that is run with any user's number.
    chosen = chosen_with(**variables)
    assert chosen.name.startswith("embedgpu-") and is_writable(chosen) and chosen.stat().st_mode & 0o077 == 0
    assert "set EMBEDGPU_CACHE_DIR" in caplog.text
