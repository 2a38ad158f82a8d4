"""What a user asks `tune` for: the data, the keywords that are fixed, and the metric."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from embedgpu.config.fasttext import SupervisedOptions
from embedgpu.config.settings import SPECS
from embedgpu.config.specs import Spec, show, specs_of
from embedgpu.core.model_data import ModelData
from embedgpu.distributed.group import Group
from embedgpu.errors import SettingsError
from embedgpu.inference.metrics import Metrics
from embedgpu.text.source import Source, joined
from embedgpu.training.observer import Observer
from embedgpu.training.run import Given, Run

# They steer one run's course, or keep its stages.
_REFUSED = ["checkpoint", "checkpoint_interval", "resume", "distributed", "save_every_epoch", "save_temp_model"]
_REFUSED += ["keep_best", "validation_patience", "max_train_time"]
_AT_K = {"precision": "precision_at_k", "recall": "mean_recall_at_k", "ndcg": "ndcg_at_k"}


class Metric(NamedTuple):
    name: str
    field: str  # Of `Metrics`.
    k: int = 0  # The candidates that must be listed for it.

    @classmethod
    def named(cls, name: str) -> "Metric":
        kind, _, k = str(name).lower().partition("@")
        if (kind, k) == ("mrr", "") or (kind == "hit" and k in ("1", "10", "20", "50")):
            return cls(name, f"hit_at_{k}" if k else "mrr")
        if kind in _AT_K and re.fullmatch(r"[1-9][0-9]{0,5}", k):
            return cls(name, _AT_K[kind], int(k))
        raise SettingsError(
            f"The metric must be mrr, hit@1, hit@10, hit@20, hit@50, precision@K, recall@K or ndcg@K, not {name!r}."
        )

    def of(self, metrics: Metrics) -> float:
        if (value := getattr(metrics, self.field)) is None:
            raise SettingsError(f"{self.name} needs the held-out answers to be among the candidates. Use mrr.")
        return value


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def rereadable(data: Any) -> Any:
    """A pipe or an iterator can be read only once, so its lines are kept."""
    if _is_path(data) and (data == "-" or Path(data).is_fifo() or Path(data).is_char_device()):
        return [line for block in Source.single(data).blocks() for line in joined(block).split(b"\n")[:-1]]
    return list(data) if isinstance(data, Iterator) else data


class Task:
    def __init__(
        self, objective: str, data: Given, validation: Given | None, fixed: Mapping[str, Any], filter_by: Any = (),
        basedoc: Any = None, start: ModelData | None = None,
    ) -> None:  # fmt: skip
        """`start` is a model in memory to continue."""
        self.objective, self.fixed, self._start, self._named_data = objective, dict(fixed), start, data
        for name in _REFUSED:
            if self.fixed.pop(name, SPECS[name].default) != SPECS[name].default:
                raise SettingsError(f"tune does not take -{SPECS[name].flag}. Add it to the command that tune prints.")
        if path := self.fixed.pop("validation_file", None):
            if validation:
                raise SettingsError("Give validation_file or validation_data, not both.")
            validation = Given(path)
        if basedoc is not None and objective != "starspace":
            raise SettingsError("A fastText model is tested on its labels, and takes no basedoc.")
        known = [filter_by] if _is_path(filter_by) else list(filter_by)
        inputs: list[Any] = [data.data, validation and validation.data, basedoc, *known]
        self.paths = [os.fspath(each) for each in inputs if _is_path(each)]
        if self.paths.count("-") > 1:
            raise SettingsError("Standard input can be read only once. Give files for the other inputs.")
        self.data, self.basedoc = Given(*map(rereadable, data)), rereadable(basedoc)
        self.validation = validation and Given(*map(rereadable, validation))
        self.known = [Given(rereadable(each)) for each in known]

    @property
    def specs(self) -> dict[str, Spec]:
        return SPECS if self.objective == "starspace" else specs_of(SupervisedOptions)

    @property
    def continues(self) -> bool:
        return bool(self._start or self.fixed.get("init_model"))

    def run(self, chosen: Mapping[str, Any], observer: Observer) -> Run:
        """The run that the plain command would make."""
        keywords = dict(chosen) | self.fixed
        if self.objective != "starspace":
            return Run.of_fasttext(self.objective, self.data, keywords, observer, Group(), start=self._start)
        basedoc = self.basedoc if keywords.get("idf") else None
        return Run(self.data, keywords, observer, start=self._start, basedoc=basedoc)

    def command(self, keywords: Mapping[str, Any]) -> str:
        """For data in memory, it is a call in Python."""
        (data, labels, weights), is_train = self._named_data, self.objective == "starspace"
        name = "train" if is_train else self.objective
        inputs = {"labels": labels, "sample_weight": weights, "init_model": self._start}
        inputs["basedoc"] = self.basedoc if keywords.get("idf") else None
        inputs = {key: value for key, value in inputs.items() if value is not None}
        if not all(map(_is_path, [data, *inputs.values()])):
            shown = {key: repr(os.fspath(value)) if _is_path(value) else key for key, value in inputs.items()}
            arguments = [f"{key}={text}" for key, text in (shown | {k: repr(v) for k, v in keywords.items()}).items()]
            return f"embedgpu.{name}({', '.join(['data'] * (data is not None) + arguments)})"
        words = ["embedgpu", name, "-trainFile" if is_train else "-input", os.fspath(data)]
        for key, value in (inputs | dict(keywords)).items():
            flag, text = f"-{self.specs[key].flag}", repr(value) if isinstance(value, float) else show(value)
            words += [flag] * value if key == "save_output" else [flag, text]
        return shlex.join(words)
