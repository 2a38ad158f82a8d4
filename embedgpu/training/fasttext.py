"""From the options of one of fastText's commands to a new model and its examples."""

from collections.abc import Mapping
from typing import Any

from embedgpu.config.fasttext import settings_for
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.distributed.group import Group
from embedgpu.errors import SettingsError
from embedgpu.formats import files
from embedgpu.system.paths import FilePath
from embedgpu.training.inputs import TrainingInput
from embedgpu.training.preflight import check_room_to_save, check_training_run


class FastTextInput:
    def __init__(
        self,
        objective: str,
        options: Mapping[str, Any],
        group: Group,
        data: Any,
        labels: Any = None,
        sample_weight: Any = None,
    ) -> None:
        self._group, self._output = group, (options.get("output"), options.get("save_output", False))
        self.training = TrainingInput(data, settings_for(objective, options), labels, sample_weight, group)
        check_training_run(self.training.settings, self.targets(), group, self.training.source)

    def targets(self, suffix: str = "") -> dict[FilePath, files.Format]:
        return files.with_vec(*self._output, suffix)

    def read(self) -> tuple[ModelData, Corpus]:
        settings = self.training.settings
        if settings.init_model:
            vectors = files.load(settings.init_model, {"label": settings.label, "thread": settings.thread}).model
            model, corpus = self.training.start_with_vectors(vectors)
        else:
            dictionary, corpus = self.training.read()
            model = ModelData.untrained(settings, dictionary)
        if settings.is_unsupervised and model.dictionary.word_count < 2:
            raise SettingsError(f"Fewer than two words occur {settings.min_count} times. Try a smaller -minCount.")
        check_room_to_save(model, self.targets(), self._group)
        return model, corpus
