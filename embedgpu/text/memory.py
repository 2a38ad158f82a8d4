"""Data that is already in memory: lines, or texts with their labels beside them. Nothing is written to disk."""

import copy
import itertools
import logging
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedgpu.corpus import Corpus, expand_ranges
from embedgpu.dictionary import Dictionary
from embedgpu.errors import DataError
from embedgpu.parallel import usable_threads
from embedgpu.settings import Settings
from embedgpu.text import pieces, reader
from embedgpu.text.assemble import USABLE
from embedgpu.text.build import Plan, build_corpus
from embedgpu.text.scan import Spelling
from embedgpu.text.source import BLOCK_SIZE, Block, Share, Source
from embedgpu.text.symbols import offsets_of, pack_strings

log = logging.getLogger("embedgpu.data")
_LINE_ENDS = bytes.maketrans(b"\r\n", b"  ")


def _is_missing(value: Any) -> bool:
    """None, NaN and pandas' NA."""
    return value is None or type(value).__name__ == "NAType" or (isinstance(value, numbers.Real) and value != value)


def encoded(text: Any) -> bytes:
    if isinstance(text, str):
        try:
            return text.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            return text.encode(errors="surrogatepass")
    if isinstance(text, bytes):
        return text
    if _is_missing(text):
        return b""
    raise DataError(
        f"A text must be str or bytes, not {type(text).__name__}: {text!r:.60}. Join its words with spaces."
    )


def one_line(text: Any) -> bytes:
    """A text stays one example, whatever line ends it holds."""
    return encoded(text).rstrip(b"\r\n").translate(_LINE_ENDS)


def column(values: Any, name: str) -> Iterable[Any]:
    if hasattr(values, "columns"):
        raise DataError(f"{name} is a whole table. Pass one of its columns.")
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise DataError(f"{name} must be a list, an array or a column, not {type(values).__name__}.")
    return values


@dataclass(frozen=True, eq=False)
class LinesInMemory(Source):
    lines: Iterable[Any] = ()

    def blocks(self, cr_ends_line: bool = True, interactive: bool = False, threads: int = 1) -> Iterator[Block]:
        batch, size = [], 0
        for line in map(one_line, itertools.islice(self.lines, self.share.number, None, self.share.parts)):
            batch.append(line)
            size += len(line) + 1
            if size >= BLOCK_SIZE:
                yield [b"\n".join(batch), b"\n"]
                batch, size = [], 0
        if batch:
            yield [b"\n".join(batch), b"\n"]

    def line_number(self, number: int) -> int:
        return (number - 1) * self.share.parts + self.share.number + 1


def _labels_in(cell: Any) -> list[Any]:
    several = isinstance(cell, Iterable) and not isinstance(cell, str | bytes)
    values = (sorted(cell, key=str) if isinstance(cell, set | frozenset) else cell) if several else [cell]
    # A column of integers with a gap in it arrives as floats.
    return [
        int(each) if isinstance(each, float) and each.is_integer() else each for each in values if not _is_missing(each)
    ]


def _label_bytes(label: Any) -> bytes:
    name = label if isinstance(label, bytes) else encoded(str(label))
    if b"\0" in name:
        raise DataError(f"The label {label!r} holds a NUL character.")
    return name


class LabelledTexts:
    """Nothing in these texts is markup, and a label is taken whole. In labelDoc, the labels are documents."""

    name = "the texts"
    paths: tuple[str, ...] = ()

    def __init__(self, texts: Any, labels: Any, sample_weight: Any = None) -> None:
        cells = None if labels is None else list(map(_labels_in, column(labels, "labels")))
        self.texts = [b""] * len(cells or ()) if texts is None else list(map(one_line, column(texts, "The text input")))
        self.labels = [[] for _ in self.texts] if cells is None else cells
        self.weights = np.ones(len(self.texts), np.float32) if sample_weight is None else _weights(sample_weight)
        for name, values in (("labels", self.labels), ("sample weights", self.weights)):
            if len(values) != len(self.texts):
                raise DataError(f"There are {len(self.texts):,} texts and {len(values):,} {name}.")
        flat = list(itertools.chain.from_iterable(self.labels))
        integers = all(isinstance(label, numbers.Integral) and not isinstance(label, bool) for label in flat)
        self.spelling = Spelling(literal=True, integer_labels=integers and bool(flat))

    def part(self, share: Share) -> "LabelledTexts":
        part, rows = copy.copy(self), slice(share.number, None, share.parts)
        part.texts, part.labels, part.weights = self.texts[rows], self.labels[rows], self.weights[rows]
        return part

    def scan(
        self, settings: Settings, spelling: Spelling, learn: reader.Learner = pieces.learn, keep_all: bool = False
    ) -> reader.Scan:
        """With `keep_all`, unusable rows stay in the corpus, and `labels` are labels in any format."""
        as_documents = settings.label_doc and not keep_all
        lines = self.texts
        if as_documents:
            cells = zip(self.texts, self.labels, strict=True)
            lines = [
                b"\t".join(one_line(each).replace(b"\t", b" ") for each in (text, *documents))
                for text, documents in cells
            ]
        text, spelling = reader.tokenize_source(
            LinesInMemory(self.name, (), lines), settings, spelling, free_text=not as_documents, learn=learn
        )
        names = [[] if as_documents else list(map(_label_bytes, cell)) for cell in self.labels]
        counts, prefix = Counter(itertools.chain.from_iterable(names)), os.fsencode(settings.label)
        spelled = (name if not spelling.literal and name.startswith(prefix) else prefix + name for name in counts)

        def build(dictionary: Dictionary) -> Corpus:
            rows = dictionary.find(text.seen.ranges)
            if not as_documents:
                rows[rows >= dictionary.word_count] = -1
            label_rows = {name: dictionary.find_label(name, prefix) for name in counts}
            plan = Plan.of(text.seen, rows, dictionary, settings, free_text=not as_documents, queries=keep_all)
            corpus, verdicts = build_corpus(text, plan, usable_threads(settings.thread))
            usable = verdicts == USABLE
            if not as_documents:
                known = [[label_rows[name] for name in cell if label_rows[name] >= 0] for cell in names]
                words, items = np.diff(corpus.bag_starts), np.array(list(map(len, known)), np.int64)
                usable = {0: (words > 0) & (items > 0), 5: words > 0}.get(settings.train_mode, items > 1) | keep_all
                corpus = _with_labels(corpus, known, usable)
            if not keep_all:
                self._report(usable, settings)
            return corpus._replace(
                line_weights=self.weights[usable] if (self.weights != 1).any() else np.empty(0, np.float32)
            )

        symbols = text.seen.strings.followed_by(pack_strings(spelled))
        all_counts = np.append(text.seen.counts, np.array(list(counts.values()), np.int64))
        return reader.Scan(symbols, all_counts, np.arange(symbols.size) >= text.seen.size, spelling, build)

    def _report(self, usable: np.ndarray, settings: Settings) -> None:
        need = {0: "a known word and a known label", 5: "a known word"}.get(settings.train_mode, "two known labels")
        if not usable.any():
            raise DataError(
                f"None of the {len(usable):,} rows is usable: train_mode {settings.train_mode} needs {need} in a row."
            )
        if not usable.all():
            log.warning(
                f"skipped {(~usable).sum():,} of {len(usable):,} rows that lack {need}, first row {usable.argmin()}"
            )


def _weights(values: Any) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            weights = np.array(list(column(values, "sample_weight")), np.float32).ravel()
    except (TypeError, ValueError) as error:
        raise DataError(f"sample_weight must hold numbers: {error}") from error
    if (wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise DataError(
            f"The sample weight of row {wrong.argmax()} is {weights[wrong][0]}; it must be finite and 0 or more."
        )
    return weights


def _with_labels(texts: Corpus, labels: list[list[int]], usable: np.ndarray) -> Corpus:
    """The usable lines of free text, each followed by its labels."""
    kept = list(itertools.compress(labels, usable))
    sizes, items = np.diff(texts.bag_starts)[usable], np.array(list(map(len, kept)), np.int64)
    positions, ends = expand_ranges(texts.bag_starts[:-1][usable], sizes), np.repeat(np.cumsum(sizes), items)
    line_starts = offsets_of(1 + items)
    bag_sizes = np.ones(line_starts[-1], np.int64)
    bag_sizes[line_starts[:-1]] = sizes
    tokens = np.insert(texts.tokens[positions], ends, np.fromiter(itertools.chain.from_iterable(kept), np.int32))
    weights = np.insert(texts.weights[positions], ends, 1) if len(texts.weights) else texts.weights
    return Corpus(tokens, weights, offsets_of(bag_sizes), line_starts, texts.line_weights)


Data = Source | LabelledTexts


def as_data(data: Any, labels: Any, sample_weight: Any, settings: Settings) -> Data:
    """A path, lines, or texts with labels."""
    if labels is not None or sample_weight is not None:
        return LabelledTexts(data, labels, sample_weight)
    if isinstance(data, str | os.PathLike):
        return Source.examples(data, settings)
    return LinesInMemory("the lines", (), column(data, "The data"))


def scan_data(data: Data, settings: Settings, spelling: Spelling, learn: reader.Learner = pieces.learn) -> reader.Scan:
    if isinstance(data, LabelledTexts):
        return data.scan(settings, spelling, learn)
    return reader.scan_examples(data, settings, spelling, learn)


def read_data(data: Data, settings: Settings, dictionary: Dictionary) -> Corpus:
    return scan_data(data, settings, dictionary.spelling).build(dictionary)
