"""Parsing flags as StarSpace spells them, and describing them."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from embedgpu.config.fasttext import command_specs, refuse_left_out
from embedgpu.config.settings import GROUPS, SPECS
from embedgpu.config.specs import EXPECTED_KIND, OnLoad, Spec, show, suggestion
from embedgpu.errors import SettingsError

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_INTEGER = re.compile(r"[+-]?[0-9]+")
HELP_FLAGS = ("-h", "-help", "--h", "--help")
_HELP_WIDTH, _HELP_INDENT = 110, 24


class UsageError(SettingsError):
    """The command line has the wrong form. The command's usage is printed with it."""


class HelpWanted(Exception):
    pass


class Arguments(NamedTuple):
    positional: list[str]
    given: dict[str, Any]  # By setting name.
    options: dict[str, str]  # A command's own flags, which are not settings.
    warnings: list[str]  # For the command to give, once its log is set up.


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
    if spec.kind not in ("integer", "number") or not (number := _NUMBER.match(text.strip())):
        return text
    if spec.kind == "integer" and not (number[0] == text.strip() and float(text).is_integer()):
        number = _INTEGER.match(text.strip())
    elif "0x" in text.lower():  # It reads a fraction in hexadecimal too, which is refused here.
        return text
    return number[0] if number else text


def parse(
    words: Sequence[str], positional: range = range(1), options: Sequence[str] = (), specs: Mapping[str, Spec] = SPECS
) -> Arguments:
    """Every flag but fastText's -saveOutput takes one value, and the last repeat wins."""
    arguments, remaining = Arguments([], {}, {}, []), iter(words)
    by_flag = {spec.flag: spec for spec in specs.values()}
    raw: dict[str, str] = {}
    as_fasttext = specs is not SPECS
    for word in remaining:
        if word in HELP_FLAGS:
            raise HelpWanted
        if not re.match(r"--?[^-0-9]", word):
            if len(arguments.positional) + 1 >= positional.stop:
                raise UsageError(f"Unexpected argument {word!r}. Flags start with a dash, and each takes one value.")
            arguments.positional.append(word)
            continue
        flag = word.removeprefix("-").removeprefix("-")
        if flag not in by_flag and flag not in options:
            name, equals, value = flag.partition("=")
            refuse_left_out(name)
            if equals and (name in by_flag or name in options):
                raise UsageError(f"Unknown argument: {word}. Write -{name} {value}, with a space.")
            raise UsageError(f"Unknown argument: {word}.{suggestion(name, [*by_flag, *options], '-')}")
        text = "1" if flag == "saveOutput" else next(remaining, None)
        takes_anything = as_fasttext and flag == "label"
        if text is None or (text.startswith("-") and text.lstrip("-") in by_flag and not takes_anything):
            example = ", such as 1" if flag in by_flag and by_flag[flag].kind == "boolean" else ""
            raise UsageError(f"{word} needs a value{example}.")
        (arguments.options if flag in options else raw)[flag] = text
    if len(arguments.positional) < positional.start:
        raise UsageError("An argument is missing.")
    for flag, text in raw.items():
        used = _leading_number(by_flag[flag], text) if as_fasttext else text
        if used.strip() != text.strip():
            arguments.warnings.append(f"-{flag} {text} is read as {used}, as fastText reads it")
        arguments.given[by_flag[flag].name] = parse_value(by_flag[flag], used)
    return arguments


def require(arguments: Arguments, flags: Sequence[str], specs: Mapping[str, Spec]) -> None:
    values = {specs[name].flag: value for name, value in arguments.given.items()} | arguments.options
    if missing := [f"-{flag}" for flag in flags if not values.get(flag)]:
        raise UsageError(f"{' and '.join(missing)} must be given.")


def parse_choice(arguments: Arguments, flag: str, choices: Sequence[str], default: str) -> str:
    if (choice := arguments.options.get(flag, default)) not in choices:
        raise UsageError(f"-{flag} must be {' or '.join(choices)}, not {choice!r}.")
    return choice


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
                text = describe(spec) + (f" [{show(spec.default)}]" if show(spec.default) else "")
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
                kept = spec.on_load.name.lower() if spec.on_load in (OnLoad.FIXED, OnLoad.INHERITED) else ""
                meaning = spec.help.replace("<", "&lt;")
                lines.append(f"| `-{spec.flag}` | {value.removeprefix('text, ')} | {default} | {kept} | {meaning} |")
    lines += [
        "\n## supervised, skipgram and cbow\n",
        "| Flag | `supervised` | `skipgram`, `cbow` | Meaning |",
        "|---|---|---|---|",
    ]
    for specs in zip(command_specs("supervised").values(), command_specs("skipgram").values(), strict=True):
        defaults = " | ".join(f"`{show(spec.default)}`" if show(spec.default) else "" for spec in specs)
        lines.append(f"| `-{specs[0].flag}` | {defaults} | {describe(specs[0]).replace('<', '&lt;')} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(flag_tables(), end="")
