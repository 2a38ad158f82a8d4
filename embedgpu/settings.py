"""Every setting, declared once. Flags, keywords, validation, stored settings and the reference follow from here."""

import difflib
import enum
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar, cast

from embedgpu.errors import SettingsError

T = TypeVar("T")
FilePath = str | os.PathLike[str]
INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38


class OnLoad(enum.Enum):
    """What becomes of a setting when a saved model is used again."""

    FIXED = "the model's value holds"
    INHERITED = "the model's value is the default"
    RECORDED = "stored for information"
    FORGOTTEN = "not stored"


class Rule(NamedTuple):
    """What a value must be, beyond its type."""

    text: str
    accepts: Any


def _between(low: float, high: float) -> Rule:
    return Rule(f"from {low} to {high}", lambda value: low <= value <= high)


def _one_of(*choices: str) -> Rule:
    return Rule(" or ".join(choice or "empty" for choice in choices), choices.__contains__)


_POSITIVE = Rule("above 0", lambda value: value > 0)
_NOT_NEGATIVE = Rule("0 or more", lambda value: value >= 0)
_PROBABILITY = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)
_PREFIX = Rule("a prefix without spaces", lambda value: re.fullmatch(r"[^ \t\r\n\0]*", value))
_SEPARATOR = Rule("one character other than a space", lambda value: re.match(r"[^ \t\r\n\0]", value))
_DEVICE = Rule("auto, cpu, gpu or gpu:N", lambda value: re.fullmatch(r"auto|cpu|gpu(:[0-9]{1,4})?", value))


def _setting(
    default: T, flag: str, group: str, help_text: str, rule: Rule | None = None, on_load: OnLoad = OnLoad.FORGOTTEN
) -> T:
    return field(default=default, metadata={"spec": (flag, group, help_text, rule, on_load)})


_FILES, _TEXT, _MODEL, _TRAINING, _TEST, _RUN = "Files", "Text", "Model", "Training", "Test", "Running"
_FIXED, _INHERITED, _RECORDED = OnLoad.FIXED, OnLoad.INHERITED, OnLoad.RECORDED


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a model and of the run that trains it."""

    # fmt: off
    model: FilePath | None = _setting(None, "model", _FILES,
        "train writes this file and a .tsv beside it; test reads it")
    init_model: FilePath | None = _setting(None, "initModel", _FILES,
        "start from this model's weights and dictionary")
    grow_dictionary: bool = _setting(False, "growDictionary", _FILES,
        "with initModel, add the data's new words and labels; always so for a .vec file")
    validation_file: FilePath | None = _setting(None, "validationFile", _FILES,
        "examples whose loss is measured after each epoch")
    compress_file: str = _setting("", "compressFile", _FILES,
        "gzip: a path P means the shards P00.gz, P01.gz, ...", _one_of("", "gzip"))
    num_gz_file: int = _setting(1, "numGzFile", _FILES,
        "number of gzip shards", _POSITIVE)

    file_format: str = _setting("fastText", "fileFormat", _TEXT,
        "fastText: words and labels; labelDoc: tab-separated documents", _one_of("fastText", "labelDoc"), _FIXED)
    label: str = _setting("__label__", "label", _TEXT,
        "prefix that marks a label", _PREFIX, _INHERITED)
    min_count: int = _setting(1, "minCount", _TEXT,
        "fewest occurrences of a word that is kept", _NOT_NEGATIVE, _FIXED)
    min_count_label: int = _setting(1, "minCountLabel", _TEXT,
        "fewest occurrences of a label that is kept", _NOT_NEGATIVE, _FIXED)
    ngrams: int = _setting(1, "ngrams", _TEXT,
        "longest word n-gram", _POSITIVE, _FIXED)
    bucket: int = _setting(2_000_000, "bucket", _TEXT,
        "rows that n-grams are hashed into", _NOT_NEGATIVE, _FIXED)
    normalize_text: bool = _setting(False, "normalizeText", _TEXT,
        "lower-case ASCII letters and turn the digits of numbers into 0", None, _INHERITED)
    use_weight: bool = _setting(False, "useWeight", _TEXT,
        "tokens may carry a weight, as in word:0.5", None, _FIXED)
    weight_sep: str = _setting(":", "weightSep", _TEXT,
        "what precedes a weight; only its first byte counts", _SEPARATOR, _FIXED)

    train_mode: int = _setting(0, "trainMode", _MODEL,
        "0 words to a label; 1 other items to an item; 2 an item to the others; 3 item to item; "
        "4 first item to second; 5 context to word", _between(0, 5), _INHERITED)
    dim: int = _setting(100, "dim", _MODEL,
        "length of a vector", _POSITIVE, _FIXED)
    share_emb: bool = _setting(True, "shareEmb", _MODEL,
        "one table for both sides of a pair", None, _FIXED)
    similarity: str = _setting("cosine", "similarity", _MODEL,
        "how two vectors are scored", _one_of("cosine", "dot"), _FIXED)
    p: float = _setting(0.5, "p", _MODEL,
        "with dot, a bag of n features is divided by n to this power", None, _INHERITED)
    init_rand_sd: float = _setting(0.001, "initRandSd", _MODEL,
        "standard deviation of the initial weights", _POSITIVE, _RECORDED)

    epoch: int = _setting(5, "epoch", _TRAINING,
        "passes over the data; 0 saves the initial weights", _NOT_NEGATIVE, _INHERITED)
    lr: float = _setting(0.01, "lr", _TRAINING,
        "learning rate at the start", _POSITIVE, _RECORDED)
    term_lr: float = _setting(1e-9, "termLr", _TRAINING,
        "learning rate at the end", _NOT_NEGATIVE, _RECORDED)
    adagrad: bool = _setting(True, "adagrad", _TRAINING,
        "Adagrad, or else plain SGD", None, _RECORDED)
    loss: str = _setting("hinge", "loss", _TRAINING,
        "loss over the answer and the negatives", _one_of("hinge", "softmax"), _RECORDED)
    margin: float = _setting(0.05, "margin", _TRAINING,
        "margin of the hinge loss", None, _RECORDED)
    neg_search_limit: int = _setting(50, "negSearchLimit", _TRAINING,
        "negatives that each example is scored against", _POSITIVE, _INHERITED)
    max_neg_samples: int = _setting(10, "maxNegSamples", _TRAINING,
        "most negatives that one hinge update uses; 0 means all", _NOT_NEGATIVE, _INHERITED)
    batch_size: int = _setting(5, "batchSize", _TRAINING,
        "examples that share negatives, at least; the error is reported per batch", _POSITIVE, _INHERITED)
    norm: float = _setting(1.0, "norm", _TRAINING,
        "cap on the length of a row", _POSITIVE, _RECORDED)
    dropout_lhs: float = _setting(0.0, "dropoutLHS", _TRAINING,
        "chance of dropping each feature of the input", _PROBABILITY, _RECORDED)
    dropout_rhs: float = _setting(0.0, "dropoutRHS", _TRAINING,
        "chance of dropping each feature of the answer and the negatives", _PROBABILITY, _RECORDED)
    train_word: bool = _setting(False, "trainWord", _TRAINING,
        "add context-to-word examples to modes 0 to 4", None, _RECORDED)
    ws: int = _setting(5, "ws", _TRAINING,
        "word window: ws words to the left, ws - 1 to the right", _POSITIVE, _RECORDED)
    word_weight: float = _setting(0.5, "wordWeight", _TRAINING,
        "weight of the examples that trainWord adds", _NOT_NEGATIVE, _RECORDED)
    validation_patience: int = _setting(10, "validationPatience", _TRAINING,
        "stop when more epochs than this were worse than the best", _NOT_NEGATIVE)
    keep_best: bool = _setting(False, "keepBest", _TRAINING,
        "end with the weights of the epoch that had the lowest validation error")
    max_train_time: int = _setting(8_640_000, "maxTrainTime", _TRAINING,
        "seconds after which training stops and saves", _NOT_NEGATIVE)
    save_every_epoch: bool = _setting(False, "saveEveryEpoch", _TRAINING,
        "save the model between epochs")
    save_temp_model: bool = _setting(False, "saveTempModel", _TRAINING,
        "with saveEveryEpoch, keep each one as <model>_epoch<n>")

    device: str = _setting("auto", "device", _RUN,
        "where to compute; gpu never falls back to the CPU", _DEVICE)
    thread: int = _setting(10, "thread", _RUN,
        "most CPU threads; never more than there are cores", _POSITIVE)
    seed: int = _setting(0, "seed", _RUN,
        "seed of the initial weights and of every draw", _between(0, 2**64 - 1), _RECORDED)
    # fmt: on

    def __post_init__(self) -> None:
        for declared in fields(self):
            if declared.name in SPECS:
                object.__setattr__(self, declared.name, SPECS[declared.name].check(getattr(self, declared.name)))
        if self.ngrams > 1 and self.bucket == 0:
            raise SettingsError(f"-ngrams {self.ngrams} needs a -bucket above 0")

    @property
    def cosine(self) -> bool:
        return self.similarity == "cosine"

    @property
    def label_doc(self) -> bool:
        return self.file_format == "labelDoc"

    @property
    def ngram_rows(self) -> int:
        return self.bucket if self.ngrams > 1 else 0

    @property
    def has_word_examples(self) -> bool:
        return self.train_mode == 5 or self.train_word

    def stored(self) -> dict[str, Any]:
        """The settings that a model file keeps."""
        return {name: getattr(self, name) for name, spec in SPECS.items() if spec.on_load is not OnLoad.FORGOTTEN}


@dataclass(frozen=True, kw_only=True)
class Flags(Settings):
    """Settings, plus what the Python API takes as arguments of a call."""

    # fmt: off
    train_file: FilePath | None = _setting(None, "trainFile", _FILES,
        "training examples; - is standard input")
    test_file: FilePath | None = _setting(None, "testFile", _FILES,
        "test examples; - is standard input")
    basedoc: FilePath | None = _setting(None, "basedoc", _TEST,
        "candidates to rank, one per line; otherwise every label")
    prediction_file: FilePath | None = _setting(None, "predictionFile", _TEST,
        "write each example's best candidates here")
    k: int = _setting(5, "K", _TEST,
        "candidates listed per example, and the k of precision and recall", _NOT_NEGATIVE)
    exclude_lhs: bool = _setting(False, "excludeLHS", _TEST,
        "leave the input's own labels out of the listing")
    exclude_input: bool = _setting(False, "excludeInput", _TEST,
        "the input's own labels or documents do not compete at all, as a recommender needs")
    filter_by: str = _setting("", "filterBy", _TEST,
        "files of true examples, separated by commas; their answers to the same input do not compete")
    all_metrics: bool = _setting(False, "allMetrics", _TEST,
        "also print MRR, precision and recall at K, and each label's scores")
    json: FilePath | None = _setting(None, "json", _TEST,
        "write all metrics here as JSON; with - nothing else goes to standard output")
    verbose: bool = _setting(False, "verbose", _RUN,
        "report the table's shape and the time of each phase")
    debug: bool = _setting(False, "debug", _RUN,
        "report the dictionary and the training plan, and show tracebacks")
    # fmt: on


class Spec(NamedTuple):
    """One setting's declaration."""

    name: str
    default: Any
    flag: str
    group: str
    help: str
    rule: Rule | None
    on_load: OnLoad

    @property
    def kind(self) -> str:
        return {bool: "boolean", int: "integer", float: "number", str: "text"}.get(type(self.default), "path")

    def check(self, value: Any) -> Any:
        """Return the value as its declared type, or refuse it."""
        converted = self._convert(value)
        if self.rule and not self.rule.accepts(converted):
            raise self.refusal(value, self.rule.text)
        if self.kind == "integer" and self.name != "seed" and converted > INT32_MAX:
            raise self.refusal(value, f"at most {INT32_MAX}")
        return os.fsdecode(os.fsencode(converted)[:1]) if self.name == "weight_sep" else converted

    def refusal(self, value: Any, expected: str) -> SettingsError:
        return SettingsError(f"-{self.flag} must be {expected}, not {value!r}")

    def _convert(self, value: Any) -> Any:
        match self.kind:
            case "boolean" if not isinstance(value, str) and value in (False, True):
                return bool(value)
            case "integer" if isinstance(value, numbers.Integral) and not isinstance(value, bool):
                return int(value)
            case "number" if isinstance(value, numbers.Real) and abs(cast(float, value)) <= FLOAT32_MAX:
                return float(value)
            case "text" if isinstance(value, str):
                return value
            case "path" if value is None or isinstance(value, str | os.PathLike):
                return (os.fspath(value) or None) if value else None
        raise self.refusal(value, EXPECTED_KIND[self.kind])


EXPECTED_KIND = {
    "boolean": "true or false (1 or 0)",
    "integer": "a whole number",
    "number": "a finite number",
    "text": "text",
    "path": "a path",
}
SPECS = {each.name: Spec(each.name, each.default, *each.metadata["spec"]) for each in fields(Flags)}
GROUPS = (_FILES, _TEXT, _MODEL, _TRAINING, _TEST, _RUN)
SETTING_NAMES = frozenset(each.name for each in fields(Settings))


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that proposes the known name nearest to a mistyped one, or nothing."""

    def plain(text: str) -> str:
        return re.sub(r"[-_]", "", text).lower()

    by_plain_name = {plain(each): each for each in known}
    matches = difflib.get_close_matches(plain(name), by_plain_name, n=1)
    return f" Did you mean {prefix}{by_plain_name[matches[0]]}?" if matches else ""


def make_settings(given: Mapping[str, Any]) -> Settings:
    """Build settings from keywords, with a suggestion for a mistyped one."""
    for name in given.keys() - SETTING_NAMES:
        raise SettingsError(f"Unknown setting {name!r}.{suggestion(name, SETTING_NAMES)}")
    return Settings(**given)


def only_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that are fields of `Settings`."""
    return {name: value for name, value in given.items() if name in SETTING_NAMES}


def merge_stored(stored: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Combine a model file's settings with explicit ones. Also returns a note on each that was overruled."""
    merged, overruled = dict(given), []
    for name, value in stored.items():
        spec = SPECS[name]
        if spec.on_load is OnLoad.INHERITED:
            merged.setdefault(name, value)
        elif spec.on_load is OnLoad.FIXED:
            if merged.get(name, value) != value:
                overruled.append(f"-{spec.flag} {merged[name]} has no effect: the loaded model has {value}")
            merged[name] = value
    return merged, overruled
