"""`embedgpu fasttext COMMAND` prints what fastText's program prints, and its autotune flags search."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import COMMAND, topic_lines

import embedgpu
from embedgpu import fasttext
from embedgpu.tuning import search

pytestmark = pytest.mark.usefixtures("topics")


@pytest.fixture
def model(cli, topics):
    cli("fasttext supervised -input train.txt -output m -dim 3 -lr 1 -minn 3 -maxn 3 -bucket 300 -loss hs")
    return fasttext.load_model("m.bin")


def numbers(vector):
    return "".join(f"{value:.5g} " for value in vector)


def printed(cli, command, stdin=b""):
    return cli(f"fasttext {command}", stdin=stdin).out.decode()


def assert_same_text(actual, expected):
    actual, expected = (re.split(r"(?<![\w.])(-?\d+\.\d+(?:e-\d+)?)", text) for text in (actual, expected))
    assert actual[::2] == expected[::2]
    np.testing.assert_allclose(np.array(actual[1::2], float), np.array(expected[1::2], float), rtol=2e-4, atol=1e-6)


def test_predictions(cli, model, device):
    (first, chances), (second, others) = (model.predict(line, 2) for line in ("w1_1 w1_2", ""))
    text, flags = b"w1_1 w1_2\n\n", f"-device {device}"
    assert printed(cli, f"predict m.bin - {flags}", text) == f"{first[0]}\n{second[0]}\n"
    assert printed(cli, f"predict m.bin - 2 1.5 {flags}", text) == "\n\n"
    lines = [f"{it[0]} {p[0]:g} {it[1]} {p[1]:g}\n" for it, p in ((first, chances), (second, others))]
    assert_same_text(printed(cli, f"predict-prob m.bin - 2 {flags}", text), "".join(lines))


def test_tests(cli, model, device):
    count, precision, recall = model.test("test.txt", 2)
    assert (
        printed(cli, f"test m.bin test.txt 2 -device {device}")
        == f"N\t{count}\nP@2\t{precision:.3g}\nR@2\t{recall:.3g}\n"
    )
    lines = printed(cli, "test-label m.bin test.txt 1 1.5").splitlines()
    assert lines[0] == f"F1-Score : 0.000000  Precision : --------  Recall : 0.000000   {model.labels[0]}"
    assert lines[12:] == ["N\t100", "P@1\tnan", "R@1\t0.000"]


def test_vectors(cli, model):
    words = f"w1_1 {numbers(model['w1_1'])}\nnew {numbers(model['new'])}\n"
    assert_same_text(printed(cli, "print-word-vectors m.bin", b" w1_1\tnew\n\n"), words)
    sentence = f"{numbers(model.get_sentence_vector('w1_1 new'))}\n"
    assert_same_text(printed(cli, "print-sentence-vectors m.bin", b"w1_1 new\n"), sentence)
    names, rows = ["w1_1", "<w1", "w1_", "1_1", "_1>"], model.get_subwords("w1_1")[1]
    lines = [f"{name} {numbers(model.get_input_vector(row))}\n" for name, row in zip(names, rows, strict=True)]
    assert_same_text(printed(cli, "print-ngrams m.bin w1_1"), "".join(lines))


def test_analogies_take_their_words_from_any_lines(cli, model):
    prompt, answer = "Query triplet (A - B + C)? ", "".join(f"{w} {s:g}\n" for s, w in model.get_analogies(*"abc", 2))
    assert_same_text(printed(cli, "analogies m.bin 2", b"a b\nc d\n"), f"Loading model m.bin\n{prompt}{answer}{prompt}")


def test_each_answer_comes_before_the_next_question(model):
    ((score, word),) = model.get_nearest_neighbors("w1_1", 1)
    with subprocess.Popen(
        [*COMMAND, "fasttext", "nn", "m.bin", "1"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as it:
        assert it.stdout.read(12) == b"Query word? "
        it.stdin.write(b"w1_1\n")
        it.stdin.flush()
        assert_same_text(it.stdout.readline().decode(), f"{word} {score:g}\n")
        it.stdin.close()
        assert it.stdout.read() == b"Query word? "


def test_dumps(cli, model):
    arguments = "dim 3,ws 5,epoch 5,minCount 1,neg 5,wordNgrams 1,loss hs,model sup,bucket 300,minn 3,maxn 3"
    assert printed(cli, "dump m.bin args").splitlines() == [*arguments.split(","), "lrUpdateRate 100", "t 0.0001"]
    entries = printed(cli, "dump m.bin dict").splitlines()
    assert (int(entries[0]), entries[1], entries[-1].split()[2]) == (len(entries) - 1, "</s> 600 word", "label")
    for part, matrix in (("input", model.get_input_matrix()), ("output", model.get_output_matrix())):
        shape, *rows = printed(cli, f"dump m.bin {part}").splitlines()
        assert shape == f"{len(matrix)} 3"
        np.testing.assert_allclose(np.loadtxt(rows), matrix, rtol=1e-5)


def test_the_overview_has_fasttexts_fourteen_commands(cli):
    assert len(re.findall(rb"(?m)^  [a-z-]+ ", cli("fasttext", expect=1).out)) == 14
    assert "Did you mean predict-prob?" in cli("fasttext predict_prob", expect=1).err


@pytest.fixture
def few_trials(monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIALS", 3)


@pytest.mark.usefixtures("few_trials")
@pytest.mark.parametrize(
    ("metric", "measure"),
    [
        ("f1:__label__3", lambda it: it.test_label("test.txt", 2)["__label__3"]["f1score"]),
        ("precisionAtRecall:90", lambda it: it.get_meter("test.txt", 2).precision_at_recall(0.9)),
        (
            "recallAtPrecision:99:__label__3",
            lambda it: it.get_meter("test.txt", 2).recall_at_precision(0.99, "__label__3"),
        ),
    ],
)
def test_autotune_scores_its_metric_and_writes_a_file_of_fasttexts(cli, metric, measure):
    command = "supervised -input train.txt -output m -autotune-validation test.txt -autotune-predictions 2 -dim 4"
    result = cli(f"fasttext {command} -bucket 999 -autotune-metric {metric}")
    model, score = fasttext.load_model("m.bin"), float(re.search(r"trials: (\S+)", result.err)[1])
    assert (result.out, model.dim, Path("m.bin").read_bytes()[:4]) == (b"", 4, (793712314).to_bytes(4, "little"))
    assert score == pytest.approx(measure(model), abs=1e-3)


@pytest.mark.usefixtures("few_trials")
def test_autotune_fills_a_size_and_prints_commands_that_do_the_same(cli, device):
    command = f"supervised -input train.txt -output m -autotune-validation test.txt -deterministic 1 -device {device}"
    errors, made = cli(f"{command} -autotune-modelsize 30k").err, Path("m.ftz").read_bytes()
    assert 29_600 < len(made) <= 30_000 and Path("m.vec").exists() and not Path("m.bin").exists()
    assert fasttext.load_model("m.ftz").test("test.txt")[1] > 0.9
    for again in errors.partition("again:\n")[2].splitlines()[0].split("&&"):
        cli(*shlex.split(again)[1:])
    before_trailer = made.rindex(b"\nembedgpu {")  # Only the search adds a calibration.
    assert Path("m.ftz").read_bytes().rpartition(b"\nembedgpu {")[0] == made[:before_trailer]
    assert "Allow a larger size" in cli(f"{command} -autotune-modelsize 2k", expect=1).err


@pytest.mark.usefixtures("few_trials")
@pytest.mark.parametrize("size", ["", 40_000, "40K"])
def test_autotune_in_python(size):
    model = fasttext.train_supervised("train.txt", autotuneValidationFile="test.txt", autotuneModelSize=size, epoch=7)
    assert (model.is_quantized(), model.epoch, model.f.model.settings["tokenizer"]) == (bool(size), 7, "space")


def test_a_size_without_validation_data():
    lines = topic_lines(600, 0).splitlines()
    model = embedgpu.tune(lines, objective="supervised", model_size="20k", metric="mrr", trials=2, deterministic=True)
    again = eval(model.tuning.command, {"embedgpu": embedgpu, "data": lines})
    assert model.is_quantized and model.tuning.score > 0.9
    np.testing.assert_array_equal(again.lhs_table, model.lhs_table)


def test_autotunes_other_flags_need_its_validation_file(cli):
    errors = cli("supervised -input train.txt -output m -dim 4 -autotune-duration 9").err
    assert "-autotune-duration has no effect without -autotune-validation" in errors
