"""One set-up and one tally serve every rule of testing."""

from pathlib import Path

import pytest
from helpers import topic_lines

import embedgpu
from embedgpu.evaluation.evaluator import Conditions, Rule
from embedgpu.evaluation.setup import measure
from embedgpu.prediction import ranking
from embedgpu.prediction.predictor import Predictor
from embedgpu.text.inputs import TextInput


def measured(predictor, text, conditions):
    Path("test.txt").write_text(text)
    return measure(predictor, TextInput.at("test.txt", predictor.model.settings), list(Rule), conditions)


def test_each_rule_counts_its_own_share_of_one_reading(device):
    training = ["__label__pos good"] * 80 + ["__label__neg bad"] * 20
    model = embedgpu.supervised(training, dim=8, epoch=30, lr=0.2, deterministic=True, device=device)
    text = "__label__neg bad\n__label__new bad\n__label__pos unheard\n__label__neg good\n"
    own, starspace, fasttext = measured(model.predictor, text, Conditions(k=1))
    assert (own.ranked_examples, own.metrics().hit_at_1, own.precision(), own.recall()) == (4, 0.25, 0.25, 0.25)
    assert (starspace.ranked_examples, starspace.metrics().hit_at_1) == (3, pytest.approx(2 / 3))
    assert (fasttext.listed_examples, fasttext.precision()) == (3, pytest.approx(2 / 3))


class StartingAgain(Predictor):
    """As if a GPU failed at the end of each job, and the CPU did it all again."""

    def run(self, device, cpu_seconds, work):
        super().run(device, cpu_seconds, work)
        return super().run(device, cpu_seconds, work)


def test_a_job_that_starts_again_counts_and_writes_nothing_twice(monkeypatch):
    model = embedgpu.supervised(topic_lines(300, 0, labels=2).splitlines(), dim=8, deterministic=True)
    monkeypatch.setattr(ranking, "NUMBERS_PER_BATCH", 500)
    results = []
    for kind in (Predictor, StartingAgain):
        conditions = Conditions(k=2, prediction_file="listed", keeps_outcomes=True)
        own, starspace, fasttext = measured(kind(model.predictor.model), topic_lines(100, 1, labels=2), conditions)
        curve = [each.tolist() for each in fasttext.curve()]
        results.append((own.metrics(), starspace.metrics(), curve, Path("listed").read_text()))
    assert results[0] == results[1]
    assert results[0][-1].count("Example ") == 100
