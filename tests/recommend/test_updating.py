"""Keeping a `Recommender` up to date, night after night."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from shop import AISLES, aisles, assert_same_answers, on_day, orders, recommender

import embedgpu
from embedgpu.recommend import Recommender, hold_out_last

FIXTURES = Path(__file__).parents[1] / "fixtures"
NEW_ITEM = on_day(7, [(user, "2-new") for user in range(2, 200, AISLES)])


@pytest.fixture(scope="module")
def stored():
    return pickle.dumps(recommender(recency=0).fit(orders()))


@pytest.fixture
def model(stored):
    return pickle.loads(stored)


def as_matrix(table, shape):
    items = table.sku.str[0].astype(int) * 20 + table.sku.str[2:].astype(int)
    return sparse.csr_array((np.ones(len(table)), (table.customer_id, items)), shape)


@pytest.mark.parametrize("keywords", [{"recency": 0}, {"recency": 0.5}, {"loss": "hinge", "margin": 0.4}])
def test_new_users_and_items_are_learned_and_the_old_vectors_stay(device, keywords):
    model = recommender(device, **keywords).fit(orders())
    before, ids, settings = model.item_factors, model.item_ids.tolist(), model.settings
    assert model.partial_fit(pd.concat([NEW_ITEM, on_day(7, [(900, "4-1"), (900, "4-2"), (0, "0-0")])])) is model
    assert (model.item_ids.tolist(), model.settings) == ([*ids, "2-new"], settings)
    assert np.vecdot(before, model.item_factors[:-1]).mean() > 0.95
    assert aisles(model.recommend(900, N=3)[0]) == {4}
    assert aisles(model.similar_items("2-new", N=5)[0]) == {2}
    assert "2-new" in model.recommend(302, N=20)[0]
    assert "2-new" not in [*model.recommend(2, N=100)[0], *model.recommend(3)[0]]
    assert "0-0" not in model.recommend(0, N=100)[0]


def test_new_rows_are_the_most_recent():
    model = recommender(dim=64, recency=2).fit(orders(in_series=True))
    model.partial_fit(on_day(9, [(0, "3-4"), (0, "3-5")]).assign(date=["2024-02-01", "2024-02-02"]))
    model.partial_fit([(1, "4-9")])
    assert model.recommend([0, 1], N=1)[0].tolist() == [["3-6"], ["4-10"]]


def test_an_update_of_a_short_fit_learns_from_the_ends_of_long_histories_and_keeps_them_whole(device):
    """Each user walks 60 steps along a ring of 100 items. A new item then comes to follow the item 50."""
    walks = [(user, (user + step) % 100, step) for user in range(2000) for step in range(60)]
    model = recommender(device, dim=64, recency=2, epoch=2).fit(pd.DataFrame(walks, columns=["user", "item", "time"]))
    before = model.item_factors
    model.partial_fit(pd.DataFrame({"user": range(91, 2000, 100), "item": 100, "time": 60}))
    assert np.vecdot(before, model.item_factors[:-1]).mean() > 0.95
    assert 100 in model.recommend("guest", [48, 49, 50], N=10)[0]
    assert 100 not in model.recommend("guest", [8, 9, 10], N=10)[0]
    assert sorted(model.recommend(91, N=200)[0]) == list(range(51, 91))


def test_a_job_that_is_run_again_counts_nothing_twice(model, caplog):
    once = pickle.dumps(model.partial_fit(NEW_ITEM))
    assert pickle.dumps(model.partial_fit(pd.concat([orders(), NEW_ITEM]))) == once
    assert "skipped 2,440 of 2,440 rows" in caplog.text
    model.partial_fit(on_day(3, [(0, "1-1")]))  # It came late.
    assert "1-1" not in model.recommend(0, N=200)[0]


def test_one_users_time_in_the_future_hides_no_other_users_purchases(model, caplog):
    again = orders().query("customer_id == 1").iloc[0]
    model.partial_fit(on_day(30_000, [(0, "0-1")]))
    before = model.explain(1, itemid="1-1")
    model.partial_fit(on_day(20, [(1, again.sku)]))
    assert "skipped" not in caplog.text and model.explain(1, itemid="1-1") != before


def with_times_in(unit, table):
    if unit == "dates":
        return table
    if unit == "digits":
        return table.assign(date=table.date.dt.strftime("%Y%m%d").astype(int))
    return table.assign(date=table.date.dt.as_unit(unit).astype("int64"))


@pytest.mark.parametrize("units", [("ms", "s", "ns"), ("dates", "ms", "s"), ("ns", "dates", "us")])
def test_times_since_1970_are_compared_whatever_their_unit(units, caplog):
    again = orders().query("customer_id == 1")[["customer_id", "sku"]].to_numpy()
    fitted, first, second = units
    expected = recommender(epoch=1).fit(orders()).partial_fit(on_day(8, again)).partial_fit(on_day(9, again))
    model = recommender(epoch=1).fit(with_times_in(fitted, orders()))
    model.partial_fit(with_times_in(first, on_day(8, again))).partial_fit(with_times_in(second, on_day(9, again)))
    assert "skipped" not in caplog.text
    model.partial_fit(with_times_in(fitted, on_day(9, again)))
    assert "skipped 6 of 6 rows" in caplog.text
    np.testing.assert_array_equal(model.user_factors, expected.user_factors)


@pytest.mark.parametrize(("fitted", "given"), [("dates", "digits"), ("digits", "dates"), ("digits", "ms")])
def test_times_that_cannot_be_compared_with_the_models_are_refused(fitted, given):
    model = recommender(epoch=1).fit(with_times_in(fitted, orders()))
    with pytest.raises(embedgpu.DataError, match="cannot be compared"):
        model.partial_fit(with_times_in(given, NEW_ITEM))
    assert "2-new" in model.partial_fit(with_times_in(fitted, NEW_ITEM)).item_ids


def test_times_that_count_steps_may_grow_by_any_factor():
    model = recommender(epoch=1).fit(orders().assign(date=1))
    assert "2-new" in model.partial_fit(NEW_ITEM.assign(date=50_000)).item_ids


@pytest.mark.parametrize(("earlier", "later"), [("ms", "s"), ("s", "digits")])
def test_a_folder_whose_files_count_time_differently_is_refused(earlier, later):
    Path("days").mkdir()
    with_times_in(earlier, orders()).to_csv("days/1.csv", index=False)
    with_times_in(later, NEW_ITEM).to_csv("days/2.csv", index=False)
    with pytest.raises(embedgpu.DataError, match=r"1\.csv.*2\.csv.*count time in different ways"):
        recommender(epoch=1).fit("days")


@pytest.mark.parametrize(("earlier", "later"), [("ms", "s"), ("s", "ns"), ("ns", "us")])
def test_one_table_that_mixes_units_of_time_is_refused(model, earlier, later):
    mixed = pd.concat([with_times_in(earlier, orders()), with_times_in(later, NEW_ITEM)])
    for read in (recommender(epoch=1).fit, model.partial_fit, hold_out_last):
        with pytest.raises(embedgpu.DataError, match="in different units"):
            read(mixed)


def test_a_count_that_grows_through_the_sizes_of_times_since_1970_is_read_in_order():
    rows = orders().assign(date=np.geomspace(1e3, 1e18, 2400).astype(np.int64))
    assert hold_out_last(rows[::-1])[1].sort_index().equals(rows[5::6])


def test_an_update_reads_its_table_as_the_fit_did():
    def renamed(table):
        return table.assign(date=table.date.dt.strftime("%d/%m/%Y")).set_axis(["who", "what", "when"], axis=1)

    model = recommender(recency=1).fit(renamed(orders()), user="who", item="what", time="when", time_format="%d/%m/%Y")
    model.save("model")
    rows = pd.concat([on_day(40, [(900, "1-1")]), on_day(8, [(900, "2-2")])])
    model = Recommender.load("model").partial_fit(renamed(rows))
    assert_same_answers(model.recommend(900), model.recommend("guest", ["2-2", "1-1"]))


def test_a_column_of_weights_that_the_fit_ignored_stays_ignored():
    """It is the parcel's."""
    model = recommender(epoch=1).fit(orders().assign(weight="2 kg"), weight=False)
    assert "2-new" in model.partial_fit(NEW_ITEM.assign(weight="3 kg")).item_ids


def test_a_stored_model_is_updated_like_the_one_in_memory():
    features = {"item_features": {item: f"aisle{item[0]}" for item in orders().sku}}
    features["user_features"] = {user: f"town{user % AISLES}" for user in range(400)}
    model = recommender(recency=0.5).fit(orders(), **features)
    model.save("model")
    copies = [model, Recommender.load("model", device="cpu"), pickle.loads(pickle.dumps(model))]
    for each in copies:
        each.partial_fit(NEW_ITEM, item_features={"2-new": "aisle2", "4-unsold": "aisle4"})
        np.testing.assert_array_equal(each.item_factors, model.item_factors)
        np.testing.assert_array_equal(each.user_factors, model.user_factors)
    assert aisles(model.similar_items("4-unsold", N=5)[0]) == {4}


@pytest.mark.parametrize("name", ["recommender_v1.npz", "release_0_2/recommender.npz", "recommender_v2.npz"])
def test_a_model_of_an_earlier_version_can_be_updated_and_saved(name):
    model = Recommender.load(FIXTURES / name, device="cpu")
    before, liked = model.item_factors, model.item_ids[:2].tolist()
    model.partial_fit([(f"guest {number}", item) for number in range(3) for item in [*liked, "brand new"]])
    assert np.vecdot(before, model.item_factors[:-1])[before.any(axis=1)].mean() > 0.95
    model.save("model")
    assert "brand new" in Recommender.load("model").recommend("someone", liked, N=100)[0]


def test_a_file_of_version_3_opens_whole():
    model = Recommender.load(FIXTURES / "recommender_v3.npz", device="cpu")
    assert (model.has_repeats, model.settings["recency"]) == (True, 1)
    model.partial_fit(on_day(9, [(0, "0-1")]), item_features={"3-new": "aisle3"}, user_features={"guest": "town2"})
    assert (aisles(model.recommend("guest", N=3)[0]), aisles(model.similar_items("3-new", N=3)[0])) == ({2}, {3})


def test_a_matrix_brings_new_rows_and_columns(model):
    of_matrix = recommender().fit(as_matrix(orders(), (400, 100)))
    users = [*range(2, 200, AISLES), 401, 401]
    day = sparse.csr_array((np.ones(len(users)), (users, [100] * (len(users) - 1) + [41])), (402, 101))
    of_matrix.partial_fit(day)
    assert set(of_matrix.similar_items(100, N=5)[0][1:] // 20) == set(of_matrix.recommend(401)[0] // 20) == {2}
    with pytest.raises(embedgpu.DataError, match="fitted on a table"):
        model.partial_fit(day)


def test_an_update_that_fails_leaves_the_model_as_it_was(model, stored):
    for call in (
        lambda: model.partial_fit(NEW_ITEM, item_features={"2-new": "words"}),
        lambda: model.partial_fit(NEW_ITEM.assign(weight=np.inf)),
        lambda: model.partial_fit_users([1, 1], [["0-1"], ["0-2"]]),
        lambda: model.partial_fit_items(["0-1", "0-1"], [[1], [2]]),
    ):
        with pytest.raises(embedgpu.DataError):
            call()
    assert pickle.dumps(model) == pickle.dumps(pickle.loads(stored))


def test_partial_fit_users_sets_whole_histories(model):
    before = model.item_factors
    model.partial_fit_users([0, "guest"], [["3-1", "3-2"], ["4-1", "4-2", "4-3"]])
    assert [aisles(model.recommend(user)[0]) for user in (0, "guest", 1)] == [{3}, {4}, {1}]
    assert len(model.recommend(0, N=200)[0]) == 98
    np.testing.assert_array_equal(model.item_factors, before)


def test_partial_fit_items_trains_only_those_items(device):
    model = recommender(device).fit(as_matrix(orders(), (400, 100)))
    before, owners = model.item_factors, np.zeros((2, 400))
    owners[0, 2:200:AISLES] = owners[1, 4:200:AISLES] = 1
    model.partial_fit_items([101, 7], sparse.csr_array(owners))
    np.testing.assert_array_equal(np.delete(model.item_factors[:100], 7, axis=0), np.delete(before, 7, axis=0))
    assert [set(model.similar_items(item, N=5)[0][1:] // 20) for item in (101, 7)] == [{2}, {4}]
    listed = model.recommend(np.arange(400), N=102)[0]
    np.testing.assert_array_equal((listed == 7).any(axis=1), owners[1] == 0)
    assert 100 not in listed
