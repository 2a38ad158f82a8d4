"""The functions that make a `Model`."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, ParamSpec

from embedgpu.config.fasttext import SUPERVISED_DEFAULTS, Options, refuse_left_out
from embedgpu.config.settings import SPECS, Settings
from embedgpu.config.specs import suggestion
from embedgpu.core.corpus import Corpus
from embedgpu.core.history import Coverage, Epoch
from embedgpu.core.model_data import ModelData
from embedgpu.distributed.group import Group, joined
from embedgpu.errors import SettingsError, TrainingInterrupted
from embedgpu.formats import files
from embedgpu.model import Model
from embedgpu.system.mapping import is_mapped
from embedgpu.system.paths import FilePath
from embedgpu.text.in_memory import as_data, read_data
from embedgpu.training.bar import BarObserver, can_show_bar
from embedgpu.training.fasttext import FastTextInput
from embedgpu.training.fit import fit
from embedgpu.training.inputs import TrainingInput
from embedgpu.training.loop import Observer
from embedgpu.training.preflight import check_room_to_save, check_training_run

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
    init_model: FilePath | Model | None = None  # type: ignore[assignment]
    callback: Callable[[Model, Epoch], bool | None] | None = None
    progress: bool | None = None


@dataclass(frozen=True)
class _WordArguments(Options):
    data: FilePath | Iterable[str] | Iterable[bytes] | None = None
    _: KW_ONLY
    callback: Callable[[Model, Epoch], bool | None] | None = None
    progress: bool | None = None


@dataclass(frozen=True, kw_only=True)
class _SupervisedArguments(_WordArguments):
    labels: Any = None
    sample_weight: Any = None
    loss: str = SUPERVISED_DEFAULTS["loss"]
    min_count: int = SUPERVISED_DEFAULTS["min_count"]
    minn: int = SUPERVISED_DEFAULTS["minn"]
    maxn: int = SUPERVISED_DEFAULTS["maxn"]
    lr: float = SUPERVISED_DEFAULTS["lr"]


def _with_signature_of(arguments: Callable[P, Any]) -> Callable[[Callable[..., Model]], Callable[P, Model]]:
    """Editors, type checkers and `help` then all see the keywords, which are still declared only once."""

    def decorate(function: Any) -> Callable[P, Model]:
        function.__signature__ = inspect.signature(arguments).replace(return_annotation=Model)
        return function

    return decorate


def _with_own_dictionary(model: ModelData) -> ModelData:
    return replace(model, dictionary=copy.deepcopy(model.dictionary))


def _starting_model(start: FilePath | Model, given: dict[str, Any]) -> ModelData:
    if not isinstance(start, Model):
        # Training copies the tables. The dictionary is copied too, so that the new model needs nothing of the file.
        return _with_own_dictionary(files.load(start, given).model)
    return start._data.with_settings(files.merged_settings(start.settings, given))


def _refuse_unknown(keywords: Iterable[str], arguments: Any) -> None:
    known = [each.name for each in fields(arguments)]
    for name in set(keywords).difference(known):
        refuse_left_out(name)
        raise SettingsError(f"Unknown keyword {name!r}.{suggestion(name, known)}")


def _fitted(
    model: ModelData, corpus: Corpus, validation: Corpus | None, coverage: Coverage | None,
    targets: Callable[[str], Mapping[FilePath, files.Format]], group: Group, callback: Any, progress: bool | None,
) -> Model:  # fmt: skip
    def save(suffix: str) -> None:
        if group.leads and targets(suffix):
            files.save(model, targets(suffix))

    def review(epoch: Epoch) -> bool:
        return bool(callback(Model(model.snapshot(), coverage), epoch))

    observer = BarObserver() if group.leads and (can_show_bar() if progress is None else progress) else Observer()
    try:
        fit(model, corpus, validation, observer, save, review if callback else None, group)
    except TrainingInterrupted as interrupt:
        interrupt.model = Model(model, coverage)
        raise
    save("")
    return Model(model, coverage)


@_with_signature_of(_TrainArguments)
def train(
    data: Any = None, *, labels: Any = None, sample_weight: Any = None, validation_data: Any = None,
    validation_labels: Any = None, callback: Any = None, progress: bool | None = None, **given: Any,
) -> Model:  # fmt: skip
    """Train a model on a path, on lines, or on texts with `labels`.

    The other keywords are the flags of `embedgpu train` in snake_case. `callback(model, epoch)` runs after
    each epoch, and stops training by returning True. Ctrl-C raises `TrainingInterrupted`, which has the model.
    """
    _refuse_unknown(given, _TrainArguments)
    start = given.pop("init_model") if isinstance(given.get("init_model"), Model) else given.get("init_model")
    with joined(SPECS["distributed"].check(given.get("distributed", ""))) as group:
        training = TrainingInput(data, given, labels, sample_weight, group)
        settings, validation_source = training.settings, None
        if settings.validation_file and (validation_data is not None or validation_labels is not None):
            raise SettingsError("Give validation_file or validation_data, not both.")
        if settings.validation_file or validation_data is not None or validation_labels is not None:
            validation_source = as_data(settings.validation_file or validation_data, validation_labels, None, settings)
        targets = functools.partial(files.with_tsv, settings.model)
        check_training_run(settings, targets(), group, training.source, validation_source)
        if start:
            model, corpus = training.continue_from(_starting_model(start, training.given))
        else:
            dictionary, corpus = training.read()
            model = ModelData.untrained(settings, dictionary)
        validation = read_data(validation_source, model.settings, model.dictionary) if validation_source else None
        check_room_to_save(model, targets(), group)
        return _fitted(model, corpus, validation, training.coverage, targets, group, callback, progress)


def _train_fasttext(
    objective: str, data: Any, labels: Any = None, sample_weight: Any = None, callback: Any = None,
    progress: bool | None = None, **options: Any,
) -> Model:  # fmt: skip
    with joined(SPECS["distributed"].check(options.get("distributed", ""))) as group:
        run = FastTextInput(objective, options, group, data, labels, sample_weight)
        model, corpus = run.read()
        return _fitted(model, corpus, None, run.training.coverage, run.targets, group, callback, progress)


@_with_signature_of(_SupervisedArguments)
def supervised(data: Any = None, **keywords: Any) -> Model:
    """Train fastText's classifier on a path, on lines, or on texts with `labels`. Its scores are probabilities.

    The keywords are the flags of `embedgpu supervised` in snake_case, and `callback` and `progress` as in `train`.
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


def load(path: FilePath, *, mmap: bool = True, **given: Any) -> Model:
    """Load a model of any format. Keywords choose `device` and `thread`, and supply what a text model lacks.

    A safetensors file is mapped, and must not be overwritten in place while it is in use. `mmap=False` copies it.
    """
    model = files.load_as_stored(path, given).model
    if not mmap:
        model = _with_own_dictionary(model.snapshot() if is_mapped(model.tables.storage) else model)
    return Model(model)
