"""The model that a run starts from, with the examples in its dictionary."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.choice import read_on_gpu
from embedgpu.config.settings import Settings, make_settings
from embedgpu.config.specs import OnLoad, specs_of
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.history import Coverage
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import QuantizedTables
from embedgpu.core.rarity import Rarity, count_texts
from embedgpu.core.symbols import Strings
from embedgpu.core.tables import Regions
from embedgpu.distributed.group import Group
from embedgpu.errors import DataError, SettingsError
from embedgpu.planning.sampling import Census
from embedgpu.planning.waves import suitable_batch
from embedgpu.text.huggingface import HuggingFace
from embedgpu.text.inputs import Input
from embedgpu.text.reader import Scan, scan_every_line
from embedgpu.text.source import Source

log = logging.getLogger("embedgpu")


class Start(NamedTuple):
    model: ModelData
    corpus: Corpus
    coverage: Coverage | None = None


def from_scratch(data: Input, settings: Settings) -> Start:
    dictionary, corpus = read_on_gpu(data.source_for_gpu(settings), settings) or data.read(settings)
    return Start(ModelData.untrained(settings, dictionary), corpus)


def _with_words(dictionary: Dictionary, words: Strings, settings: Settings) -> Dictionary:
    new = np.flatnonzero(dictionary.find(words.keyed()) < 0)
    ones, keep_all = np.ones(len(new), np.int64), replace(settings, min_count=0)
    return dictionary.grown(words.take(new), ones, np.zeros(len(new), bool), keep_all)[0]


def from_rarity(data: Input, settings: Settings, documents: Source | None, group: Group) -> Start:
    """A new model for `-idf`. It also has the words of the `documents` that it will rank, however rare they are."""
    if settings.maxn and settings.has_word_examples:
        raise SettingsError("-idf cannot go with both -maxn and word examples.")
    if documents and data.has_dictionary:
        raise SettingsError(f"'{data.name}' is a prepared corpus, so -basedoc cannot add words. Give the text itself.")
    if documents:
        scan, dictionary = data.scan_anew(settings)
        theirs = scan_every_line(documents, settings, dictionary.spelling, free_text=True)
        dictionary = _with_words(dictionary, theirs.symbols.take(np.flatnonzero(~theirs.is_label)), settings)
        corpus = scan.build(dictionary)
    else:
        dictionary, corpus = data.read(settings)
    regions = Regions.of(dictionary, settings)
    counts = count_texts([corpus, theirs.build(dictionary)] if documents and group.leads else [corpus], regions)
    group.add_up(counts)
    return Start(ModelData.untrained(settings, dictionary, Rarity.of(counts, regions)), corpus)


def from_vectors(data: Input, settings: Settings, vectors: ModelData) -> Start:
    """A new model that also has another's words, however rare they are here, and starts from their vectors."""
    if vectors.settings.dim != settings.dim:
        raise SettingsError(
            f"The pretrained vectors have {vectors.settings.dim} numbers each. Give -dim {vectors.settings.dim}."
        )
    vectors.origin.verify()
    scan, dictionary = data.scan_anew(settings)
    theirs = vectors.tables.regions.ids("words")
    words = vectors.dictionary.symbols.take(theirs)
    dictionary = _with_words(dictionary, words, settings)
    model, rows = ModelData.untrained(settings, dictionary), dictionary.find(words.keyed())
    are_words = rows < dictionary.word_count
    model.tables.region("words")[rows[are_words]] = vectors.symbol_vectors(theirs[are_words])
    coverage = _coverage(scan, scan.are_unknown_to(vectors.dictionary), len(dictionary) - len(theirs))
    return Start(replace(model, is_untrained=False), scan.build(dictionary), coverage)


def without_idle_settings(model: ModelData, stored: Mapping[str, Any], given: Mapping[str, Any]) -> ModelData:
    """Drop the stored settings that explicit ones have made idle, as `-loss hinge` does to a temperature."""
    before, settings = make_settings(stored), model.settings
    defaults = {
        name: spec.default
        for name, spec in specs_of(type(settings)).items()
        if spec.on_load is OnLoad.TRAINED and name not in given and spec.is_idle(settings) and not spec.is_idle(before)
    }
    if before.ranks_within_batch and not settings.ranks_within_batch and "batch_size" not in given:
        defaults["batch_size"] = Settings.batch_size  # It counted that loss's negatives.
    return model.with_settings(replace(settings, **defaults))


def with_rarity(model: ModelData, corpus: Corpus, group: Group) -> ModelData:
    """The same model, ready to go on with `-idf`. No file keeps the rarities, so they are those of the new data."""
    if model.rarity or not model.settings.idf:
        return model
    counts = count_texts([corpus], model.tables.regions)
    group.add_up(counts)
    return replace(model, rarity=Rarity.of(counts, model.tables.regions))


def with_suitable_batch(model: ModelData, corpus: Corpus, group: Group) -> ModelData:
    """For a loss whose negatives are the batch's own answers. StarSpace's default would give it only four."""
    batch = suitable_batch(min(group.gather(Census.of([corpus], model.settings).examples)))
    log.info(f"using -batchSize {batch}: an example's negatives are the other answers in its batch")
    return model.with_settings(replace(model.settings, batch_size=batch))


def from_model(data: Input, old: ModelData, *, grows_for_labels: bool) -> Start:
    """A copy of a model, to train further. With `grows_for_labels`, a new label turns -growDictionary on."""
    settings, dictionary = old.settings, old.dictionary
    may_grow = settings.grow_dictionary or (grows_for_labels and _learns_labels(settings))
    if isinstance(old.tables, QuantizedTables):
        raise SettingsError("A quantised model cannot be trained further. Start from the one that it was made from.")
    spelling, tokenizer = dictionary.spelling, dictionary.spelling.tokenizer
    is_spelled_anew = data.spelling.literal or (spelling.literal and _learns_labels(settings))
    if is_spelled_anew and may_grow and not dictionary.label_count:  # Its first labels.
        spelling = data.spelling
    if isinstance(tokenizer, HuggingFace):  # Its pieces are few, so those that are new can all have rows.
        tokenizer = tokenizer.for_training()
        settings = replace(settings, grow_dictionary=settings.grow_dictionary or grows_for_labels)
    dictionary = dictionary.with_spelling(replace(spelling, tokenizer=tokenizer))
    scan = data.scan(settings, dictionary.spelling)
    is_new = scan.are_unknown_to(old.dictionary)
    new = np.flatnonzero(is_new)
    has_new_labels = (scan.is_label & (scan.counts >= settings.min_count_label))[new].any()
    if may_grow and has_new_labels:
        if settings.training_loss.follows_paths:
            raise SettingsError(
                "The data has new labels, and a model with -loss hs cannot add labels, since its tree would change. "
                "Train a new model, or ignore them with -growDictionary 0."
            )
        settings = replace(settings, grow_dictionary=True)
    if settings.grow_dictionary:
        model = old.with_settings(settings).with_dictionary(
            *dictionary.grown(scan.symbols.take(new), scan.counts[new], scan.is_label[new], settings)
        )
    else:
        model = replace(old.for_training(), dictionary=dictionary)
    coverage = _coverage(scan, is_new, len(model.dictionary) - len(dictionary))
    if coverage.ignored_symbols and not (settings.grow_dictionary or data.has_dictionary):
        log.warning(f"{coverage.ignored_symbols:,} words and labels are new, and ignored; -growDictionary 1 adds them")
    try:
        return Start(model, scan.build(model.dictionary), coverage)
    except DataError as error:
        if settings.grow_dictionary or not (kind := _wholly_new_kind(scan, is_new, settings)):
            raise
        raise DataError(
            f"'{data.name}' does not contain any valid example: the starting model knows none of its "
            f"{kind}. Add them with -growDictionary 1."
        ) from error


def _learns_labels(settings: Settings) -> bool:
    return settings.needs.items > 0 and not settings.label_doc


def _wholly_new_kind(scan: Scan, is_new: np.ndarray, settings: Settings) -> str | None:
    """Whether training needs labels, or words, and all those of the data are new."""
    kinds = {
        "labels": scan.is_label & _learns_labels(settings),
        "words": ~scan.is_label & (settings.needs.words or settings.label_doc),
    }
    return next((kind for kind, members in kinds.items() if members.any() and is_new[members].all()), None)


def _coverage(scan: Scan, is_new: np.ndarray, added: int) -> Coverage:
    new, share = int(is_new.sum()), 1 - scan.counts[is_new].sum() / max(1, scan.counts.sum())
    coverage = Coverage(scan.symbols.size - new, added, new - added, float(share))
    log.info(
        f"the starting model knows {coverage.known_symbols:,} of the data's words and labels, which make up "
        f"{coverage.known_token_share:.1%} of its tokens; {coverage.added_symbols:,} were added"
    )
    return coverage
