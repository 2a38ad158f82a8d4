"""A drop-in for StarSpace's Python module. The names are StarSpace's.

Methods work in any order: one that needs a model, data or candidates loads them if `args` says where they
are, and otherwise raises an `EmbedGPUError`.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from embedgpu.config.settings import (
    READING_SETTINGS,
    SPECS,
    TABLE_SETTINGS,
    Flags,
    Settings,
    make_settings,
    only_settings,
)
from embedgpu.config.specs import NOT_NEGATIVE, suggestion
from embedgpu.console import transcript
from embedgpu.console.streams import emit
from embedgpu.console.transcript import neighbour_lines
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.evaluation.evaluator import Conditions, Rule
from embedgpu.evaluation.setup import measure, require_testable
from embedgpu.formats import files
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.index import CandidateIndex
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.queries import NumberedLines, bags_of
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.text.cells import encoded
from embedgpu.text.inputs import TextInput
from embedgpu.text.source import Source
from embedgpu.training.run import Given, Run

__all__ = ["Matrix", "args", "starSpace"]

Matrix = np.ndarray
_NOT_OFFERED = (
    "filter_by",
    "threshold",
    "all_metrics",
    "json",
    "grow_dictionary",
    "checkpoint",
    "checkpoint_interval",
    "resume",
    "distributed",
    "mmap",
    *TABLE_SETTINGS,
)
_STRUCTURAL = ("dim", "ngrams", "bucket", "share_emb", "minn", "maxn", "tokenizer")
_SPECS = {spec.flag: spec for spec in SPECS.values() if spec.name not in _NOT_OFFERED}
_COUNT = SPECS["k"]._replace(constraint=NOT_NEGATIVE)


class args:
    """Every flag as an attribute, and `isTrain`."""

    _assigned: set[str]

    def __init__(self) -> None:
        defaults = {flag: "" if spec.default is None else spec.default for flag, spec in _SPECS.items()}
        vars(self).update(defaults, isTrain=False, _assigned=set())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"args has no attribute {name!r}.{suggestion(name, [*_SPECS, 'isTrain'])}")

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name)
        vars(self)[name] = value
        self._assigned.add(name)


def _values(arguments: args, assigned_only: bool = False) -> dict[str, Any]:
    """The flags' checked values, under the names of their settings."""
    flags = vars(arguments)["_assigned"] & _SPECS.keys() if assigned_only else _SPECS
    return {_SPECS[flag].name: _SPECS[flag].check(getattr(arguments, flag)) for flag in flags}


def _adopt(arguments: args, values: Mapping[str, Any]) -> None:
    """Show a model's settings in `arguments`, without counting them as assigned."""
    for name, value in values.items():
        if value is not None and name not in _NOT_OFFERED:
            vars(arguments)[SPECS[name].flag] = value


class starSpace:
    def __init__(self, arguments: args) -> None:
        if not isinstance(arguments, args):
            raise TypeError(f"starSpace takes a starwrap.args, not {type(arguments).__name__}")
        self._args = arguments
        self._data: ModelData | None = None
        self._loaded_from: FilePath | None = None
        self._corpora: dict[Any, Corpus] = {}
        self._candidates: dict[FilePath | None, Candidates] = {}
        self._kept_predictor: Predictor | None = None
        self._index: CandidateIndex | None = None

    def init(self) -> None:
        path, given = self._required("trainFile"), only_settings(_values(self._args, assigned_only=True))
        run = Run(Given(path), given | {"init_model": None}, observer=transcript.Transcript(self._flags()))
        run.read()
        _adopt(self._args, run.keywords | {"batch_size": run.model.settings.batch_size})  # It may follow the data.
        self._use(run.model)
        self._corpora[_corpus_key(path, run.settings)] = run.examples.corpus
        if run.settings.validation_file and run.examples.validation:
            self._corpora[_corpus_key(run.settings.validation_file, run.settings)] = run.examples.validation

    def initFromSavedModel(self, path: FilePath) -> None:
        self._load(path)
        if self._args.basedoc or not self._model().settings.label_doc:
            self.loadBaseDocs()

    def initFromTsv(self, path: FilePath) -> None:
        self._load(path)

    def train(self) -> None:
        if self._data is None:
            self.init()
        model, path = self._model().for_training(), self._required("trainFile")
        settings = model.settings
        # Only -saveEveryEpoch writes to args.model. The script saves the finished model itself.
        keywords = vars(settings) | {"init_model": None, "model": settings.model if settings.save_every_epoch else None}
        validation = settings.validation_file
        with Run(keywords=keywords, observer=transcript.Transcript(self._flags())) as run:
            run.check([os.fspath(path)])
            run.use(self._examples(path), self._examples(validation) if validation else None)
            try:
                run.fit(model)
            except KeyboardInterrupt:
                self._data = model
                raise
        self._data = model

    def evaluate(self) -> None:
        flags, model = self._flags(), self._model()
        require_testable(model.settings)
        if flags.prediction_file:
            atomic.check_output(flags.prediction_file, [flags.test_file, flags.basedoc, self._loaded_from])
        conditions = Conditions(flags.k, -np.inf, flags.prediction_file, flags.exclude_lhs, flags.exclude_input)
        corpus = self._examples(self._required("testFile"), for_testing=True)
        self.loadBaseDocs()
        (tally,) = measure(self._predictor(), corpus, [Rule.STARSPACE], conditions, basedoc=self._current_candidates())
        transcript.metrics(tally.metrics())

    def loadBaseDocs(self) -> None:
        self._candidates.clear()
        transcript.candidates(self._current_candidates(), self._args.basedoc)

    def getDocVector(self, text: str | bytes, sep: str | bytes) -> Matrix:
        return self._predictor().vectors(self._bag(text, sep))

    def nearestNeighbor(self, text: str | bytes, k: int) -> None:
        (scored,) = self._predictor().neighbours(self._bag(text, " "), _COUNT.check(k))
        emit(neighbour_lines(self._model(), scored))

    def predictTags(self, text: str | bytes, k: int) -> dict[str, float]:
        self._args.K = k = _COUNT.check(k)
        dictionary, candidates = self._model().dictionary, self._current_candidates()
        tags: dict[str, float] = {}
        predictor = self._predictor()
        if not self._index or self._index.candidates is not candidates or self._index.model is not predictor.model:
            self._index = CandidateIndex(predictor.model, candidates).as_peers_answer()
        for index, score in next(predictor.best(self._index, self._bag(text, " "), k)):
            rows = [row for row in candidates.bags.rows(index) if row < len(dictionary)]
            tags.setdefault(
                dictionary.symbols.at(rows[0]).decode(errors="surrogateescape") if rows else "__label_unk", score
            )
        return tags

    def saveModel(self, path: FilePath) -> None:
        """As in StarSpace, a model that its format can hold is written so under any name but `.safetensors`."""
        settings = self._model().settings
        if files.Format.STARSPACE.obstacle(settings):
            self._save(path, files.Format.chosen("auto", path, settings))
        else:
            kind = files.Format.for_path(path, settings)
            self._save(path, kind if kind.is_complete else files.Format.STARSPACE)

    def saveModelTsv(self, path: FilePath) -> None:
        self._save(path, files.Format.TSV)

    def _save(self, path: FilePath, kind: files.Format) -> None:
        model = self._model()
        atomic.check_output(path)
        files.warn_of_omissions({path: kind}, model.settings)
        files.save(model, {path: kind})
        transcript.saved({path: kind})

    def _flags(self) -> Flags:
        return Flags(**_values(self._args))

    def _required(self, flag: str) -> FilePath:
        path = getattr(self._args, flag)
        if not path:
            raise SettingsError(f"Set args.{flag} first.")
        return path

    def _use(self, model: ModelData) -> None:
        self._data = model
        self._corpora.clear()
        self._candidates.clear()

    def _model(self) -> ModelData:
        """The model with the present `args`, except for those that shape its tables."""
        if self._data is None:
            raise SettingsError("There is no model yet. Call init(), initFromSavedModel() or initFromTsv() first.")
        fixed = {name: value for name, value in self._data.settings.stored().items() if name in _STRUCTURAL}
        return self._data.with_settings(make_settings(only_settings(_values(self._args)) | fixed | {"spm_model": None}))

    def _load(self, path: FilePath) -> None:
        flags, previous = self._flags(), self._data
        given = only_settings(_values(self._args, assigned_only=True))
        opened = transcript.load_model(path, given, flags.verbose, for_training=True)
        model = opened.model
        if model.settings.traits.is_fasttext:
            raise SettingsError(f"'{path}' is a fastText model, which starwrap does not serve. Use embedgpu.load.")
        # Scripts load a binary model and then its TSV. What the TSV lacks is kept from the binary.
        if previous and not opened.format.is_complete and _is_tsv_of(model, previous):
            rows, model = model.tables.lhs[: len(model.dictionary)], previous.for_training()
            model.tables.lhs[: len(rows)] = rows
        else:
            if not (flags.train_file and self._args.isTrain):
                files.require_all_rows(path, opened)
            _adopt(self._args, model.settings.stored())
        self._use(model)
        self._loaded_from = path
        data = flags.train_file if self._args.isTrain else flags.test_file
        if data:
            self._examples(data)

    def _examples(self, path: FilePath, for_testing: bool = False) -> Corpus:
        model = self._model()
        model = model.for_testing() if for_testing and model.settings.maxn else model
        key = _corpus_key(path, model.settings)
        if key not in self._corpora:
            self._corpora[key] = transcript.load_examples(TextInput.at(path, model.settings), model)
        return self._corpora[key]

    def _current_candidates(self) -> Candidates:
        basedoc = self._args.basedoc or None
        if basedoc not in self._candidates:
            self._candidates[basedoc] = Candidates.of(self._model(), basedoc)
        return self._candidates[basedoc]

    def _predictor(self) -> Predictor:
        """It is kept until the model or a setting changes."""
        model, kept = self._model(), self._kept_predictor
        if not (kept and kept.model.tables is model.tables and kept.model.settings == model.settings):
            kept = self._kept_predictor = Predictor(model)
        return kept

    def _bag(self, text: str | bytes, separators: str | bytes) -> Bags:
        line, breaks = encoded(text), encoded(separators)
        model = self._model()
        breaks += b"\n" if model.dictionary.spelling.carriage_returns else b"\r\n"
        if b" " not in breaks:  # No symbol holds a space, so a token with one must stay unknown.
            line = line.replace(b" ", b"\x1f")
        line = line.translate(bytes.maketrans(breaks, b" " * len(breaks)))
        return bags_of(NumberedLines([line], "the text", 1), model, tab_separates=False)


def _corpus_key(path: FilePath, settings: Settings) -> tuple[Any, ...]:
    return Source.examples(path, settings), *(getattr(settings, name) for name in READING_SETTINGS)


def _is_tsv_of(text: ModelData, binary: ModelData) -> bool:
    return text.settings.dim == binary.settings.dim and text.dictionary.has_same_symbols(binary.dictionary)
