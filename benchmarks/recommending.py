"""`Recommender()` without settings: its quality, the nightly update, and its speed."""

import itertools
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks import interactions
from benchmarks.harness import EMBEDGPU, WITH_PEAK_MEMORY, Bench, Row, timed
from embedgpu.core.pooling import unit_rows
from embedgpu.recommend import Recommender

WITHOUT_ORDER = "gowalla", "amazon_cds", "lastfm", "movielens_100k", "gowalla_dense"
IN_ORDER = "amazon_beauty", "movielens_100k"
_NEW_SHARE, _DRAWS = 0.15, 5
_DAY = 0.01  # Of the rows.


def _fitted(bench: Bench, device: str, data: Any, seed: int = 0, **keywords: Any) -> tuple[Recommender, float]:
    """A small fit comes first, which loads the code and starts the device."""
    for columns in (["user", "item"], ["user", "item", "time"]):
        Recommender(device=device, epoch=1).fit(interactions.synthetic(5000, 200, 1000)[columns], show_progress=False)
    start = time.perf_counter()
    model = Recommender(device=device, thread=bench.threads, seed=seed).fit(data, show_progress=False, **keywords)
    return model, round(time.perf_counter() - start, 2)


def _scores(model: Recommender, test: Any, k: int) -> Row:
    return interactions.scores_of(lambda users, count: model.recommend(users, N=count)[0], test, k)


def ours(bench: Bench) -> Iterator[Row]:
    for name, device in itertools.product(bench.chosen(WITHOUT_ORDER), bench.devices):
        training, test = interactions.without_order(bench.data, name)
        model, seconds = _fitted(bench, device, training)
        yield {"data": name, "device": device, "fit_s": seconds, **_scores(model, test, 20), "settings": model.settings}
    for name, device in itertools.product(bench.chosen(IN_ORDER), bench.devices):
        training, test = interactions.last_rows(interactions.in_order(bench.data, name))
        model, seconds = _fitted(bench, device, training)
        row = {"data": f"{name}, last item", "device": device, "fit_s": seconds}
        yield row | _scores(model, interactions.as_matrices(training, test)[1], 10) | {"settings": model.settings}


class NewItems(NamedTuple):
    """MovieLens with each user's last row held out, and some films of which training sees only the genres."""

    films: Any
    new: np.ndarray
    training: Any
    test: Any

    @classmethod
    def draws(cls, bench: Bench) -> Iterator["NewItems"]:
        training, test = interactions.last_rows(interactions.in_order(bench.data, "movielens_100k"))
        columns = ["item", "title", "year", "genres"]
        films = pd.read_csv(bench.data / "movielens_100k" / "items.tsv", sep="\t", names=columns, quoting=3)
        for seed in range(_DRAWS):
            new = np.random.default_rng(seed).choice(films.item, int(_NEW_SHARE * len(films)), replace=False)
            yield cls(films[["item", "genres"]], new, training[~training.item.isin(new)], test)

    def scores(self, lists: np.ndarray) -> Row:
        """`lists` has a row for each held-out row."""
        hits, is_new = (lists == self.test.item.to_numpy()[:, None]).any(axis=1), self.test.item.isin(self.new)
        shares = {"new_of_held_out": is_new.mean(), "new_of_lists": np.isin(lists, self.new).mean()}
        scores = shares | {"recall@10_of_new": hits[is_new].mean(), "recall@10": hits.mean()}
        return {name: round(float(value), 4) for name, value in scores.items()}


def new_items(bench: Bench) -> Iterator[Row]:
    for device, draw in itertools.product(bench.devices, NewItems.draws(bench)):
        model, _ = _fitted(bench, device, draw.training, item_features=draw.films)
        yield {"device": device} | draw.scores(model.recommend(draw.test.user)[0])


def _days(bench: Bench) -> Iterator[tuple[str, Any, np.ndarray, Any]]:
    """Training rows, which of them are the last day's, and a test set. Only MovieLens has dates."""
    generator = np.random.default_rng(0)
    for name in bench.chosen(("gowalla", *IN_ORDER)):
        if name == "gowalla":
            training, test = interactions.without_order(bench.data, name)
            table = pd.DataFrame(np.transpose(training.nonzero()), columns=["user", "item"])
            is_new = generator.random(len(table)) < _DAY / 2
            is_new |= (table.user % 400 == 1) | (table.item % 400 == 1)
        else:
            table, last = interactions.last_rows(interactions.in_order(bench.data, name))
            test, is_new = interactions.as_matrices(table, last)[1], table.time >= table.time.quantile(1 - _DAY)
        if name == "amazon_beauty":
            is_last = ~table.duplicated("user", keep="last")
            is_new = is_last & (generator.random(len(table)) < _DAY / is_last.mean())
            table = table.assign(time=table.time.where(~is_new, table.time.max() + 1))
        yield name, table, np.asarray(is_new), test


def _one_night(bench: Bench, device: str, seed: int, table: Any, is_new: np.ndarray, test: Any, k: int) -> Row:
    model, _ = _fitted(bench, device, table[~is_new], seed)
    before, start = unit_rows(model.item_factors), time.perf_counter()
    model.partial_fit(table[is_new], show_progress=False)
    row = {"update_s": time.perf_counter() - start}
    cosines = np.vecdot(before, unit_rows(model.item_factors[: len(before)]))[before.any(axis=1)]
    refitted, row["fit_s"] = _fitted(bench, device, table, seed)
    for name, each in (("updated", model), ("refitted", refitted)):
        row |= {f"{name}_{metric}": value for metric, value in _scores(each, test, k).items()}
    return row | {"cosine": cosines.mean()}


def nightly(bench: Bench) -> Iterator[Row]:
    """MovieLens has so few users that two seeds differ by more than an update does, so it gets several."""
    for device, (name, table, is_new, test) in itertools.product(bench.devices, _days(bench)):
        k, seeds = 20 if name == "gowalla" else 10, _DRAWS if name == "movielens_100k" else 1
        nights = pd.DataFrame(_one_night(bench, device, seed, table, is_new, test, k) for seed in range(seeds))
        yield {"data": name, "device": device, "seeds": seeds} | nights.mean().round(4).to_dict()


def timed_calls(recommend: Callable[[int], object]) -> Row:
    seconds = []
    for user in range(1000):
        start = time.perf_counter()
        recommend(user)
        seconds.append(time.perf_counter() - start)
    return {"median_ms": round(1e3 * float(np.median(seconds)), 3)}


def calls(bench: Bench) -> Iterator[Row]:
    """At each dim of the defaults. A single user is served by the CPU."""
    training = interactions.without_order(bench.data, "gowalla")[0]
    for dim in (128, 256, 512):
        model = Recommender(dim=dim, epoch=1, thread=bench.threads).fit(training, show_progress=False)
        yield {"dim": dim} | timed_calls(lambda user, model=model: model.recommend(user, training[user]))  # type: ignore[misc]


def scale(bench: Bench) -> Iterator[Row]:
    """100M rows of 1M users and 1M items: in the library without their times, and by the commands with them."""
    table = interactions.synthetic(100_000_000, 1_000_000, 1_000_000)
    earlier, day = table[: -len(table) // 100], table[-len(table) // 100 :]
    model, seconds = _fitted(bench, "gpu", earlier, time=False)
    row: Row = {"fit_s": seconds, "settings": model.settings}
    start = time.perf_counter()
    users = sum(len(batch[0]) for batch in model.recommend_in_batches(10))
    row |= {"users": users, "items": len(model.item_ids), "lists_s": round(time.perf_counter() - start, 1)}
    scores, start = model.evaluate(day[:20_000], k=10), time.perf_counter()
    model.partial_fit(day, show_progress=False)
    row["update_s"] = round(time.perf_counter() - start, 1)
    yield row | {name: scores[name] for name in ("recall", "popular_recall")}
    earlier.to_parquet(orders := bench.scratch / "orders.parquet")
    day.to_parquet(today := bench.scratch / "today.parquet")
    del model, table, earlier, day
    shop, lists = bench.scratch / "shop.npz", bench.scratch / "lists.parquet"
    for job, words in {"fit": (orders, "-model", shop), "night": (today, "-update", shop, "-output", lists)}.items():
        run = timed(*WITH_PEAK_MEMORY, *EMBEDGPU, "recommend", *words, "-device", "gpu")
        row = {"command": job, "seconds": round(run.seconds, 1), "peak_gb": round(run.peak_bytes / 1e9, 1)}
        yield row | {"settings": "".join(re.findall("its settings are (.*)", run.log))}
