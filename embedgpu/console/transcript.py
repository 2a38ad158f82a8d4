"""The steps of StarSpace's programs, each with the lines that StarSpace prints for it."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from embedgpu.config.settings import SPECS, Flags, Settings
from embedgpu.config.specs import show
from embedgpu.console.progress import ConsoleObserver
from embedgpu.console.streams import remark, say
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.evaluation.metrics import Metrics, usual_thresholds
from embedgpu.formats import files
from embedgpu.formats.files import Format, Opened, Targets
from embedgpu.prediction import lookup
from embedgpu.prediction.candidates import Candidates
from embedgpu.system.paths import FilePath
from embedgpu.text.diagnose import quote
from embedgpu.text.inputs import Input

log = logging.getLogger("embedgpu")
_PRINTED = (
    "lr", "dim", "epoch", "max_train_time", "validation_patience", "save_every_epoch", "loss", "margin", "similarity",
    "max_neg_samples", "neg_search_limit", "batch_size", "thread", "min_count", "min_count_label", "label", "label",
    "ngrams", "bucket", "adagrad", "train_mode", "file_format", "normalize_text", "dropout_lhs", "dropout_rhs",
    "use_weight", "weight_sep",
)  # fmt: skip
_DEBUG_SYMBOLS = 20
_CONFUSIONS = 10


def arguments(settings: Settings) -> None:
    say("Arguments: ", *(f"{SPECS[name].flag}: {show(getattr(settings, name))}" for name in _PRINTED))


def loaded_arguments(settings: Settings) -> None:
    if not settings.traits.is_fasttext:
        say("------Loaded model args:")
        arguments(settings)


def _sizes(dictionary: Dictionary) -> tuple[str, str]:
    return (
        f"Number of words in dictionary:  {dictionary.word_count}",
        f"Number of labels in dictionary: {dictionary.label_count}",
    )


def _shape(model: ModelData, verbose: bool) -> None:
    if verbose:
        say("Initialized model weights. Model size :", f"matrix : {model.tables.rows} {model.settings.dim}")
    if log.isEnabledFor(logging.DEBUG):
        dictionary, rows = model.dictionary, range(len(model.dictionary))
        for row in (*rows[: dictionary.word_count][:_DEBUG_SYMBOLS], *rows[dictionary.word_count :][:_DEBUG_SYMBOLS]):
            log.debug(f"row {row}: {quote(dictionary.symbols.at(row))}, seen {dictionary.counts[row]:,} times")


def examples_loaded(name: str, examples: int) -> None:
    say(f"Loading data from file : {name}", f"Total number of examples loaded : {examples}")


class Transcript(ConsoleObserver):
    """What `starspace train` prints."""

    def __init__(self, flags: Flags) -> None:
        super().__init__()
        self._flags = flags
        self._opened: Opened | None = None

    def reading(self, name: str) -> None:
        say("Start to initialize starspace model.", f"Build dict from input file : {name}")

    def loaded(self, path: FilePath, opened: Opened) -> None:
        self._opened = opened
        _model_loaded(path, opened, self._flags.dim, self._flags.verbose)

    def read(self, model: ModelData, name: str, examples: int) -> None:
        opened, self._opened = self._opened, None  # Its tables are no longer needed.
        if not opened:
            remark("\n".join((f"Read {model.dictionary.token_count // 1_000_000}M words", *_sizes(model.dictionary))))
        examples_loaded(name, examples)
        if not opened:
            _shape(model, self._flags.verbose)
        elif opened.format.is_complete:
            basedoc = self._flags.basedoc
            candidates(Candidates.of(model, basedoc) if basedoc else Candidates.labels(model), basedoc)
            loaded_arguments(model.settings)

    def read_validation(self, name: str, examples: int) -> None:
        examples_loaded(name, examples)

    def saved(self, targets: Targets) -> None:
        saved(targets)


def load_model(path: FilePath, given: Mapping[str, Any], verbose: bool, *, for_training: bool = False) -> Opened:
    opened = files.load(path, given, for_training=for_training)
    _model_loaded(path, opened, given.get("dim", SPECS["dim"].default), verbose)
    return opened


def _model_loaded(path: FilePath, opened: Opened, given_dim: int, verbose: bool) -> None:
    model = opened.model
    if model.settings.traits.is_fasttext:  # StarSpace's report of it would be untrue.
        _shape(model, verbose)
        return
    if opened.format.is_complete:
        signature = "STARSPACE-2018-2" if opened.format is Format.STARSPACE else opened.format.value
        say("Start to load a trained starspace model.", signature)
        _shape(model, verbose)
    else:
        say("Start to load a trained embedding model in tsv format.")
        if model.settings.dim != given_dim:
            say(f"Setting dim from Tsv file to: {model.settings.dim}")
        say(f"Loading dict from model file : {path}", *_sizes(model.dictionary))
        _shape(model, verbose)
        say(f"Loading model from file {path}")
    say("Model loaded.")


def load_examples(data: Input, model: ModelData) -> Corpus:
    corpus = data.examples_for(model)
    examples_loaded(data.name, corpus.lines)
    return corpus


def candidates(found: Candidates, basedoc: FilePath | None) -> None:
    if basedoc:
        say(f"Loading base docs from file : {basedoc}", f"Finished loading {found.size} base docs.")
    else:
        say(f"Predictions use {found.size} known labels.")


def saved(targets: Targets) -> None:
    for path, kind in targets.items():
        say(f"Saving model {'to file' if kind.is_complete else 'in tsv format'} : {path}")


def metrics(result: Metrics) -> None:
    say(
        "Evaluation Metrics : ",
        f"hit@1: {result.hit_at_1:g} hit@10: {result.hit_at_10:g} hit@20: {result.hit_at_20:g} "
        f"hit@50: {result.hit_at_50:g} mean ranks : {result.mean_rank:g} Total examples : {result.examples}",
    )


def more_metrics(result: Metrics) -> None:
    line = f"MRR: {result.mrr:g}"
    if result.precision_at_k is not None:
        line += f" precision@{result.k}: {result.precision_at_k:g} recall@{result.k}: {result.recall_at_k:g}"
    say(
        line,
        *(
            f"precision: {scores.precision:<9g} recall: {scores.recall:<9g} "
            f"F1: {scores.f1:<9g} support: {scores.support:<7} {label}"
            for label, scores in result.per_label.items()
        ),
    )
    if result.accuracy is not None:
        say(f"accuracy: {result.accuracy:g} macro-F1: {result.macro_f1:g}")
    for true, predicted, count in result.confusions[:_CONFUSIONS]:
        say(f"confused: {count:<7} {true} taken for {predicted}")
    if result.has_probabilities:
        _, recalls, thresholds = result.precision_recall_curve()
        for precision, threshold in usual_thresholds(result).items():
            if threshold is None:
                say(f"threshold for precision {precision:g}: none reaches it")
            else:
                recall = recalls[thresholds.searchsorted(threshold)]
                say(f"threshold for precision {precision:g}: {threshold} recall: {recall:g}")


def warn_of_threshold(model: ModelData, flags: Flags) -> None:
    """A calibrated model has two kinds of scores, and a threshold for the one is wrong for the other."""
    if model.calibration and flags.threshold != -math.inf and flags.basedoc is None:
        log.warning(
            "here -threshold applies to the model's uncalibrated scores. The thresholds of -allMetrics are "
            "probabilities, which `classify` and `predict -probabilities 1` take"
        )


def neighbour_lines(model: ModelData, scored: lookup.Scored) -> bytes:
    return b"".join(b"%s %g\n" % (model.dictionary.symbols.at(row), score) for row, score in scored)
