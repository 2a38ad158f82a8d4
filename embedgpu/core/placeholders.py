"""Taking a user's paths out of the keywords and commands that are stored, since files and pickles get shared."""

import ast
import itertools
import shlex
from typing import Any

from embedgpu.config.fasttext import SupervisedOptions
from embedgpu.config.settings import SPECS, is_tokenizer_path
from embedgpu.config.specs import specs_of

_OUTPUTS = {"model", "output"}
_PATHS = _OUTPUTS | {"train_file", "basedoc", "init_model", "pretrained_vectors", "spm_model", "tokenizer"}
_SPECS = SPECS | specs_of(SupervisedOptions)
_NAMES_BY_FLAG = {f"-{_SPECS[name].flag}": name for name in _PATHS} | {"-input": "input"}


def _is_path(name: str | None, value: Any) -> bool:
    return is_tokenizer_path(value) if name == "tokenizer" else name in _NAMES_BY_FLAG.values() and bool(value)


def keywords_without_paths(keywords: dict[str, Any]) -> dict[str, Any]:
    """Outputs are left out. An input's name stands for its path, so that training with these fails until it is set."""
    return {
        name: name.upper() if _is_path(name, value) else value
        for name, value in keywords.items()
        if name not in _OUTPUTS
    }


def command_without_paths(command: str) -> str:
    """A shell command or a Python call that `tune` printed, with a name in the place of each path."""
    return _call_without_paths(command) if command.startswith("embedgpu.") else _shell_without_paths(command)


def _shell_without_paths(command: str) -> str:
    words = shlex.split(command)
    named = ((_NAMES_BY_FLAG.get(before, ""), word) for before, word in itertools.pairwise(["", *words]))
    replaced = (name.upper() if _is_path(name, word) else word for name, word in named)
    return " ".join(word if word == "&&" else shlex.quote(word) for word in replaced)


def _call_without_paths(command: str) -> str:
    tree = ast.parse(command)
    for call in ast.walk(tree):
        if isinstance(call, ast.Call):
            call.args = [ast.Name("data") if isinstance(each, ast.Constant) else each for each in call.args]
            for keyword in call.keywords:
                if keyword.arg and _is_path(keyword.arg, getattr(keyword.value, "value", True)):
                    keyword.value = ast.Name(keyword.arg)
    return ast.unparse(tree)
