"""Drawn flags, texts and model files give what the real fastText gives. To search further, raise `SEEDS`."""

import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import lines_of, topic_lines

import embedgpu
import embedgpu.fasttext
from embedgpu.core.pooling import MEAN
from embedgpu.core.texts import Texts
from embedgpu.prediction import batches
from embedgpu.training.run import Given, Run

fasttext = pytest.importorskip("fasttext", reason="the extra `peers` is not installed")

SEEDS = range(20)
BOM = b"\xef\xbb\xbf"
WORDS = [b"a", b"b", b"oak", b"elm", b"seven77", b"eight888", b"caf\xc3\xa9", "สวัสดี".encode(), b"\xff\x80", b"\x80x"]
WORDS += [
    b"\x01",
    b"\x1c\x85",
    b"\xc2\xa0",
    BOM + b"oak",
    b"</s>",
    b"</s>x",
    b"<s>",
    b"x:2",
    b"__weight__:2",
    b"y" * 17,
]
WORDS += [b"__label__x", b"#x", b"a__label__x"]
GAPS = [b" "] * 6 + [b"  ", b"\t", b"\v", b"\f", b"\r", b"\0"]
KEYWORDS = {"minCount": "min_count", "minCountLabel": "min_count_label", "wordNgrams": "word_ngrams"}
HEADER = ("version", "dim", "ws", "epoch", "minCount", "neg", "wordNgrams", "loss", "model", "bucket", "minn", "maxn")
DIM = 5


def draw_flags(generator, objective):
    choices = {
        "label": ["__label__", "__label__", "#", "-", "é", "<"],
        "minCount": [-1, 0, 1, 2, 12],
        "minCountLabel": [-1, 0, 3],
        "wordNgrams": [-1, 0, 1, 2, 3, 9],
        "minn": [-1, 0, 1, 2, 3, 5],
        "maxn": [-1, 0, 0, 1, 3, 4],
        "bucket": [13, 101],
        "neg": [-1, 0, 5],
        "t": [-1.0, 0.0, 0.01],
        "lr": [0.0, 0.1],
        "epoch": [-1, 0],
        "ws": [-1, 0, 5] if objective == "supervised" else [1, 5],
        "loss": ["softmax", "ova", "hs", "softmax", "ova", "hs", "ns"],
    }
    return {flag: generator.choice(values) for flag, values in choices.items()} | {"dim": DIM}


def draw_lines(generator, count, prefix, unseen=()):
    labels = [prefix.encode() + name for name in (b"", b"1", b"2", b"2", b"\xff", b"oak")]
    tokens = [*WORDS, *labels, *unseen]

    def line():
        length = generator.choice([0, 1, 2, 3, 5, 8, 13, 60])
        return b"".join(generator.choice(GAPS) + token for token in generator.choices(tokens, k=length))

    return [line()[generator.random() < 0.8 :] + generator.choice([b"", b"", b" ", b"\r"]) for _ in range(count)]


def write_examples(path, lines):
    """On purpose, we drop a byte order mark that starts a line of examples. A space shields it."""
    Path(path).write_bytes(b"".join(b" " * line.startswith(BOM) + line + b"\n" for line in lines))


def their_model(objective, flags):
    """Its dictionary of train.txt, with random tables, in which any wrong row shows."""
    if objective == "supervised":
        model = fasttext.train_supervised("train.txt", thread=1, verbose=0, **flags)
    else:
        model = fasttext.train_unsupervised("train.txt", model=objective, thread=1, verbose=0, **flags)
    generator = np.random.default_rng(0)
    shapes = model.get_input_matrix().shape, model.get_output_matrix().shape
    model.set_matrices(*(generator.normal(size=shape).astype(np.float32) for shape in shapes))
    model.save_model("theirs.bin")
    return model


def counts_of(model):
    found = [model.f.getVocab("surrogateescape"), model.f.getLabels("surrogateescape")]
    return [dict(zip(*each, strict=True)) for each in found]


def sentence_vector(model, line):
    """The module's own methods take no bytes, and so no invalid UTF-8."""
    model.f.getSentenceVector(vector := fasttext.FastText.fasttext.Vector(DIM), line + b"\n")
    return np.array(vector)


def assert_same_answers(path, lines):
    ours, theirs = embedgpu.load(path, device="cpu", label="__label__"), fasttext.load_model(path)
    np.testing.assert_allclose(ours.embed(lines), [sentence_vector(theirs, line) for line in lines], atol=1e-5)
    words = [
        word for word in (*WORDS, b"new", b"__label__new", b"oak elm", b"a\0b", b"") if theirs.f.getLabelId(word) < 0
    ]
    np.testing.assert_allclose(ours.word_vectors(words), [theirs.get_word_vector(word) for word in words], atol=1e-5)
    if ours.objective != "supervised":
        return
    found, module = ours.predict(lines, k=len(ours.labels)), embedgpu.fasttext.load_model(path)
    for line, labels, chances, known in zip(lines, found.labels, found.scores, found.known, strict=True):
        expected = {label: chance for chance, label in theirs.f.predict(line + b"\n", -1, 0.0, "surrogateescape")}
        given = {label: chance for label, chance in zip(labels, chances, strict=True) if label is not None}
        if not known:  # Only the module gives fastText's usual labels then.
            assert not given
            given = {label: chance for chance, label in module.f.predict(line + b"\n", -1, 0.0, "surrogateescape")}
        assert bool(given) == bool(expected), line
        # Hierarchical softmax does not list what falls below 1e-5.
        assert given == pytest.approx(dict.fromkeys(given, 0) | expected, abs=2e-5), line


def assert_same_examples(objective, flags, theirs):
    """Each example has the labels that fastText finds in it, and rows with the mean that fastText computes."""
    options = {KEYWORDS.get(flag, flag): value for flag, value in flags.items()} | {"loss": "softmax"}
    run = Run(Given("train.txt"), options, objective=objective)
    run.read()
    model, corpus = run.model, run.examples.corpus
    symbols = model.dictionary.symbols.as_list()
    words, labels = set(symbols[: model.dictionary.word_count]), set(symbols[model.dictionary.word_count :])
    table, buckets = theirs.get_input_matrix(), model.tables.lhs[len(symbols) :]
    table[[theirs.get_word_id(word) for word in symbols[: len(words)]]] = model.tables.lhs[: len(words)]
    table[len(words) : len(words) + len(buckets)] = buckets
    theirs.set_matrices(table, theirs.get_output_matrix())
    examples, ours = [[]], iter(lines_of(corpus))
    for token in re.findall(rb"[^\s\0]+", Path("train.txt").read_bytes().replace(b"\n", b" </s> ")):
        examples[-1].append(token)
        examples += [[]] * (token == b"</s>")
    for tokens in examples[:-1]:
        if objective != "supervised":
            if known := [token for token in tokens if token in words]:
                assert [symbols[row] for row, _ in next(ours)[0]] == known
            continue
        vector, answers = sentence_vector(theirs, b" ".join(tokens)), [token for token in tokens if token in labels]
        if answers and vector.any():
            features, *items = next(ours)
            assert [symbols[row] for ((row, _),) in items] == answers
            np.testing.assert_allclose(model.tables.lhs[[row for row, _ in features]].mean(axis=0), vector, atol=1e-5)
    assert next(ours, None) is None


@pytest.mark.parametrize("seed", SEEDS)
def test_drawn_flags_and_bytes(cli, seed):
    generator = random.Random(seed)
    objective = generator.choice(["supervised", "supervised", "supervised", "skipgram", "cbow"])
    flags = draw_flags(generator, objective)
    usable = (b"a b " + flags["label"].encode() + b"1 ") * 12
    write_examples("train.txt", [*draw_lines(generator, generator.choice([10, 80]), flags["label"]), usable])
    theirs = their_model(objective, flags)

    trainable = flags | {"thread": generator.choice([-1, 0, 2]), "seed": -3}
    cli(objective, "-input", "train.txt", "-output", "m", *(x for f, v in trainable.items() for x in (f"-{f}", v)))
    assert counts_of(fasttext.load_model("m.bin")) == counts_of(theirs)
    assert_same_examples(objective, flags, theirs)

    lines = draw_lines(generator, 60, flags["label"], [b"unseen", b"#new", b"__label__new", b"\xe2\x82"])
    if objective != "supervised" and not (flags["maxn"] and 0 <= flags["minn"] <= flags["maxn"] % 2**32):
        # For a known label's vector, fastText would read buckets that are unused here, or missing.
        lines = [line for line in lines if flags["label"].encode() not in line]
    assert_same_answers("theirs.bin", lines)
    assert_same_answers("m.bin", lines)
    if objective == "supervised":
        write_examples("test.txt", lines)
        # Its table of sigmoids makes ties, so only the whole list is sure to agree.
        k = generator.choice([1, 2]) if flags["loss"] in ("softmax", "hs") else 99
        expected = fasttext.load_model("theirs.bin").test("test.txt", k)
        assert embedgpu.fasttext.load_model("theirs.bin").test("test.txt", k) == pytest.approx(expected)


def with_header(content, **changes):
    content = bytearray(content)
    for name, value in changes.items():
        struct.pack_into("<i", content, 4 + 4 * HEADER.index(name), value)
    return bytes(content)


EDITS = {
    "version 11": lambda content: with_header(content, version=11),
    "version 10": lambda content: with_header(content, version=10),
    "more rows than buckets": lambda content: with_header(content, bucket=40),
    "unused buckets": lambda content: with_header(content, bucket=-1, wordNgrams=0, maxn=0),
    "no length fits": lambda content: with_header(content, minn=4, maxn=2),
    "negative values": lambda content: with_header(content, ws=-1, epoch=-1, minCount=-1, neg=-1),
    "bytes after the end": lambda content: content + b"more",
    "a repeated word": lambda content: content.replace(b"elm\0", b"oak\0"),
    "an empty word": lambda content: content.replace(b"seven77\0", b"\0"),
    "a word with a space": lambda content: content.replace(b"seven77\0", b"oak elm\0"),
    "a word spelled like a label": lambda content: content.replace(b"seven77\0", b"__label__new\0"),
    "a word that is a label too": lambda content: content.replace(b"seven77\0", b"__label__1\0"),
    "no end of line": lambda content: content.replace(b"</s>\0", b"<end>\0"),
}


@pytest.mark.parametrize("objective", ["supervised", "cbow"])
def test_odd_model_files(objective):
    generator = random.Random(0)
    write_examples("train.txt", draw_lines(generator, 80, "__label__"))
    their_model(objective, {"dim": DIM, "epoch": 0, "loss": "hs", "minn": 2, "maxn": 3, "wordNgrams": 2, "bucket": 50})
    lines = draw_lines(generator, 40, "__label__", [b"__label__new"])
    for name, edit in EDITS.items():
        Path(name).write_bytes(edit(Path("theirs.bin").read_bytes()))
        assert_same_answers(name, [line for line in lines if objective == "supervised" or b"__label__" not in line])


def test_word_vectors_whose_output_table_was_stripped():
    write_examples("train.txt", lines := draw_lines(random.Random(0), 80, "__label__"))
    theirs = their_model("skipgram", {"dim": DIM, "epoch": 0, "loss": "softmax", "bucket": 50})
    theirs.set_matrices(theirs.get_input_matrix(), np.zeros((0, DIM), np.float32))
    theirs.save_model("small.bin")
    assert_same_answers("small.bin", lines)


@pytest.mark.parametrize(
    "options",
    [{}, {"sg": 1, "hs": 1, "negative": 0}, {"max_n": 0}, {"min_n": 5, "max_n": 3}, {"sample": 0, "sorted_vocab": 0}],
    ids=str,
)
def test_gensims_model_files(options):
    models = pytest.importorskip("gensim.models")
    sentences = [["oak", "elm", "café", "oak elm", "__label__new", "a", "b"], ["a", "b", "สวัสดี"]] * 5
    model = models.FastText(sentences, vector_size=DIM, min_count=1, bucket=50, epochs=1, workers=1, **options)
    models.fasttext.save_facebook_model(model, "gensim.bin")
    assert_same_answers("gensim.bin", draw_lines(random.Random(0), 40, "__label__", [b"__label__new"]))


@pytest.mark.parametrize("loss", ["softmax", "ova", "hs"])
def test_probabilities_and_thresholds(cli, topics, device, loss):
    flags = {"loss": loss, "dim": 80, "epoch": 0, "wordNgrams": 2, "minn": 2, "maxn": 3, "bucket": 500}
    theirs = their_model("supervised", flags)
    lines = Path("test.txt").read_text().splitlines()
    found = embedgpu.load("theirs.bin").predict(lines, -1, threshold=0.05, device=device)
    for line, labels, chances in zip(lines, found.labels, found.scores, strict=True):
        expected = {label: chance for chance, label in theirs.f.predict(f"{line}\n", -1, 0.05, "strict")}
        assert dict(zip(labels[~np.isnan(chances)], chances, strict=False)) == pytest.approx(expected, abs=1e-5)
    count, precision, recall = theirs.test("test.txt", -1, 0.05)
    expected = f"N\t{count}\nP@-1\t{precision:.3g}\nR@-1\t{recall:.3g}\n"
    assert cli(f"test theirs.bin test.txt -1 0.05 -device {device}").out.decode() == expected


def test_a_very_long_line_and_token():
    lines = [b"__label__1 " + b"oak elm " * 20_000, b"__label__2 " + bytes(range(33, 256)) * 500]
    write_examples("train.txt", lines)
    flags = {"dim": DIM, "epoch": 0, "minn": 2, "maxn": 3, "wordNgrams": 2, "bucket": 5000}
    theirs = their_model("supervised", flags)
    embedgpu.supervised("train.txt", output="m", dim=DIM, epoch=0)
    assert counts_of(fasttext.load_model("m.bin")) == counts_of(theirs)
    # Rounding differs over so many rows. Summed in fastText's order they give its result, and in ours the truer one.
    ours = embedgpu.load("theirs.bin")
    bags = batches.read(
        Texts.of(lines, lambda size: np.zeros(size, np.uint8)), ours.predictor.encoder, as_bags=True
    ).queries
    np.testing.assert_allclose(
        ours.predictor.model.sums(bags, MEAN), [sentence_vector(theirs, line) for line in lines], atol=1e-3
    )
    exact = [ours.lhs_table[bags.rows(line)].mean(axis=0, dtype=np.float64) for line in (0, 1)]
    np.testing.assert_allclose(ours.embed(lines), exact, atol=3e-4)


def test_the_commands_give_what_python_gives(cli):
    lines = draw_lines(random.Random(1), 80, "__label__")
    write_examples("train.txt", lines)
    Path("queries.txt").write_bytes(BOM + b"".join(line + b"\n" for line in (*lines, BOM + b"elm")))
    for objective in ("supervised", "skipgram"):
        theirs = their_model(objective, {"dim": DIM, "epoch": 0, "loss": "hs", "maxn": 3, "bucket": 50})
        expected = [sentence_vector(theirs, line) for line in (*lines, BOM + b"elm")]
        cli("embed theirs.bin queries.txt -output v.npy")
        np.testing.assert_allclose(np.load("v.npy"), expected, atol=1e-5)
        printed = cli("embed_doc theirs.bin queries.txt").out.split(b"\n")[1::2]
        np.testing.assert_allclose([list(map(float, row.split())) for row in printed], expected, atol=1e-5)


def test_a_value_is_read_as_far_as_it_is_a_number(cli):
    Path("train.txt").write_text(topic_lines(20, 0).replace("__label__", "-t"))
    err = cli("supervised -input train.txt -output m -dim 9 -dim 4.7 -minCount 2x -lr .5f -label -t -epoch 1e1").err
    settings = embedgpu.load("m.bin").settings
    assert (settings["dim"], settings["min_count"], settings["epoch"]) == (4, 2, 10)
    assert re.findall(r"-(\w+) \S+ is read as (\S+),", err) == [("dim", "4"), ("minCount", "2"), ("lr", ".5")]
