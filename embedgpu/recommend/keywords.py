"""The keywords of a `Recommender`, by our names or by `implicit`'s."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from embedgpu.config.histories import OWN_SETTINGS, RECOMMENDER_SETTINGS, HistorySettings
from embedgpu.config.settings import SPECS, Settings, make_settings, only_settings
from embedgpu.config.specs import INT32_MAX, specs_of, suggestion, warn_of_idle
from embedgpu.errors import SettingsError
from embedgpu.system.threads import usable_threads

RUNNING = "device", "thread"
KEYWORDS = {*RECOMMENDER_SETTINGS, *OWN_SETTINGS}
_IMPLICIT_NAMES = {"factors": "dim", "iterations": "epoch", "learning_rate": "lr", "random_state": "seed"}
_IMPLICIT_NAMES |= {"use_gpu": "device", "num_threads": "thread"}


def _as_ours(name: str, value: Any) -> Any:
    """The value of our keyword for that of one of `implicit`'s."""
    if name == "use_gpu":
        return "gpu" if value else "cpu"
    if name == "num_threads":
        return value or os.cpu_count()
    if name == "random_state" and isinstance(value, np.random.RandomState):
        return value.randint(INT32_MAX)
    if name == "random_state" and isinstance(value, np.random.Generator):
        return value.integers(INT32_MAX)
    return value


def as_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for name, value in given.items():
        if value is None:
            continue
        ours = _IMPLICIT_NAMES.get(name, name)
        if ours not in KEYWORDS:
            advice = suggestion(name, {*KEYWORDS, *_IMPLICIT_NAMES})
            advice = advice or " Leave it out: the defaults follow from the data."
            raise SettingsError(f"A Recommender has no parameter {name!r}.{advice}")
        value = specs_of(HistorySettings)[ours].check(_as_ours(name, value))
        if keywords.setdefault(ours, value) != value:
            both = " and ".join(each for each in given if _IMPLICIT_NAMES.get(each, each) == ours)
            raise SettingsError(f"{both} are the same setting, and differ. Give one of them.")
    if keywords.get("loss") == "hinge" and keywords.pop("recency", 0):
        raise SettingsError("The hinge loss knows no order, so recency cannot go with it.")
    return keywords


def running(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that say where to compute. No file keeps them."""
    return {name: value for name, value in keywords.items() if name in RUNNING}


def threads_of(keywords: Mapping[str, Any]) -> int:
    return usable_threads(Settings(**running(keywords)).thread)


def stored(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in RUNNING}


def without_idle(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """It warns of those that it leaves out."""
    settings = make_settings({"loss": "softmax"} | only_settings(keywords))
    warn_of_idle(settings)
    return {name: value for name, value in keywords.items() if name not in SPECS or not SPECS[name].is_idle(settings)}
