"""Lines of free text, turned into bags as they arrive."""

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from embedgpu.corpus import Bags
from embedgpu.model_data import ModelData
from embedgpu.text.assemble import Layout
from embedgpu.text.build import build_corpus
from embedgpu.text.scan import Rules
from embedgpu.text.source import Source, joined
from embedgpu.text.tokens import Tokenized, tokenize


class Lines(NamedTuple):
    """Some lines of an input, without their ends."""

    texts: list[bytes]
    source_name: str
    first_number: int


def read_lines(source: Source, model: ModelData, interactive: bool = True) -> Iterator[Lines]:
    keep_cr, number = model.dictionary.spelling.carriage_returns, 1
    for block in source.blocks(cr_ends_line=not keep_cr, interactive=interactive):
        text = joined(block)
        texts = text.split(b"\n")[:-1] if keep_cr else text.splitlines()
        yield Lines([line.removeprefix(codecs.BOM_UTF8) for line in texts], source.name, number)
        number += len(texts)


def tokenize_lines(lines: Lines, model: ModelData, **changed_rules: Any) -> tuple[Tokenized, np.ndarray]:
    """The lines as one block, and the dictionary's id for each of their distinct tokens."""
    rules = Rules.of(model.settings, model.dictionary.spelling, free_text=True)._replace(**changed_rules)
    text = tokenize(lines.source_name, [[b"\n".join(lines.texts), b"\n"]], rules, 1, lines.first_number)
    return text, model.dictionary.find_in_free_text(text.seen.ranges)


def _with_optional_weights(
    lines: Lines, model: ModelData, whole: Tokenized, whole_rows: np.ndarray
) -> tuple[Tokenized, np.ndarray]:
    """Read `word:2` as a weighted word, unless the model knows it as a word of its own."""
    cut, cut_rows = tokenize_lines(lines, model, use_weight=True)
    stream, whole_ids = cut.parts[0].kept.stream(), whole.parts[0].kept.stream().ids
    known = np.flatnonzero(whole_ids >= 0)
    known = known[whole_rows[whole_ids[known]] >= 0]
    stream.ids[known], stream.weights[known] = len(cut_rows) + whole_ids[known], 1
    cut.numberings[0] = np.arange(len(cut_rows) + len(whole_rows))
    return cut, np.concatenate([cut_rows, whole_rows])


def bags_of(lines: Lines, model: ModelData, tab_separates: bool = True, optional_weights: bool = False) -> Bags:
    """One bag for each line. An empty line gives an empty bag."""
    text, rows = tokenize_lines(lines, model, tab_separates=tab_separates)
    if optional_weights and not model.settings.use_weight and (rows < 0).any():
        text, rows = _with_optional_weights(lines, model, text, rows)
    bags = Bags.of_corpus(
        build_corpus(text, rows, Layout.of(model.settings, model.dictionary, free_text=True), 1).corpus
    )
    bags.spans[[not line for line in lines.texts]] = 0
    return bags
