"""With thousands of labels, each of fastText's losses learns as well as its plain form, one example at a time."""

import functools

import numba
import numpy as np
import pytest
from reference import huffman_paths

import embedgpu

LABELS, TOPICS, WORDS, RELATIONS = 2000, 40, 400, 8
SETTINGS = {"dim": 16, "lr": 0.3, "epoch": 6}
NEGATIVES = 20


def examples(count):
    """Like a graph's: an entity, a relation and a label. Half of the relations have a few frequent labels.

    For the others it is one of the many rare labels of the entity's topic.
    """
    generator = np.random.default_rng(count)
    entities, relations = generator.integers(WORDS, size=count), generator.integers(RELATIONS, size=count)
    shares = np.arange(1, LABELS // TOPICS + 1) ** -0.8
    places = generator.choice(len(shares), count, p=shares / shares.sum())
    rare, frequent = places * TOPICS + entities % TOPICS, 7 * relations + entities % 7
    line_ends = np.full(count, WORDS + RELATIONS)
    return np.stack([entities, WORDS + relations, line_ends], axis=1), np.where(relations % 2, rare, frequent)


TRAIN, TEST = examples(40_000), examples(3000)


@numba.njit(fastmath=True)
def step(inputs, outputs, bag, rows, truths, is_softmax, rate):
    hidden = inputs[bag].sum(axis=0) / np.float32(len(bag))
    chances, gradient = np.zeros(len(rows), np.float32), np.zeros_like(hidden)
    for i, row in enumerate(rows):
        score = np.float32(0)
        for column in range(len(hidden)):
            score += outputs[row, column] * hidden[column]
        chances[i] = np.exp(min(score, np.float32(60)))
    chances /= np.full_like(chances, chances.sum()) if is_softmax else chances + np.float32(1)
    for i, row in enumerate(rows):
        force = np.float32(rate) * (truths[i] - chances[i])
        for column in range(len(hidden)):
            gradient[column] += force * outputs[row, column]
            outputs[row, column] += force * hidden[column]
    for row in bag:
        inputs[row] += gradient / np.float32(len(bag))


@functools.cache
def plain_scores(loss):
    """The test's scores after plain SGD, as fastText defines it."""
    generator, (bags, answers), dim = np.random.default_rng(0), TRAIN, SETTINGS["dim"]
    inputs = generator.uniform(-1 / dim, 1 / dim, (bags.max() + 1, dim)).astype(np.float32)
    outputs, counts = np.zeros((LABELS, dim), np.float32), np.bincount(answers, minlength=LABELS)
    every_label, steps = np.arange(LABELS), SETTINGS["epoch"] * len(answers)
    paths = {label: np.array(path).T.copy() for label, path in huffman_paths(counts, 0).items()} if loss == "hs" else {}
    drawn = generator.choice(LABELS, (steps, NEGATIVES), p=np.sqrt(counts) / np.sqrt(counts).sum())
    for number in range(steps):
        bag, answer = bags[number % len(bags)], answers[number % len(bags)]
        if loss == "hs":
            rows, truths = paths[answer][0], paths[answer][1] > 0
        else:
            rows = np.append(answer, drawn[number][drawn[number] != answer]) if loss == "ns" else every_label
            truths = rows == answer
        rate = SETTINGS["lr"] * (1 - number / steps)
        step(inputs, outputs, bag, rows, truths.astype(np.float32), loss == "softmax", rate)
    scores = inputs[TEST[0]].mean(axis=1) @ outputs.T
    if loss == "hs":
        return np.stack([-np.logaddexp(0, -turns * scores[:, rows]).sum(axis=1) for rows, turns in paths.values()], 1)
    return scores


def texts_of(bags):
    return [f"{entity} {relation}" for entity, relation, _ in bags]


@pytest.mark.parametrize("loss", ["softmax", "ova", "ns", "hs"])
def test_a_loss_keeps_up_with_its_plain_form(device, loss):
    bags, answers = TEST
    expected = (np.argsort(-plain_scores(loss), axis=1)[:, :10] == answers[:, None]).any(axis=1).mean()
    settings = SETTINGS | ({"neg": NEGATIVES} if loss == "ns" else {})
    model = embedgpu.supervised(texts_of(TRAIN[0]), labels=TRAIN[1], loss=loss, device=device, **settings)
    recall = (model.predict(texts_of(bags), k=10).labels == answers[:, None]).any(axis=1).mean()
    assert recall > expected - 0.02 > 0.3


def test_one_vs_all_does_not_lengthen_the_inputs_to_learn_that_every_label_is_rare(device):
    """Long inputs make each output's step overshoot. Without clipping, these would pass a length of 200."""
    labels = np.random.default_rng(0).permutation(24_000) % 12_000
    texts = [f"a{label % 300} b{label % 7}" for label in labels]
    model = embedgpu.supervised(texts, labels=labels, loss="ova", dim=16, lr=0.5, epoch=1, device=device)
    assert np.linalg.norm(model.lhs_table[: len(model.words)], axis=1).max() < 30
