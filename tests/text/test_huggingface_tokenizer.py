"""A tokenizer.json gives the pieces that its library gives, in training and in queries, on both devices."""

import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from pretrained import AWKWARD, SENTENCES, means, tiny_tokenizer, unknown_id

import embedgpu
from embedgpu.core.symbols import pack_strings
from embedgpu.core.texts import Texts
from embedgpu.core.tokenizer import NO_MARKUP
from embedgpu.prediction import batches
from embedgpu.prediction.encoder import DeviceEncoder
from embedgpu.prediction.features import FeatureLister
from embedgpu.text import wordpiece
from embedgpu.text.huggingface import HuggingFace
from embedgpu.text.wordpiece import WordPieceCutter

KINDS = ["uncased", "cased", "bytes", "unigram"]
CHARACTERS = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]


def saved(kind, texts=SENTENCES):
    tokenizer = tiny_tokenizer(kind, texts)
    tokenizer.save("tokenizer.json")
    return tokenizer


def ids_of(tokenizer, texts):
    unknown = unknown_id(tokenizer)
    encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
    return [[each for each in encoding.ids if each != unknown] for encoding in encodings]


def drawn_texts(seed, count):
    generator, words = random.Random(seed), " ".join(SENTENCES + AWKWARD[:-1]).split(" ")
    marks = "\u0301\u0323\u0345\u1b44\u302e\U0001d165\U0001d16d\u200d\xad\xa0\u2028\x85\t "

    def part():
        word = generator.choice(words)
        return generator.choice([word, word, " ", " ", word.upper(), word[1:], *generator.sample(marks, 2)])

    return ["".join(part() for _ in range(generator.randint(0, generator.choice([8, 80])))) for _ in range(count)]


def untrained(texts, **keywords):
    return embedgpu.train(texts, labels=["a"] * len(texts), tokenizer="tokenizer.json", dim=8, epoch=0, **keywords)


@pytest.mark.parametrize("kind", ["uncased", "cased"])
def test_compiled_wordpiece_gives_the_ids_of_the_library(kind):
    every_character = [f"fo{each}x {each}" for each in CHARACTERS[:0x21000:1] + CHARACTERS[0x21000::997]]
    texts = SENTENCES + AWKWARD + drawn_texts(0, 2000) + every_character
    tokenizer = saved(kind, SENTENCES + CHARACTERS[:0x3100] + ["a\U0001d165\U0001d16d\u302e\u1b44"])
    ours = HuggingFace.read("tokenizer.json")
    _, left_out = wordpiece.ids_of(
        ours.cutter(NO_MARKUP, 1).cutting, Texts.of([text.encode() for text in SENTENCES + AWKWARD])
    )
    assert left_out.tolist() == [len(SENTENCES) + 3, len(SENTENCES) + 8]  # Only these two need the library.
    starts, items = ours.ids(pack_strings(text.encode() for text in texts))
    assert [each.tolist() for each in np.split(items, starts[1:-1])] == [
        each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False)
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_of_embedding_sums_the_rows_of_the_librarys_pieces(kind, device):
    tokenizer, texts = saved(kind), SENTENCES + AWKWARD + drawn_texts(1, 300)
    model = untrained(texts, device=device)
    data = model.predictor.model
    assert isinstance(model.predictor.encoder.cutter, WordPieceCutter) == ("cased" in kind)
    rows = data.dictionary.find(pack_strings(data.dictionary.spelling.tokenizer.names).keyed())
    table = np.where(rows[:, None] >= 0, model.lhs_table[rows], 0)
    expected = means(table, ids_of(tokenizer, texts), normalize=True)
    np.testing.assert_allclose(model.embed(texts), expected, atol=1e-5)
    np.testing.assert_allclose([model.embed(text, device="cpu")[0] for text in texts], expected, atol=1e-5)
    lister = FeatureLister(model.predictor.encoder)
    listed = [[feature.row for feature in lister.features(text.encode())] for text in texts]
    np.testing.assert_allclose(means(model.lhs_table, listed, normalize=True), expected, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_training_reads_the_pieces_of_the_library(kind):
    tokenizer = saved(kind)
    texts = [*SENTENCES, *AWKWARD[3:5], AWKWARD[-1]]
    Path("pairs.txt").write_text("".join(f"{text}\t{text}\n" for text in texts))
    model = embedgpu.train("pairs.txt", file_format="labelDoc", tokenizer=Path("tokenizer.json"), dim=4, epoch=1)
    names = model.predictor.model.dictionary.spelling.tokenizer.names
    counts = np.bincount(np.concatenate(ids_of(tokenizer, texts)))
    expected = {names[number].decode(): 2 * count for number, count in enumerate(counts) if count}
    assert dict(zip(model.words, model.counts, strict=True)) == expected


@pytest.mark.parametrize("kind", ["uncased", "bytes"])
@pytest.mark.parametrize("label", ["__label__", "#"])
@pytest.mark.parametrize("function", [embedgpu.train, embedgpu.supervised, embedgpu.cbow])
def test_labels_and_ngrams_mean_in_a_query_what_they_mean_in_training(kind, label, function, backend):
    saved(kind)
    lines = [f"{label}x{number % 2} {text} {label}y the </s>s" for number, text in enumerate(SENTENCES)]
    ngrams = {"ngrams" if function is embedgpu.train else "word_ngrams": 2, "bucket": 50, "min_count": 1}
    model = function(lines, tokenizer="tokenizer.json", label=label, dim=8, epoch=1, device="cpu", **ngrams)
    encoder = DeviceEncoder(backend, model.predictor.model)
    queries = [*lines, f"the {label}new fox{label}x0 {label}", "the </s> fox", f"fox [SEP] {label}x1", " ".join(lines)]
    texts = Texts.of([query.encode() for query in queries])
    bags = batches.read(texts, encoder, as_bags=True).queries
    np.testing.assert_allclose(encoder.vectors(texts), encoder.vectors(bags), atol=1e-5)


def test_a_gpu_keeps_a_batch_in_which_a_few_texts_need_the_host(backend, monkeypatch):
    saved("uncased")
    texts = SENTENCES * 3 + AWKWARD + SENTENCES
    model = untrained(texts, device="cpu")
    expected, encoder = model.embed(texts), DeviceEncoder(backend, model.predictor.model)
    by_library, asked = encoder.cutter._by_library, []
    ids_by_library = by_library._ids_of
    monkeypatch.setattr(by_library, "_ids_of", lambda texts: asked.extend(texts) or ids_by_library(texts))
    np.testing.assert_allclose(encoder.vectors(Texts.of([text.encode() for text in texts])), expected, atol=1e-5)
    assert set(asked) == {AWKWARD[3].encode(), AWKWARD[8].encode()}


def test_bytes_that_are_not_utf8_vanish_as_the_replacement_character_does(device):
    saved("uncased")
    model = untrained(SENTENCES, device=device)
    np.testing.assert_array_equal(model.embed([b"the f\xffox\xc3 \xe2\x82"] * 70), model.embed(["the fox"] * 70))


def test_a_transformers_truncation_and_padding_do_not_apply():
    tokenizer = tiny_tokenizer("uncased")
    whole = len(ids_of(tokenizer, SENTENCES[:1])[0])
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save("tokenizer.json")
    assert untrained(SENTENCES[:1]).counts[:-1].sum() == whole


def test_the_model_keeps_the_tokenizer_and_not_its_path(cli):
    Path("secret").mkdir()
    tiny_tokenizer("uncased").save("secret/tokenizer.json")
    Path("train.txt").write_text("".join(f"__label__{n % 2} {text}\n" for n, text in enumerate(SENTENCES * 3)))
    cli("train -trainFile train.txt -model m.safetensors -tokenizer secret -dim 8")
    cli("prepare -trainFile train.txt -output corpus -tokenizer secret")
    tuned = embedgpu.tune("train.txt", tokenizer="secret", trials=1, dim=8)
    assert "-tokenizer secret" in tuned.tuning.command
    Path("secret/tokenizer.json").unlink()
    model, prepared = embedgpu.load("m.safetensors"), embedgpu.train("corpus", dim=8)
    assert model.settings["tokenizer"] == "huggingface"
    assert [name for name, _ in model.subwords("JUMPING")] == ["jumpi", "##n", "##g"]
    assert prepared.subwords("JUMPING") == model.subwords("JUMPING")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).embed(SENTENCES), model.embed(SENTENCES))
    for stored in Path("m.safetensors").read_bytes(), Path("corpus").read_bytes(), pickle.dumps(tuned):
        assert b"secret" not in stored


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tokenizer": "word"}, "must be space or words or sentencepiece, or the path"),
        ({"tokenizer": "huggingface"}, "Give the path of a tokenizer.json"),
        ({"tokenizer": "missing.json"}, "'missing.json' gives no tokenizer.json that can be loaded: No such file"),
        ({"tokenizer": "config.json"}, "config.json describes no tokenizer"),
        ({"tokenizer": "broken.json"}, "'broken.json' gives no tokenizer.json"),
        ({"tokenizer": "lacking.json"}, "cannot cut a text"),
        ({"tokenizer": "tokenizer.json", "use_weight": True}, "-useWeight cannot go with a tokenizer.json"),
        ({"tokenizer": "tokenizer.json", "spm_model": "a.model"}, "-spmModel cannot go with"),
        ({"tokenizer": "./tokenizer.json", "model": "m.bin"}, "cannot hold a tokenizer"),
    ],
)
def test_refusals(keywords, message):
    saved("uncased")
    Path("lacking.json").write_text('{"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}}')
    Path("config.json").write_text("{}")
    Path("broken.json").write_text('{"model": {"type": "WordPiece"}}')
    with pytest.raises(embedgpu.EmbedGPUError, match=message):
        embedgpu.train(["the fox __label__a"], **keywords)


def test_a_library_with_another_interface_is_refused_wherever_a_tokenizer_is_needed(monkeypatch):
    saved("uncased")
    model = embedgpu.distill(SENTENCES, np.eye(len(SENTENCES)), tokenizer="tokenizer.json", epoch=1)
    model.save("model")
    model.save("folder", format="model2vec")
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    for use in (lambda: untrained(SENTENCES), lambda: embedgpu.load("model"), lambda: embedgpu.load("folder")):
        with pytest.raises(embedgpu.SettingsError, match=r"below version 1, and 1\.0\.1 is installed"):
            use()


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    saved("uncased")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(embedgpu.SettingsError, match="extra `static`"):
        untrained(SENTENCES)
