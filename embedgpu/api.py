"""`train` and `load`."""

from typing import Any

from embedgpu.backends.choice import require_device
from embedgpu.formats import files
from embedgpu.model import Model
from embedgpu.model_data import ModelData
from embedgpu.settings import FilePath, make_settings, merge_stored
from embedgpu.text.reader import read_examples
from embedgpu.text.source import Source
from embedgpu.training.fit import fit
from embedgpu.training.inputs import TrainingInput
from embedgpu.training.loop import Observer
from embedgpu.training.preflight import check_room_to_save, check_training_run


def train(data: FilePath, **given: Any) -> Model:
    """Train a model on a text file. The keywords are the flags of `embedgpu train`, in snake_case."""
    training = TrainingInput(data, given)
    settings = training.settings
    check_training_run(settings, training.source)
    require_device(settings)
    if settings.init_model:
        model = files.load(settings.init_model, training.given).model.for_training()
        corpus = training.read_for(model)
    else:
        dictionary, corpus = training.read()
        model = ModelData.untrained(settings, dictionary)
    validation = None
    if settings.validation_file:
        validation = read_examples(
            Source.examples(settings.validation_file, settings), model.settings, model.dictionary
        )
    check_room_to_save(model)

    def save(suffix: str) -> None:
        if settings.model:
            files.save(model, files.with_tsv(settings.model, suffix))

    fit(model, corpus, validation, Observer(), save)
    save("")
    return Model(model)


def load(path: FilePath, **given: Any) -> Model:
    """Load a model of any format. Keywords supply the settings that the file does not hold."""
    opened = files.load(path, given)
    merged, _ = merge_stored(opened.stored, given)
    return Model(opened.model.with_settings(make_settings(opened.stored | merged)))
