"""Lines of free text, turned into bags as they arrive."""

import codecs
import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.corpus import Bags
from embedgpu.core.lists import offsets_of
from embedgpu.core.model_data import ModelData
from embedgpu.core.subwords import ngram_rows
from embedgpu.core.symbols import pack_strings
from embedgpu.system.blocks import Block, joined
from embedgpu.text.build import Plan, build_corpus
from embedgpu.text.diagnose import describe_unusable_weight
from embedgpu.text.pieces import cut_into_pieces
from embedgpu.text.scan import Splitting
from embedgpu.text.source import Source
from embedgpu.text.tokens import Tokenized, tokenize

log = logging.getLogger("embedgpu.data")


class NumberedLines(NamedTuple):
    """Some lines of an input, without their ends."""

    texts: list[bytes]
    source_name: str
    first_number: int


def read_lines(source: Source, model: ModelData, interactive: bool = True) -> Iterator[NumberedLines]:
    keep_cr, number = model.dictionary.spelling.carriage_returns, 1
    for block in source.read_with(model.settings).blocks(cr_ends_line=not keep_cr, interactive=interactive):
        text = joined(block)
        texts = (text if keep_cr else text.replace(b"\r\n", b"\n")).split(b"\n")[:-1]
        if codecs.BOM_UTF8 in text and not model.settings.traits.ends_lines:
            texts = [line.removeprefix(codecs.BOM_UTF8) for line in texts]
        yield NumberedLines(texts, source.name, number)
        number += len(texts)


def tokenize_lines(lines: NumberedLines, model: ModelData, **changes: Any) -> tuple[Tokenized, Plan]:
    """The lines as one block, and what becomes of each of their distinct tokens."""
    settings, spelling = model.settings, model.dictionary.spelling
    splitting = Splitting.of(settings, spelling, free_text=True, queries=True)._replace(**changes)
    blocks: list[Block] = [[b"\n".join(lines.texts), b"\n"]] if lines.texts else []
    text = tokenize(lines.source_name, blocks, splitting, 1, lambda number: lines.first_number + number - 1)
    if text.unusable_weight and settings.use_weight:
        log.warning(describe_unusable_weight(text.unusable_weight))
    if spelling.tokenizer:
        text = cut_into_pieces(text, spelling.tokenizer, splitting, settings)
    return text, Plan.for_queries(text.seen, model.dictionary, settings)


def _with_optional_weights(
    lines: NumberedLines, model: ModelData, whole: Tokenized, whole_rows: np.ndarray
) -> tuple[Tokenized, Plan]:
    """Read `word:2` as a weighted word, unless the model knows it as a word of its own. `rev:3e7a` has no weight."""
    cut, plan = tokenize_lines(lines, model, use_weight=True, optional_weights=True)
    stream, whole_ids = cut.parts[0].kept.stream(), whole.parts[0].kept.stream().ids
    known = np.flatnonzero(whole_ids >= 0)
    known = known[whole_rows[whole_ids[known]] >= 0]
    stream.ids[known], stream.weights[known] = len(plan.rows) + whole_ids[known], 1
    cut.numberings[0] = np.arange(len(plan.rows) + len(whole_rows))
    return cut, plan._replace(rows=np.concatenate([plan.rows, whole_rows]))


def bags_of(lines: NumberedLines, model: ModelData, optional_weights: bool = False, **changes: Any) -> Bags:
    """One bag for each line. An empty line gives an empty bag, or to fastText's classifier the end of a line."""
    if model.settings.traits.learns_words:
        return bags_of_sentences(lines.texts, model)
    text, plan = tokenize_lines(lines, model, **changes)
    has_unknown_words = (plan.rows < 0).any() and not model.has_subwords
    if optional_weights and has_unknown_words and not (model.settings.use_weight or model.settings.traits.ends_lines):
        text, plan = _with_optional_weights(lines, model, text, plan.rows)
    bags = Bags.of_corpus(build_corpus(text, plan, 1).corpus)
    if not model.settings.traits.ends_lines:
        bags.spans[[not line for line in lines.texts]] = 0
    return bags


def bags_of_sentences(texts: list[bytes], model: ModelData) -> Bags:
    """Weighted so that each bag's mean is the mean of its words' unit vectors: fastText's unsupervised sentence."""
    places: dict[bytes, int] = {}
    sentences = [[places.setdefault(word, len(places)) for word in text.split()] for text in texts]
    words = bags_of_words(list(places), model)
    lengths = np.linalg.norm(model.sums(words), axis=1)
    which = np.fromiter(itertools.chain.from_iterable(sentences), np.int64)
    owners = np.repeat(np.arange(len(texts)), list(map(len, sentences)))[lengths[which] > 0]
    which = which[lengths[which] > 0]
    sizes = words.spans[which, 1] - words.spans[which, 0]
    features, counts = np.bincount(owners, sizes, len(texts)), np.bincount(owners, minlength=len(texts))
    weights = np.repeat(features[owners] / (counts[owners] * lengths[which]), sizes).astype(np.float32)
    return Bags.between(words.take(which).flattened()[1], weights, offsets_of(features.astype(np.int64)))


def _bags_of_whole_words(words: list[bytes], model: ModelData) -> Bags:
    """As fastText looks a word up: whole, whatever bytes it holds, and even if it is spelled like a label."""
    dictionary, strings = model.dictionary, pack_strings(words)
    rows = dictionary.find(strings.keyed())
    # Its input table has no rows for labels, so a label's id leads it to one of the first buckets.
    rows[rows >= dictionary.word_count] += dictionary.label_count
    rows[rows >= model.tables.rows] = -1
    starts, items = ngram_rows(strings, np.ones(len(words), bool), model.settings, dictionary).led_by(rows)
    return Bags.between(items, np.empty(0, np.float32), starts)


def bags_of_words(words: list[bytes], model: ModelData) -> Bags:
    """One bag for each word: its own row and its subwords' rows."""
    if model.settings.traits.ends_lines and not model.dictionary.spelling.tokenizer:
        return _bags_of_whole_words(words, model)
    text, plan = tokenize_lines(NumberedLines(words, "the words", 1), model, end_token=False, obeys_end_token=False)
    return Bags.of_corpus(build_corpus(text, plan._replace(grouping=plan.grouping._replace(ngrams=1)), 1).corpus)
