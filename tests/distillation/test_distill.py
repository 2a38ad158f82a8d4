"""A student learns a teacher's vectors, from whatever form they come in, and can then be trained further."""

import json
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pretrained import tiny_tokenizer
from searching import require_bm25

import embedgpu
from embedgpu.config.distilling import DistillSettings
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import unit_rows
from embedgpu.core.tables import aligned_zeros, row_stride
from embedgpu.planning.job import Job, plan_job
from embedgpu.text import joining
from embedgpu.text.in_memory import LabelledTexts
from embedgpu.training.trainer import Trainer

TOPICS, WORDS_PER_TOPIC, DIM = 6, 20, 24
WORDS = [f"t{topic}w{word}" for topic in range(TOPICS) for word in range(WORDS_PER_TOPIC)]
_generator = np.random.default_rng(0)
ROWS = np.repeat(_generator.normal(size=(TOPICS, DIM)), WORDS_PER_TOPIC, axis=0) + _generator.normal(size=(120, DIM))


def sentences(count, seed=0, words=slice(None), topic=None):
    """Each is about one topic."""
    generator, table = np.random.default_rng(seed), np.reshape(WORDS, (TOPICS, -1))[:, words]
    topics = generator.integers(TOPICS, size=count) if topic is None else [topic] * count
    return [" ".join(generator.choice(table[each], generator.integers(2, 12))) for each in topics]


def teach(texts):
    """The teacher is itself a sum of rows, so a student can match it."""
    rows = dict(zip(WORDS, ROWS, strict=True))
    return np.array([sum(rows.get(word, ROWS[0]) for word in text.split() or [""]) for text in texts], np.float32)


TEXTS = sentences(1500)


def cosines(model, texts):
    return (model.embed(texts) * unit_rows(teach(texts))).sum(axis=1)


class Undamped(Job):
    safe_concurrency = 40

    def crowding(self, stale, tile_size):
        return np.zeros(len(self.profile.rows))


@pytest.mark.parametrize(("dim", "deterministic"), [(3, False), (100, True), (384, False)])
def test_a_wave_turns_each_text_towards_its_own_target(backend, dim, deterministic):
    """No word occurs twice, so the order of the updates cannot matter."""
    settings = DistillSettings(dim=dim, epoch=1, lr=0.01, term_lr=0.01, norm=1e6, deterministic=deterministic)
    texts = LabelledTexts([" ".join(f"w{i}_{j}" for j in range(1 + i % 45)) for i in range(90)], None)
    scan = texts.scan_every_line(settings, texts.spelling)
    dictionary, _ = Dictionary.from_counts(*scan[:3], settings, scan.spelling)
    bags, generator = scan.build(dictionary), np.random.default_rng(0)
    numbers = generator.permutation(5000)[:90].astype(np.int32)  # Most are no row of the table.
    corpus = joining.with_labels(bags, np.ones(90, np.int64), numbers, np.empty(0))
    targets = aligned_zeros(5000, row_stride(dim))
    targets[:, :dim] = unit_rows(generator.normal(size=(5000, dim)))
    model = ModelData.untrained(settings, dictionary)
    expected, loss = model.tables.lhs.astype(np.float64), 0
    for line, number in enumerate(numbers):
        rows = bags.tokens[bags.bag_starts[line] : bags.bag_starts[line + 1]]
        vector, target = unit_rows(expected[rows].sum(axis=0)[None])[0], targets[number, :dim]
        gradient = vector @ target * vector - target
        expected[rows] -= settings.lr * gradient / np.sqrt(np.mean(gradient**2) + 1e-6)
        loss += 1 - vector @ target
    job = Undamped(**vars(plan_job(model, corpus, targets=targets)))
    trainer, before = Trainer(job, backend.engine(job, model.tables)), targets.copy()
    np.testing.assert_allclose(trainer.train(0, trainer.tiles), [loss], rtol=1e-4)
    trainer.engine.write_back()
    trainer.close()
    np.testing.assert_allclose(model.tables.lhs, expected, atol=1e-5)
    np.testing.assert_array_equal(targets, before)


def test_the_student_matches_on_new_texts_and_says_how_well(device):
    model, new = embedgpu.distill(TEXTS, teach(TEXTS), device=device), sentences(300, seed=1)
    assert cosines(model, new).mean() > 0.99
    agreement = model.agreement
    assert (agreement.texts, agreement.is_centred) == (len(set(TEXTS)) // 20, False)
    assert agreement.cosine == pytest.approx(cosines(model, new).mean(), abs=0.005)
    assert agreement.neighbours > 0.85
    assert pickle.loads(pickle.dumps(model)).agreement == agreement
    found = model.predict(new, k=1, candidates=model.index(new, vectors=teach(new)))
    assert (found.labels[:, 0] == np.array(new)).mean() > 0.95


@pytest.mark.parametrize(
    "keywords",
    [
        {"tokenizer": "space"},
        {"tokenizer": "sentencepiece"},
        {"tokenizer": "tokenizer.json"},
        {"ngrams": 2, "bucket": 99},
    ],
    ids=str,
)
def test_the_student_reads_new_texts_as_it_read_its_own(keywords):
    tiny_tokenizer("bytes", TEXTS).save("tokenizer.json")
    model = embedgpu.distill(TEXTS, teach(TEXTS), model="m.safetensors", **keywords)
    assert model.agreement.cosine > 0.8
    assert cosines(embedgpu.load("m.safetensors"), sentences(100, seed=1)).mean() > 0.8


def test_the_agreement_is_that_of_texts_which_were_not_learned():
    texts = [f"a{number} b{number}" for number in range(400)] * 3
    vectors = np.tile(np.random.default_rng(0).normal(size=(400, DIM)), (3, 1))
    model = embedgpu.distill(texts, vectors)
    assert np.median((model.embed(texts) * unit_rows(vectors)).sum(axis=1)) > 0.99
    assert abs(model.agreement.cosine) < 0.2


def test_vectors_in_a_narrow_cone_are_learned_without_its_axis():
    """As in real text, a word recurs too seldom to make up for the lengths of its texts."""
    generator = np.random.default_rng(0)
    rows, bags = generator.normal(size=(600, 64)), [generator.integers(600, size=2 ** (n % 6)) for n in range(6000)]
    texts = [" ".join(f"w{word}" for word in bag) for bag in bags]
    vectors = unit_rows(np.array([rows[bag].sum(axis=0) for bag in bags])) + np.full(64, 2 / 8)
    model = embedgpu.distill(texts[200:], vectors[200:], epoch=10)
    assert model.agreement.is_centred
    assert model.agreement.cosine > 0.99
    found = model.predict(texts[:200], k=1, candidates=model.index(texts[:200], vectors=vectors[:200]))
    assert (found.labels[:, 0] == np.array(texts[:200])).mean() > 0.95


def test_a_deterministic_run_repeats_at_any_thread_count(device):
    tables = [
        embedgpu.distill(TEXTS, teach(TEXTS), deterministic=True, thread=thread, epoch=3, device=device).lhs_table
        for thread in (1, 2)
    ]
    np.testing.assert_array_equal(*tables)


def test_every_form_of_the_data_gives_the_same_model(cli):
    texts, same = [*TEXTS[:200], "", TEXTS[0]], {"deterministic": True, "epoch": 2, "device": "cpu"}
    vectors = teach(texts)
    frame = pd.DataFrame({"id": 7, "title": "no text", "text": texts, "embedding": list(vectors)})
    np.save("vectors.npy", vectors)
    Path("texts.txt").write_text("\n".join(texts) + "\n")
    Path("shards").mkdir()
    frame[:50].to_parquet("shards/0.parquet")
    frame[50:].to_parquet("shards/1.parquet")
    listed = frame.assign(embedding=vectors.tolist()).rename(columns={"text": "body", "embedding": "ada"})
    listed.to_csv("table.csv.gz", index=False)
    Path("table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed.to_dict("records")))
    expected = embedgpu.distill(texts, vectors, **same).lhs_table
    forms = [
        (frame, None, {}),
        (frame["text"], frame["embedding"], {}),
        (frame, vectors.astype(np.float64), {}),
        ("shards", "embedding", {}),
        ("shards", Path("vectors.npy"), {}),
        ("texts.txt", "vectors.npy", {}),
        ("table.csv.gz", "ada", {"field": "body"}),
        ("table.jsonl", "ada", {"field": "body"}),
    ]
    for source, given, keywords in forms:
        np.testing.assert_array_equal(embedgpu.distill(source, given, **keywords | same).lhs_table, expected)
    result = cli(
        "distill table.jsonl -vectors ada -field body -model m.safetensors -deterministic 1 -epoch 2 -device cpu"
    )
    assert b"Agreement: on 10 held-out texts, the mean cosine with the teacher is 0." in result.out
    np.testing.assert_array_equal(embedgpu.load("m.safetensors").lhs_table, expected)
    assert "-dim" in cli("distill shards -model m.safetensors -dim 3 -epoch 1").err
    assert "also an input" in cli("distill texts.txt -vectors vectors.npy -model texts.txt", expect=1).err


class FakeTeacher:
    def __init__(self, name="", **options):
        self.tokenizer = tiny_tokenizer("uncased", WORDS)

    def encode(self, texts, show_progress_bar):
        return teach(texts)


def test_a_teacher_gives_its_tokenizer_and_the_vectors_of_words_that_the_texts_lack(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", types.SimpleNamespace(SentenceTransformer=FakeTeacher))
    Path("texts.txt").write_text("\n".join(sentences(1000, words=slice(0, 10))))
    cli("distill texts.txt -teacher someone/teacher -model m.safetensors")
    model = embedgpu.load("m.safetensors")
    assert model.settings["tokenizer"] == "huggingface"
    assert len(model.words) == FakeTeacher().tokenizer.get_vocab_size()
    assert cosines(model, sentences(100, seed=1, words=slice(0, 10))).mean() > 0.99
    assert cosines(model, sentences(100, seed=1, words=slice(10, None))).mean() > 0.7
    assert embedgpu.distill("texts.txt", teacher=FakeTeacher(), tokenizer="words").agreement.cosine > 0.99


NAN = np.where(np.arange(3)[:, None] == 1, np.nan, np.ones((3, 2)))


@pytest.mark.parametrize(
    ("texts", "vectors", "keywords", "message"),
    [
        (["a"], None, {}, "needs the texts' vectors, or a teacher"),
        (["a"], [[1]], {"teacher": "x"}, "a teacher or its vectors, not both"),
        (["a"], None, {"teacher": 3}, "teacher must be a name"),
        (["a"], [[1]], {"dim": 3}, "distill takes no 'dim'"),
        (["a", "b"], [[1]], {}, "2 texts and 1 vectors"),
        (["a", "b"], [[1], [1, 2]], {}, "all of one length"),
        (["a", "b"], [1, 2], {}, "a matrix of numbers"),
        (["a", "b", "c"], NAN, {}, "Vector 1, counted from 0, holds NaN"),
        (["a", " "], [[0], [1]], {}, "no texts to learn from"),
        (["a"], "missing.npy", {}, "missing.npy"),
        ({"text": ["a", "b"], "embedding": [[1, 2], None]}, None, {}, "numbers in 'embedding', where the longest"),
        ({"text": ["a"], "vector": [[1]]}, None, {}, "embedding"),
        (["a"], [[1]], {"model": "m.bin"}, "cannot hold a tokenizer"),
    ],
)
def test_refusals(texts, vectors, keywords, message):
    with pytest.raises(embedgpu.EmbedGPUError, match=message):
        embedgpu.distill(texts, vectors, **keywords)


def test_without_sentence_transformers_a_name_asks_for_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(embedgpu.SettingsError, match="extra `teacher`"):
        embedgpu.distill(["a"], teacher="someone/teacher")


@pytest.fixture(params=["memory", "file", "folder"])
def start(request):
    """A student in each form that `init_model` takes. The folder's rows are as long as those of published models."""
    model = embedgpu.distill(TEXTS, teach(TEXTS), model="m.safetensors", deterministic=True)
    if request.param == "folder":
        model.predictor.model.tables.values[:] *= 100
        model.save("folder", format="model2vec")
    return {"memory": model, "file": "m.safetensors", "folder": "folder"}[request.param]


@pytest.mark.parametrize("function", [embedgpu.train, lambda *data, **rest: embedgpu.tune(*data, trials=3, **rest)])
def test_a_few_labelled_texts_make_a_classifier_of_words_that_they_lack(start, function, device):
    def labelled(count, words):
        return [f"__label__{n} {text}" for n in range(TOPICS) for text in sentences(count, 0, words, topic=n)]

    model = function(labelled(10, slice(0, 10)), init_model=start, device=device)
    assert model.labels[0] == "__label__0"
    assert model.evaluate(labelled(30, slice(10, None))).hit_at_1 > 0.9


def test_the_command_train_gives_it_its_first_labels(cli):
    embedgpu.distill(TEXTS, teach(TEXTS), model="m.safetensors")
    Path("train.txt").write_text("__label__a t0w0\n__label__b t1w0\n")
    cli("train -trainFile train.txt -initModel m.safetensors -model c.safetensors")
    assert embedgpu.load("c.safetensors").predict("t1w5 t1w6", k=1).labels[0, 0] == "__label__b"


def test_pairs_adapt_it_and_tune_decides_how_far(start, device):
    asking, answering = slice(0, 10), slice(10, None)

    def pairs(shift, seed):
        """An answer is about the topic so many places after its question's."""
        questions = [text for n in range(TOPICS) for text in sentences(40, seed, asking, topic=n)]
        answers = [text for n in range(TOPICS) for text in sentences(40, seed + 1, answering, (n + shift) % TOPICS)]
        return [f"{question}\t{answer}" for question, answer in zip(questions, answers, strict=True)]

    def share_of_next_topic(model):
        answers = [text for n in range(TOPICS) for text in sentences(5, 8, answering, topic=n)]
        return (model.predict(sentences(50, 7, asking, topic=0), k=1, candidates=answers).indices // 5 == 1).mean()

    keywords = {"file_format": "labelDoc", "init_model": start, "device": device, "metric": "mrr", "trials": 4}
    adapted = embedgpu.tune([pair for seed in range(0, 12, 2) for pair in pairs(1, seed)], **keywords)
    assert adapted.tuning.keywords["epoch"] > 0
    assert share_of_next_topic(adapted) > 0.9
    kept = embedgpu.tune(pairs(1, 0), validation_data=pairs(0, 20), **keywords)
    assert kept.tuning.keywords["epoch"] == 0
    assert cosines(kept, sentences(50, seed=1)).mean() > 0.99


@pytest.mark.parametrize("helps", ["vectors", "bm25"])
def test_tune_chooses_the_share_of_bm25(helps):
    require_bm25()
    generator, start = np.random.default_rng(0), embedgpu.distill(TEXTS, teach(TEXTS))
    questions, answers = sentences(400, seed=1), sentences(400, seed=2)
    if helps == "bm25":  # Only a name that the model does not know joins them.
        pairs = [f"{q} name{n}\t{a} name{n}" for n, (q, a) in enumerate(zip(questions, answers, strict=True))]
    else:  # They hold the same words, and names that mislead.
        pairs = [f"{q} name{n}\t{q} name{generator.integers(400)}" for n, q in enumerate(questions)]
    model = embedgpu.tune(pairs, file_format="labelDoc", init_model=start, trials=1, epoch=0)
    weight = model.tuning.keywords["bm25_weight"]
    assert weight > 0.5 if helps == "bm25" else weight < 0.5
    model.save("m.safetensors")
    assert embedgpu.load("m.safetensors").index(answers, lexical_weight="auto").lexical_weight == weight


@pytest.mark.parametrize("blank", ["\f", "\v"])
def test_a_column_of_rare_white_space_does_not_stop_the_choice_of_bm25s_share(blank):
    require_bm25()
    start = embedgpu.distill(TEXTS, teach(TEXTS))
    keywords = {"file_format": "labelDoc", "init_model": start, "trials": 1, "epoch": 0}
    texts = enumerate(zip(sentences(400, seed=1), sentences(400, seed=2), strict=True))
    pairs = [f"{question} name{n}\t{answer} name{n}\t{blank}" for n, (question, answer) in texts]
    tuned = embedgpu.tune(pairs, validation_data=[*pairs[:100], f"{TEXTS[0]}\t{blank}"], **keywords)
    assert tuned.tuning.keywords["bm25_weight"] > 0.5
