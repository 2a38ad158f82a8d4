"""Test sets that keep what the model does not know, so that it can count as missed.

StarSpace and fastText drop an unknown label, and then any line that is left without an answer. Here an unknown label,
or an unknown word of a document, stays in its line as a negative token.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.lists import offsets_of
from embedgpu.core.model_data import Label, ModelData
from embedgpu.errors import DataError
from embedgpu.text.assemble import BLANK, NO_ITEM, ONE_ITEM, USABLE, VERDICTS
from embedgpu.text.in_memory import LabelledTexts
from embedgpu.text.inputs import Input
from embedgpu.text.joining import are_usable, only_lines, with_empty_items
from embedgpu.text.reader import Scan

log = logging.getLogger("embedgpu.data")


def unknown_items(corpus: Corpus) -> np.ndarray:
    """For each bag, whether it is a label or a document of which the model knows nothing."""
    return corpus.are_items & (np.diff(offsets_of(corpus.tokens >= 0)[corpus.bag_starts]) == 0)


def _without_unknown(corpus: Corpus) -> Corpus:
    is_known = corpus.tokens >= 0
    if is_known.all():
        return corpus
    starts, kept = offsets_of(is_known)[corpus.bag_starts], ~unknown_items(corpus)
    return Corpus(
        corpus.tokens[is_known],
        corpus.weights[is_known] if len(corpus.weights) else corpus.weights,
        starts[np.append(kept, True)],
        offsets_of(kept)[corpus.line_starts],
        corpus.line_weights,
    )


class TestLines(NamedTuple):
    """Lines that have the items which the train mode needs, known or not.

    For one-vs-all, a line whose only item is empty is known to have no label.
    """

    corpus: Corpus
    unknown_labels: Sequence[Label] = ()  # The token -1 - i is the label i of these.

    def _are_negatives(self, settings: Settings) -> np.ndarray:
        last_items = np.diff(self.corpus.bag_starts)[self.corpus.line_starts[1:] - 1]
        return (last_items == 0) & settings.learns_from_no_label

    def negatives(self, settings: Settings) -> Corpus:
        """The lines that have no label."""
        return only_lines(self.corpus, self._are_negatives(settings))

    def with_answers(self, settings: Settings) -> Corpus:
        """The other lines."""
        are_negatives = self._are_negatives(settings)
        return only_lines(self.corpus, ~are_negatives) if are_negatives.any() else self.corpus

    def as_peers_read(self, settings: Settings) -> Corpus:
        """The lines that StarSpace or fastText would test."""
        corpus = _without_unknown(self.with_answers(settings))
        usable = are_usable(corpus, settings)
        return corpus if usable.all() else only_lines(corpus, usable)


class Pairs(NamedTuple):
    """An input and an answer for each line of a corpus."""

    corpus: Corpus
    inputs: Bags
    answers: Bags

    def without_unknown(self) -> "Pairs":
        """The same lines. An input or an answer may become empty."""
        corpus, offsets = _without_unknown(self.corpus), offsets_of(self.corpus.tokens >= 0)
        sides = (Bags(corpus.tokens, corpus.weights, offsets[side.spans]) for side in (self.inputs, self.answers))
        return Pairs(corpus, *sides)

    def only(self, chosen: np.ndarray) -> "Pairs":
        if chosen.all():
            return self
        corpus = only_lines(self.corpus, chosen)
        old, new = (each.bag_starts[each.line_starts[:-1]] for each in (self.corpus, corpus))
        shifts = new - old[chosen]
        spans = ((side.spans[chosen] + shifts[:, None]).clip(0) for side in (self.inputs, self.answers))
        return Pairs(corpus, *(Bags(corpus.tokens, corpus.weights, each) for each in spans))


def with_unknowns(scan: Scan, model: ModelData, label_numbers: dict[Label, int]) -> Corpus:
    """Every line, in which the token -1 - i is the unknown label i of `label_numbers`. New labels are added to those.

    The dictionary grows by what is unknown while the lines are assembled, so that nothing vanishes.
    """
    known = model.dictionary
    settings = replace(model.settings, min_count=0, min_count_label=0)
    can_be_answers = np.diff(scan.symbols.starts) > 0 if settings.label_doc else scan.is_label
    new = np.flatnonzero(scan.are_unknown_to(known) & can_be_answers)
    if not len(new):
        return scan.build(known)
    grown, places = known.grown(scan.symbols.take(new), scan.counts[new], scan.is_label[new], settings)
    corpus = scan.build(replace(grown, pruning=known.pruning))
    added = np.setdiff1d(np.arange(len(grown)), places, assume_unique=True)
    numbers = np.arange(len(added))
    if not settings.label_doc:
        names = map(replace(model, dictionary=grown).name_of, added.tolist())
        numbers = np.array([label_numbers.setdefault(name, len(label_numbers)) for name in names])
    rows = np.arange(len(grown) + model.tables.regions.buckets, dtype=np.int32) - np.int32(len(added))
    rows[places] = np.arange(len(known))
    rows[added] = -1 - numbers
    return corpus._replace(tokens=rows[corpus.tokens])


def _with_texts_as_documents(corpus: Corpus) -> Corpus:
    """Where documents are paired with one another, a text that came beside them is the first of them."""
    firsts = corpus.line_starts[:-1]
    has_text = np.diff(corpus.bag_starts)[firsts] > 0
    bag_starts = np.insert(corpus.bag_starts, firsts[has_text], corpus.bag_starts[firsts[has_text]])
    return corpus._replace(bag_starts=bag_starts, line_starts=corpus.line_starts + offsets_of(has_text))


class _Skipped:
    """The lines that have no answer, whatever the model knows."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._counts = settings, np.zeros(VERDICTS, np.int64)
        self._describe: Callable[[np.ndarray, Settings], str] | None = None  # It shows the first of them.

    def sort_out(self, corpus: Corpus, scan: Scan) -> Corpus:
        """The other lines."""
        items = np.diff(corpus.line_starts) - 1
        is_example = items >= self._settings.needs.items
        verdicts = np.select([is_example, items > 0], [USABLE, ONE_ITEM], NO_ITEM)
        if scan.are_blank:
            verdicts[scan.are_blank()] = BLANK
        self._counts += np.bincount(verdicts, minlength=VERDICTS)
        if self.count and scan.describe and not self._describe:
            self._describe = functools.partial(scan.describe, verdicts)
        return only_lines(corpus, is_example)

    @property
    def count(self) -> int:
        return int(self._counts[NO_ITEM] + self._counts[ONE_ITEM])

    def report(self) -> None:
        if self._describe:
            log.warning(self._describe(self._counts, self._settings))
        elif self.count:
            log.warning(f"skipped {self.count:,} of {self._counts.sum():,} rows, which have no answer")


def read_in_parts(model: ModelData, data: Input) -> Iterator[TestLines]:
    """A test set, in parts of bounded size."""
    settings, spelling = model.settings, model.dictionary.spelling
    label_numbers: dict[Label, int] = {}
    skipped = _Skipped(settings)
    first = None
    examples = answerable = 0
    for excerpt in data.excerpts(spelling):
        first = first or excerpt
        scan = excerpt.scan_every_line(settings, spelling)
        corpus = with_unknowns(scan, model, label_numbers)
        if settings.label_doc and not settings.mode.words_are_input:
            corpus = _with_texts_as_documents(corpus)
        if settings.learns_from_no_label and isinstance(excerpt, LabelledTexts):
            corpus = with_empty_items(corpus, excerpt.items.are_none)
        part = TestLines(skipped.sort_out(corpus, scan), list(label_numbers))
        examples += part.with_answers(settings).lines
        answerable += part.as_peers_read(settings).lines
        if part.corpus.lines:
            yield part
    if not answerable:
        if first:
            first.examples_for(model)  # Its refusal names the likely cause.
        raise DataError(f"'{data.name}' does not contain any example that the model can answer.")
    skipped.report()
    if answerable < examples:
        log.warning(
            f"'{data.name}': {examples - answerable:,} of {examples:,} examples lack {settings.mode.needs_in_words}, "
            "and count as missed"
        )


def read_whole(model: ModelData, data: Input) -> TestLines:
    parts = list(read_in_parts(model, data))
    return TestLines(Corpus.joined([part.corpus for part in parts]), parts[-1].unknown_labels)
