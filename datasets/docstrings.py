"""The demo corpus: sentences from the standard library's docstrings, labelled by their module."""

import ast
import random
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from embedgpu.errors import DataError
from embedgpu.system import atomic

MODULES = (
    "argparse", "asyncio", "difflib", "doctest", "email", "http", "importlib", "inspect", "ipaddress", "json",
    "logging", "mailbox", "pathlib", "pdb", "random", "statistics", "subprocess", "tarfile", "threading", "typing",
    "unittest", "urllib", "xml", "zipfile",
)  # fmt: skip
_FEWEST_WORDS = 5
_TEST_SHARE = 0.15
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def words_of(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def _docstrings(module: str) -> Iterator[str]:
    """Parsed from source, so that nothing is imported."""
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted([*library.glob(f"{module}.py"), *library.glob(f"{module}/**/*.py")]):
        if "test" not in path.relative_to(library).parts:
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, _DOCUMENTED) and (text := ast.get_docstring(node)):
                    yield text


def write_corpus(folder: Path) -> tuple[Path, Path]:
    """Write train.txt and test.txt. A docstring's sentences all go to one of them, and none is in both."""
    generator, seen = random.Random(0), set()
    training: list[bytes] = []
    test: list[bytes] = []
    for module in MODULES:
        for docstring in _docstrings(module):
            lines = test if generator.random() < _TEST_SHARE else training
            for words in map(words_of, re.split(r"\.\s|\n\n", docstring)):
                if len(words) >= _FEWEST_WORDS and (sentence := " ".join(words)) not in seen:
                    seen.add(sentence)
                    lines.append(f"{sentence} __label__{module}\n".encode())
    if not test:
        raise DataError("This Python has no source files for its standard library, so there are no docstrings.")
    paths = folder / "train.txt", folder / "test.txt"
    atomic.write_files({paths[0]: training, paths[1]: test})
    return paths
