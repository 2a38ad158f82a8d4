"""Ranking by vectors and BM25."""

import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import topic_lines
from searching import DOCUMENTS, QUERIES, assert_same_listings, require_bm25, search_model

import embedgpu

require_bm25()


def plain_bm25(queries, documents):
    counts = [Counter(text.replace("_", " ").split()) for text in documents]
    frequencies = Counter(term for each in counts for term in each)
    mean_length = np.mean([each.total() for each in counts])

    def score(query, document):
        return sum(
            math.log(1 + (len(counts) - frequencies[term] + 0.5) / (frequencies[term] + 0.5))
            * document[term]
            / (document[term] + 1.2 * (0.25 + 0.75 * document.total() / mean_length))
            for term in set(query.replace("_", " ").split())
        )

    return np.array([[score(query, document) for document in counts] for query in queries])


def standardised(scores):
    return (scores - scores.mean(axis=1, keepdims=True)) / scores.std(axis=1, keepdims=True)


def assert_lists_the_best(found, expected):
    k = found.scores.shape[1]
    np.testing.assert_allclose(found.scores, -np.sort(-expected)[:, :k], atol=1e-3)
    np.testing.assert_allclose(found.scores, np.take_along_axis(expected, found.indices, 1), atol=1e-3)


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
@pytest.mark.parametrize(("weight", "k"), [(0.02, 5), (0.5, 5), (0.95, 5), (0.5, 100), (0.5, -1)])
def test_scores_mix_both_kinds_after_standardising_them(device, similarity, weight, k):
    model = search_model(similarity=similarity)
    similarities = model.embed(QUERIES) @ model.embed(DOCUMENTS, side="rhs").T
    expected = (1 - weight) * standardised(similarities) + weight * standardised(plain_bm25(QUERIES, DOCUMENTS))
    index = model.index(DOCUMENTS, lexical_weight=weight, language="none", device=device)
    assert_lists_the_best(model.predict(QUERIES, k, candidates=index, device=device), expected)


def test_a_weight_of_one_gives_bm25s_own_scores_for_documents_that_share_a_term(device):
    model = search_model()
    index = model.index(DOCUMENTS, lexical_weight=1, language="none")
    assert_lists_the_best(model.predict(QUERIES, 3, candidates=index, device=device), plain_bm25(QUERIES, DOCUMENTS))
    assert sorted(model.predict("rare36", 9, candidates=index).indices[0]) == [-1, *range(36, 300, 37)]


def test_a_weight_of_zero_is_the_plain_index(device):
    model = search_model()
    index = model.index(DOCUMENTS, lexical_weight="auto")
    assert index.lexical_weight == 0.5
    index.lexical_weight = 0
    expected = model.predict(QUERIES, candidates=DOCUMENTS, device=device)
    assert_same_listings(model.predict(QUERIES, candidates=index, device=device), expected)


def test_a_query_without_a_known_word_is_found_by_bm25(device):
    model = search_model()
    index = model.index(["w1_1 w1_2", "the Zebra's stripes", "w2_1"], lexical_weight=0.3)
    found = model.predict(["zebras", "giraffe", "", "w1_5"], 2, candidates=index, device=device)
    assert found.known.tolist() == [True, False, False, True]
    assert found.indices[:3].tolist() == [[1, -1], [-1, -1], [-1, -1]] and found.indices[3, 0] == 0


@pytest.mark.parametrize(
    ("language", "documents", "query"),
    [
        ("english", ["She was running to the station.", "A cat is on the mat."], "RUNS"),
        ("english", ["The Who", "a band"], "the who"),
        ("english", ["red shoes", "red hat"], "shoe"),
        ("english", ["a cat", "what is the dog for"], "what is the cat"),
        ("german", ["Die Häuser sind in der Stadt.", "Er ist mit dem Hund da."], "das Haus"),
        ("french", ["Il y a des chevaux dans le pré.", "Elle est dans la maison."], "le cheval"),
        ("russian", ["Он был в большом городе.", "Она не на работе."], "города"),
        ("english", ["我喜欢北京烤鸭", "上海的天气很好"], "北京"),
        ("english", ["我的猫很可爱", "上海天气"], "猫"),
        ("english", ["iPhoneのカメラを買った", "明日は雨です"], "カメラ iphone"),
        ("english", ["ฉันชอบกินข้าวผัด", "วันนี้ฝนตก"], "ข้าวผัด"),
        ("english", ["서울에서 만나요", "부산은 덥다"], "서울"),
        ("english", [b"caf\xe9 noir", "tea"], b"caf\xe9"),
    ],
)
def test_words_match_in_any_language(language, documents, query):
    model = search_model()
    index = model.index(documents, lexical_weight=1)
    assert index.language == language
    assert model.predict([query], 2, candidates=index).indices.tolist() == [[0, -1]]


def test_the_language_can_be_named_also_for_a_saved_index():
    model = search_model()
    model.index(["taloissa", "koira"], lexical_weight=1).save("index")
    assert not model.predict("talo", candidates=model.index("index")).known[0]
    assert model.predict("talo", 1, candidates=model.index("index", language="finnish")).labels[0, 0] == "taloissa"


def test_threshold_and_exclude_input(device):
    model = search_model()
    index = model.index([*DOCUMENTS, "zebra", "zebra", "zebra foal"], lexical_weight=0.5)
    every, some = (model.predict(QUERIES, 20, candidates=index, threshold=t, device=device) for t in (None, 2))
    np.testing.assert_array_equal(some.indices, np.where(every.scores >= 2, every.indices, -1))
    assert 0 < (some.indices < 0).mean() < 1
    queries = ["zebra", DOCUMENTS[7]]
    every = model.predict(queries, 4, candidates=index, device=device)
    others = model.predict(queries, 3, candidates=index, exclude_input=True, device=device)
    assert others.labels[0].tolist() == ["zebra foal", None, None]
    assert every.indices[1].tolist() == [7, *others.indices[1]]


@pytest.mark.parametrize("documents", [["w1_1"], ["w1_1", "w1_1"], ["?!", "..."]])
def test_documents_that_do_not_differ_all_score_zero(device, documents):
    model = search_model()
    index = model.index(documents, lexical_weight=0.5)
    assert model.predict("w1_1", candidates=index, device=device).scores.tolist() == [[0] * len(documents)]
    assert model.predict("w1_1", 0, candidates=index, device=device).scores.shape == (1, 0)


@pytest.mark.parametrize("objective", ["supervised", "skipgram"])
def test_fasttexts_models_search_too(device, objective):
    model = getattr(embedgpu, objective)(topic_lines(300, 0).splitlines(), dim=8, bucket=100, thread=1, device="cpu")
    index = model.index(["zebra", *DOCUMENTS[:20], "__label__1"], lexical_weight=0.9)
    index.add(["__label__2", "okapi w1_1"])
    assert model.predict(["zebra", "okapi"], 1, candidates=index, device=device).indices.tolist() == [[0], [23]]


def test_what_cannot_use_bm25_is_refused(cli):
    model = search_model()
    index = model.index(DOCUMENTS, lexical_weight=0.5)
    with pytest.raises(embedgpu.SettingsError, match="takes no vectors"):
        model.predict(vectors=np.ones(16), candidates=index)
    with pytest.raises(embedgpu.SettingsError, match="takes no labels"):
        model.predict(["w1_1"], labels=["w1_2"], candidates=index)
    index.save("index")
    for basedoc in (index, "index"):
        with pytest.raises(embedgpu.SettingsError, match="BM25 cannot serve as the basedoc"):
            model.evaluate(["w1_1\tw1_2"], basedoc=basedoc)
    model.save("m")
    assert "BM25 cannot serve" in cli("query_predict m 1 index", expect=1).err


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *(({"lexical_weight": each}, "from 0 to 1") for each in (-0.1, 1.5, math.nan, "half", True)),
        ({"lexical_weight": 1, "language": "germn"}, "Did you mean.*german"),
        ({"language": "german"}, "Only BM25 has a language"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(embedgpu.SettingsError, match=message):
        search_model().index(DOCUMENTS, **keywords)


def test_without_the_library_the_message_names_the_extra():
    search_model().save("m")
    search_model().index(DOCUMENTS, lexical_weight=0.5).save("index")
    code = "import sys, embedgpu; sys.modules['bm25s'] = None; model = embedgpu.load('m', device='cpu');"
    code += "print(len(model.index('index', lexical_weight=0))); model.index('index')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "300\n" and "SettingsError: BM25 needs" in result.stderr and "`search`" in result.stderr


def test_bm25_does_not_start_jax():
    """JAX reserves most of a GPU's memory as it starts."""
    Path("jax").mkdir()
    Path("jax/__init__.py").write_text("")
    Path("jax/lax.py").write_text("def top_k(*arguments):\n    raise SystemExit('started')")
    for before in "", "import jax.lax; ":
        code = f"{before}import embedgpu.prediction.bm25; import jax.lax; print(jax.lax.top_k.__name__)"
        assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "top_k\n"
