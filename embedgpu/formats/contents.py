"""What the model formats have in common."""

import base64
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.settings import Settings, declaration_of, make_settings
from embedgpu.config.specs import OnLoad, specs_of
from embedgpu.core.calibration import Calibration
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.history import Epoch
from embedgpu.core.symbols import Strings
from embedgpu.core.tables import Tables
from embedgpu.errors import EmbedGPUError, SettingsError

# It rises with anything that an earlier reader cannot use, such as a new setting or a new value of one.
FORMAT_VERSION = 2
_KEYS = {"version", "settings", "spelling", "history", "calibration", "alphabet", "checksum"}
_CALIBRATION_ARRAYS = "factors", "priors", "offsets"
_MOST_EPOCHS = 10_000
_SPELLING = ("empty_tokens", "carriage_returns", "literal", "integer_labels")
_CR = ord("\r")


class Damaged(Exception):
    """What is wrong with a file. The loader adds the file's name."""


@contextlib.contextmanager
def as_damage(problem: str = "its header is damaged") -> Iterator[None]:
    """For a block that uses a file's values, whose types and sizes may be anything."""
    try:
        yield
    except EmbedGPUError:  # Such as a missing library. Some of these are ValueErrors too.
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise Damaged(problem) from error


@contextlib.contextmanager
def refused_as(kind: type[EmbedGPUError], if_damaged: str, if_unreadable: str = "") -> Iterator[None]:
    """Turn a failure into one of our errors, whose message opens with these words. They may be the same for both."""
    try:
        yield
    except Damaged as error:
        raise kind(f"{if_damaged}: {error}.") from error
    except OSError as error:
        raise kind(f"{if_unreadable or if_damaged}: {error.strerror or error}.") from error


class Seal(NamedTuple):
    """The checksum that a file carries."""

    checksum: int
    matches: Callable[[int], bool]  # It reads the whole file, on so many threads.

    def verify(self, threads: int) -> None:
        if not self.matches(threads):
            raise Damaged("its checksums do not match, so it was damaged or changed after it was written")


class Contents(NamedTuple):
    """A file as read, before its settings meet the caller's."""

    stored: dict[str, Any]
    dictionary: Dictionary
    tables: Tables
    history: list[Epoch]
    seal: Seal | None = None  # It has not been verified yet.
    calibration: Calibration | None = None


def require_known_version(version: int, newest: int) -> None:
    if version > newest:
        raise Damaged(f"it has format version {version}, from a later embedgpu. Upgrade embedgpu to read it")


def _describe_calibration(calibration: Calibration) -> dict[str, Any]:
    """Its arrays are float32 in Base64, so its size does not depend on its values."""
    arrays = {name: getattr(calibration, name).astype("<f4") for name in _CALIBRATION_ARRAYS}
    encoded = {name: base64.b64encode(array.tobytes()).decode() for name, array in arrays.items()}
    return {"multilabel": calibration.is_multilabel} | encoded


def parse_calibration(text: str | bytes, dictionary: Dictionary) -> Calibration | None:
    """That in what `describe` gave, if there is one."""
    with as_damage("its calibration is damaged"):
        description = json.loads(text)
        if "calibration" not in description:
            return None
        stored = description["calibration"]
        if stored.keys() != {"multilabel", *_CALIBRATION_ARRAYS} or not isinstance(stored["multilabel"], bool):
            raise ValueError
        factors, priors, offsets = (
            np.frombuffer(base64.b64decode(stored[name], validate=True), "<f4") for name in _CALIBRATION_ARRAYS
        )
        calibration = Calibration(factors, priors, offsets, stored["multilabel"])
        if not calibration.is_valid_for(dictionary.label_count):
            raise ValueError
        return calibration


def describe(
    stored: dict[str, Any],
    dictionary: Dictionary,
    history: Sequence[Epoch] = (),
    calibration: Calibration | None = None,
) -> dict[str, Any]:
    """What embedgpu's own formats keep as JSON. A long history is thinned out evenly."""
    kept = history[:: -(len(history) // _MOST_EPOCHS + 1)][::-1]
    description = {
        "version": FORMAT_VERSION,
        "settings": stored,
        "spelling": {name: getattr(dictionary.spelling, name) for name in _SPELLING},
        "history": list(map(dataclasses.astuple, kept)),
    }
    if dictionary.spelling.alphabet is not None:  # As codes, since JSON would join two lone surrogates.
        description["alphabet"] = list(map(ord, dictionary.spelling.alphabet))
    if calibration:
        description["calibration"] = _describe_calibration(calibration)
    return description


def parse_description(text: str | bytes) -> tuple[dict[str, Any], Spelling, list[Epoch]]:
    """The settings, the spelling and the history in what `describe` gave."""
    with as_damage("its stored settings are cut short or damaged"):
        description = json.loads(text)
        require_known_version(description["version"], FORMAT_VERSION)
        if description.keys() - _KEYS:
            raise Damaged("its stored settings are damaged")
        stored = dict(description["settings"])
        if any(specs_of(declaration_of(stored))[name].on_load is OnLoad.FORGOTTEN for name in stored):
            raise Damaged("its stored settings are damaged")
        history = [
            Epoch(int(index), float(error), None if validation is None else float(validation))
            for index, error, validation in description["history"]
        ]
        spelling: dict[str, Any] = {name: bool(description["spelling"][name]) for name in _SPELLING}
        if "alphabet" in description:
            spelling["alphabet"] = "".join(map(chr, description["alphabet"]))
        return stored, Spelling(**spelling), history


def checked_settings(stored: dict[str, Any]) -> Settings:
    try:
        return make_settings(stored)
    except SettingsError as error:
        raise Damaged(f"its stored settings are damaged ({error})") from error


def starspace_spelling(symbols: Strings, empty_tokens: bool) -> Spelling:
    return Spelling(empty_tokens, carriage_returns=bool(symbols.end_with(_CR).any()))


def words_first(
    symbols: Strings, counts: np.ndarray, is_label: np.ndarray, storage: np.ndarray
) -> tuple[Strings, np.ndarray]:
    """Move labels after words, with their rows in `storage`: an edited file may have them anywhere."""
    if not (is_label[:-1] > is_label[1:]).any():
        return symbols, counts
    order = np.argsort(is_label, kind="stable")
    storage[:, : len(order)] = storage[:, order]
    return symbols.take(order), counts[order]
