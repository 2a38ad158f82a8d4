"""`Recommender()` beside the most popular items and implicit's ALS. One NumPy scorer serves all three."""

import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.harness import Bench, Row
from embedgpu.recommend import Recommender

_SETS = "gowalla", "amazon_cds", "lastfm", "gowalla_dense"
_K = 20
_CORE = 25  # In the dense part, each user and each item has so many interactions.
_HELD_OUT = 0.2
_ALS_GRID = {"factors": (128, 256), "regularization": (30, 100, 300), "alpha": (10, 30, 100)}
_MOST_SEARCHED = 400_000  # Interactions. With more, ALS is not tried with the lowest values.


def _matrix(pairs: np.ndarray, shape: Any) -> Any:
    return sparse.csr_matrix((np.ones(len(pairs), np.float32), tuple(pairs.T)), tuple(shape))


def _split(matrix: Any, seed: int) -> tuple[Any, Any]:
    pairs = np.transpose(matrix.nonzero())
    is_held = np.random.default_rng(seed).random(len(pairs)) < _HELD_OUT
    return _matrix(pairs[~is_held], matrix.shape), _matrix(pairs[is_held], matrix.shape)


def _data(folder: Path, name: str) -> tuple[Any, Any]:
    """The published split, or where there is none, a random one."""
    files = [folder / name.removesuffix("_dense") / part for part in ("train.txt", "test.txt")]
    if name == "lastfm":
        lines = [line.split() for file in files for line in file.read_text().splitlines()]
        users = np.repeat(np.arange(len(lines)), list(map(len, lines)))
        pairs = np.stack([users, np.unique(np.concatenate(lines), return_inverse=True)[1]], axis=1)
        return _split(_matrix(pairs, pairs.max(axis=0) + 1), seed=1)
    parts = [np.loadtxt(file, np.int64) for file in files]
    training, test = (_matrix(part, np.concatenate(parts).max(axis=0) + 1) for part in parts)
    if not name.endswith("_dense"):
        return training, test
    whole = training + test
    while min(whole.getnnz(0).min(), whole.getnnz(1).min()) < _CORE:
        whole = whole[whole.getnnz(1) >= _CORE][:, whole.getnnz(0) >= _CORE]
    return _split(whole, seed=1)


def _scores(best_for: Callable[[np.ndarray], np.ndarray], test: Any) -> Row:
    users = np.flatnonzero(test.getnnz(1))
    found, sizes, discounts = best_for(users), test.getnnz(1)[users], 1 / np.log2(np.arange(_K) + 2)
    hits = np.asarray(test[np.repeat(users, _K), found.ravel()]).reshape(found.shape) > 0
    gains = hits @ discounts / np.cumsum(discounts)[np.minimum(sizes, _K) - 1]
    return {"recall@20": round(np.mean(hits.sum(axis=1) / sizes), 4), "ndcg@20": round(gains.mean(), 4)}


def _trial(model: Any, training: Any, test: Any) -> Row:
    start = time.perf_counter()
    model.fit(training, show_progress=False)
    seconds = round(time.perf_counter() - start, 1)
    return {"fit_s": seconds} | _scores(lambda users: model.recommend(users, training[users], N=_K)[0], test)


class _Popularity:
    def fit(self, matrix: Any, show_progress: bool) -> None:
        self._order = np.argsort(-matrix.getnnz(0), kind="stable")

    def recommend(self, users: np.ndarray, histories: Any, N: int) -> tuple[np.ndarray]:
        best = (np.setdiff1d(self._order[: N + row.nnz], row.indices, assume_unique=True)[:N] for row in histories)
        return (np.array(list(best)),)


def ours(bench: Bench) -> Iterator[Row]:
    for name, device in itertools.product(bench.chosen(_SETS), bench.devices):
        model = Recommender(device=device, thread=bench.threads)
        yield {"data": name, "device": device} | _trial(model, *_data(bench.data, name)) | {"settings": model.settings}


def baselines(bench: Bench) -> Iterator[Row]:
    """ALS's settings are chosen on a part of the training data."""
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    for name in bench.chosen(_SETS):
        training, test = _data(bench.data, name)
        yield {"data": name, "model": "popularity"} | _trial(_Popularity(), training, test)
        choices = itertools.product(*(values[training.nnz > _MOST_SEARCHED :] for values in _ALS_GRID.values()))
        grid, validation = [dict(zip(_ALS_GRID, choice, strict=True)) for choice in choices], _split(training, seed=2)
        with threadpool_limits(1, "blas"):
            gains = [_trial(AlternatingLeastSquares(**each, random_state=0), *validation)["ndcg@20"] for each in grid]
            best = grid[int(np.argmax(gains))]
            row = _trial(AlternatingLeastSquares(**best, random_state=0), training, test)
        yield {"data": name, "model": "ALS", "settings": best, "tried": len(grid)} | row
