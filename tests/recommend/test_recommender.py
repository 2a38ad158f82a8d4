"""`embedgpu.recommend`, on users who each keep to one genre of items."""

import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import embedgpu
from embedgpu.planning.defaults import settings_for_histories
from embedgpu.recommend import Recommender, hold_out_last

GENRES, PER_GENRE, USERS = 4, 15, 160
FIXTURE = Path(__file__).parents[1] / "fixtures" / "recommender_v1.npz"


def plays(seed=0):
    """Within a genre, items with lower numbers are more popular."""
    generator, chances = np.random.default_rng(seed), 1 / np.arange(2, PER_GENRE + 2)
    rows = [
        (f"user {user}", f"song:{user % GENRES}/{song}", moment)
        for user in range(USERS)
        for moment, song in enumerate(generator.choice(PER_GENRE, 6, replace=False, p=chances / chances.sum()))
    ]
    return pd.DataFrame(rows, columns=["user", "item", "time"]).sample(frac=1, random_state=seed)


def genres(items):
    return {int(item[5]) for item in np.ravel(items)}


def as_matrix(table):
    users, items = (
        table.user.str[5:].astype(int),
        table.item.str[5].astype(int) * PER_GENRE + table.item.str[7:].astype(int),
    )
    return sparse.csr_matrix((np.ones(len(table)), (users, items)))


def fitted(data=None, device="cpu", features=None, **keywords):
    model = Recommender(**{"dim": 16, "deterministic": True, "device": device} | keywords)
    return model.fit(plays() if data is None else data, item_features=features)


@pytest.fixture(scope="module")
def model():
    return fitted()


@pytest.mark.parametrize("loss", [None, "fullSoftmax"])
def test_it_recommends_the_popular_items_of_a_users_genre_that_the_user_lacks(device, loss, caplog):
    table = plays()
    model = fitted(table, device, loss=loss)
    assert "has no effect" not in caplog.text
    items, scores = model.recommend([f"user {user}" for user in range(USERS)], N=3)
    for user, best in enumerate(items):
        assert genres(best) == {user % GENRES}
        assert not set(best) & set(table.item[table.user == f"user {user}"])
    assert (np.diff(scores) <= 0).all()
    assert np.mean([int(item[7:]) for item in items[:, 0]]) < 4.5  # Among the items that a user lacks, the mean is 8.


@pytest.mark.parametrize(
    ("items", "on_gpu", "fixed", "is_full"),
    [
        (50_000, True, {}, True),
        (50_000, False, {}, False),
        (2000, True, {}, False),
        (1_000_000, True, {}, False),
        (50_000, True, {"neg_search_limit": 8}, False),
        (50_000, True, {"loss": "softmax"}, False),
        (2000, False, {"loss": "fullSoftmax"}, True),
    ],
)
def test_a_gpu_scores_every_item_of_a_large_catalogue_that_it_can_afford(items, on_gpu, fixed, is_full):
    settings = settings_for_histories(np.full(items, 20), on_gpu, fixed)
    assert (settings["loss"] == "fullSoftmax", "popularity" not in settings) == (is_full, is_full)


def test_a_gpu_takes_shorter_steps_only_if_it_takes_more():
    cpu, gpu, fixed = (
        settings_for_histories(np.full(2000, 20), *each) for each in [(0, {}), (1, {}), (1, {"epoch": 2})]
    )
    assert (gpu["epoch"], gpu["lr"], fixed["lr"]) == (4 * cpu["epoch"], cpu["lr"] / 4, cpu["lr"])


def test_the_factors_give_the_same_ranking_in_any_index_of_inner_products(model):
    items, scores = model.recommend(model.user_ids, N=8, filter_already_liked_items=False)
    products = model.user_factors @ model.item_factors.T
    np.testing.assert_allclose(scores, -np.sort(-products)[:, :8], atol=1e-5)
    assert (items[:, 0] == model.item_ids[products.argmax(axis=1)]).all()


@pytest.mark.parametrize(
    "form",
    [
        pa.Table.from_pandas,
        lambda table: table.to_dict("list"),
        lambda table: table.rename(columns={"user": "userId", "item": "item_id", "time": "timestamp"}).iloc[:, ::-1],
        lambda table: [(user, item, 3, time) for user, item, time in table.itertuples(index=False)],
        lambda table: pd.concat([table, pd.DataFrame({"user": ["user 1", None], "item": [None, "x"], "time": 0})]),
    ],
)
def test_every_form_of_a_table_gives_the_same_model(model, form):
    other = fitted(form(plays()))
    assert other.item_ids.tolist() == model.item_ids.tolist()
    np.testing.assert_array_equal(other.item_factors, model.item_factors)


def test_ids_keep_their_kind():
    names = [7, "7", 2**70, 1.5, ("a", 1)]
    model = fitted([(user, item) for user in range(20) for item in names if user % 5 != names.index(item)])
    assert model.item_ids.tolist() == [*names[1:], names[0]]
    assert [model.recommend(user)[0].tolist() for user in range(5)] == [[name] for name in names]
    with pytest.raises(embedgpu.DataError, match="Pickle this model"):
        model.save("model")
    assert not list(Path().iterdir())
    assert pickle.loads(pickle.dumps(model)).similar_items(("a", 1))[0][0] == ("a", 1)


def test_a_matrix_is_served_as_implicit_serves_it():
    matrix = as_matrix(plays())
    model = fitted(matrix)
    items, scores = model.recommend(5, matrix[5], N=4)
    assert (items.dtype, scores.dtype, set(items // PER_GENRE)) == (np.int32, np.float32, {1})
    assert model.recommend([4, 5], matrix[[4, 5]], N=4)[0][1].tolist() == items.tolist()
    assert model.recommend(5, matrix[5], N=3, filter_items=items[:1])[0].tolist() == items[1:].tolist()
    liked = matrix[5].indices[0]
    assert model.recommend(5, matrix[5], items=[liked, 0, items[0]])[0].tolist() == [items[0], 0, liked]
    items, users = model.similar_items(20, N=5)[0], model.similar_users(9, N=5)[0]
    assert (items[0], users[0], set(items // PER_GENRE), set(users % GENRES)) == (20, 9, {1}, {1})


def test_items_that_all_the_same_users_have_are_alike():
    halves = np.add.outer(np.arange(100), np.arange(100)) % 2 == np.eye(100)
    items, scores = fitted(sparse.csr_array(halves), dim=128).similar_items(np.arange(100), N=50)
    assert (items % 2 == np.arange(100)[:, None] % 2).all() and np.median(scores) > 0.95


def test_a_new_user_is_served_from_a_history_or_else_with_what_is_popular(model):
    history = ["song:2/0", "song:2/3", "never heard of"]
    items, _ = model.recommend("someone", history, N=5)
    assert genres(items) == {2} and not set(items) & set(history)
    assert genres(model.recommend("user 0", history, N=5, recalculate_user=True)[0]) == {2}
    assert genres(model.recommend("someone", {"song:2/0": 1, "song:3/0": 500}, N=3)[0]) == {3}
    items, shares = model.recommend("someone", N=4)
    counts = plays().item.value_counts()
    assert counts[items].tolist() == counts[:4].tolist() == pytest.approx(shares * USERS)


@pytest.mark.parametrize("form", [str, str.split])
def test_a_new_item_is_served_from_its_features(form):
    words = ["loud guitars", "quiet piano", "fast drums", "old choir"]
    features = {item: form(f"{words[int(item[5])]} track{item[7:]}") for item in plays().item}
    model = fitted(features=features | {"unplayed": form("quiet piano"), "blank": None})
    model.add_items({"later": form("Old choir")})
    for item, genre in (("unplayed", 1), ("later", 3)):
        assert genres(model.similar_items(item, N=5)[0][1:]) == {genre}
        assert item in model.recommend(f"user {genre}", N=PER_GENRE)[0]
    assert "blank" not in model.recommend("user 0", N=1000)[0]


def test_features_can_be_a_matrix():
    matrix, items = as_matrix(plays()), np.arange(GENRES * PER_GENRE + 1)
    features = sparse.csr_array((np.ones(len(items)), (items, items // PER_GENRE % GENRES)))
    assert set(fitted(matrix, features=features).similar_items(items[-1], N=5)[0][1:] // PER_GENRE) == {0}


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_stored_model_places_new_rows_of_features_whatever_their_scale_and_unknown_columns(scale):
    items = np.arange(GENRES * PER_GENRE)
    features = sparse.csr_array((np.ones(len(items)), (items, 10**6 * (items // PER_GENRE))))
    fitted(as_matrix(plays()), features=features).save("model")
    model, new = Recommender.load("model"), len(items)
    model.add_items(sparse.csr_array(([scale] * 3, ([new, new, new + 1], [10**6, 2**30, 5]))))
    assert set(model.similar_items(new, N=5)[0][1:] // PER_GENRE) == {1}
    assert not model.item_factors[new + 1].any()
    with pytest.raises(embedgpu.DataError, match="the form that those of `fit` had"):
        model.add_items({new + 2: "words"})


def test_a_file_of_version_1_places_rows_of_features_as_its_release_did():
    model = Recommender.load(FIXTURE.with_name("recommender_matrix_v1.npz"))
    model.add_items(sparse.csr_array(([1, 2, 3, 1], ([10, 10, 11, 11], [10, 7, 2, 11]))))
    np.testing.assert_allclose(model.item_factors[10:], [[0.91287, -0.40826], [-0.89070, -0.45459]], atol=1e-4)


def test_evaluation_counts_each_users_last_item():
    training, last = hold_out_last(plays())
    assert (len(training), set(last.time)) == (5 * USERS, {5})
    model = fitted(training)
    ranks = [
        model.recommend(user, N=100)[0].tolist().index(item) + 1
        for user, item in zip(last.user, last.item, strict=True)
    ]
    recall, ndcg = np.mean([(1, 1 / np.log2(rank + 1)) if rank <= 5 else (0, 0) for rank in ranks], axis=0)
    scores, lists = model.evaluate(last, k=5), model.recommend(last.user, N=5)[0]
    counts = training.item.value_counts()[model.item_ids[::-1]].sort_values(ascending=False, kind="stable")
    popular = [counts.drop(training.item[training.user == user]).index[:5] for user in last.user]
    expected = {"recall": recall, "ndcg": ndcg, "hit_rate": recall, "users": USERS}
    expected["mrr"] = np.mean([1 / rank if rank <= 5 else 0 for rank in ranks])
    expected["coverage"] = len(set(lists.ravel())) / len(model.item_ids)
    expected["popular_recall"] = np.mean([item in listed for item, listed in zip(last.item, popular, strict=True)])
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["popular_hit_rate"] == scores["popular_recall"] > scores["popular_ndcg"] > scores["popular_mrr"] > 0
    assert recall > 0.5
    assert model.evaluate([("user 0", "never heard of")])["recall"] == 0


def test_files_and_pickles_keep_everything():
    model = fitted(features={item: f"genre{item[5]}" for item in plays().item})
    model.save("model")
    model.save(buffer := io.BytesIO())
    copies = (
        Recommender.load("model.npz"),
        Recommender.load(io.BytesIO(buffer.getvalue())),
        pickle.loads(pickle.dumps(model)),
    )
    for each in (model, *copies):
        each.add_items({"new": "genre2"})
    for copy in copies:
        assert copy.settings == model.settings
        for actual, expected in zip(copy.recommend("user 2", N=12), model.recommend("user 2", N=12), strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_a_file_of_version_1_opens():
    model = Recommender.load(FIXTURE)
    model.add_items({"new": "genre2"})
    assert genres(model.recommend("user 3", N=3)[0]) == {3}
    assert genres(model.similar_items("new", N=4)[0][1:]) == {2}


@pytest.mark.parametrize("content", [b"", b"text", FIXTURE.read_bytes()[:3000]], ids=len)
def test_a_damaged_file_is_named(content):
    Path("model.npz").write_bytes(content)
    with pytest.raises(embedgpu.ModelFileError, match=r"model\.npz"):
        Recommender.load("model")


def test_implicits_names_for_settings_are_taken(caplog):
    heard = []
    model = Recommender(factors=8, iterations=3, random_state=1, use_gpu=False, loss="hinge")
    model.fit(plays(), callback=lambda *arguments: heard.append(arguments[0]))
    assert (model.item_factors.shape[1], heard, model.settings["seed"]) == (8, [0, 1, 2], 1)
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: Recommender(regularization=0.1), "no parameter 'regularization'"),
        (lambda model: Recommender().recommend(0), "not been fitted"),
        (lambda model: fitted([("a", "x"), ("b", "y")]), "No user has two items"),
        (lambda model: fitted([]), "Each row must be"),
        (lambda model: fitted(plays()[:0]), "No user has two items"),
        (lambda model: fitted(7), "a sparse matrix, a table or rows, not int"),
        (lambda model: fitted(plays().assign(weight=np.nan)), "must be finite"),
        (lambda model: fitted(plays().assign(weight="many")), "must be numbers"),
        (lambda model: Recommender().fit(plays(), item="song"), "no column 'song'"),
        (lambda model: model.recommend(["user 0", "user 1"], [["song:0/0"]]), "one row for each of the 2 ids"),
        (lambda model: model.recommend("user 0", N=-1), "N must be"),
        (lambda model: model.add_items({"new": "words"}), "fitted with item_features"),
    ],
)
def test_mistakes_are_named(model, call, message):
    with pytest.raises(embedgpu.EmbedGPUError, match=message):
        call(model)
