import bz2
import gzip
import lzma
import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import plain_reader
import pytest
from helpers import COMMAND, lines_of, load, metrics_of, read, symbols, topic_lines
from hypothesis import given, settings
from hypothesis import strategies as st

import embedgpu
from embedgpu.config.settings import Settings
from embedgpu.text import source
from embedgpu.text.reader import read_training_data
from embedgpu.text.source import Source

TOKENS = [
    b"a",
    b"B",
    b"a",
    b"12",
    b"34",
    b"caf\xc3\xa9",
    b"\xff\x80",
    b"\x01",
    b"seven77",
    b"eight888",
    b"eight889",
    b"a-token-of-more-than-16-bytes",
    b"#x",
    b"#y",
    b"#Y",
    b"#",
    b"a:2",
    b"#x:.5",
    b"B:-1e-1x",
    b"a:",
    b":3",
    b"a:information",
    b"__weight__:2",
    b"__weight__",
    b"x__weight__:0.5",
]
GAPS = [b" ", b" ", b" ", b"  ", b"\t", b" \t", b"\n", b"\n", b"\r\n", b"\r", b"\n\n", b" \n ", b"\n\xef\xbb\xbf"]
GAPS += [b"\0", b"\r\r\n"]
TEXTS = st.lists(st.tuples(st.sampled_from(TOKENS), st.sampled_from(GAPS)).map(b"".join), min_size=3, max_size=80).map(
    b"".join
)
SETTINGS = st.builds(
    Settings,
    label=st.just("#"),
    file_format=st.sampled_from(["fastText", "labelDoc"]),
    train_mode=st.sampled_from([0, 1, 5]),
    ngrams=st.integers(1, 3),
    bucket=st.just(97),
    use_weight=st.booleans(),
    normalize_text=st.booleans(),
    min_count=st.integers(1, 2),
    min_count_label=st.integers(1, 2),
    thread=st.integers(1, 5),
)


def assert_reads_like_plain_python(text, chosen, block_size):
    Path("input.txt").write_bytes(text)
    names, counts, lines, weights = plain_reader.read(text, chosen)
    with (
        mock.patch.object(source, "BLOCK_SIZE", block_size),
        mock.patch("embedgpu.system.threads.available_cores", lambda: 8),
    ):
        if not (names and lines):
            with pytest.raises(embedgpu.DataError):
                read_training_data(Source.single("input.txt"), chosen)
            return
        dictionary, corpus = read_training_data(Source.single("input.txt"), chosen)
    assert (dictionary.symbols.as_list(), dictionary.counts.tolist()) == (names, counts)
    assert lines_of(corpus) == lines
    assert (corpus.line_weights.tolist() or [1] * len(lines)) == weights


@settings(max_examples=300)
@given(TEXTS, st.booleans(), SETTINGS, st.integers(1, 200))
def test_reader_matches_plain_python_at_any_thread_count_and_boundary(text, cut_end, chosen, block_size):
    assert_reads_like_plain_python(text.rstrip() if cut_end else text, chosen, block_size)


@pytest.mark.parametrize("per_thread", [3000, 10**6])
def test_a_vocabulary_that_outgrows_its_table_many_times(monkeypatch, per_thread):
    monkeypatch.setattr("embedgpu.text.tokens.MOST_SYMBOLS_PER_THREAD", per_thread)
    ranks = (100_000 ** np.random.default_rng(0).random((9000, 9))).astype(int)
    text = "".join(" ".join(f"w{rank}" * (1 + rank % 3) for rank in line) + " the" * 8 + " #a\n" for line in ranks)
    assert_reads_like_plain_python(text.encode(), Settings(label="#", thread=4), 100_000)


@pytest.mark.parametrize(
    ("text", "row"), [("oak elm", 1978161), ("elm elm", 613236), ("café 雪", 1620696), ("tin oak", 1282690)]
)
def test_bigrams_hash_as_starspace_does_on_x86(text, row):
    model, corpus = read(f"{text} __label__a", ngrams=2, dim=1)
    assert lines_of(corpus)[0][0][-1] == (len(model.dictionary) + row, 1)


FORMS = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "utf-16-le": lambda text: ("\ufeff" + text.decode().replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text.decode()).encode("utf-16-be"),
    "utf-32": lambda text: text.decode().encode("utf-32"),
    "spaces": lambda text: b" " + text.replace(b" ", b"   ").replace(b"\n", b"  \n").rstrip(b" "),
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n\n \n"),
    "no final newline": bytes.rstrip,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "gzip members of utf-16": lambda text: b"".join(
        gzip.compress(text.decode().encode("utf-16")[part]) for part in (slice(11), slice(11, None))
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_text_gives_the_same_results(cli, form):
    texts = {"train": topic_lines(80, 0) + "é 雪 __label__1\n", "valid": topic_lines(20, 1), "test": topic_lines(20, 2)}
    texts |= {"base": "".join(f"__label__{i} w{i}_0\n" for i in range(12)), "queries": "w1_1 雪\nw2_2 w2_3\n"}

    def results(change):
        for name, text in texts.items():
            Path(name).write_bytes(change(text.encode()))
        out = cli("train -trainFile train -validationFile valid -model m -dim 4 -ngrams 2 -bucket 9 -thread 1").out
        out += cli("test -testFile test -basedoc base -model m -predictionFile p").out
        if form != "blank lines":  # Those end a query tool, and get a vector of their own from embed_doc.
            out += cli("query_predict m 3 base", stdin=Path("queries").read_bytes()).out
            out += b"".join(cli("embed_doc m queries").out.splitlines()[5::2])
        return out, Path("m").read_bytes(), Path("p").read_bytes()

    assert results(FORMS[form]) == results(bytes)


def test_bytes_that_are_not_utf8_survive_every_format(cli):
    Path("train.txt").write_bytes(b"caf\xe9 \xa0\x85 __label__\xff\n")
    model = embedgpu.train("train.txt", dim=2)
    for name in ("m", "m.tsv", "m.vec", "m.safetensors"):
        model.save(name)
        assert symbols(load(name)) == [b"caf\xe9", b"\xa0\x85", b"__label__\xff"]
        assert b"Enter some text: caf\xe9 1\n" in cli("query_nn", name, 1, stdin=b"caf\xe9\n").out


def test_numbered_gzip_shards(cli):
    for number in range(12):
        Path(f"part{number:02}.gz").write_bytes(gzip.compress(topic_lines(5, number).rstrip().encode()))
    command = "train -trainFile part -model m -compressFile gzip -thread 2 -numGzFile"
    assert b"loaded : 60\n" in cli(f"{command} 12").out
    assert "'part12.gz' cannot be opened" in cli(f"{command} 13", expect=1).err


def test_pipes(cli, topics):
    cli("train -trainFile train.txt -model file -thread 1")
    cli("train -trainFile - -model stdin -thread 1", stdin=gzip.compress(Path("train.txt").read_bytes()))
    subprocess.run(
        ["bash", "-c", '"$@" train -trainFile <(cat train.txt) -model pipe -thread 1', "-", *COMMAND],
        check=True,
        capture_output=True,
    )
    assert Path("file").read_bytes() == Path("stdin").read_bytes() == Path("pipe").read_bytes()
    assert metrics_of(cli("test -testFile - -model file", stdin=Path("test.txt").read_bytes()).out)["examples"] == 100


def test_skipped_lines_are_counted_by_reason(cli):
    Path("train.txt").write_text(topic_lines(9, 0) + "\n\nno label\nnor here\n__label__1\n")
    err = cli("train -trainFile train.txt -model m").err
    assert "skipped 3 of 12 lines: 1 with no known word, 2 with no known label." in err


@pytest.mark.parametrize(
    ("line", "flags", "remedy"),
    [
        ('7,"good, cheap",positive', "", "looks like CSV"),
        ("__label__a;good;cheap", "", "looks like CSV"),
        ("a question\tits answer", "", "-fileFormat labelDoc"),
        ("good and cheap #positive", "", "-label '#'"),
        ("__class__1 good and cheap", "", "-label '__class__'"),
        ("just some prose, with a comma", "", "-trainMode 5"),
        ("__label__a __label__b", "", "-trainMode 1"),
        ("good __label__a", "-trainMode 1", "-trainMode 0"),
        ("good __label__a", "-fileFormat labelDoc", "-fileFormat fastText"),
        ("good __label__a", "-minCountLabel 99", "-minCountLabel"),
        ("good LABEL_a", "-label LABEL_ -normalizeText 1", "lower case"),
    ],
)
def test_an_unusable_file_gets_its_first_line_a_reason_and_a_remedy(cli, line, flags, remedy):
    Path("train.txt").write_text("\n" + f"{line}\n" * 5)
    err = cli(f"train -trainFile train.txt -model m {flags}", expect=1).err
    assert re.search(f"does not contain any valid example.*\nLine 2 has .*: {re.escape(repr(line))}\n.*{remedy}", err)


def test_a_mostly_unusable_file_trains_with_the_same_advice(cli):
    Path("train.txt").write_text("good __label__a\n" + "good #b\n" * 3)
    assert re.search("skipped 3 of 4 lines.*\nLine 2 .*\n.*-label '#'", cli("train -trainFile train.txt -model m").err)


@pytest.mark.parametrize(
    ("token", "problem"),
    [
        *((f"x:{weight}", "not a finite") for weight in ("inf", "-Infinity", "NaN", "1e39")),
        ("__weight__:nan", "not a finite"),
        ("__weight__:-1", "negative"),
    ],
)
def test_a_bad_token_is_refused_with_its_line_number(cli, monkeypatch, token, problem):
    monkeypatch.setattr(source, "BLOCK_SIZE", 64)
    Path("train.txt").write_text(topic_lines(40, 0) + f"\n{token} __label__1\n")
    assert re.search(
        f"'train.txt', line 42: .*{problem}", cli("train -trainFile train.txt -model m -useWeight 1", expect=1).err
    )


def test_a_word_that_starts_like_infinity_is_no_weight(caplog):
    assert lines_of(read("x:information __label__a", use_weight=True)[1])[0][0] == [(0, 0.0)]
    assert "is not a number" in caplog.text


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "it is empty"),
        (gzip.compress(b"a __label__b\n" * 99)[:-12], "cut short"),
        (b"PK\x03\x04abc", "zip archive"),
        (b"\xff\xfea\0\0\xd8a\0", "utf-16"),
        ("a b\n".encode("utf-16-le"), "UTF-16 without"),
        ("спасибо большое __label__b\r\n".encode("utf-16-be"), "UTF-16 without"),
        (b"\x1f\x8b\x08\0" + b"x" * 20, "cannot be read"),
        (b'{"body": "good", "label": "a"}\n' * 5, "has no column 'text'"),
        (b'"__label__a good, cheap"\n' * 5, "double quotes, as pandas"),
        (b'"__label__a","good"\n' * 5, "double quotes, as pandas"),
        (b"\x7fELF" + bytes(range(256)), "binary file"),
    ],
    ids=range(11),
)
def test_unreadable_content(cli, content, problem):
    Path("train.txt").write_bytes(content)
    assert problem in cli("train -trainFile train.txt -model m", expect=1).err
