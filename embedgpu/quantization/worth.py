"""What the rows of a model's features are worth. They are numbered through the words, and then the buckets."""

import math

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.initial import Draw
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import Side
from embedgpu.errors import ModelFileError
from embedgpu.quantization import coding
from embedgpu.system.threads import chunks, ordered_map, usable_threads

_FLOATS_AT_ONCE, _WORDS_AT_ONCE = 1 << 20, 1 << 16
_ROUNDING = 1e-5  # Relative. StarSpace's format keeps six digits.
_INITIAL_SPREAD = 5  # In standard deviations of an initial row's length.
_MOST_LEARNED_SHARE = 0.02  # Of the longer rows' squared lengths.


def feature_rows(model: ModelData, side: Side) -> list[np.ndarray]:
    """The words' rows and the buckets'."""
    if side is Side.LEFT:
        return list(model.input_rows())
    table, regions = model.tables.values[side], model.tables.regions
    return [table[regions.span("words")], table[regions.span("buckets")]]


def lengths_of(model: ModelData, side: Side) -> np.ndarray:
    """It refuses a model that is not finite."""
    threads = usable_threads(model.settings.thread)
    labels = model.tables.region("labels") if side is Side.LEFT else model.tables.values[side, : len(model.dictionary)]
    lengths = coding.lengths_of([*feature_rows(model, side), labels], threads)
    if not np.isfinite(lengths).all():
        raise ModelFileError("The model holds NaN or infinity, and cannot be quantised.")
    return lengths[: len(lengths) - len(labels)]


def _frequencies(model: ModelData) -> np.ndarray:
    """How often the words of the training text used each row. No file says that of word n-grams, so they add 0."""
    dictionary = model.dictionary
    counts = np.zeros(model.tables.rows)
    for words in chunks(dictionary.word_count, _WORDS_AT_ONCE):
        starts, rows = model.symbol_lists(np.arange(dictionary.word_count)[words])
        weights = np.repeat(dictionary.counts[: dictionary.word_count][words], np.diff(starts))
        counts += np.bincount(rows, weights, len(counts))
    return np.delete(counts, model.tables.regions.span("labels")).clip(0)


def worths_of(model: ModelData, sides: list[Side]) -> np.ndarray:
    """How much the vectors of texts change without each row.

    A row adds its squared length to each text that has it. A frequent row is one of many in a text that say the same,
    so the root of its frequency counts. Length alone would drop just those rows, which training keeps short.
    """
    squares = np.sum([np.square(lengths_of(model, side), dtype=np.float64) for side in sides], axis=0)
    return squares * np.sqrt(_frequencies(model) + 1)


def _are_as_drawn(model: ModelData, rows: np.ndarray, first: int) -> np.ndarray:
    """Whether each row has the values that the seed gives its place. -idf and -norm may have scaled them."""
    settings = model.settings
    draw = Draw.of(settings, first + len(rows), zeros=slice(0, 0))

    def compare(part: slice) -> np.ndarray:
        drawn = np.empty(rows[part].shape, np.float32)
        draw.fill(first + part.start, drawn)
        lengths, drawn_lengths = np.linalg.norm(rows[part], axis=1), np.linalg.norm(drawn, axis=1).clip(1e-30)
        if settings.dim > 1:  # Otherwise every row has the direction of the drawn one, or the opposite.
            may_be_scaled = settings.idf | (drawn_lengths > settings.norm)
            drawn *= np.where(may_be_scaled, lengths / drawn_lengths, 1)[:, None]
        return np.linalg.norm(rows[part] - drawn, axis=1) <= _ROUNDING * lengths

    parts = chunks(len(rows), _FLOATS_AT_ONCE // settings.dim)
    return np.concatenate([np.empty(0, bool), *ordered_map(compare, parts, usable_threads(settings.thread))])


def _usual_initial_length(settings: Settings) -> float:
    """The root of the mean square, before -idf scales it."""
    if settings.traits.starts_uniform:
        return 1 / math.sqrt(3 * settings.dim)
    return settings.init_rand_sd * math.sqrt(settings.dim)


def _longest_initial_length(model: ModelData) -> float:
    settings = model.settings
    relative_variance = (0.2 if settings.traits.starts_uniform else 0.5) / settings.dim
    highest_idf = math.log(2 * max(0, model.dictionary.token_count) + 2) if settings.idf else 1
    return _usual_initial_length(settings) * (1 + _INITIAL_SPREAD * math.sqrt(relative_variance)) * highest_idf


def _buckets_like_initial_ones(model: ModelData) -> np.ndarray:
    """Those that are no longer than an initial row. If together they seem to have learned something, none."""
    settings, words = model.settings, model.tables.regions.words
    squares = np.square(lengths_of(model, Side.LEFT), dtype=np.float64)
    are_short = squares <= _longest_initial_length(model) ** 2
    short_buckets = squares[words:][are_short[words:]]
    at_first = 0 if settings.idf else len(short_buckets) * _usual_initial_length(settings) ** 2
    have_learned = max(0, short_buckets.sum() - at_first) >= _MOST_LEARNED_SHARE * squares[~are_short].sum()
    return np.zeros(len(squares) - words, bool) if have_learned else are_short[words:]


def untouched_rows(model: ModelData) -> np.ndarray:
    """For each of the left-hand rows, whether it is a bucket that training never reached.

    The seed tells that exactly. It does not if another program drew the rows, or if training went on with another seed
    or a larger dictionary. Their lengths decide then.
    """
    regions = model.tables.regions
    untouched = _are_as_drawn(model, model.tables.region("buckets"), regions.span("buckets").start)
    if not untouched.any():
        untouched = _buckets_like_initial_ones(model)
    return np.append(np.zeros(regions.words, bool), untouched)


def sides_with_features(model: ModelData) -> list[Side]:
    """A right-hand table's words and buckets count only if answers are texts, or if training has touched them."""
    settings, regions, first = model.settings, model.tables.regions, model.tables.rows
    if settings.share_emb:
        return [Side.LEFT]
    if settings.label_doc or settings.has_word_examples:
        return [Side.LEFT, Side.RIGHT]
    # With -idf both tables start as the left one does.
    are_as_drawn = _are_as_drawn(model, feature_rows(model, Side.RIGHT)[0], 0 if settings.idf else first)
    are_short = lengths_of(model, Side.RIGHT)[: regions.words] <= _longest_initial_length(model)
    return [Side.LEFT] if are_as_drawn.all() or are_short.all() else [Side.LEFT, Side.RIGHT]
