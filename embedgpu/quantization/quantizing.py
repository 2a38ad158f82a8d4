"""The two steps of fastText's `quantize`: keep a classifier's longest rows, and code them."""

import functools
from dataclasses import replace

import numpy as np

from embedgpu.backends.base import Backend
from embedgpu.backends.choice import Backends
from embedgpu.config.fasttext import QuantizeOptions, implied_settings
from embedgpu.config.settings import make_settings
from embedgpu.config.specs import INT32_MAX
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary, Pruning
from embedgpu.core.lists import offsets_of
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import CODES, QuantizedTables
from embedgpu.core.tables import Regions, Tables
from embedgpu.errors import ModelFileError, ResourceError, SettingsError
from embedgpu.formats import fasttext, matrices
from embedgpu.formats.binary import entry_sizes
from embedgpu.quantization import coding
from embedgpu.system.threads import usable_threads
from embedgpu.system.timing import phase

_LABEL_RUN = 2  # fastText's -dsub is only for the inputs.


def _worths(model: ModelData) -> np.ndarray:
    """The input rows' lengths, but the end of a line is worth most."""
    lengths = coding.lengths_of(
        [*model.input_rows(), model.tables.region("labels")], usable_threads(model.settings.thread)
    )
    if not np.isfinite(lengths).all():
        raise ModelFileError("The model holds NaN or infinity, and cannot be quantised.")
    lengths[model.dictionary.end_row : model.dictionary.end_row + 1] = np.inf
    return lengths[: len(lengths) - model.tables.regions.labels]


def _worthiest(worths: np.ndarray, count: int) -> np.ndarray:
    """In falling order. Among equals, the first row leads."""
    count = min(count, len(worths))
    rows = np.flatnonzero(worths >= np.partition(worths, -count)[-count])
    return rows[np.argsort(-worths[rows], kind="stable")[:count]]


def cutoff_within(size: int, model: ModelData, options: QuantizeOptions) -> int:
    """The highest with which the file has at most `size` bytes."""
    regions, dim, entries = model.tables.regions, model.settings.dim, entry_sizes(model.dictionary)
    empty, one = (matrices.matrix_bytes(rows, dim, options.dsub, options.qnorm) for rows in (0, 1))
    labels = matrices.matrix_bytes(regions.labels, dim, _LABEL_RUN if options.qout else 0, options.qnorm)
    retrained = model.with_settings(replace(model.settings, lr=options.lr, seed=options.seed))
    trailer = max(map(fasttext.ftz_trailer_bytes, (model, retrained)))
    fixed = fasttext.HEADER_BYTES + entries[regions.words :].sum() + empty + labels + trailer
    costs = np.append(entries[: regions.words], np.full(regions.buckets, matrices.KEPT_BUCKET_BYTES)) + one - empty
    sizes = fixed + np.cumsum(costs[_worthiest(_worths(model), max(CODES, size // (one - empty)))])
    if len(sizes) < CODES:
        raise ResourceError(f"A model with fewer than {CODES} words and buckets cannot be quantised to any size.")
    least = sizes[CODES - 1]
    if size < least:
        raise ResourceError(f"With -dim {dim}, a model takes {least:,} bytes or more. Allow a larger size.")
    return int(np.searchsorted(sizes, size, "right"))


def _with_rows(model: ModelData, kept: np.ndarray) -> ModelData:
    """The model with only these input rows, which are in order."""
    old, regions = model.dictionary, model.tables.regions
    words, buckets = kept[kept < regions.words], kept[kept >= regions.words] - regions.words
    symbols = np.append(words, regions.ids("labels"))
    dictionary = replace(old, symbols=old.symbols.take(symbols), counts=old.counts[symbols], word_count=len(words))
    dictionary = replace(dictionary, pruning=Pruning(buckets.astype(np.int32), regions.buckets))
    tables = Tables.zeros(Regions.of(dictionary, model.settings), model.settings)
    for name, rows in (("words", words), ("labels", slice(None)), ("buckets", buckets)):
        tables.region(name)[:] = model.tables.region(name)[rows]  # type: ignore[arg-type]
    return ModelData(model.settings, dictionary, tables, list(model.history))


def renumbered(corpus: Corpus, old: Dictionary, new: Dictionary) -> Corpus:
    """A corpus that was read with a dictionary, as it would be read with that one after pruning."""
    if not new.pruning:
        return corpus
    buckets = np.where(new.bucket_places > 0, len(new) + new.bucket_places - 1, -1)
    symbols = np.append(new.find(old.symbols.keyed())[: old.word_count], np.arange(new.word_count, len(new)))
    symbols[: old.word_count][symbols[: old.word_count] >= new.word_count] = -1  # It is spelled like a label.
    tokens = np.append(symbols, buckets).astype(np.int32)[corpus.tokens]
    return corpus._replace(tokens=tokens[tokens >= 0], bag_starts=offsets_of(tokens >= 0)[corpus.bag_starts])


def _kept_rows(model: ModelData, options: QuantizeOptions) -> int:
    rows = model.tables.regions.words + model.tables.regions.buckets
    return min(rows, options.cutoff or rows)


def require_quantizable(model: ModelData, options: QuantizeOptions) -> None:
    if not model.settings.traits.is_classifier:
        raise SettingsError("Only a supervised model can be quantised.")
    if isinstance(model.tables, QuantizedTables):
        raise SettingsError("This model is quantised already. Start from the one that it was made from.")
    rows = _kept_rows(model, options)
    if rows < CODES:
        raise SettingsError(f"Quantising needs {CODES} rows of words and buckets or more, and there are {rows}.")
    if options.qout and model.dictionary.label_count < CODES:
        raise SettingsError(f"-qout needs {CODES} labels or more, and there are {model.dictionary.label_count}.")
    if rows * -(-model.settings.dim // options.dsub) > INT32_MAX:
        raise SettingsError(f"fastText's format holds at most {INT32_MAX:,} codes. Give a -cutoff, or a higher -dsub.")


def pruned(model: ModelData, options: QuantizeOptions) -> ModelData:
    """The model with the rows that -cutoff keeps. If that is all of them, it has the same dictionary."""
    require_quantizable(model, options)
    model.origin.verify()
    chosen = {"device": options.device, "thread": options.thread, "deterministic": options.deterministic}
    model = model.with_settings(make_settings(model.settings.stored() | implied_settings("supervised") | chosen))
    worths, rows = _worths(model), _kept_rows(model, options)
    return _with_rows(model, np.sort(_worthiest(worths, rows))) if rows < len(worths) else model


def coded(model: ModelData, options: QuantizeOptions) -> ModelData:
    """A model from `pruned`, with its rows replaced by their codes."""
    settings, threads = model.settings, usable_threads(model.settings.thread)

    def code(backend: Backend) -> Tables:
        encode = functools.partial(
            coding.coded, has_lengths=options.qnorm, backend=backend, seed=options.seed, threads=threads
        )
        labels = np.array(model.tables.region("labels"), order="C")
        scorers = encode([labels], _LABEL_RUN) if options.qout else labels
        return QuantizedTables(encode(model.input_rows(), options.dsub), scorers, model.tables.regions)

    cpu_seconds = coding.cpu_seconds(_kept_rows(model, options), settings.dim, threads)
    with phase("quantising"):
        tables = Backends(settings, announce=True).run(None, cpu_seconds, code)
    return ModelData(settings, model.dictionary, tables, model.history)
