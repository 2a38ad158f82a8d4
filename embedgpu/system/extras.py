"""Importing a library that only some users install."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from embedgpu.errors import SettingsError


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@contextlib.contextmanager
def hidden(module: str) -> Iterator[None]:
    """Within the block, a library that uses this one if it is installed does not find it."""
    loaded = sys.modules.get(module)
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[module]
        if loaded:
            sys.modules[module] = loaded


def imported(module: str, user: str, *, extra: str) -> Any:
    """`user` is what needs it, as the subject of a sentence."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:  # It is there, and lacks something itself.
            raise
        raise SettingsError(f"{user} needs {module}: install embedgpu with the extra `{extra}`.") from error
