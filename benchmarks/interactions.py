"""The recommenders' data sets with their splits, and one NumPy scorer for every model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.harness import Row

_CORE = 25  # In the dense part, each user and each item has so many interactions.
_HELD_OUT = 0.2


def matrix_of(pairs: np.ndarray, shape: Any) -> Any:
    return sparse.csr_matrix((np.ones(len(pairs), np.float32), tuple(pairs.T)), tuple(shape))


def split(matrix: Any, seed: int) -> tuple[Any, Any]:
    pairs = np.transpose(matrix.nonzero())
    is_held = np.random.default_rng(seed).random(len(pairs)) < _HELD_OUT
    return matrix_of(pairs[~is_held], matrix.shape), matrix_of(pairs[is_held], matrix.shape)


def in_order(folder: Path, name: str) -> Any:
    """A table of users, items and times, in which each user's rows go from the oldest to the newest."""
    if name == "movielens_100k":
        columns = ["user", "item", "rating", "time"]
        return pd.read_csv(folder / name / "ratings.tsv", sep="\t", names=columns).drop(columns="rating")
    lines = [line.split() for line in (folder / name / "sequences.tsv").read_text().splitlines()]
    rows = [(int(user), int(item), time) for user, *items in lines for time, item in enumerate(items)]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def without_order(folder: Path, name: str) -> tuple[Any, Any]:
    """The published split, or where there is none, a random one."""
    files = [folder / name.removesuffix("_dense") / part for part in ("train.txt", "test.txt")]
    if name == "movielens_100k":
        pairs = in_order(folder, name)[["user", "item"]].to_numpy()
        return split(matrix_of(pairs, pairs.max(axis=0) + 1), seed=1)
    if name == "lastfm":
        lines = [line.split() for file in files for line in file.read_text().splitlines()]
        users = np.repeat(np.arange(len(lines)), list(map(len, lines)))
        pairs = np.stack([users, np.unique(np.concatenate(lines), return_inverse=True)[1]], axis=1)
        return split(matrix_of(pairs, pairs.max(axis=0) + 1), seed=1)
    parts = [np.loadtxt(file, np.int64) for file in files]
    training, test = (matrix_of(part, np.concatenate(parts).max(axis=0) + 1) for part in parts)
    if not name.endswith("_dense"):
        return training, test
    whole = training + test
    while min(whole.getnnz(0).min(), whole.getnnz(1).min()) < _CORE:
        whole = whole[whole.getnnz(1) >= _CORE][:, whole.getnnz(0) >= _CORE]
    return split(whole, seed=1)


def last_rows(table: Any) -> tuple[Any, Any]:
    """A table without each user's last row, and those rows."""
    is_last = ~table.duplicated("user", keep="last")
    return table[~is_last], table[is_last]


def as_matrices(*tables: Any) -> list[Any]:
    shape = pd.concat(tables)[["user", "item"]].max() + 1
    return [matrix_of(table[["user", "item"]].to_numpy(), shape) for table in tables]


def scores_of(best_for: Callable[[np.ndarray, int], np.ndarray], test: Any, k: int) -> Row:
    """With one held-out item for each user, recall is the hit rate."""
    users = np.flatnonzero(test.getnnz(1))
    found, sizes, discounts = best_for(users, k), test.getnnz(1)[users], 1 / np.log2(np.arange(k) + 2)
    hits = np.asarray(test[np.repeat(users, k), found.ravel()]).reshape(found.shape) > 0
    gains = hits @ discounts / np.cumsum(discounts)[np.minimum(sizes, k) - 1]
    return {f"recall@{k}": round(np.mean(hits.sum(axis=1) / sizes), 4), f"ndcg@{k}": round(gains.mean(), 4)}


def synthetic(rows: int, users: int, items: int, seed: int = 0) -> Any:
    """A table in order of time. Each user keeps mostly to one of 1,000 tastes, and popularity follows a power law."""
    generator = np.random.default_rng(seed)
    owners = (users * generator.random(rows, np.float32) ** 1.5).astype(np.int64)
    ranks = (items // 1000 * generator.random(rows, np.float32) ** 2).astype(np.int64)
    tastes = np.where(generator.random(rows, np.float32) < 0.8, owners % 1000, generator.integers(1000, size=rows))
    return pd.DataFrame({"user": owners, "item": 1000 * ranks + tastes, "time": np.arange(rows)}, copy=False)
