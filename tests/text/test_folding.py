"""The compiled `words` tokenizer gives the pieces of the plain rule, on both devices."""

import random
import sys
import unicodedata

import numpy as np
import pytest

import embedgpu
from embedgpu.core.encoder import Encoder
from embedgpu.core.symbols import pack_strings
from embedgpu.core.texts import Texts
from embedgpu.core.tokenizer import Markup
from embedgpu.prediction import batches
from embedgpu.prediction.encoder import DeviceEncoder
from embedgpu.text.folder import Folder
from embedgpu.text.folding import pieces_of
from embedgpu.text.words import Words

MARKUP = Markup(b" \t\r\n", b"__label__", False, False, False, True)
ASSIGNED = [
    chr(code) for code in range(sys.maxunicode + 1) if unicodedata.category(chr(code)) not in ("Cn", "Co", "Cs")
]
MARKS = [each for each in ASSIGNED if unicodedata.category(each)[0] == "M"]
COMPOSITES = [each for each in ASSIGNED if unicodedata.decomposition(each)]
CASED = [each for each in ASSIGNED if each.casefold() != each]
JAMO = [chr(code) for code in [*range(0x1100, 0x1200), *range(0x3131, 0x3164), *range(0xAC00, 0xAC80)]]
AWKWARD = list("aAeI=<. \0\x1f\x85\xa0\xa8\xad\u0130\u0301\u0323\u0338\u0345\u1680\u200b\u200c\u200d\u2028\ufe0f\ufdfa")
BROKEN = [
    b"\x80",
    b"\xc3",
    b"\xc0\xaf",
    b"\xe0\x80\x80",
    b"\xed\xa0\x80",
    b"\xf4\x90\x80\x80",
    b"\xf8\x88\x80\x80",
    b"\xe2\x82",
]


def drawn_texts(seed, count):
    generator = random.Random(seed)

    def part():
        kind = generator.randrange(8)
        if kind == 0:
            return generator.choice(BROKEN)
        if kind == 1:
            parts = unicodedata.normalize("NFD", generator.choice(COMPOSITES))
            return generator.choice(["", "", "\xad", generator.choice(MARKS)]).join(parts).encode()
        return generator.choice([MARKS, COMPOSITES, CASED, JAMO, AWKWARD, AWKWARD][kind - 2]).encode()

    return [b"".join(part() for _ in range(generator.randint(0, 7))) for _ in range(count)]


def by_the_rule(text):
    return [piece.encode(errors="surrogateescape") for piece in pieces_of(text)]


def split(spelled):
    return [piece for piece in spelled.replace(b"\0", b" ").split(b" ") if piece]


def assert_as_the_rule(texts):
    for text, spelled in zip(texts, Folder(MARKUP).cut(Texts.of(texts)).as_list(), strict=True):
        assert split(spelled) == by_the_rule(text), text


def test_every_character_alone_and_in_company():
    assert_as_the_rule([f"{each} a{each}\u0301 \u1100{each}".encode() for each in ASSIGNED])


def test_drawn_sequences():
    assert_as_the_rule(drawn_texts(0, 40_000))


def test_texts_that_outgrow_the_buffers():
    texts = [("a" + "\u0301\u0323" * 3000).encode(), "\ufdfa".encode() * 20_000, b"!" * 70_000]
    assert_as_the_rule(texts)
    folder = Folder(MARKUP)
    for text in texts + drawn_texts(1, 300):
        assert split(folder.cut_one(text)) == by_the_rule(text)


def test_a_large_vocabulary_is_cut_as_a_small_one_is():
    words = [text for text in drawn_texts(2, 1000) if not set(text) & set(b" \0")]
    (starts, items), names = Words().pieces(pack_strings(words), 1)
    (large_starts, large_items), large_names = Words().pieces(pack_strings(words * 100), 1)
    assert large_names == names
    np.testing.assert_array_equal(large_items, np.tile(items, 100))
    np.testing.assert_array_equal(np.diff(large_starts), np.tile(np.diff(starts), 100))


@pytest.mark.parametrize("has_long_cluster", [False, True])
def test_a_device_finds_the_same_pieces(backend, has_long_cluster):
    texts = drawn_texts(3, 600)
    texts += [b" ".join(texts[:200]), b"".join(texts[:200])] + [("e" + "\u0301" * 99).encode()] * has_long_cluster
    trained = embedgpu.train(texts, labels=["x"] * len(texts), tokenizer="words", epoch=0, dim=8, device="cpu")
    model = trained.predictor.model
    encoder, bags = DeviceEncoder(backend, model), batches.read(Texts.of(texts), Encoder(model), as_bags=True).queries
    np.testing.assert_allclose(encoder.vectors(Texts.of(texts)), encoder.vectors(bags), atol=1e-5)
