"""A training run, for every objective and every interface.

Its stages are `check`, `read`, `fit` and `save`. After one `read`, `fit` can train any number of models that have
the same dictionary, and the corpus stays on the device between them.
"""

import contextlib
import copy
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from embedgpu.config.fasttext import settings_for
from embedgpu.config.objectives import Tool
from embedgpu.config.settings import SPECS, Settings, make_settings
from embedgpu.core.history import Coverage
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import QuantizedTables
from embedgpu.distributed.group import Group
from embedgpu.errors import SettingsError, TrainingInterrupted
from embedgpu.formats import files
from embedgpu.formats.files import Targets
from embedgpu.formats.prepared import Prepared, is_prepared
from embedgpu.system.paths import FilePath
from embedgpu.system.threads import available_cores
from embedgpu.system.timing import phase
from embedgpu.text.in_memory import as_input, as_source
from embedgpu.text.inputs import Input
from embedgpu.training import head_start
from embedgpu.training.examples import Examples
from embedgpu.training.fit import Review, fit
from embedgpu.training.observer import Observer
from embedgpu.training.preflight import check_room_to_save, check_training_run, require_fitting_model_name
from embedgpu.training.starting import (
    Start,
    from_model,
    from_rarity,
    from_scratch,
    from_vectors,
    with_rarity,
    without_idle_settings,
)
from embedgpu.training.vocabulary import own_part

log = logging.getLogger("embedgpu")


class Given(NamedTuple):
    """Data as a user gives it: a path, lines, or texts with their labels."""

    data: Any = None
    labels: Any = None
    sample_weight: Any = None

    def opened(self, settings: Settings) -> Input:
        return as_input(self.data, self.labels, self.sample_weight, settings)


def _detached(loaded: ModelData) -> ModelData:
    """With its own dictionary, a model that is trained further needs nothing of the file."""
    return replace(loaded, dictionary=copy.deepcopy(loaded.dictionary))


def _require_same_tool(old: ModelData, settings: Settings) -> None:
    if old.settings.traits.tool is not settings.traits.tool:
        raise SettingsError(
            "StarSpace's training cannot continue a fastText model. Start from its word vectors: give -initModel "
            "its .vec file, which `embedgpu export` writes."
        )


class Run(contextlib.AbstractContextManager):
    """In a group, every process makes the same calls. Each reads its part, and the leader reports and saves."""

    model: ModelData  # These come from `read`.
    examples: Examples
    coverage: Coverage | None
    keeps_model = True  # Otherwise it is only saved, and goes from a GPU straight to its files.

    def __init__(
        self, data: Given, keywords: Mapping[str, Any], observer: Observer, group: Group | None = None,
        validation: Given | None = None, output: FilePath | None = None, save_output: bool = False,
        start: ModelData | None = None, basedoc: FilePath | Iterable[str] | None = None,
    ) -> None:  # fmt: skip
        """`keywords` are the explicit settings. `output` and `save_output` are fastText's flags of those names.

        `start` is a model in memory to continue, in the place of -initModel. `basedoc` serves -idf.
        """
        self._continued = start
        self.grows_for_labels = "grow_dictionary" not in keywords  # So that no class of the data is lost unasked.
        self._documents = None if basedoc is None else as_source(basedoc, "basedoc")
        self._group = group = group or Group()
        self._observer = observer if group.leads else Observer()
        self.is_prepared = data.labels is None and data.sample_weight is None and is_prepared(data.data)
        self._data = Prepared(data.data) if self.is_prepared else data.opened(make_settings(keywords))
        self.keywords = self._data.complete(keywords)
        if group.neighbours > 1:
            cores = max(1, available_cores() // group.neighbours)
            self.keywords["thread"] = min(make_settings(self.keywords).thread, cores)
        self.settings = settings = make_settings(self.keywords)
        if settings.validation_file and validation:
            raise SettingsError("Give validation_file or validation_data, not both.")
        validation = Given(settings.validation_file) if settings.validation_file else validation
        self._validation = validation.opened(settings) if validation else None
        self._output, self._save_output = output, save_output
        self._continued_file = settings.init_model if settings.traits.tool is Tool.STARSPACE else None
        self._cleanup = contextlib.ExitStack()

    @classmethod
    def of_fasttext(
        cls, objective: str, data: Given, options: Mapping[str, Any], observer: Observer, group: Group,
        validation: Given | None = None, start: ModelData | None = None,
    ) -> Self:  # fmt: skip
        if path := SPECS["init_model"].check(options.get("init_model")):
            start = _detached(files.load(path, {}).model)
        if start and not start.settings.traits.is_classifier:
            raise SettingsError("-initModel must be a model of `supervised`. Give word vectors as -pretrainedVectors.")
        if start and options.get("pretrained_vectors"):
            raise SettingsError("Give -initModel or -pretrainedVectors, not both.")
        keywords = settings_for(objective, options, start.settings if start else None)
        output, save_output = options.get("output"), options.get("save_output", False)
        run = cls(data, keywords, observer, group, validation, output, save_output, start)
        run._continued_file = path
        run.grows_for_labels = "grow_dictionary" not in options
        return run

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.close()

    def _files(self, suffix: str, settings: Settings | None, is_quantized: bool = False) -> Targets:
        """Without settings, those of a plain model."""
        if self.settings.traits.tool is Tool.STARSPACE:
            return files.with_tsv(self.settings.model, suffix, settings)
        return files.with_vec(self._output, self._save_output, suffix, "ftz" if is_quantized else "bin", settings)

    def targets(self, suffix: str = "", settings: Settings | None = None) -> Targets:
        """The files that a model with these settings, by default the run's, is saved to. A suffix names a stage."""
        return self._files(suffix, settings or self.settings)

    def check(self, other_inputs: Iterable[str] = (), is_quantized: bool = False) -> None:
        """No output may take the place of an input. A file of a plain model's is one, since it would be removed."""

        def targets(suffix: str) -> Targets:
            return {**self._files(suffix, None, is_quantized), **self._files(suffix, self.settings, is_quantized)}

        paths = [path for each in (self._data, self._validation, self._documents) if each for path in each.paths]
        check_training_run(self.settings, targets, self._group, [*paths, *other_inputs], self._continued_file)

    def read(self) -> None:
        with head_start.while_reading(self.settings):
            self.model, corpus, self.coverage = self._start()
        settings = self.model.settings
        if self._continued or self._continued_file:  # Its settings were not known to `check`.
            require_fitting_model_name(settings)
        if settings.traits.learns_words and self.model.dictionary.word_count < 2:
            raise SettingsError(f"Fewer than two words occur {settings.min_count} times. Try a smaller -minCount.")
        self._observer.read(self.model, self._data.name, sum(self._group.gather(corpus.lines)))
        validation = None
        if self._validation:
            validation = self._validation.examples_for(self.model)
            self._observer.read_validation(self._validation.name, validation.lines)
        self.examples = self._cleanup.enter_context(Examples(corpus, validation, self._group))

    def _start(self) -> Start:
        settings, data = self.settings, own_part(self._data, self._group)
        continues = self._continued or (settings.init_model and settings.traits.tool is Tool.STARSPACE)
        if settings.grow_dictionary and not continues:
            log.warning("-growDictionary has no effect without -initModel")
        if settings.mmap and not (settings.init_model or settings.resume or self.is_prepared):
            log.warning("-mmap has no effect without -initModel, -resume or a prepared corpus")
        if self._documents and (continues or not settings.idf):
            log.warning("training uses -basedoc only for a new model with -idf 1")
        if old := self._continued:
            _require_same_tool(old, settings)
            stored = old.settings.stored()
            return self._going_on(data, old.with_settings(files.merged_settings(stored, self.keywords)), stored)
        if not settings.init_model:
            self._observer.reading(self._data.name)
            if settings.idf:
                documents = self._documents and self._documents.read_with(settings)
                return from_rarity(data, settings, documents, self._group)
            return from_scratch(data, settings)
        if settings.traits.tool is Tool.FASTTEXT:
            vectors = files.load(settings.init_model, {"label": settings.label, "thread": settings.thread})
            return from_vectors(data, settings, vectors.model)
        opened = files.load(settings.init_model, self.keywords, for_training=True)
        self._observer.loaded(settings.init_model, opened)
        _require_same_tool(opened.model, settings)
        return self._going_on(data, _detached(opened.model), opened.stored)

    def _going_on(self, data: Input, old: ModelData, stored: Mapping[str, Any]) -> Start:
        old = without_idle_settings(old, stored, self.keywords)
        return from_model(data, old, grows_for_labels=self.grows_for_labels)

    def fit(self, model: ModelData, review: Review | None = None) -> None:
        check_room_to_save(model, self.targets("", model.settings), self._group)
        model = with_rarity(model, self.examples.corpus, self._group)

        def save(suffix: str) -> None:
            self.save(model, suffix)

        try:
            fit(model, self.examples, self._observer, save, review)
        except TrainingInterrupted:
            model.tables.settle()
            raise
        self._require_same_data()
        if self.keeps_model:
            with phase("fetching the tables"):
                model.tables.settle()

    def _require_same_data(self) -> None:
        if isinstance(self._data, Prepared):
            self._data.require_unchanged()

    def save(self, model: ModelData, suffix: str = "") -> Targets:
        """Returns the files that the leader writes."""
        is_quantized = isinstance(model.tables, QuantizedTables)
        targets = self._files(suffix, model.settings, is_quantized)
        if self._group.leads and targets:
            self._require_same_data()
            files.save(model, targets)
            files.remove_outdated(self._files(suffix, None, is_quantized), targets)
            self._observer.saved(targets)
        return targets

    def train(self, review: Review | None = None) -> None:
        """All stages but the last. Interfaces differ in what they save after Ctrl-C."""
        self.check()
        self.read()
        self.fit(self.model, review)
