"""Character n-grams and SentencePiece, in StarSpace's train modes."""

import io
import itertools
import pickle
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from helpers import lines_of, load, metrics_of, read, symbols, topic_lines
from hypothesis import given
from hypothesis import strategies as st

import embedgpu
from embedgpu.config.settings import Settings
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.subwords import named_ngrams, ngram_rows
from embedgpu.core.symbols import pack_strings

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
KINDS = {"ngrams": "-minn 2 -maxn 4 -bucket 5000", "pieces": "-tokenizer sentencepiece -vocabSize 150"}
STEMS = ["แมว", "หมา", "ปลา", "นกยูง", "ช้าง", "เสือ"]


def unspaced_lines(count, seed, items=1, documents=False):
    """Every token is new, and only a stem inside it gives its topic away."""
    generator = random.Random(seed)

    def token(topic):
        noise = ["".join(generator.choices("abcdefghij", k=4)) for _ in range(2)]
        return noise[0] + STEMS[topic] + noise[1]

    topics = [generator.randrange(len(STEMS)) for _ in range(count)]
    if documents:
        return "".join("\t".join(token(topic) for _ in range(3)) + "\n" for topic in topics)
    return "".join(
        f"{token(t)} {token(t)} " + " ".join(f"__label__{t}_{i}" for i in range(items)) + "\n" for t in topics
    )


def plain_ngrams(word, shortest, longest):
    word = f"<{word}>"
    grams = [
        word[i : i + n]
        for i in range(len(word))
        for n in range(max(1, shortest), longest + 1)
        if i + n <= len(word) and not (n == 1 and i in (0, len(word) - 1))
    ]
    for gram in grams:
        state = 2166136261
        for byte in gram.encode():
            state = (state ^ (byte - 256 * (byte > 127)) % 2**32) * 16777619 % 2**32
        yield state


@given(st.lists(st.text("ab<>éก😀", max_size=7), max_size=5), st.integers(0, 4), st.integers(1, 6))
def test_ngrams_are_those_of_a_plain_implementation(words, shortest, longest):
    settings = Settings(minn=shortest, maxn=longest, bucket=1009)
    dictionary = Dictionary(pack_strings([b"known"] * 7), np.ones(7, np.int64), 7, 7)
    starts, rows = ngram_rows(pack_strings(map(str.encode, words)), np.ones(len(words), bool), settings, dictionary)
    expected = [[7 + state % 1009 for state in plain_ngrams(word, shortest, longest)] for word in words]
    assert [rows[start:stop].tolist() for start, stop in itertools.pairwise(starts)] == expected
    assert [[row for _, row in named_ngrams(word.encode(), settings, dictionary)] for word in words] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_unseen_words_are_understood_from_the_model_file_alone(cli, device, kind):
    Path("train.txt").write_text(unspaced_lines(600, 0))
    Path("test.txt").write_text(unspaced_lines(100, 1))
    result = cli(f"train -trainFile train.txt -model m -dim 16 -lr 0.05 -margin 0.5 -device {device} {KINDS[kind]}")
    assert "is written as safetensors" in result.err
    assert metrics_of(cli(f"test -testFile test.txt -model m -device {device}").out)["hit@1"] > 0.95
    assert b"\t__label__2_0\t" in cli("predict m -K 1", stdin=f"zz{STEMS[2]}\n".encode()).out
    model = embedgpu.load("m")
    assert model.word_vectors("abcd").any()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).embed(STEMS), model.embed(STEMS))


@pytest.mark.parametrize("mode", ["0 -trainWord 1", "1", "2", "3", "4", "5"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_mode_brings_misspelt_words_of_a_topic_together(cli, device, kind, mode):
    text = unspaced_lines(900, 0, documents=True)
    Path("train.txt").write_text(text.replace("\t", " ") if mode == "5" else text)
    flags = f"-fileFormat labelDoc -trainMode {mode} -dim 16 -lr 0.05 -epoch 10 -margin 0.5 -negSearchLimit 10"
    cli(f"train -trainFile train.txt -model m {flags} -deterministic 1 -device {device} {KINDS[kind]}")
    new = unspaced_lines(200, 1, documents=True).splitlines()
    topics = np.array([next(topic for topic, stem in enumerate(STEMS) if stem in line) for line in new])
    found = embedgpu.load("m").predict(new[:100], k=1, candidates=new[100:])
    assert np.mean(topics[100:][found.indices[:, 0]] == topics[:100]) > 0.45  # Guessing gives 1 in 6.
    if mode != "5":
        Path("docs.txt").write_text("\n".join(new[100:]))
        Path("test.txt").write_text("\n".join(new[:100]))
        assert metrics_of(cli(f"test -testFile test.txt -model m -basedoc docs.txt {flags}").out)["mean_rank"] < 40


def test_labels_weights_and_tabs_pass_the_tokenizer_untouched():
    words = [line.split()[0] + "#x" for line in unspaced_lines(200, 0).splitlines()]
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(words), model_writer=(file := io.BytesIO()), vocab_size=60, minloglevel=2
    )
    Path("given.model").write_bytes(file.getvalue())
    cut = sentencepiece.SentencePieceProcessor(model_file="given.model").EncodeAsPieces
    options = {"spm_model": "given.model", "use_weight": True, "label": "#"}

    def spelled(text, **more):
        model, corpus = read(text, **options | more)
        names = [name.decode().lstrip("\u2060") for name in symbols(model)]
        return [[(names[row], weight) for row, weight in each] for each in lines_of(corpus)[0]], model, corpus

    bags, model, corpus = spelled(f"__weight__:3 {words[0]}:2 #แมวหมา:0.5\n")
    assert bags == [[(piece, 2) for piece in cut(words[0])], [("#แมวหมา", 0.5)]]
    assert (model.dictionary.label_count, corpus.line_weights.tolist()) == (1, [3])
    bags = spelled(f"{words[1]}\t{words[2]} {words[3]}\n", file_format="labelDoc")[0]
    assert [[piece for piece, _ in each] for each in bags] == [cut(words[1]), cut(f"{words[2]} {words[3]}")]


@pytest.mark.parametrize(
    "flags", [KINDS["pieces"] + " -ngrams 2 -bucket 99", KINDS["ngrams"], KINDS["ngrams"] + " -trainWord 1"]
)
def test_a_prepared_corpus_keeps_its_subwords(cli, flags):
    Path("train.txt").write_text(unspaced_lines(200, 0))
    cli(f"prepare -trainFile train.txt -output corpus {flags}")
    cli(f"train -trainFile train.txt -model a -thread 1 -dim 4 {flags}")
    cli("train -trainFile corpus -model b -thread 1 -dim 4")
    assert Path("a").read_bytes() == Path("b").read_bytes()


def test_texts_in_memory_and_fasttexts_commands_take_a_tokenizer(cli):
    texts, labels = zip(*(line.split(" __label__") for line in unspaced_lines(400, 0).splitlines()), strict=True)
    for train in (embedgpu.train, embedgpu.supervised):
        train(texts, labels=labels, tokenizer="sentencepiece", vocab_size=150, lr=0.2, epoch=20).save("m")
        assert embedgpu.load("m").predict(f"q{STEMS[4]}", k=1).labels[0, 0] == "4_0"


def test_a_text_model_has_each_words_whole_vector(cli):
    Path("train.txt").write_text(topic_lines(100, 0))
    cli(f"train -trainFile train.txt -model m -dim 8 {KINDS['ngrams']}")
    cli("export m m.tsv -format tsv")
    np.testing.assert_allclose(*(embedgpu.load(name).embed("w1_1 stop0") for name in ("m", "m.tsv")), atol=1e-5)


def test_a_tokenizer_that_cannot_be_had_is_explained(cli, topics):
    train = "train -trainFile train.txt -model m"
    assert "not a SentencePiece model" in cli(f"{train} -spmModel test.txt", expect=1).err
    assert "No such file" in cli(f"{train} -spmModel missing", expect=1).err
    assert "cannot learn -vocabSize 3" in cli(f"{train} -tokenizer sentencepiece -vocabSize 3", expect=1).err
    assert "-vocabSize has no effect" in cli(f"{train} -vocabSize 99").err
    assert "holds no tokenizer" in cli("test -testFile test.txt -model m.tsv -tokenizer sentencepiece", expect=1).err


def test_ctrl_c_does_not_wait_for_the_pieces_to_be_learned(monkeypatch):
    released, finished = threading.Event(), threading.Event()

    def deaf_like_native_code(**options):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        released.wait(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(20)
        finished.set()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})

    monkeypatch.setattr(sentencepiece.SentencePieceTrainer, "Train", deaf_like_native_code)
    with pytest.raises(KeyboardInterrupt):
        embedgpu.train(["some words", "other words"], labels=["a", "b"], tokenizer="sentencepiece")
    assert not finished.is_set()
    released.set()


def test_pieces_are_learned_from_a_bounded_fair_sample_and_progress_shows(monkeypatch, caplog):
    train, given = sentencepiece.SentencePieceTrainer.Train, []

    def slowly(sentence_iterator, **options):
        given.extend(line.split("\t")[0] for line in sentence_iterator)
        time.sleep(1.2)
        train(sentence_iterator=(f"{word}\t1" for word in given), **options)

    monkeypatch.setattr(sentencepiece.SentencePieceTrainer, "Train", slowly)
    monkeypatch.setattr("embedgpu.text.sentencepiece._LEARNED_CHARACTERS", 2000)
    texts = [f"{half}{number:04} often" for half in "ab" for number in range(2000)]
    with caplog.at_level("INFO", "embedgpu"):
        embedgpu.train(texts, labels=[text[0] for text in texts], tokenizer="sentencepiece", vocab_size=30, epoch=0)
    assert len(given) == 400 and given[0] == "often"
    assert 150 < sum(word.startswith("a") for word in given) < 250
    assert "learning pieces from 400 words: 1 s so far" in caplog.messages


def test_a_model_of_format_version_1_opens():
    model = load(FIXTURES / "pieces.safetensors")
    assert model.settings.tokenizer == "sentencepiece"
    assert embedgpu.load(FIXTURES / "pieces.safetensors").predict(["bbbb", "aaa"], k=1).labels.tolist() == [
        ["#b"],
        ["#a"],
    ]
