"""What a `Recommender` learns from order and from features, and how it chooses its settings."""

import copy
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from shop import AISLES, PER_AISLE, aisles, assert_same_answers, orders, recommender

import embedgpu
from embedgpu.recommend import choosing, histories, hold_out_from, hold_out_last, lines
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.times import order_in_time


@pytest.fixture(scope="module")
def of_series():
    return recommender().fit(orders(in_series=True))


def test_it_learns_what_comes_next_whatever_the_order_of_the_rows(device):
    earlier, last = hold_out_last(orders(in_series=True).sample(frac=1, random_state=0))
    model = recommender(device, dim=64).fit(earlier)
    assert model.settings["recency"] > 0
    assert model.evaluate(last, k=1)["hit_rate"] > 0.95
    assert recommender(device, dim=64).fit(earlier, time=False).evaluate(last, k=1)["hit_rate"] < 0.7


def test_recent_items_do_not_count_more_where_that_misleads(device):
    """Each user strays into another aisle before the last purchase."""
    table = orders()
    strays = table.groupby("customer_id").cumcount().isin([3, 4])
    table.loc[strays, "sku"] = np.random.default_rng(0).choice(table.sku.unique(), strays.sum())
    assert recommender(device).fit(table).settings["recency"] == 0


def test_a_given_history_counts_in_its_order_if_it_has_one(of_series):
    def best(history):
        return of_series.recommend("new", history, N=3)

    assert (aisles(best(["1-3", "2-7"])[0][0]), aisles(best(["2-7", "1-3"])[0][0])) == ({2}, {1})
    assert_same_answers(best(["2-7", "1-3", "2-7"]), best(["1-3", "2-7"]))
    table = pd.DataFrame({"sku": ["2-7", "1-3"], "date": ["2024-02-02", "2024-02-01"]})
    assert_same_answers(best(table), best(["1-3", "2-7"]))
    assert_same_answers(best({"2-7": 1, "1-3": 1}), best({"1-3", "2-7"}))
    assert_same_answers(best(table.assign(date="2024-02-01")), best({"1-3", "2-7"}))


def test_the_chosen_settings_give_the_same_model_again(of_series):
    again = recommender(**of_series.settings).fit(orders(in_series=True))
    np.testing.assert_array_equal(again.item_factors, of_series.item_factors)


def test_recency_is_refused_where_it_could_do_nothing():
    with pytest.raises(embedgpu.SettingsError, match="no times"):
        recommender(recency=1).fit(orders(), time=False)
    with pytest.raises(embedgpu.SettingsError, match="hinge"):
        recommender(recency=1, loss="hinge")


def test_the_search_moves_towards_a_better_temperature_and_stops_a_model_that_gets_worse():
    @dataclass
    class Trained:
        keywords: dict
        score: float

    def search(quality):
        def train(start, keywords, epochs):
            return Trained(keywords, quality(keywords["temperature"], epochs.stop))

        validation = type("Held", (), {"gains": lambda factors, running: np.full(50, factors.score)})
        own = choosing.Search(train, validation, {}, None, lambda: True)
        return own.refined(own.begin([{"temperature": 0.1, "recency": 0, "epoch": 64}]), rounds=3).factors.keywords

    assert search(lambda temperature, epochs: epochs / 1e3 - abs(temperature - 0.14)) == {
        "temperature": 0.139,
        "recency": 0,
        "epoch": 64,
    }
    assert search(lambda temperature, epochs: -abs(epochs - 24.0))["epoch"] == 48


def skewed_orders():
    generator = np.random.default_rng(0)
    return pd.DataFrame({"user": generator.integers(1000, size=8000), "item": generator.zipf(1.2, 8000) % 500})


@pytest.mark.parametrize("loss", ["softmax", "hinge"])
def test_an_items_length_follows_its_users_and_an_update_keeps_that(loss):
    table = skewed_orders()
    plain, biased = (recommender(epoch=2, loss=loss, popularity_bias=bias).fit(table) for bias in (0, 0.25))
    lengths = np.linalg.norm(biased.item_factors, axis=1, keepdims=True)
    np.testing.assert_allclose(biased.item_factors / lengths, plain.item_factors, atol=1e-5)
    later = table.assign(user=table.user + 1000)[:2000]
    for model, rows in ((copy.copy(biased), table), (biased.partial_fit(later), pd.concat([table, later]))):
        users = rows.drop_duplicates().item.value_counts()[model.item_ids]
        slope = np.polyfit(np.log(users), np.log(np.linalg.norm(model.item_factors, axis=1)), 1)[0]
        assert slope == pytest.approx(0.25, abs=0.005)


def test_the_search_favours_popular_items_where_users_have_no_tastes():
    """There the model can only learn noise about the rare ones."""
    model = recommender(dim=64).fit(skewed_orders())
    assert model.settings["popularity_bias"] > recommender(epoch=1).fit(skewed_orders()).settings["popularity_bias"] > 0
    assert recommender(popularity_bias=-0.1).fit(skewed_orders()).settings["popularity_bias"] == -0.1


@pytest.mark.parametrize("threads", [2, 7])
def test_histories_do_not_depend_on_the_threads_that_sort_them(monkeypatch, threads):
    monkeypatch.setattr(histories, "_ROWS_FOR_A_THREAD", 10)
    users, items, weights, moments = np.random.default_rng(threads).integers(-1, [[40], [20], [3], [50]], (4, 900))
    alone, shared = (
        Histories.of_rows(users, items, weights, np.sort(moments) + 2, user_count=43, threads=count)
        for count in (1, threads)
    )
    assert alone.repeats.any()
    for expected, actual in zip(alone, shared, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_very_many_interactions_are_searched_on_a_sample_of_the_users(monkeypatch):
    monkeypatch.setattr(choosing, "MOST_SEARCHED", 1500)
    assert (
        recommender().fit(orders(in_series=True), user_features=dict.fromkeys(range(400), "same")).settings["recency"]
        > 0
    )


def test_a_time_limit_holds_for_the_whole_fit():
    heard = []
    recommender(max_train_time=0, epoch=10**6).fit(orders(), callback=lambda *each: heard.append(each))
    assert len(heard) < 10**5


def test_one_bar_shows_the_whole_fit(capsys):
    recommender().fit(orders(), show_progress=True)
    assert capsys.readouterr().err.count("\n") == 1


def test_long_histories_are_cut_in_order_of_time_and_only_ties_are_shuffled(monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 3)
    moments = np.array([1, 2, 3, 3, 3, 4, 5])
    history = Histories.of_rows(np.zeros(7, int), np.arange(7)[::-1], np.ones(7), moments, user_count=1)
    orders_seen = set()
    for seed in range(40):
        corpus = lines.training_lines(history, 1, sparse.csr_array((1, 1), dtype="f"), first_item=0, seed=seed)
        assert (np.diff(corpus.line_starts) - 1).tolist() == [2, 2, 3]
        assert (corpus.tokens[:2].tolist(), sorted(corpus.tokens[2:5]), corpus.tokens[5:].tolist()) == (
            [6, 5],
            [2, 3, 4],
            [1, 0],
        )
        orders_seen.add(corpus.tokens.tobytes())
    assert len(orders_seen) == 6


@pytest.mark.parametrize("kind", ["int64", "datetime64[ns]", "float64"])
@pytest.mark.parametrize("step", [1, 10**9, 2**60])
def test_rows_are_sorted_by_time_and_then_as_they_stand(kind, step):
    first, second = (np.random.default_rng(0).integers(-7, 8, (2, 500)) * step).astype(kind)
    np.testing.assert_array_equal(order_in_time([first, second]), np.lexsort((second, first)))


def test_a_table_is_split_at_a_date():
    table = orders(users=5)
    table.to_csv("orders.csv", index=False)
    for start in (
        "2024-01-05",
        pd.Timestamp("2024-01-05"),
        pd.Timestamp("2024-01-05").date(),
        "2024-01-05T01:00+01:00",
    ):
        earlier, later = hold_out_from(table, start)
        assert (set(earlier.date.dt.day), set(later.date.dt.day)) == ({1, 2, 3, 4}, {5, 6})
    assert hold_out_from("orders.csv", "2024-01-05")[1]["sku"].to_pylist() == later.sku.tolist()
    assert hold_out_from(table.assign(date=table.date.dt.day), 5)[1].sku.tolist() == later.sku.tolist()
    mistakes = [
        (table, 5, "a date"),
        (table, "2030-01-01", "one part empty"),
        (table.iloc[:, :2], 5, "column of times"),
    ]
    for data, start, message in [*mistakes, (table.assign(date=7), "2024-01-05", "a number")]:
        with pytest.raises(embedgpu.DataError, match=message):
            hold_out_from(data, start)


def test_a_new_user_with_only_features_gets_the_items_of_similar_users(device):
    table = orders()
    towns = {user: {"town": f"town{user % AISLES}"} for user in [*range(400), 1001]}
    model = recommender(device).fit(table, user_features=towns, time=False)
    assert aisles(model.recommend(1001)[0]) == {1}
    assert aisles(model.recommend("guest", user_features={"guest": {"town": "town3"}})[0]) == {3}
    batch = model.recommend([2, "guest", "nobody"], user_features=pd.DataFrame({"user": ["guest"], "town": ["town4"]}))[
        0
    ]
    assert (aisles(batch[0]), aisles(batch[1])) == ({2}, {4})
    assert batch[2].tolist() == model.recommend("nobody")[0].tolist()
    model.partial_fit(table[:0], user_features={1002: {"town": "town0"}})
    assert aisles(model.recommend(1002)[0]) == {0}


def test_features_are_trained_with_the_ids(device):
    """Most items have one or two users, who alone would not show that an aisle belongs together."""
    generator = np.random.default_rng(0)
    rows = [
        (user, f"{user % AISLES}-{place}") for user in range(300) for place in generator.choice(200, 3, replace=False)
    ]
    shares = []
    for features in (None, {item: f"aisle{item[0]}" for _, item in rows}):
        lists = recommender(device, dim=32, epoch=4).fit(rows, item_features=features).recommend(np.arange(300))[0]
        shares.append(np.mean([int(item[0]) == user % AISLES for user in range(300) for item in lists[user]]))
    assert shares[1] > shares[0] + 0.15


def test_new_items_get_about_their_share_of_the_lists(device):
    """Each aisle has four shelves, and a user keeps to two. The features tell only the aisle."""
    generator = np.random.default_rng(0)
    rows = [
        (user, f"{user % AISLES}-{shelf}-{place}")
        for user in range(1500)
        for shelf in generator.choice(4, 2, replace=False)
        for place in generator.choice(PER_AISLE, 4, replace=False, p=np.arange(1, PER_AISLE + 1) / 210)
    ]
    new = [f"{aisle}-new-{place}" for aisle in range(AISLES) for place in range(14)]
    items = [*dict.fromkeys(item for _, item in rows), *new]
    features = {item: f"aisle{item[0]} colour{generator.integers(30)} size{generator.integers(30)}" for item in items}
    lists = recommender(device, dim=32).fit(rows, item_features=features).recommend(np.arange(1500))[0]
    assert 0.5 < np.isin(lists, new).mean() / (len(new) / len(items)) < 2
