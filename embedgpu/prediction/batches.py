"""From a page's inputs to what a device takes. Most texts go as they are, and the host reads the rest."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.encoder import Encoder
from embedgpu.core.texts import Texts
from embedgpu.prediction.encoder import GivenVectors, Queries
from embedgpu.prediction.feeds import Inputs, Labelled
from embedgpu.prediction.queries import bags_of_sentences
from embedgpu.text.in_memory import one_line
from embedgpu.text.reader import read_documents
from embedgpu.text.scan import WEIGHT_MARKER, survey
from embedgpu.text.source import Excerpt

_SURVEYED_FROM = 1 << 15  # Bytes. Python searches fewer as fast, and with nothing to compile.


class Batch(NamedTuple):
    queries: Queries
    documents: Corpus | None = None  # In labelDoc, each input as a line of the documents that it consists of.
    foreign: np.ndarray | None = None  # The places of texts in a script that the model has never seen.


def _goes_raw(texts: Texts, encoder: Encoder) -> bool:
    if not (encoder.is_fusable and encoder.has_weight_markers):
        return encoder.is_fusable
    span = texts.span
    if span.stop - span.start < _SURVEYED_FROM:
        return WEIGHT_MARKER not in texts.data[span].tobytes()
    _, may_have_marker = survey(texts.data[span.start :], span.stop - span.start)
    return not may_have_marker


def read(inputs: Inputs, encoder: Encoder, *, as_bags: bool = False, as_words: bool = False) -> Batch:
    """With `as_words`, a fastText classifier reads as word vectors do."""
    model = encoder.model
    if isinstance(inputs, Labelled):
        scan = inputs.texts.scan(inputs.settings, model.dictionary.spelling, queries=True)
        corpus = scan.build(model.dictionary)
        bags = Bags.between(corpus.tokens, corpus.weights, corpus.bag_starts[corpus.line_starts])
        return Batch(bags, corpus if inputs.settings.label_doc else None)
    if isinstance(inputs, GivenVectors) or (not as_bags and _goes_raw(inputs, encoder)):
        return Batch(inputs)
    if model.settings.traits.learns_words or as_words:
        return Batch(bags_of_sentences(list(map(one_line, inputs.as_list())), model))
    source = Excerpt("the texts", (), [[inputs.as_lines().data]])
    return Batch(Bags.of_corpus(read_documents(source, replace(model.settings, thread=1), model.dictionary).corpus))
