"""What training does, on both devices."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import load, metrics_of, symbols, table, topic_lines

import embedgpu
from embedgpu.backends.cpu.engine import CpuEngine
from embedgpu.backends.gpu.engine import GpuEngine
from embedgpu.config.objectives import OBJECTIVES
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.model import Model
from embedgpu.training import loop
from embedgpu.training.run import Given, Run

TRAIN = "train -trainFile train.txt -model m -dim 16"


def errors_in(stdout, kind=b"Train"):
    return [float(value) for value in re.findall(kind + rb" error ?: (\S+)", stdout)]


@pytest.mark.parametrize(
    "flags",
    ["", "-loss softmax", "-similarity dot -adagrad 0 -lr 0.1", "-shareEmb 0", "-ngrams 2 -bucket 1000", "-trainWord 1",
     "-dropoutLHS 0.3", "-batchSize 1", "-batchSize 1000 -epoch 30", "-dim 2048 -negSearchLimit 1000 -epoch 1"],
)  # fmt: skip
def test_learns_to_classify(cli, topics, device, flags):
    cli(f"{TRAIN} -device {device} {flags}")
    assert metrics_of(cli(f"test -testFile test.txt -model m -device {device}").out)["hit@1"] >= 0.9


@pytest.mark.parametrize("flags", ["-adagrad 0 -similarity dot -lr 0.05 -initRandSd 0.01", "-lr 0.05", "-loss softmax"])
def test_hot_rows_do_not_spoil_a_wide_run(cli, device, flags):
    """Twelve labels and three stop words take most updates, which undamped hogwild would overshoot on."""
    Path("train.txt").write_text(topic_lines(60_000, 0, length=12))
    Path("test.txt").write_text(topic_lines(500, 1, length=12))
    cli(f"{TRAIN} -device {device} -epoch 10 {flags}")
    assert metrics_of(cli("test -testFile test.txt -model m").out)["hit@1"] >= 0.98


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_left_rows_are_capped_and_separate_right_rows_are_not(cli, topics, device, similarity):
    cli(f"{TRAIN} -device {device} -norm 0.25 -lr 0.2 -shareEmb 0 -initRandSd 0.3 -margin 1 -similarity {similarity}")
    left, right = np.linalg.norm(table("m"), axis=2)
    assert left.max() == pytest.approx(0.25, rel=1e-4)
    assert right.max() > 0.5


def test_epoch_0_saves_the_initial_weights_and_the_sides_differ(cli, topics, device):
    cli(f"{TRAIN} -device {device} -epoch 0 -initRandSd 2 -dim 200 -shareEmb 0")
    left, right = table("m")
    assert (left.mean(), left.std()) == pytest.approx((0, 2), abs=0.05)
    assert abs(np.corrcoef(left.ravel(), right.ravel())[0, 1]) < 0.05


@pytest.mark.parametrize("flags", ["", "-trainWord 1"])
def test_one_cpu_thread_repeats_exactly_and_the_seed_matters(cli, topics, flags):
    models = []
    for seed in (7, 7, 8):
        cli(f"{TRAIN} -device cpu -thread 1 -seed {seed} {flags}")
        models.append(Path("m.tsv").read_bytes())
    assert models[0] == models[1] != models[2]


def test_rate_falls_to_term_lr(cli, topics, device):
    out = cli(f"{TRAIN} -device {device} -lr 0.1 -termLr 0.06 -epoch 4").out
    assert re.findall(rb"Training epoch (\d): (\S+) 0.01\n", out) == [
        (b"0", b"0.1"),
        (b"1", b"0.09"),
        (b"2", b"0.08"),
        (b"3", b"0.07"),
    ]


def test_error_is_the_mean_over_batches_of_their_summed_loss(cli, topics, device):
    """At a rate near 0, a softmax over cosines of unrelated vectors loses about ln(1 + rivals) per example."""
    out = cli(f"{TRAIN} -device {device} -dim 300 -loss softmax -lr 1e-12 -epoch 1 -batchSize 6 -negSearchLimit 24").out
    assert errors_in(out) == pytest.approx([6 * np.log(1 + 22)], rel=0.02)


def test_validation_has_no_side_effect(cli, topics):
    command = f"{TRAIN} -device cpu -thread 1 -loss softmax"
    cli(command)
    plain = table("m")
    assert len(errors_in(cli(f"{command} -validationFile test.txt").out, b"Validation")) == 5
    np.testing.assert_array_equal(table("m"), plain)


def test_patience_counts_every_worse_epoch(cli, topics, device):
    Path("wrong.txt").write_text(
        re.sub(r"__label__(\d+)", lambda m: f"__label__{(int(m[1]) + 1) % 12}", topic_lines(100, 2))
    )
    out = cli(
        f"{TRAIN} -device {device} -epoch 30 -loss softmax -initRandSd 0.1 "
        "-validationFile wrong.txt -validationPatience 2"
    ).out
    errors = errors_in(out, b"Validation")
    assert sum(error > min(errors[:i]) for i, error in enumerate(errors) if i) == 3
    assert errors[-1] > min(errors)
    assert b"Ran out of Patience!" in out


def test_max_train_time_stops_and_saves(cli, topics, device):
    out = cli(f"{TRAIN} -device {device} -epoch 2000000000 -maxTrainTime 0").out
    assert out.endswith(b"MaxTrainTime exceeded.\nSaving model to file : m\nSaving model in tsv format : m.tsv\n")
    assert np.isfinite(table("m")).all()


def test_checkpoints_hold_the_weights_of_their_epoch(cli, topics, device):
    cli(f"{TRAIN} -device {device} -model m.safetensors -epoch 3 -loss softmax -saveEveryEpoch 1 -saveTempModel 1")
    first, second, last = (table(name) for name in ("m.safetensors_epoch1", "m.safetensors_epoch2", "m.safetensors"))
    assert 0 < np.abs(last - second).sum() < np.abs(last - first).sum()
    assert Path("m.safetensors_epoch1").read_bytes()[8:9] == b"{"


def test_an_example_of_weight_0_teaches_nothing(cli, topics, device):
    Path("train.txt").write_text(topic_lines(200, 0) + "__weight__:0 unique __label__1\n")
    cli(f"{TRAIN} -epoch 0 -model start")
    assert "__weight__" in cli(f"{TRAIN} -device {device}").err
    row = symbols(load("m")).index(b"unique")
    np.testing.assert_array_equal(table("m")[0, row], table("start")[0, row])


@pytest.mark.parametrize(
    "flags", ["-norm 1e30", "-norm 1e30 -loss softmax", "-shareEmb 0 -lr 3e38", "-lr 1e30 -similarity cosine"]
)
def test_divergence_is_reported_and_the_old_model_stays(cli, topics, device, flags):
    Path("m").write_text("previous")
    result = cli(f"{TRAIN} -device {device} -similarity dot -adagrad 0 -lr 1e9 -margin 1e30 {flags}", expect=1)
    assert re.search("diverged.*lower than -lr", result.err)
    assert Path("m").read_text() == "previous"
    assert not Path("m.tsv").exists()


@pytest.mark.parametrize("start", ["first", "first.tsv", "first.safetensors", "first.vec"])
def test_init_model_continues_from_every_format_and_onto_itself(cli, topics, device, start):
    model = embedgpu.train("train.txt", dim=16, device="cpu")
    model.save(start)
    before, names = table(start).copy(), symbols(load(start))
    Path("more.txt").write_text(topic_lines(100, 5) + "newword w1_1 __label__1\n")
    result = cli(
        f"train -trainFile more.txt -initModel {start} -model {start} -lr 1e-4 -epoch 1 -loss softmax -device {device}"
    )
    assert ("1 were added" if start == "first.vec" else "1 words and labels are new") in result.err
    after = load(start)
    rows = [symbols(after).index(name) for name in names]
    assert 0 < np.abs(after.tables.values[:, rows] - before).max() < 0.05


@pytest.mark.parametrize("text", ["a __label__x", "a __label__x\nb __label__y\nc __label__z"])
def test_tiny_files_train(cli, device, text):
    Path("train.txt").write_text(text)
    assert f"loaded : {len(text.splitlines())}\n".encode() in cli(f"{TRAIN} -device {device}").out


def test_label_doc_mode_5_takes_single_fields(cli, device):
    Path("train.txt").write_text("a b c\nd e f\n")
    assert errors_in(cli(f"{TRAIN} -device {device} -fileFormat labelDoc -trainMode 5 -margin 1").out)[0] > 0


def test_python_api(topics, device):
    model = embedgpu.train("train.txt", dim=16, neg_search_limit=20, device=device, model="saved")
    metrics = model.evaluate("test.txt", prediction_file="predictions.txt", k=2)
    assert (metrics.examples, metrics.hit_at_50) == (100, 1)
    assert metrics.hit_at_1 >= 0.9
    assert Path("predictions.txt").read_text().count("\n(") == 200
    model.save("model.safetensors")
    for name in ("saved", "saved.tsv", "model.safetensors"):
        assert embedgpu.load(name).evaluate("test.txt", k=2, device=device) == metrics
    with pytest.raises(embedgpu.SettingsError, match="Did you mean neg_search_limit"):
        embedgpu.train("train.txt", negSearchLimit=5)


def test_trials_share_one_corpus_and_equal_separate_runs(topics, device, monkeypatch):
    common, staged = {"dim": 8, "deterministic": True, "device": device}, []
    alone = [embedgpu.train("train.txt", lr=rate, **common).lhs_table for rate in (0.01, 0.1)]
    engine = GpuEngine if device == "gpu" else CpuEngine
    stage = engine.stage
    monkeypatch.setattr(engine, "stage", lambda self, arrays: staged.append(type(arrays)) or stage(self, arrays))
    with Run(Given("train.txt"), common) as run:
        run.read()
        for rate, expected in zip((0.01, 0.1), alone, strict=True):
            trial = ModelData.untrained(replace(run.model.settings, lr=rate), run.model.dictionary)
            run.fit(trial)
            np.testing.assert_array_equal(Model(trial).lhs_table, expected)
    assert staged.count(Corpus) == 1


@pytest.mark.parametrize(("name", "loss"), OBJECTIVES["supervised"].losses.items())
def test_a_loss_says_whether_its_probabilities_sum_to_one(topics, name, loss):
    model = embedgpu.supervised("train.txt", loss=name, dim=4, epoch=0, device="cpu")
    assert (model.predict(["w1_1"], k=-1).scores.sum() == pytest.approx(1, abs=0.01)) == loss.sums_to_one


def test_one_threads_history_does_not_depend_on_the_clock(topics, monkeypatch):
    histories = []
    for seconds in (1e-9, 10):
        monkeypatch.setattr(loop, "SLICE_SECONDS", seconds)
        histories.append(embedgpu.train("train.txt", dim=2000, thread=1, device="cpu").history)
    assert histories[0] == histories[1]
