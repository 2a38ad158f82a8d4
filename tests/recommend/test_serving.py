"""A `Recommender`'s lists: filters, repeat purchases, batches and reasons."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from shop import assert_same_answers, on_day, orders, recommender

import embedgpu
from embedgpu.config.settings import Settings
from embedgpu.recommend import catalogue, hold_out_last, screening, serving

USERS = [3, 0, 11, "guest"]
OF_EACH = {3: ["3-1", "3-2", "3-7", "0-4", "3-9"], 0: ["0-1", "0-5", "3-1"], 11: [], "guest": ["1-1", "2-2", "4-4"]}


@pytest.fixture(scope="module")
def model():
    return recommender(recency=0.5).fit(orders())


def whole_list(model, user, **keywords):
    return model.recommend(user, N=1000, **keywords)[0].tolist()


@pytest.mark.parametrize(
    "form",
    [
        dict,
        pd.Series,
        lambda lists: list(lists.values()),
        lambda lists: pd.DataFrame(
            [(user, item) for user in lists for item in lists[user]], columns=["customer_id", "sku"]
        ),
    ],
)
def test_each_user_has_filters_of_their_own(model, form, monkeypatch):
    monkeypatch.setattr(serving, "_USERS_AT_ONCE", 3)
    banned, allowed = (model.recommend(USERS, N=30, **{name: form(OF_EACH)})[0] for name in ("filter_items", "items"))
    for row, user in enumerate(USERS):
        ranking = whole_list(model, user)
        assert banned[row].tolist() == [item for item in ranking if item not in OF_EACH[user]][:30]
        assert [item for item in allowed[row] if item] == [item for item in ranking if item in OF_EACH[user]]


def test_a_matrix_filters_by_its_rows(device):
    table = orders()
    matrix = sparse.csr_array((np.ones(len(table)), (table.customer_id, pd.factorize(table.sku)[0])))
    model = recommender(device, epoch=2).fit(matrix)
    best = model.recommend([5, 6], N=2)[0]
    firsts = sparse.csr_array(([1, 1], ([0, 1], best[:, 0])), (2, 100))
    assert model.recommend([5, 6], N=1, filter_items=firsts)[0].tolist() == best[:, 1:].tolist()
    assert model.recommend([5, 6], N=2, items=firsts)[0].tolist() == [[best[0, 0], -1], [best[1, 0], -1]]


def test_allowed_items_go_together_with_filters(model):
    stock = [f"{aisle}-{place}" for aisle in (0, 3) for place in range(10)]
    for banned, of_user in ((OF_EACH, OF_EACH[3]), (["3-0"], ["3-0"])):
        listed = model.recommend(USERS, N=20, items=stock, filter_items=banned)[0][0]
        assert [item for item in listed if item] == [
            item for item in whole_list(model, 3) if item in stock and item not in of_user
        ]


def test_one_user_gets_the_row_that_a_batch_gives(model):
    items, scores = model.recommend(USERS, N=25, filter_items=["3-1", "unknown"])
    for row, user in enumerate(USERS):
        assert_same_answers(model.recommend(user, N=25, filter_items=["3-1", "unknown"]), (items[row], scores[row]))


def test_batches_hold_every_list(model, monkeypatch, caplog):
    monkeypatch.setattr(serving, "_USERS_AT_ONCE", 70)
    users, *found = map(np.concatenate, zip(*model.recommend_in_batches(4), strict=True))
    assert users.tolist() == model.user_ids.tolist()
    assert_same_answers(found, model.recommend(users, N=4))
    items, *found = map(np.concatenate, zip(*model.neighbours_in_batches(4), strict=True))
    assert_same_answers(found, [each[:, 1:] for each in model.similar_items(items, N=5)])
    owned = orders().sku[0]
    _, listed, _ = next(model.recommend_in_batches(items=[owned, "4-4", "never sold"]))
    assert listed[0].tolist() == ["4-4", None] and "does not know 1 of the 3" in caplog.text


def test_what_users_come_back_to_is_listed_again_and_nothing_else(device):
    """Every user has bought a fridge once, and milk on most days. Every third user also keeps buying tea."""
    usual = [on_day(day, [(user, "milk") for user in range(400)]) for day in (0, 1, 2, 4, 6)]
    usual += [on_day(day, [(user, "tea") for user in range(0, 400, 3)]) for day in (0, 2, 5)]
    earlier, last = hold_out_last(pd.concat([orders(), *usual, on_day(5, [(user, "fridge") for user in range(400)])]))
    model = recommender(device).fit(earlier)
    lists = model.recommend(np.arange(400), N=6, filter_already_liked_items=False)[0]
    assert model.has_repeats and set(lists[:, 0]) == {"milk"} and set(lists[::3, 1]) == {"tea"}
    owned = set(orders().set_index(["customer_id", "sku"]).index)
    assert "fridge" not in lists and not owned & {(user, item) for user in range(400) for item in lists[user]}
    assert "milk" not in model.recommend(np.arange(400))[0]
    assert "milk" not in whole_list(model, 0, filter_already_liked_items=False, filter_items=["milk"])
    assert model.evaluate(last, k=1, filter_already_liked_items=False)["hit_rate"] == 1


def test_repeats_are_ranked_alike_however_the_users_are_divided_among_threads(monkeypatch):
    model = recommender(epoch=2).fit(pd.concat([orders(), orders().assign(date=pd.Timestamp("2024-03-01"))[::2]]))
    keywords = {"N": 30, "filter_already_liked_items": False, "filter_items": OF_EACH}
    together = model.recommend(USERS, **keywords)
    monkeypatch.setattr(serving, "_USERS_FOR_A_THREAD", 1)
    assert model.has_repeats
    assert_same_answers(model.recommend(USERS, **keywords), together)


def test_scored_pairs_are_ranked_whatever_their_signs():
    scores = np.array([-1, 0.0, 2, -0.0, -np.inf, 1e-40, -3, np.inf, -1e-40], np.float32)
    best = catalogue.Best.among(np.tile([2, 0], 9), np.repeat(np.arange(9), 2), np.repeat(scores, 2), queries=3, k=8)
    assert best.numbers.tolist() == [[7, 2, 5, 1, 3, 8, 0, 6], [-1] * 8, [7, 2, 5, 1, 3, 8, 0, 6]]


def test_two_lines_of_one_order_are_no_repeat():
    assert not recommender(epoch=1).fit(pd.concat([orders(), orders()])).has_repeats


def test_the_reasons_for_a_score_add_up_to_it(model):
    (item,), (score,) = model.recommend(3, N=1)
    total, reasons, weights = model.explain(3, itemid=item)
    assert {reason for reason, _ in reasons} == set(orders().query("customer_id == 3").sku)
    assert total == pytest.approx(score, abs=1e-5) == sum(part for _, part in reasons)
    assert reasons == sorted(reasons, key=lambda reason: -reason[1])
    assert model.explain(3, None, item, user_weights=weights, N=2) == (total, reasons[:2], weights)
    assert [reason for reason, _ in model.explain("guest", ["1-1", "2-2"], "1-5")[1]] == ["1-1", "2-2"]
    with pytest.raises(embedgpu.DataError, match="does not know the item"):
        model.explain(3, itemid="unknown")


def test_explain_takes_the_matrix_of_all_users_as_implicit_does():
    matrix = sparse.csr_array(np.add.outer(np.arange(30), np.arange(12)) % 3 == 0)
    model = recommender(epoch=2).fit(matrix)
    assert model.explain(4, matrix, 5) == model.explain(4, matrix[[4]], 5) == model.explain(4, itemid=5)


@pytest.mark.parametrize("dim", [1, 7, 128, 3000])
@pytest.mark.parametrize("spread", [1e-3, 1])
def test_the_screen_loses_nothing_even_among_vectors_that_it_cannot_tell_apart(monkeypatch, dim, spread):
    monkeypatch.setattr(screening, "_NUMBERS_FOR_A_THREAD", 100 * dim)
    generator = np.random.default_rng(dim)
    vectors = np.sign(generator.normal(size=dim)) + spread * generator.standard_t(3, (300, dim))
    vectors = vectors.astype(np.float32)
    vectors[7], vectors[20:30] = 0, vectors[19]
    held = catalogue.Catalogue(vectors, Settings(device="cpu"))
    for query in vectors[10 : 10 + 4 * catalogue.QUERIES_BEFORE_SCREEN]:
        k, banned = generator.choice([1, 10, 400]), generator.integers(300, size=20)
        scores = np.vecdot(vectors, query)
        expected = [row for row in np.argsort(scores, kind="stable")[::-1] if row != 7 and row not in banned][:k]
        (found,) = held.best(query[None], k, banned).numbers
        assert found[found >= 0].tolist() == expected


def test_the_screen_lets_few_through():
    vectors = np.random.default_rng(0).normal(size=(5000, 64)).astype(np.float32)
    assert 10 <= len(screening.Screen.of(vectors, threads=1).candidates(vectors[0], 10, np.arange(3))) < 30
