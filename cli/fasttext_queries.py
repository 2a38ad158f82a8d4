"""`embedgpu fasttext COMMAND`, for those of fastText's commands that ask a model. They print what it prints."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from embedgpu.backends.choice import require_device
from embedgpu.cli.flags import Arguments, UsageError, parse_value
from embedgpu.cli.inference import lines_to_predict
from embedgpu.config.settings import SPECS, Flags
from embedgpu.config.specs import show
from embedgpu.console.streams import emit
from embedgpu.core.corpus import Bags
from embedgpu.errors import SettingsError
from embedgpu.evaluation.evaluator import Conditions
from embedgpu.evaluation.setup import measure_as_fasttext
from embedgpu.fasttext.arguments import after_loading, as_arguments
from embedgpu.fasttext.native import as_fasttext_reads
from embedgpu.formats import files
from embedgpu.model import Model
from embedgpu.prediction import lookup
from embedgpu.prediction.feeds import Page
from embedgpu.prediction.queries import read_lines
from embedgpu.prediction.ranking import Found
from embedgpu.system.threads import chunks
from embedgpu.text.source import Source

_DUMPED = ["dim", "ws", "epoch", "minCount", "neg", "wordNgrams", "loss", "model", "bucket", "minn", "maxn"]
_DUMPED += ["lrUpdateRate", "t"]
_DUMPED_NAMES = {"ova": "one-vs-all", "skipgram": "sg", "supervised": "sup"}
_NUMBERS_AT_ONCE = 1 << 18


def _open(arguments: Arguments, must_classify: bool = False) -> Model:
    require_device(Flags(**arguments.given))
    path = arguments.positional[0]
    opened = files.load(path, arguments.settings)
    if not opened.model.settings.traits.is_fasttext:
        raise SettingsError(f"'{path}' is not one of fastText's models. Leave out the word `fasttext`.")
    if must_classify and not opened.model.settings.traits.is_classifier:
        raise SettingsError("The model needs to be supervised for prediction.")
    return as_fasttext_reads(Model(opened.model), (after_loading(opened) | arguments.settings).get("label"))


def _listing(words: list[str], usual: int) -> tuple[int, float]:
    """K and the threshold."""
    k = parse_value(SPECS["k"], words[0]) if words else usual
    if not k:
        raise UsageError("K must be 1 or more, or -1 for all.")
    return k, parse_value(SPECS["threshold"], words[1]) if len(words) > 1 else 0.0


def _names(model: Model, rows: np.ndarray) -> list[bytes]:
    return model.predictor.model.dictionary.symbols.take(rows).as_list()


def _test(arguments: Arguments, *, by_label: bool) -> None:
    k, threshold = _listing(arguments.positional[2:], 1)
    model = _open(arguments, must_classify=True)
    tally = measure_as_fasttext(model.predictor, arguments.positional[1], Conditions(k, threshold))
    lines = []
    if by_label:
        for number, name in enumerate(_names(model, model.predictor.model.tables.regions.ids("labels"))):
            scores = tally.f1(number), tally.precision(number), tally.recall(number)
            texts = (b"--------" if math.isnan(score) else b"%.6f" % score for score in scores)
            lines.append(b"F1-Score : %b  Precision : %b  Recall : %b   %b\n" % (*texts, name))
    digits = ".3f" if by_label else ".3g"
    totals = f"N\t{tally.listed_examples}\nP@{k}\t{tally.precision():{digits}}\nR@{k}\t{tally.recall():{digits}}\n"
    emit(b"".join(lines) + totals.encode())


def _predict(with_scores: bool, arguments: Arguments) -> None:
    (k, threshold), model = _listing(arguments.positional[2:], 1), _open(arguments, must_classify=True)
    names = np.array([*_names(model, model.predictor.model.tables.regions.ids("labels")), b""], object)
    search = model.predictor.search(model.predictor.labels.as_peers_answer(), k, threshold)
    search.names_for_writing()  # It makes the parts small enough for their text.
    feed = lines_to_predict(model, Source.single(arguments.positional[1]))

    def finish(page: Page, found: Found) -> bytes:
        cells, is_listed = names[found.ranking.top_ids], found.ranking.top_ids >= 0
        if with_scores:
            pairs = zip(cells[is_listed].tolist(), found.ranking.top_scores[is_listed].tolist(), strict=True)
            cells[is_listed] = np.array([b"%b %g" % pair for pair in pairs], object)
        lines = cells[:, 0].tolist() if search.k == 1 else [b" ".join(filter(None, row)) for row in cells.tolist()]
        return b"\n".join([*lines, b""])

    for lines in model.predictor.stream(search, feed, finish):
        emit(lines)


def _vector_lines(vectors: np.ndarray, names: Iterable[bytes] | None = None, dumped: bool = False) -> bytes:
    dim = vectors.shape[1]
    layout = b" ".join([b"%g"] * dim) + b"\n" if dumped else b"%.5g " * dim + b"\n"
    lines = (layout % tuple(vector) for vector in vectors.tolist())
    return b"".join(lines if names is None else (b"%b %b" % pair for pair in zip(names, lines, strict=True)))


def _typed_words(model: Model) -> Iterator[list[bytes]]:
    """Those of standard input, as soon as their line is there."""
    return (b" ".join(lines.texts).split() for lines in read_lines(Source.single("-"), model.predictor.model))


def run_print_word_vectors(arguments: Arguments) -> None:
    for words in _typed_words(model := _open(arguments)):
        for part in chunks(len(words), _NUMBERS_AT_ONCE // model.dim):
            emit(_vector_lines(model.word_vectors(words[part]), words[part]))


def run_print_sentence_vectors(arguments: Arguments) -> None:
    model = _open(arguments)
    feed = lines_to_predict(model, Source.single("-"))
    for vectors in model.predictor.stream(model.predictor.embedding(), feed, lambda page, vectors: vectors):
        for part in chunks(len(vectors), _NUMBERS_AT_ONCE // model.dim):
            emit(_vector_lines(vectors[part]))


def run_print_ngrams(arguments: Arguments) -> None:
    data = _open(arguments).predictor.model
    found = lookup.subwords(os.fsencode(arguments.positional[1]), data)
    vectors = data.sums(Bags.of_rows(np.array([row for _, row in found], np.int64)))
    emit(_vector_lines(vectors, [name for name, _ in found]))


def _converse(model: Model, prompt: bytes, size: int, answer: Any) -> None:
    """`answer` gives the `Predictions` for `size` words."""
    words = itertools.chain.from_iterable(_typed_words(model))
    emit(prompt)
    for question in zip(*[words] * size, strict=False):
        found = answer(*question)
        is_listed = found.indices >= 0
        pairs = zip(_names(model, found.indices[is_listed]), found.scores[is_listed].tolist(), strict=True)
        emit(b"".join(b"%b %g\n" % pair for pair in pairs) + prompt)


def run_nn(arguments: Arguments) -> None:
    (k, _), model = _listing(arguments.positional[1:], 10), _open(arguments)
    _converse(
        model, b"Query word? ", 1, lambda word: model.predictor.words_near(model.word_vectors([word])[0], [word], k)
    )


def run_analogies(arguments: Arguments) -> None:
    k, _ = _listing(arguments.positional[1:], 10)
    emit(b"Loading model %b\n" % os.fsencode(arguments.positional[0]))
    model = _open(arguments)
    _converse(model, b"Query triplet (A - B + C)? ", 3, functools.partial(model.analogies, k=k))


def run_dump(arguments: Arguments) -> None:
    part = arguments.positional[1]
    if part not in ("args", "dict", "input", "output"):
        raise UsageError(f"What to dump must be args, dict, input or output, not {part!r}.")
    model = _open(arguments)
    data = model.predictor.model
    if part == "args":
        values = (show(getattr(value, "name", value)) for value in map(as_arguments(model).get, _DUMPED))
        lines = (f"{name} {_DUMPED_NAMES.get(value, value)}\n" for name, value in zip(_DUMPED, values, strict=True))
        emit("".join(lines).encode())
    elif part == "dict":
        dictionary = data.dictionary
        kinds = [b"word"] * dictionary.word_count + [b"label"] * dictionary.label_count
        entries = zip(dictionary.symbols.as_list(), dictionary.counts.tolist(), kinds, strict=True)
        emit(b"%d\n" % len(dictionary) + b"".join(b"%b %d %b\n" % entry for entry in entries))
    else:
        matrix = data.input_rows() if part == "input" else data.output_rows()[1:]
        emit(b"%d %d\n" % (sum(map(len, matrix)), model.dim))
        for rows in (each[some] for each in matrix for some in chunks(len(each), _NUMBERS_AT_ONCE // model.dim)):
            emit(_vector_lines(rows, dumped=True))


run_test = functools.partial(_test, by_label=False)
run_test_label = functools.partial(_test, by_label=True)
run_predict, run_predict_prob = (functools.partial(_predict, with_scores) for with_scores in (False, True))
