"""Telling the user when a setting does nothing, or does more than it did in StarSpace."""

import logging
import os
import re

from embedgpu.config.settings import SPECS, Settings
from embedgpu.core.corpus import Corpus

log = logging.getLogger("embedgpu")


def _idle_settings(settings: Settings, validates: bool) -> dict[str, str]:
    """Each setting that another makes idle, with what it needs."""
    needs = {
        "margin": (settings.loss == "hinge", "-loss hinge"),
        "max_neg_samples": (settings.loss == "hinge", "-loss hinge"),
        "p": (not settings.cosine, "-similarity dot"),
        "bucket": (settings.ngram_rows > 0, "-ngrams above 1, or -maxn"),
        "minn": (settings.maxn > 0, "-maxn"),
        "vocab_size": (settings.tokenizer == "sentencepiece" and not settings.spm_model, "learning a -tokenizer"),
        "checkpoint_interval": (bool(settings.checkpoint), "-checkpoint"),
        "ws": (settings.has_word_examples, "-trainMode 5 or -trainWord 1"),
        "word_weight": (settings.train_word and settings.train_mode != 5, "-trainWord 1 in modes 0 to 4"),
        "validation_patience": (validates, "-validationFile"),
        "save_temp_model": (settings.save_every_epoch, "-saveEveryEpoch 1"),
        "num_gz_file": (bool(settings.compress_file), "-compressFile gzip"),
    }
    if settings.is_fasttext:  # Its own flags are checked with its defaults.
        needs = {name: needs[name] for name in ("vocab_size", "checkpoint_interval")}
    return {
        name: need for name, (met, need) in needs.items() if not met and getattr(settings, name) != SPECS[name].default
    }


def explain_settings(settings: Settings, corpus: Corpus, validates: bool) -> None:
    for name, need in _idle_settings(settings, validates).items():
        log.warning(f"-{SPECS[name].flag} has no effect without {need}")
    if settings.is_fasttext:
        return
    if settings.normalize_text and re.fullmatch(rb"[^A-Za-z\x80-\xff]*", os.fsencode(settings.label)):
        log.warning(f"-normalizeText rewrites labels too: {settings.label}12 and {settings.label}34 become one")
    elif settings.normalize_text and not settings.label_doc:
        log.info("-normalizeText lower-cases labels too")
    if not settings.label_doc and (settings.dropout_lhs or settings.dropout_rhs):
        log.info("dropout applies to the fastText format, where StarSpace ignores it")
    if not settings.label_doc and len(corpus.line_weights):
        log.info("examples are weighted; StarSpace ignores their __weight__ tokens")
    if settings.train_word and settings.train_mode != 5 and settings.word_weight != 1:
        log.info(f"word examples have -wordWeight {settings.word_weight:g}; StarSpace ignores that flag and uses 1")
