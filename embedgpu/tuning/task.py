"""What a user asks `tune` for: the data, the keywords that are fixed, and the model's size."""

import contextlib
import functools
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from embedgpu.config.fasttext import SWITCHES, QuantizeOptions, SupervisedOptions, in_bytes
from embedgpu.config.objectives import OBJECTIVES
from embedgpu.config.settings import SPECS, TABLE_SETTINGS, FastTextSettings, Settings, only_table_settings
from embedgpu.config.specs import Spec, show, specs_of
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import CODES
from embedgpu.errors import DataError, SettingsError
from embedgpu.formats.names import settings_within
from embedgpu.quantization.plan import fits_ftz
from embedgpu.text.cells import Items
from embedgpu.text.collection import examples_at
from embedgpu.text.in_memory import as_input
from embedgpu.text.input_files import is_path, is_pipe, names_files, parse_input, spelled_input
from embedgpu.text.source import Source, joined
from embedgpu.training.observer import Observer
from embedgpu.training.run import Given, Run
from embedgpu.tuning.shrinking import quantized

# They steer one run's course, or keep its stages.
_REFUSED = ["checkpoint", "checkpoint_interval", "resume", "distributed", "save_every_epoch", "save_temp_model"]
_REFUSED += ["keep_best", "validation_patience", "max_train_time"]
_SHAPING_LINES = {*TABLE_SETTINGS, "lines", "file_format", "train_mode", "compress_file", "num_gz_file"}


def _as_flags(keywords: Mapping[str, Any], specs: Mapping[str, Spec]) -> list[str]:
    words = []
    for key, value in keywords.items():
        flag, text = specs[key].flag, repr(value) if isinstance(value, float) else show(value)
        if flag not in SWITCHES:
            words += [f"-{flag}", text]
        elif value:
            words.append(f"-{flag}")
    return words


def _call(function: str, arguments: list[str], keywords: Mapping[str, Any]) -> str:
    return f"embedgpu.{function}({', '.join(arguments + [f'{key}={value!r}' for key, value in keywords.items()])})"


def _argument(name: str, data: Any) -> str:
    """In a printed call, a name stands for data in memory."""
    return repr(os.fspath(data)) if is_path(data) else name


def _lines_of(source: Source) -> list[bytes]:
    return [line for block in source.blocks() for line in joined(block).split(b"\n")[:-1]]


def _rereadable(data: Any, settings: Settings, holds_examples: bool = True) -> Any:
    """A pipe or an iterator can be read only once, so its lines are kept."""
    if names_files(data) and any(is_pipe(part.path) for part in parse_input(data)):
        return _lines_of(examples_at(data, settings) if holds_examples else Source.single(data).read_with(settings))
    return list(data) if isinstance(data, Iterator) else data


def _as_one_path(data: Any) -> Any:
    """A dictionary from labels to paths as a command takes it, if that means the same."""
    if names_files(data) and not is_path(data):
        with contextlib.suppress(DataError):
            if parse_input(spelled_input(data)) == parse_input(data):
                return spelled_input(data)
    return data


class Task:
    def __init__(
        self, objective: str, data: Given, validation: Given | None, fixed: Mapping[str, Any], filter_by: Any = (),
        basedoc: Any = None, start: ModelData | None = None, model_size: int | str | None = None,
    ) -> None:  # fmt: skip
        """`start` is a model in memory to continue."""
        self.objective, self.traits = objective, OBJECTIVES[objective]
        self.fixed, self._start, self._named_data = dict(fixed), start, data
        for name in _REFUSED:
            if self.fixed.pop(name, SPECS[name].default) != SPECS[name].default:
                raise SettingsError(f"tune does not take -{SPECS[name].flag}. Add it to the command that tune prints.")
        self.model_size = None if model_size is None else in_bytes(model_size)
        self._coding = QuantizeOptions(dsub=self.fixed.pop("dsub", QuantizeOptions.dsub))
        if self.model_size is not None and self.traits.is_classifier:  # fastText can then load it.
            self.fixed.setdefault("tokenizer", "space")
        if self.model_size is not None and (basedoc is not None or self.fixed.get("file_format") == "labelDoc"):
            raise SettingsError("tune sets a size only for a model that ranks its labels. Tune, and then `quantize`.")
        if self.fixed.get("model") and not (start or self.fixed.get("init_model")):  # The winner must fit its name.
            self.fixed = settings_within(self.fixed["model"]) | self.fixed
        if path := self.fixed.pop("validation_file", None):
            validation = Given(path)
        if basedoc is not None and self.traits.is_fasttext:
            raise SettingsError("A fastText model is tested on its labels, and takes no basedoc.")
        known = [filter_by] if is_path(filter_by) else list(filter_by)
        settings = self._reading_settings()
        examples = [data.data, validation and validation.data, *known]
        self.inputs = [as_input(each, None, None, settings) for each in examples if names_files(each)]
        self.paths = [path for each in self.inputs for path in each.paths]
        self.paths += [os.fspath(basedoc)] if is_path(basedoc) else []
        if self.paths.count("-") > 1:
            raise SettingsError("Standard input can be read only once. Give files for the other inputs.")
        rereadable = functools.partial(_rereadable, settings=settings)
        self.data, self.basedoc = Given(*map(rereadable, data)), rereadable(basedoc, holds_examples=False)
        self.validation = validation and Given(*map(rereadable, validation))
        self.known = [Given(rereadable(each)) for each in known]
        is_labelled = self.traits.is_classifier and self.data.labels is not None
        self.has_texts_without_label = is_labelled and bool(Items.of(self.data.labels).are_none.any())
        if self.has_texts_without_label and not self.continues:  # No other loss learns from them.
            self.fixed.setdefault("loss", "ova")

    def _reading_settings(self) -> Settings:
        """Those that decide which files an input has, and what its lines are."""
        given = {name: value for name, value in self.fixed.items() if name in _SHAPING_LINES}
        declaration = FastTextSettings if self.traits.is_fasttext else Settings
        return declaration(**given, label=self.fixed.get("label", Settings.label))

    @property
    def specs(self) -> dict[str, Spec]:
        return specs_of(SupervisedOptions) if self.traits.is_fasttext else SPECS

    @property
    def continues(self) -> bool:
        return bool(self._start or self.fixed.get("init_model"))

    def run(self, chosen: Mapping[str, Any], observer: Observer) -> Run:
        """The run that the plain command would make."""
        keywords = dict(chosen) | self.fixed
        basedoc = self.basedoc if keywords.get("idf") else None
        return Run(self.data, keywords, objective=self.objective, basedoc=basedoc, start=self._start, observer=observer)

    def _quantizing(self, model: ModelData) -> QuantizeOptions:
        """fastText's way of pruning needs retraining to be good, and the other does not."""
        same = {name: getattr(model.settings, name) for name in ("thread", "seed", "device", "deterministic")}
        options = replace(self._coding, size=str(self.model_size), **same)
        if not fits_ftz(model.settings):
            return options
        epoch, lr, has_many_labels = model.settings.epoch, model.settings.lr, model.dictionary.label_count >= CODES
        return replace(options, qnorm=True, qout=has_many_labels, retrain=True, epoch=epoch, lr=lr)

    def finished(self, model: ModelData, corpus: Corpus, observer: Observer) -> ModelData:
        """Quantised, if a size is asked for."""
        if self.model_size is None:
            return model
        return quantized(model, self._quantizing(model), corpus, observer)

    def command(self, keywords: Mapping[str, Any], model: ModelData) -> str:
        """For data in memory, it is a call in Python. So it is for a quantised model that has no file."""
        data, labels, weights = self._named_data
        data = _as_one_path(data)
        name, data_flag = (self.objective, "-input") if self.traits.is_fasttext else ("train", "-trainFile")
        inputs = {"labels": labels, "sample_weight": weights, "init_model": self._start}
        inputs["basedoc"] = self.basedoc if keywords.get("idf") else None
        inputs = {key: value for key, value in inputs.items() if value is not None}
        specs, saved = specs_of(QuantizeOptions), keywords.get("output") or keywords.get("model")
        options = vars(self._quantizing(model)) if self.model_size else {}
        options = {key: value for key, value in options.items() if value != specs[key].default}
        if options.get("retrain"):
            options, specs = options | only_table_settings(keywords), SPECS | specs
        if not all(map(is_path, [data, *inputs.values()])) or (options and not saved):
            texts = [] if data is None else [_argument("data", data)]
            named = [f"{key}={_argument(key, value)}" for key, value in inputs.items()]
            call = _call(name, [*texts, *named], keywords)
            again = [each for each in (*texts, *named) if not each.startswith("init_model") and options.get("retrain")]
            return _call("quantize", [call, *again], options) if options else call
        source = [data_flag, os.fspath(data)]
        commands = [["embedgpu", name, *source, *_as_flags(inputs | dict(keywords), self.specs)]]
        if options:
            model_named = ["-output", saved] if self.traits.is_fasttext else [saved]
            again = source if options.get("retrain") else []
            commands.append(["embedgpu", "quantize", *again, *model_named, *_as_flags(options, specs)])
        return " && ".join(map(shlex.join, commands))
