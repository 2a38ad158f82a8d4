"""fastText's flags: where their defaults and limits differ from those of the settings that they become."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from embedgpu.config.objectives import OBJECTIVES
from embedgpu.config.settings import SPECS, FastTextSettings, Settings
from embedgpu.config.specs import (
    FLOAT32_MAX,
    INT32_MAX,
    NOT_NEGATIVE,
    POSITIVE,
    Constraint,
    Idle,
    Spec,
    between,
    check_fields,
    like,
    setting,
    specs_of,
    warn_of_idle,
    without,
)
from embedgpu.errors import SettingsError
from embedgpu.system.paths import FilePath

log = logging.getLogger("embedgpu")
_FASTTEXT, _OURS = GROUPS = "fastText's flags", "Further flags"
# fastText's step in StarSpace's terms: means of rows, plain SGD down to a rate of 0, and no cap on lengths.
_IMPLIED = {"similarity": "dot", "p": 1.0, "adagrad": False, "term_lr": 0.0, "norm": FLOAT32_MAX, "batch_size": 1}
# fastText accepts any number for these, and a lower one does what the least does.
_LEAST = {"min_count": 0, "min_count_label": 0, "ngrams": 1, "bucket": 0, "epoch": 0, "neg_search_limit": 0, "maxn": -1}
_LOSSES = *OBJECTIVES["supervised"].losses, "one-vs-all"
_UNTRAINED = without("-retrain", lambda it: it.retrain)
_UNTUNED = without("-autotune-validation", lambda it: it.autotune_validation)
FASTTEXT_QUANTIZING = {"cutoff": 0, "dsub": 2}  # fastText's defaults, where those of `quantize` differ.
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
SWITCHES = "saveOutput", "retrain", "qnorm", "qout"  # The flags that take no value.


def _further(name: str, **changes: Any) -> Any:
    """A setting as a flag that fastText lacks."""
    return like(specs_of(FastTextSettings)[name], group=_OURS, **changes)


def _fasttexts(name: str, **changes: Any) -> Any:
    """A setting as one of fastText's flags."""
    return like(specs_of(FastTextSettings)[name], group=_FASTTEXT, **changes)


def _any_value(name: str, **changes: Any) -> Any:
    """One that fastText does not check. `as_fasttext_uses` gives the odd values their meaning."""
    return _fasttexts(name, constraint=None, **changes)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `skipgram` and `cbow`."""

    # fmt: off
    output: FilePath | None = _fasttexts("output")
    min_count: int = _any_value("min_count", default=5)
    min_count_label: int = _any_value("min_count_label", default=0)
    word_ngrams: int = _any_value("ngrams", flag="wordNgrams", idle=Idle("in skipgram and cbow", bool))
    bucket: int = _any_value("bucket",
        idle=without("n-grams", lambda it: it.word_ngrams != 1 or it.maxn or not it.bucket))
    minn: int = _any_value("minn", default=3)
    maxn: int = _any_value("maxn", default=6)
    t: float = _any_value("t")
    label: str = _any_value("label")
    lr: float = _fasttexts("lr", default=0.05)
    lr_update_rate: int = setting(100, "lrUpdateRate", _FASTTEXT,
        "has no effect: the rate falls steadily", idle=Idle("here: the rate falls steadily", bool))
    dim: int = _fasttexts("dim")
    ws: int = _any_value("ws", help="most context words on each side", idle=None)
    epoch: int = _any_value("epoch")
    neg: int = _any_value("neg_search_limit", default=5, help="negatives for each answer",
        idle=without("-loss ns", lambda it: it.loss == "ns"))
    loss: str = _fasttexts("loss", default="ns", constraint=Constraint("ns, hs, softmax or ova", _LOSSES.__contains__))
    thread: int = _any_value("thread", default=12)
    pretrained_vectors: FilePath | None = _fasttexts("pretrained_vectors")
    save_output: bool = _fasttexts("save_output")
    seed: int = _fasttexts("seed", constraint=between(-(2**31), 2**64 - 1))

    device: str = _further("device")
    deterministic: bool = _further("deterministic")
    checkpoint: FilePath | None = _further("checkpoint")
    checkpoint_interval: float = _further("checkpoint_interval")
    resume: bool = _further("resume")
    distributed: str = _further("distributed")
    max_train_time: int = _further("max_train_time")
    tokenizer: str = _further("tokenizer")
    vocab_size: int = _further("vocab_size")
    spm_model: FilePath | None = _further("spm_model")
    lines: bool = _further("lines")
    field: str = _further("field")
    header: bool = _further("header")
    separator: str = _further("separator")
    escape: str = _further("escape")
    encoding: str = _further("encoding")
    # fmt: on

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class SupervisedOptions(Options):
    """The keywords of `supervised`."""

    min_count: int = like(specs_of(Options)["min_count"], default=1)
    word_ngrams: int = like(specs_of(Options)["word_ngrams"], idle=None)
    minn: int = like(specs_of(Options)["minn"], default=0)
    maxn: int = like(specs_of(Options)["maxn"], default=0)
    t: float = like(specs_of(Options)["t"], idle=Idle("in supervised", bool))
    lr: float = like(specs_of(Options)["lr"], default=0.1)
    ws: int = like(specs_of(Options)["ws"], idle=Idle("in supervised", bool))
    loss: str = like(specs_of(Options)["loss"], default="softmax")
    label_field: str = _further("label_field")
    label_sep: str = _further("label_sep")
    init_model: FilePath | None = _further("init_model", help="carry on training this classifier")
    grow_dictionary: bool = _further(
        "grow_dictionary", help="with initModel, add the data's new words and labels; a new label turns it on"
    )
    validation_file: FilePath | None = _further("validation_file")
    validation_patience: int = _further("validation_patience")
    keep_best: bool = _further("keep_best")


def in_bytes(size: int | str) -> int:
    """A model's size, such as 2000000 or "2M"."""
    parts = re.fullmatch(r"([0-9]{1,18})([kmg]?)", str(size).lower())
    if not parts:
        raise SettingsError(
            f"The model's size must be a whole number, with k, M or G after it or not, and not {size!r}."
        )
    return int(parts[1]) * _SIZE_UNITS[parts[2]]


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    """The keywords of `quantize`."""

    # fmt: off
    cutoff: int = setting(-1, "cutoff", _FASTTEXT,
        "keep at most so many rows of words and n-grams; 0 keeps all, and -1 chooses", between(-1, INT32_MAX))
    retrain: bool = setting(False, "retrain", _FASTTEXT,
        "train the rows that are kept on the input again; it takes no value",
        idle=without("-cutoff or -size", lambda it: it.retrains or not it.retrain))
    qnorm: bool = setting(False, "qnorm", _FASTTEXT,
        "quantise the rows' lengths apart, which only fastText's way can leave out; it takes no value")
    qout: bool = setting(False, "qout", _FASTTEXT,
        "quantise the labels' rows even if there is room for them; it takes no value")
    dsub: int = setting(0, "dsub", _FASTTEXT,
        "so many of a row's numbers become one byte; 0 chooses, and 2 is the usual choice", NOT_NEGATIVE)
    size: str = setting("", "size", _OURS,
        "the most bytes that the file may take, such as 2M")
    epoch: int = like(specs_of(Options)["epoch"], constraint=NOT_NEGATIVE, idle=_UNTRAINED,
        help="passes of -retrain; a model of `train` has its own as the default")
    lr: float = like(specs_of(Options)["lr"], idle=_UNTRAINED,
        help="learning rate of -retrain; a model of `train` has its own as the default")
    thread: int = like(specs_of(Options)["thread"], constraint=POSITIVE)
    seed: int = _fasttexts("seed")
    device: str = _further("device")
    deterministic: bool = _further("deterministic")
    # fmt: on

    def __post_init__(self) -> None:
        if self.size != "":
            object.__setattr__(self, "size", str(self.size))  # It may be given as a number.
            in_bytes(self.size)
        check_fields(self)

    @property
    def most_bytes(self) -> int | None:
        return in_bytes(self.size) if self.size else None

    @property
    def retrains(self) -> bool:
        return self.retrain and (self.cutoff > 0 or bool(self.size))


@dataclass(frozen=True)
class FastTextFlags:
    """What the commands take besides, and the Python API in other ways."""

    input: FilePath | None = like(SPECS["train_file"], flag="input", group=_FASTTEXT)
    verbose: int = setting(2, "verbose", _FASTTEXT, "0 only warns, 1 has no progress, 3 adds times")
    debug: bool = like(SPECS["debug"], group=_OURS)


@dataclass(frozen=True)
class AutotuneFlags(FastTextFlags):
    """Those of the command `supervised`."""

    # fmt: off
    autotune_validation: FilePath | None = setting(None, "autotune-validation", _FASTTEXT,
        "search for the settings that score best on this file; flags that are given stay fixed")
    autotune_metric: str = setting("f1", "autotune-metric", _FASTTEXT,
        "f1, precisionAtRecall:PERCENT or recallAtPrecision:PERCENT, each with an optional :LABEL", idle=_UNTUNED)
    autotune_predictions: int = setting(1, "autotune-predictions", _FASTTEXT,
        "how many labels of each line that metric counts", idle=_UNTUNED)
    autotune_duration: int = setting(300, "autotune-duration", _FASTTEXT,
        "the most seconds for the search", POSITIVE, idle=_UNTUNED)
    autotune_modelsize: str = setting("", "autotune-modelsize", _FASTTEXT,
        "quantise to a .ftz of at most this size, such as 2M", idle=_UNTUNED)
    dsub: int = setting(FASTTEXT_QUANTIZING["dsub"], "dsub", _FASTTEXT,
        "so many of a row's numbers become one byte", POSITIVE,
        idle=without("-autotune-modelsize", lambda it: it.autotune_modelsize))
    # fmt: on

    @property
    def tune_keywords(self) -> dict[str, Any]:
        """Those of `embedgpu.tune`. fastText's files can hold no tokenizer."""
        name, colon, rest = self.autotune_metric.partition(":")
        size = {"model_size": self.autotune_modelsize, "dsub": self.dsub} if self.autotune_modelsize else {}
        search = {"metric": f"{name}@{self.autotune_predictions}{colon}{rest}", "seconds": self.autotune_duration}
        return search | size | {"validation_file": self.autotune_validation, "tokenizer": "space"}


OPTIONS = {"supervised": SupervisedOptions, "skipgram": Options, "cbow": Options}
_SETTING_OF = {"word_ngrams": "ngrams", "neg": "neg_search_limit"}  # Any other option has its setting's name.


def setting_of(option: str) -> str:
    return _SETTING_OF.get(option, option)


def command_specs(objective: str) -> dict[str, Spec]:
    """All the flags of one of the commands."""
    is_classifier = OBJECTIVES[objective].is_classifier
    return specs_of(OPTIONS[objective]) | specs_of(AutotuneFlags if is_classifier else FastTextFlags)


def refuse_misplaced(name: str) -> None:
    """Say where a flag or keyword of fastText's belongs, for a command or function that does not take it."""
    if name.startswith("autotune"):
        raise SettingsError(
            "Autotune is for the command `supervised`, whose flags start with -autotune-validation. "
            "In Python, use `embedgpu.tune` or `embedgpu.fasttext.train_supervised`."
        )
    if name in ("qnorm", "qout", "retrain", "cutoff", "dsub"):
        raise SettingsError(f"{name} belongs to `quantize`, which takes a trained model.")


def implied_settings(objective: str) -> dict[str, Any]:
    return _IMPLIED | {"objective": objective, "train_mode": 5 if OBJECTIVES[objective].learns_words else 0}


def as_fasttext_uses(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from flags or from a file's header, with each odd value replaced by a plain one of the same effect."""
    plain = dict(values)
    for name in plain.keys() & _LEAST.keys():
        plain[name] = max(plain[name], _LEAST[name])
    # It compares lengths as unsigned numbers, so a negative -minn is above them all, and a negative -maxn no limit.
    if plain["minn"] < 0:
        plain |= {"minn": 0, "maxn": 0}
    if not 0 <= plain["t"] <= FLOAT32_MAX:  # Then it keeps every word.
        plain["t"] = 1.0
    if OBJECTIVES[plain["objective"]].learns_words:
        plain["ngrams"] = 1
    return plain


def _warn_of_odd(objective: str, options: Options) -> None:
    """Values that fastText accepts, and that hardly anyone means."""
    if options.maxn and (options.minn < 0 or options.minn > options.maxn > 0):
        log.warning(f"-minn {options.minn} with -maxn {options.maxn} leaves no character n-gram")
    if options.maxn < 0 <= options.minn:
        log.warning(f"-maxn {options.maxn} puts no limit on the length of character n-grams")
    if options.neg <= 0 and not specs_of(Options)["neg"].is_idle(options):
        log.warning(f"with -neg {options.neg}, answers are set against no negatives")
    if options.t == 0 and OBJECTIVES[objective].learns_words:
        log.warning("with -t 0, every word is dropped and nothing is learned")
    if options.lr == 0:
        log.warning("with -lr 0, nothing is learned")
    if options.epoch < 0:
        log.warning(f"with -epoch {options.epoch}, nothing is learned")


def settings_for(objective: str, given: Mapping[str, Any], continued: Settings | None = None) -> dict[str, Any]:
    """Options as keywords of `FastTextSettings`. A continued model's own are the defaults, as they are in `train`."""
    inherited = as_options(continued.stored()) if continued else {}
    options = OPTIONS[objective](**inherited | dict(given))
    warn_of_idle(options, inherited.keys() - given.keys())
    _warn_of_odd(objective, options)
    values = {setting_of(name): value for name, value in vars(options).items() if name != "lr_update_rate"}
    values["loss"] = options.loss.replace("one-vs-all", "ova")
    values["seed"] %= 2**64
    if not OBJECTIVES[objective].learns_words:
        values["ws"] = max(1, options.ws)
    if options.minn > options.maxn > 0:  # Spare the buckets, which nothing would use.
        values |= {"minn": 0, "maxn": 0}
    return as_fasttext_uses(values | implied_settings(objective) | {"thread": max(1, options.thread)})


def as_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a model's settings that are options, under the options' names."""
    return {name: stored[setting_of(name)] for name in specs_of(Options) if setting_of(name) in stored}
