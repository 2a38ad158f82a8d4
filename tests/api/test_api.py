"""The Python library."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import topic_lines
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import embedgpu
from embedgpu.config.settings import SETTING_NAMES
from embedgpu.sklearn import StarSpaceClassifier, StarSpaceTransformer

QUICK = {"dim": 16, "lr": 0.05, "margin": 0.5}
SERIAL = QUICK | {"thread": 1, "device": "cpu"}


def split(text):
    parts = [line.split(" __label__") for line in text.splitlines()]
    return [part[0] for part in parts], [part[1:] for part in parts]


TEXTS, LABELS = split(topic_lines(600, 0))


@pytest.fixture
def model(device):
    return embedgpu.train(TEXTS, labels=LABELS, device=device, **QUICK)


def test_every_setting_is_a_keyword_of_the_signature():
    parameters = inspect.signature(embedgpu.train).parameters
    assert parameters.keys() >= SETTING_NAMES | {"data", "labels", "callback"}
    assert parameters["neg_search_limit"].default == 50


def test_a_path_lines_and_columns_train_the_same_model_and_write_nothing(folder):
    lines = [f"__weight__:{1 + i % 3} {line}\n" for i, line in enumerate(topic_lines(600, 0).splitlines())]
    table = pd.DataFrame({"text": TEXTS, "tags": LABELS, "weight": 1 + np.arange(600) % 3}, index=range(900, 300, -1))
    from_columns = embedgpu.train(table.text, labels=table.tags, sample_weight=table.weight, **SERIAL)
    from_lines = embedgpu.train(iter(lines), **SERIAL)
    assert not list(folder.iterdir())
    Path("train.txt").write_text("".join(lines))
    for other in (from_columns, embedgpu.train("train.txt", **SERIAL)):
        np.testing.assert_array_equal(other.lhs_table, from_lines.lhs_table)
    assert tuple(f"__label__{label}" for label in from_columns.labels) == from_lines.labels


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_awkward_labels_and_texts_stay_what_they_are(name):
    labels = ["New York", "tab\there", "two\nlines", "__label__x", "A:1", " ", "雪"]
    texts = ["apple __label__New", "big\tbad", "cat\ndog", "__weight__:0", "__label__A:1", "__label__", "fig"]
    embedgpu.train(texts * 20, labels=labels * 20, normalize_text=True, model=name, ngrams=2, bucket=50, **SERIAL)
    model = embedgpu.load(name)
    assert set(model.labels) == set(labels)
    assert {"__label__new", "__weight__:0", "dog", "__label__"} <= set(model.words)
    assert model.predict(texts, 1).labels[:, 0].tolist() == labels
    assert model.evaluate(texts, labels=labels).hit_at_1 == 1


def test_integer_labels_come_back_as_integers_and_gaps_are_skipped(caplog):
    model = embedgpu.train(["a", "b", None, "c"] * 9, labels=pd.Series([7, -1, 7, None] * 9), **SERIAL)
    assert model.predict(["b", "a"], 1).labels.tolist() == [[-1], [7]]
    assert "skipped 18 of 36 rows" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": ["a"], "labels": [1, 2]}, "1 texts and 2 labels"),
        ({"data": pd.DataFrame({"a": ["b"]})}, "one of its columns"),
        ({"data": [["a"]], "labels": [1]}, "not list"),
        ({"data": "a", "labels": [1]}, "must be a list"),
        ({}, "must be a list"),
        ({"data": ["a"], "labels": [1], "sample_weight": [np.nan]}, "row 0 is nan"),
        ({"data": [""], "labels": [1]}, "None of the 1 rows"),
        ({"data": ["a"], "label_s": [1]}, "Did you mean labels"),
        ({"data": ["a __label__b"], "keep_best": True}, "needs validation"),
    ],
    ids=range(9),
)
def test_bad_arguments_raise(arguments, message):
    with pytest.raises(embedgpu.EmbedGPUError, match=message):
        embedgpu.train(**arguments)


def test_predictions_follow_from_the_embeddings(model):
    texts = ["w3_1 w3_2", "unknown", "", "w7_0\nw7_1"]
    found, vectors = model.predict(texts, k=3), model.embed(texts)
    assert (vectors.shape, vectors.dtype, found.known.tolist()) == ((4, 16), np.float32, [True, False, False, True])
    assert found.labels[:, 0].tolist() == ["3", None, None, "7"]
    assert (found.indices[1] == -1).all() and np.isnan(found.scores[1]).all()
    scores = vectors[found.known] @ model.embed(labels=model.labels, side="rhs").T
    np.testing.assert_array_equal(found.indices[found.known], np.argsort(-scores)[:, :3])
    np.testing.assert_allclose(found.scores[found.known], -np.sort(-scores)[:, :3], atol=1e-5)
    assert (model.predict([]).labels.shape, model.embed([]).shape, model.predict("w1_1", 99).scores.shape) == (
        (0, 5),
        (0, 16),
        (1, 12),
    )


@pytest.mark.gpu
def test_embeddings_can_stay_on_the_gpu():
    model = embedgpu.train(TEXTS, labels=LABELS, **SERIAL | {"dim": 10})
    vectors = model.embed(TEXTS, on_gpu=True)
    assert type(vectors).__module__ == "cupy" and vectors.flags.c_contiguous
    np.testing.assert_allclose(vectors.get(), model.embed(TEXTS), atol=1e-5)


def test_documents_are_embedded_once_and_keep_their_places(model):
    documents = ["w1_0 w1_1", "", "w2_0\tw2_1\nw2_2", "w3_0"]
    found = model.predict(["w2_5", "w3_0"], 1, candidates=model.index(documents))
    assert (found.indices.tolist(), found.labels.tolist()) == ([[2], [3]], [[documents[2]], ["w3_0"]])
    assert model.predict(["w3_0"], 1, candidates=documents, exclude_input=True).indices[0, 0] != 3


def test_nearest_and_the_tables(model):
    found = model.nearest("w4_0", 3, among="words")
    assert all(word.startswith("w4_") and word != "w4_0" for word in found.labels[0])
    assert [model.words[row] for row in found.indices[0]] == found.labels[0].tolist()
    assert model.nearest("w4_0", 1, among="labels").labels[0, 0] == "4"
    assert model.lhs_table.shape == (len(model.words) + len(model.labels), model.dim)
    with pytest.raises(ValueError, match="read-only"):
        model.rhs_table[0, 0] = 1


def test_pickles_and_threads(model):
    copy, expected = pickle.loads(pickle.dumps(model)), model.predict(TEXTS)
    assert (copy.history, copy.labels, copy.predictor.model.settings.device) == (model.history, model.labels, "auto")
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(lambda each: each.predict(TEXTS), [model, copy] * 12):
            np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


@pytest.mark.parametrize("k", [1, 3])
def test_metrics_agree_with_scikit_learn(device, k):
    texts, labels = split(topic_lines(300, 1, labels=2))
    model = embedgpu.train(texts, labels=labels, dim=8, epoch=2, device=device)
    result, found = model.evaluate(texts, labels=labels, k=k), model.predict(texts, k)
    truth, given = (
        np.array([[label in row for label in model.labels] for row in rows]) for rows in (labels, found.labels.tolist())
    )
    assert (result.precision_at_k, result.recall_at_k) == pytest.approx(
        sk.precision_recall_fscore_support(truth, given, average="micro")[:2]
    )
    ours = [tuple(vars(result.per_label[label]).values()) for label in model.labels]
    np.testing.assert_allclose(
        ours, np.transpose(sk.precision_recall_fscore_support(truth, given, average=None, zero_division=0))
    )
    first = [row[:1] for row in labels]
    single = np.array([[label in row for label in model.labels] for row in first])
    scores = model.embed(texts) @ model.embed(labels=model.labels, side="rhs").T
    assert model.evaluate(texts, labels=first).mrr == pytest.approx(
        sk.label_ranking_average_precision_score(single, scores)
    )


def test_filtered_ranks_and_excluded_inputs(device):
    Path("m.tsv").write_text("q\t1\nr\t1\n" + "".join(f"#{i}\t{9 - i}\n" for i in range(6)))
    model = embedgpu.load("m.tsv", label="#", similarity="dot", device=device)
    test, known = ["q #3", "q #1", "r #3"], ["q #0", "q #0", "r #5"]
    assert model.evaluate(test).mean_rank == (4 + 2 + 4) / 3
    filtered = model.evaluate(test, filter_by=[known], k=1)
    assert (filtered.mean_rank, filtered.precision_at_k) == ((2 + 1 + 4) / 3, 1 / 3)
    pairs = embedgpu.load("m.tsv", label="#", similarity="dot", train_mode=4, device=device)
    assert [pairs.evaluate(["#0 #2"], exclude_input=choice).mean_rank for choice in (False, True)] == [3, 2]
    assert pairs.predict("#0 #1", 2, exclude_input=True).labels.tolist() == [["#2", "#3"]]


def test_history_callback_and_best_epoch(device):
    seen, wrong = [], [[str((int(row[0]) + 1) % 12)] for row in LABELS]

    def callback(model, epoch):
        seen.append((epoch, model.lhs_table))
        return epoch.index == 3

    model = embedgpu.train(
        TEXTS,
        labels=LABELS,
        validation_data=TEXTS,
        validation_labels=wrong,
        callback=callback,
        keep_best=True,
        epoch=9,
        dim=8,
        loss="softmax",
        init_rand_sd=0.1,
        device=device,
    )
    assert model.history == [epoch for epoch, _ in seen] and len(seen) == 4
    best = min(seen, key=lambda each: each[0].validation_error)
    assert best[0].index < 3
    np.testing.assert_array_equal(model.lhs_table, best[1])
    model.save("m")
    assert embedgpu.load("m").history == model.history


def test_ctrl_c_hands_over_the_model_and_a_bar_shows(capsys):
    def interrupt(model, epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        embedgpu.train(TEXTS, labels=LABELS, callback=interrupt, progress=True, **QUICK)
    assert len(caught.value.model.history) == 1
    assert "examples" in capsys.readouterr().err


def test_growing_keeps_every_old_row(device):
    first = embedgpu.train(TEXTS, labels=LABELS, ngrams=2, bucket=7, share_emb=False, **SERIAL)
    more = {"data": ["fresh w1_1"] * 50 + TEXTS[:50], "labels": ["new label"] * 50 + LABELS[:50], "init_model": first}
    grown = embedgpu.train(**more, grow_dictionary=True, epoch=0)
    assert (grown.words, grown.labels) == ((*first.words, "fresh"), (*first.labels, "new label"))
    assert (grown.coverage.added_symbols, grown.coverage.ignored_symbols) == (2, 0)
    np.testing.assert_array_equal(grown.embed(TEXTS), first.embed(TEXTS))
    np.testing.assert_array_equal(
        grown.embed(labels=first.labels, side="rhs"), first.embed(labels=first.labels, side="rhs")
    )
    assert (
        embedgpu.train(**more, grow_dictionary=True, device=device, lr=0.05).predict("fresh w1_1", 1).labels[0, 0]
        == "new label"
    )
    assert embedgpu.train(**more, grow_dictionary=False).coverage.ignored_symbols == 2


def test_starting_from_word_vectors():
    Path("words.vec").write_text("3 2\ngood 1 0\nfine 0.9 0.1\nbad -1 0\n")
    model = embedgpu.train(["good film", "bad film"] * 20, labels=[1, 0] * 20, init_model="words.vec", thread=1)
    assert model.predict("fine", 1).labels[0, 0] == 1
    assert model.coverage == embedgpu.Coverage(2, 3, 0, pytest.approx(1 / 3))


def test_scikit_learn(device):
    y = np.array([int(row[0]) for row in LABELS]) * 10
    search = GridSearchCV(StarSpaceClassifier(device=device, **QUICK), {"epoch": [0, 5]}, cv=2).fit(TEXTS, y)
    assert search.best_params_ == {"epoch": 5} and search.best_score_ > 0.9
    assert pickle.loads(pickle.dumps(search.best_estimator_)).predict(["w3_1", "?"]).tolist() == [
        30,
        np.bincount(y).argmax(),
    ]
    pipeline = make_pipeline(StarSpaceTransformer(device=device, **QUICK), LogisticRegression())
    assert cross_val_score(pipeline, pd.Series(TEXTS), y, cv=2).mean() > 0.9
    assert cross_val_score(StarSpaceClassifier(**QUICK), TEXTS, y < 60, cv=2, scoring="roc_auc").mean() > 0.9
    assert StarSpaceTransformer(dim=3).set_output(transform="pandas").fit_transform(TEXTS).shape == (600, 3)


def test_an_index_serves_as_the_basedoc_of_its_own_model_only():
    questions, answers = ["a b", "c d", "e f"], ["one two", "three four", "five six"]
    model, other = (
        embedgpu.train(questions * 9, labels=answers * 9, file_format="labelDoc", dim=8, device="cpu") for _ in range(2)
    )
    index = model.index(answers)
    assert repr(index) == "<embedgpu.Index: 3 candidates>"
    by_index, by_list = (model.evaluate(questions, labels=answers, basedoc=each) for each in (index, answers))
    assert by_index == by_list
    with pytest.raises(embedgpu.SettingsError, match="another model"):
        other.evaluate(questions, labels=answers, basedoc=index)
    with pytest.raises(TypeError, match=r"give the file to Model\.index"):
        pickle.dumps(index)


@pytest.mark.parametrize("query", ["embed", "predict", "nearest"])
def test_a_model_of_labels_alone_says_how_to_query_it(query):
    model = embedgpu.train(labels=[["a", "b"], ["b", "c"]] * 9, train_mode=1, dim=4, device="cpu")
    with pytest.raises(embedgpu.DataError, match="labels="):
        getattr(model, query)("a")
    assert len(getattr(model, query)(labels=["a"])) == 1


def test_every_query_refuses_an_unknown_device(topics):
    model = embedgpu.train("train.txt", epoch=1, dim=4, device="cpu")
    queries = (model.embed, lambda *texts, **keywords: model.embed(*texts, on_gpu=True, **keywords))
    for query in (*queries, model.predict, model.nearest, model.index, model.evaluate):
        for wrong in ("nonsense", ""):
            with pytest.raises(embedgpu.SettingsError, match="-device must be"):
                query(["w1_1 __label__1"], device=wrong)
