"""Test sets for recommenders: each line is a history, and the items that were held out of it."""

import logging
from typing import NamedTuple

import numpy as np

from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.lists import expand_ranges, offsets_of
from embedgpu.core.model_data import ModelData
from embedgpu.errors import DataError
from embedgpu.evaluation.unknowns import with_unknowns
from embedgpu.prediction.candidates import fingerprints
from embedgpu.text.inputs import Input

log = logging.getLogger("embedgpu.data")
LAST = "last"


def _every_line(data: Input, model: ModelData) -> Corpus:
    """Nothing is skipped, and each label that the model does not know is a negative row of its own."""
    scan = data.scan_every_line(model.settings, model.dictionary.spelling)
    return scan.build(model.dictionary) if model.settings.label_doc else with_unknowns(scan, model, {})


def _filled_lines(corpus: Corpus) -> int:
    """Without the blank ones at the end."""
    return int(np.searchsorted(corpus.bag_starts[corpus.line_starts], len(corpus.tokens)))


def _repeats(lines: np.ndarray, keys: np.ndarray, is_held: np.ndarray, is_item: np.ndarray) -> np.ndarray:
    """Mark the held-out items that their own history has too. They are never recommended, so they test nothing."""
    pairs = keys + lines  # The keys are random bits, so different pairs still differ.
    is_repeat = is_item & is_held & np.isin(pairs, pairs[is_item & ~is_held])
    if is_repeat.any():
        if is_repeat.sum() == is_held.sum():
            raise DataError("Every held-out item is also in its history, so there is nothing to test.")
        log.warning(f"left out {is_repeat.sum():,} of {is_held.sum():,} held-out items that their histories have too")
    return is_repeat


class Holdout(NamedTuple):
    corpus: Corpus  # The lines that the model can answer. The held-out items that it knows stand last in each.
    inputs: Bags
    answers: Bags  # One of those, drawn.
    truths: Bags  # All of those.
    sizes: np.ndarray  # How many distinct items were held out of each line, known or not.
    lost: np.ndarray  # The same for the lines in which it knows no held-out item, or nothing of the history.

    @classmethod
    def drawn(cls, corpus: Corpus, share: float, seed: int) -> "Holdout":
        """About a share of each line's items, which are two or more. At least one is held out, and one is not."""
        lines, items = corpus.lines_of_bags, np.diff(corpus.line_starts) - 1
        chances = np.where(corpus.are_items, np.random.default_rng(seed).random(len(lines)), 2)
        places = np.empty(len(lines), np.int64)
        places[np.lexsort((chances, lines))] = np.arange(len(lines)) - corpus.line_starts[lines]
        return cls.of(corpus, lines, places < np.round(share * items).clip(1, items - 1)[lines], seed)

    @classmethod
    def of(cls, source: Corpus, lines: np.ndarray, is_held: np.ndarray, seed: int) -> "Holdout":
        """`lines` gives each bag of `source` its line, or -1. A line's bag of words comes before its items."""
        starts, lengths, count = source.bag_starts[:-1], np.diff(source.bag_starts), lines.max(initial=0) + 1
        is_held = is_held & (lines >= 0)
        is_known = (lines >= 0) & ((lengths == 0) | (np.append(source.tokens, 0)[starts] >= 0))
        keys = fingerprints(Bags.of_corpus(source._replace(weights=source.weights[:0]))).view(np.int64)
        is_repeat = _repeats(lines, keys, is_held, is_known & source.are_items & (lengths > 0))
        is_held, is_known = is_held & ~is_repeat, is_known & ~is_repeat
        sizes = np.bincount(np.unique([lines[is_held], keys[is_held]], axis=1)[0], minlength=count)
        held = np.bincount(lines[is_known & is_held], minlength=count)
        has_input = np.bincount(lines[is_known & ~is_held & (lengths > 0)], minlength=count) > 0
        is_answered = has_input & (held > 0)
        if not is_answered.any():
            raise DataError("No line has both a history and a held-out item that the model knows.")
        bags = np.flatnonzero(is_known & is_answered[lines])
        bags = bags[np.argsort(2 * lines[bags] + is_held[bags], kind="stable")]
        tokens, edges = expand_ranges(starts[bags], lengths[bags]), offsets_of(lengths[bags])
        weights = source.weights[tokens] if len(source.weights) else source.weights
        line_starts = offsets_of(np.bincount(lines[bags], minlength=count)[is_answered])
        corpus = Corpus(source.tokens[tokens], weights, edges, line_starts, source.line_weights[:0])

        def between(first: np.ndarray, stop: np.ndarray) -> Bags:
            return Bags(corpus.tokens, weights, edges[np.stack([first, stop, stop, stop], axis=1)])

        stops = line_starts[1:]
        firsts = stops - held[is_answered]
        picked = np.random.default_rng(seed).integers(firsts, stops)
        sides = between(line_starts[:-1], firsts), between(picked, picked + 1), between(firsts, stops)
        return cls(corpus, *sides, sizes[is_answered], sizes[~is_answered & (sizes > 0)])


def read(model: ModelData, data: Input, held_out: Input | None = None) -> Holdout:
    """Without `held_out`, the last item of each line is."""
    histories, seed = _every_line(data, model), model.settings.seed
    lines = histories.lines_of_bags
    if not held_out:
        is_last = np.diff(lines, append=-1) != 0
        return Holdout.of(histories, lines, is_last & histories.are_items, seed)
    later = _every_line(held_out, model)
    if max(map(_filled_lines, (histories, later))) > min(histories.lines, later.lines):
        raise DataError(
            f"There are {histories.lines:,} histories, and held-out items for {later.lines:,}. "
            "Each history needs its own line of those, which may be empty."
        )
    all_lines = np.append(lines, np.where(later.are_items, later.lines_of_bags, -1))
    return Holdout.of(Corpus.joined([histories, later]), all_lines, np.arange(len(all_lines)) >= len(lines), seed)
