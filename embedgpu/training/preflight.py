"""Checking, before any work, that a training run can read its inputs and keep its result."""

from embedgpu import atomic
from embedgpu.errors import SettingsError
from embedgpu.formats import files
from embedgpu.memory import host_memory_limit
from embedgpu.model_data import ModelData
from embedgpu.settings import Settings
from embedgpu.tables import require_room
from embedgpu.text.memory import Data


def check_training_run(settings: Settings, *sources: Data | None) -> None:
    inputs = [path for source in sources if source for path in source.paths]
    if inputs.count("-") > 1:
        raise SettingsError("Standard input can be read only once: give a file for -validationFile.")
    if settings.model:
        for path in (settings.model, *files.with_tsv(settings.model)):
            atomic.check_output(path, inputs)
    elif settings.save_every_epoch:
        raise SettingsError("-saveEveryEpoch needs -model, the path to save to.")
    if not settings.init_model:
        require_room(settings.ngram_rows + 1, settings, host_memory_limit(), "this machine")


def check_room_to_save(model: ModelData) -> None:
    if model.settings.model:
        targets = files.with_tsv(model.settings.model)
        files.check_disk_space(targets, model.settings, len(model.dictionary))
        files.warn_of_omissions(targets, model.settings)
