"""Raw texts give the same vectors on either device as through the host's reader, wherever their bytes fall."""

import dataclasses
import random

import numpy as np
import plain_reader
import pytest
import reference

import embedgpu
from embedgpu.backends.choice import open_backend
from embedgpu.backends.gpu.reading import SEGMENT_BYTES
from embedgpu.core.encoder import Encoder
from embedgpu.core.tables import Side
from embedgpu.core.texts import Texts
from embedgpu.prediction import batches
from embedgpu.prediction.encoder import DeviceEncoder
from embedgpu.prediction.plain import PlainBackend

WORDS = [
    b"a",
    b"oak",
    b"seven77",
    b"eight888",
    b"y" * 17,
    "caf\u00e9".encode(),
    "\u0e2a\u0e27\u0e31".encode(),
    b"\xff\x80",
]
LABELS = [b"__label__1", b"__label__2"]
ODD = [
    b"new",
    b"eight889",
    b"y" * 16 + b"z",
    b"__label__3",
    b"__label_",
    b"</s>x",
    b"\x01",
    b"\xef\xbb\xbfoak",
    b"x:2",
    b"\x80",
    "(OAK),Cafe\u0301\u200d!\u200ca".encode(),
]
GAPS = [b" "] * 8 + [b"  ", b"\t", b"\v", b"\f", b"\r", b"\n", b"\0"]
MODELS = {
    "words": (embedgpu.train, {"dim": 100}),
    "n-grams": (embedgpu.train, {"dim": 7, "ngrams": 3, "similarity": "dot", "share_emb": False}),
    "subwords": (embedgpu.train, {"dim": 16, "ngrams": 2, "minn": 2, "maxn": 4}),
    "intercept": (embedgpu.train, {"dim": 19, "ngrams": 2, "intercept": 5, "similarity": "dot"}),
    "cut intercept": (embedgpu.train, {"dim": 6, "maxn": 3, "intercept": 16, "tokenizer": "words"}),
    "literal": (embedgpu.train, {"dim": 3, "ngrams": 2, "labels": ["1", "2"]}),
    "classifier": (embedgpu.supervised, {"dim": 2, "word_ngrams": 2}),
    "long n-grams": (embedgpu.supervised, {"dim": 5, "word_ngrams": 40}),
    "language": (embedgpu.supervised, {"dim": 130, "word_ngrams": 2, "minn": 1, "maxn": 5}),
    "literal classifier": (embedgpu.supervised, {"dim": 4, "word_ngrams": 2, "labels": [1, 2]}),
    "skipgram": (embedgpu.skipgram, {"dim": 9, "min_count": 1}),
    "cut words": (embedgpu.train, {"dim": 6, "ngrams": 2, "tokenizer": "words"}),
    "cut literal": (embedgpu.train, {"dim": 6, "minn": 2, "maxn": 4, "labels": ["1", "2"], "tokenizer": "words"}),
    "cut classifier": (embedgpu.supervised, {"dim": 2, "word_ngrams": 2, "tokenizer": "words"}),
    "cut literal classifier": (embedgpu.supervised, {"dim": 2, "labels": [1, 2], "tokenizer": "words"}),
    "cut skipgram": (embedgpu.skipgram, {"dim": 9, "min_count": 1, "tokenizer": "words"}),
    "prefix like a piece": (embedgpu.train, {"dim": 6, "ngrams": 2, "label": "_", "tokenizer": "words"}),
    "pieces": (embedgpu.train, {"dim": 6, "ngrams": 2, "tokenizer": "sentencepiece"}),
    "classifier of pieces": (embedgpu.supervised, {"dim": 2, "word_ngrams": 2, "tokenizer": "sentencepiece"}),
    "cbow of pieces": (embedgpu.cbow, {"dim": 4, "min_count": 1, "maxn": 0, "tokenizer": "sentencepiece"}),
    "cbow": (embedgpu.cbow, {"dim": 4, "min_count": 1, "maxn": 0}),
}


def model_named(name):
    train, keywords = MODELS[name]
    model = train(
        [b" ".join([*WORDS, label]) for label in LABELS], epoch=0, bucket=101, device="cpu", **keywords
    ).predictor.model
    model.tables.values[:] = np.random.default_rng(0).normal(size=model.tables.values.shape)
    return model


def drawn_text(generator, tokens):
    picks = generator.choices([*WORDS * 3, *LABELS, *ODD, *[b"</s>"] * (generator.random() < 0.2)], k=tokens)
    return b"".join(generator.choice(GAPS) + token for token in picks)[generator.random() < 0.7 :]


def raw(texts):
    return Texts.of(texts, lambda size: np.full(size, ord("a"), np.uint8))


def assert_as_on_the_host(backend, model, texts, side=Side.LEFT):
    vectors, contents = DeviceEncoder(backend, model).embed(raw(texts), side)
    bags = batches.read(raw(texts), Encoder(model), as_bags=True).queries
    expected, expected_contents = DeviceEncoder(open_backend("cpu", 1), model).embed(bags, side)
    np.testing.assert_allclose(backend.to_host(vectors), expected.array, atol=3e-5, rtol=3e-5)
    np.testing.assert_array_equal(contents, expected_contents)


@pytest.mark.parametrize("name", MODELS)
def test_drawn_texts(backend, name):
    generator = random.Random(name)
    texts = [drawn_text(generator, tokens) for tokens in [0, 1, 1, 1, 2, 3, 5, 31, 32, 33, 64, 65, 129] * 4 + [900]]
    texts += [*WORDS, *LABELS, *ODD, b"</s>", b"a </s> oak", b" ", b"\n", b"a\r\n", b"z" * 300]
    assert_as_on_the_host(backend, model_named(name), texts, Side.RIGHT if name == "n-grams" else Side.LEFT)


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name][0] in (embedgpu.train, embedgpu.supervised)])
def test_the_plain_steps_agree(name):
    generator = random.Random(name)
    texts = [drawn_text(generator, tokens) for tokens in [0, 1, 1, 2, 3, 5, 31] * 4]
    assert_as_on_the_host(PlainBackend(1), model_named(name), [*texts, *WORDS, *LABELS, *ODD, b"a </s> oak", b"a\r\n"])


@pytest.mark.parametrize("name", ["n-grams", "classifier", "language", "skipgram", "cut classifier", "cut skipgram"])
def test_every_byte_of_a_phrase_on_the_edge_of_a_segment(backend, name):
    phrase = b"oak __label__1 eight888  caf\xc3\xa9 </s> a"
    texts = [b"a".ljust(SEGMENT_BYTES - shift) + phrase for shift in range(len(phrase) + 2)]
    texts += [b"a" + b" " * (2 * SEGMENT_BYTES) + b"oak", b"a " + b"y" * (SEGMENT_BYTES + 9) + b" oak"]
    texts += [b"oak a".rjust(SEGMENT_BYTES + shift) for shift in (-1, 0, 1)]
    assert_as_on_the_host(backend, model_named(name), texts)


def test_empty_tokens_of_an_old_model_count(backend):
    model = model_named("n-grams")
    spelling = dataclasses.replace(model.dictionary.spelling, empty_tokens=True)
    model = dataclasses.replace(model, dictionary=model.dictionary.with_spelling(spelling))
    assert Encoder(model).reading.empty_tokens
    assert_as_on_the_host(backend, model, [b"a  oak", b" a", b"a ", b"  ", b"a\t\toak" + b" " * SEGMENT_BYTES, b""])


def test_against_the_plain_reader(backend):
    model, generator = model_named("n-grams"), random.Random(1)
    rows = {symbol: row for row, symbol in enumerate(model.dictionary.symbols.as_list())}
    lines = [generator.choices(WORDS + LABELS + ODD[:4], k=count) for count in (0, 1, 2, 40, 700)]
    bags = [
        [(rows[token], 1) for token in line if token in rows]
        + [*plain_reader.ngram_features(line, model.settings, len(rows))]
        for line in lines
    ]
    expected = [reference.project(model.tables.lhs, bag, model.settings) for bag in bags]
    np.testing.assert_allclose(
        DeviceEncoder(backend, model).vectors(raw(list(map(b" ".join, lines)))), expected, atol=1e-4
    )


def test_only_a_text_with_a_damaged_row_is_refused(device):
    data = model_named("classifier")
    data.tables.values[0, data.dictionary.symbols.as_list().index(b"oak")] = np.nan
    model = embedgpu.Model(data)
    assert model.predict(["a", "a"], device=device).known.all()
    for texts in ("oak", ["a", "oak"]):
        for query in (model.predict, model.embed):
            with pytest.raises(embedgpu.ModelFileError, match="damaged"):
                query(texts, device=device)


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 200])
def test_lines_are_found_across_the_blocks_of_the_search(size):
    generator = random.Random(size)
    content = b"".join(generator.choices([b"\n", b"\r\n", b"ab", b"\r", b"\xef\xbb\xbf"], k=size)) + b"\n"
    lines = Texts.of_lines(np.frombuffer(bytearray(content + b"\n" * 64), np.uint8), True, True)
    assert lines.as_list() == [
        line.removesuffix(b"\r").removeprefix(b"\xef\xbb\xbf") for line in content.split(b"\n")[:-1]
    ]
