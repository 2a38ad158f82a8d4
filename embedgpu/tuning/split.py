"""Which lines a search holds out, so that a model cannot score by remembering a copy of one."""

from collections.abc import Iterator

import numpy as np

from embedgpu.compiled.intrinsics import float_bits
from embedgpu.compiled.jit import compiled
from embedgpu.compiled.random import draw
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.errors import DataError, SettingsError
from embedgpu.evaluation.splits import draw_groups, linked
from embedgpu.planning.defaults import Kind
from embedgpu.prediction.candidates import fingerprints

HELD_OUT_SHARE = 0.2  # Of the lines, and of the items in a held-out history.
MOST_SCORED = 10_000  # Lines.


@compiled
def _sum_hashes(bags: Bags, rows: int, out: np.ndarray) -> None:
    for bag in range(len(out)):
        total = np.uint64(0)
        for position in range(bags.spans[bag, 0], bags.spans[bag, 1]):
            if bags.tokens[position] < rows:
                weight = bags.weights[position] if len(bags.weights) else np.float32(1)
                total += draw(np.uint64(0), (np.int64(float_bits(weight)) << 31) + bags.tokens[position])
        out[bag] = total


def _contents(bags: Bags, model: ModelData) -> np.ndarray:
    """64 bits that are equal for bags with the same words and labels in any order."""
    # N-grams would tell orders apart. But with -minCount, they may be all that is left of a word.
    rows = len(model.dictionary) if model.settings.min_count <= 1 else model.tables.rows
    keys = np.empty(bags.size, np.uint64)
    _sum_hashes(bags, rows, keys)
    return keys


def _inputs(model: ModelData, corpus: Corpus, kind: Kind) -> Bags:
    """What must not be on both sides. In a graph it is the fact, since a question's other answers are filtered."""
    mode = model.settings.mode
    if kind is Kind.GRAPH or not mode.has_fixed_input:
        return Bags.between(corpus.tokens, corpus.weights, corpus.bag_starts[corpus.line_starts])
    firsts = corpus.line_starts[:-1]
    return Bags.of_corpus(corpus).take(firsts if mode.words_are_input else firsts + 1)


class Splitter:
    """Splits each reading of the same data alike, so that their scores can be compared."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._groups = np.empty(0, np.int64)  # Of the latest reading.

    def _groupings(self, model: ModelData, corpus: Corpus) -> Iterator[np.ndarray]:
        """From the strictest to the laxest. In each, lines with the same input are in one group."""
        inputs, settings = _inputs(model, corpus, self._kind), model.settings
        contents = _contents(inputs, model)
        # What one tokenizer reads alike, such as two spellings of a text, stays together under the next.
        keys = [contents, self._groups] if len(self._groups) == corpus.lines else [contents]
        if settings.label_doc and settings.mode.has_fixed_input:  # A search must find documents that are new to it.
            answers = corpus.line_starts[:-1] + (1 if settings.mode.words_are_input else 2)
            yield linked(*keys, _contents(Bags.of_corpus(corpus).take(answers), model))
        yield linked(*keys)
        yield linked(fingerprints(inputs))  # The texts differ only in the order of their words.

    def held_out(self, model: ModelData, corpus: Corpus) -> np.ndarray:
        """Mark the lines to hold out, by the strictest grouping that leaves enough on both sides."""
        if model.settings.maxn and model.settings.has_word_examples:
            raise SettingsError("With both -maxn and -trainWord, tune needs validation data.")
        most = min(MOST_SCORED, HELD_OUT_SHARE * corpus.lines)
        for groups in self._groupings(model, corpus):
            self._groups, is_held = groups, draw_groups(groups, most, model.settings.seed)
            if most / 2 <= is_held.sum() <= corpus.lines / 2:
                break
        if is_held.all():
            raise DataError("All the examples have the same input, so none can be held out. Give validation data.")
        return is_held
