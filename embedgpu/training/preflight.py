"""Checking, before any work, that a training run can read its inputs and keep its result."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from embedgpu.backends.choice import require_device
from embedgpu.config.objectives import Tool
from embedgpu.config.settings import Settings
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import require_room
from embedgpu.distributed.group import Group
from embedgpu.errors import SettingsError
from embedgpu.formats import checkpoint, files
from embedgpu.formats.files import Targets
from embedgpu.system import atomic
from embedgpu.system.memory import host_memory_limit
from embedgpu.system.paths import FilePath
from embedgpu.training.resuming import check_checkpoint

log = logging.getLogger("embedgpu")


def _require_fitting_model_name(settings: Settings) -> None:
    if settings.model:
        files.Format.chosen("auto", settings.model, settings)


def check_training_run(settings: Settings, outputs: Iterable[FilePath], group: Group, inputs: list[str]) -> None:
    if inputs.count("-") > 1:
        raise SettingsError("Standard input can be read only once: give a file for -validationFile.")
    if settings.minn > settings.maxn > 0:
        raise SettingsError(f"-minn {settings.minn} is above -maxn {settings.maxn}, which leaves no character n-gram.")
    _ = settings.training_loss  # It refuses a loss that does not suit the other settings.
    if settings.save_every_epoch and not settings.model:
        raise SettingsError("-saveEveryEpoch needs -model, the path to save to.")
    if settings.save_every_epoch and settings.model and not Path(settings.model).is_char_device():
        atomic.refuse_stream(settings.model, "-saveEveryEpoch writes it many times")
    _require_fitting_model_name(settings)
    written = [*outputs, *filter(None, [settings.checkpoint])]
    if len(set(map(os.path.abspath, written))) < len(written):
        raise SettingsError(
            f"-checkpoint '{settings.checkpoint}' is also where the model is saved. Give it a file of its own."
        )
    # StarSpace's scripts save over the model that they continue. Pretrained vectors are another's work.
    pretrained = settings.init_model if settings.traits.tool is Tool.FASTTEXT else None
    for path in written if group.leads else ():
        files.check_target(path)
        atomic.check_output(path, [*inputs, settings.spm_model, pretrained])
    check_checkpoint(settings)
    if not settings.init_model:
        require_room(settings.ngram_rows + 1, settings, host_memory_limit(), "this machine")
    require_device(settings, group.local_rank)


def check_room_to_save(model: ModelData, targets: Targets, group: Group) -> None:
    settings = model.settings
    _require_fitting_model_name(settings)  # A continued model's settings are known only now.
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
