"""Taking a user's paths out of the keywords and commands that are stored, since files and pickles get shared."""

import ast
import itertools
import shlex
from typing import Any

from embedgpu.config.fasttext import SupervisedOptions
from embedgpu.config.settings import SPECS
from embedgpu.config.specs import specs_of

_OUTPUTS = {"model", "output"}
_PATHS = _OUTPUTS | {"train_file", "basedoc", "init_model", "pretrained_vectors", "spm_model"}
_SPECS = SPECS | specs_of(SupervisedOptions)
_PLACEHOLDERS = {f"-{_SPECS[name].flag}": name.upper() for name in _PATHS} | {"-input": "INPUT"}


def keywords_without_paths(keywords: dict[str, Any]) -> dict[str, Any]:
    """Outputs are left out. An input's name stands for its path, so that training with these fails until it is set."""
    return {
        name: name.upper() if name in _PATHS and value else value
        for name, value in keywords.items()
        if name not in _OUTPUTS
    }


def command_without_paths(command: str) -> str:
    """A shell command or a Python call that `tune` printed, with a name in the place of each path."""
    return _call_without_paths(command) if command.startswith("embedgpu.") else _shell_without_paths(command)


def _shell_without_paths(command: str) -> str:
    words = shlex.split(command)
    replaced = (_PLACEHOLDERS.get(before, word) for before, word in itertools.pairwise(["", *words]))
    return " ".join(word if word == "&&" else shlex.quote(word) for word in replaced)


def _call_without_paths(command: str) -> str:
    tree = ast.parse(command)
    for call in ast.walk(tree):
        if isinstance(call, ast.Call):
            call.args = [ast.Name("data") if isinstance(each, ast.Constant) else each for each in call.args]
            for keyword in call.keywords:
                if keyword.arg in _PATHS:
                    keyword.value = ast.Name(keyword.arg)
    return ast.unparse(tree)
