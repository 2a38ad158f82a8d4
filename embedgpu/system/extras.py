"""Importing a library that only some users install."""

import importlib
from typing import Any

from embedgpu.errors import SettingsError


def imported(module: str, user: str, *, extra: str) -> Any:
    """`user` is what needs it, as the subject of a sentence."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SettingsError(f"{user} needs {module}: install embedgpu with the extra `{extra}`.") from error
