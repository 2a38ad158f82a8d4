"""`tune` beside what a user would try first: an SVM, BM25, popularity and fastText's autotune.

Nothing but the last step of each sees a test set. A test line that a model cannot answer counts as missed.
"""

import itertools
import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import embedgpu
from benchmarks.harness import EMBEDGPU, Bench, Row, timed

_TEXTS = "clinc150", "ag_news_subset", "wisesight_thai", "langid75", "bibtex", "cooking"
_GRAPHS = "fb15k237_lines", "fb15k"
_SEARCH = "squad_unseen"
_PREFIX = "__label__"
_SECONDS, _SECONDS_FOR_TEXTS_ON_GPU, _AUTOTUNE_SECONDS = 60, 15, 300
_K1, _B = 1.2, 0.75  # BM25's usual constants.


def _lines(path: Path) -> list[str]:
    return path.read_text().removesuffix("\n").split("\n")


def labelled(path: Path) -> tuple[list[str], list[list[str]]]:
    lines = [line.replace("\t", " ").split(" ") for line in _lines(path)]
    texts = [" ".join(word for word in line if not word.startswith(_PREFIX)) for line in lines]
    return texts, [[word for word in line if word.startswith(_PREFIX)] for line in lines]


def _precision(best: Sequence[Any] | np.ndarray, labels: list[list[str]]) -> Row:
    return {"precision@1": round(np.mean([label in true for label, true in zip(best, labels, strict=True)]), 4)}


def tuned(folder: Path, **keywords: Any) -> tuple[embedgpu.Model, Row]:
    start = time.perf_counter()
    model = embedgpu.tune(folder / "train.txt", progress=False, **keywords)
    assert model.tuning
    row = {"seconds": round(time.perf_counter() - start, 1), "trials": len(model.tuning.trials)}
    return model, row | {"validation": model.tuning.score, "settings": model.tuning.keywords}


def _ranks(model: embedgpu.Model, test: Path, **keywords: Any) -> Row:
    metrics = model.evaluate(test, **keywords)
    return {"mrr": round(metrics.mrr, 4), "hit@10": round(metrics.hit_at_10, 4)}


def ours(bench: Bench) -> Iterator[Row]:
    for name, device in itertools.product(bench.chosen([*_TEXTS, *_GRAPHS, _SEARCH]), bench.devices):
        folder, running = bench.data / name, {"device": device, "thread": bench.threads}
        if name in _TEXTS:
            model, row = tuned(folder, seconds=_SECONDS if device == "cpu" else _SECONDS_FOR_TEXTS_ON_GPU, **running)
            texts, labels = labelled(folder / "test.txt")
            row |= _precision(model.predict(texts, k=1).labels[:, 0], labels)
        elif name in _GRAPHS:
            model, row = tuned(folder, validation_data=folder / "valid.txt", seconds=_SECONDS, **running)
            row |= _ranks(model, folder / "test.txt", filter_by=[folder / "train.txt", folder / "valid.txt"])
        else:
            documents = folder / "basedoc.txt"
            model, row = tuned(folder, file_format="labelDoc", basedoc=documents, seconds=_SECONDS, **running)
            row |= _ranks(model, folder / "test.txt", basedoc=documents)
        yield {"data": name, "device": device} | row


def from_empty_caches(bench: Bench) -> Iterator[Row]:
    """The whole command on a GPU, as on a machine that has never run embedgpu."""
    for name in bench.chosen(["clinc150", "cooking"]) if "gpu" in bench.devices else ():
        folder, caches = bench.data / name, str(bench.scratch / name)
        model, trials = bench.scratch / "model.safetensors", bench.scratch / "trials.json"
        files = "-trainFile", folder / "train.txt", "-model", model, "-trialsFile", trials
        running = "-seconds", _SECONDS_FOR_TEXTS_ON_GPU, "-device", "gpu", "-thread", bench.threads
        empty = dict.fromkeys(["EMBEDGPU_CACHE_DIR", "NUMBA_CACHE_DIR", "CUPY_CACHE_DIR"], caches)
        row = {"data": name, "seconds": round(timed(*EMBEDGPU, "tune", *files, *running, env=empty).seconds, 1)}
        texts, labels = labelled(folder / "test.txt")
        best = embedgpu.load(model).predict(texts, k=1).labels[:, 0]
        yield row | {"trials": len(json.loads(trials.read_text())["trials"])} | _precision(best, labels)


def _svm(folder: Path) -> Row:
    """One for each label, on sublinear TF-IDF of word 1- and 2-grams and character 2- to 5-grams."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.preprocessing import MultiLabelBinarizer
    from sklearn.svm import LinearSVC

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(make_union(words, characters), OneVsRestClassifier(LinearSVC(C=0.5), n_jobs=-1))
    (texts, labels), classes = labelled(folder / "train.txt"), MultiLabelBinarizer()
    model.fit(texts, classes.fit_transform(labels))
    texts, labels = labelled(folder / "test.txt")
    return {"model": "SVM"} | _precision(classes.classes_[model.decision_function(texts).argmax(axis=1)], labels)


def _bm25(folder: Path) -> Row:
    from sklearn.feature_extraction.text import CountVectorizer

    documents, words = _lines(folder / "basedoc.txt"), CountVectorizer(token_pattern=r"\w+")
    counts = words.fit_transform(documents).astype(float).tocoo()
    lengths, rarity = counts.sum(axis=1).A1, np.log((len(documents) + 1) / (counts.getnnz(0) + 0.5))
    saturation = _K1 * (1 - _B + _B * lengths / lengths.mean())
    counts.data = rarity[counts.col] * counts.data / (counts.data + saturation[counts.row])
    queries, answers = zip(*(line.split("\t") for line in _lines(folder / "test.txt")), strict=True)
    scores = (words.transform(queries) @ counts.T).toarray()
    own = scores[np.arange(len(queries)), list(map(documents.index, answers))]
    return {"model": "BM25"} | _of_ranks((scores >= own[:, None]).sum(axis=1))


def _of_ranks(ranks: np.ndarray) -> Row:
    return {"mrr": round(np.mean(1 / ranks), 4), "hit@10": round(np.mean(ranks <= 10), 4)}


def _commonest_answers(folder: Path) -> Row:
    """A graph's popularity: the entities that answer the same relation most often. Ties count half."""
    import pandas as pd

    parts = [labelled(folder / f"{name}.txt") for name in ("train", "valid", "test")]
    rows = [(part, text, *labels) for part, each in enumerate(parts) for text, labels in zip(*each, strict=True)]
    table = pd.DataFrame(rows, columns=["part", "question", "answer"])
    entities = set(table.answer.str.removeprefix(_PREFIX))
    table["relation"] = [next(word for word in text.split() if word not in entities) for text in table.question]
    table["answer"], names = pd.factorize(table.answer)
    known, ranks = table.groupby("question").answer.agg(list), []
    for _, facts in table.groupby("relation"):
        counts = np.bincount(facts.answer[facts.part == 0], minlength=len(names))
        for question, answer in facts.loc[facts.part == 2, ["question", "answer"]].itertuples(index=False):
            rivals = np.delete(counts, known[question])
            ranks.append(1 + np.sum(rivals > counts[answer]) + np.sum(rivals == counts[answer]) / 2)
    return {"model": "popularity"} | _of_ranks(np.array(ranks))


def baselines(bench: Bench) -> Iterator[Row]:
    for name in bench.chosen([*_TEXTS, *_GRAPHS, _SEARCH]):
        start = time.perf_counter()
        row = (_svm if name in _TEXTS else _commonest_answers if name in _GRAPHS else _bm25)(bench.data / name)
        yield {"data": name, "seconds": round(time.perf_counter() - start, 1)} | row


def autotune(bench: Bench) -> Iterator[Row]:
    """It takes a validation file, and does not refit. Where a data set has none, a tenth of the lines serve."""
    import fasttext

    for name in bench.chosen(_TEXTS):
        folder, start = bench.data / name, time.perf_counter()
        training, validation = folder / "train.txt", folder / "valid.txt"
        if not validation.exists():
            lines = np.random.default_rng(0).permutation(np.array(_lines(training), object))
            training, validation = bench.scratch / "train.txt", bench.scratch / "valid.txt"
            for path, part in zip((validation, training), np.split(lines, [math.ceil(len(lines) / 10)]), strict=True):
                path.write_text("\n".join([*part, ""]))
        search = {"autotuneValidationFile": str(validation), "autotuneDuration": _AUTOTUNE_SECONDS}
        model = fasttext.train_supervised(str(training), **search, thread=bench.threads, verbose=0)
        texts, labels = labelled(folder / "test.txt")
        best = [found[0] if found else None for found in model.predict(texts)[0]]
        yield {"data": name, "seconds": round(time.perf_counter() - start)} | _precision(best, labels)
