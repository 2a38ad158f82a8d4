"""Parsing flags as StarSpace spells them, and describing them."""

import logging
import re
import textwrap
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from embedgpu.cli.commands import COMMANDS, Command
from embedgpu.config.fasttext import SWITCHES, QuantizeOptions, command_specs, refuse_misplaced
from embedgpu.config.settings import GROUPS, SPECS, only_settings
from embedgpu.config.specs import EXPECTED_KIND, OnLoad, Spec, show, specs_of, suggestion
from embedgpu.errors import SettingsError

Own = TypeVar("Own")
log = logging.getLogger("embedgpu")
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_INTEGER = re.compile(r"[+-]?[0-9]+")
HELP_FLAGS = ("-h", "-help", "--h", "--help")
_HELP_WIDTH, _HELP_INDENT = 110, 24


class UsageError(SettingsError):
    """The command line has the wrong form. The command's usage is printed with it."""


class HelpWanted(Exception):
    pass


@dataclass(frozen=True)
class Arguments(Generic[Own]):
    positional: list[str]
    given: dict[str, Any]  # The settings that were named.
    own: Own  # The command's own flags.
    warnings: list[str]  # For the command to give, once its log is set up.
    own_given: dict[str, Any]  # Those of its own flags that were named.
    further: tuple["Arguments[Own]", ...] = ()  # For each further model: its own flags, and those of the whole job.

    @property
    def settings(self) -> dict[str, Any]:
        return only_settings(self.given)

    @property
    def values(self) -> dict[str, Any]:
        """Those of the settings and the command's own flags that are neither empty nor zero."""
        return {name: value for name, value in (self.given | vars(self.own)).items() if value}

    def give_warnings(self) -> None:
        for warning in self.warnings:
            log.warning(warning)


def parse_value(spec: Spec, text: str) -> Any:
    if spec.kind in ("text", "path"):
        return spec.check(text)
    word = text.strip().lower()
    if spec.kind == "boolean" and word in _BOOLEANS:
        return _BOOLEANS[word]
    if spec.kind == "number" and _NUMBER.fullmatch(word):
        return spec.check(float(word))
    if spec.kind == "integer" and _NUMBER.fullmatch(word) and float(word).is_integer():
        return spec.check(int(word) if word.isdigit() else int(float(word)))
    raise spec.refusal(text, EXPECTED_KIND[spec.kind])


def _leading_number(spec: Spec, text: str) -> str:
    """fastText reads as much of a value as makes a number. A value that is one as it stands, such as 1e3, stays."""
    number = _NUMBER.match(text.strip())
    if spec.kind not in ("integer", "number") or not number:
        return text
    if spec.kind == "integer" and not (number[0] == text.strip() and float(text).is_integer()):
        number = _INTEGER.match(text.strip())
    elif "0x" in text.lower():  # It reads a fraction in hexadecimal too, which is refused here.
        return text
    return number[0] if number else text


def _unexpected(word: str) -> UsageError:
    return UsageError(f"Unexpected argument {word!r}. Flags start with a dash, and each takes one value.")


def parse(words: Sequence[str], command: Command = COMMANDS["train"]) -> Arguments[Any]:
    """Every flag but fastText's `SWITCHES` takes one value, and the last repeat wins."""
    by_flag = {spec.flag: spec for spec in (*command.specs.values(), *specs_of(command.own).values())}
    positional, pairs = _split(words, by_flag, command)
    shared: dict[str, str] = {}
    by_model: list[dict[str, str]] = [{}]
    for flag, text in pairs:
        if flag == "model" and command.of_each_model:
            by_model.append({flag: text})
        elif by_flag[flag].name in command.of_each_model:
            by_model[-1][flag] = text
        else:
            shared[flag] = text
    first, *further = (_arguments(positional, shared | texts, by_flag, command) for texts in by_model)
    return replace(first, further=tuple(further))


def _arguments(
    positional: list[str], texts: Mapping[str, str], by_flag: Mapping[str, Spec], command: Command
) -> Arguments[Any]:
    own_flags = {spec.flag for spec in specs_of(command.own).values()}
    given: dict[str, Any] = {}
    own: dict[str, Any] = {}
    warnings = []
    for flag, text in texts.items():
        used = _leading_number(by_flag[flag], text) if command.objective else text
        if used.strip() != text.strip():
            warnings.append(f"-{flag} {text} is read as {used}, as fastText reads it")
        (own if flag in own_flags else given)[by_flag[flag].name] = parse_value(by_flag[flag], used)
    for name, word in zip(command.by_position, positional, strict=False):
        if name in given:
            raise _unexpected(word)
        given[name] = parse_value(command.specs[name], word)
    return Arguments(positional, given, command.own(**own), warnings, own)


def _split(
    words: Sequence[str], by_flag: Mapping[str, Spec], command: Command
) -> tuple[list[str], list[tuple[str, str]]]:
    """The positional arguments, and each flag with the text of its value."""
    positional: list[str] = []
    pairs, remaining = [], iter(words)
    for word in remaining:
        if word in HELP_FLAGS:
            raise HelpWanted
        if not re.match(r"--?[^-0-9]", word):
            if len(positional) + 1 >= command.positional.stop:
                raise _unexpected(word)
            positional.append(word)
            continue
        flag = word.removeprefix("-").removeprefix("-")
        if flag not in by_flag:
            name, equals, value = flag.partition("=")
            refuse_misplaced(name)
            if equals and name in by_flag:
                raise UsageError(f"Unknown argument: {word}. Write -{name} {value}, with a space.")
            raise UsageError(f"Unknown argument: {word}.{suggestion(name, by_flag, '-')}")
        text = "1" if flag in SWITCHES else next(remaining, None)
        takes_anything = command.objective and flag == "label"
        if text is None or (text.startswith("-") and text.lstrip("-") in by_flag and not takes_anything):
            example = ", such as 1" if by_flag[flag].kind == "boolean" else ""
            raise UsageError(f"{word} needs a value{example}.")
        pairs.append((flag, text))
    if len(positional) < command.positional.start:
        raise UsageError("An argument is missing.")
    return positional, pairs


def require(arguments: Arguments[Any], command: Command) -> None:
    specs = command.specs | specs_of(command.own)
    present = {specs[name].flag for name in arguments.values}
    if missing := [f"-{flag}" for flag in command.required if flag not in present]:
        raise UsageError(f"{' and '.join(missing)} must be given.")


def warn_of_unused(
    given: Mapping[str, Any], used: Container[str], command: str, specs: Mapping[str, Spec] = SPECS
) -> None:
    """Scripts pass every flag to every command, so defaults pass without a word."""
    changed = [specs[name] for name, value in given.items() if value != specs[name].default]
    if unused := [f"-{spec.flag}" for spec in changed if spec.name not in used]:
        log.warning(f"{command} does not use {', '.join(unused)}")


def parse_count(name: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise UsageError(f"{name} must be a whole number, 0 or more, not {text!r}.")
    return int(text)


def describe(spec: Spec) -> str:
    choices = f" ({spec.constraint.text})" if spec.constraint and spec.name in ("similarity", "loss", "device") else ""
    return spec.help + choices


def flag_help(specs: Iterable[Spec] = SPECS.values(), groups: Sequence[str] = GROUPS) -> str:
    lines = []
    for group in groups:
        lines.append(f"\n{group}:")
        for spec in specs:
            if spec.group == group:
                text = describe(spec)
                if show(spec.default) and not spec.help.endswith("]"):  # Else the help names the default itself.
                    text += f" [{show(spec.default)}]"
                lead = f"  -{spec.flag}".ljust(_HELP_INDENT)
                lines += textwrap.wrap(text, _HELP_WIDTH, initial_indent=lead, subsequent_indent=" " * _HELP_INDENT)
    return "\n".join(lines)


def flag_tables() -> str:
    """The tables of docs/flags.md. `python -m embedgpu.cli.flags` prints them."""
    lines = []
    for group in GROUPS:
        lines += [
            f"\n## {group}\n",
            "| Flag | Value | Default | With a loaded model | Meaning |",
            "|---|---|---|---|---|",
        ]
        for spec in SPECS.values():
            if spec.group == group:
                value = f"{spec.kind}, {spec.constraint.text}" if spec.constraint else spec.kind
                default = f"`{show(spec.default)}`" if show(spec.default) else ""
                kept = {OnLoad.FORGOTTEN: "", OnLoad.FIXED: "fixed"}.get(spec.on_load, "inherited")
                meaning = spec.help.replace("<", "&lt;")
                lines.append(f"| `-{spec.flag}` | {value.removeprefix('text, ')} | {default} | {kept} | {meaning} |")
    lines += [
        "\n## supervised, skipgram and cbow\n",
        "| Flag | `supervised` | `skipgram`, `cbow` | Meaning |",
        "|---|---|---|---|",
    ]
    for name, spec in command_specs("supervised").items():
        specs = spec, command_specs("skipgram").get(name)
        defaults = (
            "not taken" if not each else f"`{show(each.default)}`" if show(each.default) else "" for each in specs
        )
        lines.append(f"| `-{spec.flag}` | {' | '.join(defaults)} | {describe(spec).replace('<', '&lt;')} |")
    lines += ["\n## quantize\n", "| Flag | Default | Meaning |", "|---|---|---|"]
    for spec in specs_of(QuantizeOptions).values():
        default = f"`{show(spec.default)}`" if show(spec.default) else ""
        lines.append(f"| `-{spec.flag}` | {default} | {describe(spec)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(flag_tables(), end="")
