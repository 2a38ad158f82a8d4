"""Telling the user when a setting does nothing, or does more than it did in StarSpace."""

import logging
import os
import re

from embedgpu.config.settings import SPECS, Settings
from embedgpu.config.specs import warn_of_idle
from embedgpu.core.corpus import Corpus

log = logging.getLogger("embedgpu")


def explain_settings(settings: Settings, corpus: Corpus, validates: bool) -> None:
    if not validates and settings.validation_patience != SPECS["validation_patience"].default:
        log.warning("-validationPatience has no effect without -validationFile")
    if settings.traits.is_fasttext:  # Its options were checked as they were given.
        return
    warn_of_idle(settings)
    if settings.normalize_text and re.fullmatch(rb"[^A-Za-z\x80-\xff]*", os.fsencode(settings.label)):
        log.warning(f"-normalizeText rewrites labels too: {settings.label}12 and {settings.label}34 become one")
    elif settings.normalize_text and not settings.label_doc:
        log.info("-normalizeText lower-cases labels too")
    if not settings.label_doc and (settings.dropout_lhs or settings.dropout_rhs):
        log.info("dropout applies to the fastText format, where StarSpace ignores it")
    if not settings.label_doc and len(corpus.line_weights):
        log.info("examples are weighted; StarSpace ignores their __weight__ tokens")
    if settings.train_word and settings.mode.has_pairs and settings.word_weight != 1:
        log.info(f"word examples have -wordWeight {settings.word_weight:g}; StarSpace ignores that flag and uses 1")
