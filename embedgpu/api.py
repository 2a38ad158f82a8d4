"""The functions that make a `Model`."""

import inspect
import logging
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from embedgpu.config.fasttext import Options, QuantizeOptions, SupervisedOptions, refuse_misplaced
from embedgpu.config.objectives import OBJECTIVES
from embedgpu.config.settings import SPECS, TABLE_SETTINGS, Settings
from embedgpu.config.specs import suggestion
from embedgpu.core.history import Epoch
from embedgpu.core.model_data import ModelData
from embedgpu.distributed.group import joined
from embedgpu.errors import SettingsError, TrainingInterrupted
from embedgpu.formats import files
from embedgpu.model import Model
from embedgpu.system.paths import FilePath
from embedgpu.training.bar import BarObserver, can_show_bar
from embedgpu.training.observer import Observer
from embedgpu.training.run import Given, Run
from embedgpu.tuning.shrinking import quantized_on

log = logging.getLogger("embedgpu")
F = TypeVar("F", bound=Callable[..., Model])
Data = FilePath | Mapping[Any, Any] | Iterable[str] | Iterable[bytes] | None
Callback = Callable[[Model, Epoch], bool | None] | None


def _with_keywords_of(declaration: type) -> Callable[[F], F]:
    """Put the declared settings in the place of a function's `**keywords`, for `help` and `_refuse_unknown`."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        own = list(signature.parameters.values())[:-1]
        declared = inspect.signature(declaration).parameters.values()
        function.__signature__ = signature.replace(parameters=[*own, *declared])
        return function

    return decorate


def _refuse_unknown(keywords: Iterable[str], function: Callable[..., Model]) -> None:
    known = inspect.signature(function).parameters
    for name in set(keywords).difference(known):
        refuse_misplaced(name)
        raise SettingsError(f"Unknown keyword {name!r}.{suggestion(name, known)}")


def _shows_bar(progress: bool | None) -> bool:
    return can_show_bar() if progress is None else progress


def _observer(progress: bool | None) -> Observer:
    return BarObserver() if _shows_bar(progress) else Observer()


def _take_model(keywords: dict[str, Any]) -> ModelData | None:
    """An `init_model` that is no path."""
    return keywords.pop("init_model").predictor.model if isinstance(keywords.get("init_model"), Model) else None


def _validation(data: Data, labels: Any, keywords: Mapping[str, Any]) -> Given | None:
    if data is None and labels is None:
        return None
    if keywords.get("validation_file"):
        raise SettingsError("Give validation_file or validation_data, not both.")
    return Given(data, labels)


def _train(data: Given, keywords: dict[str, Any], callback: Any, progress: bool | None, **of_run: Any) -> Model:
    def review(epoch: Epoch) -> bool:
        return bool(callback(Model(run.model.snapshot(), run.coverage), epoch))

    start = _take_model(keywords)
    with joined(SPECS["distributed"].check(keywords.get("distributed", ""))) as group:
        try:
            with Run(data, keywords, start=start, observer=_observer(progress), group=group, **of_run) as run:
                run.train(review if callback else None)
        except TrainingInterrupted as interrupt:
            interrupt.model = Model(run.model, run.coverage)
            raise
        run.save(run.model)
    return Model(run.model, run.coverage)


@_with_keywords_of(Settings)
def train(
    data: Data = None, *, labels: Any = None, sample_weight: Any = None, validation_data: Data = None,
    validation_labels: Any = None, basedoc: Any = None, callback: Callback = None, progress: bool | None = None,
    **keywords: Any,
) -> Model:  # fmt: skip
    """Train a StarSpace model, and return it. Ctrl-C raises `TrainingInterrupted`, whose `model` has the work so far.

    data: A file, folder or pattern of lines or tables; a dictionary from labels to those; a data frame; lines in the
        file format; or with `labels` the texts. The keywords `field` and `label_field` name a table's columns.
    labels, sample_weight: Each text's label or labels, and its weight.
    validation_data, validation_labels: Like `data` and `labels`. Their loss is measured after each epoch.
    basedoc: With `idf`, documents or a path, whose words get rows too.
    callback: `callback(model, epoch)` runs after each epoch, and stops training by returning True.
    progress: Whether to show a bar. By default a terminal or a notebook gets one.
    keywords: The flags of `embedgpu train` in snake_case. `init_model` may be a `Model`, and `model` saves the result.
    """
    _refuse_unknown(keywords, train)
    given, validation = Given(data, labels, sample_weight), _validation(validation_data, validation_labels, keywords)
    return _train(given, keywords, callback, progress, validation=validation, basedoc=basedoc)


@_with_keywords_of(SupervisedOptions)
def supervised(
    data: Data = None, *, labels: Any = None, sample_weight: Any = None, validation_data: Data = None,
    validation_labels: Any = None, callback: Callback = None, progress: bool | None = None, **keywords: Any,
) -> Model:  # fmt: skip
    """Train fastText's classifier, and return a model whose scores are probabilities.

    The arguments are those of `train`, and the keywords are the flags of `embedgpu supervised` in snake_case.
    """
    _refuse_unknown(keywords, supervised)
    given, validation = Given(data, labels, sample_weight), _validation(validation_data, validation_labels, keywords)
    return _train(given, keywords, callback, progress, objective="supervised", validation=validation)


@_with_keywords_of(Options)
def skipgram(data: Data = None, *, callback: Callback = None, progress: bool | None = None, **keywords: Any) -> Model:
    """Train fastText's word vectors by predicting each word's neighbours from the word, and return the model.

    The arguments are those of `train`, and the keywords are the flags of `embedgpu skipgram` in snake_case.
    """
    _refuse_unknown(keywords, skipgram)
    return _train(Given(data), keywords, callback, progress, objective="skipgram")


@_with_keywords_of(Options)
def cbow(data: Data = None, *, callback: Callback = None, progress: bool | None = None, **keywords: Any) -> Model:
    """Like `skipgram`, but each word is predicted from its neighbours."""
    _refuse_unknown(keywords, cbow)
    return _train(Given(data), keywords, callback, progress, objective="cbow")


def tune(
    data: Any = None, labels: Any = None, validation_data: Any = None, metric: str | None = None, filter_by: Any = (),
    seconds: float | None = None, *, trials: int | None = None, objective: str = "starspace",
    validation_labels: Any = None, sample_weight: Any = None, basedoc: Any = None, progress: bool | None = None,
    model_size: int | str | None = None, **fixed: Any,
) -> Model:  # fmt: skip
    """Look for good settings, and return the best model. Its `tuning` has the trials and the command that trains it.

    objective: "starspace" tunes `train`, and "supervised" that function. Their arguments mean the same here.
    validation_data, validation_labels: What trials are scored on. Without them, a part of the data is held out.
    metric: Such as "mrr", "hit@10" or "recall@20". By default, one that suits the data.
    filter_by, basedoc: As in `Model.evaluate`.
    seconds, trials: When the search ends. With neither, it takes 60 seconds.
    model_size: Such as "2M". The model is then quantised to at most so many bytes.
    fixed: Keywords of the tuned function, which stay as they are given.

    Ctrl-C raises `TrainingInterrupted`, whose `model` is the best so far.
    """
    from embedgpu.tuning.search import Tuner
    from embedgpu.tuning.task import Task

    if objective not in ("starspace", "supervised"):
        raise SettingsError(f"objective must be 'starspace' or 'supervised', not {objective!r}")
    is_classifier = OBJECTIVES[objective].is_classifier
    _refuse_unknown(fixed.keys() - {"dsub"} if model_size else fixed, supervised if is_classifier else train)
    if "callback" in fixed:
        raise SettingsError("tune takes no callback. The model's `tuning` has every trial.")
    if not (seconds is None or (isinstance(seconds, numbers.Real) and seconds > 0)):
        raise SettingsError(f"seconds must be a number above 0, not {seconds!r}")
    if not (trials is None or (isinstance(trials, numbers.Integral) and trials > 0)):
        raise SettingsError(f"trials must be a whole number above 0, not {trials!r}")
    if data is None and not is_classifier:  # Labels alone are histories.
        fixed.setdefault("train_mode", 1)
    start, validation = _take_model(fixed), _validation(validation_data, validation_labels, fixed)
    task = Task(objective, Given(data, labels, sample_weight), validation, fixed, filter_by, basedoc, start, model_size)
    search = Tuner(task, metric, seconds, trials, _shows_bar(progress))
    try:
        search.find()
    except TrainingInterrupted as interrupt:
        interrupt.model = Model(search.model, search.run.coverage, search.tuning)
        raise
    if _shows_bar(progress):
        print(search.tuning.command, file=sys.stderr)
    search.run.save(search.model)
    return Model(search.model, search.run.coverage, search.tuning)


def distill(
    texts: Any, vectors: Any = None, *, teacher: Any = None, progress: bool | None = None, **keywords: Any
) -> Model:
    """Learn a table whose pooled rows match a teacher's vectors, and return it. Its `agreement` says how well they do.

    texts: A list or a column, a data frame, or the path of lines, a table or a folder.
    vectors: The teacher's: an array with a row for each text, a `.npy` file, or the name of a column beside the texts.
    teacher: In place of `vectors`, a model of sentence-transformers or its name. It needs the extra `teacher`.
    keywords: `tokenizer`, which is by default the teacher's, or else "words"; `field` and the others that describe a
        table; and of `train`'s, `model`, `epoch`, `lr`, `dropout_lhs`, `min_count`, `ngrams`, `minn`, `maxn`, `bucket`,
        `vocab_size`, `spm_model`, `device`, `thread`, `seed` and `deterministic`.

    Ctrl-C raises `TrainingInterrupted`, whose `model` has the work so far.
    """
    from embedgpu.distillation.distilling import Distillation

    distillation = Distillation(texts, vectors, teacher, keywords, shows_bar=_shows_bar(progress))
    try:
        student, agreement = distillation.train()
    except TrainingInterrupted as interrupt:
        interrupt.model = Model(distillation.interrupted)
        raise
    if agreement and _shows_bar(progress):
        print(f"Agreement: {agreement}.", file=sys.stderr)
    distillation.save(student)
    return Model(student, agreement=agreement)


@_with_keywords_of(QuantizeOptions)
def quantize(
    model: Model, data: Data = None, *, labels: Any = None, sample_weight: Any = None, progress: bool | None = None,
    **keywords: Any,
) -> Model:  # fmt: skip
    """Return a far smaller copy of a model that has labels or documents.

    Without keywords it drops the rows that training never touched, and aims at a file under 5 MB, unless the answers
    would change too much. A `supervised` model without a tokenizer saves as fastText's `.ftz`, and any as safetensors.

    data, labels, sample_weight: The training data, as `train` takes it. Only `retrain` needs it.
    keywords: The flags of `embedgpu quantize`, such as size="1M", and those that describe a table, such as `field`.
    """
    _refuse_unknown(keywords.keys() - TABLE_SETTINGS, quantize)
    if not isinstance(model, Model):
        raise SettingsError(f"quantize takes a Model, not {type(model).__name__}. `embedgpu.load` opens a file.")
    return Model(quantized_on(Given(data, labels, sample_weight), model.predictor.model, keywords, _observer(progress)))


def load(path: FilePath, *, mmap: bool | None = None, **given: Any) -> Model:
    """Load a model of any format. Keywords choose `device` and `thread`, and supply what a text model lacks.

    The file is read and verified, and nothing that happens to it afterwards changes the model. `mmap=True` maps a
    safetensors or `.bin` file instead. It then opens at once and processes share its memory, but it is verified only
    when the model is saved or trained further, and nothing may write into it meanwhile.

    A folder holds a static model of model2vec or sentence-transformers, and "hf://OWNER/NAME" names one on Hugging
    Face's hub. Both need the extra `static`.
    """
    for name in given.keys() & TABLE_SETTINGS:
        log.warning(f"{name} describes a table, so a model does not keep it. Give it to the call that reads the table")
    return Model(files.load(path, {"mmap": bool(mmap), **given}).model)
