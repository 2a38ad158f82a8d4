"""Labels, candidates, words and targets in the forms that Python programs have them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import embedgpu
from embedgpu.sklearn import StarSpaceTransformer

SERIAL = {"dim": 8, "lr": 0.05, "thread": 1, "device": "cpu"}
TEXTS, CLASSES = ["a", "b", "c"] * 20, [0, 1, 2] * 20
ONE_HOT = np.eye(3, dtype=int)[CLASSES]


def assert_same_model(model, expected):
    assert (model.words, model.labels) == (expected.words, expected.labels)
    np.testing.assert_array_equal(model.lhs_table, expected.lhs_table)


@pytest.mark.parametrize(
    "form",
    [np.array, np.float32, np.bool, sparse.csr_matrix, sparse.coo_array, sparse.lil_array, lambda y: (y > 0).tolist()],
)
def test_an_indicator_matrix_has_a_class_for_each_column(form):
    model = embedgpu.train(TEXTS, labels=form(ONE_HOT), **SERIAL)
    assert_same_model(model, embedgpu.train(TEXTS, labels=CLASSES, **SERIAL))
    assert model.evaluate(TEXTS, labels=form(ONE_HOT)) == model.evaluate(TEXTS, labels=CLASSES)
    np.testing.assert_array_equal(model.embed(labels=form(ONE_HOT)), model.embed(labels=CLASSES))


@pytest.mark.parametrize("labels", [np.array([[0, 1], [1, 0]]), [[0, 1], [1, 0]], [[0, 0, 1], [1, 0, 0]]])
def test_zeros_and_ones_with_two_meanings_are_refused_with_a_cure_for_each(labels):
    with pytest.raises(embedgpu.DataError, match=r"np\.array\(labels, bool\).*set\(row\)"):
        embedgpu.train(["a", "b"], labels=labels)
    matrix = embedgpu.train(["a", "b"], labels=np.array(labels, bool), **SERIAL)
    assert matrix.labels == (len(labels[0]) - 1, 0)
    assert embedgpu.train(["a", "b"], labels=[set(row) for row in labels], **SERIAL).labels == (0, 1)


@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, lambda matrix: pa.array(matrix.tolist())])
@pytest.mark.parametrize(
    "matrix", [5 * ONE_HOT, 0.1 + 0.7 * ONE_HOT, 1 + np.tile(ONE_HOT, 2)], ids=["ratings", "probabilities", "full"]
)
def test_a_dense_matrix_of_weights_is_refused_with_cures_that_work(form, matrix):
    with pytest.raises(embedgpu.DataError, match=r"csr_array\(labels\).*set\(row\)"):
        embedgpu.train(TEXTS, labels=form(matrix), **SERIAL)
    assert set(embedgpu.train(TEXTS, labels=sparse.csr_array(matrix), **SERIAL).labels) == set(range(len(matrix.T)))
    assert len(embedgpu.train(TEXTS, labels=[set(row) for row in matrix], **SERIAL).labels) == 2


def test_histories_may_repeat_an_item():
    histories = np.random.default_rng(0).integers(20, size=(200, 10))
    assert len(embedgpu.train(labels=histories, train_mode=1, **SERIAL).labels) == 20


def polars_column(values):
    return pytest.importorskip("polars").Series(values)


COLUMNS = {
    "arrow": pa.array,
    "chunks": lambda values: pa.chunked_array([pa.array(values)[:1], pa.array(values)[1:]]),
    "pandas": lambda values: pd.Series(values, dtype="Int64" if isinstance(values[0], int) else None),
    "pandas with arrow": lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values))),
    "polars": polars_column,
}


@pytest.mark.parametrize("form", COLUMNS)
@pytest.mark.parametrize(
    "labels",
    [[2**60, None, 2**60 + 1, 5], ["007", "", "x y", None], [[2**60, None], None, [2**60 + 1, 7], []]],
    ids=str,
)
def test_a_column_of_any_library_trains_as_its_list_does(form, labels):
    texts, weights, as_column = ["a b", "c", "d", None], [1, 2, 3, 4], COLUMNS[form]
    model = embedgpu.train(as_column(texts), labels=as_column(labels), sample_weight=as_column(weights), **SERIAL)
    assert_same_model(model, embedgpu.train(texts, labels=labels, sample_weight=weights, **SERIAL))
    np.testing.assert_array_equal(model.embed(as_column(texts)), model.embed(texts))


def test_a_map_of_arrows_weighs_labels_as_a_dictionary_does():
    rows = [{"x": 2.0, "y": 1.0}, {"y": 3.0, "z": 1.0}]
    maps = pa.array([list(row.items()) for row in rows], pa.map_(pa.string(), pa.float64()))
    assert_same_model(*(embedgpu.train(["a", "b"], labels=labels, **SERIAL) for labels in (maps, rows)))


@pytest.mark.parametrize(
    "labels", [pd.Series([2**60, 2**60 + 1, None]), np.float32([1, 2, 2**24]), pa.array([[1.0], [2.0], [1e18]])]
)
def test_labels_that_a_float_has_rounded_are_refused(labels):
    with pytest.raises(embedgpu.DataError, match="may have merged"):
        embedgpu.train(["a", "b", "c"], labels=labels, **SERIAL)


def test_rows_of_integer_labels_stay_rows():
    model = embedgpu.train(labels=np.array([[0, 1, 2], [3, 1, 0]]), train_mode=1, **SERIAL)
    assert model.labels == (0, 1, 2, 3)
    for query in ([[0, 1]], np.array([[0, 1]])):
        np.testing.assert_array_equal(model.embed(labels=query), model.embed(labels=[{0, 1}]))


def test_dictionaries_and_sparse_values_weigh_items_as_a_file_does():
    rows, common = [{1: 5.0, 2: 1.0, 3: 0.5}, {0: 0, 2: 2, 4: 1}] * 9, SERIAL | {"train_mode": 1}
    expected = embedgpu.train(["#1:5 #2 #3:0.5", "#2:2 #4"] * 9, label="#", use_weight=True, **common)
    for labels in (rows, sparse.csr_array([[0, 5, 1, 0.5, 0], [0, 0, 2, 0, 1]] * 9)):
        model = embedgpu.train(labels=labels, **common)
        np.testing.assert_array_equal(model.lhs_table, expected.lhs_table)
    found = model.embed(labels=[{1: 5.0, 99: 7, 2: -1}, [3]])
    np.testing.assert_array_equal(found, expected.embed(["#1:5 #2:-1", "#3"]))


def test_dictionaries_weigh_documents_as_a_file_does():
    common = SERIAL | {"train_mode": 1, "file_format": "labelDoc"}
    model = embedgpu.train(labels=[{"a b": 3, "": 9, "c": 1}, {"e": 2}, ["d", "a"]] * 9, **common)
    assert_same_model(model, embedgpu.train(["a:3 b:3\tc", "e:2", "d\ta"] * 9, use_weight=True, **common))


@pytest.mark.parametrize("weight", [np.nan, 1e39, "5", None])
def test_a_weight_must_be_a_finite_number(weight):
    with pytest.raises(embedgpu.DataError, match="row 1, the weight of 'y'"):
        embedgpu.train(["a", "b"], labels=["x", {"y": weight}])


@pytest.mark.parametrize("weight", [np.nan, -np.inf, 1e39])
def test_a_weight_in_a_matrix_must_be_finite(weight):
    with pytest.raises(embedgpu.DataError, match="row 2, the weight of 1 is"):
        embedgpu.train(["a", "b", "c"], labels=sparse.csr_array([[1, 2], [0, 0], [0, weight]]))


def test_a_matrix_trains_and_asks_as_its_rows_do_however_wide_it_is():
    generator, common = np.random.default_rng(0), SERIAL | {"train_mode": 1}
    columns = np.sort([generator.choice(40, 4, replace=False) for _ in range(30)]) * 10**11
    weights = generator.integers(3, size=columns.shape)  # The zeros are stored.
    matrix = sparse.csr_array((weights.ravel(), columns.ravel(), 4 * np.arange(31)), (30, 40 * 10**11))
    rows = [dict(zip(*each, strict=True)) for each in zip(columns.tolist(), weights.tolist(), strict=True)]
    assert_same_model(model := embedgpu.train(labels=matrix, **common), embedgpu.train(labels=rows, **common))
    np.testing.assert_array_equal(model.embed(labels=matrix), model.embed(labels=rows))
    assert matrix.nnz == 120


def test_fasttext_refuses_weights_on_labels():
    with pytest.raises(embedgpu.DataError, match="no weights on labels"):
        embedgpu.supervised(["a", "b"], labels=[{"x": 2}, {"y": 1}])


@pytest.mark.parametrize("gap", ["", b"", pd.NaT, np.datetime64("NaT", "s"), np.float32("nan"), np.ma.masked, [""], {}])
def test_a_gap_is_skipped_and_counted(gap, caplog):
    assert embedgpu.train(["a", "b", "c"], labels=[1, gap, 2], **SERIAL).labels == (1, 2)
    assert "skipped 1 of 3 rows that lack a known word and a known label, first row 1" in caplog.text


@pytest.mark.parametrize("form", [np.float16, np.float32, np.float64, lambda y: pd.Series(y, dtype="Float32")])
def test_whole_floats_of_any_width_are_integers(form):
    labels = embedgpu.train(["a", "b", "c"], labels=form([1, np.nan, 2]), **SERIAL).labels
    assert [(type(label), label) for label in labels] == [(int, 1), (int, 2)]


@pytest.mark.parametrize("mode", range(6))
def test_documents_beside_texts_train_as_the_lines_of_a_file(mode):
    rows = [("a b", ["c d e", "", "f"]), ("", ["a c", "b"]), ("g", []), ("", ["h"]), ("d", ["a b"]), ("", [])] * 5
    common = SERIAL | {"train_mode": mode, "file_format": "labelDoc", "ngrams": 2, "bucket": 30}
    model = embedgpu.train([text for text, _ in rows], labels=[documents for _, documents in rows], **common)
    assert_same_model(model, embedgpu.train(["\t".join([text, *documents]) for text, documents in rows], **common))


def test_a_query_of_documents_takes_the_form_that_training_took(device):
    rows = [["a b", "c d", "e f"], ["u v", "w x", "y z"]]
    common = SERIAL | {"ngrams": 2, "bucket": 99, "similarity": "dot", "p": 0, "margin": 0.5, "device": device}
    model = embedgpu.train(labels=rows * 30, train_mode=1, file_format="labelDoc", **common)
    np.testing.assert_allclose(model.embed(labels=[["a b", "c d"]])[0], model.embed(["a b", "c d"]).sum(0), atol=1e-6)
    found = model.predict(labels=[["a b", "c d"], ["y z", "u v"]], candidates=rows[0] + rows[1], exclude_input=True)
    assert found.labels[:, 0].tolist() == ["e f", "w x"]
    assert (found.indices[:, 4] == -1).all()


@pytest.mark.parametrize("names", [["x", "y", "z"], [7, 8, 9], ["c", "a", "New York"]])
@pytest.mark.parametrize("loss", ["hinge", "softmax", "ova"])
def test_candidates_that_name_labels_are_ranked_as_those_labels(device, names, loss, caplog):
    train = embedgpu.train if loss == "hinge" else embedgpu.supervised
    model = train(TEXTS, labels=names * 20, loss=loss, **SERIAL | {"lr": 0.5, "device": device})
    everything = model.predict("a")
    scores = dict(zip(everything.labels[0], everything.scores[0], strict=True))
    found = model.predict("a", candidates=[names[2], names[0]])
    assert (found.labels.tolist(), found.indices.tolist()) == ([[names[0], names[2]]], [[1, 0]])
    np.testing.assert_allclose(found.scores[0], [scores[names[0]], scores[names[2]]], rtol=1e-5)
    assert "candidates" not in caplog.text
    assert model.predict("a", 1, candidates=["nothing", names[0]]).indices.tolist() == [[1]]
    assert "1 of 2 candidates, first 'nothing'" in caplog.text


@pytest.mark.parametrize("train", [embedgpu.train, embedgpu.supervised])
@pytest.mark.parametrize(
    "names", [[True, False], [1.5, 2.5], np.float32([1, 2]), pd.to_datetime(["2020-01-01", "2021-01-01"])], ids=str
)
def test_a_label_is_named_as_it_was_given(train, names):
    model = train(["a", "b"] * 20, labels=list(names) * 20, **SERIAL)
    found = model.predict(["a", "b"], candidates=names[::-1])
    assert found.indices.tolist() == [[1, 0], [0, 1]]
    np.testing.assert_allclose(found.scores, model.predict(["a", "b"]).scores, rtol=1e-6)
    np.testing.assert_array_equal(model.word_vectors(names), model.word_vectors(model.labels))


def test_labels_from_a_file_may_be_named_without_their_prefix(caplog):
    Path("m.tsv").write_text("q\t1\nx\t-5\nr\t7\n#x\t2\n#y\t3\n")
    model = embedgpu.load("m.tsv", label="#", similarity="dot")
    assert model.predict("q", candidates=["x", "#y"]).scores.tolist() == [[3, 2]]
    assert not caplog.text
    assert model.predict("q", candidates=["x", "y", "r"]).scores.tolist() == [[7, 3, -5]]
    assert "first 'x', name labels but are read as texts" in caplog.text


def test_labels_as_candidates_serve_a_test_and_leave_out_the_input():
    model = embedgpu.train(labels=[["x", "y", "z"], ["u", "v"]] * 30, train_mode=1, margin=0.5, **SERIAL)
    found = model.predict(labels=[["x", "y"]], candidates=["x", "u", "y", "z"], exclude_input=True)
    assert found.labels.tolist() == [["z", "u", None, None]]
    test = {"labels": [["x", "u"], ["y", "z"], ["v", "z"]] * 5}
    assert model.evaluate(**test, basedoc=model.labels).mean_rank == model.evaluate(**test).mean_rank


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.tsv", 'new\t1\t0\nyork\t0\t1\nnew york\t5\t7\n"a note"@en\t2\t3\n__weight__:2\t4\t4\n__label__a b\t8\t9\n'),
        ("m.vec", "4 2\nthe 1 0\n\ufeffthe 0 1\nThe 2 2\nthe:3 5 6\n"),
    ],
    ids=["spaces", "marks"],
)
@pytest.mark.parametrize("flags", [{}, {"normalize_text": True, "use_weight": True}])
def test_each_symbol_has_its_own_vector(name, text, flags):
    Path(name).write_text(text, encoding="utf-8")
    model = embedgpu.load(name, **flags)
    np.testing.assert_array_equal(model.word_vectors([*model.words, *model.labels]), model.lhs_table)
    np.testing.assert_array_equal(model.word_vectors(["unknown", model.words[0] + "\n"]), [[0, 0], [1, 0]])


@pytest.mark.parametrize("names", [["x", "New York", "z"], [7, 8, 9]])
@pytest.mark.parametrize("train", [embedgpu.train, embedgpu.supervised])
@pytest.mark.parametrize("subwords", [{}, {"minn": 2, "maxn": 3, "bucket": 50}])
def test_a_label_has_its_own_vector(train, names, subwords):
    model = train(TEXTS, labels=names * 20, **SERIAL, **subwords)
    np.testing.assert_array_equal(model.word_vectors(model.labels), model.lhs_table[len(model.words) :][:3])


def test_a_word_is_cut_into_pieces_even_if_it_is_spelled_like_a_later_piece():
    model = embedgpu.train(["sing ring king bring"] * 9, train_mode=5, tokenizer="sentencepiece", **SERIAL)
    rows = dict(zip(model.words, model.lhs_table, strict=False))
    later = next(piece for piece in model.words if not piece.startswith("▁"))
    np.testing.assert_array_equal(model.word_vectors(["▁"])[0], rows["▁"])
    np.testing.assert_allclose(model.word_vectors(later)[0], rows["▁"] + rows[later], atol=1e-6)


@pytest.mark.parametrize(
    ("y", "labels"),
    [
        (np.array([["x", "p"], ["y", "q"], ["x", "q"]]), {"x", "y", "p", "q"}),
        (pd.DataFrame({"kind": ["x", "y", None], "size": ["p", "q", "q"]}), {"x", "y", "p", "q"}),
        (np.array([[0, 1], [1, 2], [2, 2]]), {"0=0", "0=1", "0=2", "1=1", "1=2"}),
        (pd.DataFrame({"kind": ["x", "y", "z"]}), {"x", "y", "z"}),
        (pd.DataFrame({"kind": [0, 1, 1]}), {0, 1}),
        (np.array([[0, 1], [1, 0], [1, 1]]), {0, 1}),
        (pd.DataFrame(np.eye(3)), {0, 1, 2}),
        (sparse.csr_matrix(np.eye(3)), {0, 1, 2}),
        ([[0, 0, 1], [0, 1, 0], [1, 0, 0]], {0, 1, 2}),
        (np.array([3.0, np.nan, 5.0]), {3, 5}),
        ([["x", "y"], ["z"], []], {"x", "y", "z"}),
        (pd.Series([[1, 2], [2, 3], [3, 1]]), {1, 2, 3}),
    ],
    ids=range(12),
)
def test_the_transformer_takes_every_kind_of_classes(y, labels):
    assert set(StarSpaceTransformer(**SERIAL).fit(["a", "b", "c"], y).model_.labels) == labels


@pytest.mark.parametrize(
    "y", [[0.5, 1.5, 2], pd.Series([0.5, None, 2]), np.array([[0.5, 1], [1, 0], [0, 1]]), pd.DataFrame([0.1, 2, 3])]
)
def test_the_transformer_refuses_a_continuous_target(y):
    with pytest.raises(embedgpu.DataError, match="y is continuous"):
        StarSpaceTransformer().fit(["a", "b", "c"], y)


@pytest.mark.parametrize("share_emb", [True, False])
def test_a_model_that_is_not_mapped_outlives_its_file(share_emb):
    model = embedgpu.train(TEXTS, labels=CLASSES, share_emb=share_emb, model="m.safetensors", **SERIAL)
    loaded = embedgpu.load("m.safetensors", mmap=False)
    continued = embedgpu.train(TEXTS, labels=CLASSES, init_model="m.safetensors", epoch=0)
    Path("other").write_bytes(bytes(Path("m.safetensors").stat().st_size))
    shutil.copyfile("other", "m.safetensors")
    assert_same_model(loaded, model)
    assert (loaded.history, continued.words) == (model.history, model.words)
    np.testing.assert_array_equal(loaded.predict(TEXTS).scores, model.predict(TEXTS, device="cpu").scores)
