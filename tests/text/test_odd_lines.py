"""Odd bytes and tokens in a line: each line stays one line, and none costs a batch its results."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from helpers import load, symbols

import embedgpu
from embedgpu.text import source

LINES = b"__label__pos review: great lovely film\n__label__neg review: awful boring film\n" * 20
QUERIES = b"review: great lovely film\nreview: awful boring film\nfilm\n"
TRAINING = {
    "starspace": "train -trainFile train.txt -model m.bin -ngrams 2",
    "fasttext": "supervised -input train.txt -output m -wordNgrams 2 -lr 1",
}


def train(cli, tool, text=LINES, flags=""):
    Path("train.txt").write_bytes(text)
    return cli(f"{TRAINING[tool]} -dim 4 -bucket 50 -thread 1 -device cpu {flags}")


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("space", [b"\r", b"\0"], ids=["CR", "NUL"])
@pytest.mark.parametrize("tool", TRAINING)
def test_a_stray_cr_or_nul_is_white_space(cli, monkeypatch, tool, space, pack):
    monkeypatch.setattr(source, "BLOCK_SIZE", 16)  # The first block has a CR and no LF.

    def results(gap):
        train(cli, tool, pack(LINES.replace(b" review: ", gap + b"review:" + gap)))
        queries = QUERIES.replace(b": ", b":" + gap)
        printed = [cli("test -model m.bin -testFile train.txt").out]
        for command in ("predict m.bin", "embed_doc m.bin -", "query_predict m.bin 1"):
            printed.append(cli(command, stdin=pack(queries)).out.replace(gap, b" "))
        scores = embedgpu.load("m.bin").predict(queries.split(b"\n")[:-1]).scores
        return Path("m.bin").read_bytes(), printed, scores.tolist()

    assert results(space) == results(b" ")
    assert cli("predict m.bin", stdin=QUERIES.replace(b" ", space)).out.count(b"\n") == 3


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_cr_ends_lines_before_one_last_lf(cli, pack, end):
    def results(lines, queries):
        train(cli, "fasttext", pack(lines))
        Path("queries").write_bytes(pack(queries))
        commands = (f"{command} m.bin {name}" for command in ("predict", "classify") for name in ("queries", "-"))
        return Path("m.bin").read_bytes(), [cli(command, stdin=pack(queries)).out for command in commands]

    with_cr = (text.rstrip().replace(b"\n", b"\r") + end for text in (LINES, QUERIES))
    assert results(*with_cr) == results(LINES, QUERIES)
    assert cli("predict m.bin", stdin=b"a review:\r good\n").out.count(b"\n") == 1


def test_cr_ends_the_lines_of_a_text_too_long_to_search_for_lf(cli, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_SIZE", 16)
    monkeypatch.setattr("embedgpu.system.blocks._LONGEST_WAIT_FOR_LF", 100)
    assert b"loaded : 40\n" in train(cli, "starspace", LINES.replace(b"\n", b"\r")).out


@pytest.mark.parametrize("tool", TRAINING)
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"__label__pos a title\n" + LINES.replace(b"\n", b"\r"), "CRs count as white space"),
        (LINES + b'"__label__pos good, cheap"\n', "double quotes"),
        (LINES + b'"good, cheap __label__pos"\r\n', "double quotes"),
    ],
    ids=["CR ends after one LF", "a quote hides a label", "a quote makes a new label"],
)
def test_a_file_that_was_saved_wrongly_is_refused(cli, tool, text, cause):
    Path("wrong.txt").write_bytes(text)
    train(cli, tool)
    for command in (TRAINING[tool].replace("train.txt", "wrong.txt"), "test m.bin wrong.txt"):
        assert cause in cli(command, expect=1).err


def test_a_cr_in_each_line_and_quotes_that_touch_no_label_get_no_warning(cli):
    text = LINES.replace(b": ", b":\r") + b'"great" __label__pos\n__label__neg "awful"\n'
    assert "warning" not in train(cli, "fasttext", text).err


def test_every_command_refuses_utf16_without_its_mark(cli):
    train(cli, "fasttext")
    Path("wide.txt").write_bytes(QUERIES.decode().encode("utf-16-le"))
    for command in ("predict m.bin wide.txt", "predict m.bin", "skipgram -input wide.txt -output w -minCount 1"):
        assert "UTF-16 without" in cli(command, stdin=Path("wide.txt").read_bytes(), expect=1).err


@pytest.mark.parametrize("token", ["rev:3e74a1", "film:3e74a1", "film:3e2a", "film:inf", "film:1e38", "__weight__:nan"])
def test_to_a_model_without_weights_what_is_no_weight_is_an_unknown_word(cli, token):
    train(cli, "starspace", flags="-ngrams 1")
    result = cli("embed_doc m.bin -", stdin=f"great\ngreat {token}\ngreat film:2\n".encode())
    plain, odd, weighted = result.out.splitlines()[-5::2]
    assert plain == odd != weighted and "warning" not in result.err


@pytest.mark.parametrize("weight", ["inf", "nan", "3e74", "3e38"])
def test_an_unusable_weight_in_a_query_costs_only_its_token(cli, caplog, weight):
    train(cli, "starspace", flags="-ngrams 1 -useWeight 1 -weightSep | -similarity dot")
    texts = ["great", f"great film|{weight} film|{weight}", "awful|x"]
    found = embedgpu.load("m.bin").predict(texts)
    assert found.scores[0].tolist() == found.scores[1].tolist() and f"'film|{weight}' count as unknown" in caplog.text
    Path("queries.txt").write_text("\n".join(texts))
    for command in (
        "predict m.bin queries.txt",
        "embed m.bin queries.txt -output v.npy",
        "embed_doc m.bin queries.txt",
    ):
        err = cli(command).err
        assert "count as unknown" in err and "the texts" not in err
    assert np.load("v.npy").shape == (3, 4)


def test_a_message_names_the_right_line_after_a_written_end_token(cli):
    Path("train.txt").write_bytes(b"</s> </s>\n\n" + b"plain text\n" * 3)
    assert "Line 3 has no known label: 'plain text'" in cli(TRAINING["fasttext"], expect=1).err


def test_texts_with_their_labels_beside_them_lose_nothing_to_an_end_token():
    model = embedgpu.supervised(["a </s> b", "a </s> c"], labels=["x", "y"], lr=1, epoch=50, dim=4, output="m")
    assert model.predict(["a </s> b", "a </s> c"], k=1).labels.tolist() == [["x"], ["y"]]
    assert symbols(load("m.bin"))[0] == b"</s>"
