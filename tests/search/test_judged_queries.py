"""nDCG, recall and MRR of queries with graded judgements."""

import math
import pickle
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from searching import DOCUMENTS, QUERIES, require_bm25, search_model

import embedgpu
from embedgpu.evaluation.retrieval import RetrievalTest
from embedgpu.prediction.document_index import content_of

QRELS = {"1": {"12": 2, "30": 1, "9": -1, "absent": 3}, "2": {"12": 0}}


def ordered_index():
    """The query w1_1 finds 9 first, then 30 and 12 with equal scores, then 5."""
    model = search_model()
    near, far = model.embed(["w1_1", "w2_1"])
    vectors = [near + far, near, far, near + far]
    return model.index(["a", "b", "c", "d"], ids=[30, 9, 5, 12], vectors=vectors)


def evaluated(qrels, **keywords):
    queries = {1: "w1_1", 2: "w1_1", 3: "w3_1"}
    return search_model().evaluate(queries, qrels=qrels, basedoc=ordered_index(), **keywords)


def test_fixed_values(device, caplog):
    metrics = evaluated(QRELS, k=3, device=device)
    ndcg = (1 / math.log2(3) + 2 / 2) / (3 + 2 / math.log2(3) + 1 / 2)
    expected = {"ndcg_at_k": ndcg, "recall_at_k": 2 / 3, "precision_at_k": 2 / 3, "mrr": 1 / 2}
    assert metrics.per_query == {1: pytest.approx(expected), 2: dict.fromkeys(expected, 0)}
    assert (metrics.queries, metrics.k, metrics.ndcg_at_k, metrics.mrr) == (2, 3, pytest.approx(ndcg / 2), 1 / 4)
    assert "1 of 4 judged documents, first 'absent'" in caplog.text
    assert pickle.loads(pickle.dumps(metrics)) == metrics
    assert evaluated(QRELS, k=1).mrr == evaluated(QRELS, k=3, threshold=0.99).mrr == 0
    assert evaluated(QRELS, k=-1).per_query[1]["precision_at_k"] == 2 / 4


ROWS = [(query, document, grade) for query, grades in QRELS.items() for document, grade in grades.items()]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("query-id\tcorpus-id\tscore\n", "{}\t{}\t{}\n"),
        ("\ufeffquery_id;doc_id;relevance\r\n", "{};{};{}\r\n"),
        ("", "{}\t{}\t{}\n"),
        ("", "{},{},{}.0\r\n"),
        ("", "{} 0 {} {}\n"),
        ("", "{}  Q0  {}  {} \n"),
        ("", "{}\t0\t{}\t{}\n"),
        ("", '{{"query-id": {}, "corpus-id": "{}", "score": {}}}\n'),
    ],
)
def test_files_of_judgements(header, row):
    Path("qrels").write_bytes((header + "".join(row.format(*each) for each in ROWS)).encode())
    assert evaluated("qrels") == evaluated(QRELS)


def test_a_frame_of_judgements():
    assert evaluated(pd.DataFrame(ROWS, columns=["qid", "docno", "label"])) == evaluated(QRELS)


@pytest.mark.parametrize(
    ("qrels", "keywords", "message"),
    [
        ({"1": {"12": 0.5}}, {}, "no whole number"),
        ({"1": {"12": 1, 12: 2}}, {}, "two grades"),
        ({"q1": {"12": 1}}, {}, "ids of the queries are not"),
        ({"1": {"d12": 1}}, {}, "ids of the documents are not"),
        ({}, {}, "no judgement"),
        ([1, 2], {}, "qrels must be"),
        (QRELS, {"k": 0}, "k of 1 or more"),
        (QRELS, {"prediction_file": "p", "seed": 1}, "no prediction_file and no seed"),
    ],
)
def test_bad_tests_are_refused(qrels, keywords, message):
    with pytest.raises(embedgpu.EmbedGPUError, match=message):
        evaluated(qrels, **keywords)


def drawn_task():
    """Every document has twins, so ties are everywhere. Some judged documents do not exist."""
    generator = random.Random(0)
    documents = {key: DOCUMENTS[key % 40] for key in range(120)}
    queries = dict(enumerate([*QUERIES, "nothing", "rare3"]))
    qrels = {
        str(query): {str(key): generator.randint(-1, 3) for key in generator.sample(range(130), 1 + query * 2)}
        for query in queries
    }
    return documents, queries, qrels


@pytest.mark.parametrize("weight", [0, 0.5, 1])
@pytest.mark.parametrize("k", [1, 10, 200])
@pytest.mark.parametrize("has_ids", [True, False])
def test_the_metrics_are_pytrec_evals(device, weight, k, has_ids):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    require_bm25()
    model, (documents, queries, qrels) = search_model(), drawn_task()
    index = model.index(documents if has_ids else list(documents.values()), lexical_weight=weight)
    ours = model.evaluate(queries, qrels=qrels, basedoc=index, k=k, device=device)
    names = {"ndcg_at_k": f"ndcg_cut_{k}", "recall_at_k": f"recall_{k}", "precision_at_k": f"P_{k}"}
    # With ids, a longer run gives the same at k, since its ties are cut in the same order.
    for depth, compared in [(k, names | {"mrr": "recip_rank"}), (-1, names)][: 2 if has_ids else 1]:
        found = model.predict(list(queries.values()), depth, candidates=index, device=device)
        run = {
            str(query): {str(key): float(score) for key, score in zip(*row, strict=True) if not np.isnan(score)}
            for query, *row in zip(queries, found.ids, found.scores, strict=True)
        }
        theirs = pytrec_eval.RelevanceEvaluator(qrels, set(compared.values())).evaluate(run)
        for name, their_name in compared.items():
            expected = [theirs[str(query)][their_name] for query in queries]
            assert [ours.per_query[query][name] for query in queries] == pytest.approx(expected, abs=1e-12)
            assert getattr(ours, name) == pytest.approx(np.mean(expected), abs=1e-12)


def test_one_test_scores_many_weights():
    require_bm25()
    model, (documents, queries, qrels) = search_model(), drawn_task()
    test = RetrievalTest.read(model.predictor, content_of(model.index(documents, lexical_weight=1)), queries, qrels, {})
    for weight in (0, 0.3, 1):
        expected = model.evaluate(queries, qrels=qrels, basedoc=model.index(documents, lexical_weight=weight))
        assert test.metrics(5, lexical_weight=weight) == expected
