"""fastText's keywords for training, and what a model says of them."""

import enum
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

import embedgpu
from embedgpu.config.fasttext import (
    FASTTEXT_QUANTIZING,
    OPTIONS,
    AutotuneFlags,
    Options,
    QuantizeOptions,
    as_options,
    command_specs,
)
from embedgpu.config.specs import check_fields, warn_of_idle
from embedgpu.core.quantized import Coded, QuantizedTables
from embedgpu.formats.files import Format, Opened

loss_name = enum.Enum("loss_name", ["hs", "ns", "softmax", "ova"])
model_name = enum.Enum("model_name", ["cbow", "skipgram", "supervised"])

# In the order in which they can be given without their names.
COMMON = ["lr", "dim", "ws", "epoch", "minCount", "minCountLabel", "minn", "maxn", "neg", "wordNgrams", "loss"]
COMMON += ["bucket", "thread", "lrUpdateRate", "t", "label", "verbose", "pretrainedVectors"]
_AUTOTUNE = {
    "autotuneValidationFile": "autotune_validation",
    "autotuneMetric": "autotune_metric",
    "autotunePredictions": "autotune_predictions",
    "autotuneDuration": "autotune_duration",
    "autotuneModelSize": "autotune_modelsize",
}
_OURS = ["device", "deterministic", "field"]
SUPERVISED = ["input", *COMMON, "seed", *_AUTOTUNE, *_OURS, "labelField", "labelSep"]
UNSUPERVISED = ["input", "model", *COMMON, "seed", *_OURS]
_OPTION_OF = {spec.flag: name for name, spec in command_specs("supervised").items()} | _AUTOTUNE
_OTHER_NAMES = {_OPTION_OF[flag]: flag for flag in ("minCount", "wordNgrams", "lrUpdateRate", "pretrainedVectors")}
_OTHER_NAMES |= {"label_prefix": "label", "label_field": "labelField", "label_sep": "labelSep"}
PATHS = "input", "pretrainedVectors", "autotuneValidationFile"
_QUANTIZING = "cutoff", "dsub", "qnorm", "qout", "retrain"


class Args(types.SimpleNamespace):
    """What `getArgs` gives: a copy, with every field of fastText's."""

    def setManual(self, name: str) -> None:
        """In fastText it keeps autotune from changing a field. No search starts from a copy, so it changes nothing."""


def named(names: list[str], values: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for spelled, value in (*zip(names, values, strict=False), *keywords.items()):
        name = _OTHER_NAMES.get(spelled, spelled)
        if name not in names:
            raise TypeError(f"unexpected keyword argument '{name}'")
        if name in given:
            raise TypeError(f"multiple values for argument '{name}'")
        given[name] = value
    return given


def trained(objective: str, given: Mapping[str, Any]) -> embedgpu.Model:
    """As in fastText, Ctrl-C ends a search with its best model."""
    if objective not in OPTIONS:
        raise ValueError("Unrecognized model name")
    options = {_OPTION_OF[name]: value for name, value in given.items()}
    data = options.pop("input", "")
    progress = None if options.pop("verbose", 2) > 1 else False
    search = {name: value for name in _AUTOTUNE.values() if (value := options.pop(name, None))}
    if "autotune_modelsize" in search:
        search["autotune_modelsize"] = str(search["autotune_modelsize"])
    autotune = AutotuneFlags(**search)
    check_fields(autotune)
    warn_of_idle(autotune)
    if not autotune.autotune_validation:
        return getattr(embedgpu, objective)(data, progress=progress, **options)
    try:
        return embedgpu.tune(data, objective=objective, progress=progress, **autotune.tune_keywords | options)
    except embedgpu.TrainingInterrupted as interrupt:
        return interrupt.model


def beside_model(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the keywords of training that the model itself does not keep."""
    kept = {name: given[name] for name in (*PATHS, *_AUTOTUNE, "verbose", "lrUpdateRate") if name in given}
    texts = {name: os.fspath(kept[name]) for name in PATHS if isinstance(kept.get(name), os.PathLike)}
    return kept | texts | {"autotuneModelSize": str(kept.get("autotuneModelSize") or "")}


def after_loading(opened: Opened) -> dict[str, Any]:
    """The fields that fastText has for a file of its format. It knows no prefix, and only a trailer has the others."""
    if opened.format is not Format.FASTTEXT:
        return {}
    lr, fewest = (opened.stored.get(name, getattr(Options, name)) for name in ("lr", "min_count_label"))
    return {"label": Options.label, "lr": lr, "minCountLabel": fewest}


def as_arguments(model: embedgpu.Model) -> dict[str, Any]:
    """fastText's defaults stand in for what a model does not keep."""
    settings, tables = model.predictor.model.settings, model.predictor.model.tables
    specs = command_specs("supervised") | command_specs(model.objective)
    options = {name: "" if spec.default is None else spec.default for name, spec in specs.items()}
    options |= as_options(settings.stored()) | {"bucket": settings.ngram_rows, "thread": settings.thread}
    arguments = {flag: options[_OPTION_OF[flag]] for flag in (*COMMON, *_AUTOTUNE, "input", "output", "saveOutput")}
    arguments |= {name: getattr(QuantizeOptions, name) for name in _QUANTIZING} | FASTTEXT_QUANTIZING
    arguments["qout"] = isinstance(tables, QuantizedTables) and isinstance(tables.coded_sides[0].labels, Coded)
    arguments["seed"] = settings.seed if settings.seed < 2**64 - 2**31 else settings.seed - 2**64  # It was negative.
    return arguments | {"loss": loss_name[settings.loss], "model": model_name[model.objective]}
