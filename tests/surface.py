"""What programs can rely on: public names, signatures, commands and flags. Run as a script, it prints them as JSON."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re

from embedgpu.cli.main import main

MODULES = ("embedgpu", "embedgpu.sklearn", "embedgpu.starwrap")
PUBLIC_DUNDERS = ("__init__", "__len__")
MADE_ONLY_BY_US = ("Model", "Index")  # Their constructors take internal types.


def parameters_of(function):
    """Each parameter's place, or None if it has none, and its default."""
    return {
        name: [place if each.kind <= each.POSITIONAL_OR_KEYWORD else None, repr(each.default)]
        for place, (name, each) in enumerate(inspect.signature(function).parameters.items())
    }


def members_of(kind):
    members = {f"is a {base.__name__}": {} for base in kind.__mro__[1:] if issubclass(base, BaseException)}
    members |= {each.name: {} for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    for owner in (base for base in reversed(kind.__mro__) if base.__module__.startswith("embedgpu")):
        for name, value in vars(owner).items():
            if not name.startswith("_") or name in PUBLIC_DUNDERS:
                members[name] = parameters_of(value) if inspect.isfunction(value) else {}
    if kind.__name__ in MADE_ONLY_BY_US:
        del members["__init__"]
    return members


def help_of(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main([*words, "-h"])
    return text.getvalue()


def flags_of(command):
    """Each flag that the command's help lists, and the default that it gives in brackets."""
    entries = re.findall(r"^  -(\w+)(.*(?:\n {6,}.*)*)", help_of(command), re.MULTILINE)
    return {flag: "".join(re.findall(r"\[([^\]]*)\]$", text)) for flag, text in entries}


def surface():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = {} if inspect.isclass(value) else parameters_of(value)
            if inspect.isclass(value):
                found |= {f"{path}.{member}": parameters for member, parameters in members_of(value).items()}
    arguments = importlib.import_module("embedgpu.starwrap").args()
    found["starwrap.args()"] = {name: repr(value) for name, value in vars(arguments).items() if name[0] != "_"}
    commands = re.findall(r"^  (\w+)  ", help_of(), re.MULTILINE)
    return found | {f"embedgpu {command}": flags_of(command) for command in commands}


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in surface().items()) + "\n}")
