"""Checking, before any work, that a training run can read its inputs and keep its result."""

import os
from collections.abc import Iterable, Mapping

from embedgpu import atomic
from embedgpu.backends.choice import require_device
from embedgpu.distributed.group import Group
from embedgpu.errors import SettingsError
from embedgpu.formats import files
from embedgpu.memory import host_memory_limit
from embedgpu.model_data import ModelData
from embedgpu.settings import FilePath, Settings
from embedgpu.tables import require_room
from embedgpu.text.memory import Data
from embedgpu.training.resuming import check_checkpoint


def check_training_run(settings: Settings, outputs: Iterable[FilePath], group: Group, *sources: Data | None) -> None:
    inputs = [path for source in sources if source for path in source.paths]
    if inputs.count("-") > 1:
        raise SettingsError("Standard input can be read only once: give a file for -validationFile.")
    if settings.minn > settings.maxn > 0:
        raise SettingsError(f"-minn {settings.minn} is above -maxn {settings.maxn}, which leaves no character n-gram.")
    if settings.save_every_epoch and not settings.model:
        raise SettingsError("-saveEveryEpoch needs -model, the path to save to.")
    written = [*outputs, *filter(None, [settings.checkpoint])]
    if len(set(map(os.path.abspath, written))) < len(written):
        raise SettingsError(
            f"-checkpoint '{settings.checkpoint}' is also where the model is saved. Give it a file of its own."
        )
    for path in written if group.leads else ():
        atomic.check_output(path, [*inputs, settings.spm_model, (settings.is_fasttext and settings.init_model) or None])
    check_checkpoint(settings)
    if not settings.init_model:
        require_room(settings.ngram_rows + 1, settings, host_memory_limit(), "this machine")
    require_device(settings, group.local_rank)


def check_room_to_save(model: ModelData, targets: Mapping[FilePath, files.Format], group: Group) -> None:
    if targets and group.leads:
        files.check_disk_space(targets, model.settings, len(model.dictionary))
        files.warn_of_omissions(targets, model.settings)
