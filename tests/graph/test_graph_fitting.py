"""Choosing a graph's settings within its time, repeating and resuming a fit, and ranks."""

import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import needs_mpi, ranks
from made_up_graphs import QUICK, as_text, communities, families, split

from embedgpu import DataError, SettingsError
from embedgpu.backends.cpu.engine import CpuEngine
from embedgpu.backends.gpu.engine import GpuEngine
from embedgpu.formats import checkpoint
from embedgpu.graph import Graph, fitting, pace
from embedgpu.graph.choosing import Search, Trial
from embedgpu.graph.facts import Facts
from embedgpu.graph.knowledge import Knowledge
from embedgpu.graph.pace import Pace
from embedgpu.graph.sizing import Sizing
from embedgpu.system import threads
from embedgpu.training import trainer

TRAIN, TEST = split(families())


def test_without_settings_it_chooses_them_and_trains_on_every_fact(device, capsys):
    graph = Graph(seconds=2, deterministic=True, device=device).fit(TRAIN, show_progress=True)
    assert graph.evaluate(TEST)["mrr"] > 0.85 and graph.validation_mrr > 0.6
    assert "validation MRR 0." in capsys.readouterr().err
    again = Graph(**graph.settings, deterministic=True, device=device).fit(TRAIN)
    assert again.validation_mrr is None and (again.entity_vectors == graph.entity_vectors).all()


def test_a_tiny_graph_is_learned_by_heart(device):
    rows = [("Paris", "capital_of", "France"), ("Rome", "capital_of", "Italy"), ("France", "borders", "Italy")]
    graph = Graph(device=device).fit(rows)
    assert [graph.tails(head, relation, k=1, include_known=True).ids[0] for head, relation, _ in rows] == [
        row[2] for row in rows
    ]
    assert len(Graph(device=device).fit([("a", "b")]).entity_vectors) == 2


@pytest.mark.parametrize("is_network", [False, True])
def test_held_out_facts_leave_the_rest_whole(is_network):
    triples = np.random.default_rng(0).integers([300, 1 if is_network else 200, 300], size=(500, 3), dtype=np.int32)
    whole = Knowledge.none(is_network=is_network).joined(triples, None, 300, 200)
    rest, held = whole.split(100, seed=0)
    assert len(held) > 20 and ((rest.degrees > 0) == (whole.degrees > 0)).all()
    assert set(rest.facts.triples[:, 1]) == set(triples[:, 1])
    assert whole.facts.without(rest.facts).tolist() == whole.as_facts(held).triples.tolist()


def sizing_for(seconds, on_gpu=True, **fixed):
    """Of a graph with 300,000 facts and 15,000 entities."""
    knowledge = Knowledge(Facts(np.zeros((300_000, 3), np.int32)), 15_000, 200, is_network=False)
    own = Pace(knowledge, seconds, 0, on_gpu=on_gpu, threads=2, deterministic=True)
    return Sizing(knowledge, fixed, own), own


def test_the_search_climbs_to_the_best_and_leaves_what_is_fixed():
    best, (sizing, _) = (
        {"regularization": 0.005, "relation_weight": 4, "lr": 0.3, "dim": 512, "epoch": 64},
        sizing_for(60, lr=0.1),
    )

    def attempt(keywords):
        distance = sum(np.log(keywords[name] / value) ** 2 for name, value in best.items())
        return Trial(keywords, np.full(9, 1 / (1 + distance)))

    search = Search(attempt(sizing.first_trial(30)), attempt, sizing, {"lr": 0.1})
    search.run()
    assert {name: search.best.keywords[name] for name in best} == best | {"lr": 0.1} and not search.may_grow


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_last_run_grows_with_the_time_and_stays_within_it(on_gpu):
    work = []
    for seconds in 10, 100, 10_000, 1_000_000:
        sizing, own = sizing_for(seconds, on_gpu)
        last = sizing.final(sizing.first_trial(seconds), {"dim", "epoch"})
        work.append(last["epoch"] * own.epoch_seconds(last))
        assert work[-1] <= seconds
    assert work == sorted(work) and (last["dim"], last["neg_search_limit"]) == (2048, 15_000)


def test_a_run_that_falls_behind_stops_at_an_epoch_s_end(monkeypatch):
    now, train = [0.0], trainer.Trainer.train

    def slowly(self, first, stop):
        now[0] += 10 * (stop - first) / self.tiles
        return train(self, first, stop)

    monkeypatch.setattr(trainer.Trainer, "train", slowly)
    for module in (pace, fitting, sys.modules["embedgpu.graph.graph"]):
        monkeypatch.setattr(module, "working_time", lambda: now[0])
    assert Graph(seconds=45, device="cpu").fit(TRAIN[:100]).settings["epoch"] == 4
    assert Graph(seconds=45, epoch=9, device="cpu").fit(TRAIN[:100]).settings["epoch"] == 9


def test_validation_triples_that_are_trained_on_are_refused():
    with pytest.raises(DataError, match="is a training triple"):
        Graph(**QUICK).fit(TRAIN, validation=TRAIN[:50])


def test_a_deterministic_fit_is_the_same_at_any_thread_count(device, monkeypatch):
    monkeypatch.setattr(threads, "available_cores", lambda: 5)
    keywords = {
        "seconds": 0.5,
        "dim": 16,
        "neg_search_limit": 50,
        "batch_size": 200,
        "deterministic": True,
        "device": device,
    }
    first, second, other = (
        Graph(**keywords, **each).fit(TRAIN) for each in ({"thread": 1}, {"thread": 5}, {"seed": 1})
    )
    assert (first.entity_vectors == second.entity_vectors).all() and (
        first.entity_vectors != other.entity_vectors
    ).any()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("data", [TRAIN, communities()], ids=["graph", "network"])
def test_a_resumed_fit_skips_the_search_and_gives_the_same_bytes(device, monkeypatch, data):
    keywords, write = {"seconds": 1, "dim": 16, "deterministic": True, "device": device}, checkpoint.write
    whole = Graph(**keywords).fit(data)

    def write_and_die(path, model, *arguments):
        write(path, model, *arguments)
        if len(model.history) == 3:
            raise Killed

    monkeypatch.setattr(checkpoint, "write", write_and_die)
    with pytest.raises(Killed):
        Graph(**keywords, checkpoint="run").fit(data)
    with pytest.raises(SettingsError, match="unfinished run"):
        Graph(**keywords, checkpoint="run").fit(data)
    with pytest.raises(SettingsError, match="other data"):
        Graph(**keywords, checkpoint="run", resume=True).fit(data[:-1])
    with pytest.raises(SettingsError, match="-dim 16"):
        Graph(**keywords | {"dim": 8}, checkpoint="run", resume=True).fit(data)
    monkeypatch.setattr(fitting, "Search", None)
    for _ in ("unfinished", "finished"):
        resumed = Graph(**keywords, checkpoint="run", resume=True).fit(data)
        assert (resumed.entity_vectors == whole.entity_vectors).all() and resumed.settings == whole.settings


def test_a_checkpoint_never_replaces_the_triples():
    Path("kg.txt").write_text(as_text(TRAIN))
    with pytest.raises(Exception, match=r"kg\.txt"):
        Graph(**QUICK, checkpoint="kg.txt").fit("kg.txt")
    assert Path("kg.txt").read_text() == as_text(TRAIN)


def test_triples_that_do_not_fit_pass_through_in_shards(device, monkeypatch, caplog):
    for engine in (CpuEngine, GpuEngine):
        monkeypatch.setattr(engine, "corpus_room", lambda self, corpus: 40_000)
    train, test = split(families(200))
    with caplog.at_level("INFO", "embedgpu"):
        graph = Graph(**QUICK, neg_search_limit=200, device=device).fit(train)
    assert "streaming" in caplog.text and graph.evaluate(test)["mrr"] > 0.7


@needs_mpi
def test_ranks_train_one_graph(device):
    Path("train.txt").write_text(as_text(TRAIN))
    done = ranks(2, f"graph train.txt -model g -dim 32 -seconds 2 -deterministic 1 -distributed mpi -device {device}")
    assert done.stderr.count("Wrote g.") == 1
    assert Graph.load("g").evaluate(TEST)["mrr"] > 0.8


def test_given_epochs_leave_room_for_trials_and_narrow_the_last_run():
    sizing, own = sizing_for(60, epoch=1000)
    trial = sizing.first_trial(27)
    last = sizing.final(sizing.with_dim(trial, 2048), set())
    assert (trial["epoch"], last["epoch"]) == (16, 1000) and 1000 * own.epoch_seconds(last) < 60
