"""The recommender's peers: popularity, implicit's ALS, EASE, LightFM, and matching by content."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks import interactions
from benchmarks.harness import Bench, Row
from benchmarks.recommending import IN_ORDER, WITHOUT_ORDER, NewItems, timed_calls

_ALS_GRID = {"factors": (128, 256), "regularization": (30, 100, 300), "alpha": (3, 10, 30, 100)}
_LARGE_ALS_GRID = {"factors": (256,), "regularization": (100, 300), "alpha": (30, 100)}
_EASE_GRID = {"ridge": (30, 100, 300, 1000)}
_MOST_SEARCHED = 400_000  # Interactions. With more, ALS has the smaller grid, and EASE needs a GPU.
BestFor = Callable[[np.ndarray, int], np.ndarray]


def _best_of(scores: Any, owned: Any, k: int) -> np.ndarray:
    """`scores` are an array of NumPy's or of CuPy's."""
    scores[owned.nonzero()] = -np.inf
    best, rows = (-scores).argpartition(k, axis=1)[:, :k], np.arange(len(scores))[:, None]
    return np.array(best[rows, (-scores[rows, best]).argsort(axis=1)].tolist())


def _in_parts(best_for: BestFor) -> BestFor:
    """It bounds the memory for scores."""
    return lambda users, k: np.vstack([best_for(part, k) for part in np.array_split(users, 1 + len(users) // 1000)])


def _by_scores(scores_for: Callable[[np.ndarray], Any], training: Any) -> BestFor:
    return _in_parts(lambda users, k: _best_of(scores_for(users), training[users], k))


def _popularity(training: Any) -> BestFor:
    return _by_scores(lambda users: np.tile(training.getnnz(0).astype(np.float32), (len(users), 1)), training)


def _fitted_als(training: Any, device: str, alpha: float = 1, **settings: Any) -> Any:
    """`alpha` scales the matrix here, because on a GPU the `fit` of implicit 0.7.3 ignores its own."""
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(**settings, use_gpu=device == "gpu", random_state=0)
        model.fit(alpha * training, show_progress=False)
    return model


def _als(training: Any, device: str, **settings: Any) -> BestFor:
    model = _fitted_als(training, device, **settings)
    return _in_parts(lambda users, k: model.recommend(users, training[users], N=k)[0])


def _ease(training: Any, device: str, ridge: float) -> BestFor:
    """Steck's closed form. Where the users are fewer, Woodbury's identity needs only their products."""
    arrays: Any = np
    if device == "gpu":
        import cupy

        arrays = cupy
    owned = arrays.asarray(training.astype(np.uint8).toarray()).astype(np.float32)
    has_fewer_users = training.shape[0] < training.shape[1]
    products = owned @ owned.T if has_fewer_users else owned.T @ owned
    products[arrays.diag_indices(len(products))] += ridge
    solved = arrays.linalg.solve(products, owned) if has_fewer_users else arrays.linalg.solve(products, owned.T).T
    # Each way gives `owned` times the inverse of the items' products, and this is that inverse's diagonal.
    diagonal = (1 - (owned * solved).sum(axis=0)) / ridge
    float(diagonal.sum())  # It waits for a GPU.
    return _by_scores(lambda users: -solved[users] / diagonal, training)


def _tuned(fit: Callable[..., BestFor], grid: dict[str, Any], device: str, parts: list[Any], k: int) -> Row:
    """`parts` are the training and the test set, and those of the validation."""
    training, test, *validation = parts
    choices = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    gains = [
        interactions.scores_of(fit(validation[0], device, **each), validation[1], k)[f"ndcg@{k}"] for each in choices
    ]
    settings, start = choices[int(np.argmax(gains))], time.perf_counter()
    best_for = fit(training, device, **settings)
    row = {
        "device": device,
        "settings": settings,
        "tried": len(choices),
        "fit_s": round(time.perf_counter() - start, 2),
    }
    return row | interactions.scores_of(best_for, test, k)


def _with_validation(bench: Bench) -> Iterator[tuple[str, list[Any], int]]:
    for name in bench.chosen(WITHOUT_ORDER):
        training, test = interactions.without_order(bench.data, name)
        yield name, [training, test, *interactions.split(training, seed=2)], 20
    for name in bench.chosen(IN_ORDER):
        training, test = interactions.last_rows(interactions.in_order(bench.data, name))
        yield f"{name}, last item", interactions.as_matrices(training, test, *interactions.last_rows(training)), 10


def baselines(bench: Bench) -> Iterator[Row]:
    """Settings are chosen on a part of the training data."""
    for name, parts, k in _with_validation(bench):
        training, test = parts[:2]
        yield {"data": name, "model": "popularity"} | interactions.scores_of(_popularity(training), test, k)
        is_large = training.nnz > _MOST_SEARCHED or training.shape[0] > 10_000
        for device in bench.devices:
            yield {"data": name, "model": "ALS"} | _tuned(
                _als, _LARGE_ALS_GRID if is_large else _ALS_GRID, device, parts, k
            )
            if device == "gpu" or not is_large:
                yield {"data": name, "model": "EASE"} | _tuned(_ease, _EASE_GRID, device, parts, k)


def new_items(bench: Bench) -> Iterator[Row]:
    """LightFM has the genres alone, and with an id for each old item."""
    from lightfm import LightFM

    for draw in NewItems.draws(bench):
        training = interactions.as_matrices(draw.training, draw.test, draw.films.assign(user=0))[0]
        genres = np.zeros((training.shape[1], 19), np.float32)
        genres[draw.films.item] = draw.films.genres.str.get_dummies(" ")
        weighted = genres * np.log(len(genres) / genres.sum(axis=0))
        weighted /= np.linalg.norm(weighted, axis=1, keepdims=True).clip(1e-9)
        models = {"content": training @ weighted @ weighted.T}
        ids = sparse.diags((training.getnnz(0) > 0).astype(np.float32))
        for name, features in (("LightFM, genres", genres), ("LightFM, ids and genres", sparse.hstack([ids, genres]))):
            model = LightFM(64, loss="warp", random_state=0).fit(
                training, item_features=sparse.csr_matrix(features), epochs=30
            )
            biases, vectors = model.get_item_representations(sparse.csr_matrix(features))
            models[name] = model.user_embeddings @ vectors.T + biases
        for name, scores in models.items():
            yield {"model": name} | draw.scores(_best_of(scores, training, 10)[draw.test.user])


def calls(bench: Bench) -> Iterator[Row]:
    training = interactions.without_order(bench.data, "gowalla")[0]
    model = _fitted_als(training, "cpu", factors=256, iterations=1)
    yield {"model": "ALS"} | timed_calls(lambda user: model.recommend(user, training[user]))
