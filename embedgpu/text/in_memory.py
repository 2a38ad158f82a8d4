"""Data that is already in memory: lines, or texts with their labels beside them. Nothing is written to disk."""

import copy
import itertools
import logging
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus, Share
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.symbols import pack_strings
from embedgpu.errors import DataError
from embedgpu.system.threads import usable_threads
from embedgpu.tabular.cells import cells_of
from embedgpu.tabular.opening import is_frame
from embedgpu.text import joining, reader, sentencepiece
from embedgpu.text.build import Plan, build_corpus
from embedgpu.text.cells import Items, encoded
from embedgpu.text.collection import frame_source
from embedgpu.text.input_files import names_files
from embedgpu.text.inputs import Input, TextInput
from embedgpu.text.source import BLOCK_SIZE, Block, Source

log = logging.getLogger("embedgpu.data")
_LINE_ENDS = bytes.maketrans(b"\r\n", b"  ")


def one_line(text: Any) -> bytes:
    """A text stays one example, whatever line ends it holds."""
    return encoded(text).rstrip(b"\r\n").translate(_LINE_ENDS)


@dataclass(frozen=True, eq=False)
class LinesInMemory(Source):
    lines: Iterable[Any] = ()
    rows: Sequence[int] | np.ndarray | None = None  # For messages: the caller's row that each line came from.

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
        place = (number - 1) * self.share.parts + self.share.number
        return 1 + (place if self.rows is None else int(self.rows[place]))


def _label_bytes(label: Any) -> bytes:
    name = label if isinstance(label, bytes) else encoded(str(label))
    if b"\0" in name:
        raise DataError(f"The label {label!r} holds a NUL character.")
    return name


class LabelledTexts(Input):
    """Nothing in these texts is markup, and a label is taken whole. In labelDoc, the labels are documents."""

    name = "the texts"

    def __init__(self, texts: Any, labels: Any, sample_weight: Any = None, known_labels: int = 0) -> None:
        """`known_labels` counts the labels of the model that will read them, if there is one already."""
        items = None if labels is None else Items.of(labels, known_labels)
        blanks = [b""] * len(items.sizes if items else ())
        self.texts = blanks if texts is None else list(map(one_line, cells_of(texts, "The text input")))
        self.items = items or Items.none(len(self.texts))
        self.weights = np.ones(len(self.texts), np.float32) if sample_weight is None else _weights(sample_weight)
        self.rows = range(len(self.texts))
        for name, values in (("labels", self.items.sizes), ("sample weights", self.weights)):
            if len(values) != len(self.texts):
                raise DataError(f"There are {len(self.texts):,} texts and {len(values):,} {name}.")
        kinds = set(map(type, self.items.values))
        integers = all(issubclass(kind, numbers.Integral) and kind is not bool for kind in kinds)
        self.spelling = Spelling(literal=True, integer_labels=integers and bool(kinds))

    def take(self, rows: slice) -> "LabelledTexts":
        part = copy.copy(self)
        part.texts, part.items, part.weights = self.texts[rows], self.items.take(rows), self.weights[rows]
        part.rows = self.rows[rows]
        return part

    def part(self, share: Share) -> "LabelledTexts":
        return self.take(slice(share.number, None, share.parts))

    def names_a_label_of(self, dictionary: Dictionary, settings: Settings) -> bool:
        labels, prefix = self.items.values, os.fsencode(settings.label)
        return dictionary.label_count > 0 and any(
            dictionary.find_label(_label_bytes(label), prefix) >= 0 for label in labels
        )

    def scan(
        self, settings: Settings, spelling: Spelling, learn: reader.Learner = sentencepiece.learn, queries: bool = False
    ) -> reader.Scan:
        """With `queries`, no row is left out and no token is refused."""
        if len(self.items.weights) and settings.traits.outputs:
            raise DataError("fastText's objectives have no weights on labels. Give lists, or use sample_weight.")
        source = (
            self._texts_and_documents() if settings.label_doc else LinesInMemory(self.name, (), self.texts, self.rows)
        )
        text, spelling = reader.tokenize_source(
            source, settings, spelling, free_text=True, learn=learn, queries=queries
        )
        names, places = ([], np.empty(0, np.int32)) if settings.label_doc else self._labels()
        prefix = os.fsencode(settings.label)
        spelled = (name if not spelling.literal and name.startswith(prefix) else prefix + name for name in names)

        def build(dictionary: Dictionary) -> Corpus:
            rows = dictionary.find(text.seen.ranges)
            if not settings.label_doc:
                rows[rows >= dictionary.word_count] = -1
            plan = Plan.of(text.seen, rows, dictionary, settings, free_text=True, queries=queries)
            bags = build_corpus(text, plan, usable_threads(settings.thread)).corpus
            sizes, weights = self.items.sizes, self.items.weights
            if settings.label_doc:
                corpus = joining.with_documents(
                    bags, sizes, weights, text_is_input=queries or settings.mode.words_are_input
                )
            else:
                label_rows = np.array([dictionary.find_label(name, prefix) for name in names], np.int32)
                corpus = joining.with_labels(bags, sizes, label_rows[places], weights)
            if (self.weights != 1).any():
                corpus = corpus._replace(line_weights=self.weights)
            if queries:
                return corpus
            if settings.learns_from_no_label:
                corpus = joining.with_empty_items(corpus, self.items.are_none)
            usable = joining.are_usable(corpus, settings)
            self._report(usable, settings)
            return corpus if usable.all() else joining.only_lines(corpus, usable)

        symbols = text.seen.strings.followed_by(pack_strings(spelled))
        all_counts = np.append(text.seen.counts, np.bincount(places))
        return reader.Scan(symbols, all_counts, np.arange(symbols.size) >= text.seen.size, spelling, build)

    def scan_every_line(self, settings: Settings, spelling: Spelling) -> reader.Scan:
        return self.scan(settings, spelling, queries=True)

    def _labels(self) -> tuple[list[bytes], np.ndarray]:
        """The distinct names, and the rows' labels end to end as places among them."""
        places: dict[bytes, int] = {}
        of_values = np.array(
            [places.setdefault(_label_bytes(each), len(places)) for each in self.items.values], np.int32
        )
        return list(places), of_values[self.items.rows.items]

    def _texts_and_documents(self) -> LinesInMemory:
        """A line for each text, followed by a line for each of its documents."""
        lines = [each for text, row in zip(self.texts, self.items.as_lists(), strict=True) for each in (text, *row)]
        return LinesInMemory(self.name, (), lines, np.repeat(self.rows, 1 + self.items.sizes))

    def _report(self, usable: np.ndarray, settings: Settings) -> None:
        need = settings.mode.needs_in_words
        if not usable.any():
            raise DataError(
                f"None of the {len(usable):,} rows is usable: train_mode {settings.train_mode} needs {need} in a row."
            )
        if not usable.all():
            first = self.rows[usable.argmin()]
            log.warning(f"skipped {(~usable).sum():,} of {len(usable):,} rows that lack {need}, first row {first}")


def _weights(values: Any) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            weights = np.array(list(cells_of(values, "sample_weight")), np.float32).ravel()
    except (TypeError, ValueError) as error:
        raise DataError(f"sample_weight must hold numbers: {error}") from error
    if (wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise DataError(
            f"The sample weight of row {wrong.argmax()} is {weights[wrong][0]}; it must be finite and 0 or more."
        )
    return weights


def as_source(lines: Any, name: str) -> Source:
    """A path, or lines."""
    return (
        Source.single(lines) if isinstance(lines, str | os.PathLike) else LinesInMemory(name, (), cells_of(lines, name))
    )


def as_input(data: Any, labels: Any, sample_weight: Any, settings: Settings, known_labels: int = 0) -> Input:
    """Files, a data frame, lines, or texts with labels."""
    if labels is not None or sample_weight is not None:
        return LabelledTexts(data, labels, sample_weight, known_labels)
    if names_files(data):
        return TextInput.at(data, settings)
    if is_frame(data):
        return TextInput(frame_source(data, settings))
    return TextInput(LinesInMemory("the lines", (), cells_of(data, "The data")))
