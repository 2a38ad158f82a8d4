"""`train` and `load`."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ParamSpec

from embedgpu.backends.choice import require_device
from embedgpu.errors import SettingsError, TrainingInterrupted
from embedgpu.formats import files
from embedgpu.history import Epoch
from embedgpu.model import Model
from embedgpu.model_data import ModelData
from embedgpu.settings import SETTING_NAMES, FilePath, Settings, suggestion
from embedgpu.text.memory import as_data, read_data
from embedgpu.training.bar import BarObserver, can_show_bar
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


def _with_signature_of(arguments: Callable[P, Any]) -> Callable[[Callable[..., Model]], Callable[P, Model]]:
    """Editors, type checkers and `help` then all see the keywords, which are still declared only once."""

    def decorate(function: Any) -> Callable[P, Model]:
        function.__signature__ = inspect.signature(arguments).replace(return_annotation=Model)
        return function

    return decorate


def _starting_model(start: FilePath | Model, given: dict[str, Any]) -> ModelData:
    if not isinstance(start, Model):
        return files.load(start, given).model
    return start._data.with_settings(files.merged_settings(start.settings, given))


@_with_signature_of(_TrainArguments)
def train(
    data: Any = None, *, labels: Any = None, sample_weight: Any = None, validation_data: Any = None,
    validation_labels: Any = None, callback: Any = None, progress: bool | None = None, **given: Any,
) -> Model:  # fmt: skip
    """Train a model on a path, on lines, or on texts with `labels`.

    The other keywords are the flags of `embedgpu train` in snake_case. `callback(model, epoch)` runs after
    each epoch, and stops training by returning True. Ctrl-C raises `TrainingInterrupted`, which has the model.
    """
    for name in given.keys() - SETTING_NAMES:
        raise SettingsError(
            f"Unknown keyword {name!r}.{suggestion(name, [each.name for each in fields(_TrainArguments)])}"
        )
    start = given.pop("init_model") if isinstance(given.get("init_model"), Model) else given.get("init_model")
    training = TrainingInput(data, given, labels, sample_weight)
    settings, validation_source = training.settings, None
    if settings.validation_file and (validation_data is not None or validation_labels is not None):
        raise SettingsError("Give validation_file or validation_data, not both.")
    if settings.validation_file or validation_data is not None or validation_labels is not None:
        validation_source = as_data(settings.validation_file or validation_data, validation_labels, None, settings)
    check_training_run(settings, training.source, validation_source)
    require_device(settings)
    if start:
        model, corpus = training.continue_from(_starting_model(start, training.given))
    else:
        dictionary, corpus = training.read()
        model = ModelData.untrained(settings, dictionary)
    validation = read_data(validation_source, model.settings, model.dictionary) if validation_source else None
    check_room_to_save(model)

    def save(suffix: str) -> None:
        if settings.model:
            files.save(model, files.with_tsv(settings.model, suffix))

    def review(epoch: Epoch) -> bool:
        return bool(callback(Model(model.snapshot(), training.coverage), epoch))

    observer = BarObserver() if (can_show_bar() if progress is None else progress) else Observer()
    try:
        fit(model, corpus, validation, observer, save, review if callback else None)
    except TrainingInterrupted as interrupt:
        interrupt.model = Model(model, training.coverage)
        raise
    save("")
    return Model(model, training.coverage)


def load(path: FilePath, **given: Any) -> Model:
    """Load a model of any format. Keywords choose `device` and `thread`, and supply what a text model lacks."""
    return Model(files.load_as_stored(path, given).model)
