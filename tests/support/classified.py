"""Texts whose labels are uncertain, so that a classifier's probabilities have something to say."""

import numpy as np

LABELS = 8
REPEATABLE = {"dim": 16, "deterministic": True, "device": "cpu"}


def uncertain_texts(count, seed, several=False):
    """Texts, and a list of labels for each. Neighbouring labels share words, and later labels are rarer."""
    generator, shares = np.random.default_rng(seed), 0.8 ** np.arange(LABELS)
    texts, labels = [], []
    for _ in range(count):
        size = generator.integers(1, 4) if several else 1
        own = generator.choice(LABELS, size, replace=False, p=shares / shares.sum())
        words = [word for label in own for word in generator.integers(10 * label, 10 * label + 25, 3)]
        texts.append(" ".join(f"w{word}" for word in [*words, *generator.integers(0, 2000, 3)]))
        labels.append([f"c{label}" for label in own])
    return texts, labels


def as_lines(texts, labels):
    return "".join(f"{text} __label__{' __label__'.join(own)}\n" for text, own in zip(texts, labels, strict=True))


def indicators(model, labels):
    return np.array([[label.removeprefix("__label__") in own for label in model.labels] for own in labels])


def calibration_error(chances, truth):
    """The expected one, over ten bins of equal width."""
    chances = chances.ravel().astype(float)
    return np.abs(np.bincount((chances * 10).astype(int), chances - truth.ravel())).sum() / len(chances)
