"""Validation data, keeping the best epoch, and continued training, for `supervised`."""

import random
from pathlib import Path

import numpy as np
import pytest
from helpers import topic_lines

import embedgpu

SUPERVISED = "supervised -input train.txt"


def noisy_lines(count, seed):
    """Half the labels are random, and each line has a word of its own by which a model can learn them."""
    generator = random.Random(seed)
    lines = (line.rpartition(" ") for line in topic_lines(count, seed).splitlines())
    return [
        f"{text} own{seed}_{number} {label if generator.random() < 0.5 else f'__label__{generator.randrange(12)}'}"
        for number, (text, _, label) in enumerate(lines)
    ]


def test_it_stops_once_it_overfits_and_keeps_the_best_epoch(device):
    snapshots = []
    model = embedgpu.supervised(
        noisy_lines(600, 0), validation_data=noisy_lines(300, 1), keep_best=True, validation_patience=3, epoch=200,
        lr=0.3, dim=16, device=device, callback=lambda model, epoch: snapshots.append(model),
    )  # fmt: skip
    errors = [epoch.validation_error for epoch in model.history]
    assert 0 < np.argmin(errors) < len(errors) - 3 and len(errors) < 40
    np.testing.assert_array_equal(model.lhs_table, snapshots[np.argmin(errors)].lhs_table)


def test_the_command_reports_each_validation_loss(cli, topics, device):
    err = cli(f"{SUPERVISED} -output m -validationFile test.txt -keepBest 1 -device {device}").err
    assert err.count("has a validation loss") == 5 and "keeping the weights of epoch 4" in err
    assert "-keepBest needs validation data" in cli(f"{SUPERVISED} -output m -keepBest 1", expect=1).err
    assert "-validationPatience has no effect" in cli(f"{SUPERVISED} -output m -validationPatience 1").err


def test_a_continued_model_keeps_its_shape_and_what_it_knew(cli, topics, device):
    cli(f"{SUPERVISED} -output m -dim 12 -wordNgrams 2 -bucket 500 -loss ns -neg 7 -lr 1 -epoch 20")
    old = embedgpu.load("m.bin")
    assert "warning" not in cli(f"{SUPERVISED} -initModel m.bin -output same -epoch 0 -neg 9").err
    np.testing.assert_array_equal(embedgpu.load("same.bin").lhs_table, old.lhs_table)

    Path("more.txt").write_text("brand new __label__new\n" * 30 + topic_lines(100, 5))
    err = cli(f"supervised -input more.txt -initModel m.bin -growDictionary 1 -output m -dim 50 -device {device}").err
    assert "-dim 50 has no effect: the loaded model has 12" in err
    new = embedgpu.load("m.bin")
    assert new.predict(["brand new"], k=1).labels[0, 0] == "__label__new"
    assert new.evaluate("test.txt", k=1).precision_at_k > old.evaluate("test.txt", k=1).precision_at_k - 0.05 > 0.8


def test_a_model_in_memory_is_continued_as_a_copy(device):
    first = embedgpu.supervised(["a b", "c d"] * 20, labels=[1, 2] * 20, dim=4, lr=1)
    before = first.lhs_table.copy()
    texts, labels = ["a b", "e f", "c d"] * 20, [1, 3, 2] * 20
    second = embedgpu.supervised(texts, labels=labels, init_model=first, grow_dictionary=True, lr=1, device=device)
    assert second.predict(["a", "c", "e"], k=1).labels[:, 0].tolist() == [1, 2, 3]
    np.testing.assert_array_equal(first.lhs_table, before)


@pytest.mark.parametrize("other", [embedgpu.train, embedgpu.skipgram])
def test_only_a_classifier_can_be_continued(topics, other):
    with pytest.raises(embedgpu.SettingsError, match="must be a model of `supervised`"):
        embedgpu.supervised("train.txt", init_model=other("train.txt", dim=4, epoch=0, maxn=0))
