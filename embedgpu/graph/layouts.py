"""Graphs as they are published: folders with a file for each split, and numbers with tables of their names."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from embedgpu.errors import DataError
from embedgpu.system import folders
from embedgpu.tabular.ids import IdColumn, Ids
from embedgpu.tabular.layout import Layout
from embedgpu.tabular.opening import open_table
from embedgpu.tabular.rows import is_collection

log = logging.getLogger("embedgpu.data")
TRAIN, VALID, TEST = "training", "validation", "test"
_SPLIT = re.compile(
    r"(?i)(?:^|[^a-z])(?:(train|training)|(valid|validation|val|dev)|(test|testing))"
    r"(?:2id|_triples)?(?:[-_]?\d[-_\dof]*)?(?:\.|/|$)"
)
_NO_TRIPLES = re.compile(r"(entity|relation)(2id\.txt|_to_id\.tsv\.gz)|(entities|relations)\.dict|base\.pth")


def _split_of(name: str) -> str | None:
    match = _SPLIT.search(name.replace(os.sep, "/"))
    return (TRAIN, VALID, TEST)[match.lastindex - 1] if match and match.lastindex else None


def splits_in(data: Any) -> dict[str, list[str]]:
    """The files of each split, if `data` is a folder or a pattern with a training split."""
    splits: dict[str, list[str]] = {}
    if isinstance(data, str | os.PathLike) and folders.is_tree(data):
        for file in folders.list_files(data).files:
            split = _split_of(file.name)
            if split and not _NO_TRIPLES.fullmatch(Path(file.path).name):
                splits.setdefault(split, []).append(file.path)
    for paths in splits.values():  # OpenKE's folders often keep the files that the numbered ones were made from.
        paths[:] = [path for path in paths if numbering_of(path)] or paths
    return splits if TRAIN in splits else {}


def all_files(path: Any) -> list[str]:
    return [file.path for file in folders.list_files(path).files]


def sets_in(given: Any) -> list[Any]:
    """One set of triples of any form, or a list of such sets, as a list."""
    if not isinstance(given, list | tuple):
        return [] if given is None else [given]
    if not given:
        return []
    first = given[0]
    if isinstance(first, tuple | list):  # A row, or a set of rows.
        is_row = len(first) in (2, 3) and not all(isinstance(cell, tuple | list | Mapping) for cell in first)
    elif isinstance(first, Mapping):  # A record, or a table.
        is_row = not all(map(is_collection, first.values()))
    else:
        is_row = getattr(first, "ndim", 2) == 1
    return [given] if is_row else list(given)


def files_of(path: Any, split: str | None) -> list[str]:
    """Those of one split, or with None of all. A folder without splits is all shards."""
    splits = splits_in(path)
    if not splits:
        files = all_files(path)
        return [file for file in files if not _NO_TRIPLES.fullmatch(Path(file).name)] or files
    if split is None:
        return [file for paths in splits.values() for file in paths]
    if split not in splits:
        raise DataError(f"'{path}' has training triples, but no file of {split} triples. Name the file itself.")
    log.info(f"the {split} triples are those of {folders.describe(splits[split])}")
    return splits[split]


class Numbering(NamedTuple):
    """How a tool writes triples as numbers."""

    columns: dict[str, str]  # By role.
    has_header: bool
    names_file: str  # Beside the triples, with a place for "entity" or "relation".
    names_columns: tuple[str, str]  # Of the numbers, and of the names.

    def named(self, numbers: IdColumn, triples_path: str, kind: str, encoding: str) -> IdColumn:
        """Without a table of names, the numbers are the ids."""
        path = Path(triples_path).with_name(self.names_file.format(kind))
        if not path.exists():
            return numbers
        with open_table(path, self.names_columns, Layout(encoding=encoding, header=self.has_header)) as table:
            keys, names = (column.ids() for column in table.read(self.names_columns).values())
        places = Ids(keys).find(numbers.names)
        if (places < 0).any():
            raise DataError(f"'{triples_path}' has the {kind} {numbers.names[places.argmin()]}, which '{path}' lacks.")
        return numbers._replace(names=names[places])


_OPENKE = Numbering({"head": "1", "tail": "2", "relation": "3"}, False, "{}2id.txt", ("2", "1"))
_PYKEEN = Numbering({role: role for role in ("head", "relation", "tail")}, True, "{}_to_id.tsv.gz", ("id", "label"))


def numbering_of(path: str) -> Numbering | None:
    name = Path(path).name
    if re.fullmatch(r"(train|valid|test|triple)2id\.txt(\.\w+)?", name):
        return _OPENKE
    return _PYKEEN if name == "numeric_triples.tsv.gz" else None
