"""The things that a query is ranked against: every label, or the lines of a base document file."""

import functools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from embedgpu.compiled.intrinsics import float_bits
from embedgpu.compiled.jit import compiled
from embedgpu.compiled.random import draw
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.encoder import KNOWN
from embedgpu.core.exclusions import Kinds, Owned
from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import Pooling, pool
from embedgpu.core.tables import Side
from embedgpu.errors import DataError, SettingsError
from embedgpu.formats import index as index_file
from embedgpu.formats.contents import Damaged
from embedgpu.prediction.encoder import contents_of
from embedgpu.prediction.queries import bags_of_sentences, read_lines
from embedgpu.system.paths import FilePath
from embedgpu.system.streams import named_failure
from embedgpu.system.threads import usable_threads
from embedgpu.tabular.cells import cells_of
from embedgpu.text.assemble import BLANK
from embedgpu.text.cells import spelled
from embedgpu.text.in_memory import LinesInMemory, as_source, one_line
from embedgpu.text.reader import read_documents
from embedgpu.text.source import Source

log = logging.getLogger("embedgpu.data")
_VECTORS_COMPARED = 64


@compiled
def _fingerprint(bags: Bags, out: np.ndarray) -> None:
    for bag in range(len(out)):
        state = np.uint64(0)
        for span in (0, 2):
            for position in range(bags.spans[bag, span], bags.spans[bag, span + 1]):
                weight = bags.weights[position] if len(bags.weights) else np.float32(1)
                state = draw(state, (np.int64(float_bits(weight)) << 31) + bags.tokens[position])
        out[bag] = state


def fingerprints(bags: Bags) -> np.ndarray:
    """64 bits that are equal for bags with the same rows and weights in the same order."""
    out = np.empty(bags.size, np.uint64)
    _fingerprint(bags, out)
    return out


def items_within(corpus: Corpus, side: Bags | None) -> np.ndarray:
    """For each bag, whether it is a label or a document, and if one `side` of each line's pair is given, part of it."""
    if not side:
        return corpus.are_items
    starts, (a, b, c, d) = corpus.bag_starts[:-1], side.spans[corpus.lines_of_bags].T
    return corpus.are_items & (((a <= starts) & (starts < b)) | ((c <= starts) & (starts < d)))


def lines_in(source: Source, model: ModelData) -> list[str]:
    lines = read_lines(source, model, interactive=False)
    return [text.decode(errors="surrogateescape") for batch in lines for text in batch.texts]


def listed(documents: FilePath | Iterable[Any], model: ModelData) -> list[Any]:
    if not isinstance(documents, str | os.PathLike):
        return list(cells_of(documents, "candidates"))
    return lines_in(Source.single(documents), model)


def _read(source: Source, model: ModelData, keeps_blanks: bool = False) -> tuple[Bags, np.ndarray]:
    """A bag for each line, and which lines are kept."""
    corpus, verdicts = read_documents(source, model.settings, model.dictionary)
    kept = (verdicts != BLANK) | (np.diff(corpus.bag_starts) > 0) | keeps_blanks
    if not kept.any():
        raise DataError(f"There are no candidates: '{source.name}' is empty.")
    return Bags.of_corpus(corpus), kept


def _read_list(texts: list[Any], model: ModelData, keeps_blanks: bool = False) -> tuple[Bags, np.ndarray]:
    bags, kept = _read(LinesInMemory("the candidates", (), map(spelled, texts)), model, keeps_blanks)
    if model.settings.traits.learns_words:
        bags = bags_of_sentences([one_line(spelled(text)) for text in texts], model)
    return bags, kept


def _report(which: np.ndarray, texts: list[Any], problem: str) -> None:
    if which.any():
        log.warning(f"{which.sum():,} of {len(texts):,} candidates, first {texts[which.argmax()]!r:.60}, {problem}")


def _report_unknown(bags: Bags, kept: np.ndarray, texts: list[Any], model: ModelData) -> None:
    are_unknown = kept & (contents_of(bags, model) != KNOWN)
    _report(are_unknown, texts, "hold no known word or label, so their scores mean nothing")


def _labels_meant(texts: list[Any], bags: Bags, model: ModelData) -> np.ndarray:
    """Each text's row as a label, or -1. Where it is a known word too, the other texts decide which is meant."""
    dictionary, settings, prefix = model.dictionary, model.settings, os.fsencode(model.settings.label)
    if settings.label_doc or settings.traits.learns_words or not dictionary.label_count:
        return np.full(len(texts), -1)
    rows = np.array([dictionary.find_label(spelled(text), prefix) for text in texts])
    has_word = contents_of(bags, model, only_words=True) == KNOWN
    if has_word[rows < 0].any():
        # Probabilities and angles cannot be ranked together.
        as_text = (rows >= 0) & (has_word | settings.traits.is_classifier)
        _report(as_text, texts, "name labels but are read as texts, because others are texts")
        rows[as_text] = -1
    return rows


def _with_rows(bags: Bags, rows: np.ndarray) -> Bags:
    """Each row that is not negative takes the place of its bag."""
    chosen = rows >= 0
    if not chosen.any():
        return bags
    added = Bags.of_rows(rows[chosen])
    spans = bags.spans.copy()
    spans[chosen] = added.spans + len(bags.tokens)
    weights = np.append(bags.weights, np.ones(added.size, np.float32)) if len(bags.weights) else bags.weights
    return Bags(np.append(bags.tokens, added.tokens), weights, spans)


@dataclass(frozen=True, eq=False)
class Candidates:
    bags: Bags
    are_labels: bool
    indices: np.ndarray  # Each one's place among the labels, or its line in the file, from 0; -1 if not on offer.
    vectors: np.ndarray | None = None  # Without them, each device embeds the bags.
    are_given: bool = False  # The vectors are not those of the bags.

    @classmethod
    def labels(cls, model: ModelData) -> "Candidates":
        rows = model.tables.regions.ids("labels")
        return cls(Bags.of_rows(rows), True, np.arange(len(rows)))

    @classmethod
    def from_source(cls, source: Source, model: ModelData) -> "Candidates":
        bags, kept = _read(source, model)
        return cls(bags.take(kept), False, np.flatnonzero(kept))

    @classmethod
    def from_list(cls, texts: list[Any], model: ModelData) -> "Candidates":
        """Documents, or the names of labels."""
        bags, kept = _read_list(texts, model)
        rows = _labels_meant(texts, bags, model)
        if model.settings.traits.is_classifier and (rows >= 0).any():
            _report(kept & (rows < 0), texts, "are not labels of the model, and are left out")
            # A probability depends on every label, so all are scored, and those that were not named are withheld.
            labels, places = cls.labels(model), np.full(model.dictionary.label_count, -1)
            named, first = np.unique(rows, return_index=True)
            places[named[named >= 0] - model.dictionary.word_count] = first[named >= 0]
            return cls(labels.bags, True, places)
        bags, kept = _with_rows(bags, rows), kept | (rows >= 0)
        _report_unknown(bags, kept, texts, model)
        return cls(bags.take(kept), False, np.flatnonzero(kept))

    @classmethod
    def of_documents(
        cls, texts: list[Any], model: ModelData, *, keeps_blanks: bool, warns_of_unknown: bool
    ) -> "Candidates":
        """Like `from_list`, but a classifier reads them all as texts, since it cannot rank a label among those."""
        bags, kept = _read_list(texts, model, keeps_blanks)
        if not model.settings.traits.is_classifier:
            rows = _labels_meant(texts, bags, model)
            bags, kept = _with_rows(bags, rows), kept | (rows >= 0)
        if warns_of_unknown:
            _report_unknown(bags, kept, texts, model)
        return cls(bags.take(kept), False, np.flatnonzero(kept))

    @classmethod
    def of(cls, model: ModelData, basedoc: FilePath | Iterable[str] | None) -> "Candidates":
        """A basedoc is read as StarSpace reads it, unless the model's labels cannot be written inside a text."""
        if isinstance(basedoc, str | os.PathLike) and index_file.holds_index(basedoc):
            candidates, stored = read_index_file(basedoc, model)
            return candidates.as_basedoc(stored.lexical_weight)
        apart = model.dictionary.spelling.literal and model.dictionary.label_count and not model.settings.traits.outputs
        if basedoc is not None and apart:
            return cls.from_list(listed(basedoc, model), model)
        if basedoc is not None:
            return cls.from_source(as_source(basedoc, "basedoc").read_with(model.settings), model)
        if model.settings.label_doc:
            raise SettingsError(
                "A labelDoc model has no labels to rank. Give the candidates, one per line, with -basedoc."
            )
        return cls.labels(model)

    @property
    def size(self) -> int:
        return self.bags.size

    def as_basedoc(self, lexical_weight: float) -> "Candidates":
        """For StarSpace's tests and tools, which rank by the model's own vectors alone."""
        if lexical_weight or self.are_given:
            raise SettingsError(
                f"An index with {'BM25' if lexical_weight else 'given vectors'} cannot serve as the basedoc here. "
                "Search it with predict or `embedgpu search`, and test it with qrels."
            )
        return self

    def probes(self, model: ModelData) -> np.ndarray:
        """The model's vectors of a few of the bags. Another model gives others."""
        some = _probed(self.size)
        return Candidates(self.bags.take(some), self.are_labels, self.indices[some]).embedded(model)

    def embedded(self, model: ModelData) -> np.ndarray:
        if self.vectors is not None:
            return self.vectors
        rows, pooling = model.tables.of_side(Side.RIGHT), Pooling.of(model.by_angle().settings)
        return pool(rows, self.bags, model.settings.dim, pooling, usable_threads(model.settings.thread))

    def keys(self, bags: Bags) -> np.ndarray:
        """What identifies a bag with a candidate: its first label, or its whole content."""
        if not self.are_labels:
            return fingerprints(bags)
        return bags.tokens[np.where(bags.spans[:, 1] > bags.spans[:, 0], bags.spans[:, 0], bags.spans[:, 2])]

    @functools.cached_property
    def kinds(self) -> Kinds:
        return Kinds.of(self.keys(self.bags))

    def items(self, corpus: Corpus, within: Bags | None = None) -> Owned:
        """The keys of each line's labels or documents, or of those that are part of one side of its pair."""
        return self.owned(corpus, items_within(corpus, within))

    def owned(self, corpus: Corpus, chosen: np.ndarray) -> Owned:
        """The lines and keys of the chosen bags."""
        return Owned(corpus.lines_of_bags[chosen], self.keys(Bags.of_corpus(corpus).take(chosen)))


def _probed(size: int) -> slice:
    return slice(None, None, 1 + size // _VECTORS_COMPARED)


def read_index_file(path: FilePath, model: ModelData) -> tuple[Candidates, index_file.Stored]:
    """A few candidates are embedded again, which shows whether the model has been trained since."""
    try:
        with named_failure(os.fspath(path)):
            stored = index_file.read(np.fromfile(Path(path), np.uint8), model)
        are_given = stored.probes is not None
        candidates = Candidates(stored.bags, stored.are_labels, stored.indices, stored.vectors, are_given)
        then = stored.vectors[_probed(candidates.size)] if stored.probes is None else stored.probes
        now = candidates.probes(model)
        if not np.allclose(now, then, 1e-5, 1e-5 * np.abs(now).max()):
            raise Damaged("it was made by another model")
    except Damaged as error:
        raise DataError(f"The index '{path}' cannot be used: {error}.") from error
    return candidates, stored
