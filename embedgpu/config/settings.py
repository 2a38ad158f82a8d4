"""Every setting, declared once. Flags, keywords, validation, stored settings and the reference follow from here."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from embedgpu.config.objectives import OBJECTIVES, TRAIN_MODES, Loss, Needs, Objective, TrainMode
from embedgpu.config.specs import (
    INT32_MAX,
    NOT_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    Constraint,
    Idle,
    OnLoad,
    between,
    check_fields,
    like,
    one_of,
    setting,
    specs_of,
    suggestion,
    without,
)
from embedgpu.errors import SettingsError
from embedgpu.system.paths import FilePath

_PREFIX = Constraint("a prefix without spaces", lambda value: re.fullmatch(r"[^ \t\r\n\0]*", value))
_SEPARATOR = Constraint("one character other than a space", lambda value: re.match(r"[^ \t\r\n\0]", value))
_DEVICE = Constraint("auto, cpu, gpu or gpu:N", lambda value: re.fullmatch(r"auto|cpu|gpu(:[0-9]{1,4})?", value))
HUGGING_FACE = "huggingface"  # What a model keeps in the place of its tokenizer's path.
_TOKENIZER_KINDS = "space", "words", "sentencepiece", HUGGING_FACE
_TOKENIZER = Constraint(
    "space or words or sentencepiece, or the path of a tokenizer.json",
    lambda value: (
        value in _TOKENIZER_KINDS or "/" in value or value.endswith(".json") or (value and Path(value).is_dir())
    ),
)
_FILES, _TEXT, _MODEL, _TRAINING, _TEST, _RUN = "Files", "Text", "Model", "Training", "Test", "Running"
_TABLES = "Tables"
_HINGE = without("-loss hinge", lambda it: it.loss_traits.has_margin)
_SAMPLED = Idle("with -loss fullSoftmax", lambda it: it.loss_traits.scores_every_output)
_FIXED, _INHERITED, _TRAINED = OnLoad.FIXED, OnLoad.INHERITED, OnLoad.TRAINED

FORMAT_NAMES = "auto", "starspace", "fasttext", "safetensors", "tsv", "vec", "word2vec", "model2vec"


def tokenizer_kind(tokenizer: Any) -> str:
    return tokenizer if tokenizer in _TOKENIZER_KINDS else HUGGING_FACE


def is_tokenizer_path(tokenizer: Any) -> bool:
    return tokenizer not in _TOKENIZER_KINDS


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a model and of the run that trains it."""

    # fmt: off
    model: FilePath | None = setting(None, "model", _FILES,
        "train writes this file, and a .tsv beside it if that can hold the model; test reads it")
    init_model: FilePath | None = setting(None, "initModel", _FILES,
        "start from this model's weights and dictionary")
    grow_dictionary: bool = setting(False, "growDictionary", _FILES,
        "with initModel, add the data's new words and labels; always so for a .vec file")
    validation_file: FilePath | None = setting(None, "validationFile", _FILES,
        "examples whose loss is measured after each epoch")
    compress_file: str = setting("", "compressFile", _FILES,
        "gzip: a path P means the shards P00.gz, P01.gz, ...", one_of("", "gzip"))
    num_gz_file: int = setting(1, "numGzFile", _FILES,
        "number of gzip shards", POSITIVE, idle=without("-compressFile gzip", lambda it: it.compress_file))
    lines: bool = setting(False, "lines", _FILES,
        "read each line as text, even if the file looks like JSON, CSV or TSV")

    field: str = setting("", "field", _TABLES,
        "the columns that hold the text, separated by commas; by default text")
    label_field: str = setting("", "labelField", _TABLES,
        "the columns that hold labels; by default label, where labels are needed")
    label_sep: str = setting("", "labelSep", _TABLES,
        "what separates several labels in one cell")
    header: bool = setting(True, "header", _TABLES,
        "with 0, a CSV has none, and its columns are 1, 2, ...")
    separator: str = setting("", "separator", _TABLES,
        "a CSV's separator, or tab; by default it is detected")
    escape: str = setting("", "escape", _TABLES,
        "what precedes a quote in a quoted cell; by default it is detected", one_of("", "quote", "backslash"))
    encoding: str = setting("", "encoding", _TABLES,
        "the examples' encoding; by default UTF-8, or what a byte order mark says")

    file_format: str = setting("fastText", "fileFormat", _TEXT,
        "fastText: words and labels; labelDoc: tab-separated documents", one_of("fastText", "labelDoc"), _FIXED)
    label: str = setting("__label__", "label", _TEXT,
        "prefix that marks a label", _PREFIX, _INHERITED)
    min_count: int = setting(1, "minCount", _TEXT,
        "fewest occurrences of a word that is kept", NOT_NEGATIVE, _FIXED)
    min_count_label: int = setting(1, "minCountLabel", _TEXT,
        "fewest occurrences of a label that is kept", NOT_NEGATIVE, _FIXED)
    ngrams: int = setting(1, "ngrams", _TEXT,
        "longest word n-gram", POSITIVE, _FIXED)
    log_counts: bool = setting(False, "logCounts", _TEXT,
        "a feature that a text holds n times counts 1 + ln n times", None, _FIXED)
    bucket: int = setting(2_000_000, "bucket", _TEXT,
        "rows that word and character n-grams are hashed into", NOT_NEGATIVE, _FIXED,
        idle=without("-ngrams above 1, or -maxn", lambda it: it.ngram_rows))
    intercept: int = setting(0, "intercept", _TEXT,
        "every text also holds the first bucket's row so many times, which gives a classifier a prior",
        between(0, 256), _FIXED, idle=without("-ngrams above 1, or -maxn", lambda it: it.ngram_rows))
    minn: int = setting(0, "minn", _TEXT,
        "shortest character n-gram", NOT_NEGATIVE, _FIXED, idle=without("-maxn", lambda it: it.maxn or not it.minn))
    maxn: int = setting(0, "maxn", _TEXT,
        "longest character n-gram; 0 means none", NOT_NEGATIVE, _FIXED)
    tokenizer: str = setting("space", "tokenizer", _TEXT,
        "words folds case and splits off punctuation; sentencepiece cuts words into pieces, learned from the text; "
        "a path names a tokenizer.json of Hugging Face, or a model's folder", _TOKENIZER, _FIXED)
    vocab_size: int = setting(8000, "vocabSize", _TEXT,
        "most pieces that sentencepiece learns", POSITIVE, _TRAINED,
        idle=without("learning a -tokenizer", lambda it: it.tokenizer == "sentencepiece" and not it.spm_model))
    spm_model: FilePath | None = setting(None, "spmModel", _TEXT,
        "cut words with this SentencePiece model instead of learning one")
    normalize_text: bool = setting(False, "normalizeText", _TEXT,
        "lower-case ASCII letters and turn the digits of numbers into 0", None, _INHERITED)
    use_weight: bool = setting(False, "useWeight", _TEXT,
        "tokens may carry a weight, as in word:0.5", None, _FIXED)
    weight_sep: str = setting(":", "weightSep", _TEXT,
        "what precedes a weight; only its first byte counts", _SEPARATOR, _FIXED)

    train_mode: int = setting(0, "trainMode", _MODEL,
        "0 words to a label; 1 other items to an item; 2 an item to the others; 3 item to item; "
        "4 first item to second; 5 context to word", between(0, len(TRAIN_MODES) - 1), _INHERITED)
    dim: int = setting(100, "dim", _MODEL,
        "length of a vector", POSITIVE, _FIXED)
    share_emb: bool = setting(True, "shareEmb", _MODEL,
        "one table for both sides of a pair", None, _FIXED)
    similarity: str = setting("cosine", "similarity", _MODEL,
        "how two vectors are scored", one_of("cosine", "dot"), _FIXED)
    unit_length: bool = setting(True, "unitLength", _MODEL,
        "with cosine, a text's vector has length 1; with 0 it is the mean of its rows, and scores stay cosines",
        None, _INHERITED, idle=without("-similarity cosine", lambda it: it.cosine))
    p: float = setting(0.5, "p", _MODEL,
        "with dot, a bag of n features is divided by n to this power", None, _INHERITED,
        idle=without("-similarity dot", lambda it: not it.cosine))
    bm25_weight: float = setting(0.5, "bm25Weight", _MODEL,
        "the share of BM25 in an index whose lexical weight is auto; tune chooses it", between(0, 1), _INHERITED)
    init_rand_sd: float = setting(0.001, "initRandSd", _MODEL,
        "standard deviation of the initial weights", POSITIVE, _TRAINED)
    idf: bool = setting(False, "idf", _MODEL,
        "rare features start longer and learn faster, and the words of -basedoc get rows too", None, _TRAINED)

    epoch: int = setting(5, "epoch", _TRAINING,
        "passes over the data; 0 saves the initial weights", NOT_NEGATIVE, _INHERITED)
    every_item: bool = setting(False, "everyItem", _TRAINING,
        "an epoch picks every item of a line in turn, instead of one at random", None, _TRAINED,
        idle=Idle("in -trainMode 4 and 5", lambda it: not it.mode.picks_an_item))
    lr: float = setting(0.01, "lr", _TRAINING,
        "learning rate at the start", POSITIVE, _TRAINED)
    term_lr: float = setting(1e-9, "termLr", _TRAINING,
        "learning rate at the end", NOT_NEGATIVE, _TRAINED)
    adagrad: bool = setting(True, "adagrad", _TRAINING,
        "Adagrad, or else plain SGD", None, _TRAINED)
    loss: str = setting("hinge", "loss", _TRAINING,
        "loss over the answer and the negatives; in fullSoftmax those are all labels, or where answers are not labels, "
        "the batch's other answers",
        one_of(*OBJECTIVES["starspace"].losses), _TRAINED)
    temperature: float = setting(0.0, "temperature", _TRAINING,
        "a softmax divides the scores by this; 0 means 0.1 for cosine with fullSoftmax or popularity, and otherwise 1",
        Constraint("0, or 0.001 or more", lambda value: value == 0 or value >= 0.001), _TRAINED,
        idle=without("-loss softmax or fullSoftmax", lambda it: it.loss_traits.is_softmax))
    popularity: bool = setting(False, "popularity", _TRAINING,
        "correct the softmax for how often each negative is drawn, so that popular labels rank higher", None, _TRAINED,
        idle=without("-loss softmax", lambda it: it.loss_traits.is_sampled_softmax))
    margin: float = setting(0.05, "margin", _TRAINING,
        "margin of the hinge loss", None, _TRAINED, idle=_HINGE)
    neg_search_limit: int = setting(50, "negSearchLimit", _TRAINING,
        "negatives that each example is scored against", POSITIVE, _INHERITED, _SAMPLED)
    max_neg_samples: int = setting(10, "maxNegSamples", _TRAINING,
        "most negatives that one hinge update uses; 0 means all", NOT_NEGATIVE, _INHERITED, idle=_HINGE)
    batch_size: int = setting(5, "batchSize", _TRAINING,
        "examples that share negatives, at least; the error is reported per batch. Where fullSoftmax takes them "
        "from the batch it is exact, and by default suits the data", POSITIVE, _INHERITED)
    norm: float = setting(1.0, "norm", _TRAINING,
        "cap on the length of a row", POSITIVE, _TRAINED)
    dropout_lhs: float = setting(0.0, "dropoutLHS", _TRAINING,
        "chance of dropping each feature of the input", PROBABILITY, _TRAINED)
    dropout_rhs: float = setting(0.0, "dropoutRHS", _TRAINING,
        "chance of dropping each feature of the answer and the negatives", PROBABILITY, _TRAINED,
        Idle("with -loss fullSoftmax or -popularity 1 on labels", lambda it: it.ranks_among_labels))
    train_word: bool = setting(False, "trainWord", _TRAINING,
        "add context-to-word examples to modes 0 to 4", None, _TRAINED)
    ws: int = setting(5, "ws", _TRAINING,
        "word window: ws words to the left, ws - 1 to the right", POSITIVE, _TRAINED,
        idle=without("-trainMode 5 or -trainWord 1", lambda it: it.has_word_examples))
    word_weight: float = setting(0.5, "wordWeight", _TRAINING,
        "weight of the examples that trainWord adds", NOT_NEGATIVE, _TRAINED,
        idle=without("-trainWord 1 in modes 0 to 4", lambda it: it.train_word and it.mode.has_pairs))
    validation_patience: int = setting(10, "validationPatience", _TRAINING,
        "stop when more epochs than this were worse than the best", NOT_NEGATIVE)
    keep_best: bool = setting(False, "keepBest", _TRAINING,
        "end with the weights of the epoch that had the lowest validation error")
    max_train_time: int = setting(8_640_000, "maxTrainTime", _TRAINING,
        "seconds after which training stops and saves", NOT_NEGATIVE)
    save_every_epoch: bool = setting(False, "saveEveryEpoch", _TRAINING,
        "save the model between epochs")
    save_temp_model: bool = setting(False, "saveTempModel", _TRAINING,
        "with saveEveryEpoch, keep each one as <model>_epoch<n>",
        idle=without("-saveEveryEpoch 1", lambda it: it.save_every_epoch))
    checkpoint: FilePath | None = setting(None, "checkpoint", _TRAINING,
        "keep in this file all that is needed to resume the run")
    checkpoint_interval: float = setting(0.0, "checkpointInterval", _TRAINING,
        "seconds between checkpoints; 0 writes one after each epoch", NOT_NEGATIVE,
        idle=without("-checkpoint", lambda it: it.checkpoint))
    resume: bool = setting(False, "resume", _TRAINING,
        "carry on from the checkpoint, if it exists yet")

    device: str = setting("auto", "device", _RUN,
        "where to compute; gpu never falls back to the CPU", _DEVICE)
    thread: int = setting(10, "thread", _RUN,
        "most CPU threads; never more than there are cores", POSITIVE)
    mmap: bool = setting(False, "mmap", _RUN,
        "map a model, checkpoint or prepared corpus instead of reading it; nothing may write into it meanwhile")
    seed: int = setting(0, "seed", _RUN,
        "seed of the initial weights and of every draw", between(0, 2**64 - 1), _TRAINED)
    deterministic: bool = setting(False, "deterministic", _RUN,
        "the same data, flags and seed give the same bytes, at any thread count", None, _TRAINED)
    distributed: str = setting("", "distributed", _RUN,
        "mpi: the processes that mpiexec or srun started train one model", one_of("", "mpi"))
    # fmt: on

    def __post_init__(self) -> None:
        check_fields(self)
        if self.bucket == 0 and (self.ngrams > 1 or self.maxn):
            raise SettingsError(f"{self.flag_of('maxn' if self.maxn else 'ngrams')} needs a -bucket above 0")
        if self.spm_model and self.tokenizer not in ("space", "sentencepiece"):
            raise SettingsError(f"-spmModel cannot go with -tokenizer {self.tokenizer}.")
        if self.tokenizer_kind == HUGGING_FACE and (self.use_weight or self.normalize_text):
            flag = "-useWeight" if self.use_weight else "-normalizeText"
            raise SettingsError(f"{flag} cannot go with a tokenizer.json, which needs the text as it is.")
        if self.spm_model:
            object.__setattr__(self, "tokenizer", "sentencepiece")

    @property
    def objective(self) -> str:
        return "starspace"

    @property
    def tokenizer_kind(self) -> str:
        return tokenizer_kind(self.tokenizer)

    @property
    def tokenizer_path(self) -> str | None:
        return self.tokenizer if is_tokenizer_path(self.tokenizer) else None

    @property
    def traits(self) -> Objective:
        return OBJECTIVES[self.objective]

    @property
    def loss_traits(self) -> Loss:
        return self.traits.losses[self.loss]

    @property
    def training_loss(self) -> Loss:
        """The `loss_traits`, if the other settings allow training with that loss."""
        if (self.log_counts or self.intercept_weight) and self.has_word_examples:
            flag = "-logCounts" if self.log_counts else "-intercept"
            raise SettingsError(f"{flag} cannot go with -trainMode 5 or -trainWord, which need the words as they are.")
        if self.corrects_for_draws and not self.answers_are_labels:
            raise SettingsError(
                "-popularity needs each answer to be one label, which it is not with -trainMode 2 or 5, -trainWord or "
                "-fileFormat labelDoc. Use -loss fullSoftmax."
            )
        if self.ranks_within_batch and self.batch_size < 2:
            raise SettingsError(
                "Here -loss fullSoftmax takes its negatives from the batch, so it needs a -batchSize of 2 or more."
            )
        return self.loss_traits

    @property
    def answers_are_labels(self) -> bool:
        return self.mode.answers_with_one_item and not (self.label_doc or self.has_word_examples)

    @property
    def ranks_among_keys(self) -> bool:
        """Whether `train` takes a softmax that StarSpace lacks: among the labels, or within a batch."""
        return (self.loss_traits.scores_every_output and not self.traits.is_fasttext) or self.corrects_for_draws

    @property
    def ranks_among_labels(self) -> bool:
        """Whether `train` takes a softmax over every label, or estimates one."""
        return self.ranks_among_keys and self.answers_are_labels

    @property
    def ranks_within_batch(self) -> bool:
        """Whether an example's negatives are the answers of the others in its batch."""
        return self.ranks_among_keys and not (self.answers_are_labels or self.corrects_for_draws)

    @property
    def corrects_for_draws(self) -> bool:
        return self.popularity and self.loss_traits.is_sampled_softmax

    @property
    def learns_from_no_label(self) -> bool:
        """Whether a text that is known to have no label is an example: a negative for every label."""
        return self.traits.is_classifier and self.training_loss.takes_every_label

    @property
    def visits_every_item(self) -> bool:
        return self.every_item and self.mode.picks_an_item

    @property
    def dropped_shares(self) -> tuple[float, float]:
        """Of the features of a left side, and of a right side."""
        return self.dropout_lhs, 0 if self.ranks_among_labels else self.dropout_rhs

    @property
    def inverse_temperature(self) -> float:
        """What a softmax multiplies the scores by."""
        return 1 / (self.temperature or (0.1 if self.cosine and self.ranks_among_keys else 1))

    @property
    def mode(self) -> TrainMode:
        return TRAIN_MODES[self.train_mode]

    @property
    def needs(self) -> Needs:
        """In labelDoc, the words of word examples stand in documents."""
        return Needs(words=False, items=1) if self.label_doc and not self.mode.has_pairs else self.mode.needs

    @property
    def cosine(self) -> bool:
        return self.similarity == "cosine"

    @property
    def label_doc(self) -> bool:
        return self.file_format == "labelDoc"

    @property
    def ngram_rows(self) -> int:
        return self.bucket if self.ngrams > 1 or self.maxn else 0

    @property
    def intercept_weight(self) -> int:
        """How often a text holds the first bucket's row, if it has any feature and no label among them."""
        return self.intercept if self.ngram_rows else 0

    @property
    def has_word_examples(self) -> bool:
        return self.train_word or not self.mode.has_pairs

    def flag_of(self, name: str) -> str:
        """As the command that trains such a model spells it."""
        return "-wordNgrams" if name == "ngrams" and self.traits.is_fasttext else f"-{specs_of(type(self))[name].flag}"

    def stored(self) -> dict[str, Any]:
        """The settings that a model file keeps."""
        specs = specs_of(type(self))
        kept = {name: getattr(self, name) for name, spec in specs.items() if spec.on_load is not OnLoad.FORGOTTEN}
        return kept | {"tokenizer": self.tokenizer_kind}


@dataclass(frozen=True, kw_only=True)
class FastTextSettings(Settings):
    """The settings of a model with one of fastText's objectives. `config/fasttext.py` makes them."""

    # fmt: off
    objective: str = setting("supervised", "objective", _MODEL,
        "fastText's command", one_of("supervised", "skipgram", "cbow"), _FIXED)
    output: FilePath | None = setting(None, "output", _FILES,
        "write <output>.bin and <output>.vec")
    save_output: bool = setting(False, "saveOutput", _FILES,
        "also write the output vectors to <output>.output; it takes no value",
        idle=without("-output", lambda it: it.output))
    pretrained_vectors: FilePath | None = setting(None, "pretrainedVectors", _FILES,
        "start from the words and vectors of this .vec file")
    loss: str = setting("softmax", "loss", _TRAINING,
        "negative sampling, hierarchical or full softmax, or one-vs-all",
        one_of(*OBJECTIVES["supervised"].losses), _FIXED)
    t: float = setting(1e-4, "t", _TRAINING,
        "words more frequent than about this are sampled down", NOT_NEGATIVE, _TRAINED)
    # fastText accepts more for these than StarSpace's training does.
    label: str = like(specs_of(Settings)["label"], constraint=None)
    maxn: int = like(specs_of(Settings)["maxn"], constraint=between(-1, INT32_MAX))  # -1 is no limit.
    lr: float = like(specs_of(Settings)["lr"], constraint=NOT_NEGATIVE)
    neg_search_limit: int = like(specs_of(Settings)["neg_search_limit"], flag="neg", constraint=NOT_NEGATIVE)
    # fmt: on


@dataclass(frozen=True, kw_only=True)
class Flags(Settings):
    """Settings, plus what the Python API takes as arguments of a call."""

    # fmt: off
    train_file: FilePath | None = setting(None, "trainFile", _FILES,
        "training examples: lines, a table, a folder, a pattern, or LABEL=PATH,...; - is standard input")
    test_file: FilePath | None = setting(None, "testFile", _FILES,
        "test examples, in any form that trainFile takes")
    basedoc: FilePath | None = setting(None, "basedoc", _TEST,
        "candidates to rank, one per line; otherwise every label")
    prediction_file: FilePath | None = setting(None, "predictionFile", _TEST,
        "write each example's best candidates here")
    k: int = setting(5, "K", _TEST,
        "candidates listed per example, and the k of precision and recall",
        Constraint("0 or more, or -1 for all", lambda value: value >= -1))
    threshold: float = setting(-math.inf, "threshold", _TEST,
        "the least score or probability that predict lists, and that precision and recall count")
    exclude_lhs: bool = setting(False, "excludeLHS", _TEST,
        "leave the input's own labels out of the listing")
    exclude_input: bool = setting(False, "excludeInput", _TEST,
        "the input's own labels or documents do not compete at all, as a recommender needs")
    filter_by: str = setting("", "filterBy", _TEST,
        "files of true examples, separated by commas; their answers to the same input do not compete")
    held_out: FilePath | None = setting(None, "heldOut", _TEST,
        "each test line is a history, whose answers are the items in the same line of this file; last means its own "
        "last item")
    all_metrics: bool = setting(False, "allMetrics", _TEST,
        "also print MRR, precision and recall at K, and each label's scores")
    json: FilePath | None = setting(None, "json", _TEST,
        "write all metrics here as JSON; with - nothing else goes to standard output")
    verbose: bool = setting(False, "verbose", _RUN,
        "report the table's shape and the time of each phase")
    debug: bool = setting(False, "debug", _RUN,
        "report the dictionary and the training plan, and show tracebacks")
    # fmt: on


SPECS = specs_of(Flags)
GROUPS = (_FILES, _TABLES, _TEXT, _MODEL, _TRAINING, _TEST, _RUN)
SETTING_NAMES = frozenset(each.name for each in fields(Settings))
# What decides the tokens of a corpus, and which of its lines are kept.
READING_SETTINGS = {name for name, spec in SPECS.items() if spec.group == _TEXT} | {"train_mode", "train_word"}
# They describe one input, so they never pass from a model to another input.
TABLE_SETTINGS = {name for name, spec in SPECS.items() if spec.group == _TABLES}


def declaration_of(given: Mapping[str, Any]) -> type[Settings]:
    return FastTextSettings if "objective" in given else Settings


def make_settings(given: Mapping[str, Any]) -> Settings:
    """Build settings from keywords, with a suggestion for a mistyped one."""
    for name in given.keys() - specs_of(declaration_of(given)).keys():
        raise SettingsError(f"Unknown setting {name!r}.{suggestion(name, SETTING_NAMES)}")
    return declaration_of(given)(**given)


def only_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that are fields of `Settings`."""
    return {name: value for name, value in given.items() if name in SETTING_NAMES}


def only_table_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in TABLE_SETTINGS}


def for_table(settings: Settings, given: Mapping[str, Any]) -> Settings:
    """A model's settings for reading a new input, which the `given` keywords describe."""
    for name in given.keys() - TABLE_SETTINGS:
        raise SettingsError(f"Unknown keyword {name!r}.{suggestion(name, TABLE_SETTINGS)}")
    return replace(settings, **{name: given.get(name, SPECS[name].default) for name in TABLE_SETTINGS})


def merge_stored(
    stored: Mapping[str, Any], given: Mapping[str, Any], *, has_labels: bool = True
) -> tuple[dict[str, Any], list[str]]:
    """Combine a model file's settings with explicit ones. Also returns a note on each that was overruled.

    A model without labels can learn from examples of either format.
    """
    merged, overruled = dict(given), []
    if "file_format" in stored and merged.pop("spm_model", None):
        overruled.append("-spmModel has no effect: the loaded model cuts its words as it did in training")
    for name, value in stored.items():
        spec = specs_of(declaration_of(stored))[name]
        is_free = name == "file_format" and not (has_labels or "objective" in stored)
        if is_free or spec.on_load in (OnLoad.INHERITED, OnLoad.TRAINED):
            merged.setdefault(name, value)
        elif spec.on_load is OnLoad.FIXED:
            if merged.get(name, value) != value:
                overruled.append(f"-{spec.flag} {merged[name]} has no effect: the loaded model has {value}")
            merged[name] = value
    return merged, overruled
