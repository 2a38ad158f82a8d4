"""How a setting is declared, and how a value is checked against its declaration."""

import difflib
import enum
import functools
import logging
import numbers
import os
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import field, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from embedgpu.errors import SettingsError

T = TypeVar("T")
log = logging.getLogger("embedgpu")
INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38


class OnLoad(enum.Enum):
    """What becomes of a setting when a saved model is used again."""

    FIXED = "the model's value holds"
    INHERITED = "the model's value is the default"
    TRAINED = "only training uses it, and the model's value is the default when that goes on"
    FORGOTTEN = "not stored"


class Constraint(NamedTuple):
    """What a value must be, beyond its type."""

    text: str
    accepts: Any


def between(low: float, high: float) -> Constraint:
    return Constraint(f"from {low} to {high}", lambda value: low <= value <= high)


def one_of(*choices: str) -> Constraint:
    return Constraint(" or ".join(choice or "empty" for choice in choices), choices.__contains__)


POSITIVE = Constraint("above 0", lambda value: value > 0)
NOT_NEGATIVE = Constraint("0 or more", lambda value: value >= 0)
PROBABILITY = Constraint("at least 0 and below 1", lambda value: 0 <= value < 1)


class Idle(NamedTuple):
    """When a setting has no effect."""

    when: str  # Ends the sentence "-flag has no effect ...".
    holds: Callable[[Any], Any]  # Given all the settings.


def without(what: str, is_there: Callable[[Any], Any]) -> Idle:
    return Idle(f"without {what}", lambda settings: not is_there(settings))


def setting(
    default: T, flag: str, group: str, help_text: str, constraint: Constraint | None = None,
    on_load: OnLoad = OnLoad.FORGOTTEN, idle: Idle | None = None,
) -> T:  # fmt: skip
    """A field of a dataclass."""
    return field(default=default, metadata={"spec": (flag, group, help_text, constraint, on_load, idle)})


def like(spec: "Spec", **changes: Any) -> Any:
    """A field that is declared as another is, but for some of the fields of `Spec`."""
    return setting(*spec._replace(**changes)[1:])


class Spec(NamedTuple):
    """One setting's declaration."""

    name: str
    default: Any
    flag: str
    group: str
    help: str
    constraint: Constraint | None
    on_load: OnLoad
    idle: Idle | None

    @property
    def is_kept(self) -> bool:
        """Whether a loaded model's value counts for more than further training."""
        return self.on_load in (OnLoad.FIXED, OnLoad.INHERITED)

    def is_idle(self, settings: Any) -> bool:
        return bool(self.idle and self.idle.holds(settings))

    def accepts(self, value: Any) -> bool:
        return not self.constraint or bool(self.constraint.accepts(value))

    @property
    def kind(self) -> str:
        return {bool: "boolean", int: "integer", float: "number", str: "text"}.get(type(self.default), "path")

    def check(self, value: Any) -> Any:
        """Return the value as its declared type, or refuse it."""
        converted = self._convert(value)
        if self.constraint and not self.accepts(converted):
            raise self.refusal(value, self.constraint.text)
        if self.kind == "integer" and self.name != "seed" and converted > INT32_MAX:
            raise self.refusal(value, f"at most {INT32_MAX}")
        return os.fsdecode(os.fsencode(converted)[:1]) if self.name == "weight_sep" else converted

    def refusal(self, value: Any, expected: str) -> SettingsError:
        return SettingsError(f"-{self.flag} must be {expected}, not {value!r}")

    def _convert(self, value: Any) -> Any:
        match self.kind:
            case "boolean" if not isinstance(value, str) and value in (False, True):
                return bool(value)
            case "integer" if isinstance(value, numbers.Integral) and not isinstance(value, bool):
                return int(value)
            case "number" if isinstance(value, numbers.Real) and (
                abs(cast(float, value)) <= FLOAT32_MAX or value == self.default
            ):
                return float(value)
            case "text" if isinstance(value, str):
                return value
            case "text" if self.name == "tokenizer" and isinstance(value, os.PathLike):
                return os.fspath(Path(value).absolute())  # So that it cannot be taken for a kind's name.
            case "path" if value is None or isinstance(value, str | os.PathLike):
                return (os.fspath(value) or None) if value else None
        raise self.refusal(value, EXPECTED_KIND[self.kind])


EXPECTED_KIND = {
    "boolean": "true or false (1 or 0)",
    "integer": "a whole number",
    "number": "a finite number",
    "text": "text",
    "path": "a path",
}


def specs_of(declaration: Any) -> dict[str, Spec]:
    """The settings among the fields of a dataclass."""
    return _specs_of(declaration)


@functools.cache
def _specs_of(declaration: Any) -> dict[str, Spec]:
    return {
        each.name: Spec(each.name, each.default, *each.metadata["spec"])
        for each in fields(declaration)
        if each.metadata
    }


def check_fields(instance: Any) -> None:
    """Give each setting of a frozen dataclass its declared type, or refuse it."""
    for name, spec in specs_of(type(instance)).items():
        object.__setattr__(instance, name, spec.check(getattr(instance, name)))


def warn_of_idle(instance: Any, inherited: Container[str] = ()) -> None:
    """Of each setting that the user changed from its default, and that the others make idle."""
    for name, spec in specs_of(type(instance)).items():
        if spec.idle and name not in inherited and getattr(instance, name) != spec.default and spec.is_idle(instance):
            log.warning(f"-{spec.flag} has no effect {spec.idle.when}")


def checked_count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingsError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that proposes the known name nearest to a mistyped one, or nothing."""

    def plain(text: str) -> str:
        return re.sub(r"[-_]", "", text).lower()

    by_plain_name = {plain(each): each for each in known}
    matches = difflib.get_close_matches(plain(name), by_plain_name, n=1)
    return f" Did you mean {prefix}{by_plain_name[matches[0]]}?" if matches else ""


def show(value: Any) -> str:
    """A value as StarSpace prints it."""
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)
