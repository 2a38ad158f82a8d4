"""What a user asks `tune` for: the data, the keywords that are fixed, and the model's size."""

import functools
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from embedgpu.config.fasttext import SWITCHES, QuantizeOptions, SupervisedOptions, in_bytes
from embedgpu.config.objectives import OBJECTIVES
from embedgpu.config.settings import SPECS, Settings
from embedgpu.config.specs import Spec, show, specs_of
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import CODES
from embedgpu.errors import SettingsError
from embedgpu.formats.names import settings_within
from embedgpu.quantization.plan import fits_ftz
from embedgpu.text.cells import Items
from embedgpu.text.source import Source, joined
from embedgpu.training.observer import Observer
from embedgpu.training.run import Given, Run
from embedgpu.tuning.shrinking import quantized

# They steer one run's course, or keep its stages.
_REFUSED = ["checkpoint", "checkpoint_interval", "resume", "distributed", "save_every_epoch", "save_temp_model"]
_REFUSED += ["keep_best", "validation_patience", "max_train_time"]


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


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _argument(name: str, data: Any) -> str:
    """In a printed call, a name stands for data in memory."""
    return repr(os.fspath(data)) if _is_path(data) else name


def _rereadable(data: Any, settings: Settings) -> Any:
    """A pipe or an iterator can be read only once, so its lines are kept."""
    if _is_path(data) and (data == "-" or Path(data).is_fifo() or Path(data).is_char_device()):
        blocks = Source.single(data).read_with(settings).blocks()
        return [line for block in blocks for line in joined(block).split(b"\n")[:-1]]
    return list(data) if isinstance(data, Iterator) else data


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
        known = [filter_by] if _is_path(filter_by) else list(filter_by)
        inputs: list[Any] = [data.data, validation and validation.data, basedoc, *known]
        self.paths = [os.fspath(each) for each in inputs if _is_path(each)]
        if self.paths.count("-") > 1:
            raise SettingsError("Standard input can be read only once. Give files for the other inputs.")
        rereadable = functools.partial(_rereadable, settings=Settings(lines=self.fixed.get("lines", False)))
        self.data, self.basedoc = Given(*map(rereadable, data)), rereadable(basedoc)
        self.validation = validation and Given(*map(rereadable, validation))
        self.known = [Given(rereadable(each)) for each in known]
        is_labelled = self.traits.is_classifier and self.data.labels is not None
        self.has_texts_without_label = is_labelled and bool(Items.of(self.data.labels).are_none.any())
        if self.has_texts_without_label and not self.continues:  # No other loss learns from them.
            self.fixed.setdefault("loss", "ova")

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
        name, data_flag = (self.objective, "-input") if self.traits.is_fasttext else ("train", "-trainFile")
        inputs = {"labels": labels, "sample_weight": weights, "init_model": self._start}
        inputs["basedoc"] = self.basedoc if keywords.get("idf") else None
        inputs = {key: value for key, value in inputs.items() if value is not None}
        specs, saved = specs_of(QuantizeOptions), keywords.get("output") or keywords.get("model")
        options = vars(self._quantizing(model)) if self.model_size else {}
        options = {key: value for key, value in options.items() if value != specs[key].default}
        if not all(map(_is_path, [data, *inputs.values()])) or (options and not saved):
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
