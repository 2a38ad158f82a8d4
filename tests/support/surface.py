"""What programs can rely on: public names, signatures, commands and flags.

Run as a script with a release installed, and given that release's checkout, it prints the names that its docs show.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

from embedgpu.cli.main import main

OURS = ("embedgpu", "embedgpu.graph", "embedgpu.recommend", "embedgpu.sklearn")
OF_PEERS = ("embedgpu.fasttext", "embedgpu.starwrap")  # The docs promise all that the peer's module has.
MADE_BY_USERS = (
    "Graph",
    "Recommender",
    "FastTextClassifier",
    "StarSpaceClassifier",
    "StarSpaceTransformer",
    "args",
    "starSpace",
)
SHOWN_BASES = ("EmbedGPUError", "KeyboardInterrupt")
FASTTEXT_UTILITIES = ("download_model", "find_nearest_neighbor", "reduce_model", "test")
FASTTEXT_NATIVE = ("getArgs", "isQuant", "multilinePredict", "predict")


def parameters_of(function):
    """Each parameter's place, or None if it has none, and its default."""
    return {
        name: [place if each.kind <= each.POSITIONAL_OR_KEYWORD else None, repr(each.default)]
        for place, (name, each) in enumerate(inspect.signature(function).parameters.items())
    }


def members_of(kind):
    members = {f"is a {base.__name__}": {} for base in kind.__mro__[1:] if base.__name__ in SHOWN_BASES}
    members |= {each.name: {} for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    for owner in (base for base in reversed(kind.__mro__) if base.__module__.startswith("embedgpu")):
        for name, value in vars(owner).items():
            is_added_by_sklearn = re.fullmatch(r"set_\w+_request", name)
            is_constructor = name == "__init__" and kind.__name__ in MADE_BY_USERS
            if is_constructor or not (name.startswith("_") or is_added_by_sklearn):
                is_function = inspect.isfunction(value) or isinstance(value, classmethod)
                members[name] = parameters_of(getattr(kind, name)) if is_function else {}
    return members


def names_of(module):
    found = {}
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        found[path] = parameters_of(value) if inspect.isfunction(value) else {}
        if inspect.isclass(value):
            found |= {f"{path}.{member}": parameters for member, parameters in members_of(value).items()}
    return found


def reached_through_fasttext():
    """The methods of a model and of its `f`, and `fasttext.util`."""
    model = importlib.import_module("embedgpu.fasttext.FastText")._FastText
    native, util = (importlib.import_module(f"embedgpu.fasttext.{name}") for name in ("native", "util"))
    found = {f"fasttext's model.{name}": parameters for name, parameters in members_of(model).items()}
    found |= {f"fasttext's model.f.{name}": parameters_of(getattr(native.Native, name)) for name in FASTTEXT_NATIVE}
    return found | {f"{util.__name__}.{name}": parameters_of(getattr(util, name)) for name in FASTTEXT_UTILITIES}


def help_of(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main([*words, "-h"])
    return text.getvalue()


def flags_of(command):
    """Each flag that the command's help lists, and the default that it gives in brackets."""
    entries = re.findall(r"^  -([\w-]+)(.*(?:\n {6,}.*)*)", help_of(*command.split()), re.MULTILINE)
    return {flag: "".join(re.findall(r"\[([^\]]*)\]$", text)) for flag, text in entries}


def surface():
    found = reached_through_fasttext()
    for module in map(importlib.import_module, OURS + OF_PEERS):
        found |= names_of(module)
    arguments = importlib.import_module("embedgpu.starwrap").args()
    found["starwrap.args()"] = {name: repr(value) for name, value in vars(arguments).items() if name[0] != "_"}
    commands = re.findall(r"^  (\w+)  ", help_of(), re.MULTILINE)
    commands += [f"fasttext {name}" for name in re.findall(r"^  ([\w-]+)  ", help_of("fasttext"), re.MULTILINE)]
    return found | {f"embedgpu {command}": flags_of(command) for command in commands}


def undocumented(names, checkout):
    """Those of our own Python names whose last part no page of the docs has as code."""
    pages = "".join(path.read_text(encoding="utf-8") for path in Path(checkout, "docs").glob("*.md"))
    shown = {"__init__", *re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL)))}
    ours = [name for name in names if name.startswith("embedgpu.") and not name.startswith(OF_PEERS)]
    return {name for name in ours if re.split(r"[. ]", name)[-1] not in shown}


if __name__ == "__main__":
    entries = surface()
    hidden = undocumented(entries, sys.argv[1])
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items() if name not in hidden]
    print("{\n" + ",\n".join(lines) + "\n}")
