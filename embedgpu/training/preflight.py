"""Checking, before any work, that a training run can read its inputs and keep its result."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from embedgpu.backends.choice import require_device
from embedgpu.config.settings import FastTextSettings, Settings
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import require_room
from embedgpu.distributed.group import Group
from embedgpu.errors import SettingsError
from embedgpu.formats import checkpoint, files
from embedgpu.formats.files import Targets
from embedgpu.system import atomic
from embedgpu.system.hub import files_of_model
from embedgpu.system.memory import host_memory_limit
from embedgpu.system.paths import FilePath
from embedgpu.training.resuming import check_checkpoint

log = logging.getLogger("embedgpu")


def require_fitting_model_name(settings: Settings) -> None:
    if settings.model:
        files.Format.chosen("auto", settings.model, settings)


def _check_outputs(settings: Settings, targets: Callable[[str], Targets], inputs: Sequence[FilePath | None]) -> None:
    """Scripts save over the model that they continue. Nothing else may take the place of an input."""
    outputs = targets("")
    for path in outputs:
        files.check_target(path)
    atomic.check_outputs([*outputs, settings.checkpoint], inputs)
    stages = {"", ".interrupted"}
    if settings.save_temp_model:  # Of the many epochs, only those that another file is named after can meet it.
        others = filter(None, [*inputs, settings.init_model, settings.checkpoint])
        stages.update(re.findall(r"_epoch[0-9]+", " ".join(map(os.path.realpath, others))))
    for stage in map(targets, sorted(stages)):
        atomic.check_distinct([*stage, settings.checkpoint], inputs)
        beside = [path for path in list(stage)[1:] if not stage[path].is_complete]
        atomic.check_distinct([*beside, settings.checkpoint], [settings.init_model])


def check_training_run(
    settings: Settings, targets: Callable[[str], Targets], group: Group, inputs: Sequence[FilePath]
) -> None:
    """`targets` gives the files of a stage, by its suffix."""
    if inputs.count("-") > 1:
        raise SettingsError("Standard input can be read only once: give a file for -validationFile.")
    if settings.minn > settings.maxn > 0:
        raise SettingsError(f"-minn {settings.minn} is above -maxn {settings.maxn}, which leaves no character n-gram.")
    _ = settings.training_loss  # It refuses a loss that does not suit the other settings.
    if settings.save_every_epoch and not settings.model:
        raise SettingsError("-saveEveryEpoch needs -model, the path to save to.")
    if settings.save_every_epoch and settings.model and not Path(settings.model).is_char_device():
        atomic.refuse_stream(settings.model, "-saveEveryEpoch writes it many times")
    require_fitting_model_name(settings)
    if group.leads:
        pretrained = settings.pretrained_vectors if isinstance(settings, FastTextSettings) else None
        in_folder = files_of_model(settings.init_model) if settings.init_model else []  # A file may be saved over.
        others = [settings.spm_model, settings.tokenizer_path, pretrained, *in_folder]
        _check_outputs(settings, targets, [*inputs, *others])
    check_checkpoint(settings)
    if not settings.init_model:
        require_room(settings.ngram_rows + 1, settings, host_memory_limit(), "this machine")
    require_device(settings, group.local_rank)


def check_room_to_save(model: ModelData, targets: Targets, group: Group) -> None:
    settings = model.settings
    if not group.leads:
        return
    sizes = files.least_sizes(targets, settings, len(model.dictionary))
    if (path := settings.checkpoint) and settings.epoch:
        size = checkpoint.least_size(model)
        lasting = 0 if Path(path).exists() else size
        sizes[path] = lasting
        if settings.epoch > 1 or not lasting:  # A new checkpoint is written beside the last one.
            atomic.check_disk_space({path: lasting + size})
    atomic.check_disk_space(sizes)
    files.warn_of_omissions(targets, settings)
    for device in filter(atomic.is_device, targets):
        log.info(f"'{device}' is a device, so it gets the finished model and no other file is written beside it")
