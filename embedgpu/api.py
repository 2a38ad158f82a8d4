"""The functions that make a `Model`."""

import inspect
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ParamSpec

from embedgpu.config.fasttext import Options, QuantizeOptions, SupervisedOptions, refuse_misplaced
from embedgpu.config.settings import SPECS, Settings
from embedgpu.config.specs import suggestion
from embedgpu.core.history import Epoch
from embedgpu.core.model_data import ModelData
from embedgpu.distributed.group import Group, joined
from embedgpu.errors import SettingsError, TrainingInterrupted
from embedgpu.formats import files
from embedgpu.model import Model
from embedgpu.quantization.quantizing import quantized_on
from embedgpu.system.paths import FilePath
from embedgpu.training.bar import BarObserver, can_show_bar
from embedgpu.training.observer import Observer
from embedgpu.training.run import Given, Run

P = ParamSpec("P")


@dataclass(frozen=True)
class _TrainArguments(Settings):
    """The signature of `train`: its own arguments, and every setting."""

    data: FilePath | Iterable[str] | Iterable[bytes] | None = None
    _: KW_ONLY
    labels: Any = None
    sample_weight: Any = None
    validation_data: FilePath | Iterable[str] | None = None
    validation_labels: Any = None
    basedoc: FilePath | Iterable[str] | None = None
    init_model: FilePath | Model | None = None  # type: ignore[assignment]
    callback: Callable[[Model, Epoch], bool | None] | None = None
    progress: bool | None = None


@dataclass(frozen=True)
class _FastTextArguments:
    data: FilePath | Iterable[str] | Iterable[bytes] | None = None
    _: KW_ONLY
    callback: Callable[[Model, Epoch], bool | None] | None = None
    progress: bool | None = None


@dataclass(frozen=True)
class _WordArguments(_FastTextArguments, Options):
    pass


@dataclass(frozen=True, kw_only=True)
class _SupervisedArguments(_FastTextArguments, SupervisedOptions):
    labels: Any = None
    sample_weight: Any = None
    validation_data: FilePath | Iterable[str] | None = None
    validation_labels: Any = None
    init_model: FilePath | Model | None = None  # type: ignore[assignment]


@dataclass(frozen=True)
class _QuantizeArguments(QuantizeOptions):
    model: Model
    data: FilePath | Iterable[str] | Iterable[bytes] | None = None
    _: KW_ONLY
    labels: Any = None
    sample_weight: Any = None
    progress: bool | None = None


def _with_signature_of(arguments: Callable[P, Any]) -> Callable[[Callable[..., Model]], Callable[P, Model]]:
    """Editors, type checkers and `help` then all see the keywords, which are still declared only once."""

    def decorate(function: Any) -> Callable[P, Model]:
        function.__signature__ = inspect.signature(arguments).replace(return_annotation=Model)
        return function

    return decorate


def _refuse_unknown(keywords: Iterable[str], arguments: Any) -> None:
    known = [each.name for each in fields(arguments)]
    for name in set(keywords).difference(known):
        refuse_misplaced(name)
        raise SettingsError(f"Unknown keyword {name!r}.{suggestion(name, known)}")


def _observer(progress: bool | None) -> Observer:
    return BarObserver() if (can_show_bar() if progress is None else progress) else Observer()


def _group(keywords: Mapping[str, Any]) -> AbstractContextManager[Group]:
    return joined(SPECS["distributed"].check(keywords.get("distributed", "")))


def _take_model(keywords: dict[str, Any]) -> ModelData | None:
    """An `init_model` that is no path."""
    return keywords.pop("init_model").predictor.model if isinstance(keywords.get("init_model"), Model) else None


def _validation(data: Any, labels: Any) -> Given | None:
    return None if data is None and labels is None else Given(data, labels)


def _trained(run: Run, callback: Any) -> Model:
    def review(epoch: Epoch) -> bool:
        return bool(callback(Model(run.model.snapshot(), run.coverage), epoch))

    try:
        with run:
            run.train(review if callback else None)
    except TrainingInterrupted as interrupt:
        interrupt.model = Model(run.model, run.coverage)
        raise
    run.save(run.model)
    return Model(run.model, run.coverage)


@_with_signature_of(_TrainArguments)
def train(
    data: Any = None, *, labels: Any = None, sample_weight: Any = None, validation_data: Any = None,
    validation_labels: Any = None, basedoc: Any = None, callback: Any = None, progress: bool | None = None,
    **given: Any,
) -> Model:  # fmt: skip
    """Train a model on a path, on lines, or on texts with `labels`.

    The other keywords are the flags of `embedgpu train` in snake_case. `callback(model, epoch)` runs after
    each epoch, and stops training by returning True. Ctrl-C raises `TrainingInterrupted`, which has the model.
    """
    _refuse_unknown(given, _TrainArguments)
    start, validation = _take_model(given), _validation(validation_data, validation_labels)
    with _group(given) as group:
        examples = Given(data, labels, sample_weight)
        run = Run(examples, given, _observer(progress), group, validation, start=start, basedoc=basedoc)
        return _trained(run, callback)


def _train_fasttext(
    objective: str, data: Any, labels: Any = None, sample_weight: Any = None, callback: Any = None,
    progress: bool | None = None, validation_data: Any = None, validation_labels: Any = None, **options: Any,
) -> Model:  # fmt: skip
    start, validation = _take_model(options), _validation(validation_data, validation_labels)
    with _group(options) as group:
        given = Given(data, labels, sample_weight)
        run = Run.of_fasttext(objective, given, options, _observer(progress), group, validation, start)
        return _trained(run, callback)


@_with_signature_of(_SupervisedArguments)
def supervised(data: Any = None, **keywords: Any) -> Model:
    """Train fastText's classifier on a path, on lines, or on texts with `labels`. Its scores are probabilities.

    The keywords are the flags of `embedgpu supervised` in snake_case. `callback`, `progress`, `init_model` and
    the validation data are as in `train`.
    """
    _refuse_unknown(keywords, _SupervisedArguments)
    return _train_fasttext("supervised", data, **keywords)


@_with_signature_of(_WordArguments)
def skipgram(data: Any = None, **keywords: Any) -> Model:
    """Train fastText's word vectors on a path or on lines, predicting each word's neighbours from the word."""
    _refuse_unknown(keywords, _WordArguments)
    return _train_fasttext("skipgram", data, **keywords)


@_with_signature_of(_WordArguments)
def cbow(data: Any = None, **keywords: Any) -> Model:
    """Train fastText's word vectors on a path or on lines, predicting each word from its neighbours."""
    _refuse_unknown(keywords, _WordArguments)
    return _train_fasttext("cbow", data, **keywords)


def tune(
    data: Any = None, labels: Any = None, validation_data: Any = None, metric: str | None = None, filter_by: Any = (),
    seconds: float | None = None, *, trials: int | None = None, objective: str = "starspace",
    validation_labels: Any = None, sample_weight: Any = None, basedoc: Any = None, progress: bool | None = None,
    model_size: int | str | None = None, **fixed: Any,
) -> Model:  # fmt: skip
    """The best model that `train`, or with `objective="supervised"` that function, can make within `seconds`.

    They are 60, unless a number of `trials` is given. Any other keyword is one of that function's, and stays as it is
    given. The model's `tuning` has the trials, and the command that trains it. Ctrl-C raises `TrainingInterrupted`,
    which has the best model so far. With a `model_size` such as "2M", a classifier is quantised to so many bytes.
    """
    from embedgpu.tuning.search import Search
    from embedgpu.tuning.task import Task

    if objective not in ("starspace", "supervised"):
        raise SettingsError(f"objective must be 'starspace' or 'supervised', not {objective!r}")
    _refuse_unknown(
        fixed.keys() - {"dsub" if model_size else ""},
        _TrainArguments if objective == "starspace" else _SupervisedArguments,
    )
    if "callback" in fixed:
        raise SettingsError("tune takes no callback. The model's `tuning` has every trial.")
    if not (seconds is None or (isinstance(seconds, numbers.Real) and seconds > 0)):
        raise SettingsError(f"seconds must be a number above 0, not {seconds!r}")
    if not (trials is None or (isinstance(trials, numbers.Integral) and trials > 0)):
        raise SettingsError(f"trials must be a whole number above 0, not {trials!r}")
    if data is None and objective == "starspace":  # Labels alone are histories.
        fixed.setdefault("train_mode", 1)
    start, validation = _take_model(fixed), _validation(validation_data, validation_labels)
    task = Task(objective, Given(data, labels, sample_weight), validation, fixed, filter_by, basedoc, start, model_size)
    search = Search(task, metric, seconds, trials, shows_bar := can_show_bar() if progress is None else progress)
    try:
        search.find()
    except TrainingInterrupted as interrupt:
        interrupt.model = Model(search.model, search.run.coverage, search.tuning)
        raise
    if shows_bar:
        print(search.tuning.command, file=sys.stderr)
    search.run.save(search.model)
    return Model(search.model, search.run.coverage, search.tuning)


@_with_signature_of(_QuantizeArguments)
def quantize(
    model: Model, data: Any = None, *, labels: Any = None, sample_weight: Any = None, progress: bool | None = None,
    **keywords: Any,
) -> Model:  # fmt: skip
    """A far smaller copy of a supervised model, which saves as fastText's `.ftz`.

    The keywords are the flags of `embedgpu quantize`. `retrain` needs the training data, as `supervised` takes it.
    """
    _refuse_unknown(keywords, _QuantizeArguments)
    if not isinstance(model, Model):
        raise SettingsError(f"quantize takes a Model, not {type(model).__name__}. `embedgpu.load` opens a file.")
    running: dict[str, Any] = {
        "device": model.predictor.model.settings.device,
        "thread": model.predictor.model.settings.thread,
    }
    options, given = QuantizeOptions(**running | keywords), Given(data, labels, sample_weight)
    return Model(quantized_on(given, model.predictor.model, options, _observer(progress)))


def load(path: FilePath, *, mmap: bool | None = None, **given: Any) -> Model:
    """Load a model of any format. Keywords choose `device` and `thread`, and supply what a text model lacks.

    The file is read and verified, and nothing that happens to it afterwards changes the model. `mmap=True` maps a
    safetensors or `.bin` file instead. It then opens at once and processes share its memory, but it is verified only
    when the model is saved or trained further, and nothing may write into it meanwhile.
    """
    return Model(files.load(path, {"mmap": bool(mmap), **given}).model)
