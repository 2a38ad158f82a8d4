"""From a page's inputs to what a device takes. Most texts go as they are, and the host reads the rest."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.core.texts import Reading, Texts
from embedgpu.prediction.encoder import GivenVectors, Queries
from embedgpu.prediction.feeds import Inputs, Labelled
from embedgpu.prediction.queries import bags_of_sentences
from embedgpu.text.in_memory import one_line
from embedgpu.text.reader import read_documents
from embedgpu.text.scan import survey
from embedgpu.text.source import Excerpt

_LONG_WORD = 32  # In characters. It stands for the longest n-gram where a negative -maxn sets no limit.


class Batch(NamedTuple):
    queries: Queries
    documents: Corpus | None = None  # In labelDoc, each input as a line of the documents that it consists of.
    foreign: np.ndarray | None = None  # The places of texts in a script that the model has never seen.


def subwords_per_byte(settings: Settings) -> int:
    longest = _LONG_WORD if settings.maxn < 0 else settings.maxn
    return longest and max(0, longest - settings.minn + 1)


def has_weight_markers(reading: Reading) -> bool:
    """Whether `__weight__` means anything in a text. Only the host's reader knows it."""
    return not (reading.literal or reading.fasttext)


def goes_raw(inputs: Inputs, reading: Reading | None) -> bool:
    if not (reading and isinstance(inputs, Texts)):
        return False
    span = inputs.span
    return not (has_weight_markers(reading) and survey(inputs.data[span.start :], span.stop - span.start)[1])


def read(inputs: Inputs, model: ModelData, reading: Reading | None, as_words: bool = False) -> Batch:
    """Without a `reading`, texts become bags. With `as_words`, a fastText classifier reads as word vectors do."""
    if isinstance(inputs, Labelled):
        scan = inputs.texts.scan(inputs.settings, model.dictionary.spelling, queries=True)
        corpus = scan.build(model.dictionary)
        bags = Bags.between(corpus.tokens, corpus.weights, corpus.bag_starts[corpus.line_starts])
        return Batch(bags, corpus if inputs.settings.label_doc else None)
    if isinstance(inputs, GivenVectors) or goes_raw(inputs, reading):
        return Batch(inputs)
    if model.settings.traits.learns_words or as_words:
        return Batch(bags_of_sentences(list(map(one_line, inputs.as_list())), model))
    source = Excerpt("the texts", (), [[inputs.as_lines().data]])
    return Batch(Bags.of_corpus(read_documents(source, replace(model.settings, thread=1), model.dictionary).corpus))
