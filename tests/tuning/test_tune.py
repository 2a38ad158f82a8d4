"""`embedgpu.tune` and its commands. A number of trials stands in for the time, except where the clock is a fake."""

import dataclasses
import itertools
import json
import pickle
import shlex
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from helpers import topic_lines

import embedgpu
from embedgpu.backends.cpu.backend import CpuBackend
from embedgpu.backends.gpu.rows import GpuRows
from embedgpu.system import timing
from embedgpu.training import fit, run
from embedgpu.training.observer import Progress
from embedgpu.tuning import bench, pace, search
from embedgpu.tuning.refining import Refiner

pytestmark = pytest.mark.usefixtures("topics")
SMALL = {"dim": 16, "bucket": 2000}


@pytest.mark.parametrize("objective", ["starspace", "supervised"])
def test_it_keeps_what_is_fixed_and_refits_the_best_trial_on_everything(device, objective, caplog):
    Path("train.txt").write_text(topic_lines(600, 0) + "".join(f"once{i} __label__{i % 12}\n" for i in range(30)))
    model = embedgpu.tune("train.txt", objective=objective, trials=6, device=device, **SMALL)
    tuning = model.tuning
    assert (len(tuning.trials), tuning.metric, model.objective) == (6, "precision@1", objective)
    assert all(trial.keywords.items() >= SMALL.items() for trial in tuning.trials)
    best = max(tuning.trials, key=lambda trial: trial.score)
    assert tuning.score == best.score and best.keywords.items() >= tuning.keywords.items()
    assert np.abs(model.word_vectors([f"once{i}" for i in range(30)])).sum(axis=1).all()
    assert model.evaluate("test.txt", k=1).precision_at_k > 0.9
    stored = pickle.loads(pickle.dumps(model)).tuning
    assert stored == dataclasses.replace(tuning, command=tuning.command.replace("train.txt", stored.command.split()[3]))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("command", "output"),
    [("tune -trainFile train.txt -model m", "m"), ("tune supervised -input train.txt -output m", "m.safetensors")],
)
def test_a_search_repeats_and_its_command_trains_the_same_model(cli, device, command, output):
    command += f" -trials 6 -deterministic 1 -seed 3 -dim 8 -bucket 500 -device {device} -trialsFile trials.json"
    command += " -metric precision@2"  # A perfect score would end the search.
    runs = []
    for _ in range(2):
        out = cli(command).out.decode()
        trials = [
            (trial["keywords"], trial["score"]) for trial in json.loads(Path("trials.json").read_text())["trials"]
        ]
        runs.append((trials, embedgpu.load(output).lhs_table.tobytes()))
    assert runs[0] == runs[1] and len({str(keywords) for keywords, _ in trials}) == 6
    Path(output).unlink()
    again = cli(*shlex.split(out.partition("To train this model again:\n")[2].splitlines()[0])[1:])
    assert embedgpu.load(output).lhs_table.tobytes() == runs[0][1]
    assert "no effect" not in again.err


def test_texts_in_memory_give_a_call_that_trains_the_same_model():
    data, labels = zip(*(line.split(" __label__") for line in topic_lines(300, 0).splitlines()), strict=True)
    model = embedgpu.tune(iter(data), labels, trials=2, deterministic=True, device="cpu", **SMALL)
    again = eval(model.tuning.command, {"embedgpu": embedgpu, "data": data, "labels": labels})
    np.testing.assert_array_equal(again.lhs_table, model.lhs_table)


def test_validation_data_is_scored_and_stays_out_of_the_model():
    model = embedgpu.tune("train.txt", validation_data="test.txt", metric="mrr", trials=3, **SMALL)
    assert model.tuning.score == pytest.approx(model.evaluate("test.txt").mrr)


@pytest.mark.parametrize("keywords", [{}, {"objective": "supervised", "model_size": "50k"}])
def test_validation_lines_with_a_new_label_count_as_missed(keywords):
    lines = Path("test.txt").read_text().splitlines()
    model = embedgpu.tune(
        "train.txt", validation_data=lines + ["w1_1 __label__new"] * 100, trials=1, **SMALL | keywords
    )
    assert model.tuning.score == pytest.approx(model.evaluate(lines, k=1).precision_at_k / 2)


def test_a_tuned_model_shows_its_own_settings_and_is_saved_only_where_it_works(cli):
    cli("tune -trainFile train.txt -model m -trials 1 -dim 8 -bucket 500")
    shown = cli("test -testFile test.txt -model m").out.decode().partition("Loaded model args")[2]
    assert "lr: 0.015\n" in shown and "loss: fullSoftmax\n" in shown
    cli("tune supervised -input train.txt -output m -trials 1 -dim 8 -bucket 500")
    assert sorted(path.name for path in Path().glob("m*")) == ["m", "m.safetensors"]
    cli("tune supervised -input train.txt -output plain -trials 1 -dim 8 -bucket 500 -tokenizer space")
    assert Path("plain.bin").read_bytes()[:4] == (793712314).to_bytes(4, "little")


GRAPH = [
    f"e{i} plus{step} __label__e{(i // 10 + step) % 8 * 10 + j}" for i in range(80) for step in (1, 2) for j in (0, 1)
]
KINDS = {
    "histories": (topic_lines(300, 0, labels=3), {"train_mode": 1}, "ndcg@20", "popularity"),
    "sets of items": (topic_lines(300, 0, labels=3), {"train_mode": 2}, "ndcg@20", "every_item"),
    "item to item": (topic_lines(300, 0, labels=3), {"train_mode": 3}, "ndcg@20", "popularity"),
    "pairs": (topic_lines(300, 0, labels=2), {"train_mode": 4}, "mrr", "loss"),
    "graph": ("\n".join(GRAPH), {}, "mrr", "loss"),
    "search": (topic_lines(100, 0, documents=2), {"file_format": "labelDoc"}, "hit@10", "idf"),
    "articles": (topic_lines(100, 0, documents=3), {"file_format": "labelDoc", "train_mode": 2}, "hit@10", "idf"),
    "several labels": (topic_lines(300, 0, labels=2), {}, "precision@1", "idf"),
    "weights": (topic_lines(300, 0, weighted=True), {"use_weight": True, "loss": "hinge"}, "precision@1", "margin"),
}
# Guessing scores about 0.2 on histories and the graph, and at most 0.1 on the others.
FLOORS = {"graph": 0.3, "articles": 0.35, "pairs": 0.4, "several labels": 0.5}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_has_its_metric_and_its_start(kind, caplog):
    text, keywords, metric, setting = KINDS[kind]
    tuning = embedgpu.tune(text.splitlines(), trials=5, dim=16, deterministic=True, **keywords).tuning
    assert tuning.metric == metric and tuning.trials[0].keywords[setting]
    assert tuning.score > FLOORS.get(kind, 0.7)
    caplog.clear()
    embedgpu.train(text.splitlines(), **tuning.keywords)
    assert "no effect" not in caplog.text


def test_a_fixed_setting_that_the_winner_leaves_idle_is_named(caplog):
    embedgpu.tune("train.txt", trials=1, margin=0.3, temperature=0.2, **SMALL)
    assert [message for message in caplog.messages if "no effect" in message] == [
        "-margin has no effect without -loss hinge"
    ]


def test_trials_share_their_reading(monkeypatch):
    readings, read = [], bench.Run.read
    monkeypatch.setattr(bench.Run, "read", lambda run: readings.append(read(run)))
    embedgpu.tune("train.txt", metric="ndcg@3", trials=8, **SMALL)
    assert len(readings) == 4  # As it stands, with the starts' tokenizer, with an intercept too, and for the refit.


def test_a_prepared_corpus_and_a_starting_model_keep_their_dictionary(cli):
    cli("prepare -trainFile train.txt -output corpus")
    first = embedgpu.tune("corpus", trials=2, dim=16)
    second = embedgpu.tune("train.txt", init_model=first, trials=2)
    assert first.words == second.words == embedgpu.train("train.txt", epoch=0).words


def test_the_model_cannot_replace_the_data():
    Path("train.txt").rename("train")
    with pytest.raises(embedgpu.EmbedGPUError, match="input"):
        embedgpu.tune("train", model="train")


@pytest.fixture
def interrupt_in_third_trial(monkeypatch):
    calls, fit = itertools.count(1), run.fit

    def fit_or_stop(*arguments, **keywords):
        if next(calls) == 3:
            raise KeyboardInterrupt
        fit(*arguments, **keywords)

    monkeypatch.setattr(run, "fit", fit_or_stop)


@pytest.mark.usefixtures("interrupt_in_third_trial")
def test_ctrl_c_keeps_the_best_so_far():
    with pytest.raises(embedgpu.TrainingInterrupted) as caught:
        embedgpu.tune("train.txt", metric="precision@2", trials=9, **SMALL)
    assert len(caught.value.model.tuning.trials) == 2 and caught.value.model.is_calibrated
    assert caught.value.model.evaluate("test.txt").hit_at_1 > 0.8


@pytest.mark.usefixtures("interrupt_in_third_trial")
def test_ctrl_c_saves_the_best_so_far_beside_the_model(cli):
    result = cli("tune -trainFile train.txt -model m -trials 9 -metric precision@2 -dim 8 -bucket 99", expect=130)
    assert b"To train this model again" in result.out and not Path("m").exists()
    assert embedgpu.load("m.interrupted").evaluate("test.txt").hit_at_1 > 0.8


def test_the_bar_shows_the_best_score_and_then_the_command(capsys):
    tuning = embedgpu.tune("train.txt", trials=2, progress=True, **SMALL).tuning
    assert f"best precision@1 {tuning.score:.4f}" in (shown := capsys.readouterr().err)
    assert shown.endswith(f"{tuning.command}\n")


@pytest.mark.parametrize(("seconds_for_all", "is_ended"), [(9, False), (40, True)])
def test_a_trial_ends_as_soon_as_its_speed_shows_that_it_would_take_too_long(seconds_for_all, is_ended):
    governor, ended = pace.Governor(pace.Clock(60, 100, False), epochs=4, seconds=10), None
    try:
        for done in range(1, 1001):
            governor.advanced(Progress(done, 0, 1000, 0, 0, 0, 0, seconds_for_all * done / 1000))
    except pace.TooSlow as slow:
        ended = slow.seconds_per_epoch, done < 50
    assert ended == ((pytest.approx(10), True) if is_ended else None)


def test_a_search_allows_for_runs_that_are_slow_to_start(monkeypatch):
    """Each run waits 100 s on a clock of the test's own, as if for a compiler."""
    waited, start = [0], fit._Fitting._start

    def slowly(*arguments):
        waited[0] += 100
        start(*arguments)

    monkeypatch.setattr(fit._Fitting, "_start", slowly)
    monkeypatch.setattr(pace, "time", types.SimpleNamespace(perf_counter=lambda: waited[0]))
    monkeypatch.setattr(pace, "working_time", lambda: waited[0])
    tuning = embedgpu.tune("train.txt", seconds=550, metric="precision@2", **SMALL).tuning
    assert (len(tuning.trials), waited[0]) == (4, 500)


def test_the_working_clock_stands_while_code_is_compiled():
    with timing.compiling:
        before = timing.working_time()
        with timing.compiling:
            pass
        assert timing.working_time() == before
    assert timing.working_time() > before


def test_compiling_costs_the_first_trial_nothing(monkeypatch, caplog):
    """The first run compiles for 100 s on a clock of the test's own, and each takes 1 s."""
    seconds, fit = {"compiling": 0, "working": 0}, run.fit

    def compile_and_fit(*arguments, **keywords):
        seconds.update(compiling=100, working=seconds["working"] + 1)
        fit(*arguments, **keywords)

    monkeypatch.setattr(run, "fit", compile_and_fit)
    monkeypatch.setattr(pace, "time", types.SimpleNamespace(perf_counter=lambda: sum(seconds.values())))
    monkeypatch.setattr(pace, "working_time", lambda: seconds["working"])
    tuning = embedgpu.tune("train.txt", seconds=45, trials=3, metric="precision@2", **SMALL).tuning
    assert len(tuning.trials) == 3 and tuning.trials[0].keywords["epoch"] == 25
    assert "no settings were compared" not in caplog.text


def test_data_too_large_for_a_search_gets_one_run_that_fits(monkeypatch, caplog):
    def too_slow(*arguments):
        raise pace.TooSlow(seconds_per_epoch=1000)

    monkeypatch.setattr(bench.Bench, "trained", too_slow)
    tuning = embedgpu.tune("train.txt", seconds=4000, **SMALL).tuning
    assert (tuning.trials, tuning.score, tuning.keywords["epoch"]) == ((), None, 2)
    assert "4000 seconds sufficed only for one run" in caplog.text and "not calibrated" in caplog.text
    assert embedgpu.tune("train.txt", validation_data="test.txt", seconds=4000, **SMALL).is_calibrated


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"metric": "accuracy"}, "metric must be"),
        ({"seconds": 0}, "seconds must be"),
        ({"trials": 1.5}, "trials must be"),
        ({"objective": "cbow"}, "objective must be"),
        ({"epochs": 3}, "Did you mean epoch"),
        ({"checkpoint": "state"}, "tune does not take -checkpoint"),
        ({"train_mode": 5}, "no answers"),
        ({"model": "train.txt"}, "train.txt"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises(embedgpu.EmbedGPUError, match=message):
        embedgpu.tune("train.txt", **keywords)


def test_a_trial_that_is_poor_halfway_stops_there(monkeypatch):
    monkeypatch.setattr(search, "_WORTH_STOPPING", 0)
    scores, real = itertools.count(), bench.Bench.score
    monkeypatch.setattr(bench.Bench, "score", lambda *arguments: real(*arguments) * 0.5 ** next(scores))
    tuning = embedgpu.tune("train.txt", trials=14, metric="precision@2", device="cpu", **SMALL).tuning
    assert [trial.score is None for trial in tuning.trials[-3:]] == [True] * 3
    assert len(tuning.trials) == 14 and tuning.score == tuning.trials[0].score


@pytest.mark.gpu
def test_a_gpu_scores_its_trials_where_they_lie_and_runs_some_side_by_side(monkeypatch):
    fetched, threads, fill, trained = [], set(), GpuRows.fill, bench.Bench.trained
    monkeypatch.setattr(GpuRows, "fill", lambda rows, *arguments: (fetched.append(rows), fill(rows, *arguments)))
    monkeypatch.setattr(bench.Bench, "trained", lambda *given: (threads.add(threading.get_ident()), trained(*given))[1])
    model = embedgpu.tune("train.txt", trials=12, metric="precision@2", device="gpu", epoch=2, **SMALL)
    assert len(model.tuning.trials) == 12 and len(threads) > 2
    assert len(set(fetched)) <= 2  # The final model, and the best trial for calibrating it.


@pytest.mark.parametrize("failure", [KeyboardInterrupt, embedgpu.DataError])
def test_a_failure_ends_the_trials_beside_it(failure):
    clock, started, ended = pace.Clock(60, 100, shows_bar=False), threading.Barrier(3), []

    def attempt(chosen, is_poor):
        if started.wait() == 0:
            raise failure
        try:
            while True:
                pace.Governor(clock).advanced(Progress(1, 0, 2, 0, 0, 0, 0, 0))
        finally:
            ended.append(chosen)

    with pytest.raises(failure):
        Refiner({"lr": 0.1}, 0.5, 0, attempt, goes_on=lambda running: True).side_by_side(3, CpuBackend(1), clock)
    assert len(ended) == 2 and not clock.is_over
