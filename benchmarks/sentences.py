"""Distilling a teacher, adapting the student, and what they score beside the teacher, BM25 and a published model."""

import importlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import embedgpu
from benchmarks.harness import Bench, Row
from benchmarks.sentence_tasks import SEARCHES, Search, few_shots, joined_pairs, rows_of, stsb, unit_vectors
from embedgpu.evaluation.retrieval import measures_of

_SHOT_SEEDS = 0, 1, 2
_ADAPTING_SECONDS = 10


def _ndcg(model: embedgpu.Model, search: Search, **of_index: Any) -> float:
    index = model.index(search.documents, **of_index)
    return round(model.evaluate(search.queries, qrels=search.qrels, basedoc=index, k=10).ndcg_at_k, 4)


def _scores(model: embedgpu.Model, data: Path) -> Row:
    """Each search has its score by vectors alone, and then with BM25."""
    row: Row = {"stsb": stsb(model.embed, data), "stsb_dev": stsb(model.embed, data, "dev")}
    for name in SEARCHES:
        search = Search.of(data, name)
        row[name] = _ndcg(model, search), _ndcg(model, search, lexical_weight="auto")
    return row


def _teacher(bench: Bench) -> Any:
    return importlib.import_module("sentence_transformers").SentenceTransformer(bench.teacher)


def _student_path(bench: Bench) -> Path:
    bench.corpus.mkdir(parents=True, exist_ok=True)
    return bench.corpus / "student.safetensors"


def _distill(bench: Bench, device: str) -> embedgpu.Model:
    texts = [text for row in rows_of(joined_pairs(bench)) for text in row]
    running = {"device": device, "thread": bench.threads, "progress": False}
    return embedgpu.distill(texts, teacher=bench.teacher, model=_student_path(bench), **running)  # type: ignore[arg-type]


def student(bench: Bench, device: str) -> embedgpu.Model:
    """That of an earlier suite, if there is one."""
    if not _student_path(bench).exists():
        _distill(bench, bench.devices[-1])
    return embedgpu.load(_student_path(bench), device=device, thread=bench.threads)


def distilled(bench: Bench) -> Iterator[Row]:
    start = time.perf_counter()
    importlib.import_module("sentence_transformers")
    yield {"importing_sentence_transformers_s": round(time.perf_counter() - start, 1)}
    for device in bench.devices:
        start = time.perf_counter()
        model = _distill(bench, device)
        assert model.agreement
        row = {"device": device, "seconds": round(time.perf_counter() - start, 1)}
        row |= {"cosine": round(model.agreement.cosine, 3), "neighbours": round(model.agreement.neighbours, 3)}
        yield row | _scores(model, bench.data)


def adapted(bench: Bench) -> Iterator[Row]:
    training, test = Search.of(bench.data, "scifact", "train"), Search.of(bench.data, "scifact")
    for device in bench.devices:
        start = student(bench, device)
        running: Row = {"seconds": _ADAPTING_SECONDS, "device": device, "thread": bench.threads, "progress": False}
        model = embedgpu.tune(training.pairs(), file_format="labelDoc", init_model=start, **running)
        scores = _ndcg(model, test), _ndcg(model, test, lexical_weight="auto")
        yield {"device": device, "scifact": scores, "chosen": model.tuning and model.tuning.keywords}
        for seed in _SHOT_SEEDS:
            lines, row = few_shots(bench.data, seed), {"device": device, "clinc150_draw": seed}
            for name, init_model in {"from_nothing": None, "from_student": start}.items():
                model = embedgpu.tune(lines, init_model=init_model, **running)
                row[name] = round(model.evaluate(bench.data / "clinc150" / "test.txt").hit_at_1, 4)
            yield row


def from_nothing(bench: Bench) -> Iterator[Row]:
    for device in bench.devices:
        start = time.perf_counter()
        model = embedgpu.tune(
            joined_pairs(bench), file_format="labelDoc", device=device, thread=bench.threads, progress=False
        )
        assert model.tuning
        row = {"device": device, "seconds": round(time.perf_counter() - start, 1), "trials": len(model.tuning.trials)}
        yield row | {"chosen": model.tuning.keywords} | _scores(model, bench.data)


def _standardized(scores: np.ndarray) -> np.ndarray:
    return (scores - scores.mean(axis=1, keepdims=True)) / scores.std(axis=1, keepdims=True).clip(1e-9)


def _ndcg_of(scores: np.ndarray, search: Search) -> float:
    keys, each = list(search.documents), []
    for row, query in zip(scores, search.queries, strict=True):
        listed = [(float(row[place]), keys[place]) for place in np.argsort(-row)[:10]]
        each.append(measures_of(listed, search.qrels[query], k=10)["ndcg_at_k"])
    return round(float(np.mean(each)), 4)


def _bm25_scores(model: embedgpu.Model, search: Search) -> np.ndarray:
    found = model.predict(
        list(search.queries.values()), k=-1, candidates=model.index(search.documents, lexical_weight=1)
    )
    scores = np.zeros((len(found), len(search.documents) + 1))  # The last column is for the places without a document.
    np.put_along_axis(scores, found.indices, np.nan_to_num(found.scores), axis=1)
    return scores[:, :-1]


def baselines(bench: Bench) -> Iterator[Row]:
    """The teacher is mixed with the same BM25, in the same way."""
    model, teacher = student(bench, bench.devices[-1]), _teacher(bench)
    rows: dict[str, Row] = {"bm25": {}, "teacher": {"stsb": stsb(teacher.encode, bench.data)}, "across": {}}
    for name in SEARCHES:
        search = Search.of(bench.data, name)
        queries, documents = (
            unit_vectors(teacher.encode, list(each.values())) for each in (search.queries, search.documents)
        )
        cosines = queries @ documents.T
        mixed = _standardized(cosines) + _standardized(_bm25_scores(model, search))
        rows["bm25"][name] = _ndcg(model, search, lexical_weight=1)
        rows["teacher"][name] = _ndcg_of(cosines, search), _ndcg_of(mixed, search)
        rows["across"][name] = [_ndcg(model, search, vectors=documents, lexical_weight=each) for each in (0, "auto")]
    if bench.static_model:
        rows["published"] = _scores(embedgpu.load(bench.static_model), bench.data)
    yield from ({"model": name} | row for name, row in rows.items())
