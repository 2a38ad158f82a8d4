"""fastText's keywords for training, and what a model says of them."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import embedgpu
from embedgpu.config.fasttext import OPTIONS, AutotuneFlags, as_options, command_specs
from embedgpu.config.specs import check_fields, warn_of_idle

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
_OURS = ["device", "deterministic"]
SUPERVISED = ["input", *COMMON, "seed", *_AUTOTUNE, *_OURS]
UNSUPERVISED = ["input", "model", *COMMON, "seed", *_OURS]
_OPTION_OF = {spec.flag: name for name, spec in command_specs("supervised").items()} | _AUTOTUNE
_OTHER_NAMES = {_OPTION_OF[flag]: flag for flag in ("minCount", "wordNgrams", "lrUpdateRate", "pretrainedVectors")}
_OTHER_NAMES["label_prefix"] = "label"


def named(names: list[str], values: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for spelled, value in (*zip(names, values, strict=False), *keywords.items()):
        if (name := _OTHER_NAMES.get(spelled, spelled)) not in names:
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
    data, progress = options.pop("input", ""), None if options.pop("verbose", 2) > 1 else False
    search = {name: value for name in _AUTOTUNE.values() if (value := options.pop(name, None))}
    if "autotune_modelsize" in search:
        search["autotune_modelsize"] = str(search["autotune_modelsize"])
    check_fields(autotune := AutotuneFlags(**search))
    warn_of_idle(autotune)
    if not autotune.autotune_validation:
        return getattr(embedgpu, objective)(data, progress=progress, **options)
    try:
        return embedgpu.tune(data, objective=objective, progress=progress, **autotune.tune_keywords | options)
    except embedgpu.TrainingInterrupted as interrupt:
        return interrupt.model


def as_arguments(model: embedgpu.Model) -> dict[str, Any]:
    """fastText's defaults stand in for what a model does not keep."""
    settings, specs = model._data.settings, command_specs(model.objective)
    options = {name: spec.default for name, spec in specs.items()} | as_options(settings.stored())
    options |= {"bucket": settings.ngram_rows, "thread": settings.thread, "pretrained_vectors": ""}
    arguments = {flag: options[_OPTION_OF[flag]] for flag in COMMON}
    return arguments | {"loss": loss_name[settings.loss], "model": model_name[model.objective]}
