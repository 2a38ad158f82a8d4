"""`-loss fullSoftmax` where answers are not labels, and `-popularity` with many negatives."""

from pathlib import Path

import numpy as np
import pytest
from helpers import topic_lines

import embedgpu

IN_BATCH = {"file_format": "labelDoc", "loss": "fullSoftmax", "dim": 16, "lr": 0.05}


def translations(count, documents):
    """The documents of a line share no word, so only training can match them."""
    names = np.random.default_rng(0).integers(40, size=count)
    return ["\t".join(f"w{name}_{place}" for place in range(documents)) for name in names]


@pytest.mark.parametrize("mode", range(5))
def test_each_mode_learns_to_match_documents(device, mode):
    model = embedgpu.train(translations(1500, 3), train_mode=mode, device=device, **IN_BATCH)
    queries, answers = (model.embed([f"w{name}_{place}" for name in range(40)]) for place in (0, 1))
    assert (queries @ answers.T).argmax(axis=1).tolist() == list(range(40))


def test_equal_documents_are_not_each_others_negatives(device):
    """With one answer in all, in any order of its words, there is nothing to tell apart."""
    lines = [f"q{i}\t{'the same' if i % 2 else 'same the'}" for i in range(64)]
    alone, with_another = (
        embedgpu.train(each, epoch=1, batch_size=65, device=device, **IN_BATCH).history[0].train_error
        for each in (lines, [*lines, "q\tanother"])
    )
    assert alone < 0.1 and with_another > 10


@pytest.mark.parametrize(("lines", "batch"), [(20, 32), (3000, 128), (70_000, 2048)])
def test_the_default_batch_suits_the_data(lines, batch):
    assert embedgpu.train(translations(lines, 2), epoch=0, **IN_BATCH).settings["batch_size"] == batch


def test_a_batch_is_inherited_only_with_the_loss_that_it_was_for():
    lines = translations(3000, 2)

    def batch(start, **keywords):
        return embedgpu.train(lines, init_model=start, epoch=0, **keywords).settings["batch_size"]

    asked = embedgpu.train(lines, batch_size=5, epoch=0, **IN_BATCH)
    assert asked.settings["batch_size"] == batch(asked) == 5
    assert batch(embedgpu.train(lines, epoch=0, **IN_BATCH), loss="hinge") == 5
    assert batch(embedgpu.train(lines, file_format="labelDoc", epoch=0), loss="fullSoftmax") == 128


def test_the_command_names_its_batch_and_refuses_one_without_negatives(cli):
    Path("train.txt").write_text("\n".join(translations(600, 2)))
    command = "train -trainFile train.txt -model m -fileFormat labelDoc -loss fullSoftmax -dropoutRHS 0.1"
    err = cli(command).err
    assert "using -batchSize 32" in err and "no effect" not in err
    refused = cli(f"{command} -batchSize 1", expect=1)
    assert "-batchSize of 2 or more" in refused.err and b"Read " not in refused.out


def test_drawn_keys_estimate_the_loss_over_every_label(device):
    """Most of the 3,000 labels are neither drawn nor an answer of the wave."""
    lines = [f"{line}_{i % 250}" for i, line in enumerate(topic_lines(9000, 0).splitlines())]
    start = embedgpu.train(lines, loss="fullSoftmax", dim=8, epoch=2, lr=0.05, device="cpu")
    frozen = {"init_model": start, "epoch": 1, "lr": 1e-9, "device": device}
    exact = embedgpu.train(lines, **frozen).history[-1].train_error
    drawn = embedgpu.train(lines, loss="softmax", popularity=True, neg_search_limit=1024, **frozen)
    assert drawn.history[-1].train_error == pytest.approx(exact, rel=0.005)
