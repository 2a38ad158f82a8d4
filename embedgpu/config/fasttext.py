"""fastText's flags and defaults, and the settings that they stand for."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from embedgpu.config.settings import SPECS
from embedgpu.config.specs import FLOAT32_MAX, NOT_NEGATIVE, Constraint, Spec, between, check_fields, setting, specs_of
from embedgpu.errors import SettingsError
from embedgpu.system.paths import FilePath

log = logging.getLogger("embedgpu")
_FASTTEXT, _OURS = GROUPS = "fastText's flags", "Further flags"
SUPERVISED_DEFAULTS: dict[str, Any] = {"loss": "softmax", "min_count": 1, "minn": 0, "maxn": 0, "lr": 0.1}
_SETTING_OF = {"word_ngrams": "ngrams", "neg": "neg_search_limit", "pretrained_vectors": "init_model"}
# fastText's step in StarSpace's terms: means of rows, plain SGD down to a rate of 0, and no cap on lengths.
_IMPLIED = {"similarity": "dot", "p": 1.0, "adagrad": False, "term_lr": 0.0, "norm": FLOAT32_MAX, "batch_size": 1}
# fastText accepts any number for these, and a lower one does what the least does.
_LEAST = {"min_count": 0, "min_count_label": 0, "ngrams": 1, "bucket": 0, "epoch": 0, "neg_search_limit": 0, "maxn": -1}


def _as_in_train(name: str, group: str = _OURS, **changes: Any) -> Any:
    spec = SPECS[name]._replace(**changes)
    return setting(spec.default, spec.flag, group, spec.help, spec.constraint)


def _any_value(name: str, **changes: Any) -> Any:
    """One of fastText's flags, which it does not check. `as_fasttext_uses` gives the odd values their meaning."""
    return _as_in_train(name, _FASTTEXT, constraint=None, **changes)


def _is_loss(name: str) -> bool:
    if name == "hs":
        raise SettingsError(
            "Training with hierarchical softmax is left out. Use -loss ns, which is as cheap with many labels or "
            "words, or -loss softmax. Models that fastText trained with it can be loaded."
        )
    return name in ("ns", "softmax", "ova", "one-vs-all")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `supervised`, `skipgram` and `cbow`. The defaults are those of the latter two."""

    # fmt: off
    output: FilePath | None = setting(None, "output", _FASTTEXT,
        "write <output>.bin and <output>.vec")
    min_count: int = _any_value("min_count", default=5)
    min_count_label: int = _any_value("min_count_label", default=0)
    word_ngrams: int = _any_value("ngrams", flag="wordNgrams")
    bucket: int = _any_value("bucket")
    minn: int = _any_value("minn", default=3)
    maxn: int = _any_value("maxn", default=6)
    t: float = setting(1e-4, "t", _FASTTEXT,
        "words more frequent than about this are sampled down")
    label: str = _any_value("label")
    lr: float = _as_in_train("lr", _FASTTEXT, default=0.05, constraint=NOT_NEGATIVE)
    lr_update_rate: int = setting(100, "lrUpdateRate", _FASTTEXT,
        "has no effect: the rate falls steadily")
    dim: int = _as_in_train("dim", _FASTTEXT)
    ws: int = _any_value("ws", help="most context words on each side")
    epoch: int = _any_value("epoch")
    neg: int = setting(5, "neg", _FASTTEXT,
        "negatives for each answer")
    loss: str = setting("ns", "loss", _FASTTEXT,
        "negative sampling, full softmax or one-vs-all", Constraint("ns, softmax or ova", _is_loss))
    thread: int = _any_value("thread", default=12)
    pretrained_vectors: FilePath | None = setting(None, "pretrainedVectors", _FASTTEXT,
        "start from the words and vectors of this .vec file")
    save_output: bool = setting(False, "saveOutput", _FASTTEXT,
        "also write the output vectors to <output>.output; it takes no value")
    seed: int = _as_in_train("seed", _FASTTEXT, constraint=between(-(2**31), 2**64 - 1))

    device: str = _as_in_train("device")
    deterministic: bool = _as_in_train("deterministic")
    checkpoint: FilePath | None = _as_in_train("checkpoint")
    checkpoint_interval: float = _as_in_train("checkpoint_interval")
    resume: bool = _as_in_train("resume")
    distributed: str = _as_in_train("distributed")
    max_train_time: int = _as_in_train("max_train_time")
    tokenizer: str = _as_in_train("tokenizer")
    vocab_size: int = _as_in_train("vocab_size")
    spm_model: FilePath | None = _as_in_train("spm_model")
    # fmt: on

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class CommandOptions(Options):
    """Options, plus what the Python API takes in other ways."""

    input: FilePath | None = setting(None, "input", _FASTTEXT, "training text; - is standard input")
    verbose: int = setting(2, "verbose", _FASTTEXT, "0 only warns, 1 has no progress, 3 adds times")
    debug: bool = _as_in_train("debug")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("epoch", "verbose"):  # The command acts on these before there are settings.
            object.__setattr__(self, name, max(0, getattr(self, name)))


def command_specs(objective: str) -> dict[str, Spec]:
    """A command's flags, with its own defaults."""
    own = SUPERVISED_DEFAULTS if objective == "supervised" else {}
    return {name: spec._replace(default=own.get(name, spec.default)) for name, spec in specs_of(CommandOptions).items()}


def refuse_left_out(name: str) -> None:
    """Name the nearest choice for a command, flag or keyword of fastText's that embedgpu does not have."""
    if name.startswith("autotune"):
        raise SettingsError(
            "Autotune is left out. A run takes moments, so try values of -lr, -epoch and -wordNgrams in a loop, "
            "and compare them with `embedgpu test`."
        )
    if name in ("quantize", "qnorm", "qout", "retrain", "cutoff", "dsub"):
        raise SettingsError(
            "Quantising is left out. Run `fasttext quantize` on the .bin that embedgpu writes, "
            "or shrink the model with a lower -bucket and -dim."
        )


def implied_settings(objective: str) -> dict[str, Any]:
    return _IMPLIED | {"objective": objective, "train_mode": 0 if objective == "supervised" else 5}


def _warn_of_idle(objective: str, options: Options) -> None:
    supervised, specs = objective == "supervised", command_specs(objective)
    idle = {
        "t": (supervised, "in supervised"),
        "ws": (supervised, "in supervised"),
        "word_ngrams": (not supervised, f"in {objective}"),
        "neg": (options.loss != "ns", "without -loss ns"),
        "minn": (options.minn and not options.maxn, "without -maxn"),
        "bucket": (options.bucket and options.word_ngrams == 1 and not options.maxn, "without n-grams"),
        "save_output": (not options.output, "without -output"),
        "lr_update_rate": (True, "here: the rate falls steadily"),
    }
    for name, (is_idle, when) in idle.items():
        if is_idle and getattr(options, name) != specs[name].default:
            log.warning(f"-{specs[name].flag} has no effect {when}")


def as_fasttext_uses(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from flags or from a file's header, with each odd value replaced by a plain one of the same effect."""
    plain = {name: max(value, _LEAST[name]) if name in _LEAST else value for name, value in values.items()}
    # It compares lengths as unsigned numbers, so a negative -minn is above them all, and a negative -maxn no limit.
    if plain["minn"] < 0:
        plain |= {"minn": 0, "maxn": 0}
    if not 0 <= plain["t"] <= FLOAT32_MAX:  # Then it keeps every word.
        plain["t"] = 1.0
    if plain["objective"] != "supervised":
        plain["ngrams"] = 1
    return plain


def _warn_of_odd(objective: str, options: Options) -> None:
    """Values that fastText accepts, and that hardly anyone means."""
    no_ngrams = options.maxn and (options.minn < 0 or options.minn > options.maxn > 0)
    consequences = {
        f"-minn {options.minn} with -maxn {options.maxn} leaves no character n-gram": no_ngrams,
        f"-maxn {options.maxn} puts no limit on the length of character n-grams": options.maxn < 0 <= options.minn,
        f"with -neg {options.neg}, answers are set against no negatives": options.neg <= 0 and options.loss == "ns",
        "with -t 0, every word is dropped and nothing is learned": options.t == 0 and objective != "supervised",
        "with -lr 0, nothing is learned": options.lr == 0,
        f"with -epoch {options.epoch}, nothing is learned": options.epoch < 0,
    }
    for consequence in filter(consequences.get, consequences):
        log.warning(consequence)


def settings_for(objective: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Options as keywords of `FastTextSettings`."""
    options = Options(**(SUPERVISED_DEFAULTS if objective == "supervised" else {}) | dict(given))
    _warn_of_idle(objective, options)
    _warn_of_odd(objective, options)
    values = {_SETTING_OF.get(name, name): value for name, value in dataclasses.asdict(options).items()}
    for name in ("output", "save_output", "lr_update_rate"):
        del values[name]
    values |= {"loss": options.loss.replace("one-vs-all", "ova"), "thread": max(1, options.thread)}
    values["seed"] %= 2**64
    if objective == "supervised":
        values["ws"] = max(1, options.ws)
    if options.minn > options.maxn > 0:  # Spare the buckets, which nothing would use.
        values |= {"minn": 0, "maxn": 0}
    return as_fasttext_uses(values | implied_settings(objective))


def as_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a model's settings that are options, under the options' names."""
    return {
        name: stored[_SETTING_OF.get(name, name)] for name in specs_of(Options) if _SETTING_OF.get(name, name) in stored
    }
