"""Every form of a `Recommender`'s tables and arguments is read rightly, or is refused with its cause."""

import gzip
import io
import json
import pickle
import subprocess
import sys
import zipfile
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse

import embedgpu
from embedgpu.recommend import Recommender, hold_out_last

# Even users have three of the items 100 to 104, and odd ones three of 110 to 114.
ROWS = [(user, 100 + 10 * (user % 2) + (user // 2 + day) % 5) for user in range(60) for day in range(3)]
PLAYS = pd.DataFrame(ROWS, columns=["user", "item"])
MATRIX = sparse.csr_array((np.ones(len(ROWS)), (PLAYS.user, PLAYS.item - 100)))
FIXTURE = Path(__file__).parents[1] / "fixtures" / "recommender_v2"


def fitted(data=ROWS, **keywords):
    return Recommender(dim=8, deterministic=True, device="cpu").fit(data, **keywords)


@pytest.fixture(scope="module")
def model():
    return fitted()


@pytest.fixture(scope="module")
def of_matrix():
    return fitted(MATRIX)


def written(name, table=PLAYS, **options):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pandas(table), name)
    elif name.endswith(".jsonl"):
        table.to_json(name, orient="records", lines=True)
    else:
        table.to_csv(name, **{"index": False} | options)
    return name


def polars(table):
    return pytest.importorskip("polars").from_pandas(table)


def assert_same_found(actual, expected):
    assert actual[0].tolist() == expected[0].tolist()
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-6)


TABLES = {
    "CSV": lambda: (written("t.csv.gz", index=True), {}),
    "TSV": lambda: (Path(written("t.tsv", sep="\t", encoding="utf-16")), {}),
    "no header": lambda: (written("t.dat", sep=";", header=False), {"header": False}),
    "JSON Lines": lambda: (written("t.jsonl"), {}),
    "Parquet": lambda: (written("t.parquet"), {}),
    "Polars": lambda: (polars(PLAYS).lazy(), {}),
    "ratings between": lambda: (pd.DataFrame({"userId": PLAYS.user, "rating": 3, "movieId": PLAYS.item}), {}),
    "items first": lambda: ({"Product ID": PLAYS.item, "customer_id": PLAYS.user}, {}),
    "one column left": lambda: (pd.DataFrame({"tune": PLAYS.item, "rating": 1, "user": PLAYS.user}), {}),
    "given": lambda: (pd.DataFrame({"user": PLAYS.item, "item": PLAYS.user}), {"user": "item", "item": "user"}),
    "nested": lambda: ([{"by": {"id": user}, "item": item} for user, item in ROWS], {"user": "by.id"}),
    "unnamed": lambda: (pd.DataFrame(ROWS), {}),
    "an index": lambda: (PLAYS.set_index("user"), {}),
    "named tuples": lambda: (PLAYS[["item", "user"]].itertuples(), {}),
    "records": lambda: (PLAYS.to_dict("records"), {}),
    "an array": lambda: (np.array(ROWS), {}),
    "rows in another order": lambda: ([row[::-1] for row in ROWS], {"user": 1, "item": 0}),
    "floats with a gap": lambda: (pd.concat([PLAYS, pd.DataFrame({"user": [1], "item": [np.nan]})]), {}),
    "lists by user": lambda: (PLAYS.groupby("user").item.agg(list), {}),
    "a column of lists": lambda: (written("t.parquet", PLAYS.groupby("user").item.agg(list).reset_index()), {}),
    "a dictionary by user": lambda: (PLAYS.groupby("user").item.agg(list).to_dict(), {}),
    "counts by pair": lambda: (PLAYS.groupby(["user", "item"], sort=False).size(), {}),
}


@pytest.mark.parametrize("form", TABLES)
def test_every_form_of_interactions_gives_the_same_model(model, form):
    table, keywords = TABLES[form]()
    other = fitted(table, **keywords)
    assert (other.user_ids.tolist(), other.item_ids.tolist()) == (model.user_ids.tolist(), model.item_ids.tolist())
    np.testing.assert_array_equal(other.item_factors, model.item_factors)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_pivot_table_is_a_matrix_with_ids(model, transposed):
    pivot = PLAYS.assign(n=1).pivot(index="user", columns="item", values="n")
    other = fitted(pivot.T if transposed else pivot)
    for user in range(4):
        assert set(other.recommend(user)[0]) == set(model.recommend(user)[0])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (PLAYS.set_axis(["who", "what"], axis=1), "user= and item="),
        (PLAYS.set_axis(["user", "rating"], axis=1), "item="),
        (PLAYS.assign(user_id=1), "'user' and 'user_id' could each"),
        ({"who": [1, 1], "what": [2, 3]}, "user= and item="),
        ([namedtuple("Row", "what who")(2, 1)], "user= and item="),
        ([("user", "item"), *ROWS], "header"),
        (MATRIX.toarray(), "csr_array"),
        (MATRIX.toarray()[:, :4].tolist(), "csr_array"),
        (pd.DataFrame(MATRIX.toarray()), "csr_array"),
        (np.random.default_rng(0).integers(1, 6, (60, 4)), "csr_array"),
        (pd.crosstab(PLAYS.user, PLAYS.item, margins=True), "totals"),
        (PLAYS.assign(user=PLAYS.user + 1.5e18), "too large to be exact"),
        (np.array(ROWS) + 1.5e18, "too large to be exact"),
    ],
    ids=range(13),
)
def test_what_is_unclear_is_refused(table, message):
    with pytest.raises(embedgpu.DataError, match=message):
        fitted(table)


@pytest.mark.parametrize("first", [1_500_000_000_000_000_000, 2**63 + 5])
def test_large_ids_beside_a_gap_stay_exact(first):
    users, items = [first + user for user, _ in ROWS] + [None], [item for _, item in ROWS] + [100]
    arrow = pa.table({"user": pa.array(users, pa.uint64()), "item": items})
    frame = pd.DataFrame({"user": pd.array(users, "UInt64"), "item": items})
    pq.write_table(arrow, "t.parquet")
    Path("t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in arrow.to_pylist()))
    for table in arrow, frame, arrow.to_pydict(), "t.parquet", "t.jsonl", written("t.csv", frame):
        earlier, last = hold_out_last(table)
        model = fitted(earlier)
        assert model.user_ids.tolist() == list(range(first, first + 60))
        assert model.evaluate(last, k=3)["recall"] > 0.9
    assert_same_found(model.recommend(frame.user[[0, 3]]), model.recommend([first, first + 1]))


def test_a_file_gives_the_histories_that_convert_makes_of_it(cli):
    lines = ["Plays of 2024", "", "Song;Day;User ID", "b;10/1/2024;007", "a;9/30/2024;007", ";9/30/2024;7"]
    lines += ["c;9/29/2024;7", '"a";1/15/2024;7']
    Path("t.csv.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    cli("convert t.csv.gz -groupBy user_id -labels song -orderBy day -output t.txt")
    earlier, last = hold_out_last("t.csv.gz", time="day")
    assert earlier["User ID"].to_pylist() == last["User ID"].to_pylist() == ["007", "7"]
    histories = [list(pair) for pair in zip(earlier["Song"].to_pylist(), last["Song"].to_pylist(), strict=True)]
    assert histories == [line.replace("__label__", "").split() for line in Path("t.txt").read_text().splitlines()]


def last_of(times, name="time", **keywords):
    table = pd.DataFrame({"user": "a", "item": ["late", "early"], name: times[::-1]})
    return hold_out_last(table, **keywords)[1].item.item()


@pytest.mark.parametrize(
    "times",
    [
        ["9/30/2024", "10/1/2024"],
        ["9", "10"],
        ["2024-01-01T10:00+09:00", "2024-01-01T05:00+00:00"],
        pd.array([2**60, 2**60 + 1], "Int64"),
        pd.to_datetime([2**60, 2**60 + 1]),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("name", ["time", "datetime", "Date"])
def test_times_sort_as_times(times, name):
    assert last_of(times, name) == "late"


def test_times_that_are_unclear_are_refused_until_a_keyword_settles_them():
    with pytest.raises(embedgpu.DataError, match="time_format"):
        last_of(["2/1/2024", "1/2/2024"])
    assert last_of(["2/1/2024", "1/2/2024"], time_format="%d/%m/%Y") == "late"
    for name, times in ("bought_at", [1, 2]), ("x", ["1/2/2024", "1/30/2024"]), ("x", pd.to_datetime([1, 2])):
        with pytest.raises(embedgpu.DataError, match=f"time='{name}'"):
            last_of(times, name)
        assert (last_of(times, name, time=name), last_of(times, name, time=False)) == ("late", "early")
        assert last_of(times[::-1], name) == "early"  # The rows are in its order.


def test_an_index_of_times_is_not_overlooked():
    table = PLAYS[:3].set_index(pd.to_datetime([3, 2, 1]))
    with pytest.raises(embedgpu.DataError, match="time='index'"):
        hold_out_last(table)
    assert hold_out_last(table, time="index")[1].item.tolist() == [100]


def test_tuples_are_rows_however_often_they_repeat():
    assert fitted([(0, 0), (0, 1), (1, 0), (1, 2)] * 9).item_ids.tolist() == [0, 1, 2]


def test_a_time_beside_a_date_is_the_time_of_day():
    table = {"user": [1] * 3, "item": [*"cba"], "time": ["9:00", "8:00", "23:00"], "date": ["2024-01-02"] * 2}
    table["date"].append("2024-01-01")
    assert hold_out_last(table)[1]["item"].tolist() == ["c"]


@pytest.mark.parametrize("form", [np.array, list, iter, lambda rows: polars(PLAYS), lambda rows: pa.table(PLAYS)])
def test_the_parts_of_a_table_can_be_fitted_and_evaluated(form):
    earlier, last = hold_out_last(form(ROWS))
    assert (len(earlier), fitted(earlier).evaluate(last)["users"]) == (120, 60)


def test_the_parts_of_a_file_keep_the_order_of_its_columns():
    path = written("ratings.tsv", PLAYS.assign(rating=5, time=-PLAYS.index), sep="\t", header=False)
    earlier, last = hold_out_last(path, header=False, time=4)
    assert (last.column_names, last["2"][0].as_py()) == (["1", "2", "3", "4"], 100)
    assert fitted(earlier, weight=3).evaluate(last, k=3)["recall"] > 0.9


def test_json_lines_with_objects_can_be_split():
    nested = pd.DataFrame({"by": [{"id": user} for user in PLAYS.user], "item": PLAYS.item, "shop": "main"})
    earlier, last = hold_out_last(written("t.jsonl", nested), user="by.id")
    assert last.to_pylist()[0] == {"by.id": 0, "item": 102, "shop": "main"}
    assert fitted(earlier, user="by.id").evaluate(last)["users"] == 60


def test_the_columns_that_fit_was_given_serve_later_tables(model):
    table = PLAYS.set_axis(["who", "what"], axis=1)
    fitted(table, user="who", item="what").save("m")
    loaded = Recommender.load("m")
    assert_same_found(loaded.recommend([900], table[:3].assign(who=900)), model.recommend([900], [PLAYS.item[:3]]))
    assert loaded.evaluate(pd.DataFrame({"what": [103], "who": [0]}), k=2)["recall"] == 1


NEW = pd.DataFrame({"user": [901, 900, 900, 901, 5], "item": [110, 100, 101, 111, 104]})
HISTORIES = {
    "a table": lambda: NEW,
    "Arrow": lambda: pa.table(NEW),
    "columns": lambda: NEW.to_dict("list"),
    "records": lambda: NEW.to_dict("records"),
    "a file": lambda: written("new.csv", NEW),
    "rows": lambda: list(NEW[:4].itertuples(index=False, name=None)),
    "a pivot table": lambda: pd.crosstab(NEW.user, NEW.item),
    "a dictionary": lambda: {901: {110, 111}, 900: {100: 1, 101: 1}},
    "from JSON": lambda: {"901": ["110", "111"], "900": ["100", "101"]},
    "a Series": lambda: pd.Series({901: [110, 111], 900: [100, 101]}),
    "groups": lambda: NEW.groupby("user").item.agg(list),
    "an index with repeats": lambda: NEW.set_index("user").item,
}


@pytest.mark.parametrize("form", HISTORIES)
def test_histories_go_to_the_users_that_they_name(model, form):
    expected = model.recommend([900, 901], [[100, 101], [110, 111]])
    assert_same_found(model.recommend([900, 901], HISTORIES[form]()), expected)
    if form != "rows":
        assert_same_found(model.recommend(901, HISTORIES[form]()), model.recommend(901, [110, 111]))


@pytest.mark.parametrize("form", [np.array, iter, pd.Series, pa.array, tuple])
def test_histories_without_names_go_by_place(model, form):
    histories = [[100, 101], [110, 111]]
    assert_same_found(model.recommend(iter([900, 901]), form(histories)), model.recommend([900, 901], histories))


def test_a_user_whom_a_table_leaves_out_keeps_the_history_of_fit(model):
    assert_same_found(model.recommend([2, 3], NEW), model.recommend([2, 3]))


@pytest.mark.parametrize(
    "history",
    [
        pd.Series({100: 9, 110: 1}),
        pd.Series([100] * 9 + [110]).value_counts(),
        pd.DataFrame({"weight": [9, 1], "item": [100, 110]}),
        pd.DataFrame({"item": [100] * 9 + [110]}),
        {"100": 9, 110.0: 1, 111: 0},
    ],
    ids=range(5),
)
def test_one_history_can_have_weights(model, history):
    assert_same_found(model.recommend(900, history), model.recommend(900, {100: 9, 110: 1}))


IDS = [
    103,
    "103",
    np.array(103),
    {103},
    ["103", None],
    np.array([[103.0]]),
    pd.Series([103], [101], name="item"),
    pd.Series([103, 103]).value_counts(),
    pd.DataFrame({"reason": ["recalled"], "item_id": [103]}),
    {103: "recalled"},
    pd.Series({103: "recalled"}),
    pd.Series({103: True, 104: False}),
    pa.array([103]),
    pa.scalar(103),
]


@pytest.mark.parametrize("blocked", IDS, ids=range(len(IDS)))
def test_a_blocked_item_is_not_served(model, blocked):
    assert_same_found(model.recommend(0, filter_items=blocked), model.recommend(0, filter_items=[103]))
    assert 103 not in [*model.recommend(0, filter_items=blocked)[0], *model.similar_items(100, filter_items=blocked)[0]]


def test_ids_of_another_type_find_the_same_user(model):
    for user in "7", 7.0, np.array(7), b"7":
        assert_same_found(model.recommend(user), model.recommend(7))
    assert model.recommend(0, items="103")[0].tolist() == [103]
    assert model.recommend(0, items=[])[0].tolist() == []
    assert model.recommend([])[0].shape == (0, 10)


def test_the_users_of_a_new_item_can_be_a_table(model):
    table = pd.DataFrame({"item": [7, 8, 7], "user": [0, 1, 2]})
    by_list = model.similar_items([8, 7], recalculate_item=True, item_users=[[1], [0, 2]])
    assert_same_found(model.similar_items([8, 7], recalculate_item=True, item_users=table), by_list)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table, matrix: matrix.recommend(0, MATRIX.toarray()[0]), "dense matrix"),
        (lambda table, matrix: matrix.recommend([0, 1], MATRIX.toarray()[:2]), "dense matrix|could be rows"),
        (lambda table, matrix: matrix.recommend(0, filter_items=np.arange(15) == 3), "True and False"),
        (lambda table, matrix: matrix.recommend(0, MATRIX[[0]][:, :9]), "each of the model's 15 items"),
        (lambda table, matrix: matrix.recommend(0, sparse.csr_array((1, 60))), "each of the model's 15 items"),
        (lambda table, matrix: matrix.recommend([1, 0], pd.Series([[1], [2]])), "to_dict"),
        (lambda table, matrix: matrix.recommend(0, pd.Series({1: 2, 3: 4})), "to_dict"),
        (lambda table, matrix: matrix.recommend([0, 1], [(0, 2), (1, 3)]), "could be rows"),
        (lambda table, matrix: matrix.evaluate(MATRIX.T), "15 rows"),
        (lambda table, matrix: table.recommend(0, sparse.csr_array((1, 10))), "fitted on a table"),
        (lambda table, matrix: table.recommend(900, [(100, 3), (101, 1)]), "flat list"),
        (lambda table, matrix: table.recommend([900, 901], {100: 1, 101: 1}), "none of them is asked about"),
        (lambda table, matrix: table.recommend([0, 1], filter_items=[[103], [113], [104]]), "each of the 2 ids"),
        (lambda table, matrix: table.similar_items([100, 101], filter_items={100: [103]}), "holds lists"),
        (lambda table, matrix: table.similar_items([100, 101], filter_items=NEW), "every user alike"),
        (lambda table, matrix: table.recommend(900, PLAYS[:3]), "none of them is asked about"),
        (lambda table, matrix: table.evaluate([(103, 0)]), "no held-out row has"),
        (lambda table, matrix: table.recommend(NEW), "userid must be"),
        (lambda table, matrix: table.recommend(900, {100: "a lot"}), "must be numbers"),
        (lambda table, matrix: table.evaluate(NEW, k=2.5), "k must be"),
        (lambda table, matrix: fitted(item_features=sparse.eye_array(10)), "10 rows of item_features"),
        (lambda table, matrix: fitted(item_features=pd.Series(["jazz"] * 10)), "10 rows of item_features"),
        (lambda table, matrix: fitted(item_features=pd.DataFrame({"genre": ["jazz"]})), "column of items"),
        (lambda table, matrix: Recommender(dim=8, factors=16), "the same setting"),
    ],
    ids=range(24),
)
def test_an_argument_that_could_be_misread_is_refused(model, of_matrix, call, message):
    with pytest.raises(embedgpu.EmbedGPUError, match=message):
        call(model, of_matrix)


def test_an_unknown_id_is_our_error_and_implicits(model):
    for call in lambda: model.recommend(0, items=[7]), lambda: model.similar_items(7), lambda: model.similar_users(77):
        with pytest.raises(IndexError, match="does not know") as caught:
            call()
        assert isinstance(caught.value, embedgpu.DataError)


def test_nothing_is_similar_to_an_item_without_interactions(of_matrix):
    assert len(of_matrix.similar_items(7)[0]) == 0


def test_an_item_that_was_bought_and_then_disliked_is_filtered():
    model = fitted([(*row, 1) for row in ROWS] + [(0, 103, 1), (0, 103, -1)])
    assert 103 not in model.recommend(0)[0]
    assert 104 not in model.recommend(900, pd.DataFrame({"item": [100, 104, 104], "weight": [1, 2, -2]}))[0]


@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
def test_a_generator_gives_the_seed(generator):
    seeds = [Recommender(random_state=generator(n), epoch=0).fit(ROWS).settings["seed"] for n in (1, 1, 2)]
    assert seeds[0] == seeds[1] != seeds[2]


ITEMS = [*range(100, 105), *range(110, 115), 200, 210]
IS_ODD = {item: item // 10 % 2 for item in ITEMS}
CATALOGUE = pd.DataFrame({"genre": [["metal", "jazz"][odd] for odd in IS_ODD.values()], "item": ITEMS})
FEATURES = {
    "attributes": lambda: CATALOGUE.set_index("item").to_dict("index"),
    "swapped values": lambda: {item: {"a": "ny"[odd], "b": "yn"[odd]} for item, odd in IS_ODD.items()},
    "weights of tags": lambda: {item: {"jazz": odd, "metal": 1 - odd} for item, odd in IS_ODD.items()},
    "prices": lambda: {item: {"price": 100**odd * (1 + item / 1000)} for item, odd in IS_ODD.items()},
    "vectors": lambda: {item: [odd, 1 - odd, 0] for item, odd in IS_ODD.items()},
    "keys from JSON": lambda: dict(zip(map(str, ITEMS), CATALOGUE.genre, strict=True)),
    "a table": lambda: CATALOGUE,
    "columns": lambda: CATALOGUE.to_dict("list"),
    "an index": lambda: CATALOGUE.set_index("item"),
    "a file": lambda: written("items.csv", CATALOGUE.rename(columns={"item": "id", "genre": "artist"})),
    "several rows": lambda: pd.concat([CATALOGUE, CATALOGUE.assign(genre="music")]).set_index("item").genre,
}


@pytest.mark.parametrize("form", FEATURES)
def test_new_items_are_placed_by_features_of_every_form(form):
    model = fitted(item_features=FEATURES[form]())
    assert len(model.item_ids) == len(ITEMS)
    items, scores = model.recommend([0, 1], items=[200, 210])
    assert items.astype(int).tolist() == [[200, 210], [210, 200]] and (scores[:, 0] > scores[:, 1] + 0.3).all()


def test_held_out_rows_that_the_history_has_are_counted_and_left_out(caplog):
    earlier, last = hold_out_last(PLAYS)
    model = fitted(earlier)
    assert model.evaluate(pd.concat([earlier[:7], last]), k=2) == model.evaluate(last, k=2) | {"already_seen": 7}
    assert "left out 7 of 67" in caplog.text
    with pytest.raises(embedgpu.DataError, match="every held-out item is in its user's history"):
        model.evaluate(earlier)


def test_a_matrix_and_lists_need_no_pyarrow():
    script = (
        "import sys, numpy, scipy.sparse; from embedgpu.recommend import Recommender\n"
        "model = Recommender(dim=8, device='cpu').fit(scipy.sparse.csr_array(numpy.tri(5)))\n"
        "model.recommend([0, 9], [[1], [2]], filter_items=[3]); model.recommend(1); assert 'pyarrow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def contents(model):
    state = model.__getstate__()
    return {name: value.tobytes() if isinstance(value, np.ndarray) else value for name, value in state.items()}


def test_any_flipped_bit_of_a_file_is_noticed_or_changes_nothing():
    """Most of the sample lies in the members' headers and in the archive's list of contents."""
    whole = FIXTURE.with_suffix(".npz").read_bytes()
    with zipfile.ZipFile(io.BytesIO(whole)) as archive:
        starts, end = [member.header_offset for member in archive.infolist()], archive.start_dir
    generator, expected = np.random.default_rng(0), contents(Recommender.load(io.BytesIO(whole)))
    headers = np.concatenate([8 * start + generator.choice(8 * 200, 100) for start in starts])
    for bit in [*generator.integers(8 * end, 8 * len(whole), 800), *headers, *generator.choice(8 * end, 200)]:
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            loaded = Recommender.load(io.BytesIO(damaged))
        except embedgpu.ModelFileError:
            continue
        assert contents(loaded) == expected, bit


def test_a_changed_vector_or_id_in_a_pickle_is_noticed():
    model = fitted([(f"user{user}", item) for user, item in ROWS])
    whole = pickle.dumps(model)
    for part in model.item_factors.tobytes(), b"user17":
        damaged = bytearray(whole)
        damaged[whole.index(part) + 1] ^= 1
        with pytest.raises(embedgpu.ModelFileError, match="checksum"):
            pickle.loads(damaged)


def test_a_file_and_a_pickle_of_version_2_open():
    for model in Recommender.load(FIXTURE), pickle.loads(FIXTURE.with_suffix(".pickle").read_bytes()):
        model.add_items(pd.DataFrame({"what": [300], "genre": "jazz"}))
        assert set(model.recommend(1, N=4)[0]) == {113, 114, 210, 300}


def test_a_newer_version_asks_for_an_upgrade(model):
    with pytest.raises(embedgpu.ModelFileError, match="Upgrade"):
        Recommender().__setstate__(model.__getstate__() | {"version": 4})
    np.savez("m.npz", embedgpu_recommender=np.frombuffer(b'{"version": 4}', np.uint8))
    with pytest.raises(embedgpu.ModelFileError, match="Upgrade"):
        Recommender.load("m.npz")


@pytest.mark.parametrize("ending", ["_idx", "Index", "_key", " code"])
def test_ids_are_found_under_the_names_of_encoded_columns(model, ending):
    table = pd.DataFrame({"rating": 5, f"item{ending}": PLAYS.item, f"user{ending}": PLAYS.user})
    np.testing.assert_array_equal(fitted(table).item_factors, model.item_factors)


def test_a_catalogues_column_of_ids_is_a_filter(of_matrix):
    catalogue = pd.DataFrame({"id": [14, 13, 12, 0, 1]})
    blocked = catalogue[catalogue.id < 13].id
    assert set(of_matrix.recommend(1, N=99)[0]) - set(of_matrix.recommend(1, N=99, filter_items=blocked)[0]) == {0, 1}


def test_unreadable_times_that_nobody_asked_for_name_the_way_out():
    with pytest.raises(embedgpu.DataError, match="time=False"):
        fitted(PLAYS.assign(date="unknown"))
    assert len(fitted(PLAYS.assign(date="unknown"), time=False).user_ids) == 60
