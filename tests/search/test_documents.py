"""Documents with ids: the forms that they come in, adding and removing them, and saving them."""

import gzip
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import topic_lines
from searching import DOCUMENTS, QUERIES, assert_same_listings, require_bm25, search_model

import embedgpu
from embedgpu.formats.framing import read_metadata
from embedgpu.prediction.candidates import Candidates

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDS = [{"_id": "b", "title": "w1_1", "text": "w1_2"}, {"_id": "007", "title": "", "text": "w2_1"}]
EXPECTED = {"b": "w1_1 w1_2", "007": "w2_1"}


@pytest.fixture(params=[0, 0.5])
def weight(request):
    if request.param:
        require_bm25()
    return request.param


def held(index):
    found = search_model().predict("w1_1", -1, candidates=index)
    return dict(zip(found.ids[0].tolist(), found.labels[0], strict=True))


def written(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def test_documents_in_memory():
    model = search_model()
    by_id = {record["_id"]: {"title": record["title"], "text": record["text"]} for record in RECORDS}
    for documents in (EXPECTED, by_id, RECORDS, pd.DataFrame(RECORDS), pd.DataFrame(RECORDS).to_dict("list")):
        assert held(model.index(documents)) == EXPECTED
    assert held(model.index(list(EXPECTED.values()), ids=np.array(list(EXPECTED)))) == EXPECTED
    frame = pd.DataFrame({"sku": [7, 3], "name": ["w1_1", None], "about": ["w1_2", "w2_1"]})
    assert held(model.index(frame, field="name,about", id_field="sku")) == {7: "w1_1 w1_2", 3: "w2_1"}
    assert held(model.index(frame, field="about")) == {0: "w1_2", 1: "w2_1"}


@pytest.mark.parametrize(
    ("name", "content", "keywords"),
    [
        ("corpus.jsonl", "".join(json.dumps(record) + "\n" for record in RECORDS), {}),
        ("corpus.csv", "\ufeffID;Title;Text\r\nb;w1_1;w1_2\r\n007;;w2_1\r\n", {}),
        ("corpus.csv.gz", gzip.compress(b"body,key\nw1_1 w1_2,b\nw2_1,007\n"), {"field": "body", "id_field": "key"}),
        ("corpus.tsv", "id\ttext\nb\tw1_1 w1_2\n007\tw2_1\n", {}),
        ("corpus.tsv", "b\tw1_1 w1_2\n007\tw2_1\n", {}),
        ("corpus.tsv", "b\tw1_1 w1_2\r\n007\tw2_1".encode("utf-16"), {}),
        ("corpus.csv", "Our articles\n\nid,text\nb,w1_1 w1_2\n007,w2_1\n", {}),
        ("corpus", "b,w1_1,w1_2\n007,,w2_1\n", {"header": False}),
        ("corpus.parquet", pd.DataFrame(RECORDS).to_parquet(), {}),
    ],
    ids=range(9),
)
def test_tables(name, content, keywords):
    assert held(search_model().index(written(name, content), **keywords)) == EXPECTED


def test_plain_lines_stay_lines(caplog):
    assert held(search_model().index(written("lines.txt", "1\tw1_1\n\n2\tw2_1\n"))) == {0: "1\tw1_1", 2: "2\tw2_1"}
    assert not caplog.text
    assert held(search_model().index(written("lines.tsv", "w1_1 w1_2\nw2_1\n"))) == {0: "w1_1 w1_2", 1: "w2_1"}
    assert "each line of 'lines.tsv' is read as one text" in caplog.text


def test_a_folder_of_texts_or_of_tables(caplog):
    written("notes/a.txt", "w1_1\r\nw1_2\r\n")
    written("notes/deep/b.md", "# w2_1".encode("utf-16"))
    written("notes/c.docx", b"PK\x03\x04" + bytes(40))
    assert held(search_model().index("notes")) == {"a.txt": "w1_1\nw1_2", "deep/b.md": "# w2_1"}
    assert "not plain text: 'notes/c.docx'" in caplog.text
    assert list(held(search_model().index("notes/**/*.md"))) == ["deep/b.md"]
    for place, record in enumerate(RECORDS):
        written(f"shards/{place}.jsonl", json.dumps(record))
    assert held(search_model().index("shards")) == EXPECTED
    written("shards/2.csv", "text\nw1_1\n")
    with pytest.raises(embedgpu.DataError, match=r"2\.csv' has no column of ids"):
        search_model().index("shards")


@pytest.mark.parametrize(
    ("documents", "keywords", "message"),
    [
        (["a", "b"], {"ids": [12, "12"]}, "More than one document has the id '12'"),
        (["a", "b"], {"ids": [1]}, "1 ids for 2 texts"),
        (["a", "b"], {"ids": [1, None]}, "number 2 has none"),
        (["a"], {"ids": [(1, 2)]}, "a string or a number"),
        (EXPECTED, {"ids": [1, 2]}, "has an id already"),
        (["a"], {"field": "body"}, "describe a table"),
        (RECORDS, {"feild": "text"}, "Did you mean.*field"),
        (RECORDS, {"field": "body"}, "no column 'body'"),
        ({"id": [1, None], "text": ["a", "b"]}, {}, "Row 1 of the table has no id"),
        ({}, {}, "no documents"),
        (["a", "b"], {"vectors": np.ones((3, 16))}, "3 vectors for 2 documents"),
        (["a"], {"vectors": np.ones((1, 5))}, "shape"),
    ],
)
def test_bad_documents_are_refused(documents, keywords, message):
    with pytest.raises(embedgpu.EmbedGPUError, match=message):
        search_model().index(documents, **keywords)


def test_ids_are_in_frames_and_pickles(device):
    model = search_model()
    found = model.predict(["w2_2", "nothing"], 2, candidates=model.index({7: "w1_1", "x": "w2_1"}), device=device)
    assert pickle.loads(pickle.dumps(found)).ids.tolist() == [["x", 7], [None, None]]
    assert found.indices.tolist() == [[1, 0], [-1, -1]]
    frame = found.to_frame()
    assert list(frame) == ["id", "label", "score", "id_2", "label_2", "score_2", "known"] and frame["id_2"][0] == 7
    old = pickle.loads((FIXTURES / "v1" / "objects.pickle").read_bytes())["predictions"]
    assert old.ids is old.indices and "id" not in old.to_frame()


def test_a_changed_index_answers_as_a_new_one_does(device, weight, monkeypatch):
    model, documents = search_model(), dict(enumerate(DOCUMENTS))
    index = model.index(DOCUMENTS[:200], ids=range(200), lexical_weight=weight)
    index.save("index")
    index, embedded, embed = model.index("index"), [], Candidates.embedded

    def counting(candidates, model):
        embedded.append(candidates.size if candidates.vectors is None else 0)
        return embed(candidates, model)

    monkeypatch.setattr(Candidates, "embedded", counting)
    index.add(DOCUMENTS[200:], ids=range(200, 300))
    index.remove([str(each) for each in range(0, 300, 3)])
    index.add({3: "w1_1 zebra"})
    assert len(index) == 201 and 3 in index and 6 not in index
    found = model.predict(QUERIES, candidates=index, device=device)
    assert sum(embedded) == 101
    left = {key: text for key, text in documents.items() if key % 3} | {3: "w1_1 zebra"}
    fresh = model.index(left, lexical_weight=weight)
    assert_same_listings(found, model.predict(QUERIES, candidates=fresh, device=device))
    index.save("index")
    assert_same_listings(found, model.predict(QUERIES, candidates="index", device=device))


def test_weights_of_words_survive_a_change(device):
    model = search_model(use_weight=True)
    index = model.index({"a": "w1_1 w2_1"})
    index.add({"b": "w1_1:5 w2_1"})
    index.save("index")
    expected = model.predict("w1_2", candidates=["w1_1 w2_1", "w1_1:5 w2_1"]).scores
    np.testing.assert_allclose(model.predict("w1_2", candidates="index", device=device).scores, expected, atol=1e-5)


def test_documents_without_ids_keep_their_indices(weight):
    model = search_model()
    index = model.index(["w1_1", "", "w2_1", "w3_1"], lexical_weight=weight)
    index.remove([0, 3])
    index.save("index")
    index = model.index("index")
    index.add(["w4_1"])
    assert held(index) == {2: "w2_1", 4: "w4_1"}


def test_a_change_that_fails_changes_nothing(weight):
    index = search_model().index(EXPECTED, lexical_weight=weight)
    for change, message in [
        (lambda: index.add({"new": "w1_1", "b": "w2_2"}), "'b' already"),
        (lambda: index.add(["w1_1"]), "need them too"),
        (lambda: index.add({"new": "w1_1"}, vectors=np.ones(16)), "take no vectors"),
        (lambda: index.remove(["b", 7]), "no document with the id 7"),
    ]:
        with pytest.raises(embedgpu.DataError, match=message):
            change()
    assert held(index) == EXPECTED
    index.remove(EXPECTED.keys())
    with pytest.raises(embedgpu.DataError, match="index is empty"):
        held(index)
    index.add({"c": "w3_1"})
    assert held(index) == {"c": "w3_1"}


def test_a_classifiers_labels_cannot_be_changed():
    model = embedgpu.supervised(topic_lines(50, 0).splitlines(), dim=4, device="cpu")
    with pytest.raises(embedgpu.SettingsError, match="classifier's labels"):
        model.index(["__label__1"]).add(["w1_1"])


def test_queries_see_whole_changes_of_other_threads(device, weight):
    model = search_model()
    index = model.index(DOCUMENTS[:20], ids=range(20), lexical_weight=weight)

    def change(first):
        for step in range(first, first + 40, 2):
            index.add({step: f"w1_1 n{step}", step + 1: f"w1_1 n{step + 1}"})
            if step % 4:
                index.remove([step, step + 1])

    def ask(_):
        for _ in range(20):
            found = model.predict("w1_1", -1, candidates=index, device=device)
            added = {key: text for key, text in zip(found.ids[0], found.labels[0], strict=True) if key >= 100}
            assert all(text == f"w1_1 n{key}" and key ^ 1 in added for key, text in added.items())

    with ThreadPoolExecutor(4) as pool:
        for task in [pool.submit(work, first) for work in (ask, change) for first in (100, 200)]:
            task.result()
    assert len(held(index)) == len(index) == 60


def test_an_index_of_given_vectors(device):
    model = search_model()
    vectors = 3 * model.embed(["w2_1", "w1_1", "w3_1"])
    index = model.index({"a": "w1_1", "b": ""}, vectors=vectors[:2])
    index.save("index")
    index = model.index("index")
    with pytest.raises(embedgpu.DataError, match="need vectors too"):
        index.add({"c": "w1_1"})
    index.add({"c": "w1_1"}, vectors=vectors[2:])
    found = model.predict(["w1_1", "w2_1", "w3_1"], 1, candidates=index, device=device)
    assert found.ids.tolist() == [["b"], ["a"], ["c"]]
    np.testing.assert_allclose(found.scores, 1, atol=1e-5)
    with pytest.raises(embedgpu.SettingsError, match="given vectors cannot serve"):
        model.evaluate(["w1_1\tw1_2"], basedoc=index)
    with pytest.raises(embedgpu.DataError, match="made by another model"):
        search_model(seed=5).index("index")


def test_an_index_has_the_oldest_version_that_holds_it():
    for documents, version in ((DOCUMENTS, 1), (EXPECTED, 2)):
        search_model().index(documents).save("index")
        assert json.loads(read_metadata("index")["embedgpu_index"])["version"] == version


def test_the_stored_versions_open_and_can_be_changed():
    require_bm25()
    model = embedgpu.load(FIXTURES / "index_v1" / "model.tsv")
    first = model.index(FIXTURES / "index_v1" / "documents.index", lexical_weight=1)
    first.add(["birches"])
    assert model.predict(["birch", "oaks"], 2, candidates=first).indices.tolist() == [[4, -1], [3, 0]]
    second = model.index(FIXTURES / "index_v2" / "documents.index")
    assert (second.lexical_weight, second.language) == (0.25, "english")
    assert model.predict(["birch", "oak"], 1, candidates=second).ids.tolist() == [[12], ["a"]]
    second.add({"d": "willows"}, vectors=np.ones(model.dim))
    assert model.predict(["birch", "willow"], 1, candidates=second).indices.tolist() == [[2], [3]]
