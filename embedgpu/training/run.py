"""A training run, for every objective and every interface.

Its stages are `check`, `read`, `fit` and `save`. After one `read`, or `use` of a corpus that was read elsewhere, `fit`
can train any number of models that have the same dictionary, and the corpus stays on the device between them.
"""

import contextlib
import copy
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from embedgpu.config.fasttext import settings_for
from embedgpu.config.objectives import OBJECTIVES
from embedgpu.config.settings import SPECS, FastTextSettings, Settings, make_settings
from embedgpu.core.corpus import Corpus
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
from embedgpu.tabular.opening import is_frame
from embedgpu.text.in_memory import as_input, as_source
from embedgpu.text.input_files import names_files
from embedgpu.text.inputs import Input, warn_of_idle_table_settings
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
    with_suitable_batch,
    without_idle_settings,
)
from embedgpu.training.vocabulary import own_part

log = logging.getLogger("embedgpu")


class Given(NamedTuple):
    """Data as a user gives it: files, a data frame, lines, or texts with their labels."""

    data: Any = None
    labels: Any = None
    sample_weight: Any = None

    @property
    def is_written_as_lines(self) -> bool:
        """Whether it may be a table or have labelled paths, which become lines in the format of some settings."""
        return self.labels is None and (names_files(self.data) or is_frame(self.data))

    def opened(self, settings: Settings) -> Input:
        return as_input(self.data, self.labels, self.sample_weight, settings)


_NO_LINES = Given(())


def _detached(loaded: ModelData) -> ModelData:
    """With its own dictionary, a model that is trained further needs nothing of the file."""
    return replace(loaded, dictionary=copy.deepcopy(loaded.dictionary))


def _continued_classifier(options: Mapping[str, Any], start: ModelData | None) -> ModelData | None:
    """It is loaded before anything else, since its settings are the defaults of fastText's options."""
    path = SPECS["init_model"].check(options.get("init_model"))
    if path:
        start = _detached(files.load(path, {}).model)
    if start and not start.settings.traits.is_classifier:
        raise SettingsError("-initModel must be a model of `supervised`. Give word vectors as -pretrainedVectors.")
    if start and options.get("pretrained_vectors"):
        raise SettingsError("Give -initModel or -pretrainedVectors, not both.")
    return start


class Run(contextlib.AbstractContextManager):
    """In a group, every process makes the same calls. Each reads its part, and the leader reports and saves."""

    model: ModelData  # These come from `read`.
    coverage: Coverage | None
    examples: Examples

    def __init__(
        self, data: Given = _NO_LINES, keywords: Mapping[str, Any] | None = None, *, objective: str = "starspace",
        validation: Given | None = None, basedoc: FilePath | Iterable[str] | None = None,
        start: ModelData | None = None, grows_for_labels: bool = True, observer: Observer | None = None,
        group: Group | None = None,
    ) -> None:  # fmt: skip
        """`keywords` are the explicit flags of the objective's command, in snake_case. `basedoc` serves -idf.

        `start` is a model in memory to continue, in the place of -initModel. With `grows_for_labels`, the data's new
        labels are added to a continued model unless -growDictionary is given, so that no class is lost unasked.
        They always are if the model has a tokenizer and no labels yet.
        """
        self._group = group = group or Group()
        self._observer = observer if observer and group.leads else Observer()
        self._cleanup = contextlib.ExitStack()
        keywords = dict(keywords or {})
        self._grows_for_labels, self._growth_is_given = grows_for_labels, "grow_dictionary" in keywords
        if OBJECTIVES[objective].is_fasttext:
            start = _continued_classifier(keywords, start)
            keywords = settings_for(objective, keywords, start.settings if start else None)
        self._continued = start
        self._inherits_batch = False  # From a model that also took its negatives from the batch.
        if group.neighbours > 1:
            wanted = SPECS["thread"].check(keywords.get("thread", Settings.thread))
            keywords["thread"] = min(wanted, max(1, available_cores() // group.neighbours))
        self.is_prepared = data.labels is None and data.sample_weight is None and is_prepared(data.data)
        prepared = Prepared(data.data) if self.is_prepared else None
        self.keywords = prepared.complete(keywords) if prepared else keywords
        self.settings = settings = make_settings(self.keywords)
        self._given = data, Given(settings.validation_file) if settings.validation_file else validation
        self._data: Input = prepared or data.opened(settings)
        self._validation = self._given[1].opened(settings) if self._given[1] else None
        self._documents = None if basedoc is None else as_source(basedoc, "basedoc")

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.close()

    def _targets(self, settings: Settings | None, suffix: str = "", is_quantized: bool = False) -> Targets:
        """The files for a model with these settings, or without any for a plain one. A suffix names a stage."""
        if isinstance(self.settings, FastTextSettings):
            ending = "ftz" if is_quantized else "bin"
            return files.with_vec(self.settings.output, self.settings.save_output, suffix, ending, settings)
        return files.with_tsv(self.settings.model, suffix, settings, is_quantized=is_quantized and bool(settings))

    def check(self, other_paths: Iterable[str] = (), is_quantized: bool = False, others: Sequence[Input] = ()) -> None:
        """No output may take the place of an input. A file of a plain model's is one, since it would be removed.

        `others` are examples that the caller reads itself.
        """

        def targets(suffix: str) -> Targets:
            return {**self._targets(None, suffix, is_quantized), **self._targets(self.settings, suffix, is_quantized)}

        if is_quantized and self.settings.model:
            files.Format.chosen("auto", self.settings.model, self.settings, is_quantized=True)
        paths = [path for each in (self._data, self._validation, self._documents) if each for path in each.paths]
        check_training_run(self.settings, targets, self._group, [*paths, *other_paths])
        warn_of_idle_table_settings(self.settings, [*filter(None, [self._data, self._validation]), *others])

    def read(self) -> None:
        """Read the data, and make or load the model that training starts from."""
        with head_start.while_reading(self.settings, self._group.local_rank):
            self.model, corpus, self.coverage = self._start()
        settings = self.model.settings
        if settings.ranks_within_batch and "batch_size" not in self.keywords and not self._inherits_batch:
            self.model = with_suitable_batch(self.model, corpus, self._group)
        if self._continued or settings.init_model:  # Its settings were not known to `check`.
            require_fitting_model_name(settings)
        if settings.traits.learns_words and self.model.dictionary.word_count < 2:
            raise SettingsError(f"Fewer than two words occur {settings.min_count} times. Try a smaller -minCount.")
        self._observer.read(self.model, self._data.name, sum(self._group.gather(corpus.lines)))
        validation = None
        if self._validation:
            validation = self._validation.examples_for(self.model)
            self._observer.read_validation(self._validation.name, validation.lines)
        self.use(corpus, validation)

    def use(self, corpus: Corpus, validation: Corpus | None = None, **of_examples: Any) -> None:
        """From now on, train on these examples. The keywords are those of `Examples`."""
        self._cleanup.close()
        self.examples = self._cleanup.enter_context(Examples(corpus, validation, self._group, **of_examples))

    def _start(self) -> Start:
        settings = self.settings
        continues = self._continued or settings.init_model
        if settings.grow_dictionary and not continues:
            log.warning("-growDictionary has no effect without -initModel")
        if settings.mmap and not (settings.init_model or settings.resume or self.is_prepared):
            log.warning("-mmap has no effect without -initModel, -resume or a prepared corpus")
        if self._documents and (continues or not settings.idf):
            log.warning("training uses -basedoc only for a new model with -idf 1")
        if continues:
            old = self._model_to_continue()
            self._reopen(old.settings)
            is_static = old.dictionary.spelling.tokenizer is not None and not old.dictionary.label_count
            grows = (self._grows_for_labels or is_static) and not self._growth_is_given
            return from_model(own_part(self._data, self._group), old, grows_for_labels=grows)
        data = own_part(self._data, self._group)
        if isinstance(settings, FastTextSettings) and settings.pretrained_vectors:
            vectors = files.load(settings.pretrained_vectors, {"label": settings.label, "thread": settings.thread})
            return from_vectors(data, settings, vectors.model)
        self._observer.reading(self._data.name)
        if settings.idf:
            documents = self._documents and self._documents.read_with(settings)
            return from_rarity(data, settings, documents, self._group)
        return from_scratch(data, settings)

    def _reopen(self, settings: Settings) -> None:
        """A table's lines are written in the format of the model that is continued, which was not known at first."""
        data, validation = self._given
        if data.is_written_as_lines and not self.is_prepared:
            self._data = data.opened(settings)
        if validation and validation.is_written_as_lines:
            self._validation = validation.opened(settings)

    def _model_to_continue(self) -> ModelData:
        """With the run's explicit settings."""
        old, path = self._continued, self.settings.init_model
        if old:
            stored = old.settings.stored()
        else:
            assert path
            opened = files.load(path, self.keywords, for_training=True)
            self._observer.loaded(path, opened)
            old, stored = _detached(opened.model), opened.stored
        if old.settings.traits.tool is not self.settings.traits.tool:
            raise SettingsError(
                "StarSpace's training cannot continue a fastText model. Start from its word vectors: give -initModel "
                "its .vec file, which `embedgpu export` writes."
            )
        if self._continued:  # Loading has done this for a file.
            old = old.with_settings(files.merged_settings(stored, self.keywords, old.dictionary))
            old = replace(old, dictionary=old.dictionary.with_label_prefix(stored["label"], old.settings.label))
        self._inherits_batch = make_settings(stored).ranks_within_batch
        return without_idle_settings(old, stored, self.keywords)

    def fit(
        self, model: ModelData, review: Review | None = None, *, observer: Observer | None = None, fetch: bool = True,
        review_interval: int = 1,
    ) -> None:  # fmt: skip
        """Train the model's tables in place. `review` sees each `review_interval`-th epoch, and can stop the run.

        `observer` takes the place of the run's. Without `fetch`, the tables stay on a GPU until they are read.
        """
        check_room_to_save(model, self._targets(model.settings), self._group)
        model = with_rarity(model, self.examples.corpus, self._group)
        try:
            save = functools.partial(self.save, model)
            fit(model, self.examples, observer or self._observer, save, review, review_interval)
        except TrainingInterrupted:
            model.tables.settle()
            raise
        self._require_same_data()
        if fetch:
            with phase("fetching the tables"):
                model.tables.settle()

    def _require_same_data(self) -> None:
        if isinstance(self._data, Prepared):
            self._data.require_unchanged()

    def save(self, model: ModelData, suffix: str = "") -> Targets:
        """Returns the files that the leader writes."""
        is_quantized = isinstance(model.tables, QuantizedTables)
        targets = self._targets(model.settings, suffix, is_quantized)
        if self._group.leads and targets:
            self._require_same_data()
            files.save(model, targets)
            files.remove_outdated(self._targets(None, suffix, is_quantized), targets)
            self._observer.saved(targets)
        return targets

    def train(self, review: Review | None = None, *, fetch: bool = True) -> None:
        """All stages but the last. Interfaces differ in what they save after Ctrl-C."""
        self.check()
        self.read()
        self.fit(self.model, review, fetch=fetch)
